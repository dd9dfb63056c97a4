"""Generators that take the same steps as ``itertools``' iterators, for the interpreter to run.

They use ``next`` on their sources, as a ``for`` would call the source's ``__iter__`` again.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

_END: Any = object()
_Values = Iterator[Any]


def chain(*iterables: Any) -> _Values:
    return chain_from(iter(iterables))


def chain_from(iterables: _Values) -> _Values:
    while (iterable := next(iterables, _END)) is not _END:
        try:
            source = iter(iterable)
        except StopIteration:
            return
        while (value := next(source, _END)) is not _END:
            yield value


def islice(source: _Values, *bounds: int | None) -> _Values:
    start, stop, step = (None, *bounds, None)[:3] if len(bounds) == 1 else (*bounds, None)[:3]
    wanted, taken = start or 0, 0
    while taken < wanted or stop is None or taken < stop:
        if (value := next(source, _END)) is _END:
            return
        taken += 1
        if taken > wanted and (stop is None or wanted < stop):
            yield value
            wanted += step or 1
            wanted = wanted if stop is None or wanted < stop else stop


def cycle(source: _Values) -> _Values:
    seen = []
    while (value := next(source, _END)) is not _END:
        seen.append(value)
        yield value
    while seen:
        yield from seen


def count(start: Any = 0, step: Any = 1) -> _Values:
    while True:
        yield start
        start = start + step


def repeat(object: Any, times: int | None = None) -> _Values:
    while times is None or times > 0:
        times = None if times is None else times - 1
        yield object


def pairwise(source: _Values) -> _Values:
    last = next(source, _END)
    while last is not _END and (value := next(source, _END)) is not _END:
        yield last, value
        last = value


def zip_longest(*sources: Any, fillvalue: Any = None) -> _Values:
    has_ended, left = [False] * len(sources), len(sources)
    while left:
        values = []
        for index, source in enumerate(sources):
            value = fillvalue if has_ended[index] else next(source, _END)
            if value is _END:
                has_ended[index], left, value = True, left - 1, fillvalue
                if not left:
                    return
            values.append(value)
        yield tuple(values)


def compress(source: _Values, selectors: _Values) -> _Values:
    while (value := next(source, _END)) is not _END and (
        is_kept := next(selectors, _END)
    ) is not _END:
        if is_kept:
            yield value


def accumulate(source: _Values, func: Any = None, *, initial: Any = None) -> _Values:
    total = next(source, _END) if initial is None else initial
    while total is not _END:
        yield total
        if (value := next(source, _END)) is _END:
            return
        try:
            total = total + value if func is None else func(total, value)
        except StopIteration:
            return


def starmap(function: Any, source: _Values) -> _Values:
    while (args := next(source, _END)) is not _END:
        try:
            value = function(*args)
        except StopIteration:
            return
        yield value


def _test(predicate: Any, value: Any) -> bool | None:
    try:
        return bool(value if predicate is None else predicate(value))
    except StopIteration:
        return None


def takewhile(predicate: Any, source: _Values) -> _Values:
    while (value := next(source, _END)) is not _END and _test(predicate, value):
        yield value


def dropwhile(predicate: Any, source: _Values) -> _Values:
    drops: bool | None = True
    while (value := next(source, _END)) is not _END:
        if drops and (drops := _test(predicate, value)) is None:
            return
        if not drops:
            yield value


def filterfalse(predicate: Any, source: _Values) -> _Values:
    while (value := next(source, _END)) is not _END and (
        drops := _test(predicate, value)
    ) is not None:
        if not drops:
            yield value


def batched(source: _Values, n: int) -> _Values:
    while batch := tuple(itertools.islice(source, n)):
        yield batch
