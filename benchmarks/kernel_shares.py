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

from firstlight.backends.cpu import jit, profile
from firstlight.backends.cpu.gemm import loops
from firstlight.backends.cpu.gemm.microkernel import panel_columns
from firstlight.backends.cpu.launcher import Entry, table_of
from firstlight.backends.cpu.llvm.builder import KERNEL_PARAMETERS, Module
from firstlight.backends.cpu.llvm.vectors import F32, Vectors
from firstlight.runtime import build

STEPS = 9
CHAINS = 12  # of multiply-adds that do not wait for each other
TURNS = 1_000_000


def least_seconds(work: Callable[[], Any], runs: int) -> float:
    marks = [time.perf_counter()]
    for _ in range(runs):
        work()
        marks.append(time.perf_counter())
    return min(map(float.__sub__, marks[1:], marks))


@functools.cache
def multiply_adds_per_second() -> float:
    """In float32, on all threads, with nothing but registers."""
    module, threads = Module(jit.host_target()), torch.get_num_threads()
    function = module.define("peak", KERNEL_PARAMETERS)
    v, memory = Vectors(function, module.target.lanes), function.argument(0)
    factor, *sums = [v.load(F32, memory + 64 * i) for i in range(CHAINS + 1)]
    with function.loop("%begin", "%end", [(v.types[F32], x) for x in sums]) as loop:
        loop.carried = [v.apply("fma", F32, factor, factor, x) for x in loop.carried]
    for i, total in enumerate(loop.carried):
        v.store(F32, total, memory + 64 * i)
    function.do("ret void")
    (code,) = jit.load(module, ["peak"])
    zeros = torch.zeros(16 * (CHAINS + 1))
    table = table_of([Entry(code.address, (0, TURNS * threads, 0, threads, 0, zeros.data_ptr()))])
    seconds = least_seconds(lambda: jit.launcher()(table, struct.pack("q", 0)), 50)
    return TURNS * threads * CHAINS * v.lanes / seconds


@functools.cache
def copy_seconds(moved: int) -> float:
    """Of a copy that reads and writes this many bytes in all, with the caches warm."""
    source, target = torch.zeros(2, max(moved // 8, 1))
    return least_seconds(lambda: target.copy_(source), 20)


def product_work(routine: jit.Routine, items: int, *words: int) -> tuple[str, float]:
    args = loops.Arguments(*words[: len(loops.Arguments._fields)])
    batch = items
    if routine.kind == "product":
        panels = -(-args.columns // panel_columns(jit.host_target(), routine.options))
        batch //= panels * -(-args.rows // args.block_rows)
    sizes = [*[batch] * (batch > 1), args.rows, args.columns, args.depth]
    return f"product {'x'.join(map(str, sizes))}", math.prod(sizes) / multiply_adds_per_second()


def bytes_moved(routine: jit.Routine, extents: Sequence[int]) -> int:
    reached: dict[tuple[str, int], int] = defaultdict(int)
    for op, dtype, _, at, pointer, _ in profile.loop_nest(routine).body:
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

        return profile.run_launches(built.program, inputs, timing)

    build.watcher = watcher
    for _ in range(STEPS):
        runs.append([])
        step()
    build.watcher = None

    rows: dict[str, dict[str, Any]] = {}
    for launches in zip(*runs, strict=True):
        program, address, words, _ = launches[0]
        routine = program.routines[address]
        if profile.loop_nest(routine) is None:
            name, limit = product_work(routine, *words)
        else:
            name = f"loop {profile.summary(routine)}"
            limit = copy_seconds(bytes_moved(routine, words[1:]))
        row = rows.setdefault(name, {"name": name, "count": 0, "seconds": 0, "limit": 0})
        row["count"] += 1
        row["seconds"] += min(launch[-1] for launch in launches)
        row["limit"] += limit
    return sorted(rows.values(), key=lambda row: -row["seconds"])
