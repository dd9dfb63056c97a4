"""Stands in for ``torch.compile``, and gives back to it the calls that it serves better."""

from __future__ import annotations

import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from firstlight.runtime.dispatch import Dispatcher

# These call torch.compile for the user. Any other part of torch calls it for itself.
_USERS_AGENTS = ("torch.compiler", "torch.nn.modules.module")

# (target, options, again, route), as `api` has it.
Compile = Callable[[Any, dict[str, Any], Any, Any], Any]


class _Router:
    """``function`` is our ``torch.compile``. Others may keep it, so it can be switched off."""

    def __init__(self, ours: Compile) -> None:
        self.ours, self.torchs, self.is_on = ours, torch.compile, True
        self._signature = inspect.signature(torch.compile)

        @functools.wraps(torch.compile)
        def compile(model: Any = None, **options: Any) -> Any:
            if not self.is_on or _is_torchs_own(sys._getframe(1).f_globals.get("__name__", "")):
                return self.torchs(model, **options)
            self._signature.bind(model, **options)
            request = _Request(self, options)
            return request if model is None else request(model)

        self.function = compile


def _is_torchs_own(caller: str) -> bool:
    return caller.startswith("torch.") and caller not in _USERS_AGENTS


class _Request:
    """The options of one call of ``torch.compile``, waiting for what to compile."""

    def __init__(self, router: _Router, options: dict[str, Any]) -> None:
        self._router, self._options = router, options

    def __call__(self, target: Any) -> Any:
        asked = self._options
        if isinstance(target, type):  # torch changes the class itself
            return self._router.torchs(target, **asked)
        options = {name: bool(asked.get(name)) for name in ("fullgraph", "disable")}
        if asked.get("backend") in (None, "inductor"):
            torchs = functools.partial(self._router.torchs, **asked)
            route = functools.partial(_Handover, torchs)
            return self._router.ours(target, options, self, route)
        options |= {name: asked[name] for name in ("backend", "mode", "options") if name in asked}
        return self._router.ours(target, options, self, None)

    def __reduce__(self) -> Any:
        """A pickle of a compiled module then loads where there is no firstlight."""
        return functools.partial(torch.compile, **self._options).__reduce__()


class _Handover:
    """Sends calls to the dispatcher until one involves another device, and then all to torch."""

    def __init__(self, torchs: Callable[[Any], Any], dispatcher: Dispatcher) -> None:
        self._compile, self._dispatcher = torchs, dispatcher
        self._theirs: Any = None

    def __call__(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        entries = self._dispatcher.entries
        known = len(entries)
        if self._theirs is None and not known and _reaches_another_device(target, args, kwargs):
            self._theirs = self._compile(target)
        if self._theirs is not None:
            return self._theirs(*args, **kwargs)
        result = self._dispatcher.call(target, args, kwargs)
        if len(entries) > known:  # another device fails the guards, and so is captured first
            from firstlight.runtime.building import other_devices

            recording = entries[-1].recording
            if (recording and other_devices(recording.graph)) or _reaches_another_device(
                target, args, kwargs
            ):
                self._theirs = self._compile(target)
        return result


def _reaches_another_device(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    values = [target, *args, *kwargs.values()]
    return any(
        isinstance(part, torch.Tensor) and not part.is_cpu
        for part in itertools.chain.from_iterable(map(_parts, values))
    )


def _parts(value: Any) -> Any:
    if isinstance(value, torch.nn.Module):
        return value.parameters()
    if isinstance(value, Mapping):
        return value.values()
    return value if isinstance(value, (list, tuple)) else (value,)


_router: _Router | None = None


def install(ours: Compile) -> None:
    global _router
    if _router is None:
        _router = _Router(ours)
        torch.compile = _router.function


def uninstall() -> None:
    global _router
    if _router is not None:
        if torch.compile is _router.function:  # or someone has wrapped ours since
            torch.compile = _router.torchs
        _router.is_on, _router = False, None
