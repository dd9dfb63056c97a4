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
import types
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

import torch

from firstlight.interpreter.machine import Args, Kwargs
from firstlight.runtime import stances, submodules
from firstlight.runtime.account import Account
from firstlight.runtime.call_sites import CallSites
from firstlight.runtime.dispatch import OVERRIDES, Dispatcher
from firstlight.runtime.functions import Settings, caller_of, inline
from firstlight.runtime.submodules import Driver, Submodules, as_one_call

# A method is no longer captured whole after more captures in one call, or calls in a row with one.
_MAX_CAPTURES = 4
# A method that has called no module this many times in a row looks for them ever more rarely.
_IDLE_CALLS = 8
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
            method = _Method(bound.__func__, self._submodules, self._account)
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
    def __init__(self, function: Any, modules: Submodules, account: Account) -> None:
        self.function, self._submodules, self._account = function, modules, account
        self._code = getattr(inspect.unwrap(function), "__code__", function.__code__)
        self.whole: _Whole | None = None
        self._is_new, self._idle_calls = True, 0
        self._is_whole_in_driver = False

    def call(self, module: Any, args: Args, kwargs: Kwargs) -> Any:
        whole, driver = self.whole, submodules.thread.driver
        if whole and not whole.has_failed and (driver is None or self._is_whole_in_driver):
            if driver is not None:
                driver.note_call(self)
            target = self._bound(module)
            result = as_one_call(whole.call, target, args, kwargs)
            return module if result is target.__self__ else result
        run = functools.partial(self.function, module, *args, **kwargs)
        if self._is_new:
            return self._watch(module, run, (*args, *kwargs.values()))
        return self.drive(module, run)

    def drive(self, module: Any, run: Callable[[], Any]) -> Any:
        if self._idle_calls > _IDLE_CALLS and self._idle_calls.bit_count() > 1:
            self._idle_calls += 1
            return run()
        driver = Driver(self._submodules, None)
        is_counted = driver.outer is None and not self._idle_calls  # saving is no model work
        try:
            with self._account.in_method(self._code) if is_counted else contextlib.nullcontext():
                return self._submodules.drive(module, driver, run)
        finally:
            self._idle_calls = 0 if driver.has_called else self._idle_calls + 1

    def _watch(self, module: Any, run: Callable[[], Any], arguments: Args) -> Any:
        sites = CallSites(sys._getframe())
        result = self._submodules.drive(module, Driver(self._submodules, sites), run)
        callees = sites.count_callees()
        if self._is_new and _computes(arguments, result, callees) and not sites.is_driver():
            self._is_whole_in_driver = _is_step(self._code, module, arguments, callees)
            self.whole = _Whole(self._bound(module), self._submodules.settings)
        elif sites.is_driver() and submodules.thread.driver is None:
            self._account.note_unmeasured_method(self._code)
        self._is_new, self._idle_calls = False, 0 if callees else 1
        return result

    def _bound(self, module: Any) -> types.MethodType:
        """A capture has no use for the compiled module, which only adds guards."""
        is_compiled = hasattr(type(module), "_orig_mod")
        return types.MethodType(self.function, module._orig_mod if is_compiled else module)


class _Whole:
    """A method that is compiled as a function, for as long as that works."""

    def __init__(self, target: Any, settings: Settings) -> None:
        self.dispatcher, self._call = caller_of(target, settings)
        self._unsettled_calls, self.has_failed = 0, False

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
        if captures:
            entries = list(self.dispatcher.entries)
            self.has_failed |= (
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
