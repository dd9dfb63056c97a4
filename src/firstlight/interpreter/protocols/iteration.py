"""Python's iteration protocol.

A new C iterator is safe to advance, because its model has guarded what it iterates over. An old one
is safe only if guards can predict its next value.
"""

from __future__ import annotations

import functools
import itertools
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

from firstlight.diagnostics import Reason
from firstlight.interpreter.breaks.iterators import (
    SEQUENCE_ITERATORS,
    UNKNOWN,
    can_peek,
    peek,
    read_part,
)
from firstlight.interpreter.frame import chain_of
from firstlight.interpreter.machine import Machine
from firstlight.interpreter.native.faults import fail, raises_for_program, relay
from firstlight.interpreter.protocols import attributes, exceptions, operators
from firstlight.interpreter.state.escapes import guard_contents
from firstlight.interpreter.state.scalars import is_real
from firstlight.interpreter.state.values import MISSING, describe
from firstlight.trees import is_number_type


def iterator(vm: Machine, value: Any) -> Any:
    if not vm.is_recording:
        return vm.native(iter, (value,))
    if type(value) is tuple:
        return iter(guard_contents(vm, value))
    if type(value) is range:
        return iter(vm.numbers.specialize(value))
    method = attributes.special(vm, value, "__iter__")
    if method is MISSING or method is None:
        if method is None or not is_iterable(vm, value):
            fail(iter, value)
        return _by_index(vm, value)
    result = vm.call(method)
    if vm.lookup(type(result), "__next__") is MISSING:
        raise TypeError(f"iter() returned non-iterator of type '{type(result).__name__}'")
    return result


def is_iterable(vm: Machine, value: Any) -> bool:
    kind = type(value)
    if vm.lookup(kind, "__iter__") is not MISSING:
        return True
    # An array library's scalar takes a subscript, but is no sequence.
    return vm.lookup(kind, "__getitem__") is not MISSING and not is_number_type(kind)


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


def advance_old(vm: Machine, source: Any) -> Any:
    """The next value, MISSING at the end, or UNKNOWN if guards cannot predict it."""
    kind, ledger = type(source), vm.ledger
    if can_peek(source):
        return _advance_predicted(vm, source, source)
    if kind not in (enumerate, zip, map, filter):
        return UNKNOWN
    if (key := (advance_old, id(source))) not in vm.memo:
        ledger.note_identity(source)
        found = ledger.read(_parts, source)
        size = ledger.location(found, len, len)
        parts = [read_part(vm, found, i) for i in range(size)]
        vm.memo[key] = parts, itertools.count()
    (first, *sources), steps = vm.memo[key]
    if kind is enumerate:
        value = _advance_counted(vm, source, *sources)
        if value is MISSING or value is UNKNOWN:
            return value
        return vm.numbers.apply(operator.add, first, next(steps)), value
    # The others have no state of their own.
    while True:
        values = list(itertools.takewhile(_is_present, (advance(vm, x) for x in sources)))
        if len(values) < len(sources):
            return _end_strictly(vm, sources, len(values)) if kind is zip and first else MISSING
        if kind is zip:
            return tuple(values) or MISSING
        try:
            if kind is map:
                return vm.call(first, *values)
            if passes(vm, first, *values):
                return values[0]
        except StopIteration:
            return MISSING


def _is_present(value: Any) -> bool:
    return value is not MISSING


def _parts(source: Any) -> list[Any]:
    """The count, strictness or function of a built-in iterator, and then its sources."""
    _, args, *state = source.__reduce__()
    if type(source) is enumerate:
        return [args[1], followed_source(args[0]), isinstance(args[0], Forwarder)]
    if type(source) is zip:
        return [any(state), *map(followed_source, args)]
    function = args[0].function if type(args[0]) is Callback else args[0]
    return [function, *map(followed_source, args[1:])]


def _advance_predicted(vm: Machine, source: Any, driver: Any) -> Any:
    value = peek(vm, source)
    if value is not UNKNOWN:
        vm.ledger.actions += 1
        relay(next, driver, None)
        vm.ledger.repeat(next, driver, None)
    return value


def _advance_counted(vm: Machine, counter: Any, source: Any, is_forwarded: bool) -> Any:
    if not is_forwarded:
        return _advance_predicted(vm, source, counter) if can_peek(source) else UNKNOWN
    if (value := advance(vm, source)) is not MISSING:
        _count(counter)
        vm.ledger.repeat(_count, counter)
    return value


def _count(counter: Any) -> None:
    """Advance an enumerate, but not its source."""
    forwarder = counter.__reduce__()[1][0]
    forwarder.skips_next = True
    next(counter)


