"""Constant folding, common subexpressions and dead code. None changes any bit of a result."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from firstlight.diagnostics import CheckFailedError
from firstlight.ir.evaluator import evaluate
from firstlight.ir.graph import Graph, Node
from firstlight.ir.op import ASSUME, CHECK, CONSTANT, REQUIRE, VIEW
from firstlight.ir.types import CPU, TensorType
from firstlight.ops.factories import EMPTY, FULL
from firstlight.ops.table import has_effect, record_of
from firstlight.passes.rewrite import rewrite
from firstlight.trees import map_leaves

# Larger values are cheaper to compute inside a kernel than to keep and load.
MAX_FOLDED_ELEMENTS = 1 << 16
MAX_FOLDED_BYTES = 64 << 20


def fold_constants(graph: Graph) -> Graph:
    """Compute now the small values that depend on no input, such as positions and masks."""
    known: dict[Node, Any] = {}
    budget = MAX_FOLDED_BYTES

    def replace(node: Node) -> Node | None:
        nonlocal budget
        if record_of(node.op).is_ordered or not all(value in known for value in node.inputs):
            return node
        if node.op is ASSUME or node.is_symbolic:
            return node
        tensors = [type for type in node.result_types if isinstance(type, TensorType)]
        if any(type.span > MAX_FOLDED_ELEMENTS or type.device != CPU for type in tensors):
            return node
        budget -= sum(type.nbytes for type in tensors)
        if budget < 0:
            return node
        try:
            value = evaluate(node, map_leaves(node.args, Node, known.__getitem__))
        except CheckFailedError:
            return node  # the check read uninitialized memory, so each run must decide it
        if node.op is CHECK or node.op is REQUIRE:
            return None
        if isinstance(node.type, TensorType) and node.op not in (CONSTANT, VIEW, FULL, EMPTY):
            node = Node(CONSTANT, (value,), node.type, node.location)
        known[node] = value
        return node

    return rewrite(graph, replace)


def merge_common_subexpressions(graph: Graph) -> Graph:
    first_seen: dict[Any, Node] = {}

    def replace(node: Node) -> Node:
        if record_of(node.op).is_ordered:
            return node
        return first_seen.setdefault((node.op, node.type, argument_key(node.args)), node)

    return rewrite(graph, replace)


def argument_key(arg: Any, names: Mapping[Node, str] | None = None) -> Any:
    """Make a hashable key of an argument. A node is its own key, unless ``names`` are given."""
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
