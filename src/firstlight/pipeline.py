"""The graph passes, in order: from a recording to the functional graphs that a backend builds."""

from __future__ import annotations

import functools

from firstlight.backends import Executable
from firstlight.backends.aten import AtenExecutable
from firstlight.diagnostics import Phases, is_strict, log
from firstlight.ir.graph import Graph
from firstlight.ir.printer import format_graph
from firstlight.ir.verifier import verify
from firstlight.passes import simplify
from firstlight.passes.functionalize import functionalize
from firstlight.passes.partition import partition
from firstlight.program.backward import BackwardGraph
from firstlight.program.recording import Recording
from firstlight.runtime.build import Compiler

SIMPLIFICATIONS = (
    simplify.fold_constants,
    simplify.merge_common_subexpressions,
    simplify.remove_dead_code,
)


class Pipeline(Compiler):
    def split(self, recording: Recording, phases: Phases) -> tuple[Graph, list[BackwardGraph]]:
        graph = recording.graph
        self._observe(graph, "recorded", functional=False)
        backwards = [segment.backward for segment in recording.output_plan.segments]
        if not backwards:
            with phases.timing("functionalize"):
                return functionalize(graph), []
        budget, capabilities = self.memory_budget, self.backend.capabilities
        with phases.timing("partition"):
            return partition(graph, backwards, recording.checkpointed, budget, capabilities)

    def simplify(self, graph: Graph, phases: Phases) -> Graph:
        self._observe(graph, "functional")
        for run in SIMPLIFICATIONS:
            with phases.timing("simplify"):
                graph = run(graph)
            self._observe(graph, f"after_{run.__name__}")
        log("graph", functools.partial(format_graph, graph, "graph", not self.is_private))
        return graph

    def on_aten(self, graph: Graph) -> Executable:
        return AtenExecutable(graph)

    def _observe(self, graph: Graph, name: str, functional: bool = True) -> None:
        log("passes", functools.partial(format_graph, graph, name, not self.is_private))
        if is_strict():
            verify(graph, functional=functional)
