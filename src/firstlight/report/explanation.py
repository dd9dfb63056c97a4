"""The report that ``firstlight.explain`` gives."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from firstlight.diagnostics import Refusal

if TYPE_CHECKING:
    from firstlight.runtime.dispatch import Dispatcher, Entry


@dataclass(frozen=True)
class GraphReport:
    """One capture that can replay. Kernels and library calls are counted once they are built."""

    cause: str | None  # why the capture before it did not serve
    ops: int
    guards: int
    tensors: int
    is_built: bool
    kernels: int
    launches: int
    library_calls: int
    backward_nodes: int
    replays: int
    seconds: dict[str, float]  # by phase


@dataclass(frozen=True)
class FallbackReport:
    """One reason for which calls run eagerly."""

    reason: str
    detail: str
    advice: str
    file: str
    line: int
    calls: int


@dataclass(frozen=True, repr=False)
class Explanation:
    name: str
    graphs: tuple[GraphReport, ...]
    fallbacks: tuple[FallbackReport, ...]

    def __repr__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        if not self.graphs and not self.fallbacks:
            yield f"{self.name}: nothing has been captured"
            return
        counts = _count(len(self.graphs), "graph"), _count(len(self.fallbacks), "fallback")
        yield f"{self.name}: {', '.join(counts)}"
        for number, graph in enumerate(self.graphs, 1):
            yield f"graph {number}: {_count(graph.ops, 'op')}, {_count(graph.replays, 'replay')}"
            if graph.cause is not None:
                yield f"  captured because {graph.cause}"
            yield f"  {_count(graph.guards, 'guard')} on Python state, {graph.tensors} on tensors"
            if graph.is_built:
                yield (
                    f"  {_count(graph.kernels, 'kernel')} in {graph.launches} launches, "
                    f"{_count(graph.library_calls, 'library call')}"
                )
            else:
                yield "  not built: that waits for a call that can replay it"
            if graph.backward_nodes:
                yield f"  {_count(graph.backward_nodes, 'autograd node')}"
            phases = ", ".join(f"{name} {s * 1e3:.0f}" for name, s in graph.seconds.items())
            yield f"  {sum(graph.seconds.values()) * 1e3:.0f} ms: {phases}"
        for fallback in self.fallbacks:
            yield f"eager, {_count(fallback.calls, 'call')}: {fallback.file}:{fallback.line}"
            yield f"  {fallback.detail} [{fallback.reason}]"
            yield f"  {fallback.advice}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def explain(dispatchers: list[Dispatcher]) -> Explanation:
    graphs, fallbacks = [], []
    for dispatcher in dispatchers:
        for entry in dispatcher.entries:
            if entry.refusal is None:
                graphs.append(_graph_report(entry))
            else:
                fallbacks.append(_fallback_report(entry.refusal, entry.calls + 1))
        fallbacks += [_fallback_report(*item) for item in dispatcher.standing_refusals.items()]
    return Explanation(dispatchers[0].name, tuple(graphs), tuple(fallbacks))


def _graph_report(entry: Entry) -> GraphReport:
    replay = entry.replay
    programs = [replay.program, *[segment.program for segment in replay.segments]] if replay else []

    def total(name: str) -> int:
        return sum(getattr(program, name, 0) for program in programs)

    return GraphReport(
        cause=entry.cause,
        ops=entry.op_count,
        guards=len(entry.conditions.guards),
        tensors=len(entry.conditions.tensor_slots),
        is_built=replay is not None,
        kernels=total("kernels"),
        launches=total("launches"),
        library_calls=total("library_calls"),
        backward_nodes=len(replay.segments) if replay else 0,
        replays=entry.calls,
        seconds=dict(entry.phases),
    )


def _fallback_report(refusal: Refusal, calls: int) -> FallbackReport:
    reason = refusal.reason
    return FallbackReport(reason.name, refusal.detail, reason.value, *refusal.location, calls)
