"""Reads and restores the global state of torch that decides which ops a call runs."""

from __future__ import annotations

import contextlib
import enum
import functools
import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from firstlight import _torch
from firstlight.pysource import FunctionWriter

_AUTOCAST_DEVICES = ("cpu", "cuda", "xpu", "mps")
Autocast = tuple[tuple[str, torch.dtype, bool], ...]  # device, dtype, and whether casts are cached


class Hooks(enum.Enum):
    NONE, CHECKPOINT, OTHER = range(1, 4)


class TorchState(NamedTuple):
    grad_mode: bool
    inference_mode: bool
    autocast: Autocast
    default_dtype: torch.dtype
    saved_tensor_hooks: Hooks
    kernel_choices: tuple[Any, ...]
    function_modes: int  # Only the count is here; the Python guards check the modes.
    function_overrides: tuple[bool, bool]  # `__torch_function__` on for subclasses; off for all
    interception: str | None

    @property
    def is_hooked(self) -> bool:
        return self.saved_tensor_hooks is not Hooks.NONE


_FLAGS = (*_torch.attention_flags, *_torch.library_flags)  # getters, each with its setter
_KERNEL_CHOICES = (
    *[get for get, _ in _FLAGS],
    _torch.is_deterministic,
    functools.partial(_torch.matmul_precision, "mkldnn", "matmul"),
    # The smallest float counts as 0 after torch.set_flush_denormal(True), which has no getter.
    struct.unpack("d", struct.pack("q", 1))[0].__bool__,
)
# Unless autocast or saved-tensor hooks are on, these getters determine the whole state.
_GETTERS = (
    _torch.is_any_autocast_enabled,
    functools.partial(_torch.saved_tensor_hooks, False),
    *(torch.is_grad_enabled, torch.is_inference_mode_enabled, torch.get_default_dtype),
    *_KERNEL_CHOICES,
    *(_torch.function_mode_count, _torch.dispatch_mode_count),
    *(_torch.is_torch_function_enabled, _torch.are_all_functions_disabled),
    *(_torch.are_transforms_active, _torch.is_forward_ad_active),
    *(_torch.is_jit_tracing, torch.is_anomaly_enabled),
)
_writer = FunctionWriter()  # Straight-line calls take half the time of a loop.
_writer.add(f"return {', '.join(f'{_writer.bind(getter)}()' for getter in _GETTERS)}")
_read_key = _writer.source("read_torch_state").build()
_known: dict[tuple[Any, ...], TorchState] = {}  # Interning lets guards compare by identity.
_latest: tuple[Any, Any] = None, None


def snapshot() -> TorchState:
    """This runs on every compiled call, so it must be fast."""
    global _latest
    key, (latest_key, state) = _read_key(), _latest
    if key == latest_key:
        return state
    if key[0] or key[1]:
        return _read_all()
    state = _known.get(key) or _known.setdefault(key, _read_all())
    _latest = key, state
    return state


def _read_all() -> TorchState:
    hooks = _torch.saved_tensor_hooks(False)
    return TorchState(
        *modes(),
        torch.get_default_dtype(),
        Hooks.NONE if hooks is None else _kind_of_hook(hooks[0]),
        tuple([read() for read in _KERNEL_CHOICES]),
        _torch.function_mode_count(),
        (_torch.is_torch_function_enabled(), _torch.are_all_functions_disabled()),
        interception(),
    )


def modes() -> tuple[bool, bool, Autocast]:
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast_state()


def autocast_state() -> Autocast:
    if not _torch.is_any_autocast_enabled():
        return ()
    devices = filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES)
    is_cached = torch.is_autocast_cache_enabled()
    return tuple([(device, torch.get_autocast_dtype(device), is_cached) for device in devices])


def interception() -> str | None:
    """Name anything that intercepts each op, and so must see the ops that eager runs."""
    if _torch.dispatch_mode_count():
        return "a torch dispatch mode"
    if _torch.are_transforms_active() or _torch.is_forward_ad_active():
        return "a torch.func transform or forward-mode AD"
    if _torch.is_jit_tracing():
        return "torch.jit.trace"
    return "anomaly detection" if torch.is_anomaly_enabled() else None


def _kind_of_hook(pack: Any) -> Hooks:
    is_checkpoint = getattr(pack, "__module__", None) == "torch.utils.checkpoint"
    return Hooks.CHECKPOINT if is_checkpoint else Hooks.OTHER


def difference(was: TorchState, now: TorchState) -> str:
    changes = zip(TorchState._fields, was, now, strict=True)
    return next(f"{name.replace('_', ' ')} is {b}, was {a}" for name, a, b in changes if a != b)


@contextlib.contextmanager
def restored(grad_mode: bool, inference_mode: bool, autocast: Autocast) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if inference_mode != torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(inference_mode))
        stack.enter_context(torch.set_grad_enabled(grad_mode))
        for device, _, _ in autocast_state():
            stack.enter_context(torch.autocast(device, enabled=False))
        for device, dtype, is_cached in autocast:
            stack.enter_context(torch.autocast(device, dtype, cache_enabled=is_cached))
        yield


@contextlib.contextmanager
def choosing_as(state: TorchState) -> Iterator[None]:
    """Temporarily restore a state's default dtype and kernel choices.

    All threads share them, so only those that differ are set and restored.
    """
    settings = [(torch.get_default_dtype, torch.set_default_dtype), *_FLAGS]
    chosen = (state.default_dtype, *state.kernel_choices)
    with contextlib.ExitStack() as stack:
        for (get, put), value in zip(settings, chosen, strict=False):
            if (before := get()) != value:
                stack.callback(put, before)
                put(value)
        yield


@contextlib.contextmanager
def keeping_autocast_cache() -> Iterator[None]:
    """Keep autocast's cache of casts when an autocast block inside this one ends."""
    torch.autocast_increment_nesting()
    try:
        yield
    finally:
        if not torch.autocast_decrement_nesting():
            torch.clear_autocast_cache()


def with_python_warnings(function: Callable[..., Any], *args: Any) -> Any:
    """Call inside a torch function, where C++ warnings go to Python rather than to stderr."""
    results = []

    def work(element: float) -> float:
        results.append(function(*args))
        return element

    torch.zeros(1, device="cpu").apply_(work)
    return results.pop()
