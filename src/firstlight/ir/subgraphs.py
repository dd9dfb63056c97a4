"""Makes functional graphs from lists of nodes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from firstlight.ir.graph import Graph, Node
from firstlight.ir.op import CONSTANT, COPY, INPUT, VIEW, WRITE
from firstlight.ir.sizes import hint
from firstlight.ir.types import TensorType


def close(inputs: list[Node], nodes: Iterable[Node], outputs: Iterable[Node]) -> Graph:
    """Make a functional graph: each output gets memory of its own, and the writes go last."""
    graph, writes = Graph(inputs), list[Node]()
    for node in nodes:
        (writes if node.op is WRITE else graph.nodes).append(node)
    taken: set[Node] = set()
    for node in outputs:
        if node in taken or node.op in (INPUT, VIEW, CONSTANT):
            node = graph.add(COPY, (node,), node.tensor.at(0), node.location)
        taken.add(node)
        graph.outputs.append(node)
    graph.nodes += writes
    return graph


def extract(
    saved: list[Node], body: Graph, gives_views: bool = True
) -> tuple[Graph, list[TensorType | None]]:
    """Make a backward's graph, which computes each unsaved forward value just before its first use.

    Also return, for each output, the view of it that is the gradient, or None for the output as is.
    """
    inputs = [Node(INPUT, (), node.type) for node in saved]
    copies: dict[Any, Node] = dict(zip(saved, inputs, strict=True))
    copies.update((node, node) for node in body.inputs)
    nodes = []
    for goal in (*body.nodes, *body.outputs):
        pending = [goal]
        while pending:
            node = pending[-1]
            missing = [operand for operand in node.inputs if operand not in copies]
            if node in copies or not missing:
                pending.pop()
                if node not in copies:
                    nodes.append(copies.setdefault(node, node.rewired(copies)))
            else:
                pending += missing

    # A gradient that is all of a fresh tensor, transposed or reshaped, needs no copy.
    outputs, views = [], list[TensorType | None]()
    for gradient in map(copies.__getitem__, body.outputs):
        owner = gradient.owner.tensor
        is_whole = (
            hint(owner.numel - gradient.tensor.span) <= 0 and owner.dtype == gradient.tensor.dtype
        )
        is_viewed = gives_views and gradient.op is VIEW and is_whole
        outputs.append(gradient.owner if is_viewed else gradient)
        views.append(gradient.tensor if is_viewed else None)
    return close([*inputs, *body.inputs], nodes, outputs), views
