"""Checks that a call's reads would give today what they gave when it was recorded."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from firstlight.interpreter.native.signals import reraise_if_asynchronous
from firstlight.interpreter.state.guard_messages import GuardMessages
from firstlight.interpreter.state.ledger import Ledger
from firstlight.interpreter.state.records import Expect, Read, Slot
from firstlight.interpreter.state.values import IDENTITY_TYPES, MISSING
from firstlight.pysource import FunctionWriter
from firstlight.trees import same_value

Column = Callable[[list[Any]], Sequence[Any]]
Step = Callable[[list[Any]], bool]


class Guards:
    """Evaluates reads as tables, so that thousands of them cost a few ``map`` calls.

    Reads that call one function at the same depth from the arguments form one step. The guards hold
    no user objects other than classes and constants, as each check finds the objects again.
    """

    def __init__(self, ledger: Ledger, roots: dict[Slot, str]) -> None:
        self.reads = ledger.reads
        self.messages = GuardMessages(roots, ledger.sources, ledger.lines)
        self.messages.reads = ledger.reads
        self._roots = roots
        self._exact = ledger.exact
        self._constants = ledger.constants
        self._start = list(ledger.constants.values())
        self._positions = {slot: i for i, slot in enumerate((*roots, *ledger.constants))}
        self._steps = [self._step(make, reads) for make, reads in _in_steps(ledger)]
        self.counters, self.overwritten = ledger.overwritten_reads()
        self.can_go_stale = bool(self.counters or self.overwritten)
        self._distinct = ledger.distinct_slots()
        self._pick_distinct = self.picker(self._distinct) if len(self._distinct) > 1 else None

    def __len__(self) -> int:
        return len(self.reads)

    def position(self, slot: Slot) -> int:
        """Return the index of the slot's object in the result of ``check``."""
        return self._positions[slot]

    def picker(self, slots: Sequence[Slot]) -> Column:
        positions = [self._positions[slot] for slot in slots]
        if len(positions) > 1:
            return operator.itemgetter(*positions)
        return operator.itemgetter(slice(positions[0], positions[0] + 1) if slots else slice(0))

    def check(self, *roots: Any) -> list[Any] | None:
        """Return the old objects of this call, or None if a guard fails."""
        found = [*roots, *self._start]
        try:
            for step in self._steps:
                if not step(found):
                    return None
        except Exception as error:
            reraise_if_asynchronous(error)
            return None  # For example, a list has shrunk below an index.
        if self._pick_distinct is not None:
            objects = self._pick_distinct(found)
            if len(set(map(id, objects))) != len(objects):
                return None
        return found

    def still_hold(self, reads: Sequence[Read], found: list[Any]) -> bool:
        """Whether these reads give what they gave when ``check`` returned ``found``."""
        positions = self._positions
        try:
            for function, operands, _, expected in reads:
                value = function(*[found[positions[x]] if type(x) is Slot else x for x in operands])
                was = found[positions[expected]] if type(expected) is Slot else expected
                if not (value is was if type(was) is list else same_value(value, was)):
                    return False
        except Exception as error:
            reraise_if_asynchronous(error)
            return False
        return True

    def generate_check(self) -> None:
        """Replace ``check`` with generated Python, which is slower to build and faster to run."""
        self.check = self._write_check()  # type: ignore[method-assign]

    def _write_check(self) -> Callable[..., list[Any] | None]:
        writer = FunctionWriter(same=same_value, reraise=reraise_if_asynchronous)
        positions = self._positions

        def name(value: Any) -> str:
            return f"s{positions[value]}" if type(value) is Slot else writer.bind(value)

        writer.objects |= {name(slot): value for slot, value in self._constants.items()}
        failures = list(dict.fromkeys([_failure(read, name, self._exact) for read in self.reads]))
        if len(self._distinct) > 1:
            ids = ", ".join([f"id({name(slot)})" for slot in self._distinct])
            failures.append(f"len({{{ids}}}) < {len(self._distinct)}")
        with writer.block("try:"):
            writer.add(*[f"if {failure}: return None" for failure in failures])
        with writer.block("except Exception as error:"):
            writer.add("reraise(error)", "return None")
        writer.add(f"return [{', '.join(map(name, positions))}]")
        return writer.source("guards", map(name, self._roots)).build()

    def given(self, *roots: Any) -> dict[Slot, Any]:
        """The objects from which the reads start."""
        return dict(zip(self._roots, roots, strict=True)) | self._constants

    def first_failure(self, *roots: Any) -> str:
        return self.messages.first_failure(self.reads, self.given(*roots))

    def name(self, slot: Slot) -> str:
        return self.messages.name(slot)

    def _step(self, make: Callable[..., Step], reads: list[Read]) -> Step:
        functions, operands, _, expected = zip(*reads, strict=True)
        columns = [self._column(column) for column in zip(*operands, strict=True)]
        function = functions[0]
        if not columns:
            function, columns = operator.call, [self._column(functions)]
        if make is _absent:
            return make(*columns[:2], self.picker(list({row[0]: None for row in operands})))
        if make is _aliases:
            return make(function, columns, self.picker(expected))
        if make is _finds:
            start = len(self._positions)
            self._positions.update(zip(expected, range(start, start + len(reads)), strict=True))
            return make(function, columns, [slot.kind for slot in expected])
        return make(function, columns, list(expected))

    def _column(self, operands: Sequence[Any]) -> Column:
        return self.picker(operands) if type(operands[0]) is Slot else lambda _: operands


