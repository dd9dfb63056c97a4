"""Windows that slide over the last two dimensions: pooling, and its opposite, upsampling."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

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
from firstlight.ops.table import lowers
from firstlight.ops.views import narrowed, reshaped, split

_MAX_TAPS = 25


def windows(x: Value, patches: Im2col, fill: float) -> Value:
    """With two dimensions for the taps, then two for the places, instead of height and width."""
    reach = list(map(_reach, x.shape[-2:], *patches))
    source, (shape, strides, offset) = memory_of(_padded(x, patches.padding, reach, fill))
    steps = [
        a * b for a, b in zip(strides[-2:] * 2, patches.dilation + patches.stride, strict=True)
    ]
    shape = (*shape[:-2], *patches.window, *patches.result)
    return read(source, x.dtype, Window(shape, (*strides[:-2], *steps), offset))


def _reach(size: Size, window: int, stride: int, padding: int, dilation: int, places: Size) -> Size:
    """How far the windows go along a dimension and the padding before it, at most."""
    span, padded = (window - 1) * dilation + 1, size + 2 * padding
    if isinstance(size, Sym) and places == (padded - span) // stride + 1:
        return padded  # which, unlike the exact reach, can be compared with the size
    return (places - 1) * stride + span


def taps_of(x: Value, patches: Im2col, fill: float) -> list[list[Value]]:
    """For each row and column of the window, the element there at every place."""
    source, whole = memory_of(windows(x, patches, fill))
    dim, (rows, columns) = x.rank - 2, map(range, patches.window)
    lines = [whole.selected(dim, row) for row in rows]
    return [[read(source, x.dtype, line.selected(dim, at)) for at in columns] for line in lines]


def _padded(x: Value, before: Sequence[int], sizes: Sequence[int], fill: float) -> Value:
    """``x`` moved by ``before`` along its last dimensions, which grow to at least ``sizes``."""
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
    """Dense strides for a shape, with its dimensions in the order that a window has them."""
    if hint(window.strides[-1]) <= 1:
        return contiguous_strides(shape)
    strides, step = [0] * len(shape), 1
    for dim in sorted(range(len(shape)), key=lambda dim: (abs(hint(window.strides[dim])), -dim)):
        strides[dim], step = step, step * shape[dim]
    return tuple(strides)


def _pooling(out: TensorType, *options: Sequence[int]) -> Im2col | None:
    patches = Im2col(*[(numbers[0], numbers[-1]) for numbers in (*options, out.shape[-2:])])
    is_plain = out.dtype.is_floating_point and patches.dilation == (1, 1)
    return patches if is_plain and math.prod(patches.window) <= _MAX_TAPS else None


@lowers("max_pool2d_with_indices")
def max_pool(
    out: TensorType,
    x: Value,
    size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
) -> tuple[Value, Value] | None:
    patches = _pooling(out, size, stride or size, padding, dilation)
    if patches is None:
        return None
    taps = taps_of(x, patches, -math.inf)
    top, left = (
        positions(out.shape, x.rank - 2 + dim) * patches.stride[dim] - patches.padding[dim]
        for dim in range(2)
    )
    # Where nothing is above -inf, eager names the first element that is not padding.
    best, corner = taps[0][0].widened(), top * x.shape[-1] + left
    place = where(top < 0, 0, top) * x.shape[-1] + where(left < 0, 0, left)
    for row, column in list(itertools.product(*map(range, patches.window)))[1:]:
        tap = taps[row][column].widened()
        wins = (tap > best) | tap.is_nan()
        best, place = (
            where(wins, tap, best),
            where(wins, corner + (row * x.shape[-1] + column), place),
        )
    return best, place


@lowers("avg_pool2d")
def average_pool(
    out: TensorType,
    x: Value,
    size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None,
) -> Value | None:
    patches = _pooling(out, size, stride or size, padding, [1])
    if patches is None or ceil_mode or (any(padding) and not counts_padding):
        return None
    first, *others = [tap.widened() for line in taps_of(x, patches, 0) for tap in line]
    return sum(others, first) / (divisor or math.prod(patches.window))


@lowers("_adaptive_avg_pool2d")
def adaptive_average_pool(out: TensorType, x: Value, size: Sequence[int]) -> Value | None:
    if None in map(exact_quotient, x.shape[-2:], size):
        return None
    cells = split(split(x, x.rank - 1, size[1]), x.rank - 2, size[0]).widened()
    return reshaped(average(cells, [x.rank - 1, x.rank + 1]), out.shape)


@lowers("upsample_nearest2d.default")
def upsample(
    out: TensorType, x: Value, size: Sequence[int], *scales: float | None
) -> Concatenation | None:
    whole, (source, window) = Window.of(out), memory_of(x)
    factors = [size[dim] // x.shape[2 + dim] for dim in range(2)]
    if tuple(size) != (factors[0] * x.shape[2], factors[1] * x.shape[3]) or max(factors) > 4:
        return None
    if any(scale not in (None, factor) for scale, factor in zip(scales, factors, strict=True)):
        return None
    rows = whole.split(2, x.shape[2])
    repeated = read(source, x.dtype, window.split(2, x.shape[2]))
    return Concatenation(
        [(rows.narrowed(4, at, x.shape[3], factors[1]), repeated) for at in range(factors[1])]
    )
