"""Views of lazy values, for lowerings to build on."""

from __future__ import annotations

from collections.abc import Sequence

from firstlight.ir.expressions import Value, Window, copied, memory_of, read
from firstlight.ir.sizes import exact_quotient
from firstlight.ir.types import Shape, Size, contiguous_strides


def reshaped(value: Value, shape: Sequence[int]) -> Value:
    shape = tuple(shape)
    if shape == value.shape:
        return value
    source, window = memory_of(value)
    strides = _strides_for(window, shape)
    if strides is not None:
        return read(source, value.dtype, Window(shape, strides, window.offset))
    dense, _ = memory_of(copied(value))
    return read(dense, value.dtype, Window(shape, contiguous_strides(shape)))


def _strides_for(window: Window, shape: Shape) -> Shape | None:
    """Return the strides that give a window another shape, or None if that needs a copy."""
    runs: list[tuple[Size, Size]] = []  # the length and stride of each evenly spaced run
    for size, stride in zip(window.shape, window.strides, strict=True):
        if runs and runs[-1][1] == size * stride:
            size *= runs.pop()[0]
        if size != 1:
            runs.append((size, stride))
    strides = []
    for size in reversed(shape):
        length, stride = runs.pop() if size != 1 and runs else (1, 0)
        rest = exact_quotient(length, size)
        if rest is None:
            return None
        strides.append(stride)
        if rest != 1:
            runs.append((rest, stride * size))
    return tuple(reversed(strides))


def permuted(value: Value, order: Sequence[int]) -> Value:
    source, (shape, strides, offset) = memory_of(value)
    shape, strides = (tuple(items[dim] for dim in order) for items in (shape, strides))
    return read(source, value.dtype, Window(shape, strides, offset))


def transposed(value: Value) -> Value:
    return permuted(value, (*range(value.rank - 2), -1, -2))


def split(value: Value, dim: int, outer: int) -> Value:
    source, window = memory_of(value)
    return read(source, value.dtype, window.split(dim, outer))


def narrowed(value: Value, dim: int, start: int, length: int) -> Value:
    if length == value.shape[dim]:
        return value
    source, window = memory_of(value)
    return read(source, value.dtype, window.narrowed(dim, start, length))
