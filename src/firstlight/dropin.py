"""Replaces ``torch.compile``, and passes on to the original the calls that it handles better."""

from __future__ import annotations

import functools
import inspect
import sys
import types
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch

from firstlight import _torch

if TYPE_CHECKING:
    from firstlight.runtime.dispatch import Dispatcher

# These call torch.compile for the user. Any other part of torch calls it for itself.
_USERS_AGENTS = ("torch.compiler", "torch.nn.modules.module")

Compile = Callable[[Any, dict[str, Any], Any, Any], Any]  # the signature of `api._compile`


class _Router:
    """Our ``torch.compile`` and ``reset``. They can be switched off, as others may hold them."""

    def __init__(self, ours: Compile, public: Callable[..., Any]) -> None:
        self.ours, self.public, self.is_on = ours, public, True
        self.torchs, self.torchs_reset = torch.compile, torch.compiler.reset
        self._signature = inspect.signature(torch.compile)

        @functools.wraps(torch.compile)
        def compile(model: Any = None, **options: Any) -> Any:
            if not self.is_on or _is_torchs_own(sys._getframe(1)):
                return self.torchs(model, **options)
            self._signature.bind(model, **options)
            request = _Request(self, options)
            return request if model is None else request(model)

        @functools.wraps(torch.compiler.reset)
        def reset() -> None:
            self.torchs_reset()
            if self.is_on:
                from firstlight.runtime import dispatch

                dispatch.forget_all()

        self.function, self.reset = compile, reset


def _is_torchs_own(caller: types.FrameType) -> bool:
    """Torch code that never names ``compile``, such as ``torch.load``, calls it for the user."""
    module = caller.f_globals.get("__name__", "")
    is_torchs = module.partition(".")[0] == "torch" and module not in _USERS_AGENTS
    return is_torchs and "compile" in caller.f_code.co_names


def _needs_dynamo(target: Any) -> bool:
    """Torch patches a class in place, and ``wrap_numpy`` has gradients only under Dynamo."""
    is_function = type(target) is types.FunctionType
    is_numpy = is_function and target.__code__.co_qualname == "wrap_numpy.<locals>.wrap"
    return is_numpy or isinstance(target, type)


def _default_backend() -> Any:
    """Avoid the slow import of Dynamo: until then, nobody can have changed the default."""
    return torch.compiler.get_default_backend() if "torch._dynamo" in sys.modules else "inductor"


class _Request:
    """The decorator that ``torch.compile`` returns for one set of options."""

    def __init__(self, router: _Router, options: dict[str, Any]) -> None:
        self._router, self._options = router, options
        self._backend = options.get("backend") or _default_backend()

    def __call__(self, target: Any) -> Any:
        asked, route = self._options, None
        torchs: Any = functools.partial(self._router.torchs, **asked)
        if _needs_dynamo(target):
            return torchs(target)
        options: dict[str, Any] = {name: bool(asked.get(name)) for name in ("fullgraph", "disable")}
        options["dynamic"] = None if asked.get("dynamic") is None else bool(asked["dynamic"])
        limit = asked.get("recompile_limit")
        limit = _torch.configured_recompile_limit() if limit is None else limit
        options["recompile_limit"] = limit
        if type(limit) is int and limit == 0:  # Torch then compiles nothing.
            options |= {"recompile_limit": None, "disable": True}
        if self._backend == "inductor":
            route = functools.partial(_Handover, torchs)
        elif self._backend == "firstlight":
            return self._router.public(target, **options | (asked.get("options") or {}))
        else:
            options |= {name: asked[name] for name in ("mode", "options") if name in asked}
            options["backend"] = self._backend
        compiled = self._router.ours(target, options, self, route)
        if compiled is not target and not isinstance(compiled, torch.nn.Module):
            function: Any = getattr(compiled, "__func__", compiled)
            function.aot_compile = lambda inputs: torchs(target).aot_compile(inputs)
        return compiled

    def __reduce__(self) -> Any:
        """Pickle as ``torch.compile``, so that a compiled module loads without firstlight."""
        return functools.partial(torch.compile, **self._options).__reduce__()


class _Handover:
    """Sends calls to the dispatcher until one involves another device, and then all to torch."""

    def __init__(self, torchs: Callable[[Any], Any], dispatcher: Dispatcher) -> None:
        self._compile, self._dispatcher = torchs, dispatcher
        self._theirs: Any = None

    def __call__(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        entries = self._dispatcher.entries
        known = entries[-1:]
        if self._theirs is None and not known and _reaches_another_device(target, args, kwargs):
            self._theirs = self._compile(target)
        if self._theirs is not None:
            return self._theirs(*args, **kwargs)
        result = self._dispatcher.call(target, args, kwargs)
        newest = entries[-1:]
        if newest and newest != known:  # a new device always causes a new capture
            from firstlight.backends.cpu.backend import other_devices

            recording = newest[0].captured.recording
            is_recorded = recording and other_devices(recording.graph)
            if is_recorded or _reaches_another_device(target, args, kwargs):
                self._theirs = self._compile(target)
        return result


def _reaches_another_device(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    contents = (x for value in (target, *args, *kwargs.values()) for x in _contents(value))
    return any(isinstance(x, torch.Tensor) and not x.is_cpu for x in contents)


def _contents(value: Any) -> Any:
    if isinstance(value, torch.nn.Module):
        return value.parameters()
    if isinstance(value, Mapping):
        return value.values()
    return value if isinstance(value, (list, tuple)) else (value,)


_router: _Router | None = None


def install(ours: Compile, public: Callable[..., Any]) -> None:
    global _router
    if _router is None:
        _router = _Router(ours, public)
        torch.compile, torch.compiler.reset = _router.function, _router.reset


def uninstall() -> None:
    global _router
    if _router is not None:
        if torch.compile is _router.function:  # otherwise someone has wrapped ours
            torch.compile = _router.torchs
        if torch.compiler.reset is _router.reset:
            torch.compiler.reset = _router.torchs_reset
        _router.is_on, _router = False, None
