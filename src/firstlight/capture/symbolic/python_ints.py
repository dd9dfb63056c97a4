"""Maps Python ints to symbolic sizes by identity, and follows arithmetic on them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from firstlight.interpreter.machine import Machine
from firstlight.interpreter.state.scalars import own_copy
from firstlight.ir.assumptions import Assumptions
from firstlight.ir.sizes import LONG, Sym, captured, largest, smallest
from firstlight.ir.types import Size
from firstlight.trees import map_leaves

LIMIT = 1 << 40  # This bound on a symbolic input number keeps index arithmetic within int64.
_MAX_DENOMINATOR = 1 << 10


def _with_in_place(*functions: Any) -> dict[Any, Any]:
    return {x: f for f in functions for x in (f, getattr(operator, f"i{f.__name__}"))}


_RING = _with_in_place(operator.add, operator.sub, operator.mul)
_RING |= {operator.neg: operator.neg, min: smallest, max: largest, abs: abs}
_DIVISIONS = _with_in_place(operator.floordiv, operator.mod)
_ROUNDINGS = (int, math.floor, math.ceil, math.trunc)
_COMPARISONS = {getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


class SizeNumbers:
    def __init__(
        self,
        vm: Machine,
        assumptions: Assumptions,
        blame: Callable[[], None],
        new_symbol: Callable[[int], Size | None],
        on_branch: Callable[[bool], None],
    ) -> None:
        """``on_branch`` gets the outcome of each test that depends on a tensor's values."""
        self._vm, self._assumptions = vm, assumptions
        self._blame, self._new_symbol, self._on_branch = blame, new_symbol, on_branch
        self._sizes: dict[int, tuple[Size, int]] = {}  # by id; holding the int keeps that valid
        self._numbers: dict[Sym, int] = {}
        # These floats, by id, are the rounded quotient of a size and a constant.
        self._ratios: dict[int, tuple[Size, int, float]] = {}

    def __contains__(self, number: Any) -> bool:
        return id(number) in self._sizes and not self._vm.ledger.is_old(number)

    def number_for(self, size: Size) -> int:
        size = self._assumptions.resolved(size)
        if not isinstance(size, Sym):
            return size
        if size not in self._numbers:
            number = own_copy(size.captured)
            if number is None:
                return self._assumptions.specialize(size)
            self._numbers[size] = self._vm.numbers.adopt(number)
            self._sizes[id(number)] = size, number
        return self._numbers[size]

    def size_of(self, number: int) -> Size:
        """An input integer that varies becomes a symbol on its first use as a size."""
        if id(number) not in self._sizes and id(number) in self._vm.numbers.varying:
            if (size := self._new_symbol(number)) is None:
                return self._vm.numbers.specialize(number)
            self._sizes[id(number)] = size, number
        return self._assumptions.resolved(self._sizes.get(id(number), (number,))[0])

    def with_sizes(self, value: Any) -> Any:
        return map_leaves(value, int, self.size_of)

    def specialize(self, number: int) -> None:
        self._blame()
        self._assumptions.specialize(self.size_of(number))

    def compute(self, function: Any, operands: tuple[Any, ...], result: Any) -> bool:
        """Follow a function that returns an int or a bool, and return whether that worked."""
        self._blame()
        if function in _ROUNDINGS and id(operands[0]) in self._ratios:
            size = self._rounded(function, *self._ratios[id(operands[0])][:2])
        elif float in map(type, operands):
            return False
        elif type(result) is bool:
            return self._test(function, [self.size_of(operand) for operand in operands])
        else:
            size = self._integer(function, [self.size_of(operand) for operand in operands])
        if isinstance(size, Sym) and size.length >= LONG:
            return False  # Multiplying in a loop would grow the polynomial without bound.
        if size is not None:
            assert captured(size) == result
            self._sizes[id(result)] = size, result
        return size is not None

    def note_float(self, function: Any, operands: tuple[Any, ...], result: float) -> None:
        """Note a ratio, so that ``int(n * 0.5)`` and ``ceil(n / 3)`` become sizes again."""
        if len(operands) != 2:
            return
        is_swapped = function is operator.mul and operands[1] in self
        size, other = operands[::-1] if is_swapped else operands
        if size not in self or id(other) in self._vm.numbers.varying or not 0 < other < LIMIT:
            return
        top, bottom = other.as_integer_ratio()
        if max(top, bottom) <= _MAX_DENOMINATOR and function in (operator.mul, operator.truediv):
            top, bottom = (top, bottom) if function is operator.mul else (bottom, top)
            self._ratios[id(result)] = self.size_of(size) * top, bottom, result

    def _rounded(self, function: Any, top: Size, bottom: int) -> Size:
        rounds_down = function is math.floor or (
            function is not math.ceil and self._assumptions.at_least(top, 0)
        )
        return top // bottom if rounds_down else -(-top // bottom)

    def _test(self, function: Any, sizes: list[Size]) -> bool:
        if function is bool:
            function, sizes = operator.ne, [*sizes, 0]
        if function in _COMPARISONS:
            self._assumptions.compare(function, *sizes)
            if isinstance(difference := sizes[0] - sizes[1], Sym) and difference.is_unbacked:
                self._on_branch(function(*map(captured, sizes)))
        return function in _COMPARISONS

    def _integer(self, function: Any, sizes: list[Size]) -> Size:
        if function in _RING:
            return _RING[function](*sizes)
        if function in _DIVISIONS:
            self._assumptions.equal(sizes[1], 0)
            return _DIVISIONS[function](*sizes)
        if function in (operator.pow, operator.ipow) and sizes[1] in range(5):
            return math.prod([sizes[0]] * sizes[1])
        is_identity = function in (operator.pos, round, *_ROUNDINGS) and len(sizes) == 1
        return sizes[0] if is_identity else None
