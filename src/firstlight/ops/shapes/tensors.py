"""Shape rules for making, copying, joining, indexing and reducing tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from firstlight.ir.assumptions import Assumptions
from firstlight.ir.sizes import hint
from firstlight.ir.types import Shape, Size, TensorType
from firstlight.ops.shapes.table import (
    NoRuleError,
    at_least,
    broadcast,
    elementwise,
    same,
    same_shape,
    shapes,
    with_size,
    wrapped,
)
from firstlight.ops.shapes.views import selected, sliced

shapes(
    "copy floor_divide hardswish hardswish_backward hardsigmoid_backward hardtanh_backward "
    "leaky_relu_backward elu_backward softplus_backward mish_backward masked_fill where.self "
    "_prelu_kernel complex polar bernoulli fill lerp rsub logit_backward __lshift__ __rshift__"
)(elementwise)


@shapes(
    "_to_copy lift_fresh_copy clone zero empty_like zeros_like ones_like full_like rand_like "
    "randn_like randint_like uniform random exponential flip roll tril triu cumsum cumprod "
    "logcumsumexp _softmax _safe_softmax _log_softmax index_fill "
    "masked_scatter slice_scatter select_scatter bucketize isin.Tensor_Tensor isin.Tensor_Scalar"
)
def _unchanged(a: Assumptions, x: TensorType) -> Shape:
    return x.shape


@shapes("sort cummax cummin native_dropout frexp")
def _pair(a: Assumptions, x: TensorType) -> list[Shape]:
    return [x.shape, x.shape]


# Factories


@shapes("empty zeros ones full rand randn _efficientzerotensor empty_permuted")
def _of_size(a: Assumptions, size: Shape) -> Shape:
    return size


@shapes("new_empty new_zeros new_ones new_full randint normal.float_float")
def _of_given_size(a: Assumptions, _: Any, size: Shape) -> Shape:
    return size


@shapes("empty_strided")
def _strided(a: Assumptions, size: Shape, stride: Shape) -> TensorType:
    return TensorType(torch.uint8, [a.extent(extent) for extent in size], stride)


@shapes("new_empty_strided")
def _new_strided(a: Assumptions, _: Any, size: Shape, stride: Shape) -> TensorType:
    return _strided(a, size, stride)


@shapes("scalar_tensor")
def _scalar(a: Assumptions, _: Any) -> Shape:
    return ()


@shapes("randperm")
def _permutation(a: Assumptions, count: Size) -> Shape:
    return (count,)


@shapes("eye")
def _eye(a: Assumptions, rows: Size, m: Size = None) -> Shape:
    return rows, rows if m is None else m


@shapes("arange")
def _arange(a: Assumptions, _: Any, end: Any, start: Any = 0, step: Any = 1) -> Shape:
    start, end, step = (
        int(n) if type(n) is float and n.is_integer() else n for n in (start, end, step)
    )
    if float in map(type, (start, end, step)):
        raise NoRuleError
    return (-((start - end) // a.specialize(step)),)


# Joining and padding


@shapes("cat")
def _cat(a: Assumptions, tensors: Sequence[TensorType], dim: int) -> Shape:
    parts = [x.shape for x in tensors if x.shape != (0,)] or [(0,)]
    others = same_shape(a, *[with_size(shape, dim, 0) for shape in parts])
    return with_size(others, dim, sum(shape[dim] for shape in parts))


@shapes("stack")
def _stack(a: Assumptions, tensors: Sequence[TensorType], dim: int) -> Shape:
    shape = same_shape(a, *[x.shape for x in tensors])
    dim = wrapped(dim, len(shape) + 1)
    return *shape[:dim], len(tensors), *shape[dim:]


@shapes("repeat")
def _repeat(a: Assumptions, x: TensorType, repeats: Shape) -> Shape:
    shape = (1,) * (len(repeats) - len(x.shape)) + x.shape
    return tuple([size * a.extent(count) for size, count in zip(shape, repeats, strict=True)])


@shapes("constant_pad_nd")
def _pad(a: Assumptions, x: TensorType, pad: Shape) -> Shape:
    shape = list(x.shape)
    for dim, ends in enumerate(zip(pad[::2], pad[1::2], strict=True), 1):
        cuts = [end for end in ends if not a.at_least(end, 0)]
        at_least(a, shape[-dim] + sum(cuts), 1 if cuts else 0)
        shape[-dim] += sum(ends)
    return tuple(shape)


@shapes(" ".join(f"{how}_pad{n}d" for how in ("reflection", "replication") for n in (1, 2, 3)))
def _pad_from_edges(a: Assumptions, x: TensorType, padding: Shape) -> Shape:
    return _pad(a, x, padding)


@shapes("slice_backward")
def _slice_backward(
    a: Assumptions, x: TensorType, input_sizes: Shape, dim: int, start: Size, end: Size, step: Size
) -> Shape:
    same_shape(a, x.shape, sliced(a, TensorType(x.dtype, input_sizes), dim, start, end, step).shape)
    return input_sizes


@shapes("select_backward")
def _select_backward(
    a: Assumptions, x: TensorType, input_sizes: Shape, dim: int, index: Size
) -> Shape:
    same_shape(a, x.shape, selected(a, TensorType(x.dtype, input_sizes), dim, index).shape)
    return input_sizes


@shapes("diagonal_backward unfold_backward")
def _to_input_sizes(a: Assumptions, x: TensorType, input_sizes: Shape) -> Shape:
    return input_sizes


# Indexing


@shapes("embedding")
def _embedding(a: Assumptions, weight: TensorType, indices: TensorType) -> Shape:
    return *indices.shape, weight.shape[1]


@shapes("embedding_dense_backward")
def _embedding_backward(
    a: Assumptions, x: TensorType, indices: TensorType, num_weights: Size
) -> Shape:
    same_shape(a, x.shape[:-1], indices.shape)
    return num_weights, x.shape[-1]


@shapes("index_select")
def _index_select(a: Assumptions, x: TensorType, dim: int, index: TensorType) -> Shape:
    if not x.shape:
        same(a, index.numel, 1)
    return with_size(x.shape, dim, index.numel) if x.shape else ()


@shapes("gather")
def _gather(a: Assumptions, x: TensorType, dim: int, index: TensorType) -> Shape:
    others = (with_size(shape, dim) for shape in (x.shape, index.shape))
    for size, taken in zip(*others, strict=False):
        at_least(a, size, taken)
    return index.shape


@shapes("index.Tensor _unsafe_index")
def _index(a: Assumptions, x: TensorType, indices: Sequence[TensorType | None]) -> list[Any]:
    """None stands for the one size that a mask decides."""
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


@shapes("index_put _index_put_impl _unsafe_index_put")
def _index_put(
    a: Assumptions, x: TensorType, indices: Sequence[TensorType | None], values: TensorType
) -> Shape:
    masks = [index for index in indices if index and index.dtype in (torch.bool, torch.uint8)]
    if not masks:
        broadcast(a, [_index(a, x, indices)[0], values.shape])
    elif len(indices) == 1:  # ATen checks the values against the count
        same_shape(a, x.shape[: len(masks[0].shape)], masks[0].shape)
    return x.shape


@shapes("index_add index_copy index_reduce")
def _index_update(
    a: Assumptions, x: TensorType, dim: int, index: TensorType, source: TensorType
) -> Shape:
    same_shape(a, source.shape, _index_select(a, x, dim, index))
    return x.shape


@shapes("scatter scatter_add scatter_reduce")
def _scatter(
    a: Assumptions, x: TensorType, dim: int, index: TensorType, src: TensorType | None = None
) -> Shape:
    _gather(a, x, dim, index)
    for size, taken in zip(src.shape if src else (), index.shape, strict=False):
        at_least(a, size, taken)
    return x.shape


@shapes("nonzero")
def _nonzero(a: Assumptions, x: TensorType) -> Shape:
    return None, len(x.shape)


@shapes("topk")
def _topk(a: Assumptions, x: TensorType, k: Size, dim: int) -> list[Shape]:
    return [with_size(x.shape, dim, k) if x.shape else ()] * 2


# Reductions


@shapes("sum nansum prod mean amax amin any all argmax argmin var std logsumexp linalg_vector_norm")
def _reduced(a: Assumptions, x: TensorType, dim: Any = None, keepdim: bool = False) -> Shape:
    dims = [dim] if isinstance(dim, int) else dim or range(len(x.shape))
    gone = {wrapped(d, len(x.shape)) for d in dims}
    return tuple([1 if d in gone else n for d, n in enumerate(x.shape) if keepdim or d not in gone])


@shapes("max.default min.default median.default")
def _overall(a: Assumptions, x: TensorType) -> Shape:
    return ()


@shapes("max.dim min.dim median.dim kthvalue mode aminmax")
def _reduced_twice(a: Assumptions, x: TensorType, dim: Any, keepdim: bool) -> list[Shape]:
    return [_reduced(a, x, dim, keepdim)] * 2


@shapes("var_mean.correction std_mean.correction var.correction std.correction")
def _moments(
    a: Assumptions, x: TensorType, dim: Any, keepdim: bool, correction: Any
) -> list[Shape]:
    shape = _reduced(a, x, dim, keepdim)
    count = x.numel // TensorType(x.dtype, shape).numel if x.numel != 0 else 0
    a.at_least(count, int(hint(1 if correction is None else correction)) + 1)  # or it is NaN
    return [shape, shape]
