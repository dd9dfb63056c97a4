"""Models an array library's functions that compute one number, such as ``sqrt(width)``.

They are recognised by their protocols. Arrays are refused, as no guard covers their memory.
"""

from __future__ import annotations

from typing import Any

from firstlight.diagnostics import Reason
from firstlight.interpreter.machine import Args, Kwargs, Machine, Model
from firstlight.interpreter.models.rules import emulate_with_callee
from firstlight.interpreter.native.catch_warnings import catching_warnings
from firstlight.interpreter.native.faults import relay
from firstlight.interpreter.protocols import attributes
from firstlight.interpreter.state.escapes import guard_identity, is_data
from firstlight.interpreter.state.scalars import NUMBER_TYPES, is_real
from firstlight.interpreter.state.values import describe, is_constant


def is_array(value: Any) -> bool:
    return hasattr(type(value), "__array_interface__") and not is_constant(value)


def is_item(vm: Machine, callee: Any, args: Args) -> bool:
    """Whether this is the ``item`` method of a scalar that varies."""
    is_method = len(args) == 1 and callee is getattr(type(args[0]), "item", None)
    return is_method and vm.numbers.are_reals(args[0]) and type(args[0].item()) in (int, float)


def as_python_number(vm: Machine, value: Any) -> Any:
    """Convert a varying array scalar to an int or a float, as torch's arguments do."""
    if type(value) in NUMBER_TYPES or not vm.numbers.are_reals(value):
        return value
    kind = type(value.item())
    return vm.numbers.apply(kind, value) if kind in (int, float) else value


def _gives_a_number(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> bool:
    if kwargs or vm.addresses or not args or not all(map(is_real, args)):
        return False
    guard_identity(vm, function)
    return is_constant(catching_warnings([], relay, function, *args))


def family_model(callee: Any) -> Model | None:
    members = vars(getattr(callee, "__objclass__", object))
    if callee.__name__ in ("__call__", "reduce") and {"nin", "nout", "reduce"} <= members.keys():
        return emulate_with_callee(_universal)
    if callee.__name__ == "__call__" and "_implementation" in members:
        return emulate_with_callee(_overridable)
    return None


def _universal(vm: Machine, method: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    varies = method.__name__ == "__call__" and vm.numbers.are_reals(*args)
    if varies and _gives_a_number(vm, function, args, kwargs):
        return vm.numbers.apply(function, *args)
    if not is_data(vm, (args, kwargs)):
        return vm.opaque(method, (function, *args), kwargs)
    guard_identity(vm, function)
    result = vm.native(method, (function, *args), kwargs)
    if not is_constant(result):
        vm.refuse(Reason.OPAQUE_OBJECT, f"the call makes {describe(result)}")
    return result


def _overridable(vm: Machine, method: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Plain data has no ``__array_function__``, so the call goes to the Python inside."""
    if _gives_a_number(vm, function, args, kwargs):
        return vm.numbers.apply(function, *args)
    if not is_data(vm, (args, kwargs)):
        return vm.opaque(method, (function, *args), kwargs)
    return vm.dispatch(attributes.get(vm, function, "_implementation"), args, kwargs)
