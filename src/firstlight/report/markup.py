"""Builds pieces of HTML from text, which it escapes."""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence

Row = Sequence[object]


def escape(text: object) -> str:
    """Also replace control characters, which XML cannot express."""
    return html.escape("".join(c if c.isprintable() else " " for c in str(text)))


def paragraph(text: str) -> str:
    return f"<p><strong>{escape(text)}</strong></p>"


def listing(heading: str, items: Iterable[str]) -> str:
    return f"<h3>{escape(heading)}</h3><ul>{''.join(f'<li>{escape(x)}</li>' for x in items)}</ul>"


def folded(summary: str, markup: str) -> str:
    return f"<details><summary>{escape(summary)}</summary>{markup}</details>"


def table(header: Row, rows: Sequence[Row], total: Row = ()) -> str:
    first = rows[0] if rows else header
    styles = [' class="number"' if isinstance(cell, (int, float)) else "" for cell in first]

    def row(cells: Row, tag: str = "td") -> str:
        texts = [escape(f"{cell:,.2f}" if isinstance(cell, float) else cell) for cell in cells]
        tags = [f"<{tag}{style}>{text}</{tag}>" for style, text in zip(styles, texts, strict=False)]
        return f"<tr>{''.join(tags)}</tr>"

    foot = f"<tfoot>{row(total)}</tfoot>" if total else ""
    body = "\n".join(map(row, rows))
    return f"<table><thead>{row(header, 'th')}</thead><tbody>{body}</tbody>{foot}</table>"
