"""The CPU backend. It imports the scheduler and the code generator only for its first build."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable

from firstlight.backends import Backend, Build, BuildOptions, Executable, OpLog
from firstlight.backends.aten import AtenExecutable

# Fork hooks run in reverse order, and the JIT's must be registered before ours starts to wait.
from firstlight.backends.cpu import jit  # noqa: F401
from firstlight.backends.cpu.capabilities import CAPABILITIES
from firstlight.diagnostics import warn_once
from firstlight.ir.graph import Graph
from firstlight.ir.types import CPU


def _load_observer() -> Callable[[], OpLog] | None:
    from firstlight.backends.cpu.observer import load

    return load()


class CpuBackend(Backend):
    capabilities = CAPABILITIES
    load_observer = staticmethod(_load_observer)

    def build(self, graph: Graph, options: BuildOptions) -> Build[Executable]:
        if devices := ", ".join(sorted(other_devices(graph))):
            warn_once(f"kernels are generated for the CPU only; graphs on {devices} replay on ATen")
            return AtenExecutable(graph)
        with options.phases.timing("import"):
            from firstlight.backends.cpu.build import build
        return (yield from build(graph, options))


def other_devices(graph: Graph) -> set[str]:
    """The device types other than the CPU that a graph uses. An unread input does not count."""
    devices = {getattr(x.type, "device", CPU) for node in graph.nodes for x in (node, *node.inputs)}
    return {device.type for device in devices - {CPU}}


def _finish_imports() -> None:
    """The child of a fork would wait for ever for a module that another thread is importing."""
    # A module has a lock from before it is found, and is in `sys.modules` only later.
    for name in list(sys.modules["_frozen_importlib"]._module_locks):
        if name.startswith("firstlight."):
            importlib.import_module(name)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_finish_imports)
