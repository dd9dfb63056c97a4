"""Pooling and upsampling, and the sliding windows that convolutions also use."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import partial

from firstlight.ir.assumptions import Assumptions
from firstlight.ir.expressions import (
    Concatenation,
    Im2col,
    Value,
    Window,
    concatenated,
    memory_of,
    positions,
    read,
    where,
)
from firstlight.ir.sizes import Sym, exact_quotient, hint, largest
from firstlight.ir.types import Shape, Size, TensorType, contiguous_strides
from firstlight.ops.layout import framed
from firstlight.ops.reductions import average
from firstlight.ops.shapes import like_input
from firstlight.ops.table import OpContext, define, lowers, shapes
from firstlight.ops.views import narrowed, reshaped, split


def windows(x: Value, im2col: Im2col, fill: float) -> Value:
    """View height and width as four dimensions: two within a window, and two for its position."""
    reach = list(map(_reach, x.shape[-2:], *im2col))
    source, (shape, strides, offset) = memory_of(_padded(x, im2col.padding, reach, fill))
    steps = [a * b for a, b in zip(strides[-2:] * 2, im2col.dilation + im2col.stride, strict=True)]
    shape = (*shape[:-2], *im2col.window, *im2col.result)
    return read(source, x.dtype, Window(shape, (*strides[:-2], *steps), offset))


def _reach(size: Size, window: int, stride: int, padding: int, dilation: int, places: Size) -> Size:
    """Return an upper bound on how far the windows reach, counted from the start of the padding."""
    span, padded = (window - 1) * dilation + 1, size + 2 * padding
    if isinstance(size, Sym) and places == (padded - span) // stride + 1:
        return padded  # unlike the exact reach, this can be compared with the size
    return (places - 1) * stride + span


def taps_of(x: Value, im2col: Im2col, fill: float) -> list[list[Value]]:
    """For each row and column of the window, give the element there at every position."""
    source, whole = memory_of(windows(x, im2col, fill))
    dim, (rows, columns) = x.rank - 2, map(range, im2col.window)
    lines = [whole.selected(dim, row) for row in rows]
    return [[read(source, x.dtype, line.selected(dim, at)) for at in columns] for line in lines]


def _padded(x: Value, before: Sequence[int], sizes: Sequence[int], fill: float) -> Value:
    """Pad the last dimensions by ``before`` at the start, and to at least ``sizes`` at the end."""
    leading = x.rank - len(before)
    starts = (*[0] * leading, *before)
    needed = (*x.shape[:leading], *sizes)
    shape = tuple(largest(n, s + m) for n, s, m in zip(needed, starts, x.shape, strict=True))
    for dim, start in enumerate(starts):
        if start < 0:
            x = narrowed(x, dim, -start, max(x.shape[dim] + start, 0))
    if shape == x.shape:
        return x
    type = TensorType(x.dtype, shape, _strides_like(memory_of(x)[1], shape))
    return concatenated(type, framed(Window.of(type), x, [max(start, 0) for start in starts], fill))


def _strides_like(window: Window, shape: Shape) -> Shape:
    """Return dense strides for a shape, with the dimensions in the window's order in memory."""
    if hint(window.strides[-1]) <= 1:
        return contiguous_strides(shape)
    strides, step = [0] * len(shape), 1
    for dim in sorted(range(len(shape)), key=lambda dim: (abs(hint(window.strides[dim])), -dim)):
        strides[dim], step = step, step * shape[dim]
    return tuple(strides)


def _pooling(ctx: OpContext, *options: Sequence[int]) -> Im2col | None:
    im2col = Im2col(*[(numbers[0], numbers[-1]) for numbers in (*options, ctx.out.shape[-2:])])
    is_plain = ctx.out.dtype.is_floating_point and im2col.dilation == (1, 1)
    return im2col if is_plain and math.prod(im2col.window) <= ctx.caps.max_pooling_taps else None


def per_dimension(values: Sequence[Size], count: int) -> Sequence[Size]:
    return tuple(values) * count if len(values) == 1 else values


