"""Every backend serves one protocol, and the runtime needs to know nothing else about it."""

import contextlib
import threading

import pytest
import torch
from helpers import trace
from public import assert_replays, counting

import firstlight
from firstlight import api
from firstlight.backends import Backend, BuildOptions, Executable, KernelInfo, run_build
from firstlight.backends.aten import AtenBackend
from firstlight.backends.cpu.backend import CpuBackend
from firstlight.backends.cpu.capabilities import CAPABILITIES
from firstlight.backends.fx import FxBackend
from firstlight.diagnostics import Phases
from firstlight.ir.evaluator import Evaluator
from firstlight.runtime.build import exclusively

BACKENDS = {"cpu": CpuBackend(), "aten": AtenBackend(), "fx": FxBackend(lambda graph, _: graph)}


def layer(x, weight, total):
    y = (x @ weight).tanh()
    total.add_(y.sum(0))
    return y.cumsum(0)


def operands():
    return [torch.randn(5, 7), torch.randn(7, 3), torch.randn(3)]


@pytest.mark.parametrize("name", BACKENDS)
def test_each_backend_runs_the_same_graph(name):
    backend, launched = BACKENDS[name], []
    options = BuildOptions(Phases(), exclusively)
    executable = run_build(backend.build(trace(layer, *operands()), options))

    def note(kernel):
        launched.append(kernel)
        return contextlib.nullcontext()

    for run in (executable, lambda *inputs: executable.run_with_hook(inputs, note)):
        ours = operands()
        theirs = [x.clone() for x in ours]
        torch.testing.assert_close([*run(*ours), *ours], [layer(*theirs), *theirs])
    assert backend.capabilities.device.type == "cpu"
    assert (executable.kernels > 0, executable.is_reference) == (name == "cpu", name == "aten")
    assert len(executable.list_kernels()) == executable.kernels
    assert len(launched) == executable.launches
    assert {kernel.name for kernel in launched} <= {x.name for x in executable.list_kernels()}


class OneKernel(Executable):
    kernels = launches = 1

    def __init__(self, run, runs):
        self._run, self._runs = run, runs

    def __call__(self, *inputs):
        self._runs.append(self)
        return self._run(*inputs)

    def list_kernels(self):
        return [KernelInfo("whole_graph", self, None)]

    def run_with_hook(self, inputs, hook):
        with hook(*self.list_kernels()):
            return self(*inputs)


class OtherBackend(Backend):
    """It stands for another device's backend, which builds each graph into one kernel."""

    capabilities = CAPABILITIES

    def __init__(self):
        self.threads, self.runs = [], []

    def build(self, graph, options):
        def job():
            self.threads.append(threading.current_thread())
            return Evaluator(graph)

        return OneKernel((yield job), self.runs)


@pytest.fixture
def other(monkeypatch):
    backend = OtherBackend()
    monkeypatch.setattr(api, "_backend", lambda options: (backend, id(backend)))
    return backend


def wave(x):
    return (x * 2).sin()


def test_another_backend_replays_trains_and_is_explained(other):
    compiled = firstlight.compile(wave, fullgraph=True)
    with counting() as counts:
        for rows in (3, 3, 4, 5):
            x = torch.randn(rows, 2, requires_grad=True)
            ours, eager = [(y := f(x), torch.autograd.grad(y.sum(), x)) for f in (compiled, wave)]
            torch.testing.assert_close(ours, eager)
    assert len(other.runs) == counts.replays == 4 and len(set(other.runs)) == 4
    assert counts.kernels_built == counts.kernels_loaded == counts.eager_calls == 0
    graph = firstlight.explain(compiled).graphs[-1]
    assert (graph.kernels, [x.name for x in graph.kernel_list]) == (2, ["whole_graph"] * 2)


def test_another_backend_builds_in_the_background(other):
    compiled = firstlight.compile(wave, background=True)
    compiled(torch.randn(3, 4))
    firstlight.wait()
    assert [thread.name for thread in other.threads] == ["firstlight build"]
    assert_replays(compiled, wave)
    assert len(other.runs) == 3


def test_another_backends_kernels_show_in_torchs_profiler(other):
    compiled = firstlight.compile(wave)
    assert_replays(compiled, wave)
    with torch.profiler.profile() as profiler:
        compiled(torch.randn(3, 4))
    assert "firstlight::whole_graph" in {event.name for event in profiler.events()}
