"""Writes guards as one straight-line Python function."""

from __future__ import annotations

import operator
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

from firstlight.interpreter.native.signals import reraise_if_asynchronous
from firstlight.interpreter.state.ledger import Expect, Read, Slot
from firstlight.interpreter.state.values import IDENTITY_TYPES, MISSING
from firstlight.trees import same_value


def straight_check(
    reads: Sequence[Read],
    positions: Mapping[Slot, int],
    roots: Sequence[Slot],
    pinned: Mapping[Slot, Any],
    distinct: Sequence[Slot],
    exact: Container[int],
) -> Callable[..., list[Any] | None]:
    """It takes the roots, and gives the object of each slot at its position, or None."""
    scope: dict[str, Any] = {f"s{positions[slot]}": value for slot, value in pinned.items()}
    scope |= {"same": same_value, "reraise_if_asynchronous": reraise_if_asynchronous}

    def name(value: Any) -> str:
        if type(value) is Slot:
            return f"s{positions[value]}"
        scope[key := f"c{id(value)}"] = value
        return key

    def failure(read: Read) -> str:
        call, expected = _call(read, name), read.expected
        if read.expect is Expect.FIRST_SIGHT:
            return f"type({name(expected)} := {call}) is not {name(expected.kind)}"
        if expected is MISSING and _is_plain_lookup(read):
            return f"{name(read.operands[1])} in {name(read.operands[0])}"
        if read.function is operator.truth and type(expected) is bool:
            return f"{'not ' * expected}{name(read.operands[0])}"
        kind = type(expected)
        is_unique = kind in IDENTITY_TYPES or kind is bool or isinstance(expected, type)
        if read.expect is Expect.ALIAS or is_unique or id(expected) in exact:
            return f"{call} is not {name(expected)}"
        return f"(x := {call}) is not {name(expected)} and not same(x, {name(expected)})"

    failures = list(dict.fromkeys(map(failure, reads)))
    if len(distinct) > 1:
        ids = ", ".join([f"id({name(slot)})" for slot in distinct])
        failures.append(f"len({{{ids}}}) < {len(distinct)}")
    lines = [f"def check({', '.join(map(name, roots))}):", " try:"]
    lines += [f"  if {condition}: return None" for condition in failures]
    lines += [" except Exception as error:", "  reraise_if_asynchronous(error)", "  return None"]
    lines.append(f" return [{', '.join(map(name, sorted(positions, key=positions.__getitem__)))}]")
    exec(compile("\n".join(lines), "<firstlight guards>", "exec"), scope)
    return scope.pop("check")


def _is_plain_lookup(read: Read) -> bool:
    return read.function is dict.get and getattr(read.operands[0], "kind", None) is dict


def _call(read: Read, name: Callable[[Any], str]) -> str:
    function, operands = read.function, read.operands
    names = list(map(name, operands))
    is_attribute = function is getattr and len(operands) == 2 and type(operands[1]) is str
    if is_attribute and operands[1].startswith("__") and operands[1].isidentifier():
        return f"{names[0]}.{operands[1]}"
    is_of_tuple = bool(operands) and getattr(operands[0], "kind", None) is tuple
    if function is tuple.__getitem__ and is_of_tuple:
        return f"{names[0]}[{names[1]}]"
    if function is tuple.__len__ and is_of_tuple:
        return f"len({names[0]})"
    if _is_plain_lookup(read) and operands[2:] == (MISSING,) and read.expected is not MISSING:
        return f"{names[0]}[{names[1]}]"  # a KeyError fails the guards too
    return f"{name(function)}({', '.join(names)})"
