"""Every pass visits each node a bounded number of times, and none recurses."""

import pytest
import torch
from helpers import count_work, record

import firstlight
from firstlight.backends.cpu.capabilities import CAPABILITIES
from firstlight.capture.capture import Options, capture
from firstlight.ir.evaluator import Evaluator
from firstlight.ir.printer import format_graph
from firstlight.ir.verifier import verify
from firstlight.passes.functionalize import functionalize
from firstlight.passes.partition import partition
from firstlight.pipeline import SIMPLIFICATIONS


def diamonds(count):
    def program(a):
        for _ in range(count):
            a = torch.cos(a) + torch.sin(a)
        return a

    return program


def chain(count):
    def program(a):
        for i in range(count):
            a = a * (1 + i / 1e6)
        return a

    return program


def writes(count):
    def program(a):
        a = a.clone()
        for i in range(count):
            a[i % 7].add_(a[(i + 1) % 7].sin())
        return a

    return program


def layers(count):
    def program(a):
        for _ in range(count):
            a = a + (torch.layer_norm(a, (7,)) @ a).tanh().softmax(1)
        return a

    return program


PROGRAMS = [diamonds, chain, writes, layers]
ON_FUNCTIONAL_GRAPHS = {
    **{run.__name__: run for run in SIMPLIFICATIONS},
    "verify": lambda graph: verify(graph, functional=True),
    "print": format_graph,
    "evaluate": lambda graph: Evaluator(graph)(torch.ones(7, 7)),
}


def assert_linear(work_at):
    assert work_at(100) <= 11 * work_at(10)


@pytest.mark.parametrize("program", PROGRAMS)
def test_functionalize(program):
    def work_at(size):
        graph = record(program(size), torch.randn(7, 7))
        return count_work(lambda: functionalize(graph))

    assert_linear(work_at)


@pytest.mark.parametrize("name", ON_FUNCTIONAL_GRAPHS)
@pytest.mark.parametrize("program", PROGRAMS)
def test_pass(program, name):
    def work_at(size):
        graph = functionalize(record(program(size), torch.randn(7, 7)))
        return count_work(lambda: ON_FUNCTIONAL_GRAPHS[name](graph))

    assert_linear(work_at)


@pytest.mark.parametrize("budget", [1.0, 0.5])
@pytest.mark.parametrize("program", PROGRAMS)
def test_partition(program, budget):
    def work_at(size):
        x = torch.randn(7, 7, requires_grad=True)
        recording = capture(program(size), (x,), {}, Options()).recording
        backwards = [segment.backward for segment in recording.output_plan.segments]
        return count_work(lambda: partition(recording.graph, backwards, (), budget, CAPABILITIES))

    assert work_at(100) <= 13 * work_at(10)


@pytest.mark.parametrize("shows_all", [False, True])
def test_the_dry_backward_and_the_plan(shows_all):
    def work_at(size):
        def program(a):
            states = [a := layers(1)(a).view(7, 7) for _ in range(size)]
            return states if shows_all else states[-1]

        x = torch.randn(7, 7, requires_grad=True)
        work = count_work(lambda: capture(program, (x,), {}, Options()))
        assert capture(program, (x,), {}, Options()).recording.output_plan.segments
        return work

    assert_linear(work_at)


def test_a_chain_of_fifty_thousand_ops():
    program = chain(50_000)
    compiled = firstlight.compile(program, fullgraph=True, backend="aten")
    compiled(torch.randn(3))
    x = torch.randn(3)
    assert torch.equal(compiled(x), program(x))
    assert [(g.ops, g.replays) for g in firstlight.explain(compiled).graphs] == [(50_000, 1)]
