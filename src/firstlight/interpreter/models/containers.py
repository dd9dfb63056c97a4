"""Models tuples, lists, deques and sets.

A change that reads nothing, such as an append, needs no guard, so a log may grow for ever.
"""

from __future__ import annotations

import bisect
import collections
import heapq
import operator
import types
from collections.abc import Iterable
from typing import Any

from firstlight.interpreter.machine import Args, Kwargs, Machine, Model
from firstlight.interpreter.models.comparisons import SEQUENCES, items, sort, stored_key
from firstlight.interpreter.models.rules import (
    Mode,
    emulate,
    emulate_with_callee,
    methods,
    rule,
    unread,
)
from firstlight.interpreter.native.faults import fail, relay
from firstlight.interpreter.protocols import iteration, operators
from firstlight.interpreter.state import lookups, set_order, strings
from firstlight.interpreter.state.escapes import VIEWS, as_key, guard_contents, guard_order, inspect
from firstlight.interpreter.state.lookups import UNFOLLOWED
from firstlight.interpreter.state.values import MISSING

_deque = collections.deque
_SETS = (set, frozenset)
_READS = rule(guard_contents)
_ORDERINGS = "__lt__ __le__ __gt__ __ge__"


def length(vm: Machine, function: Any, container: Any, /) -> int:
    if issubclass(type(container), tuple) and id(container) not in vm.ledger.copies.sealed:
        return function(container)
    return vm.ledger.length(container, function)


def _position(vm: Machine, key: Any) -> Any:
    """Guard an index, interpreting any ``__index__`` that is written in Python."""
    if type(key) is slice:
        return slice(*[_position(vm, part) for part in (key.start, key.stop, key.step)])
    if type(key) is int or key is None:
        return inspect(vm, key)
    return operators.index(vm, key) if vm.lookup(type(key), "__index__") is not MISSING else key


def _subscript(vm: Machine, function: Any, key: Any) -> Any:
    key = _position(vm, key)
    if not issubclass(type(key), int) and function.__objclass__ is _deque:
        fail(operator.getitem, _deque(), key)  # The method's own error text differs.
    return key


def _get_item(vm: Machine, function: Any, sequence: Any, key: Any, /) -> Any:
    fits = type(key) is int and type(sequence) is list and -len(sequence) <= key < len(sequence)
    if fits and (value := lookups.follow(vm, function, sequence, key)) is not UNFOLLOWED:
        return value
    key = _subscript(vm, function, key)
    if type(key) is int and vm.ledger.is_untouched(sequence):
        size = function.__objclass__.__len__(sequence)
        if -size <= key < size:
            return vm.ledger.variable(sequence, key, function, key)
    elif type(key) is int and (growth := vm.ledger.growth(sequence)) is not None:
        if -growth <= key < 0:
            return sequence[key]
        if 0 <= key < len(sequence) - growth:
            return vm.ledger.variable(sequence, key, function, key)
    return relay(function, guard_contents(vm, sequence), key)


_store_item = rule(guard_contents, _position, unread, writes=True)


def _set_item(vm: Machine, function: Any, sequence: Any, key: Any, value: Any, /) -> None:
    key = _subscript(vm, function, key)
    if type(key) is slice and iteration.is_iterable(vm, value):
        value = iteration.drain(vm, value)
    growth = vm.ledger.growth(sequence) if type(key) is int and key >= 0 else None
    # Guard only that the index is in range, as a list often holds a counter.
    if growth is not None and vm.numbers.apply(operator.lt, key + growth, vm.call(len, sequence)):
        vm.ledger.change_in_place(sequence, key, value)
    else:
        _store_item(vm, function, (sequence, key, value), {})


def _append(vm: Machine, values: Any, value: Any, /) -> None:
    if vm.ledger.growth(values) is None:
        _ADDS(vm, list.append, (values, value), {})
    else:
        vm.ledger.change_in_place(values, None, value)


def _delete_item(vm: Machine, function: Any, sequence: Any, key: Any, /) -> None:
    _store_item(vm, function, (sequence, _subscript(vm, function, key)), {})


def _pop(vm: Machine, function: Any, sequence: Any, /, *args: Any) -> Any:
    """Guard only the element that is taken, so that a stack of any height shares a capture."""
    if args or type(sequence) is not list or not (sequence and vm.ledger.is_untouched(sequence)):
        return _store_item(vm, function, (sequence, *args), {})
    value = vm.ledger.variable(sequence, -1, list.__getitem__, -1)
    _ADDS(vm, function, (sequence,), {})
    return value


_ADDERS = {"extend": "append", "__iadd__": "append", "extendleft": "appendleft", "update": "add"}