def _in_steps(ledger: Ledger) -> list[tuple[Callable[..., Step], list[Read]]]:
    """Group similar reads, and put each group after those that find its operands."""
    steps: dict[Any, list[Read]] = {}
    first_sight, alias = Expect.FIRST_SIGHT, Expect.ALIAS
    for read in ledger.reads:
        function, operands, expect, expected = read
        # No read depends on one that finds no object, so those share a few last steps.
        depth = expected.depth if expect is first_sight else math.inf
        make = _finds if expect is first_sight else _aliases if expect is alias else _test(read)
        if id(expected) in ledger.exact:
            make = _identical
        key = (depth, make, function, *[type(operand) is Slot for operand in operands])
        if make is _absent and (origin := operands[0].origin) and origin.function is getattr:
            # Group by the class that owns the dict, as the dicts of some classes are all empty.
            key += (getattr(origin.operands[0], "kind", None),)
        steps.setdefault(key, []).append(read)
    return [(key[1], _distinct(steps[key])) for key in sorted(steps, key=operator.itemgetter(0))]


def _distinct(reads: list[Read]) -> list[Read]:
    """Drop repeats. The ledger notes a dict's item only once, and most reads are of those."""
    if reads[0].function is dict.get:
        return reads
    return list({(id(x.expected), *map(id, x.operands)): x for x in reads}.values())


def _test(read: Read) -> Callable[..., Step]:
    """Choose the cheapest test that a read gives the same constant."""
    expected, kind = read.expected, type(read.expected)
    if expected is MISSING and _is_plain_lookup(read):
        return _absent
    if expected is False and read.function is operator.truth:
        return _empty
    if kind is int or kind is str or (kind is float and abs(expected) > 0):
        return _equal
    return _alike


def _results(function: Any, columns: list[Column], found: list[Any]) -> Iterator[Any]:
    return map(function, *[column(found) for column in columns])


def _finds(function: Any, columns: list[Column], kinds: list[type]) -> Step:
    def step(found: list[Any]) -> bool:
        values = list(_results(function, columns, found))
        found += values
        return list(map(type, values)) == kinds

    return step


def _aliases(function: Any, columns: list[Column], known: Column) -> Step:
    return lambda found: all(map(operator.is_, _results(function, columns, found), known(found)))


def _absent(mappings: Column, keys: Column, distinct: Column) -> Step:
    """Skip the lookups if all the dicts are empty, as those of tensors usually are."""
    return lambda found: (
        not (any(distinct(found)) and any(map(operator.contains, mappings(found), keys(found))))
    )


def _empty(function: Any, columns: list[Column], expected: list[Any]) -> Step:
    return lambda found: not any(columns[0](found))


def _equal(function: Any, columns: list[Column], expected: list[Any]) -> Step:
    kinds = list(map(type, expected))

    def step(found: list[Any]) -> bool:
        values = list(_results(function, columns, found))
        return list(map(type, values)) == kinds and values == expected

    return step


def _identical(function: Any, columns: list[Column], expected: list[Any]) -> Step:
    return _aliases(function, columns, lambda _: expected)


def _alike(function: Any, columns: list[Column], expected: list[Any]) -> Step:
    return lambda found: same_value(list(_results(function, columns, found)), expected)


def _failure(read: Read, name: Callable[[Any], str], exact: dict[int, Any]) -> str:
    """Write an expression that is true if the guard fails."""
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
        return f"{names[0]}[{names[1]}]"  # A KeyError fails the guards too.
    return f"{name(function)}({', '.join(names)})"
