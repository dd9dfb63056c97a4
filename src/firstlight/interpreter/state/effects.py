"""Writes the Python function that repeats a call's writes and builds its result."""

from __future__ import annotations

import collections
import functools
import types
import weakref
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

from firstlight.interpreter.state.copies import replace_items, with_items
from firstlight.interpreter.state.ledger import Ledger, elements
from firstlight.interpreter.state.records import Read, Slot, Write
from firstlight.interpreter.state.updates import apply_update
from firstlight.interpreter.state.values import (
    BOUND_C_METHOD_TYPES,
    EQUAL_WHEN_ALIKE,
    MISSING,
    SCALAR_TYPES,
    SHARED_INTS,
    cell_contents,
    is_constant,
    native_base,
    slot_descriptors,
    unbound_method,
)
from firstlight.pysource import FunctionWriter
from firstlight.trees import leaves, same_value

_MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict)
_set_class = vars(object)["__class__"].__set__
_GETTERS = (dict.get, tuple.__getitem__, list.__getitem__, tuple, cell_contents)
_FUNCTION_FIELDS = "name qualname module doc defaults kwdefaults annotations"


class NotRebuildableError(Exception):
    """Effects cannot rebuild an object that the call made and that outlives it."""

    culprit = 0  # This is the object's id.


def _not_rebuildable(value: Any) -> NotRebuildableError:
    error = NotRebuildableError(f"a {type(value).__name__}")
    error.culprit = id(value)
    return error


