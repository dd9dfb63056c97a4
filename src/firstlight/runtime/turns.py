"""Lets one thread at a time capture a region, so that the others can replay what it records."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Hashable

# The capturing thread may need something that a waiting one holds, so nobody waits for ever.
_PATIENCE_SECONDS = 10
_POLLS = 200


class Turn:
    def __init__(self, region: Hashable) -> None:
        self._region, self._thread = region, threading.get_ident()
        self._has_ended, self._is_overdue = threading.Event(), False

    def begin(self) -> bool:
        """Return False if it is another thread's turn."""
        return _current.setdefault(self._region, self)._thread == self._thread

    def end(self) -> None:
        if _current.get(self._region) is self:
            del _current[self._region]
        self._has_ended.set()

    def wait(self, must_leave: Callable[[], bool]) -> bool:
        """Return whether the turn has ended."""
        for _ in range(_POLLS):
            if self._is_overdue or must_leave():
                return False
            if self._has_ended.wait(_PATIENCE_SECONDS / _POLLS):
                return True
        self._is_overdue = True
        return False


_current: dict[Hashable, Turn] = {}


def of_another_thread(region: Hashable) -> Turn | None:
    turn = _current.get(region)
    return None if turn is None or turn._thread == threading.get_ident() else turn


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_current.clear)
