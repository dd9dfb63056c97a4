"""Calls of torch's C functions on tensors.

The recorder sees only what reaches the dispatcher. So each tensor that goes in must reach it, and
each that comes out must have come from it; the exceptions are listed here.
"""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any, cast

import torch

from firstlight import _torch
from firstlight.capture.symbolic import size_reads
from firstlight.diagnostics import Reason
from firstlight.interpreter.protocols import iteration
from firstlight.interpreter.state import values
from firstlight.interpreter.state.escapes import guard_contents, inspect
from firstlight.interpreter.state.values import describe, is_constant
from firstlight.ir.graph import Node
from firstlight.ir.op import CHECK, CONSTANT, PICK, VIEW
from firstlight.program import torch_state
from firstlight.program.subclasses import PLAIN_TYPES, is_wrapper_type
from firstlight.program.tape import tensors_in

if TYPE_CHECKING:
    from firstlight.capture.context import TorchHost
    from firstlight.interpreter.machine import Machine

# These answer from what the tensor guards cover.
METADATA = {
    *("size", "stride", "dim", "ndimension", "numel", "nelement", "element_size", "get_device"),
    *("is_contiguous", "is_floating_point", "is_complex", "is_signed", "is_conj", "is_neg"),
    *("is_inference", "is_same_size", "result_type", "dense_dim", "sparse_dim"),
}
# These may use some tensors for their shape or dtype alone.
_TAKE_METADATA = {
    *("to", "type", "type_as", "expand_as", "view_as", "reshape_as", "resize_as_", "__len__"),
    *("dropout_", "feature_dropout_", "alpha_dropout_", "feature_alpha_dropout_"),
}
_TAKE_METADATA_OF_SELF = {"new", "new_tensor"}
# These read the elements directly. The graph then checks them.
_READ_ELEMENTS = {"tolist", "tensor", "as_tensor", "asarray", "new_tensor", "new", "tensor_split"}
_MAKES_EMPTY = re.compile("empty|^new$")
_MAX_CHECKED_ELEMENTS = 4096
SIZE_MODELS = size_reads.MODELS


def register_constants() -> None:
    values.VALUE_TYPES |= {torch.Size, torch.device, torch.finfo, torch.iinfo}
    values.IDENTITY_TYPES |= {torch.dtype, torch.layout, torch.memory_format, torch.qscheme}
    values.IDENTITY_TYPES |= {torch.Generator, _torch.AttentionBackend}


def host_of(vm: Machine) -> TorchHost:
    return cast("TorchHost", vm.host)


