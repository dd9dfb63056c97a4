"""Python's attribute protocol."""

from __future__ import annotations

import ctypes
import functools
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

from firstlight.diagnostics import Reason
from firstlight.interpreter.machine import Args, Kwargs, Machine, Model
from firstlight.interpreter.native.faults import fail, is_fault, raises_for_program, relay
from firstlight.interpreter.state.values import (
    C_METHOD_TYPES,
    MISSING,
    TUPLE_FIELD,
    cell_contents,
    describe,
    is_constant,
    is_immutable_class,
)

FIELD_TYPES = {types.GetSetDescriptorType, types.MemberDescriptorType, TUPLE_FIELD}
_PLAIN_TYPES = {int, float, bool, str, tuple, types.NoneType, types.BuiltinFunctionType}
_GENERIC_GETTER = vars(object)["__getattribute__"]
_TYPE_OF = vars(object)["__class__"]
_CONTEXT = vars(BaseException)["__context__"]
_CLASS_DICT = vars(type)["__dict__"]
# These would expose the synthetic frames and generators that wrap interpreted code.
_FRAME_FIELDS = {"tb_frame", "gi_frame", "gi_code", "gi_yieldfrom"}

# Extensions make methods of C functions with this type, which has no name in Python.
INSTANCE_METHOD: type = ctypes.cast(ctypes.pythonapi.PyInstanceMethod_Type, ctypes.py_object).value
_type_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(
    ("PyType_GetSlot", ctypes.pythonapi)
)
_GETATTRO, _SETATTRO = 58, 69


def get(vm: Machine, obj: Any, name: str, for_call: bool = False) -> Any:
    """``obj.name``. With ``for_call``, a C method may be returned as a Python bound method."""
    if not vm.is_recording:
        return vm.native(getattr, (obj, name))
    try:
        value = _get_or_missing(vm, obj, name, for_call)
    except AttributeError as error:
        if error.name is None and error.obj is None:  # "Did you mean" hints need these.
            error.name, error.obj = name, obj
        raise
    return fail(getattr, obj, name) if value is MISSING else value


def find(vm: Machine, obj: Any, name: str) -> Any:
    try:
        return _get_or_missing(vm, obj, name, False) if vm.is_recording else get(vm, obj, name)
    except AttributeError as error:
        if vm.is_recording and is_fault(error):
            raise
        return MISSING


def _get_or_missing(vm: Machine, obj: Any, name: str, for_call: bool) -> Any:
    """Returns MISSING if the lookup finds nothing and has called nothing."""
    getter = vm.lookup(type(obj), "__getattribute__")
    try:
        if getter is _GENERIC_GETTER:
            value = _of_instance(vm, obj, name, for_call)
        else:
            value = _get_with(vm, getter, obj, name, for_call)
    except AttributeError as error:
        if vm.lookup(type(obj), "__getattr__") is MISSING or is_fault(error):
            raise
        value = MISSING
    if value is not MISSING:
        return value
    fallback = special(vm, obj, "__getattr__")
    return fallback if fallback is MISSING else vm.call(fallback, name)


def special(vm: Machine, obj: Any, name: str) -> Any:
    """A special method, found on the type alone and bound, or MISSING."""
    kind = type(obj)
    method = vm.lookup(kind, name)
    return method if method is MISSING else bind(vm, method, obj, kind, for_call=True)


def bind(vm: Machine, attribute: Any, obj: Any, owner: type, for_call: bool = False) -> Any:
    """Apply a class attribute's ``__get__``. ``obj`` is MISSING if it is read from the class."""
    kind = type(attribute)
    if kind is types.FunctionType or kind in C_METHOD_TYPES:
        if obj is MISSING:
            return attribute
        if obj is None:  # `__get__` would take None to mean "no instance".
            if for_call:
                return functools.partial(attribute, None)
            return getattr(None, attribute.__name__)
        if for_call or kind is types.FunctionType:
            return types.MethodType(attribute, obj)
        return relay(attribute.__get__, obj, owner)
    if kind in _PLAIN_TYPES:
        return attribute
    if kind in FIELD_TYPES:
        if obj is MISSING:
            return attribute
        value = read_field(vm, attribute, obj)
        return fail(attribute.__get__, obj) if value is MISSING else value
    getter = vm.lookup(kind, "__get__")
    if getter is MISSING:
        return attribute
    return vm.call(getter, attribute, None if obj is MISSING else obj, owner)


