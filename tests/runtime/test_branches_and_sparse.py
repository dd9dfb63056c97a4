"""Branches, random layers and ops with unusual backwards each cost at most one graph break."""

import copy
import itertools
import random
import re
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from graph_breaks import break_reasons, pause
from public import counting, running_kernels
from side_by_side import assert_same, compare, leaf, observed
from torch import nn

import firstlight

pytestmark = pytest.mark.filterwarnings("ignore::firstlight.FallbackWarning")


class Model(nn.Module):
    def __init__(self, forward, **members):
        super().__init__()
        self.run = forward
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.run(self, x)


def train(model, batch, warm_up, kernels=2):
    """Trains beside eager. Returns the counts of the warm-up, after which all must replay."""
    twin, compiled = copy.deepcopy(model), firstlight.compile(model)

    def step(number):
        seen = []
        for module, run in ((model, compiled), (twin, twin)):
            for seed in (torch.manual_seed, random.seed, np.random.seed):
                seed(number)
            module.zero_grad()
            out = run(batch(number))
            out.mean().backward()
            gradients = [p.grad for p in module.parameters()]
            seen.append(observed([out, gradients, torch.rand(1), random.random()]))
        assert_same(*seen)

    with counting() as warming:
        for number in range(warm_up):
            step(number)
    with counting() as settled, running_kernels(kernels):
        step(warm_up)
    assert settled.captures == 0
    return compiled, warming


def test_a_two_way_branch_has_two_captures_for_each_kind_of_input():
    def attend(x, mask):
        return x.softmax(-1) if mask.all() else x.softmax(-1) * mask.sum()

    compiled = firstlight.compile(attend)
    masks = torch.tensor([True, True]), torch.tensor([True, False])
    with counting() as counts, running_kernels(8):
        for _, rank, mask in itertools.product(range(2), range(1, 5), masks):
            x = torch.randn((3,) * rank)
            torch.testing.assert_close(compiled(x, mask), attend(x, mask))
    assert (counts.captures, break_reasons(compiled)) == (8, set())


def by_torch(model, x):
    for layer in model.layers:
        if torch.rand([]) > 0.3:
            x = x + layer(x).tanh()
    return x


def by_index(model, x):
    for index in range(len(model.layers)):
        if random.random() > model.rates[index]:
            x = x + model.layers[index](x).tanh() / (1 - model.rates[index])
    return x


def by_numpy(model, x):
    states = {}
    for index, layer in enumerate(model.layers):
        if np.random.uniform(0, 1) > 0.3:
            states[index] = x = x + layer(x).tanh()
    return x


@pytest.mark.parametrize(
    ("forward", "reason"),
    [(by_torch, "DATA_DEPENDENT"), (by_index, "OPAQUE_CALL"), (by_numpy, "OPAQUE_CALL")],
)
def test_the_layers_of_layerdrop_share_their_regions(forward, reason):
    layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(20))
    model = Model(forward, layers=layers, rates=[0.2 + i / 100 for i in range(20)])
    compiled, counts = train(model, lambda step: torch.randn(3 + step, 4), 14, kernels=16)
    assert counts.captures <= 12
    assert break_reasons(compiled) == {reason}


def test_a_store_at_a_loops_index_is_seen_by_later_reads():
    def fn(keys):
        table, seen = {0: "old"}, []
        for key in keys:
            pause()
            table[key] = "new"
            seen.append(table[0] if key % 2 == 0 else None)
        return table, seen

    compiled = firstlight.compile(fn)
    for keys in ([1, 3, 2, 4], [5, 2, 4, 0, 6], [7, 0, 2]):
        assert compiled(keys) == fn(keys)


SPARSE = {
    "embedding": lambda model, i: F.embedding(i, model.table, sparse=True).sum(1),
    "bag": lambda model, i: F.embedding_bag(i, model.table, sparse=True),
    "gather": lambda model, i: model.table.gather(0, i, sparse_grad=True),
}


