"""Models the built-ins that make or consume iterators."""

from __future__ import annotations

import functools
import itertools
import operator
import sys
import types
from typing import Any

from firstlight.diagnostics import Reason
from firstlight.interpreter.breaks import loops
from firstlight.interpreter.breaks.iterators import UNKNOWN
from firstlight.interpreter.machine import Args, Kwargs, Machine, Model
from firstlight.interpreter.models.comparisons import sort
from firstlight.interpreter.models.rules import (
    Mode,
    emulate,
    emulate_with_callee,
    methods,
    rule,
    unread,
)
from firstlight.interpreter.native.faults import fail, relay
from firstlight.interpreter.protocols import attributes, iteration, operators
from firstlight.interpreter.protocols.iteration import native_iterator
from firstlight.interpreter.state.escapes import inspect, is_data
from firstlight.interpreter.state.scalars import NUMBER_TYPES
from firstlight.interpreter.state.values import MISSING, describe

_ADD = operators.BINARY["+"]


def step(vm: Machine, method: Any, args: Args, kwargs: Kwargs) -> Any:
    """Model a method that advances an iterator written in C."""
    if len(args) == 1 and method.__name__ == "__next__" and iteration.is_carried(vm, args[0]):
        is_own = type(args[0]) is method.__objclass__
        if is_own and (value := iteration.next_of_old(vm, args[0])) is not UNKNOWN:
            return value
    if args:
        iteration.require_new(vm, args[0])
    vm.ledger.actions += 1
    return relay(method, *args, **kwargs)


def _iter(vm: Machine, source: Any, sentinel: Any = MISSING, /) -> Any:
    if sentinel is MISSING:
        return iteration.iterator(vm, source)
    if not callable(source):
        fail(iter, source, sentinel)
    values = map(vm.call, itertools.repeat(source))
    return itertools.takewhile(lambda value: not iteration.equal(vm, sentinel, value), values)


def _next(vm: Machine, source: Any, default: Any = MISSING, /) -> Any:
    method = attributes.special(vm, source, "__next__")
    if method is MISSING:
        fail(next, source)
    if default is MISSING:
        return vm.call(method)
    value = iteration.advance(vm, source)
    return default if value is MISSING else value


def _reversed(vm: Machine, sequence: Any, /) -> Any:
    method = attributes.special(vm, sequence, "__reversed__")
    if method is not MISSING and method is not None:
        return vm.call(method)
    kind = type(sequence)
    is_sequence = method is MISSING and vm.lookup(kind, "__getitem__") is not MISSING
    if kind is tuple:
        return reversed(iteration.drain(vm, sequence))
    if not is_sequence or kind in (str, bytes):
        return relay(reversed, vm.numbers.specialize(sequence))
    positions = reversed(range(operators.length(vm, sequence)))
    return map(_function(vm, functools.partial(operator.getitem, sequence)), positions)


def _truths(vm: Machine, function: Any, values: Any, /) -> bool:
    return function(map(functools.partial(operators.truth, vm), native_iterator(vm, values)))


def _sum(vm: Machine, values: Any, /, start: Any = 0) -> Any:
    if issubclass(type(start), (str, bytes, bytearray)):
        fail(sum, (), start)
    source, numbers = native_iterator(vm, values), list[Any]()
    # From 3.12 a run of floats is summed with compensation, so CPython must add those.
    for value in source if sys.version_info >= (3, 12) and type(start) in NUMBER_TYPES else ():
        if type(value) not in NUMBER_TYPES:
            source = itertools.chain((value,), source)
            break
        numbers.append(inspect(vm, value))
    add = functools.partial(operators.binary, vm, _ADD)
    total = relay(sum, numbers, inspect(vm, start)) if numbers else start
    return functools.reduce(add, source, total)


