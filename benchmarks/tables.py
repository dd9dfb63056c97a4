"""Turns results into the tables and the picture of the docs."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from changing_inputs import CHANGING
from workloads import WORKLOADS

Results = dict[str, Any]

# With a larger error than this, a row's ratios read "invalid".
MAX_ERROR = 1e-4
KERNELS_SHOWN = 6
PICTURE = "docs/compile-time.svg"
_FROZEN_ENGINES = {
    "firstlight": "firstlight",
    "firstlight-frozen": "firstlight with `freeze=True`",
    "inductor-frozen": "torch.compile with freezing",
    "onnxruntime": "ONNX Runtime",
}


def write(results: Results, root: Path) -> None:
    for page, text in (("docs/performance.md", full(results)), ("README.md", headline(results))):
        before, _, after = re.split(
            r"(?s)(?<=<!-- measured -->\n)(.*)(?=<!-- /measured -->)", (root / page).read_text()
        )
        (root / page).write_text(f"{before}{text}\n{after}")
    (root / PICTURE).write_text(picture(results))


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---", *["--:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))


def _has_rows(table: str) -> bool:
    return table.count("\n") > 1


def _rows(results: Results) -> list[tuple[str, dict[str, Any], dict[str, Any], dict[str, Any]]]:
    """The name, and the figures of eager, the peer and firstlight."""
    found = results["workloads"]
    return [
        (name, found[name]["eager"], found[name].get("inductor", {}), found[name]["firstlight"])
        for name in WORKLOADS
        if name in found
    ]


def _number(value: float) -> str:
    """Three significant digits, with no exponent."""
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value) or 1)))}f}"


def _cell(figures: dict[str, Any], key: str, unit: str, scale: float = 1) -> str:
    if figures.get(key) is not None:
        return f"{_number(figures[key] * scale)} {unit}"
    if key == "compile" and "timeout" in figures:
        return f"over {figures['timeout']:.0f} s"
    return "failed" if key == "compile" and "failed" in figures else "-"


def _ratio(theirs: dict[str, Any], ours: dict[str, Any], key: str) -> str:
    if not ours["error"] < MAX_ERROR or ours["unfinished"]:
        return "invalid"
    if key not in ours:
        return "-"
    if key == "compile" and "timeout" in theirs:
        return f"over {_number(theirs['timeout'] / ours[key])}x"
    return f"{_number(theirs[key] / ours[key])}x" if key in theirs else "-"


def _machine(results: Results) -> str:
    return f"Last measured on {results['date']}: {results['machine']}."


def headline(results: Results) -> str:
    header = ["", "torch.compile compiles in", "firstlight", "Speed: vs eager", "vs torch.compile"]
    rows = [
        [
            WORKLOADS[name].__doc__,
            *[_cell(each, "compile", "s") for each in (peer, ours)],
            *[_ratio(other, ours, "step") for other in (eager, peer)],
        ]
        for name, eager, peer, ours in _rows(results)
    ]
    method = "Caches are cold. [Performance](docs/performance.md) has the method and more figures."
    image = f"![Compile times of torch.compile and firstlight]({PICTURE})"
    shown = filter(_has_rows, [_table(header, rows), _changing_headline(results)])
    return "\n\n".join([image, *shown, f"{_machine(results)} {method}"])


def _changing_rows(results: Results) -> list[tuple[str, dict[str, Any], dict[str, Any]]]:
    """The name, and the figures of eager and firstlight."""
    found = results["workloads"]
    return [(x, found[x]["eager"], found[x]["firstlight"]) for x in CHANGING if x in found]


def _changing_headline(results: Results) -> str:
    rows = [
        [CHANGING[name].__doc__, _cell(ours, "compile", "s"), _ratio(eager, ours, "step")]
        for name, eager, ours in _changing_rows(results)
    ]
    return _table(["With inputs that all differ", "firstlight compiles in", "Speed vs eager"], rows)


def picture(results: Results) -> str:
    """Two bars for each workload, on one linear scale."""
    rows = _rows(results)
    longest = max((each.get("compile", 0) for row in rows for each in row[2:]), default=0)
    scale, left, width, height = 460 / (longest or 1), 130, 900, 44 * len(rows) + 44
    parts = [
        f'<rect width="{width}" height="{height}" fill="white"/>',
        f'<text x="{left}" y="22" font-weight="bold">Compile time, cold caches</text>',
    ]
    for number, (name, _, peer, ours) in enumerate(rows):
        top = 38 + 44 * number
        parts.append(f'<text x="{left - 10}" y="{top + 21}" text-anchor="end">{name}</text>')
        bars = (("torch.compile", peer, "#9aa5b1", top), ("firstlight", ours, "#e8710a", top + 17))
        for engine, figures, colour, y in bars:
            length = 480 if "timeout" in figures else max(figures.get("compile", 0) * scale, 1)
            label = f"{engine} {_cell(figures, 'compile', 's')}"
            label += ", not to scale" if "timeout" in figures else ""
            parts += [
                f'<rect x="{left}" y="{y}" width="{length:.1f}" height="15" fill="{colour}"/>',
                f'<text x="{left + length + 6:.1f}" y="{y + 12}">{label}</text>',
            ]
    frame = (
        f'viewBox="0 0 {width} {height}" width="{width}" font-family="sans-serif" font-size="13"'
    )
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *parts, "</svg>\n"])


def full(results: Results) -> str:
    compiling, running, checking = [], [], []
    for name, eager, peer, ours in _rows(results):
        compiling.append([f"`{name}`: {WORKLOADS[name].__doc__}"])
        for key in ("compile", "warm"):
            compiling[-1] += [_cell(peer, key, "s"), _cell(ours, key, "s"), _ratio(peer, ours, key)]
        times = [_cell(each, "step", "ms", 1e3) for each in (eager, peer, ours)]
        running.append([f"`{name}`", *times, *[_ratio(x, ours, "step") for x in (eager, peer)]])
        errors = [f"{each['error']:.0e}" if "error" in each else "-" for each in (peer, ours)]
        peaks = [_cell(each, "peak", "MB") for each in (eager, peer, ours)]
        checking.append([f"`{name}`", *errors, str(ours["unfinished"]), *peaks])

    both = ["torch.compile", "firstlight"]
    sections = {
        "Compile time": _table(
            ["", f"Cold: {both[0]}", both[1], "ratio", f"Warm: {both[0]}", both[1], "ratio"],
            compiling,
        ),
        "Time for a step": _table(["", "eager", *both, "vs eager", "vs torch.compile"], running),
        "Error and memory": _table(
            ["", f"Error: {both[0]}", both[1], "Unfinished", "Peak: eager", *both], checking
        ),
    }
    sections["Changing inputs"] = _changing(results)
    sections["Inference with frozen weights"] = _frozen(results)
    sections["Symbolic sizes against constant ones"] = _symbolic(results)
    sections["The kernels that take longest"] = _kernels(results)
    if "scaling" in results:
        least = next(iter(results["scaling"].values()))
        sections["Compile time by the size of the graph"] = _table(
            ["Ops, no two constants alike", "Cold compile time", "ratio"],
            [
                [f"{int(ops):,}", f"{_number(seconds)} s", f"{_number(seconds / least)}x"]
                for ops, seconds in results["scaling"].items()
            ],
        )
    filled = [f"### {title}\n\n{text}" for title, text in sections.items() if _has_rows(text)]
    return "\n\n".join([_machine(results), *filled])


def _changing(results: Results) -> str:
    rows = [
        [
            f"`{name}`: {CHANGING[name].__doc__}",
            *[_cell(each, "step", "ms", 1e3) for each in (eager, ours)],
            _ratio(eager, ours, "step"),
            _cell(ours, "compile", "s"),
            *[str(ours["captures"]), str(ours["unfinished"]), f"{ours['error']:.0e}"],
        ]
        for name, eager, ours in _changing_rows(results)
    ]
    speed = ["Step: eager", "firstlight", "vs eager"]
    return _table(["", *speed, "Cold compile", "Captures", "Unfinished", "Error"], rows)


def _frozen(results: Results) -> str:
    rows = []
    for name, figures in results["workloads"].items():
        ours = figures.get("firstlight-frozen")
        for engine, title in _FROZEN_ENGINES.items() if ours else ():
            if each := figures.get(engine):
                times = [_cell(each, "compile", "s"), _cell(each, "step", "ms", 1e3)]
                ratio = "" if each is ours else _ratio(each, ours, "step")
                error = f"{each['error']:.0e}" if "error" in each else "-"
                rows.append([f"`{name}`, {title}", *times, ratio, error, _cell(each, "peak", "MB")])
    return _table(["", "Compile", "Step", "`freeze=True` is faster by", "Error", "Peak"], rows)


def _symbolic(results: Results) -> str:
    rows = [
        [
            f"`{name}`",
            *[_cell(each, "step", "ms", 1e3) for each in (figures["firstlight"], symbolic)],
            _ratio(figures["firstlight"], symbolic, "step"),
            *[_cell(each, "compile", "s") for each in (figures["firstlight"], symbolic)],
        ]
        for name, figures in results["workloads"].items()
        if (symbolic := figures.get("firstlight-symbolic"))
    ]
    return _table(
        ["", "Step: constant", "symbolic", "speed", "Compile: constant", "symbolic"], rows
    )


def _kernels(results: Results) -> str:
    rows = []
    for name, _, _, ours in _rows(results):
        total = sum(kernel["seconds"] for kernel in ours.get("kernels", ()))
        for kernel in ours.get("kernels", [])[:KERNELS_SHOWN]:
            shares = [kernel["seconds"] / total, kernel["limit"] / kernel["seconds"]]
            cells = [str(kernel["count"]), _cell(kernel, "seconds", "ms", 1e3)]
            rows.append([f"`{name}`: `{kernel['name']}`", *cells, *[f"{x:.0%}" for x in shares]])
    return _table(["", "Launches", "Time", "Share of all kernels", "Share of the limit"], rows)
