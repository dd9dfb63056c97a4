"""Measures firstlight beside eager and torch.compile, and writes the tables in the docs.

Results are kept in results.json, so a run of some workloads leaves the others' rows as they are.
"""

from __future__ import annotations

import argparse
import compileall
import contextlib
import datetime
import importlib.metadata
import json
import os
import platform
import select
import signal
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import tables
import torch
from workloads import WORKLOADS

import firstlight

HERE = Path(__file__).resolve().parent
ROUNDS = 7
SCALING_OPS = (900, 9000)
SCALING_RUNS = 3
OUR_TIMEOUT = 600  # for eager and firstlight, which only a fault would reach

Figures = dict[str, Any]


class Worker:
    """The process of one engine. Its caches are in ``folder``."""

    def __init__(self, name: str, engine: str, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self.result_file = folder / "result.pt"
        # Inductor keeps its precompiled headers under TMPDIR, whatever its own variable says.
        caches = dict.fromkeys(
            ("FIRSTLIGHT_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"), folder
        )
        self._process = subprocess.Popen(
            [sys.executable, HERE / "worker.py", name, engine, self.result_file],
            env={**os.environ, **caches},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )

    def report(self, timeout: float) -> Figures:
        if not select.select([self._process.stdout], [], [], timeout)[0]:
            raise TimeoutError
        line = self._process.stdout.readline()
        if not line:
            raise ChildProcessError(f"a worker failed: {self._process.args}")
        return json.loads(line)

    def burst(self) -> Figures:
        self._process.stdin.write(b"\n")
        return self.report(OUR_TIMEOUT)

    def close(self) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # with the compilers that it started
            self._process.communicate()


def measure(name: str, timeouts: dict[str, float], also_warm: bool) -> dict[str, Figures]:
    """``timeouts`` has the engines to compare with eager."""
    figures: dict[str, Figures] = {}
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:

        def start(engine: str) -> tuple[Worker, list[float]]:
            worker = Worker(name, engine, Path(scratch, engine))
            stack.callback(worker.close)
            try:
                return worker, worker.report(timeouts.get(engine, OUR_TIMEOUT))["first_steps"]
            except OSError:
                worker.close()
                raise

        workers, first_steps = {}, {}
        for engine in ("eager", *timeouts):
            try:
                workers[engine], first_steps[engine] = start(engine)
            except (TimeoutError, ChildProcessError) as error:
                if engine != "inductor":
                    raise
                is_late = isinstance(error, TimeoutError)
                figures[engine] = {"timeout": timeouts[engine]} if is_late else {"failed": True}

        # In turns, so that a busy machine slows all alike.
        rounds = [{engine: w.burst() for engine, w in workers.items()} for _ in range(ROUNDS)]
        steps = {engine: statistics.median(r[engine]["step"] for r in rounds) for engine in workers}
        for worker in workers.values():
            worker.close()

        for engine, worker in workers.items():
            row = figures[engine] = rounds[-1][engine] | {"step": steps[engine]}
            if engine != "eager":
                row["compile"] = excess(first_steps[engine], steps[engine])
                row["error"] = error_of(worker.result_file, workers["eager"].result_file)
                if also_warm:
                    with contextlib.suppress(TimeoutError):
                        row["warm"] = excess(start(engine)[1], steps[engine])
    return figures


def excess(first_steps: list[float], steady: float) -> float:
    return sum(max(0.0, seconds - steady) for seconds in first_steps)


def error_of(actual_file: Path, expected_file: Path) -> float:
    """The worst difference, as a share of the largest element of its tensor."""
    actual, expected = torch.load(actual_file), torch.load(expected_file)
    sizes = torch.stack([tensor.abs().max() for tensor in expected])
    differences = torch.stack([(a - e).abs().max() for a, e in zip(actual, expected, strict=True)])
    # A gradient that is zero in exact arithmetic has no size of its own to be compared with.
    return float((differences / sizes.clamp(min=sizes.max() / 1000)).max())


def measure_scaling() -> dict[str, float]:
    def compile_seconds(ops: int) -> float:
        return measure(str(ops), {"firstlight": OUR_TIMEOUT}, False)["firstlight"]["compile"]

    runs = [[compile_seconds(ops) for ops in SCALING_OPS] for _ in range(SCALING_RUNS)]
    return {
        str(ops): statistics.median(run[i] for run in runs) for i, ops in enumerate(SCALING_OPS)
    }


def describe_machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    packages = ("torch", "llvmlite", "firstlight")
    return (
        f"{names[0] if names else platform.processor()}, {torch.get_num_threads()} threads, "
        f"{torch.backends.cpu.get_cpu_capability()}; Python {platform.python_version()}, "
        + ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    )


def main() -> None:
    choices = [*WORKLOADS, "scaling"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(choices)}")
    parser.add_argument("--timeout", type=float, default=300, help="seconds for torch.compile")
    parser.add_argument("--no-peer", action="store_true", help="leave out torch.compile")
    parser.add_argument("--no-warm", action="store_true", help="leave out the second processes")
    parser.add_argument("--print", action="store_true", help="print the tables; write nothing")
    args = parser.parse_args()
    if unknown := set(args.names) - set(choices):
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")

    compileall.compile_dir(Path(firstlight.__file__).parent, quiet=1)  # as an install would
    store, machine = HERE / "results.json", describe_machine()
    results = json.loads(store.read_text()) if store.exists() and not args.print else {}
    if results.get("machine") != machine:
        results = {"machine": machine, "workloads": {}}
    results["date"] = datetime.date.today().isoformat()
    timeouts = {"firstlight": OUR_TIMEOUT} | ({} if args.no_peer else {"inductor": args.timeout})

    for name in args.names or choices:
        print(f"measuring {name}", file=sys.stderr)
        if name == "scaling":
            results["scaling"] = measure_scaling()
        else:
            results["workloads"][name] = measure(name, timeouts, not args.no_warm)
        if not args.print:  # at once, so that an interrupted run keeps what it has
            store.write_text(json.dumps(results, indent=1) + "\n")
            tables.write(results, HERE.parent)
    print(tables.full(results))


if __name__ == "__main__":
    main()
