"""The read set and the write set of one call.

An object is *old* if it existed before the call. The interpreter reaches old objects only through
this ledger, which gives each a slot and notes how it was reached. Everything else is *new*, and is
read and written freely.
"""

from __future__ import annotations

import collections
import enum
import gc
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from firstlight.interpreter.numbers import Numbers, own_copy
from firstlight.interpreter.values import MISSING, describe, is_constant, same_value

CONTAINERS = (collections.OrderedDict, dict, list, set, frozenset, collections.deque)
_EXACT_CONTAINERS = frozenset((*CONTAINERS, collections.defaultdict))
_SCALAR_BASES = (int, float, complex, str, bytes)


class Slot:
    """An old object, known by the way to it and not by its identity."""

    __slots__ = ("index", "kind", "origin", "path")

    def __init__(self, index: int, kind: type) -> None:
        self.index = index
        self.kind = kind
        self.origin: Read | None = None  # None for a root, or a pinned object
        self.path: Hashable = None  # names the way to it alike in every capture


class Expect(enum.Enum):
    CONSTANT = enum.auto()  # the result is this constant
    FIRST_SIGHT = enum.auto()  # the result has this slot's type, and fills the slot
    ALIAS = enum.auto()  # the result is the object in this slot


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


@dataclass
class _Contents:
    """What is known of one old object's contents."""

    read: dict[Hashable, Any] = field(default_factory=dict)  # by key, the value on entry
    written: dict[Hashable, Write | None] = field(default_factory=dict)  # the write to amend
    original: tuple[Any, ...] | None = None  # the elements or keys before the first write
    is_whole: bool = False
    varying: dict[Hashable, Any] = field(default_factory=dict)  # by key, what the program holds


