"""Ops that only move elements: concatenation, padding, flips, repeats and triangles."""

from __future__ import annotations

from collections.abc import Sequence

from firstlight.ir.assumptions import Assumptions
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
from firstlight.ops.shapes import at_least, like_input, same_shape, unchanged, with_size, wrapped
from firstlight.ops.table import OpContext, define, lowers
from firstlight.ops.view_ops import OPEN_END, selected, sliced
from firstlight.ops.views import narrowed, reshaped


def _cat_shape(a: Assumptions, tensors: Sequence[TensorType], dim: int) -> Shape:
    parts = [x.shape for x in tensors if x.shape != (0,)] or [(0,)]
    others = same_shape(a, *[with_size(shape, dim, 0) for shape in parts])
    return with_size(others, dim, sum(shape[dim] for shape in parts))


@lowers("cat", takes_empty=True, shape=_cat_shape, may_raise=False)
def cat(ctx: OpContext, parts: Sequence[Value], dim: int) -> Concatenation:
    whole, dim = Window.of(ctx.out), dim % len(ctx.out.shape)
    pieces, start = [], 0
    for part in parts:
        if part.numel != 0:
            pieces.append((whole.narrowed(dim, start, part.shape[dim]), part))
            start += part.shape[dim]
    return Concatenation(pieces)


def _stack_shape(a: Assumptions, tensors: Sequence[TensorType], dim: int) -> Shape:
    shape = same_shape(a, *[x.shape for x in tensors])
    dim = wrapped(dim, len(shape) + 1)
    return *shape[:dim], len(tensors), *shape[dim:]


@lowers("stack", shape=_stack_shape, may_raise=False)
def stack(ctx: OpContext, parts: Sequence[Value], dim: int) -> Concatenation:
    whole, dim = Window.of(ctx.out), dim % len(ctx.out.shape)
    return Concatenation([(whole.selected(dim, i), part) for i, part in enumerate(parts)])


def framed(whole: Window, x: Value, starts: Sequence[int], fill: Number) -> Concatenation:
    """Place ``x`` with its first element at ``starts``, and put ``fill`` around it."""
    pieces = []
    for dim, (start, length) in enumerate(zip(starts, x.shape, strict=True)):
        for first, end in ((0, start), (start + length, whole.shape[dim])):
            if first != end:
                pieces.append((whole.narrowed(dim, first, end - first), constant(fill, x.dtype)))
        whole = whole.narrowed(dim, start, length)
    return Concatenation(
        [(window, part) for window, part in (*pieces, (whole, x)) if 0 not in window.shape]
    )


def _pad_shape(a: Assumptions, x: TensorType, pad: Shape) -> Shape:
    shape = list(x.shape)
    for dim, ends in enumerate(zip(pad[::2], pad[1::2], strict=True), 1):
        cuts = [end for end in ends if not a.at_least(end, 0)]
        at_least(a, shape[-dim] + sum(cuts), 1 if cuts else 0)
        shape[-dim] += sum(ends)
    return tuple(shape)


for _how in ("reflection", "replication"):
    _names = f"{_how}_pad1d {_how}_pad2d {_how}_pad3d"
    define(_names, shape=lambda a, x, padding: _pad_shape(a, x, padding))
    define(f"{_how}_pad1d_backward {_how}_pad2d_backward", shape=like_input)


@lowers("constant_pad_nd", shape=_pad_shape, may_raise=False)
def pad(ctx: OpContext, x: Value, widths: Sequence[int], fill: Number) -> Concatenation | None:
    starts = [0] * x.rank
    for dim, before, after in zip(reversed(range(x.rank)), widths[::2], widths[1::2], strict=False):
        length = x.shape[dim] + min(before, 0) + min(after, 0)
        if length <= 0:
            return None
        x, starts[dim] = narrowed(x, dim, max(-before, 0), length), max(before, 0)
    return framed(Window.of(ctx.out), x, starts, fill)


