"""The matrix product: blocked loops around a tile that stays in registers.

An item of work is one panel, a few vectors wide, of one block of rows. For each slice of the depth
the panel of the right operand is packed into the workspace, where it stays in L1, and tiles
of rows pass over it. A tile reads the left operand an element at a time, so that needs no packing
unless its rows run across memory. Nothing packed outlives the call, but a right operand may come
packed already.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from firstlight.backends.cpu.gemm.microkernel import (
    CACHE_LINE,
    SHORT_TILE_ROWS,
    TILE_ROWS,
    Tile,
    panel_columns,
    panel_lines,
    prefetched_rows,
)
from firstlight.backends.cpu.llvm.builder import KERNEL_PARAMETERS, Function, Integer, Module
from firstlight.backends.cpu.llvm.vectors import Vectors
from firstlight.backends.cpu.target import Target

BATCH_DIMS = 3
BLOCK_BYTES = 3 << 17  # of the left operand: most of L2
SHALLOWEST_BLOCK = 8  # a block is sized as if it had at least this depth
_PACKED_STEPS = 8
_MANY_PANELS = 16  # with more, waiting for the left operand once costs less than prefetching it


def panel_bytes(target: Target) -> int:
    """The first cache, unless panels are so wide that the sums would be stored too often."""
    return max(1 << 15, 256 * panel_lines(target) * CACHE_LINE)


class Arguments(NamedTuple):
    """The words that a product is called with. Distances are in bytes.

    After them come the extents of the batch dimensions but the first, the batch strides of the
    four matrices in turn, and whatever the packing function needs.
    """

    rows: Any
    columns: Any
    depth: Any
    left: Any
    right: Any
    addend: Any  # 0 for none
    result: Any
    left_row: Any
    left_step: Any
    right_step: Any
    right_column: Any
    addend_row: Any
    result_row: Any
    routine: Any  # packs a panel, or is BLAS; 0 if the right operand is packed
    block_rows: Any = 0
    block_depth: Any = 0
    chain_lines: Any = 0
    tall_tile: Any = 0
    short_tile: Any = 0
    last_tall_tile: Any = 0  # for the last panel
    last_short_tile: Any = 0
    thin_columns: Any = 0  # the last few, if they would fill little of a vector
    thin_tile: Any = 0


_BATCH_EXTENTS = len(Arguments._fields)
_BATCH_STRIDES = _BATCH_EXTENTS + BATCH_DIMS - 1
EXTRA_ARGUMENTS = _BATCH_STRIDES + 4 * BATCH_DIMS


def read_arguments(function: Function) -> Arguments:
    return Arguments(*[function.argument(i) for i in range(len(Arguments._fields))])


def batch_matrices(function: Function, args: Arguments, number: Integer) -> list[Integer]:
    """The addresses of the left, right, addend and result of one product of the batch."""
    addresses = [args.left, args.right, args.addend, args.result]
    for dim in reversed(range(BATCH_DIMS)):
        position = number
        if dim:
            extent = function.argument(_BATCH_EXTENTS + dim - 1)
            position, number = number % extent, number // extent
        for i in range(4):
            addresses[i] += position * function.argument(_BATCH_STRIDES + i * BATCH_DIMS + dim)
    return addresses


def write_product(module: Module, name: str, dtype: torch.dtype) -> None:
    _Loops(module.define(name, KERNEL_PARAMETERS), dtype).write()


def write_whole_packing(module: Module, name: str, dtype: torch.dtype) -> None:
    """Packs each panel of ``right`` in its whole depth. They lie ``result_row`` apart."""
    function = module.define(name, KERNEL_PARAMETERS)
    args, width = read_arguments(function), panel_columns(module.target, dtype)
    with function.loop("%begin", "%end") as panels:
        column, target = panels.index * width, args.result + panels.index * args.result_row
        operands = [
            args.right,
            0,
            args.depth,
            column,
            (args.columns - column).at_most(width),
            target,
        ]
        function.call_address(args.routine, ("ptr", "%args"), *[("i64", x) for x in operands])
    function.do("ret void")


class _Slice(NamedTuple):
    """One block of rows times one slice of the depth."""

    rows: Integer
    start: Integer
    depth: Integer
    left: Integer
    right: Integer
    addend: Integer  # 0 for none
    addend_row: Integer
    result: Integer


class _Loops:
    def __init__(self, function: Function, dtype: torch.dtype) -> None:
        self._function = function
        self._dtype = dtype
        self._target = target = function.module.target
        self._width = panel_columns(target, dtype)
        self._args = read_arguments(function)
        self._panel = function.scratch(panel_bytes(target))
        self._thin_panel = function.scratch(panel_bytes(target) // 2)
        self._is_packed = self._args.left_step > dtype.itemsize
        # A packed block has a spare step, and its rows are rounded up to whole tiles.
        spare = BLOCK_BYTES // SHALLOWEST_BLOCK + panel_bytes(target)
        self._block = function.scratch(BLOCK_BYTES + spare)
        self._zeros = function.scratch(self._width * dtype.itemsize)
        self._parameters = function.early_value(f"alloca [{len(Tile._fields)} x i64]")

    def write(self) -> None:
        function, args = self._function, self._args
        Vectors(function, self._width).store(self._dtype, "zeroinitializer", self._zeros)
        begin, end = Integer(function, "%begin"), Integer(function, "%end")
        panels, blocks = args.columns.over(self._width), args.rows.over(args.block_rows)
        with function.loop(begin // panels, end.over(panels)) as lines:
            matrices = batch_matrices(function, args, lines.index // blocks)
            done = lines.index * panels
            span = (begin - begin.at_most(done), (end - done).at_most(panels))
            first_row = lines.index % blocks * args.block_rows
            with function.loop(0, args.depth.over(args.block_depth)) as slices:
                self._panels(self._slice(matrices, first_row, slices.index), *span)
        function.do("ret void")

    def _slice(self, matrices: list[Integer], first_row: Integer, number: Integer) -> _Slice:
        args, choose = self._args, self._function.choose
        left, right, addend, result = matrices
        start, is_first = number * args.block_depth, number <= 0
        result += first_row * args.result_row
        addend = choose(args.addend > 0, addend + first_row * args.addend_row, 0)
        return _Slice(
            rows=(args.rows - first_row).at_most(args.block_rows),
            start=start,
            depth=(args.depth - start).at_most(args.block_depth),
            left=left + first_row * args.left_row + start * args.left_step,
            right=right,
            addend=choose(is_first, addend, result),
            addend_row=choose(is_first, args.addend_row, args.result_row),
            result=result,
        )

    def _panels(self, part: _Slice, begin: Integer, end: Integer) -> None:
        function, args, size = self._function, self._args, self._dtype.itemsize
        choose, is_packed, line = function.choose, self._is_packed, CACHE_LINE // size
        with function.when(is_packed):
            self._pack_left(part.left, part.rows, part.depth)
        # Each tile prefetches a piece of the next panel, which is some columns or some rows.
        packs = args.routine > 0
        is_turned = choose(packs, args.right_column, 0) > size
        step = choose(is_turned, CACHE_LINE, args.right_step)
        some_columns = args.right_column * panel_lines(self._target)
        piece = choose(is_turned, some_columns, step * part.depth.over(line))
        # On the first few panels it also prefetches some of its rows of the next slice.
        is_last = part.start + part.depth >= args.depth
        next_block = part.rows * args.left_row - part.start * size
        next_left = part.left + choose(is_last, next_block, part.depth * size)
        self._pass(
            depth=part.depth,
            chain_lines=args.chain_lines,
            left_row=choose(is_packed, size, args.left_row),
            left_step=choose(is_packed, TILE_ROWS * size, size),
            addend_row=part.addend_row,
            result_row=args.result_row,
            next_right_step=step,
            next_right_spread=choose(is_turned, args.right_column, CACHE_LINE),
        )

        with function.loop(begin, end) as panels:
            column = panels.index * self._width
            columns = (args.columns - column).at_most(self._width)
            operands = [part.right, part.start, part.depth, column, columns, self._panel]
            with function.when(packs):
                words = [("i64", x) for x in operands]
                function.call_address(args.routine, ("ptr", "%args"), *words)
            in_place = part.right + column * args.right_column + part.start * args.right_step
            panel = choose(packs, self._panel, in_place)
            wraps = panels.index + 1 >= end
            next_column = choose(wraps, begin, panels.index + 1) * self._width
            next_start = choose(wraps, part.start + part.depth, part.start)
            next_right = part.right + next_column * args.right_column + next_start * args.right_step
            each = prefetched_rows(self._target)
            next_row = ((panels.index - begin) * each).at_most(TILE_ROWS - each)

            is_edge = column + self._width >= args.columns
            thin = choose(is_edge, args.thin_columns, 0)
            wide = columns - thin
            tall = choose(is_edge, args.last_tall_tile, args.tall_tile)
            short = choose(is_edge, args.last_short_tile, args.short_tile)
            with function.when(thin > 0):
                self._turn_columns(panel, wide, thin, part.depth)
            with self._tiles(part.rows) as (number, row, height):
                packed = self._block + self._tile_offset(number, part.depth)
                ahead = next_left + (row + next_row) * args.left_row
                self._pass(
                    rows=height,
                    left=choose(is_packed, packed, part.left + row * args.left_row),
                    next_right=next_right + number.at_most(line - 1) * piece,
                    next_left=choose(args.columns > _MANY_PANELS * self._width, self._panel, ahead),
                )
                tile = choose(height > SHORT_TILE_ROWS, tall, short)
                self._call(tile, part, row, column, wide, panel)
                self._call(args.thin_tile, part, row, column + wide, thin, self._thin_panel)

    @contextlib.contextmanager
    def _tiles(self, rows: Integer) -> Iterator[tuple[Integer, Integer, Integer]]:
        """A loop that gives the number, first row and height of each tile."""
        function = self._function
        with function.loop(0, rows.over(TILE_ROWS), [("i64", "0")]) as loop:
            row = Integer(function, loop.carried[0])
            # Seven or eight rows are two short tiles, which waste less than a tall and a short one.
            is_two = (rows - row - (TILE_ROWS + 1)).is_below(2 * SHORT_TILE_ROWS - TILE_ROWS)
            height = function.choose(is_two, SHORT_TILE_ROWS, (rows - row).at_most(TILE_ROWS))
            yield loop.index, row, height
            loop.carried[0] = str(row + height)

    def _call(
        self,
        tile: Integer,
        part: _Slice,
        row: Integer,
        column: Integer,
        columns: Integer,
        panel: Integer,
    ) -> None:
        function, offset = self._function, column * self._dtype.itemsize
        with function.when(columns > 0):
            addend = part.addend + row * part.addend_row + offset
            self._pass(
                columns=columns,
                panel=panel,
                addend=function.choose(part.addend > 0, addend, self._zeros),
                result=part.result + row * self._args.result_row + offset,
            )
            function.call_address(tile, ("ptr", self._parameters))

    def _pass(self, **parameters: Integer) -> None:
        for name, value in parameters.items():
            place = self._function.element("i64", self._parameters, Tile._fields.index(name))
            self._function.do(f"store i64 {value}, ptr {place}")

    def _turn_columns(self, panel: Integer, first: Integer, count: Integer, depth: Integer) -> None:
        function, dtype, size = self._function, self._dtype, self._dtype.itemsize
        one = Vectors(function, 1)
        with function.loop(0, count) as columns, function.loop(0, depth) as steps:
            source = panel + (steps.index * self._width + first + columns.index) * size
            target = self._thin_panel + (columns.index * depth + steps.index) * size
            one.store(dtype, one.load(dtype, source), target)

    def _pack_left(self, left: Integer, rows: Integer, depth: Integer) -> None:
        """Give each tile's elements one run of memory, reading a few runs of ours at a time."""
        function, dtype, size = self._function, self._dtype, self._dtype.itemsize
        v, step = Vectors(function, 8), self._args.left_step
        with function.loop(0, depth.over(_PACKED_STEPS)) as bands:
            first = bands.index * _PACKED_STEPS
            with self._tiles(rows) as (number, row, height):
                mask, target = v.first_lanes(height), self._block + self._tile_offset(number, depth)
                with function.loop(first, (first + _PACKED_STEPS).at_most(depth)) as steps:
                    source = left + row * size + steps.index * step
                    function.prefetch(source + step * _PACKED_STEPS, near=False)
                    column = v.load(dtype, source, mask)
                    v.store(dtype, column, target + steps.index * (TILE_ROWS * size))

    def _tile_offset(self, number: Integer, depth: Integer) -> Integer:
        """One step is spare, for the lanes by which a vector is longer than a tile."""
        return number * (depth + 1) * (TILE_ROWS * self._dtype.itemsize)
