"""Compiles the methods of a compiled module.

A method's first call runs as plain Python, and is watched. One that takes or makes tensors, and
does not drive the model in a loop, is then captured whole. Any other, and one whose captures do not
settle, stays in Python, and the modules that it calls are compiled.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import itertools
import sys
import threading
import types
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

import torch

from firstlight.interpreter.machine import Args, Kwargs, Machine
from firstlight.interpreter.protocols import attributes
from firstlight.runtime import stances, submodules
from firstlight.runtime.account import Account
from firstlight.runtime.call_sites import CallSites
from firstlight.runtime.dispatch import OVERRIDES, Dispatcher
from firstlight.runtime.functions import Settings, caller_of
from firstlight.runtime.submodules import Driver, Submodules, as_one_call, is_compiled

# A method is no longer captured whole after more captures in one call, or calls in a row with one.
_MAX_CAPTURES = 4
# Only the submodules that a method is known to call get an override, except in a search: in its
# first calls, and then whenever its debt is paid. A search adds a debt of 1 for each submodule.
# A call of the method pays 1, and more for each module that it calls.
_FIRST_SEARCHES, _CREDIT_PER_CALL = 8, 8
_MAX_DEPTH, _MAX_ITEMS = 3, 16  # of the search for tensors in a batch


def is_own_method(name: str, function: Any) -> bool:
    """Those that every module has, such as ``to`` and ``state_dict``, do no model work."""
    if type(function) is not types.FunctionType or name.endswith("__"):
        return False
    is_async = function.__code__.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR)
    return not is_async and not hasattr(torch.nn.Module, name)


class Methods:
    """The methods of one compiled module."""

    def __init__(self, settings: Settings, account: Account) -> None:
        self._account = account
        self._submodules = Submodules(dataclasses.replace(settings, fullgraph=False))
        self._by_name: dict[str, _Method] = {}

    @property
    def dispatchers(self) -> list[Dispatcher]:
        wholes = [method.whole for method in list(self._by_name.values())]
        return [*[whole.dispatcher for whole in wholes if whole], *self._submodules.dispatchers]

    def compiled(self, name: str, bound: Any) -> Any:
        if stances.is_traced() or type(bound) is not types.MethodType:
            return bound
        function, module, method = bound.__func__, bound.__self__, self._by_name.get(name)
        if method is None or method.function is not function or method.owner() is not module:
            if not (is_own_method(name, function) and _is_module(module)):
                return bound
            method = self._by_name[name] = _Method(bound, self._submodules, self._account)
        return bound if method.needs_no_driver() else _Bound(function, module, method)


class _Bound:
    """Passes for the bound method, so that its ``__func__`` and ``__code__`` are the class's."""

    __slots__ = ("__dict__", "__weakref__", "_method", "_plain")

    def __init__(self, function: Any, module: Any, method: _Method | None = None) -> None:
        """``weakref.WeakMethod`` makes one from the first two alone."""
        self._plain, self._method = types.MethodType(function, module), method
        self.__doc__, self.__module__ = function.__doc__, function.__module__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if stances.must_call_original() or self._method is None:
            return self._plain(*args, **kwargs)
        return self._method.call(self._plain.__self__, args, kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return types.MethodType

    def __getattr__(self, name: str) -> Any:
        return getattr(self._plain, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain.__reduce_ex__(protocol)

    def __eq__(self, other: object) -> bool:
        return self._plain == other

    def __hash__(self) -> int:
        return hash(self._plain)

    def __repr__(self) -> str:
        return repr(self._plain)


def _inline(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
    return vm.dispatch(attributes.get(vm, args[0], "_plain"), args[1:], kwargs)


OVERRIDES[Methods.compiled.__code__] = lambda vm, function, args, kwargs: args[-1]
OVERRIDES[_Bound.__call__.__code__] = _inline


class _Method:
    def __init__(self, bound: Any, modules: Submodules, account: Account) -> None:
        self.function, self.owner = bound.__func__, weakref.ref(bound.__self__)
        self._submodules, self._account = modules, account
        self._code = getattr(inspect.unwrap(self.function), "__code__", self.function.__code__)
        self._is_generator = inspect.isgeneratorfunction(self.function)
        self.whole: _Whole | None = None
        self._is_new, self._is_whole_in_driver, self._is_left_to_torch = True, False, False
        self._watchers = set[int]()  # the threads that are in its first call
        self._known: dict[int, weakref.ref[Any]] = {}  # the submodules that it has called, by id
        self._searches = self._debt = 0
        self._last_called = 0  # how many submodules its last call called
        self._is_idle = False  # whether its last call called no module, and it knows of none

    def needs_no_driver(self) -> bool:
        """Whether the next call may be the plain method's, which is quicker and adds no frame."""
        driver = submodules.thread.driver
        if self._is_left_to_torch or (self._is_new and threading.get_ident() in self._watchers):
            return True
        if self._is_new or self._is_generator or self._is_whole(driver):
            return False
        if driver is not None and driver.submodules is self._submodules:
            return True
        if not self._is_idle or self._is_search_due():
            return False
        self._debt -= 1
        return True

    def _is_whole(self, driver: Driver | None) -> bool:
        is_usable = self.whole is not None and not self.whole.has_failed
        return is_usable and (driver is None or self._is_whole_in_driver)

    def _is_search_due(self) -> bool:
        return self._debt <= 0 or self._searches < _FIRST_SEARCHES

    def call(self, module: Any, args: Args, kwargs: Kwargs) -> Any:
        driver = submodules.thread.driver
        if self.whole and self._is_whole(driver):
            if driver is not None:
                driver.note_call(self)
            target = self._bound(module)
            result = as_one_call(self.whole.call, target, args, kwargs)
            return module if result is target.__self__ else result
        run = functools.partial(self.function, module, *args, **kwargs)
        if self.needs_no_driver():
            return run()
        if self._is_new and self._submodules.settings.route and _is_off_cpu(module):
            self._is_left_to_torch = True  # Under `install()`, torch compiles its `forward` alone.
            return run()
        if self._is_generator:
            self._is_new = False
            return _driven(self, module, run())
        if self._is_new:
            return self._watch(module, run, (*args, *kwargs.values()))
        return self.drive(module, run)

    def drive(self, module: Any, run: Callable[[], Any]) -> Any:
        if self._is_search_due():
            modules = self._submodules.search(module)
            self._searches, self._debt = self._searches + 1, len(modules)
        else:
            modules = self._submodules.alive(self._known.values())
        driver = Driver(self._submodules, None)
        is_counted = driver.outer is None and not self._is_idle  # Saving is no model work.
        try:
            with self._account.in_method(self._code) if is_counted else contextlib.nullcontext():
                return driver.run(modules, run)
        finally:
            self._learn(driver)

    def _learn(self, driver: Driver) -> None:
        self._debt -= 1 + _CREDIT_PER_CALL * driver.calls
        if len(driver.called) < self._last_called:  # A submodule may have been replaced.
            self._debt = 0
        known = {key: x for key, x in self._known.items() if x() is not None}
        self._known, self._last_called = known | driver.called, len(driver.called)
        self._is_idle = not (driver.calls or self._known)

    def _watch(self, module: Any, run: Callable[[], Any], arguments: Args) -> Any:
        sites, ident = CallSites(sys._getframe()), threading.get_ident()
        driver = Driver(self._submodules, sites)
        try:
            self._watchers.add(ident)
            result = driver.run(self._submodules.search(module), run)
        finally:
            self._watchers.discard(ident)
        callees, is_driver = sites.count_callees(), sites.is_driver()
        if self._is_new and not is_driver and _computes(arguments, result, callees):
            self._is_whole_in_driver = _is_step(self._code, module, arguments, callees)
            self.whole = _Whole(self._bound(module), self._submodules.settings)
        elif is_driver and driver.outer is None:
            self._account.note_unmeasured_method(self._code)
        self._is_new = False
        self._learn(driver)
        return result

    def _bound(self, module: Any) -> types.MethodType:
        """A capture has no use for the compiled module, which only adds guards."""
        return types.MethodType(self.function, module._orig_mod if is_compiled(module) else module)


class _Whole:
    """A method that is compiled as a function, for as long as that works."""

    def __init__(self, target: Any, settings: Settings) -> None:
        self.dispatcher, self._call = caller_of(target, settings)
        self.dispatcher.account.is_quiet = True  # The method goes back to Python instead.
        self._calls, self._unsettled_calls, self.has_failed = 0, 0, False

    def call(self, target: Any, args: Args, kwargs: Kwargs) -> Any:
        captures = 0

        def may_capture() -> bool:
            nonlocal captures
            captures += 1
            return captures <= _MAX_CAPTURES

        outer = stances.thread.may_capture
        try:
            stances.thread.may_capture = may_capture
            result = self._call(target, args, kwargs)
        finally:
            stances.thread.may_capture = outer
        self._unsettled_calls = self._unsettled_calls + 1 if captures else 0
        self._calls += 1
        self.has_failed |= self.dispatcher.account.has_warned
        self.has_failed |= submodules.proves_too_small(self.dispatcher, self._calls)
        if captures:
            entries = list(self.dispatcher.entries)
            self.has_failed |= (
                max(captures, self._unsettled_calls) > _MAX_CAPTURES
                or any(entry.refusal for entry in entries)
                or (bool(entries) and not any(entry.op_count for entry in entries))
            )
        return result


def _driven(method: _Method, module: Any, steps: Any) -> Any:
    def driven() -> Any:
        return (yield from _Steps(method, module, steps))

    generator = driven()
    generator.__name__, generator.__qualname__ = steps.__name__, steps.__qualname__
    return generator


class _Steps:
    """Runs a generator method as a driver, from each ``yield`` to the next."""

    def __init__(self, method: _Method, module: Any, steps: Generator[Any, Any, Any]) -> None:
        self._drive, self._steps = functools.partial(method.drive, module), steps
        self.throw, self.close = steps.throw, steps.close

    def __iter__(self) -> _Steps:
        return self

    def __next__(self) -> Any:
        return self.send(None)

    def send(self, value: Any) -> Any:
        return self._drive(functools.partial(self._steps.send, value))


def _is_module(value: Any) -> bool:
    return issubclass(type(value), torch.nn.Module)


def _is_off_cpu(module: Any) -> bool:
    return any(not weight.is_cpu for weight in torch.nn.Module.parameters(module))


def _computes(arguments: Args, result: Any, callees: int) -> bool:
    """Whether a call has done tensor work on data that a capture can take as its input."""
    given = set(_tensor_ids(arguments))
    has_made_tensor = not given.issuperset(_tensor_ids((result,)))
    if given:
        return has_made_tensor or callees > 0 or type(result) is float
    return has_made_tensor and all(map(_is_plain, arguments))  # text would be captured each time


def _is_step(code: types.CodeType, module: Any, arguments: Args, callees: int) -> bool:
    """Whether a driver's helper is worth its own captures. Most only keep the driver's books."""
    if callees > 1 or not module._parameters.keys().isdisjoint(code.co_names):
        return True
    return callees == 1 and (torch.is_grad_enabled() or all(map(_is_plain, arguments)))


def _is_plain(value: Any) -> bool:
    return value is None or issubclass(type(value), (torch.Tensor, int, float, torch.Generator))


def _tensor_ids(value: Any, depth: int = 0) -> Iterator[int]:
    """Find the data in a batch, without running any of its code. Weights are not data."""
    kind = type(value)
    items: Iterable[Any] = ()
    if issubclass(kind, (torch.nn.Parameter, torch.optim.Optimizer)) or callable(value):
        return
    if issubclass(kind, torch.Tensor):
        yield id(value)
    elif issubclass(kind, (list, tuple)):
        items = (list if issubclass(kind, list) else tuple).__iter__(value)
    elif issubclass(kind, dict):
        items = dict.values(value)
    else:
        with contextlib.suppress(AttributeError):
            items = object.__getattribute__(value, "__dict__").values()
    for item in list(itertools.islice(items, _MAX_ITEMS if depth <= _MAX_DEPTH else 0)):
        yield from _tensor_ids(item, depth + 1)
