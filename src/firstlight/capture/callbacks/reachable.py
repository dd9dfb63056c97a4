"""Finds the state that natively running Python can reach, and reads it through the ledger.

All of a container or an instance is reachable. Of a class or a module, only the attributes whose
names the code has used are reachable. A *setting* is reachable data, as opposed to code.
"""

from __future__ import annotations

import contextvars
import enum
import functools
import sys
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from firstlight.interpreter.machine import Machine
from firstlight.interpreter.protocols import attributes
from firstlight.interpreter.state.ledger import CONTAINERS, elements
from firstlight.interpreter.state.values import (
    MISSING,
    is_constant,
    is_immutable_class,
    native_base,
    slot_descriptors,
)
from firstlight.trees import same_value

_CELL_CONTENTS = vars(types.CellType)["cell_contents"]
_REFERENT = weakref.ref.__call__
_CACHE = type(functools.cache(id))
TORCH_PACKAGES = ("torch", "torchgen")
_MAX_OBJECTS = 5_000
_PURE_MODULES = {"math", "cmath", "numbers", "operator", "itertools", "functools", "builtins"}
_PURE_MODULES |= {"typing", "types", "abc", "enum", "dataclasses", "collections", "copy"}
_PURE_MODULES |= {"contextlib", "bisect", "heapq", "struct", "re", "string"}
_IMPURE_BUILTINS = {"print", "open", "input", "exec", "eval", "breakpoint", "globals", "__import__"}
# These callables wrap other objects, which they hold in the given fields.
_HOLDERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset", "fdel"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    _CACHE: ("__wrapped__",),
}


class Reading(NamedTuple):
    """One piece of state, and the value that it had."""

    name: str
    owner: Any
    read: Callable[..., Any]
    args: tuple[Any, ...]
    value: Any

    def holds(self) -> bool:
        return same_value(self.read(self.owner, *self.args), self.value)


