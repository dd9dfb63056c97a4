"""Says why a guard fails, without quoting the program's data."""

from __future__ import annotations

import functools
import operator
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from firstlight.diagnostics import Location
from firstlight.interpreter.native.signals import reraise_if_asynchronous
from firstlight.interpreter.state.records import Expect, Read, Slot
from firstlight.interpreter.state.values import MISSING, describe, instance_of
from firstlight.trees import is_number_type, same_value

_MAX_NAMED_READS = 64  # The reads of a number form a DAG, whose text can be exponential.
_MAX_SPELLED_INDEX = 9
_MAX_SHOWN_INTEGER = 1 << 64
_TABLES = (".__dict__", "._modules", "._parameters", "._buffers")  # Their keys read as attributes.
_SLOTS = (types.MemberDescriptorType, types.GetSetDescriptorType)
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}

# Among the names of arguments, these mark a table of global variables, a variable's cell, and a
# value that is in no variable.
GLOBALS, CELL, UNNAMED = "<globals>", "<cell> ", "<a value"


class Names(NamedTuple):
    """What the user's code calls the callable and each of its positional arguments."""

    callable: str
    arguments: Sequence[str]


class GuardMessages:
    """Names values as the user's code does. A key is quoted only if it appears in the code."""

    def __init__(
        self,
        roots: Mapping[Slot, str],
        sources: Iterable[types.CodeType],
        lines: Mapping[int, Location] | None = None,  # where each read was used, by its id
    ) -> None:
        self.shows_numbers = True  # It turns false once a number may have come from a tensor.
        self.names: Names | None = None
        self.location: Location | None = None  # where the last failure's value was used
        self._roots = roots
        self._sources = list(sources)
        self._lines = {} if lines is None else lines
        self.reads: Iterable[Read] = ()

    def first_failure(self, reads: Iterable[Read], found: dict[Slot, Any]) -> str:
        """``found`` holds the objects of the roots and the constants."""
        for read in reads:
            self.location = self._lines.get(id(read))
            try:
                value = read.function(*[found[x] if type(x) is Slot else x for x in read.operands])
            except Exception as error:
                reraise_if_asynchronous(error)
                value = MISSING
            if read.expect is Expect.FIRST_SIGHT:
                found[read.expected] = value
                if type(value) is not read.expected.kind:
                    return self._change(read, value, instance_of(read.expected.kind))
            elif read.expect is Expect.ALIAS:
                if value is not found[read.expected]:
                    return f"{self._path(read, _budget())} is no longer {self.name(read.expected)}"
            elif not same_value(value, read.expected):
                return self._change(read, value, self._value(read, read.expected))
        self.location = None
        return "two objects that were different are now one, or the reverse"

    def name(self, slot: Slot, budget: Iterator[int] | None = None) -> str:
        """Write the reads that lead to an old object as Python."""
        if slot in self._roots:
            name = self._roots[slot]
            return self.names.callable if self.names and name == "self" else name
        if slot.origin is None:
            return "<class>.__dict__"
        return self._path(slot.origin, budget or _budget())

    def _change(self, read: Read, value: Any, was: str) -> str:
        place, now = self._path(read, _budget()), self._value(read, value)
        is_item = len(read.operands) > 1 and type(read.operands[1]) is int
        if is_item and repr(MISSING) in (now, was):
            return f"{self._operand(read.operands[0], _budget())} has another length"
        if place == "tuple(kwargs)":
            return "the call has other keyword arguments"
        if read.function is tuple and _is_a(read.operands[0], dict):
            return f"{self._operand(read.operands[0], _budget())} has other keys"
        place = "the number of arguments" if place == "len(args)" else place
        if now == was:
            return f"{place} is another {type(value).__name__}"
        return f"{place} is {now}, was {was}"

    def _value(self, read: Read, value: Any) -> str:
        is_size = getattr(read.function, "__name__", None) in ("len", "__len__")
        return repr(value) if is_size and type(value) is int else self._constant(value)

    def _constant(self, value: Any) -> str:
        kind = type(value)
        is_short = kind is float or (kind is int and abs(value) < _MAX_SHOWN_INTEGER)
        return repr(value) if is_short and self.shows_numbers else describe(value)

    def _path(self, read: Read, budget: Iterator[int]) -> str:
        if next(budget, None) is None:
            return "..."
        function, operands = getattr(read.function, "__name__", "call"), read.operands
        if read.function in (operator.pos, str):  # These guard a specialized value.
            return self._operand(operands[0], budget)
        if any(map(_is_computed_number, operands)) and _is_arithmetic(read):
            return f"{function}(a number computed from {self.name(_source_of(read), budget)})"
        names = [self._operand(operand, budget) for operand in operands[:1]]
        is_attribute = not operands or not _is_a(operands[0], (dict, set)) or _is_table(names[0])
        names += [self._operand(operand, budget, is_attribute) for operand in operands[1:]]
        if function == "__get__" and type(slot := getattr(read.function, "__self__", 0)) in _SLOTS:
            return f"{names[0]}.{getattr(slot, '__name__', '')}"
        if function == "cell_contents":
            return self._variable_in(operands[0], names[0])
        if function in ("getattr", "__getattribute__"):
            return f"{names[0]}.{operands[1]}"
        if function in ("get", "__getitem__") and len(names) > 1:
            return self._item(read, *names[:2])
        if function in _COMPARISONS and len(names) == 2:
            return f"{names[0]} {_COMPARISONS[function]} {names[1]}"
        if function in ("len", "__len__") and len(names) == 1:
            return f"len({self._unlisted(operands[0], names[0])})"
        if function.startswith("_") and not function.endswith("__") and names:
            return names[0]  # This is a helper of ours, which means nothing to the user.
        return f"{function}({', '.join(names)})"

    def _item(self, read: Read, owner: str, shown_key: str) -> str:
        container, key = read.operands[:2]
        root = self._roots.get(container) if self.names and type(container) is Slot else None
        if root == "args" and self.names and key in range(len(self.names.arguments)):
            is_loop = type(read.expected) is Slot and hasattr(read.expected.kind, "__next__")
            return self.names.arguments[key].replace(UNNAMED, "<the loop" if is_loop else UNNAMED)
        if read.function is tuple.__getitem__ and type(key) is int:
            return f"{self._unlisted(container, owner)}[{key}]"  # This index reveals no data.
        if type(key) is int and key in self._words:
            return f"{owner}[{key}]"
        if owner.endswith("._modules") and type(key) is str and key.isdecimal() and len(key) <= 3:
            return f"{owner.removesuffix('._modules')}[{key}]"
        if not self._is_in_the_code(key, _is_table(owner)):
            return f"{owner}[{shown_key}]"
        if root == "kwargs" or owner.endswith((GLOBALS, ".__globals__")):
            return key
        if owner.endswith(_TABLES):
            owner = owner.rpartition(".")[0]
            return f"{owner}[{key}]" if key.isdecimal() else f"{owner}.{key}"
        return f"{owner}[{shown_key}]"

    def _unlisted(self, operand: Any, path: str) -> str:
        """The guards read a whole list as a tuple, which the user's code does not."""
        origin = operand.origin if type(operand) is Slot and self.names else None
        return path[len("tuple(") : -1] if origin and origin.function is tuple else path

    def _variable_in(self, cell: Any, path: str) -> str:
        """Name the variable that a cell holds."""
        if path.startswith(CELL):
            return path.removeprefix(CELL)
        item = cell.origin if type(cell) is Slot else None
        closure = getattr(item.operands[0], "origin", None) if item else None
        if item and closure and closure.operands[1:] == ("__closure__",):
            for read in self.reads:
                if read.function is getattr and read.operands == (closure.operands[0], "__code__"):
                    return read.expected.co_freevars[item.operands[1]]
        return f"{path}.cell_contents"

    def _operand(self, operand: Any, budget: Iterator[int], is_attribute: bool = False) -> str:
        if type(operand) is Slot:
            return self.name(operand, budget)
        is_shown = self._is_in_the_code(operand, is_attribute)
        return repr(operand) if is_shown else self._constant(operand)

    def _is_in_the_code(self, key: Any, is_attribute: bool) -> bool:
        """A special attribute and a submodule's number need not be spelled out. A key must."""
        if type(key) is not str:
            return False
        is_special = key.startswith("__") and key.endswith("__") and key.isidentifier()
        is_index = self.shows_numbers and key.isdecimal() and len(key) <= 3
        return (is_attribute and (is_special or is_index)) or key in self._words

    @functools.cached_property
    def _words(self) -> set[str | int]:
        return {
            word
            for code in self._sources
            for word in (*code.co_names, *code.co_varnames, *code.co_cellvars, *code.co_consts)
            if type(word) is str or (type(word) is int and -2 <= word <= _MAX_SPELLED_INDEX)
        }


def _budget() -> Iterator[int]:
    return iter(range(_MAX_NAMED_READS))


def _is_a(operand: Any, kinds: Any) -> bool:
    return type(operand) is Slot and issubclass(operand.kind, kinds)


def _is_table(name: str) -> bool:
    return name.endswith((*_TABLES, GLOBALS, ".__globals__"))


def _is_arithmetic(read: Read) -> bool:
    kinds = [operand.kind for operand in read.operands if type(operand) is Slot]
    return bool(kinds) and all(map(is_number_type, kinds))


def _is_computed_number(operand: Any) -> bool:
    return type(operand) is Slot and operand.origin is not None and _is_arithmetic(operand.origin)


def _source_of(read: Read) -> Slot:
    """Find one of the numbers that a chain of arithmetic starts from."""
    while True:
        slot = next(operand for operand in read.operands if type(operand) is Slot)
        if slot.origin is None or not _is_arithmetic(slot.origin):
            return slot
        read = slot.origin
