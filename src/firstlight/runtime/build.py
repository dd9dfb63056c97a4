"""Builds graphs in the foreground or the background, and leaves them on ATen if that fails."""

from __future__ import annotations

import abc
import contextlib
import functools
import os
import re
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from firstlight import _torch, gc_pause
from firstlight.backends import Backend, BuildOptions, Executable, KernelInfo, run_build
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
from firstlight.ir.graph import Graph
from firstlight.program import torch_state
from firstlight.program.backward import BackwardGraph
from firstlight.program.recording import Recording, Variation
from firstlight.runtime import interrupts


@dataclass(frozen=True)
class Compiler(abc.ABC):
    """The backend and the options of a compiled callable. ``Pipeline`` adds the passes."""

    backend: Backend
    memory_budget: float = 1.0
    background: bool = False
    dynamic: bool | None = None
    freeze: bool = False
    recompile_limit: int = 16  # captures kept for each region
    backend_key: str | int = ""  # its name, or the id of an object that ``backend`` holds
    is_private: bool = False

    @property
    def key(self) -> Hashable:
        """Equal for compilers that make the same of a capture."""
        return self.backend_key, self.memory_budget, self.background, self.dynamic, self.freeze

    def private(self) -> Compiler:
        """A copy that keeps a graph's constants out of the logs and the disk cache."""
        return replace(self, is_private=True)

    @property
    def variation(self) -> Variation:
        varies = self.dynamic is not False
        return Variation(varies, varies and self.backend.takes_symbolic_sizes, bool(self.dynamic))

    @abc.abstractmethod
    def split(self, recording: Recording, phases: Phases) -> tuple[Graph, list[BackwardGraph]]:
        """Return the functional graphs of the forward and of each segment of the backward."""

    @abc.abstractmethod
    def simplify(self, graph: Graph, phases: Phases) -> Graph: ...

    @abc.abstractmethod
    def on_aten(self, graph: Graph) -> Executable: ...


_lock = threading.RLock()


def _new_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_lock)


def exclusively(work: Callable[[], Any]) -> Any:
    """Run compiler work on one thread at a time, and without the caller's modes, as it runs ops."""
    with interrupts.held(), _lock, gc_pause.paused(), torch_state.restored(False, False, ()):
        return work()


def is_out_of_memory(error: BaseException | None) -> bool:
    """Torch's CPU allocator raises a plain RuntimeError."""
    if isinstance(error, (MemoryError, torch.OutOfMemoryError)):
        return True
    return type(error) is RuntimeError and bool(re.search("CPUAllocator|bad_alloc", str(error)))


class BackgroundJob:
    """One job of a build, on a thread that is no daemon: the process must not exit inside LLVM."""

    def __init__(self, work: Callable[[], Any]) -> None:
        self._work = work
        self._outcome: tuple[Any, Exception | None] | None = None
        self._start()

    def is_done(self) -> bool:
        if not self._thread.is_alive() and self._outcome is None:
            self._start()  # this is the child of a fork, and the thread stayed with the parent
        return self._outcome is not None

    def wait(self) -> None:
        while not self.is_done():
            self._thread.join()

    def result(self) -> Any:
        assert self._outcome is not None
        value, error = self._outcome
        if error is not None:
            raise error
        return value

    def _start(self) -> None:
        self._thread = threading.Thread(target=self._run, name="firstlight build", daemon=False)
        self._thread.start()

    def _run(self) -> None:
        try:
            self._outcome = self._work(), None
        except Exception as error:
            self._outcome = None, error


