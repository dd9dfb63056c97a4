"""Records the reads and writes of one call.

An object is *old* if it existed before the call. The interpreter reaches old objects only through
this ledger, which gives each a slot and notes the read that found it. All other objects are *new*,
and need no guards or effects. An object's items and fields are its *parts*.
"""

from __future__ import annotations

import collections
import functools
import gc
import operator
import threading
import types
import weakref
from collections.abc import Callable, Container, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from firstlight.diagnostics import Location
from firstlight.interpreter.native.faults import raises_for_program, relay
from firstlight.interpreter.state.copies import Copies, is_copyable
from firstlight.interpreter.state.records import Expect, Lvalue, Read, Slot, Write, path_of
from firstlight.interpreter.state.scalars import Numbers
from firstlight.interpreter.state.shared import SharedContainers
from firstlight.interpreter.state.updates import Update, apply_update, compare_and_swap
from firstlight.interpreter.state.values import (
    EQUAL_WHEN_ALIKE,
    IDENTITY_TYPES,
    MISSING,
    SCALAR_TYPES,
    is_constant,
)
from firstlight.trees import same_value

CONTAINERS = (collections.OrderedDict, dict, list, set, frozenset, collections.deque)
EXACT_CONTAINERS = frozenset((*CONTAINERS, collections.defaultdict))
_NUMBERS = {int, float}
# Most items of dicts have these types, which spares them a slower test.
_NEVER_COPIED = {*EXACT_CONTAINERS, *IDENTITY_TYPES, bool, type, types.FunctionType} - {frozenset}


class _Contents:
    """What the call has read from and written to one old object."""

    __slots__ = (
        "growth",
        "is_whole",
        "original",
        "read",
        "slot",
        "value",
        "varying",
        "written",
    )

    def __init__(self, value: Any, slot: Slot) -> None:
        self.value = value  # Holding it keeps its id from being reused.
        self.slot = slot
        self.read: dict[Hashable, Any] = {}  # These are the values on entry.
        self.written: dict[Hashable, Write | None] = {}  # A later store amends a Write.
        self.original: tuple[Any, ...] | None = None  # These are the elements before any write.
        self.is_whole = False
        self.growth: int | None = 0  # It counts appends, until an element may have moved.
        self.varying: dict[Hashable, Any] = {}  # The program holds these copies.


_CONSTANT, _FIRST_SIGHT, _ALIAS = Expect
# These name parts that have no key.
_SIZE, _TRUTH, _ALL, _ANY_KEY, _LOOSE_KEY = (object() for _ in range(5))


@dataclass(frozen=True)
class VaryingKey:
    """Names the part of a container that was read at a varying key."""

    key_id: int


class Unread:
    """Stands for a variable of a resumed frame. It has no guard until the region loads it."""

    __slots__ = ("_index", "_ledger", "_values")

    def __init__(self, ledger: Ledger, values: tuple[Any, ...], index: int) -> None:
        self._ledger, self._values, self._index = ledger, values, index
        ledger.makers[id(self)] = Write(tuple.__getitem__, (values, index))
        ledger.numbers.originals[id(self)] = self.value

    @property
    def value(self) -> Any:
        return self._values[self._index]

    def read(self) -> Any:
        return self._ledger.variable(self._values, self._index, tuple.__getitem__, self._index)


