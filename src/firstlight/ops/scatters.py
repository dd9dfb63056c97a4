"""Scatters, which ATen computes. In place, most can be undone if the run fails later."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from firstlight.ir.assumptions import Assumptions
from firstlight.ir.types import Shape, Size, TensorType
from firstlight.ops.indexing import gather_shape, index_select_shape, index_shape
from firstlight.ops.shapes import at_least, broadcast, same_shape, unchanged
from firstlight.ops.table import define, shapes

Undo: TypeAlias = Callable[[], Any]
_aten = torch.ops.aten


def _undo_slices(target: torch.Tensor, dim: int, index: torch.Tensor, *_: Any) -> Undo:
    old = target.index_select(dim, index)
    return functools.partial(target.index_copy_, dim, index.to(torch.int64, copy=True), old)


def _undo_elements(target: torch.Tensor, dim: int, index: torch.Tensor, *_: Any) -> Undo:
    return functools.partial(target.scatter_, dim, index.clone(), target.gather(dim, index))


def _undo_indexed(target: torch.Tensor, indices: Sequence[torch.Tensor | None], *_: Any) -> Undo:
    indices = [None if index is None else index.clone() for index in indices]
    return functools.partial(_aten.index_put_, target, indices, _aten.index(target, indices))


define("index_add_ index_copy_ index_reduce_", undo=_undo_slices)
define("scatter_ scatter_add_ scatter_reduce_", undo=_undo_elements)
define("index_put_ _index_put_impl_", undo=_undo_indexed)
define("index_fill masked_scatter", shape=unchanged, writes_partly=True)
define("put embedding_renorm", writes_partly=True)
define("slice_scatter select_scatter", shape=unchanged)


@shapes("index_put _index_put_impl _unsafe_index_put", writes_partly=True)
def _index_put(
    a: Assumptions, x: TensorType, indices: Sequence[TensorType | None], values: TensorType
) -> Shape:
    masks = [index for index in indices if index and index.dtype in (torch.bool, torch.uint8)]
    if not masks:
        broadcast(a, [index_shape(a, x, indices)[0], values.shape])
    elif len(indices) == 1:  # ATen itself checks the number of values
        same_shape(a, x.shape[: len(masks[0].shape)], masks[0].shape)
    return x.shape


@shapes("index_add index_copy index_reduce", writes_partly=True)
def _index_update(
    a: Assumptions, x: TensorType, dim: int, index: TensorType, source: TensorType
) -> Shape:
    same_shape(a, source.shape, index_select_shape(a, x, dim, index))
    return x.shape


@shapes("scatter scatter_add scatter_reduce", writes_partly=True)
def _scatter(
    a: Assumptions, x: TensorType, dim: int, index: TensorType, src: TensorType | None = None
) -> Shape:
    gather_shape(a, x, dim, index)
    for size, taken in zip(src.shape if src else (), index.shape, strict=False):
        at_least(a, size, taken)
    return x.shape


@shapes("embedding_dense_backward")
def _embedding_backward(
    a: Assumptions, x: TensorType, indices: TensorType, num_weights: Size
) -> Shape:
    same_shape(a, x.shape[:-1], indices.shape)
    return num_weights, x.shape[-1]
