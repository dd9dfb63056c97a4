"""Tensors that change between a forward and its backward in ways that no version counter shows."""

import pytest
import torch
import torch.nn.functional as F
from side_by_side import as_in_eager, compare, failure_of, leaf
from torch import nn
from torch.autograd import grad

pytestmark = pytest.mark.filterwarnings("ignore::firstlight.FallbackWarning")


def network():
    convolution = nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.ReLU(), nn.Flatten())
    return nn.Sequential(convolution, nn.Linear(16, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 2))


def clip(net, x, out):
    for weight in net.parameters():
        weight.data.clamp_(-0.05, 0.05)


def fused_step(net, x, out):
    for weight in net.parameters():
        weight.grad = torch.randn_like(weight)
    torch.optim.SGD(net.parameters(), 0.1, fused=True).step()


def rebind(net, x, out):
    for weight in net.parameters():
        weight.data = torch.randn_like(weight)


CHANGES = {
    "clipped weights": clip,
    "a fused optimizer": fused_step,
    "rebound weights": rebind,
    "a refilled batch": lambda net, x, out: x.detach().numpy().fill(0.5),
    "a written result": lambda net, x, out: out.data.mul_(0.5),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_backward_sees_just_the_changes_that_eagers_sees(change):
    def setup(compile):
        net = network()
        f = compile(lambda x: net(x.sin() * 2).tanh())

        def step():
            out = f(x := leaf(3, 2, 6))
            CHANGES[change](net, x, out)
            return grad(out.sum(), (x, *net.parameters()))

        return step

    compare(setup, kernels=4)


@pytest.mark.falls_back("EAGER_BACKWARD")
@pytest.mark.parametrize("change", CHANGES)
def test_a_second_gradient_does_too(change):
    def setup(compile):
        net = network().double()
        f = compile(lambda x: net(x + 1).tanh())

        def step():
            out = f(x := leaf(3, 2, 6, dtype=torch.float64))
            CHANGES[change](net, x, out)
            (slope,) = grad(out.sum(), x, create_graph=True)
            return slope, grad(slope.square().sum(), (x, net[1].weight))

        return step

    compare(setup)


REPLACEMENTS = {
    "transposed": lambda w: w.t().contiguous().t(),
    "double": torch.Tensor.double,
    "zeros": torch.zeros_like,
    "one row": lambda w: w[:1].clone(),
    "empty": lambda w: torch.empty(0),
}
USES = {
    "through a view": F.linear,
    "itself": lambda x, w: x * w,
    "both ways": lambda x, w: F.linear(x * w, w),
}


@pytest.mark.falls_back("EAGER_BACKWARD")
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("replacement", REPLACEMENTS)
def test_a_weight_gets_other_memory(replacement, use):
    def setup(compile):
        f = compile(lambda x, w: USES[use](x, w).sin())

        def step():
            x, w = leaf(6, 6), torch.randn(6, 6)
            out = f(x, w)
            w.data = REPLACEMENTS[replacement](w.data)
            return failure_of(grad, out.sum(), x)

        return step

    compare(setup)


@pytest.mark.falls_back("EAGER_BACKWARD")
@as_in_eager
def test_a_weight_that_no_wanted_gradient_needs_is_freed_in_place(compile):
    f = compile(lambda a, b, w: (a.sin() + b * w).sum())

    def step():
        a, b, w = leaf(9000), leaf(9000), torch.randn(9000)
        out = f(a, b, w)
        w.untyped_storage().resize_(0)
        return grad(out, a)

    return step


@pytest.mark.falls_back("EAGER_BACKWARD")
@pytest.mark.parametrize("view", [lambda t: t, torch.Tensor.detach, torch.t, lambda t: t[None] @ t])
def test_a_result_that_a_later_op_saved_gets_other_memory(view):
    def setup(compile):
        f = compile(lambda x: (hidden := view(x.tanh()), (hidden * x).sin()))

        def step():
            hidden, out = f(x := leaf(3, 3))
            hidden.data = hidden.data.round()
            return grad(out.sum(), x)

        return step

    compare(setup)


@pytest.mark.falls_back("EAGER_BACKWARD")
@as_in_eager
def test_a_second_gradient_after_the_inputs_have_changed_in_place(compile):
    f = compile(lambda hidden, batch, w: ((hidden + batch) * w * w).sum())

    def step():
        x, w, batch = leaf(9000), leaf(9000), torch.randn(9000)
        out = f(hidden := x * 2, batch, w)
        batch.zero_(), hidden.mul_(w)
        (slope,) = grad(out, w, create_graph=True)
        return slope, grad(slope.sum(), (x, w))

    return step


@as_in_eager(kernels=4)
def test_a_write_through_data_that_the_call_returned_fails_nothing(compile):
    f = compile(lambda x, w: ((x * w).sum(), w.data))

    def step():
        x, w = leaf(), leaf()
        out, data = f(x, w)
        data.add_(1)
        return grad(out, (x, w))

    return step


@as_in_eager(kernels=4)
def test_parameters_can_be_swapped_after_training(compile):
    f = compile(net := nn.Linear(4, 4))

    def step():
        f(torch.randn(2, 4)).square().sum().backward()
        gradient, net.weight.grad = net.weight.grad, None
        torch.utils.swap_tensors(net.weight, nn.Parameter(torch.randn(4, 4)))
        return gradient

    return step
