"""Notices when C code that the interpreter has called calls back into Python."""

from __future__ import annotations

import sys
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

from firstlight.interpreter.native.faults import INTERPRETER_FILES, raises_for_program

_Report = Callable[[types.FrameType], None]


class Tracing:
    """Detects callbacks by setting a trace function during each call."""

    def __init__(self, report: _Report) -> None:
        self._report: _Report | None = report

    @raises_for_program
    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        previous = sys.gettrace()
        try:
            sys.settrace(self._on_call)
            return function(*args, **kwargs)
        finally:
            sys.settrace(previous)

    def close(self) -> None:
        self._report = None

    def _on_call(self, frame: types.FrameType, event: str, arg: Any) -> None:
        caller = frame.f_back
        if caller is not None and caller.f_code is _TRACED_CALL:
            self._on_callback(frame)

    def _on_callback(self, frame: types.FrameType) -> None:
        if self._report is not None and not frame.f_code.co_filename.startswith(INTERPRETER_FILES):
            self._report(frame)


class Monitoring(Tracing):
    """Uses ``sys.monitoring``, because from 3.12 each ``settrace`` reinstruments running code."""

    def __init__(self, report: _Report) -> None:
        super().__init__(report)
        _listening.add(id(self))
        # This also runs at exit, or if an interrupt keeps `close` from being called.
        self._leave = weakref.finalize(self, _stop_listening, id(self))
        _update_events()

    @raises_for_program
    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        previous = _thread.detector
        try:
            _thread.detector = self
            return function(*args, **kwargs)
        finally:
            _thread.detector = previous

    def close(self) -> None:
        super().close()
        self._leave()


class _ThreadState(threading.local):
    detector: Monitoring | None = None


_TRACED_CALL, _MONITORED_CALL = Tracing.call.__code__, Monitoring.call.__code__
_monitoring: Any = getattr(sys, "monitoring", None)
_listening: set[int] = set()
_thread = _ThreadState()


def _on_start(code: types.CodeType, offset: int) -> Any:
    if code.co_filename.startswith(INTERPRETER_FILES):
        return _monitoring.DISABLE
    if _thread.detector is not None:
        frame = sys._getframe(1)
        if frame.f_back is not None and frame.f_back.f_code is _MONITORED_CALL:
            _thread.detector._on_callback(frame)
    return None


def _stop_listening(listener: int) -> None:
    _listening.discard(listener)
    _update_events()


def _update_events() -> None:
    # Another thread may start or stop listening meanwhile, so repeat until the state agrees.
    while (wanted := _EVENTS if _listening else 0) != _monitoring.get_events(_TOOL):
        _monitoring.set_events(_TOOL, wanted)


def _claim_tool() -> int | None:
    """Claim one of the two tool ids that CPython does not reserve, if either is free."""
    for tool in (4, 3) if _monitoring else ():
        if _monitoring.get_tool(tool) is None:
            _monitoring.use_tool_id(tool, "firstlight")
            for event in (_monitoring.events.PY_START, _monitoring.events.PY_RESUME):
                _monitoring.register_callback(tool, event, _on_start)
            return tool
    return None


_TOOL = _claim_tool()
_EVENTS = _monitoring and _monitoring.events.PY_START | _monitoring.events.PY_RESUME
CallbackDetector = Tracing if _TOOL is None else Monitoring
