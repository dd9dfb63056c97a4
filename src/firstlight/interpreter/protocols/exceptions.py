"""Raising and handling as CPython does, and the errors that instructions raise themselves."""

from __future__ import annotations

import ctypes
import sys
from typing import Any, NoReturn

from firstlight.diagnostics import Reason
from firstlight.interpreter.frame import Code
from firstlight.interpreter.machine import Machine
from firstlight.interpreter.native.faults import raises_for_program
from firstlight.interpreter.state.values import MISSING

# Setting the thread's real state keeps `__context__` and native `sys.exc_info()` correct.
_set_handled = ctypes.PYFUNCTYPE(None, ctypes.py_object)(
    ("PyErr_SetHandledException", ctypes.pythonapi)
)


def swap_handled(error: BaseException | None) -> BaseException | None:
    """Make ``error`` the exception being handled, and return the one that was."""
    previous = sys.exception()
    _set_handled(None)
    if sys.exception() is previous:
        previous = None  # A generator sees its caller's exception, but must not keep it.
    _set_handled(error)
    return previous


@raises_for_program
def propagate(error: BaseException) -> NoReturn:
    """Raise an exception again without chaining it to the one being handled."""
    context = error.__context__
    try:
        raise error
    finally:
        error.__context__ = context
        del error, context


def to_reraise(vm: Machine) -> BaseException:
    handled = vm.call(sys.exception)
    if handled is None:
        raise RuntimeError("No active exception to reraise")
    _require_new(vm, handled)
    return handled


@raises_for_program
def raise_statement(vm: Machine, error: Any, cause: Any = MISSING) -> NoReturn:
    _require_new(vm, error)
    try:
        if cause is MISSING:
            raise _instantiated(vm, error)
        raise _instantiated(vm, error) from _instantiated(vm, cause)
    finally:
        del error, cause  # Their tracebacks hold this frame, which would form a cycle.


def _require_new(vm: Machine, error: Any) -> None:
    if vm.ledger.is_old(error):
        vm.refuse(Reason.OPAQUE_OBJECT, "raising changes an exception that is older than the call")


def _instantiated(vm: Machine, error: Any) -> Any:
    if not _is_exception_class(error):
        return error
    instance = vm.call(error)
    if not issubclass(type(instance), BaseException):
        wanted = "an instance of BaseException"
        raise TypeError(f"calling {error!r} should have returned {wanted}, not {type(instance)!r}")
    return instance


def _is_exception_class(value: Any) -> bool:
    return issubclass(type(value), type) and issubclass(value, BaseException)


def matches(vm: Machine, error: BaseException, kinds: Any) -> bool:
    kinds = vm.numbers.specialize(kinds) if issubclass(type(kinds), tuple) else (kinds,)
    if not all(map(_is_exception_class, kinds)):
        raise TypeError("catching classes that do not inherit from BaseException is not allowed")
    return any(kind is ancestor for ancestor in vm.ancestry(type(error)) for kind in kinds)


def unbound(code: Code, index: int) -> NameError:
    name, where = code.names[index], "where it is not associated with a value"
    if index >= len(code.names) - len(code.source.co_freevars):
        message = f"cannot access free variable {name!r} {where} in enclosing scope"
        return NameError(message, name=name)
    return UnboundLocalError(f"cannot access local variable {name!r} {where}")


def undefined(name: str) -> NameError:
    return NameError(f"name {name!r} is not defined", name=name)


def bad_call(callee: Any, complaint: str) -> TypeError:
    name, module = getattr(callee, "__qualname__", None), getattr(callee, "__module__", None)
    if name is None:
        return TypeError(f"{callee} {complaint}")
    prefix = "" if module in (None, "builtins") else f"{module}."
    return TypeError(f"{prefix}{name}() {complaint}")