class Reachable:
    def __init__(self, vm: Machine) -> None:
        """With a machine that is not recording, nothing is guarded."""
        self.problem: str | None = None  # This describes the first thing that cannot be guarded.
        # These five lists hold the names under which the values were found.
        self.settings: list[str] = []
        self.mutables: list[str] = []
        self.tensors: list[str] = []
        self.generators: list[str] = []
        self.caches: list[str] = []
        self.readings: dict[tuple[int, Any], Reading] = {}
        self.names: set[str] = set()  # The code has used these attribute names.
        self.functions: dict[types.CodeType, list[Any]] = {}
        self.objects: dict[int, Any] = {}
        self._vm, self._ledger = vm, vm.ledger
        self._namespaces: list[Any] = []  # These are the reachable classes and modules.
        self._pending: list[tuple[str, Any, bool]] = []

    def changed_name(self) -> str | None:
        return next((x.name for x in self.readings.values() if not x.holds()), None)

    def add(self, name: str, value: Any, is_setting: bool = True) -> None:
        self._pending.append((name, value, is_setting))
        self._follow()

    def add_global(self, namespace: dict[str, Any], name: str, builtins: dict[str, Any]) -> None:
        self._ledger.add_constant(namespace)
        self._item(namespace, name)
        if name not in namespace:
            self._pending.append((name, builtins.get(name, MISSING), False))
        self._follow()

    def add_attributes(self, names: Iterable[str]) -> None:
        for name in [name for name in names if name not in self.names]:
            self.names.add(name)
            for owner in list(self._namespaces):
                self._attribute(owner, name)
        self._follow()

    def add_all_data(self) -> None:
        """Add every data attribute, for code that computes an attribute's name."""
        owners = [x for owner in self._namespaces for x in getattr(owner, "__mro__", (owner,))]
        items = [item for owner in owners if not _is_trusted(owner) for item in vars(owner).items()]
        self.add_attributes([k for k, v in items if not (_is_code(v) or k.startswith("__"))])

    def add_closure_and_defaults(self, function: Any) -> None:
        code, ledger = function.__code__, self._ledger
        ledger.field(function, "__globals__")
        cells = ledger.field(function, "__closure__") or ()
        for name, cell in zip(code.co_freevars, cells, strict=True):
            self.objects[id(cell)] = cell
            self._note(name, cell, _field, _CELL_CONTENTS)
            self._pending.append((name, attributes.read_cell(self._vm, cell), True))
        positional = ledger.field(function, "__defaults__") or ()
        keywords = ledger.field(function, "__kwdefaults__") or {}
        ledger.whole(keywords)
        names = reversed(code.co_varnames[: code.co_argcount])
        for name, value in (*zip(names, reversed(positional), strict=False), *keywords.items()):
            self._pending.append((name, value, not is_constant(value)))
        self._follow()

    def _follow(self) -> None:
        while self._pending and self.problem is None:
            name, value, is_setting = self._pending.pop()
            self._vm.numbers.specialize(value)
            if value is not MISSING and not self._visit(name, value, is_setting):
                self.problem = f"uses {name}"
            if len(self.objects) > _MAX_OBJECTS:
                self.problem = f"reaches over {_MAX_OBJECTS:,} objects"

    def _visit(self, name: str, value: Any, is_setting: bool) -> bool:
        """Return False if the value has effects or hidden state."""
        kind = type(value)
        if issubclass(kind, tuple):
            self._pending += [(name, part, is_setting) for part in tuple.__iter__(value)]
            return True
        if is_setting and not _is_code(value):
            if not (issubclass(kind, (dict, set, frozenset)) and elements(value)):
                self.settings.append(name)  # A nonempty dict or set counts only by its items.
            if not is_constant(value):
                self.mutables.append(name)
        if kind is torch.Generator:
            self.generators += [name] * (value is not torch.default_generator)
            self._guard_identity(value)
            return True
        if id(value) in self.objects or (is_constant(value) and not callable(value)):
            return True
        self.objects[id(value)] = value
        if isinstance(value, (type, types.ModuleType)):
            return self._visit_namespace(value)
        if kind is _CACHE and _package(value) not in TORCH_PACKAGES:
            self.caches.append(name)
        if kind in _HOLDERS and not is_constant(value):
            fields = [self._ledger.field(value, field) for field in _HOLDERS[kind]]
            fields = [x for x in fields if x is not None and not (type(x) is dict and not x)]
            self._pending += [(name, field, is_setting) for field in fields]
            return True
        if issubclass(kind, weakref.ref):
            self._pending.append((name, self._ledger.location(value, _REFERENT, _REFERENT), True))
            return True
        if kind is contextvars.ContextVar and not self._vm.is_recording:
            self._note(name, value, kind.get, None)
            return True
        if issubclass(kind, CONTAINERS):
            self._visit_container(name, value, is_setting)
        elif kind is types.FunctionType:
            return self._visit_function(name, value)
        elif issubclass(kind, torch.Tensor):  # The ledger has made it an input of the graph.
            self.tensors += [name] * is_setting
            if kind is torch.Tensor or kind is torch.nn.Parameter:
                return True
        elif _is_torchs(value) or (callable(value) and native_base(kind) is not object):
            self._guard_identity(value)
            return not _has_effects(value)
        elif native_base(kind) not in (object, types.SimpleNamespace):
            return issubclass(kind, (int, float, str))  # The ledger guards these by value.
        return self._visit_instance(name, value, is_setting)

    def _visit_namespace(self, owner: Any) -> bool:
        if _is_trusted(owner):
            self._guard_identity(owner)
            return not _has_effects(owner)
        self._namespaces.append(owner)
        for name in list(self.names):
            self._attribute(owner, name)
        return True

    def _visit_function(self, name: str, function: Any) -> bool:
        code = self._ledger.field(function, "__code__")
        self.functions.setdefault(code, []).append(function)
        if vars(function):  # `__wrapped__` leads past a decorator that is not traced.
            namespace = attributes.instance_dict(self._vm, function)
            for key in ["__wrapped__"] if _is_trusted(function) else list(namespace):
                self._item(namespace, key)
        return not _has_effects(function)

    def _visit_container(self, name: str, container: Any, is_setting: bool) -> None:
        self._ledger.whole(container)
        self._note(name, container, _contents)
        if not isinstance(container, dict):
            self._pending += [(name, item, is_setting) for item in elements(container)]
            return
        for key, value in dict.items(container):
            self._pending += [(name, key, False), (name, value, is_setting or _can_change(value))]

    def _visit_instance(self, name: str, instance: Any, is_setting: bool) -> bool:
        kind, vm = type(instance), self._vm
        self._pending.append((name, kind, False))
        namespace = attributes.instance_dict(vm, instance)
        if namespace is not None:
            self.objects[id(namespace)] = namespace
            self._visit_container(name, namespace, is_setting)
        for slot in slot_descriptors(kind):
            self._note(name, instance, _field, slot)
            value = attributes.read_field(vm, slot, instance)
            self._pending.append((name, value, is_setting or _can_change(value)))
        return True

    def _attribute(self, owner: Any, name: str) -> None:
        if isinstance(owner, types.ModuleType):
            self._item(attributes.instance_dict(self._vm, owner), name)
            return
        for cls in self._vm.ancestry(owner):
            if not _is_trusted(cls) and not is_immutable_class(cls):
                self.objects[id(cls)] = cls
                self._item(self._ledger.class_dict(cls), name)

    def _item(self, namespace: dict[str, Any], name: str) -> None:
        self.objects[id(namespace)] = namespace
        self._note(name, namespace, dict.get, name, MISSING)
        self._pending.append((name, self._ledger.item(namespace, name), not name.startswith("__")))

    def _note(self, name: str, owner: Any, read: Callable[..., Any], *args: Any) -> None:
        reading = Reading(name, owner, read, args, read(owner, *args))
        self.readings.setdefault((id(owner), args), reading)

    def _guard_identity(self, value: Any) -> None:
        if self._ledger.is_old(value):
            self._ledger.location(value, id, id)


