"""Lets a loop over one of ``itertools``' iterators continue after a graph break.

Those hide their state, so neither effects nor guards could carry it. But where only a ``for`` loop
gets the iterator, the program cannot tell it from an equal generator, and generators are carried.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from firstlight.interpreter import decoding, polyfills
from firstlight.interpreter import instructions as do
from firstlight.interpreter.frame import Code, Frame
from firstlight.interpreter.machine import Args, Kwargs, Machine, Model
from firstlight.interpreter.protocols.iteration import followed_source, native_iterator
from firstlight.interpreter.state.values import is_constant

_MAX_LISTED = 1024


class _Equal(NamedTuple):
    """A generator function that equals an iterator, or None if listing its values has no effect."""

    function: Callable[..., Iterator[Any]] | None
    sources: slice = slice(0)  # These arguments are iterables, which the iterator starts at once.
    keywords: tuple[str, ...] = ()


_FIRST, _SECOND = slice(1), slice(1, 2)
_POOLED = ("product", "combinations", "combinations_with_replacement", "permutations")
GENERATORS: dict[Any, _Equal] = {
    itertools.chain: _Equal(polyfills.chain),
    itertools.chain.from_iterable: _Equal(polyfills.chain_from, _FIRST),
    itertools.islice: _Equal(polyfills.islice, _FIRST),
    itertools.cycle: _Equal(polyfills.cycle, _FIRST),
    itertools.count: _Equal(polyfills.count, keywords=("start", "step")),
    itertools.repeat: _Equal(polyfills.repeat, keywords=("times",)),
    itertools.pairwise: _Equal(polyfills.pairwise, _FIRST),
    itertools.zip_longest: _Equal(polyfills.zip_longest, slice(None), ("fillvalue",)),
    itertools.compress: _Equal(polyfills.compress, slice(2)),
    itertools.accumulate: _Equal(polyfills.accumulate, _FIRST, ("func", "initial")),
    itertools.starmap: _Equal(polyfills.starmap, _SECOND),
    itertools.takewhile: _Equal(polyfills.takewhile, _SECOND),
    itertools.dropwhile: _Equal(polyfills.dropwhile, _SECOND),
    itertools.filterfalse: _Equal(polyfills.filterfalse, _SECOND),
    **{getattr(itertools, name): _Equal(None, keywords=("r", "repeat")) for name in _POOLED},
}
if sys.version_info >= (3, 12):
    GENERATORS[itertools.batched] = _Equal(polyfills.batched, _FIRST, ("n",))
# These do nothing with an iterator among their positional arguments but advance it.
_CONSUMERS = [zip, enumerate, map, filter, *(x for x in GENERATORS if x is not itertools.repeat)]
_COUNTERS = (itertools.islice, itertools.count, itertools.repeat)


def offering_a_generator(model: Model) -> Model:
    """Extend the model of an iterator's constructor, so that ``replacement`` can follow it."""

    def offer(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
        equal = GENERATORS[function]
        numbers = (*args[function is not itertools.count :], *kwargs.values())
        is_plain = function not in _COUNTERS or all(type(x) in (int, type(None)) for x in numbers)
        fits = is_plain and all(name in equal.keywords for name in kwargs)
        if not (fits and vm.breaker and vm.frame and _feeds_a_loop(vm.frame)):
            return model(vm, function, args, kwargs)
        started = list(args)
        started[equal.sources] = [native_iterator(vm, x) for x in args[equal.sources]]
        made = model(vm, function, tuple(started), kwargs)
        if vm.is_recording:
            vm.memo[replacement] = (
                made,
                vm.frame,
                equal,
                tuple(map(followed_source, started)),
                kwargs,
            )
        return made

    return offer


def replacement(vm: Machine, result: Any) -> Any:
    """What to give the program for the result of the call instruction that has just run."""
    if replacement not in vm.memo:
        return result
    made, frame, equal, args, kwargs = vm.memo.pop(replacement)
    if made is not result or frame is not vm.frame:
        return result
    if equal.function is None:
        first = list(itertools.islice(made, _MAX_LISTED))
        return iter(first) if len(first) < _MAX_LISTED else itertools.chain(first, made)
    vm.ledger.add_constant(equal.function)
    return vm.call(equal.function, *args, **kwargs)


# The count of values that each of these instructions pops. Each pushes one, and perhaps a NULL.
_POPPED: dict[Any, Callable[[Any], int]] = {
    **dict.fromkeys((do.load_global, do.push, do.load_fast, do.load_deref), lambda arg: 0),
    **dict.fromkeys((do.load_method, do.load_attr, do.unary), lambda arg: 1),
    **dict.fromkeys((do.get_iter, do.make_function), lambda arg: 1),
    **dict.fromkeys((do.binary, do.binary_subscr, do.set_function_attribute), lambda arg: 2),
    **dict.fromkeys((do.build_slice, do.build_tuple, do.build_list), lambda count: count),
}


def _feeds_a_loop(frame: Frame) -> bool:
    """Whether the running call's result goes only into a loop, perhaps through other iterators."""
    code = decoding.decode(frame.code.source)  # The frame's own code may have breaks marked in it.
    assert isinstance(code, Code)
    if code.instructions[frame.at][0] not in (do.call, do.call_function_ex):
        return False
    below, above, keywords = len(frame.stack), 0, 0  # These count the values around the result.
    for at in range(frame.at + 1, len(code.instructions)):
        action, arg = code.instructions[at]
        if action is do.get_iter and not above:
            return True
        if type(arg) is do.Keywords:
            keywords = len(arg)
        elif action is do.name_keywords:
            above, keywords = above - 1, len(code.instructions[at - 1][1])
        elif action is do.call and arg + 2 > above:
            below -= arg + 1 - above
            callees = [x for x in frame.stack[below : below + 2] if x is not do.NULL]
            is_argument = keywords <= above < arg and len(callees) == 1
            if not (is_argument and is_constant(callees[0]) and callees[0] in _CONSUMERS):
                return False
            above = keywords = 0
        elif action is do.call:
            above, keywords = above - arg - 1, 0
        elif action in _POPPED and (popped := _POPPED[action](arg)) <= above:
            has_null = action is do.load_method or (action is do.load_global and arg[1])
            above += 1 + has_null - popped
        else:
            return False
    return False