class Built:
    """A graph and its executable. ATen runs the graph until the backend has finished."""

    def __init__(
        self, compiler: Compiler, graph: Graph, phases: Phases, frozen: Sequence[int] = ()
    ) -> None:
        self.compiler, self.graph, self._phases = compiler, graph, phases
        self._options = BuildOptions(phases, exclusively, frozen, compiler.is_private)
        self._retry_at: int | None = None  # in runs on ATen, after a build ran out of memory
        self.refusal: Refusal | None = None  # why the graph stays on ATen
        self.runs_on_aten = 0
        self.kernel_seconds: dict[str, float] = {}  # filled in by `firstlight profile`
        self._job: BackgroundJob | None = None

    @functools.cached_property
    def program(self) -> Executable:
        return self.compiler.on_aten(self.graph)

    def __call__(self, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        job = self._job
        if job is not None and job.is_done():
            exclusively(lambda: self._resume(job))
        if self.refusal is not None:
            self._note_run_on_aten()
        if watcher is not None:
            return watcher(self, inputs)
        if _torch.is_profiling():
            return self.program.run_with_hook(inputs, _profiler_range)
        return self.program.__call__(*inputs)  # quicker than calling the object

    def start(self) -> None:
        self._build = self.compiler.backend.build(self.graph, self._options)
        with self._staying_on_aten():
            if self.compiler.background:
                self._advance(None)
            else:
                self.program = run_build(self._build)

    def _note_run_on_aten(self) -> None:
        if self._is_retry_due():
            exclusively(self._retry)
        if (refusal := self.refusal) is not None:
            self.runs_on_aten += 1
            count_fallback(refusal)

    def _is_retry_due(self) -> bool:
        return self._retry_at is not None and self.runs_on_aten >= self._retry_at

    def _retry(self) -> None:
        if self._is_retry_due():  # unless another thread has done it
            self.refusal = self._retry_at = None
            try:
                with self._phases.timing("build"):
                    self.start()
            except Exception as error:
                self.note_fault(error)

    def finish(self) -> None:
        while (job := self._job) is not None:
            job.wait()
            exclusively(functools.partial(self._resume, job))

    def _advance(self, result: Any) -> None:
        """Run the build as far as its next job, and start that job on a thread."""
        try:
            self._job = BackgroundJob(self._build.send(result))
            _unfinished.add(self)
        except StopIteration as end:
            self.program = end.value

    def _resume(self, job: BackgroundJob) -> None:
        if job is not self._job:  # another thread has resumed the build already
            return
        self._job = None
        try:
            with self._phases.timing("build"), self._staying_on_aten():
                self._advance(job.result())
        except Exception as error:
            self.note_fault(error)

    @contextlib.contextmanager
    def _staying_on_aten(self) -> Iterator[None]:
        try:
            yield
        except UnsupportedError as error:
            if error.refusal.reason is not Reason.PLATFORM:
                raise
            self._refuse(Reason.PLATFORM, f"{error}; graphs replay through ATen", error.__cause__)

    def note_fault(self, error: Exception) -> None:
        reraise_if_asynchronous(error)
        if is_out_of_memory(error):
            detail = "a build ran out of memory; the graph replays through ATen until one succeeds"
            self._refuse(Reason.PLATFORM, detail, error)
        elif is_strict():
            raise error
        else:
            detail = f"a build raised {describe_error(error)}; the graph replays through ATen"
            self._refuse(Reason.COMPILER_FAULT, detail, error)

    def _refuse(self, reason: Reason, detail: str, cause: BaseException | None) -> None:
        if is_out_of_memory(cause):
            self._retry_at = 2 * self.runs_on_aten + 1
        self.refusal = Refusal(reason, detail, location_of(self.graph))
        warn_once(f"{detail}. {reason.value}" if reason is Reason.COMPILER_FAULT else detail)


def _profiler_range(kernel: KernelInfo) -> torch.profiler.record_function:
    return torch.profiler.record_function(f"firstlight::{kernel.name}")


# `firstlight check` and `firstlight profile` set this, and it then runs every graph.
watcher: Callable[[Built, Sequence[torch.Tensor]], Sequence[torch.Tensor]] | None = None
_unfinished: weakref.WeakSet[Built] = weakref.WeakSet()


def build(compiler: Compiler, graph: Graph, phases: Phases, weights: Sequence[int] = ()) -> Built:
    """``weights`` has the positions of the inputs that the ``freeze`` option applies to."""
    frozen = weights if compiler.freeze else ()
    with phases.timing("build"):
        built = Built(compiler, compiler.simplify(graph, phases), phases, frozen)
        built.start()
    return built


def build_backward(compiler: Compiler, graph: Graph, phases: Phases) -> Built:
    """It is too late to run the call eagerly, so a compiler fault leaves the graph on ATen."""
    try:
        return build(compiler, graph, phases)
    except Exception as error:
        built = Built(compiler, graph, phases)
        built.note_fault(error)
        return built


def location_of(graph: Graph) -> Location:
    """The first line of the user's program that added a node to the graph."""
    places = (node.location for node in graph.nodes if node.location != UNKNOWN_LOCATION)
    return next(places, UNKNOWN_LOCATION)


def finish_background_builds() -> None:
    for built in list(_unfinished):
        built.finish()
        _unfinished.discard(built)
