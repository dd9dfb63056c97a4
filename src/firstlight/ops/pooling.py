"""Pooling over images."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from firstlight.ir.expressions import (
    Value,
    Window,
    assembled,
    memory_of,
    positions,
    read,
    where,
)
from firstlight.ir.types import Shape, TensorType, contiguous_strides
from firstlight.ops.layout import framed
from firstlight.ops.table import lowers

_MAX_TAPS = 25


def _pair(numbers: Sequence[int]) -> tuple[int, int]:
    return numbers[0], numbers[-1]


def padded(x: Value, before: Sequence[int], sizes: Sequence[int], fill: float) -> Value:
    """``x`` moved by ``before`` along its last dimensions, which grow to at least ``sizes``."""
    leading = x.rank - len(before)
    starts = (*[0] * leading, *before)
    needed = (*x.shape[:leading], *sizes)
    shape = tuple(max(n, s + m) for n, s, m in zip(needed, starts, x.shape, strict=True))
    if shape == x.shape:
        return x
    type = TensorType(x.dtype, shape, _strides_like(memory_of(x)[1], shape))
    return assembled(type, framed(Window.of(type), x, starts, fill))


def _strides_like(window: Window, shape: Shape) -> Shape:
    """Dense strides for a shape, with its dimensions in the order that a window has them."""
    if window.strides[-1] <= 1:
        return contiguous_strides(shape)
    strides, step = [0] * len(shape), 1
    for dim in sorted(range(len(shape)), key=lambda dim: (abs(window.strides[dim]), -dim)):
        strides[dim], step = step, step * shape[dim]
    return tuple(strides)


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
    size, stride, padding, dilation = map(_pair, (size, stride or size, padding, dilation))
    if math.prod(size) > _MAX_TAPS or max(dilation) > 1 or not x.dtype.is_floating_point:
        return None
    down, across = x.rank - 2, x.rank - 1
    height, width = out.shape[-2:]
    reach = [(n - 1) * s + k for n, s, k in zip((height, width), stride, size, strict=True)]
    source, window = memory_of(padded(x, padding, reach, -math.inf))
    top = positions(out.shape, down) * stride[0] - padding[0]
    left = positions(out.shape, across) * stride[1] - padding[1]
    # Where nothing is above -inf, eager names the first element that is not padding.
    place = where(top < 0, 0, top) * x.shape[-1] + where(left < 0, 0, left)
    best = None
    for row, column in itertools.product(range(size[0]), range(size[1])):
        taps = window.narrowed(down, row, height, stride[0])
        tap = read(source, x.dtype, taps.narrowed(across, column, width, stride[1])).widened()
        if best is not None:
            wins = (tap > best) | tap.is_nan()
            place = where(wins, (top + row) * x.shape[-1] + (left + column), place)
            tap = where(wins, tap, best)
        best = tap
    assert best is not None
    return best, place