def _pooled_shapes(
    rank: int,
    a: Assumptions,
    x: TensorType,
    kernel_size: Shape,
    stride: Shape,
    padding: Shape,
    ceil_mode: bool,
    dilation: Shape = (1,),
) -> list[Shape]:
    moves = (kernel_size, stride or kernel_size, padding, dilation)
    options, sizes = [per_dimension(move, rank) for move in moves], []
    for size, taps, step, pad, gap in zip(x.shape[-rank:], *options, strict=True):
        count = (size + 2 * pad - gap * (taps - 1) - 1 + ceil_mode * (step - 1)) // step + 1
        starts_outside = ceil_mode and a.at_least((count - 1) * step, size + pad)
        sizes.append(count - starts_outside)
    return [(*x.shape[:-rank], *sizes)] * 2


@lowers("max_pool2d_with_indices", shape=partial(_pooled_shapes, 2), may_raise=False)
def max_pool(
    ctx: OpContext, x: Value, size: Shape, stride: Shape, padding: Shape, dilation: Shape, _: bool
) -> tuple[Value, Value] | None:
    im2col = _pooling(ctx, size, stride or size, padding, dilation)
    if im2col is None:
        return None
    taps = taps_of(x, im2col, -math.inf)
    top, left = (
        positions(ctx.out.shape, x.rank - 2 + dim) * im2col.stride[dim] - im2col.padding[dim]
        for dim in range(2)
    )
    # Where nothing is above -inf, eager gives the index of the first element that is not padding.
    best, corner = taps[0][0].widened(), top * x.shape[-1] + left
    place = where(top < 0, 0, top) * x.shape[-1] + where(left < 0, 0, left)
    for row, column in list(itertools.product(*map(range, im2col.window)))[1:]:
        tap = taps[row][column].widened()
        wins = (tap > best) | tap.is_nan()
        best = where(wins, tap, best)
        place = where(wins, corner + (row * x.shape[-1] + column), place)
    return best, place


@lowers("avg_pool2d", shape=partial(_pooled_shapes, 2), may_raise=False)
def average_pool(
    ctx: OpContext,
    x: Value,
    size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None,
) -> Value | None:
    im2col = _pooling(ctx, size, stride or size, padding, [1])
    if im2col is None or ceil_mode or (any(padding) and not counts_padding):
        return None
    first, *others = [tap.widened() for line in taps_of(x, im2col, 0) for tap in line]
    return sum(others, first) / (divisor or math.prod(im2col.window))


@shapes("_adaptive_avg_pool3d")
def _resized_shape(a: Assumptions, x: TensorType, output_size: Shape) -> Shape:
    return *x.shape[: -len(output_size)], *output_size


@lowers("_adaptive_avg_pool2d", shape=_resized_shape)
def adaptive_average_pool(ctx: OpContext, x: Value, size: Sequence[int]) -> Value | None:
    if None in map(exact_quotient, x.shape[-2:], size):
        return None
    cells = split(split(x, x.rank - 1, size[1]), x.rank - 2, size[0]).widened()
    return reshaped(average(ctx, cells, [x.rank - 1, x.rank + 1]), ctx.out.shape)


@lowers("upsample_nearest2d.default")
def upsample(
    ctx: OpContext, x: Value, size: Sequence[int], *scales: float | None
) -> Concatenation | None:
    whole, (source, window) = Window.of(ctx.out), memory_of(x)
    factors = [size[dim] // x.shape[2 + dim] for dim in range(2)]
    if isinstance(factors[1], Sym) or max(factors) > ctx.caps.max_upsampling_factor:
        return None
    if tuple(size) != (factors[0] * x.shape[2], factors[1] * x.shape[3]):
        return None
    if any(scale not in (None, factor) for scale, factor in zip(scales, factors, strict=True)):
        return None
    rows = whole.split(2, x.shape[2])
    repeated = read(source, x.dtype, window.split(2, x.shape[2]))
    return Concatenation(
        [(rows.narrowed(4, at, x.shape[3], factors[1]), repeated) for at in range(factors[1])]
    )


define("max_pool3d_with_indices avg_pool3d", shape=partial(_pooled_shapes, 3))
for _name in ("max_pool{}d_with_indices", "avg_pool{}d", "_adaptive_avg_pool{}d"):
    define(f"{_name.format(2)}_backward {_name.format(3)}_backward", shape=like_input)
for _name in (
    "upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d", "upsample_linear1d",
    "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d", "_upsample_bicubic2d_aa",
    "_upsample_bilinear2d_aa", *(f"_upsample_nearest_exact{n}d" for n in (1, 2, 3)),
):  # fmt: skip
    define(_name, shape=_resized_shape)
    define(f"{_name}_backward", shape=lambda a, grad, input_size: input_size)
