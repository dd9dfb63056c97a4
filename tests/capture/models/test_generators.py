"""A generator is an input: each call may bring another, and leaves it as eager does."""

import contextlib
import threading
import types

import pytest
import torch
from public import counting, running_kernels
from side_by_side import assert_same, leaf, observed
from torch.utils.checkpoint import checkpoint

import firstlight

WARM_UP, CALLS = 6, 10


def new(seed):
    return torch.Generator().manual_seed(seed)


@contextlib.contextmanager
def another_thread():
    stop = threading.Event()
    thread = threading.Thread(target=stop.wait)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def check(function, step, most=2, **options):
    """`step(function, i)` makes a call. Late ones must replay, and all must agree with eager."""

    def run(function, calls):
        torch.manual_seed(calls.start)
        return [observed([step(function, i), torch.get_rng_state()]) for i in calls]

    early, late = range(WARM_UP), range(WARM_UP, CALLS)
    compiled = firstlight.compile(function, **{"fullgraph": True} | options)
    with counting() as first:
        actual = run(compiled, early)
    with counting() as then, running_kernels(len(late), "backend" not in options):
        actual += run(compiled, late)
    assert_same(actual, run(function, early) + run(function, late))
    assert first.captures <= most and then.captures == 0
    assert then.eager_calls == 0 or not options.get("fullgraph", True)


def noisy(x, generator):
    keep = torch.empty_like(x).bernoulli_(0.5, generator=generator)
    return (x * keep + torch.randn(x.shape, generator=generator)).tanh() + torch.rand(x.shape)


def train(function, i):
    x, generator = leaf(5), new(i)
    y = function(x, generator)
    y.square().sum().backward()
    return y, x.grad, generator.get_state()


@pytest.mark.parametrize("options", [{}, {"memory_budget": 0.0}, {"backend": "aten"}])
@pytest.mark.parametrize("threads", [contextlib.nullcontext, another_thread])
def test_a_new_generator_for_each_training_step(options, threads):
    with threads():
        check(noisy, train, most=1, **options)


def test_sizes_vary_too():
    def step(function, i):
        generator = new(i)
        return function(torch.randn(i + 2), generator), generator.get_state()

    check(noisy, step)


def test_a_list_of_generators():
    def function(x, generators):
        return x + torch.cat([torch.randn(1, 3, generator=g) for g in generators])

    def step(function, i):
        generators = [new(i), new(i + 100)]
        return function(torch.randn(2, 3), generators), [g.get_state() for g in generators]

    check(function, step, most=1)


def test_generators_may_alias_each_other_and_the_default():
    def function(x, a, b):
        return x * torch.rand(3, generator=a) + torch.rand(3) - torch.rand(3, generator=b)

    def step(function, i):
        a, b, default = new(i), new(i + 1), torch.default_generator
        pair = [(a, b), (a, a), (default, b), (a, default), (default, default)][i % 5]
        return function(torch.randn(3), *pair), a.get_state(), b.get_state()

    check(function, step, most=4)


@pytest.mark.parametrize("threads", [contextlib.nullcontext, another_thread])
def test_a_generator_that_the_call_makes_and_returns(threads):
    def function(x, seed):
        generator = torch.Generator(device=x.device)
        unseeded = torch.rand(3, generator=generator)
        generator.manual_seed(seed + 1)
        return x * unseeded + torch.randn(3, generator=generator), generator

    def step(function, i):
        y, generator = function(torch.randn(3), (-7, 2**63 + 5, 3)[i % 3] + i)
        return y, generator.initial_seed(), torch.rand(2, generator=generator)

    with threads():
        check(function, step)


@pytest.mark.parametrize("threads", [contextlib.nullcontext, another_thread])
def test_a_failed_check_gives_back_the_numbers_and_the_seeding(threads):
    def function(x, owner, seed):
        y = x + torch.rand(3, generator=owner.generator)
        if x.sum() > 0:
            y = y * torch.rand(3, generator=owner.generator.manual_seed(seed))
        return y.sin() + torch.rand(3, generator=owner.generator) if x[0] > 0 else y

    def step(function, i):
        owner = types.SimpleNamespace(generator=new(i))
        y = function(torch.rand(3) * (-1) ** i, owner, 50 + i)
        return y, owner.generator.get_state()

    with threads():
        check(function, step, most=4)


def test_a_bad_seed_raises_as_in_eager():
    compiled = firstlight.compile(lambda seed: torch.rand(2, generator=new(seed)) + 1)
    for seed in range(3):
        torch.testing.assert_close(compiled(seed), torch.rand(2, generator=new(seed)) + 1)
    with pytest.raises((RuntimeError, ValueError), match="Overflow"):
        compiled(2**70)


class NoisyGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, generator):
        ctx.generator = generator
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient + torch.randn(gradient.shape, generator=ctx.generator), None


def test_a_backward_uses_this_calls_generator():
    check(lambda x, g: NoisyGradient.apply(noisy(x, g), g).sin(), train, most=1)


@pytest.mark.filterwarnings("ignore::firstlight.FallbackWarning")
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_draws_again_as_in_eager(use_reentrant):
    def function(x, generator):
        y = checkpoint(noisy, noisy(x, generator), generator, use_reentrant=use_reentrant)
        return noisy(y, generator)

    check(function, train, most=6, fullgraph=False)


def test_inside_the_callers_checkpoint():
    def step(function, i):
        return train(lambda *args: checkpoint(function, *args, use_reentrant=False), i)

    check(noisy, step)
