"""Guards what C code could learn from a value, before the value is handed to it."""

from __future__ import annotations

import collections
import functools
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from firstlight.diagnostics import Reason
from firstlight.interpreter.machine import Machine
from firstlight.interpreter.native.faults import DryRunFailed, Retry, relay
from firstlight.interpreter.state.ledger import CONTAINERS, elements, proxied
from firstlight.interpreter.state.values import (
    IDENTITY_TYPES,
    MISSING,
    SCALAR_TYPES,
    describe,
    is_constant,
    is_immutable_class,
    native_base,
)
from firstlight.trees import VALUE_TYPES

VIEWS: tuple[type, ...] = tuple(
    type(view)
    for mapping in (dict[Any, Any](), collections.OrderedDict[Any, Any]())
    for view in (mapping.keys(), mapping.values(), mapping.items())
)
# C compares and hashes these by address alone.
_BY_ADDRESS = {object, property, functools.partial, types.FunctionType, types.ModuleType}
TRANSPARENT_TYPES = {*_BY_ADDRESS, types.MethodWrapperType, *SCALAR_TYPES}  # The host adds more.


def guard_contents(vm: Machine, value: Any) -> Any:
    """Guard a container for C code that takes its elements without looking into them."""
    kind = type(value)
    if kind is tuple or issubclass(kind, CONTAINERS):
        vm.ledger.whole(value)
    elif kind in VIEWS and vm.ledger.is_old(value):
        vm.refuse(Reason.OPAQUE_OBJECT, f"{describe(value)} is older than the call")
    elif kind in VIEWS:
        vm.ledger.whole(proxied(value))  # It may have changed since the view was made.
    return value


def inspect(vm: Machine, value: Any) -> Any:
    """Guard a value and all that it holds, for C code that compares or converts it."""
    for leaf in _leaves(vm, value):
        kind = type(leaf)
        if kind is weakref.ref:  # It compares as its referent does.
            inspect(vm, leaf())
        elif (
            not issubclass(kind, vm.host.computed_types)
            and native_base(kind) not in TRANSPARENT_TYPES
        ):
            vm.refuse(Reason.OPAQUE_OBJECT, f"C code looks into {describe(leaf)}")
        vm.ledger.note_identity(leaf)
        vm.lookup(kind, "__eq__")
    return value


def require_data(vm: Machine, value: Any) -> Any:
    """Guard a value that C code prints, and refuse an object whose text may show an address."""
    for leaf in _leaves(vm, value):
        if not issubclass(type(leaf), SCALAR_TYPES):
            vm.refuse(Reason.OPAQUE_OBJECT, f"C code prints {describe(leaf)}")
    return value


def is_data(vm: Machine, value: Any) -> bool:
    """Whether the value holds only constants and built-in containers. If so, guard it."""
    return not vm.addresses and next(_leaves(vm, value, with_subclasses=True), None) is None


def _leaves(vm: Machine, value: Any, with_subclasses: bool = False) -> Iterator[Any]:
    """Guard the containers and constants in a value, and yield everything else."""
    pending, seen = [value], {}  # Holding the values keeps their ids from being reused.
    while pending:
        value = pending.pop()
        kind = type(value)
        if kind in VALUE_TYPES or kind in IDENTITY_TYPES:
            if id(value) in vm.numbers.varying or issubclass(kind, tuple):
                vm.numbers.specialize(value)
            elif kind is int and value in vm.addresses:
                guard_identity(vm, vm.addresses[value])
        elif id(value) in vm.numbers.varying and kind is not tuple:
            vm.numbers.specialize(value)
        elif id(value) in seen:
            continue
        elif with_subclasses and not is_immutable_class(kind) and not is_constant(value):
            yield value
        elif issubclass(kind, tuple):
            seen[id(value)] = guard_contents(vm, value)
            pending += tuple.__iter__(value)
        elif kind is slice:
            pending += (value.start, value.stop, value.step)
        elif issubclass(kind, CONTAINERS) or kind in VIEWS:
            seen[id(value)] = guard_contents(vm, value)
            pending += relay(tuple, value) if kind in VIEWS else elements(value)
            if issubclass(kind, dict):
                pending += dict.values(value)
        elif not is_constant(value):
            yield value


