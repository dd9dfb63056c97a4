"""The GEMM micro-kernels, which accumulate an MR x NR block of C in registers."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from firstlight.backends.cpu.llvm.builder import Function, Integer, Module
from firstlight.backends.cpu.llvm.vectors import ELEMENT_TYPES, Vectors
from firstlight.backends.cpu.target import Target

MR = 6
SHORT_MR = 4  # A shorter micro-kernel computes the leftover rows of a block.
CACHE_LINE = 64


def panel_columns(target: Target, dtype: torch.dtype) -> int:
    """Return NR, for which the MR x NR accumulators take three quarters of the registers."""
    return target.registers // 8 * target.vector_bytes // dtype.itemsize


def panel_lines(target: Target) -> int:
    """Return the number of cache lines in one row of a panel."""
    return max(panel_columns(target, torch.uint8) // CACHE_LINE, 1)


def prefetched_rows(target: Target) -> int:
    """Return the number of rows of A that one micro-kernel call prefetches."""
    return min(2 * panel_lines(target), MR)


class MicrokernelArguments(NamedTuple):
    """These are passed in memory, as there are too many for registers. ``b`` is a packed panel."""

    m: Any
    n: Any
    k: Any
    sum_lines: Any  # One partial sum covers this many cache lines of K.
    a: Any
    rs_a: Any
    cs_a: Any
    b: Any
    addend: Any
    rs_addend: Any
    c: Any
    rs_c: Any
    # For each cache line of K, a few lines that are ``stride`` apart are prefetched, and then the
    # address advances by ``step``.
    next_b: Any
    next_b_step: Any
    next_b_stride: Any
    next_a: Any
    next_a_stride: Any


_FIELDS = MicrokernelArguments._fields


class MicrokernelShape(NamedTuple):
    dtype: torch.dtype
    mr: int
    vectors: int


def _read_arguments(
    function: Function, mr: int, volatile: bool = False
) -> tuple[MicrokernelArguments, list[Any]]:
    """Also return each row's index. Rows past ``m`` repeat the last, and store the same values."""
    args = MicrokernelArguments._make(function.argument(i, volatile) for i in range(len(_FIELDS)))
    return args, [(args.m - 1).at_most(row) if row else 0 for row in range(mr)]


class _PartialSums:
    """Splits a long sum over K to limit rounding error. Finished sums accumulate on the stack."""

    def __init__(self, v: Vectors, dtype: torch.dtype, count: int) -> None:
        function, size = v.function, v.lanes * dtype.itemsize
        self._vectors, self._function, self._dtype = v, function, dtype
        self._spilled, self._offsets = function.scratch(count * size), range(0, count * size, size)
        self._end = function.entry_value("alloca i64")  # The current sum ends at this line of K.
        function.do(f"store i64 {self._length()}, ptr {self._end}")

    def resume(self, sums: list[str], line: Integer) -> list[str]:
        """Return the accumulators for a line of K, which are zero if it starts a partial sum."""
        v, function, dtype = self._vectors, self._function, self._dtype
        with function.if_then_phi(line >= self._current_end(), v.types[dtype], sums) as sums:
            for total, offset in zip(self.totals(sums), self._offsets, strict=True):
                v.store(dtype, total, self._spilled + offset)
            function.do(f"store i64 {line + self._length()}, ptr {self._end}")
            sums[:] = ["zeroinitializer"] * len(sums)
        return sums

    def totals(self, sums: list[str]) -> list[str]:
        v, dtype, has_spilled = self._vectors, self._dtype, self._current_end() > self._length()
        with self._function.if_then_phi(has_spilled, v.types[dtype], sums) as sums:
            earlier = [v.load(dtype, self._spilled + offset) for offset in self._offsets]
            sums[:] = [v.apply("add", dtype, *pair) for pair in zip(sums, earlier, strict=True)]
        return sums

    def _length(self) -> Integer:
        return self._function.argument(_FIELDS.index("sum_lines"), volatile=True)

    def _current_end(self) -> Integer:
        return Integer(self._function, self._function.word("i64", self._end, 0))


