"""Functions of the standard library that fill a cache on first use, which no replay repeats."""

from __future__ import annotations

import functools
import logging
import re
import sys
import types
from collections.abc import Callable
from typing import Any

from firstlight.interpreter.machine import Machine, Model
from firstlight.interpreter.models.rules import spelled_out_with_function
from firstlight.interpreter.models.state import query
from firstlight.interpreter.protocols import attributes, operators
from firstlight.interpreter.state.escapes import inspect
from firstlight.interpreter.state.values import IDENTITY_TYPES, MISSING

_CALLABLE_ALIAS: Any = type(vars(Callable)["__class_getitem__"].__func__(Callable, ([], None)))
IDENTITY_TYPES.add(_CALLABLE_ALIAS)


def _compile_pattern(vm: Machine, function: Any, pattern: Any, flags: Any) -> Any:
    inspect(vm, (pattern, flags))
    with vm.aside():
        return function(pattern, flags)


def _make_alias(vm: Machine, function: Any, *args: Any) -> Any:
    """``Callable[...]``, as in the annotations of a nested function. It is a constant."""
    inspect(vm, args)
    with vm.aside("a type alias"):
        return function(*args)


def _is_level_enabled(vm: Machine, function: Any, logger: Any, level: Any) -> Any:
    with vm.aside("a logger"):
        function(logger, level)
    return vm.interpret(function, (logger, level), {})


def _get_once(vm: Machine, function: Any, descriptor: Any, obj: Any, owner: Any = None) -> Any:
    """``cached_property`` without the lock, which 3.12 drops too."""
    name = attributes.get(vm, descriptor, "attrname")
    namespace = MISSING if obj is None else attributes.find(vm, obj, "__dict__")
    if name is None or type(namespace) is not dict:
        return vm.interpret(function, (descriptor, obj, owner), {})
    value = vm.ledger.item(namespace, name)
    if value is MISSING:
        value = vm.call(attributes.get(vm, descriptor, "func"), obj)
        operators.set_item(vm, namespace, name, value)
    return value


OVERRIDES: dict[types.CodeType, Model] = {
    vars(re)["_compile"].__code__: spelled_out_with_function(_compile_pattern),
    _CALLABLE_ALIAS.__new__.__code__: spelled_out_with_function(_make_alias),
    logging.getLogger.__code__: query,
    logging.Logger.isEnabledFor.__code__: spelled_out_with_function(_is_level_enabled),
}
if sys.version_info < (3, 12):
    OVERRIDES[functools.cached_property.__get__.__code__] = spelled_out_with_function(_get_once)
