"""Cuts a graph into blocks, at places that nothing would be fused across.

A cut comes just before a matrix product, whose operands are stored in any case, and only where no
other value is still on its way into its first reader. It depends on the nodes nearby alone, so
equal layers are cut alike.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from firstlight.ir.expressions import HALF_TYPES
from firstlight.ir.graph import Graph, Node, leaves
from firstlight.ir.op import CONSTANT, COPY, UPDATE, VIEW
from firstlight.ir.types import TensorType
from firstlight.ops import fits_kernels

_PRODUCTS = {"aten.mm.default", "aten.addmm.default"}
_FILLS = {"aten.full.default", "aten.empty_strided.default"}
_FAR = 200  # in nodes: a value whose first reader is further off is stored where it is made


def is_free(node: Node) -> bool:
    """Whether it costs nothing, so that each block that reads it can have its own."""
    op = node.op
    if op is CONSTANT:
        return fits_kernels(node.type) and node.tensor.numel == 1
    return op is VIEW or (op.name in _FILLS and fits_kernels(node.type))


def cut(graph: Graph, in_place: Collection[Node]) -> list[Sequence[Node]]:
    """``in_place`` has the nodes that write to an input early."""
    nodes = graph.nodes
    products = set(filter(_stores_its_operands, nodes))
    if len(products) < 2:
        return [nodes]
    reaches = _reaches(graph, products, in_place)
    blocks: list[Sequence[Node]] = []
    start = end = reach = 0
    for place, node in enumerate(nodes):
        if node in products and end > start and reach < place:
            blocks.append(nodes[start:end])
            start = end
        if not is_free(node):
            end, reach = place + 1, max(reach, reaches.get(node, 0))
    return [*blocks, nodes[start:]]


def _stores_its_operands(node: Node) -> bool:
    name = node.op.name
    if name == "aten.convolution.default":
        *_, is_transposed, _, groups = node.args
        if is_transposed or groups != 1:
            return False
    elif name not in _PRODUCTS:
        return False
    return node.tensor.dtype not in HALF_TYPES  # which are widened on their way there


def _reaches(graph: Graph, products: set[Node], in_place: Collection[Node]) -> dict[Node, int]:
    """For each node, the place of the last one that must be in its block."""
    outputs = set(graph.outputs)
    unread: dict[Node, int] = {}
    reaches: dict[Node, int] = {}
    for place, node in enumerate(graph.nodes):
        if node.op is VIEW:
            continue
        for operand in node.inputs:
            owner = operand.owner
            is_near = place - unread.pop(owner, -_FAR) < _FAR
            is_plain = type(owner.type) is TensorType and owner not in in_place
            if (is_near and node not in products) or not is_plain:
                reaches[owner] = place
        for operand in _reused(node, outputs):
            reaches[operand.owner] = place
        unread[node] = place
    return reaches


def _reused(node: Node, outputs: set[Node]) -> Sequence[Node]:
    """The operands whose memory a node may take for its result."""
    op = node.op
    if op is UPDATE or (node in outputs and (op is COPY or op.name == "aten.clone.default")):
        return node.inputs[:1]
    return leaves([node.args[position] for position in op.writes], Node) if op.writes else ()
