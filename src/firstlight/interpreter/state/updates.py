"""Makes stores such as ``self.calls += 1`` atomic in a replay.

Eager reads and writes such a number almost at once, but a replay runs its whole graph between its
guards and its effects. So the effect reads the number again and repeats the arithmetic, which keeps
what another thread has added meanwhile.
"""

from __future__ import annotations

import itertools
import operator
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from firstlight.interpreter.state.values import MISSING

_REMEMBERED_OPERATIONS = 16
# For each function, these operands may be any number without making it fail.
_FREE_OPERANDS: dict[Any, tuple[int, ...]] = {min: (0, 1), max: (0, 1)}
for _names, _sides in (("add sub mul", (0, 1)), ("truediv floordiv mod", (0,))):
    for _name, _prefix in itertools.product(_names.split(), ("", "i")):
        _FREE_OPERANDS[getattr(operator, _prefix + _name)] = _sides


class Step(NamedTuple):
    function: Callable[[Any, Any], Any]
    side: int  # The updated number is the left (0) or the right (1) operand.
    other: Any
    result: Any


@dataclass
class Update:
    start: Any  # This is the number read, or the default if it was absent.
    was_absent: bool
    steps: list[Step]


class Arithmetic:
    """Remembers the latest operations on numbers, to tell how a stored value was computed."""

    def __init__(self) -> None:
        self.default: Any = MISSING  # `get` or `getattr` last returned this default.
        # This is the value being stored, if the bytecode shows that an operator computed it.
        # Identity cannot show that, as small integers are shared.
        self.stored_result: Any = MISSING
        self.is_augmented = False  # If true, a statement such as `+=` stores it.
        self._recent: deque[tuple[Any, tuple[Any, ...], Any]] = deque(maxlen=_REMEMBERED_OPERATIONS)

    def note(self, function: Any, operands: tuple[Any, ...], result: Any) -> None:
        if function in _FREE_OPERANDS and type(result) in (int, float):
            self._recent.append((function, operands, result))

    def note_default(self, default: Any) -> Any:
        self.default = default if type(default) in (int, float) else MISSING
        return default

    def start_of_absent(self, value: Any) -> Any:
        """Return what replaced an absent number, such as a class attribute or a default."""
        if self.is_augmented and self.stored_result is value and self._recent:
            return self._recent[-1][1][0]
        return self.default

    def steps(self, start: Any, value: Any, end: int | None = None) -> list[Step] | None:
        """Find the operations before ``end`` that led from ``start`` to ``value``, if any did."""
        for index in reversed(range(len(self._recent) if end is None else end)):
            function, operands, result = self._recent[index]
            if result is value:
                for side in _FREE_OPERANDS[function]:
                    operand = operands[side]
                    before = [] if operand is start else self.steps(start, operand, index)
                    if before is not None:
                        return [*before, Step(function, side, operands[1 - side], result)]
                break
        return None


def apply_update(
    read: Callable[[], Any], write: Callable[[Any], Any], default: Any, steps: Sequence[Any]
) -> list[Any]:
    """Update a number atomically. Return the number found, and the result of each step."""
    while True:
        found = read()
        values = [default if found is MISSING else found]
        for function, side, other, *_ in steps:
            values.append(function(other, values[-1]) if side else function(values[-1], other))
        if compare_and_swap(read, write, found, values[-1]):
            return values


def compare_and_swap(
    read: Callable[[], Any], write: Callable[[Any], Any], expected: Any, value: Any
) -> bool:
    """Both callables are C code and one ``next`` drives them, so no thread can run between."""
    is_unchanged = map(operator.is_, map(operator.call, (read,)), (expected,))
    return next(map(write, itertools.compress((value,), is_unchanged)), MISSING) is not MISSING
