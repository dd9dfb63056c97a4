"""Where compile time went: as a table of phases, a tree of them, and a Chrome trace."""

from __future__ import annotations

import collections
import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from firstlight.diagnostics import Span, startup
from firstlight.report.explanation import Explanation

# Each compile has a path in the tree, and its spans.
Timeline = list[tuple[tuple[str, ...], Sequence[Span]]]


def timeline_of(explanations: Iterable[Explanation]) -> Timeline:
    timeline: Timeline = [(("start-up",), startup.spans)]
    for each in explanations:
        timeline += [((each.name, f"graph {n}"), g.spans) for n, g in enumerate(each.graphs, 1)]
        timeline += [((each.name, f"eager: {f.reason}"), f.spans) for f in each.fallbacks]
    return [(path, spans) for path, spans in timeline if spans]


def seconds_by_phase(timeline: Timeline) -> list[tuple[str, float]]:
    """Sum each phase's time, excluding nested phases, and put the longest first."""
    seconds: dict[str, float] = collections.defaultdict(float)
    for _, spans in timeline:
        for span in spans:
            seconds[span.name] += span.own
    return sorted(seconds.items(), key=lambda phase: -phase[1])


@dataclass
class Tree:
    seconds: float = 0.0  # including the children
    children: dict[str, Tree] = field(default_factory=dict)

    def add(self, path: Iterable[str], seconds: float) -> None:
        tree = self
        tree.seconds += seconds
        for name in path:
            tree = tree.children.setdefault(name, Tree())
            tree.seconds += seconds


def tree_of(timeline: Timeline) -> Tree:
    root = Tree()
    for path, spans in timeline:
        stack: list[Span] = []
        for span in sorted(spans, key=lambda span: (span.thread, span.start, -span.end)):
            stack = [s for s in stack if s.thread == span.thread and s.end >= span.end] + [span]
            root.add([*path, *[s.name for s in stack]], span.own)
    return root


def chrome_trace(timeline: Timeline) -> str:
    filed = sorted((span.start, span, path) for path, spans in timeline for span in spans)
    threads: dict[int, int] = {}
    events = [
        {
            "name": span.name,
            "cat": "compile",
            "ph": "X",
            "ts": (start - filed[0][0]) * 1e6,
            "dur": (span.end - start) * 1e6,
            "pid": os.getpid(),
            "tid": threads.setdefault(span.thread, len(threads) + 1),
            "args": {"of": ", ".join(path)},
        }
        for start, span, path in filed
    ]
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})
