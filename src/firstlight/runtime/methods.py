"""Compiles the methods of a compiled module.

A method's first call runs as plain Python, and is watched. One that takes or makes tensors, and
does not drive the model in a loop, is then captured whole. Any other, and one whose captures do not
settle, stays in Python, and the modules that it calls are compiled.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import itertools
import sys
import types
from collections.abc import Callable, Generator, Iterable
from typing import Any

import torch

from firstlight.interpreter.machine import Args, Kwargs
from firstlight.runtime import stances, submodules
from firstlight.runtime.call_sites import CallSites
from firstlight.runtime.dispatch import OVERRIDES, Dispatcher
from firstlight.runtime.functions import Caller, Settings, caller_of, inline
from firstlight.runtime.submodules import Driver, Submodules, as_one_call

# A method is no longer captured whole after more captures in one call, or calls in a row with one.
_MAX_CAPTURES = 4
# After this many calls that call no module, only one call in so many looks for modules.
_IDLE_CALLS = 16
_MAX_DEPTH, _MAX_ITEMS = 3, 64  # of the search for a tensor in a batch


def is_own_method(name: str, function: Any) -> bool:
    """Those that every module has, such as ``to`` and ``state_dict``, do no model work."""
    if type(function) is not types.FunctionType or name.endswith("__"):
        return False
    is_async = function.__code__.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR)
    return not is_async and not hasattr(torch.nn.Module, name)


class Methods:
    """The methods of one compiled module."""

    def __init__(self, settings: Settings) -> None:
        self._submodules = Submodules(dataclasses.replace(settings, fullgraph=False))
        self._by_name: dict[str, tuple[_Method, Any]] = {}  # each with its wrapper

    @property
    def dispatchers(self) -> list[Dispatcher]:
        wholes = [method.whole for method, _ in list(self._by_name.values())]
        return [*[whole.dispatcher for whole in wholes if whole], *self._submodules.dispatchers]

    def compiled(self, name: str, bound: Any) -> Any:
        if stances.is_traced() or type(bound) is not types.MethodType:
            return bound
        known = self._by_name.get(name)
        if known is None or known[0].function is not bound.__func__:
            if not (is_own_method(name, bound.__func__) and _is_module(bound.__self__)):
                return bound
            method = _Method(bound.__func__, self._submodules)
            known = self._by_name[name] = method, _wrapper(method, bound.__func__)
        return types.MethodType(known[1], bound.__self__)


OVERRIDES[Methods.compiled.__code__] = lambda vm, function, args, kwargs: args[-1]


def _wrapper(method: _Method, target: Any) -> Any:
    def compiled(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if stances.must_call_original():
            return target(self, *args, **kwargs)
        return method.call(self, args, kwargs)

    def generator(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return (yield from _Steps(method, self, target(self, *args, **kwargs)))

    wrapper = generator if inspect.isgeneratorfunction(target) else compiled
    OVERRIDES[wrapper.__code__] = inline
    return functools.update_wrapper(wrapper, target)


class _Method:
    def __init__(self, function: Any, modules: Submodules) -> None:
        self.function, self._submodules = function, modules
        self.whole: _Whole | None = None
        self._is_new, self._idle_calls = True, 0
        self._is_whole_in_driver = False

    def call(self, module: Any, args: Args, kwargs: Kwargs) -> Any:
        whole, driver = self.whole, submodules.thread.driver
        if whole is not None and (driver is None or self._is_whole_in_driver):
            return self._call_whole(whole, module, args, kwargs)
        run = functools.partial(self.function, module, *args, **kwargs)
        if self._is_new:
            return self._watch(module, run, (*args, *kwargs.values()))
        return self.drive(module, run)

    def drive(self, module: Any, run: Callable[[], Any]) -> Any:
        if self._idle_calls > _IDLE_CALLS and self._idle_calls % _IDLE_CALLS:
            self._idle_calls += 1
            return run()
        driver = Driver(self._submodules, None)
        try:
            return self._submodules.drive(module, driver, run)
        finally:
            self._idle_calls = 0 if driver.has_called else self._idle_calls + 1

    def _watch(self, module: Any, run: Callable[[], Any], arguments: Args) -> Any:
        sites = CallSites(sys._getframe())
        result = self._submodules.drive(module, Driver(self._submodules, sites), run)
        callees = sites.count_callees()
        if _holds_tensor(arguments):
            computes = callees > 0 or not (result is None or result is module)
        else:  # text would be guarded, and so captured again on each call
            are_numbers = all(type(x) in (int, float, bool, types.NoneType) for x in arguments)
            computes = are_numbers and _holds_tensor((result,))
        if self._is_new and computes and not sites.is_driver():
            # A driver has many helpers. Those that only prepare or wrap one call stay in Python.
            names = inspect.unwrap(self.function).__code__.co_names
            uses_weights = not module._parameters.keys().isdisjoint(names)
            self._is_whole_in_driver = callees > 1 or uses_weights
            self.whole = _Whole(self.function, self._submodules.settings)
        self._is_new = False
        return result

    def _call_whole(self, whole: _Whole, module: Any, args: Args, kwargs: Kwargs) -> Any:
        if submodules.thread.driver is not None:
            submodules.thread.driver.note_call(self)
        original = module._orig_mod if hasattr(type(module), "_orig_mod") else module
        result = as_one_call(whole.call, types.MethodType(self.function, original), args, kwargs)
        if whole.has_failed:
            self.whole = None
        return module if result is original else result


class _Whole:
    """A method that is compiled as a function, for as long as that works."""

    def __init__(self, function: Any, settings: Settings) -> None:
        self._function, self._settings = function, settings
        self._unsettled_calls, self.has_failed = 0, False

    @functools.cached_property
    def _caller(self) -> tuple[Dispatcher, Caller]:
        return caller_of(self._function, self._settings)

    @property
    def dispatcher(self) -> Dispatcher:
        return self._caller[0]

    def call(self, target: Any, args: Args, kwargs: Kwargs) -> Any:
        (dispatcher, call), captures = self._caller, 0

        def may_capture() -> bool:
            nonlocal captures
            captures += 1
            return captures <= _MAX_CAPTURES

        outer = stances.thread.may_capture
        try:
            stances.thread.may_capture = may_capture
            result = call(target, args, kwargs)
        finally:
            stances.thread.may_capture = outer
        self._unsettled_calls = self._unsettled_calls + 1 if captures else 0
        if captures:
            entries = list(dispatcher.entries)
            self.has_failed = (
                max(captures, self._unsettled_calls) > _MAX_CAPTURES
                or any(entry.refusal for entry in entries)
                or (bool(entries) and not any(entry.op_count for entry in entries))
            )
        return result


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


def _holds_tensor(value: Any, depth: int = 0) -> bool:
    """Whether this is data for the model. Its weights are not, and none of its code is run."""
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        return not issubclass(kind, torch.nn.Parameter)
    if depth > _MAX_DEPTH or callable(value):
        return False
    if issubclass(kind, (list, tuple)):
        items: Iterable[Any] = (list if issubclass(kind, list) else tuple).__iter__(value)
    elif issubclass(kind, dict):
        items = dict.values(value)
    else:
        items = vars(value).values() if kind.__dictoffset__ else ()
    return any(_holds_tensor(x, depth + 1) for x in list(itertools.islice(items, _MAX_ITEMS)))