def as_key(vm: Machine, key: Any) -> Any:
    """Guard a key that C code hashes. This does not cover an ``__eq__`` written in Python."""
    kind = type(key)
    if kind in VALUE_TYPES or kind in IDENTITY_TYPES or not vm.is_recording:
        return vm.numbers.specialize(key)
    hasher = vm.lookup(type(vm.numbers.specialize(key)), "__hash__")
    if type(hasher) is types.FunctionType:
        dry_run(vm, vm.call, hasher, key)  # This guards all that the method reads.
        vm.trusted.add(hasher.__code__)
    elif issubclass(kind, tuple):
        for part in tuple.__iter__(key):
            as_key(vm, part)
    elif issubclass(kind, weakref.ref):
        as_key(vm, weakref.ref.__call__(key))
    elif hasher is not None and not is_constant(key):
        inspect(vm, key)
        if vm.hashed is not None and not issubclass(kind, SCALAR_TYPES):
            vm.hashed += _addresses_hashed_in_c(vm, key)
    if not issubclass(kind, tuple):
        vm.ledger.note_identity(key)
    return key


def dry_run(vm: Machine, function: Callable[..., Any], *args: Any) -> tuple[Any, list[Any]]:
    """Interpret a key's method that C will call again, and that must therefore have no effects.

    Return its result, or MISSING after a refusal, and the objects whose addresses it used.
    """
    if vm.hashed is not None:
        return function(*args), vm.hashed
    actions = vm.ledger.actions, vm.actions_before
    vm.hashed = hashed = list[Any]()
    try:
        return function(*args), hashed
    except DryRunFailed:
        pass
    finally:
        vm.hashed, (vm.ledger.actions, vm.actions_before) = None, actions
    vm.break_or_refuse(Reason.HIDDEN_CALLBACK, "a key's __hash__ or __eq__ has effects")
    if vm.frame is not None and vm.ledger.actions == vm.actions_before:
        raise Retry
    return MISSING, []


def _addresses_hashed_in_c(vm: Machine, key: Any) -> list[Any]:
    if issubclass(type(key), frozenset):
        for member in elements(key):
            as_key(vm, member)
        return []
    return [key.__self__, key.__func__] if type(key) is types.MethodType else [key]


def guard_order(vm: Machine, container: Any) -> Any:
    """Guard the iteration order of a set, which follows the hashes of its members."""
    members = elements(guard_contents(vm, container))
    if len(members) < 2 or not vm.is_recording or vm.ledger.is_unwritten(container):
        return container
    _, hashed = dry_run(vm, lambda: [as_key(vm, member) for member in members])
    if not all(vm.ledger.is_old(value) or is_constant(value) for value in hashed):
        detail = "the order of a set depends on the addresses of new objects"
        vm.break_or_refuse(Reason.OPAQUE_OBJECT, detail)
    for value in hashed:
        guard_identity(vm, value)
    return container


def as_key_of(vm: Machine, container: Any, key: Any) -> Any:
    """Like ``as_key``, but guard the ids in the key, as an old container may hold stale ids."""
    if vm.addresses and vm.ledger.is_old(container):
        collections.deque(_leaves(vm, key), maxlen=0)
    return as_key(vm, key)


def address_of(vm: Machine, value: Any) -> int:
    """Return the id that eager would see, which for a copy is that of its original."""
    return id(vm.numbers.originals.get(id(value), value))


def note_address(vm: Machine, value: Any) -> None:
    """Note that the program has taken an id. Equal values may share one in some calls only."""
    if note_address not in vm.memo:
        vm.memo[note_address] = {}
        vm.at_finish.append(functools.partial(_guard_sharing, vm))
    vm.memo[note_address][id(value)] = value


def _guard_sharing(vm: Machine) -> None:
    values = list(filter(vm.ledger.can_find, vm.memo[note_address].values()))
    if len(values) > 1 and any(id(value) in vm.numbers.originals for value in values):
        originals = [vm.numbers.originals.get(id(value), value) for value in values]
        vm.ledger.require(_first_positions(*originals), _first_positions, *values)


def _first_positions(*values: Any) -> tuple[int, ...]:
    first: dict[int, int] = {}
    return tuple([first.setdefault(id(value), i) for i, value in enumerate(values)])


def guard_identity(vm: Machine, value: Any) -> None:
    """Guard the numeric value of an object's id."""
    address = address_of(vm, value)
    vm.addresses.pop(address, None)
    if vm.ledger.is_old(value) or is_constant(value):
        vm.ledger.expect(address, id, value)
    else:
        vm.refuse(Reason.OPAQUE_OBJECT, f"the address of {describe(value)} is used")
