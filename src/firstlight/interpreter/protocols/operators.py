"""Python's operators: which special methods are tried, and in what order."""

from __future__ import annotations

import collections
import operator
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from firstlight.diagnostics import Reason
from firstlight.interpreter.machine import Machine
from firstlight.interpreter.native.faults import fail, relay
from firstlight.interpreter.protocols import attributes
from firstlight.interpreter.state import strings
from firstlight.interpreter.state.escapes import address_of, guard_contents
from firstlight.interpreter.state.ledger import EXACT_CONTAINERS
from firstlight.interpreter.state.values import EQUAL_WHEN_ALIKE, MISSING, SHARED_INTS, is_constant
from firstlight.trees import same_value


class Unary(NamedTuple):
    function: Callable[[Any], Any]
    method: str


class Binary(NamedTuple):
    symbol: str
    function: Callable[[Any, Any], Any]
    method: str
    reflected: str
    in_place: str | None = None


POSITIVE = Unary(operator.pos, "__pos__")
NEGATIVE = Unary(operator.neg, "__neg__")
INVERT = Unary(operator.invert, "__invert__")
ABSOLUTE = Unary(abs, "__abs__")

_ARITHMETIC = {"+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod"}
_ARITHMETIC |= {"**": "pow", "@": "matmul", "&": "and", "|": "or", "^": "xor"}
_ARITHMETIC |= {"<<": "lshift", ">>": "rshift"}
BINARY = {
    symbol + suffix: Binary(
        symbol + suffix,
        getattr(operator, f"__{prefix}{name}__"),
        f"__{name}__",
        f"__r{name}__",
        f"__i{name}__" if suffix else None,
    )
    for symbol, name in _ARITHMETIC.items()
    for prefix, suffix in (("", ""), ("i", "="))
}
DIVMOD = Binary("divmod()", divmod, "__divmod__", "__rdivmod__")

_MIRRORS = {"<": "lt gt", "<=": "le ge", "==": "eq eq", "!=": "ne ne", ">": "gt lt", ">=": "ge le"}
COMPARISONS = {
    symbol: Binary(symbol, getattr(operator, name), f"__{name}__", f"__{mirror}__")
    for symbol, (name, mirror) in ((symbol, pair.split()) for symbol, pair in _MIRRORS.items())
}

_SCALARS = {int, float, bool, str, type(None)}
# CPython concatenates and repeats only after both operands have declined the arithmetic.
_SEQUENCE_METHODS = {
    id(method): name
    for kind in (list, tuple, str, bytes, bytearray, collections.deque)
    for name, method in vars(kind).items()
    if name in ("__add__", "__iadd__", "__mul__", "__imul__", "__rmul__")
}
_REPEATERS = {key for key, name in _SEQUENCE_METHODS.items() if "mul" in name}


def unary(vm: Machine, op: Unary, value: Any) -> Any:
    if id(value) in vm.numbers.varying:
        return vm.numbers.apply(op.function, value)
    method = attributes.special(vm, value, op.method) if vm.is_recording else MISSING
    return vm.native(op.function, (value,)) if method is MISSING else vm.call(method)


def binary(vm: Machine, op: Binary, left: Any, right: Any) -> Any:
    if not vm.is_recording:
        return vm.native(op.function, (left, right))
    first, second = type(left), type(right)
    is_plain = first in _SCALARS and second in _SCALARS and first is not str
    if (is_plain or vm.numbers.are_reals(left, right)) and _no_ids(vm, left, right):
        return vm.numbers.apply(op.function, left, right)

    attempts = [(vm.lookup(first, op.method), left, right)]
    if second is not first:
        reflected = vm.lookup(second, op.reflected)
        is_subclass = first in vm.ancestry(second)
        goes_first = is_subclass and reflected is not vm.lookup(first, op.reflected)
        attempts.insert(0 if goes_first else 1, (reflected, right, left))
    if op.in_place is not None:
        attempts.insert(0, (vm.lookup(first, op.in_place), left, right))
    attempts.sort(key=lambda attempt: id(attempt[0]) in _SEQUENCE_METHODS)
    result = _first_answer(vm, attempts)
    if result is NotImplemented:
        symbol = "** or pow()" if op.symbol == "**" else op.symbol
        names = f"'{first.__name__}' and '{second.__name__}'"
        raise TypeError(f"unsupported operand type(s) for {symbol}: {names}")
    return result


