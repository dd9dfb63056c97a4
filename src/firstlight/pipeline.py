"""The passes, in order."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from firstlight.backends import Stages
from firstlight.diagnostics import Phases, is_strict, log, warn_once
from firstlight.ir.evaluator import Evaluator
from firstlight.ir.graph import Graph
from firstlight.ir.printer import format_graph
from firstlight.ir.verifier import verify
from firstlight.passes import simplify
from firstlight.passes.functionalize import functionalize
from firstlight.passes.partition import partition
from firstlight.program.backward import BackwardGraph
from firstlight.program.recording import Recording, Variation
from firstlight.runtime import forking  # noqa: F401
from firstlight.runtime.build import Executable, other_devices

SIMPLIFICATIONS = (
    simplify.fold_constants,
    simplify.merge_common_subexpressions,
    simplify.remove_dead_code,
)


@dataclass(frozen=True)
class Pipeline:
    backend: Any  # "native", "aten", or a function from an FX graph and inputs to a callable
    memory_budget: float
    background: bool
    dynamic: bool | None = None
    freeze: bool = False
    is_private: bool = False

    def private(self) -> Pipeline:
        return replace(self, is_private=True)

    @property
    def variation(self) -> Variation:
        varies = self.dynamic is not False
        # Another backend would need torch's own symbols, and sympy with them.
        return Variation(varies, varies and not callable(self.backend), bool(self.dynamic))

    def split(self, recording: Recording, phases: Phases) -> tuple[Graph, list[BackwardGraph]]:
        """From a recording to functional graphs: the forward, and a backward for each segment."""
        graph = recording.graph
        _observe(graph, "recorded", not self.is_private, functional=False)
        backwards = [segment.backward for segment in recording.output_plan.segments]
        if not backwards:
            with phases.timing("functionalize"):
                return functionalize(graph), []
        with phases.timing("partition"):
            return partition(graph, backwards, recording.checkpointed, self.memory_budget)

    def simplify(self, graph: Graph, phases: Phases) -> Graph:
        graph = simplified(graph, phases, not self.is_private)
        log("graph", functools.partial(format_graph, graph, "graph", not self.is_private))
        return graph

    def build(self, graph: Graph, phases: Phases, weights: Sequence[int]) -> Stages[Executable]:
        """``weights`` has the positions of the inputs that ``freeze`` applies to."""
        if callable(self.backend):
            from firstlight.backends.fx import ForeignProgram

            return ForeignProgram(graph, self.backend, phases)
        if self.backend == "aten":
            return Evaluator(graph)
        if devices := ", ".join(sorted(other_devices(graph))):
            warn_once(f"kernels are generated for the CPU only; graphs on {devices} replay on ATen")
            return Evaluator(graph)
        with phases.timing("import"):
            from firstlight.backends.cpu.build import program_stages
        frozen = weights if self.freeze else ()
        return (yield from program_stages(graph, phases, frozen=frozen, is_private=self.is_private))


def simplified(graph: Graph, phases: Phases, shows_numbers: bool = True) -> Graph:
    _observe(graph, "functional", shows_numbers)
    for run in SIMPLIFICATIONS:
        with phases.timing("simplify"):
            graph = run(graph)
        _observe(graph, f"after_{run.__name__}", shows_numbers)
    return graph


def optimize(recorded: Graph, phases: Phases) -> Graph:
    """From a recorded graph with no backward to the graph that is built."""
    return simplified(functionalize(recorded), phases)


def _observe(graph: Graph, name: str, shows_numbers: bool, functional: bool = True) -> None:
    log("passes", functools.partial(format_graph, graph, name, shows_numbers))
    if is_strict():
        verify(graph, functional=functional)
