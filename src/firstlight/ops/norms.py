"""Layer, group and batch normalization, forward and backward."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeAlias

from firstlight.ir.expressions import Value, apply
from firstlight.ir.types import Shape, Size, TensorType
from firstlight.ops.arithmetic import rsqrt
from firstlight.ops.reductions import average, count_along, precise_average
from firstlight.ops.split_reductions import reduce
from firstlight.ops.table import lowers
from firstlight.ops.views import reshaped, split

Results: TypeAlias = Sequence[Value | None] | None


def _is_pair(*sizes: Size) -> bool:
    """Over two elements all of the gradient cancels. Only ATen leaves eager's rounding errors."""
    return math.prod(sizes) == 2


def _moments(x: Value, dims: Sequence[int]) -> tuple[Value, Value, Value]:
    """The mean, the deviations from it, and their mean square. Two passes cancel no digits."""
    precise = precise_average(x, dims)
    mean = precise.to(x.dtype)
    deviation = x - mean
    if x.dtype is not precise.dtype:
        deviation -= (precise - mean.to(precise.dtype)).to(x.dtype)
    return mean, deviation, average(deviation * deviation, dims)


def _affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    if weight is not None and bias is not None:
        return apply("fma", x, weight.to(x.dtype), bias.to(x.dtype))
    if weight is not None:
        return x * weight.to(x.dtype)
    return x if bias is None else x + bias.to(x.dtype)


def _input_gradient(grad: Value, normal: Value, scale: Value, dims: Sequence[int]) -> Value:
    """The gradient through ``normal = (x - mean) * scale``, with statistics over ``dims``."""
    centre = precise_average(grad, dims).to(grad.dtype)
    return (grad - centre - normal * average(grad * normal, dims)) * scale


def _parameter_gradients(
    grad: Value, normal: Value, dims: Sequence[int], shape: Shape
) -> list[Value]:
    return [reshaped(reduce("sum", terms, dims), shape) for terms in (grad * normal, grad)]


@lowers("native_layer_norm")
def layer_norm(
    out: TensorType, x: Value, shape: Shape, weight: Value | None, bias: Value | None, eps: float
) -> Results:
    if _is_pair(*shape):
        return None
    mean, deviation, variance = _moments(x.widened(), range(x.rank - len(shape), x.rank))
    scale = rsqrt(variance + eps)
    return _affine(deviation * scale, weight, bias), mean, scale


@lowers("native_layer_norm_backward")
def layer_norm_backward(
    out: TensorType,
    grad: Value,
    x: Value,
    shape: Shape,
    mean: Value,
    scale: Value,
    weight: Value | None,
    bias: Value | None,
    wanted: Sequence[bool],
) -> Results:
    if _is_pair(*shape):
        return None
    grad, scale, first = grad.widened(), scale.widened(), x.rank - len(shape)
    deviation = x.widened() - mean.widened()
    # Each sum makes its own normal values, which costs less than storing them.
    weighted, dims = _affine(grad, weight, None), range(first, x.rank)
    return [
        _input_gradient(weighted, deviation * scale, scale, dims),
        *_parameter_gradients(grad, deviation * scale, range(first), shape),
    ]


def _by_channel(parameter: Value, x: Value) -> Value:
    return reshaped(parameter.widened(), (x.shape[1], *[1] * (x.rank - 2)))


def _by_group(parameter: Value | None, grouped: Value) -> Value | None:
    if parameter is None:
        return None
    return reshaped(parameter, (*grouped.shape[1:3], *[1] * (grouped.rank - 3)))