def native_get(vm: Machine, getter: Any, args: Args, kwargs: Kwargs) -> Any:
    """The model of every ``__getattribute__`` that is written in C."""
    if len(args) != 2 or kwargs or not _accepts(getter, *args):
        return vm.opaque(getter, args, kwargs)
    value = _get_with(vm, getter, args[0], vm.numbers.specialize(args[1]), for_call=False)
    return fail(getter, *args) if value is MISSING else value


def _accepts(method: Any, obj: Any, name: Any) -> bool:
    return issubclass(type(obj), method.__objclass__) and issubclass(type(name), str)


def _get_with(vm: Machine, getter: Any, obj: Any, name: str, for_call: bool) -> Any:
    if type(getter) is not types.WrapperDescriptorType:
        return vm.call(bind(vm, getter, obj, type(obj)), name)
    read = _reader(getter)
    if read is not None:
        return read(vm, obj, name, for_call)
    if is_constant(obj):
        return vm.ledger.read(getattr, obj, name)
    vm.refuse(Reason.OPAQUE_OBJECT, f"{describe(obj)} looks up its attributes in C")
    return vm.native(getter, (obj, name))


@functools.cache
def _reader(getter: Any) -> Callable[[Machine, Any, str, bool], Any] | None:
    owner = getter.__objclass__
    if issubclass(owner, type):
        return _of_class
    if owner is threading.local or _is_generic(owner, _GETATTRO):
        return _of_instance
    return {types.ModuleType: _of_module, super: _of_super, types.MethodType: _of_method}.get(owner)


def _is_generic(owner: type, slot: int) -> bool:
    return _type_slot(owner, slot) == _type_slot(object, slot)


def _of_instance(vm: Machine, obj: Any, name: str, for_call: bool) -> Any:
    kind = type(obj)
    if name == "__dict__" and issubclass(kind, threading.local):
        return instance_dict(vm, obj)
    cached = vm.attribute_cache.get((id(kind), name))
    if cached is None:
        attribute = vm.lookup(kind, name)
        hides_dict = attribute is not MISSING and _is_data_descriptor(vm, attribute)
        reader = None if hides_dict else _dict_reader(vm, kind)
        cached = vm.attribute_cache[id(kind), name] = attribute, reader
    attribute, reader = cached
    if reader is not None:
        value = vm.ledger.item(vm.ledger.location(obj, _DICT_KEY, *reader), name)
        if value is not MISSING:
            return value
    return attribute if attribute is MISSING else bind(vm, attribute, obj, kind, for_call)


def _of_class(vm: Machine, cls: Any, name: str, for_call: bool) -> Any:
    inherited = vm.lookup(type(cls), name)
    if inherited is MISSING or not _is_data_descriptor(vm, inherited):
        own = vm.lookup(cls, name)
        if own is not MISSING:
            return bind(vm, own, MISSING, cls)
    return inherited if inherited is MISSING else bind(vm, inherited, cls, type(cls), for_call)


def _of_module(vm: Machine, module: Any, name: str, for_call: bool) -> Any:
    value = _of_instance(vm, module, name, for_call)
    if value is not MISSING:
        return value
    fallback = vm.ledger.item(instance_dict(vm, module), "__getattr__")
    return fallback if fallback is MISSING else vm.call(fallback, name)


