"""An array library's functions, where they make one number of a few: ``sqrt(width)``.

They are known by their protocols. An array is memory that no guard covers, so it is refused.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from firstlight.diagnostics import Reason
from firstlight.interpreter import attributes
from firstlight.interpreter.inspection import is_data, pin_address
from firstlight.interpreter.rules import Model, spelled_out_with_function
from firstlight.interpreter.values import describe, is_constant

if TYPE_CHECKING:
    from firstlight.interpreter.machine import Machine


def family_model(callee: Any) -> Model | None:
    members = vars(getattr(callee, "__objclass__", object))
    if callee.__name__ in ("__call__", "reduce") and {"nin", "nout", "reduce"} <= members.keys():
        return spelled_out_with_function(_universal)
    if callee.__name__ == "__call__" and "_implementation" in members:
        return spelled_out_with_function(_overridable)
    return None


def _universal(vm: Machine, method: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not is_data(vm, (args, kwargs)):
        return vm.opaque(method, (function, *args), kwargs)
    pin_address(vm, function)
    result = vm.native(method, (function, *args), kwargs)
    if not is_constant(result):
        vm.refuse(Reason.OPAQUE_OBJECT, f"the call makes {describe(result)}")
    return result


def _overridable(vm: Machine, method: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Plain data has no ``__array_function__``, so the call goes to the Python inside."""
    if not is_data(vm, (args, kwargs)):
        return vm.opaque(method, (function, *args), kwargs)
    return vm.dispatch(attributes.get(vm, function, "_implementation"), args, kwargs)
