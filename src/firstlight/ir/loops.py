"""The loop IR: one kernel, as a nest of loops around a list of scalar statements.

A kernel is a plain value that names no buffer, so equal kernels compare equal and are built once.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from firstlight.ir.types import Shape, Size

# Each reduction, and the op that combines two of its elements.
REDUCTIONS = {"sum": "add", "prod": "mul", "amax": "maximum", "amin": "minimum"}

MATH_FUNCTIONS = frozenset({
    "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cos", "cosh", "erf", "erfc", "exp",
    "exp2", "expm1", "fmod", "hypot", "log", "log10", "log1p", "log2", "pow", "sin", "sinh", "tan",
    "tanh",
    "ndtr",  # the normal distribution function; for float32 only, and 1 for NaN
})  # fmt: skip

COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})

_WEIGHTS = {"const": 0, "div": 4, "rem": 4, "sqrt": 4, **dict.fromkeys(MATH_FUNCTIONS, 24)}


def weight(op: str) -> int:
    """Estimate an op's cost in simple instructions."""
    return _WEIGHTS.get(op, 1)


class Affine(NamedTuple):
    """``offset + sum(stride * position)`` over a kernel's axes."""

    offset: Size
    strides: Shape

    def __str__(self) -> str:
        factors = [f"({stride})" if " " in str(stride) else stride for stride in self.strides]
        terms = [f"{factor}*i{axis}" for axis, factor in enumerate(factors) if factor]
        return " + ".join([*terms, str(self.offset)] if self.offset != 0 or not terms else terms)


class Statement(NamedTuple):
    """One scalar operation. Its operands are the numbers of earlier statements.

    ``const``   the number ``literal``; a float is in hexadecimal, so that -0.0 and NaN compare
    ``index``   the value of ``at``
    ``load``    element ``at`` of ``pointer``; an operand, if any, is added to ``at``
    ``store``   puts its operand in element ``at`` of ``pointer``, if any second operand is true
    a reduction combines its operand over all the kernel's inner axes
    any other   is elementwise; half types appear only in ``cast`` and ``where``
    """

    op: str
    dtype: torch.dtype
    operands: tuple[int, ...] = ()
    at: Affine | None = None
    pointer: int = -1
    literal: int | str = 0


class Kernel(NamedTuple):
    """The first ``parallel`` axes are independent. Reductions run over the others, the inner ones.

    ``in_place`` says that a store replaces an element that the same iteration loads. A symbolic
    extent is at least 1, except in a kernel that only fills a window with a constant.
    """

    extents: Shape
    parallel: int
    body: tuple[Statement, ...]
    in_place: bool


def format_kernel(kernel: Kernel) -> str:
    loops = [f"i{axis} < {extent}" for axis, extent in enumerate(kernel.extents)]
    outer, inner = ", ".join(loops[: kernel.parallel]), ", ".join(loops[kernel.parallel :])
    lines = [f"for {outer}, reducing {inner}:" if inner else f"for {outer}:"]
    for number, statement in enumerate(kernel.body):
        operands = [f"s{operand}" for operand in statement.operands]
        if statement.op == "store":
            lines.append(f"    p{statement.pointer}[{statement.at}] = {' if '.join(operands)}")
            continue
        if statement.op == "load":
            text = f"p{statement.pointer}[{' + '.join([str(statement.at), *operands])}]"
        elif statement.op == "index":
            text = str(statement.at)
        elif statement.op == "const":
            literal = statement.literal
            text = str(float.fromhex(literal) if isinstance(literal, str) else literal)
        else:
            text = f"{statement.op}({', '.join(operands)})"
        lines.append(f"    s{number}: {str(statement.dtype).removeprefix('torch.')} = {text}")
    return "\n".join(lines)
