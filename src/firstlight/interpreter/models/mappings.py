"""Models dicts, which are guarded key by key until something looks at a whole one."""

from __future__ import annotations

import collections
import types
from collections.abc import Iterator
from typing import Any

from firstlight.interpreter.machine import Machine, Model
from firstlight.interpreter.models.comparisons import stored_key
from firstlight.interpreter.models.containers import hashable_items, length
from firstlight.interpreter.models.rules import (
    emulate,
    emulate_with_callee,
    methods,
    rule,
    unread,
)
from firstlight.interpreter.native.faults import relay
from firstlight.interpreter.protocols import attributes, iteration, operators
from firstlight.interpreter.state import lookups
from firstlight.interpreter.state.escapes import as_key, guard_contents
from firstlight.interpreter.state.ledger import proxied
from firstlight.interpreter.state.values import MISSING
from firstlight.interpreter.state.varying_keys import dict_key

_Ordered = collections.OrderedDict
_Default = collections.defaultdict
_DICTS = (dict, _Ordered, _Default)
_FACTORY = vars(_Default)["default_factory"]


def _key(vm: Machine, mapping: Any, key: Any) -> Any:
    if type(key) is not str:
        if (varying := dict_key(vm, mapping, key)) is not MISSING:
            return varying
        key = stored_key(vm, mapping, key)
        # This call is refused if the lookup still runs an `__eq__` written in Python.
        vm.native(dict.__contains__, (mapping, key))
    return vm.numbers.specialize(key)


def _lookup(vm: Machine, mapping: Any, key: Any) -> Any:
    key = _key(vm, mapping, key)
    if type(key) is str or vm.ledger.can_name(key):
        return vm.ledger.item(mapping, key)
    return dict.get(guard_contents(vm, mapping), key, MISSING)


def _read(vm: Machine, mapping: Any, key: Any) -> Any:
    """Like ``_lookup``, for a method that changes nothing."""
    value = lookups.follow(vm, dict.get, mapping, key, MISSING)
    return _lookup(vm, mapping, key) if value is lookups.UNFOLLOWED else value


def _get_item(vm: Machine, mapping: Any, key: Any, /) -> Any:
    value = _read(vm, mapping, key)
    if value is not MISSING:
        return value
    fallback = attributes.special(vm, mapping, "__missing__")
    if fallback is MISSING:
        raise KeyError(key)
    return vm.call(fallback, key)


def _contains(vm: Machine, mapping: Any, key: Any, /) -> bool:
    return _read(vm, mapping, key) is not MISSING


def _get(vm: Machine, mapping: Any, key: Any, default: Any = None, /) -> Any:
    value = _read(vm, mapping, key)
    return vm.numbers.arithmetic.note_default(default) if value is MISSING else value


def _set_item(vm: Machine, function: Any, mapping: Any, key: Any, value: Any, /) -> None:
    if not lookups.store(vm, mapping, key, value):
        key = _key(vm, mapping, key)
        vm.ledger.store(mapping, key, function, mapping, key, value)


def _remove(vm: Machine, function: Any, mapping: Any, key: Any, /, *default: Any) -> Any:
    if _lookup(vm, mapping, key) is MISSING:
        return relay(function, mapping, key, *default)  # This returns the default or raises.
    return vm.ledger.remove(mapping, key, function, mapping, key, *default)


def _put(vm: Machine, function: Any, mapping: Any, key: Any, value: Any) -> None:
    """The methods of an OrderedDict go through a subclass's overrides, and a dict's do not."""
    if function.__objclass__ is _Ordered:
        operators.set_item(vm, mapping, key, value)
    else:
        _set_item(vm, dict.__setitem__, mapping, key, value)


def _set_default(vm: Machine, function: Any, mapping: Any, key: Any, default: Any = None) -> Any:
    if function.__objclass__ is _Ordered:
        if iteration.contains(vm, mapping, key):
            return operators.get_item(vm, mapping, key)
    elif (value := _lookup(vm, mapping, key)) is not MISSING:
        return value
    _put(vm, function, mapping, key, default)
    return default


