"""Defers signals such as Ctrl-C while the compiler runs or a replay changes state."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` spends microseconds on enums
import contextlib
import os
import sys
import threading
import traceback
import types
from collections.abc import Iterator
from typing import Any

import torch

from firstlight import _torch, gc_pause
from firstlight.interpreter.native import signals
from firstlight.program.torch_state import TorchState

# Each signal costs time in every call with effects, so real-time signals are not deferred.
_SIGNALS = [number for number in sorted(_signal.valid_signals()) if number < 32]
_handled: tuple[list[Any], list[int]] = [], []  # all handlers, and the signals handled in Python


class Interrupts:
    """Defers signals from ``hold`` until the end of one call, except for a second Ctrl-C."""

    is_engaged = False  # whether `hold` has been called
    is_held = False
    has_struck = False  # whether a signal has interrupted a capture
    _is_in_charge = False  # only a call on the main thread replaces handlers

    def hold(self) -> None:
        global _latest
        if not self.is_engaged:
            self._trace = sys.gettrace()
            self._hooks, self._modes = _torch.saved_tensor_hooks(False), _function_modes()
            self._is_in_charge = threading.get_ident() == _main_thread and not _latest.is_held
            self._deferred: dict[int, _Deferred] = {}
            self.is_engaged = True
        if self._is_in_charge and not self.is_held:
            _latest, self.is_held = self, True
            for number in _signals_with_handlers():  # the program may have added one
                handler = _signal.getsignal(number)
                if type(handler) is _Deferred:
                    self._deferred[number] = handler
                else:
                    deferred = self._deferred[number] = _Deferred(handler)
                    _signal.signal(number, deferred)

    def release(self) -> None:
        self.is_held = False

    @property
    def is_pending(self) -> bool:
        return self._is_in_charge and bool(signals.pending)

    def during(self, function: Any, /, *args: Any) -> Any:
        """Run the user's code, which may block, without deferring signals."""
        if not self.is_engaged:
            self.hold()
        self.is_held = False
        try:
            return function(*args)
        finally:
            self.hold()

    def disengage(self) -> None:
        try:
            for number, deferred in self._deferred.items():
                if _signal.getsignal(number) is deferred:
                    _signal.signal(number, deferred.handler)
            self.is_engaged = False
        finally:
            self.is_held = False
            if signals.pending and self._is_in_charge:
                signals.run_pending()

    def restore(self, state: TorchState, error: BaseException) -> None:
        """Restore torch's state, since an interrupt may have skipped a ``finally`` block."""
        end_abandoned_blocks(error)
        gc_pause.resume()
        _torch.set_grad_enabled(state.grad_mode)
        dtypes = {device: dtype for device, dtype, _ in state.autocast}
        torch.set_autocast_enabled("cpu", "cpu" in dtypes)
        if "cpu" in dtypes:
            torch.set_autocast_dtype("cpu", dtypes["cpu"])
        if not self.is_engaged or state.interception is not None:
            return
        while _torch.dispatch_mode_count():
            _torch.pop_dispatch_mode(None)
        for _ in _function_modes():
            _torch.pop_function_mode()
        for mode in self._modes:
            _torch.push_function_mode(mode)
        while _torch.saved_tensor_hooks(False) not in (None, self._hooks):
            torch.autograd.graph.saved_tensors_hooks(id, id).__exit__()  # type: ignore[arg-type]
        sys.settrace(self._trace)


class _Deferred:
    """Wraps one of the program's signal handlers."""

    __slots__ = ("handler",)

    def __init__(self, handler: Any) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: types.FrameType | None) -> None:
        is_repeated = number == _signal.SIGINT and number in signals.pending
        if _latest.is_held and not is_repeated:
            signals.pending[number] = self.handler
        else:
            signals.pending.pop(number, None)
            self.handler(number, frame)


_latest = Interrupts()  # the last to hold the main thread's signals
_main_thread = threading.main_thread().ident


def _after_fork() -> None:
    """The forking thread becomes the main one, and drops the parent's pending signals."""
    global _main_thread
    _main_thread, _latest.is_held = threading.get_ident(), False
    signals.pending.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Defer signals outside a call, as when a backward is built."""
    interrupts = Interrupts()
    try:
        interrupts.hold()
        yield
    finally:
        if interrupts.is_engaged:
            interrupts.disengage()


def _signals_with_handlers() -> list[int]:
    global _handled
    handlers = list(map(_signal.getsignal, _SIGNALS))
    if handlers != _handled[0]:
        _handled = handlers, [n for n, x in zip(_SIGNALS, handlers, strict=True) if callable(x)]
    return _handled[1]


def end_abandoned_blocks(error: BaseException) -> None:
    """Close interrupted context managers now, rather than when the traceback is freed."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals is vars(contextlib):
            with contextlib.suppress(RuntimeError):  # the frame is still running
                frame.clear()


def _function_modes() -> list[Any]:
    count = _torch.function_mode_count()
    return list(map(_torch.function_mode_at, range(count))) if count else []
