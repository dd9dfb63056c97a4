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
import operator
import re
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from firstlight.diagnostics import Reason
from firstlight.interpreter.machine import Args, Kwargs, Machine, Model
from firstlight.interpreter.models import pure_results
from firstlight.interpreter.models.comparisons import dry_run_equality
from firstlight.interpreter.models.rules import emulate_with_callee, methods, rule, unread
from firstlight.interpreter.models.state import query
from firstlight.interpreter.native.faults import relay
from firstlight.interpreter.protocols import attributes, operators
from firstlight.interpreter.state import varying_keys
from firstlight.interpreter.state.escapes import as_key, inspect
from firstlight.interpreter.state.records import Write
from firstlight.interpreter.state.values import IDENTITY_TYPES, MISSING

_CACHE = type(functools.cache(id))
_MISSES_UNTIL_BREAK = 3  # Each miss of one key costs a capture.
_CALLABLE_ALIAS: Any = type(vars(Callable)["__class_getitem__"].__func__(Callable, ([], None)))
IDENTITY_TYPES.add(_CALLABLE_ALIAS)
_Keywords = tuple[tuple[str, Any], ...]


class _Entry(NamedTuple):
    """The first call in a capture that reached an entry of a cache."""

    operands: Args  # its arguments and keywords, as guards compute them
    found: Any
    result: Any  # what the program gets, which differs only in numbers that vary
    effect: Callable[..., None]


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


def _is_as_predicted(text: str, cache: Any, args: Args, keywords: _Keywords, *numbers: int) -> bool:
    result = cached_result(cache, args, keywords)
    return result is MISSING or repr(result) == text % numbers


def _holds_none(cache: Any, args: Args, keywords: _Keywords, *containers: Any) -> bool:
    return not pure_results.holds_any(cached_result(cache, args, keywords), containers)


def _is_cached(cache: Any, args: Args, keywords: _Keywords) -> bool:
    fields = _Fields.from_address(id(cache))
    return _key(fields, args, keywords) in fields.table


def _hit(cache: Any, args: Args, keywords: _Keywords) -> None:
    """Give the cache eager's count of hits and order of eviction."""
    if _is_cached(cache, args, keywords):
        _fill(cache, args, keywords)


def _fill(cache: Any, args: Args, keywords: _Keywords) -> None:
    cache(*args, **dict(keywords))


def _call_cached(vm: Machine, call: Any, cache: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A miss runs the function natively. Later calls replay for as long as its result is kept."""
    ledger, values = vm.ledger, (*args, *kwargs.values())
    is_computed = any(issubclass(type(value), vm.host.computed_types) for value in values)
    if is_computed or not ledger.is_old(cache) or _CACHE.cache_info(cache).maxsize == 0:
        return vm.opaque(call, (cache, *args), kwargs)
    varies = varying_keys.varies(vm, values)
    for value in varying_keys.parts_of(vm, values) if varies else values:
        if not (varies and id(value) in vm.numbers.varying):
            dry_run_equality(vm, inspect(vm, as_key(vm, value)))
    if not vm.is_recording:
        return vm.native(call, (cache, *args), kwargs)
    operands = varying_keys.for_guards(vm, args), varying_keys.for_guards(vm, (*kwargs.items(),))
    key = _key(_Fields.from_address(id(cache)), *operands)
    is_miss = relay(cached_result, cache, *operands) is MISSING
    if is_miss:
        _count_miss(vm, cache, key, operands)
    what = "a function under lru_cache"
    with vm.protecting_writes(what) if is_miss else contextlib.nullcontext(), vm.unrecorded(what):
        found = relay(cache, *args, **kwargs)
    if not vm.is_recording:
        return found

    entries = _entries(vm, cache)
    entry = entries.get(key)
    if entry is None or entry.found is not found:
        fills = [x for x in entries.values() if x.effect is _fill]
        may_be_evicted = bool(fills) and _CACHE.cache_info(cache).maxsize is not None
        is_followed = varies or may_be_evicted
        entry = _predicted(vm, cache, args, kwargs, operands, found) if is_followed else None
        for earlier in fills if entry is None and may_be_evicted else ():
            ledger.require(True, _is_cached, cache, *earlier.operands)  # A hit evicts nothing.
    if entry is None:
        if not varying_keys.holds_tensor(vm, found):
            vm.numbers.specialize(values)
        elif varies and is_miss and vm.breaker is not None:
            vm.breaker.cache_misses[id(cache)] += 1  # This capture serves the hits of every key.
        ledger.expect(found, cached_result, cache, *operands)
        entry = _Entry(operands, found, found, _hit)
    entries[key] = entry
    for ours, theirs in zip(operands, entry.operands, strict=True):
        if ours is not theirs and (ledger.is_old(ours) or ledger.is_old(theirs)):
            ledger.require(ours == theirs, operator.eq, ours, theirs)
    ledger.cache_hits.append(Write(entry.effect, (cache, *operands)))
    return entry.result


def _count_miss(vm: Machine, cache: Any, key: Any, operands: Args) -> None:
    """Each miss costs a capture, so frequent ones become a graph break."""
    if vm.breaker is None:
        return
    misses, varies = vm.breaker.cache_misses, any(map(vm.ledger.is_old, operands))
    misses[hash((id(cache), key))] += 1
    is_lost = misses[hash((id(cache), key))] >= _MISSES_UNTIL_BREAK
    if is_lost or (varies and misses[id(cache)] + 1 >= _MISSES_UNTIL_BREAK):
        vm.ledger.expect(MISSING, cached_result, cache, *operands)
        detail = "keeps losing this result" if is_lost else "has no result for this size yet"
        vm.break_or_refuse(Reason.OPAQUE_CALL, f"an lru_cache {detail}")


def _entries(vm: Machine, cache: Any) -> dict[Any, _Entry]:
    if (_entries, id(cache)) not in vm.memo:
        entries = vm.memo[_entries, id(cache)] = {}
        vm.at_finish.append(functools.partial(_keep_apart, vm, cache, entries))
    return vm.memo[_entries, id(cache)]


def _keep_apart(vm: Machine, cache: Any, entries: dict[Any, _Entry]) -> None:
    """Guard that two lists of the program do not become one for another key."""
    ledger, fills = vm.ledger, [x for x in entries.values() if x.effect is _fill]
    if fills and len(entries) > 1:
        ledger.read(_count_keys, *[x for entry in entries.values() for x in entry.operands])
    owners = {id(x): x for write in ledger.writes for x in write.args[:1]}.values()
    changed = [x for x in owners if type(x) in (list, dict) and ledger.is_old(x)]
    for entry in fills if changed else ():
        ledger.require(True, _holds_none, cache, *entry.operands, *changed)


def _count_keys(*operands: Any) -> int:
    return len(set(zip(operands[::2], operands[1::2], strict=True)))


def _predicted(
    vm: Machine, cache: Any, args: Args, kwargs: Kwargs, operands: Args, found: Any
) -> _Entry | None:
    function = vm.ledger.location(cache, "function", _wrapped)
    followed = pure_results.follow(vm, function, args, kwargs, found)
    if followed is None:
        return None
    result, (text, numbers) = followed
    vm.ledger.require(True, functools.partial(_is_as_predicted, text), cache, *operands, *numbers)
    return _Entry(operands, found, result, _fill)


def _wrapped(cache: Any) -> Any:
    return _Fields.from_address(id(cache)).function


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
