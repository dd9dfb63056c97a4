"""Models the caches of the standard library, which a capture fills and a replay does not.

Guards look into the table of an ``lru_cache``, as calling it could run the function. Python cannot
see that table, so this module reads the C structures, after checking their layout.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import logging
import re
import sys
import types
from collections.abc import Callable
from typing import Any

from firstlight.diagnostics import Reason
from firstlight.interpreter.machine import Args, Machine, Model
from firstlight.interpreter.models.comparisons import dry_run_equality
from firstlight.interpreter.models.rules import emulate_with_callee, methods, rule, unread
from firstlight.interpreter.models.state import query
from firstlight.interpreter.native.faults import relay
from firstlight.interpreter.protocols import attributes, operators
from firstlight.interpreter.state.escapes import as_key, inspect
from firstlight.interpreter.state.records import Write
from firstlight.interpreter.state.values import IDENTITY_TYPES, MISSING

_CACHE = type(functools.cache(id))
_MISSES_UNTIL_BREAK = 3  # Each miss of one key costs a capture.
_CALLABLE_ALIAS: Any = type(vars(Callable)["__class_getitem__"].__func__(Callable, ([], None)))
IDENTITY_TYPES.add(_CALLABLE_ALIAS)
_Keywords = tuple[tuple[str, Any], ...]


class _Link(ctypes.Structure):
    """An entry of a bounded cache."""

    _fields_ = (
        ("header", ctypes.c_byte * object.__basicsize__),
        ("neighbours", ctypes.c_void_p * 2),
        ("hash", ctypes.c_ssize_t),
        ("key", ctypes.py_object),
        ("result", ctypes.py_object),
    )


class _Fields(ctypes.Structure):
    _fields_ = (
        ("root", _Link),
        ("call", ctypes.c_void_p),
        ("is_typed", ctypes.c_int),
        ("table", ctypes.py_object),
        ("hits", ctypes.c_ssize_t),
        ("function", ctypes.py_object),
        ("maxsize", ctypes.c_ssize_t),  # It is negative for an unbounded cache.
        ("misses", ctypes.c_ssize_t),
        ("keyword_mark", ctypes.py_object),
    )


def _has_known_layout() -> bool:
    """Compare addresses only, since following a pointer in a wrong layout could crash."""
    cache = functools.lru_cache(maxsize=5, typed=True)(repr)
    result = cache(0.5)
    referents = {id(x): x for x in gc.get_referents(cache)}

    def pointer(owner: Any, field: Any) -> int:
        return ctypes.c_size_t.from_address(id(owner) + field.offset).value

    if _CACHE.__basicsize__ < ctypes.sizeof(_Fields):
        return False
    table, fields = referents.get(pointer(cache, _Fields.table)), _Fields.from_address(id(cache))
    return (
        type(table) is dict
        and (fields.is_typed, fields.maxsize) == (1, 5)
        and type(referents.get(pointer(cache, _Fields.keyword_mark))) is object
        and [pointer(link, _Link.result) for link in table.values()] == [id(result)]
    )


def _key(fields: _Fields, args: Args, keywords: _Keywords) -> Any:
    if not keywords and not fields.is_typed:
        return args[0] if len(args) == 1 and type(args[0]) in (int, str) else args
    key = [*args, fields.keyword_mark] if keywords else [*args]
    key += [part for pair in keywords for part in pair]
    if fields.is_typed:
        key += [*map(type, args), *[type(value) for _, value in keywords]]
    return tuple(key)


def cached_result(cache: Any, args: Args, keywords: _Keywords) -> Any:
    """Return what the cache holds for a call, or MISSING."""
    fields = _Fields.from_address(id(cache))
    table, key = fields.table, _key(fields, args, keywords)
    entry = table.get(key, MISSING)
    if entry is MISSING or fields.maxsize < 0:
        return entry
    result = _Link.from_address(id(entry)).result
    # Another thread may have evicted the entry, and used its link for another key.
    return result if table.get(key) is entry else MISSING


def _hit(cache: Any, args: Args, keywords: _Keywords, count: int) -> None:
    """Give the cache eager's count of hits and order of eviction."""
    fields, named = _Fields.from_address(id(cache)), dict(keywords)
    table, key = fields.table, _key(fields, args, keywords)
    for _ in range(count):
        if key in table:
            cache(*args, **named)


