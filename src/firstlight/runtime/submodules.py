"""Compiles the calls of submodules that a method makes while it runs as plain Python.

Meanwhile each submodule has an override of its call, in the attribute that ``Module.compile`` uses.
The override asks the thread what to do, so for every other thread the modules stay eager.
Nothing here takes a lock, which a fork or a signal handler could find held.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from firstlight import _torch
from firstlight.interpreter.machine import Args, Kwargs, Machine
from firstlight.ir import work
from firstlight.runtime import stances
from firstlight.runtime.call_sites import WHOLE_MODULE, CallSites
from firstlight.runtime.dispatch import OVERRIDES, Dispatcher
from firstlight.runtime.functions import Caller, Settings, caller_of

_KEY = _torch.CALL_OVERRIDE
_GETSTATE: Any = torch.nn.Module.__getstate__
# A replay costs as much as a few small ops. A callable with fewer is soon left to eager.
_OPS_PER_REPLAY, _WORK_PER_OP, _CALLS_ON_TRIAL = 8, 20 * work.PER_OP, 256


class Driver:
    """One call of a method that runs as plain Python."""

    def __init__(self, submodules: Submodules, sites: CallSites | None) -> None:
        self.submodules, self._sites, self.outer = submodules, sites, thread.driver
        self.calls = 0
        self.called: dict[int, weakref.ref[Any]] = {}  # the submodules, by id
        self._overrides: list[_Override] = []

    def note_call(self, callee: object) -> bool:
        """Return whether to compile the call: not if its method may yet be captured whole."""
        self.calls += 1
        if id(callee) not in self.called and issubclass(type(callee), torch.nn.Module):
            self.called[id(callee)] = weakref.ref(callee)
        outer = self.outer is None or self.outer.note_call(callee)
        return outer if self._sites is None else self._sites.add(callee)

    def run(self, modules: list[Any], function: Callable[[], Any]) -> Any:
        """Call the function while these modules have overrides."""
        try:
            try:
                thread.driver, _running[self] = self, threading.get_ident()
                while modules:  # The list must not keep alive a module that the method deletes.
                    self._override(modules.pop())
                return function()
            finally:
                thread.driver = self.outer
                self.restore()
        except BaseException:
            self.restore()  # again, as Ctrl-C may have cut it short
            raise

    def _override(self, module: Any) -> None:
        attributes = vars(module)
        override = attributes.get(_KEY) or _Override(module)
        if type(override) is _Override and override.owner() is module:
            self._overrides.append(override)
            override.drivers.add(self)
            if _KEY not in attributes or attributes[_KEY] is None:
                attributes[_KEY] = override
            elif attributes[_KEY] is not override:  # Another thread was first.
                self._override(module)

    def restore(self, only: set[int] | None = None) -> None:
        """Give up the overrides: all, or those of the modules with these ids."""
        for override in self._overrides:
            if only is None or id(override.owner()) in only:
                override.leave(self)
        if only is None:
            self._overrides.clear()
            _running.pop(self, None)


class _Thread(threading.local):
    driver: Driver | None = None  # None also inside a compiled call


thread = _Thread()
_running: dict[Driver, int] = {}  # each with its thread


def _after_fork() -> None:
    """The methods of the parent's other threads will never end here."""
    for driver, ident in list(_running.items()):
        if ident != threading.get_ident():
            driver.restore()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class _Override:
    def __init__(self, owner: Any) -> None:
        self.owner = weakref.ref(owner)
        self.drivers = set[Driver]()  # those that need it, in any thread

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # Dynamo cannot trace the rest
            return _torch.call_impl(self.owner())(*args, **kwargs)
        # The caller knows better than `owner`, whose attributes may have been copied to another.
        module, driver = sys._getframe(1).f_locals["self"], thread.driver
        if driver is None or module is not self.owner() or stances.must_call_original():
            return _torch.call_impl(module)(*args, **kwargs)
        call = driver.submodules.call if driver.note_call(module) else _call_eagerly
        return as_one_call(call, module, args, kwargs)

    def __reduce__(self) -> Any:
        """In a pickle or a deep copy of the module's attributes, it is None, as by default."""
        return type(None), ()

    def leave(self, driver: Driver) -> None:
        self.drivers.discard(driver)
        attributes = getattr(self.owner(), "__dict__", {})
        with contextlib.suppress(KeyError):
            # These two lines make no call, so Python does not switch threads between them.
            if not self.drivers and attributes[_KEY] is self:
                del attributes[_KEY]