def _slice_bound(bound: Size, size: Size) -> Size:
    if isinstance(bound, int) and bound >= OPEN_END:
        return size
    return largest(bound + size, 0) if bound < 0 else smallest(bound, size)


def _slice_backward_shape(
    a: Assumptions, x: TensorType, input_sizes: Shape, dim: int, start: Size, end: Size, step: Size
) -> Shape:
    same_shape(a, x.shape, sliced(a, TensorType(x.dtype, input_sizes), dim, start, end, step).shape)
    return input_sizes


@lowers("slice_backward", shape=_slice_backward_shape)
def slice_backward(
    ctx: OpContext, grad: Value, shape: Shape, dim: int, start: int, end: int, step: int
) -> Concatenation | None:
    whole, dim = Window.of(ctx.out), dim % len(shape)
    first, last = (_slice_bound(bound, shape[dim]) for bound in (start, end))
    window = whole.narrowed(dim, first, (last - first + step - 1) // step, step)
    if window.shape != grad.shape:
        return None
    if step == 1:
        return framed(whole, grad, [first * (d == dim) for d in range(len(shape))], 0)
    return Concatenation([(whole, constant(0, ctx.out.dtype)), (window, grad)], is_disjoint=False)


def _select_backward_shape(
    a: Assumptions, x: TensorType, input_sizes: Shape, dim: int, index: Size
) -> Shape:
    same_shape(a, x.shape, selected(a, TensorType(x.dtype, input_sizes), dim, index).shape)
    return input_sizes


@lowers("select_backward", shape=_select_backward_shape)
def select_backward(
    ctx: OpContext, grad: Value, shape: Shape, dim: int, position: int
) -> Concatenation | None:
    dim %= len(shape)
    position += shape[dim] if position < 0 else 0
    grad = reshaped(grad, (*grad.shape[:dim], 1, *grad.shape[dim:]))
    return slice_backward(ctx, grad, shape, dim, position, position + 1, 1)


@lowers("flip", shape=unchanged, may_raise=False)
def flip(ctx: OpContext, x: Value, dims: Sequence[int]) -> Value:
    source, window = memory_of(x)
    for dim in dims if x.rank else ():
        window = window.narrowed(dim % x.rank, x.shape[dim] - 1, x.shape[dim], -1)
    return read(source, x.dtype, window)


def _repeat_shape(a: Assumptions, x: TensorType, repeats: Shape) -> Shape:
    shape = (1,) * (len(repeats) - len(x.shape)) + x.shape
    return tuple([size * a.extent(count) for size, count in zip(shape, repeats, strict=True)])


@lowers("repeat", shape=_repeat_shape, may_raise=False)
def repeat(ctx: OpContext, x: Value, counts: Sequence[int]) -> Concatenation:
    source, window = memory_of(reshaped(x, (*[1] * (len(counts) - x.rank), *x.shape)))
    whole = Window.of(ctx.out)
    for dim in reversed(range(len(counts))):
        whole, window = whole.split(dim, counts[dim]), window.split(dim, 1)
    return Concatenation([(whole, read(source, x.dtype, window))])


def above_diagonal(shape: Shape) -> Value:
    """Return how far each element of a matrix is to the right of the diagonal."""
    return positions(shape, len(shape) - 1) - positions(shape, len(shape) - 2)


@lowers("tril", shape=unchanged, may_raise=False, writes_partly=True)
def tril(ctx: OpContext, x: Value, diagonal: int) -> Value:
    return where(above_diagonal(x.shape) <= diagonal, x, 0)


@lowers("triu", shape=unchanged, may_raise=False, writes_partly=True)
def triu(ctx: OpContext, x: Value, diagonal: int) -> Value:
    return where(above_diagonal(x.shape) >= diagonal, x, 0)


define("roll", shape=unchanged)
define("diagonal_backward unfold_backward", shape=lambda a, grad, input_sizes: input_sizes)
