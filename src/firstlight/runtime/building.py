"""Builds graphs one at a time, and falls back to ATen where native code is not to be had."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from firstlight.capture import ambient
from firstlight.capture.recording import Recording, collector_off
from firstlight.diagnostics import Phases, Reason, UnsupportedError, warn_once
from firstlight.ir.evaluator import Evaluator
from firstlight.ir.graph import Graph
from firstlight.ir.types import CPU
from firstlight.passes.partition import BackwardGraph

Executable = Callable[..., Sequence[torch.Tensor]]


class Compiler(Protocol):
    """The passes, which stand above the runtime."""

    @property
    def is_native(self) -> bool: ...

    @property
    def memory_budget(self) -> float: ...

    def split(self, recording: Recording, phases: Phases) -> tuple[Graph, list[BackwardGraph]]: ...

    def build(self, graph: Graph, phases: Phases) -> Executable: ...


_lock = threading.RLock()


def _new_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_lock)


def exclusively(work: Callable[[], Any]) -> Any:
    """Run compiler passes, which evaluate constants, clear of the caller's state."""
    with _lock, collector_off(), ambient.restored(False, False, ()):
        return work()


def other_devices(graph: Graph) -> set[str]:
    """The kinds of device, besides the CPU, that a graph uses."""
    devices = {getattr(node.type, "device", CPU) for node in (*graph.inputs, *graph.nodes)}
    return {device.type for device in devices - {CPU}}


def build(compiler: Compiler, graph: Graph, phases: Phases) -> Executable:
    if compiler.is_native and (devices := other_devices(graph)):
        names = ", ".join(sorted(devices))
        warn_once(f"kernels are generated for the CPU only; graphs on {names} replay through ATen")
        return Evaluator(graph)
    try:
        return compiler.build(graph, phases)
    except UnsupportedError as error:
        if error.refusal.reason is not Reason.PLATFORM:
            raise
        warn_once(f"{error}; graphs replay through ATen")
        return Evaluator(graph)
