"""The wrapper functions that ``compile`` and ``disable`` return."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from firstlight import _torch
from firstlight.diagnostics import UNKNOWN_LOCATION, Location, Reason
from firstlight.interpreter.machine import Args, Kwargs, Machine
from firstlight.interpreter.protocols import attributes
from firstlight.interpreter.state.values import describe
from firstlight.runtime.build import Compiler
from firstlight.runtime.dispatch import OVERRIDES, Dispatcher
from firstlight.runtime.stances import must_call_original

Caller = Callable[[Any, Args, Kwargs], Any]  # takes the target and its arguments

_DISPATCHER = "_firstlight_dispatcher"
_MAX_DECORATORS = 16

# These are given each new dispatcher, so that a profile can outlive the compiled callable.
observers: list[Callable[[Dispatcher], None]] = []
# These wrap the calls of each new dispatcher, so that a process can report its work as it goes.
call_wrappers: list[Callable[[Caller], Caller]] = []


@dataclass(frozen=True)
class Settings:
    compiler: Compiler
    fullgraph: bool
    route: Callable[[Dispatcher], Caller] | None  # builds a replacement for `Dispatcher.call`


def caller_of(target: Any, settings: Settings) -> tuple[Dispatcher, Caller]:
    """Make a dispatcher, and the function that calls through it. Neither holds the target."""
    dispatcher = Dispatcher(
        target, settings.compiler, settings.fullgraph, *_name_and_origin(target)
    )
    for observe in observers:
        observe(dispatcher)
    call: Caller = dispatcher.call if settings.route is None else settings.route(dispatcher)
    for wrap in call_wrappers:
        call = wrap(call)
    return dispatcher, call


def compiled_function(
    target: Any, settings: Settings, around: Callable[[Caller], Caller] = lambda call: call
) -> Any:
    dispatcher, call = caller_of(target, settings)
    # TorchScript rejects a method in the attribute where `Module.compile` stores the result.
    is_method = type(target) is types.MethodType and not _is_module_call(target)
    compiled = _calling(around(call), target.__func__ if is_method else target)
    setattr(compiled, _DISPATCHER, dispatcher)
    # Return a bound method, so that copying or pickling its object binds it to the copy.
    return types.MethodType(compiled, target.__self__) if is_method else compiled


def dispatcher_of(compiled: Any) -> Dispatcher | None:
    return getattr(compiled, _DISPATCHER, None)


def _calling(call: Caller, target: Any) -> Any:
    def compiled(*args: Any, **kwargs: Any) -> Any:
        if must_call_original():
            return target(*args, **kwargs)
        return call(target, args, kwargs)

    OVERRIDES[compiled.__code__] = inline
    return _wraps(target, compiled)


def _wraps(target: Any, wrapper: Any) -> Any:
    if type(target) is types.FunctionType:
        functools.update_wrapper(wrapper, target)
    else:
        for name in ("__module__", "__name__", "__qualname__", "__doc__"):
            if (text := _declared(target, name, str)) is not None:
                setattr(wrapper, name, text)
        wrapper.__wrapped__ = target
    wrapper.__prepare_scriptable__ = functools.partial(scriptable, target)
    return wrapper


def scriptable(target: Any) -> Any:
    """Return what ``torch.jit.script`` should compile instead of the wrapper."""
    prepare = getattr(target, "__prepare_scriptable__", None)
    return target if prepare is None else prepare()


def _declared(target: Any, name: str, kind: type) -> Any:
    """Get an attribute of this type, or None, without ``__getattr__``, which may raise."""
    owner: Any = type(target)
    try:
        value = owner.__getattribute__(target, name)
    except AttributeError:
        return None
    return value if isinstance(value, kind) else None


def inline(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """A compiled function that is called during a capture is inlined."""
    return vm.dispatch(_free_variable(vm, function, "target"), args, kwargs)


def _free_variable(vm: Machine, function: Any, name: str) -> Any:
    cell = vm.ledger.field(function, "__closure__")[function.__code__.co_freevars.index(name)]
    return attributes.read_field(vm, vars(types.CellType)["cell_contents"], cell)


def disabled_function(target: Any) -> Any:
    def disabled(*args: Any, **kwargs: Any) -> Any:
        return target(*args, **kwargs)

    OVERRIDES[disabled.__code__] = _refuse
    return _wraps(target, disabled)


def _refuse(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
    target = vars(function).get("__wrapped__")
    target = target if issubclass(type(target), torch.nn.Module) else function
    vm.break_or_refuse(Reason.DISABLED, f"{describe(target)} is disabled")
    return vm.native(function, args, kwargs)


def _refuse_unless_torchs(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """Dynamo disables some of torch's own functions, such as the optimizers'. We inline those."""
    inner = _free_variable(vm, function, "fn")
    is_function = type(inner) is types.FunctionType
    if is_function and inner.__code__.co_filename.startswith(vm.host.library_files):
        return vm.dispatch(inner, args, kwargs)
    return _refuse(vm, function, args, kwargs)


OVERRIDES.update(dict.fromkeys(_torch.DISABLING_WRAPPERS, _refuse_unless_torchs))


def _is_module_call(target: Any) -> bool:
    """Whether this is what ``Module.compile`` asks to have compiled."""
    is_method = type(target) is types.MethodType and isinstance(target.__self__, torch.nn.Module)
    return is_method and _declared(target.__func__, "__name__", str) == "_call_impl"


def _name_and_origin(target: Any) -> tuple[str, Location]:
    target = target.__self__ if _is_module_call(target) else target
    is_module = isinstance(target, torch.nn.Module)
    name = type(target).__name__ if is_module else _declared(target, "__qualname__", str)
    function = target.forward if is_module else target
    function = function.func if isinstance(function, functools.partial) else function
    for _ in range(_MAX_DECORATORS):
        if (inner := _declared(function, "__wrapped__", object)) is not None:
            function = inner
    code = _declared(function, "__code__", types.CodeType)
    origin = Location(code.co_filename, code.co_firstlineno) if code else UNKNOWN_LOCATION
    return name or type(target).__name__, origin
