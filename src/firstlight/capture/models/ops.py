"""Records a call of one of torch's C functions on tensors.

The recorder sees only what reaches the dispatcher. So every tensor argument must reach it, and
every tensor result must come from it, apart from the exceptions listed here.
"""

from __future__ import annotations

import re
from typing import Any, cast

import torch

from firstlight.capture.context import CaptureContext
from firstlight.capture.recorder import Recorder
from firstlight.capture.symbolic import size_reads
from firstlight.diagnostics import Reason
from firstlight.interpreter.machine import Args, Kwargs, Machine, Model
from firstlight.interpreter.models.rules import rule
from firstlight.interpreter.state.escapes import guard_contents, inspect
from firstlight.interpreter.state.values import describe, is_constant
from firstlight.ir.graph import Node
from firstlight.ir.op import CHECK, CONSTANT, PICK, VIEW
from firstlight.program import torch_state
from firstlight.program.subclasses import PLAIN_TYPES, is_wrapper_type
from firstlight.trees import leaves

# The tensor guards already cover the results of these.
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
# These read a tensor's memory directly, so the graph gets a check on its contents.
_READ_ELEMENTS = {"tolist", "tensor", "as_tensor", "asarray", "new_tensor", "new", "tensor_split"}
_MAKES_EMPTY = re.compile("empty|^new$")
_MAX_CHECKED_ELEMENTS = 4096
PURE: Model = rule(inspect)


def context_of(vm: Machine) -> CaptureContext:
    return cast(CaptureContext, vm.host)


def nodes_in(vm: Machine, tree: Any) -> list[Node | None]:
    """Return the nodes of all tensors in a nested value, with None for a tensor that has none."""
    recorder = context_of(vm).recorder
    return [node for tensor in leaves(tree, torch.Tensor) for node in recorder.nodes_of(tensor)]


