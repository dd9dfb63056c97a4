"""The functions that the API hands out: compiled ones, and disabled ones."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from firstlight import _torch
from firstlight.capture import bindings
from firstlight.diagnostics import UNKNOWN_LOCATION, Location, Reason
from firstlight.interpreter import attributes
from firstlight.interpreter.values import describe
from firstlight.runtime.building import Compiler
from firstlight.runtime.dispatch import OVERRIDES, Dispatcher
from firstlight.runtime.stances import must_stand_aside

if TYPE_CHECKING:
    from firstlight.interpreter.machine import Machine

Call = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]  # (target, args, kwargs)

_DISPATCHER = "_firstlight_dispatcher"

# Each hears of every new dispatcher, which would otherwise go with its callable.
observers: list[Callable[[Dispatcher], None]] = []


@dataclass(frozen=True)
class Settings:
    compiler: Compiler
    fullgraph: bool
    route: Callable[[Dispatcher], Call] | None = None  # stands between the caller and a dispatcher


def compiled_function(target: Any, settings: Settings) -> Any:
    dispatcher = Dispatcher(settings.compiler, settings.fullgraph, *_name_and_origin(target))
    for observe in observers:
        observe(dispatcher)
    call = dispatcher.call if settings.route is None else settings.route(dispatcher)
    is_method = type(target) is types.MethodType
    compiled = _calling(call, target.__func__ if is_method else target)
    setattr(compiled, _DISPATCHER, dispatcher)
    # A method stays one, so that copying or pickling its object binds it to the copy.
    return types.MethodType(compiled, target.__self__) if is_method else compiled


def dispatcher_of(compiled: Any) -> Dispatcher | None:
    return getattr(compiled, _DISPATCHER, None)


def _calling(call: Call, target: Any) -> Any:
    def compiled(*args: Any, **kwargs: Any) -> Any:
        if must_stand_aside():
            return target(*args, **kwargs)
        return call(target, args, kwargs)

    OVERRIDES[compiled.__code__] = _inline
    return _passing_for(target, compiled)


def _passing_for(target: Any, wrapper: Any) -> Any:
    is_function = type(target) is types.FunctionType
    return functools.update_wrapper(wrapper, target, updated=("__dict__",) if is_function else ())


def _inline(vm: Machine, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A compiled function that is called during a capture becomes a part of it."""
    return vm.dispatch(_enclosed(vm, function, "target"), args, kwargs)


def _enclosed(vm: Machine, function: Any, name: str) -> Any:
    cell = vm.ledger.field(function, "__closure__")[function.__code__.co_freevars.index(name)]
    return attributes.read_field(vm, vars(types.CellType)["cell_contents"], cell)


def disabled_function(target: Any) -> Any:
    def disabled(*args: Any, **kwargs: Any) -> Any:
        return target(*args, **kwargs)

    OVERRIDES[disabled.__code__] = _refuse
    return _passing_for(target, disabled)


def _refuse(vm: Machine, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    vm.split_or_refuse(Reason.DISABLED, f"{describe(function)} is disabled")
    return vm.native(function, args, kwargs)


def _refuse_unless_torchs(
    vm: Machine, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Dynamo, once it has run, hides parts of torch from itself: of the optimizers, for one."""
    inner = _enclosed(vm, function, "fn")
    if type(inner) is types.FunctionType and inner.__code__.co_filename.startswith(
        vm.host.library_files
    ):
        return vm.dispatch(inner, args, kwargs)
    return _refuse(vm, function, args, kwargs)


bindings.OVERRIDES.update(dict.fromkeys(_torch.DISABLING_WRAPPERS, _refuse_unless_torchs))


def _name_and_origin(target: Any) -> tuple[str, Location]:
    owner = getattr(target, "__self__", None) if type(target) is types.MethodType else None
    if isinstance(owner, torch.nn.Module) and target.__name__ == "_call_impl":
        target = owner  # this is how Module.compile asks
    is_module = isinstance(target, torch.nn.Module)
    name = type(target).__name__ if is_module else getattr(target, "__qualname__", None)
    function = target.forward if is_module else target
    code = getattr(inspect.unwrap(getattr(function, "func", function)), "__code__", None)
    origin = Location(code.co_filename, code.co_firstlineno) if code else UNKNOWN_LOCATION
    return name or type(target).__name__, origin
