"""Ops that only move elements: concatenation, padding, flips, repeats and triangles."""

from __future__ import annotations

from collections.abc import Sequence

from firstlight.ir.expressions import (
    Concatenation,
    Number,
    Value,
    Window,
    constant,
    memory_of,
    positions,
    read,
    where,
)
from firstlight.ir.sizes import largest, smallest
from firstlight.ir.types import Shape, Size, TensorType
from firstlight.ops.table import lowers
from firstlight.ops.views import narrowed, reshaped

_BEYOND_ANY_SIZE = 1 << 62


@lowers("cat", takes_empty=True)
def cat(out: TensorType, parts: Sequence[Value], dim: int) -> Concatenation:
    whole, dim = Window.of(out), dim % len(out.shape)
    pieces, start = [], 0
    for part in parts:
        if part.numel != 0:
            pieces.append((whole.narrowed(dim, start, part.shape[dim]), part))
            start += part.shape[dim]
    return Concatenation(pieces)


@lowers("stack")
def stack(out: TensorType, parts: Sequence[Value], dim: int) -> Concatenation:
    whole, dim = Window.of(out), dim % len(out.shape)
    return Concatenation([(whole.selected(dim, i), part) for i, part in enumerate(parts)])


def framed(whole: Window, x: Value, starts: Sequence[int], fill: Number) -> Concatenation:
    """``x`` with its first element at ``starts``, and ``fill`` around it."""
    pieces = []
    for dim, (start, length) in enumerate(zip(starts, x.shape, strict=True)):
        for first, end in ((0, start), (start + length, whole.shape[dim])):
            if first != end:
                pieces.append((whole.narrowed(dim, first, end - first), constant(fill, x.dtype)))
        whole = whole.narrowed(dim, start, length)
    return Concatenation(
        [(window, part) for window, part in (*pieces, (whole, x)) if 0 not in window.shape]
    )


@lowers("constant_pad_nd")
def pad(out: TensorType, x: Value, widths: Sequence[int], fill: Number) -> Concatenation | None:
    starts = [0] * x.rank
    for dim, before, after in zip(reversed(range(x.rank)), widths[::2], widths[1::2], strict=False):
        length = x.shape[dim] + min(before, 0) + min(after, 0)
        if length <= 0:
            return None
        x, starts[dim] = narrowed(x, dim, max(-before, 0), length), max(before, 0)
    return framed(Window.of(out), x, starts, fill)


def _slice_bound(bound: Size, size: Size) -> Size:
    if isinstance(bound, int) and bound >= _BEYOND_ANY_SIZE:
        return size
    return largest(bound + size, 0) if bound < 0 else smallest(bound, size)


@lowers("slice_backward")
def slice_backward(
    out: TensorType, grad: Value, shape: Shape, dim: int, start: int, end: int, step: int
) -> Concatenation | None:
    whole, dim = Window.of(out), dim % len(shape)
    first, last = (_slice_bound(bound, shape[dim]) for bound in (start, end))
    window = whole.narrowed(dim, first, (last - first + step - 1) // step, step)
    if window.shape != grad.shape:
        return None
    if step == 1:
        return framed(whole, grad, [first * (d == dim) for d in range(len(shape))], 0)
    return Concatenation([(whole, constant(0, out.dtype)), (window, grad)], is_disjoint=False)


@lowers("select_backward")
def select_backward(
    out: TensorType, grad: Value, shape: Shape, dim: int, position: int
) -> Concatenation | None:
    dim %= len(shape)
    position += shape[dim] if position < 0 else 0
    grad = reshaped(grad, (*grad.shape[:dim], 1, *grad.shape[dim:]))
    return slice_backward(out, grad, shape, dim, position, position + 1, 1)


@lowers("flip")
def flip(out: TensorType, x: Value, dims: Sequence[int]) -> Value:
    source, window = memory_of(x)
    for dim in dims if x.rank else ():
        window = window.narrowed(dim % x.rank, x.shape[dim] - 1, x.shape[dim], -1)
    return read(source, x.dtype, window)


@lowers("repeat")
def repeat(out: TensorType, x: Value, counts: Sequence[int]) -> Concatenation:
    source, window = memory_of(reshaped(x, (*[1] * (len(counts) - x.rank), *x.shape)))
    whole = Window.of(out)
    for dim in reversed(range(len(counts))):
        whole, window = whole.split(dim, counts[dim]), window.split(dim, 1)
    return Concatenation([(whole, read(source, x.dtype, window))])


def above_diagonal(shape: Shape) -> Value:
    """How far each element of a matrix is to the right of the diagonal."""
    return positions(shape, len(shape) - 1) - positions(shape, len(shape) - 2)


@lowers("tril")
def tril(out: TensorType, x: Value, diagonal: int) -> Value:
    return where(above_diagonal(x.shape) <= diagonal, x, 0)


@lowers("triu")
def triu(out: TensorType, x: Value, diagonal: int) -> Value:
    return where(above_diagonal(x.shape) >= diagonal, x, 0)
