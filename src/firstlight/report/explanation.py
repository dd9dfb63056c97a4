"""The facts that ``firstlight.explain`` gives, and how they print in a terminal."""

from __future__ import annotations

import collections
import linecache
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from firstlight.diagnostics import UNKNOWN_LOCATION, Location, Refusal, Span

if TYPE_CHECKING:
    from firstlight.runtime.cache import Entry
    from firstlight.runtime.dispatch import Dispatcher

_LISTED = 5  # source lines and kernels of a graph, in a terminal


@dataclass(frozen=True)
class SourceLine:
    location: Location
    ops: int

    @property
    def text(self) -> str:
        return linecache.getline(*self.location).strip()


@dataclass(frozen=True)
class KernelReport:
    name: str
    part: str  # the forward, or which node of the backward
    seconds: float | None  # in all replays together; only a profile measures it


@dataclass(frozen=True)
class GraphReport:
    """One capture that can replay. Kernels and library calls are counted once they are built."""

    cause: str | None  # why the capture before it did not serve
    fix: str | None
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
    spans: tuple[Span, ...]
    sources: tuple[SourceLine, ...]  # those with the most ops first
    kernel_list: tuple[KernelReport, ...]  # the slowest first
    split: FallbackReport | None = None  # where and why it ends before the call does

    def facts(self) -> Iterator[str]:
        if self.cause is not None:
            yield f"captured because {self.cause}"
            yield f"fix: {self.fix}"
        if self.split is not None:
            yield f"ends at {self.split.file}:{self.split.line}"
            yield from self.split.facts()
        yield f"{count(self.guards, 'guard')} on Python state, {self.tensors} on tensors"
        if self.is_built:
            yield (
                f"{count(self.kernels, 'kernel')} in {count(self.launches, 'launch', 'launches')}, "
                f"{count(self.library_calls, 'library call')}"
            )
        else:
            yield "not built: that waits for a call that can replay it"
        if self.backward_nodes:
            yield count(self.backward_nodes, "autograd node")
        phases = sorted(self.seconds.items(), key=lambda phase: -phase[1])
        listed = [f"{name} {s * 1e3:.0f}" for name, s in phases if s >= 0.0005]
        yield "; ".join([f"compiled in {sum(self.seconds.values()) * 1e3:.0f} ms", *listed])

    def heading(self, number: int) -> str:
        return f"graph {number}: {count(self.ops, 'op')}, {count(self.replays, 'replay')}"


@dataclass(frozen=True)
class FallbackReport:
    """One reason for which calls run eagerly."""

    reason: str
    detail: str
    advice: str
    file: str
    line: int
    calls: int
    spans: tuple[Span, ...]  # of the capture that found it

    def facts(self) -> Iterator[str]:
        if text := linecache.getline(self.file, self.line).strip():
            yield text
        yield f"{self.detail} [{self.reason}]"
        yield f"fix: {self.advice}"

    def heading(self) -> str:
        return f"eager, {count(self.calls, 'call')}: {self.file}:{self.line}"


@dataclass(frozen=True, repr=False)
class Explanation:
    name: str
    graphs: tuple[GraphReport, ...]
    fallbacks: tuple[FallbackReport, ...]

    def heading(self) -> str:
        if not self.graphs and not self.fallbacks:
            return f"{self.name}: nothing has been captured"
        graphs, fallbacks = count(len(self.graphs), "graph"), count(len(self.fallbacks), "fallback")
        return f"{self.name}: {graphs}, {fallbacks}"

    def __repr__(self) -> str:
        lines = [self.heading()]
        for number, graph in enumerate(self.graphs, 1):
            lines += [graph.heading(number), *[f"  {fact}" for fact in graph.facts()]]
            sources = [f"{count(s.ops, 'op')} at {s.location}: {s.text}" for s in graph.sources]
            lines += _abridged(sources, "line")
            lines += _abridged([f"{k.part}: {k.name}" for k in graph.kernel_list], "kernel")
        for fallback in self.fallbacks:
            lines += [fallback.heading(), *[f"  {fact}" for fact in fallback.facts()]]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        from firstlight.report import page

        return page.section(self)


