"""Uses a container at a key that varies, such as a loop's index or a name, without guarding it.

The guards look the key up on each call, and check what they find. So ``layers[i]`` is as good as
any other layer of its type, and the iterations of a loop share the region after a graph break.
A store at such a key needs no guard either, until the call uses the dict again.
"""

from __future__ import annotations

import opcode
from collections.abc import Callable
from typing import Any

from firstlight.interpreter.frame import Frame
from firstlight.interpreter.machine import Machine
from firstlight.interpreter.state.ledger import VaryingKey
from firstlight.interpreter.state.values import MISSING
from firstlight.interpreter.state.varying_keys import keys_of

UNFOLLOWED: Any = object()
_STORE_SUBSCR = opcode.opmap["STORE_SUBSCR"]


def follow(vm: Machine, function: Callable[..., Any], container: Any, key: Any, *rest: Any) -> Any:
    """Return ``function(container, key, *rest)``, or UNFOLLOWED if the key must be specialized."""
    ledger = vm.ledger
    if not (_varies(vm, key) and ledger.is_untouched(container)):
        return UNFOLLOWED
    value = function(container, key, *rest)
    may_be_counter = value is MISSING or type(value) in (int, float)
    if (may_be_counter and vm.frame and _stores_an_item(vm.frame)) or not _find(vm, key):
        return UNFOLLOWED  # A counter's update is atomic only at a known key.
    ledger.note_identity(container)  # A write to any key of an alias could now change the result.
    return ledger.variable(container, VaryingKey(id(key)), function, key, *rest)


def store(vm: Machine, mapping: Any, key: Any, value: Any) -> bool:
    """Set an item, and return True, if that needs no guard on the key."""
    is_possible = type(mapping) is dict and _varies(vm, key)
    if not (is_possible and vm.ledger.can_store_loosely(mapping, key) and _find(vm, key)):
        return False
    vm.ledger.store_loosely(mapping, key, value)
    if type(key) is int and vm.ledger.is_old(mapping):
        keys_of(vm, mapping)[0].append(key)  # A later read at another varying key may find it.
    return True


def _varies(vm: Machine, key: Any) -> bool:
    return id(key) in vm.numbers.varying and type(key) in (int, str)


def _find(vm: Machine, key: Any) -> bool:
    """Let the guards compute the key, and return whether they can."""
    ledger = vm.ledger
    if not ledger.is_old(key) and (maker := ledger.makers.get(id(key))) is not None:
        varying = [x for x in maker.args if vm.numbers.holds(x)]
        if all(_find(vm, x) for x in varying) and all(map(ledger.can_name, maker.args)):
            ledger.derive(key, maker.function, *maker.args)
    return ledger.is_old(key)


def _stores_an_item(frame: Frame) -> bool:
    """Whether the rest of the running line assigns to a subscript."""
    code, line = frame.code, frame.line
    for at in range(frame.at, len(code.offsets)):
        if code.line(at) != line:
            return False
        if code.source.co_code[code.offsets[at]] == _STORE_SUBSCR:
            return True
    return False
