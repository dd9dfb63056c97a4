"""Notices unrecorded changes to a new container that the call has stored in old state.

Effects rebuild such a container as it stood when the capture ended, so every replay would repeat
a change that another thread, or a cached function, has made once.
"""

from __future__ import annotations

import collections
import operator
import threading
import types
from collections.abc import Callable, Iterable
from typing import Any

from firstlight.interpreter.state.values import native_base

_MUTABLE = (dict, list, set, collections.deque)
_MAX_COMPARED = 64  # A longer container is compared by length alone.


class SharedContainers:
    def __init__(self, is_old: Callable[[Any], bool]) -> None:
        self._is_old = is_old
        self._seen: dict[int, tuple[Any, int, list[Any]]] = {}
        self._has_changed = False

    def before_change(self, owner: Any) -> None:
        if (seen := self._seen.get(id(owner))) is not None:
            self._has_changed |= not _is_unchanged(*seen)

    def after_change(self, owner: Any, values: Iterable[Any]) -> None:
        """``values`` are those that the call may have put in the object."""
        if id(owner) in self._seen:
            self._seen[id(owner)] = owner, *_snapshot(owner)
        elif not self._is_old(owner) or threading.active_count() == 1:
            return
        self.watch(values)

    def watch(self, values: Iterable[Any]) -> None:
        """Note the contents of the new containers among these values, at any depth."""
        pending, opened = list(values), set()
        while pending:
            value = pending.pop()
            if id(value) in opened or id(value) in self._seen or self._is_old(value):
                continue
            opened.add(id(value))
            kind = type(value)
            if issubclass(kind, _MUTABLE):
                seen = self._seen[id(value)] = value, *_snapshot(value)
                pending += seen[2]
            elif issubclass(kind, tuple):
                pending += tuple.__iter__(value)
            elif kind.__dictoffset__ and native_base(kind) in (object, types.SimpleNamespace):
                pending.append(object.__getattribute__(value, "__dict__"))

    def withdraw(self, value: Any) -> None:
        """Stop watching a value that the call replaces, so that it can be freed."""
        pending = [value]
        for value in pending:
            if (seen := self._seen.pop(id(value), None)) is not None:
                self._has_changed |= not _is_unchanged(*seen)
                pending += seen[2]

    def has_changed(self) -> bool:
        """Whether anything but the call has changed one of the containers."""
        return self._has_changed or not all(_is_unchanged(*x) for x in self._seen.values())

    def clear(self) -> None:
        self._seen.clear()
        self._has_changed = False


def _snapshot(container: Any) -> tuple[int, list[Any]]:
    base: Any = next(base for base in _MUTABLE if issubclass(type(container), base))
    size = base.__len__(container)
    if size > _MAX_COMPARED:
        return size, []
    try:
        return size, [*base.__iter__(container), *(dict.values(container) if base is dict else ())]
    except RuntimeError:  # Another thread is resizing it.
        return -1, []


def _is_unchanged(container: Any, size: int, contents: list[Any]) -> bool:
    size_now, contents_now = _snapshot(container)
    return 0 <= size == size_now and all(map(operator.is_, contents, contents_now))
