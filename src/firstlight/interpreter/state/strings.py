"""Tracks strings that are made from varying values, such as a line for a log.

Such a string varies too. Effects make it again if it outlives the region, and it is guarded only if
the program looks at it. A test of a string that was read, such as a comparison, guards its outcome.
"""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Callable
from typing import Any

from firstlight.interpreter.machine import Machine
from firstlight.interpreter.native.faults import relay
from firstlight.interpreter.state.records import Write
from firstlight.interpreter.state.scalars import is_real, own_copy
from firstlight.interpreter.state.values import is_constant

# These formats fail for some values, and effects must not fail.
_MAY_FAIL = re.compile(r"(^|[%:])[^a-zA-Z%]*c($|[^a-zA-Z])|[%:][^a-zA-Z%]*[*{]|\{\w*\[")
_WHOLE_NUMBER = re.compile(r"%[^a-zA-Z%]*[diu]")


def joined(separator: str, *parts: str) -> str:
    return separator.join(parts)


def compose(vm: Machine, function: Callable[..., Any], *operands: Any) -> Any:
    """Make a string by a pure function that accepts any values of these types."""
    try:
        text = relay(function, *operands)
    except Exception:
        vm.numbers.specialize(operands)
        raise
    if _is_passed_through(vm, text, operands):
        return text
    if vm.numbers.holds(operands):
        copy = own_copy(text) if type(text) is str else None
        if copy is not None:
            vm.ledger.makers[id(copy)] = Write(function, operands)
            return vm.numbers.adopt(copy)
        vm.numbers.specialize(operands)
    return text


def _is_passed_through(vm: Machine, text: Any, operands: tuple[Any, ...]) -> bool:
    """Whether the result is an operand itself on every call, as in ``str(s)`` and ``s + ""``."""
    others = tuple([x for x in operands if x is not text])
    are_blank = all(type(x) is str and not x for x in others)
    return len(others) == len(operands) - 1 and are_blank and not vm.numbers.holds(others)


def can_test(vm: Machine, *operands: Any) -> bool:
    """Whether these are constants, of which some are strings that guards read anew."""
    varying = list(filter(vm.numbers.holds, operands))
    are_found = bool(varying) and all(type(x) is str and vm.ledger.is_old(x) for x in varying)
    return are_found and all(map(is_constant, operands))


def test(vm: Machine, predicate: Callable[..., Any], *operands: Any) -> Any:
    """Guard only the outcome of a pure test, whose errors depend on types alone."""
    outcome = relay(predicate, *operands)
    vm.ledger.require(outcome, predicate, *operands)
    return outcome


def guard_magnitudes(vm: Machine, values: tuple[Any, ...]) -> None:
    """Formatting fails for an int that is too large for a float, or that has too many digits."""
    for value in values:
        is_read = type(value) is int and vm.ledger.is_old(value)
        if is_read and not vm.numbers.apply(_fits_a_float, value):
            vm.numbers.specialize(value)


def _fits_a_float(number: int) -> bool:
    return number.bit_length() < sys.float_info.max_exp


def guard_format(vm: Machine, template: str, values: tuple[Any, ...]) -> None:
    """Guard the values enough that formatting them cannot fail in a replay."""
    if _MAY_FAIL.search(vm.numbers.specialize(template)):
        vm.numbers.specialize(values)
    elif _WHOLE_NUMBER.search(template):
        for value in values:
            if is_real(value) and not hasattr(value, "__index__"):
                vm.numbers.apply(math.isfinite, value)
