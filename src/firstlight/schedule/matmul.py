"""Puts the operands of a matmul in the layouts that a GEMM reads."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from firstlight.ir.expressions import (
    Buffer,
    Matmul,
    Value,
    Window,
    copied,
    expanded,
    memory_of,
    read,
)
from firstlight.ir.sizes import proves
from firstlight.ir.types import Shape, Size, TensorType, contiguous_strides
from firstlight.schedule.steps import Gemm, Ref

_BATCH_DIMS = 3

# Gives a value a place in memory, and says where that is.
Store: TypeAlias = Callable[[Value], tuple[Buffer, Window]]


def gemm_step(
    matmul: Matmul, result: Buffer, store: Store, is_intact: Callable[[Value], bool]
) -> Gemm:
    """``is_intact`` says whether the buffer of an earlier view has not been written since."""
    left, right, addend, im2col, im2row = matmul
    dtype, (rows, columns) = result.type.dtype, result.type.shape[-2:]
    output = Window.of(result.type)
    if len(output.shape) == 3 and not (addend or im2col):
        originals = [_original(x, output.shape[0], is_intact) for x in (left, right)]
        if batch := next((x.shape[:-2] for x in originals if x), None):
            left, right = (
                x if x and x.shape[:-2] == batch else _unmerged(merged, batch)
                for x, merged in zip(originals, (left, right), strict=True)
            )
            output = _split_batch(output, batch)

    def ref(buffer: Buffer, window: Window, own: Shape) -> Ref:
        """Pad to three batch dimensions. ``own`` has the strides of the other dimensions."""
        rank = _BATCH_DIMS + len(own)
        shape = (1,) * (rank - len(window.shape)) + window.shape
        strides = (0,) * (rank - len(window.shape)) + window.strides
        batch = [0 if n == 1 else s for n, s in zip(shape[:_BATCH_DIMS], strides, strict=False)]
        return Ref(buffer, TensorType(dtype, shape, (*batch, *own), window.offset))

    def matrix(value: Value) -> Ref:
        if _matrix_strides(memory_of(value)[1]) is None:
            value = copied(value)
        buffer, window = store(value)
        return ref(buffer, window, _matrix_strides(window) or ())

    def image(value: Value) -> Ref:
        buffer, window = store(value)
        return ref(buffer, window, window.strides[-4:])

    def channels_last(value: Value) -> Ref:
        return image(value if memory_of(value)[1].strides[-1] == 1 else copied(value))

    def row_or_matrix(value: Value) -> Ref:
        value = expanded(value, (*value.shape[:-1], columns))
        if columns != 1 and memory_of(value)[1].strides[-1] != 1:
            value = copied(value)
        buffer, window = store(value)
        has_rows = value.shape[-2:] == (rows, columns)
        return ref(buffer, window, (window.strides[-2] if has_rows else 0, 1))

    # The addend may be an earlier matmul, which should not wait for this one's operands.
    terms = row_or_matrix(addend) if addend else None
    return Gemm(
        channels_last(left) if im2row else matrix(left),
        image(right) if im2col else matrix(right),
        terms,
        ref(result, output, (result.type.strides[-2], 1)),
        im2col,
        im2row,
    )


def _original(value: Value, count: Size, is_intact: Callable[[Value], bool]) -> Value | None:
    """Find the view that was copied only to merge its batch dimensions, if a GEMM can read it."""
    copy = value.source
    if value.operands or not isinstance(copy, Value) or copy.op != "copy":
        return None
    view = copy.operands[0]
    if view.operands or not isinstance(view.source, Buffer) or view.shape != copy.shape:
        return None
    is_merged = value.shape == (count, *view.shape[-2:]) and value.numel == view.numel
    is_merged &= all(x.strides == contiguous_strides(x.shape) for x in (value, copy))
    if not is_merged or not 3 < view.rank <= _BATCH_DIMS + 2:
        return None
    return view if _matrix_strides(memory_of(view)[1]) and is_intact(view) else None


def _unmerged(value: Value, batch: Shape) -> Value:
    if value.rank < 3 or value.shape[0] == 1:
        return value
    source, window = memory_of(value)
    return read(source, value.dtype, _split_batch(window, batch))


def _split_batch(window: Window, batch: Shape) -> Window:
    strides = [step * window.strides[0] for step in contiguous_strides(batch)]
    return Window((*batch, *window.shape[1:]), (*strides, *window.strides[1:]), window.offset)


def _matrix_strides(window: Window) -> Shape | None:
    """Return row-major or column-major strides for the window, or None if it is neither."""
    (rows, columns), (down, across) = window.shape[-2:], window.strides[-2:]
    if (across == 1 or columns == 1) and (rows == 1 or proves(down - columns)):
        return down if rows != 1 else columns, 1
    if (down == 1 or rows == 1) and proves(across - rows):
        return 1, across
    return None
