"""Packs a KC x NR panel of B, or an MC x KC block of an im2row matrix, into contiguous rows.

Lanes past the last column hold arbitrary values, since their results are never stored.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from firstlight.backends.cpu.gemm.loops import EXTRA_ARGUMENTS, im2row_stride, read_arguments
from firstlight.backends.cpu.gemm.microkernel import CACHE_LINE, panel_columns
from firstlight.backends.cpu.llvm.builder import Function, Integer, Module, advanced
from firstlight.backends.cpu.llvm.vectors import BOOL, F64, I32, Vectors

KR = 8  # Packing may write rows past KC, up to the next multiple of this.


class _Panel(NamedTuple):
    """The ``kc`` x ``n`` panel at row ``pc`` and column ``jc`` of B is copied to ``target``.

    For im2row, B stands for the transpose of A.
    """

    b: Integer
    pc: Integer
    kc: Integer
    jc: Integer
    n: Integer
    target: Integer


def _define(module: Module, name: str) -> tuple[Function, _Panel]:
    function = module.define(name, ", ".join(["ptr %args", *[f"i64 %{x}" for x in _Panel._fields]]))
    return function, _Panel(*[Integer(function, f"%{x}") for x in _Panel._fields])


def write_row_packing(module: Module, name: str, dtype: torch.dtype) -> None:
    """Pack a row-major B."""
    function, panel = _define(module, name)
    v, size = Vectors(function, panel_columns(module.target, dtype)), dtype.itemsize
    rs_b = read_arguments(function).rs_b
    source, mask = panel.b + panel.pc * rs_b + panel.jc * size, v.lane_mask(panel.n)
    with function.loop(0, panel.kc) as rows:
        row = v.load(dtype, source + rows.index * rs_b, mask)
        v.store(dtype, row, panel.target + rows.index * (v.lanes * size))


def write_column_packing(module: Module, name: str, dtype: torch.dtype) -> None:
    """Pack a column-major B, by transposing square blocks of it in registers."""
    function, panel = _define(module, name)
    size, nr = dtype.itemsize, panel_columns(module.target, dtype)
    v = Vectors(function, min(module.target.vector_bytes // size, KR))
    cs_b = read_arguments(function).cs_b
    source = panel.b + panel.jc * cs_b + panel.pc * size
    with function.loop(0, panel.n.ceil_div(v.lanes)) as across:
        first = across.index * v.lanes
        indices = [(first + lane).at_most(panel.n - 1) for lane in range(v.lanes)]
        columns = [source + index * cs_b for index in indices]
        with function.loop(0, panel.kc.ceil_div(v.lanes)) as down:
            top = down.index * v.lanes
            mask, offset = v.lane_mask(panel.kc - top), top * size
            rows = v.transposed(dtype, [v.load(dtype, x + offset, mask) for x in columns])
            corner = panel.target + (top * nr + first) * size
            for i, row in enumerate(rows):
                v.store(dtype, row, corner + i * nr * size)


class Im2colArguments(NamedTuple):
    """A convolution's geometry, in elements. Each field is a pair, most for height and width."""

    image: Any
    outer_strides: Any  # These are the channel stride and the batch stride.
    image_strides: Any
    window: Any
    stride: Any
    padding: Any
    dilation: Any
    result: Any


def _read_geometry(function: Function) -> Im2colArguments:
    count = 2 * len(Im2colArguments._fields)
    words = [function.argument(EXTRA_ARGUMENTS + i) for i in range(count)]
    return Im2colArguments(*zip(words[::2], words[1::2], strict=True))