class Ledger:
    def __init__(
        self,
        on_first_sight: Callable[[Any, Slot], None],
        on_unguardable: Callable[[Any], None],
        on_change: Callable[[Any, Lvalue | None], None],
    ) -> None:
        """``on_unguardable`` gets an operand that no guard can find, and must close the ledger."""
        self.roots: list[Slot] = []
        self.slots: list[Slot] = []
        self.constants: dict[Slot, Any] = {}  # Every call has these very objects.
        self.exact: dict[int, Any] = {}  # Guards compare these constants by identity.
        self.reads: list[Read] = []
        self.lines: dict[int, Location] = {}  # By a read's id, this is where its value was used.
        self.locate: Callable[[bool], Location | None] = lambda is_varying: None
        self.writes: list[Write] = []
        self.cache_hits: list[Write] = []  # These effects count the hits of caches.
        # By a new set's id, this lists the ids of its keys in the order of insertion.
        self.insertions: dict[int, list[int]] = {}
        self.makers: dict[int, Write] = {}  # Effects remake the object of each id by its call.
        self.borrowed: set[int] = set()  # These ids are of a cache's objects, which count as new.
        self.sources: list[types.CodeType] = []  # This code has been interpreted.
        self.is_open = True
        self.numbers = Numbers(self, self.makers)
        self.copies = Copies(self.numbers, self.is_old)
        self.shared = SharedContainers(self.is_old)
        self.actions = 0  # This counts visible actions, which must not be repeated.
        self._on_first_sight = on_first_sight
        self._on_unguardable = on_unguardable
        self._on_change = on_change
        self._olds: dict[int, _Contents] = {}
        self._arguments: tuple[Any, ...] = ()
        self._pending_tuples: list[tuple[tuple[Any, ...], Iterator[int]]] = []
        self._unseen: dict[int, list[tuple[Any, ...]]] = {}  # by the id of the list that got them
        # By its id, each dict that was stored into at varying keys, and those keys.
        self._loose: dict[int, tuple[dict[Any, Any], list[Any]]] = {}
        self._compared: set[Slot] = set()
        self._written_keys: dict[type, set[Hashable]] = collections.defaultdict(set)
        self._class_dicts: dict[int, tuple[dict[str, Any], type]] = {}

    def close(self) -> None:
        """Stop recording. From now on every object counts as new."""
        self.is_open = False
        self.store_originals()
        self.copies.close()
        self.numbers.varying.clear()
        self._olds.clear()
        self._arguments = ()
        self._unseen.clear()
        self._loose.clear()
        self._written_keys.clear()
        self.cache_hits.clear()
        self.insertions.clear()
        self.shared.clear()

    def store_originals(self) -> None:
        """Replace each copy that the call has assigned to a part of an old object."""
        originals = self.numbers.originals
        for write in self.writes if originals else ():
            if write.target is not None and id(held := write.target.peek()) in originals:
                write.function(*write.args[:-1], originals[id(held)])

    def slot_of(self, value: Any) -> Slot | None:
        contents = self._olds.get(id(value))
        return None if contents is None else contents.slot

    def is_old(self, value: Any) -> bool:
        return id(value) in self._olds

    def can_name(self, value: Any) -> bool:
        """Whether a guard can find this value or make an equal one."""
        if type(value) is tuple and not self.is_old(value):
            return all(map(self.can_name, value))
        if type(value) is weakref.ref and not self.is_old(value):
            return self.can_name(value())
        return self.is_old(value) or is_constant(value)

    def can_find(self, value: Any) -> bool:
        """Whether a guard can have this very object, as each call does."""
        return self.is_old(value) or (is_constant(value) and not self.numbers.holds(value))

    def add_root(self, value: Any) -> Slot:
        """Give a slot to an object that each call supplies itself."""
        slot = self._new_slot(value)
        self.roots.append(slot)
        self.read(type, value)
        self._guard_immutable_parts(value, slot)
        return slot

    def add_arguments(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], unread: Container[int] = ()
    ) -> tuple[Slot, Slot, tuple[Any, ...], dict[str, Any]]:
        """Make roots for the arguments. Return them, and the arguments to give the program."""
        slots = self._new_slot(args), self._new_slot(kwargs)
        self.roots += slots
        self.read(tuple.__len__, args)
        given = [
            Unread(self, args, i) if i in unread else self.variable(args, i, tuple.__getitem__, i)
            for i in range(len(args))
        ]
        self._arguments = tuple(given)  # Holding them keeps their ids from being reused.
        self.read(tuple, kwargs)
        return *slots, self._arguments, {name: self.item(kwargs, name) for name in kwargs}

    def add_constant(self, value: Any) -> None:
        if self.is_open and not self.is_old(value):
            slot = self._new_slot(value)
            self.constants[slot], slot.path = value, id(value)

    def class_dict(self, cls: type) -> dict[str, Any]:
        if id(cls) not in self._class_dicts:
            self._class_dicts[id(cls)] = proxied(vars(type)["__dict__"].__get__(cls)), cls
            self.add_constant(self._class_dicts[id(cls)][0])
        return self._class_dicts[id(cls)][0]

    # Reads

    def read(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Call a function of old objects, and guard its result."""
        value = relay(function, *operands)
        self.expect(value, function, *operands)
        return value

    def expect(self, value: Any, function: Callable[..., Any], *operands: Any) -> None:
        """Note that on entry ``function(*operands)`` would have given ``value``."""
        if not self.is_open:
            return
        sources = tuple(map(self._operand, operands))
        if self.is_open:
            self._note(value, function, sources)

    def _note(self, value: Any, function: Callable[..., Any], sources: tuple[Any, ...]) -> None:
        known = self._olds.get(id(value))
        if known is not None:
            self.reads.append(Read(function, sources, _ALIAS, known.slot))
        elif id(value) in self.numbers.originals:
            slot = self._find(self._new_slot(value), function, sources)
            if issubclass(type(value), (tuple, slice)) and id(value) not in self.copies.sealed:
                self._guard_immutable_parts(value, slot)
            else:
                self.numbers.adopt(value)
        elif type(value) in EQUAL_WHEN_ALIKE and is_constant(value):
            self._pin(Read(function, sources, _CONSTANT, value), is_varying=False)
        elif is_constant(value):
            self.reads.append(Read(function, sources, _CONSTANT, value))
        else:
            self._guard_immutable_parts(value, self._find(self._new_slot(value), function, sources))

    def _find(self, slot: Slot, function: Callable[..., Any], sources: tuple[Any, ...]) -> Slot:
        """Note the read that fills a slot."""
        for source in sources:
            if type(source) is Slot and source.depth > slot.depth:
                slot.depth = source.depth
        slot.depth += 1
        slot.origin = Read(function, sources, _FIRST_SIGHT, slot)
        self.reads.append(slot.origin)
        return slot

    def derive(self, number: Any, function: Callable[..., Any], *operands: Any) -> None:
        """Give a slot to a number that guards compute on each call."""
        self._find(self._new_slot(number), function, tuple(map(self._operand, operands)))

    def require(self, value: Any, function: Callable[..., Any], *operands: Any) -> None:
        """Guard that a function of varying numbers keeps its present result."""
        sources = tuple(map(self._operand, operands))
        self._pin(Read(function, sources, _CONSTANT, value), is_varying=True)

    def _pin(self, read: Read, is_varying: bool) -> None:
        if (line := self.locate(is_varying)) is not None:
            self.lines[id(read)] = line
        self.reads.append(read)

    def variable(self, owner: Any, key: Hashable, function: Callable[..., Any], *args: Any) -> Any:
        """Like ``location``, but a value that differed in an earlier capture will vary."""
        contents = self._olds.get(id(owner))
        if contents is None:
            return self.location(owner, key, function, *args)
        return self._variable(contents, key, relay(function, owner, *args), function, args)

    def _variable(
        self, contents: _Contents, key: Hashable, value: Any, function: Any, args: tuple[Any, ...]
    ) -> Any:
        write = contents.written.get(key)
        if write is not None and type(value) in _NUMBERS and threading.active_count() > 1:
            return write.args[-1]  # No guard covers what another thread has stored since.
        if contents.read.get(key, contents) is value:
            return value if key in contents.written else contents.varying.get(key, value)
        if key in contents.written:
            return value
        # C code sees what a container holds once it is guarded whole, so no later copy can vary.
        held = value if contents.is_whole else self._copy(contents, key, value)
        self._note_read(contents, key, held, function, args)
        if held is not value:
            contents.read[key], contents.varying[key] = value, held
        return held

    def _copy(self, contents: _Contents, key: Hashable, value: Any) -> Any:
        if self.numbers.history is None or not is_copyable(type(value)):
            return value
        slot = contents.slot
        path = path_of(slot), key if type(key) in (str, int) else type(key)
        return self.copies.of(value, path, slot.origin is None and slot not in self.constants)

    @raises_for_program
    def location(self, owner: Any, key: Hashable, function: Callable[..., Any], *args: Any) -> Any:
        """Read the part of ``owner`` called ``key``, as ``function(owner, *args)``."""
        value = function(owner, *args)
        contents = self._olds.get(id(owner))
        if contents is not None and contents.read.get(key, contents) is not value:
            self._note_read(contents, key, value, function, args)
        return value

    def field(self, owner: Any, name: str) -> Any:
        """Read an attribute that a C type stores, such as a function's code."""
        return self.location(owner, (getattr, name), getattr, name)

    def item(self, mapping: dict[Any, Any], key: Hashable) -> Any:
        """Read a dict's value for the key, or MISSING."""
        if self._loose:
            self._guard_loose_keys(mapping)
        value = dict.get(mapping, key, MISSING)
        if type(value) not in _NEVER_COPIED and is_copyable(type(value)):
            return self.variable(mapping, key, dict.get, key, MISSING)
        contents = self._olds.get(id(mapping))
        if contents is not None and contents.read.get(key, contents) is not value:
            self._note_read(contents, key, value, dict.get, (key, MISSING))
        return value

    def _note_read(
        self, contents: _Contents, key: Hashable, value: Any, function: Any, args: tuple[Any, ...]
    ) -> None:
        """If unrecorded code has changed the part, it gets a second guard, so one must fail."""
        if key not in contents.written:
            contents.read[key] = value
            sources = (contents.slot, *map(self._operand, args))
            if self.is_open:
                self._note(value, function, sources)

    def length(self, container: Any, function: Callable[[Any], int]) -> int:
        if self.is_untouched(container):
            return self.variable(container, _SIZE, function)
        if (growth := self.growth(container)) is not None:
            contents, size = self._olds[id(container)], function(container) - growth
            # Reuse the object already read, as identity matters.
            size = contents.read.get(_SIZE, size)
            size = self._variable(contents, _SIZE, size, function, ())
            return self.numbers.apply(operator.add, size, growth)
        self.whole(container)
        return function(container)

    def growth(self, container: Any) -> int | None:
        """Count the appends to an old list, or return None if its elements may have moved."""
        contents = self._olds.get(id(container)) if type(container) is list else None
        return None if contents is None or contents.is_whole else contents.growth

    def truth(self, container: Any) -> bool:
        if self.is_untouched(container):
            return self.location(container, _TRUTH, operator.truth)
        self.whole(container)
        return bool(container)

    def forget_absence(self, mapping: dict[Any, Any], key: Hashable) -> None:
        """Drop the guard that found a key absent, as unrecorded code has now cached it for good."""
        contents = self._olds.get(id(mapping))
        if contents is not None and contents.read.get(key) is MISSING:
            del contents.read[key]
            stale = Read(dict.get, (contents.slot, key, MISSING), _CONSTANT, MISSING)
            self.reads[:] = [r for r in self.reads if r.expected is not MISSING or r != stale]

    def is_unwritten(self, container: Any) -> bool:
        contents = self._olds.get(id(container))
        return contents is not None and contents.original is None

    def is_untouched(self, container: Any) -> bool:
        """Whether this is an old container that is neither written nor guarded whole."""
        contents = self._olds.get(id(container))
        return contents is not None and contents.original is None and not contents.is_whole

    def is_whole(self, container: Any) -> bool:
        return self._olds[id(container)].is_whole

    def whole(self, container: Any) -> None:
        """Guard all that a container holds, so that C code may look into it."""
        if self._loose:
            self._guard_loose_keys(container)
        contents = self._olds.get(id(container))
        if contents is None or contents.is_whole:
            return
        if issubclass(type(container), tuple):
            self._unseal(container)
            return
        for added in self._unseen.pop(id(container), ()):
            self._guard_tuple(added)
        lister = tuple if type(container) in EXACT_CONTAINERS else elements
        original = elements(container) if contents.original is None else contents.original
        if issubclass(type(container), (list, collections.deque)) and contents.original is None:
            self._guard_elements(contents, original, lister)
        else:
            self.expect(original, lister, container)
        if isinstance(container, (dict, set, frozenset)):
            for key in original:
                self.note_identity(key)
        if isinstance(container, dict):
            for key in original:
                self.item(container, key)
            for key, copy in contents.varying.items():
                is_item = key is not _SIZE and key not in contents.written
                if is_item and self._lend(contents, key, copy):
                    contents.read[key] = copy
        elif isinstance(container, collections.deque):
            self.field(container, "maxlen")
        contents.is_whole = True

    def _guard_elements(self, contents: _Contents, original: tuple[Any, ...], lister: Any) -> None:
        held = self._copy(contents, _ALL, original)
        self.expect(held, lister, contents.value)
        if held is not original:
            self._unseal(held)
            for index, element in enumerate(held):
                if element is not original[index]:
                    self._lend(contents, index, element)

    def _lend(self, contents: _Contents, key: Hashable, copy: Any) -> bool:
        """Let C code find the copy, or else guard the original that it finds."""
        # CPython caches what a class's dict holds, so only `setattr` may change it.
        can_change = self.is_open and contents.slot not in self.constants
        is_lent = can_change and self.copies.lend(contents.value, key, copy)
        if not is_lent:
            self.numbers.specialize(copy)
        return is_lent

    def _unseal(self, copy: tuple[Any, ...]) -> None:
        if id(copy) not in self.copies.sealed:
            return
        self.copies.sealed.remove(id(copy))
        self.numbers.varying.pop(id(copy), None)
        originals = self.numbers.originals
        if is_constant(copy) and not any(id(part) in originals for part in copy):
            self.require(originals[id(copy)], tuple, copy)
        else:
            self._guard_tuple(copy)

    def in_order_of_insertion(self, members: Any) -> tuple[Any, ...]:
        """List a new set's members as they were added, which decides the set's order."""
        added = dict.fromkeys(self.insertions.get(id(members), ()))
        ranks = {address: rank for rank, address in enumerate(added)}
        return tuple(sorted(elements(members), key=lambda x: ranks.get(id(x), len(ranks))))

    def note_identity(self, value: Any) -> None:
        """Note that the call depends on this object being no other old object."""
        if (contents := self._olds.get(id(value))) is None:
            return
        self._unseal(value)
        # Equal constants are interchangeable, whether or not they vary.
        if id(value) not in self.numbers.originals or not is_constant(value):
            self._compared.add(contents.slot)

    def distinct_slots(self) -> list[Slot]:
        """List the slots that must not alias, as they were compared or could see a write."""
        olds = self._olds.values()
        return [x.slot for x in olds if x.slot in self._compared or self._could_see_a_write(x)]

    def overwritten_reads(self) -> tuple[list[Read], list[Read]]:
        """List the reads of what the call later changes: of counters first, then of the rest."""
        changed: dict[Slot, dict[Hashable, Write | None]] = {}
        updated: set[Slot | None] = set()
        for contents in self._olds.values():
            if (contents.written or contents.original is not None) and _holds_state(contents.slot):
                changed[contents.slot] = contents.written
                for key, number in contents.varying.items():
                    if (write := contents.written.get(key)) and write.update and write.update.steps:
                        updated.add(self.slot_of(number))
        counters: list[Read] = []
        others: list[Read] = []
        replaced: set[Slot] = set()  # The call replaces these containers.
        for read in self.reads if changed else ():
            owner = read.operands[0] if read.operands else None
            if type(owner) is not Slot:
                continue
            if owner in replaced or (owner in changed and _may_be_written(read, changed[owner])):
                slot = read.expected if read.expect is _FIRST_SIGHT else None
                (counters if slot and slot in updated else others).append(read)
                if slot and issubclass(slot.kind, CONTAINERS):
                    replaced.add(slot)
        return counters, others

    def _could_see_a_write(self, contents: _Contents) -> bool:
        keys = self._written_keys.get(contents.slot.kind)
        if keys is None:
            return False
        if _ANY_KEY in keys or _LOOSE_KEY in keys or contents.is_whole or contents.written:
            return True
        return any(key in keys or key is _SIZE or key is _TRUTH for key in contents.read)

    # Writes

    def is_known(self, target: Lvalue) -> bool:
        contents = self._olds[id(target.owner)]
        return target.key in contents.read or target.key in contents.written

    def before_change(
        self, owner: Any, key: Hashable = _ANY_KEY, target: Lvalue | None = None
    ) -> bool:
        """Call this before changing ``owner``. It returns whether the change is an effect."""
        if self.is_open:
            self._on_change(owner, target)
        self.actions += 1
        contents = self._olds.get(id(owner))
        if id(owner) in self._loose and key is not _LOOSE_KEY:
            only_adds = contents is None and type(key) is str and key not in owner
            if not only_adds:
                self._guard_loose_keys(owner)
        if contents is None:
            self.shared.before_change(owner)
            return False
        if (write := contents.written.get(key)) is not None:
            self.shared.withdraw(write.args[-1])
        self._written_keys[contents.slot.kind].add(key)
        contents.growth = None
        if contents.original is None and issubclass(type(owner), CONTAINERS):
            contents.original = elements(owner)
        return True

    def change(self, owner: Any, function: Callable[..., Any], *args: Any) -> None:
        """Note a change to an old container that no later write can amend."""
        contents = self._olds.get(id(owner))
        if contents is not None:
            contents.written = dict.fromkeys((*contents.written, *contents.read))
            self.writes.append(Write(function, args))

    def store(self, owner: Any, key: Hashable, function: Callable[..., Any], *args: Any) -> Any:
        """Call ``function(*args)``, which puts its last argument in one part of ``owner``."""
        target = Lvalue.of(owner, key, args)
        must_note = self.before_change(owner, key, target)
        is_number = must_note and type(args[-1]) in _NUMBERS
        update = self._update(target, function, args) if target and is_number else None
        result = None if update and update.steps else relay(function, *args)
        self.shared.after_change(owner, args[-1:])
        if not must_note or not self.is_open:
            return result
        contents = self._olds[id(owner)]
        is_first = key not in contents.written
        write = contents.written.get(key)
        if write is None:
            write = contents.written[key] = Write(function, args)
            self.writes.append(write)
            if not is_first:
                contents.read.pop(key, None)  # It was deleted in between, so this is no undo.
        elif write.function is not function:
            write.function, write.args = function, args
        write.args = (*write.args[:-1], args[-1])  # Of equal keys, a dict keeps the first.
        write.target, write.update = target, update
        if key in contents.varying or self.numbers.holds(args[-1]):
            write.is_dropped = key in contents.read and contents.varying.get(key) is args[-1]
        else:
            write.is_dropped = key in contents.read and _is_same(contents.read[key], args[-1])
        return result

    def can_store_loosely(self, mapping: dict[Any, Any], key: Any) -> bool:
        """Whether nothing that the call has learned about the dict depends on this varying key."""
        contents = self._olds.get(id(mapping))
        if contents is None:
            # Effects fill a new dict in the order of its keys, so none may be stored twice.
            return key not in mapping
        is_blind = self.is_untouched(mapping) or id(mapping) in self._loose
        return is_blind and all(type(part) is VaryingKey for part in contents.read)

    def store_loosely(self, mapping: dict[Any, Any], key: Any, value: Any) -> None:
        """Store at a varying key, which gets a guard only if the call uses the dict again."""
        args = mapping, key, value
        target = Lvalue.of(mapping, key, args)
        must_note = self.before_change(mapping, _LOOSE_KEY, target)
        mapping[self.numbers.originals.get(id(key), key) if must_note else key] = value
        self.shared.after_change(mapping, (value,))
        if self.is_open:
            self._loose.setdefault(id(mapping), (mapping, []))[1].append(key)
            if must_note:
                self.writes.append(Write(dict.__setitem__, args, target=target))

    def _guard_loose_keys(self, mapping: dict[Any, Any]) -> None:
        _, keys = self._loose.pop(id(mapping), (mapping, []))
        self.numbers.specialize(tuple(keys))
        if (contents := self._olds.get(id(mapping))) is not None:
            contents.written.update(dict.fromkeys(keys))

    def _update(self, target: Lvalue, function: Any, args: tuple[Any, ...]) -> Update | None:
        """Find how a number derives from the old one. If that takes steps, also store it."""
        contents, key, value = self._olds[id(target.owner)], target.key, args[-1]
        arithmetic, write = self.numbers.arithmetic, contents.written.get(key)
        if write is not None and write.update is not None:
            update, start, found = write.update, write.args[-1], write.args[-1]
        elif key in contents.read and key not in contents.written:
            found = contents.read[key]
            if found is MISSING and target.reader[0] is not dict.get:
                return None  # Reading an unset slot raises.
            start = contents.varying.get(key, found)
            start = arithmetic.start_of_absent(value) if found is MISSING else start
            update = Update(start, found is MISSING, [])
        else:
            return None
        is_result = id(value) in self.numbers.varying or arithmetic.stored_result is value
        steps = arithmetic.steps(start, value) if is_result else None
        arithmetic.stored_result = arithmetic.default = MISSING
        if steps is None:
            return Update(value, True, []) if found is MISSING else None
        read = functools.partial(target.reader[0], *target.reader[1:])
        store = functools.partial(function, *args[:-1])
        if not relay(compare_and_swap, read, store, found, value):
            relay(apply_update, read, store, type(value)(), steps)
        update.steps += steps
        return update

    def change_in_place(self, items: list[Any], index: int | None, value: Any) -> None:
        """Set an element of a list that has a ``growth``, or without an index append one."""
        contents, growth = self._olds[id(items)], self.growth(items) or 0
        if index is None:
            self.before_change(items)
            items.append(value)
            self.shared.after_change(items, (value,))
            self.repeat(list.append, items, value)
        else:
            self.store(items, index, list.__setitem__, items, index, value)
            self._written_keys[list].add(_ANY_KEY)  # A negative index may alias this one.
        contents.growth = growth + (index is None)

    def extend_unseen(self, items: list[Any], source: Any) -> bool:
        """Extend an old list by an old sequence, with no guard on what it adds, if that can be."""
        contents, is_sealed = self._olds.get(id(items)), id(source) in self.copies.sealed
        is_unseen = is_sealed or (type(source) is list and self.is_untouched(source))
        if contents is None or contents.is_whole or not is_unseen or source is items:
            return False
        if not (added := (*self.numbers.originals.get(id(source), source),)):
            return False
        self.derive(added, tuple, source)
        self._unseen.setdefault(id(items), []).append(added)
        self.before_change(items)
        list.extend(items, added)
        self.change(items, list.extend, items, added)
        return True

    def repeat(self, function: Callable[..., Any], *args: Any) -> None:
        """Note a call that each replay makes, in order with the writes."""
        if self.is_open:
            self.writes.append(Write(function, args))

    def remove(self, owner: Any, key: Hashable, function: Callable[..., Any], *args: Any) -> Any:
        """Call ``function(*args)``, which removes a part of ``owner`` that has been read."""
        must_note = self.before_change(owner, key, Lvalue.of(owner, key, args))
        result = relay(function, *args)
        self.shared.after_change(owner, ())
        if must_note and self.is_open:
            contents = self._olds[id(owner)]
            if key not in contents.written and result is contents.read.get(key):
                result = contents.varying.get(key, result)
            contents.written[key] = None
            self.writes.append(Write(function, args))
        return result

    def watch_writes(self) -> Callable[[], bool]:
        """Return a function that tells whether the values stored so far have changed since."""
        shared = SharedContainers(self.is_old)
        shared.watch(arg for write in self.writes for arg in write.args)
        stored = [(write.target, write.target.peek()) for write in self.writes if write.target]
        return lambda: shared.has_changed() or any(p.peek() is not was for p, was in stored)

    def _operand(self, value: Any) -> Any:
        if (contents := self._olds.get(id(value))) is not None:
            return contents.slot
        if is_constant(value):
            return value
        # A guard can make these itself, from parts that it has found.
        make: Callable[..., Any]
        if type(value) is tuple:
            make, parts = make_tuple, value
        elif type(value) is weakref.ref:
            make, parts = weakref.ref, (value(),)
        else:
            return self._on_unguardable(value)
        operands = tuple(map(self._operand, parts))
        self.slots.append(Slot(len(self.slots), type(value)))
        return self._find(self.slots[-1], make, operands)

    def _new_slot(self, value: Any) -> Slot:
        slot = Slot(len(self.slots), type(value))
        self.slots.append(slot)
        self._olds[id(value)] = _Contents(value, slot)
        return slot

    def _guard_immutable_parts(self, value: Any, slot: Slot) -> None:
        """C code reads these parts without the ledger, so they are guarded at first sight."""
        kind = slot.kind
        if kind in EXACT_CONTAINERS:
            return
        if issubclass(kind, tuple):
            self._guard_tuple(value)
        elif issubclass(kind, SCALAR_TYPES):
            base: Any = next(base for base in SCALAR_TYPES if issubclass(kind, base))
            self.read(base.__getnewargs__, value)
        elif kind is slice:
            for name in ("start", "stop", "step"):
                self.field(value, name)
        elif issubclass(kind, weakref.ref):
            self.read(weakref.ref.__call__, value)
        else:
            self._on_first_sight(value, slot)

    def _guard_tuple(self, value: tuple[Any, ...]) -> None:
        """Go depth first without recursion: a nested call only queues work for the outermost."""
        is_outermost = not self._pending_tuples
        self._pending_tuples.append((value, iter(range(self.read(tuple.__len__, value)))))
        while is_outermost and self._pending_tuples:
            inner, indices = self._pending_tuples[-1]
            if (index := next(indices, None)) is None:
                self._pending_tuples.pop()
            else:
                self.read(tuple.__getitem__, inner, index)


@raises_for_program
def elements(container: Any) -> tuple[Any, ...]:
    """List the elements or keys of a built-in container, whatever a subclass overrides."""
    if type(container) in EXACT_CONTAINERS:
        return tuple(container)
    base: Any = next(base for base in CONTAINERS if issubclass(type(container), base))
    return tuple(base.__iter__(container))


def _holds_state(slot: Slot) -> bool:
    return issubclass(slot.kind, (*CONTAINERS, types.CellType)) or hasattr(slot.kind, "__slots__")


def _may_be_written(read: Read, written: dict[Hashable, Write | None]) -> bool:
    if read.function is not dict.get or type(key := read.operands[1]) not in (str, int):
        return True
    return key in written and not ((write := written[key]) and write.is_dropped)


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (is_constant(new) and same_value(old, new))


def proxied(proxy: Any) -> Any:
    return gc.get_referents(proxy)[0]


def make_tuple(*parts: Any) -> tuple[Any, ...]:
    return parts
