"""Models ``str``, ``repr`` and formatting, where C code may call methods written in Python."""

from __future__ import annotations

from collections import OrderedDict, deque
from typing import Any

from firstlight.interpreter.machine import Args, Kwargs, Machine, Model
from firstlight.interpreter.models.comparisons import items
from firstlight.interpreter.models.rules import emulate, emulate_with_callee, methods, rule
from firstlight.interpreter.models.scalars import PRINTS, PURE
from firstlight.interpreter.native.faults import fail
from firstlight.interpreter.protocols import attributes, iteration, operators
from firstlight.interpreter.state import strings
from firstlight.interpreter.state.escapes import VIEWS, inspect, is_data
from firstlight.interpreter.state.values import MISSING
from firstlight.trees import is_number_type


class _Shown:
    """Replaces a value in a format, so that the machine interprets the value's methods."""

    def __init__(self, vm: Machine, value: Any) -> None:
        self._shown = vm, value

    def _ask(self, function: Any, *args: Any) -> Any:
        vm, value = self._shown
        return vm.numbers.specialize(vm.call(function, value, *args))

    def __str__(self) -> str:
        return self._ask(str)

    def __repr__(self) -> str:
        return self._ask(repr)

    def __format__(self, specification: str) -> str:
        return self._ask(format, specification)


class _ShownNumber(_Shown):
    def __index__(self) -> int:
        return self._ask(int)

    def __float__(self) -> float:
        return self._ask(float)


class _ShownWithParts(_Shown):
    def __getattr__(self, name: str) -> Any:
        return _field(self._shown[0], self._ask(getattr, name))

    def __getitem__(self, key: Any) -> Any:
        vm, value = self._shown
        return _field(vm, operators.get_item(vm, value, key))


def _field(vm: Machine, value: Any) -> Any:
    is_plain = is_data(vm, value) and not issubclass(type(value), type)
    return value if is_plain else _ShownWithParts(vm, value)


def _operand(vm: Machine, value: Any) -> Any:
    if is_data(vm, value):
        return value
    is_number = vm.lookup(type(value), "__float__") is not MISSING
    return (_ShownNumber if is_number else _Shown)(vm, value)


def _operands(vm: Machine, values: Any) -> Any:
    """Wrap the right side of ``text % values``."""
    if issubclass(type(values), tuple):
        return tuple([_operand(vm, value) for value in items(vm, values)])
    return _field(vm, values) if issubclass(type(values), dict) else _operand(vm, values)


def _container_repr(vm: Machine, function: Any, container: Any, /) -> str:
    kind, key = function.__objclass__, (function, id(container))
    if key in vm.memo:  # The container holds itself.
        return "...".join(repr(kind()))
    if is_data(vm, container):
        return PRINTS(vm, function, (container,), {})
    shown: Any = [_Shown(vm, item) for item in items(vm, container)]
    if kind is dict:
        shown = zip(shown, [_Shown(vm, value) for value in dict.values(container)], strict=True)
    vm.memo[key] = True
    try:
        return vm.native(repr, (kind(shown),))
    finally:
        vm.memo.pop(key, None)


def _text(vm: Machine, value: Any, name: str, *args: Any) -> Any:
    result = vm.call(attributes.special(vm, value, name), *args)
    if not issubclass(type(result), str):
        kind = type(result).__name__
        if name == "__format__":
            raise TypeError(f"__format__ must return a str, not {kind}")
        raise TypeError(f"{name} returned non-string (type {kind})")
    return result


def _str(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if len(args) == 1 and not kwargs:
        return _text(vm, args[0], "__str__")
    return PURE(vm, function, args, kwargs)


def _format(vm: Machine, value: Any, specification: Any = "", /) -> Any:
    if not issubclass(type(specification), str):
        fail(format, value, specification)
    return _text(vm, value, "__format__", specification)


def _format_object(vm: Machine, value: Any, specification: Any, /) -> Any:
    if inspect(vm, specification) != "":
        fail(object.__format__, value, specification)
    return _text(vm, value, "__str__")


def _is_scalar(vm: Machine, value: Any) -> bool:
    kind = type(value)
    is_address = kind is int and value in vm.addresses
    return not is_address and (kind in (int, float, str, bool, type(None)) or is_number_type(kind))


def _formatting(otherwise: Model, template: int | None = None) -> Model:
    """Model a method that formats scalars. ``template`` is the position of its format string."""

    def model(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
        has_tuple = function is str.__mod__ and len(args) == 2 and type(args[1]) is tuple
        parts = (args[0], *items(vm, args[1])) if has_tuple else args
        if kwargs or not vm.numbers.holds(parts) or not all(_is_scalar(vm, x) for x in parts):
            return otherwise(vm, function, args, kwargs)
        strings.guard_magnitudes(vm, parts)
        if template is not None and len(args) > template and type(args[template]) is str:
            strings.guard_format(vm, args[template], parts)
        return strings.compose(vm, function, *args)

    return model


def _join(vm: Machine, function: Any, separator: Any, parts: Any, /) -> Any:
    parts = iteration.drain(vm, parts)
    if all(type(part) is str for part in (separator, *parts)):
        return strings.compose(vm, strings.joined, separator, *parts)
    return vm.native(function, inspect(vm, (separator, parts)))


def _test(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if kwargs or len(args) > 2 or not strings.can_test(vm, *args):
        return PURE(vm, function, args, kwargs)
    return strings.test(vm, function, *args)


def family_model(callee: Any) -> Model | None:
    owner = getattr(callee, "__objclass__", None)
    is_scalar = owner is str or (isinstance(owner, type) and is_number_type(owner))
    if is_scalar and callee.__name__ in ("__format__", "__str__", "__repr__"):
        return _formatting(PRINTS, template=1)
    return None


_REPR = emulate(lambda vm, value, /: _text(vm, value, "__repr__"))

MODELS: dict[Any, Model] = {
    str: _str,
    repr: _REPR,
    object.__str__: _REPR,
    ascii: rule(_operand),
    format: emulate(_format),
    object.__format__: emulate(_format_object),
    str.__add__: _formatting(PURE),
    **methods(str, "startswith endswith __contains__", _test),
    str.join: emulate_with_callee(_join),
    str.__mod__: _formatting(rule(inspect, _operands), template=0),
    str.format: _formatting(rule(inspect, _field), template=0),
    str.format_map: rule(inspect, _field),
    **methods((tuple, list, dict), "__repr__", emulate_with_callee(_container_repr)),
    **methods((set, frozenset, deque, OrderedDict, *VIEWS), "__repr__", PRINTS),
}