def write_im2row(module: Module, name: str, dtype: torch.dtype) -> None:
    """Pack a block of the im2row matrix from channels-last images.

    A row is copied in runs that are contiguous in the image: the channels of one tap, or those of
    a whole row of the window. A run's last store overshoots into the next run, or the spare line.
    """
    function, block = _define(module, name)
    conv, select, size = _read_geometry(function), function.select, dtype.itemsize
    v, row_stride = Vectors(function, CACHE_LINE // size), im2row_stride(block.kc, dtype)
    channels = read_arguments(function).k // (conv.window[0] * conv.window[1])
    has_no_gaps = (conv.image_strides[1] - channels).ult(1)
    taps = select(conv.dilation[1] > 1, 1, select(has_no_gaps, conv.window[1], 1))
    length, end, line = taps * channels, block.pc + block.kc, block.jc // conv.result[1]
    origin = (line // conv.result[0], line % conv.result[0], block.jc % conv.result[1])
    counts = [block.n, *conv.result]

    with function.loop(block.pc // length, end.ceil_div(length)) as runs:
        start, tap = runs.index * length, runs.index * taps
        first = start.at_least(block.pc)
        skipped, count = first - start, (start + length).at_most(end) - first
        dy = tap // conv.window[1] * conv.dilation[0] - conv.padding[0]
        dx = tap % conv.window[1] * conv.dilation[1] - conv.padding[1]
        with function.loop(0, block.n, [("i64", str(x)) for x in origin]) as rows:
            image, out_y, out_x = position = [Integer(function, x) for x in rows.carried]
            rows.carried = advanced(position, counts)
            y, x = out_y * conv.stride[0] + dy, out_x * conv.stride[1] + dx
            offset = y * conv.image_strides[0] + x * conv.image_strides[1] + skipped
            source = block.b + (image * conv.outer_strides[1] + offset) * size
            target = block.target + rows.index * row_stride + (first - block.pc) * size
            # The run's elements from ``low`` to ``high`` are in the image. The rest are padding.
            before = x * channels + skipped
            low = (before * -1).at_least(0).at_most(count)
            high = (conv.image[1] * channels - before).at_least(low).at_most(count)
            inside = v.splat_i32(select(y.ult(conv.image[0]), high - low, 0))
            lanes = v.apply("sub", I32, v.step_vector(1, "i32"), v.splat_i32(low))
            with function.loop(0, count.ceil_div(v.lanes), [(v.types[I32], lanes)]) as lines:
                mask = function.value(f"icmp ult {v.types[I32]} {lines.carried[0]}, {inside}")
                at = lines.index * CACHE_LINE
                v.store(dtype, v.load(dtype, source + at, mask), target + at)
                lines.carried = [v.apply("add", I32, lines.carried[0], v.lanes)]


class Im2colOptions(NamedTuple):
    """Each ``run`` adjacent columns of a panel are ``step`` elements apart in the image."""

    dtype: torch.dtype
    run: int  # This is 0 if the elements must be gathered.
    step: int


def write_im2col(module: Module, name: str, options: Im2colOptions) -> None:
    """Pack a panel of the im2col matrix straight from the images. KC covers whole channels."""
    function, panel = _define(module, name)
    dtype, size = options.dtype, options.dtype.itemsize
    v = Vectors(function, panel_columns(module.target, dtype))
    conv = _read_geometry(function)
    taps, channel = conv.window[0] * conv.window[1], conv.outer_strides[0] * size
    source = panel.b + panel.pc // taps * channel

    def times(vector: str, factor: Integer) -> str:
        return v.apply("mul", I32, vector, v.splat_i32(factor))

    def divided(vector: str, divisor: Integer) -> tuple[str, str]:
        """CPUs have no vector integer division, so this divides in float64, which is exact."""
        wide = [v.cast(x, I32, F64) for x in (vector, v.splat_i32(divisor))]
        quotient = v.cast(v.apply("div", F64, *wide), F64, I32)
        return quotient, v.apply("sub", I32, vector, times(quotient, divisor))

    columns = v.apply("add", I32, v.splat_i32(panel.jc), v.step_vector(1, "i32"))
    rows, out_x = divided(columns, conv.result[1])
    images, out_y = divided(rows, conv.result[0])
    corners = [times(out_y, conv.stride[0]), times(out_x, conv.stride[1])]
    offsets = times(images, conv.outer_strides[1])
    for corner, stride in zip(corners, conv.image_strides, strict=True):
        offsets = v.apply("add", I32, offsets, times(corner, stride))
    starts = range(0, v.lanes, options.run) if options.run else ()
    runs = [_Run(v, options, start, offsets) for start in starts]
    in_panel, channels = v.lane_mask(panel.n), panel.kc // taps

    def at_tap(dim: int, tap: Integer, origin: Integer, mask: str) -> tuple[Integer, str]:
        """Move the address to a filter tap along ``dim``, and mask the lanes that read padding."""
        shift = tap * conv.dilation[dim] - conv.padding[dim]
        position = v.apply("add", I32, corners[dim], v.splat_i32(shift))
        limit = v.splat_i32(conv.image[dim])
        is_inside = function.value(f"icmp ult {v.types[I32]} {position}, {limit}")
        address = origin + shift * conv.image_strides[dim] * size
        return address, v.apply("and", BOOL, mask, is_inside)

    with function.loop(0, conv.window[0]) as tap_y:
        row = at_tap(0, tap_y.index, source, in_panel)
        with function.loop(0, conv.window[1]) as tap_x:
            origin, mask = at_tap(1, tap_x.index, *row)
            masks = [run.mask(mask) for run in runs]
            tap = tap_y.index * conv.window[1] + tap_x.index
            with function.loop(0, channels) as loop:
                image = origin + loop.index * channel
                target = panel.target + (loop.index * taps + tap) * (v.lanes * size)
                for run, run_mask in zip(runs, masks, strict=True):
                    run.copy(image, target, run_mask)
                if not runs:
                    v.store(dtype, v.gather(dtype, image, offsets, mask), target)


class _Run:
    """Adjacent columns of a panel that one masked load covers."""

    def __init__(self, v: Vectors, options: Im2colOptions, start: int, offsets: str) -> None:
        self._vectors, self._options, self._start = v, options, start
        first = v.extract(I32, offsets, start)
        self._offset = Integer(v.function, v.function.value(f"sext i32 {first} to i64"))

    def mask(self, panel_mask: str) -> str:
        v, (_, length, step) = self._vectors, self._options
        indices = [v.lanes if i % step else self._start + i // step for i in range(length * step)]
        return v.shuffle(v.types[BOOL], panel_mask, "zeroinitializer", indices)

    def copy(self, image: Integer, target: Integer, mask: str) -> None:
        dtype, length, step = self._options
        wide, narrow = Vectors(image.function, length * step), Vectors(image.function, length)
        loaded = wide.load(dtype, image + self._offset * dtype.itemsize, mask)
        picked = wide.shuffle(wide.types[dtype], loaded, "poison", range(0, wide.lanes, step))
        narrow.store(dtype, picked, target + self._start * dtype.itemsize)
