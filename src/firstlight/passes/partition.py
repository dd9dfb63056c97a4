"""Functionalizes a forward together with its backwards, and splits them at the values to save."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch

from firstlight.ir.capabilities import Capabilities
from firstlight.ir.graph import Graph, Node
from firstlight.ir.op import ASSUME, INPUT, aten_op
from firstlight.ir.subgraphs import close, extract
from firstlight.ir.types import TensorType
from firstlight.passes.functionalize import Functionalizer
from firstlight.passes.rematerialize import Saver, choose_saved
from firstlight.program.backward import Backward, BackwardGraph
from firstlight.program.subclasses import leaves_of

_CAST = aten_op(torch.ops.aten._to_copy.default)


def partition(
    recorded: Graph,
    backwards: Sequence[Backward],
    checkpointed: Collection[Node],
    memory_budget: float,
    caps: Capabilities,
) -> tuple[Graph, list[BackwardGraph]]:
    """The forward's outputs are the recorded ones, and then those that only backwards read."""
    joint = Functionalizer(recorded.inputs)
    nodes = joint.graph.nodes
    to_repeat: set[Node] = set()
    for node in recorded.nodes:
        start = len(nodes)
        joint.visit(node)
        if node.op.base_name == "bernoulli_":
            _pass_through_bool(joint, node.args[0])
        if node in checkpointed and all(target.owner in checkpointed for target in node.written):
            to_repeat.update(nodes[start:])
    outputs = [joint.read(node) for node in recorded.outputs]
    joint.write_back()
    forward_nodes = nodes[:]

    visible = {node: i for i, node in enumerate((*recorded.inputs, *recorded.outputs))}
    # The program can change its tensors before the backward, and a write through `.data` bumps no
    # version counter. So a backward reads them just where eager's does, and recomputes nothing from
    # them, unless a checkpoint or a memory budget asks for that.
    is_on_budget = memory_budget < 1
    sources = {x.owner for node in checkpointed for x in node.inputs if x.owner.op is INPUT}
    read = {owner: None for b in backwards for owner in b.reads if owner in visible}
    if is_on_budget:
        sources |= {owner for owner in read if owner.op is INPUT}
    else:
        for owner in [owner for owner in read if owner not in sources]:
            joint.store(owner, Node(INPUT, (), owner.type))
    bodies, savers, places = [], [], []
    for backward in backwards:
        owners = [owner for owner in (*backward.reads, *sources) if owner in visible]
        free = {joint.read(owner): owner for owner in owners}
        body = _functional_backward(joint, backward)
        made = {*body.inputs, *body.nodes}
        operands = (*(x for node in body.nodes for x in node.inputs), *body.outputs)
        operands += tuple(map(joint.read, backward.reads))  # for a fallback to eager
        needed = {node.owner: None for node in operands if node.owner not in made}
        bodies.append(body)
        savers.append(Saver(needed, free, to_repeat, caps))
        places.append(free)

    private: dict[Node, int] = {}
    graphs = []
    cuts = choose_saved(savers, memory_budget)
    for backward, body, free, saved in zip(backwards, bodies, places, cuts, strict=True):
        for node in saved:
            if node not in free:
                private.setdefault(node, len(visible) + len(private))
        where = [visible[free[node]] if node in free else private[node] for node in saved]
        graph, views = extract(saved, body)
        graph.inputs += filter(None, [recorded.sizes])
        shared = {free[node]: i for i, node in enumerate(saved) if node in free}
        recomputed_from = set(shared) if is_on_budget else sources & shared.keys()
        reads = {owner: joint.read(owner) for owner in backward.reads}
        graphs.append(
            BackwardGraph(graph, where, views, shared, recomputed_from, is_on_budget, saved, reads)
        )
    return close(recorded.inputs, forward_nodes, [*outputs, *private]), graphs


def _pass_through_bool(joint: Functionalizer, mask: Node) -> None:
    """Cast a random mask to bool and back, so that the cut can save it at a byte an element."""
    value, type = joint.read(mask), mask.tensor
    if type.is_dense and type.dtype.itemsize > 1:
        for dtype in (torch.bool, type.dtype):
            args = tuple(_CAST.bind([value], {"dtype": dtype}))
            cast = TensorType(dtype, type.shape, type.strides, device=type.device)
            value = joint.graph.add(_CAST, args, cast, value.location)
        joint.store(mask, value)


def _functional_backward(joint: Functionalizer, backward: Backward) -> Graph:
    """Collect a backward's live nodes, without views. They still read the forward's nodes."""
    start = len(joint.graph.nodes)
    inputs = [*backward.unpacked.values()]
    inputs += [leaf for tangent in backward.tangents for leaf in leaves_of(tangent)]
    for node in inputs:
        joint.add_input(node)
    for node in backward.nodes:
        joint.visit(node)
    gradients = [joint.read(leaf) for tree in backward.gradients for leaf in leaves_of(tree)]
    live, body = {node.owner for node in gradients}, []
    for node in reversed(joint.graph.nodes[start:]):
        if node in live or node.op is ASSUME:
            live.update(operand.owner for operand in node.inputs)
            body.append(node)
    return Graph(inputs, body[::-1], gradients)