class Effects:
    """Writes ``function``, which is ``effects(old, new)``.

    ``old`` holds the objects that the guards found. ``new`` holds what a replay computes, in
    the order of ``self.computed``. Every other object that the call made and that outlives it is
    rebuilt as it stood when the call returned.
    """

    def __init__(
        self,
        ledger: Ledger,
        result: Any,
        computed: tuple[type, ...],
        position: Callable[[Slot], int],
        addresses: Container[int],
        comes_with_slots: Callable[[type], bool] = lambda kind: False,
    ) -> None:
        self.computed: list[Any] = []
        self._ledger = ledger
        self._computed_types = computed
        self._position = position
        self._addresses = addresses
        self._comes_with_slots = comes_with_slots  # The host fills the slots of such a class.
        self._writer = writer = FunctionWriter()
        self._names: dict[int, str] = {}
        self._alive: list[Any] = []
        self._unfilled: list[Any] = []
        self._fields: list[tuple[Any, Any, Any]] = []  # Each has a descriptor, owner and value.
        # Objects are made empty and filled later, which allows cycles. Keys are filled before
        # the containers that hash them.
        self._fill_attributes: list[str] = []
        self._fill_items: list[str] = []

        kept = [write for write in ledger.writes if not write.is_dropped]
        self.write_count = len(kept)
        later = [write for write in kept if not self._update_first(write)]
        writes = list(map(self._write, [*later, *ledger.cache_hits]))
        returned = f"return {self._name(result)}"
        while self._unfilled:
            self._fill(self._unfilled.pop())
        writer.add(*self._fill_attributes, *self._fill_items, *writes, returned)
        self.function = writer.source("effects", ("old", "new"))

    def without_copies(self, result: Any) -> Any:
        """Give what outlives the captured call the originals that a replay would put there."""
        ledger, originals = self._ledger, self._ledger.numbers.originals
        if not originals:
            return result
        # A tuple comes after its parts.
        for value in [value for value in self._alive if not ledger.is_old(value)]:
            if issubclass(type(value), tuple):
                parts = tuple(tuple.__iter__(value))
                if any(id(part) in originals for part in parts):
                    items = tuple([originals.get(id(part), part) for part in parts])
                    originals[id(value)] = with_items(value, items)
            elif type(value).__dictoffset__ and not is_constant(value):
                self._alive.append(object.__getattribute__(value, "__dict__"))
        for value in self._alive:
            replace_items(value, originals)
        ledger.store_originals()
        for descriptor, owner, held in self._fields:
            if id(held) in originals:
                descriptor.__set__(owner, originals[id(held)])
        return originals.get(id(result), result)

    def _write(self, write: Write) -> str:
        update = write.update
        if update is None or write.target is None or not update.steps:
            return self._call(write.function, *write.args)
        read = self._call(functools.partial, *write.target.reader)
        store = self._call(functools.partial, write.function, *write.args[:-1])
        default = self._name(update.start if update.was_absent else type(update.start)())
        steps = "".join([f"({self._listed(step[:3])}), " for step in update.steps])
        return f"{self._writer.bind(apply_update)}({read}, {store}, {default}, ({steps}))"

    def _update_first(self, write: Write) -> bool:
        """Update a counter first, so that other effects use its atomically updated value."""
        update, varying = write.update, self._ledger.numbers.varying
        if update is None or update.was_absent or id(update.start) not in varying:
            return False
        name = self._writer.assign(self._write(write))
        for index, number in enumerate([update.start, *[step.result for step in update.steps]]):
            if id(number) in varying:
                self._names[id(number)] = f"{name}[{index}]"
        return True

    def _name(self, value: Any) -> str:
        name = self._names.get(id(value))
        if name is None:
            name = self._names[id(value)] = self._introduce(value)
            self._alive.append(value)
        return name

    def _introduce(self, value: Any) -> str:
        slot = self._ledger.slot_of(value)
        if slot is not None:
            return f"old[{self._position(slot)}]"
        numbers = self._ledger.numbers
        if id(value) in numbers.varying and id(value) not in self._ledger.makers:
            self.computed.append(value)
            return f"new[{len(self.computed) - 1}]"
        if is_constant(value) and not (numbers.varying and numbers.holds(value)):
            if self._addresses and any(number in self._addresses for number in leaves(value, int)):
                raise NotRebuildableError("the id of an object")
            return self._very_object(value)
        if issubclass(type(value), self._computed_types):
            self.computed.append(value)
            self._unfilled.append(value)
            return f"new[{len(self.computed) - 1}]"
        self._name_parts_first(value)
        return self._writer.assign(self._construction(value))

    def _very_object(self, constant: Any) -> str:
        """Guards accept any equal constant, but the program may test identity, so read it again."""
        origin = self._origins.get(id(constant)) if _has_identity(constant) else None
        if origin is None and self._holds_read(constant):
            return self._writer.assign(f"({self._listed(constant)})")
        if origin is None:
            return self._writer.bind(constant)
        if type(origin) is not Read:
            return f"{self._name(origin[0])}[{origin[1]}]"
        operands = [
            f"old[{self._position(x)}]" if type(x) is Slot else self._writer.bind(x)
            for x in (constant, origin.function, *origin.operands)
        ]
        return self._writer.assign(f"{self._writer.bind(_read_again)}({', '.join(operands)})")

    def _holds_read(self, constant: Any) -> bool:
        parts = filter(_has_identity, constant if type(constant) is tuple else ())
        return any(id(part) in self._origins or self._holds_read(part) for part in parts)

    @functools.cached_property
    def _origins(self) -> dict[int, Read | tuple[Any, int]]:
        """Map a constant's id to the read that gave it, or to its tuple and index."""
        literals = {id(x) for code in self._ledger.sources for x in code.co_consts + code.co_names}
        origins: dict[int, Read | tuple[Any, int]] = {}
        pending: list[tuple[Any, Any]] = [
            (read.expected, read)
            for read in self._ledger.reads
            if type(read.expected) in EQUAL_WHEN_ALIKE and read.function in _GETTERS
        ]
        for value, origin in pending:
            if id(value) not in origins and id(value) not in literals:
                origins[id(value)] = origin
                if type(value) is tuple:
                    pending += [(part, (value, index)) for index, part in enumerate(value)]
        return origins

    def _name_parts_first(self, value: Any) -> None:
        """Name the innermost parts first, so that deep tuples and strings need no recursion."""
        pending = [value]
        while pending:
            unnamed = [x for x in self._parts(pending[-1]) if id(x) not in self._names]
            unnamed = [x for x in unnamed if self._parts(x)]
            if unnamed:
                pending += reversed(unnamed)
            elif (last := pending.pop()) is not value:
                self._name(last)

    def _parts(self, value: Any) -> Sequence[Any]:
        """List what must exist before a new immutable value can be made."""
        if self._ledger.is_old(value):
            return ()
        if (maker := self._ledger.makers.get(id(value))) is not None:
            return maker.args
        if issubclass(type(value), frozenset):
            return elements(value)
        return tuple(tuple.__iter__(value)) if issubclass(type(value), tuple) else ()

    def _call(self, function: Any, *args: Any) -> str:
        return f"{self._writer.bind(function)}({self._listed(args)})"

    def _listed(self, values: Iterable[Any]) -> str:
        return "".join([f"{self._name(value)}, " for value in values])

    def _construction(self, value: Any) -> str:
        kind = type(value)
        if id(value) in self._ledger.borrowed:
            raise _not_rebuildable(value)
        if kind is tuple:
            return f"({self._listed(value)})"
        if (maker := self._ledger.makers.get(id(value))) is not None:
            return self._call(maker.function, *maker.args)
        if kind is slice:
            return self._call(slice, value.start, value.stop, value.step)
        if kind is types.MethodType:
            return self._call(kind, value.__func__, value.__self__)
        if kind is weakref.ref:
            return self._call(_dead_reference) if value() is None else self._call(kind, value())
        if kind in BOUND_C_METHOD_TYPES:
            receiver = value.__self__
            if (descriptor := unbound_method(value, receiver, value.__name__)) is not None:
                return self._call(descriptor.__get__, receiver, type(receiver))

        self._unfilled.append(value)
        base: Any = native_base(kind)
        if kind is types.CellType:
            return self._call(kind)
        if kind is types.FunctionType:
            closure = value.__closure__
            return self._call(kind, value.__code__, value.__globals__, None, None, closure)
        if base is functools.partial:
            return self._call(base.__new__, kind, id)  # Filling it replaces `id`.
        if issubclass(base, tuple):
            return self._call(base.__new__, kind, tuple(tuple.__iter__(value)))
        if base is frozenset:
            return self._call(base.__new__, kind, self._ledger.in_order_of_insertion(value))
        if base in SCALAR_TYPES:
            return self._call(base.__new__, kind, *base.__getnewargs__(value))
        is_plain = base in (object, list, set, collections.deque, types.SimpleNamespace, *_MAPPINGS)
        if not is_plain:
            raise _not_rebuildable(value)
        return self._call(base.__new__, kind)

    def _fill(self, value: Any) -> None:
        kind = type(value)
        base: Any = native_base(kind)
        if issubclass(kind, self._computed_types) and kind not in self._computed_types:
            self._fill_attributes.append(self._call(_set_class, value, kind))
        self._fill_fields(value, kind)
        lines = self._fill_items
        if base in _MAPPINGS:
            for key in elements(value):
                lines.append(self._call(base.__setitem__, value, key, dict.__getitem__(value, key)))
        elif base is collections.deque:
            lines.append(self._call(base.__init__, value, elements(value), value.maxlen))
        elif base is list:
            lines.append(self._call(base.__init__, value, elements(value)))
        elif base is set:
            members = self._ledger.in_order_of_insertion(value)
            lines.append(self._call(base.__init__, value, members))

    def _fill_fields(self, value: Any, kind: type) -> None:
        lines = self._fill_attributes
        if isinstance(value, functools.partial):
            state = (value.func, value.args, value.keywords, None)
            lines.append(self._call(vars(functools.partial)["__setstate__"], value, state))
        for descriptor in () if self._comes_with_slots(kind) else _field_descriptors(kind):
            try:
                content = descriptor.__get__(value)
            except (AttributeError, ValueError):
                continue  # The slot is unset or the cell is empty.
            self._fields.append((descriptor, value, content))
            lines.append(self._call(type(descriptor).__set__, descriptor, value, content))
        namespace = object.__getattribute__(value, "__dict__") if kind.__dictoffset__ else MISSING
        if namespace is MISSING or (not namespace and id(namespace) not in self._names):
            return
        if kind is types.SimpleNamespace:
            lines.append(f"{self._name(value)}.__dict__.update({self._pairs(namespace)})")
        elif self._ledger.is_old(namespace) or id(namespace) in self._names:
            lines.append(self._call(object.__setattr__, value, "__dict__", namespace))
        else:
            owner = self._call(object.__getattribute__, value, "__dict__")
            name = self._names[id(namespace)] = self._writer.assign(owner)
            lines.append(f"{name}.update({self._pairs(namespace)})")

    def _pairs(self, mapping: dict[Any, Any]) -> str:
        pairs = [f"{self._name(key)}: {self._name(item)}" for key, item in mapping.items()]
        return f"{{{', '.join(pairs)}}}"


def _has_identity(constant: Any) -> bool:
    kind = type(constant)
    return kind in EQUAL_WHEN_ALIKE and not (kind is int and constant in SHARED_INTS)


def _read_again(constant: Any, function: Any, *operands: Any) -> Any:
    """Another thread may have changed the place since the guards looked."""
    try:
        value = function(*operands)
    except IndexError:
        return constant
    return value if value is constant or same_value(value, constant) else constant


def _dead_reference() -> weakref.ref[Any]:
    return weakref.ref(set())


def _field_descriptors(kind: type) -> list[Any]:
    """List the descriptors of what an instance holds outside its dict and its items."""
    if kind is types.FunctionType:
        return [vars(kind)[f"__{name}__"] for name in _FUNCTION_FIELDS.split()]
    if kind is types.CellType:
        return [vars(kind)["cell_contents"]]
    if issubclass(kind, collections.defaultdict):
        return [*slot_descriptors(kind), vars(collections.defaultdict)["default_factory"]]
    return slot_descriptors(kind)
