"""Elementwise arithmetic, comparisons, logic and casts."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from firstlight.ir.expressions import (
    Number,
    Operand,
    RuntimeNumber,
    Value,
    apply,
    checked,
    constant,
    converted,
    where,
)
from firstlight.ir.graph import Node
from firstlight.ir.loops import COMPARISONS
from firstlight.ir.sizes import Sym
from firstlight.ir.types import TensorType
from firstlight.ops.promotion import arithmetic_type, common_type, float_type, promoted, rounded
from firstlight.ops.shapes import elementwise, unchanged
from firstlight.ops.table import Kind, OpContext, define, lowers

_EXACT_IN_FLOAT32 = 1 << 24


def _promoting(formula: Callable[..., Value], ctx: OpContext, *operands: Operand) -> Value:
    return formula(*promoted(*operands))


def _floating(formula: Callable[..., Value], ctx: OpContext, *operands: Operand) -> Value:
    dtype = float_type(ctx.out.dtype, *operands)
    return formula(*[rounded(x, dtype) for x in operands]).to(dtype)


def _rounding(op: str) -> Callable[[Value], Value]:
    return lambda x: apply(op, x) if x.dtype.is_floating_point else x


def _logical(op: str) -> Callable[..., Value]:
    return lambda *operands: apply(op, *[x.to(torch.bool) for x in operands])


def _ignoring_nan(op: str) -> Callable[[Value, Value], Value]:
    return lambda x, y: where(x.is_nan(), y, where(y.is_nan(), x, apply(op, x, y)))


def _is_infinite(x: Value) -> Value:
    return abs(x).equals(math.inf) if x.dtype.is_floating_point else constant(False, torch.bool)


def sign(x: Value) -> Value:
    return x if x.dtype is torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def rsqrt(x: Value) -> Value:
    return 1 / apply("sqrt", x)


def sigmoid(x: Value) -> Value:
    return 1 / (1 + apply("exp", -x))


_PROMOTING: dict[str, Callable[..., Value]] = {
    **{op: partial(apply, op) for op in (*COMPARISONS, "neg", "abs", "maximum", "minimum")},
    **{op: _rounding(op) for op in ("floor", "ceil", "trunc", "round")},
    **{f"bitwise_{op}": partial(apply, op) for op in ("and", "or", "xor", "not")},
    **{f"logical_{op}": _logical(op) for op in ("and", "or", "xor", "not")},
    "fmax": _ignoring_nan("maximum"),
    "fmin": _ignoring_nan("minimum"),
    "frac": lambda x: x - apply("trunc", x),
    "isinf": _is_infinite,
    "isnan": Value.is_nan,
    "sgn": sign,
    "sign": sign,
}
_FLOAT_PRIMITIVES = (
    "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "copysign", "cos", "cosh", "erf",
    "erfc", "exp", "exp2", "expm1", "hypot", "log", "log10", "log1p", "log2", "sin", "sinh", "sqrt",
    "tan", "tanh",
)  # fmt: skip
_FLOATING: dict[str, Callable[..., Value]] = {
    **{op: partial(apply, op) for op in _FLOAT_PRIMITIVES},
    "reciprocal": lambda x: 1 / x,
    "rsqrt": rsqrt,
    "sigmoid": sigmoid,
}
for _name, _formula in _PROMOTING.items():
    define(_name, lowering=partial(_promoting, _formula))
for _name, _formula in _FLOATING.items():
    define(_name, lowering=partial(_floating, _formula))


@lowers("add")
def add(ctx: OpContext, x: Operand, y: Operand, alpha: Number = 1) -> Value | None:
    dtype = common_type(x, y)
    if isinstance(alpha, Sym) and dtype not in (torch.float32, torch.float64, torch.int64):
        return None  # eager raises if alpha does not fit the dtype
    first, second = rounded(x, dtype), rounded(y, dtype)
    if alpha == 1:
        return first + second
    if dtype is torch.bool:
        return first | (second & bool(alpha))
    return first - second if alpha == -1 else apply("fma", second, rounded(alpha, dtype), first)


@lowers("sub")
def sub(ctx: OpContext, x: Operand, y: Operand, alpha: Number = 1) -> Value | None:
    return add(ctx, x, y, -alpha)


@lowers("rsub", shape=elementwise)
def rsub(ctx: OpContext, x: Operand, y: Operand, alpha: Number = 1) -> Value | None:
    return add(ctx, y, x, -alpha)


def _factor(y: Operand, dtype: torch.dtype) -> Value:
    """Eager does not round a second factor or divisor of one element to half precision."""
    is_scalar = not isinstance(y, Value) or y.numel == 1
    return converted(y, arithmetic_type(dtype)) if is_scalar else rounded(y, dtype)


@lowers("mul")
def mul(ctx: OpContext, x: Operand, y: Operand) -> Value:
    dtype = common_type(x, y)
    return rounded(x, dtype) * _factor(y, dtype)


def _divides_integers(node: Node) -> bool:
    return not isinstance(node.type, TensorType) or not node.type.dtype.is_floating_point


@lowers("div", may_raise=_divides_integers)
def div(ctx: OpContext, x: Operand, y: Operand, rounding_mode: str | None = None) -> Value | None:
    if rounding_mode is None:
        dtype = float_type(ctx.out.dtype, x, y)
        return rounded(x, dtype) / _factor(y, dtype)
    if common_type(x, y).is_floating_point:
        return None
    dividend, divisor = promoted(x, y)
    quotient = dividend / _nonzero(divisor)
    if rounding_mode == "trunc":
        return quotient
    return where(_has_wrong_sign(apply("rem", dividend, divisor), divisor), quotient - 1, quotient)


@lowers("floor_divide", shape=elementwise, may_raise=_divides_integers)
def floor_divide(ctx: OpContext, x: Operand, y: Operand) -> Value | None:
    return div(ctx, x, y, "floor")


def _nonzero(divisor: Value) -> Value:
    is_known = divisor.op == "const" and divisor.detail != 0
    return divisor if is_known else checked(divisor, divisor.equals(0))


def _has_wrong_sign(rest: Value, divisor: Value) -> Value:
    return rest.differs(0) & (rest < 0).differs(divisor < 0)


def _truncated_remainder(x: Value, y: Value) -> Value:
    return apply("fmod", x, y) if x.dtype.is_floating_point else apply("rem", x, _nonzero(y))


@lowers("fmod", may_raise=_divides_integers)
def fmod(ctx: OpContext, x: Operand, y: Operand) -> Value:
    return _truncated_remainder(*promoted(x, y))


@lowers("remainder", may_raise=_divides_integers)
def remainder(ctx: OpContext, x: Operand, y: Operand) -> Value:
    dividend, divisor = promoted(x, y)
    rest = _truncated_remainder(dividend, divisor)
    return where(_has_wrong_sign(rest, divisor), rest + divisor, rest)


@lowers("pow")
def power(ctx: OpContext, x: Operand, y: Operand) -> Value | None:
    dtype = common_type(x, y)
    base = rounded(x, dtype)
    if dtype is torch.bool:
        return None
    if isinstance(y, RuntimeNumber):
        return _runtime_power(base, y.value) if dtype is base.dtype else None
    if not isinstance(y, Value):
        if abs(y) > _EXACT_IN_FLOAT32:
            return None  # an odd exponent would be rounded to an even one
        if y == 0:
            return constant(1, dtype)
        if y == 1:
            return base
        # Eager multiplies bfloat16 as it is, rounding each time, and has no short cuts for float16.
        if y in (2, 3, -2) and dtype is not torch.float16:
            square = rounded(base * base, dtype)
            return square if y == 2 else square * base if y == 3 else 1 / square
        if y in (0.5, -0.5, -1) and dtype is not torch.float16:
            return apply("sqrt", base) if y == 0.5 else rsqrt(base) if y == -0.5 else 1 / base
    return apply("pow", base, rounded(y, dtype)) if dtype.is_floating_point else None


def _runtime_power(base: Value, exponent: Value) -> Value:
    """Eager takes a square root for an exponent of a half, which differs at -0.0 and -inf."""
    root, power = apply("sqrt", base), apply("pow", base, exponent.to(base.dtype))
    result = where(exponent.equals(-0.5), 1 / root, power)
    return where(exponent.equals(0.5), root, result)


@lowers("addcmul")
def addcmul(ctx: OpContext, x: Value, y: Value, z: Value, value: Number = 1) -> Value:
    x, y, z = promoted(x, y, z)
    return x + (y if value == 1 else y * value) * z


@lowers("addcdiv")
def addcdiv(ctx: OpContext, x: Value, y: Value, z: Value, value: Number = 1) -> Value:
    x, y, z = promoted(x, y, z)
    return x + (y if value == 1 else y * value) / z


@lowers("lerp", shape=elementwise)
def lerp(ctx: OpContext, start: Value, end: Value, weight: Operand) -> Value | None:
    """Interpolate from the nearer end, so that both ends are exact."""
    if isinstance(weight, Sym):
        return None
    start, end = promoted(start, end)
    if not isinstance(weight, Value):
        share = constant(weight, start.dtype)
        if abs(weight) < 0.5:
            return apply("fma", share, end - start, start)
        return apply("fma", share - 1, end - start, end)
    share = weight.to(start.dtype)
    is_near = abs(share) < 0.5
    return apply("fma", where(is_near, share, share - 1), end - start, where(is_near, start, end))


@lowers("clamp")
def clamp(ctx: OpContext, x: Value, low: Operand | None, high: Operand | None) -> Value:
    dtype = common_type(*[bound for bound in (x, low, high) if bound is not None])
    x = rounded(x, dtype)
    if low is not None:
        x = _bounded(x, "lt", "maximum", low, dtype)
    return x if high is None else _bounded(x, "gt", "minimum", high, dtype)


def _bounded(x: Value, exceeds: str, nearest: str, bound: Operand, dtype: torch.dtype) -> Value:
    limit = rounded(bound, dtype)
    if isinstance(bound, (Value, Sym)) or (isinstance(bound, float) and math.isnan(bound)):
        return apply(nearest, x, limit)
    return where(apply(exceeds, x, limit), limit, x)


@lowers("clamp_min")
def clamp_min(ctx: OpContext, x: Value, low: Operand) -> Value:
    return clamp(ctx, x, low, None)


@lowers("clamp_max")
def clamp_max(ctx: OpContext, x: Value, high: Operand) -> Value:
    return clamp(ctx, x, None, high)


@lowers("nan_to_num")
def nan_to_num(
    ctx: OpContext, x: Value, nan: float | None, high: float | None, low: float | None
) -> Value:
    if not x.dtype.is_floating_point:
        return x
    limits, x = torch.finfo(x.dtype), x.widened()
    result = where(x.equals(math.inf), limits.max if high is None else high, x)
    result = where(x.equals(-math.inf), limits.min if low is None else low, result)
    return where(x.is_nan(), 0.0 if nan is None else nan, result)


@lowers("where")
def select(ctx: OpContext, condition: Value, x: Value, y: Value) -> Value:
    return where(condition.to(torch.bool), x.to(ctx.out.dtype), y.to(ctx.out.dtype))


@lowers("masked_fill", shape=elementwise, may_raise=False, writes_partly=True)
def masked_fill(ctx: OpContext, x: Value, mask: Value, fill: Operand) -> Value | None:
    if isinstance(fill, Value) and fill.dtype is not x.dtype:
        return None  # eager raises if the value does not fit
    return where(mask, converted(fill, x.dtype), x)


@lowers("_to_copy clone", shape=unchanged, kind=Kind.ELEMENTWISE, may_raise=False)
@lowers("lift_fresh_copy", shape=unchanged)
def duplicate(ctx: OpContext, x: Value, **options: Any) -> Value | None:
    return None if options.get("pin_memory") else x


@lowers("copy", shape=elementwise, kind=Kind.ELEMENTWISE, may_raise=False)
def copy(ctx: OpContext, target: Value, source: Operand, non_blocking: bool) -> Value:
    return converted(source, ctx.out.dtype)


define("where.self complex polar logit_backward __lshift__ __rshift__", shape=elementwise)
define("frexp", shape=lambda a, x: [x.shape] * 2)
define("_local_scalar_dense", may_raise=False)
define("_amp_update_scale _fused_moving_avg_obs_fq_helper", writes_partly=True)