@lowers("native_group_norm")
def group_norm(
    out: TensorType,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    eps: float,
) -> Results:
    if x.shape[:2] != (batch, channels) or _is_pair(channels // groups, area):
        return None
    grouped = split(x, 1, groups).widened()
    mean, deviation, variance = _moments(grouped, range(2, grouped.rank))
    scale = rsqrt(variance + eps)
    result = _affine(deviation * scale, _by_group(weight, grouped), _by_group(bias, grouped))
    return reshaped(result, x.shape), *[reshaped(s, (batch, groups)) for s in (mean, scale)]


@lowers("native_group_norm_backward")
def group_norm_backward(
    out: TensorType,
    grad: Value,
    x: Value,
    mean: Value,
    scale: Value,
    weight: Value | None,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    wanted: Sequence[bool],
) -> Results:
    if x.shape[:2] != (batch, channels) or grad.shape != x.shape:
        return None
    if _is_pair(channels // groups, area):
        return None
    grouped, grad = split(x, 1, groups).widened(), split(grad, 1, groups).widened()
    mean, scale = (
        reshaped(s.widened(), (batch, groups, *[1] * (x.rank - 1))) for s in (mean, scale)
    )
    deviation = grouped - mean
    weighted, dims = _affine(grad, _by_group(weight, grouped), None), range(2, grouped.rank)
    return [
        reshaped(_input_gradient(weighted, deviation * scale, scale, dims), x.shape),
        *_parameter_gradients(grad, deviation * scale, [0, *dims[1:]], (channels,)),
    ]


def _channel_affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    return _affine(x, weight and _by_channel(weight, x), bias and _by_channel(bias, x))


@lowers("_native_batch_norm_legit_no_training")
def frozen_batch_norm(
    out: TensorType,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    momentum: float,
    eps: float,
) -> Results:
    """One multiply-add for each element, as in eager."""
    x = x.widened()
    slope = rsqrt(_by_channel(variance, x) + eps)
    slope = slope if weight is None else slope * _by_channel(weight, x)
    shift = _by_channel(mean, x) * slope
    shift = -shift if bias is None else _by_channel(bias, x) - shift
    return apply("fma", x, slope, shift), None, None


@lowers("native_batch_norm")
def batch_norm(
    out: TensorType,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value | None,
    variance: Value | None,
    is_training: bool,
    momentum: float,
    eps: float,
) -> Results:
    if not is_training and mean is not None and variance is not None:
        return frozen_batch_norm(out, x, weight, bias, mean, variance, momentum, eps)
    if not is_training or eps == 0:
        return None  # eager gives a constant channel a scale of 0 then
    if _is_pair(x.shape[0], *x.shape[2:]):
        return None
    dims, channels = [0, *range(2, x.rank)], x.shape[1:2]
    centre, deviation, spread = _moments(x.widened(), dims)
    scale = rsqrt(spread + eps)
    results = [
        _channel_affine(deviation * scale, weight, bias),
        *[reshaped(statistic, channels) for statistic in (centre, scale)],
    ]
    if mean is None or variance is None:
        return results if mean is variance else None
    count = count_along(x, dims)
    return results + [
        reshaped(new, channels) * momentum + old.widened() * (1 - momentum)
        for new, old in ((centre, mean), (spread * count / (count - 1), variance))
    ]


@lowers("_native_batch_norm_legit.default")
def batch_norm_with_update(
    out: TensorType,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    is_training: bool,
    momentum: float,
    eps: float,
) -> Results:
    if not is_training:
        return None
    return batch_norm(out, x, weight, bias, mean, variance, is_training, momentum, eps)


@lowers("native_batch_norm_backward", takes_empty=True)
def batch_norm_backward(
    out: TensorType,
    grad: Value,
    x: Value,
    weight: Value | None,
    running_mean: Value | None,
    running_variance: Value | None,
    mean: Value | None,
    scale: Value | None,
    is_training: bool,
    eps: float,
    wanted: Sequence[bool],
) -> Results:
    if not is_training and running_variance is not None:
        mean, scale = running_mean, rsqrt(running_variance.widened() + eps)
    if mean is None or scale is None or 0 in (x.numel, mean.numel):
        return None
    if is_training and _is_pair(x.shape[0], *x.shape[2:]):
        return None
    grad, scale, dims = grad.widened(), _by_channel(scale, x), [0, *range(2, x.rank)]
    normal = (x.widened() - _by_channel(mean, x)) * scale
    along, total = (reduce("sum", terms, dims) for terms in (grad * normal, grad))
    if is_training:
        count = count_along(x, dims)
        grad = grad - total / count - normal * (along / count)
    slope = scale if weight is None else scale * _by_channel(weight, x)
    return grad * slope, reshaped(along, x.shape[1:2]), reshaped(total, x.shape[1:2])