def _of_super(vm: Machine, proxy: Any, name: str, for_call: bool) -> Any:
    after, obj, start = (
        read_field(vm, vars(super)[field], proxy)
        for field in ("__thisclass__", "__self__", "__self_class__")
    )
    if start is not None and name != "__class__":
        classes = vm.ancestry(start)
        attribute = vm.lookup_in(classes[classes.index(after) + 1 :], name)
        if attribute is not MISSING:
            return bind(vm, attribute, MISSING if obj is start else obj, start, for_call)
    return _of_instance(vm, proxy, name, for_call)


def _of_method(vm: Machine, method: Any, name: str, for_call: bool) -> Any:
    if name != "__doc__" and vm.lookup(types.MethodType, name) is not MISSING:
        return _of_instance(vm, method, name, for_call)
    return get(vm, vm.ledger.field(method, "__func__"), name)


def _is_data_descriptor(vm: Machine, attribute: Any, needs_getter: bool = True) -> bool:
    kind = type(attribute)
    if kind is types.FunctionType or kind in C_METHOD_TYPES or kind in _PLAIN_TYPES:
        return False
    if vm.lookup(kind, "__set__") is MISSING and vm.lookup(kind, "__delete__") is MISSING:
        return False
    return not needs_getter or vm.lookup(kind, "__get__") is not MISSING


def instance_dict(vm: Machine, obj: Any) -> Any:
    """The dict that holds an object's own attributes, or None."""
    reader = _dict_reader(vm, type(obj))
    return None if reader is None else vm.ledger.location(obj, _DICT_KEY, *reader)


def _dict_reader(vm: Machine, kind: type) -> tuple[Any, Any] | None:
    """A function that gives an instance's dict, and its second argument."""
    if issubclass(kind, threading.local):
        return threading.local.__getattribute__, "__dict__"
    if not kind.__dictoffset__:
        return None
    if type(vm.lookup(kind, "__dict__")) not in FIELD_TYPES:
        return _hidden_dict, None
    is_generic = vm.lookup(kind, "__getattribute__") is _GENERIC_GETTER
    return getattr if is_generic else _GENERIC_GETTER, "__dict__"  # getattr guards faster.


_DICT_KEY, _CELL_KEY = (getattr, "__dict__"), (getattr, "cell_contents")
_hidden_dict = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_void_p)(
    ("PyObject_GenericGetDict", ctypes.pythonapi)
)


def read_field(vm: Machine, descriptor: Any, obj: Any) -> Any:
    """Read a descriptor written in C. Returns MISSING for an unset slot or an empty cell."""
    if descriptor is _TYPE_OF:
        return type(obj)
    ledger = vm.ledger
    if not vm.is_recording or type(descriptor) is TUPLE_FIELD:
        return _field_or_missing(obj, descriptor)
    if (model := _host_model(vm, descriptor)) is not None:
        return model(vm, descriptor, (obj,), {})
    if descriptor.__name__ in _FRAME_FIELDS:
        vm.refuse(Reason.OPAQUE_OBJECT, f"{descriptor.__name__} exposes an interpreted frame")
    if descriptor is _CONTEXT:  # The chain may end in an exception that the caller is handling.
        ledger.expect(vm.entry_exception, sys.exception)
    if descriptor is _CLASS_DICT and issubclass(type(obj), type):
        ledger.class_dict(obj)
        return descriptor.__get__(obj)
    if not ledger.is_old(obj):
        value = _field_or_missing(obj, descriptor)
        is_mutable_class = issubclass(type(obj), type) and not is_immutable_class(obj)
        if is_mutable_class or (not is_constant(value) and is_constant(obj)):
            ledger.expect(value, _field_or_missing, obj, descriptor)
        return value
    key = (getattr, descriptor.__name__)
    try:
        # C code reads its own types' fields unseen, so only those of Python classes may vary.
        is_variable = type(obj) is types.CellType or not is_immutable_class(descriptor.__objclass__)
        return (ledger.variable if is_variable else ledger.location)(obj, key, descriptor.__get__)
    except (AttributeError, ValueError):
        return ledger.location(obj, key, _field_or_missing, descriptor)
    except Exception:
        vm.refuse(Reason.OPAQUE_OBJECT, f"reading {descriptor.__name__} of {describe(obj)} fails")
        raise


