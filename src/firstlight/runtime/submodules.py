"""Compiles the calls of submodules that a method makes while it runs as plain Python.

Meanwhile each submodule has an override of its call, in the attribute that ``Module.compile`` uses.
The override asks the thread what to do, so for every other thread the modules stay eager.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch

from firstlight import _torch
from firstlight.interpreter.machine import Args, Kwargs, Machine
from firstlight.runtime import stances
from firstlight.runtime.call_sites import WHOLE_MODULE, CallSites
from firstlight.runtime.dispatch import OVERRIDES, Dispatcher
from firstlight.runtime.functions import Caller, Settings, caller_of

_GETSTATE: Any = torch.nn.Module.__getstate__


class Driver:
    """One call of a method that runs as plain Python."""

    def __init__(self, submodules: Submodules, sites: CallSites | None) -> None:
        self.submodules, self.sites, self.outer = submodules, sites, thread.driver
        self.has_called = False

    def note_call(self, callee: object) -> bool:
        """Return whether to compile the call: not if its method may yet be captured whole."""
        self.has_called = True
        outer = self.outer is None or self.outer.note_call(callee)
        return outer if self.sites is None else self.sites.add(callee)


class _Thread(threading.local):
    driver: Driver | None = None  # None also inside a compiled call


thread = _Thread()


class Submodules:
    """The dispatchers for the submodules of one compiled module."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._callers = weakref.WeakKeyDictionary[Any, tuple[Dispatcher, Caller]]()
        self._drivers: list[Driver] = []  # of all threads
        self._overridden: list[dict[str, Any]] = []

    @property
    def dispatchers(self) -> list[Dispatcher]:
        return [dispatcher for dispatcher, _ in list(self._callers.values())]

    def drive(self, root: Any, driver: Driver, run: Callable[[], Any]) -> Any:
        is_outermost = driver.outer is None or driver.outer.submodules is not self
        try:
            thread.driver = driver
            if is_outermost:
                self._drivers.append(driver)
                self._override(root)
            return run()
        finally:
            thread.driver = driver.outer
            if driver in self._drivers:
                self._drivers.remove(driver)
                self._restore(root)

    def _override(self, root: Any) -> None:
        found, seen = [root], {id(root)}
        for module in found:
            attributes = vars(module)
            for child in list(attributes["_modules"].values()):
                if child is not None and id(child) not in seen:
                    seen.add(id(child))
                    found.append(child)
            if attributes.get(_torch.CALL_OVERRIDE) is None and _may_override(module):
                attributes[_torch.CALL_OVERRIDE] = _override_for(module)
                self._overridden.append(attributes)

    def _restore(self, root: Any) -> None:
        """This takes no lock, which a fork or a signal handler could find held."""
        while not self._drivers and self._overridden:
            with contextlib.suppress(IndexError):
                while True:
                    attributes = self._overridden.pop()
                    if _is_ours(attributes.get(_torch.CALL_OVERRIDE)):
                        attributes.pop(_torch.CALL_OVERRIDE, None)
            if self._drivers:  # another thread has come in meanwhile
                self._override(root)

    def call(self, module: Any, args: Args, kwargs: Kwargs) -> Any:
        target = _torch.call_impl(module)
        found = self._callers.get(module)
        _, call = found or self._callers.setdefault(module, caller_of(target, self.settings))
        return call(target, args, kwargs)


def as_one_call(call: Caller, target: Any, args: Args, kwargs: Kwargs) -> Any:
    """If part of the call runs eagerly, so do the submodules that it calls."""
    driver, was_driven = thread.driver, stances.thread.is_driven
    try:
        thread.driver, stances.thread.is_driven = None, driver is not None
        return call(target, args, kwargs)
    finally:
        thread.driver, stances.thread.is_driven = driver, was_driven


def whole_module(call: Caller) -> Caller:
    """Let a driver know of its calls of the compiled module itself."""

    def noted(target: Any, args: Args, kwargs: Kwargs) -> Any:
        if thread.driver is None:
            return call(target, args, kwargs)
        thread.driver.note_call(WHOLE_MODULE)
        return as_one_call(call, target, args, kwargs)

    return noted


def _call_eagerly(module: Any, args: Args, kwargs: Kwargs) -> Any:
    return _torch.call_impl(module)(*args, **kwargs)


def _may_override(module: Any) -> bool:
    """Only torch's own ``__getstate__`` is sure to keep the override out of a pickle.

    One of torch's layers that has no weights, such as an activation, gains nothing on its own.
    """
    kind = type(module)
    is_bare = not (module._modules or module._parameters) and kind.__module__.startswith("torch.")
    return kind.__getstate__ is _GETSTATE and not is_bare


def _override_for(owner: Any) -> Callable[..., Any]:
    def override(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # Dynamo cannot trace the rest
            return _torch.call_impl(owner)(*args, **kwargs)
        # The caller knows better than `owner`, whose attributes may have been copied to another.
        module, driver = sys._getframe(1).f_locals["self"], thread.driver
        if driver is None or stances.must_call_original():
            return _torch.call_impl(module)(*args, **kwargs)
        call = driver.submodules.call if driver.note_call(module) else _call_eagerly
        return as_one_call(call, module, args, kwargs)

    return override


_OVERRIDE_CODE = _override_for(None).__code__


def _is_ours(override: Any) -> bool:
    return type(override) is types.FunctionType and override.__code__ is _OVERRIDE_CODE


def _ignore_override(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """The override comes and goes, and changes no result, so a capture must not guard it."""
    if args:
        key = id(type(args[0])), _torch.CALL_OVERRIDE
        override = vars(args[0]).get(_torch.CALL_OVERRIDE)
        if override is None or _is_ours(override):
            vm.attribute_cache[key] = None, None
        else:
            vm.attribute_cache.pop(key, None)
    return vm.interpret(function, args, kwargs)


OVERRIDES[_torch.MODULE_CALL] = _ignore_override
