"""Ends the following of sizes: the graph gets its symbolic types, and the call its guard."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch

from firstlight.eager.segments import Segment
from firstlight.interpreter.native.signals import reraise_if_asynchronous
from firstlight.interpreter.state.ledger import Slot
from firstlight.ir.assumptions import Condition
from firstlight.ir.graph import Graph, Node
from firstlight.ir.op import INPUT, VIEW
from firstlight.ir.sizes import Symbol
from firstlight.ir.types import Shape, map_sizes
from firstlight.program.backward import Backward
from firstlight.program.size_guards import SizeGuard, Sources
from firstlight.program.tensor_guards import Edge

if TYPE_CHECKING:
    from firstlight.capture.context import TorchHost


@dataclass
class Settled:
    symbols: list[Symbol]
    sources: Sources
    conditions: list[Condition] = field(default_factory=list)  # those known before the graph runs
    edge_shapes: dict[Edge, Shape] = field(default_factory=dict)

    def guard(self, position: Callable[[Slot], int]) -> SizeGuard | None:
        if not self.symbols:
            return None
        return SizeGuard(self.symbols, self.sources, self.conditions, position)


def settle(
    host: TorchHost,
    graph: Graph,
    shown: Sequence[torch.Tensor],
    parts: list[Segment],
    backwards: dict[Segment, Backward],
) -> Settled:
    tracker = host.sizes
    annotations, assumptions = tracker.annotations, tracker.annotations.assumptions
    settled = Settled(assumptions.algebra.symbols, tracker.sources)
    if not settled.symbols:
        return settled
    shapes = _finish_second_run(host, shown, parts, backwards)
    settled.edge_shapes = {e: map_sizes(shape, assumptions.resolved) for e, shape in shapes.items()}

    annotations.apply()
    view_calls = host.recorder.view_calls
    for node, args in annotations.arguments.items():
        args = map_sizes(args, assumptions.resolved)
        if node.op is VIEW:
            view_calls[node] = view_calls[node][0]._replace(args=args), view_calls[node][1]
        else:
            node.args = args

    conditions = assumptions.conditions()
    settled.conditions = [condition for condition in conditions if not condition.size.is_unbacked]
    late = [condition for condition in conditions if condition.size.is_unbacked]
    graph.nodes = annotations.with_checks(graph.nodes, late)
    for backward in backwards.values():
        backward.nodes = annotations.with_checks(backward.nodes, late)
    nodes = (*graph.inputs, *graph.nodes, *(x for b in backwards.values() for x in b.nodes))
    if annotations.late or any(node.is_symbolic for node in nodes):
        graph.inputs.append(Node(INPUT, (), list))
    return settled


def _finish_second_run(
    host: TorchHost,
    shown: Sequence[torch.Tensor],
    parts: list[Segment],
    backwards: dict[Segment, Backward],
) -> dict[Edge, Shape]:
    tracker = host.sizes
    if tracker.second_run is not None:
        tracker.second_run.catch_up()
    if tracker.second_run is None or not tracker.has_symbols:
        return {}
    try:
        shapes = tracker.second_run.backward(shown, parts, backwards) if parts else {}
        tracker.second_run.check_views(shown)
    except Exception as error:
        reraise_if_asynchronous(error)
        tracker.give_up(error)
        return {}
    return shapes
