"""Lowers and fuses each distinct block of a graph once, and joins copies of their steps.

Blocks are equal by structure, so the layers of a model share theirs, within one graph or across
the parts of a backward. A block is kept for as long as a program uses it.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from firstlight.diagnostics import Phases
from firstlight.ir.expressions import Buffer
from firstlight.ir.graph import Graph, Node
from firstlight.ir.op import CONSTANT, VIEW
from firstlight.ops import is_heavy
from firstlight.passes.simplify import argument_key
from firstlight.schedule.aten_calls import lower_call
from firstlight.schedule.cuts import cut, is_free
from firstlight.schedule.early_writes import with_early_writes
from firstlight.schedule.fuse import fuse
from firstlight.schedule.lower import Lowering
from firstlight.schedule.steps import Fused, Plan, Ref, Variable


@dataclass(eq=False)
class Block:
    plan: Plan
    steps: list[Fused]


class Schedule(NamedTuple):
    plan: Plan
    steps: list[Fused]
    shared: set[Block]  # for the program to hold


_known: weakref.WeakValueDictionary[Hashable, Block] = weakref.WeakValueDictionary()


def schedule(
    graph: Graph, capabilities: Any, prefers_library: Callable[[Node], bool], phases: Phases
) -> Schedule:
    """``prefers_library`` is asked about each heavy op."""
    graph, in_place = with_early_writes(graph)
    declined = {node for node in graph.nodes if is_heavy(node) and prefers_library(node)}

    def make(part: Graph) -> Block:
        with phases.timing("lower"):
            plan = Lowering(part, lower_call, declined, in_place).run()
        with phases.timing("fuse"):
            steps = fuse(plan)
        plan.sequence, plan.homes = [], {}
        return Block(plan, steps)

    runs = cut(graph, in_place)
    if len(runs) == 1:
        whole = make(graph)
        result = Schedule(whole.plan, whole.steps, set())
    else:
        joiner = _Joiner(graph)
        for part in _as_graphs(graph, runs):
            key = _structure(part, declined, in_place)
            joiner.append(part, _known.get(key) or _known.setdefault(key, make(part)))
        result = joiner.finish()
    for ref in result.plan.outputs:
        ref.buffer.escapes = True
    return result


def _as_graphs(graph: Graph, runs: Sequence[Sequence[Node]]) -> list[Graph]:
    """Each has for its inputs the nodes before it that it reads. Large constants count as those."""
    parts, sizes = [], graph.sizes
    needed = set(graph.outputs)
    for run in reversed(runs):
        nodes = [node for node in run if node.op is not CONSTANT or is_free(node)]
        inside = {*nodes, sizes}
        outside = {x: None for node in nodes for x in node.inputs if x not in inside}
        views = [x for x in outside if x.op is VIEW]
        owners = {x.owner: None for x in outside}
        fills = [x for x in owners if is_free(x)]
        inputs = [x for x in owners if not is_free(x)]
        outputs = [node for node in nodes if node in needed]
        needed.update(inputs)
        parts.append(Graph([*inputs, *filter(None, [sizes])], [*fills, *views, *nodes], outputs))
    return parts[::-1]


def _structure(part: Graph, declined: Collection[Node], in_place: Collection[Node]) -> Hashable:
    """All that lowering looks at."""
    names = {node: f"%{i}" for i, node in enumerate((*part.inputs, *part.nodes))}
    key: list[Any] = [node.type for node in part.inputs]
    for node in part.nodes:
        args = (node.args[0].item(),) if node.op is CONSTANT else node.args
        marks = node in declined, node in in_place
        key.append((node.op, node.type, node.location, argument_key(args, names), marks))
    return *key, *map(names.__getitem__, part.outputs)


class _Places(dict[Any, Any]):
    """From a block's buffers and variables to the program's. Its own are new in each copy."""

    def __missing__(self, own: Buffer | Variable) -> Buffer | Variable:
        twin: Buffer | Variable
        if isinstance(own, Buffer):
            twin = Buffer(own.type, own.origin)
            twin.escapes = own.escapes
        else:
            twin = Variable()
        self[own] = twin
        return twin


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
