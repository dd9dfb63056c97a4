"""What the passes share: the sweep, and the closing of a functional graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from firstlight.ir.graph import Graph, Node
from firstlight.ir.op import CONSTANT, COPY, INPUT, VIEW, WRITE


def rewrite(graph: Graph, replace: Callable[[Node], Node | None]) -> Graph:
    """Pass each node of a functional graph through ``replace``, with its inputs replaced already.

    ``replace`` returns the node itself, an equal one that is new or earlier, or None to drop it.
    """
    replacements: dict[Node, Node] = {}
    kept: dict[Node, None] = {}
    for node in graph.nodes:
        replacement = replace(node.rewired(replacements))
        if replacement is not None:
            replacements[node] = replacement
            if replacement.op is not INPUT:
                kept[replacement] = None
    return close(graph.inputs, kept, [replacements[node] for node in graph.outputs])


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
