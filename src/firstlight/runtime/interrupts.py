"""Ctrl-C. It waits while a replay changes things, and leaves torch's state as the call found it."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` spends microseconds on enums
import contextlib
import gc
import sys
import threading
import traceback
import types
from typing import Any

import torch

from firstlight import _torch
from firstlight.capture.ambient import Ambient


class Interrupts:
    """Those of one call. They strike at once until ``hold``, and a second one always does."""

    is_engaged = False
    is_pending = False
    _is_held = False
    _handler: Any = None

    def hold(self) -> None:
        self._is_held = True
        if self.is_engaged:
            return
        self._trace, self._collects = sys.gettrace(), gc.isenabled()
        self._hooks, self._modes = _torch.saved_tensor_hooks(False), _function_modes()
        self.is_engaged = True
        is_main = threading.get_ident() == threading.main_thread().ident
        if is_main and callable(handler := _signal.getsignal(_signal.SIGINT)):
            self._handler = handler
            _signal.signal(_signal.SIGINT, self._on_signal)

    def during(self, function: Any, /, *args: Any) -> Any:
        """Run the program's own code, which may wait for anything, with interrupts let through."""
        if not self.is_engaged:
            self.hold()
        self._is_held = False
        try:
            return function(*args)
        finally:
            self._is_held = True

    def deliver(self) -> None:
        if self.is_pending:
            self.is_pending = False
            self._handler(_signal.SIGINT, sys._getframe())

    def disengage(self) -> None:
        self._is_held = True
        # The program may have put in a handler of its own meanwhile.
        if self._handler is not None and _signal.getsignal(_signal.SIGINT) == self._on_signal:
            _signal.signal(_signal.SIGINT, self._handler)
        self._is_held = False
        self.deliver()

    def _on_signal(self, number: int, frame: types.FrameType | None) -> None:
        if self._is_held and not self.is_pending:
            self.is_pending = True
        else:
            self.is_pending = False
            self._handler(number, frame)

    def put_back(self, state: Ambient, interrupt: KeyboardInterrupt) -> None:
        """An interrupt can fall between a change and the ``finally`` that was to undo it."""
        _end_abandoned_blocks(interrupt)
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
        if self._collects:
            gc.enable()


def _end_abandoned_blocks(interrupt: KeyboardInterrupt) -> None:
    """A context manager's generator would else clean up late, when the traceback is dropped."""
    for frame, _ in traceback.walk_tb(interrupt.__traceback__):
        if frame.f_globals is vars(contextlib):
            with contextlib.suppress(RuntimeError):  # a frame that still runs abandons nothing
                frame.clear()


def _function_modes() -> list[Any]:
    return list(map(_torch.function_mode_at, range(_torch.function_mode_count())))
