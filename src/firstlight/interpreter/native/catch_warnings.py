"""Takes in the warnings that C code gives while firstlight's own frames are on top.

They would name a line of ours. A filter is the only hook that sees every warning, shown or not.
"""

from __future__ import annotations

import operator
import threading
import warnings
from typing import Any

_OWN_MODULES = ("firstlight.", "<string>")  # generated code has no module


class _Listener:
    """CPython asks a filter about the text, the module and the category, in that order."""

    def __init__(self, heard: list[tuple[str, type]]) -> None:
        self._heard, self._text, self._is_ours = heard, "", False

    def on_text(self, text: str) -> bool:
        self._text = text
        return True

    def on_module(self, module: str) -> bool:
        self._is_ours = module.startswith(_OWN_MODULES)
        return self._is_ours

    def on_category(self, category: type) -> bool:
        is_ours, self._is_ours = self._is_ours, False
        if is_ours:
            self._heard.append((self._text, category))
        return is_ours


# For other threads the filter runs no Python code. That would let this thread take the filter out
# while they go through the list, and they would skip the next one.
class _Deaf:
    on_text = on_module = on_category = frozenset[Any]().__contains__


class _ThreadState(threading.local):
    listener: Any = _Deaf


_thread = _ThreadState()


class _Text:
    thread, match = _thread, property(operator.attrgetter("thread.listener.on_text"))


class _Module:
    thread, match = _thread, property(operator.attrgetter("thread.listener.on_module"))


class _Listening(type):
    thread = _thread
    __subclasscheck__: Any = property(operator.attrgetter("thread.listener.on_category"))


_FILTER: Any = ("ignore", _Text(), _Listening("Overheard", (Warning,), {}), _Module(), 0)


def catching_warnings(heard: list[tuple[str, type]], function: Any, /, *args: Any) -> Any:
    """Make a call. Its warnings go to the list, as their texts and categories."""
    filters: Any = warnings.filters
    previous = _thread.listener
    try:
        _thread.listener = _Listener(heard)
        filters.insert(0, _FILTER)
        return function(*args)
    finally:
        _thread.listener = previous
        if _FILTER in filters:
            filters.remove(_FILTER)
