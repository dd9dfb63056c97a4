"""Records a call of a TorchScript function or method by interpreting its graph as Python."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from firstlight import _torch
from firstlight.capture.models import torch_function
from firstlight.capture.models.torchscript_source import (
    UntranslatableError,
    comparisons_in,
    translate,
)
from firstlight.diagnostics import Reason
from firstlight.interpreter.machine import Kwargs, Machine, Model
from firstlight.interpreter.models.rules import emulate_with_callee
from firstlight.interpreter.protocols import iteration
from firstlight.interpreter.state.escapes import guard_contents, guard_identity, require_data
from firstlight.interpreter.state.values import MISSING
from firstlight.program import torch_state


class _ScriptInfo:
    def __init__(self, script: Any) -> None:
        with _torch.outside_dispatch_modes():  # Inlining runs ops to compare tensor constants.
            self.graph = script.inlined_graph
        self.comparisons = comparisons_in(script, self.graph)
        self.translations: dict[tuple[bool, ...], Any] = {}


_scripts: weakref.WeakKeyDictionary[Any, _ScriptInfo] = weakref.WeakKeyDictionary()


def _script_info(script: Any) -> _ScriptInfo:
    return _scripts.get(script) or _scripts.setdefault(script, _ScriptInfo(script))


def _translation(script: Any, outcomes: tuple[bool, ...]) -> Any:
    """Return an equivalent Python function, or a string that names the unsupported feature."""
    info = _script_info(script)
    if outcomes not in info.translations:
        decided = {x.value: result for x, result in zip(info.comparisons, outcomes, strict=True)}
        try:
            info.translations[outcomes] = translate(script, info.graph, decided)
        except UntranslatableError as error:
            info.translations[outcomes] = str(error)
    return info.translations[outcomes]


def _call(vm: Machine, call: Any, script: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_script = type(script) in (_torch.ScriptFunction, _torch.ScriptMethod)
    if not (is_script and vm.ledger.is_old(script)):
        return vm.opaque(call, (script, *args), kwargs)
    function: Any = "autocast, a mode or a subclass"
    if not torch_state.autocast_state() and not torch_function.is_overridden(vm, args, kwargs):
        guard_identity(vm, script)
        with vm.host.pause():
            function, bound = "arguments that cannot be converted", _bound(vm, script, args, kwargs)
            if bound is not None:
                tests = _script_info(script).comparisons
                outcomes = [vm.numbers.apply(x.test, bound[x.position], x.constant) for x in tests]
                function = vm.ledger.read(_translation, script, tuple(outcomes))
        if bound is not None and not isinstance(function, str):
            return vm.dispatch(function, tuple(bound), {})
    vm.break_or_refuse(Reason.UNSUPPORTED_OP, f"TorchScript's {script.name} uses {function}")
    return vm.native(call, (script, *args), kwargs)


def _bound(vm: Machine, script: Any, args: Any, kwargs: Kwargs) -> list[Any] | None:
    parameters = script.schema.arguments[isinstance(script, _torch.ScriptMethod) :]
    named = {parameter.name for parameter in parameters[len(args) :]}
    if len(args) > len(parameters) or not named.issuperset(kwargs):
        return None
    values = list(args)
    for parameter in parameters[len(args) :]:
        default = parameter.default_value if parameter.has_default_value() else MISSING
        values.append(kwargs.get(parameter.name, default))
    bound = [_converted(vm, x, p.type) for x, p in zip(values, parameters, strict=True)]
    return None if any(value is MISSING for value in bound) else bound


_EXACT_TYPES = {"IntType": int, "FloatType": float, "BoolType": bool, "StringType": str}
_EXACT_TYPES |= {"NoneType": type(None), "DeviceObjType": torch.device}


def _converted(vm: Machine, value: Any, declared: Any) -> Any:
    """Convert an argument as TorchScript does, which copies containers, or return MISSING."""
    name, kind = declared.kind(), type(value)
    if name == "OptionalType":
        return value if value is None else _converted(vm, value, declared.getElementType())
    if kind is _EXACT_TYPES.get(name) or (name == "TensorType" and issubclass(kind, torch.Tensor)):
        return value
    if name == "FloatType" and kind is int:
        return vm.numbers.apply(float, value)
    if name in ("ListType", "TupleType") and kind in (list, tuple, torch.Size):
        given = iteration.drain(vm, value)
        types = declared.containedTypes() * (len(given) if name == "ListType" else 1)
        parts = [_converted(vm, *pair) for pair in zip(given, types, strict=False)]
        if len(given) == len(types) and not any(part is MISSING for part in parts):
            return parts if name == "ListType" else tuple(parts)
    if name == "DictType" and kind is dict:
        types = declared.containedTypes()
        pairs = [
            (_converted(vm, key, types[0]), _converted(vm, item, types[1]))
            for key, item in guard_contents(vm, value).items()
        ]
        if not any(part is MISSING for pair in pairs for part in pair):
            return dict(pairs)
    return MISSING


def _read(vm: Machine, function: Any, module: Any, name: Any, /) -> Any:
    """A scripted module keeps its state in C++, where a recorded call cannot change it."""
    key = (function, id(module), require_data(vm, name))
    if not vm.ledger.is_old(module):
        return vm.opaque(function, (module, name))
    if key not in vm.memo:
        vm.memo[key] = vm.ledger.read(function, module, name)
    return vm.memo[key]


# This models `__call__` of any pybind11 class in torch. It is matched by name, because a library
# may have replaced a script's `__call__` with a wrapper that hides the original.
CALL = emulate_with_callee(_call)
MODELS: dict[Any, Model] = dict.fromkeys(_torch.script_readers, emulate_with_callee(_read))