def write_microkernel(module: Module, name: str, shape: MicrokernelShape) -> None:
    """Vectors run along N. Only the last vector of a row may be partial."""
    function, target = module.define(name, "ptr %args"), module.target
    dtype, mr, vectors = shape
    v, size = Vectors(function, target.vector_bytes // dtype.itemsize), dtype.itemsize
    type, element = v.types[dtype], ELEMENT_TYPES[dtype]
    offsets = range(0, vectors * target.vector_bytes, target.vector_bytes)
    args, rows = _read_arguments(function, mr)
    a_rows = [(args.a + args.rs_a * row).pointer for row in rows]
    for row in rows:
        for offset in range(0, offsets.stop, CACHE_LINE):
            function.prefetch(args.c + args.rs_c * row + offset, level=1)

    line, partial_sums = CACHE_LINE // size, _PartialSums(v, dtype, mr * vectors)
    zeros = [(type, "zeroinitializer")] * mr * vectors
    with function.loop(0, args.k.ceil_div(line), zeros) as lines:
        _prefetch(function, args, lines.index)
        sums = partial_sums.resume(lines.carried, lines.index)
        first = lines.index * line
        end = (first + line).at_most(args.k)
        with function.loop(first, end, [(type, x) for x in sums]) as steps:
            b_row = args.b + steps.index * (panel_columns(target, dtype) * size)
            b_vectors = [v.load(dtype, b_row + offset) for offset in offsets]
            a_offset, sums = steps.index * args.cs_a, steps.carried
            for row, a_row in enumerate(a_rows):
                pointer = function.gep("i8", a_row, a_offset)
                a = v.splat(element, function.value(f"load {element}, ptr {pointer}"))
                for i, b in enumerate(b_vectors, row * vectors):
                    sums[i] = v.apply("fma", dtype, a, b, sums[i])
        lines.carried = steps.carried

    totals = partial_sums.totals(lines.carried)
    # Reloading the arguments keeps them out of registers during the loop.
    args, rows = _read_arguments(function, mr, volatile=True)

    def finish(last_mask: str | None) -> None:
        masks = [last_mask if offset == offsets[-1] else None for offset in offsets]
        places = [(row, *pair) for row in rows for pair in zip(offsets, masks, strict=True)]
        sums = [
            v.apply("add", dtype, x, v.load(dtype, args.addend + args.rs_addend * row + at, mask))
            for x, (row, at, mask) in zip(totals, places, strict=True)
        ]
        for total, (row, at, mask) in zip(sums, places, strict=True):
            v.store(dtype, total, args.c + args.rs_c * row + at, mask)
        function.do("ret void")

    with function.if_then(args.n >= vectors * v.lanes):
        finish(None)
    finish(v.lane_mask(args.n - (vectors - 1) * v.lanes))


def _prefetch(function: Function, args: MicrokernelArguments, line: Integer) -> None:
    target = function.module.target
    b, a = args.next_b + args.next_b_step * line, args.next_a + line * CACHE_LINE
    for i in range(panel_lines(target)):
        function.prefetch(b + args.next_b_stride * i, level=2)
    for row in range(prefetched_rows(target)):
        function.prefetch(a + args.next_a_stride * row, level=2)


def write_dot_kernel(module: Module, name: str, dtype: torch.dtype) -> None:
    """Compute a few columns as dot products, with vectors along K. Here B is column-major."""
    function = module.define(name, "ptr %args")
    v, size = Vectors(function, module.target.vector_bytes // dtype.itemsize), dtype.itemsize
    args, rows = _read_arguments(function, MR)
    a_rows = [args.a + args.rs_a * row for row in rows]
    zeros, scalar = [(v.types[dtype], "zeroinitializer")] * MR, Vectors(function, 1)
    with function.loop(0, args.n) as columns:
        column = args.b + columns.index * args.k * size
        with function.loop(0, args.k.ceil_div(v.lanes), zeros) as steps:
            first = steps.index * v.lanes
            mask, offset = v.lane_mask(args.k - first), first * size
            b = v.load(dtype, column + offset, mask)
            steps.carried = [
                v.apply("fma", dtype, v.load(dtype, a_row + offset, mask), b, total)
                for a_row, total in zip(a_rows, steps.carried, strict=True)
            ]
        offset, sums = columns.index * size, []
        for row, lanes in zip(rows, steps.carried, strict=True):
            total = v.shuffle(v.types[dtype], v.reduce("add", dtype, lanes), "poison", [0])
            addend = scalar.load(dtype, args.addend + args.rs_addend * row + offset)
            sums.append(scalar.apply("add", dtype, total, addend))
        for row, total in zip(rows, sums, strict=True):
            scalar.store(dtype, total, args.c + args.rs_c * row + offset)
