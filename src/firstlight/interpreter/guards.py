"""Checks that a call's reads would give today what they gave when it was recorded."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from firstlight.interpreter.ledger import Expect, Ledger, Read, Slot
from firstlight.interpreter.values import MISSING, describe, same_value

Column = Callable[[list[Any]], Sequence[Any]]


class Guards:
    """A read set as tables, so that thousands of reads cost a few ``map`` calls.

    Reads that are equally far from the arguments and call one function form one step. Nothing here
    refers to the user's objects but classes and constants: each check finds them anew.
    """

    def __init__(self, ledger: Ledger, roots: dict[Slot, str]) -> None:
        self._reads = ledger.reads
        self._roots = roots
        self._pinned = ledger.pinned
        self._start = list(ledger.pinned.values())
        self._positions = {slot: i for i, slot in enumerate((*roots, *ledger.pinned))}
        self._steps = [self._step(reads) for reads in _in_steps(ledger.reads)]
        self._distinct = ledger.distinct_slots()
        self._pick_distinct = self.picker(self._distinct) if len(self._distinct) > 1 else None

    def __len__(self) -> int:
        return len(self._reads)

    def position(self, slot: Slot) -> int:
        """Where ``check`` puts the slot's object."""
        return self._positions[slot]

    def picker(self, slots: Sequence[Slot]) -> Column:
        positions = [self._positions[slot] for slot in slots]
        if len(positions) > 1:
            return operator.itemgetter(*positions)
        return operator.itemgetter(slice(positions[0], positions[0] + 1) if slots else slice(0))

    def check(self, *roots: Any) -> list[Any] | None:
        """The old objects of this call, or None if a guard fails."""
        found = [*roots, *self._start]
        try:
            for function, columns, expect, expected in self._steps:
                values = list(map(function, *[column(found) for column in columns]))
                if expect is Expect.FIRST_SIGHT:
                    if list(map(type, values)) != expected:
                        return None
                    found += values
                elif expect is Expect.ALIAS:
                    if not all(map(operator.is_, values, expected(found))):
                        return None
                elif not same_value(values, expected):
                    return None
        except Exception:
            return None  # such as an index past the end of a list that has shrunk
        if self._pick_distinct is not None:
            objects = self._pick_distinct(found)
            if len(set(map(id, objects))) != len(objects):
                return None
        return found

    def first_failure(self, *roots: Any) -> str:
        """Say in words why ``check`` fails."""
        found = dict(zip(self._roots, roots, strict=True)) | self._pinned
        for read in self._reads:
            try:
                operands = [found[x] if type(x) is Slot else x for x in read.operands]
                value = read.function(*operands)
            except Exception:
                value = MISSING
            if read.expect is Expect.FIRST_SIGHT:
                found[read.expected] = value
                holds, was = type(value) is read.expected.kind, f"a {read.expected.kind.__name__}"
            elif read.expect is Expect.ALIAS:
                holds, was = value is found[read.expected], None
            else:
                holds, was = same_value(value, read.expected), None
            if not holds:
                if read.expect is Expect.ALIAS:
                    return f"{self._path(read)} is no longer {self.name(read.expected)}"
                return (
                    f"{self._path(read)} is {describe(value)}, was {was or describe(read.expected)}"
                )
        return "two objects that were different are now one"

    def name(self, slot: Slot) -> str:
        """The way to an old object, written as Python."""
        if slot in self._roots:
            return self._roots[slot]
        if slot in self._pinned:
            return "<class or module table>"
        first_sight = (r for r in self._reads if r.expect is Expect.FIRST_SIGHT)
        return self._path(next(read for read in first_sight if read.expected is slot))

    def _path(self, read: Read) -> str:
        names = [self.name(x) if type(x) is Slot else describe(x) for x in read.operands]
        function = getattr(read.function, "__name__", "call")
        if read.function is operator.pos:  # a number that was pinned
            return names[0]
        if function in ("getattr", "__getattribute__"):
            return f"{names[0]}.{read.operands[1]}"
        if function in ("get", "__getitem__"):
            owner, dot, _ = names[0].rpartition(".__dict__")
            if dot and not _:
                return f"{owner}.{read.operands[1]}"
            return f"{names[0]}[{names[1]}]"
        return f"{function}({', '.join(names)})"

    def _step(self, reads: list[Read]) -> tuple[Callable[..., Any], list[Column], Expect, Any]:
        first = reads[0]
        columns = [self._column(c) for c in zip(*(read.operands for read in reads), strict=True)]
        function = first.function
        if not columns:
            function, columns = operator.call, [self._column([first.function] * len(reads))]
        expected: Any = [read.expected for read in reads]
        if first.expect is Expect.ALIAS:
            expected = self.picker(expected)
        elif first.expect is Expect.FIRST_SIGHT:
            for slot in expected:
                self._positions[slot] = len(self._positions)
            expected = [slot.kind for slot in expected]
        return function, columns, first.expect, expected

    def _column(self, operands: Sequence[Any]) -> Column:
        return self.picker(operands) if type(operands[0]) is Slot else lambda _: operands


def _in_steps(reads: list[Read]) -> list[list[Read]]:
    """Group like reads, each after those that find its operands."""
    depths: dict[Slot, int] = {}
    steps: dict[Any, list[Read]] = {}
    last = len(reads) + 1
    for read in reads:
        slots = [type(operand) is Slot for operand in read.operands]
        if read.expect is Expect.FIRST_SIGHT:
            known = [depths.get(x, 0) for x in read.operands if type(x) is Slot]
            depth = depths[read.expected] = max(known, default=0) + 1
        else:
            depth = last  # nothing waits for these, so they share a few steps at the end
        steps.setdefault((depth, read.function, read.expect, *slots), []).append(read)
    return [steps[key] for key in sorted(steps, key=operator.itemgetter(0))]
