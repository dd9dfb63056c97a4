"""Pauses Python's garbage collector, which would double the compiler's time.

Finalizers would also look like hidden callbacks to a capture. The pause sets the threshold to 0,
so that it never interferes with the program's ``gc.enable`` and ``gc.disable``.
"""

from __future__ import annotations

import contextlib
import gc
import os
import threading
from collections.abc import Iterator

_pausing: set[int] = set()  # threads; the last of them to leave ends the pause
_threshold = 0  # the value to restore


@contextlib.contextmanager
def paused() -> Iterator[None]:
    global _threshold
    is_outermost = threading.get_ident() not in _pausing
    try:
        _pausing.add(threading.get_ident())
        if threshold := gc.get_threshold()[0]:
            _threshold = threshold
            gc.set_threshold(0)
        yield
    finally:
        if is_outermost:
            resume()


def resume() -> None:
    """Withdraw this thread's request for a pause, if it has made one."""
    global _threshold
    _pausing.discard(threading.get_ident())
    if not _pausing and (threshold := _threshold):
        _threshold = 0
        if not gc.get_threshold()[0]:
            gc.set_threshold(threshold)


def _after_fork() -> None:
    """The threads that would end the pause may not exist in the child."""
    _pausing.clear()
    resume()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
