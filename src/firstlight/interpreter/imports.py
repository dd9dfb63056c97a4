"""Imports inside a call. They happen once for real, and are from then on reads of sys.modules."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from firstlight.diagnostics import Reason
from firstlight.interpreter import attributes
from firstlight.interpreter.faults import relay
from firstlight.interpreter.values import MISSING

if TYPE_CHECKING:
    from firstlight.interpreter.machine import Machine


def load(vm: Machine, importer: Callable[..., Any], name: str, *args: Any) -> Any:
    vm.ledger.pin(sys.modules)
    try:
        with vm.aside():
            module = relay(importer, name, *args)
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


def member(vm: Machine, module: Any, name: str) -> Any:
    value = attributes.find(vm, module, name)
    if value is not MISSING:
        return value
    package = attributes.find(vm, module, "__name__")
    value = vm.ledger.item(sys.modules, f"{package}.{name}")
    if value is MISSING:
        path = getattr(module, "__file__", None)
        message = f"cannot import name {name!r} from {package!r} ({path or 'unknown location'})"
        raise ImportError(message, name=package, path=path)
    return value
