"""Models searching, ordering and hashing where the elements may compare in Python."""

from __future__ import annotations

import functools
import itertools
import operator
import types
from collections import OrderedDict, deque
from typing import Any

from firstlight.interpreter.machine import Machine, Model
from firstlight.interpreter.models.rules import emulate_with_callee, methods, rule
from firstlight.interpreter.native.faults import relay
from firstlight.interpreter.protocols import iteration, operators
from firstlight.interpreter.state import strings
from firstlight.interpreter.state.escapes import (
    as_key,
    as_key_of,
    dry_run,
    guard_contents,
    inspect,
    is_data,
)
from firstlight.interpreter.state.ledger import elements
from firstlight.interpreter.state.values import MISSING, is_constant

SEQUENCES = (tuple, list, deque)
_BY_METHOD = {op.method: op for op in operators.COMPARISONS.values()}


def items(vm: Machine, sequence: Any) -> tuple[Any, ...]:
    guard_contents(vm, sequence)
    is_tuple = issubclass(type(sequence), tuple)
    return tuple(tuple.__iter__(sequence)) if is_tuple else elements(sequence)


def _matches(vm: Machine, candidates: Any, value: Any) -> Any:
    return map(iteration.equal, itertools.repeat(vm), candidates, itertools.repeat(value))


def _contains(vm: Machine, function: Any, sequence: Any, value: Any, /) -> bool:
    if vm.numbers.holds(value) and strings.can_test(vm, members := items(vm, sequence), value):
        return strings.test(vm, operator.contains, members, value)
    varies = vm.numbers.varying and vm.numbers.holds((value, *items(vm, sequence)))
    if not (varies or iteration.may_be_old_nan(vm, value)) and is_data(vm, (sequence, value)):
        return relay(function, sequence, value)
    return any(_matches(vm, items(vm, sequence), value))


def _count(vm: Machine, function: Any, sequence: Any, value: Any, /) -> int:
    return sum(_matches(vm, items(vm, sequence), value))


def find(vm: Machine, function: Any, sequence: Any, value: Any, /, *bounds: Any) -> int:
    if not bounds and not is_data(vm, (sequence, value)):
        for position, is_equal in enumerate(_matches(vm, items(vm, sequence), value)):
            if is_equal:
                return position
    return rule(inspect)(vm, function, (sequence, value, *bounds), {})


def _compare_sequences(vm: Machine, function: Any, left: Any, right: Any, /) -> Any:
    kind, op = function.__objclass__, _BY_METHOD[function.__name__]
    if not issubclass(type(right), kind):
        return NotImplemented
    first, second = items(vm, left), items(vm, right)
    if not (vm.numbers.varying and vm.numbers.holds(first + second)) and is_data(vm, (left, right)):
        return relay(function, left, right)
    is_equality = op.method == op.reflected
    # Tuples compare their common part even if their lengths differ.
    if kind is tuple or not is_equality or len(first) == len(second):
        for pair in zip(first, second, strict=False):
            if not iteration.equal(vm, *pair):
                return op.symbol == "!=" if is_equality else operators.compare(vm, op, *pair)
    return op.function(len(first), len(second))


def _compare_dicts(vm: Machine, function: Any, left: Any, right: Any, /) -> Any:
    if not issubclass(type(right), dict):
        return NotImplemented
    is_equal = len(items(vm, left)) == len(items(vm, right))
    for key, value in list(dict.items(left)) if is_equal else ():
        other = vm.call(dict.get, right, key, MISSING)
        if other is MISSING or not iteration.equal(vm, value, other):
            is_equal = False
            break
    if is_equal and function.__objclass__ is not dict and isinstance(right, OrderedDict):
        is_equal = iteration.equal(vm, items(vm, left), items(vm, right))
    return is_equal == (function.__name__ == "__eq__")


class _Rank:
    """A sort key whose comparisons go through the machine."""

    def __init__(self, vm: Machine, key: Any) -> None:
        self.vm, self.key = vm, key

    def __lt__(self, other: _Rank) -> bool:
        vm = self.vm
        return operators.truth(vm, operators.compare(vm, _BY_METHOD["__lt__"], self.key, other.key))


def sort(vm: Machine, values: list[Any], key: Any, reverse: Any) -> list[Any]:
    keys = values if key is None else [vm.call(key, value) for value in values]
    ranks = keys if is_data(vm, keys) else [_Rank(vm, key) for key in keys]
    options = {"key": ranks.__getitem__, "reverse": inspect(vm, reverse)}
    order = vm.native(sorted, (range(len(values)),), options)
    return [values[position] for position in order]


def _call_key(vm: Machine, function: Any, wrapper: Any, obj: Any) -> Any:
    iteration.require_new(vm, wrapper)
    return function(wrapper, obj)


def _key_from(vm: Machine, function: Any, mycmp: Any) -> Any:
    return function(lambda left, right: inspect(vm, vm.call(mycmp, left, right)))


def stored_key(vm: Machine, container: Any, key: Any) -> Any:
    """Return the container's own key that equals this one, so that C finds it by identity."""
    as_key_of(vm, container, key)
    if not vm.is_recording or not _compares_in_python(vm, key):
        return key
    for stored in items(vm, container):
        same_hash = relay(hash, as_key(vm, stored)) == relay(hash, key)
        if same_hash and dry_run(vm, iteration.equal, vm, stored, key)[0] is True:
            return stored
    return key


def dry_run_equality(vm: Machine, key: Any) -> None:
    """Guard the ``__eq__`` of a key that C compares with keys hidden from the interpreter."""
    if not _compares_in_python(vm, key):
        return
    if type(method := vm.lookup(type(key), "__eq__")) is types.FunctionType:
        dry_run(vm, vm.call, method, key, key)
    else:
        for part in items(vm, key):
            dry_run_equality(vm, part)


def _compares_in_python(vm: Machine, key: Any) -> bool:
    kind = type(key)
    if is_constant(key) or issubclass(kind, vm.host.computed_types):
        return False
    if type(vm.lookup(kind, "__eq__")) is types.FunctionType:
        return True
    return issubclass(kind, tuple) and any(_compares_in_python(vm, part) for part in items(vm, key))


_COMPARISONS = " ".join(_BY_METHOD)
_KeyWrapper = type(functools.cmp_to_key(operator.sub))

MODELS: dict[Any, Model] = {
    functools.cmp_to_key: emulate_with_callee(_key_from),
    **methods(_KeyWrapper, "__call__", emulate_with_callee(_call_key)),
    **methods(_KeyWrapper, _COMPARISONS, rule(iteration.require_new)),
    **methods(SEQUENCES, "__contains__", emulate_with_callee(_contains)),
    **methods(SEQUENCES, "count", emulate_with_callee(_count)),
    **methods(SEQUENCES, "index", emulate_with_callee(find)),
    **methods(SEQUENCES, _COMPARISONS, emulate_with_callee(_compare_sequences)),
    **methods((dict, OrderedDict), "__eq__ __ne__", emulate_with_callee(_compare_dicts)),
}
