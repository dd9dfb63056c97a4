"""Takes in the warnings that C code gives while firstlight's own frames are on top.

They would name a line of ours. A filter is the only hook that sees every warning, shown or not.
"""

from __future__ import annotations

import threading
import warnings
from typing import Any

_OWN_MODULES = ("firstlight.", "<string>")  # generated code has no module


class _ThreadState(threading.local):
    heard: list[tuple[str, type]] | None = None
    text = ""
    is_ours = False


_thread = _ThreadState()


# CPython asks a filter about the text, the module and the category, in that order.
class _Text:
    def match(self, text: str) -> bool:
        _thread.text = text
        return True


class _Module:
    def match(self, module: str) -> bool:
        _thread.is_ours = _thread.heard is not None and module.startswith(_OWN_MODULES)
        return _thread.is_ours


class _Listening(type):
    def __subclasscheck__(cls, category: type) -> bool:
        is_ours, _thread.is_ours = _thread.is_ours, False
        if is_ours and _thread.heard is not None:
            _thread.heard.append((_thread.text, category))
        return is_ours


_FILTER: Any = ("ignore", _Text(), _Listening("Overheard", (Warning,), {}), _Module(), 0)


def overhearing(heard: list[tuple[str, type]], function: Any, /, *args: Any) -> Any:
    """Make a call. Its warnings go to the list, as their texts and categories."""
    filters: Any = warnings.filters
    previous, _thread.heard = _thread.heard, heard
    try:
        filters.insert(0, _FILTER)
        return function(*args)
    finally:
        _thread.heard = previous
        if _FILTER in filters:
            filters.remove(_FILTER)
