"""One engine on one workload, in a process of its own.

It reports once it has its workload. Then it answers each line that it reads: the first with its
first steps, and the others with a burst of steady steps or the times of its kernels.
"""

from __future__ import annotations

import itertools
import json
import os
import statistics
import sys
import time
from pathlib import Path

import torch
import workloads
from changing_inputs import CHANGING
from engines import ENGINES

WARM_UP_STEPS = 5
BURST_SECONDS = 0.25


def counted(*names: str) -> int:
    """The sum of some of firstlight's counters, or 0 for another engine."""
    if "firstlight" not in sys.modules:
        return 0
    stats = sys.modules["firstlight"].stats()
    return sum(getattr(stats, name) for name in names)


def compiler_work() -> int:
    """What firstlight has done other than replay. In steady steps this must not grow."""
    return counted("captures", "eager_calls", "kernels_built", "kernels_loaded")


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
    builds = workloads.WORKLOADS | CHANGING
    program = workloads.distinct_ops(int(name)) if name.isdigit() else builds[name]()
    first = [program.new_batch() for _ in range(WARM_UP_STEPS)]
    later = (program.new_batch() for _ in itertools.count())
    batches = itertools.chain(first, later) if name in CHANGING else itertools.cycle(first)
    print("{}", file=reports)
    sys.stdin.readline()

    marks = [time.perf_counter()]
    compiled = ENGINES[engine](program.target)
    for _ in range(WARM_UP_STEPS):
        results = None  # freed before the step, as in the steady ones
        results = program.step(compiled, next(batches))  # on a batch that is new to the compiler
        marks.append(time.perf_counter())
    torch.save([tensor.detach() for tensor in results], result_file)
    del results
    print(json.dumps({"first_steps": intervals(marks)}), file=reports)

    work = compiler_work()
    for request in sys.stdin:
        if request.strip() == "kernels":
            import kernel_shares

            rows = kernel_shares.measure(lambda: program.step(compiled, next(batches)))
            print(json.dumps({"kernels": rows}), file=reports)
            continue
        times, end = [], time.perf_counter() + BURST_SECONDS
        while time.perf_counter() < end:
            batch, start = next(batches), time.perf_counter()
            program.step(compiled, batch)
            times.append(time.perf_counter() - start)
        burst = {"step": statistics.median(times), "unfinished": compiler_work() - work}
        burst |= {"captures": counted("captures"), "peak": peak_megabytes()}
        print(json.dumps(burst), file=reports)


if __name__ == "__main__":
    main(*sys.argv[1:])
