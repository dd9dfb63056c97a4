"""The report as HTML: a section for each compiled callable, and a page that needs no network."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence

from firstlight.report.explanation import Explanation, GraphReport, count
from firstlight.report.flame import escape, flame_graph
from firstlight.report.timeline import Timeline, seconds_by_phase, tree_of

_STYLE = """
:root { color-scheme: light dark; }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 64rem; margin: auto; padding: 1rem; }
h2 { margin-top: 2.2rem; border-bottom: 1px solid #8886; }
h3 { margin-bottom: 0.3rem; }
h2, h3, li, td { overflow-wrap: anywhere; }
ul { margin-top: 0; }
summary { cursor: pointer; }
table { border-collapse: collapse; margin: 0.5rem 0 1rem; }
th, td { padding: 0.15rem 0.7rem; border-bottom: 1px solid #8884; text-align: left; }
td { font: 13px/1.5 monospace; vertical-align: top; }
tfoot td { font-weight: bold; }
.number { text-align: right; white-space: nowrap; }
"""


def page(title: str, explanations: Sequence[Explanation], timeline: Timeline) -> str:
    tree = tree_of(timeline)
    rows = [
        (name, seconds * 1e3, 100 * seconds / tree.seconds)
        for name, seconds in seconds_by_phase(timeline)
    ]
    phases = _table(("Phase", "ms", "%"), rows, total=("all", tree.seconds * 1e3, 100.0))
    return f"""<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>firstlight: {escape(title)}</title>
<style>{_STYLE}</style>
<h1>{escape(title)}</h1>
<section id="phases">
<h2>Compile time</h2>
{flame_graph(tree) + phases if rows else "<p>Nothing was compiled.</p>"}
</section>
{"".join(map(section, explanations))}
</html>
"""


def section(explanation: Explanation) -> str:
    parts = [f"<h2>{escape(explanation.heading())}</h2>"]
    for fallback in explanation.fallbacks:
        parts += [_facts(fallback.heading(), fallback.facts())]
    for number, graph in enumerate(explanation.graphs, 1):
        parts += [_facts(graph.heading(number), graph.facts()), _kernels(graph), _sources(graph)]
    return "\n".join(["<section>", *parts, "</section>"])


def _facts(heading: str, facts: Iterable[str]) -> str:
    items = "".join(f"<li>{escape(fact)}</li>" for fact in facts)
    return f"<h3>{escape(heading)}</h3><ul>{items}</ul>"


def _kernels(graph: GraphReport) -> str:
    kernels = graph.kernel_list
    whole = sum(kernel.seconds or 0 for kernel in kernels)
    if not whole:
        table = _table(("Kernel", "Part"), [(kernel.name, kernel.part) for kernel in kernels])
        return _folded("kernels", table) if kernels else ""
    rows = [
        (kernel.name, kernel.part, kernel.seconds * 1e3, 100 * kernel.seconds / whole)
        for kernel in kernels
        if kernel.seconds is not None
    ]
    header = ("Kernel", "Part", "ms, all replays", "%")
    return _folded("run time by kernel", _table(header, rows, ("all", "", whole * 1e3, 100.0)))


def _sources(graph: GraphReport) -> str:
    rows = [
        (line.ops, f"{os.path.basename(line.location.file)}:{line.location.line}", line.text)
        for line in graph.sources
    ]
    return _folded(count(len(rows), "source line"), _table(("Ops", "Line", "Source"), rows))


def _folded(summary: str, content: str) -> str:
    return f"<details><summary>{escape(summary)}</summary>{content}</details>"


def _table(
    header: Sequence[str], rows: Sequence[Sequence[object]], total: Sequence[object] = ()
) -> str:
    first = rows[0] if rows else header
    styles = [' class="number"' if isinstance(cell, (int, float)) else "" for cell in first]

    def row(cells: Sequence[object], tag: str = "td") -> str:
        texts = [f"{cell:,.2f}" if isinstance(cell, float) else cell for cell in cells]
        pairs = zip(styles, texts, strict=False)
        return (
            f"<tr>{''.join(f'<{tag}{style}>{escape(text)}</{tag}>' for style, text in pairs)}</tr>"
        )

    foot = f"<tfoot>{row(total)}</tfoot>" if total else ""
    body = "\n".join(map(row, rows))
    return f"<table><thead>{row(header, 'th')}</thead><tbody>{body}</tbody>{foot}</table>"
