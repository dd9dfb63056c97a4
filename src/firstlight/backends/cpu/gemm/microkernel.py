"""The innermost part of a matrix product: a few rows of the result, summed in registers."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch

from firstlight.backends.cpu.llvm.builder import Function, Integer, Module
from firstlight.backends.cpu.llvm.vectors import ELEMENT_TYPES, Vectors
from firstlight.backends.cpu.target import Target

TILE_ROWS = 6
SHORT_TILE_ROWS = 4  # for what is left of a block
CACHE_LINE = 64


def panel_columns(target: Target, dtype: torch.dtype) -> int:
    """Six rows of these take three quarters of the registers."""
    return target.registers // 8 * target.vector_bytes // dtype.itemsize


def panel_lines(target: Target) -> int:
    """The cache lines in one row of a panel."""
    return max(panel_columns(target, torch.uint8) // CACHE_LINE, 1)


def prefetched_rows(target: Target) -> int:
    """How many rows of the left operand a tile asks for."""
    return min(2 * panel_lines(target), TILE_ROWS)


class Tile(NamedTuple):
    """``result = addend + left @ panel``. These are too many for registers, and lie in memory.

    Rows past the last repeat it, and store the same.
    """

    rows: Any
    columns: Any
    depth: Any
    chain_lines: Any  # how much of the depth one sum in registers takes, in cache lines
    left: Any
    left_row: Any
    left_step: Any
    panel: Any
    addend: Any
    addend_row: Any
    result: Any
    result_row: Any
    # Memory to prefetch: a few lines, ``spread`` apart, for every line's worth of depth.
    next_right: Any
    next_right_step: Any
    next_right_spread: Any
    next_left: Any


class TileShape(NamedTuple):
    dtype: torch.dtype
    rows: int
    vectors: int


def _parameters(function: Function, rows: int, again: bool = False) -> tuple[Tile, list[Any]]:
    """With the number of each row."""
    tile = Tile._make(function.argument(i, again) for i in range(len(Tile._fields)))
    return tile, [(tile.rows - 1).at_most(row) if row else 0 for row in range(rows)]


class _Chains:
    """Rounding errors grow with the terms in a sum, so a deep one is summed in a few chains.

    The sums of the chains that have ended wait on the stack.
    """

    def __init__(self, v: Vectors, dtype: torch.dtype, count: int) -> None:
        function, size = v.function, v.lanes * dtype.itemsize
        self._vectors, self._dtype = v, dtype
        self._first, self._offsets = function.scratch(count * size), range(0, count * size, size)
        self._end = function.early_value("alloca i64")  # the line at which this chain ends
        function.do(f"store i64 {self._length()}, ptr {self._end}")

    def going_on(self, sums: list[str], line: Integer) -> list[str]:
        """The sums with which a line begins: zeros if it begins a chain."""
        v, function = self._vectors, self._vectors.function
        with self._changing(line >= self._current_end(), sums) as sums:
            for total, offset in zip(self.totals(sums), self._offsets, strict=True):
                v.store(self._dtype, total, self._first + offset)
            function.do(f"store i64 {line + self._length()}, ptr {self._end}")
            sums[:] = ["zeroinitializer"] * len(sums)
        return sums

    def totals(self, sums: list[str]) -> list[str]:
        v, dtype = self._vectors, self._dtype
        with self._changing(self._current_end() > self._length(), sums) as sums:
            earlier = [v.load(dtype, self._first + offset) for offset in self._offsets]
            sums[:] = [v.apply("add", dtype, *pair) for pair in zip(sums, earlier, strict=True)]
        return sums

    def _changing(self, condition: str, sums: list[str]) -> AbstractContextManager[list[str]]:
        return self._vectors.function.changing(condition, self._vectors.types[self._dtype], sums)

    def _length(self) -> Integer:
        return self._vectors.function.argument(Tile._fields.index("chain_lines"), again=True)

    def _current_end(self) -> Integer:
        function = self._vectors.function
        return Integer(function, function.value(f"load i64, ptr {self._end}"))


def write_tile(module: Module, name: str, shape: TileShape) -> None:
    """Vectors run along the rows of the result. Only the last of a row may be incomplete."""
    function, target, (dtype, rows, vectors) = (
        module.define(name, "ptr %args"),
        module.target,
        shape,
    )
    v, size = Vectors(function, target.vector_bytes // dtype.itemsize), dtype.itemsize
    type, element = v.types[dtype], ELEMENT_TYPES[dtype]
    offsets = range(0, vectors * target.vector_bytes, target.vector_bytes)
    tile, numbers = _parameters(function, rows)
    lefts = [(tile.left + tile.left_row * number).pointer for number in numbers]
    for number in numbers:
        for offset in range(0, offsets.stop, CACHE_LINE):
            function.prefetch(tile.result + tile.result_row * number + offset)

    line, chains = CACHE_LINE // size, _Chains(v, dtype, rows * vectors)
    zeros = [(type, "zeroinitializer")] * rows * vectors
    with function.loop(0, tile.depth.over(line), zeros) as lines:
        _prefetch(function, tile, lines.index)
        sums = chains.going_on(lines.carried, lines.index)
        first = lines.index * line
        end = (first + line).at_most(tile.depth)
        with function.loop(first, end, [(type, x) for x in sums]) as steps:
            panel_row = tile.panel + steps.index * (panel_columns(target, dtype) * size)
            across = [v.load(dtype, panel_row + offset) for offset in offsets]
            along, sums = steps.index * tile.left_step, steps.carried
            for row, left in enumerate(lefts):
                factor = function.value(
                    f"load {element}, ptr {function.element('i8', left, along)}"
                )
                factors = v.splat(element, factor)
                for i, vector in enumerate(across, row * vectors):
                    sums[i] = v.apply("fma", dtype, factors, vector, sums[i])
        lines.carried = steps.carried

    totals = chains.totals(lines.carried)
    # Read again, these take no registers in the loop.
    tile, numbers = _parameters(function, rows, again=True)

    def finish(last_mask: str | None) -> None:
        masks = [last_mask if offset == offsets[-1] else None for offset in offsets]
        places = [(n, *pair) for n in numbers for pair in zip(offsets, masks, strict=True)]
        sums = [
            v.apply("add", dtype, x, v.load(dtype, tile.addend + tile.addend_row * n + at, mask))
            for x, (n, at, mask) in zip(totals, places, strict=True)
        ]
        for total, (n, at, mask) in zip(sums, places, strict=True):
            v.store(dtype, total, tile.result + tile.result_row * n + at, mask)
        function.do("ret void")

    with function.when(tile.columns >= vectors * v.lanes, leaves=True):
        finish(None)
    finish(v.first_lanes(tile.columns - (vectors - 1) * v.lanes))


def _prefetch(function: Function, tile: Tile, turn: Integer) -> None:
    target = function.module.target
    right, left = tile.next_right + tile.next_right_step * turn, tile.next_left + turn * CACHE_LINE
    for line in range(panel_lines(target)):
        function.prefetch(right + tile.next_right_spread * line, near=False)
    for row in range(prefetched_rows(target)):
        function.prefetch(left + tile.left_row * row, near=False)


def write_thin_tile(module: Module, name: str, dtype: torch.dtype) -> None:
    """For a few columns, which lie one after another in ``panel``. Vectors run along the depth."""
    function = module.define(name, "ptr %args")
    v, size = Vectors(function, module.target.vector_bytes // dtype.itemsize), dtype.itemsize
    tile, numbers = _parameters(function, TILE_ROWS)
    lefts = [tile.left + tile.left_row * number for number in numbers]
    zeros, one = [(v.types[dtype], "zeroinitializer")] * TILE_ROWS, Vectors(function, 1)
    with function.loop(0, tile.columns) as columns:
        column = tile.panel + columns.index * tile.depth * size
        with function.loop(0, tile.depth.over(v.lanes), zeros) as steps:
            first = steps.index * v.lanes
            mask, offset = v.first_lanes(tile.depth - first), first * size
            factors = v.load(dtype, column + offset, mask)
            steps.carried = [
                v.apply("fma", dtype, v.load(dtype, left + offset, mask), factors, total)
                for left, total in zip(lefts, steps.carried, strict=True)
            ]
        offset, sums = columns.index * size, []
        for number, lanes in zip(numbers, steps.carried, strict=True):
            total = v.shuffle(v.types[dtype], v.total("add", dtype, lanes), "poison", [0])
            addend = one.load(dtype, tile.addend + tile.addend_row * number + offset)
            sums.append(one.apply("add", dtype, total, addend))
        for number, total in zip(numbers, sums, strict=True):
            one.store(dtype, total, tile.result + tile.result_row * number + offset)
    function.do("ret void")
