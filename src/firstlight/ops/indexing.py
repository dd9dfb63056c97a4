"""Gathers. Every index is checked, and one that is out of range is never followed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from firstlight.ir.assumptions import Assumptions
from firstlight.ir.expressions import (
    Value,
    Window,
    broadcast_shape,
    checked,
    memory_of,
    read,
    where,
)
from firstlight.ir.types import Shape, TensorType
from firstlight.ops.shapes import NoRuleError, at_least, broadcast, same, unchanged, with_size
from firstlight.ops.table import OpContext, define, lowers, shapes
from firstlight.ops.views import reshaped


def in_range(index: Value, size: int, wraps: bool = False) -> Value:
    """Return an index that is safe to follow. The run stops if the given one is out of range."""
    index = index.to(torch.int64)
    if wraps:
        index = where(index < 0, index + size, index)
    is_outside = (index < 0) | (index >= size)
    return checked(where(is_outside, 0, index), is_outside)


def take_along(x: Value, dim: int, index: Value, shape: Shape) -> Value:
    """Read ``x`` at ``index`` along ``dim``. Other dimensions of size 1 are broadcast."""
    source, window = memory_of(x)
    strides = tuple(0 if n == 1 else s for n, s in zip(x.shape, window.strides, strict=True))
    others = Window(shape, with_size(strides, dim, 0), window.offset)
    return read(source, x.dtype, others, index * strides[dim])


def _indexed(x: Value, indices: dict[int, Value], place: int) -> Value:
    """Replace the indexed dimensions by the indices' broadcast shape, inserted at ``place``."""
    source, window = memory_of(x)
    terms = [index * window.strides[dim] for dim, index in indices.items()]
    shift = sum(terms[1:], terms[0])
    new = broadcast_shape(terms)
    kept = [dim for dim in range(x.rank) if dim not in indices]
    shape, strides = [x.shape[dim] for dim in kept], [window.strides[dim] for dim in kept]
    shape[place:place], strides[place:place] = new, [0] * len(new)
    shift = reshaped(shift, (*new, *[1] * (len(kept) - place)))
    return read(source, x.dtype, Window(tuple(shape), tuple(strides), window.offset), shift)


@lowers("embedding", shape=lambda a, weight, indices: (*indices.shape, weight.shape[1]))
def embedding(ctx: OpContext, table: Value, index: Value, *gradient_options: object) -> Value:
    return _indexed(table, {0: in_range(index, table.shape[0])}, 0)


def index_select_shape(a: Assumptions, x: TensorType, dim: int, index: TensorType) -> Shape:
    if not x.shape:
        same(a, index.numel, 1)
    return with_size(x.shape, dim, index.numel) if x.shape else ()


@lowers("index_select", shape=index_select_shape)
def index_select(ctx: OpContext, x: Value, dim: int, index: Value) -> Value | None:
    if not x.rank:
        return None
    dim %= x.rank
    return _indexed(x, {dim: in_range(reshaped(index, [index.numel]), x.shape[dim])}, dim)


def gather_shape(a: Assumptions, x: TensorType, dim: int, index: TensorType) -> Shape:
    others = (with_size(shape, dim) for shape in (x.shape, index.shape))
    for size, taken in zip(*others, strict=False):
        at_least(a, size, taken)
    return index.shape


@lowers("gather", shape=gather_shape)
def gather(ctx: OpContext, x: Value, dim: int, index: Value, sparse_grad: bool) -> Value | None:
    if not x.rank or index.rank != x.rank:
        return None
    dim %= x.rank
    return take_along(x, dim, in_range(index, x.shape[dim]), ctx.out.shape)


@shapes("_unsafe_index")
def index_shape(a: Assumptions, x: TensorType, indices: Sequence[TensorType | None]) -> list[Any]:
    """The size that a mask decides is None, and becomes an unbacked symbol."""
    dims, picked, dim = list[int](), list[Shape](), 0
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        count = len(index.shape) if index is not None and is_mask else 1
        if index is not None:
            dims += range(dim, dim + count)
            picked.append((None,) if is_mask else index.shape)
        dim += count
    if not dims or ((None,) in picked and len(picked) > 1):
        raise NoRuleError
    middle = picked[0] if len(picked) == 1 else broadcast(a, picked)
    rest = [size for d, size in enumerate(x.shape) if d not in dims]
    place = dims[0] if dims[-1] - dims[0] < len(dims) else 0
    return [(*rest[:place], *middle, *rest[place:])]


@lowers("index.Tensor", shape=index_shape)
def index(ctx: OpContext, x: Value, indices: Sequence[Value | None]) -> Value | None:
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if not given or any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
        return None
    are_adjacent = max(given) - min(given) + 1 == len(given)
    safe = {dim: in_range(index, x.shape[dim], wraps=True) for dim, index in given.items()}
    return _indexed(x, safe, min(given) if are_adjacent else 0)


define("nonzero", shape=lambda a, x: (None, len(x.shape)))
define("bucketize isin.Tensor_Tensor isin.Tensor_Scalar", shape=unchanged)
