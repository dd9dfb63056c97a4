"""Times each generated kernel of a step, beside the machine's limit for its kind of work."""

from __future__ import annotations

import contextlib
import functools
import math
import struct
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from firstlight.backends.cpu import jit
from firstlight.backends.cpu.executable import loop_nest, summary
from firstlight.backends.cpu.gemm import loops, skinny
from firstlight.backends.cpu.gemm.microkernel import panel_columns
from firstlight.backends.cpu.launcher import TableEntry, table_of
from firstlight.backends.cpu.llvm.builder import KERNEL_PARAMETERS, Module
from firstlight.backends.cpu.llvm.vectors import F32, Vectors
from firstlight.runtime import build

STEPS = 9
CHAINS = 12  # independent chains of multiply-adds, enough to hide their latency
ITERATIONS = 1_000_000


def least_seconds(work: Callable[[], Any], runs: int) -> float:
    marks = [time.perf_counter()]
    for _ in range(runs):
        work()
        marks.append(time.perf_counter())
    return min(map(float.__sub__, marks[1:], marks))


@functools.cache
def multiply_adds_per_second() -> float:
    """The peak rate in float32, on all threads, with all operands in registers."""
    module, threads = Module(jit.host_target()), torch.get_num_threads()
    function = module.define("peak", KERNEL_PARAMETERS)
    v, memory = Vectors(function, module.target.lanes), function.argument(0)
    factor, *sums = [v.load(F32, memory + 64 * i) for i in range(CHAINS + 1)]
    with function.loop("%begin", "%end", [(v.types[F32], x) for x in sums]) as loop:
        loop.carried = [v.apply("fma", F32, factor, factor, x) for x in loop.carried]
    for i, total in enumerate(loop.carried):
        v.store(F32, total, memory + 64 * i)
    (code,) = jit.load(module, ["peak"])
    zeros = torch.zeros(16 * (CHAINS + 1))
    table = table_of(
        [TableEntry(code.address, (0, ITERATIONS * threads, 0, threads, 0, zeros.data_ptr()))]
    )
    seconds = least_seconds(lambda: jit.launcher()(table, struct.pack("q", 0)), 50)
    return ITERATIONS * threads * CHAINS * v.lanes / seconds


@functools.cache
def copy_seconds(moved: int) -> float:
    """The time of a copy that reads and writes `moved` bytes in all, with warm caches."""
    source, target = torch.zeros(2, max(moved // 8, 1))
    return least_seconds(lambda: target.copy_(source), 20)


def matmul_work(spec: jit.KernelSpec, items: int, *words: int) -> tuple[str, float]:
    args = loops.Arguments(*words[: len(loops.Arguments._fields)])
    batch = items
    if spec.kind == "gemm":
        panels = -(-args.n // panel_columns(jit.host_target(), spec.options))
        batch //= panels * -(-args.m // args.mc)
    elif spec.kind == "skinny_gemm":
        batch //= -(-args.n // skinny.NR)
    sizes = [*[batch] * (batch > 1), args.m, args.n, args.k]
    return f"matmul {'x'.join(map(str, sizes))}", math.prod(sizes) / multiply_adds_per_second()


def bytes_moved(spec: jit.KernelSpec, extents: Sequence[int]) -> int:
    reached: dict[tuple[str, int], int] = defaultdict(int)
    for op, dtype, _, at, pointer, _ in loop_nest(spec).body:
        if op in ("load", "store"):
            count = math.prod(n for n, stride in zip(extents, at.strides, strict=False) if stride)
            reached[op, pointer] = max(reached[op, pointer], count * dtype.itemsize)
    return sum(reached.values())


def measure(step: Callable[[], Any]) -> list[dict[str, Any]]:
    """For each kind of launch: its count, its seconds in a step, and those at the limit."""
    runs: list[list[tuple[Any, int, list[int], float]]] = []

    def watcher(built: build.Built, inputs: Sequence[Any]) -> Any:
        @contextlib.contextmanager
        def timing(address: int, words: list[int]) -> Iterator[None]:
            start = time.perf_counter()
            yield
            seconds = time.perf_counter() - start
            runs[-1].append((built.program, address, words, seconds))

        return built.program.run_launches(inputs, timing)

    build.watcher = watcher
    for _ in range(STEPS):
        runs.append([])
        step()
    build.watcher = None

    rows: dict[str, dict[str, Any]] = {}
    for launches in zip(*runs, strict=True):
        program, address, words, _ = launches[0]
        spec = program.specs[address]
        if loop_nest(spec) is None:
            name, limit = matmul_work(spec, *words)
        else:
            name = f"loop {summary(spec)}"
            limit = copy_seconds(bytes_moved(spec, words[1:]))
        row = rows.setdefault(name, {"name": name, "count": 0, "seconds": 0, "limit": 0})
        row["count"] += 1
        row["seconds"] += min(launch[-1] for launch in launches)
        row["limit"] += limit
    return sorted(rows.values(), key=lambda row: -row["seconds"])
