"""Models the state that CPython keeps for a thread or for the process."""

from __future__ import annotations

import contextvars
import importlib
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
from firstlight.interpreter.state.values import MISSING

_Variable = contextvars.ContextVar
_VALUE = "value"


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


def _current(vm: Machine, variable: Any) -> Any:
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
    is_first = vm.ledger.pending_store(variable, _VALUE) is None
    token = vm.ledger.store(variable, _VALUE, function, variable, value)
    vm.memo[function, id(token)] = token, is_first
    if is_first:
        vm.ledger.makers[id(token)] = Write(function, (variable, value))
    return token


def _reset(vm: Machine, function: Any, variable: Any, token: Any, /) -> None:
    known = vm.memo.get((_Variable.set, id(token)))
    write = vm.ledger.pending_store(variable, _VALUE)
    if known is None or write is None:
        vm.opaque(function, (variable, token))
        return
    relay(function, variable, token)
    vm.ledger.makers.pop(id(token), None)
    if known[1]:
        vm.ledger.revoke(variable, _VALUE)
    else:
        write.args, write.is_dropped = (variable, token.old_value), False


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
