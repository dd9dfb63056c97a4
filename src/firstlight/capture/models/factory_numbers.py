"""Makes a tensor of Python numbers that vary, as ``torch.tensor([t])`` and ``torch.full`` do.

The factory gets constant copies of the numbers, and their elements are then overwritten.
"""

from __future__ import annotations

from typing import Any

import torch

from firstlight import _torch
from firstlight.capture.models import ops
from firstlight.capture.models.ops import context_of
from firstlight.interpreter.machine import Args, Kwargs, Machine
from firstlight.interpreter.models.arrays import as_python_number
from firstlight.interpreter.state.escapes import guard_contents
from firstlight.interpreter.state.scalars import is_real, own_copy
from firstlight.program.subclasses import PLAIN_TYPES

# Each factory maps to the position of its data or its fill value.
_COPIERS = {"tensor": 0, "as_tensor": 0, "asarray": 0, "new_tensor": 1}
_FILLERS = {"scalar_tensor": 0, "full": 1, "full_like": 1, "new_full": 2}
_KEYWORDS = ("data", "obj", "fill_value")
_MAX_NUMBERS = 64  # Each costs an op.


def call(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> torch.Tensor | None:
    """Return None for any other call."""
    context, name = context_of(vm), function.__name__
    is_class = isinstance(function, type)  # such as `torch.LongTensor`, for which an int is a size
    position = 0 if is_class else _COPIERS.get(name, _FILLERS.get(name))
    if position is None or kwargs.get("out") is not None:
        return None
    keyword = next(filter(kwargs.__contains__, _KEYWORDS), None)
    data = kwargs[keyword] if keyword else args[position] if len(args) > position else None
    is_size = type(data) is not list if is_class else data in context.sizes.numbers
    if is_size and name not in _COPIERS:
        return None
    elements = _elements(vm, data)
    if len(set(map(id, elements))) == 1:
        elements = elements[:1]  # One fill serves for `[t] * n`.
    numbers = {i: x for i, x in enumerate(elements) if id(x) in vm.numbers.varying}
    if not 0 < len(numbers) <= _MAX_NUMBERS or not all(map(is_real, elements)):
        return None

    constants = _with_copies(vm, data)
    if keyword:
        kwargs = kwargs | {keyword: constants}
    else:
        args = *args[:position], constants, *args[position + 1 :]
    try:
        tensor = ops.call(vm, function, args, kwargs)
    except Exception:
        vm.numbers.specialize(tuple(numbers.values()))  # The program may catch the error.
        raise
    can_fill = type(tensor) in PLAIN_TYPES and not tensor.is_meta
    for index, number in numbers.items() if vm.is_recording else ():
        number = as_python_number(vm, number)
        if not (can_fill and context.scalars.fits(number, tensor.dtype)):
            vm.numbers.specialize(number)
            continue
        target = tensor
        if tensor.requires_grad:
            target = ops.call(vm, torch.Tensor.detach, (tensor,), {})
        if len(elements) > 1:
            flat = ops.call(vm, torch.Tensor.view, (target, -1), {})
            target = ops.call(vm, torch.Tensor.select, (flat, 0, index), {})
        fill = context.scalars.tensor_for(number, tensor.dtype)
        ops.call(vm, torch.Tensor.fill_, (target, fill), {})
        if not tensor.is_inference():
            _torch.set_versions((tensor,), (0,))
    return tensor


def _elements(vm: Machine, data: Any) -> list[Any]:
    if type(data) not in (list, tuple):
        return [data]
    return [x for item in guard_contents(vm, data) for x in _elements(vm, item)]


def _with_copies(vm: Machine, data: Any) -> Any:
    if type(data) in (list, tuple):
        return [_with_copies(vm, item) for item in data]
    return own_copy(data) if id(data) in vm.numbers.varying else data
