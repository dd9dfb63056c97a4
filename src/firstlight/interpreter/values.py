"""Which Python values are constants, and when two constants are interchangeable."""

from __future__ import annotations

from typing import Any


def same_value(first: Any, second: Any) -> bool:
    """Stricter than ``==``: 1, 1.0 and True differ, as do 0.0 and -0.0, and NaN equals NaN."""
    if first is second:
        return True
    kind = type(first)
    if kind is not type(second):
        return False
    if kind is int or kind is str:
        return first == second
    if isinstance(first, (tuple, list)):
        return len(first) == len(second) and all(map(same_value, first, second))
    return repr(first) == repr(second)
