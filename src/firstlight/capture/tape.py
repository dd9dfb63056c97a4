"""The calls into torch as the program made them, above autograd.

Running them again gives eager's own autograd graph. That serves the backward passes that no
compiled graph does: those that are differentiated in turn, and those with unforeseen tangents.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from firstlight.capture import ambient
from firstlight.capture.autograd_graph import is_custom


class Ref(NamedTuple):
    """A tensor, by number."""

    number: int


class _Call(NamedTuple):
    function: Callable[..., Any]
    args: Any
    kwargs: dict[str, Any]
    results: list[Ref]
    state: tuple[bool, bool, ambient.Autocast]


class Tape:
    """Holds no tensor."""

    def __init__(self) -> None:
        self._calls: list[_Call] = []
        self._refs: dict[int, tuple[weakref.ref[torch.Tensor], Ref]] = {}
        self._numbers = itertools.count()

    def ref(self, tensor: torch.Tensor) -> Ref:
        known = self._refs.get(id(tensor))
        if known is None or known[0]() is not tensor:
            known = self._refs[id(tensor)] = weakref.ref(tensor), Ref(next(self._numbers))
        return known[1]

    def add(self, function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        state = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), ambient.autocast_state()
        args = _mapped(args, torch.Tensor, self.ref)
        kwargs = kwargs and _mapped(kwargs, torch.Tensor, self.ref)
        results = [self.ref(tensor) for tensor in tensors_in(result)]
        self._calls.append(_Call(function, args, kwargs, results, state))

    def close(self) -> None:
        self._refs.clear()

    def run(self, tensors: dict[Ref, torch.Tensor]) -> list[Any]:
        """Add to ``tensors``, which starts with the old ones. Returns the custom nodes made."""
        customs: dict[Any, None] = {}
        with ambient.keeping_autocast_cache():
            for state, calls in itertools.groupby(self._calls, key=lambda call: call.state):
                with ambient.restored(*state):
                    for call in calls:
                        args, kwargs = _mapped((call.args, call.kwargs), Ref, tensors.__getitem__)
                        results = tensors_in(call.function(*args, **kwargs))
                        tensors.update(zip(call.results, results, strict=True))
                        customs.update({t.grad_fn: None for t in results if is_custom(t.grad_fn)})
        return list(customs)


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, (tuple, list)):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


_ATOMS = {int, float, bool, str, type(None)}


def _mapped(value: Any, wanted: Any, convert: Callable[[Any], Any]) -> Any:
    kind = type(value)
    if issubclass(kind, wanted):
        return convert(value)
    if issubclass(kind, (tuple, list)) and kind is not torch.Size:
        items = [x if type(x) in _ATOMS else _mapped(x, wanted, convert) for x in value]
        return tuple(items) if issubclass(kind, tuple) else items
    if kind is dict:
        return {key: _mapped(item, wanted, convert) for key, item in value.items()}
    if kind is slice:
        return slice(*_mapped((value.start, value.stop, value.step), wanted, convert))
    return value
