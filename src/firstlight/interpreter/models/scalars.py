"""Models numbers, strings, regular expressions and the functions that stand for operators."""

from __future__ import annotations

import math
import operator
import os
import re
import sys
import types
from collections.abc import Callable
from typing import Any

from firstlight.interpreter.machine import Args, Kwargs, Machine, Model
from firstlight.interpreter.models.rules import (
    emulate,
    emulate_with_callee,
    methods,
    rule,
    unread,
)
from firstlight.interpreter.protocols import attributes, iteration, operators
from firstlight.interpreter.state.escapes import inspect, require_data
from firstlight.interpreter.state.values import IDENTITY_TYPES, MISSING
from firstlight.trees import VALUE_TYPES, is_number_type

PURE = rule(inspect)
PRINTS = rule(require_data)
_PRINTING_METHODS = {"__mod__", "__rmod__", "format", "format_map", "__format__"}
_CONSTANTS_WITH_METHODS = (re.Pattern, types.NoneType, types.UnionType, types.GenericAlias)
_IDENTITY_METHODS = {"__eq__", "__ne__", "__bool__", "__hash__", "__repr__"}
_MATCH_METHODS = "__getitem__ group groups groupdict start end span"
_PURE_MODULES = {"math", "cmath", "unicodedata"}
_IMPURE_METHODS = {"tofile", "dump", "setflags", "fill", "resize"}  # Array scalars have these.


def family_model(callee: Any) -> Model | None:
    """Every method of an immutable value is pure, as is every function of a few modules."""
    owner = getattr(callee, "__objclass__", None) or callee.__self__
    if type(owner) is types.ModuleType:
        return PURE if owner.__name__ in _PURE_MODULES else None
    if not isinstance(owner, type) or callee.__name__ in _IMPURE_METHODS:
        return None
    if owner in IDENTITY_TYPES and callee.__name__ not in _IDENTITY_METHODS:
        return PURE if owner in _CONSTANTS_WITH_METHODS else None
    if owner in VALUE_TYPES or owner in IDENTITY_TYPES or is_number_type(owner):
        return PRINTS if callee.__name__ in _PRINTING_METHODS else PURE
    return None


def _drained_data(vm: Machine, value: Any) -> Any:
    return inspect(vm, iteration.drain(vm, value))


def _product(vm: Machine, values: Any, /, *, start: Any = 1) -> Any:
    for value in iteration.native_iterator(vm, values):
        start = operators.binary(vm, operators.BINARY["*"], start, value)
    return start


def _convert(vm: Machine, kind: Any, args: Args, kwargs: Kwargs) -> Any:
    if len(args) == 1 and not kwargs and type(args[0]) not in VALUE_TYPES:
        name = f"__{kind.__name__}__"
        method = attributes.special(vm, args[0], name)
        if method is not MISSING:
            result = vm.call(method)
            if not issubclass(type(result), kind):
                wrong = f"non-{kind.__name__} (type {type(result).__name__})"
                raise TypeError(f"{name} returned {wrong}")
            if type(result) is kind:
                return result
            args = (result,)
    return PURE(vm, kind, args, kwargs)


def _round(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if args and not kwargs and type(args[0]) not in VALUE_TYPES:
        method = attributes.special(vm, args[0], f"__{function.__name__}__")
        if method is not MISSING:
            return vm.call(method, *[arg for arg in args[1:] if arg is not None])
    return PURE(vm, function, args, kwargs)


def _power(vm: Machine, function: Any, base: Any, exp: Any, mod: Any = None) -> Any:
    if mod is None:
        return operators.binary(vm, operators.BINARY["**"], base, exp)
    return PURE(vm, function, (base, exp, mod), {})


def _unary(op: operators.Unary) -> Model:
    return emulate(lambda vm, value, /: operators.unary(vm, op, value))


def _binary(apply: Callable[..., Any], op: operators.Binary) -> Model:
    return emulate(lambda vm, left, right, /: apply(vm, op, left, right))


_UNARY = (operators.POSITIVE, operators.NEGATIVE, operators.INVERT, operators.ABSOLUTE)
_BINARY = (*operators.BINARY.values(), operators.DIVMOD)

MODELS: dict[Any, Model] = {
    **{op.function: _unary(op) for op in _UNARY},
    **{op.function: _binary(operators.binary, op) for op in _BINARY},
    **{op.function: _binary(operators.compare, op) for op in operators.COMPARISONS.values()},
    **dict.fromkeys((complex, bytes, range, chr, ord, bin, oct, hex, sys.intern, os.fspath), PURE),
    math.fsum: rule(_drained_data, inspect),
    math.prod: emulate(_product),
    **methods(re.Match, _MATCH_METHODS, rule(iteration.require_new, inspect)),
    operator.abs: _unary(operators.ABSOLUTE),
    operator.not_: emulate(lambda vm, value, /: not operators.truth(vm, value)),
    operator.truth: emulate(operators.truth),
    operator.index: emulate(lambda vm, x, /: x if type(x) is int else operators.index(vm, x)),
    operator.is_: emulate(operators.is_same_object),
    operator.is_not: emulate(lambda vm, a, b, /: not operators.is_same_object(vm, a, b)),
    operator.getitem: emulate(operators.get_item),
    operator.setitem: emulate(operators.set_item),
    operator.delitem: emulate(operators.delete_item),
    operator.contains: emulate(iteration.contains),
    len: emulate(operators.varying_length),
    pow: emulate_with_callee(_power),
    **dict.fromkeys((round, math.floor, math.ceil, math.trunc), _round),
    bool: emulate(lambda vm, value=False, /: operators.truth(vm, value)),
    **dict.fromkeys((int, float), _convert),
    slice: rule(unread),
    bytes.join: rule(inspect, _drained_data),
    **methods(slice, "indices __eq__ __ne__", PURE),
}
