"""The matrix product: blocked loops around a tile that stays in registers.

An item of work is one panel, a few vectors wide, of one block of rows. For each slice of the depth
the panel of the right operand is packed on the stack, where it stays in the first cache, and tiles
of rows pass over it. A tile reads the left operand an element at a time, so that needs no packing
unless its rows run across memory. Nothing packed outlives the call.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from firstlight.codegen.target import Target
from firstlight.codegen.text import KERNEL_PARAMETERS, Function, Integer, Module
from firstlight.codegen.vectors import ELEMENT_TYPES, Vectors

TILE_ROWS = 6
_SHORT_TILE_ROWS = 4  # for what is left of a block
PANEL_BYTES = 1 << 15  # the first cache
_PACKED_STEPS = 8
CACHE_LINE = 64
BATCH_DIMS = 3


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
    block_rows: Any
    block_depth: Any
    routine: Any  # packs a panel, or is BLAS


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


def panel_columns(target: Target, dtype: torch.dtype) -> int:
    """Six rows of these take three quarters of the registers."""
    return target.registers // 8 * target.vector_bytes // dtype.itemsize


class _Tile(NamedTuple):
    """The parameters of a tile function, which are too many for registers and lie in memory."""

    rows: Any
    columns: Any
    depth: Any
    left: Any
    left_row: Any
    left_step: Any
    panel: Any
    addend: Any
    addend_row: Any
    result: Any
    result_row: Any
    # Memory to prefetch, a line of each for every line's worth of depth.
    next_right: Any
    next_right_step: Any
    next_left: Any


def write_product(module: Module, name: str, dtype: torch.dtype) -> None:
    width = panel_columns(module.target, dtype)
    tiles = []
    for lanes in (width, width // 2):
        for rows in (TILE_ROWS, _SHORT_TILE_ROWS):
            tiles.append(f"{name}.{rows}x{lanes}")
            _write_tile(module.define(tiles[-1], "ptr %args"), dtype, rows, lanes, width)
    _Loops(module.define(name, KERNEL_PARAMETERS), dtype, tiles).write()


def _write_tile(function: Function, dtype: torch.dtype, rows: int, lanes: int, width: int) -> None:
    """``result = addend + left @ panel``. Rows past the last repeat it, and store the same."""
    v, size = Vectors(function, lanes), dtype.itemsize
    type, element = v.types[dtype], ELEMENT_TYPES[dtype]
    tile = _Tile(*[function.argument(i) for i in range(len(_Tile._fields))])
    numbers = [(tile.rows - 1).at_most(row) if row else 0 for row in range(rows)]
    lefts = [(tile.left + tile.left_row * number).pointer for number in numbers]
    for number in numbers:
        function.prefetch(tile.result + tile.result_row * number)

    line = CACHE_LINE // size
    zeros = [(type, "zeroinitializer")] * rows
    with function.loop(0, tile.depth.over(line), zeros) as lines:
        function.prefetch(tile.next_right + tile.next_right_step * lines.index, near=False)
        for row in range(2):
            ahead = tile.next_left + tile.left_row * row + lines.index * CACHE_LINE
            function.prefetch(ahead, near=False)
        first = lines.index * line
        end = (first + line).at_most(tile.depth)
        with function.loop(first, end, [(type, x) for x in lines.carried]) as steps:
            across = v.load(dtype, tile.panel + steps.index * (width * size))
            along = steps.index * tile.left_step
            for row, left in enumerate(lefts):
                factor = function.value(
                    f"load {element}, ptr {function.element('i8', left, along)}"
                )
                factors = v.splat(element, factor)
                steps.carried[row] = v.apply("fma", dtype, factors, across, steps.carried[row])
        lines.carried = steps.carried

    # The tile's last parameters are read again, so that they take no registers in the loop.
    tile = _Tile(*[function.argument(i, again=True) for i in range(len(_Tile._fields))])
    numbers = [(tile.rows - 1).at_most(row) if row else 0 for row in range(rows)]

    def finish(mask: str | None) -> None:
        addends = [v.load(dtype, tile.addend + tile.addend_row * n, mask) for n in numbers]
        sums = [v.apply("add", dtype, *pair) for pair in zip(lines.carried, addends, strict=True)]
        for number, total in zip(numbers, sums, strict=True):
            v.store(dtype, total, tile.result + tile.result_row * number, mask)
        function.do("ret void")

    with function.when(tile.columns >= lanes, leaves=True):
        finish(None)
    finish(v.first_lanes(tile.columns))


class _Loops:
    def __init__(self, function: Function, dtype: torch.dtype, tiles: Sequence[str]) -> None:
        self._function = function
        self._dtype = dtype
        self._tiles = tiles
        self._width = panel_columns(function.module.target, dtype)
        self._args = read_arguments(function)
        self._panel = function.scratch(PANEL_BYTES)
        self._is_packed = self._args.left_step > dtype.itemsize
        room = self._tile_offset(self._args.block_rows.over(TILE_ROWS), self._args.block_depth)
        self._block = function.scratch(function.choose(self._is_packed, room, 0))
        self._zeros = function.scratch(self._width * dtype.itemsize)
        self._parameters = function.early_value(f"alloca [{len(_Tile._fields)} x i64]")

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
                self._slice(matrices, first_row, slices.index * args.block_depth, span)
        function.do("ret void")

    def _slice(
        self,
        matrices: list[Integer],
        first_row: Integer,
        start: Integer,
        span: tuple[Integer, Integer],
    ) -> None:
        """One block of rows times one slice of the depth, for the panels in ``span``."""
        function, args, size = self._function, self._args, self._dtype.itemsize
        left, right, addend, result = matrices
        rows = (args.rows - first_row).at_most(args.block_rows)
        depth = (args.depth - start).at_most(args.block_depth)
        left = left + first_row * args.left_row + start * args.left_step
        result += first_row * args.result_row
        is_first, is_last = start <= 0, start + depth >= args.depth
        addend = function.choose(is_first, addend + first_row * args.addend_row, result)
        addend_row = function.choose(is_first, args.addend_row, args.result_row)
        has_addend = function.choose(is_first, args.addend, 1) > 0

        is_packed = self._is_packed
        with function.when(is_packed):
            self._pack_left(left, rows, depth)
        next_block = left + rows * args.left_row - start * size
        next_left = function.choose(is_last, next_block, left + depth * size)
        left_row = function.choose(is_packed, size, args.left_row)
        left_step = function.choose(is_packed, TILE_ROWS * size, size)

        # Each tile prefetches a piece of the next panel: a column, or some rows.
        is_turned = args.right_column > size
        step = function.choose(is_turned, CACHE_LINE, args.right_step)
        piece = function.choose(is_turned, args.right_column, step * depth.over(CACHE_LINE // size))
        pieces = function.choose(is_turned, self._width, CACHE_LINE // size)
        self._pass(depth=depth, left_row=left_row, left_step=left_step, panel=self._panel)
        self._pass(addend_row=addend_row, result_row=args.result_row, next_right_step=step)

        with function.loop(*span) as panels:
            column = panels.index * self._width
            columns = (args.columns - column).at_most(self._width)
            operands = [right, start, depth, column, columns, self._panel]
            function.call_address(args.routine, ("ptr", "%args"), *[("i64", x) for x in operands])
            wraps = panels.index + 1 >= span[1]
            next_column = function.choose(wraps, span[0], panels.index + 1) * self._width
            next_start = function.choose(wraps, start + depth, start)
            next_right = right + next_column * args.right_column + next_start * args.right_step
            # The next rows of the left operand are prefetched two by each tile of the first panels.
            next_rows = ((panels.index - span[0]) * 2).at_most(TILE_ROWS - 2)
            self._pass(columns=columns)
            with function.loop(0, rows.over(TILE_ROWS), [("i64", "0")]) as tiles:
                row = Integer(function, tiles.carried[0])
                height = _tile_height(function, rows - row)
                packed = self._block + self._tile_offset(tiles.index, depth)
                terms = addend + row * addend_row + column * size
                ahead = next_left + (row + next_rows) * args.left_row
                self._pass(
                    rows=height,
                    left=function.choose(is_packed, packed, left + row * left_row),
                    addend=function.choose(has_addend, terms, self._zeros),
                    result=result + row * args.result_row + column * size,
                    next_right=next_right + tiles.index.at_most(pieces - 1) * piece,
                    next_left=function.choose(args.columns > 16 * self._width, self._panel, ahead),
                )
                self._call_tile(height, columns)
                tiles.carried[0] = str(row + height)

    def _pass(self, **parameters: Integer) -> None:
        for name, value in parameters.items():
            place = self._function.element("i64", self._parameters, _Tile._fields.index(name))
            self._function.do(f"store i64 {value}, ptr {place}")

    def _call_tile(self, rows: Integer, columns: Integer) -> None:
        function = self._function
        is_tall, is_wide = rows > _SHORT_TILE_ROWS, columns > self._width // 2
        wide, narrow = (
            function.value(f"select i1 {is_tall}, ptr @{tall}, ptr @{short}")
            for tall, short in (self._tiles[:2], self._tiles[2:])
        )
        tile = function.value(f"select i1 {is_wide}, ptr {wide}, ptr {narrow}")
        function.do(f"call void {tile}(ptr {self._parameters})")

    def _pack_left(self, left: Integer, rows: Integer, depth: Integer) -> None:
        """Give each tile's elements one run of memory, reading a few runs of ours at a time."""
        function, dtype, size = self._function, self._dtype, self._dtype.itemsize
        v, step = Vectors(function, 8), self._args.left_step
        with function.loop(0, depth.over(_PACKED_STEPS)) as bands:
            first = bands.index * _PACKED_STEPS
            with function.loop(0, rows.over(TILE_ROWS), [("i64", "0")]) as tiles:
                row = Integer(function, tiles.carried[0])
                height = _tile_height(function, rows - row)
                mask, target = (
                    v.first_lanes(height),
                    self._block + self._tile_offset(tiles.index, depth),
                )
                with function.loop(first, (first + _PACKED_STEPS).at_most(depth)) as steps:
                    source = left + row * size + steps.index * step
                    function.prefetch(source + step * _PACKED_STEPS, near=False)
                    column = v.load(dtype, source, mask)
                    v.store(dtype, column, target + steps.index * (TILE_ROWS * size))
                tiles.carried[0] = str(row + height)

    def _tile_offset(self, number: Integer, depth: Integer) -> Integer:
        """One step is spare, for the lanes by which a vector is longer than a tile."""
        return number * (depth + 1) * (TILE_ROWS * self._dtype.itemsize)


def _tile_height(function: Function, remaining: Integer) -> Integer:
    """Seven or eight rows are two short tiles, which waste less than a tall one and a short one."""
    is_two_short = (remaining - (TILE_ROWS + 1)).is_below(2 * _SHORT_TILE_ROWS - TILE_ROWS)
    return function.choose(is_two_short, _SHORT_TILE_ROWS, remaining.at_most(TILE_ROWS))