def _package(value: Any) -> str:
    name = getattr(value, "__name__" if isinstance(value, types.ModuleType) else "__module__", "")
    return name.partition(".")[0] if type(name) is str else ""


def _is_trusted(owner: Any) -> bool:
    package = _package(owner)
    return package in TORCH_PACKAGES or package in sys.stdlib_module_names


def _is_torchs(value: Any) -> bool:
    """Return whether this is a torch object, such as an op, that holds no program state."""
    stateful = (torch.Tensor, torch.Generator, torch.nn.Module, torch.optim.Optimizer)
    return _package(type(value)) in TORCH_PACKAGES and not isinstance(value, stateful)


def _has_effects(value: Any) -> bool:
    package = _package(value)
    if package == "builtins" and not isinstance(value, types.ModuleType):
        return getattr(value, "__name__", None) in _IMPURE_BUILTINS
    return package in sys.stdlib_module_names and package.lstrip("_") not in _PURE_MODULES


def _is_code(value: Any) -> bool:
    is_descriptor = hasattr(type(value), "__get__")
    is_operator = _is_torchs(value) and not is_constant(value)
    return callable(value) or is_descriptor or is_operator or isinstance(value, types.ModuleType)


def _can_change(value: Any) -> bool:
    """Return whether the program may share and mutate this part of a wrapper's metadata."""
    if isinstance(value, tuple):
        return any(map(_can_change, value))
    is_frozen = getattr(getattr(type(value), "__dataclass_params__", None), "frozen", False)
    return not (is_constant(value) or is_frozen or isinstance(value, (torch.Tensor, enum.Enum)))


def _contents(container: Any) -> tuple[Any, ...]:
    values = tuple(dict.values(container)) if isinstance(container, dict) else ()
    return elements(container), values


def _field(owner: Any, descriptor: Any) -> Any:
    try:
        return descriptor.__get__(owner)
    except (AttributeError, ValueError):
        return MISSING  # The slot is unset, or the cell is empty.
