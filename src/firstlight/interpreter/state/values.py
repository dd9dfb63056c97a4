"""Classifies and describes Python values without running their code."""

from __future__ import annotations

import collections
import itertools
import os
import re
import sys
import types
from typing import Any, Final

from firstlight.trees import HEAP_TYPE, VALUE_TYPES, is_number_type

_IMMUTABLE_TYPE = 1 << 8
_MAX_CONSTANT_DEPTH, _MAX_REPEATS = 8, 256


class _Missing:
    def __repr__(self) -> str:
        return "absent"


MISSING: Final[Any] = _Missing()

TUPLE_FIELD = type(vars(collections.namedtuple("_", "field"))["field"])

C_METHOD_TYPES = {types.MethodDescriptorType, types.WrapperDescriptorType}
BOUND_C_METHOD_TYPES = {
    types.BuiltinMethodType,
    types.MethodWrapperType,
    type(re.compile("").match),
}

SCALAR_TYPES = (int, float, complex, str, bytes)
# The interpreter reads no mutable state from these, and guards compare them by identity.
IDENTITY_TYPES: set[type] = {
    _Missing,
    types.NoneType,
    types.EllipsisType,
    types.NotImplementedType,
    types.CodeType,
    types.MethodDescriptorType,
    types.ClassMethodDescriptorType,
    types.WrapperDescriptorType,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
    TUPLE_FIELD,
    re.Pattern,
    types.UnionType,
    types.GenericAlias,
}
# Only `is` tells two equal values of these types apart.
EQUAL_WHEN_ALIKE = {int, float, complex, str, bytes, tuple, frozenset, range}
SHARED_INTS = range(-5, 257)
# A C function that is not a method has one of these types as its `__self__`.
_FUNCTION_OWNERS = ("NoneType", "module", "PyCapsule", "pybind11_detail_function_record")


def is_constant(value: Any) -> bool:
    """Whether one comparison guards the whole value. A class counts, but not its attributes."""
    kind = type(value)
    if kind in VALUE_TYPES or kind in IDENTITY_TYPES:
        return True
    if kind is tuple or kind is frozenset:
        return _holds_constants(value)
    if kind.__flags__ & HEAP_TYPE:
        return issubclass(kind, type)
    if kind is slice:
        return _holds_constants((value,))
    if kind is types.BuiltinFunctionType:
        owner = type(value.__self__)
        return issubclass(owner, type) or owner.__name__.startswith(_FUNCTION_OWNERS)
    return issubclass(kind, type) or is_number_type(kind)


def _holds_constants(value: Any) -> bool:
    """A deep or much shared value is no constant, so that constants can be walked as trees."""
    level = [value]
    for _ in range(_MAX_CONSTANT_DEPTH):
        inner = []
        for part in itertools.chain.from_iterable(level):
            kind = type(part)
            if kind is tuple or kind is frozenset:
                inner.append(part)
            elif kind is slice:
                inner.append((part.start, part.stop, part.step))
            elif kind not in VALUE_TYPES and not is_constant(part):
                return False
        if not inner:
            return True
        if len(inner) > _MAX_REPEATS and len(inner) - len(set(map(id, inner))) > _MAX_REPEATS:
            return False
        level = inner
    return False


_STANDARD_FILES = (os.path.dirname(os.__file__) + os.sep, "<frozen")


def is_standard_library(file: str) -> bool:
    return file.startswith(_STANDARD_FILES) and "-packages" not in file


def is_installed(code: types.CodeType) -> bool:
    return "-packages" in code.co_filename or is_standard_library(code.co_filename)


def is_immutable_class(kind: type) -> bool:
    return bool(kind.__flags__ & _IMMUTABLE_TYPE)


def native_base(kind: type) -> type:
    """Find the nearest ancestor written in C, which decides what an instance holds."""
    while not is_immutable_class(kind) and "__module__" in vars(kind):
        base = kind.__base__
        assert base is not None
        new = vars(kind).get("__new__")
        if isinstance(new, types.BuiltinFunctionType) and new.__self__ is kind:
            break
        kind = base
    return kind


def slot_descriptors(kind: type) -> list[Any]:
    return [
        member
        for cls in kind.__mro__
        if "__slots__" in vars(cls)
        for member in vars(cls).values()
        if type(member) is types.MemberDescriptorType and member.__objclass__ is cls
    ]


def cell_contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def unbound_method(method: Any, receiver: Any, name: str) -> Any:
    """Find the descriptor that gave a bound method of a C type, or None."""
    kind = type(receiver)
    for cls in kind.__mro__:
        descriptor: Any = vars(cls).get(name)
        is_method = type(descriptor) in C_METHOD_TYPES and issubclass(kind, descriptor.__objclass__)
        # Without the type, CPython follows a null pointer for methods that use their class.
        if is_method and descriptor.__get__(receiver, kind) == method:
            return descriptor
    return None


def describe(value: Any) -> str:
    """Name a value without running the user's code or quoting their data."""
    kind = type(value)
    if issubclass(kind, type) or kind in _NAMED_TYPES:
        module = getattr(value, "__module__", None)
        name = value.__qualname__ or value.__name__
        return name if module in (None, "builtins") else f"{module}.{value.__name__}"
    is_flag = value is None or value is MISSING or kind is bool
    # The types that the host registers hold only sizes and flags, such as a shape.
    is_registered = kind in VALUE_TYPES or kind in IDENTITY_TYPES
    is_standard = is_registered and kind.__module__.partition(".")[0] in sys.stdlib_module_names
    if is_flag or (is_registered and not is_standard):
        return repr(value)
    return instance_of(kind)


def instance_of(kind: type) -> str:
    return f"{'an' if kind.__name__.startswith(tuple('aeioAEIO')) else 'a'} {kind.__name__}"


_NAMED_TYPES = {
    types.FunctionType,
    types.GetSetDescriptorType,
    *C_METHOD_TYPES,
    *BOUND_C_METHOD_TYPES,
}
