"""Pauses Python's garbage collector, which would double the compiler's time.

It would also run finalizers under the tripwire. The pause sets the threshold to 0, so that
``gc.enable`` and ``gc.disable`` stay the program's, on every thread.
"""

from __future__ import annotations

import contextlib
import gc
import os
import threading
from collections.abc import Iterator

_thresholds: dict[int, int] = {}  # by the thread that has paused the collector


@contextlib.contextmanager
def paused() -> Iterator[None]:
    threshold = gc.get_threshold()[0]  # if it is 0, whoever made it so will also put it back
    try:
        if threshold:
            _thresholds[threading.get_ident()] = threshold
            gc.set_threshold(0)
        yield
    finally:
        if threshold:
            resume()


def resume() -> None:
    """End this thread's pause, if it has one."""
    _restore(_thresholds.get(threading.get_ident(), 0))
    _thresholds.pop(threading.get_ident(), None)


def _restore(threshold: int) -> None:
    if threshold and not gc.get_threshold()[0]:
        gc.set_threshold(threshold)


def _after_fork() -> None:
    """The thread that would end the pause may have stayed with the parent."""
    while _thresholds:
        _restore(_thresholds.popitem()[1])


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