def compare(vm: Machine, op: Binary, left: Any, right: Any) -> Any:
    if not vm.is_recording:
        return vm.native(op.function, (left, right))
    first, second = type(left), type(right)
    is_equality = op.method == op.reflected
    if str in (first, second) and {first, second} <= _SCALARS and strings.can_test(vm, left, right):
        return strings.test(vm, op.function, left, right)
    if (first in _SCALARS and second in _SCALARS) or vm.numbers.are_reals(left, right):
        # Two ids are equal only if the objects are the same, and that is guarded.
        compares_ids = is_equality and left in vm.addresses and right in vm.addresses
        if compares_ids:
            values = vm.addresses[left], vm.addresses[right]
            if not any(map(vm.ledger.is_old, values)):  # Old ones have guards already.
                _guard_alike(vm, *values)
        if compares_ids or _no_ids(vm, left, right):
            return vm.numbers.apply(op.function, left, right)

    attempts = [(vm.lookup(first, op.method), left, right)]
    goes_first = second is not first and first in vm.ancestry(second)
    attempts.insert(0 if goes_first else 1, (vm.lookup(second, op.reflected), right, left))
    result = _first_answer(vm, attempts)
    if result is not NotImplemented:
        return result
    if is_equality:
        return identical(vm, left, right) == (op.symbol == "==")
    names = f"'{first.__name__}' and '{second.__name__}'"
    raise TypeError(f"'{op.symbol}' not supported between instances of {names}")


def _no_ids(vm: Machine, left: Any, right: Any) -> bool:
    return left not in vm.addresses and right not in vm.addresses


def _first_answer(vm: Machine, attempts: list[tuple[Any, Any, Any]]) -> Any:
    for method, receiver, other in attempts:
        # A number returns NotImplemented here whatever its value, so do not specialize it.
        is_number = vm.numbers.are_reals(receiver)
        if is_number and issubclass(type(other), vm.host.computed_types):
            continue
        if type(receiver) is int and type(other) in (tuple, list):
            continue  # The int would decline, after guarding all of the sequence.
        if method is not MISSING:
            if id(method) in _REPEATERS and vm.lookup(type(other), "__index__") is MISSING:
                name = type(other).__name__
                raise TypeError(f"can't multiply sequence by non-int of type '{name}'")
            bound = attributes.bind(vm, method, receiver, type(receiver), for_call=True)
            result = vm.call(bound, other)
            if result is not NotImplemented:
                return result
    return NotImplemented


def truth(vm: Machine, value: Any) -> bool:
    kind = type(value)
    if kind is str and strings.can_test(vm, value):
        return strings.test(vm, bool, value)
    if kind in _SCALARS or vm.numbers.are_reals(value):
        return vm.numbers.apply(bool, value) if id(value) in vm.numbers.varying else bool(value)
    if kind is tuple and id(value) not in vm.ledger.copies.sealed:
        return bool(value)
    if kind is tuple or kind in EXACT_CONTAINERS:
        return vm.ledger.truth(value)
    if not vm.is_recording:
        return vm.native(bool, (value,))
    method = attributes.special(vm, value, "__bool__")
    if method is None:
        fail(bool, value)
    if method is MISSING:
        return vm.lookup(kind, "__len__") is MISSING or truth(vm, varying_length(vm, value))
    result = vm.call(method)
    if type(result) is not bool:
        raise TypeError(f"__bool__ should return bool, returned {type(result).__name__}")
    return result


def length(vm: Machine, value: Any) -> int:
    return vm.numbers.specialize(varying_length(vm, value))


def varying_length(vm: Machine, value: Any) -> int:
    method = attributes.special(vm, value, "__len__")
    if method is MISSING:
        fail(len, value)
    result = vm.call(method)
    if type(result) is int and id(result) in vm.numbers.varying:
        is_negative = vm.numbers.apply(operator.lt, result, 0)
        if not is_negative and vm.numbers.apply(operator.le, result, sys.maxsize):
            return result
    result = index(vm, result)
    if result < 0:
        raise ValueError("__len__() should return >= 0")
    if result > sys.maxsize:
        raise OverflowError("cannot fit 'int' into an index-sized integer")
    return operator.index(result)


