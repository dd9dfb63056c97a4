"""The records of a ledger: slots for old objects, and reads and writes of them."""

from __future__ import annotations

import enum
import types
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from firstlight.interpreter.native.faults import relay
from firstlight.interpreter.state.updates import Update
from firstlight.interpreter.state.values import MISSING, describe


class Slot:
    """An old object, identified by the reads that lead to it and not by its address."""

    __slots__ = ("depth", "index", "kind", "origin", "path")

    def __init__(self, index: int, kind: type) -> None:
        self.index = index
        self.kind = kind
        self.origin: Read | None = None  # It is None for a root or a constant.
        self.depth = 0  # This many reads lead to it.
        self.path: Hashable = None  # The same reads give the same path in every capture.


class Expect(enum.Enum):
    CONSTANT = enum.auto()  # The result is this constant.
    FIRST_SIGHT = enum.auto()  # The result has this slot's type, and fills the slot.
    ALIAS = enum.auto()  # The result is the object in this slot.


class Read(NamedTuple):
    """A guard: ``function(*operands)`` must give what it gave. Operands are slots or constants."""

    function: Callable[..., Any]
    operands: tuple[Any, ...]
    expect: Expect
    expected: Any


@dataclass
class Write:
    """An effect: ``function(*args)``, to be called again on each replay."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    is_dropped: bool = False
    target: Lvalue | None = None
    update: Update | None = None


class Lvalue(NamedTuple):
    """An item or a field that can be assigned. ``reader`` is a C function and its arguments."""

    owner: Any
    key: Hashable
    reader: tuple[Any, ...]

    @classmethod
    def of(cls, owner: Any, key: Hashable, args: tuple[Any, ...]) -> Lvalue | None:
        """``args`` are the arguments of the call that assigns or deletes it."""
        if issubclass(type(owner), dict):
            return cls(owner, key, (dict.get, owner, key, MISSING))
        if type(owner) is list:
            return cls(owner, key, (list.__getitem__, owner, key))
        if type(args[0]) in (types.MemberDescriptorType, types.GetSetDescriptorType):
            return cls(owner, key, (type(args[0]).__get__, args[0], owner))
        return None

    def peek(self) -> Any:
        try:
            return relay(*self.reader)
        except (AttributeError, ValueError, IndexError):
            return MISSING  # The slot is unset, the cell empty or the list has shrunk.


def path_of(slot: Slot) -> Hashable:
    pending = [slot]
    while pending:
        last = pending[-1]
        operands = () if last.origin is None or last.path is not None else last.origin.operands
        unnamed = [x for x in operands if type(x) is Slot and x.path is None]
        pending += unnamed
        if not unnamed and pending.pop().path is None:
            parts = [x.path if type(x) is Slot else _label(x) for x in operands]
            last.path = hash((last.kind, *parts)) if last.origin else last.index
    return slot.path


def _label(constant: Any) -> Hashable:
    if type(constant) is tuple:
        return tuple(map(_label, constant))
    return constant if type(constant) in (int, str, bytes) else describe(constant)


def root_of(slot: Slot) -> Slot:
    """Find the slot at which the reads that lead to this one start."""
    while slot.origin and slot.origin.operands and type(slot.origin.operands[0]) is Slot:
        slot = slot.origin.operands[0]
    return slot
