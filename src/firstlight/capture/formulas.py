"""The formulas by which common torch functions turn a number into the scalars of their ops."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

Formula = Callable[[Any], Any]

_SELU_FLOOR = 1.7580993408473766  # Alpha dropout sets an element to minus this.
_ROUNDING = 1e-14  # C++ may order the same operations differently.


def _alpha_scale(p: Any) -> Any:
    """The factor that restores the variance after alpha dropout."""
    return ((p * _SELU_FLOOR**2 + 1) * (1 - p)) ** -0.5


_FORMULAS: tuple[Formula, ...] = (
    lambda x: x,
    lambda x: x * -1,
    lambda x: x - 1,
    lambda x: 1 - x,
    lambda x: 1 / (1 - x),
    _alpha_scale,
    lambda p: _alpha_scale(p) * _SELU_FLOOR,
    lambda p: _alpha_scale(p) * _SELU_FLOOR * p,
)


def find(pairs: Sequence[tuple[float, float]], sizes: Sequence[int]) -> Formula | None:
    """Return a formula that takes each pair's number to its scalar. It may divide by a size."""

    def agrees(formula: Formula) -> bool:
        try:
            return all(abs(formula(x) - scalar) <= _ROUNDING * abs(scalar) for x, scalar in pairs)
        except ArithmeticError:
            return False

    quotients: list[Formula] = [functools.partial(_divided, size) for size in sizes]
    return next((x for x in (*_FORMULAS, *quotients) if agrees(x)), None)


def _divided(size: int, x: Any) -> Any:
    return x / size


def follow(formula: Formula, number: Any, apply: Callable[..., Any]) -> Any:
    """Compute a formula with ``apply(function, *operands)`` for each step, so a replay can too."""
    return formula(_Term(number, apply)).number


def _method(function: Callable[[Any, Any], Any], is_reflected: bool = False) -> Any:
    def method(self: _Term, other: Any) -> _Term:
        operands = self.number, other.number if type(other) is _Term else other
        return _Term(self.apply(function, *operands[:: -1 if is_reflected else 1]), self.apply)

    return method


class _Term:
    def __init__(self, number: Any, apply: Callable[..., Any]) -> None:
        self.number, self.apply = number, apply

    __add__, __mul__, __pow__ = map(_method, (operator.add, operator.mul, operator.pow))
    __sub__, __rsub__ = _method(operator.sub), _method(operator.sub, True)
    __truediv__, __rtruediv__ = _method(operator.truediv), _method(operator.truediv, True)
