"""Tuples, lists, deques and sets.

A change that reads nothing, such as an append, is noted without a guard: a log may grow for ever.
"""

from __future__ import annotations

import collections
import itertools
import types
from typing import TYPE_CHECKING, Any

from firstlight.interpreter import iteration, operators
from firstlight.interpreter.inspection import (
    VIEWS,
    as_key,
    as_key_of,
    guard_contents,
    inspect,
    is_data,
    require_data,
)
from firstlight.interpreter.ledger import elements
from firstlight.interpreter.rules import (
    Model,
    methods,
    rule,
    spelled_out,
    spelled_out_with_function,
    unseen,
)

if TYPE_CHECKING:
    from firstlight.interpreter.machine import Machine

_deque = collections.deque
_SEQUENCES = (tuple, list, _deque)
_READS = rule(guard_contents)
_ORDERINGS = "__lt__ __le__ __gt__ __ge__"


def length(vm: Machine, function: Any, container: Any, /) -> int:
    if vm.ledger.is_untouched(container):
        return vm.ledger.location(container, (getattr, "__len__"), function)
    return function(guard_contents(vm, container))


def _position(vm: Machine, key: Any) -> Any:
    """An index, with any ``__index__`` written in Python followed."""
    if type(key) is slice:
        return slice(*[_position(vm, part) for part in (key.start, key.stop, key.step)])
    if type(key) is int or key is None:
        return inspect(vm, key)
    return operators.index(vm, key) if hasattr(type(key), "__index__") else key


def _get_item(vm: Machine, function: Any, sequence: Any, key: Any, /) -> Any:
    key = _position(vm, key)
    if type(key) is int and vm.ledger.is_untouched(sequence):
        size = function.__objclass__.__len__(sequence)
        if -size <= key < size:
            return vm.ledger.variable(sequence, key, function, key)
    return function(guard_contents(vm, sequence), key)


_store_item = rule(guard_contents, _position, unseen, writes=True)


def _set_item(vm: Machine, function: Any, sequence: Any, key: Any, value: Any, /) -> None:
    if type(key) is slice and iteration.is_iterable(vm, value):
        value = iteration.drain(vm, value)
    _store_item(vm, function, (sequence, key, value), {})


def _items(vm: Machine, sequence: Any) -> Any:
    return (
        tuple.__iter__(sequence)
        if isinstance(sequence, tuple)
        else elements(guard_contents(vm, sequence))
    )


def _contains(vm: Machine, function: Any, sequence: Any, value: Any, /) -> bool:
    if is_data(vm, (sequence, value)):
        return function(sequence, value)
    return any(iteration.equal(vm, item, value) for item in _items(vm, sequence))


def _equality(vm: Machine, function: Any, left: Any, right: Any, /) -> Any:
    kind = function.__objclass__
    if not issubclass(type(right), kind):
        return NotImplemented
    if is_data(vm, (left, right)):
        return function(left, right)
    first, second = tuple(_items(vm, left)), tuple(_items(vm, right))
    # Tuples compare their common part even if their lengths differ.
    is_equal = (kind is tuple or len(first) == len(second)) and (
        all(map(iteration.equal, itertools.repeat(vm), first, second)) and len(first) == len(second)
    )
    return is_equal == (function.__name__ == "__eq__")


_ADDERS = {"extend": "append", "__iadd__": "append", "extendleft": "appendleft", "update": "add"}


def _extend(vm: Machine, function: Any, container: Any, /, *sources: Any) -> Any:
    """One element at a time, as a source may look at the container or fail midway."""
    kind, name = function.__objclass__, function.__name__
    if len(sources) != 1 and kind is not set:
        return function(container, *sources)  # raises the true error
    for source in sources:
        if type(source) in (*_SEQUENCES, range) and kind is not set:
            _ADDS(vm, function, (container, iteration.drain(vm, source)), {})
        elif kind is set and issubclass(type(source), (set, frozenset)):
            _UPDATES_SET(vm, function, (container, source), {})
        else:
            for item in iteration.native_iterator(vm, source):
                vm.call(vars(kind)[_ADDERS[name]], container, item)
    return container if name == "__iadd__" else None


def sort(vm: Machine, items: list[Any], key: Any, reverse: Any) -> list[Any]:
    keys = items if key is None else [vm.call(key, item) for item in items]
    options = {"key": inspect(vm, keys).__getitem__, "reverse": inspect(vm, reverse)}
    return [items[i] for i in vm.native(sorted, (range(len(items)),), options)]


def _sort_list(vm: Machine, items: Any, /, *, key: Any = None, reverse: Any = False) -> None:
    ordered = sort(vm, list(_items(vm, items)), key, reverse)
    _set_item(vm, list.__setitem__, items, slice(None), ordered)


def _set_contains(vm: Machine, function: Any, container: Any, key: Any, /) -> bool:
    as_key_of(vm, container, key)
    if type(key) in (str, int) and vm.ledger.is_untouched(container):
        return vm.ledger.location(container, key, function, key)
    return vm.native(function, (_members(vm, container), key))


