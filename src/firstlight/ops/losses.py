"""Loss functions, forward and backward."""

from __future__ import annotations

import torch

from firstlight.ir.assumptions import Assumptions
from firstlight.ir.expressions import HALF_TYPES, Value, constant, positions, where
from firstlight.ir.types import Shape, TensorType
from firstlight.ops.indexing import in_range, take_along
from firstlight.ops.promotion import promoted, rounded
from firstlight.ops.shapes import at_least, broadcast, like_input, same_numel, same_shape, with_size
from firstlight.ops.split_reductions import reduce
from firstlight.ops.table import OpContext, define, lowers, shapes
from firstlight.ops.views import reshaped

_NONE, _MEAN = 0, 1  # ATen's codes for a reduction


def _total(ctx: OpContext, x: Value) -> Value:
    return reshaped(reduce(ctx, "sum", x, range(x.rank)), ())


@shapes("smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits")
def _distance_shape(a: Assumptions, x: TensorType, target: TensorType, reduction: int) -> Shape:
    shape = broadcast(a, [x.shape, target.shape])
    return shape if reduction == _NONE else ()


@lowers("mse_loss", shape=_distance_shape)
def mse_loss(ctx: OpContext, x: Value, target: Value, reduction: int) -> Value:
    x, target = promoted(x, target)
    error = rounded(x - target, ctx.out.dtype)
    squares = rounded(error * error, ctx.out.dtype)
    if reduction == _NONE:
        return squares
    return _total(ctx, squares) / squares.numel if reduction == _MEAN else _total(ctx, squares)


@shapes("smooth_l1_loss_backward huber_loss_backward")
def _gradient_shape(a: Assumptions, x: TensorType, self: TensorType, target: TensorType) -> Shape:
    return broadcast(a, [x.shape, self.shape, target.shape])


@lowers("mse_loss_backward", shape=_gradient_shape)
def mse_loss_backward(
    ctx: OpContext, grad: Value, x: Value, target: Value, reduction: int
) -> Value:
    slope = 2 / constant(x.numel if reduction == _MEAN else 1, torch.float64)
    grad, x, target = promoted(grad, x, target)
    return (
        rounded(rounded(x - target, ctx.out.dtype) * rounded(slope, ctx.out.dtype), ctx.out.dtype)
        * grad
    )


def _classes(target: Value, count: int, ignored: int) -> tuple[Value, Value]:
    """Return each sample's class, as a column, and whether the sample is not ignored."""
    target = reshaped(target.to(torch.int64), (target.numel, 1))
    counts = target.differs(ignored)
    return in_range(where(counts, target, 0), count), counts


def _class_weights(weight: Value, classes: Value) -> Value:
    return take_along(reshaped(weight, (1, weight.numel)), 1, classes, classes.shape).widened()


@shapes("nll_loss2d_forward")
def _nll_shapes(
    a: Assumptions, x: TensorType, target: TensorType, weight: TensorType | None, reduction: int
) -> list[Shape]:
    is_batch = len(x.shape) > 1
    same_numel(a, x.shape[is_batch], weight)
    if is_batch:
        same_shape(a, target.shape, with_size(x.shape, 1))
    else:
        at_least(a, 1, target.numel)
    return [target.shape if is_batch and reduction == _NONE else (), ()]


@lowers("nll_loss_forward", shape=_nll_shapes)
def nll_loss(
    ctx: OpContext, x: Value, target: Value, weight: Value | None, reduction: int, ignored: int
) -> tuple[Value, Value] | None:
    if x.rank != 2 or x.dtype in HALF_TYPES:
        return None  # in half precision, eager rounds each partial sum
    classes, counts = _classes(target, x.shape[1], ignored)
    losses = -take_along(x, 1, classes, classes.shape).widened()
    weights = counts.to(losses.dtype)
    if weight is not None:
        weights = where(counts, _class_weights(weight, classes), 0)
        losses = losses * weights
    losses = where(counts, losses, 0)
    if reduction == _NONE:
        return reshaped(losses, ctx.out.shape), constant(0, ctx.out.dtype)
    total, total_weight = _total(ctx, losses), _total(ctx, weights)
    return total / total_weight if reduction == _MEAN else total, total_weight


@lowers("nll_loss_backward", shape=like_input)
def nll_loss_backward(
    ctx: OpContext,
    grad: Value,
    x: Value,
    target: Value,
    weight: Value | None,
    reduction: int,
    ignored: int,
    total_weight: Value,
) -> Value | None:
    if x.rank != 2:
        return None
    classes, counts = _classes(target, x.shape[1], ignored)
    grad = -reshaped(grad, (grad.numel, 1)).widened()
    if reduction == _MEAN:
        grad = grad / total_weight.widened()
    if weight is not None:
        grad = grad * _class_weights(weight, classes)
    return where(positions(x.shape, 1).equals(classes), where(counts, grad, 0), 0)


define("nll_loss2d_backward binary_cross_entropy_backward", shape=like_input)
