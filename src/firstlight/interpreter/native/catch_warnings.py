"""Catches the warnings that C code issues directly under firstlight's frames.

They would name a line of firstlight. A filter is the only hook that sees even suppressed warnings.
"""

from __future__ import annotations

import operator
import threading
import warnings
from typing import Any

_OWN_MODULES = ("firstlight.", "<string>")  # Generated code has no module.


class _Listener:
    """CPython asks a filter about the text, the module and the category, in that order."""

    def __init__(self, caught: list[tuple[str, type]]) -> None:
        self._caught, self._text, self._is_ours = caught, "", False

    def on_text(self, text: str) -> bool:
        self._text = text
        return True

    def on_module(self, module: str) -> bool:
        self._is_ours = module.startswith(_OWN_MODULES)
        return self._is_ours

    def on_category(self, category: type) -> bool:
        is_ours, self._is_ours = self._is_ours, False
        if is_ours:
            self._caught.append((self._text, category))
        return is_ours


# On other threads the filter must run no Python code, or this thread could remove it while they
# iterate over the filters, and they would skip one.
class _NoListener:
    on_text = on_module = on_category = frozenset[Any]().__contains__


class _ThreadState(threading.local):
    listener: Any = _NoListener


_thread = _ThreadState()


class _Text:
    thread, match = _thread, property(operator.attrgetter("thread.listener.on_text"))


class _Module:
    thread, match = _thread, property(operator.attrgetter("thread.listener.on_module"))


class _Listening(type):
    thread = _thread
    __subclasscheck__: Any = property(operator.attrgetter("thread.listener.on_category"))


_FILTER: Any = ("ignore", _Text(), _Listening("Caught", (Warning,), {}), _Module(), 0)


def catching_warnings(caught: list[tuple[str, type]], function: Any, /, *args: Any) -> Any:
    """Make a call, and append the text and category of each warning to ``caught``."""
    filters: Any = warnings.filters
    previous = _thread.listener
    try:
        _thread.listener = _Listener(caught)
        filters.insert(0, _FILTER)
        return function(*args)
    finally:
        _thread.listener = previous
        if _FILTER in filters:
            filters.remove(_FILTER)