def read_cell(vm: Machine, cell: Any) -> Any:
    return vm.ledger.variable(cell, _CELL_KEY, cell_contents)


def _host_model(vm: Machine, descriptor: Any) -> Model | None:
    return None if descriptor.__objclass__ in _PLAIN_FIELD_OWNERS else vm.host.model_of(descriptor)


@raises_for_program
def _field_or_missing(obj: Any, descriptor: Any) -> Any:
    try:
        return descriptor.__get__(obj)
    except AttributeError:
        return MISSING
    except ValueError:
        if type(obj) is types.CellType:
            return MISSING
        raise


# Writes. A value of MISSING deletes.


def assign(vm: Machine, obj: Any, name: str, value: Any) -> None:
    args = (name,) if value is MISSING else (name, value)
    if not vm.is_recording:
        vm.native(delattr if value is MISSING else setattr, (obj, *args))
    else:
        vm.call(special(vm, obj, "__delattr__" if value is MISSING else "__setattr__"), *args)


def native_assign(vm: Machine, setter: Any, args: Args, kwargs: Kwargs) -> Any:
    """The model of every ``__setattr__`` and ``__delattr__`` that is written in C."""
    count = 3 if setter.__name__ == "__setattr__" else 2
    if len(args) != count or kwargs or not _accepts(setter, *args[:2]):
        return vm.opaque(setter, args, kwargs)
    obj, name, value = (*args, MISSING)[:3]
    vm.numbers.specialize(name)
    owner = setter.__objclass__
    is_class = issubclass(type(obj), type)
    usual = owner is type if is_class else owner is threading.local or _is_generic(owner, _SETATTRO)
    if not usual:
        return vm.opaque(setter, args)

    attribute = vm.lookup(type(obj), name)
    if attribute is not MISSING and _is_data_descriptor(vm, attribute, needs_getter=False):
        slot = "__delete__" if value is MISSING else "__set__"
        if (method := special(vm, attribute, slot)) is MISSING:
            raise AttributeError(slot)
        return vm.call(method, obj, *args[2:])
    if is_class and is_immutable_class(obj):
        fail(setter, *args)
    namespace = vm.ledger.class_dict(obj) if is_class else instance_dict(vm, obj)
    if namespace is None or (value is MISSING and vm.ledger.item(namespace, name) is MISSING):
        fail(setter, *args)
    if is_class:
        vm.forget_classes()
    else:
        setter = dict.__delitem__ if value is MISSING else dict.__setitem__
        args = (namespace, *args[1:])
    write = vm.ledger.remove if value is MISSING else vm.ledger.store
    return write(namespace, name, setter, *args)


def write_field(vm: Machine, descriptor: Any, obj: Any, value: Any = MISSING) -> None:
    kind = type(descriptor)
    write = kind.__delete__ if value is MISSING else kind.__set__
    args = (descriptor, obj) if value is MISSING else (descriptor, obj, value)
    if not vm.is_recording or kind is TUPLE_FIELD:
        vm.native(write, args)
    elif (model := _host_model(vm, descriptor)) is not None:
        model(vm, descriptor, (obj, value), {})
    elif is_constant(obj) or descriptor is _TYPE_OF:
        vm.opaque(write, args)
    elif not vm.ledger.is_old(obj):
        if type(value) is tuple and kind is types.GetSetDescriptorType:
            vm.ledger.whole(value)  # A setter in C may take it apart.
        vm.native(write, args)
    elif kind is not types.MemberDescriptorType and type(obj) not in _PLAIN_FIELD_OWNERS:
        vm.opaque(write, args)
    elif value is not MISSING:
        vm.ledger.store(obj, (getattr, descriptor.__name__), write, *args)
    else:
        read_field(vm, descriptor, obj)
        vm.ledger.remove(obj, (getattr, descriptor.__name__), write, *args)


# The setters of these types only store the value.
_PLAIN_FIELD_OWNERS = (types.CellType, types.FunctionType)
