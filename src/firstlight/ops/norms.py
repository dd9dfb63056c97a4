"""Layer, group and batch normalization, forward and backward."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch

from firstlight.ir.assumptions import Assumptions
from firstlight.ir.expressions import (
    Concatenation,
    Value,
    Window,
    apply,
    concatenated,
    copied,
    memory_of,
)
from firstlight.ir.sizes import Sym, hint
from firstlight.ir.types import Shape, Size, TensorType, contiguous_strides
from firstlight.ops.arithmetic import rsqrt
from firstlight.ops.reductions import average, count_along, precise_average
from firstlight.ops.shapes import MaybeTensor, same, same_numel, same_shape
from firstlight.ops.split_reductions import reduce
from firstlight.ops.table import OpContext, lowers, shapes
from firstlight.ops.views import permuted, reshaped, split

Results: TypeAlias = Sequence[Value | None] | None


def _is_pair(*sizes: Size) -> bool:
    """Over two elements the gradient is all rounding error, which only ATen reproduces."""
    return math.prod(sizes) == 2


def _moments(ctx: OpContext, x: Value, dims: Sequence[int]) -> tuple[Value, Value, Value]:
    """Return the mean, the deviations and the variance. Two passes avoid cancellation."""
    mean, deviation = _centred(x, precise_average(ctx, x, dims))
    return mean, deviation, average(ctx, deviation * deviation, dims)


def _centred(x: Value, precise: Value) -> tuple[Value, Value]:
    """Return a float64 mean in the type of ``x``, and the deviations from its unrounded value."""
    mean = precise.to(x.dtype)
    deviation = x - mean
    if x.dtype is not precise.dtype:
        deviation -= (precise - mean.to(precise.dtype)).to(x.dtype)
    return mean, deviation


def _affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    if weight is not None and bias is not None:
        return apply("fma", x, weight.to(x.dtype), bias.to(x.dtype))
    if weight is not None:
        return x * weight.to(x.dtype)
    return x if bias is None else x + bias.to(x.dtype)


def _input_gradient(
    ctx: OpContext, grad: Value, normal: Value, scale: Value, dims: Sequence[int]
) -> Value:
    """Differentiate ``normal = (x - mean) * scale``, whose statistics are over ``dims``."""
    centre = precise_average(ctx, grad, dims).to(grad.dtype)
    return (grad - centre - normal * average(ctx, grad * normal, dims)) * scale


def _parameter_gradients(
    ctx: OpContext, grad: Value, normal: Value, dims: Sequence[int], shape: Shape
) -> list[Value]:
    return [reshaped(reduce(ctx, "sum", terms, dims), shape) for terms in (grad * normal, grad)]


def _layer_norm_shapes(
    a: Assumptions, x: TensorType, normalized_shape: Shape, weight: MaybeTensor, bias: MaybeTensor
) -> list[Shape]:
    rank = len(normalized_shape)
    same_shape(a, x.shape[-rank:], normalized_shape, *[p.shape for p in (weight, bias) if p])
    return [x.shape, *[(*x.shape[:-rank], *[1] * rank)] * 2]


@lowers("native_layer_norm", shape=_layer_norm_shapes, may_raise=False)
def layer_norm(
    ctx: OpContext, x: Value, shape: Shape, weight: Value | None, bias: Value | None, eps: float
) -> Results:
    if _is_pair(*shape):
        return None
    mean, deviation, variance = _moments(ctx, x.widened(), range(x.rank - len(shape), x.rank))
    scale = rsqrt(variance + eps)
    return _affine(deviation * scale, weight, bias), mean, scale


def _layer_gradient_shapes(
    a: Assumptions, x: TensorType, input: TensorType, normalized_shape: Shape
) -> list[Shape]:
    return [same_shape(a, x.shape, input.shape), normalized_shape, normalized_shape]


@lowers("native_layer_norm_backward", shape=_layer_gradient_shapes)
def layer_norm_backward(
    ctx: OpContext,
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
    # Each sum computes the normalized values again, which costs less than storing them.
    weighted, dims = _affine(grad, weight, None), range(first, x.rank)
    return [
        _input_gradient(ctx, weighted, deviation * scale, scale, dims),
        *_parameter_gradients(ctx, grad, deviation * scale, range(first), shape),
    ]


def _by_channel(parameter: Value, x: Value) -> Value:
    return reshaped(parameter.widened(), (x.shape[1], *[1] * (x.rank - 2)))


def _by_group(parameter: Value | None, grouped: Value) -> Value | None:
    return parameter and reshaped(parameter, (*grouped.shape[1:3], *[1] * (grouped.rank - 3)))


def _group_norm_shapes(
    a: Assumptions, x: TensorType, weight: MaybeTensor, bias: MaybeTensor, HxW: Size, group: int
) -> list[Shape]:
    same(a, x.shape[1] % group, 0)
    same_numel(a, x.shape[1], weight, bias)
    same(a, math.prod(x.shape[2:]), HxW)
    return [x.shape, *[(x.shape[0], group)] * 2]


@lowers("native_group_norm", shape=_group_norm_shapes, may_raise=False)
def group_norm(
    ctx: OpContext,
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
    if area != 1 and (source := _with_channels_last(x)):
        return _channels_last_group_norm(ctx, source, weight, bias, groups, eps)
    grouped = split(x, 1, groups).widened()
    mean, deviation, variance = _moments(ctx, grouped, range(2, grouped.rank))
    scale = rsqrt(variance + eps)
    result = _affine(deviation * scale, _by_group(weight, grouped), _by_group(bias, grouped))
    return reshaped(result, x.shape), *[reshaped(s, (batch, groups)) for s in (mean, scale)]


def _has_channels_last(x: Value) -> bool:
    return x.shape[1] != 1 and x.strides is not None and memory_of(x)[1].strides[1] == 1


def _with_channels_last(x: Value) -> Value | None:
    """Return ``x`` with adjacent channels, if it has them or is a copy of a tensor that has."""
    if _has_channels_last(x):
        return x
    source = x.operands[0] if x.op == "copy" else x
    if source.shape != x.shape or not _has_channels_last(source):
        return None
    # New views of the source itself would see any write to its memory since the copy.
    x = copied(source)
    image, *pixel, channel = contiguous_strides((x.shape[0], *x.shape[2:], x.shape[1]))
    x.strides = (image, channel, *pixel)
    return x


def _channels_last_group_norm(
    ctx: OpContext, x: Value, weight: Value | None, bias: Value | None, groups: int, eps: float
) -> Results:
    """A group is too narrow for a vector, so the passes over ``x`` run along all the channels.

    Moments are found for each band of each channel, and pooled for each channel and then group.
    """
    batch, channels = x.shape[:2]
    grouped = (batch, groups, channels // groups)
    bands, pixels = _bands(ctx, x), range(2, x.rank)
    precise = precise_average(ctx, bands, pixels)
    deviation = _centred(bands, precise)[1]
    moments = _pooled(ctx, precise, average(ctx, deviation * deviation, pixels), 1)
    means, variances = (reshaped(each, grouped) for each in moments)
    precise, variance = _pooled(ctx, means, variances, 2)

    x = x.widened()
    mean, scale = precise.to(x.dtype), rsqrt(variance + eps)
    weight, bias = (p and reshaped(p, grouped[1:]) for p in (weight, bias))
    slope = _affine(scale, weight, None)
    shift = _affine((mean.to(precise.dtype) - precise).to(x.dtype) * slope, None, bias)
    slope, centre, shift = (_for_each_channel(each, x, groups) for each in (slope, mean, shift))
    result = apply("fma", slope, x - centre, shift)
    return result, *[reshaped(s, (batch, groups)) for s in (mean, scale)]


def _channels_last_group_norm_backward(
    ctx: OpContext, grad: Value, x: Value, mean: Value, scale: Value, weight: Value | None
) -> Results:
    """``mean`` and ``scale`` have the shape (batch, groups, 1)."""
    (batch, groups, _), channels = mean.shape, x.shape[1]
    grouped = (batch, groups, channels // groups)
    grads, images = _bands(ctx, grad), _bands(ctx, x)
    grad, x = grad.widened(), x.widened()
    centre, count = _for_each_channel(mean, x, groups), math.prod(x.shape[2:]) * grouped[2]

    def total(terms: Value) -> Value:
        by_band = reduce(ctx, "sum", terms, range(2, x.rank))
        return reshaped(reduce(ctx, "sum", by_band, [1]), grouped)

    deviations = images - _bands(ctx, centre)
    along, plain = total(grads * deviations) * scale, total(grads.to(torch.float64))
    factors = weight and reshaped(weight, grouped[1:])
    slant, level = (
        reduce(ctx, "sum", _affine(s, factors, None), [2]) / count for s in (along, plain)
    )
    slant, level, scale = (_for_each_channel(s, x, groups) for s in (slant * scale, level, scale))
    weighted = _affine(grad, weight and _by_channel(weight, x), None)
    sums = [reshaped(reduce(ctx, "sum", terms, [0]), (channels,)) for terms in (along, plain)]
    return (weighted - level - (x - centre) * slant) * scale, *sums


def _for_each_channel(value: Value, x: Value, groups: int) -> Value:
    """Store a value of each group, or of each of its channels, to broadcast to ``x``."""
    type = TensorType(x.dtype, (x.shape[0], groups, x.shape[1] // groups))
    stored = concatenated(type, Concatenation([(Window.of(type), value)]))
    return reshaped(stored, (*x.shape[:2], *[1] * (x.rank - 2)))


def _bands(ctx: OpContext, x: Value) -> Value:
    """Cut each image into equal bands of rows, which threads share and which stay in cache.

    The dimensions become the batch, the bands, the pixels of a band, and last the channels.
    """
    height, row = x.shape[2], hint(math.prod(x.shape[3:]))
    if isinstance(height, Sym):
        count: Size = height if row >= ctx.caps.band_rows else 1
    else:
        most = min(height * row // ctx.caps.band_pixels, height)
        count = max((n for n in range(1, most + 1) if height % n == 0), default=1)
    return split(permuted(x, (0, *range(2, x.rank), 1)), 1, count).widened()


def _pooled(ctx: OpContext, means: Value, variances: Value, dim: int) -> tuple[Value, Value]:
    """Combine the float64 means and the variances of equal parts, which lie along ``dim``."""
    if means.shape[dim] == 1:
        return means, variances
    mean = precise_average(ctx, means, [dim])
    gaps = means - mean
    return mean, average(ctx, variances.to(mean.dtype) + gaps * gaps, [dim]).to(variances.dtype)


def _channel_gradient_shapes(a: Assumptions, x: TensorType, input: TensorType) -> list[Shape]:
    return [same_shape(a, x.shape, input.shape), x.shape[1:2], x.shape[1:2]]


@lowers("native_group_norm_backward", shape=_channel_gradient_shapes)
def group_norm_backward(
    ctx: OpContext,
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
    if area != 1 and _has_channels_last(x):
        mean, scale = (reshaped(s.widened(), (batch, groups, 1)) for s in (mean, scale))
        return _channels_last_group_norm_backward(ctx, grad, x, mean, scale, weight)
    grouped, grad = split(x, 1, groups).widened(), split(grad, 1, groups).widened()
    mean, scale = (
        reshaped(s.widened(), (batch, groups, *[1] * (x.rank - 1))) for s in (mean, scale)
    )
    deviation = grouped - mean
    weighted, dims = _affine(grad, _by_group(weight, grouped), None), range(2, grouped.rank)
    return [
        reshaped(_input_gradient(ctx, weighted, deviation * scale, scale, dims), x.shape),
        *_parameter_gradients(ctx, grad, deviation * scale, [0, *dims[1:]], (channels,)),
    ]


@shapes("_native_batch_norm_legit")
def _batch_norm_shapes(
    a: Assumptions,
    x: TensorType,
    weight: MaybeTensor,
    bias: MaybeTensor,
    running_mean: MaybeTensor = None,
    running_var: MaybeTensor = None,
    training: bool = False,
) -> list[Shape]:
    channels = same_numel(a, x.shape[1], weight, bias, running_mean, running_var)
    return [x.shape, *[channels if training else (0,)] * 2]


@lowers("_native_batch_norm_legit_no_training", shape=_batch_norm_shapes)
def eval_batch_norm(
    ctx: OpContext,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    momentum: float,
    eps: float,
) -> Results:
    """As in eager, each element takes one multiply-add."""
    x = x.widened()
    slope = rsqrt(_by_channel(variance, x) + eps)
    slope = slope if weight is None else slope * _by_channel(weight, x)
    shift = _by_channel(mean, x) * slope
    shift = -shift if bias is None else _by_channel(bias, x) - shift
    return apply("fma", x, slope, shift), None, None


@lowers("native_batch_norm", shape=_batch_norm_shapes, may_raise=False)
def batch_norm(
    ctx: OpContext,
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
        return eval_batch_norm(ctx, x, weight, bias, mean, variance, momentum, eps)
    if not is_training or eps == 0:
        return None  # with eps=0, eager gives a constant channel a scale of 0
    if _is_pair(x.shape[0], *x.shape[2:]):
        return None
    dims, channels = [0, *range(2, x.rank)], x.shape[1:2]
    centre, deviation, spread = _moments(ctx, x.widened(), dims)
    scale = rsqrt(spread + eps)
    results = [
        _affine(deviation * scale, *[p and _by_channel(p, x) for p in (weight, bias)]),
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
def batch_norm_with_update(ctx: OpContext, *args: Any) -> Results:
    *_, is_training, _momentum, _eps = args
    return batch_norm(ctx, *args) if is_training else None


@lowers("native_batch_norm_backward", takes_empty=True, shape=_channel_gradient_shapes)
def batch_norm_backward(
    ctx: OpContext,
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
    along, total = (reduce(ctx, "sum", terms, dims) for terms in (grad * normal, grad))
    if is_training:
        count = count_along(x, dims)
        grad = grad - total / count - normal * (along / count)
    slope = scale if weight is None else scale * _by_channel(weight, x)
    return grad * slope, reshaped(along, x.shape[1:2]), reshaped(total, x.shape[1:2])
