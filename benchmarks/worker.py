"""One engine on one workload, in a process of its own.

It reports its first steps, and then a burst of steady steps for each line that it reads.
"""

from __future__ import annotations

import itertools
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import workloads

WARM_UP_STEPS = 5
BURST_SECONDS = 0.25


def compiler_of(engine: str) -> Callable[[Any], Any]:
    if engine == "firstlight":
        import firstlight

        return firstlight.compile
    return torch.compile if engine == "inductor" else lambda target: target


def compiler_work() -> int:
    """What firstlight has done other than replay. In steady steps this must not grow."""
    if "firstlight" not in sys.modules:
        return 0
    stats = sys.modules["firstlight"].stats()
    return stats.captures + stats.eager_calls + stats.kernels_built + stats.kernels_loaded


def peak_megabytes() -> float | None:
    status = Path("/proc/self/status")
    lines = status.read_text().splitlines() if status.exists() else []
    return next((int(line.split()[1]) / 1024 for line in lines if line.startswith("VmHWM")), None)


def intervals(marks: list[float]) -> list[float]:
    return [end - begin for begin, end in itertools.pairwise(marks)]


def main(name: str, engine: str, result_file: str) -> None:
    reports = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever else prints stays out of the reports

    torch.manual_seed(0)
    program = workloads.distinct_ops(int(name)) if name.isdigit() else workloads.WORKLOADS[name]()
    batches = itertools.cycle([program.new_batch() for _ in range(WARM_UP_STEPS)])

    marks = [time.perf_counter()]
    compiled = compiler_of(engine)(program.target)
    for _ in range(WARM_UP_STEPS):
        results = None  # freed before the step, as in the steady ones
        results = program.step(compiled, next(batches))  # on a batch that is new to the compiler
        marks.append(time.perf_counter())
    torch.save([tensor.detach() for tensor in results], result_file)
    del results
    print(json.dumps({"first_steps": intervals(marks)}), file=reports)

    work = compiler_work()
    for _ in sys.stdin:
        marks = [time.perf_counter()]
        while marks[-1] - marks[0] < BURST_SECONDS:
            program.step(compiled, next(batches))
            marks.append(time.perf_counter())
        step = statistics.median(intervals(marks))
        burst = {"step": step, "unfinished": compiler_work() - work, "peak": peak_megabytes()}
        print(json.dumps(burst), file=reports)


if __name__ == "__main__":
    main(*sys.argv[1:])
