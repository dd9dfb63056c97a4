"""Constants, common subexpressions and dead code. None of these changes a bit of any result."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch

from firstlight.diagnostics import CheckFailedError
from firstlight.ir.evaluator import evaluate
from firstlight.ir.graph import Graph, Node, map_nodes
from firstlight.ir.op import ASSUME, CHECK, CONSTANT, REQUIRE, VIEW, WRITE, AtenOp, aten_op
from firstlight.ir.types import CPU, TensorType
from firstlight.passes.rewrite import rewrite

# Larger values are cheaper to compute inside a kernel than to keep and load.
MAX_FOLDED_ELEMENTS = 1 << 16
MAX_FOLDED_BYTES = 64 << 20

_aten = torch.ops.aten
_FULL = aten_op(_aten.full.default)
_EMPTY = aten_op(_aten.empty_strided.default)
_FILLS = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "ones": 1, "ones_like": 1, "new_ones": 1}
_FILLS["_efficientzerotensor"] = 0
_FILL_ARGUMENTS = {"full": 1, "full_like": 1, "new_full": 2, "scalar_tensor": 0}
_EMPTIES = {"empty", "empty_like", "new_empty", "new_empty_strided", "empty_permuted"}

_INTEGER_DIVISIONS = {"div", "floor_divide", "remainder", "fmod"}
# Ops without the pointwise or reduction tag whose success follows from their operands' types.
_INFALLIBLE = {
    *("_to_copy", "copy", "fill", "zero", "full", "empty_strided", "arange", "cat", "stack"),
    *("mm", "addmm", "bmm", "baddbmm", "convolution", "cumsum", "flip", "repeat", "tril", "triu"),
    *("_softmax", "_log_softmax", "native_layer_norm", "native_batch_norm", "native_group_norm"),
    *("constant_pad_nd", "max_pool2d_with_indices", "avg_pool2d", "masked_fill", "gelu", "sort"),
    *("_scaled_dot_product_flash_attention_for_cpu", "_local_scalar_dense"),
}


def without_template(node: Node) -> Node:
    """Write every fill as ``full`` and every ``empty`` as one op, so neither reads a tensor."""
    type = node.type
    if not isinstance(node.op, AtenOp) or not isinstance(type, TensorType) or node.op.writes:
        return node
    name, options = node.op.base_name, (type.dtype, None, type.device, None)
    if name in _EMPTIES:
        return Node(_EMPTY, (type.shape, type.strides, *options), type, node.location)
    if name in _FILLS or name in _FILL_ARGUMENTS:
        value = _FILLS[name] if name in _FILLS else node.args[_FILL_ARGUMENTS[name]]
        return Node(_FULL, (type.shape, value, *options), type, node.location)
    return node


def fold_constants(graph: Graph) -> Graph:
    """Compute now the small values that depend on no input, such as positions and masks."""
    known: dict[Node, Any] = {}
    budget = MAX_FOLDED_BYTES

    def replace(node: Node) -> Node | None:
        nonlocal budget
        if node.op.is_random or not all(value in known for value in node.inputs):
            return node
        if node.op is ASSUME or node.is_symbolic:
            return node
        types = node.type if isinstance(node.type, tuple) else (node.type,)
        tensors = [type for type in types if isinstance(type, TensorType)]
        if any(type.span > MAX_FOLDED_ELEMENTS or type.device != CPU for type in tensors):
            return node
        budget -= sum(type.nbytes for type in tensors)
        if budget < 0:
            return node
        try:
            value = evaluate(node, map_nodes(node.args, known.__getitem__))
        except CheckFailedError:
            return node  # it read uninitialized memory, and will decide for itself on each run
        if node.op is CHECK or node.op is REQUIRE:
            return None
        if isinstance(node.type, TensorType) and node.op not in (CONSTANT, VIEW, _FULL, _EMPTY):
            node = Node(CONSTANT, (value,), node.type, node.location)
        known[node] = value
        return node

    return rewrite(graph, replace)


def merge_common_subexpressions(graph: Graph) -> Graph:
    first_seen: dict[Any, Node] = {}

    def replace(node: Node) -> Node:
        if node.op.is_random or node.op is WRITE:
            return node
        return first_seen.setdefault((node.op, node.type, argument_key(node.args)), node)

    return rewrite(graph, replace)


def argument_key(arg: Any, names: Mapping[Node, str] | None = None) -> Any:
    """A node stands for itself, unless ``names`` are given."""
    kind = type(arg)
    if kind is Node:
        return arg if names is None else names[arg]
    if kind is int:
        return arg
    if kind is tuple or kind is list:
        return tuple([argument_key(item, names) for item in arg])
    if kind is float or kind is bool or kind is complex:
        return kind, repr(arg)  # 1, 1.0 and True are equal, as are 0.0 and -0.0
    return (kind, id(arg)) if isinstance(arg, torch.Tensor) else arg


def remove_dead_code(graph: Graph) -> Graph:
    live = set(graph.outputs)
    kept = []
    for node in reversed(graph.nodes):
        if node in live or has_effect(node):
            live.update(node.inputs)
            kept.append(node)
    return Graph(graph.inputs, kept[::-1], graph.outputs)


def has_effect(node: Node) -> bool:
    """Whether the node matters even if nothing reads it: it writes, draws, or can fail on data."""
    op = node.op
    if not isinstance(op, AtenOp):
        return op in (ASSUME, CHECK, REQUIRE, WRITE)
    if op.base_name.removesuffix("_") in _INTEGER_DIVISIONS:
        return not isinstance(node.type, TensorType) or not node.type.dtype.is_floating_point
    return not _is_infallible(op)


@functools.cache
def _is_infallible(op: AtenOp) -> bool:
    if op.is_random:
        return False
    is_tagged = torch.Tag.pointwise in op.tags or torch.Tag.reduction in op.tags
    return is_tagged or op.base_name.removesuffix("_") in _INFALLIBLE
