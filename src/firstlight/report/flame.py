"""Draws a tree of phases as a flame graph: an SVG that needs no script, font or network."""

from __future__ import annotations

import html
import zlib
from collections.abc import Iterator

from firstlight.report.timeline import Frame

_WIDTH, _ROW, _CHARACTER, _PADDING = 1000, 24, 7.3, 5
_COLOURS = ("#f7c873", "#f5b36b", "#f29e74", "#fadb8f", "#f0b9a0", "#eed27a")


def escape(text: object) -> str:
    """Text for HTML or XML. The latter has no way to write a control character."""
    return html.escape("".join(c if c.isprintable() else " " for c in str(text)))


def flame_graph(root: Frame) -> str:
    boxes = list(_boxes("all compiles", root, 0.0, 0, _WIDTH / (root.seconds or 1)))
    height = _ROW * (1 + max(depth for depth, _ in boxes))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" role="img" '
        'aria-label="Compile time by phase" font-family="monospace" font-size="12">\n'
        + "\n".join(box for _, box in boxes)
        + "\n</svg>\n"
    )


def _boxes(
    name: str, frame: Frame, x: float, depth: int, scale: float
) -> Iterator[tuple[int, str]]:
    width, y = frame.seconds * scale, depth * _ROW
    title = f"{name}: {frame.seconds * 1e3:,.1f} ms"
    room = int((width - _PADDING) / _CHARACTER)
    shortened = f"{name[: room - 1]}…" if room > 2 else ""
    label = next((text for text in (title, name) if len(text) <= room), shortened)
    colour = _COLOURS[zlib.crc32(name.encode(errors="replace")) % len(_COLOURS)]
    box = (
        f"<g><title>{escape(title)}</title>"
        f'<rect x="{x:.2f}" y="{y}" width="{width:.2f}" height="{_ROW}" fill="{colour}" '
        'stroke="white"/>'
        f'<text x="{x + _PADDING:.2f}" y="{y + 16}" fill="#222">{escape(label)}</text></g>'
    )
    yield depth, box
    for child_name, child in frame.children.items():
        yield from _boxes(child_name, child, x, depth + 1, scale)
        x += child.seconds * scale