def _change_member(vm: Machine, function: Any, container: Any, key: Any, /) -> None:
    if function is set.remove:
        guard_contents(vm, container)
    _ADDS(vm, function, (container, as_key_of(vm, container, key)), {})


def _members(vm: Machine, value: Any) -> Any:
    """For set algebra, which reuses the hashes that a set holds."""
    if type(value) in VIEWS:
        for key in guard_contents(vm, value):
            as_key(vm, key)
    return guard_contents(vm, value)


def _keys(vm: Machine, value: Any) -> Any:
    if issubclass(type(value), (set, frozenset)):
        return guard_contents(vm, value)
    return tuple([as_key(vm, key) for key in iteration.drain(vm, value)])


def _frozen_members(vm: Machine, value: Any) -> Any:
    """A copy for the effect to keep, as the set may go on to change."""
    value = _members(vm, value)
    return frozenset(value) if issubclass(type(value), set) else value


def _frozen_keys(vm: Machine, value: Any) -> Any:
    return _frozen_members(vm, _keys(vm, value))


def _view_operand(vm: Machine, value: Any) -> Any:
    return _members(vm, value) if type(value) in VIEWS else _keys(vm, value)


def _as_tuple(vm: Machine, value: Any = (), /) -> tuple[Any, ...]:
    return iteration.drain(vm, value)


_ADDS = rule(unseen, writes=True)
_UPDATES_SET = rule(unseen, _frozen_members, writes=True)
_SET_READERS = "union intersection difference symmetric_difference issubset issuperset isdisjoint"
_SET_OPERATORS = "__or__ __and__ __sub__ __xor__ __ror__ __rand__ __rsub__ __rxor__"
_SET_UPDATERS = "intersection_update difference_update symmetric_difference_update"

MODELS: dict[Any, Model] = {
    tuple: spelled_out(_as_tuple),
    list: rule(iteration.drain),
    set: rule(_keys),
    frozenset: rule(_keys),
    tuple.__new__: rule(unseen, iteration.drain),
    frozenset.__new__: rule(unseen, _keys),
    vars(tuple)["__getnewargs__"]: _READS,
    list.sort: spelled_out(_sort_list),
    **methods(list, "__init__", rule(unseen, iteration.drain, writes=True)),
    **methods(set, "__init__", rule(unseen, _frozen_keys, writes=True)),
    **methods(
        _deque,
        "__init__",
        rule(unseen, iteration.drain, inspect, writes=True, iterable=iteration.drain),
    ),
    **methods(set, "add discard remove", spelled_out_with_function(_change_member)),
    **methods(set, "update", spelled_out_with_function(_extend)),
    **methods(set, "clear", _ADDS),
    **methods(set, "pop", rule(guard_contents, writes=True)),
    **methods(set, _SET_UPDATERS, rule(guard_contents, _frozen_keys, writes=True)),
    **methods(
        set,
        "__ior__ __iand__ __isub__ __ixor__",
        rule(guard_contents, _frozen_members, writes=True),
    ),
    **methods(types.SimpleNamespace, "__init__", rule(unseen)),
}
for _kind in _SEQUENCES:
    for _names, _model in (
        ("__len__", spelled_out_with_function(length)),
        ("__getitem__", spelled_out_with_function(_get_item)),
        ("__setitem__", spelled_out_with_function(_set_item)),
        ("__contains__", spelled_out_with_function(_contains)),
        ("__eq__ __ne__", spelled_out_with_function(_equality)),
        ("extend extendleft __iadd__", spelled_out_with_function(_extend)),
        ("__iter__ __reversed__ __add__ copy __copy__", _READS),
        ("__mul__ __rmul__", rule(guard_contents, _position)),
        (f"index count {_ORDERINGS}", rule(inspect)),
        ("__repr__", rule(require_data)),
        ("append appendleft clear reverse", _ADDS),
        ("pop popleft __delitem__ __imul__ rotate insert", _store_item),
        ("remove", rule(inspect, writes=True)),
    ):
        MODELS |= methods(_kind, _names, _model)
for _set_kind in (set, frozenset):
    for _names, _model in (
        ("__len__", spelled_out_with_function(length)),
        ("__contains__", spelled_out_with_function(_set_contains)),
        ("__iter__ copy", _READS),
        (_SET_READERS, rule(_keys)),
        (f"{_SET_OPERATORS} __eq__ __ne__ {_ORDERINGS}", rule(_members)),
        ("__repr__", rule(require_data)),
    ):
        MODELS |= methods(_set_kind, _names, _model)
for _view_kind in VIEWS:
    for _names, _model in (
        ("__len__ __iter__ __reversed__", _READS),
        ("__contains__", rule(inspect, lambda vm, key: inspect(vm, as_key(vm, key)))),
        (f"{_SET_OPERATORS} isdisjoint", rule(_view_operand)),
        (f"__eq__ __ne__ {_ORDERINGS}", rule(inspect)),
        ("__repr__", rule(require_data)),
    ):
        MODELS |= methods(_view_kind, _names, _model)
