"""Models construction, class checks, descriptors and the methods of ``object``."""

from __future__ import annotations

import _abc  # type: ignore[import-not-found]
import abc
import collections
import copy
import sys
import types
from typing import Any

from firstlight.diagnostics import Reason
from firstlight.interpreter.machine import Args, Kwargs, Machine, Model
from firstlight.interpreter.models.rules import (
    emulate,
    emulate_with_callee,
    methods,
    rule,
    unread,
)
from firstlight.interpreter.native import tracebacks
from firstlight.interpreter.native.faults import fail, relay
from firstlight.interpreter.protocols import attributes, iteration, operators
from firstlight.interpreter.state.copies import is_copyable
from firstlight.interpreter.state.escapes import (
    address_of,
    as_key,
    guard_contents,
    guard_identity,
    inspect,
    note_address,
    require_data,
)
from firstlight.interpreter.state.values import MISSING, SCALAR_TYPES, is_constant, is_installed

_STORES = rule(unread)
# Their `__new__` makes an empty instance, and looks at no argument.
_EMPTY_AT_FIRST = {object, list, dict, set, collections.deque, types.SimpleNamespace}
_EMPTY_AT_FIRST |= {property, staticmethod, classmethod}


def construct(vm: Machine, cls: Any, args: Args, kwargs: Kwargs) -> Any:
    if (finalizer := vm.lookup(cls, "__del__")) is not MISSING:
        if type(finalizer) is types.FunctionType and not is_installed(finalizer.__code__):
            vm.breaker = None  # A region would keep the object alive until it ends.
        vm.break_or_refuse(Reason.ESCAPING_OBJECT, f"a {cls.__name__} runs code when it is freed")
        return vm.native(type.__call__, (cls, *args), kwargs)
    new = attributes.bind(vm, vm.lookup(cls, "__new__"), MISSING, cls)
    instance = vm.call(new, cls, *args, **kwargs)
    if cls in vm.ancestry(type(instance)):
        result = vm.call(attributes.special(vm, instance, "__init__"), *args, **kwargs)
        if result is not None:
            raise TypeError(f"__init__() should return None, not '{type(result).__name__}'")
    return instance


def family_model(callee: Any) -> Model | None:
    owner = getattr(callee, "__objclass__", None) or callee.__self__
    if not isinstance(owner, type):
        return None
    name = callee.__name__
    if name == "__class_getitem__":
        return rule(inspect)
    if issubclass(owner, BaseException) and owner.__module__ == "builtins":
        return _exception_method if name in _EXCEPTION_METHODS else None
    return _STORES if name == "__new__" and owner in _EMPTY_AT_FIRST else None


_EXCEPTION_METHODS = {"__new__", "__init__", "__str__", "__repr__", "with_traceback", "add_note"}
_READ_THEIR_ARGUMENTS = (OSError, SyntaxError, UnicodeError)  # An errno chooses the subclass.


def _exception_method(vm: Machine, method: Any, args: Args, kwargs: Kwargs) -> Any:
    if args and method.__name__ != "__new__":
        iteration.require_new(vm, args[0])
        if method.__name__ in ("__str__", "__repr__") and isinstance(args[0], BaseException):
            return _show_exception(vm, method, args)
    if issubclass(getattr(method, "__objclass__", None) or method.__self__, _READ_THEIR_ARGUMENTS):
        vm.numbers.specialize(args)
    return vm.native(method, args, kwargs)


def _show_exception(vm: Machine, method: Any, args: Args) -> Any:
    parts = args[0].args
    if method is BaseException.__str__ and len(args) == len(parts) == 1:
        return vm.call(str, parts[0])
    require_data(vm, parts)
    return vm.native(method, args)


