"""Notices where a call could see an old object being freed.

The ledger keeps old objects alive through a capture, and the guards do through a replay. Eager
frees one with its last reference, which a finalizer or a weak reference can observe. Such a step
is a graph break, so that it runs natively while firstlight does not hold the object.
"""

from __future__ import annotations

import collections
import gc
import sys
import types
import weakref
from collections.abc import Hashable
from typing import Any

from firstlight.diagnostics import Reason
from firstlight.interpreter.frame import chain_of
from firstlight.interpreter.machine import Machine
from firstlight.interpreter.native.tracebacks import is_own_code
from firstlight.interpreter.state.ledger import CONTAINERS, elements
from firstlight.interpreter.state.records import Expect, Lvalue, Read, Slot
from firstlight.interpreter.state.values import describe, is_constant, is_installed

_MAX_SEARCHED = 256  # At most this many objects inside a dropped one are searched.
# `_freed_with` sees this count for an object with one owner, as it adds three itself.
_SOLE_REFERENCE = 4
_ONLY_ADD = {"append", "add", "extend", "update", "insert", "__iadd__", "__ior__", "move_to_end"}
_SHARED_TYPES = (types.ModuleType, types.FunctionType)  # These reach everything.


class Lifetimes:
    def __init__(self, vm: Machine) -> None:
        self.is_resumed = False  # After a graph break, only the frames hold the arguments.
        self._vm = vm
        self._has_dropped = False
        self._changed: dict[Slot, set[Hashable] | None] = {}  # None stands for any key.
        self._searched: set[Slot] = set()
        self._held: set[Slot] = set()
        self._reads_seen = 0

    def before_overwrite(self, part: Lvalue, is_known: bool) -> None:
        """``is_known`` says that guards cover what this part of an old object holds."""
        value = part.peek()
        if not (is_known and is_constant(value)):
            self.before_drop(part.owner, part.key, [value])
        if not is_known and type(part.owner) is dict and type(part.key) is str:
            self._vm.ledger.read(holds_finalizer, part.owner, part.key)

    def before_change(self, container: Any, method: str) -> None:
        """Check all the elements before the first change that may drop any of them."""
        kind = type(container)
        # Adding to a deque with a maxlen drops elements too.
        may_drop = method not in _ONLY_ADD or issubclass(kind, collections.deque)
        slot = self._vm.ledger.slot_of(container)
        if slot and slot not in self._searched and may_drop and issubclass(kind, CONTAINERS):
            self._searched.add(slot)
            values = dict.values(container) if issubclass(type(container), dict) else ()
            self.before_drop(container, None, [*elements(container), *values])

    def before_dereference(self, referent: Any) -> None:
        vm = self._vm
        is_in_doubt = (self._has_dropped or self.is_resumed) and vm.ledger.is_old(referent)
        if is_in_doubt and not self._is_held(referent):
            detail = "a weak reference leads to an object that the call may have freed"
            vm.break_or_refuse(Reason.ESCAPING_OBJECT, detail)

    def before_watching(self, referent: Any, callback: Any) -> None:
        if not self._vm.ledger.is_old(referent) and _is_the_programs(callback):
            self._vm.breaker = None  # A region would keep the object alive until it ends.

    def before_drop(self, owner: Any, key: Hashable, values: list[Any]) -> None:
        vm, slot = self._vm, self._vm.ledger.slot_of(owner)
        assert slot is not None
        keys = self._changed.setdefault(slot, set())
        if keys is not None and type(key) is str:
            keys.add(key)
        else:
            self._changed[slot] = None
        self._has_dropped, self._held, self._reads_seen = True, set(), 0
        for value in self._freed_with(values):
            is_own_generator = type(value) is types.GeneratorType and value in vm.generators
            if is_own_generator or not _has_finalizer(value):
                continue
            if type(value) is types.GeneratorType and vm.breaker and vm.breaker.may_drop(value):
                continue
            if id(value) in map(id, self._variables()):
                if not _is_the_programs(getattr(type(value), "__del__", None)):
                    continue
                vm.breaker = None  # It dies with a variable, and no region ends there.
            elif self._is_held(value):
                continue
            detail = f"{describe(value)} that the call drops runs code when it is freed"
            vm.break_or_refuse(Reason.ESCAPING_OBJECT, detail)
            return

    def _freed_with(self, values: list[Any]) -> list[Any]:
        """List these values and what only they may hold."""
        found = [value for value in values if not is_constant(value)]
        seen = set(map(id, found))
        for value in found:
            is_searched = len(found) < _MAX_SEARCHED and type(value) not in _SHARED_TYPES
            for part in gc.get_referents(value)[:_MAX_SEARCHED] if is_searched else ():
                # The ledger inflates the reference count of an old object.
                is_own = sys.getrefcount(part) <= _SOLE_REFERENCE or self._vm.ledger.is_old(part)
                if is_own and id(part) not in seen and not is_constant(part):
                    seen.add(id(part))
                    found.append(part)
        return found

    def _variables(self) -> list[Any]:
        frames = chain_of(self._vm.frame)
        return [x for frame in frames for x in (frame.globals, *frame.peek_locals(), *frame.stack)]

    def _is_held(self, value: Any) -> bool:
        """Whether guarded references that the call has not changed lead to the object."""
        ledger = self._vm.ledger
        slot = ledger.slot_of(value)
        if self.is_resumed or not self._reads_seen:
            starts = map(ledger.slot_of, self._variables()) if self.is_resumed else ledger.roots
            self._held, self._reads_seen = {*filter(None, starts), *ledger.constants}, 0
        for read in ledger.reads[self._reads_seen :]:
            if read.expect is not Expect.CONSTANT and self._still_holds(read):
                self._held.add(read.expected)
        self._reads_seen = len(ledger.reads)
        return slot in self._held or id(value) in map(id, self._variables())

    def _still_holds(self, read: Read) -> bool:
        owner: Any = read.operands[0] if read.operands else None
        is_held = type(owner) is Slot and owner in self._held
        if not is_held or issubclass(owner.kind, weakref.ref):
            return False
        if owner not in self._changed:
            return True
        keys = self._changed[owner]
        return keys is not None and read.function is dict.get and read.operands[1] not in keys


def holds_finalizer(namespace: dict[str, Any], name: str) -> bool:
    return _has_finalizer(namespace.get(name))


def _has_finalizer(value: Any) -> bool:
    """Whether freeing the object runs Python."""
    kind = type(value)
    if kind is types.GeneratorType:
        return value.gi_suspended
    if type(getattr(kind, "__del__", None)) is types.FunctionType:
        return True
    if not weakref.getweakrefcount(value) or is_constant(value):
        return False
    references = [x for x in weakref.getweakrefs(value) if issubclass(type(x), weakref.ref)]
    callbacks = filter(None, [reference.__callback__ for reference in references])
    return any(type(x) is not types.FunctionType or not is_own_code(x.__code__) for x in callbacks)


def _is_the_programs(finalizer: Any) -> bool:
    if type(finalizer) is types.FunctionType:
        return not is_installed(finalizer.__code__)
    return type(finalizer) in (weakref.finalize, types.MethodType, types.BuiltinMethodType)
