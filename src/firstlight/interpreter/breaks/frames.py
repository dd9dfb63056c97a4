"""A call's open frames as plain values, which effects can build and guards can read."""

from __future__ import annotations

import collections
import gc
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from firstlight.interpreter import decoding
from firstlight.interpreter.frame import Code, Frame, place_of
from firstlight.interpreter.frame import Place as Place  # TEMPORARY
from firstlight.interpreter.frame import chain_of as chain_of  # TEMPORARY
from firstlight.interpreter.protocols.iteration import followed_source

Key = tuple[int, ...]


class Suspension:
    """A call that has stopped between two instructions."""

    __slots__ = ("has_recipes", "is_before_break", "originals", "place", "values")

    def __init__(self, place: Place, values: tuple[Any, ...], is_before_break: bool) -> None:
        self.place = place
        self.values = values
        self.is_before_break = is_before_break  # its next instruction must run natively
        self.has_recipes = False
        self.originals: dict[int, Any] | None = None  # by id, for the values that are copies

    def drop_copies(self) -> None:
        """A capture follows what varies through a copy, which ``is`` could tell apart later."""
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


def resume(place: Place, values: Sequence[Any], prepare: Callable[[Code], Code]) -> list[Frame]:
    frames: list[Frame] = []
    start = 0
    for source, at, height in place:
        code = decoding.decode(source)
        assert isinstance(code, Code)
        stack = start + 2 + len(code.names)
        frame = Frame(prepare(code), values[start], values[start + 1], [*values[start + 2 : stack]])
        start = stack + height
        frame.stack = list(values[stack:start])
        frame.at, frame.caller = at, frames[-1] if frames else None
        frames.append(frame)
    return frames


# Iterators. Effects fill containers last, so an iterator over one is made after them all.


class _Recipe:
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


_MAKERS: dict[str, Callable[..., Any]] = {
    "sequence": _at_index,
    "dict": lambda view, mapping, count: _advanced(iter(view(mapping)), count),
    "enumerate": enumerate,
    "zip": lambda is_strict, *sources: zip(*sources, strict=is_strict),
    "view": operator.call,
}
_SEQUENCE_ITERATORS: set[type] = {
    type(make(s)) for make in (iter, reversed) for s in ([0], (0,), range(1))
}
_SEQUENCE_ITERATORS |= {type(iter(s)) for s in ("a", "\u0100")}
_DICT_ITERATORS: dict[type, Any] = {
    type(iter(view({}))): view for view in (dict.keys, dict.values, dict.items)
}


_DICT_VIEWS: dict[type, Any] = {
    type(view(kind())): view
    for kind in (dict, collections.OrderedDict)
    for view in (kind.keys, kind.values, kind.items)
}
RECIPE_KINDS = {*_SEQUENCE_ITERATORS, *_DICT_ITERATORS, *_DICT_VIEWS}


class Recipes:
    """Puts a recipe in the place of each new iterator of a kind that we know."""

    def __init__(self, is_old: Callable[[Any], bool]) -> None:
        self.made: dict[int, _Recipe] = {}  # by the id of the iterator
        self._is_old = is_old

    def convert(self, value: Any) -> Any:
        value = followed_source(value)
        if id(value) not in self.made:
            recipe = None if self._is_old(value) else self._describe(value)
            if recipe is None:
                return value
            self.made[id(value)] = recipe
        return self.made[id(value)]

    def _describe(self, value: Any) -> _Recipe | None:
        kind = type(value)
        if kind in _SEQUENCE_ITERATORS:
            make, args, *index = value.__reduce__()
            return _Recipe("sequence", (make, *args, *index[:1]))
        if kind in _DICT_ITERATORS:
            mapping = next((x for x in gc.get_referents(value) if isinstance(x, dict)), {})
            done = dict.__len__(mapping) - operator.length_hint(value)
            return _Recipe("dict", (_DICT_ITERATORS[kind], mapping, done))
        if kind is enumerate:
            source, count = value.__reduce__()[1]
            return _Recipe("enumerate", (self.convert(source), count))
        if kind is zip:
            _, sources, *is_strict = value.__reduce__()
            return _Recipe("zip", (any(is_strict), *map(self.convert, sources)))
        if kind in _DICT_VIEWS:
            return _Recipe("view", (_DICT_VIEWS[kind], gc.get_referents(value)[0]))
        return None


def with_recipes(suspension: Suspension, is_old: Callable[[Any], bool]) -> Suspension:
    recipes = Recipes(is_old)
    result = Suspension(suspension.place, tuple(map(recipes.convert, suspension.values)), True)
    result.has_recipes = bool(recipes.made)
    return result


def revive(suspension: Suspension) -> None:
    made: dict[int, Any] = {}

    def convert(value: Any) -> Any:
        if type(value) is not _Recipe:
            return value
        if id(value) not in made:
            made[id(value)] = _MAKERS[value.make](*map(convert, value.args))
        return made[id(value)]

    suspension.values, suspension.has_recipes = tuple(map(convert, suspension.values)), False
    made.clear()
