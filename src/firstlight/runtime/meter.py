"""Measures the tensor work of code that runs eagerly, without changing how it runs.

A dispatch mode would change the kernels that torch picks. The profiler only listens, so we use it.
A thread can have only one, so the meter stops before the program can start or ask for its own.
"""

from __future__ import annotations

import os
import sys
import types
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from firstlight import _torch
from firstlight.diagnostics import OWN_FILES
from firstlight.diagnostics.tally import Work
from firstlight.ir import work

_MAX_EVENTS = 300_000  # Python calls and returns; this bounds the time and the memory
# The meter stops before one of these runs, as it would notice the meter or inherit it.
_WOULD_NOTICE = (*_torch.profiler_controls, sys.getprofile, sys.setprofile, getattr(os, "fork", id))
_WOULD_NOTICE_IDS = set(map(id, _WOULD_NOTICE))
# The meter pauses in these. Compiled code counts its own work, and a range that the program opens
# may close under another profiler.
_ELSEWHERE = {"Dispatcher.call", "CompiledSegment.backward"}
_COMPILES = {"Dispatcher._capture", "exclusively"}  # It stops here, as it would slow them.
_OPENS_A_RANGE = _torch.open_profiler_range.__code__
_FORMATS = torch.Tensor.__repr__.__code__  # Its many small ops count as one.
_PAUSING_IDS = {id(_OPENS_A_RANGE), id(_FORMATS)}
_ENGINE = "autograd::engine::evaluate_function"


class Meter:
    """A block whose work goes to ``report``, with whether it was measured to its end."""

    def __init__(self, report: Callable[[Work, bool], None]) -> None:
        self._report = report
        self._is_on = False
        self._events = self._formatted = 0
        self._paused_in: types.FrameType | None = None

    def __enter__(self) -> None:
        if _torch.is_profiling() or sys.getprofile() is not None:
            return
        self._first_node, self._task = _torch.next_sequence_number(), _torch.graph_task_id()
        self._is_on = True
        try:
            _torch.start_listening()
            sys.setprofile(self._on_event)
        except BaseException:  # A signal handler has raised, so `__exit__` will not run.
            self._stop(is_whole=False)
            raise

    def __exit__(self, *_: object) -> None:
        self._stop(is_whole=True)

    def _on_event(self, frame: types.FrameType, event: str, function: Any) -> None:
        self._events += 1
        must_stop, code = self._events > _MAX_EVENTS, frame.f_code
        if event == "c_call" and id(function) in _WOULD_NOTICE_IDS:
            must_stop |= not code.co_filename.startswith(OWN_FILES) or self._paused_in is None
        elif event == "call":
            name = code.co_qualname if code.co_filename.startswith(OWN_FILES) else None
            must_stop |= name in _COMPILES
            if not self._paused_in and (name in _ELSEWHERE or id(code) in _PAUSING_IDS):
                self._formatted += code is _FORMATS
                self._paused_in = frame
                _torch.set_listening(False)
        elif event == "return" and frame is self._paused_in:
            self._paused_in = None
            _torch.set_listening(True)
        # The engine restores the profiler after each node, so it cannot be stopped in one.
        if must_stop and _torch.graph_task_id() == self._task:
            self._stop(is_whole=False)

    def _stop(self, is_whole: bool) -> None:
        if not self._is_on:
            return
        try:
            self._is_on, self._paused_in = False, None
            if sys.getprofile() == self._on_event:
                sys.setprofile(None)
        finally:
            events = _torch.stop_listening()
        forward, backward = _weigh(events)
        made_nodes = _torch.next_sequence_number() != self._first_node
        expected = work.BACKWARD_PER_FORWARD * forward if made_nodes and not backward else 0.0
        forward += self._formatted * work.PER_OP
        self._report(Work(forward, backward, expected), is_whole)


def is_on() -> bool:
    """Whether the profiler of this thread is a meter, and not the user's."""
    return type(getattr(sys.getprofile(), "__self__", None)) is Meter


@dataclass
class _Range:
    own: float
    inner: float = 0.0
    is_backward: bool = False


def _weigh(events: Iterable[Any]) -> tuple[float, float]:
    """An op that calls others, as ``linear`` does, costs the more of its own and their sum."""
    stack, backward = [_Range(0.0)], 0.0
    for event in events:
        kind = event.kind()
        if kind == "push":
            name = event.name()
            library, _, op = name.partition("::")
            is_op = op.isidentifier() and library != "profiler"
            own = work.of_op(op, list(filter(None, event.shapes()))) if is_op else 0.0
            stack.append(_Range(own, is_backward=name.startswith(_ENGINE)))
        elif kind == "pop" and len(stack) > 1:
            done = stack.pop()
            if done.is_backward:
                backward += done.inner
            else:
                stack[-1].inner += max(done.own, done.inner)
    return sum(still_open.inner for still_open in stack), backward
