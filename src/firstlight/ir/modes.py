"""Ops that restore the grad mode and autocast of their call, as graphs run with both off."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from firstlight import _torch
from firstlight.diagnostics import CheckFailedError
from firstlight.ir.op import AtenOp
from firstlight.trees import leaves

_NEVER_OVERRIDE = {torch.Tensor, torch.nn.Parameter}

Autocast = tuple[tuple[str, torch.dtype], ...]  # each device with autocast on, and its dtype


class Modes(NamedTuple):
    """The modes in which an op's kernel runs, along with the ops that it calls."""

    grad_mode: bool = False
    inference_mode: bool | None = None  # None if either will do
    autocast: Autocast = ()


class InModes(AtenOp):
    """An op whose result depends on the modes in which its kernel runs."""

    def __init__(self, overload: _torch.OpOverload, modes: Modes) -> None:
        super().__init__(overload)
        if self.is_custom:
            self.function = functools.partial(with_overrides, self.function)
            self.function = functools.partial(_with_fresh_results, self.function, self.name)
        self.function = functools.partial(_call, self.function, modes)


in_modes = functools.cache(InModes)


def with_overrides(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Let a custom op's kernel use ``__torch_function__``, which is off while a graph runs.

    It stays off if the call itself would go to an override, which has already seen that call.
    """
    tensors = leaves((*args, *kwargs.values()), torch.Tensor)
    if _torch.function_mode_count() or not _NEVER_OVERRIDE.issuperset(map(type, tensors)):
        return function(*args, **kwargs)
    with _torch.EnableFunctions():
        return function(*args, **kwargs)


def _call(function: Callable[..., Any], modes: Modes, /, *args: Any, **kwargs: Any) -> Any:
    switches = modes.inference_mode not in (None, torch.is_inference_mode_enabled())
    if not (switches or modes.grad_mode or modes.autocast):
        return function(*args, **kwargs)
    with contextlib.ExitStack() as stack:
        if switches:
            stack.enter_context(torch.inference_mode(bool(modes.inference_mode)))
        if switches or modes.grad_mode:
            # A graph's values have no autograd history, and may be inference tensors.
            args = tuple(map(_plain, args))
            kwargs = {name: _plain(value) for name, value in kwargs.items()}
            stack.enter_context(torch.set_grad_enabled(modes.grad_mode))
        for device, dtype in modes.autocast:
            # A cast that is cached here has no history, and would reach the program's next op.
            stack.enter_context(torch.autocast(device, dtype, cache_enabled=False))
        return function(*args, **kwargs)


def _plain(arg: Any) -> Any:
    if type(arg) is tuple:
        return tuple(map(_plain, arg))
    if not isinstance(arg, torch.Tensor):
        return arg
    is_foreign = arg.is_inference() and not torch.is_inference_mode_enabled()
    return arg.clone() if is_foreign else arg.detach()


def _with_fresh_results(
    function: Callable[..., Any], name: str, /, *args: Any, **kwargs: Any
) -> Any:
    """Check on each run what the recorder checked once: that a custom op returns new memory."""
    returned = function(*args, **kwargs)
    others = leaves((*args, *kwargs.values()), torch.Tensor)
    for result in leaves(returned, torch.Tensor):
        is_lazy = result.is_conj() or result.is_neg() or result.layout is not torch.strided
        if is_lazy or result.requires_grad or any(_torch.is_alias_of(result, x) for x in others):
            raise CheckFailedError(f"{name} gave a tensor that is not plain, new memory")
        others.append(result)
    return returned
