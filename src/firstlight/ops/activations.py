"""Activation functions, and the ops that autograd calls for their gradients."""

from __future__ import annotations

import math

import torch

from firstlight.ir.assumptions import Assumptions
from firstlight.ir.expressions import Number, Value, apply, where
from firstlight.ir.sizes import Sym
from firstlight.ir.types import Shape, TensorType
from firstlight.ops.arithmetic import clamp, sigmoid
from firstlight.ops.promotion import promoted, rounded
from firstlight.ops.shapes import elementwise, like_input, same, with_size
from firstlight.ops.table import OpContext, define, lowers, shapes

_GELU_SCALE = math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715
_LONGEST_VECTOR_STEP = 64  # ATen's loops take up to two AVX-512 vectors of halves at a time


@lowers("relu")
def relu(ctx: OpContext, x: Value) -> Value:
    return clamp(ctx, x, 0, None)


@lowers("hardtanh")
def hardtanh(ctx: OpContext, x: Value, low: Number, high: Number) -> Value | None:
    return clamp(ctx, x, low, high) if x.dtype.is_floating_point else None


@lowers("hardtanh_backward", shape=elementwise)
def hardtanh_backward(
    ctx: OpContext, grad: Value, x: Value, low: Number, high: Number
) -> Value | None:
    """At a NaN eager's vector loop gives 0, but its loop over the remainder passes the gradient."""
    if x.numel % _LONGEST_VECTOR_STEP != 0:
        return None
    grad, x = promoted(grad, x)
    return where((x > low) & (x < high), grad, 0)


@lowers("threshold")
def threshold(ctx: OpContext, x: Value, limit: Number, fill: Number) -> Value:
    wide = x.widened()
    return where(wide <= limit, rounded(fill, x.dtype), wide)


@lowers("threshold_backward")
def threshold_backward(ctx: OpContext, grad: Value, x: Value, limit: Number) -> Value:
    grad, x = promoted(grad, x)
    return where(x <= limit, 0, grad)


@lowers("leaky_relu")
def leaky_relu(ctx: OpContext, x: Value, slope: Number) -> Value:
    x = x.widened()
    return where(x > 0, x, x * slope)


@lowers("leaky_relu_backward", shape=elementwise)
def leaky_relu_backward(
    ctx: OpContext, grad: Value, x: Value, slope: Number, is_result: bool
) -> Value | None:
    if is_result and slope < 0:
        return None  # eager raises, as the result no longer shows the sign of the input
    grad, x = promoted(grad, x)
    return where(x > 0, grad, grad * slope)


@lowers("elu")
def elu(ctx: OpContext, x: Value, alpha: Number, scale: Number, rate: Number) -> Value | None:
    if isinstance(alpha, Sym) or isinstance(scale, Sym):
        return None
    x = x.widened()
    return where(x < 0, apply("expm1", x * rate) * (alpha * scale), x * scale)


@lowers("softplus")
def softplus(ctx: OpContext, x: Value, beta: Number, limit: Number) -> Value:
    x = x.widened()
    scaled = x * beta
    return where(scaled > limit, x, apply("log1p", apply("exp", scaled)) / beta)


@lowers("hardsigmoid")
def hardsigmoid(ctx: OpContext, x: Value) -> Value:
    return clamp(ctx, x.widened() + 3, 0, 6) / 6


@lowers("hardswish", shape=elementwise)
def hardswish(ctx: OpContext, x: Value) -> Value:
    x = x.widened()
    return x * clamp(ctx, x + 3, 0, 6) / 6


@lowers("silu")
def silu(ctx: OpContext, x: Value) -> Value:
    x = x.widened()
    return x / (1 + apply("exp", -x))


@lowers("silu_backward")
def silu_backward(ctx: OpContext, grad: Value, x: Value) -> Value:
    grad, x = promoted(grad, x)
    gate = sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


def _gelu_tanh(x: Value) -> Value:
    return apply("tanh", _GELU_SCALE * (x + _GELU_CUBIC * (x * x * x)))


def _normal_cdf(x: Value) -> Value:
    if x.dtype is torch.float32:
        return apply("ndtr", x)
    return 0.5 * (1 + apply("erf", x * math.sqrt(0.5)))


@lowers("gelu", may_raise=False)
def gelu(ctx: OpContext, x: Value, approximate: str) -> Value:
    x = x.widened()
    return x * 0.5 * (1 + _gelu_tanh(x)) if approximate == "tanh" else x * _normal_cdf(x)


@lowers("gelu_backward")
def gelu_backward(ctx: OpContext, grad: Value, x: Value, approximate: str) -> Value:
    grad, x = promoted(grad, x)
    if approximate == "tanh":
        gate = _gelu_tanh(x)
        slope = (1 - gate * gate) * (_GELU_SCALE * (1 + 3 * _GELU_CUBIC * (x * x)))
        return grad * (0.5 * (1 + gate) + 0.5 * x * slope)
    density = apply("exp", x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return grad * (_normal_cdf(x) + x * density)


@lowers("sigmoid_backward")
def sigmoid_backward(ctx: OpContext, grad: Value, result: Value) -> Value:
    grad, result = promoted(grad, result)
    # Eager rounds each step in float16, and only the last in bfloat16.
    dtype = ctx.out.dtype if ctx.out.dtype is torch.float16 else grad.dtype
    return rounded(grad * rounded(1 - result, dtype), dtype) * result


@lowers("tanh_backward")
def tanh_backward(ctx: OpContext, grad: Value, result: Value) -> Value:
    grad, result = promoted(grad, result)
    return grad * apply("fma", -result, result, 1)


@lowers("native_dropout_backward")
def dropout_backward(ctx: OpContext, grad: Value, mask: Value, scale: float) -> Value:
    return rounded(grad, ctx.out.dtype) * rounded(mask, ctx.out.dtype) * scale


@shapes("glu")
def _glu(a: Assumptions, x: TensorType, dim: int) -> Shape:
    return with_size(x.shape, dim, same(a, x.shape[dim] // 2 * 2, x.shape[dim]) // 2)


define("glu_backward", shape=like_input)
define("hardswish_backward hardsigmoid_backward elu_backward mish_backward", shape=elementwise)
define("softplus_backward _prelu_kernel", shape=elementwise)
