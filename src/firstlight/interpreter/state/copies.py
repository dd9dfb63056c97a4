"""Copies the values that have differed between captures, so that each is known by its identity.

Equal constants may be one object in this call and two in the next, so the identity of an original
says nothing about where it came from. A copy belongs to one place, where each replay reads anew.
A tuple or slice that holds a copy is copied too. A list or a dict holds its copies until recording
ends.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import operator
from collections.abc import Callable, Hashable
from typing import Any

from firstlight.interpreter.state.scalars import Numbers, can_vary, own_copy
from firstlight.interpreter.state.updates import compare_and_swap
from firstlight.interpreter.state.values import is_constant, native_base
from firstlight.trees import HEAP_TYPE, VALUE_TYPES

_MAX_PARTS = 1024  # A tuple with more, nested ones included, is followed only as a whole.
_MAX_SHAPE = 8
_MAX_ERROR_DEPTH = 4  # This many levels of tuples are searched in an exception's arguments.
_ERROR_FIELDS = [vars(BaseException)[name] for name in ("args", "__cause__", "__context__")]
_HOLDERS = (dict, list, collections.deque)
# By a container's id. Captures in two threads would replace each other's copies.
_lenders: dict[int, Copies] = {}


def is_copyable(kind: type) -> bool:
    return issubclass(kind, tuple) if kind.__flags__ & HEAP_TYPE else _is_copyable_static(kind)


@functools.cache
def _is_copyable_static(kind: type) -> bool:
    return can_vary(kind) or issubclass(kind, (tuple, slice))


class Copies:
    def __init__(self, numbers: Numbers, is_old: Callable[[Any], bool]) -> None:
        self.sealed: set[int] = set()  # No guard covers the length or the items of these tuples.
        self._numbers, self._is_old = numbers, is_old
        self._holders: dict[int, Any] = {}  # These old containers may hold copies.

    def of(self, value: Any, path: Hashable, is_argument: bool) -> Any:
        """Return what the program should hold for the value at this place: it, or a copy."""
        at_once = is_argument and self._numbers.varies_at_once and _is_number_or_shape(value)
        return self._copy(value, path, at_once, _MAX_PARTS)

    def _copy(self, value: Any, path: Hashable, at_once: bool, room: int) -> Any:
        kind, numbers = type(value), self._numbers
        if not is_copyable(kind) or self._is_old(value):
            return value
        if issubclass(kind, tuple):
            copy = self._copy_tuple(value, path, at_once, room)
        elif kind is slice:
            bounds = value.start, value.stop, value.step
            parts = [self._copy(x, (path, i), at_once, room // 4) for i, x in enumerate(bounds)]
            copy = None if all(map(operator.is_, parts, bounds)) else slice(*parts)
        elif kind is frozenset and not is_constant(value):
            copy = None  # It is an old container already.
        elif numbers.has_changed(path, value) or at_once:
            # A NaN is in a container only by its identity, so it must keep that.
            copy = own_copy(value) if value == value else None
        else:
            copy = None
        if copy is None:
            return value
        numbers.originals[id(copy)] = value
        return copy

    def _copy_tuple(self, value: Any, path: Hashable, at_once: bool, room: int) -> Any:
        kind, has_changed = type(value), self._numbers.has_changed
        if kind is not tuple and not _can_make(kind):
            return None
        items = parts = tuple(tuple.__iter__(value))
        is_resized = kind is tuple and has_changed((path, len), len(items))
        if len(items) <= room:
            # The items of a tuple whose length changes are unlikely to be constants.
            at_once, room = at_once or is_resized, room // (len(items) + 1)
            path_of_items = path, len(items)
            parts = tuple(
                [self._copy(x, (path_of_items, i), at_once, room) for i, x in enumerate(items)]
            )
        is_sealed = is_resized or (
            kind is tuple and is_constant(value) and has_changed((path, tuple), value)
        )
        if not items or (not is_sealed and all(map(operator.is_, parts, items))):
            return None
        if is_sealed:
            self.sealed.add(id(parts))
        return with_items(value, parts)

    def lend(self, container: Any, key: Any, copy: Any) -> bool:
        """Put a copy in the place of its original, for C code that takes elements out."""
        self._holders[id(container)] = container
        if _lenders.setdefault(id(container), self) is not self:
            return False
        return _swap(container, key, self._numbers.originals[id(copy)], copy)

    def close(self) -> None:
        for container in self._holders.values():
            replace_items(container, self._numbers.originals)
            if _lenders.get(id(container)) is self:
                del _lenders[id(container)]
        self._holders.clear()
        self.sealed.clear()
        self._numbers.originals = {}  # A suspended call may still need the old table.


def _is_number_or_shape(value: Any) -> bool:
    kind = type(value)
    is_short = kind is tuple or (kind in VALUE_TYPES and issubclass(kind, tuple))
    parts = value if is_short and len(value) <= _MAX_SHAPE else (value,)
    return all(type(part) in (int, float) for part in parts)


def _can_make(kind: type) -> bool:
    return kind in VALUE_TYPES or (native_base(kind) is tuple and not hasattr(kind, "__del__"))


def with_items(like: Any, items: tuple[Any, ...]) -> Any:
    """Make a tuple of the same class, without running the class's own code."""
    kind = type(like)
    if kind is tuple or kind in VALUE_TYPES:
        return kind(items)
    made = tuple.__new__(kind, items)
    if kind.__dictoffset__:
        object.__setattr__(made, "__dict__", object.__getattribute__(like, "__dict__"))
    return made


def replace_items(container: Any, replacements: dict[int, Any]) -> None:
    """Replace elements, or a dict's values, by their ids. Other objects are left alone."""
    base: Any = next((base for base in _HOLDERS if issubclass(type(container), base)), None)
    if base is not None:
        pairs = dict.items(container) if base is dict else enumerate(base.__iter__(container))
        for key, value in list(pairs):
            if id(value) in replacements:
                _swap(container, key, value, replacements[id(value)])


def restore_in_error(error: BaseException | None, originals: dict[int, Any]) -> None:
    """Give the originals to an exception that leaves the call, and to those chained to it."""
    pending, seen = [error], set[int]()
    while originals and pending:
        if (error := pending.pop()) is not None and id(error) not in seen:
            seen.add(id(error))
            args, cause, context = [field.__get__(error) for field in _ERROR_FIELDS]
            _ERROR_FIELDS[0].__set__(error, _original(args, originals, _MAX_ERROR_DEPTH))
            replace_items(object.__getattribute__(error, "__dict__"), originals)
            pending += (cause, context)


def _original(value: Any, originals: dict[int, Any], depth: int) -> Any:
    if id(value) in originals or type(value) is not tuple or not depth:
        return originals.get(id(value), value)
    items = tuple([_original(item, originals, depth - 1) for item in value])
    return value if all(map(operator.is_, items, value)) else items


def _swap(container: Any, key: Any, old: Any, new: Any) -> bool:
    """Another thread may be changing the container, and its changes must stay."""
    base: Any = next(base for base in _HOLDERS if issubclass(type(container), base))
    read = functools.partial(dict.get if base is dict else base.__getitem__, container, key)
    with contextlib.suppress(IndexError):
        return compare_and_swap(read, functools.partial(base.__setitem__, container, key), old, new)
    return False
