"""Lets effects build a new set by the same steps as the call, since its order depends on them."""

from __future__ import annotations

from typing import Any

from firstlight.interpreter.machine import Machine
from firstlight.interpreter.state.records import Write
from firstlight.interpreter.state.values import MISSING, is_constant

_SETS = (set, frozenset)
_KEYS: type = type({}.keys())
_TAKE_A_MEMBER = (set.add, set.discard, set.remove)
_MAX_CHANGES = 64  # After more changes to one set, only its members are kept.


def note(vm: Machine, result: Any, function: Any, *operands: Any) -> Any:
    """Note that ``function(*operands)`` has made this result."""
    if vm.is_recording and type(result) in _SETS and len(result) > 1:
        copies = tuple([_snapshot(vm, operand) for operand in operands])
        is_new = not vm.ledger.is_old(result) and not any(result is x for x in operands)
        if is_new and not any(copy is MISSING for copy in copies):
            _keep(vm, result, Write(function, copies))
    return result


def change(vm: Machine, function: Any, container: Any, *operands: Any) -> Any:
    """Call a method that changes a set. The operands must be guarded already."""
    ledger = vm.ledger
    vm.lifetimes.before_change(container, function.__name__)
    is_old = ledger.is_old(container)
    maker = None if is_old else _maker_after(vm, function, container, operands)
    kept = [_for_an_effect(vm, function, operand) for operand in operands if is_old]
    ledger.before_change(container)
    result = vm.native(function, (container, *operands))
    ledger.shared.after_change(container, ())
    ledger.change(container, function, container, *kept)
    ledger.makers.pop(id(container), None)
    if maker is not None:
        _keep(vm, container, maker)
    return result


def _for_an_effect(vm: Machine, function: Any, operand: Any) -> Any:
    if function in _TAKE_A_MEMBER or not issubclass(type(operand), set):
        return operand
    copy = _snapshot(vm, operand)
    return frozenset(operand) if copy is MISSING else copy


def _maker_after(vm: Machine, function: Any, container: Any, operands: Any) -> Write | None:
    """Return how to make a new set as this change leaves it, if its members do not suffice."""
    if function is set.add and id(container) not in vm.ledger.makers:
        return None  # The ledger knows the order of insertion.
    if function not in _TAKE_A_MEMBER:
        operands = [_snapshot(vm, operand) for operand in operands]
    elif not _can_be_hashed_early(vm, operands):
        return None
    start = _snapshot(vm, container)
    if any(x is MISSING for x in (start, *operands)):
        return None
    maker = vm.ledger.makers[id(start)]
    steps = maker.args if maker.function is _make else ((maker.function, *maker.args),)
    return Write(_make, (*steps, (function, *operands))) if len(steps) <= _MAX_CHANGES else None


def _make(first: tuple[Any, ...], *changes: tuple[Any, ...]) -> Any:
    members = first[0](*first[1:])
    for method, *operands in changes:
        method(members, *operands)
    return members


def _can_be_hashed_early(vm: Machine, members: Any) -> bool:
    """Effects fill new objects late, though a hash may read them, and cannot reproduce an id."""
    computed = vm.host.computed_types
    if vm.addresses and any(type(x) is int and x in vm.addresses for x in members):
        return False
    return all(vm.ledger.can_name(x) or issubclass(type(x), computed) for x in members)


def _snapshot(vm: Machine, value: Any) -> Any:
    """Return a snapshot for effects of an operand that the call may change later, or MISSING."""
    ledger, kind = vm.ledger, type(value)
    if kind not in (*_SETS, tuple, dict, _KEYS) or not vm.is_recording:
        return MISSING
    if kind in _SETS and (is_constant(value) or ledger.is_unwritten(value)):
        return value
    if id(value) in ledger.makers:
        return _keep(vm, object(), ledger.makers[id(value)])
    if not _can_be_hashed_early(vm, value):
        return MISSING
    if kind is tuple:
        return value
    if kind is _KEYS:
        return _keep(vm, object(), Write(dict.keys, (_snapshot(vm, dict.fromkeys(value)),)))
    if kind is dict:
        return _keep(vm, object(), Write(dict.fromkeys, (tuple(value),)))
    return _keep(vm, object(), Write(kind, (ledger.in_order_of_insertion(value),)))


def _keep(vm: Machine, value: Any, maker: Write) -> Any:
    vm.ledger.makers[id(value)] = maker
    vm.memo[_keep, id(value)] = value  # Holding it keeps its id from being reused.
    return value
