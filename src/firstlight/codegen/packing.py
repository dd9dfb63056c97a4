"""Packs a panel of a product's right operand: a row of vectors for each step of the depth.

Lanes past the last column hold anything, since no sum of theirs is stored.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from firstlight.codegen.product import EXTRA_ARGUMENTS, panel_columns, read_arguments
from firstlight.codegen.text import Function, Integer, Module
from firstlight.codegen.vectors import BOOL, F64, I32, Vectors


class _Panel(NamedTuple):
    matrix: Integer
    start: Integer
    depth: Integer
    column: Integer
    columns: Integer
    target: Integer


def _define(module: Module, name: str) -> tuple[Function, _Panel]:
    function = module.define(name, ", ".join(["ptr %args", *[f"i64 %{x}" for x in _Panel._fields]]))
    return function, _Panel(*[Integer(function, f"%{x}") for x in _Panel._fields])


def write_row_packing(module: Module, name: str, dtype: torch.dtype) -> None:
    """For a matrix whose rows are runs of memory."""
    function, panel = _define(module, name)
    v, size = Vectors(function, panel_columns(module.target, dtype)), dtype.itemsize
    step = read_arguments(function).right_step
    source, mask = (
        panel.matrix + panel.start * step + panel.column * size,
        v.first_lanes(panel.columns),
    )
    with function.loop(0, panel.depth) as rows:
        row = v.load(dtype, source + rows.index * step, mask)
        v.store(dtype, row, panel.target + rows.index * (v.lanes * size))
    function.do("ret void")


def write_column_packing(module: Module, name: str, dtype: torch.dtype) -> None:
    """For a matrix whose columns are runs of memory. Squares of it are turned in registers."""
    function, panel = _define(module, name)
    size, width = dtype.itemsize, panel_columns(module.target, dtype)
    v = Vectors(function, min(module.target.vector_bytes // size, 8))
    distance = read_arguments(function).right_column
    source = panel.matrix + panel.column * distance + panel.start * size
    with function.loop(0, panel.columns.over(v.lanes)) as across:
        first = across.index * v.lanes
        numbers = [(first + lane).at_most(panel.columns - 1) for lane in range(v.lanes)]
        columns = [source + number * distance for number in numbers]
        with function.loop(0, panel.depth.over(v.lanes)) as down:
            top = down.index * v.lanes
            mask, offset = v.first_lanes(panel.depth - top), top * size
            rows = v.transposed(dtype, [v.load(dtype, x + offset, mask) for x in columns])
            corner = panel.target + (top * width + first) * size
            for number, row in enumerate(rows):
                v.store(dtype, row, corner + number * width * size)
    function.do("ret void")


class PatchArguments(NamedTuple):
    """A convolution's geometry, in elements: each is a pair, for rows and columns.

    The distance between channels comes after them.
    """

    image: Any
    image_strides: Any
    window: Any
    stride: Any
    padding: Any
    dilation: Any
    result: Any


def write_patch_packing(module: Module, name: str, options: tuple[torch.dtype, bool]) -> None:
    """For the patches of an image: a row for each channel and tap, a column for each result.

    A slice of the depth holds whole channels. With ``is_run``, neighbouring results read
    neighbouring elements, from the end of one row to the start of the next as well.
    """
    dtype, is_run = options
    function, panel = _define(module, name)
    v, size = Vectors(function, panel_columns(module.target, dtype)), dtype.itemsize
    words = [function.argument(EXTRA_ARGUMENTS + i) for i in range(2 * len(PatchArguments._fields))]
    shape = PatchArguments(*zip(words[::2], words[1::2], strict=True))
    taps = shape.window[0] * shape.window[1]
    channel = function.argument(EXTRA_ARGUMENTS + len(words)) * size
    source = panel.matrix + panel.start // taps * channel

    def times(vector: str, factor: Integer) -> str:
        return v.apply("mul", I32, vector, v.spread(factor))

    results = v.apply("add", I32, v.spread(panel.column), v.steps(1, "i32"))
    # Vectors of integers have no division, and float64 holds these exactly.
    wide = [v.cast(x, I32, F64) for x in (results, v.spread(shape.result[1]))]
    down = v.cast(v.apply("div", F64, *wide), F64, I32)
    places = (down, v.apply("sub", I32, results, times(down, shape.result[1])))
    corners = [times(place, stride) for place, stride in zip(places, shape.stride, strict=True)]
    in_panel = v.first_lanes(panel.columns)

    with function.loop(0, taps) as tap:
        mask, offsets, shift = in_panel, [], panel.column
        for dim, position in enumerate((tap.index // shape.window[1], tap.index % shape.window[1])):
            moved = position * shape.dilation[dim] - shape.padding[dim]
            place = v.apply("add", I32, corners[dim], v.spread(moved))
            inside = function.value(
                f"icmp ult {v.types[I32]} {place}, {v.spread(shape.image[dim])}"
            )
            mask = v.apply("and", BOOL, mask, inside)
            offsets.append(times(place, shape.image_strides[dim]))
            shift += moved * shape.image_strides[dim]
        first, offset = source + shift * size, v.apply("add", I32, *offsets)
        with function.loop(0, panel.depth // taps) as channels:
            if is_run:
                row = v.load(dtype, first + channels.index * channel, mask)
            else:
                row = v.gather(dtype, source + channels.index * channel, offset, mask)
            number = channels.index * taps + tap.index
            v.store(dtype, row, panel.target + number * (v.lanes * size))
    function.do("ret void")
