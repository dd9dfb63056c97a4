"""The allowlist of C functions. One that has no model here or in the host is an opaque call."""

from __future__ import annotations

import math
import types
from typing import Any

from firstlight.interpreter.machine import Args, Kwargs, Machine, Model
from firstlight.interpreter.models import (
    arrays,
    caches,
    callables,
    classes,
    comparisons,
    containers,
    copying,
    iterators,
    mappings,
    scalars,
    state,
    text,
    warning,
)
from firstlight.interpreter.models.frames import frame_reader as frame_reader
from firstlight.interpreter.models.rules import rule, unread
from firstlight.interpreter.protocols import attributes
from firstlight.interpreter.state.scalars import is_real
from firstlight.interpreter.state.values import (
    BOUND_C_METHOD_TYPES,
    C_METHOD_TYPES,
    is_constant,
    unbound_method,
)

C_CALLABLES = {*BOUND_C_METHOD_TYPES, *C_METHOD_TYPES, types.ClassMethodDescriptorType, type}

OVERRIDES = state.OVERRIDES | caches.OVERRIDES
_MODELS: dict[Any, Model] = {}
for _family in (
    *(scalars, text, callables, caches, classes, copying),
    *(containers, comparisons, mappings, iterators, state, warning),
):
    _MODELS |= _family.MODELS

# These type slots mean the same on every C type.
_SLOTS: dict[str, Model] = {
    "__getattribute__": attributes.native_get,
    "__setattr__": attributes.native_assign,
    "__delattr__": attributes.native_assign,
    "__next__": iterators.step,
}


def call_c(vm: Machine, callee: Any, args: Args, kwargs: Kwargs) -> Any:
    if type(callee) in BOUND_C_METHOD_TYPES and not is_constant(callee):
        receiver = vm.ledger.field(callee, "__self__")
        method = unbound_method(callee, receiver, vm.ledger.field(callee, "__name__"))
        if method is None:
            return vm.opaque(callee, args, kwargs)
        callee, args = method, (receiver, *args)
    elif (
        type(callee) in BOUND_C_METHOD_TYPES
        and callee.__self__ is None
        and callee.__qualname__.startswith("NoneType.")
    ):
        callee, args = getattr(types.NoneType, callee.__name__), (None, *args)
    if vm.numbers.varying and not kwargs:
        if _is_arithmetic(vm, callee, args):
            return vm.numbers.apply(callee, *args)
        if arrays.is_item(vm, callee, args):
            return arrays.as_python_number(vm, args[0])
    model = vm.models.get(callee)
    if model is None:
        model = vm.models[callee] = (
            _MODELS.get(callee)
            or vm.host.model_of(callee)
            or frame_reader(callee)
            or _family_model(callee)
            or Machine.opaque
        )
    return model(vm, callee, args, kwargs)


def _is_arithmetic(vm: Machine, callee: Any, args: Args) -> bool:
    if callee is min or callee is max:
        return len(args) == 2 and type(args[0]) is type(args[1]) in (int, float)
    if not (callee in (float, int, round) or getattr(callee, "__self__", None) is math):
        return False
    is_plain = all(is_real(arg) and arg not in vm.addresses for arg in args)
    return is_plain and callee not in (math.factorial, math.comb, math.perm)


def _family_model(callee: Any) -> Model | None:
    kind = type(callee)
    if kind is type:
        return classes.construct
    name = callee.__name__
    if kind is types.WrapperDescriptorType:
        owner = callee.__objclass__
        if name in _SLOTS:
            return _SLOTS[name]
        if name == "__call__" and issubclass(owner, type):
            return _call_class
        if name == "__iter__" and hasattr(owner, "__next__"):
            return rule(unread)
    return (
        text.family_model(callee)
        or scalars.family_model(callee)
        or classes.family_model(callee)
        or arrays.family_model(callee)
    )


def _call_class(vm: Machine, call: Any, args: Args, kwargs: Kwargs) -> Any:
    if not args or not issubclass(type(args[0]), type):
        return vm.opaque(call, args, kwargs)
    cls = args[0]
    model = vm.host.model_of(cls) or classes.construct
    return model(vm, cls, args[1:], kwargs)
