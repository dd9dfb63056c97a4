"""The profile as one HTML page that needs no network."""

from __future__ import annotations

from collections.abc import Sequence

from firstlight.diagnostics.tally import Totals
from firstlight.report import summary
from firstlight.report.explanation import Explanation
from firstlight.report.flame import flame_graph
from firstlight.report.markup import escape, paragraph, table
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


def page(
    title: str, explanations: Sequence[Explanation], timeline: Timeline, totals: Totals
) -> str:
    tree = tree_of(timeline)
    rows = [
        (name, seconds * 1e3, 100 * seconds / tree.seconds)
        for name, seconds in seconds_by_phase(timeline)
    ]
    phases = table(("Phase", "ms", "%"), rows, total=("all", tree.seconds * 1e3, 100.0))
    return f"""<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>firstlight: {escape(title)}</title>
<style>{_STYLE}</style>
<h1>{escape(title)}</h1>
{"".join(map(paragraph, summary.lines(totals)))}
<section id="phases">
<h2>Compile time</h2>
{flame_graph(tree) + phases if rows else "<p>Nothing was compiled.</p>"}
</section>
{"".join(explanation._repr_html_() for explanation in explanations)}
</html>
"""
