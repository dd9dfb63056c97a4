"""Models ``__reduce_ex__`` and ``__getstate__``, by which ``copy`` takes an object apart."""

from __future__ import annotations

import copyreg
import types
from collections import OrderedDict, defaultdict, deque
from typing import Any

from firstlight.interpreter.machine import Machine, Model
from firstlight.interpreter.models.rules import emulate, emulate_with_callee, methods, rule
from firstlight.interpreter.protocols import attributes, iteration, operators
from firstlight.interpreter.state.escapes import guard_contents
from firstlight.interpreter.state.values import MISSING, native_base, slot_descriptors

_NEW_OBJECT = vars(copyreg)["__newobj__"]


def _reduce(vm: Machine, function: Any, obj: Any, protocol: Any, /) -> Any:
    kind = type(obj)
    if vm.lookup(kind, "__reduce__") is not object.__reduce__:
        return vm.call(attributes.get(vm, obj, "__reduce__"))
    base = native_base(kind)
    is_unusual = base not in (object, tuple, list, dict) or protocol not in (2, 3, 4, 5)
    if is_unusual or vm.lookup(kind, "__getnewargs_ex__") is not MISSING:
        return vm.opaque(function, (obj, protocol))
    arguments = attributes.special(vm, obj, "__getnewargs__")
    args = () if arguments is MISSING else vm.call(arguments)
    if not issubclass(type(args), tuple):
        raise TypeError(f"__getnewargs__ should return a tuple, not '{type(args).__name__}'")
    vm.ledger.add_constant(_NEW_OBJECT)
    state = vm.call(attributes.get(vm, obj, "__getstate__"))
    values = iteration.iterator(vm, obj) if base is list else None
    pairs = None
    if base is dict:
        pairs = iteration.iterator(vm, vm.call(attributes.get(vm, obj, "items")))
    return _NEW_OBJECT, (kind, *guard_contents(vm, args)), state, values, pairs


def _state(vm: Machine, obj: Any, /) -> Any:
    namespace = attributes.instance_dict(vm, obj)
    state = namespace if operators.truth(vm, namespace) else None
    names = [descriptor.__name__ for descriptor in slot_descriptors(type(obj))]
    found = {name: attributes.find(vm, obj, name) for name in names}
    slots = {name: value for name, value in found.items() if value is not MISSING}
    return (state, slots) if slots else state


def _container(vm: Machine, container: Any) -> Any:
    kind = type(container)
    vm.lookup(kind, "__getstate__")
    vm.trusted.add(vars(copyreg)["_slotnames"].__code__)  # It only fills a cache.
    if slot_descriptors(kind):
        _state(vm, container)
    vm.ledger.whole(attributes.instance_dict(vm, container))
    if issubclass(kind, defaultdict):
        attributes.get(vm, container, "default_factory")
    return guard_contents(vm, container)


MODELS: dict[Any, Model] = {
    object.__reduce_ex__: emulate_with_callee(_reduce),
    object.__getstate__: emulate(_state),
    **methods((set, frozenset, types.SimpleNamespace), "__reduce__", rule(_container)),
    **methods((deque, OrderedDict, defaultdict), "__reduce__", rule(_container)),
}
