"""Models an array library's functions that compute one number, such as ``sqrt(width)``.

They are recognised by their protocols. Arrays are refused, as no guard covers their memory.
"""

from __future__ import annotations

from typing import Any

from firstlight.diagnostics import Reason
from firstlight.interpreter.machine import Args, Machine, Model
from firstlight.interpreter.models.rules import emulate_with_callee
from firstlight.interpreter.native.faults import relay
from firstlight.interpreter.protocols import attributes
from firstlight.interpreter.state.escapes import guard_identity, is_data
from firstlight.interpreter.state.scalars import NUMBER_TYPES, can_vary, own_copy
from firstlight.interpreter.state.values import describe, is_constant
from firstlight.trees import is_number_type

_ARITHMETIC = {"item", "__float__", "__neg__", "__abs__", "__lt__", "__le__", "__gt__", "__ge__"}
_ARITHMETIC |= {f"__{r}{name}__" for r in ("", "r") for name in ("add", "sub", "mul", "truediv")}


def is_array(value: Any) -> bool:
    return hasattr(type(value), "__array_interface__") and not is_constant(value)


def _is_array_scalar(value: Any) -> bool:
    return type(value) not in (*NUMBER_TYPES, complex) and is_number_type(type(value))


def is_arithmetic(vm: Machine, callee: Any, args: Args) -> bool:
    """Whether this is a scalar's own arithmetic, on numbers that guards can find."""
    if not args or not _is_array_scalar(args[0]) or callee.__name__ not in _ARITHMETIC:
        return False
    return _vary_in_guards(vm, args)


def _vary_in_guards(vm: Machine, args: Args) -> bool:
    varying = [arg for arg in args if id(arg) in vm.numbers.varying]
    are_numbers = not vm.addresses and all(is_number_type(type(arg)) for arg in args)
    return bool(varying) and are_numbers and all(map(vm.ledger.is_old, varying))


def compute(vm: Machine, function: Any, *operands: Any) -> Any:
    """Leave a step of arithmetic to the guards."""
    result = relay(function, *operands)
    copy = own_copy(result) if can_vary(type(result)) else None
    if copy is None:
        vm.ledger.require(result, function, *operands)
        return result
    vm.ledger.derive(copy, function, *operands)
    return vm.numbers.adopt(copy)


def as_python_number(vm: Machine, value: Any) -> Any:
    """Convert a varying array scalar to a float, as the host follows only Python's numbers."""
    if id(value) not in vm.numbers.varying or type(value) in NUMBER_TYPES:
        return value
    if _is_array_scalar(value) and type(value.item()) is float:
        return compute(vm, float, value)
    return vm.numbers.specialize(value)


def family_model(callee: Any) -> Model | None:
    members = vars(getattr(callee, "__objclass__", object))
    if callee.__name__ in ("__call__", "reduce") and {"nin", "nout", "reduce"} <= members.keys():
        return emulate_with_callee(_universal)
    if callee.__name__ == "__call__" and "_implementation" in members:
        return emulate_with_callee(_overridable)
    return None


def _universal(vm: Machine, method: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not kwargs and vm.ledger.is_old(function) and _vary_in_guards(vm, args):
        return compute(vm, method, function, *args)
    if not is_data(vm, (args, kwargs)):
        return vm.opaque(method, (function, *args), kwargs)
    guard_identity(vm, function)
    result = vm.native(method, (function, *args), kwargs)
    if not is_constant(result):
        vm.refuse(Reason.OPAQUE_OBJECT, f"the call makes {describe(result)}")
    return result


def _overridable(vm: Machine, method: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Plain data has no ``__array_function__``, so the call goes to the Python inside."""
    if not is_data(vm, (args, kwargs)):
        return vm.opaque(method, (function, *args), kwargs)
    return vm.dispatch(attributes.get(vm, function, "_implementation"), args, kwargs)
