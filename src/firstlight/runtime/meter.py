"""Weighs the tensor work of code that runs eagerly, from a log of its ops."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from firstlight import _torch
from firstlight.backends import Backend, LoggedOp, OpLog
from firstlight.diagnostics import is_strict
from firstlight.diagnostics.tally import Work
from firstlight.ir import work
from firstlight.runtime.build import BackgroundJob, is_out_of_memory

_ENGINE = "autograd::engine::evaluate_function"

running: dict[int, OpLog] = {}  # the innermost log of each thread that has one
_loads: dict[object, BackgroundJob] = {}


def log_opener(backend: Backend, may_load: bool, may_wait: bool) -> Callable[[], OpLog] | None:
    """The loading runs ops, so it has a thread of its own, which no mode or tracer watches."""
    if (load := backend.load_observer) is None:
        return None
    if may_load and load not in _loads:
        with contextlib.suppress(RuntimeError):  # No thread can start now.
            _loads[load] = BackgroundJob(lambda: _load(load))
    if (job := _loads.get(load)) and may_wait:
        job.wait()
    return job.result() if job and job.is_done() else None


def _load(load: Callable[[], Callable[[], OpLog] | None]) -> Callable[[], OpLog] | None:
    try:
        return load()
    except Exception as error:  # No failure to weigh a call may fail the call.
        if is_strict() and not is_out_of_memory(error):
            raise
        return None


class Meter:
    """A block whose work goes to ``report``. With ``is_one_op``, it pays for one dispatch."""

    def __init__(
        self, open_log: Callable[[], OpLog], report: Callable[[Work], None], is_one_op: bool
    ) -> None:
        self._open_log, self._report, self._is_one_op = open_log, report, is_one_op

    def __enter__(self) -> None:
        self._thread, self._first_node = threading.get_ident(), _torch.next_sequence_number()
        self._outer = running.get(self._thread)
        self._log = running[self._thread] = self._open_log()

    def __exit__(self, *_: object) -> None:
        try:
            ops, count = self._log.close()
        finally:
            running.pop(self._thread, None)
            if self._outer is not None:
                running[self._thread] = self._outer
        forward, backward = _weigh(ops, count, work.PER_OP * self._is_one_op)
        forward += work.PER_OP * (self._is_one_op and forward > 0)
        made_nodes = _torch.next_sequence_number() != self._first_node
        expected = work.BACKWARD_PER_FORWARD * forward if made_nodes and not backward else 0.0
        self._report(Work(forward, backward, expected))


def pause() -> OpLog | None:
    """Compiled code counts its own work. Return the log that must be resumed after it, if any."""
    log = running.get(threading.get_ident())
    return None if log is None or log.set_paused(True) else log


@dataclass
class _Range:
    depth: float
    own: float = 0.0
    inner: float = 0.0
    is_backward: bool = False


def _weigh(ops: Iterable[LoggedOp], count: int, discount: float) -> tuple[float, float]:
    """An op that calls others, as ``linear`` does, costs the more of its own and their sum."""
    stack, backward, logged = [_Range(-float("inf"))], 0.0, 0

    def end_ranges(depth: float) -> None:
        nonlocal backward
        while len(stack) > 1 and stack[-1].depth >= depth:
            done = stack.pop()
            if done.is_backward:
                backward += done.inner
            else:
                stack[-1].inner += max(done.own, done.inner)

    for depth, name, shapes in ops:
        end_ranges(depth)
        library, _, op = name.partition("::")
        own = work.of_op(op, shapes) if op.isidentifier() and library != "profiler" else 0.0
        stack.append(_Range(depth, max(own - discount, 0.0), is_backward=name.startswith(_ENGINE)))
        logged += 1
    end_ranges(stack[0].depth)
    scale = count / max(logged, 1)  # The ops that found the log full count as those in it do.
    return stack[0].inner * scale, backward * scale
