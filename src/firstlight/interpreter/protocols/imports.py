"""Imports inside a call. Each runs once for real, and is then guarded as a read of sys.modules."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
from collections.abc import Callable
from traceback import walk_tb
from typing import Any

from firstlight.diagnostics import Reason
from firstlight.interpreter.machine import Machine
from firstlight.interpreter.native.faults import relay
from firstlight.interpreter.protocols import attributes
from firstlight.interpreter.state.values import MISSING, is_installed


def load(vm: Machine, importer: Callable[..., Any], name: str, *args: Any) -> Any:
    vm.ledger.add_constant(sys.modules)
    is_first = name not in sys.modules
    try:
        with (
            vm.protecting_writes("an import") if is_first else contextlib.nullcontext(),
            vm.unrecorded(),
        ):
            module = relay(importer, name, *args)
    except Exception as error:
        missing = error.name if type(error) is ModuleNotFoundError else None
        if missing is None or _has_run_a_module(error):
            vm.refuse(Reason.OPAQUE_CALL, f"an import raised {type(error).__name__}")
        else:
            _guard_absence(vm, missing)
        raise
    finally:
        vm.forget_classes()
        vm.ledger.item(sys.modules, name)
    # Some packages put another object in sys.modules, so its name is only a first guess.
    guess = getattr(module, "__name__", name)
    keys = (
        key
        for names in ((guess, name), sys.modules)
        for key in list(names)
        if sys.modules.get(key) is module
    )
    if vm.ledger.item(sys.modules, next(keys, name)) is not module:
        vm.refuse(Reason.OPAQUE_CALL, "an import gives something outside sys.modules")
    return module


def _has_run_a_module(error: BaseException) -> bool:
    """Whether a module's body raised. Eager runs such a body again on each import."""
    return any(frame.f_code.co_name == "<module>" for frame, _ in walk_tb(error.__traceback__))


def _guard_absence(vm: Machine, name: str) -> None:
    """Guard that the module stays missing, unless that would run the program's own finder."""
    finders = [getattr(finder, "find_spec", None) for finder in sys.meta_path]
    codes = [getattr(function, "__code__", None) for function in (*finders, *sys.path_hooks)]
    if not all(code is None or is_installed(code) for code in codes):
        vm.refuse(Reason.OPAQUE_CALL, "an import has failed, and asks the program's own finder")
    elif vm.ledger.item(sys.modules, name) is MISSING:
        with vm.unrecorded():
            search = _search_path()
            is_absent = is_missing(name, search)
        if is_absent:
            vm.ledger.expect(True, is_missing, name, search)
        else:
            vm.refuse(Reason.OPAQUE_CALL, "an import has failed on a module that exists")


def _search_path() -> tuple[Any, ...]:
    return (*map(str, sys.path), *map(id, sys.meta_path), *map(id, sys.path_hooks))


def is_missing(name: str, search: tuple[Any, ...]) -> bool:
    """A guard that imports nothing, and searches only where the capture searched."""
    package = name.rpartition(".")[0]
    if search != _search_path() or (package and package not in sys.modules):
        return False
    if package and "__path__" not in getattr(sys.modules[package], "__dict__", ()):
        return True
    return importlib.util.find_spec(name) is None


def member(vm: Machine, module: Any, name: str) -> Any:
    value = attributes.find(vm, module, name)
    if value is not MISSING:
        return value
    package = attributes.find(vm, module, "__name__")
    value = vm.ledger.item(sys.modules, f"{package}.{name}")
    if value is MISSING:
        _guard_absence(vm, f"{package}.{name}")
        path = getattr(module, "__file__", None)
        message = f"cannot import name {name!r} from {package!r} ({path or 'unknown location'})"
        raise ImportError(message, name=package, path=path)
    return value
