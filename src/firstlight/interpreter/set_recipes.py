"""Lets effects make a new set the way the call made it, since its order depends on that way."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from firstlight.interpreter.ledger import Write
from firstlight.interpreter.values import MISSING, is_constant

if TYPE_CHECKING:
    from firstlight.interpreter.machine import Machine

_SETS = (set, frozenset)


def note(vm: Machine, result: Any, function: Any, *operands: Any) -> Any:
    """``function(*operands)`` has given this result."""
    if vm.is_recording and type(result) in _SETS and len(result) > 1:
        copies = tuple([_as_it_is_now(vm, operand) for operand in operands])
        is_new = not vm.ledger.is_old(result) and not any(result is x for x in operands)
        if is_new and not any(copy is MISSING for copy in copies):
            _keep(vm, result, Write(function, copies))
    return result


def _as_it_is_now(vm: Machine, value: Any) -> Any:
    """What stands in effects for an operand, which the call may go on to change. Or MISSING."""
    ledger, kind = vm.ledger, type(value)
    if kind not in (*_SETS, tuple, dict):
        return MISSING
    if is_constant(value) or (kind in _SETS and ledger.is_unwritten(value)):
        return value
    if id(value) in ledger.makers:
        return _keep(vm, object(), ledger.makers[id(value)])
    # Effects fill new objects late, and a hash may read their attributes.
    computed = vm.host.computed_types
    if not all(ledger.can_name(x) or issubclass(type(x), computed) for x in value):
        return MISSING
    if kind is tuple:
        return value
    if kind is dict:
        return _keep(vm, object(), Write(dict.fromkeys, (tuple(value),)))
    return _keep(vm, object(), Write(kind, (ledger.in_order_of_insertion(value),)))


def _keep(vm: Machine, value: Any, maker: Write) -> Any:
    vm.ledger.makers[id(value)] = maker
    vm.memo[_keep, id(value)] = value  # so that the id stays its own
    return value
