"""A compiled module, which behaves as the original.

It is an instance of a subclass that shares the original's ``__dict__``. So its inherited methods
see all of the original's state, and reach compiled code when they call ``self``.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable
from typing import Any

from firstlight.runtime.dispatch import Dispatcher
from firstlight.runtime.functions import Settings, compiled_function, dispatcher_of, scriptable
from firstlight.runtime.stances import is_traced

_STATE = "_firstlight_state"


class _State:
    def __init__(self, original: Any, settings: Settings, again: Callable[[Any], Any]) -> None:
        self.original = original
        self.compile_again = again
        self.call = compiled_function(original, settings)
        self.compiled_forward: Any = None
        self._settings = settings
        self._plain_forward: Any = None

    def forward(self) -> Any:
        current = self.original.forward
        if is_traced():
            return current
        if current != self._plain_forward:
            self.compiled_forward = compiled_function(current, self._settings)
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
    functions = [compiled]
    if isinstance(compiled, _CompiledModule):
        functions = [_state(compiled).call, _state(compiled).compiled_forward]
    elif hasattr(compiled, "_compiled_call_impl"):  # set by `Module.compile`
        functions = [compiled._compiled_call_impl, vars(compiled).get("forward")]
    return list(filter(None, map(dispatcher_of, functions)))


def _state(module: Any) -> _State:
    return getattr(module, _STATE)


class _Forward:
    """As a data descriptor, this takes priority over a ``forward`` in the shared ``__dict__``."""

    def __get__(self, module: Any, owner: Any = None) -> Any:
        # Libraries read the signature from the class too.
        return owner.__bases__[1].forward if module is None else _state(module).forward()

    def __set__(self, module: Any, value: Any) -> None:
        _state(module).original.forward = value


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
        return getattr(_state(self).original, name)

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
        # Bypass the metaclass, which may register or rewrite the class.
        compiled = type.__new__(type(cls), cls.__name__, (_CompiledModule, cls), namespace)
        _classes[cls] = compiled
    return compiled
