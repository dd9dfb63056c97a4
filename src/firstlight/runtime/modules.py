"""A compiled module, which behaves as the original.

It is an instance of a subclass that shares the original's ``__dict__``. So its inherited methods
see all of the original's state. `runtime/methods.py` says how they reach compiled code.
"""

from __future__ import annotations

import copy
import types
import weakref
from collections.abc import Callable
from typing import Any

from firstlight.runtime.dispatch import Dispatcher
from firstlight.runtime.functions import Settings, compiled_function, dispatcher_of, scriptable
from firstlight.runtime.methods import Methods, is_own_method
from firstlight.runtime.stances import is_traced
from firstlight.runtime.submodules import whole_module

_STATE = "_firstlight_state"


class _State:
    def __init__(self, original: Any, settings: Settings, again: Callable[[Any], Any]) -> None:
        self.original = original
        self.compile_again = again
        self.call = compiled_function(original, settings, whole_module)
        self.methods = Methods(settings, dispatchers_of(self.call)[0].account)
        self.compiled_forward: Any = None
        self._settings = settings
        self._plain_forward: Any = None

    def forward(self) -> Any:
        current = self.original.forward
        if is_traced():
            return current
        if current != self._plain_forward:
            self.compiled_forward = compiled_function(current, self._settings, whole_module)
            self._plain_forward = current
        return self.compiled_forward


def compiled_module(module: Any, settings: Settings, again: Callable[[Any], Any]) -> Any:
    """``again`` compiles a copy of the module. Pickles refer to it, so it must be public."""
    module = _state(module).original if isinstance(module, _CompiledModule) else module
    compiled: Any = object.__new__(_compiled_class(type(module)))
    object.__setattr__(compiled, "__dict__", vars(module))
    object.__setattr__(compiled, _STATE, _State(module, settings, again))
    return compiled


def dispatchers_of(compiled: Any) -> list[Dispatcher]:
    functions, others = [compiled], []
    if isinstance(compiled, _CompiledModule):
        state = _state(compiled)
        functions, others = [state.call, state.compiled_forward], state.methods.dispatchers
    elif hasattr(compiled, "_compiled_call_impl"):  # set by `Module.compile`
        functions = [compiled._compiled_call_impl, vars(compiled).get("forward")]
    return [*filter(None, map(dispatcher_of, functions)), *others]


def _state(module: Any) -> _State:
    return getattr(module, _STATE)


class _Forward:
    """As a data descriptor, this takes priority over a ``forward`` in the shared ``__dict__``."""

    def __get__(self, module: Any, owner: Any = None) -> Any:
        # Libraries read the signature from the class too.
        return owner.__bases__[1].forward if module is None else _state(module).forward()

    def __set__(self, module: Any, value: Any) -> None:
        _state(module).original.forward = value


class _Method:
    """Looks the method up on each use, as the original's class may be patched."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, module: Any, owner: Any = None) -> Any:
        if module is None:
            return getattr(owner.__bases__[1], self._name)
        inherited = getattr(super(_CompiledModule, module), self._name)
        return _state(module).methods.compiled(self._name, inherited)


class _CompiledModule:
    __slots__ = ()

    forward = _Forward()

    def __init_subclass__(cls) -> None:
        """Hide our subclass from a base class that registers its subclasses."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.__bases__[1](*args, **kwargs)  # as in `type(model)(config)`

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_traced():  # a tracer finds a submodule's name by its identity
            return super().__call__(*args, **kwargs)  # type: ignore[misc]
        return _state(self).call(*args, **kwargs)

    # Parametrizations and lazy modules change the original's class, and add attributes to that.

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(_state(self).original)

    def __getattr__(self, name: str) -> Any:
        state = _state(self)
        value = getattr(state.original, name)  # a wrapper may give a method of what it wraps
        return state.methods.compiled(name, value) if type(value) is types.MethodType else value

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_state(self).original, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(_state(self).original, name)

    @property
    def _orig_mod(self) -> Any:
        return _state(self).original

    def _replicate_for_data_parallel(self) -> Any:
        return _state(self).original._replicate_for_data_parallel()

    def __prepare_scriptable__(self) -> Any:
        return scriptable(_state(self).original)

    def __reduce_ex__(self, protocol: Any) -> Any:
        state = _state(self)
        return state.compile_again, (state.original,)

    def __copy__(self) -> Any:
        state = _state(self)
        return state.compile_again(copy.copy(state.original))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        state = _state(self)
        return state.compile_again(copy.deepcopy(state.original, memo))


_classes: weakref.WeakValueDictionary[type, type] = weakref.WeakValueDictionary()


def _compiled_class(cls: type) -> type:
    compiled = _classes.get(cls)
    if compiled is None:
        namespace = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
        namespace["__slots__"] = (_STATE,)
        attributes = {name: x for base in reversed(cls.__mro__) for name, x in vars(base).items()}
        namespace |= {
            name: _Method(name) for name, x in attributes.items() if is_own_method(name, x)
        }
        # Bypass the metaclass, which may register or rewrite the class.
        compiled = type.__new__(type(cls), cls.__name__, (_CompiledModule, cls), namespace)
        _classes[cls] = compiled
    return compiled