@pytest.mark.parametrize("name", SPARSE)
def test_a_sparse_gradient_leaves_the_rest_compiled(name):
    model = Model(
        lambda model, i: model.tower(SPARSE[name](model, i)),
        table=nn.Parameter(torch.randn(9, 4)),
        tower=nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 1)),
    )
    compiled, _ = train(model, lambda step: torch.randint(9, (5, 4)), 3)
    assert model.table.grad.is_sparse
    assert break_reasons(compiled) == {"AUTOGRAD"}


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_sparse_tables_of_many_sizes_share_their_captures(kind):
    model = Model(
        lambda model, i: model.tower(torch.stack([table(i).sin() for table in model.tables])),
        tables=nn.ModuleList(kind(9 + extra, 4, sparse=True) for extra in range(26)),
        tower=nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 1)),
    )
    compiled, warming = train(model, lambda step: torch.randint(9, (5, 4)), 3, kernels=2 * 26)
    assert break_reasons(compiled) == {"AUTOGRAD"} and warming.captures <= 10


UNUSED_RESULTS = {
    "var_mean": lambda x: torch.var_mean(x.sin(), -1),
    "qr": lambda x: torch.linalg.qr(x.sin() + 3 * torch.eye(4)),
    "foreach": lambda x: torch._foreach_mul([x.sin(), x.cos()], 2.0),
}


@pytest.mark.parametrize("name", UNUSED_RESULTS)
def test_a_result_without_a_gradient_keeps_the_backward_compiled(name):
    def setup(compile):
        fn = compile(UNUSED_RESULTS[name])
        return lambda: torch.autograd.grad(fn(x := leaf(4, 4))[0].sum(), x)

    compare(setup, kernels=4)


def test_an_operand_that_only_an_unused_result_depends_on_gets_no_gradient():
    def setup(compile):
        fn = compile(lambda a, b: torch._foreach_mul([a.sin(), b.sin()], 2.0))
        return lambda: torch.autograd.grad(
            fn(a := leaf(), b := leaf())[0].sum(), (a, b), allow_unused=True
        )

    compare(setup, kernels=2)


@pytest.mark.falls_back("EAGER_BACKWARD")
def test_an_unused_result_with_an_infinite_derivative_adds_no_nan():
    def setup(compile):
        fn = compile(lambda x: torch.linalg.eigh(x * 2))

        def step():
            x = torch.eye(3, requires_grad=True)
            return torch.autograd.grad(fn(x)[0].sum(), x)

        return step

    compare(setup)


def test_an_unused_state_does_not_run_the_forward_again():
    rnn = nn.LSTM(4, 4, 2)
    compiled = firstlight.compile(lambda x: rnn(x.sin()))
    for _ in range(3):
        compiled(leaf(5, 2, 4))[0].sum().backward()
    with running_kernels(2):
        loss = compiled(leaf(5, 2, 4))[0].sum()
        with torch.profiler.profile() as profile:
            loss.backward()
    assert "aten::lstm" not in {event.name for event in profile.events()}


def test_threads_that_meet_one_obstacle_learn_one_break():
    count = 3
    barrier, calls = threading.Barrier(count), itertools.count()

    class Late:
        @property
        def value(self):  # The refusal comes midway through an instruction, so the capture is lost.
            if next(calls) < count:
                barrier.wait(60)
            return 2.0

    def inner(x):
        return x.sin() * Late().value

    compiled = firstlight.compile(lambda x: inner(x.cos()).exp())
    threads = [threading.Thread(target=compiled, args=(torch.ones(3),)) for _ in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    compiled(torch.ones(3))
    with running_kernels(2):
        torch.testing.assert_close(compiled(x := torch.randn(3)), inner(x.cos()).exp())
    assert re.search(r"kernel0\[[a-z,]*sin", str(firstlight.explain(compiled)))
