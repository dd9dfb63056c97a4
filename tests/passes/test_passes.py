"""What each pass does to a graph, and what it must leave alone."""

import itertools
import random

import pytest
import torch
from helpers import record, trace

from firstlight.diagnostics import CheckFailedError
from firstlight.ir.evaluator import Evaluator
from firstlight.ir.graph import Graph, Node
from firstlight.ir.op import INPUT, VIEW
from firstlight.ir.printer import format_graph
from firstlight.ir.types import TensorType
from firstlight.ir.verifier import MalformedGraphError, verify
from firstlight.passes.min_cut import SINK, SOURCE, Network


def names(graph):
    return [node.op.base_name for node in graph.nodes]


def test_equal_expressions_are_computed_once():
    assert names(trace(lambda x: x.sin() * x.sin(), torch.randn(3))) == ["sin", "mul"]


def test_scalars_that_are_only_equal_stay_apart():
    def program(x):
        return x * 0.0, x * -0.0, x * 1, x * 1.0, x * True

    assert names(trace(program, torch.ones(3, dtype=torch.bool))).count("mul") == 5


def test_dead_code_goes_but_random_ops_and_checks_stay():
    def program(x, rows):
        x.exp(), torch.rand(3), torch.rand(3), x[rows]
        return x.neg()

    graph = trace(program, torch.randn(3), torch.tensor([1]))
    assert names(graph) == ["rand", "rand", "index", "neg"]


def test_what_depends_on_no_input_is_folded():
    def program(x):
        mask = torch.arange(4).cumsum(0) > 2
        return x * mask if mask.any() else x

    assert names(trace(program, torch.randn(4))) == ["constant", "mul"]


def test_a_failed_check_comes_before_any_write():
    def program(x):
        x.add_(1)
        return x * 2 if x.sum() > 0 else x * 3

    run, x = Evaluator(trace(program, torch.ones(3))), torch.full((3,), -5.0)
    with pytest.raises(CheckFailedError):
        run(x)
    assert x.tolist() == [-5, -5, -5]


def views_and_writes(seed):
    def program(*tensors):
        choose, pool = random.Random(seed), list(tensors)
        for _ in range(14):
            x, y = choose.choice(pool), choose.choice(pool)
            dim, at = choose.randrange(2), choose.randrange(len(x))
            y = y.sum() if x.shape != y.shape else y.clone()
            step = choose.choice(
                [
                    lambda x, y, dim, at: x.t(),
                    lambda x, y, dim, at: x[at:],
                    lambda x, y, dim, at: x[:, ::2],
                    lambda x, y, dim, at: x.diagonal()[None],
                    lambda x, y, dim, at: x.reshape(1, -1),
                    lambda x, y, dim, at: x.flip(dim) - y,
                    lambda x, y, dim, at: x.add_(y),
                    lambda x, y, dim, at: x.copy_(y),
                    lambda x, y, dim, at: x.cumsum_(dim),
                    lambda x, y, dim, at: x[at].fill_(at)[None],
                ]
            )
            pool.append(step(x, y, dim, at))
        return [x.clone() for x in pool]

    return program


@pytest.mark.parametrize("seed", range(60))
def test_functionalization_keeps_values_and_writes(seed):
    def inputs(values):
        return values[0].clone(), values[1].clone().t()[1:]

    program, values = views_and_writes(seed), torch.randint(9, (2, 4, 4))
    graph = trace(program, *inputs(torch.randint(9, (2, 4, 4))))
    ours, theirs = inputs(values), inputs(values)
    assert all(map(torch.equal, [*Evaluator(graph)(*ours), *ours], [*program(*theirs), *theirs]))


def test_a_graph_prints_as_python():
    text = format_graph(record(lambda x: x.t().sum(0), torch.randn(2, 3)))
    compile(text, "<graph>", "exec")
    assert '"float32[3, 2] strides [1, 3]" = view(in0)' in text


def test_the_verifier_finds_faults():
    x = Node(INPUT, (), TensorType(torch.float32, (3,)))
    too_long = Node(VIEW, (x,), TensorType(torch.float32, (4,)))
    with pytest.raises(MalformedGraphError, match="leaves its base"):
        verify(Graph([x], [too_long]), functional=False)
    with pytest.raises(MalformedGraphError, match="not defined yet"):
        verify(Graph([], [too_long]), functional=False)
    with pytest.raises(MalformedGraphError, match="owns no memory"):
        verify(Graph([x], [], [x]), functional=True)


@pytest.mark.parametrize("seed", range(40))
def test_the_cut_is_minimal(seed):
    choose, size = random.Random(seed), 8
    arcs = [(*choose.sample(range(size), 2), choose.randrange(9)) for _ in range(22)]
    network = Network(size)
    for arc in arcs:
        network.connect(*arc)

    def cost(side):
        return sum(capacity for tail, head, capacity in arcs if side[head] and not side[tail])

    found = network.sink_side()
    assert (found[SOURCE], found[SINK]) == (False, True)
    sides = itertools.product((False, True), repeat=size - 2)
    assert cost(found) == min(cost((False, True, *side)) for side in sides)
