"""Loss functions, forward and backward."""

from __future__ import annotations

import torch

from firstlight.ir.expressions import HALF_TYPES, Value, constant, positions, where
from firstlight.ir.types import TensorType
from firstlight.ops.indexing import in_range, take_along
from firstlight.ops.promotion import promoted, rounded
from firstlight.ops.split_reductions import reduce
from firstlight.ops.table import lowers
from firstlight.ops.views import reshaped

_NONE, _MEAN = 0, 1  # ATen's codes for a reduction


def _total(x: Value) -> Value:
    return reshaped(reduce("sum", x, range(x.rank)), ())


@lowers("mse_loss")
def mse_loss(out: TensorType, x: Value, target: Value, reduction: int) -> Value:
    x, target = promoted(x, target)
    error = rounded(x - target, out.dtype)
    squares = rounded(error * error, out.dtype)
    if reduction == _NONE:
        return squares
    return _total(squares) / squares.numel if reduction == _MEAN else _total(squares)


@lowers("mse_loss_backward")
def mse_loss_backward(
    out: TensorType, grad: Value, x: Value, target: Value, reduction: int
) -> Value:
    slope = 2 / constant(x.numel if reduction == _MEAN else 1, torch.float64)
    grad, x, target = promoted(grad, x, target)
    return rounded(rounded(x - target, out.dtype) * rounded(slope, out.dtype), out.dtype) * grad


def _classes(target: Value, count: int, ignored: int) -> tuple[Value, Value]:
    """Each sample's class, as a column, and whether the sample counts."""
    target = reshaped(target.to(torch.int64), (target.numel, 1))
    counts = target.differs(ignored)
    return in_range(where(counts, target, 0), count), counts


def _class_weights(weight: Value, classes: Value) -> Value:
    return take_along(reshaped(weight, (1, weight.numel)), 1, classes, classes.shape).widened()


@lowers("nll_loss_forward")
def nll_loss(
    out: TensorType, x: Value, target: Value, weight: Value | None, reduction: int, ignored: int
) -> tuple[Value, Value] | None:
    if x.rank != 2 or x.dtype in HALF_TYPES:
        return None  # eager rounds each partial sum of those
    classes, counts = _classes(target, x.shape[1], ignored)
    losses = -take_along(x, 1, classes, classes.shape).widened()
    weights = counts.to(losses.dtype)
    if weight is not None:
        weights = where(counts, _class_weights(weight, classes), 0)
        losses = losses * weights
    losses = where(counts, losses, 0)
    if reduction == _NONE:
        return reshaped(losses, out.shape), constant(0, out.dtype)
    total, total_weight = _total(losses), _total(weights)
    return total / total_weight if reduction == _MEAN else total, total_weight


@lowers("nll_loss_backward")
def nll_loss_backward(
    out: TensorType,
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
