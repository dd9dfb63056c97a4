"""``firstlight profile``: runs a script, and writes where its compile time and run time went."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from firstlight.cli.errors import UsageError
from firstlight.cli.scripts import Script, say, summarize
from firstlight.diagnostics import startup, tally
from firstlight.report import flame, page, timeline
from firstlight.report.explanation import explain

if TYPE_CHECKING:
    from firstlight.backends import KernelInfo
    from firstlight.runtime.build import Built
    from firstlight.runtime.dispatch import Dispatcher

_OUTSIDE_KERNELS = "(ATen calls, the driver and the timing)"


def run(script: Script, folder: Path) -> int:
    folder = folder.absolute()  # the script may change directory
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UsageError(f"cannot write to {folder}: {nearest} is not a writable folder")
    dispatchers: list[Dispatcher] = []

    def prepare() -> None:
        with startup.timing("import"):
            from firstlight.runtime import build, functions
        functions.observers.append(dispatchers.append)
        build.watcher = _run_timed

    status = script.run(prepare)
    summarize()
    explanations = [explain([d]) for d in dispatchers if d.entries or d.standing_refusals]
    spans = timeline.timeline_of(explanations) if explanations else []
    files = {
        "report.html": page.page(script.name, explanations, spans, tally.process_totals()),
        "flame.svg": flame.flame_graph(timeline.tree_of(spans)),
        "trace.json": timeline.chrome_trace(spans),
    }
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / name).write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write the profile: {error}") from error
    say(f"wrote {', '.join(files)} in {folder}")
    return status


def _run_timed(built: Built, inputs: Sequence[Any]) -> Sequence[Any]:
    seconds = built.kernel_seconds
    in_kernels = 0.0

    @contextlib.contextmanager
    def timing(kernel: KernelInfo) -> Iterator[None]:
        nonlocal in_kernels
        start = time.perf_counter()
        yield
        elapsed = time.perf_counter() - start
        seconds[kernel.name] = seconds.get(kernel.name, 0.0) + elapsed
        in_kernels += elapsed

    start = time.perf_counter()
    outputs = built.program.run_with_hook(inputs, timing)
    rest = time.perf_counter() - start - in_kernels
    seconds[_OUTSIDE_KERNELS] = seconds.get(_OUTSIDE_KERNELS, 0.0) + rest
    return outputs
