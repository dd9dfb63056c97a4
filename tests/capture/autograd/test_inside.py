"""Autograd used inside the compiled call: custom Functions, hooks, checkpoints and backwards."""

import pytest
import torch
import torch.nn.functional as F
from side_by_side import as_in_eager, failure_of, leaf, training_step
from torch import nn
from torch.autograd import Function, grad
from torch.utils.checkpoint import checkpoint


class Scaled(Function):
    @staticmethod
    def forward(ctx, x, scale, w):
        result = (x * w).exp()
        ctx.save_for_backward(x, w, result)
        ctx.scale, ctx.sign = scale, x.sign()
        count = (x > 0).sum()
        ctx.mark_non_differentiable(count)
        return result, count, "label"

    @staticmethod
    def backward(ctx, g, _count, _label):
        x, w, result = ctx.saved_tensors
        by_w = g * x * result if ctx.needs_input_grad[2] else None
        return g * w * result * ctx.scale + ctx.sign, None, by_w


class Reversed(Function):
    @staticmethod
    def forward(x, strength=2.0):
        return x.view_as(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.strength = inputs[1]

    @staticmethod
    def backward(ctx, g):
        return -ctx.strength * g, None


@as_in_eager
def test_a_custom_function_keeps_its_own_backward(compile):
    def model(x, w):
        y, count, label = Scaled.apply(x.sin(), 3.0, w)
        return y.cos().sum(), count, label

    f = compile(model)

    def step():
        x, w = leaf(), leaf()
        loss, count, label = f(x, w)
        return loss, count, label, grad(loss, (x, w))

    return step


@as_in_eager
def test_a_custom_function_that_returns_a_view(compile):
    f = compile(lambda x: (Reversed.apply(x.exp()), Reversed.apply(x).sin()))

    def step():
        x = leaf()
        first, second = f(x)
        return first, type(first.grad_fn).__name__, grad((first * second).sum(), x)

    return step


@pytest.mark.falls_back("EAGER_BACKWARD")
@as_in_eager
def test_double_backward_through_a_custom_function(compile):
    f = compile(lambda x, w: Scaled.apply(x.sin(), 3.0, w)[0].cos().sum())

    def step():
        x, w = leaf(), leaf()
        (slope,) = grad(f(x, w), x, create_graph=True)
        return grad(slope.sum(), (x, w))

    return step


@as_in_eager
def test_a_custom_function_may_see_none(compile):
    seen = []

    class Pair(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.set_materialize_grads(False)
            return x * 2, x * 3

        @staticmethod
        def backward(ctx, first, second):
            seen.append(second)
            return first

    f = compile(lambda x: Pair.apply(x)[0].sin())

    def step():
        x = leaf()
        return grad(f(x).sum(), x), seen

    return step


@as_in_eager
def test_hooks_and_retained_gradients_inside(compile):
    kept, received = {}, []

    def model(x):
        hidden = x.sin()
        hidden.register_hook(lambda g: received.append(g) or g * hidden.detach())
        kept["squared"] = hidden * hidden
        kept["squared"].retain_grad()
        return kept["squared"].cos().sum()

    f = compile(model)

    def step():
        x = leaf()
        f(x).backward()
        return x.grad, kept["squared"].grad, received

    return step


@as_in_eager
def test_module_backward_hooks(compile):
    net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))
    net[1].register_full_backward_hook(lambda module, into, out: (into[0] * out[0].sum(),))
    net[2].register_full_backward_pre_hook(lambda module, out: (out[0] + 1,))
    net.register_full_backward_hook(lambda module, into, out: (-into[0],))
    return training_step(compile(net), net, 3, 4)


def block():
    return nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Dropout(0.3), nn.Linear(8, 4))


@as_in_eager
def test_checkpoints_inside(compile):
    blocks = nn.ModuleList([block(), block()])

    def model(x):
        for layer in blocks:
            x = x + checkpoint(layer, x, use_reentrant=False)
        return x

    return training_step(compile(model), blocks, 3, 4)


@as_in_eager(refusal="AUTOGRAD")
def test_a_checkpoint_whose_effects_repeat(compile):
    net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh())
    return training_step(compile(lambda x: checkpoint(net, x, use_reentrant=False)), net, 3, 4)


@as_in_eager
def test_a_checkpoint_around(compile):
    net = block()
    f = compile(net)

    def model(x):
        for _ in range(2):
            x = checkpoint(f, x, use_reentrant=False).sin()
        return x

    return training_step(model, net, 3, 4)


@as_in_eager
def test_a_checkpoint_around_with_a_partial_backward(compile):
    net = block()
    f = compile(net)

    def step():
        x = leaf(3, 4)
        return grad(checkpoint(f, x, use_reentrant=False).sum(), x)

    return step


@as_in_eager
def test_a_reentrant_checkpoint_around(compile):
    net = block()
    f = compile(net)
    return training_step(lambda x: checkpoint(f, x, use_reentrant=True), net, 3, 4)


@as_in_eager
def test_forces_from_an_energy(compile):
    net = nn.Sequential(nn.Linear(3, 8), nn.SiLU(), nn.Linear(8, 1))

    def forces(positions):
        positions.requires_grad_(True)
        energy = net(positions).sum()
        return energy, -grad(energy, positions, create_graph=True)[0]

    f = compile(forces)

    def step():
        net.zero_grad()
        positions = torch.randn(5, 3)
        energy, force = f(positions)
        (energy.square() + force.square().sum()).backward()
        return energy, force, positions.grad, [p.grad for p in net.parameters()]

    return step


@as_in_eager
def test_a_gradient_penalty(compile):
    critic = nn.Sequential(nn.Linear(4, 6), nn.LeakyReLU(), nn.Linear(6, 1))

    def penalty(real, fake):
        mix = torch.lerp(real, fake, torch.rand(len(real), 1)).requires_grad_()
        score = critic(mix)
        (slope,) = grad(score, mix, torch.ones_like(score), create_graph=True)
        return (slope.norm(dim=1) - 1).square().mean()

    f = compile(penalty)

    def step():
        loss = f(torch.randn(3, 4), torch.randn(3, 4))
        return loss, grad(loss, list(critic.parameters()), allow_unused=True)

    return step


@as_in_eager(calls=4)
def test_a_step_that_calls_backward_and_accumulates(compile):
    net = block()

    def train(x):
        loss = F.mse_loss(net(x), x)
        loss.backward()
        return loss

    f = compile(train)

    def step():
        loss = f(torch.randn(3, 4))
        return loss, [p.grad for p in net.parameters()], failure_of(loss.backward)

    return step


@as_in_eager(calls=5)
def test_a_whole_step_with_its_update(compile):
    net = block()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)

    def train(x):
        optimizer.zero_grad()
        loss = F.mse_loss(net(x), x)
        loss.backward()
        nn.utils.clip_grad_norm_(net.parameters(), 0.5)
        optimizer.step()
        return loss.detach()

    f = compile(train)
    return lambda: (f(torch.randn(3, 4)), [(p, p.grad, p._version) for p in net.parameters()])


@as_in_eager(refusal="AUTOGRAD")
def test_a_backward_that_leaves_the_call(compile):
    f = compile(lambda hidden: hidden.sin().sum().backward())

    def step():
        x = leaf()
        f(x.exp())
        return x.grad

    return step
