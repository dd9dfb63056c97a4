"""Reductions, the softmax family, scans and sorts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, TypeAlias

import torch

from firstlight.ir.assumptions import Assumptions
from firstlight.ir.expressions import Number, Value, apply, constant, positions, where
from firstlight.ir.sizes import captured
from firstlight.ir.types import Shape, TensorType
from firstlight.ops.promotion import rounded
from firstlight.ops.shapes import at_least, same_shape, unchanged, with_size
from firstlight.ops.split_reductions import reduce
from firstlight.ops.table import OpContext, define, lowers, shapes
from firstlight.ops.views import reshaped

Dims: TypeAlias = Sequence[int] | int | None


def _chosen(x: Value | TensorType, dims: Dims) -> list[int]:
    """Normalize a ``dim`` argument, in which None or an empty list means every dimension."""
    rank = len(x.shape)
    dims = [dims] if isinstance(dims, int) else dims or range(rank)
    return [dim % rank for dim in dims] if rank else []


@shapes("nansum var std median.default")
def _reduced(a: Assumptions, x: TensorType, dim: Dims = None, keepdim: bool = False) -> Shape:
    gone = _chosen(x, dim)
    return tuple([1 if d in gone else n for d, n in enumerate(x.shape) if keepdim or d not in gone])


def _picked(a: Assumptions, x: TensorType, dim: Dims = None, keepdim: bool = False) -> Shape:
    """The rule of a reduction that picks an element, and so raises if there is none."""
    for chosen in _chosen(x, dim):
        at_least(a, x.shape[chosen], 1)
    return _reduced(a, x, dim, keepdim)


@shapes("median.dim kthvalue mode aminmax")
def _picked_twice(a: Assumptions, x: TensorType, dim: Any, keepdim: bool) -> list[Shape]:
    return [_picked(a, x, dim, keepdim)] * 2


def count_along(x: Value, dims: Sequence[int]) -> int:
    return math.prod(x.shape[dim] for dim in dims)


def average(ctx: OpContext, x: Value, dims: Sequence[int]) -> Value:
    return reduce(ctx, "sum", x, dims) / count_along(x, dims)


def precise_average(ctx: OpContext, x: Value, dims: Sequence[int]) -> Value:
    """Average in float64, so that the result is exact where all elements are equal.

    A norm subtracts the mean and divides by the spread, which magnifies any error in the mean.
    """
    rough = average(ctx, x.to(torch.float64), dims)
    if x.dtype is not torch.float64:
        return rough
    error = average(ctx, x - rough, dims)
    return where(error.is_nan(), rough, rough + error)


def _reduce(op: str, ctx: OpContext, x: Value, dims: Dims) -> Value:
    return reshaped(reduce(ctx, op, x, _chosen(x, dims)), ctx.out.shape)


@lowers("sum", shape=_reduced)
def total(ctx: OpContext, x: Value, dims: Dims = None, *_: bool, dtype: object) -> Value:
    return _reduce("sum", ctx, rounded(x, ctx.out.dtype), dims)


@lowers("prod", shape=_reduced)
def prod(ctx: OpContext, x: Value, dims: Dims = None, *_: bool, dtype: object) -> Value | None:
    if ctx.out.dtype.is_floating_point:
        return None  # whether it overflows depends on the order of the factors
    return _reduce("prod", ctx, x.to(ctx.out.dtype), dims)


@lowers("mean", shape=_reduced)
def mean(ctx: OpContext, x: Value, dims: Dims = None, *_: bool, dtype: object) -> Value:
    x = x.to(torch.float64 if ctx.out.dtype is torch.float64 else torch.float32)
    # Hand-written norms use it. Other dtypes gain nothing from the extra precision.
    mean_of = precise_average if ctx.out.dtype is torch.float32 else average
    return reshaped(mean_of(ctx, x, _chosen(x, dims)), ctx.out.shape)


def _extreme(op: str, ctx: OpContext, x: Value, dims: Dims = None, keep: bool = False) -> Value:
    return _reduce(op, ctx, x.widened(), dims)


def _logical(op: str, ctx: OpContext, x: Value, dims: Dims = None, keep: bool = False) -> Value:
    return x.to(torch.bool) if dims == () else _reduce(op, ctx, x.to(torch.bool), dims)


def _with_index(op: str, ctx: OpContext, x: Value, dim: int | None, keep: bool) -> list[Value]:
    """Return the extreme value and the first index at which it occurs."""
    x = x.widened()
    if dim is None or not x.rank:
        x, dim = reshaped(x, [x.numel]), 0
    dim %= x.rank
    best = reduce(ctx, op, x, [dim])
    places = where(x.equals(best) | x.is_nan(), positions(x.shape, dim), x.shape[dim])
    return [reshaped(best, ctx.out.shape), _reduce("amin", ctx, places, dim)]


def _index(op: str, ctx: OpContext, x: Value, dim: int | None, keep: bool) -> Value:
    return _with_index(op, ctx, x, dim, keep)[1]


define("amax max.default", lowering=partial(_extreme, "amax"), shape=_picked)
define("amin min.default", lowering=partial(_extreme, "amin"), shape=_picked)
define("any", lowering=partial(_logical, "amax"), shape=_reduced)
define("all", lowering=partial(_logical, "amin"), shape=_reduced)
define("max.dim", lowering=partial(_with_index, "amax"), shape=_picked_twice)
define("min.dim", lowering=partial(_with_index, "amin"), shape=_picked_twice)
define("argmax", lowering=partial(_index, "amax"), shape=_picked)
define("argmin", lowering=partial(_index, "amin"), shape=_picked)


@shapes("std_mean.correction")
def _moment_shapes(
    a: Assumptions, x: TensorType, dim: Any, keepdim: bool, correction: Any
) -> list[Shape]:
    shape = _reduced(a, x, dim, keepdim)
    count = x.numel // TensorType(x.dtype, shape).numel if x.numel != 0 else 0
    a.at_least(count, int(captured(1 if correction is None else correction)) + 1)  # else it is NaN
    return [shape, shape]


@lowers("var_mean.correction", shape=_moment_shapes)
def var_mean(
    ctx: OpContext, x: Value, dims: Dims, *, correction: Number | None, keepdim: bool
) -> tuple[Value, Value]:
    # As in eager, the squares of float32 are taken in float64, and so do not overflow.
    dims = _chosen(x, dims)
    mean_of = precise_average if x.dtype is torch.float64 else average
    x = x.to(torch.float64)
    centre = mean_of(ctx, x, dims)
    deviation = x - centre
    count = constant(count_along(x, dims), x.dtype)
    freedom = apply("maximum", count - (1 if correction is None else correction), 0)
    spread = reduce(ctx, "sum", deviation * deviation, dims) / freedom
    return reshaped(spread, ctx.out.shape), reshaped(centre, ctx.out.shape)


@lowers("var.correction", shape=_moment_shapes)
def var(ctx: OpContext, x: Value, dims: Dims, *, correction: Number | None, keepdim: bool) -> Value:
    return var_mean(ctx, x, dims, correction=correction, keepdim=keepdim)[0]


@lowers("std.correction", shape=_moment_shapes)
def std(ctx: OpContext, x: Value, dims: Dims, *, correction: Number | None, keepdim: bool) -> Value:
    return apply("sqrt", var(ctx, x, dims, correction=correction, keepdim=keepdim))


def _norm_shape(a: Assumptions, x: TensorType, ord: Any, dim: Dims, keepdim: bool) -> Shape:
    return (_reduced if 0 <= captured(ord) < math.inf else _picked)(a, x, dim, keepdim)


@lowers("linalg_vector_norm", shape=_norm_shape)
def vector_norm(
    ctx: OpContext, x: Value, order: Number, dims: Dims, keep: bool, *, dtype: object
) -> Value | None:
    x, dims = rounded(x, ctx.out.dtype), _chosen(x, dims)
    if order == 2 and count_along(x, dims) != 1:
        norm = apply("sqrt", reduce(ctx, "sum", x * x, dims))
    elif order in (1, 2, math.inf):
        norm = reduce(ctx, "amax" if order == math.inf else "sum", abs(x), dims)
    else:
        return None
    return reshaped(norm, ctx.out.shape)


def _centred(ctx: OpContext, x: Value, dims: Sequence[int]) -> Value:
    return x - reduce(ctx, "amax", x, dims)


@lowers("_softmax", shape=unchanged, may_raise=False)
def softmax(ctx: OpContext, x: Value, dim: int, widens: bool = False) -> Value:
    dims = _chosen(x, dim)
    weights = apply("exp", _centred(ctx, x.widened(), dims))
    return weights * (1 / reduce(ctx, "sum", weights, dims))


@lowers("_safe_softmax", shape=unchanged)
def safe_softmax(ctx: OpContext, x: Value, dim: int, dtype: object) -> Value:
    """A row that is wholly masked gives zeros."""
    x = rounded(x, ctx.out.dtype)
    is_masked = reduce(ctx, "amax", x, _chosen(x, dim)).equals(-math.inf)
    return where(is_masked, constant(0, x.dtype), softmax(ctx, x, dim))


@lowers("_log_softmax", shape=unchanged, may_raise=False)
def log_softmax(ctx: OpContext, x: Value, dim: int, widens: bool) -> Value:
    dims = _chosen(x, dim)
    centred = _centred(ctx, x.widened(), dims)
    total = reduce(ctx, "sum", apply("exp", centred), dims)
    # Along the last dimension, eager keeps the sum and its logarithm in the tensor's own type.
    dtype = ctx.out.dtype if dims == [x.rank - 1] else total.dtype
    return centred - rounded(apply("log", rounded(total, dtype)), dtype)


def _softmax_gradient_shape(a: Assumptions, x: TensorType, output: TensorType) -> Shape:
    return same_shape(a, x.shape, output.shape)


@lowers("_softmax_backward_data", shape=_softmax_gradient_shape)
def softmax_backward(ctx: OpContext, grad: Value, result: Value, dim: int, _: object) -> Value:
    grad, result = grad.widened(), result.widened()
    return (grad - reduce(ctx, "sum", grad * result, _chosen(grad, dim))) * result


@lowers("_log_softmax_backward_data", shape=_softmax_gradient_shape)
def log_softmax_backward(ctx: OpContext, grad: Value, result: Value, dim: int, _: object) -> Value:
    grad = grad.widened()
    return grad - apply("exp", result.widened()) * reduce(ctx, "sum", grad, _chosen(grad, dim))


@lowers("logsumexp", shape=_reduced)
def logsumexp(ctx: OpContext, x: Value, dims: Dims, keep: bool) -> Value | None:
    if x.dtype not in (torch.float32, torch.float64):
        return None
    dims = _chosen(x, dims)
    top = reduce(ctx, "amax", x, dims)
    top = where(abs(top).equals(math.inf), 0, top)
    total = reduce(ctx, "sum", apply("exp", x - top), dims)
    return reshaped(apply("log", total) + top, ctx.out.shape)


define("cumsum", shape=unchanged, may_raise=False)
define("cumprod logcumsumexp", shape=unchanged)
define("sort", shape=lambda a, x: [x.shape] * 2, may_raise=False)
define("cummax cummin", shape=lambda a, x: [x.shape] * 2)
define("topk", shape=lambda a, x, k, dim: [with_size(x.shape, dim, k) if x.shape else ()] * 2)