def _pairs(vm: Machine, source: Any) -> Iterator[tuple[Any, ...]]:
    pairs = iteration.mapping_items(vm, source)
    if pairs is not None:
        yield from pairs
        return
    for index, item in enumerate(iteration.native_iterator(vm, source)):
        element = f"dictionary update sequence element #{index}"
        if not iteration.is_iterable(vm, item):
            raise TypeError(f"cannot convert {element} to a sequence")
        pair = iteration.drain(vm, item)
        if len(pair) != 2:
            raise ValueError(f"{element} has length {len(pair)}; 2 is required")
        yield pair


def _update(vm: Machine, function: Any, mapping: Any, source: Any = (), /, **named: Any) -> Any:
    for pairs in (_pairs(vm, source), named.items()):
        for key, value in pairs:
            _put(vm, function, mapping, key, value)
    return mapping if function.__name__ == "__ior__" else None


def _initialize_default(
    vm: Machine, mapping: Any, factory: Any = None, source: Any = (), /, **named: Any
) -> None:
    if factory is not None and not callable(factory):
        raise TypeError("first argument must be callable or None")
    attributes.write_field(vm, _FACTORY, mapping, factory)
    _update(vm, dict.update, mapping, source, **named)


def _fill_missing(vm: Machine, mapping: Any, key: Any, /) -> Any:
    factory = attributes.read_field(vm, _FACTORY, mapping)
    if factory is None:
        raise KeyError(key)
    value = vm.call(factory)
    operators.set_item(vm, mapping, key, value)
    return value


def _to_copy(vm: Machine, mapping: Any) -> Any:
    if issubclass(type(mapping), dict):
        for key in dict.keys(guard_contents(vm, mapping)):
            as_key(vm, key)
    if issubclass(type(mapping), _Default):
        attributes.read_field(vm, _FACTORY, mapping)
    return mapping


def _count_elements(vm: Machine, mapping: Any, values: Any, /) -> None:
    for value in iteration.native_iterator(vm, values):
        count = vm.call(attributes.get(vm, mapping, "get", for_call=True), value, 0)
        count = operators.binary(vm, operators.BINARY["+"], count, 1)
        operators.set_item(vm, mapping, value, count)


def _forward(vm: Machine, function: Any, proxy: Any, /, *args: Any) -> Any:
    mapping = vm.ledger.location(proxy, "mapping", proxied)
    return vm.call(attributes.get(vm, mapping, function.__name__, for_call=True), *args)


MODELS: dict[Any, Model] = {
    **methods(_DICTS, "__getitem__", emulate(_get_item)),
    **methods(_DICTS, "get", emulate(_get)),
    **methods(_DICTS, "__contains__", emulate(_contains)),
    **methods(_DICTS, "__len__", emulate_with_callee(length)),
    **methods(_DICTS, "__setitem__", emulate_with_callee(_set_item)),
    **methods(_DICTS, "__delitem__ pop", emulate_with_callee(_remove)),
    **methods(_DICTS, "setdefault", emulate_with_callee(_set_default)),
    **methods(_DICTS, "__init__ update __ior__", emulate_with_callee(_update)),
    **methods(_DICTS, "__iter__ __reversed__ keys values items", rule(guard_contents)),
    **methods(_DICTS, "copy __copy__ __or__ __ror__", rule(_to_copy)),
    **methods(_DICTS, "clear popitem move_to_end", rule(guard_contents, as_key, writes=True)),
    vars(collections)["_count_elements"]: emulate(_count_elements),
    dict.fromkeys: rule(hashable_items, unread),
    _Ordered.fromkeys: rule(hashable_items, unread),
    types.MappingProxyType: rule(unread),
    **methods(
        types.MappingProxyType,
        "__getitem__ __contains__ __len__ __iter__ __reversed__ __eq__ __ne__ __or__ "
        "get keys values items copy",
        emulate_with_callee(_forward),
    ),
    _Default.__init__: emulate(_initialize_default),
    _Default.__missing__: emulate(_fill_missing),
}