class _Callee:
    def __init__(self, module: Any, settings: Settings, forget: Callable[[Any], object]) -> None:
        self.dispatcher, self.call = caller_of(_torch.call_impl(module), settings)
        self.reference = weakref.ref(module, forget)
        self.calls = 0


class Submodules:
    """The dispatchers for the submodules of one compiled module."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        # These go by id, as a module may define equality.
        self._callees: dict[int, _Callee] = {}
        self._too_small = set[int]()

    @property
    def dispatchers(self) -> list[Dispatcher]:
        return [callee.dispatcher for callee in list(self._callees.values())]

    def search(self, root: Any) -> list[Any]:
        """The modules to override. A compiled root sees its own calls without that."""
        found = _tree(root, self._too_small)
        return list(filter(_may_override, found[1:] if is_compiled(root) else found))

    def alive(self, references: Iterable[weakref.ref[Any]]) -> list[Any]:
        modules = [reference() for reference in references]
        return [x for x in modules if x is not None and id(x) not in self._too_small]

    def call(self, module: Any, args: Args, kwargs: Kwargs) -> Any:
        callee = self._callees.get(id(module)) or self._add(module)
        callee.calls += 1
        if proves_too_small(callee.dispatcher, callee.calls):
            self._too_small.add(id(module))
            ids = set(map(id, _tree(module, set())))
            for driver in list(_running):
                driver.restore(ids)
        return callee.call(_torch.call_impl(module), args, kwargs)

    def _add(self, module: Any) -> _Callee:
        key, owner = id(module), weakref.ref(self)

        def forget(_: object) -> None:
            if submodules := owner():
                submodules._callees.pop(key, None)
                submodules._too_small.discard(key)

        return self._callees.setdefault(key, _Callee(module, self.settings, forget))


def proves_too_small(dispatcher: Dispatcher, calls: int) -> bool:
    """True once, at the end of its trial, if none of a callable's captures pays for a replay."""
    if calls != _CALLS_ON_TRIAL:
        return False
    gains = [x.op_count + x.captured.cost.forward / _WORK_PER_OP for x in list(dispatcher.entries)]
    return max(gains, default=_OPS_PER_REPLAY) < _OPS_PER_REPLAY


def is_compiled(module: Any) -> bool:
    return hasattr(type(module), "_orig_mod")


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


def _tree(root: Any, left_out: set[int]) -> list[Any]:
    """Like ``modules()``, but quicker, and it runs none of the user's code."""
    found, seen = [] if id(root) in left_out else [root], {id(None), id(root), *left_out}
    for module in found:
        for child in list(vars(module)["_modules"].values()):
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def _may_override(module: Any) -> bool:
    """Only torch's own ``__getstate__`` is sure to keep the attribute out of a pickle.

    One of torch's layers that has no weights, such as an activation, gains nothing on its own.
    """
    kind = type(module)
    is_bare = not (module._modules or module._parameters) and kind.__module__.startswith("torch.")
    return kind.__getstate__ is _GETSTATE and not is_bare


def _ignore_override(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """The override comes and goes, and changes no result, so a capture must not guard it."""
    if args:
        key = id(type(args[0])), _KEY
        override = vars(args[0]).get(_KEY)
        if override is None or type(override) is _Override:
            vm.attribute_cache[key] = None, None  # It reads as None, with no guard.
        else:
            vm.attribute_cache.pop(key, None)
    return vm.interpret(function, args, kwargs)


OVERRIDES[_torch.MODULE_CALL] = _ignore_override
