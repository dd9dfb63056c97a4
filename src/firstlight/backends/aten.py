"""The backend that generates nothing and runs each node on torch's own kernels."""

from __future__ import annotations

from firstlight.backends import Backend, Build, BuildOptions, Executable
from firstlight.backends.cpu.capabilities import CAPABILITIES
from firstlight.ir.evaluator import Evaluator
from firstlight.ir.graph import Graph


class AtenExecutable(Evaluator, Executable):
    is_reference = True


class AtenBackend(Backend):
    capabilities = CAPABILITIES  # so that it runs the very graphs that the CPU backend gets

    def build(self, graph: Graph, options: BuildOptions) -> Build[Executable]:
        yield from ()
        return AtenExecutable(graph)