class Ledger:
    def __init__(
        self, on_first_sight: Callable[[Any, Slot], None], on_unguardable: Callable[[Any], None]
    ) -> None:
        """``on_unguardable`` gets an operand that no later call could supply, and must close us."""
        self.slots: list[Slot] = []
        self.pinned: dict[Slot, Any] = {}  # the same object in every call
        self.reads: list[Read] = []
        self.writes: list[Write] = []
        self.is_open = True
        self.numbers = Numbers(self)
        self._on_first_sight = on_first_sight
        self._on_unguardable = on_unguardable
        self._slot_by_id: dict[int, Slot] = {}
        self._alive: list[Any] = []  # so that ids stay unique
        self._contents: dict[Slot, _Contents] = collections.defaultdict(_Contents)
        self._compared: set[Slot] = set()
        self._written_kinds: set[type] = set()
        self._class_dicts: dict[type, dict[str, Any]] = {}

    def close(self) -> None:
        """Stop noting: from now on every object counts as new."""
        self.is_open = False
        self.numbers.varying.clear()
        self._slot_by_id.clear()
        self._alive.clear()
        self._contents.clear()

    def slot_of(self, value: Any) -> Slot | None:
        return self._slot_by_id.get(id(value))

    def is_old(self, value: Any) -> bool:
        return id(value) in self._slot_by_id

    def add_root(self, value: Any) -> Slot:
        """Give a slot to an object that each call supplies itself."""
        slot = self._new_slot(value)
        self._open_up(value, slot)
        return slot

    def add_arguments(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Slot, Slot, tuple[Any, ...], dict[str, Any]]:
        """Roots for a call's arguments, and the arguments as the program is to get them."""
        slots = self._new_slot(args), self._new_slot(kwargs)
        self.read(tuple.__len__, args)
        args = tuple([self.variable(args, i, tuple.__getitem__, i) for i in range(len(args))])
        self.read(tuple, kwargs)
        return *slots, args, {name: self.item(kwargs, name) for name in kwargs}

    def pin(self, value: Any) -> None:
        if self.is_open and not self.is_old(value):
            slot = self._new_slot(value)
            self.pinned[slot], slot.path = value, id(value)

    def class_dict(self, cls: type) -> dict[str, Any]:
        """The real dict behind a class's ``__dict__``."""
        namespace = self._class_dicts.get(cls)
        if namespace is None:
            namespace = self._class_dicts[cls] = proxied(type.__dict__["__dict__"].__get__(cls))
            self.pin(namespace)
        return namespace

    # Reads

    def read(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Call a function of old state, which guards will call again."""
        value = function(*operands)
        self.expect(value, function, *operands)
        return value

    def expect(self, value: Any, function: Callable[..., Any], *operands: Any) -> None:
        """Note that on entry ``function(*operands)`` would have given ``value``."""
        if not self.is_open:
            return
        sources = tuple([self._operand(operand) for operand in operands])
        if not self.is_open:
            return
        slot = self._slot_by_id.get(id(value))
        if slot is not None:
            self.reads.append(Read(function, sources, Expect.ALIAS, slot))
        elif is_constant(value):
            self.reads.append(Read(function, sources, Expect.CONSTANT, value))
        else:
            self._open_up(value, self._found(value, function, sources))

    def _found(self, value: Any, function: Callable[..., Any], sources: tuple[Any, ...]) -> Slot:
        slot = self._new_slot(value)
        slot.origin = Read(function, sources, Expect.FIRST_SIGHT, slot)
        self.reads.append(slot.origin)
        return slot

    def derive(self, number: Any, function: Callable[..., Any], *operands: Any) -> None:
        """Give a slot to a number, which a guard computes anew."""
        self._found(number, function, tuple(map(self._operand, operands)))

    def require(self, value: Any, function: Callable[..., Any], *operands: Any) -> None:
        """Hold the result of a function of varying numbers to its present value."""
        sources = tuple(map(self._operand, operands))
        self.reads.append(Read(function, sources, Expect.CONSTANT, value))

    def variable(self, owner: Any, key: Hashable, function: Callable[..., Any], *args: Any) -> Any:
        """Like ``location``, but a number that has changed before is given as one that varies."""
        slot = self._slot_by_id.get(id(owner))
        if slot is None or self.numbers.history is None:
            return self.location(owner, key, function, *args)
        value, contents = function(owner, *args), self._contents[slot]
        kind = type(value)
        is_numeric = kind is float or kind is int or (kind is tuple and _all_floats(value))
        if is_numeric and key not in contents.written:
            if contents.read.get(key, contents) is value:
                return contents.varying.get(key, value)
            path = (self._path(slot), key if type(key) in (str, int) else type(key))
            if self.numbers.has_changed(path, value) and not contents.is_whole:
                twin = self._vary(value, function, owner, *args)
                if twin is not None:
                    contents.read[key], contents.varying[key] = value, twin
                    return twin
        return self.location(owner, key, function, *args)

    def _vary(self, value: Any, function: Callable[..., Any], *operands: Any) -> Any:
        twin = tuple(map(own_copy, value)) if type(value) is tuple else own_copy(value)
        if twin is not None:
            self.derive(twin, function, *operands)
            if type(twin) is not tuple:
                return self.numbers.adopt(twin)
            self.read(tuple.__len__, twin)
            for index, part in enumerate(twin):
                self.derive(self.numbers.adopt(part), tuple.__getitem__, twin, index)
        return twin

    def _path(self, slot: Slot) -> Hashable:
        pending = [slot]
        while pending:
            last = pending[-1]
            operands = () if last.origin is None or last.path is not None else last.origin.operands
            unnamed = [x for x in operands if type(x) is Slot and x.path is None]
            pending += unnamed
            if not unnamed and pending.pop().path is None:
                parts = [x.path if type(x) is Slot else describe(x) for x in operands]
                last.path = hash((last.kind, *parts)) if last.origin else last.index
        return slot.path

    def location(self, owner: Any, key: Hashable, function: Callable[..., Any], *args: Any) -> Any:
        """Read the part of ``owner`` called ``key``, as ``function(owner, *args)``."""
        value = function(owner, *args)
        slot = self._slot_by_id.get(id(owner))
        if slot is not None:
            contents = self._contents[slot]
            # Comparing, not just looking, also catches changes that were made behind our back.
            if contents.read.get(key, contents) is not value and key not in contents.written:
                contents.read[key] = value
                self.expect(value, function, owner, *args)
        return value

    def field(self, owner: Any, name: str) -> Any:
        """An attribute that a C type keeps, such as a function's code."""
        return self.location(owner, (getattr, name), getattr, name)

    def item(self, mapping: dict[Any, Any], key: Hashable) -> Any:
        """A dict's value for the key, or MISSING."""
        return self.variable(mapping, key, dict.get, key, MISSING)

    def amend(self, mapping: dict[Any, Any], key: Hashable) -> None:
        """A cache has been filled aside, for good: withdraw the guard that found it empty."""
        slot = self.slot_of(mapping)
        if slot is not None and self._contents[slot].read.get(key) is MISSING:
            del self._contents[slot].read[key]
            stale = Read(dict.get, (slot, key, MISSING), Expect.CONSTANT, MISSING)
            self.reads[:] = [r for r in self.reads if r.expected is not MISSING or r != stale]

    def is_untouched(self, container: Any) -> bool:
        """Whether this is an old container that is neither written nor known whole."""
        slot = self.slot_of(container)
        if slot is None:
            return False
        contents = self._contents[slot]
        return contents.original is None and not contents.is_whole

    def whole(self, container: Any) -> None:
        """Guard all that a container holds, so that C code may look into it."""
        slot = self._slot_by_id.get(id(container))
        if slot is None or self._contents[slot].is_whole:
            return
        contents = self._contents[slot]
        contents.is_whole = True
        self.numbers.pin(tuple(contents.varying.values()))  # C code sees the originals
        lister = tuple if type(container) in _EXACT_CONTAINERS else elements
        original = elements(container) if contents.original is None else contents.original
        self.expect(original, lister, container)
        if isinstance(container, (dict, set, frozenset)):
            for key in original:
                self.note_identity(key)
        if isinstance(container, dict):
            for key in original:
                self.item(container, key)
        elif isinstance(container, collections.deque):
            self.field(container, "maxlen")

    def note_identity(self, value: Any) -> None:
        """The call has depended on this object being none of the others."""
        slot = self._slot_by_id.get(id(value))
        if slot is not None:
            self._compared.add(slot)

    def distinct_slots(self) -> list[Slot]:
        """The slots that must hold different objects: a write through one must reach no other."""
        kinds = self._written_kinds
        return [slot for slot in self.slots if slot in self._compared or slot.kind in kinds]

    # Writes. Each is noted just before it is made.

    def before_change(self, owner: Any) -> bool:
        """Get ready for a change to ``owner``, and say whether it must be noted."""
        slot = self.slot_of(owner)
        if slot is None:
            return False
        self._written_kinds.add(slot.kind)
        contents = self._contents[slot]
        if contents.original is None and isinstance(owner, CONTAINERS):
            contents.original = elements(owner)
        return True

    def change(self, owner: Any, function: Callable[..., Any], *args: Any) -> None:
        """Note a change to an old container that no later write can amend."""
        slot = self.slot_of(owner)
        if slot is not None:
            contents = self._contents[slot]
            contents.written = dict.fromkeys((*contents.written, *contents.read))
            self.writes.append(Write(function, args))

    def store(self, owner: Any, key: Hashable, function: Callable[..., Any], *args: Any) -> Any:
        """Call ``function(*args)``, which puts its last argument in one part of ``owner``."""
        must_note = self.before_change(owner)
        result = function(*args)
        if not must_note:
            return result
        contents = self._contents[self._slot_by_id[id(owner)]]
        is_first = key not in contents.written
        write = contents.written.get(key)
        if write is None:
            write = contents.written[key] = Write(function, args)
            self.writes.append(write)
            if not is_first:
                contents.read.pop(key, None)  # it was removed in between, so this is no restoring
        write.args = args
        if key in contents.varying or self.numbers.holds(args[-1]):
            write.is_dropped = key in contents.read and contents.varying.get(key) is args[-1]
        else:
            write.is_dropped = key in contents.read and same_value(contents.read[key], args[-1])
        return result

    def repeat(self, function: Callable[..., Any], *args: Any) -> None:
        """Note a call that each replay is to make, in its place among the writes."""
        if self.is_open:
            self.writes.append(Write(function, args))

    def remove(self, owner: Any, key: Hashable, function: Callable[..., Any], *args: Any) -> Any:
        """Call ``function(*args)``, which removes one part of ``owner``. It has been read."""
        must_note = self.before_change(owner)
        result = function(*args)
        if must_note:
            contents = self._contents[self._slot_by_id[id(owner)]]
            if key not in contents.written:
                self.numbers.pin(contents.varying.get(key))  # the function gives the original
            contents.written[key] = None
            self.writes.append(Write(function, args))
        return result

    def pending_store(self, owner: Any, key: Hashable) -> Write | None:
        slot = self.slot_of(owner)
        return None if slot is None else self._contents[slot].written.get(key)

    def revoke(self, owner: Any, key: Hashable) -> None:
        """The part is as it was on entry again."""
        slot = self.slot_of(owner)
        write = None if slot is None else self._contents[slot].written.pop(key, None)
        if write is not None:
            write.is_dropped = True

    def _operand(self, value: Any) -> Any:
        slot = self._slot_by_id.get(id(value))
        if slot is not None:
            return slot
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
        operands = tuple([self._operand(part) for part in parts])
        slot = Slot(len(self.slots), type(value))
        self.slots.append(slot)
        self.reads.append(Read(make, operands, Expect.FIRST_SIGHT, slot))
        return slot

    def _new_slot(self, value: Any) -> Slot:
        slot = self._slot_by_id[id(value)] = Slot(len(self.slots), type(value))
        self.slots.append(slot)
        self._alive.append(value)
        return slot

    def _open_up(self, value: Any, slot: Slot) -> None:
        """Guard the immutable parts of an old object at once: C code reads those unseen."""
        kind = slot.kind
        if issubclass(kind, tuple):
            for index in range(self.read(tuple.__len__, value)):
                self.read(tuple.__getitem__, value, index)
        elif issubclass(kind, _SCALAR_BASES):
            base: Any = next(base for base in _SCALAR_BASES if issubclass(kind, base))
            self.read(base.__getnewargs__, value)
        elif kind is slice:
            for name in ("start", "stop", "step"):
                self.field(value, name)
        elif issubclass(kind, weakref.ref):
            self.read(weakref.ref.__call__, value)
        else:
            self._on_first_sight(value, slot)


def elements(container: Any) -> tuple[Any, ...]:
    """The elements or keys of a built-in container, whatever a subclass overrides."""
    base: Any = next(base for base in CONTAINERS if issubclass(type(container), base))
    return tuple(base.__iter__(container))


def _all_floats(values: tuple[Any, ...]) -> bool:
    return 0 < len(values) <= 8 and all(type(value) is float for value in values)


def proxied(proxy: Any) -> Any:
    """The mapping behind a mappingproxy."""
    return gc.get_referents(proxy)[0]


def make_tuple(*parts: Any) -> tuple[Any, ...]:
    return parts
