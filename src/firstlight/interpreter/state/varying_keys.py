"""Lets guards look into a cache with a key that holds varying integers, such as a shape.

One capture then serves all the keys that hit, and another all those that miss.
"""

from __future__ import annotations

import functools
import operator
from typing import Any

from firstlight.interpreter.machine import Machine
from firstlight.interpreter.state.ledger import make_tuple
from firstlight.interpreter.state.values import MISSING, is_constant
from firstlight.trees import VALUE_TYPES

_MAX_KEYS = 16  # of one dict in one call, since guards compare them in pairs


def is_plain_tuple(value: Any) -> bool:
    return type(value) is tuple or (type(value) in VALUE_TYPES and isinstance(value, tuple))


def parts_of(vm: Machine, key: Any) -> list[Any]:
    if not is_plain_tuple(key):
        return [key]
    vm.ledger.whole(key)
    return [x for part in key for x in parts_of(vm, part)]


def varies(vm: Machine, key: Any) -> bool:
    """Whether the key holds varying integers, and guards can make all of it."""
    if not vm.numbers.varying or not vm.numbers.holds(key):
        return False
    parts = parts_of(vm, key)
    varying = [x for x in parts if id(x) in vm.numbers.varying]
    return (
        bool(varying)
        and all(type(x) is int for x in varying)
        and all(vm.ledger.can_name(x) and not isinstance(x, tuple) for x in parts)
        and all(for_guards(vm, x) is not None for x in varying)
    )


def for_guards(vm: Machine, key: Any) -> Any:
    """Return an equal key that guards compute on each call, or None if they cannot."""
    ledger = vm.ledger
    if ledger.is_old(key) or not vm.numbers.holds(key):
        return key
    if not is_plain_tuple(key):
        return vm.host.size_for_guards(key)
    parts = [for_guards(vm, part) for part in key]
    name = (
        for_guards,
        type(key),
        *[repr(x) if is_constant(x) and not ledger.is_old(x) else id(x) for x in parts],
    )
    if name not in vm.memo:
        vm.memo[name] = copy = tuple(parts)
        ledger.derive(copy, make_tuple, *parts)
        if type(key) is not tuple:
            vm.memo[name] = type(key)(copy)
            ledger.derive(vm.memo[name], type(key), copy)
    return vm.memo[name]


def holds_tensor(vm: Machine, value: Any) -> bool:
    """A tensor that a guard finds is an input, while other values would be guarded one by one."""
    items = value if type(value) in (tuple, list) else (value,)
    return any(issubclass(type(item), vm.host.computed_types) for item in items)


def dict_key(vm: Machine, mapping: Any, key: Any) -> Any:
    """Note a key of a dict. Return its form for guards if it may go on varying, or else MISSING."""
    if vm.numbers.history is None or not vm.ledger.is_old(mapping):
        return MISSING
    constant, varying = keys_of(vm, mapping)
    if not is_constant(key):
        return MISSING
    if varies(vm, key):
        found = vm.native(dict.get, (mapping, key, MISSING))
        if found is MISSING or holds_tensor(vm, found):
            copy = for_guards(vm, key)
            varying[id(copy)] = copy, key
            return copy
    constant.append(key)
    return MISSING


def keys_of(vm: Machine, mapping: Any) -> tuple[list[Any], dict[int, Any]]:
    """The keys that the call has used in an old dict: those that are known, and those that vary."""
    if dict_key not in vm.memo:
        vm.memo[dict_key] = {}
        vm.at_finish.append(functools.partial(_relate_keys, vm))
    return vm.memo[dict_key].setdefault(id(mapping), (mapping, [], {}))[1:]


def _relate_keys(vm: Machine) -> None:
    """Guard which keys are equal, since the ledger tells items apart by the present keys."""
    dicts = vm.memo[dict_key].values()
    for mapping, constant, varying in dicts if any(varying for *_, varying in dicts) else ():
        vm.ledger.note_identity(mapping)
        others = list(dict.fromkeys(constant)) if varying else []
        for copy, key in varying.values():
            if vm.ledger.is_whole(mapping) or len(others) > _MAX_KEYS:
                vm.numbers.specialize(key)
            else:
                for other in others:
                    vm.ledger.require(copy == other, operator.eq, copy, other)
            others.append(copy)