def _type(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
    return type(args[0]) if len(args) == 1 and not kwargs else vm.opaque(function, args, kwargs)


def _check_class(vm: Machine, function: Any, value: Any, classes: Any, /) -> bool:
    if function is isinstance and type(value) is classes:
        return True
    if type(classes) is types.UnionType:
        classes = classes.__args__
    if issubclass(type(classes), tuple):
        choices = tuple.__iter__(guard_contents(vm, classes))
        return any(_check_class(vm, function, value, cls) for cls in choices)
    name = "__instancecheck__" if function is isinstance else "__subclasscheck__"
    check = attributes.special(vm, classes, name)
    if check is MISSING:
        return vm.opaque(function, (value, classes))
    return operators.truth(vm, vm.call(check, value))


def _is_plain_instance(vm: Machine, cls: type, value: Any, /) -> bool:
    if _is_plain_subclass(vm, cls, type(value)):
        return True
    claimed = attributes.find(vm, value, "__class__")
    return issubclass(type(claimed), type) and _is_plain_subclass(vm, cls, claimed)


def _is_plain_subclass(vm: Machine, cls: type, other: Any, /) -> bool:
    if issubclass(type(other), type):
        return id(cls) in map(id, vm.ancestry(other))
    return vm.native(vars(type)["__subclasscheck__"], (cls, other))


def _is_abstract_instance(vm: Machine, cls: type, value: Any, /) -> bool:
    kinds = (attributes.get(vm, value, "__class__"), type(value))
    return any(_asked_once(vm, _check_from_abc, cls, kind) for kind in kinds)


def _check_from_abc(cls: type, kind: type) -> bool:
    """Call from a frame of ``abc``, as a Protocol looks at its caller to decide its answer."""
    return bool(tracebacks.call_at(tracebacks.CALL, vars(abc), cls.__subclasscheck__, (kind,), {}))


def _asked_once(vm: Machine, function: Any, cls: type, other: Any, /) -> bool:
    """The registry and its caches are private to C, so the guard asks the same question."""
    key = (function, id(cls), id(other))
    if key not in vm.memo:
        with vm.unrecorded():
            vm.memo[key] = relay(function, cls, other), cls, other
        vm.ledger.expect(vm.memo[key][0], function, cls, other)
    return vm.memo[key][0]


def _name(vm: Machine, name: Any) -> str:
    if not issubclass(type(name), str):
        raise TypeError(f"attribute name must be string, not '{type(name).__name__}'")
    return vm.numbers.specialize(name)


def _getattr(vm: Machine, obj: Any, name: Any, default: Any = MISSING, /) -> Any:
    if default is MISSING:
        return attributes.get(vm, obj, _name(vm, name))
    value = attributes.find(vm, obj, _name(vm, name))
    return vm.numbers.arithmetic.note_default(default) if value is MISSING else value


def _id(vm: Machine, value: Any, /) -> int:
    vm.ledger.note_identity(value)
    # `deepcopy` takes the id of every scalar, but never remembers one.
    is_copying = vm.frame is not None and vm.frame.code.source is copy.deepcopy.__code__
    if is_copyable(type(value)) and not (is_copying and type(value) in SCALAR_TYPES):
        note_address(vm, value)
    if vm.hashed is None:
        vm.addresses[address_of(vm, value)] = value
    else:
        vm.hashed.append(value)
    return address_of(vm, value)


def _hash(vm: Machine, value: Any, /) -> int:
    if vm.lookup(type(value), "__hash__") is None:
        fail(hash, value)
    result = operators.index(vm, vm.call(attributes.special(vm, value, "__hash__")))
    return hash(inspect(vm, result)) if result == -1 or result.bit_length() > 63 else result


def _hash_by_address(vm: Machine, function: Any, value: Any, /) -> int:
    if vm.hashed is None:
        guard_identity(vm, value)
    else:
        vm.hashed.append(value)
    return function(value)


def _hash_parts(vm: Machine, function: Any, value: Any, /) -> int:
    guard_contents(vm, value)
    parts = value if issubclass(type(value), frozenset) else tuple.__iter__(value)
    for part in iteration.drain(vm, parts):
        as_key(vm, part)
        if vm.hashed is None and not is_constant(part):
            vm.refuse(Reason.OPAQUE_OBJECT, "a hash that may depend on an address is used")
    return vm.native(function, (value,))


def _not_equal(vm: Machine, left: Any, right: Any, /) -> Any:
    result = vm.call(attributes.special(vm, left, "__eq__"), right)
    return result if result is NotImplemented else not operators.truth(vm, result)


def _bind(vm: Machine, descriptor: Any, obj: Any, owner: Any = None, /) -> Any:
    owner = type(obj) if owner is None else owner
    return attributes.bind(vm, descriptor, MISSING if obj is None else obj, owner)


def _bind_class(vm: Machine, descriptor: Any, obj: Any, owner: Any = None, /) -> Any:
    owner = type(obj) if owner is None else owner
    function = vm.ledger.field(descriptor, "__func__")
    if sys.version_info >= (3, 13) or vm.lookup(type(function), "__get__") is MISSING:
        return vm.native(vars(classmethod)["__get__"], (descriptor, obj, owner))
    return attributes.bind(vm, function, owner, owner)


def _use_property(vm: Machine, method: Any, descriptor: Any, obj: Any, *args: Any) -> Any:
    field = {"__get__": "fget", "__set__": "fset", "__delete__": "fdel"}[method.__name__]
    function = attributes.read_field(vm, vars(property)[field], descriptor)
    if function is None or (obj is None and field == "fget"):
        return relay(method, descriptor, obj, *args)  # This returns the property or raises.
    result = vm.call(function, obj, *(() if field == "fget" else args))
    return result if field == "fget" else None


_FIELD_TYPES: tuple[Any, ...] = tuple(attributes.FIELD_TYPES)
_BINDING_TYPES = (types.FunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)

MODELS: dict[Any, Model] = {
    type: _type,
    **dict.fromkeys((isinstance, issubclass), emulate_with_callee(_check_class)),
    vars(type)["__instancecheck__"]: emulate(_is_plain_instance),
    vars(type)["__subclasscheck__"]: emulate(_is_plain_subclass),
    vars(type)["mro"]: emulate(lambda vm, cls, /: list(vm.ancestry(cls))),
    **methods(type, "__repr__ __or__ __ror__", rule(inspect)),
    _abc._abc_instancecheck: emulate(_is_abstract_instance),
    _abc._abc_subclasscheck: emulate_with_callee(_asked_once),
    callable: emulate(lambda vm, obj, /: vm.lookup(type(obj), "__call__") is not MISSING),
    getattr: emulate(_getattr),
    hasattr: emulate(lambda vm, obj, n, /: attributes.find(vm, obj, _name(vm, n)) is not MISSING),
    setattr: emulate(lambda vm, obj, n, value, /: attributes.assign(vm, obj, _name(vm, n), value)),
    delattr: emulate(lambda vm, obj, n, /: attributes.assign(vm, obj, _name(vm, n), MISSING)),
    id: emulate(_id),
    hash: emulate(_hash),
    object.__hash__: emulate_with_callee(_hash_by_address),
    **methods((tuple, frozenset), "__hash__", emulate_with_callee(_hash_parts)),
    object.__eq__: emulate(lambda vm, a, b, /: operators.identical(vm, a, b) or NotImplemented),
    object.__ne__: emulate(_not_equal),
    **methods(object, "__init__ __lt__ __le__ __gt__ __ge__", _STORES),
    **methods(_BINDING_TYPES + _FIELD_TYPES, "__get__", emulate(_bind)),
    **methods(_FIELD_TYPES, "__set__ __delete__", emulate(attributes.write_field)),
    **methods(types.ClassMethodDescriptorType, "__get__", _STORES),
    staticmethod.__get__: emulate(lambda vm, method, *_: vm.ledger.field(method, "__func__")),
    classmethod.__get__: emulate(_bind_class),
    **methods(property, "__get__ __set__ __delete__", emulate_with_callee(_use_property)),
    types.MethodType: _STORES,
    types.CellType: _STORES,
}
