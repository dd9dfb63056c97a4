"""Draws a tree of phases as a flame graph: an SVG that needs no script, font or network."""

from __future__ import annotations

import zlib
from collections.abc import Iterator

from firstlight.report.markup import escape
from firstlight.report.timeline import Tree

_WIDTH, _ROW, _CHARACTER, _PADDING = 1000, 24, 7.3, 5
_COLOURS = ("#f7c873", "#f5b36b", "#f29e74", "#fadb8f", "#f0b9a0", "#eed27a")


def flame_graph(root: Tree) -> str:
    boxes = list(_boxes("all compiles", root, 0.0, 0, _WIDTH / (root.seconds or 1)))
    height = _ROW * (1 + max(depth for depth, _ in boxes))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" role="img" '
        'aria-label="Compile time by phase" font-family="monospace" font-size="12">\n'
        + "\n".join(box for _, box in boxes)
        + "\n</svg>\n"
    )


def _boxes(name: str, tree: Tree, x: float, depth: int, scale: float) -> Iterator[tuple[int, str]]:
    width, y = tree.seconds * scale, depth * _ROW
    title = f"{name}: {tree.seconds * 1e3:,.1f} ms"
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
    for child_name, child in tree.children.items():
        yield from _boxes(child_name, child, x, depth + 1, scale)
        x += child.seconds * scale
