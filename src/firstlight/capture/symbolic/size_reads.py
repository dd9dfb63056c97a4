"""Models the program's reads of a tensor's sizes, and its uses of a ``torch.Size``."""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch

from firstlight.capture.symbolic.oblivious import small_sizes
from firstlight.capture.symbolic.tracker import SizeTracker
from firstlight.interpreter.machine import Machine, Model
from firstlight.interpreter.models.rules import methods, rule, unread
from firstlight.interpreter.protocols import iteration
from firstlight.interpreter.state.escapes import inspect
from firstlight.ir.types import TensorType

_LAYOUT_READERS = {"stride", "is_contiguous", "storage_offset"}
_READERS = {"shape", "size", "numel", "nelement", "nbytes", "is_same_size", *_LAYOUT_READERS}


def follow(tracker: SizeTracker, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
    """Replace the symbolic sizes in a metadata function's result with tracked ints."""
    if name not in _READERS or tracker.retracer is None:
        return result
    tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)]
    if name in _LAYOUT_READERS and (found := tracker.symbolic_type(tensors[0])):
        tracker.blame()
        tracker.assumptions.exclude_small(small_sizes([found]))
    types = list(map(tracker.symbolic_type, tensors))
    if not any(types):
        return result
    type, *others = [t or TensorType.of(x) for t, x in zip(types, tensors, strict=True)]
    number_for, assumptions = tracker.numbers.number_for, tracker.assumptions
    if name in ("shape", "size", "stride"):
        sizes = type.strides if name == "stride" else type.shape
        if isinstance(result, tuple):
            return result.__class__(map(number_for, sizes))
        return number_for(sizes[operator.index((*args[1:], *kwargs.values())[0])])
    if name in ("numel", "nelement", "nbytes"):
        return number_for(type.numel * (type.dtype.itemsize if name == "nbytes" else 1))
    tracker.blame()
    if name == "is_contiguous":
        tracker.retracer.is_contiguous(type, args[1:], kwargs)
    elif name == "is_same_size":
        all(map(assumptions.equal, type.shape, others[0].shape))
    else:
        assumptions.specialize(type.offset)
    return result


def _integers(vm: Machine, values: Any) -> Any:
    """A Size keeps the identity of its ints, so they need no guard."""
    items = iteration.drain(vm, values)
    return items if all(type(item) is int for item in items) else inspect(vm, items)


def _joined(vm: Machine, other: Any) -> Any:
    return _integers(vm, other) if isinstance(other, tuple) else inspect(vm, other)


def _count(vm: Machine, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if kwargs or len(args) != 1 or type(args[0]) is not torch.Size or len(args[0]) < 2:
        return rule(inspect)(vm, function, args, kwargs) if len(args[0]) != 1 else args[0][0]
    return functools.reduce(functools.partial(vm.numbers.apply, operator.mul), args[0])


MODELS: dict[Any, Model] = {
    torch.Size: rule(_integers),
    **methods(torch.Size, "__getitem__ __mul__ __rmul__", rule(unread, inspect)),
    **methods(torch.Size, "__add__ __radd__", rule(unread, _joined)),
    **methods(torch.Size, "numel", _count),
}
