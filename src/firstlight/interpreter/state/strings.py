"""Text that is made from varying values, such as a line for a log.

It varies in turn. The effects make it anew if it outlives the region, and no guard looks at it
unless the program does.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any

from firstlight.interpreter.machine import Machine
from firstlight.interpreter.native.faults import relay
from firstlight.interpreter.state.records import Write
from firstlight.interpreter.state.scalars import own_copy

# Whether these succeed depends on the value, and effects must not fail.
_CHARACTER = re.compile(r"(^|[%:])[^a-zA-Z%]*c($|[^a-zA-Z])|[%:][^a-zA-Z%]*[*{]")
_WHOLE_NUMBER = re.compile(r"%[^a-zA-Z%]*[diu]")


def joined(separator: str, *parts: str) -> str:
    return separator.join(parts)


def compose(vm: Machine, function: Callable[..., Any], *operands: Any) -> Any:
    """Make text by a pure function that takes any value of its operands' types."""
    try:
        text = relay(function, *operands)
    except Exception:
        vm.numbers.specialize(operands)
        raise
    if vm.numbers.varying and vm.numbers.holds(operands):
        copy = own_copy(text) if type(text) is str else None
        if copy is not None:
            vm.ledger.makers[id(copy)] = Write(function, operands)
            return vm.numbers.adopt(copy)
        vm.numbers.specialize(operands)
    return text


def guard_format(vm: Machine, template: str, values: tuple[Any, ...]) -> None:
    """Make sure that a format takes all the values that later calls may bring."""
    if _CHARACTER.search(vm.numbers.specialize(template)):
        vm.numbers.specialize(values)
    elif _WHOLE_NUMBER.search(template):
        for value in values:
            if type(value) is float:
                vm.numbers.apply(math.isfinite, value)
