"""The seam for hardware: a backend turns a functional graph into an executable.

``import firstlight`` loads this module, so it must not import torch.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Generator, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias, TypeVar

if TYPE_CHECKING:
    from torch import Tensor

    from firstlight.diagnostics import Phases
    from firstlight.ir.capabilities import Capabilities
    from firstlight.ir.graph import Graph
    from firstlight.ir.loops import Kernel
    from firstlight.program.tensor_guards import TensorCheck

Result = TypeVar("Result")
# A build yields each job that releases the GIL, such as a run of LLVM, and is sent its result. So
# those jobs alone can go to another thread. A job must be safe to start again after a fork.
Build: TypeAlias = Generator[Callable[[], Any], Any, Result]


class BuildOptions(NamedTuple):
    phases: Phases
    exclusively: Callable[[Callable[[], Any]], Any]  # runs compiler work that arises in a replay
    frozen: Collection[int] = ()  # positions of the inputs that seldom change
    is_private: bool = False  # constants may be the user's data, so store and log nothing


class KernelInfo(NamedTuple):
    name: str
    key: Hashable  # equal wherever two executables share the kernel
    loops: Kernel | None  # None for a kernel that is not made from the loop IR


KernelHook: TypeAlias = Callable[[KernelInfo], AbstractContextManager[Any]]


class Executable(Protocol):
    """Runs one graph. The defaults are those of an executable that generates no kernels."""

    kernels: int = 0  # distinct generated kernels
    launches: int = 0  # in one run
    library_calls: int = 0
    is_reference: bool = False  # whether it is the evaluator, which others are checked against

    def __call__(self, *inputs: Any) -> Sequence[Tensor]:
        """Return the graph's outputs. Grad mode and autocast must be off."""

    def list_kernels(self) -> Sequence[KernelInfo]:
        return ()

    def run_with_hook(self, inputs: Sequence[Any], hook: KernelHook) -> Sequence[Tensor]:
        """Run the graph with each launch inside ``hook(kernel)``, which can time or label it."""
        return self(*inputs)

    def bulk_guard(self, check: TensorCheck, examples: Sequence[Tensor]) -> Callable[[Any], bool]:
        """Return the fastest equivalent of a guard on many tensors, which the examples pass."""
        return check.__call__


class LoggedOp(NamedTuple):
    depth: int  # An op that another calls is deeper.
    name: str
    shapes: list[list[int]]  # of its first few tensors, without scalars


class OpLog(Protocol):
    """The ops that one thread runs through torch's dispatcher, from the moment it is opened."""

    def set_paused(self, is_paused: bool) -> bool:
        """Return whether it was paused."""

    def close(self) -> tuple[Iterator[LoggedOp], int]:
        """Return the ops that it had room for, and how many ran."""


class Backend(Protocol):
    capabilities: Capabilities
    takes_symbolic_sizes: bool = True
    builds_quickly: bool = True  # so `firstlight check` may build many prefixes of a graph
    # Returns a function that opens a log, with which eager work is weighed.
    load_observer: Callable[[], Callable[[], OpLog] | None] | None = None

    def build(self, graph: Graph, options: BuildOptions) -> Build[Executable]:
        """An ``UnsupportedError`` with the reason PLATFORM leaves the graph on ATen."""


def run_build(build: Build[Result]) -> Result:
    """Run a build to its end, doing each of its jobs on this thread."""
    result = None
    while True:
        try:
            job = build.send(result)
        except StopIteration as end:
            return end.value
        result = job()


# Backends add their pools of scratch memory, each of which has a method `clear`.
idle_memory: weakref.WeakSet[Any] = weakref.WeakSet()


class _Claim:
    def __init__(self) -> None:
        weakref.finalize(self, _free_idle_memory).atexit = False


_claims: weakref.WeakSet[_Claim] = weakref.WeakSet()


def claim_memory() -> object:
    """Idle memory is freed with the last claim, as executables may outlive all their callers."""
    _claims.add(shared := next(iter(_claims), None) or _Claim())
    return shared


def _free_idle_memory() -> None:
    for pool in list(idle_memory):
        pool.clear()
