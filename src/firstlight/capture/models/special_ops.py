"""The general model of torch's tensor functions, and the few functions that need their own."""

from __future__ import annotations

import operator
from typing import Any

import torch

from firstlight.capture.models import ops, scalar_args
from firstlight.diagnostics import Reason
from firstlight.interpreter.machine import Args, Kwargs, Machine, Model
from firstlight.interpreter.models import arrays
from firstlight.interpreter.state.values import describe
from firstlight.program.subclasses import PLAIN_TYPES, is_wrapper_type


def call(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if args and type(args[0]) not in (torch.Tensor, list) and arrays.is_array(args[0]):
        vm.break_or_refuse(Reason.OPAQUE_OBJECT, f"C code looks into {describe(args[0])}")
    model = _one_hot if function is torch.nn.functional.one_hot else scalar_args.call
    return model(vm, function, args, kwargs)


def _one_hot(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """The C++ reads the indices to check their range. A scatter checks that inside the graph."""
    classes = (*args[1:], kwargs.get("num_classes"))[0]
    is_plain = args and type(args[0]) in PLAIN_TYPES and type(classes) is int
    if not is_plain or vm.numbers.apply(operator.le, classes, 0):
        return ops.call(vm, function, args, kwargs)
    with vm.unrecorded("one_hot"):
        function(*args, **kwargs)  # This raises eager's error for bad indices.
    index = ops.call(vm, torch.Tensor.unsqueeze, (args[0], -1), {})
    shape = (*ops.read_metadata(vm, torch.Tensor.size, args[:1], {}), classes)
    zeros = ops.call(vm, torch.Tensor.new_zeros, (index, shape), {})
    return ops.call(vm, torch.Tensor.scatter_, (zeros, -1, index, 1), {})


def _max_pool1d(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """Eager's CPU kernel returns new, contiguous memory, but under a dispatch mode it is a view."""
    result = call(vm, function, args, kwargs)
    if result.requires_grad or not result.is_cpu or is_wrapper_type(type(result)):
        return result
    return ops.call(vm, torch.Tensor.clone, (result,), {"memory_format": torch.contiguous_format})


def _tolist(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """Floats rarely repeat, so a graph break is better than a check that would keep failing."""
    if args and isinstance(args[0], torch.Tensor) and args[0].is_floating_point():
        vm.break_if_possible(Reason.DATA_DEPENDENT, "a tensor's values become a list")
    return ops.call(vm, function, args, kwargs)


def _storage_offset(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
    owners = [node.owner for node in ops.nodes_in(vm, args) if node]
    ops.context_of(vm).recorder.offset_dependent.update(owners)
    return ops.read_metadata(vm, function, args, kwargs)


MODELS: dict[Any, Model] = {
    torch.max_pool1d: _max_pool1d,
    torch.Tensor.tolist: _tolist,
    torch.Tensor.storage_offset: _storage_offset,
}
