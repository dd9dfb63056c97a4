"""The sweep over a functional graph in which simplifications are written."""

from __future__ import annotations

from collections.abc import Callable

from firstlight.ir.graph import Graph, Node
from firstlight.ir.op import INPUT
from firstlight.ir.subgraphs import close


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
