"""Builds graphs one at a time, and falls back to ATen where native code is not to be had."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch

from firstlight import _torch, gc_pause
from firstlight.backends import BackgroundJob, Stages, run_stages
from firstlight.backends.cpu import profile
from firstlight.diagnostics import (
    UNKNOWN_LOCATION,
    Location,
    Phases,
    Reason,
    Refusal,
    UnsupportedError,
    count_fallback,
    is_strict,
    warn_once,
)
from firstlight.interpreter.native.faults import describe_error
from firstlight.interpreter.native.signals import reraise_if_asynchronous
from firstlight.ir.evaluator import Evaluator
from firstlight.ir.graph import Graph
from firstlight.ir.types import CPU
from firstlight.program import torch_state
from firstlight.program.backward import BackwardGraph
from firstlight.program.recording import Recording, Variation
from firstlight.runtime import interrupts

Executable = Callable[..., Sequence[torch.Tensor]]


class Compiler(Protocol):
    """The passes, which stand above the runtime."""

    @property
    def background(self) -> bool: ...

    @property
    def memory_budget(self) -> float: ...

    @property
    def variation(self) -> Variation: ...

    def private(self) -> Compiler:
        """The same passes, with nothing written to the disk cache."""

    def split(self, recording: Recording, phases: Phases) -> tuple[Graph, list[BackwardGraph]]: ...

    def simplify(self, graph: Graph, phases: Phases) -> Graph: ...

    def build(self, graph: Graph, phases: Phases, weights: Sequence[int]) -> Stages[Executable]: ...


_lock = threading.RLock()


def _new_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_lock)


def exclusively(work: Callable[[], Any]) -> Any:
    """Run compiler passes, which evaluate constants, clear of the caller's state."""
    with interrupts.held(), _lock, gc_pause.paused(), torch_state.restored(False, False, ()):
        return work()


def other_devices(graph: Graph) -> set[str]:
    """The kinds of device, besides the CPU, that a graph uses."""
    devices = {getattr(node.type, "device", CPU) for node in (*graph.inputs, *graph.nodes)}
    return {device.type for device in devices - {CPU}}


class Built:
    """A graph and what runs it. While LLVM is at work in the background, that is ATen."""

    def __init__(self, graph: Graph, stages: Any, phases: Phases) -> None:
        self.graph = graph
        self.refusal: Refusal | None = None  # why it stays on ATen
        self.runs_on_aten = 0
        self.kernel_seconds: dict[str, float] = {}  # only a profile measures these
        self._stages, self._phases = stages, phases
        self._job: BackgroundJob | None = None

    @functools.cached_property
    def program(self) -> Executable:
        return Evaluator(self.graph)

    def __call__(self, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        job = self._job
        if job is not None and job.is_done():
            exclusively(lambda: self._resume(job))
        if self.refusal is not None:
            self.runs_on_aten += 1
            count_fallback(self.refusal)
        if watcher is not None:
            return watcher(self, inputs)
        if _torch.is_profiling():
            return profile.run(self.program, inputs, profile.profiler_range)
        return self.program(*inputs)

    def finish(self) -> None:
        while (job := self._job) is not None:
            job.wait()
            exclusively(functools.partial(self._resume, job))

    def advance(self, result: Any = None) -> None:
        """Run the passes as far as the next job for LLVM, and start that on a thread."""
        try:
            self._job = BackgroundJob(self._stages.send(result))
            _unfinished.add(self)
        except StopIteration as end:
            self.program = end.value

    def _resume(self, job: BackgroundJob) -> None:
        if job is not self._job:  # another thread has done this
            return
        self._job = None
        try:
            with self._phases.timing("build"), self.staying_on_aten():
                self.advance(job.result())
        except Exception as error:
            self.note_fault(error)

    @contextlib.contextmanager
    def staying_on_aten(self) -> Iterator[None]:
        try:
            yield
        except UnsupportedError as error:
            if error.refusal.reason is not Reason.PLATFORM:
                raise
            self._refuse(Reason.PLATFORM, f"{error}; graphs replay through ATen")

    def note_fault(self, error: Exception) -> None:
        reraise_if_asynchronous(error)
        if is_strict():
            raise error
        detail = f"a build raised {describe_error(error)}; the graph replays through ATen"
        self._refuse(Reason.COMPILER_FAULT, detail)

    def _refuse(self, reason: Reason, detail: str) -> None:
        self.refusal = Refusal(reason, detail, location_of(self.graph))
        warn_once(f"{detail}. {reason.value}" if reason is Reason.COMPILER_FAULT else detail)


# Where set, it runs every graph in that graph's place.
watcher: Callable[[Built, Sequence[torch.Tensor]], Sequence[torch.Tensor]] | None = None
_unfinished: weakref.WeakSet[Built] = weakref.WeakSet()


def build(compiler: Compiler, graph: Graph, phases: Phases, weights: Sequence[int] = ()) -> Built:
    with phases.timing("build"):
        graph = compiler.simplify(graph, phases)
        stages = compiler.build(graph, phases, weights)
        built = Built(graph, stages, phases)
        with built.staying_on_aten():
            if compiler.background:
                built.advance()
            else:
                built.program = run_stages(stages)
    return built


def build_backward(compiler: Compiler, graph: Graph, phases: Phases) -> Built:
    """It is too late to run the call eagerly, so a fault leaves the graph on ATen."""
    try:
        return build(compiler, graph, phases)
    except Exception as error:
        built = Built(graph, None, phases)
        built.note_fault(error)
        return built


def location_of(graph: Graph) -> Location:
    """The first line of the program that has added to a graph."""
    places = (node.location for node in graph.nodes if node.location != UNKNOWN_LOCATION)
    return next(places, UNKNOWN_LOCATION)


def finish_background_builds() -> None:
    for built in list(_unfinished):
        built.finish()
        _unfinished.discard(built)
