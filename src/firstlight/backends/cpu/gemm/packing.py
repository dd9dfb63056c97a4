"""Packs a panel of a product's right operand: a row of vectors for each step of the depth.

Lanes past the last column hold anything, since no sum of theirs is stored.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from firstlight.backends.cpu.gemm.loops import EXTRA_ARGUMENTS, read_arguments
from firstlight.backends.cpu.gemm.microkernel import panel_columns
from firstlight.backends.cpu.llvm.builder import Function, Integer, Module
from firstlight.backends.cpu.llvm.vectors import BOOL, F64, I32, Vectors

SQUARE = 8  # packing may fill the depth of a panel up to a multiple of this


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
    v = Vectors(function, min(module.target.vector_bytes // size, SQUARE))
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
    """A convolution's geometry, in elements. Each is a pair, most for rows and columns."""

    image: Any
    distances: Any  # between channels, and between images
    image_strides: Any
    window: Any
    stride: Any
    padding: Any
    dilation: Any
    result: Any


class PatchOptions(NamedTuple):
    """The columns of a panel come in runs of ``run``, whose elements are ``step`` apart."""

    dtype: torch.dtype
    run: int  # 0 where elements must be gathered
    step: int


def write_patch_packing(module: Module, name: str, options: PatchOptions) -> None:
    """For the patches of images. A slice of the depth holds whole channels."""
    function, panel = _define(module, name)
    dtype, size = options.dtype, options.dtype.itemsize
    v = Vectors(function, panel_columns(module.target, dtype))
    words = [function.argument(EXTRA_ARGUMENTS + i) for i in range(2 * len(PatchArguments._fields))]
    shape = PatchArguments(*zip(words[::2], words[1::2], strict=True))
    taps, channel = shape.window[0] * shape.window[1], shape.distances[0] * size
    source = panel.matrix + panel.start // taps * channel

    def times(vector: str, factor: Integer) -> str:
        return v.apply("mul", I32, vector, v.spread(factor))

    def divided(vector: str, divisor: Integer) -> tuple[str, str]:
        """Vectors of integers have no division, and float64 holds these exactly."""
        wide = [v.cast(x, I32, F64) for x in (vector, v.spread(divisor))]
        quotient = v.cast(v.apply("div", F64, *wide), F64, I32)
        return quotient, v.apply("sub", I32, vector, times(quotient, divisor))

    columns = v.apply("add", I32, v.spread(panel.column), v.steps(1, "i32"))
    lines, across = divided(columns, shape.result[1])
    images, down = divided(lines, shape.result[0])
    corners = [times(down, shape.stride[0]), times(across, shape.stride[1])]
    offsets = times(images, shape.distances[1])
    for corner, stride in zip(corners, shape.image_strides, strict=True):
        offsets = v.apply("add", I32, offsets, times(corner, stride))
    starts = range(0, v.lanes, options.run) if options.run else ()
    runs = [_Run(v, options, start, offsets) for start in starts]
    in_panel, channels = v.first_lanes(panel.columns), panel.depth // taps

    def moved(dim: int, tap: Integer, origin: Integer, mask: str) -> tuple[Integer, str]:
        """To a tap along one dimension: the address, and the lanes that are still in the image."""
        shift = tap * shape.dilation[dim] - shape.padding[dim]
        place, limit = (
            v.apply("add", I32, corners[dim], v.spread(shift)),
            v.spread(shape.image[dim]),
        )
        is_inside = function.value(f"icmp ult {v.types[I32]} {place}, {limit}")
        return origin + shift * shape.image_strides[dim] * size, v.apply(
            "and", BOOL, mask, is_inside
        )

    with function.loop(0, shape.window[0]) as rows:
        line = moved(0, rows.index, source, in_panel)
        with function.loop(0, shape.window[1]) as places:
            origin, mask = moved(1, places.index, *line)
            masks, tap = (
                [run.mask(mask) for run in runs],
                rows.index * shape.window[1] + places.index,
            )
            with function.loop(0, channels) as loop:
                image = origin + loop.index * channel
                target = panel.target + (loop.index * taps + tap) * (v.lanes * size)
                for run, run_mask in zip(runs, masks, strict=True):
                    run.copy(image, target, run_mask)
                if not runs:
                    v.store(dtype, v.gather(dtype, image, offsets, mask), target)
    function.do("ret void")


class _Run:
    """Some neighbouring columns of a panel, which one load with a mask covers."""

    def __init__(self, v: Vectors, options: PatchOptions, start: int, offsets: str) -> None:
        first = v.function.value(f"extractelement {v.types[I32]} {offsets}, i64 {start}")
        self._vectors, self._options, self._start = v, options, start
        self._offset = Integer(v.function, v.function.value(f"sext i32 {first} to i64"))

    def mask(self, of_panel: str) -> str:
        v, (_, length, step) = self._vectors, self._options
        picks = [v.lanes if i % step else self._start + i // step for i in range(length * step)]
        return v.shuffle(v.types[BOOL], of_panel, "zeroinitializer", picks)

    def copy(self, image: Integer, target: Integer, mask: str) -> None:
        dtype, length, step = self._options
        wide, narrow = Vectors(image.function, length * step), Vectors(image.function, length)
        loaded = wide.load(dtype, image + self._offset * dtype.itemsize, mask)
        picked = wide.shuffle(wide.types[dtype], loaded, "poison", range(0, wide.lanes, step))
        narrow.store(dtype, picked, target + self._start * dtype.itemsize)