def graph_break(reason: Reason, detail: str) -> Model:
    """Return the model of a function that always runs eagerly."""

    def model(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
        vm.break_or_refuse(reason, detail)
        return vm.native(function, args, kwargs)

    return model


def read_metadata(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
    guard_operands(vm, (args, *kwargs.values()), [])
    context = context_of(vm)
    result = context.call(function, args, kwargs)
    return size_reads.follow(context.sizes, function.__name__, args, kwargs, result)


def call(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
    context = context_of(vm)
    recorder = context.recorder
    operands: list[torch.Tensor] = []
    integers: list[int] = []
    guard_operands(vm, (*args, *kwargs.values()), operands, integers)
    nodes = [recorder.nodes_of(tensor) for tensor in operands]  # The call may rebind these.
    first_node = len(recorder.graph.nodes)
    recorder.reached.clear()

    recorder.caller = function
    try:
        result = context.call(function, args, kwargs)
    finally:
        recorder.caller = None
    if not vm.is_recording:
        return result
    results = leaves(result, torch.Tensor)
    for tensor, parts in zip(operands, nodes, strict=True):
        if recorder.reached.isdisjoint(parts):
            _check_undispatched(vm, function, tensor, args, results)
    _check_result(vm, function, result, results, first_node)
    if results or len(recorder.graph.nodes) > first_node:
        if integers:
            args, kwargs = context.sizes.numbers.with_sizes((args, kwargs))
        context.tape.add(function, args, kwargs, result)
    else:
        vm.numbers.specialize(tuple(integers))
    return result


def guard_operands(
    vm: Machine, value: Any, tensors: list[torch.Tensor], integers: list[int] | None = None
) -> None:
    """Guard the arguments of a call, and append the tensors among them to ``tensors``.

    Integers that vary are appended to ``integers`` if it is given, and otherwise specialized.
    """
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        tensors.append(value)
    elif kind is tuple:
        for item in guard_contents(vm, value):
            if type(item) in PLAIN_TYPES:
                tensors.append(item)
            elif item is not None:
                guard_operands(vm, item, tensors, integers)
    elif issubclass(kind, (tuple, list)):
        base: Any = tuple if issubclass(kind, tuple) else list
        for item in base.__iter__(guard_contents(vm, value)):
            guard_operands(vm, item, tensors, integers)
    elif kind is slice:
        guard_operands(vm, (value.start, value.stop, value.step), tensors, integers)
    elif kind is int and integers is not None and id(value) in vm.numbers.varying:
        integers.append(value)
    else:
        inspect(vm, value)


def _check_undispatched(vm: Machine, function: Any, tensor: Any, args: Args, results: Any) -> None:
    """Refuse if the function may have read the data of a tensor that reached no op."""
    name = function.__name__
    if name in _TAKE_METADATA or (name in _TAKE_METADATA_OF_SELF and args and tensor is args[0]):
        return
    changes_it = name.endswith("_") and not name.endswith("__")
    if not changes_it and (not tensor.numel() or any(tensor is result for result in results)):
        return  # The call was a no-op, as `contiguous` can be.
    recorder = context_of(vm).recorder
    if _has_cached_cast(recorder, tensor) and vm.ledger.field(tensor, "is_leaf"):
        return
    is_checkable = type(tensor) in PLAIN_TYPES and tensor.numel() <= _MAX_CHECKED_ELEMENTS
    if name in _READ_ELEMENTS and is_checkable:
        recorder.check_contents(tensor)
    else:
        _refuse_hidden(vm, function, "reads a tensor's memory directly")


def _refuse_hidden(vm: Machine, function: Any, action: str) -> None:
    vm.refuse(Reason.HIDDEN_DATA_READ, f"{describe(function)} {action}")


def _has_cached_cast(recorder: Recorder, tensor: torch.Tensor) -> bool:
    """Return whether autocast passed the op its cached cast of this weight."""
    if not (torch_state.autocast_state() and tensor.requires_grad):
        return False
    node = recorder.value_of(tensor)
    return any(x.op.base_name == "_to_copy" and x.args[0] is node for x in recorder.reached)


def _check_result(vm: Machine, function: Any, result: Any, tensors: list[Any], start: int) -> None:
    context = context_of(vm)
    recorder, returned = context.recorder, set()
    for tensor in tensors:
        parts = recorder.nodes_of(tensor)
        if None in parts or not (type(tensor) in PLAIN_TYPES or is_wrapper_type(type(tensor))):
            detail = f"{describe(function)} makes a tensor outside the dispatcher"
            vm.refuse(Reason.UNSUPPORTED_TENSOR, detail)
        returned.update(parts)
    if not tensors and not _is_plain(result):
        _refuse_hidden(vm, function, f"returns {describe(result)}")

    made = recorder.graph.nodes[start:]
    if _uses_unwritten_memory(recorder, function, made, returned):
        _refuse_hidden(vm, function, "fills a tensor's memory directly")
    if torch.is_grad_enabled() and not context.is_differentiable:
        context.is_differentiable = any(tensor.requires_grad for tensor in tensors)

    # Some functions convert a tensor of lengths, and then read the copy's memory.
    for node in made:
        if node.op in (VIEW, PICK, CONSTANT, CHECK) or node in returned or not node.inputs:
            continue
        dtype = getattr(node.type, "dtype", None)
        if dtype in (torch.int32, torch.int64) and node not in recorder.reached:
            _refuse_hidden(vm, function, "reads an integer tensor's memory directly")


def _uses_unwritten_memory(recorder: Recorder, function: Any, made: Any, returned: Any) -> bool:
    """If C++ fills an ``empty`` tensor directly, the graph uses it though no op wrote to it."""
    empties = [node for node in made if node.op.base_name.startswith("empty")]
    unwritten = {x for x in empties if x.tensor.numel and not recorder.write_counts[x]}
    if not unwritten:
        return False
    is_factory = isinstance(function, type) or _MAKES_EMPTY.search(function.__name__)
    used = {x.owner for node in made if node.op is not VIEW for x in node.inputs}
    used |= set() if is_factory else {node.owner for node in returned if node}
    return not unwritten.isdisjoint(used)


def _is_plain(result: Any) -> bool:
    return all(map(_is_plain, result)) if type(result) is list else is_constant(result)
