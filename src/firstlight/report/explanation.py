"""The facts that ``firstlight.explain`` gives, as text and as HTML."""

from __future__ import annotations

import collections
import linecache
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from firstlight.diagnostics import UNKNOWN_LOCATION, Location, Refusal, Span, advice
from firstlight.diagnostics.tally import Totals
from firstlight.report import summary
from firstlight.report.markup import escape, folded, listing, paragraph, table

if TYPE_CHECKING:
    from firstlight.runtime.account import Account
    from firstlight.runtime.build import Built
    from firstlight.runtime.cache import Entry
    from firstlight.runtime.dispatch import Dispatcher

_LISTED = 5  # how many of a graph's source lines and kernels the text shows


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
    part: str  # "forward", or "backward" and the segment's number
    seconds: float | None  # in all replays together; only a profile measures it


@dataclass(frozen=True)
class GraphReport:
    """One capture that can replay. Kernels and library calls are counted once they are built."""

    cause: str | None  # why no earlier capture matched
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
    split: FallbackReport | None = None  # the graph break that ends it
    cause_location: Location | None = None  # where the value that changed is used

    def facts(self) -> Iterator[str]:
        if self.cause is not None:
            yield f"captured because {self.cause}"
            if where := self.cause_location:
                yield f"used at {where}: {linecache.getline(*where).strip()}"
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
            yield "not built: no call has replayed it yet"
        if self.backward_nodes:
            yield count(self.backward_nodes, "autograd node")
        phases = sorted(self.seconds.items(), key=lambda phase: -phase[1])
        listed = [f"{name} {s * 1e3:.0f}" for name, s in phases if s >= 0.0005]
        yield "; ".join([f"compiled in {sum(self.seconds.values()) * 1e3:.0f} ms", *listed])

    def heading(self, number: int) -> str:
        return f"graph {number}: {count(self.ops, 'op')}, {count(self.replays, 'replay')}"

    def _tables(self) -> Iterator[str]:
        kernels = self.kernel_list
        if whole := sum(kernel.seconds or 0 for kernel in kernels):
            timed = [(k.name, k.part, k.seconds) for k in kernels if k.seconds is not None]
            rows = [(name, part, s * 1e3, 100 * s / whole) for name, part, s in timed]
            header = "Kernel", "Part", "ms, all replays", "%"
            yield folded("run time by kernel", table(header, rows, ("all", "", whole * 1e3, 100.0)))
        elif kernels:
            yield folded("kernels", table(("Kernel", "Part"), [(k.name, k.part) for k in kernels]))
        lines = [(s.ops, os.path.basename(str(s.location)), s.text) for s in self.sources]
        yield folded(count(len(lines), "source line"), table(("Ops", "Line", "Source"), lines))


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
    _totals: Totals = field(default_factory=Totals)

    def heading(self) -> str:
        if not self.graphs and not self.fallbacks:
            return f"{self.name}: nothing has been captured"
        graphs, fallbacks = count(len(self.graphs), "graph"), count(len(self.fallbacks), "fallback")
        return f"{self.name}: {graphs}, {fallbacks}"

    def __repr__(self) -> str:
        lines = [self.heading(), *summary.lines(self._totals)]
        for number, graph in enumerate(self.graphs, 1):
            lines += [graph.heading(number), *[f"  {fact}" for fact in graph.facts()]]
            sources = [f"{count(s.ops, 'op')} at {s.location}: {s.text}" for s in graph.sources]
            lines += _abridged(sources, "line")
            lines += _abridged([f"{k.part}: {k.name}" for k in graph.kernel_list], "kernel")
        for fallback in self.fallbacks:
            lines += [fallback.heading(), *[f"  {fact}" for fact in fallback.facts()]]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        parts = [f"<h2>{escape(self.heading())}</h2>", *map(paragraph, summary.lines(self._totals))]
        parts += [listing(fallback.heading(), fallback.facts()) for fallback in self.fallbacks]
        for number, graph in enumerate(self.graphs, 1):
            parts += [listing(graph.heading(number), graph.facts()), *graph._tables()]
        return "\n".join(["<section>", *parts, "</section>"])


def count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def _abridged(items: list[str], noun: str) -> list[str]:
    rest = [f"and {count(len(items) - _LISTED, f'more {noun}')}"] if len(items) > _LISTED else []
    return [f"    {item}" for item in (*items[:_LISTED], *rest)]


def explain(dispatchers: Sequence[Dispatcher]) -> Explanation:
    graphs, fallbacks = [], []
    for dispatcher in dispatchers:
        account = dispatcher.account
        for entry in dispatcher.entries:
            if entry.refusal is None:
                graphs.append(_graph_report(entry, account))
                counts = entry.replay.fallbacks() if entry.replay else {}
                fallbacks += [_fallback_report(account, *item) for item in counts.items()]
            else:
                spans = entry.program.phases.spans
                fallbacks.append(_fallback_report(account, entry.refusal, entry.calls + 1, spans))
        standing = list(dispatcher.standing_refusals.items())
        fallbacks += [_fallback_report(account, *item) for item in standing]
    parts = [dispatcher.account.tally.totals() for dispatcher in dispatchers]
    refused = sum(entry.refusal is not None for each in dispatchers for entry in each.entries)
    totals = Totals.of([*parts, Totals(doubts=refused)])
    return Explanation(dispatchers[0].name, tuple(graphs), tuple(fallbacks), totals)


def _graph_report(entry: Entry, account: Account) -> GraphReport:
    program, replay, cause = entry.program, entry.replay, entry.cause
    built: dict[str, Built] = {"forward": replay.program} if replay else {}
    for number, segment in enumerate(replay.segments if replay else (), 1):
        if segment.program is not None:
            built[f"backward {number}"] = segment.program
    assert entry.captured.recording is not None
    graph = (built.get("forward") or entry.captured.recording).graph
    lines = collections.Counter(n.location for n in graph.nodes if n.location != UNKNOWN_LOCATION)
    executables = [each.program for each in built.values()]
    graph_break = program.graph_break
    return GraphReport(
        cause=cause.text if cause else None,
        fix=advice.for_recapture(cause.mismatch.name, cause.text) if cause else None,
        ops=entry.op_count,
        guards=len(program.conditions.guards),
        tensors=len(program.conditions.tensor_slots),
        is_built=replay is not None,
        kernels=sum(each.kernels for each in executables),
        launches=sum(each.launches for each in executables),
        library_calls=sum(each.library_calls for each in executables),
        backward_nodes=len(replay.segments) if replay else 0,
        replays=entry.calls,
        seconds=dict(program.phases),
        spans=tuple(program.phases.spans),
        sources=tuple(SourceLine(*line) for line in lines.most_common()),
        kernel_list=_kernel_reports(built),
        split=_fallback_report(account, graph_break, entry.calls + 1) if graph_break else None,
        cause_location=account.users_line(cause.location) if cause else None,
    )


def _kernel_reports(built: dict[str, Built]) -> tuple[KernelReport, ...]:
    reports = []
    for part, each in built.items():
        seconds = {
            kernel.name: None for kernel in each.program.list_kernels()
        } | each.kernel_seconds
        reports += [KernelReport(name, part, time) for name, time in seconds.items()]
    return tuple(sorted(reports, key=lambda report: -(report.seconds or 0)))


def _fallback_report(
    account: Account, refusal: Refusal, calls: int, spans: Sequence[Span] = ()
) -> FallbackReport:
    name, (file, line) = refusal.reason.name, account.placed(refusal).location
    return FallbackReport(name, refusal.detail, refusal.advice, file, line, calls, (*spans,))
