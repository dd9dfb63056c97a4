"""Decoded code, and the frames that run it."""

from __future__ import annotations

import bisect
import enum
import inspect
import operator
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from firstlight.interpreter.state.ledger import Ledger, Unread
from firstlight.interpreter.state.values import MISSING, cell_contents

Instruction = tuple[Callable[..., Any], Any]
# A place gives each open frame's code, instruction and stack height, outermost first.
Place = tuple[tuple[types.CodeType, int, int], ...]


class Pause(enum.Enum):
    """Why a frame stops. The value that goes with it is on top of the stack."""

    RETURN = enum.auto()
    YIELD = enum.auto()
    YIELD_FROM = enum.auto()
    RERAISE = enum.auto()  # The exception's traceback has this frame already.
    BREAK = enum.auto()  # A graph break ends the region. It has no value.


class Handler(NamedTuple):
    """An entry of the exception table: where to jump, and the depth to cut the stack to."""

    target: int
    depth: int
    wants_position: bool


@dataclass
class Code:
    """A code object as instructions that are the same for every version of Python."""

    source: types.CodeType
    instructions: list[Instruction]
    offsets: list[int]  # They give each instruction's position in the bytecode.
    handlers: dict[int, Handler]  # The key is the instruction that raises.
    names: tuple[str, ...]  # Locals come first, then cells, then free variables.
    lines: Sequence[tuple[int, int, int | None]] = ()

    def line(self, index: int) -> int:
        if not self.lines:
            self.lines = list(self.source.co_lines())
        entry = bisect.bisect(self.lines, self.offsets[index], key=operator.itemgetter(0)) - 1
        return self.lines[entry][2] or self.source.co_firstlineno


class Frame:
    __slots__ = ("at", "builtins", "caller", "code", "globals", "locals", "snapshot", "stack")

    def __init__(
        self, code: Code, globals: dict[str, Any], builtins: dict[str, Any], locals: list[Any]
    ) -> None:
        self.code = code
        self.globals = globals
        self.builtins = builtins
        self.locals = locals  # An unbound one is MISSING. One from before a graph break is Unread.
        self.stack: list[Any] = []
        self.at = 0  # This instruction is running, or is about to.
        self.caller: Frame | None = None
        self.snapshot: dict[str, Any] | None = None  # `locals()` returns this dict.

    @property
    def line(self) -> int:
        return self.code.line(self.at)

    def load(self, index: int) -> Any:
        value = self.locals[index]
        if type(value) is Unread:
            value = self.locals[index] = value.read()
        return value

    def peek_locals(self) -> list[Any]:
        return [value.value if type(value) is Unread else value for value in self.locals]

    def restore(self, originals: dict[int, Any]) -> None:
        """Hold what eager's frame would: no Unread, and no copy, which ``is`` could tell apart."""
        self.locals[:] = [originals.get(id(value), value) for value in self.peek_locals()]
        self.stack[:] = [originals.get(id(value), value) for value in self.stack]
        for cell in self.locals:
            if type(cell) is types.CellType and id(held := cell_contents(cell)) in originals:
                cell.cell_contents = originals[id(held)]

    def variables(self) -> dict[str, Any]:
        """The bound variables, for a traceback. These reads are not guarded."""
        source, found = self.code.source, {}
        for name, value in zip(self.code.names, self.peek_locals(), strict=True):
            if type(value) is types.CellType and name in source.co_cellvars + source.co_freevars:
                value = cell_contents(value)
            if value is not MISSING:
                found[name] = value
        return found

    def pop_many(self, count: int) -> list[Any]:
        if not count:
            return []
        values = self.stack[-count:]
        del self.stack[-count:]
        return values


def chain_of(top: Frame | None) -> list[Frame]:
    frames = []
    while top is not None:
        frames.append(top)
        top = top.caller
    return frames[::-1]


def place_of(frames: Sequence[Frame]) -> Place:
    return tuple([(frame.code.source, frame.at, len(frame.stack)) for frame in frames])


def bind_arguments(
    ledger: Ledger, function: Any, code: Code, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> list[Any] | None:
    """The locals that a call starts with, or None if the arguments do not fit."""
    source = code.source
    positional = source.co_argcount
    named = end = positional + source.co_kwonlyargcount
    values = [*args[:positional]]
    values += [MISSING] * (len(code.names) - len(values))

    if source.co_flags & inspect.CO_VARARGS:
        values[end] = args[positional:]
        end += 1
    elif len(args) > positional:
        return None
    extra: dict[str, Any] | None = None
    if source.co_flags & inspect.CO_VARKEYWORDS:
        extra = values[end] = {}

    if kwargs:
        first = source.co_posonlyargcount
        keywords = code.names[first:named]
        for name, value in kwargs.items():
            if name in keywords:
                index = first + keywords.index(name)
                if values[index] is not MISSING:
                    return None
                values[index] = value
            elif extra is not None and isinstance(name, str):
                extra[name] = value
            else:
                return None

    for index in range(min(len(args), positional), named):
        if values[index] is MISSING:
            values[index] = _default(ledger, function, code, index)
            if values[index] is MISSING:
                return None

    if source.co_freevars:
        values[-len(source.co_freevars) :] = ledger.field(function, "__closure__")
    return values


def _default(ledger: Ledger, function: Any, code: Code, index: int) -> Any:
    from_end = code.source.co_argcount - index
    if from_end > 0:
        defaults = ledger.field(function, "__defaults__") or ()
        return defaults[-from_end] if from_end <= len(defaults) else MISSING
    by_name = ledger.field(function, "__kwdefaults__")
    return MISSING if by_name is None else ledger.item(by_name, code.names[index])
