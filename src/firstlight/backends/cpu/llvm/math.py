"""Transcendental functions.

The few that dominate models' run time are generated for float32. The others call SLEEF where
torch exports it, and otherwise libm, one lane at a time.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from firstlight.backends.cpu.llvm.vectors import ELEMENT_TYPES, F32, I32, Vectors
from firstlight.backends.cpu.target import torch_symbol

# These are minimax polynomials for the functions shown, with the lowest power first.
# (exp(r) - 1 - r) / r^2 for |r| <= ln(2) / 2
_EXP = (0.49999994, 0.166665211, 0.0416682661, 0.0083686756, 0.00138207444)
# (tanh(x) / x - 1) / x^2 in x^2, for |x| <= 0.625
_TANH = (-0.333332807, 0.133314088, -0.0537369139, 0.0206298102, -0.00569442427)
# erf(x) / x - 1 in x^2, for |x| <= 1
_ERF = (
    0.128379166, -0.37612626, 0.112835787, -0.0268533472, 0.0051871622, -0.00079978531,
    7.80690316e-05,
)  # fmt: skip
# log2(erfc(1 + t)) for 0 <= t <= 3
_LOG2_ERFC = (
    -2.66841674, -3.80722141, -1.2164017, -0.059698768, 0.0139460126, -0.00237668445,
    0.000195465444,
)  # fmt: skip
# log2 of the normal distribution's tail beyond x, for 0 <= x <= 5.6
_LOG2_TAIL = (
    -0.999999929, -1.15110878, -0.459175719, -0.0526052655, 0.00723621333, -0.000279752739,
    -0.000123163341, 2.53841151e-05, -1.61179782e-06,
)  # fmt: skip
_TAIL_VANISHES = 5.6
# 2^f for |f| <= 1/2
_EXP2 = (1.0, 0.693147203, 0.240226479, 0.0555033246, 0.00961843735, 0.0013398879, 0.000153533746)

# Adding this constant rounds a float32 to an integer, which ends up in the low mantissa bits.
_ROUNDER = 1.5 * 2**23
# ln(2) is split in two. The high part has so few bits that its multiples are exact.
_LN2_HIGH = 2839 / 4096
_LN2_LOW = math.log(2) - _LN2_HIGH
_EXP_UNDERFLOWS, _EXP_OVERFLOWS = -104.0, 89.0


def math_function(
    vectors: Vectors, op: str, dtype: torch.dtype, operands: Sequence[str], inline: bool
) -> str:
    write = _GENERATED.get(op) if dtype is F32 else None
    if write is not None and inline:
        return write(vectors, operands[0])
    type, module = vectors.types[dtype], vectors.function.module
    name = f"{op}.{vectors.lanes}.{ELEMENT_TYPES[dtype]}"
    if name not in module.functions:
        parameters = [f"%x{i}" for i in range(len(operands))]
        function = module.define(name, ", ".join(f"{type} {x}" for x in parameters), type)
        inside = Vectors(function, vectors.lanes)
        result = write(inside, "%x0") if write else _library_call(inside, op, dtype, parameters)
        function.do(f"ret {type} {result}")
    return vectors.function.call(name, type, *[(type, operand) for operand in operands])


def _polynomial(v: Vectors, x: str, coefficients: Sequence[float]) -> str:
    result = v.constant(F32, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = v.apply("fma", F32, result, x, coefficient)
    return result


def _at_most(v: Vectors, x: str, limit: float) -> str:
    """Clamp from above, and let NaN through."""
    return v.select(F32, v.apply("gt", F32, x, limit), v.constant(F32, limit), x)


def _power_of_two(v: Vectors, exponent: str) -> str:
    bits = v.apply("shl", I32, v.apply("add", I32, exponent, 127), 23)
    return v.convert("bitcast", bits, I32, F32)


def _split_exp(v: Vectors, x: str) -> tuple[str, str]:
    """Return a float near 1 and an integer n, such that ``exp(x)`` is that float times 2^n."""
    shifted = v.apply("fma", F32, x, 1 / math.log(2), _ROUNDER)
    n = v.apply("sub", F32, shifted, _ROUNDER)
    r = v.apply("fma", F32, n, -_LN2_LOW, v.apply("fma", F32, n, -_LN2_HIGH, x))
    exponent = v.apply("sub", I32, v.convert("bitcast", shifted, F32, I32), 0x4B400000)
    expm1 = v.apply("fma", F32, _polynomial(v, r, _EXP), v.apply("mul", F32, r, r), r)
    return v.apply("add", F32, expm1, 1.0), exponent


def _exp(v: Vectors, x: str) -> str:
    # Lanes that underflow, as masked attention scores do, are zeroed to avoid slow denormals.
    zero = v.constant(F32, 0.0)
    underflows = v.apply("lt", F32, x, _EXP_UNDERFLOWS)
    clamped = v.select(F32, underflows, zero, _at_most(v, x, _EXP_OVERFLOWS))
    mantissa, exponent = _split_exp(v, clamped)
    # Scale in two steps, because 2^exponent may not be a normal number.
    half = v.apply("shr", I32, exponent, 1)
    result = v.apply("mul", F32, mantissa, _power_of_two(v, half))
    result = v.apply("mul", F32, result, _power_of_two(v, v.apply("sub", I32, exponent, half)))
    return v.select(F32, underflows, zero, result)


def _moderate_exp(v: Vectors, x: str) -> str:
    """This cheaper ``exp`` requires that its result be a normal number."""
    mantissa, exponent = _split_exp(v, x)
    return v.apply("mul", F32, mantissa, _power_of_two(v, exponent))


def _tanh(v: Vectors, x: str) -> str:
    abs_x = _at_most(v, v.apply("abs", F32, x), 10.0)
    square = v.apply("mul", F32, abs_x, abs_x)
    correction = v.apply("mul", F32, _polynomial(v, square, _TANH), square)
    small = v.apply("fma", F32, correction, abs_x, abs_x)
    growth = _moderate_exp(v, v.apply("add", F32, abs_x, abs_x))
    large = v.apply("sub", F32, 1.0, v.apply("div", F32, 2.0, v.apply("add", F32, growth, 1.0)))
    result = v.select(F32, v.apply("gt", F32, abs_x, 0.625), large, small)
    return v.apply("copysign", F32, result, x)


def _erf(v: Vectors, x: str) -> str:
    abs_x = _at_most(v, v.apply("abs", F32, x), 4.0)
    correction = _polynomial(v, v.apply("mul", F32, abs_x, abs_x), _ERF)
    small = v.apply("fma", F32, correction, abs_x, abs_x)
    log2 = _polynomial(v, v.apply("sub", F32, abs_x, 1.0), _LOG2_ERFC)
    large = v.apply("sub", F32, 1.0, _moderate_exp(v, v.apply("mul", F32, log2, math.log(2))))
    result = v.select(F32, v.apply("gt", F32, abs_x, 1.0), large, small)
    return v.apply("copysign", F32, result, x)


def _ndtr(v: Vectors, x: str) -> str:
    """This is as accurate as ``(1 + erf(x / sqrt(2))) / 2``, in half the instructions."""
    abs_x = v.apply("abs", F32, x)
    log2 = _polynomial(v, abs_x, _LOG2_TAIL)
    shifted = v.apply("add", F32, log2, _ROUNDER)
    fraction = v.apply("sub", F32, log2, v.apply("sub", F32, shifted, _ROUNDER))
    mantissa = v.convert("bitcast", _polynomial(v, fraction, _EXP2), F32, I32)
    exponent = v.apply("shl", I32, v.convert("bitcast", shifted, F32, I32), 23)
    tail = v.convert("bitcast", v.apply("add", I32, mantissa, exponent), I32, F32)
    tail = v.select(F32, v.apply("lt", F32, abs_x, _TAIL_VANISHES), tail, v.constant(F32, 0.0))
    return v.select(F32, v.apply("lt", F32, x, 0.0), tail, v.apply("sub", F32, 1.0, tail))


_GENERATED = {"erf": _erf, "exp": _exp, "ndtr": _ndtr, "tanh": _tanh}

# SLEEF's names end in an error bound, which is "u10" except for these functions.
_SLEEF_ACCURACY = {"erfc": "u15", "hypot": "u05"}
# SLEEF's versions of these overflow early, or fail for large quotients.
_NOT_FROM_SLEEF = ("acosh", "asinh", "cosh", "sinh", "fmod")


def _library_call(v: Vectors, op: str, dtype: torch.dtype, operands: Sequence[str]) -> str:
    function, target = v.function, v.function.module.target
    width = target.vector_bytes // dtype.itemsize
    precision = "f" if dtype is F32 else "d"
    name = f"Sleef_{op}{precision}{width}_{_SLEEF_ACCURACY.get(op, 'u10')}{target.sleef_suffix}"
    address = None if op in _NOT_FROM_SLEEF else torch_symbol(name)
    if address is None:
        return _scalarized(v, op, dtype, operands)
    function.module.imports[name] = address
    type, native = v.types[dtype], Vectors(function, width).types[dtype]
    parts = []
    for start in range(0, v.lanes, width):
        lanes = [(start + lane) % v.lanes for lane in range(width)]
        arguments = [(native, v.shuffle(type, x, "poison", lanes)) for x in operands]
        parts.append(function.call(name, native, *arguments))
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [v.shuffle(native, low, high, range(2 * width)) for low, high in pairs]
        width *= 2
        native = Vectors(function, width).types[dtype]
    return v.shuffle(native, parts[0], "poison", range(v.lanes))


def _scalarized(v: Vectors, op: str, dtype: torch.dtype, operands: Sequence[str]) -> str:
    function, type, element = v.function, v.types[dtype], ELEMENT_TYPES[dtype]
    with function.loop(0, v.lanes, [(type, "zeroinitializer")]) as loop:
        scalars = [(element, v.extract(dtype, x, loop.index)) for x in operands]
        result = function.call(f"{op}f" if dtype is F32 else op, element, *scalars)
        insertion = f"{type} {loop.carried[0]}, {element} {result}, i64 {loop.index}"
        loop.carried[0] = function.value(f"insertelement {insertion}")
    return loop.carried[0]