def index(vm: Machine, value: Any) -> int:
    if issubclass(type(value), int):
        return operator.index(vm.numbers.specialize(value))
    method = attributes.special(vm, value, "__index__")
    if method is MISSING:
        fail(operator.index, value)
    result = vm.call(method)
    if not issubclass(type(result), int):
        raise TypeError(f"__index__ returned non-int (type {type(result).__name__})")
    return vm.numbers.specialize(result)


def identical(vm: Machine, left: Any, right: Any) -> bool:
    if left is not right and type(left) is type(right):
        if not vm.ledger.borrowed.isdisjoint((id(left), id(right))):
            left, right = (vm.numbers.originals.get(id(x), x) for x in (left, right))
            vm.refuse(Reason.OPAQUE_CALL, "the call tests the identity of an lru_cache's result")
        vm.ledger.note_identity(left)
        vm.ledger.note_identity(right)
        return vm.is_recording and vm.host.are_one(left, right)
    return left is right


def is_same_object(vm: Machine, left: Any, right: Any) -> bool:
    """``left is right``, the only operator that can tell equal constants apart."""
    kind, ledger = type(left), vm.ledger
    if kind is not type(right):
        return False
    is_shared = kind is int and left in SHARED_INTS
    has_copy = id(left) in vm.numbers.originals or id(right) in vm.numbers.originals
    if has_copy and ledger.can_find(left) and ledger.can_find(right):
        is_same = left == right if is_shared else address_of(vm, left) == address_of(vm, right)
        ledger.exact.update({id(x): x for x in (left, right) if not ledger.is_old(x)})
        ledger.require(is_same, operator.is_, left, right)
        return is_same
    if kind not in EQUAL_WHEN_ALIKE:
        return identical(vm, left, right)
    vm.numbers.specialize((left, right))
    if is_shared:
        return left == right
    _guard_alike(vm, left, right)
    return identical(vm, left, right)


def _guard_alike(vm: Machine, left: Any, right: Any) -> None:
    """Guard equal constants by identity, as they may be one object in some calls only."""
    if type(left) in EQUAL_WHEN_ALIKE and is_constant(left) and same_value(left, right):
        vm.ledger.exact.update({id(left): left, id(right): right})


def get_item(vm: Machine, owner: Any, key: Any) -> Any:
    if not vm.is_recording:
        return vm.native(operator.getitem, (owner, key))
    if type(owner) is tuple and type(key) is int:
        vm.numbers.specialize(key)
        if id(owner) in vm.ledger.copies.sealed and -len(owner) <= key < len(owner):
            return vm.ledger.read(tuple.__getitem__, owner, key)
        return relay(operator.getitem, guard_contents(vm, owner), key)
    if type(owner) is dict and type(key) is str and id(key) not in vm.numbers.varying:
        value = vm.ledger.item(owner, key)
        return fail(operator.getitem, owner, key) if value is MISSING else value
    method = attributes.special(vm, owner, "__getitem__")
    if method is MISSING and issubclass(type(owner), type):
        method = attributes.find(vm, owner, "__class_getitem__")
    if method is MISSING or method is None:
        return vm.native(operator.getitem, (owner, key))  # This raises, except for `type[...]`.
    return vm.call(method, key)


def set_item(vm: Machine, owner: Any, key: Any, value: Any) -> None:
    if type(owner) is dict and type(key) is str and id(key) not in vm.numbers.varying:
        vm.ledger.store(owner, key, dict.__setitem__, owner, key, value)
    else:
        _call_special(vm, operator.setitem, "__setitem__", owner, key, value)


def delete_item(vm: Machine, owner: Any, key: Any) -> None:
    _call_special(vm, operator.delitem, "__delitem__", owner, key)


def _call_special(vm: Machine, function: Any, name: str, owner: Any, *args: Any) -> None:
    method = attributes.special(vm, owner, name) if vm.is_recording else MISSING
    if method is MISSING:
        vm.native(function, (owner, *args))
    else:
        vm.call(method, *args)
