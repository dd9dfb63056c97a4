"""A backward for some leaves checks and frees only what its own path has saved."""

import pytest
import torch
from side_by_side import as_in_eager, compare, failure_of, leaf
from torch import nn
from torch.autograd import grad
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint


def network(width):
    return nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Tanh(), nn.Linear(16, width))


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_networks_take_their_steps_in_turn(is_checkpointed):
    def setup(compile):
        generator, critic = network(8), network(1)

        def score(z):
            fake = (
                checkpoint(generator, z, use_reentrant=False) if is_checkpointed else generator(z)
            )
            return critic(fake)

        f = compile(score)

        def step():
            scores = f(torch.randn(4, 8))
            for net, sign in ((generator, -1), (critic, 1)):
                net.zero_grad()
                loss = (sign * scores).sigmoid().mean()
                loss.backward(inputs=list(net.parameters()), retain_graph=net is generator)
                torch.optim.SGD(net.parameters(), 0.5).step()
            return [*generator.parameters(), *critic.parameters()]

        return step

    compare(setup, kernels=6)


@pytest.mark.parametrize("spoiled", range(3))
@pytest.mark.parametrize("wanted", range(3))
def test_a_change_fails_only_the_paths_that_saved_the_tensor(spoiled, wanted):
    def setup(compile):
        f = compile(lambda a, b, c: (a.sin() + (b.cos() * c).tanh()).sum())

        def step():
            leaves = [leaf() for _ in range(3)]
            out = f(*leaves)
            leaves[spoiled].detach().add_(1)
            return failure_of(grad, out, leaves[wanted])

        return step

    compare(setup)


@pytest.mark.parametrize("order", ["ab", "aa", "bc", "dd", "abd", "dab", "cba"])
def test_paths_that_do_not_meet_are_freed_apart(order):
    def setup(compile):
        f = compile(lambda a, b, c, d: (a.exp() + (b * c).tanh() + d).sum())

        def step():
            leaves = {name: leaf() for name in "abcd"}
            out = f(**leaves)
            return [failure_of(grad, out, leaves[name]) for name in order]

        return step

    compare(setup, kernels=4)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_path_around_a_node_that_always_fails(dynamic):
    def setup(compile):
        f, sizes = compile(lambda a, b: (a.exp().mul_(2) + b.sin()).sum()), iter([5, 5, 7])

        def step():
            a, b = leaf(size := next(sizes) if dynamic else 5), leaf(size)
            out = f(a, b)
            return grad(out, b, retain_graph=True), failure_of(grad, out, a)

        return step

    compare(setup, kernels=4, dynamic=dynamic)


@as_in_eager(kernels=6)
def test_only_the_wanted_path_is_unpacked(compile):
    f = compile(lambda a, b: (a.sin() + b.exp()).sum())

    def step():
        a, b, unpacked = leaf(), leaf(), []
        with saved_tensors_hooks(torch.clone, lambda t: unpacked.append(t) or t):
            out = f(a, b)
        return grad(out, b), unpacked[:], grad(out, a), unpacked

    return step


@pytest.mark.falls_back("EAGER_BACKWARD")
@as_in_eager
def test_a_second_gradient_on_a_path_that_has_not_changed(compile):
    f = compile(lambda a, b: (a.sin() + b.sin()).sum())

    def step():
        a, b = leaf(), leaf()
        out = f(a, b)
        b.detach().add_(1)
        (slope,) = grad(out, a, create_graph=True)
        return slope, grad(slope.sum(), a)

    return step