def _end_strictly(vm: Machine, sources: list[Any], ended: int) -> Any:
    """End a strict zip, with CPython's error if one source is longer than another."""
    had_more = [True] * ended + [False]
    for source in () if ended else sources[1:]:
        had_more.append(advance(vm, source) is not MISSING)
        if had_more[-1]:
            break
    return relay(next, zip(*[range(x) for x in had_more], strict=True), MISSING)


def passes(vm: Machine, predicate: Any, value: Any) -> bool:
    return operators.truth(vm, value if predicate is None else vm.call(predicate, value))


def is_carried(vm: Machine, source: Any) -> bool:
    """Whether an old iterator is in a resumed frame's variable, so no other thread draws on it."""
    if not (vm.lifetimes.is_resumed and vm.ledger.is_old(source)):
        return False
    return any(x is source for frame in chain_of(vm.frame) for x in frame.locals)


def native_iterator(vm: Machine, value: Any) -> Iterator[Any]:
    """An iterator over the value that C code may drive."""
    if type(value) is Followed:
        return value
    source = iterator(vm, value)
    # The iterators of sequences neither fail nor call anything.
    if (carried := is_carried(vm, source)) or type(source) not in SEQUENCE_ITERATORS:
        return Followed(vm, source, carried)
    require_new(vm, source)
    vm.ledger.actions += source is value  # Driving the program's own iterator uses it up.
    return source


def followed_source(value: Any) -> Any:
    return value.source if type(value) in (Forwarder, Followed) else value


def delegate(vm: Machine, value: Any) -> Iterator[Any]:
    """The iterator that ``yield from value`` delegates to."""
    is_generator = type(value) is types.GeneratorType
    return require_new(vm, value) if is_generator else native_iterator(vm, value)


class Callback:
    """Lets C code call one of the program's functions through the machine."""

    def __init__(self, call: Callable[..., Any], function: Any) -> None:
        self._call, self.function = call, function

    @raises_for_program
    def __call__(self, *args: Any) -> Any:
        return self._call(self.function, *args)


class Forwarder:
    """Stands between an enumerate and its source, so that effects can advance each alone."""

    def __init__(self, source: Any) -> None:
        self.source, self.skips_next = source, False

    def __iter__(self) -> Forwarder:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the iterator around this one gets the source alone."""
        return iter, (self.source,)

    def __next__(self) -> Any:
        if self.skips_next:
            self.skips_next = False
            return None
        return self._step()

    def _step(self) -> Any:
        return relay(next, self.source)


class Followed(Forwarder):
    """Takes each step of an iterator through the machine."""

    def __init__(self, vm: Machine, source: Any, is_carried: bool) -> None:
        super().__init__(source)
        self._vm, self._is_carried = vm, is_carried

    def _step(self) -> Any:
        vm, source = self._vm, self.source
        if self._is_carried and (value := next_of_old(vm, source)) is not UNKNOWN:
            return value
        is_native = vm.is_recording and _is_native(vm, source)
        return relay(next, source) if is_native else vm.call(next, source)

    def __getattr__(self, name: str) -> Any:
        if name not in ("send", "throw", "close"):  # `yield from` forwards these.
            raise AttributeError(name)
        return functools.partial(self._vm.call, attributes.get(self._vm, self.source, name))


def next_of_old(vm: Machine, source: Any) -> Any:
    """Like ``advance_old``, but it raises StopIteration at the end."""
    value = advance_old(vm, source) if vm.ledger.is_old(source) else UNKNOWN
    if value is MISSING:
        raise StopIteration
    return value


def require_new(vm: Machine, source: Any) -> Any:
    """A generator from an earlier region counts as new once its state is guarded."""
    if not vm.ledger.is_old(source):
        return source
    if not (type(source) is types.GeneratorType and vm.breaker and vm.breaker.adopt(source)):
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
    if type(container) is dict and type(value) is str and id(value) not in vm.numbers.varying:
        return vm.ledger.item(container, value) is not MISSING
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
    may_be_nans = may_be_old_nan(vm, item) and may_be_old_nan(vm, value)
    if not may_be_nans and operators.identical(vm, item, value):
        return True
    if operators.truth(vm, operators.compare(vm, operators.COMPARISONS["=="], item, value)):
        return True
    return may_be_nans and operators.is_same_object(vm, item, value)


def may_be_old_nan(vm: Machine, value: Any) -> bool:
    """Whether some call may find a NaN in this value's place."""
    if not is_real(value) or hasattr(value, "__index__"):
        return False
    return id(value) in vm.numbers.originals if vm.numbers.holds(value) else bool(value != value)
