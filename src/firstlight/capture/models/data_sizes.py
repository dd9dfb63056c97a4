"""Rewrites the calls whose C++ would specialize a size or an index that depends on values."""

from __future__ import annotations

import operator
from typing import Any

import torch

from firstlight import _torch
from firstlight.capture.models import ops, special_ops
from firstlight.interpreter.machine import Args, Kwargs, Machine, Model
from firstlight.ir.sizes import may_be_small
from firstlight.ir.types import CPU, TensorType, contiguous_strides
from firstlight.program.subclasses import PLAIN_TYPES

_MAX_CHOICES = 1024  # Turning an index into a size takes one step for each choice.


def _is_plain(vm: Machine, value: Any) -> bool:
    is_known = type(value) in PLAIN_TYPES and ops.context_of(vm).recorder.value_of(value)
    return bool(is_known) and value.device == CPU


def _short_type(vm: Machine, value: Any) -> TensorType | None:
    """Return the type of a tensor whose first dimension is size-oblivious."""
    sizes = ops.context_of(vm).sizes
    if not (sizes.assumptions.has_oblivious and _is_plain(vm, value)):
        return None
    type = sizes.symbolic_type(value)
    return type if type and type.shape and may_be_small(type.shape[0]) else None


def _get_item(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """Indexing by a 0-dim tensor gives a view, as in ``weights[expert]``, whose offset may vary."""
    if len(args) == 2 and ops.context_of(vm).sizes.follows_data:
        tensor, index = args
        is_integer = _is_plain(vm, index) and index.dtype is torch.int64 and index.dim() == 0
        if is_integer and _is_plain(vm, tensor) and tensor.dim() and len(tensor) <= _MAX_CHOICES:
            args = tensor, _as_size(vm, index, len(tensor))
    return special_ops.call(vm, function, args, kwargs)


def _as_size(vm: Machine, index: torch.Tensor, choices: int) -> Any:
    """Count the integers from -2 that are below the index, which gives a size of 2 and up."""
    context = ops.context_of(vm)
    node = context.recorder.value_of(index)
    assert node is not None
    key = _as_size, node, context.recorder.write_counts[node.owner]
    if key not in vm.memo:
        with vm.unrecorded():
            if not 0 <= int(index) < choices:
                return index
        steps = ops.call(vm, torch.arange, (-2, choices), {"device": CPU})
        below = ops.call(vm, torch.Tensor.lt, (steps, index), {})
        found = ops.call(vm, torch.Tensor.nonzero, (below,), {})
        count = ops.read_metadata(vm, torch.Tensor.size, (found, 0), {})
        vm.memo[key] = vm.numbers.apply(operator.sub, count, 2)
        # The count is the index only within these bounds.
        context.sizes.assume_within(vm.memo[key], 0, choices - 1)
    return vm.memo[key]


def _set_item(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """``x[mask] = rows`` first drops a leading dimension of size 1, and ``index_put_`` does not."""
    if len(args) == 3 and _short_type(vm, args[2]):
        tensor, key, value = args
        indices = key if type(key) is tuple else (key,)
        if (
            _is_plain(vm, tensor)
            and tensor.dtype is value.dtype
            and value.dim() == _indexed_rank(vm, tensor, indices)
        ):
            ops.call(vm, torch.Tensor.index_put_, (tensor, indices, value), {})
            return None
    return special_ops.call(vm, function, args, kwargs)


def _indexed_rank(vm: Machine, tensor: torch.Tensor, indices: tuple[Any, ...]) -> int | None:
    """Return the rank of ``tensor[indices]``, or None unless all are masks or index tensors."""
    dtypes = (torch.bool, torch.int64)
    if not indices or not all(_is_plain(vm, x) and x.dim() and x.dtype in dtypes for x in indices):
        return None
    taken = sum(x.dim() if x.dtype is torch.bool else 1 for x in indices)
    given = max(1 if x.dtype is torch.bool else x.dim() for x in indices)
    return tensor.dim() - taken + given if taken <= tensor.dim() else None


def _dropout(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """Dropout returns an empty tensor itself, which shows in ``is`` and after the call."""
    sizes, value_of = ops.context_of(vm).sizes, ops.context_of(vm).recorder.value_of
    if len(args) == 3 and not kwargs and not sizes.returns_dropout and _has_steps(vm, *args):
        # These steps need no branch, as they draw no number for an empty tensor.
        kept = vm.numbers.apply(operator.sub, 1, args[1])
        noise = ops.call(vm, torch.empty_like, args[:1], {})
        special_ops.call(vm, torch.Tensor.bernoulli_, (noise, kept), {})
        special_ops.call(vm, torch.Tensor.div_, (noise, kept), {})
        result = ops.call(vm, torch.Tensor.mul, (args[0], noise), {})
        source = value_of(args[0])
        sizes.dropout_inputs[value_of(result)] = sizes.dropout_inputs.get(source, source)
    else:
        result = special_ops.call(vm, function, args, kwargs)
    if vm.is_recording and _is_plain(vm, result):
        sizes.dropouts.add(value_of(result))
    return result


def _has_steps(vm: Machine, tensor: Any, rate: Any, is_training: Any) -> bool:
    type, apply = _short_type(vm, tensor), vm.numbers.apply
    if type is None or type.strides != contiguous_strides(type.shape) or is_training is not True:
        return False
    with vm.unrecorded():
        is_empty = not tensor.numel()
    if is_empty and not ops.context_of(vm).sizes.has_seen_dropout:
        return False  # No capture has shown yet whether the result outlives the call.
    is_float = type.dtype.is_floating_point and isinstance(rate, float)
    return is_float and apply(operator.lt, 0, rate) and apply(operator.lt, rate, 1)


MODELS: dict[Any, Model] = {
    _torch.TensorBase.__getitem__: _get_item,
    _torch.TensorBase.__setitem__: _set_item,
    torch.dropout: _dropout,
}
