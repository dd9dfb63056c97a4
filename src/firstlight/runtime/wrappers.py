"""The callables that the API hands out: compiled functions and modules, and disabled functions."""

from __future__ import annotations

import copy
import functools
import inspect
import types
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from firstlight.diagnostics import UNKNOWN_LOCATION, Location, Reason
from firstlight.interpreter import attributes
from firstlight.interpreter.values import describe
from firstlight.runtime.building import Compiler
from firstlight.runtime.dispatch import OVERRIDES, Dispatcher

if TYPE_CHECKING:
    from firstlight.interpreter.machine import Machine

_DISPATCHER = "_firstlight_dispatcher"
_STATE = "_firstlight_state"


def compiled_function(target: Any, compiler: Compiler, fullgraph: bool) -> Any:
    if type(target) is types.MethodType:
        # Still a method, so that copying or pickling its object binds it to the copy.
        return types.MethodType(
            compiled_function(target.__func__, compiler, fullgraph), target.__self__
        )
    dispatcher = Dispatcher(compiler, fullgraph, *_name_and_origin(target))
    call = dispatcher.call

    def compiled(*args: Any, **kwargs: Any) -> Any:
        return call(target, args, kwargs)

    is_function = type(target) is types.FunctionType
    functools.update_wrapper(compiled, target, updated=("__dict__",) if is_function else ())
    setattr(compiled, _DISPATCHER, dispatcher)
    OVERRIDES[compiled.__code__] = _inline
    return compiled


def _inline(vm: Machine, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A compiled function that is called during a capture becomes a part of it."""
    cell = vm.ledger.field(function, "__closure__")[function.__code__.co_freevars.index("target")]
    target = attributes.read_field(vm, vars(types.CellType)["cell_contents"], cell)
    return vm.dispatch(target, args, kwargs)


def disabled_function(target: Any) -> Any:
    def disabled(*args: Any, **kwargs: Any) -> Any:
        return target(*args, **kwargs)

    is_function = type(target) is types.FunctionType
    OVERRIDES[disabled.__code__] = _refuse
    return functools.update_wrapper(disabled, target, updated=("__dict__",) if is_function else ())


def _refuse(vm: Machine, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    vm.refuse(Reason.DISABLED, f"{describe(function)} is disabled")
    return vm.native(function, args, kwargs)


def _name_and_origin(target: Any) -> tuple[str, Location]:
    is_module = isinstance(target, torch.nn.Module)
    name = type(target).__name__ if is_module else getattr(target, "__qualname__", None)
    function = type(target).forward if is_module else target
    code = getattr(inspect.unwrap(getattr(function, "func", function)), "__code__", None)
    origin = Location(code.co_filename, code.co_firstlineno) if code else UNKNOWN_LOCATION
    return name or type(target).__name__, origin


class _ModuleState:
    def __init__(self, original: Any, compiler: Compiler, fullgraph: bool, again: Any) -> None:
        self.original = original
        self.compile = functools.partial(compiled_function, compiler=compiler, fullgraph=fullgraph)
        self.compile_again = again  # through the public API, which a pickle may name
        self.call = self.compile(original)
        self.forwards: list[tuple[Any, Any]] = []  # each `forward` that has been read, and its twin


def compiled_module(module: Any, compiler: Compiler, fullgraph: bool, again: Any) -> Any:
    """An instance of a subclass that shares the module's ``__dict__``, and so all its state."""
    module = original_of(module)
    twin: Any = object.__new__(_compiled_class(type(module)))
    object.__setattr__(twin, "__dict__", vars(module))
    object.__setattr__(twin, _STATE, _ModuleState(module, compiler, fullgraph, again))
    return twin


def original_of(module: Any) -> Any:
    return _state(module).original if isinstance(module, _CompiledModule) else module


def _state(module: Any) -> _ModuleState:
    return object.__getattribute__(module, _STATE)


class _CompiledModule:
    __slots__ = ()

    def __init_subclass__(cls) -> None:
        """Comes first, so that a class which registers its subclasses never hears of ours."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.__bases__[1](*args, **kwargs)  # as in `type(model)(config)`

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _state(self).call(*args, **kwargs)

    @property
    def forward(self) -> Any:
        state = _state(self)
        current = state.original.forward
        for known, compiled in state.forwards:
            if known == current:
                return compiled
        state.forwards[:] = [(current, state.compile(current))]
        return state.forwards[0][1]

    @forward.setter
    def forward(self, value: Any) -> None:
        _state(self).original.forward = value

    @forward.deleter
    def forward(self) -> None:
        del _state(self).original.forward

    @property
    def _orig_mod(self) -> Any:
        return _state(self).original

    def __reduce_ex__(self, protocol: Any) -> Any:
        state = _state(self)
        return state.compile_again, (state.original,)

    def __copy__(self) -> Any:
        state = _state(self)
        return state.compile_again(copy.copy(state.original))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        state = _state(self)
        return state.compile_again(copy.deepcopy(state.original, memo))


class _ForwardOfClass(property):
    """Libraries read the signature of ``forward`` from the class too."""

    def __get__(self, obj: Any, owner: Any = None) -> Any:
        return owner.__bases__[1].forward if obj is None else _CompiledModule.forward.fget(obj)  # type: ignore[attr-defined]


_classes: weakref.WeakValueDictionary[type, type] = weakref.WeakValueDictionary()


def _compiled_class(cls: type) -> type:
    compiled = _classes.get(cls)
    if compiled is None:
        forward = vars(_CompiledModule)["forward"]
        namespace = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
        namespace["__slots__"] = (_STATE,)
        namespace["forward"] = _ForwardOfClass(None, forward.fset, forward.fdel)
        # Not through the metaclass, which may register the class or rewrite it.
        compiled = type.__new__(type(cls), cls.__name__, (_CompiledModule, cls), namespace)
        _classes[cls] = compiled
    return compiled


def dispatchers_of(compiled: Any) -> list[Dispatcher]:
    functions: list[Callable[..., Any]] = [compiled]
    if isinstance(compiled, _CompiledModule):
        state = _state(compiled)
        functions = [state.call, *[twin for _, twin in state.forwards]]
    return [
        getattr(function, _DISPATCHER) for function in functions if hasattr(function, _DISPATCHER)
    ]
