"""Gathers. Every index is checked, and one that is out of range is never followed."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from firstlight.ir.expressions import (
    Value,
    Window,
    broadcast_shape,
    checked,
    memory_of,
    read,
    replaced,
    where,
)
from firstlight.ir.types import Shape, TensorType
from firstlight.ops.table import lowers
from firstlight.ops.views import reshaped


def in_range(index: Value, size: int, wraps: bool = False) -> Value:
    """An index that is safe to follow, in a run that stops if the given one is not."""
    index = index.to(torch.int64)
    if wraps:
        index = where(index < 0, index + size, index)
    is_outside = (index < 0) | (index >= size)
    return checked(where(is_outside, 0, index), is_outside)


def take_along(x: Value, dim: int, index: Value, shape: Shape) -> Value:
    """``x`` with ``index`` for its position along ``dim``. A dimension of size 1 is broadcast."""
    source, window = memory_of(x)
    strides = tuple(0 if n == 1 else s for n, s in zip(x.shape, window.strides, strict=True))
    others = Window(shape, replaced(strides, dim, 0), window.offset)
    return read(source, x.dtype, others, index * strides[dim])


def _indexed(x: Value, indices: dict[int, Value], place: int) -> Value:
    """Replace some dimensions by those that their indices broadcast to, put at ``place``."""
    source, window = memory_of(x)
    terms = [index * window.strides[dim] for dim, index in indices.items()]
    shift = sum(terms[1:], terms[0])
    new = broadcast_shape(terms)
    kept = [dim for dim in range(x.rank) if dim not in indices]
    shape, strides = [x.shape[dim] for dim in kept], [window.strides[dim] for dim in kept]
    shape[place:place], strides[place:place] = new, [0] * len(new)
    shift = reshaped(shift, (*new, *[1] * (len(kept) - place)))
    return read(source, x.dtype, Window(tuple(shape), tuple(strides), window.offset), shift)


@lowers("embedding")
def embedding(out: TensorType, table: Value, index: Value, *gradient_options: object) -> Value:
    return _indexed(table, {0: in_range(index, table.shape[0])}, 0)


@lowers("index_select")
def index_select(out: TensorType, x: Value, dim: int, index: Value) -> Value | None:
    if not x.rank:
        return None
    dim %= x.rank
    return _indexed(x, {dim: in_range(reshaped(index, [index.numel]), x.shape[dim])}, dim)


@lowers("gather")
def gather(out: TensorType, x: Value, dim: int, index: Value, sparse_grad: bool) -> Value | None:
    if not x.rank or index.rank != x.rank:
        return None
    dim %= x.rank
    return take_along(x, dim, in_range(index, x.shape[dim]), out.shape)


@lowers("index.Tensor")
def index(out: TensorType, x: Value, indices: Sequence[Value | None]) -> Value | None:
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if not given or any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
        return None
    are_adjacent = max(given) - min(given) + 1 == len(given)
    safe = {dim: in_range(index, x.shape[dim], wraps=True) for dim, index in given.items()}
    return _indexed(x, safe, min(given) if are_adjacent else 0)