def _extend(vm: Machine, function: Any, container: Any, /, *sources: Any) -> Any:
    """Add one element at a time, as a source may look at the container or fail midway."""
    kind, name = function.__objclass__, function.__name__
    if len(sources) != 1 and kind is not set:
        fail(function, container, *sources)
    for source in sources:
        if kind is list and vm.ledger.extend_unseen(container, source):
            continue
        if type(source) in (*SEQUENCES, range) and kind is not set:
            _ADDS(vm, function, (container, iteration.drain(vm, source)), {})
        elif kind is set and issubclass(type(source), _SETS):
            set_order.change(vm, function, container, _members(vm, source))
        else:
            for item in iteration.native_iterator(vm, source):
                vm.call(vars(kind)[_ADDERS[name]], container, item)
    return container if name == "__iadd__" else None


def _sort_list(vm: Machine, values: Any, /, *, key: Any = None, reverse: Any = False) -> None:
    ordered = sort(vm, list(items(vm, values)), key, reverse)
    _set_item(vm, list.__setitem__, values, slice(None), ordered)


def _remove(vm: Machine, function: Any, sequence: Any, value: Any, /) -> None:
    for position, item in enumerate(items(vm, sequence)):
        if iteration.equal(vm, item, value):
            _store_item(vm, function.__objclass__.__delitem__, (sequence, position), {})
            return
    vm.native(function, (function.__objclass__(), value))  # This raises CPython's error.


def _set_contains(vm: Machine, function: Any, container: Any, key: Any, /) -> bool:
    if not vm.ledger.is_old(container) and strings.can_test(vm, container, key):
        return strings.test(vm, function, container, key)
    if (answer := lookups.follow(vm, function, container, key)) is not UNFOLLOWED:
        return answer
    key = stored_key(vm, container, key)
    if type(key) in (str, int) and vm.ledger.is_untouched(container):
        return vm.ledger.location(container, key, function, key)
    is_found = vm.ledger.is_old(key) and vm.ledger.is_untouched(container)
    if is_found and vm.lookup(type(key), "__hash__") is object.__hash__:
        vm.ledger.note_identity(container)
        return vm.ledger.read(function, container, key)  # The set may then keep growing.
    return vm.native(function, (_members(vm, container), key))


def _change_member(vm: Machine, function: Any, container: Any, key: Any, /) -> None:
    if function is set.remove:
        guard_contents(vm, container)
    key = stored_key(vm, container, key)
    set_order.change(vm, function, container, key)
    if function is set.add and id(container) in vm.ledger.insertions:
        vm.ledger.insertions[id(container)].append(id(key))


def _members(vm: Machine, value: Any) -> Any:
    """Guard an operand of set algebra, which reuses the hashes that a set holds."""
    if type(value) in VIEWS:
        for key in relay(tuple, guard_contents(vm, value)):
            as_key(vm, key)
    return guard_contents(vm, value)


def hashable_items(vm: Machine, value: Any) -> tuple[Any, ...]:
    return tuple([as_key(vm, key) for key in iteration.drain(vm, value)])


def _keys(vm: Machine, value: Any) -> Any:
    if issubclass(type(value), _SETS):
        return guard_contents(vm, value)
    return hashable_items(vm, value)


def _view_operand(vm: Machine, value: Any) -> Any:
    return _members(vm, value) if type(value) in VIEWS else _keys(vm, value)


def _new_tuple(vm: Machine, values: Any = (), /) -> tuple[Any, ...]:
    return values if type(values) is tuple else iteration.drain(vm, values)


def _new_set(vm: Machine, values: Any = (), /) -> Any:
    if _is_copied_whole(values):
        return _copy_as(vm, set, values)
    members: set[Any] = set()
    added = []
    for value in iteration.native_iterator(vm, values):
        key = vm.numbers.specialize(value) if type(value) is str else stored_key(vm, members, value)
        vm.native(set.add, (members, key))
        added.append(key)
    return _note_insertions(vm, members, added)


def _new_frozen_set(vm: Machine, values: Any = (), /) -> Any:
    if _is_copied_whole(values):
        return _copy_as(vm, frozenset, values)
    keys = _keys(vm, values)
    return _note_insertions(vm, vm.native(frozenset, (keys,)), keys)


def _is_copied_whole(values: Any) -> bool:
    """CPython reuses the hashes of these and sizes the table once, which shows in the order."""
    return type(values) is dict or issubclass(type(values), _SETS)


def _copy_as(vm: Machine, kind: type, values: Any) -> Any:
    guard_contents(vm, values)
    for key in values if type(values) is dict else ():
        as_key(vm, key)
    return set_order.note(vm, vm.native(kind, (values,)), kind, values)


