"""Models the state that CPython keeps for a thread or for the process."""

from __future__ import annotations

import contextvars
import gc
import importlib
import operator
import os
import sys
import threading
import types
from typing import Any

from firstlight.interpreter.machine import Args, Kwargs, Machine, Model
from firstlight.interpreter.models.rules import emulate, emulate_with_callee
from firstlight.interpreter.native.faults import relay
from firstlight.interpreter.protocols import imports
from firstlight.interpreter.state.escapes import require_data
from firstlight.interpreter.state.records import Write
from firstlight.interpreter.state.values import MISSING, is_constant

_Variable = contextvars.ContextVar
_VALUE = "value"
_PROBE = _Variable[None]("firstlight")


def query(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """Model a function that only reports on state that no recorded call can change."""
    if kwargs:
        return vm.opaque(function, args, kwargs)
    require_data(vm, args)
    key = (function, repr(args))
    with vm.unrecorded(function.__name__):
        value = relay(function, *args)
    if vm.memo.get(key, MISSING) is not value:
        vm.memo[key] = value
        vm.ledger.expect(value, function, *args)
    return value


def _changes(vm: Machine, variable: Any) -> list[tuple[Any, Write]]:
    """The call's sets and resets of the variable, each with the effect that repeats it."""
    return vm.memo.setdefault((_changes, id(variable)), [])


def _current(vm: Machine, variable: Any) -> Any:
    if _changes(vm, variable):
        return variable.get(MISSING)
    return vm.ledger.location(variable, _VALUE, _Variable.get, MISSING)


def _get(vm: Machine, variable: Any, default: Any = MISSING, /) -> Any:
    for value in (_current(vm, variable), default):
        if value is not MISSING:
            return value
    vm.ledger.location(variable, "default", _declared_default)
    return relay(variable.get)


def _declared_default(variable: Any) -> Any:
    try:
        return contextvars.Context().run(variable.get)
    except LookupError:
        return MISSING


def _set(vm: Machine, function: Any, variable: Any, value: Any, /) -> Any:
    _current(vm, variable)  # The token exposes the old value.
    vm.ledger.before_change(variable, _VALUE)
    token = relay(function, variable, value)
    vm.memo[_set, id(token)] = token
    _note_change(vm, token, function, variable, value)
    return token


def _reset(vm: Machine, function: Any, variable: Any, token: Any, /) -> None:
    ledger, changes = vm.ledger, _changes(vm, variable)
    if ledger.is_old(token) and _can_reset(variable, token):
        ledger.expect(True, _can_reset, variable, token)
        ledger.field(token, "old_value")
        ledger.note_identity(token)
        ledger.note_identity(variable)
    elif (_set, id(token)) not in vm.memo:
        vm.opaque(function, (variable, token))
        return
    ledger.before_change(variable, _VALUE)
    relay(function, variable, token)
    if changes and changes[-1][0] is token:  # The two cancel.
        changes.pop()[1].is_dropped = True
        del ledger.makers[id(token)]
    else:
        _note_change(vm, _Reset(), function, variable, token)


class _Reset:
    """Stands for the result of a reset."""


def _note_change(vm: Machine, result: Any, function: Any, variable: Any, argument: Any) -> None:
    """Effects make a token before anything holds it, so each change depends on the one before."""
    if vm.is_recording:
        changes = _changes(vm, variable)
        earlier = changes[-1][0] if changes else None
        vm.ledger.makers[id(result)] = Write(_call_after, (earlier, function, variable, argument))
        vm.ledger.repeat(operator.is_, variable, result)  # Naming the result makes the call.
        changes.append((result, vm.ledger.writes[-1]))


def _call_after(earlier: Any, function: Any, *args: Any) -> Any:
    return function(*args)


def _can_reset(variable: Any, token: Any) -> bool:
    """Whether the token is unused, and comes from this variable in this context."""
    if type(token) is not contextvars.Token or token.var is not variable:
        return False
    # Only its text says that a token is used, and that text shows the variable's default.
    if not is_constant(_declared_default(variable)) or repr(token).startswith("<Token used"):
        return False
    probe = _PROBE.set(None)
    _PROBE.reset(probe)
    return gc.get_referents(probe)[0] is gc.get_referents(token)[0]  # These are their contexts.


def _handled_exception(vm: Machine, function: Any) -> Any:
    if sys.exception() is vm.entry_exception:
        vm.ledger.read(sys.exception)
    return function()


def _import_module(vm: Machine, function: Any, name: Any, package: Any = None) -> Any:
    return imports.load(vm, function, *require_data(vm, (name, package)))


MODELS: dict[Any, Model] = {
    _Variable.get: emulate(_get),
    _Variable.set: emulate_with_callee(_set),
    _Variable.reset: emulate_with_callee(_reset),
    **dict.fromkeys((sys.exception, sys.exc_info), emulate_with_callee(_handled_exception)),
    **dict.fromkeys((threading.get_ident, os.getpid, os.cpu_count, sys.getrecursionlimit), query),
}
OVERRIDES: dict[types.CodeType, Model] = {
    importlib.import_module.__code__: emulate_with_callee(_import_module),
}