def _call_cached(vm: Machine, call: Any, cache: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A miss runs the function natively. Later calls replay for as long as its result is kept."""
    ledger, values = vm.ledger, (*args, *kwargs.values())
    is_computed = any(issubclass(type(value), vm.host.computed_types) for value in values)
    if is_computed or not ledger.is_old(cache) or _CACHE.cache_info(cache).maxsize == 0:
        return vm.opaque(call, (cache, *args), kwargs)
    for value in values:
        dry_run_equality(vm, inspect(vm, as_key(vm, value)))
    if not vm.is_recording:
        return vm.native(call, (cache, *args), kwargs)
    operands = (cache, args, tuple(kwargs.items()))
    entry = id(cache), _key(_Fields.from_address(id(cache)), *operands[1:])
    is_miss = relay(cached_result, *operands) is MISSING
    if vm.breaker is not None and is_miss:
        misses = vm.breaker.cache_misses
        misses[hash(entry)] += 1
        if misses[hash(entry)] >= _MISSES_UNTIL_BREAK:
            ledger.expect(MISSING, cached_result, *operands)
            vm.break_or_refuse(Reason.OPAQUE_CALL, "an lru_cache keeps losing this result")
    what = "a function under lru_cache"
    with vm.protecting_writes(what) if is_miss else contextlib.nullcontext(), vm.unrecorded(what):
        result = relay(cache, *args, **kwargs)
    if vm.memo.get((_call_cached, entry), MISSING) is not result:
        vm.memo[_call_cached, entry] = result
        ledger.expect(result, cached_result, *operands)
    earlier = ledger.cache_hits.pop(entry, None)
    ledger.cache_hits[entry] = Write(_hit, (*operands, earlier.args[-1] + 1 if earlier else 1))
    return result


def _compile_pattern(vm: Machine, function: Any, pattern: Any, flags: Any) -> Any:
    inspect(vm, (pattern, flags))
    with vm.unrecorded():
        return function(pattern, flags)


def _make_alias(vm: Machine, function: Any, *args: Any) -> Any:
    """Make ``Callable[...]``, a constant that the annotations of nested functions often use."""
    inspect(vm, args)
    with vm.unrecorded("a type alias"):
        return function(*args)


def _is_level_enabled(vm: Machine, function: Any, logger: Any, level: Any) -> Any:
    with vm.unrecorded("a logger"):
        function(logger, level)
    return vm.interpret(function, (logger, level), {})


def _get_once(vm: Machine, function: Any, descriptor: Any, obj: Any, owner: Any = None) -> Any:
    """Emulate ``cached_property`` without its lock, which Python 3.12 drops too."""
    name = attributes.get(vm, descriptor, "attrname")
    namespace = MISSING if obj is None else attributes.find(vm, obj, "__dict__")
    if name is None or type(namespace) is not dict:
        return vm.interpret(function, (descriptor, obj, owner), {})
    value = vm.ledger.item(namespace, name)
    if value is MISSING:
        value = vm.call(attributes.get(vm, descriptor, "func"), obj)
        operators.set_item(vm, namespace, name, value)
    return value


MODELS: dict[Any, Model] = methods(_CACHE, "__get__", rule(unread))
if _has_known_layout():
    MODELS |= methods(_CACHE, "__call__", emulate_with_callee(_call_cached))
OVERRIDES: dict[types.CodeType, Model] = {
    vars(re)["_compile"].__code__: emulate_with_callee(_compile_pattern),
    _CALLABLE_ALIAS.__new__.__code__: emulate_with_callee(_make_alias),
    logging.getLogger.__code__: query,
    logging.Logger.isEnabledFor.__code__: emulate_with_callee(_is_level_enabled),
}
if sys.version_info < (3, 12):
    OVERRIDES[functools.cached_property.__get__.__code__] = emulate_with_callee(_get_once)