def _algebra(mode: Mode) -> Model:
    """Model a set's method that may return a new set."""

    def model(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
        args = tuple([mode(vm, arg) for arg in args])
        return set_order.note(vm, vm.native(function, args, kwargs), function, *args)

    return model


def _changes_set(first: Mode, others: Mode = unread) -> Model:
    def change(vm: Machine, function: Any, container: Any, /, *args: Any) -> Any:
        container = first(vm, container)
        return set_order.change(vm, function, container, *[others(vm, arg) for arg in args])

    return emulate_with_callee(change)


def _note_insertions(vm: Machine, members: Any, keys: Iterable[Any]) -> Any:
    if vm.is_recording:
        vm.ledger.insertions[id(members)] = list(map(id, keys))
    return members


_ADDS = rule(unread, writes=True)
_ORDERS = rule(inspect, writes=True)
_EXTENDERS = " ".join(_ADDERS)
_SET_READERS = "union intersection difference symmetric_difference issubset issuperset isdisjoint"
_SET_OPERATORS = "__or__ __and__ __sub__ __xor__ __ror__ __rand__ __rsub__ __rxor__"
_SET_UPDATERS = "intersection_update difference_update symmetric_difference_update"

MODELS: dict[Any, Model] = {
    tuple: emulate(_new_tuple),
    list: rule(iteration.drain),
    set: emulate(_new_set),
    frozenset: emulate(_new_frozen_set),
    tuple.__new__: rule(unread, iteration.drain, keywords=unread),
    frozenset.__new__: rule(unread, _keys, keywords=unread),
    vars(tuple)["__getnewargs__"]: _READS,
    **dict.fromkeys((bisect.bisect_left, bisect.bisect_right), rule(inspect)),
    **dict.fromkeys((heapq.heapify, heapq.heappop, heapq.heappush), _ORDERS),
    **dict.fromkeys((heapq.heapreplace, heapq.heappushpop, bisect.insort), _ORDERS),
    list.sort: emulate(_sort_list),
    list.__init__: rule(unread, iteration.drain, writes=True, keywords=unread),
    set.__init__: _changes_set(unread, _keys),
    _deque.__init__: rule(unread, iteration.drain, inspect, writes=True, iterable=iteration.drain),
    **methods(set, "add discard remove", emulate_with_callee(_change_member)),
    set.clear: _changes_set(unread),
    set.pop: _changes_set(guard_order),
    **methods(set, _SET_UPDATERS, _changes_set(guard_contents, _keys)),
    **methods(set, "__ior__ __iand__ __isub__ __ixor__", _changes_set(guard_contents, _members)),
    types.SimpleNamespace.__init__: rule(iteration.require_new, guard_contents, unread),
    **methods(SEQUENCES + _SETS, "__len__", emulate_with_callee(length)),
    **methods(SEQUENCES, "__getitem__", emulate_with_callee(_get_item)),
    **methods(SEQUENCES, "__setitem__", emulate_with_callee(_set_item)),
    **methods((list, _deque, set), _EXTENDERS, emulate_with_callee(_extend)),
    **methods(SEQUENCES, "__iter__ __reversed__ __add__ copy __copy__", _READS),
    **methods(SEQUENCES, "__mul__ __rmul__", rule(guard_contents, _position)),
    **methods(SEQUENCES, "append appendleft clear reverse", _ADDS),
    **methods(SEQUENCES, "__delitem__", emulate_with_callee(_delete_item)),
    **methods(SEQUENCES, "pop popleft __imul__ rotate insert", _store_item),
    **methods(SEQUENCES, "remove", emulate_with_callee(_remove)),
    **methods(_SETS, "__contains__", emulate_with_callee(_set_contains)),
    **methods(_SETS, "__iter__", rule(guard_order)),
    **methods(_SETS, "copy", _algebra(guard_contents)),
    **methods(_SETS, _SET_READERS, _algebra(_keys)),
    **methods(_SETS, f"{_SET_OPERATORS} __eq__ __ne__ {_ORDERINGS}", _algebra(_members)),
    **methods(VIEWS, "__len__ __iter__ __reversed__", _READS),
    **methods(VIEWS, "__contains__", rule(inspect, lambda vm, key: inspect(vm, as_key(vm, key)))),
    **methods(VIEWS, f"{_SET_OPERATORS} isdisjoint", _algebra(_view_operand)),
    **methods(VIEWS, f"__eq__ __ne__ {_ORDERINGS}", rule(inspect)),
    list.append: emulate(_append),
    list.pop: emulate_with_callee(_pop),
}
