"""Saves a call's open frames as plain values, which effects can build and guards can read."""

from __future__ import annotations

import collections
import gc
import itertools
import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from firstlight.interpreter import decoding
from firstlight.interpreter.breaks.iterators import (
    INDEXING_ITERATORS,
    SEQUENCE_ITERATORS,
    WALKS,
    Walk,
    is_past_end,
    position_of,
)
from firstlight.interpreter.frame import Code, Frame, Place, place_of
from firstlight.interpreter.protocols.iteration import Callback, Forwarder, followed_source

Key = tuple[int, ...]
_Marker = Callable[[Code], Code]


class Suspension:
    """A call that has stopped between two instructions."""

    __slots__ = (
        "eager_block",
        "has_saved_iterators",
        "is_before_break",
        "originals",
        "place",
        "values",
    )

    def __init__(self, place: Place, values: tuple[Any, ...], is_before_break: bool) -> None:
        self.place = place
        self.values = values
        self.is_before_break = is_before_break  # If so, the next instruction must run natively.
        self.has_saved_iterators = False
        self.eager_block: AbstractContextManager[None] | None = None  # The rest runs eagerly in it.
        self.originals: dict[int, Any] | None = None  # The keys are the ids of copies.

    def take_values(self) -> tuple[Any, ...]:
        """Give up the values, which must not outlive the variables of the resumed frames."""
        values, self.values, self.originals = self.values, (), None
        return values

    def drop_copies(self) -> None:
        """Put back the originals of the varying numbers, as ``is`` could tell a copy apart."""
        if originals := self.originals:
            self.values = tuple([originals.get(id(value), value) for value in self.values])


def key_of(place: Place) -> Key:
    return tuple([number for source, at, _ in place for number in (id(source), at)])


def line_at(place: Place) -> int:
    code = decoding.decode(place[-1][0])
    assert isinstance(code, Code)
    return code.line(place[-1][1])


def suspend(frames: Sequence[Frame], is_before_break: bool) -> Suspension:
    values: list[Any] = []
    for frame in frames:
        values += (frame.globals, frame.builtins, *frame.locals, *frame.stack)
    return Suspension(place_of(frames), tuple(values), is_before_break)


def resume(place: Place, values: Sequence[Any], mark: _Marker | None = None) -> list[Frame]:
    frames: list[Frame] = []
    start = 0
    for source, at, height in place:
        code = decoding.decode(source)
        assert isinstance(code, Code)
        stack = start + 2 + len(code.names)
        code = mark(code) if mark else code
        frame = Frame(code, values[start], values[start + 1], [*values[start + 2 : stack]])
        start = stack + height
        frame.stack = list(values[stack:start])
        frame.at, frame.caller = at, frames[-1] if frames else None
        frames.append(frame)
    return frames


def variable_positions(place: Place) -> set[int]:
    """The positions among a suspension's values of the local variables that are not cells."""
    positions, start = set[int](), 0
    for source, _, height in place:
        code = decoding.decode(source)
        assert isinstance(code, Code)
        cells = source.co_cellvars + source.co_freevars
        positions.update(i for i, name in enumerate(code.names, start + 2) if name not in cells)
        start += 2 + len(code.names) + height
    return positions


# Effects fill containers last, so an iterator over one is saved as data and made afterwards.


class _Saved:
    __slots__ = ("args", "make")

    def __init__(self, make: str, args: tuple[Any, ...]) -> None:
        self.make, self.args = make, args


def _advanced(source: Any, count: int) -> Any:
    collections.deque(itertools.islice(source, count), maxlen=0)
    return source


def _at_index(make: Any, sequence: Any, index: int | None = None) -> Any:
    source = make(sequence)
    if index is not None:
        source.__setstate__(index)
    return source


def _enumerate(source: Any, count: int) -> Any:
    """Wrap the source where a capture does, so that the same guards hold for both."""
    return enumerate(source if type(source) in SEQUENCE_ITERATORS else Forwarder(source), count)


_MAKERS: dict[str, Callable[..., Any]] = {
    "sequence": _at_index,
    "dict": lambda start, view, mapping, count: _advanced(Walk(start, view).over(mapping), count),
    "enumerate": _enumerate,
    "tuple": lambda *parts: parts,
    "map": map,
    "filter": filter,
    "zip": lambda is_strict, *sources: zip(*sources, strict=is_strict),
    "view": operator.call,
}
_DICT_VIEWS: dict[type, Any] = {
    type(view(kind())): view
    for kind in (dict, collections.OrderedDict)
    for view in (kind.keys, kind.values, kind.items)
}
_ITERATORS = {*INDEXING_ITERATORS, *WALKS, *_DICT_VIEWS, enumerate, zip, map, filter}


class IteratorSaver:
    """Replaces each new iterator or dict view of a known type by the data that recreates it."""

    def __init__(self, is_old: Callable[[Any], bool]) -> None:
        self.made: dict[int, _Saved] = {}
        self._is_old = is_old

    def convert(self, value: Any) -> Any:
        value = followed_source(value)
        if id(value) not in self.made:
            if self._is_old(value) or (saved := self._describe(value)) is None:
                return value
            self.made[id(value)] = saved
        return self.made[id(value)]

    def _describe(self, value: Any) -> _Saved | None:
        kind = type(value)
        if kind in INDEXING_ITERATORS:
            make, args, *index = value.__reduce__()
            if not is_past_end(make, args[0], index):
                return _Saved("sequence", (make, *map(self.convert, args), *index[:1]))
        if kind in WALKS and (position := position_of(value)) is not None:
            walk, mapping, done = position
            return _Saved("dict", (*walk, mapping, done))
        if kind is tuple and not _ITERATORS.isdisjoint(map(type, value)):
            return _Saved("tuple", tuple(map(self.convert, value)))
        if kind is enumerate:
            source, count = value.__reduce__()[1]
            return _Saved("enumerate", (self.convert(source), count))
        if kind is map or kind is filter:
            function, *sources = value.__reduce__()[1]
            if type(function) is Callback:
                return _Saved(kind.__name__, (function.function, *map(self.convert, sources)))
        if kind is zip:
            _, sources, *is_strict = value.__reduce__()
            return _Saved("zip", (any(is_strict), *map(self.convert, sources)))
        if kind in _DICT_VIEWS:
            return _Saved("view", (_DICT_VIEWS[kind], gc.get_referents(value)[0]))
        return None


def with_saved_iterators(suspension: Suspension, is_old: Callable[[Any], bool]) -> Suspension:
    saver = IteratorSaver(is_old)
    result = Suspension(suspension.place, tuple(map(saver.convert, suspension.values)), True)
    result.has_saved_iterators = bool(saver.made)
    return result


def restore_iterators(suspension: Suspension) -> None:
    made: dict[int, Any] = {}

    def convert(value: Any) -> Any:
        if type(value) is not _Saved:
            return value
        if id(value) not in made:
            made[id(value)] = _MAKERS[value.make](*map(convert, value.args))
        return made[id(value)]

    suspension.values, suspension.has_saved_iterators = (
        tuple(map(convert, suspension.values)),
        False,
    )
    made.clear()
