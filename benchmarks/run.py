"""Measures firstlight beside eager and torch.compile, and writes the tables in the docs.

Results are kept in results.json, so a run of some workloads leaves the others' rows as they are.
"""

from __future__ import annotations

import argparse
import compileall
import contextlib
import datetime
import importlib.metadata
import importlib.util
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
from changing_inputs import CHANGING
from workloads import USUAL, WORKLOADS

import firstlight

HERE = Path(__file__).resolve().parent
ROUNDS = 7
SCALING_OPS = (900, 9000)
SCALING_RUNS = 3
OUR_TIMEOUT = 600  # for eager and firstlight, which only a hang would reach
PEER_TIMEOUTS = {"diamonds": 30}  # Inductor does not finish it, so do not wait long
MAIN_ENGINES = ("firstlight", "inductor")
# These workloads also run with frozen weights, with symbolic sizes, and a kernel at a time.
FROZEN = ("bert", "resnet")
IN_DETAIL = ("bert", "resnet", "llama_training")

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

    def ask(self, request: str, timeout: float = OUR_TIMEOUT) -> Figures:
        self._process.stdin.write(f"{request}\n".encode())
        return self.report(timeout)

    def close(self) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # with the compilers that it started
            self._process.communicate()


def measure(name: str, timeouts: dict[str, float], also_warm: bool) -> dict[str, Figures]:
    """``timeouts`` has the engines to compare with eager."""
    figures: dict[str, Figures] = {}
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:

        def launched(engines: list[str]) -> dict[str, Worker]:
            """Start a worker for each engine, and wait until all have loaded the workload."""
            workers = {engine: Worker(name, engine, Path(scratch, engine)) for engine in engines}
            for worker in workers.values():
                stack.callback(worker.close)
            for worker in workers.values():
                worker.report(OUR_TIMEOUT)
            return workers

        def start(engine: str, worker: Worker) -> list[float]:
            try:
                return worker.ask("start", timeouts.get(engine, OUR_TIMEOUT))["first_steps"]
            except OSError:
                worker.close()
                raise

        workers, first_steps = {}, {}
        for engine, worker in launched(["eager", *timeouts]).items():
            try:
                first_steps[engine], workers[engine] = start(engine, worker), worker
            except (TimeoutError, ChildProcessError) as error:
                if engine == "eager" or engine.startswith("firstlight"):
                    raise
                is_late = isinstance(error, TimeoutError)
                figures[engine] = {"timeout": timeouts[engine]} if is_late else {"failed": True}

        # The engines alternate, so that a busy machine slows all alike.
        rounds = [{engine: w.ask("burst") for engine, w in workers.items()} for _ in range(ROUNDS)]
        steps = {engine: statistics.median(r[engine]["step"] for r in rounds) for engine in workers}
        kernels = workers["firstlight"].ask("kernels") if name in IN_DETAIL else {}
        for worker in workers.values():
            worker.close()

        for engine, worker in workers.items():
            row = figures[engine] = rounds[-1][engine] | {"step": steps[engine]}
            if engine != "eager":
                row["compile"] = excess(first_steps[engine], steps[engine])
                row["error"] = error_of(worker.result_file, workers["eager"].result_file)
        figures["firstlight"] |= kernels
        again = [engine for engine in MAIN_ENGINES if also_warm and engine in workers]
        for engine, worker in launched(again).items():
            with contextlib.suppress(TimeoutError):
                figures[engine]["warm"] = excess(start(engine, worker), steps[engine])
    return figures


def timeouts_for(name: str, peer_timeout: float | None) -> dict[str, float]:
    """The engines that a workload runs on. With no timeout, the peers are left out."""
    ours, peers = ["firstlight"], ["inductor"]
    if name in IN_DETAIL:
        ours.append("firstlight-symbolic")
    if name in FROZEN:
        ours.append("firstlight-frozen")
        peers.append("inductor-frozen")
        peers += ["onnxruntime"] if importlib.util.find_spec("onnxruntime") else []
    timeouts: dict[str, float] = dict.fromkeys(ours, OUR_TIMEOUT)
    if peer_timeout is not None:
        timeouts |= dict.fromkeys(peers, min(peer_timeout, PEER_TIMEOUTS.get(name, peer_timeout)))
    return timeouts


def excess(first_steps: list[float], steady: float) -> float:
    return sum(max(0.0, seconds - steady) for seconds in first_steps)


def error_of(actual_file: Path, expected_file: Path) -> float:
    """The worst difference, as a share of the largest element of its tensor."""
    actual, expected = torch.load(actual_file), torch.load(expected_file)
    sizes = torch.stack([tensor.abs().max() for tensor in expected])
    differences = torch.stack([(a - e).abs().max() for a, e in zip(actual, expected, strict=True)])
    # A gradient that is zero in exact arithmetic is all rounding, so give its size a floor.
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
    choices = [*WORKLOADS, *CHANGING, "scaling"]
    usual = [*(build.__name__ for build in USUAL), *CHANGING, "scaling"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(choices)}")
    parser.add_argument("--all", action="store_true", help="also the further vision models")
    parser.add_argument("--changing", action="store_true", help="only those with changing inputs")
    parser.add_argument("--timeout", type=float, default=200, help="seconds for each peer")
    parser.add_argument("--no-peer", action="store_true", help="leave out the peers")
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

    for name in args.names or (CHANGING if args.changing else choices if args.all else usual):
        print(f"measuring {name}", file=sys.stderr)
        if name == "scaling":
            results["scaling"] = measure_scaling()
        elif name in CHANGING:
            results["workloads"][name] = measure(name, {"firstlight": OUR_TIMEOUT}, False)
        else:
            timeouts = timeouts_for(name, None if args.no_peer else args.timeout)
            results["workloads"][name] = measure(name, timeouts, not args.no_warm)
        if not args.print:  # at once, so that an interrupted run keeps what it has
            store.write_text(json.dumps(results, indent=1) + "\n")
            tables.write(results, HERE.parent)
    print(tables.full(results))


if __name__ == "__main__":
    main()