def count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def _abridged(items: list[str], noun: str) -> list[str]:
    rest = [f"and {count(len(items) - _LISTED, f'more {noun}')}"] if len(items) > _LISTED else []
    return [f"    {item}" for item in (*items[:_LISTED], *rest)]


def explain(dispatchers: Sequence[Dispatcher]) -> Explanation:
    graphs, fallbacks = [], []
    for dispatcher in dispatchers:
        for entry in dispatcher.entries:
            if entry.refusal is None:
                graphs.append(_graph_report(entry))
                counts = entry.replay.fallbacks() if entry.replay else {}
                fallbacks += [_fallback_report(*item, ()) for item in counts.items()]
            else:
                fallbacks.append(
                    _fallback_report(entry.refusal, entry.calls + 1, entry.phases.spans)
                )
        fallbacks += [_fallback_report(*item, ()) for item in dispatcher.standing_refusals.items()]
    return Explanation(dispatchers[0].name, tuple(graphs), tuple(fallbacks))


def _graph_report(entry: Entry) -> GraphReport:
    from firstlight.runtime.build import Built

    replay = entry.replay
    parts: list[tuple[str, Any]] = []
    if replay is not None:
        parts.append(("forward", replay.program))
        parts += [(f"backward {n}", s.program) for n, s in enumerate(replay.segments, 1)]
    parts = [(part, built) for part, built in parts if isinstance(built, Built)]
    graph = entry.recording.graph if entry.recording else parts[0][1].graph
    lines = collections.Counter(n.location for n in graph.nodes if n.location != UNKNOWN_LOCATION)

    def total(name: str) -> int:
        return sum(getattr(built.program, name, 0) for _, built in parts)

    return GraphReport(
        cause=entry.cause,
        fix=entry.cause and _fix(entry.cause),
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
        spans=tuple(entry.phases.spans),
        sources=tuple(SourceLine(*line) for line in lines.most_common()),
        kernel_list=_kernel_reports(parts),
        split=_fallback_report(entry.graph_break, entry.calls + 1, ())
        if entry.graph_break
        else None,
    )


def _kernel_reports(parts: Sequence[tuple[str, Any]]) -> tuple[KernelReport, ...]:
    from firstlight.backends.cpu.profile import kernel_names

    reports = [
        KernelReport(name, part, built.kernel_seconds.get(name))
        for part, built in parts
        for name in dict.fromkeys([*kernel_names(built.program).values(), *built.kernel_seconds])
    ]
    return tuple(sorted(reports, key=lambda report: -(report.seconds or 0)))


def _fix(cause: str) -> str:
    from firstlight.program.torch_state import TorchState

    if cause.startswith(tuple(name.replace("_", " ") for name in TorchState._fields)):
        return "Nothing is needed: each of torch's modes gets one capture."
    if cause.startswith("the tensors' values"):
        return "Use torch.where in place of a branch or a size that depends on values."
    if "the capture assumed" in cause:
        return "If this recurs, keep that line from looping over the size or reading its value."
    if "size mismatch" in cause or "stride mismatch" in cause:
        return "Nothing is needed unless dynamic=False: a size that has changed becomes a symbol."
    if "tensor '" in cause:
        return "Convert the tensor, so that calls share a few ranks, layouts and dtypes."
    return "If this value keeps changing, put it in a tensor, or use it outside the compiled code."


def _fallback_report(refusal: Refusal, calls: int, spans: Sequence[Span]) -> FallbackReport:
    reason, (file, line) = refusal.reason, refusal.location
    return FallbackReport(reason.name, refusal.detail, reason.value, file, line, calls, (*spans,))
