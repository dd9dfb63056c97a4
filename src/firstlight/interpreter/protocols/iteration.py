"""Python's iteration protocol.

A new C iterator is safe to advance, because its model has guarded what it iterates over. An old one
is not, because guards cannot read its position.
"""

from __future__ import annotations

import functools
import itertools
import operator
import types
from collections.abc import Iterator
from typing import Any

from firstlight.diagnostics import Reason
from firstlight.interpreter.breaks.iterators import SEQUENCE_ITERATORS, UNKNOWN, advance_old
from firstlight.interpreter.machine import Machine
from firstlight.interpreter.native.faults import fail, relay
from firstlight.interpreter.protocols import attributes, exceptions, operators
from firstlight.interpreter.state.escapes import guard_contents
from firstlight.interpreter.state.values import MISSING, describe


def iterator(vm: Machine, value: Any) -> Any:
    if not vm.is_recording:
        return vm.native(iter, (value,))
    if type(value) is tuple or type(value) is range:
        return iter(guard_contents(vm, value))
    method = attributes.special(vm, value, "__iter__")
    if method is MISSING or method is None:
        if method is None or vm.lookup(type(value), "__getitem__") is MISSING:
            fail(iter, value)
        return _by_index(vm, value)
    result = vm.call(method)
    if vm.lookup(type(result), "__next__") is MISSING:
        raise TypeError(f"iter() returned non-iterator of type '{type(result).__name__}'")
    return result


def is_iterable(vm: Machine, value: Any) -> bool:
    return any(vm.lookup(type(value), name) is not MISSING for name in ("__iter__", "__getitem__"))


def advance(vm: Machine, source: Any) -> Any:
    """The next value, or MISSING."""
    if not vm.is_recording:
        return vm.native(next, (source, MISSING))
    if vm.ledger.is_old(source) and (value := advance_old(vm, source)) is not UNKNOWN:
        return value
    if _is_native(vm, source):
        return relay(next, source, MISSING)
    try:
        return vm.call(next, source)
    except StopIteration:
        return MISSING


def native_iterator(vm: Machine, value: Any) -> Iterator[Any]:
    """An iterator over the value that C code may drive."""
    source = iterator(vm, value)
    if type(source) not in SEQUENCE_ITERATORS:  # These neither fail nor call anything.
        return _Followed(vm, source)
    require_new(vm, source)
    vm.ledger.actions += source is value  # Driving the program's own iterator uses it up.
    return source


def followed_source(value: Any) -> Any:
    return value._source if type(value) is _Followed else value


def delegate(vm: Machine, value: Any) -> Iterator[Any]:
    """The iterator that ``yield from value`` delegates to."""
    is_generator = type(value) is types.GeneratorType
    return require_new(vm, value) if is_generator else native_iterator(vm, value)


class _Followed:
    """Takes each step of an iterator through the machine."""

    def __init__(self, vm: Machine, source: Any) -> None:
        self._vm, self._source = vm, source

    def __iter__(self) -> _Followed:
        return self

    def __next__(self) -> Any:
        vm, source = self._vm, self._source
        is_native = vm.is_recording and _is_native(vm, source)
        return relay(next, source) if is_native else vm.call(next, source)

    def __getattr__(self, name: str) -> Any:
        if name not in ("send", "throw", "close"):  # `yield from` forwards these.
            raise AttributeError(name)
        return functools.partial(self._vm.call, attributes.get(self._vm, self._source, name))


def require_new(vm: Machine, source: Any) -> Any:
    if vm.ledger.is_old(source):
        vm.break_or_refuse(Reason.OPAQUE_OBJECT, f"{describe(source)} is older than the call")
    return source


def _is_native(vm: Machine, source: Any) -> bool:
    if type(vm.lookup(type(source), "__next__")) is not types.WrapperDescriptorType:
        return False
    require_new(vm, source)
    vm.ledger.actions += 1
    return True


def _by_index(vm: Machine, sequence: Any) -> Iterator[Any]:
    for position in itertools.count():
        try:
            value = operators.get_item(vm, sequence, position)
        except (IndexError, StopIteration):
            return
        yield value


def drain(vm: Machine, value: Any) -> tuple[Any, ...]:
    if type(value) is not tuple:
        return tuple(native_iterator(vm, value))
    return guard_contents(vm, value)


def starred(vm: Machine, value: Any, callee: Any = None) -> tuple[Any, ...]:
    """The values of ``*value``, in a display or in a call of ``callee``."""
    if type(value) is not tuple and not is_iterable(vm, value):
        complaint = f"after * must be an iterable, not {type(value).__name__}"
        if callee is None:
            raise TypeError(f"Value {complaint}")
        raise exceptions.bad_call(callee, f"argument {complaint}")
    return drain(vm, value)


def unpack(vm: Machine, value: Any, before: int, after: int | None) -> list[Any]:
    """The targets' values. ``after`` counts those that follow a starred one, if there is one."""
    if type(value) is not tuple and not is_iterable(vm, value):
        raise TypeError(f"cannot unpack non-iterable {type(value).__name__} object")
    source = native_iterator(vm, value)
    values = list(source if after is not None else itertools.islice(source, before + 1))
    wanted = before + (after or 0)
    if len(values) < wanted:
        bound = wanted if after is None else f"at least {wanted}"
        raise ValueError(f"not enough values to unpack (expected {bound}, got {len(values)})")
    if after is None:
        if len(values) > before:
            raise ValueError(f"too many values to unpack (expected {before})")
        return values
    end = len(values) - after
    return [*values[:before], values[before:end], *values[end:]]


def mapping_items(vm: Machine, mapping: Any) -> list[tuple[Any, Any]] | None:
    """The items of ``**mapping``, or None if it is not a mapping."""
    kind = type(mapping)
    if kind is dict or (issubclass(kind, dict) and vm.lookup(kind, "__iter__") is dict.__iter__):
        vm.ledger.whole(mapping)
        return list(dict.items(mapping))
    keys = attributes.find(vm, mapping, "keys")
    if keys is MISSING:
        return None
    return [(key, operators.get_item(vm, mapping, key)) for key in drain(vm, vm.call(keys))]


def contains(vm: Machine, container: Any, value: Any) -> bool:
    if not vm.is_recording:
        return vm.native(operator.contains, (container, value))
    if type(container) is dict and type(value) is str:
        return vm.ledger.item(container, vm.numbers.specialize(value)) is not MISSING
    method = attributes.special(vm, container, "__contains__")
    if method is None:
        fail(operator.contains, container, value)
    if method is not MISSING:
        return operators.truth(vm, vm.call(method, value))
    if not is_iterable(vm, container):
        fail(operator.contains, container, value)
    return any(
        map(equal, itertools.repeat(vm), native_iterator(vm, container), itertools.repeat(value))
    )


def equal(vm: Machine, item: Any, value: Any) -> bool:
    """Equality as containers test it: an object always equals itself."""
    if operators.identical(vm, item, value):
        return True
    return operators.truth(vm, operators.compare(vm, operators.COMPARISONS["=="], item, value))
