"""Lets torch's C++ compute with our sizes, as ``torch.SymInt``s.

A comparison gets the real call's answer, so C++ takes the same path. The answer becomes an
assumption only when C++ branches on it. Where C++ offers a path that is right for any size, as with
``guard_or_false``, a size-oblivious symbol takes it and needs no assumption.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch

from firstlight.ir.assumptions import Assumptions
from firstlight.ir.sizes import Size, Sym, captured, largest, lower_bound, may_be_small, smallest

_ENDLESS = 1 << 62  # A bound beyond this, such as an open slice's end, needs no guard.


def to_torch(assumptions: Assumptions, size: Size) -> Any:
    size = assumptions.resolved(size)
    return torch.SymInt(_Integer(assumptions, size)) if isinstance(size, Sym) else size


def from_torch(value: Any) -> Any:
    """Convert a SymInt to a size. A SymFloat or SymBool is specialized."""
    kind = type(value)
    if kind is torch.SymInt:
        return value.node.assumptions.resolved(value.node.size)
    if kind is torch.SymFloat or kind is torch.SymBool:
        return value.node.decide()
    return value


class _Node:
    """Implements torch's SymNode interface."""

    assumptions: Assumptions

    def is_int(self) -> bool:
        return type(self) is _Integer

    def is_float(self) -> bool:
        return type(self) is _Float

    def is_bool(self) -> bool:
        return type(self) is _Truth

    def is_nested_int(self) -> bool:
        return False

    is_constant = is_nested_int

    def has_hint(self) -> bool:
        return True

    is_symbolic = has_hint

    def wrap_int(self, number: int) -> _Node:
        return _Integer(self.assumptions, number)

    def wrap_float(self, number: float) -> _Node:
        return _Float(self.assumptions, lambda: number)

    def wrap_bool(self, truth: bool) -> _Node:
        return _Truth(self.assumptions, truth)

    def clone(self) -> _Node:
        return self

    def decide(self) -> Any:
        raise NotImplementedError

    def _guard(self, *_: Any) -> Any:
        return self.decide()

    guard_int = guard_float = guard_bool = int_ = bool_ = expect_true = _guard

    def _graph_repr(self) -> str:
        return type(self).__name__

    str = _graph_repr


def _arithmetic(function: Callable[[Any, Any], Size]) -> Callable[[_Integer, _Integer], _Integer]:
    return lambda self, other: _Integer(self.assumptions, function(self.size, other.size))


def _division(function: Callable[[Any, Any], Size]) -> Callable[[_Integer, _Integer], _Integer]:
    def divide(self: _Integer, other: _Integer) -> _Integer:
        self.assumptions.equal(other.size, 0)
        operands = map(self.assumptions.resolved, (self.size, other.size))
        return _Integer(self.assumptions, function(*operands))

    return divide


def _comparison(function: Callable[[Any, Any], bool]) -> Callable[[_Integer, _Integer], _Truth]:
    def compare(self: _Integer, other: _Integer) -> _Truth:
        first, second = self.size, other.size
        truth = function(captured(first), captured(second))
        if not isinstance(first - second, Sym) or abs(captured(first - second)) > _ENDLESS:
            return _Truth(self.assumptions, truth)
        usual = _usual_truth(function, first - second)
        return _Truth(self.assumptions, truth, ((function, first, second),), usual)

    return compare


def _usual_truth(function: Callable[[Any, Any], bool], difference: Size) -> bool | None:
    """Compare with 0 for size-oblivious symbols of 2 and up. None if that does not decide it."""
    if not may_be_small(difference):
        return None
    low, high = lower_bound(difference, oblivious=2), -lower_bound(-difference, oblivious=2)
    truths = {function(x, 0) for x in (low, high, min(max(low, 0), high))}
    return truths.pop() if len(truths) == 1 else None


class _Integer(_Node):
    def __init__(self, assumptions: Assumptions, size: Size) -> None:
        self.assumptions, self.size = assumptions, size

    def decide(self) -> int:
        return self.assumptions.specialize(self.size)

    def maybe_as_int(self) -> int | None:
        return None if isinstance(self.size, Sym) else self.size

    def neg(self) -> _Integer:
        return _Integer(self.assumptions, -self.size)

    def sym_float(self) -> _Float:
        return _Float(self.assumptions, lambda: float(self.decide()))

    add, sub, mul = map(_arithmetic, (operator.add, operator.sub, operator.mul))
    sym_min, sym_max = _arithmetic(smallest), _arithmetic(largest)
    floordiv = int_floordiv = _division(operator.floordiv)
    mod = _division(operator.mod)
    eq, ne = _comparison(operator.eq), _comparison(operator.ne)
    lt, le, gt, ge = map(_comparison, (operator.lt, operator.le, operator.gt, operator.ge))


class _Truth(_Node):
    def __init__(
        self, assumptions: Assumptions, truth: bool, grounds: Any = (), usual: bool | None = None
    ) -> None:
        self.assumptions, self.truth = assumptions, truth
        self.grounds = grounds  # the comparisons that `truth` depends on
        self.usual = usual if grounds else truth  # see `_usual_truth`

    def decide(self) -> bool:
        for ground in self.grounds:
            self.assumptions.compare(*ground)
        return self.truth

    def guard_or_false(self, *_: Any) -> bool:
        return self.usual is not False and self.decide()

    def guard_or_true(self, *_: Any) -> bool:
        return self.usual is True or self.decide()

    def guard_size_oblivious(self, *_: Any) -> bool:
        return self.decide() if self.usual is None else self.usual

    def statically_known_true(self, *_: Any) -> bool:
        """C++ asks this before a fast path, so False is always safe and needs no guard."""
        return self.truth and self.guard_or_false()

    def sym_not(self) -> _Truth:
        usual = None if self.usual is None else not self.usual
        return _Truth(self.assumptions, not self.truth, self.grounds, usual)

    def sym_and(self, other: _Truth) -> _Truth:
        usual = False if other.usual is False else self.usual and other.usual
        if self.truth and other.truth:
            return _Truth(self.assumptions, True, self.grounds + other.grounds, usual)
        false = min((x for x in (self, other) if not x.truth), key=lambda x: len(x.grounds))
        return _Truth(self.assumptions, False, false.grounds, usual)

    def sym_or(self, other: _Truth) -> _Truth:
        return self.sym_not().sym_and(other.sym_not()).sym_not()

    and_, or_ = sym_and, sym_or

    def sym_ite(self, if_true: _Node, if_false: _Node) -> _Node:
        return if_true if self.decide() else if_false


def _on_floats(function: Callable[[float, float], Any]) -> Callable[[_Float, _Float], _Node]:
    def apply(self: _Float, other: _Float) -> _Node:
        result = function(self.decide(), other.decide())
        return self.wrap_bool(result) if type(result) is bool else self.wrap_float(result)

    return apply


class _Float(_Node):
    def __init__(self, assumptions: Assumptions, decide: Callable[[], float]) -> None:
        self.assumptions, self._decide = assumptions, decide

    def decide(self) -> float:
        return self._decide()

    add, sub, mul = map(_on_floats, (operator.add, operator.sub, operator.mul))
    truediv = float_truediv = _on_floats(operator.truediv)
    pow = float_pow = _on_floats(operator.pow)
    eq, ne = _on_floats(operator.eq), _on_floats(operator.ne)
    lt, le, gt, ge = map(_on_floats, (operator.lt, operator.le, operator.gt, operator.ge))