def read_metadata(vm: Machine, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    gather(vm, (args, *kwargs.values()), [])
    host = host_of(vm)
    result = host.call(function, args, kwargs)
    return size_reads.follow(host.sizes, function.__name__, args, kwargs, result)


def read_field(vm: Machine, descriptor: Any, tensor: torch.Tensor) -> Any:
    value = descriptor.__get__(tensor)
    return size_reads.follow(host_of(vm).sizes, descriptor.__name__, (tensor,), {}, value)


def call(vm: Machine, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    host = host_of(vm)
    recorder = host.recorder
    operands: list[torch.Tensor] = []
    integers: list[int] = []
    gather(vm, (*args, *kwargs.values()), operands, integers)
    nodes = [host.nodes_of(tensor) for tensor in operands]  # before any change in place
    first_node = len(recorder.graph.nodes)
    recorder.reached.clear()

    recorder.caller = function
    try:
        result = host.call(function, args, kwargs)
    finally:
        recorder.caller = None
    if not vm.is_recording:
        return result
    results = tensors_in(result)
    for tensor, parts in zip(operands, nodes, strict=True):
        if recorder.reached.isdisjoint(parts):
            _account_for(host, function, tensor, args, results)
    _check_result(host, function, result, results, first_node)
    if results or len(recorder.graph.nodes) > first_node:
        if integers:
            args, kwargs = host.sizes.numbers.with_sizes((args, kwargs))
        host.tape.add(function, args, kwargs, result)
    else:
        vm.numbers.specialize(tuple(integers))
    return result


def gather(
    vm: Machine, value: Any, tensors: list[torch.Tensor], integers: list[int] | None = None
) -> None:
    """Guard the arguments of a call, and find the tensors among them.

    Integers that vary are pinned, unless there is a list to take them.
    """
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        tensors.append(value)
    elif kind is tuple:
        for item in value:
            if type(item) in PLAIN_TYPES:
                tensors.append(item)
            elif item is not None:
                gather(vm, item, tensors, integers)
    elif issubclass(kind, (tuple, list)):
        base: Any = tuple if issubclass(kind, tuple) else list
        for item in base.__iter__(guard_contents(vm, value)):
            gather(vm, item, tensors, integers)
    elif kind is slice:
        gather(vm, (value.start, value.stop, value.step), tensors, integers)
    elif kind is int and integers is not None and id(value) in vm.numbers.varying:
        integers.append(value)
    else:
        inspect(vm, value)


def _account_for(
    host: TorchHost, function: Any, tensor: torch.Tensor, args: Any, results: list[torch.Tensor]
) -> None:
    """Decide on a tensor that went into a call and reached no op."""
    name = function.__name__
    if name in _TAKE_METADATA or (name in _TAKE_METADATA_OF_SELF and tensor is args[0]):
        return
    changes_it = name.endswith("_") and not name.endswith("__")
    if not changes_it and (not tensor.numel() or any(tensor is result for result in results)):
        return  # there was nothing to do, as for `contiguous`
    if _has_cached_cast(host, tensor):
        return
    is_checkable = type(tensor) in PLAIN_TYPES and tensor.numel() <= _MAX_CHECKED_ELEMENTS
    if name in _READ_ELEMENTS and is_checkable:
        host.recorder.check_contents(tensor)
    else:
        host.vm.refuse(Reason.HIDDEN_DATA_READ, f"{describe(function)} uses a tensor unseen")


def _has_cached_cast(host: TorchHost, tensor: torch.Tensor) -> bool:
    """Whether autocast has handed the op its earlier cast of this weight."""
    if not (torch_state.autocast_state() and tensor.requires_grad):
        return False
    node = host.recorder.value_of(tensor)
    casts = (x for x in host.recorder.reached if getattr(x.op, "base_name", None) == "_to_copy")
    return any(cast.args[0] is node for cast in casts) and host.vm.ledger.field(tensor, "is_leaf")


def _check_result(
    host: TorchHost, function: Any, result: Any, tensors: list[torch.Tensor], first_node: int
) -> None:
    returned = set()
    for tensor in tensors:
        parts = host.nodes_of(tensor)
        if None in parts or not (type(tensor) in PLAIN_TYPES or is_wrapper_type(type(tensor))):
            detail = f"{describe(function)} makes a tensor outside the dispatcher"
            host.vm.refuse(Reason.UNSUPPORTED_TENSOR, detail)
        returned.update(parts)
    if not tensors and not _is_plain(result):
        host.vm.refuse(Reason.HIDDEN_DATA_READ, f"{describe(function)} gives {describe(result)}")

    made = host.recorder.graph.nodes[first_node:]
    if _uses_unwritten_memory(host, function, made, returned):
        host.vm.refuse(Reason.HIDDEN_DATA_READ, f"{describe(function)} fills a tensor unseen")
    if torch.is_grad_enabled() and not host.is_differentiable:
        host.is_differentiable = any(tensor.requires_grad for tensor in tensors)

    # Some functions convert a tensor of lengths, and then read the copy's memory.
    for node in made:
        if node.op in (VIEW, PICK, CONSTANT, CHECK) or node in returned or not node.inputs:
            continue
        dtype = getattr(node.type, "dtype", None)
        if dtype in (torch.int32, torch.int64) and node not in host.recorder.reached:
            host.vm.refuse(Reason.HIDDEN_DATA_READ, f"{describe(function)} reads integers unseen")


def _uses_unwritten_memory(host: TorchHost, function: Any, made: list[Node], returned: Any) -> bool:
    """C++ may fill an ``empty`` directly. It shows as one that is used though no op wrote it."""
    blank = {
        node
        for node in made
        if getattr(node.op, "base_name", "").startswith("empty")
        if node.tensor.numel and not host.recorder.write_counts[node]
    }
    if not blank:
        return False
    is_factory = isinstance(function, type) or _MAKES_EMPTY.search(function.__name__)
    used = {x.owner for node in made if node.op is not VIEW for x in node.inputs}
    used |= set() if is_factory else {node.owner for node in returned if node}
    return not blank.isdisjoint(used)


def _is_plain(result: Any) -> bool:
    return all(map(_is_plain, result)) if type(result) is list else is_constant(result)


def storage_offset(
    vm: Machine, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    host = host_of(vm)
    for tensor in tensors_in(args):
        host.recorder.offset_dependent.update(node.owner for node in host.nodes_of(tensor) if node)
    return read_metadata(vm, function, args, kwargs)


def has_torch_function(
    vm: Machine, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if function is _torch.torch_function_tests[0] and len(args) == 1:
        args = (iteration.drain(vm, args[0]),)
    for value in args[0] if function is _torch.torch_function_tests[0] and args else args:
        if type(value) not in PLAIN_TYPES:
            vm.lookup(type(value), "__torch_function__")
    return vm.native(function, args, kwargs)
