"""Finds, replaces and compares the values inside nested containers, such as an op's arguments."""

from __future__ import annotations

import functools
import numbers
import operator
from collections.abc import Callable
from typing import Any

HEAP_TYPE = 1 << 9  # Py_TPFLAGS_HEAPTYPE

# Immutable types whose instances are interchangeable when they print alike. Capture adds torch's.
VALUE_TYPES: set[type] = {int, float, complex, bool, str, bytes, range}

# Most arguments of ops have these types, so the walks skip them before any slower test.
_ATOMS = {int, float, bool, str, type(None)}

Kind = type | tuple[type, ...]


def leaves(tree: Any, kind: Kind) -> list[Any]:
    """List the instances of ``kind`` in nested tuples and lists, subclasses included, in order."""
    found = []
    for item in tree if type(tree) is tuple or type(tree) is list else (tree,):
        cls = type(item)
        if cls is kind:
            found.append(item)
        elif cls in _ATOMS:
            continue
        elif cls is tuple or cls is list:
            found += leaves(item, kind)
        elif issubclass(cls, kind):
            found.append(item)
        elif issubclass(cls, (tuple, list)):
            found += leaves(tuple(item), kind)
    return found


def map_leaves(tree: Any, kind: Kind, convert: Callable[[Any], Any]) -> Any:
    """Copy nested tuples, lists, dicts and slices, converting each instance of ``kind``.

    A subclass of list or tuple becomes a plain one, because its constructor is unknown. But a
    subclass of tuple in which nothing changes, such as a ``torch.Size``, is returned as it is.
    """
    cls = type(tree)
    if cls is tuple or cls is list:
        items = []
        for item in tree:
            item_type = type(item)
            if item_type is kind:
                item = convert(item)
            elif item_type not in _ATOMS:
                item = map_leaves(item, kind, convert)
            items.append(item)
        return tuple(items) if cls is tuple else items
    if issubclass(cls, kind):
        return convert(tree)
    if cls is dict:
        return {key: map_leaves(item, kind, convert) for key, item in tree.items()}
    if cls is slice:
        return slice(*map_leaves((tree.start, tree.stop, tree.step), kind, convert))
    if not issubclass(cls, (tuple, list)):
        return tree
    items = map_leaves(list(tree), kind, convert)
    if issubclass(cls, list):
        return items
    return tree if all(map(operator.is_, items, tree)) else tuple(items)


def same_value(first: Any, second: Any) -> bool:
    """Unlike ``==``, this tells 1 from 1.0 and True, and 0.0 from -0.0, and NaN equals NaN."""
    if first is second:
        return True
    kind = type(first)
    if kind is not type(second):
        return False
    if kind is int or kind is str:
        return first == second
    if kind is tuple or kind is list:
        if len(first) != len(second):
            return False
        return all(map(operator.is_, first, second)) or all(map(same_value, first, second))
    if kind is slice or kind is range:
        return same_value(first.__reduce__(), second.__reduce__())
    if kind is frozenset:
        return same_value(tuple(first), tuple(second))
    return (kind in VALUE_TYPES or is_number_type(kind)) and repr(first) == repr(second)


def is_number_type(kind: type) -> bool:
    """Whether this is a number type written in C, such as one of an array library's scalars."""
    return not kind.__flags__ & HEAP_TYPE and _is_static_number_type(kind)


@functools.cache
def _is_static_number_type(kind: type) -> bool:
    is_array_scalar = hasattr(kind, "__array_priority__") and not hasattr(kind, "__setitem__")
    return is_array_scalar or issubclass(kind, numbers.Complex)
