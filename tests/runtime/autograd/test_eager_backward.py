"""Backwards that cannot run compiled, and how they are counted."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from public import counting
from side_by_side import as_in_eager, compare, failure_of, leaf, training_step
from torch import nn
from torch.autograd import grad
from torch.nn.utils.rnn import pack_padded_sequence

import firstlight

pytestmark = pytest.mark.filterwarnings("ignore::firstlight.FallbackWarning")
eager_backward = pytest.mark.falls_back("EAGER_BACKWARD")


def test_strict_mode_refuses_an_eager_backward_that_nobody_asked_for():
    f, x = firstlight.compile(lambda x: x.sin().sum()), leaf()
    f(x)
    with pytest.raises(firstlight.CaptureError, match="create_graph") as caught:
        grad(f(x), x, create_graph=True)
    assert (caught.value.reason, caught.value.file) == ("EAGER_BACKWARD", __file__)


@eager_backward
def test_it_is_counted_and_said_once():
    f, x = firstlight.compile(lambda x: x.sin().sum()), leaf()
    f(x)
    with counting() as counts, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(4):
            grad(f(x), x, create_graph=True)
    assert (counts.replays, counts.eager_calls) == (4, 4)
    assert [warning.category for warning in caught] == [firstlight.FallbackWarning]
    (fallback,) = firstlight.explain(f).fallbacks
    assert (fallback.reason, fallback.calls, fallback.file) == ("EAGER_BACKWARD", 4, __file__)


@eager_backward
@as_in_eager
def test_a_second_gradient_after_a_library_is_turned_on_again(compile):
    f = compile(lstm := nn.LSTM(4, 4))

    def step():
        with torch.backends.mkldnn.flags(enabled=False):
            out, _ = f(x := leaf(3, 2, 4))
        (slope,) = grad(out.sum(), x, create_graph=True)
        return grad(slope.square().sum(), list(lstm.parameters()))

    return step


def split_by_tensor(x):
    return torch.tensor_split(x.exp(), torch.arange(1, 3) * 2)[1].sin()


def written_constant(x):
    weights = torch.tensor([1.0, 2.0, 3.0, 4.0, 5.0])
    weights[1:].mul_(x.detach()[1:])
    return (x * weights).sin()


def through_out(x):
    scale = torch.empty(0)
    torch.exp(x.detach(), out=scale)
    return (x * scale).sin()


def solved(x):
    matrix = torch.outer(x, x) + torch.eye(5, dtype=x.dtype)
    return (
        torch.linalg.solve(matrix, x)
        * torch.linalg.det(matrix)
        * torch.linalg.cholesky(matrix).sum()
    )


PROGRAMS = {
    "a mask": lambda x: x[x.argsort() % 2 == 0].exp().sin(),
    "a gather": lambda x: x.exp().gather(0, x.argsort()).cos(),
    "a branch": lambda x: x.sin() if x.abs().sum() > 0 else x,
    "a split at values": split_by_tensor,
    "a list of tensors": lambda x: (x * torch.tensor([(x > 99).sum() + 2])).sin(),
    "a written constant": written_constant,
    "out": through_out,
    "linear algebra": solved,
    "an inner transform": lambda x: torch.func.grad(lambda t: t.sin().prod())(x),
    "a write through a view": lambda x: (y := x * 2, y[1:3].mul_(x[:2].exp()), y.sin())[-1],
    "a batch norm": lambda x: F.batch_norm(
        x[:, None], x.new_zeros(1), x.new_ones(1), training=True
    ),
}


@eager_backward
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", PROGRAMS)
def test_second_gradients(name):
    def setup(compile):
        f = compile(PROGRAMS[name])

        def step():
            out = f(x := leaf(dtype=torch.float64))
            (slope,) = grad(out, x, torch.randn_like(out), create_graph=True)
            return slope, grad(slope.square().sum(), x)

        return step

    compare(setup, kernels=0)


@eager_backward
def test_second_gradients_at_other_sizes():
    def setup(compile):
        net = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Dropout(), nn.SiLU()).double()
        f, lengths = compile(lambda x: net(x)[x.sum(-1) > -1].square().sum()), iter(range(9, 99))

        def step():
            x = leaf(3, next(lengths), 4, dtype=torch.float64)
            (slope,) = grad(f(x), x, create_graph=True)
            return slope, grad(slope.square().sum(), list(net.parameters()))

        return step

    compare(setup, calls=6, kernels=3)


@eager_backward
@as_in_eager
def test_a_batched_backward_uses_no_random_numbers(compile):
    f = compile(nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Tanh()))
    return lambda: torch.autograd.functional.jacobian(f, torch.randn(4), vectorize=True)


@pytest.mark.parametrize("split", [lambda x: x.unbind(), lambda x: x.split(1)])
def test_results_that_get_no_gradient_need_no_eager_backward(split):
    def setup(compile):
        f = compile(lambda x: [piece.sin() for piece in split(x.exp())])

        def step():
            pieces = f(x := leaf(3, 4))
            return grad((pieces[0] * pieces[2]).sum(), x)

        return step

    compare(setup, kernels=8)


@as_in_eager(kernels=4)
def test_a_backward_under_an_autocast_that_changes_nothing_is_compiled(compile):
    f = compile(lambda x, w: (x @ w).relu())

    def step():
        x, w = (torch.randint(-3, 4, (4, 4)).float().requires_grad_() for _ in range(2))
        with torch.autocast("cpu"):
            return grad(f(x, w).sum(), (x, w))

    return step


@eager_backward
@as_in_eager
def test_a_backward_under_autocast_casts_as_eagers_does(compile):
    f = compile(lambda x, w: x @ w)

    def step():
        x, w = leaf(4, 16), leaf(16, 16)
        out = f(x, w)
        with torch.autocast("cpu"):
            return grad(out, (x, w), torch.randn(4, 16))

    return step


@as_in_eager(kernels=4, memory_budget=0.5)
def test_an_op_that_fills_what_it_has_saved_on_a_budget(compile):
    net = nn.Sequential(nn.Linear(8, 8), nn.RReLU(), nn.Linear(8, 2))
    return training_step(compile(net), net, 5, 8)


@as_in_eager(kernels=4)
def test_indices_that_an_inner_backward_never_reaches_are_no_unseen_read(compile):
    table = nn.Embedding(4, 3)

    def forces(positions, kinds):
        energy = (table(kinds) * positions).sin().sum()
        return grad(energy, positions, create_graph=True)[0]

    f = compile(forces)
    return lambda: grad(f(leaf(5, 3), torch.randint(4, (5,))).square().sum(), table.weight)


@as_in_eager(refusal="AUTOGRAD")
def test_a_derivative_of_the_wrong_shape(compile):
    f = compile(lambda x: x.scatter_add(0, torch.tensor(0), x).sin())
    return lambda: failure_of(f(leaf(1)).sum().backward)


def packed_by_op(x, lengths):
    return torch.ops.aten._pack_padded_sequence(x, lengths, False)[0]


def with_its_own_backward(x, lengths):
    return grad(packed_by_op(x, lengths).square().sum(), x)[0] * x


PACKINGS = {
    "function": (lambda x, lengths: pack_padded_sequence(x, lengths).data, "HIDDEN_DATA_READ"),
    "op": (packed_by_op, "AUTOGRAD"),
    "inner backward": (with_its_own_backward, "HIDDEN_DATA_READ"),
}


@pytest.mark.parametrize("name", PACKINGS)
def test_a_derivative_that_reads_lengths_by_pointer(name):
    function, refusal = PACKINGS[name]

    def setup(compile):
        f = compile(lambda x, lengths: function(x.sin(), lengths).exp().sum())
        batches = iter([[4, 3, 1], [4, 3, 1], [4, 2, 2], [6, 3, 2], [7, 5, 2]])

        def step():
            lengths = next(batches)
            x = leaf(lengths[0], 3, 2)
            return grad(f(x, torch.tensor(lengths)), x)

        return step

    compare(setup, calls=5, refusal=refusal)
