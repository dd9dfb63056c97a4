"""Seeded autograd graphs with many results, used in random ways, with a log of every hook."""

import contextlib
import os
import random

import pytest
import torch
from side_by_side import compare, failure_of, leaf
from torch.autograd.graph import saved_tensors_hooks

SEEDS = range(int(os.environ.get("GRAPH_SEEDS", "40")))


class Logged(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, log):
        ctx.log = log
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        ctx.log.append("function")
        return 2 * gradient * ctx.saved_tensors[0], None


OPS = [
    lambda a, b, log: a + b,
    lambda a, b, log: a * b,
    lambda a, b, log: a @ b.t() / 3,
    lambda a, b, log: a.tanh(),
    lambda a, b, log: a.sin(),
    lambda a, b, log: a.t(),
    lambda a, b, log: a[None][0],
    lambda a, b, log: a * b.detach(),
    lambda a, b, log: (a * 2).sigmoid_(),
    lambda a, b, log: torch.cat([a, b]).chunk(2)[1].cos(),
    lambda a, b, log: Logged.apply(a, log),
]


def program(rng, inputs):
    steps = [
        (rng.choice(OPS), rng.randrange(max(0, n - 4), n), rng.randrange(n))
        for n in range(inputs, inputs + rng.randint(3, 14))
    ]
    shown = sorted({*rng.sample(range(len(steps)), rng.randint(0, 3)), len(steps) - 1})

    def run(tensors, log):
        values = list(tensors)
        for op, a, b in steps:
            values.append(op(values[a], values[b], log))
        return [values[inputs + i] for i in shown]

    return run


def use(rng, outputs, leaves, tensors, log):
    """A few backwards, each from some results to some leaves, with changes between them."""
    for _ in range(rng.randint(1, 3)):
        if rng.random() < 0.3:
            victim = rng.choice([*tensors, *outputs])
            (victim.data if rng.random() < 0.5 else victim.detach()).mul_(0.5)
        loss = sum(x.sum() for x in rng.sample(outputs, rng.randint(1, len(outputs))))
        wanted = rng.sample(leaves, rng.randint(1, 3)) if rng.random() < 0.6 else None
        creates = rng.random() < 0.15
        start, keeps = len(log), creates or rng.random() < 0.5
        failure = failure_of(loss.backward, None, keeps, creates, wanted)
        if failure is not None:  # how far a failing backward gets is not defined
            log[start:] = ["failed"]
            return
        log.append([x.grad if x.grad is None else x.grad.detach().clone() for x in leaves])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.falls_back("EAGER_BACKWARD")
@pytest.mark.parametrize("seed", SEEDS)
def test_random_graphs(seed):
    def setup(compile):
        rng = random.Random(seed)
        f, is_hooked = compile(program(rng, 5)), rng.random() < 0.2

        def step():
            leaves, log = [leaf(3, 3, dtype=torch.float64) for _ in range(5)], []
            tensors = [x * 1 if rng.random() < 0.3 else x for x in leaves]
            hooks = saved_tensors_hooks(lambda t: t.detach().clone(), torch.Tensor.detach)
            with hooks if is_hooked else contextlib.nullcontext():
                outputs = f(tensors, log)
            for number, tensor in enumerate((*leaves, *tensors, *outputs)):
                tensor.register_hook(lambda _, number=number: log.append(number))
            use(rng, outputs, leaves, tensors, log)
            return log

        return step

    compare(setup, calls=8, kernels=0)
