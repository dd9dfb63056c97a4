"""View ops. They need no lowering, and their shape rules give strides and offsets too."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import torch

from firstlight.ir.assumptions import Assumptions
from firstlight.ir.sizes import captured, hint
from firstlight.ir.types import Shape, Size, TensorType, contiguous_strides
from firstlight.ops.shapes import NoRuleError, at_least, same, with_size, wrapped
from firstlight.ops.table import shapes

OPEN_END = 1 << 62  # torch gives an open-ended slice an end above this


def _view(
    x: TensorType, shape: Sequence[Size], strides: Sequence[Size], at: Size = 0
) -> TensorType:
    return TensorType(x.dtype, shape, strides, x.offset + at, x.device)


@shapes("alias detach lift_fresh")
def _alias(a: Assumptions, x: TensorType) -> TensorType:
    return x


@shapes("permute")
def _permute(a: Assumptions, x: TensorType, dims: Sequence[int]) -> TensorType:
    return _view(x, [x.shape[dim] for dim in dims], [x.strides[dim] for dim in dims])


@shapes("transpose t")
def _transpose(a: Assumptions, x: TensorType, dim0: int = 0, dim1: int = -1) -> TensorType:
    dims = list(range(len(x.shape)))
    if dims:
        dims[dim0], dims[dim1] = dims[dim1], dims[dim0]
    return _permute(a, x, dims)


@shapes("unsqueeze")
def _unsqueeze(a: Assumptions, x: TensorType, dim: int) -> TensorType:
    dim = wrapped(dim, len(x.shape) + 1)
    stride = x.shape[dim] * x.strides[dim] if dim < len(x.shape) else 1
    shape, strides = x.shape, x.strides
    return _view(x, (*shape[:dim], 1, *shape[dim:]), (*strides[:dim], stride, *strides[dim:]))


@shapes("squeeze")
def _squeeze(a: Assumptions, x: TensorType, dim: int | Sequence[int] | None = None) -> TensorType:
    every = range(len(x.shape))
    chosen = every if dim is None else [dim] if isinstance(dim, int) else dim
    dropped = {wrapped(d, len(every)) for d in chosen}
    return _permute(a, x, [d for d in every if d not in dropped or not a.equal(x.shape[d], 1)])


@shapes("expand")
def _expand(a: Assumptions, x: TensorType, size: Shape) -> TensorType:
    if not x.shape:
        return _view(x, size, (0,) * len(size))
    shape: list[Size] = []
    strides: list[Size] = []
    originals = zip(x.shape[::-1], x.strides[::-1], strict=True)
    for new, old in itertools.zip_longest(size[::-1], originals):
        extent, stride = old or (1, shape[-1] * strides[-1])
        new = extent if captured(new) == -1 and a.specialize(new) else a.extent(new)
        repeats = extent == 1 and new != 1
        shape.append(new if repeats else same(a, extent, new))
        strides.append(0 if repeats else stride)
    return _view(x, shape[::-1], strides[::-1])


@shapes("view.default _unsafe_view", is_view=True)
def _reshape(a: Assumptions, x: TensorType, size: Shape) -> TensorType:
    shape = [a.extent(extent) for extent in size]
    if -1 in shape:
        known = -math.prod(shape)
        at_least(a, known, 1)
        shape[shape.index(-1)] = a.extent(a.resolved(x.numel) // a.resolved(known))
    same(a, math.prod(shape), x.numel)
    if x.numel == 0 or not x.shape:
        is_unchanged = list(map(hint, shape)) == list(map(hint, x.shape))
        return _view(x, shape, x.strides if is_unchanged else contiguous_strides(tuple(shape)))

    # From the innermost, each run of evenly spaced elements is divided among new dimensions.
    pending, strides = shape[:], list[Size]()
    for length, step in _runs(a, x):
        taken: Size = 1
        while pending and (hint(taken) < hint(length) or pending[-1] == 1):
            strides.append(taken * step)
            taken *= pending.pop()
        same(a, taken, length)
    return _view(x, shape, strides[::-1])


def _runs(a: Assumptions, x: TensorType) -> list[tuple[Size, Size]]:
    runs = [(x.shape[-1], x.strides[-1])]
    for extent, stride in zip(x.shape[-2::-1], x.strides[-2::-1], strict=True):
        length, step = runs[-1]
        if extent == 1 or (hint(stride) == hint(length * step) and a.equal(stride, length * step)):
            runs[-1] = length * extent, step
        else:
            runs.append((extent, stride))
    return runs


@shapes("as_strided _reshape_alias")
def _as_strided(
    a: Assumptions, x: TensorType, size: Shape, stride: Shape, storage_offset: Size = None
) -> TensorType:
    for step in (*stride, 0 if storage_offset is None else storage_offset):
        at_least(a, step, 0)
    at = 0 if storage_offset is None else storage_offset - x.offset
    return _view(x, [a.extent(extent) for extent in size], stride, at)


@shapes("view.dtype")
def _reinterpret(a: Assumptions, x: TensorType, dtype: torch.dtype) -> TensorType:
    if dtype.itemsize != x.dtype.itemsize:
        raise NoRuleError
    return TensorType(dtype, x.shape, x.strides, x.offset, x.device)


@shapes("view_as_real")
def _as_real(a: Assumptions, x: TensorType) -> TensorType:
    strides = (*[2 * stride for stride in x.strides], 1)
    return TensorType(x.dtype.to_real(), (*x.shape, 2), strides, 2 * x.offset, x.device)


@shapes("view_as_complex")
def _as_complex(a: Assumptions, x: TensorType) -> TensorType:
    same(a, x.shape[-1], 2)
    same(a, x.strides[-1], 1)
    *strides, offset = [same(a, n // 2 * 2, n) // 2 for n in (*x.strides[:-1], x.offset)]
    return TensorType(x.dtype.to_complex(), x.shape[:-1], strides, offset, x.device)


def _narrowed(a: Assumptions, x: TensorType, dim: int, start: Size, length: Size) -> TensorType:
    return _view(x, with_size(x.shape, dim, a.extent(length)), x.strides, start * x.strides[dim])


def _bound(a: Assumptions, position: Size, low: Size, size: Size) -> Size:
    if hint(position) > OPEN_END:
        return size
    position = position if a.at_least(position, 0) else position + size
    # At a limit both answers are right, so take the one that keeps the position symbolic.
    if not a.at_least(position, low):
        return low
    return position if a.at_least(size, position) else size


@shapes("slice")
def sliced(
    a: Assumptions, x: TensorType, dim: int, start: Size, end: Size, step: Size
) -> TensorType:
    size, step = x.shape[dim], a.specialize(step)
    start = 0 if start is None else _bound(a, start, 0, size)
    end = size if end is None else _bound(a, end, start, size)
    view = _narrowed(a, x, dim, start, (end - start + step - 1) // step)
    return _view(view, view.shape, with_size(x.strides, dim, x.strides[dim] * step))


@shapes("select.int")
def selected(a: Assumptions, x: TensorType, dim: int, index: Size) -> TensorType:
    index = index if a.at_least(index, 0) else index + x.shape[dim]
    at_least(a, index, 0)
    at_least(a, x.shape[dim] - 1, index)
    return _view(x, with_size(x.shape, dim), with_size(x.strides, dim), index * x.strides[dim])


@shapes("unbind.int")
def _unbind(a: Assumptions, x: TensorType, dim: int) -> list[TensorType]:
    return [selected(a, x, dim, index) for index in range(a.specialize(x.shape[dim]))]


@shapes("split_with_sizes unsafe_split_with_sizes", is_view=True)
def _split_with_sizes(
    a: Assumptions, x: TensorType, split_sizes: Sequence[Size], dim: int
) -> list[TensorType]:
    split_sizes = [a.extent(size) for size in split_sizes]
    *starts, end = itertools.accumulate(split_sizes, initial=0)
    same(a, end, x.shape[dim])
    return [_narrowed(a, x, dim, *piece) for piece in zip(starts, split_sizes, strict=True)]


@shapes("split.Tensor unsafe_split.Tensor", is_view=True)
def _split(a: Assumptions, x: TensorType, split_size: Size, dim: int) -> list[TensorType]:
    size = x.shape[dim]
    a.exclude_small([size, split_size])
    whole = max(captured(size) - 1, 0) // max(captured(split_size), 1)
    last = size - whole * split_size
    at_least(a, split_size, last)
    return _split_with_sizes(a, x, [*[split_size] * whole, last], dim)


@shapes("diagonal")
def _diagonal(a: Assumptions, x: TensorType, offset: int, dim1: int, dim2: int) -> TensorType:
    dims = [wrapped(dim, len(x.shape)) for dim in (dim1, dim2)]
    down, across = max(-offset, 0), max(offset, 0)
    rows, columns = x.shape[dim1] - down, x.shape[dim2] - across
    length = columns if a.at_least(rows, columns) else rows
    at_least(a, length, 1)
    rest = _permute(a, x, [dim for dim in range(len(x.shape)) if dim not in dims])
    step = x.strides[dim1] + x.strides[dim2]
    start = down * x.strides[dim1] + across * x.strides[dim2]
    return _view(x, (*rest.shape, a.extent(length)), (*rest.strides, step), start)


@shapes("unfold")
def _unfold(a: Assumptions, x: TensorType, dimension: int, size: int, step: int) -> TensorType:
    extent, stride = x.shape[dimension], x.strides[dimension]
    at_least(a, extent, size)
    shape = with_size(x.shape, dimension, a.extent((extent - size) // step + 1))
    return _view(x, (*shape, size), (*with_size(x.strides, dimension, stride * step), stride))
