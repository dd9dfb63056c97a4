"""The passes, in order."""

from __future__ import annotations

import functools

from firstlight.diagnostics import Phases, is_strict, log
from firstlight.ir.graph import Graph
from firstlight.ir.printer import format_graph
from firstlight.ir.verifier import verify
from firstlight.passes import simplify
from firstlight.passes.functionalize import functionalize

PASSES = (
    functionalize,
    simplify.unify_factories,
    simplify.fold_constants,
    simplify.merge_common_subexpressions,
    simplify.remove_dead_code,
)


def optimize(graph: Graph, phases: Phases) -> Graph:
    """From a recorded graph to a simplified functional one."""
    log("graph", functools.partial(format_graph, graph, "recorded"))
    if is_strict():
        verify(graph, functional=False)
    for run in PASSES:
        with phases.timing("passes"):
            graph = run(graph)
        log("passes", functools.partial(format_graph, graph, f"after_{run.__name__}"))
        if is_strict():
            verify(graph, functional=True)
    return graph
