"""Compares a call with a capture that rejects it, to tell whether such calls recur."""

from __future__ import annotations

import itertools
import types
import weakref
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch

from firstlight.interpreter.native.signals import reraise_if_asynchronous
from firstlight.interpreter.state.guards import Guards
from firstlight.interpreter.state.records import Expect, Read, Slot
from firstlight.interpreter.state.values import MISSING, is_constant
from firstlight.program.recording import Conditions
from firstlight.program.torch_state import TorchState
from firstlight.trees import same_value

_MAX_DIFFERENCES = 32
# A class that is made for each call soon gets the address of an earlier one, but not its number.
_class_numbers, _numbers = weakref.WeakKeyDictionary[type, int](), itertools.count()


class Redefinition(NamedTuple):
    """Two classes, or the code of two functions, that have one name."""

    old: Any
    new: Any

    @property
    def has_new_code(self) -> bool:
        """A class statement that merely runs again makes its methods from the same code."""
        return type(self.new) is types.CodeType or bool(_methods(self.new) - _methods(self.old))


class Miss(NamedTuple):
    signature: int  # equal for calls that differ from the capture in the same way
    redefinition: Redefinition | None
    is_in_state: bool  # whether a model or a global differs, and not just the arguments


def compare(conditions: Conditions, state: TorchState, roots: tuple[Any, ...]) -> Miss:
    guards = conditions.guards
    found = guards.given(*roots)
    arguments = list(found)[1:3]
    failures = list(itertools.islice(differences(guards, found), _MAX_DIFFERENCES))
    # Each capture of a chain of comparisons fails at other ones, so a string stands for them all.
    kinds = [_strings_in(guards.reads[i], found) or (i, _token(now)) for i, _, now in failures]
    parts: list[Hashable] = list(dict.fromkeys(kinds))
    if not parts or state != conditions.state:
        parts.append(conditions.mismatch(state, *roots)[1]())
    redefinitions = (Redefinition(was, now) for _, was, now in failures if _redefines(now, was))
    is_in_state = any(_reads_state(guards.reads[index], arguments) for index, _, _ in failures)
    return Miss(hash(tuple(parts)), next(redefinitions, None), is_in_state)


def differences(guards: Guards, found: dict[Slot, Any]) -> Iterator[tuple[int, Any, Any]]:
    """Yield the index of each read that fails, what it expects and what it finds.

    ``found`` starts as ``guards.given``, and gets each object that is found.
    """
    alias, constant = Expect.ALIAS, Expect.CONSTANT
    for index, (function, operands, expect, expected) in enumerate(guards.reads):
        try:
            arguments = [found[x] if type(x) is Slot else x for x in operands]
        except KeyError:
            continue  # It reads from an object of another type, which has been reported.
        try:
            value = function(*arguments)
        except Exception as error:
            reraise_if_asynchronous(error)
            value = MISSING
        if expect is alias:
            if value is not found.get(expected, value):
                yield index, MISSING, type(value)
        elif expect is constant:
            if value is not expected and not same_value(value, expected):
                yield index, expected, value
                if function is type:
                    found.pop(operands[0], None)
        elif type(value) is expected.kind:
            found[expected] = value
        else:
            yield index, expected.kind, value if is_constant(value) else type(value)


def _strings_in(read: Read, found: dict[Slot, Any]) -> tuple[str, ...]:
    return tuple([found[x] for x in read.operands if type(x) is Slot and x.kind is str])


def _reads_state(read: Read | None, arguments: list[Slot]) -> bool:
    while read and (owner := next((x for x in read.operands if type(x) is Slot), None)):
        if issubclass(owner.kind, torch.nn.Module):
            return True
        if owner in arguments:
            return False
        read = owner.origin
    return True


def _token(value: Any) -> Hashable:
    """Stand in for a value, without keeping it."""
    if type(value) is tuple and is_constant(value):
        return tuple(map(_token, value))
    value = value if is_constant(value) else type(value)
    try:
        is_class = issubclass(type(value), type)
        return _class_numbers.setdefault(value, next(_numbers)) if is_class else hash(value)
    except TypeError:  # a slice, or a class whose metaclass defines equality
        return repr(value) if type(value) is slice else id(value)


def _methods(cls: type) -> set[int]:
    """The ids of the code that is written in the class statement."""
    codes = [x.__code__ for x in vars(cls).values() if type(x) is types.FunctionType]
    return {id(code) for code in codes if code.co_qualname.startswith(cls.__qualname__)}


def _redefines(new: Any, old: Any) -> bool:
    if type(new) is types.CodeType and type(old) is types.CodeType:
        # Two lambdas or local functions of one file share a name and yet are both in use.
        is_other_line = new.co_firstlineno != old.co_firstlineno
        are_siblings = "<" in new.co_qualname and new.co_filename == old.co_filename
        return new.co_qualname == old.co_qualname and not (are_siblings and is_other_line)
    if issubclass(type(new), type) and issubclass(type(old), type):
        return type.__repr__(new) == type.__repr__(old)
    return False
