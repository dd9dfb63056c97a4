"""Looks ahead in the iterators of built-in containers, which guards must not advance."""

from __future__ import annotations

import collections
import gc
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from firstlight.interpreter.machine import Machine
from firstlight.interpreter.state.scalars import own_copy
from firstlight.interpreter.state.values import MISSING, is_immutable_class

UNKNOWN: Any = object()
_LOOKAHEAD = 8  # One guard reads this many elements.
_Ordered = collections.OrderedDict
SEQUENCE_ITERATORS = {type(iter(sequence)) for sequence in ([0], (0,), range(1))}
INDEXING_ITERATORS: set[type] = SEQUENCE_ITERATORS | {type(iter(text)) for text in "a\u0100"}
INDEXING_ITERATORS |= {type(reversed(sequence)) for sequence in ([0], (0,), range(1))}
_BY_INDEX = type(iter(type("Indexable", (), {"__getitem__": None})()))


class Walk(NamedTuple):
    """One way to iterate over a mapping."""

    start: Callable[[Any], Iterator[Any]]  # It is `iter` or `reversed`.
    view: Callable[[Any], Any]

    def over(self, container: Any) -> Iterator[Any]:
        return self.start(self.view(container))


# All the walks over an OrderedDict share one type of iterator.
WALKS: dict[type, list[Walk]] = {}
for _kind in (dict, _Ordered):
    _views = _kind.keys, _kind.values, _kind.items
    for _walk in itertools.starmap(Walk, itertools.product((iter, reversed), _views)):
        WALKS.setdefault(type(_walk.over(_kind())), []).append(_walk)
_ITEMS = (dict.items, _Ordered.items)


def position_of(source: Any) -> tuple[Walk, Any, int] | None:
    """The walk, container and count of steps of an iterator, or None if they are in doubt."""
    try:
        rest = source.__reduce__()[1][0]
    except RuntimeError:  # The mapping has changed size.
        return None
    walks = WALKS[type(source)]
    container = next((x for x in gc.get_referents(source) if issubclass(type(x), dict)), None)
    if container is None:  # The iterator is exhausted.
        container = _Ordered() if len(walks) > 1 else {}
    done = dict.__len__(container) - len(rest)
    if len(walks) > 1 and rest:
        walks = [walk for walk in walks if _gives(walk, container, done, rest[0])]
        if len({walk.view for walk in walks}) != 1 or (len(walks) > 1 and len(rest) > 1):
            return None
    return walks[0], container, done


def _gives(walk: Walk, container: Any, done: int, first: Any) -> bool:
    found = next(itertools.islice(walk.over(container), done, None))
    if walk.view in _ITEMS:
        return type(first) is tuple and len(first) == 2 and all(map(operator.is_, found, first))
    return found is first


def is_past_end(make: Any, sequence: Any, index: list[Any]) -> bool:
    """Whether a list has shrunk below its iterator's index, which ``__setstate__`` would clamp."""
    return type(sequence) is list and bool(index) and index[0] + (make is reversed) > len(sequence)


def can_peek(source: Any) -> bool:
    kind = type(source)
    if kind is _BY_INDEX:  # This one calls `__getitem__`, which is safe only on an array.
        return any(_is_vector(x) for x in gc.get_referents(source))
    return kind in INDEXING_ITERATORS or kind in WALKS


def _is_vector(value: Any) -> bool:
    kind = type(value)
    return is_immutable_class(kind) and hasattr(kind, "__array_interface__") and value.ndim == 1


def peek(vm: Machine, source: Any) -> Any:
    """The next value, MISSING at the end, or UNKNOWN. The caller must then advance the source."""
    ledger, key = vm.ledger, (peek, id(source))
    done, ahead, container, width = vm.memo.get(key, (0, None, None, 1))
    step = done % _LOOKAHEAD
    if not step:
        if (ahead := _look_ahead(source, 0)) is None:
            return UNKNOWN
        ledger.expect(ahead, _look_ahead, source, done)
    if not done:
        container, width = [ledger.location(ahead, i, list.__getitem__, i) for i in (0, 1)]
        ledger.note_identity(source)
        ledger.note_identity(container)
    if container is not None and not ledger.is_unwritten(container):
        return UNKNOWN
    vm.memo[key] = done + 1, ahead, container, width
    start = 2 + step * width
    values = [read_part(vm, ahead, i) for i in range(start, start + width)]
    return tuple(values) if width > 1 and values[0] is not MISSING else values[0]


def read_part(vm: Machine, parts: list[Any], index: int) -> Any:
    """An int is most likely the loop's index, so it varies before it has been seen to change."""
    value, numbers = parts[index], vm.numbers
    if type(value) is not int or numbers.history is None or (copy := own_copy(value)) is None:
        return vm.ledger.variable(parts, index, list.__getitem__, index)
    numbers.originals[id(copy)] = value
    vm.ledger.expect(copy, list.__getitem__, parts, index)
    return copy


def _look_ahead(source: Any, skipped: int) -> list[Any] | None:
    """The container if it can change, the values in an element, and the elements, padded."""
    width = 1
    if type(source) in WALKS:
        if (position := position_of(source)) is None:
            return None
        walk, container, done = position
        twin, skipped = walk.over(container), skipped + done
        width += walk.view in _ITEMS  # Keys and values may then vary apart.
    else:
        make, (container,), *index = source.__reduce__()
        if type(container) not in (list, tuple, range, str) and not _is_vector(container):
            return None  # A subclass may index in its own way.
        if is_past_end(make, container, index):
            return None
        twin = make(container)
        if index and index[0] is not None:
            twin.__setstate__(index[0])
        # A region can change only a list, and a guard on any other would compare all of it.
        container = container if type(container) is list else None
    elements = itertools.islice(twin, skipped, skipped + _LOOKAHEAD)
    values = list(itertools.chain.from_iterable(elements) if width > 1 else elements)
    return [container, width, *values, *[MISSING] * (2 * _LOOKAHEAD - len(values))]
