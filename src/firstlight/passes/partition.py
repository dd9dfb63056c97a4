"""Functionalizes a forward together with its backwards, and splits them at the values to save."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from firstlight.capture.backward import Backward
from firstlight.capture.subclasses import leaves_of
from firstlight.ir.graph import Graph, Node
from firstlight.ir.op import INPUT, VIEW, aten_op
from firstlight.ir.types import TensorType
from firstlight.passes.functionalize import Functionalizer
from firstlight.passes.rewrite import close
from firstlight.passes.saving import Saver

_CAST = aten_op(torch.ops.aten._to_copy.default)
_COPY_INTO = aten_op(torch.ops.aten.copy_.default)


@dataclass
class BackwardGraph:
    """Its inputs are the saved values, the unpacked ones, and the tangents' plain tensors."""

    graph: Graph
    saved: list[int]  # places among the forward's inputs, followed by its outputs
    views: list[TensorType | None]  # by output, how to view it to get the gradient


def partition(
    recorded: Graph,
    backwards: Sequence[Backward],
    checkpointed: Collection[Node],
    memory_budget: float,
) -> tuple[Graph, list[BackwardGraph]]:
    """The forward's outputs are the recorded ones, and then those that only backwards read."""
    joint = Functionalizer(recorded.inputs)
    nodes = joint.graph.nodes
    to_repeat: set[Node] = set()
    for node in recorded.nodes:
        start = len(nodes)
        for step in (node, *_through_bool(node)):
            joint.visit(step)
        if node in checkpointed:
            to_repeat.update(nodes[start:])
    outputs = [joint.read(node) for node in recorded.outputs]
    joint.write_back()
    forward_nodes = nodes[:]

    visible = {node: i for i, node in enumerate((*recorded.inputs, *recorded.outputs))}
    read_again = {x.owner for node in checkpointed for x in node.inputs if x.owner.op is INPUT}
    private: dict[Node, int] = {}
    graphs = []
    for backward in backwards:
        # What the user can change, we may rely on only if eager does, with a version check.
        free = {}
        for owner in (*backward.reads, *read_again):
            if owner in visible and (contents := joint.read(owner)).op is not VIEW:
                free[contents] = visible[owner]
        own_inputs = [*backward.unpacked.values()]
        own_inputs += [leaf for tangent in backward.tangents for leaf in leaves_of(tangent)]
        body, gradients = _functional_backward(joint, backward, own_inputs)

        made = {*own_inputs, *body}
        operands = (operand for node in body for operand in node.inputs)
        needed = {node.owner: None for node in (*operands, *gradients) if node.owner not in made}
        saved = Saver(needed, free, to_repeat).choose(memory_budget)
        graph, views = _extract(saved, own_inputs, body, gradients)
        places = [
            free[node] if node in free else private.setdefault(node, len(visible) + len(private))
            for node in saved
        ]
        graphs.append(BackwardGraph(graph, places, views))
    return close(recorded.inputs, forward_nodes, [*outputs, *private]), graphs


def _through_bool(node: Node) -> tuple[Node, ...]:
    """Pass a random mask through bool, so that the cut can save it at a byte an element."""
    if getattr(node.op, "base_name", None) != "bernoulli_":
        return ()
    mask = node.args[0]
    type = mask.tensor
    if not type.is_dense or type.dtype.itemsize == 1:
        return ()
    small = TensorType(torch.bool, type.shape, type.strides, device=type.device)
    cast = Node(_CAST, tuple(_CAST.bind([mask], {"dtype": torch.bool})), small, node.location)
    return cast, Node(_COPY_INTO, (mask, cast, False), (), node.location)


def _functional_backward(
    joint: Functionalizer, backward: Backward, inputs: list[Node]
) -> tuple[list[Node], list[Node]]:
    """The live nodes of a backward, without views, and its results."""
    start = len(joint.graph.nodes)
    for node in inputs:
        joint.add_input(node)
    for node in backward.nodes:
        joint.visit(node)
    gradients = [joint.read(leaf) for tree in backward.gradients for leaf in leaves_of(tree)]
    live, body = {node.owner for node in gradients}, []
    for node in reversed(joint.graph.nodes[start:]):
        if node in live:
            live.update(operand.owner for operand in node.inputs)
            body.append(node)
    return body[::-1], gradients


def _extract(
    saved: list[Node], own_inputs: list[Node], body: list[Node], gradients: list[Node]
) -> tuple[Graph, list[TensorType | None]]:
    """Each value that is computed again comes just before its first use."""
    inputs = [Node(INPUT, (), node.type) for node in saved]
    twins: dict[Any, Node] = dict(zip(saved, inputs, strict=True))
    twins.update((node, node) for node in own_inputs)
    nodes = []
    for goal in (*body, *gradients):
        pending = [goal]
        while pending:
            node = pending[-1]
            missing = [operand for operand in node.inputs if operand not in twins]
            if node in twins or not missing:
                pending.pop()
                if node not in twins:
                    nodes.append(twins.setdefault(node, node.rewired(twins)))
            else:
                pending += missing

    # A gradient that is all of a fresh tensor, transposed or reshaped, needs no copy.
    outputs, views = [], list[TensorType | None]()
    for gradient in map(twins.__getitem__, gradients):
        owner = gradient.owner.tensor
        is_whole = owner.numel <= gradient.tensor.span and owner.dtype == gradient.tensor.dtype
        is_viewed = gradient.op is VIEW and is_whole
        outputs.append(gradient.owner if is_viewed else gradient)
        views.append(gradient.tensor if is_viewed else None)
    return close([*inputs, *own_inputs], nodes, outputs), views
