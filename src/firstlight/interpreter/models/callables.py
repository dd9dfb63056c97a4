"""Models the C objects that wrap something else, such as partials and weak references."""

from __future__ import annotations

import functools
import operator
import types
import weakref
from typing import Any

from firstlight.interpreter.machine import Args, Kwargs, Machine, Model
from firstlight.interpreter.models.rules import (
    emulate,
    emulate_with_callee,
    methods,
    rule,
    unread,
)
from firstlight.interpreter.native.faults import relay
from firstlight.interpreter.protocols import attributes, iteration, operators
from firstlight.interpreter.state.escapes import as_key, guard_contents, inspect
from firstlight.interpreter.state.records import Write


def _partial_parts(vm: Machine, partial: Any) -> tuple[Any, Any, Any]:
    function, keywords = (
        attributes.read_field(vm, vars(functools.partial)[name], partial)
        for name in ("func", "keywords")
    )
    args = vm.ledger.variable(partial, "arguments", vars(functools.partial)["args"].__get__)
    return function, guard_contents(vm, args), guard_contents(vm, keywords)


def _call_partial(vm: Machine, partial: Any, /, *args: Any, **kwargs: Any) -> Any:
    function, first, keywords = _partial_parts(vm, partial)
    return vm.dispatch(function, (*first, *args), {**keywords, **kwargs})


def _to_flatten(vm: Machine, function: Any) -> Any:
    if issubclass(type(function), functools.partial):
        vm.numbers.specialize(_partial_parts(vm, function)[1])  # C code takes the originals.
    return function


def _arguments(vm: Machine, getter: Any) -> tuple[Any, ...]:
    return vm.ledger.location(getter, "arguments", type(getter).__reduce__)[1]


def _get_items(vm: Machine, getter: Any, obj: Any, /) -> Any:
    values = tuple([operators.get_item(vm, obj, key) for key in _arguments(vm, getter)])
    return values[0] if len(values) == 1 else values


def _get_attributes(vm: Machine, getter: Any, obj: Any, /) -> Any:
    get = functools.partial(attributes.get, vm)
    values = tuple([functools.reduce(get, path.split("."), obj) for path in _arguments(vm, getter)])
    return values[0] if len(values) == 1 else values


def _call_method(vm: Machine, caller: Any, obj: Any, /) -> Any:
    make, args = vm.ledger.location(caller, "arguments", operator.methodcaller.__reduce__)
    keywords: dict[str, Any] = {}
    if make is not operator.methodcaller:  # It is a partial that holds the keywords.
        _, name, keywords = _partial_parts(vm, make)
        args = (*name, *args)
    return vm.dispatch(attributes.get(vm, obj, args[0], for_call=True), args[1:], keywords)


def _same_method(vm: Machine, function: Any, left: Any, right: Any, /) -> Any:
    if type(right) is type(left):
        for name in ("__func__", "__self__"):
            operators.identical(vm, vm.ledger.field(left, name), vm.ledger.field(right, name))
    return vm.native(function, (left, right))


def _bind_instance_method(vm: Machine, method: Any, obj: Any, owner: Any = None, /) -> Any:
    function = vm.ledger.field(method, "__func__")
    return function if obj is None else types.MethodType(function, obj)


def _call_wrapped(vm: Machine, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    return vm.dispatch(vm.ledger.field(wrapper, "__func__"), args, kwargs)


def _wrapped(vm: Machine, function: Any) -> Any:
    for name in functools.WRAPPER_ASSIGNMENTS:
        attributes.find(vm, function, name)
    return function


def _call(vm: Machine, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return vm.dispatch(function, args, kwargs)


def _new_getter(vm: Machine, kind: Any, args: Args, kwargs: Kwargs) -> Any:
    if kind is not operator.itemgetter:  # It keeps interned names, in place of those given.
        vm.numbers.specialize(args if kind is operator.attrgetter else args[:1])
    getter = rule(unread)(vm, kind, args, kwargs)
    if vm.is_recording and not kwargs:
        vm.ledger.makers[id(getter)] = Write(kind, args)
        vm.memo[kind, id(getter)] = getter  # Holding it keeps its id from being reused.
    return getter


def _new_reference(vm: Machine, function: Any, referent: Any, callback: Any = None, /) -> Any:
    if callback is not None:
        vm.lifetimes.before_watching(referent, callback)
        return vm.opaque(function, (referent, callback))
    vm.has_weak_references |= not vm.ledger.is_old(referent)
    return relay(function, referent)


def _dereference(vm: Machine, function: Any, reference: Any, /) -> Any:
    """The referent of an old reference was guarded when the call first reached the reference."""
    vm.lifetimes.before_dereference(function(reference))
    return function(reference)


_CALL = emulate(_call)
_GETTERS = (operator.itemgetter, operator.attrgetter, operator.methodcaller)
_DESCRIPTORS = (property, staticmethod, classmethod)
_C_FUNCTIONS = (types.BuiltinFunctionType, types.MethodWrapperType)

MODELS: dict[Any, Model] = {
    functools.partial: rule(_to_flatten, unread),
    functools.partial.__new__: rule(unread, _to_flatten, unread),
    functools.partial.__call__: emulate(_call_partial),
    operator.call: _CALL,
    **dict.fromkeys(_GETTERS, _new_getter),
    **methods(_DESCRIPTORS, "__init__", rule(iteration.require_new, _wrapped)),
    operator.methodcaller.__call__: emulate(_call_method),
    operator.itemgetter.__call__: emulate(_get_items),
    operator.attrgetter.__call__: emulate(_get_attributes),
    **methods((types.FunctionType, types.BuiltinFunctionType, types.MethodType), "__call__", _CALL),
    **methods(_C_FUNCTIONS, "__eq__ __ne__ __hash__", rule(inspect)),
    **methods(types.MethodType, "__eq__ __ne__", emulate_with_callee(_same_method)),
    staticmethod.__call__: emulate(_call_wrapped),
    **methods(attributes.INSTANCE_METHOD, "__get__", emulate(_bind_instance_method)),
    weakref.ref: emulate_with_callee(_new_reference),
    **methods(weakref.ref, "__call__", emulate_with_callee(_dereference)),
    **methods(weakref.ref, "__eq__ __ne__", rule(as_key)),
}
