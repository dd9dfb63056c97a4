"""The mapping and class patterns of ``match``."""

from __future__ import annotations

import sys
from typing import Any

from firstlight.interpreter.machine import Machine
from firstlight.interpreter.protocols import attributes
from firstlight.interpreter.state.values import MISSING

_MATCHES_ITSELF = 1 << 22  # This type flag lets `case int(n)` bind the subject itself.


def values_of_keys(vm: Machine, mapping: Any, keys: tuple[Any, ...]) -> tuple[Any, ...] | None:
    values, absent = [], object()
    for index, key in enumerate(keys):
        if vm.call(tuple.__contains__, keys[:index], key):
            raise ValueError(f"mapping pattern checks duplicate key ({key!r})")
        values.append(vm.call(attributes.get(vm, mapping, "get"), key, absent))
        if values[-1] is absent:
            return None
    return tuple(values)


def attributes_of_instance(
    vm: Machine, subject: Any, cls: Any, count: int, keywords: tuple[str, ...]
) -> tuple[Any, ...] | None:
    if not issubclass(type(cls), type):
        kind = "class" if sys.version_info >= (3, 12) else "type"
        raise TypeError(f"called match pattern must be a {kind}")
    if not vm.call(isinstance, subject, cls):
        return None
    positional = attributes.find(vm, cls, "__match_args__") if count else ()
    values = [subject] if positional is MISSING and cls.__flags__ & _MATCHES_ITSELF else []
    positional = () if positional is MISSING else vm.numbers.specialize(positional)
    if type(positional) is not tuple:
        got = type(positional).__name__
        raise TypeError(f"{cls.__name__}.__match_args__ must be a tuple (got {got})")
    if count > (allowed := len(positional) + len(values)):
        patterns = f"{allowed} positional sub-pattern{'s' * (allowed != 1)}"
        raise TypeError(f"{cls.__name__}() accepts {patterns} ({count} given)")
    names = (*positional[:count], *keywords)
    for index, name in enumerate(names):
        if type(name) is not str:
            raise TypeError(f"__match_args__ elements must be strings (got {type(name).__name__})")
        if name in names[:index]:
            raise TypeError(f"{cls.__name__}() got multiple sub-patterns for attribute {name!r}")
        values.append(attributes.find(vm, subject, name))
        if values[-1] is MISSING:
            return None
    return tuple(values)
