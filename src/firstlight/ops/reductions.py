"""Reductions, and the softmax family."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeAlias

import torch

from firstlight.ir.expressions import Number, Value, apply, constant, positions, where
from firstlight.ir.types import TensorType
from firstlight.ops.promotion import rounded
from firstlight.ops.split_reductions import reduce
from firstlight.ops.table import lowers
from firstlight.ops.views import reshaped

Dims: TypeAlias = Sequence[int] | int | None


def _chosen(x: Value, dims: Dims) -> list[int]:
    """No dimensions at all means every one."""
    dims = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return [dim % x.rank for dim in dims] if x.rank else []


def count_along(x: Value, dims: Sequence[int]) -> int:
    return math.prod(x.shape[dim] for dim in dims)


def average(x: Value, dims: Sequence[int]) -> Value:
    return reduce("sum", x, dims) / count_along(x, dims)


def precise_average(x: Value, dims: Sequence[int]) -> Value:
    """In float64, and exact where all elements are equal.

    A norm subtracts the mean and divides by the spread, which magnifies any error in the mean.
    """
    rough = average(x.to(torch.float64), dims)
    if x.dtype is not torch.float64:
        return rough
    error = average(x - rough, dims)
    return where(error.is_nan(), rough, rough + error)


@lowers("sum")
def total(
    out: TensorType, x: Value, dims: Dims = None, keep: bool = False, *, dtype: object
) -> Value:
    return reshaped(reduce("sum", rounded(x, out.dtype), _chosen(x, dims)), out.shape)


@lowers("prod")
def product(
    out: TensorType, x: Value, dims: Dims = None, keep: bool = False, *, dtype: object
) -> Value | None:
    if out.dtype.is_floating_point:
        return None  # where a product overflows depends on its order
    return reshaped(reduce("prod", x.to(out.dtype), _chosen(x, dims)), out.shape)


@lowers("mean")
def mean(
    out: TensorType, x: Value, dims: Dims = None, keep: bool = False, *, dtype: object
) -> Value:
    x = x.to(torch.float64 if out.dtype is torch.float64 else torch.float32)
    # Programs write their own norms with it. Other types gain nothing from the precision.
    mean_of = precise_average if out.dtype is torch.float32 else average
    return reshaped(mean_of(x, _chosen(x, dims)), out.shape)


@lowers("amax", "max.default")
def largest(out: TensorType, x: Value, dims: Dims = None, keep: bool = False) -> Value:
    return reshaped(reduce("amax", x.widened(), _chosen(x, dims)), out.shape)


@lowers("amin", "min.default")
def smallest(out: TensorType, x: Value, dims: Dims = None, keep: bool = False) -> Value:
    return reshaped(reduce("amin", x.widened(), _chosen(x, dims)), out.shape)


@lowers("any")
def any_true(out: TensorType, x: Value, dims: Dims = None, keep: bool = False) -> Value:
    return x.to(torch.bool) if dims == () else largest(out, x.to(torch.bool), dims)


@lowers("all")
def all_true(out: TensorType, x: Value, dims: Dims = None, keep: bool = False) -> Value:
    return x.to(torch.bool) if dims == () else smallest(out, x.to(torch.bool), dims)


def _extreme(op: str, out: TensorType, x: Value, dim: int | None) -> tuple[Value, Value]:
    """The extreme value, and the first place where it is."""
    x = x.widened()
    if dim is None or not x.rank:
        x, dim = reshaped(x, [x.numel]), 0
    dim %= x.rank
    best = reduce(op, x, [dim])
    places = where(x.equals(best) | x.is_nan(), positions(x.shape, dim), x.shape[dim])
    return reshaped(best, out.shape), reshaped(reduce("amin", places, [dim]), out.shape)


@lowers("max.dim")
def max_with_place(out: TensorType, x: Value, dim: int, keep: bool) -> tuple[Value, Value]:
    return _extreme("amax", out, x, dim)


@lowers("min.dim")
def min_with_place(out: TensorType, x: Value, dim: int, keep: bool) -> tuple[Value, Value]:
    return _extreme("amin", out, x, dim)


@lowers("argmax")
def argmax(out: TensorType, x: Value, dim: int | None, keep: bool) -> Value:
    return _extreme("amax", out, x, dim)[1]


@lowers("argmin")
def argmin(out: TensorType, x: Value, dim: int | None, keep: bool) -> Value:
    return _extreme("amin", out, x, dim)[1]


@lowers("var_mean.correction")
def var_mean(
    out: TensorType, x: Value, dims: Dims, *, correction: Number | None, keepdim: bool
) -> tuple[Value, Value]:
    # As in eager, the squares of float32 are taken in float64, and so do not overflow.
    dims = _chosen(x, dims)
    mean_of = precise_average if x.dtype is torch.float64 else average
    x = x.to(torch.float64)
    centre = mean_of(x, dims)
    deviation = x - centre
    count = constant(count_along(x, dims), x.dtype)
    freedom = apply("maximum", count - (1 if correction is None else correction), 0)
    spread = reduce("sum", deviation * deviation, dims) / freedom
    return reshaped(spread, out.shape), reshaped(centre, out.shape)


@lowers("var.correction")
def var(
    out: TensorType, x: Value, dims: Dims, *, correction: Number | None, keepdim: bool
) -> Value:
    return var_mean(out, x, dims, correction=correction, keepdim=keepdim)[0]


@lowers("std.correction")
def std(
    out: TensorType, x: Value, dims: Dims, *, correction: Number | None, keepdim: bool
) -> Value:
    return apply("sqrt", var(out, x, dims, correction=correction, keepdim=keepdim))


@lowers("linalg_vector_norm")
def vector_norm(
    out: TensorType, x: Value, order: Number, dims: Dims, keep: bool, *, dtype: object
) -> Value | None:
    x, dims = rounded(x, out.dtype), _chosen(x, dims)
    if order == 2 and count_along(x, dims) != 1:
        norm = apply("sqrt", reduce("sum", x * x, dims))
    elif order in (1, 2, math.inf):
        norm = reduce("amax" if order == math.inf else "sum", abs(x), dims)
    else:
        return None
    return reshaped(norm, out.shape)


def _centred(x: Value, dims: Sequence[int]) -> Value:
    return x - reduce("amax", x, dims)


@lowers("_softmax")
def softmax(out: TensorType, x: Value, dim: int, widens: bool = False) -> Value:
    dims = _chosen(x, dim)
    weights = apply("exp", _centred(x.widened(), dims))
    return weights * (1 / reduce("sum", weights, dims))


@lowers("_safe_softmax")
def safe_softmax(out: TensorType, x: Value, dim: int, dtype: object) -> Value:
    """A row that is masked altogether gives zeros."""
    x = rounded(x, out.dtype)
    is_masked = reduce("amax", x, _chosen(x, dim)).equals(-math.inf)
    return where(is_masked, constant(0, x.dtype), softmax(out, x, dim))


@lowers("_log_softmax")
def log_softmax(out: TensorType, x: Value, dim: int, widens: bool) -> Value:
    dims = _chosen(x, dim)
    centred = _centred(x.widened(), dims)
    total = reduce("sum", apply("exp", centred), dims)
    # Along the last dimension, eager keeps the sum and its logarithm in the tensor's own type.
    dtype = out.dtype if dims == [x.rank - 1] else total.dtype
    return centred - rounded(apply("log", rounded(total, dtype)), dtype)


@lowers("_softmax_backward_data")
def softmax_backward(out: TensorType, grad: Value, result: Value, dim: int, _: object) -> Value:
    grad, result = grad.widened(), result.widened()
    return (grad - reduce("sum", grad * result, _chosen(grad, dim))) * result


@lowers("_log_softmax_backward_data")
def log_softmax_backward(out: TensorType, grad: Value, result: Value, dim: int, _: object) -> Value:
    grad = grad.widened()
    return grad - apply("exp", result.widened()) * reduce("sum", grad, _chosen(grad, dim))


@lowers("logsumexp")
def logsumexp(out: TensorType, x: Value, dims: Dims, keep: bool) -> Value | None:
    if x.dtype not in (torch.float32, torch.float64):
        return None
    dims = _chosen(x, dims)
    top = reduce("amax", x, dims)
    top = where(abs(top).equals(math.inf), 0, top)
    return reshaped(apply("log", reduce("sum", apply("exp", x - top), dims)) + top, out.shape)