def _extreme(vm: Machine, function: Any, /, *args: Any, key: Any = None, **default: Any) -> Any:
    if not args or not set(default) <= ({"default"} if len(args) == 1 else set()):
        fail(function, *args, **default)
    beats = operators.COMPARISONS["<" if function is min else ">"]
    best = best_rank = MISSING
    for item in native_iterator(vm, args[0] if len(args) == 1 else args):
        rank = item if key is None else vm.call(key, item)
        if best is MISSING or operators.truth(vm, operators.compare(vm, beats, rank, best_rank)):
            best, best_rank = item, rank
    return relay(function, (), **default) if best is MISSING else best


def _sorted(vm: Machine, values: Any, /, *, key: Any = None, reverse: Any = False) -> list[Any]:
    return sort(vm, list(native_iterator(vm, values)), key, reverse)


def _function(vm: Machine, function: Any) -> Any:
    return iteration.Callback(vm.call, function)


def _predicate(vm: Machine, function: Any) -> Any:
    return iteration.Callback(functools.partial(iteration.passes, vm), function)


def _each(mode: Mode) -> Mode:
    return lambda vm, values: map(functools.partial(mode, vm), native_iterator(vm, values))


def _accumulate(vm: Machine, iterable: Any, func: Any = None, *, initial: Any = None) -> Any:
    add = functools.partial(operators.binary, vm, _ADD) if func is None else _function(vm, func)
    return itertools.accumulate(native_iterator(vm, iterable), add, initial=initial)


def _chain(vm: Machine, /, *sources: Any) -> Any:
    return itertools.chain.from_iterable(_each(native_iterator)(vm, sources))


def _group(vm: Machine, iterable: Any, key: Any = None) -> Any:
    def rank(value: Any) -> Any:
        ranked = value if key is None else vm.call(key, value)
        if not is_data(vm, ranked):
            vm.refuse(Reason.OPAQUE_OBJECT, f"C code groups by {describe(ranked)}")
        return ranked

    return itertools.groupby(native_iterator(vm, iterable), rank)


def _reduce(vm: Machine, function: Any, values: Any, /, *initial: Any) -> Any:
    return relay(functools.reduce, _function(vm, function), native_iterator(vm, values), *initial)


_STREAMS = rule(native_iterator, strict=inspect, fillvalue=unread)
_STREAM_AND_DATA = rule(native_iterator, inspect, iterable=native_iterator)
_POOL_AND_DATA = rule(iteration.drain, inspect, iterable=iteration.drain)
_FILTERS = (filter, itertools.filterfalse, itertools.takewhile, itertools.dropwhile)

MODELS: dict[Any, Model] = {
    iter: emulate(_iter),
    next: emulate(_next),
    reversed: emulate(_reversed),
    **dict.fromkeys((any, all), emulate_with_callee(_truths)),
    sum: emulate(_sum),
    **dict.fromkeys((min, max), emulate_with_callee(_extreme)),
    sorted: emulate(_sorted),
    functools.reduce: emulate(_reduce),
    map: rule(_function, native_iterator),
    **dict.fromkeys(_FILTERS, rule(_predicate, native_iterator)),
    **dict.fromkeys((zip, itertools.zip_longest, itertools.cycle, itertools.pairwise), _STREAMS),
    **dict.fromkeys((enumerate, itertools.islice, itertools.tee), _STREAM_AND_DATA),
    **dict.fromkeys((itertools.combinations, itertools.permutations), _POOL_AND_DATA),
    itertools.combinations_with_replacement: _POOL_AND_DATA,
    itertools.product: rule(iteration.drain, repeat=inspect),
    itertools.chain: emulate(_chain),
    itertools.chain.from_iterable: rule(_each(native_iterator)),
    itertools.starmap: rule(_function, _each(iteration.drain)),
    itertools.compress: rule(native_iterator, _each(operators.truth)),
    itertools.accumulate: emulate(_accumulate),
    itertools.groupby: emulate(_group),
    itertools.repeat: rule(unread, inspect, object=unread),
    itertools.count: rule(inspect),
    **methods(types.GeneratorType, "send throw close", step),
}
if sys.version_info >= (3, 12):
    MODELS[itertools.batched] = _STREAM_AND_DATA
MODELS |= {function: loops.offering_a_generator(MODELS[function]) for function in loops.GENERATORS}
