"""Lowers and fuses each distinct block of a graph once, and joins copies of their steps.

A block ends just before a GEMM, whose operands are stored in any case, and only where that loses no
fusion. This depends on nearby nodes alone, so equal layers give equal blocks. Those are shared
across graphs, for as long as some program uses them.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from firstlight.diagnostics import Phases
from firstlight.ir.capabilities import Capabilities
from firstlight.ir.expressions import Buffer
from firstlight.ir.graph import Graph, Node
from firstlight.ir.op import CONSTANT, UPDATE, VIEW
from firstlight.ir.types import TensorType
from firstlight.ops.factories import EMPTY, FULL
from firstlight.ops.table import is_gemm, record_of
from firstlight.passes.simplify import argument_key
from firstlight.schedule.early_writes import with_early_writes
from firstlight.schedule.fuse import fuse
from firstlight.schedule.lower import COPIES, Lowering
from firstlight.schedule.steps import Fused, Plan, Ref, Variable


@dataclass(eq=False)
class Block:
    plan: Plan
    steps: list[Fused]


class Schedule(NamedTuple):
    plan: Plan
    steps: list[Fused]
    shared: set[Block]  # the program holds these, which keeps them in the cache


_known: weakref.WeakValueDictionary[Hashable, Block] = weakref.WeakValueDictionary()


def schedule(
    graph: Graph, caps: Capabilities, prefers_library: Callable[[Node], bool], phases: Phases
) -> Schedule:
    """``prefers_library`` is asked about each GEMM op, and may leave it to ATen."""
    graph, in_place = with_early_writes(graph, caps)
    declined = {node for node in graph.nodes if is_gemm(node, caps) and prefers_library(node)}

    def make(part: Graph) -> Block:
        with phases.timing("lower"):
            plan = Lowering(part, caps, declined, in_place).run()
        with phases.timing("fuse"):
            steps = fuse(plan, caps)
        plan.sequence, plan.homes = [], {}
        return Block(plan, steps)

    runs = cut(graph, in_place, caps)
    if len(runs) == 1:
        whole = make(graph)
        result = Schedule(whole.plan, whole.steps, set())
    else:
        joiner = _Joiner(graph)
        for part in _as_graphs(graph, runs, caps):
            key = caps, _structure(part, declined, in_place)
            joiner.append(part, _known.get(key) or _known.setdefault(key, make(part)))
        result = joiner.finish()
    for ref in result.plan.outputs:
        ref.buffer.escapes = True
    return result


def _is_free(node: Node, caps: Capabilities) -> bool:
    """Whether the node costs nothing, so that each block that reads it can have a copy."""
    op = node.op
    if op is CONSTANT:
        return caps.can_access(node.type) and node.tensor.numel == 1
    return op is VIEW or (op in (FULL, EMPTY) and caps.can_access(node.type))


def cut(graph: Graph, in_place: set[Node], caps: Capabilities) -> list[Sequence[Node]]:
    nodes = graph.nodes
    gemms = {x for x in nodes if (stores := record_of(x.op).stores_operands) and stores(x)}
    if len(gemms) < 2:
        return [nodes]
    reaches = _reaches(graph, gemms, in_place, caps.max_fusion_distance)
    blocks: list[Sequence[Node]] = []
    start = end = reach = 0
    for place, node in enumerate(nodes):
        if node in gemms and end > start and reach < place:
            blocks.append(nodes[start:end])
            start = end
        if not _is_free(node, caps):
            end, reach = place + 1, max(reach, reaches.get(node, 0))
    return [*blocks, nodes[start:]]


def _reaches(graph: Graph, gemms: set[Node], in_place: set[Node], far: int) -> dict[Node, int]:
    """Map each node to the position of the last node that must be in the same block."""
    outputs = set(graph.outputs)
    unread: dict[Node, int] = {}
    reaches: dict[Node, int] = {}
    for place, node in enumerate(graph.nodes):
        if node.op is VIEW:
            continue
        for operand in node.inputs:
            owner = operand.owner
            is_near = place - unread.pop(owner, -far) < far
            is_plain = type(owner.type) is TensorType and owner not in in_place
            if (is_near and node not in gemms) or not is_plain:
                reaches[owner] = place
        # A node may reuse the memory of these operands for its result.
        takes_first = node.op is UPDATE or (node in outputs and node.op in COPIES)
        for operand in node.inputs[:1] if takes_first else node.written:
            reaches[operand.owner] = place
        unread[node] = place
    return reaches


def _as_graphs(graph: Graph, runs: Sequence[Sequence[Node]], caps: Capabilities) -> list[Graph]:
    """Make a graph of each run. Its inputs are the earlier nodes and large constants it reads."""
    parts, sizes = [], graph.sizes
    needed = set(graph.outputs)
    for run in reversed(runs):
        nodes = [node for node in run if node.op is not CONSTANT or _is_free(node, caps)]
        inside = {*nodes, sizes}
        outside = {x: None for node in nodes for x in node.inputs if x not in inside}
        views = [x for x in outside if x.op is VIEW]
        owners = {x.owner: None for x in outside}
        fills = [x for x in owners if _is_free(x, caps)]
        inputs = [x for x in owners if not _is_free(x, caps)]
        outputs = [node for node in nodes if node in needed]
        needed.update(inputs)
        parts.append(Graph([*inputs, *filter(None, [sizes])], [*fills, *views, *nodes], outputs))
    return parts[::-1]


def _structure(part: Graph, declined: Collection[Node], in_place: Collection[Node]) -> Hashable:
    """Return a key that holds all that lowering reads of a block."""
    names = {node: f"%{i}" for i, node in enumerate((*part.inputs, *part.nodes))}
    key: list[Any] = [node.type for node in part.inputs]
    for node in part.nodes:
        args = (node.args[0].item(),) if node.op is CONSTANT else node.args
        marks = node in declined, node in in_place
        key.append((node.op, node.type, node.location, argument_key(args, names), marks))
    return *key, *map(names.__getitem__, part.outputs)


class _Places(dict[Any, Any]):
    """Maps a block's buffers and variables to the program's, and makes those that are missing."""

    def __missing__(self, own: Buffer | Variable) -> Buffer | Variable:
        new = Buffer(own.type, own.origin, None, own.escapes) if type(own) is Buffer else Variable()
        self[own] = new
        return new


class _Joiner:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._buffers = {x: Buffer(x.tensor, "given") for x in graph.inputs if x is not graph.sizes}
        self._plan = Plan(list(self._buffers.values()), Variable() if graph.sizes else None)
        self._steps: list[Fused] = []
        self._blocks: set[Block] = set()

    def append(self, part: Graph, block: Block) -> None:
        plan, own = self._plan, block.plan
        if own.journal is not None:
            plan.journal = plan.journal or Variable()
        places = _Places({own.sizes: plan.sizes, own.journal: plan.journal, None: None})
        for node, buffer in zip(part.inputs, own.inputs, strict=False):
            places[buffer] = given = self._buffers.get(node) or self._constant(node)
            given.escapes |= buffer.escapes
        plan.constants.update({places[buffer]: x for buffer, x in own.constants.items()})
        self._steps += [step.moved(places) for step in block.steps]
        for node, ref in zip(part.outputs, own.outputs, strict=True):
            self._buffers[node] = places[ref.buffer]
        self._blocks.add(block)

    def _constant(self, node: Node) -> Buffer:
        buffer = self._buffers[node] = Buffer(node.tensor, "given")
        self._plan.constants[buffer] = node.args[0]
        return buffer

    def finish(self) -> Schedule:
        self._plan.outputs = [Ref(self._buffers[x], x.tensor) for x in self._graph.outputs]
        return Schedule(self._plan, self._steps, self._blocks)
