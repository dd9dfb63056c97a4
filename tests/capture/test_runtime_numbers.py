"""A number that changes reaches any op with no new capture, and is never stale."""

import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from public import counting, running_kernels
from side_by_side import compare, leaf, training_step
from torch.utils.checkpoint import checkpoint

import firstlight
from firstlight.eager.dry_call import DryCall
from firstlight.eager.shape_only import DryRunner

ORDINARY = [0.11, 0.23, 0.37, 0.5, 0.41, 0.83]
SPECIAL = [0.0, 0.3, 1.0, 0.6, -0.0, 2.0, -0.5, 3.0, 1.5, 1e39, math.inf, math.nan, 0.7]
LABELS, TABLE = torch.tensor([1, 0, 7, 3]), torch.linspace(0.1, 0.9, 1000)


def assigned(x, s):
    y = x.sin()
    y[x > 0] = s
    y[0, 1:3] = 2 * s
    return y


def in_a_view(x, s):
    y = x.sin()
    y[1:].clamp_(max=s)
    return y


def attention(x, **options):
    return F.scaled_dot_product_attention(*[x.view(1, 2, 4, 4)] * 3, **options)


USES = {
    "dropout": lambda x, s: F.dropout(x, s) + F.dropout1d(x, s / 2),
    "dropout in place": lambda x, s: F.dropout(x * 2, s, inplace=True),
    "dropout when off": lambda x, s: torch.dropout(x, s, False),
    "alpha dropout": lambda x, s: F.alpha_dropout(x, s, training=True),
    "attention dropout": lambda x, s: attention(x, dropout_p=s),
    "attention scale": lambda x, s: attention(x, scale=s),
    "clamp": lambda x, s: x.clamp(-s, s) + x.clamp(max=s) + x.clip(min=s, max=0.5),
    "clamp in a view": in_a_view,
    "exponent": lambda x, s: x.abs() ** s + x.abs().pow(1 + s),
    "base": lambda x, s: s**x + torch.pow(s, x),
    "norm": lambda x, s: torch.linalg.vector_norm(x, 1 + s, dim=1),
    "epsilon": lambda x, s: F.layer_norm(x, (8,), eps=s) + F.normalize(x, eps=4 * s),
    "label smoothing": lambda x, s: F.cross_entropy(x, LABELS, label_smoothing=s),
    "soft labels": lambda x, s: F.cross_entropy(x, x.detach().softmax(1), label_smoothing=s),
    "slope": lambda x, s: F.leaky_relu(x, s) + F.celu(x, s),
    "random slope": lambda x, s: F.rrelu(x, s / 2, s, training=True),
    "threshold": lambda x, s: F.threshold(x, s, -s) + F.softshrink(x, s) + F.softplus(x, s),
    "where": lambda x, s: torch.where(x > 0, x, s) + F.pad(x, (1, -1), value=s),
    "assignment": assigned,
    "lists": lambda x, s: x[:2, :2] * torch.tensor([[s, 1], [0.5, -s]]) + x.new_tensor([s]),
    "random": lambda x, s: x * torch.normal(s, s / 2, (8,)) + torch.empty(8).uniform_(-s, s),
    "margin": lambda x, s: F.margin_ranking_loss(x[0], x[1], x[2].detach().sign(), margin=s),
    "beta": lambda x, s: F.smooth_l1_loss(x, x.cos(), beta=s) + F.huber_loss(x, -x, delta=s),
    "matmul": lambda x, s: torch.addmm(x[:, :4], x, x.T, beta=s, alpha=1 - s),
    "operator": lambda x, s: torch.ops.aten.leaky_relu(x, s) + torch.rsub(x, x * x, alpha=s),
    "foreach": lambda x, s: sum(torch._foreach_pow([x.abs(), x.cos()], s)),
    "new leaf": lambda x, s: x * torch.tensor([[s], [1], [2], [-s]], requires_grad=True),
    "quantile": lambda x, s: x.quantile(s, dim=1),
    "equal to a constant": lambda x, s: F.threshold(x, s, 0.23) + F.hardtanh(x, -0.23, 0.23 + s),
}


def training(body, numbers, backward=None, dtype=torch.float32):
    def setup(compile):
        f, values = compile(lambda x, s: body(x.sin(), s) * x.sum()), iter(numbers)

        def step():
            x = leaf(4, 8, dtype=dtype)
            try:
                y = f(x, next(values))
                return y, (backward or gradient)(y, x)
            except firstlight.CaptureError:
                raise
            except (RuntimeError, ValueError, ZeroDivisionError) as error:
                return type(error), str(error)

        return step

    return setup


def gradient(y, x):
    return torch.autograd.grad(y.sum(), x)


def captures_of(setup, calls, **options):
    with counting() as counts:
        compare(setup, calls=calls, **options)
    assert counts.eager_calls == 0
    return counts.captures


@pytest.mark.parametrize("use", USES)
def test_a_number_reaches_an_op_and_its_gradient(use):
    assert captures_of(training(USES[use], ORDINARY), len(ORDINARY), kernels=8) == 2


@pytest.mark.parametrize("use", USES)
def test_special_values_do_what_they_do_in_eager(use):
    numbers = [*ORDINARY[:3], *SPECIAL]
    compare(training(USES[use], numbers), calls=len(numbers), backend="aten")


def test_a_derivative_still_rejects_a_negative_slope_in_place():
    f = firstlight.compile(lambda x, s: F.leaky_relu_(x.sin(), s))
    for slope in ORDINARY:
        f(leaf(), slope).sum().backward()
    with pytest.raises(RuntimeError, match="negative slope"):
        f(leaf(), -0.5).sum().backward()


HARD = ["dropout", "clamp", "exponent", "label smoothing", "norm", "alpha dropout"]


@pytest.mark.falls_back("EAGER_BACKWARD")
@pytest.mark.parametrize("use", HARD)
def test_a_second_derivative_gets_the_new_number(use):
    def twice(y, x):
        (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return gradient(first.square(), x)

    setup = training(USES[use], ORDINARY, twice, torch.float64)
    with counting() as counts:
        compare(setup, calls=len(ORDINARY))
    assert counts.captures == 2


@pytest.mark.parametrize("use", HARD)
@pytest.mark.parametrize("place", ["checkpoint", "autocast", "inference", "inner backward"])
def test_a_number_varies_in_any_mode(use, place):
    def inner_backward(x, s):
        x = x.detach().requires_grad_()
        return gradient(USES[use](x, s), x)[0]

    body = {
        "checkpoint": lambda x, s: checkpoint(USES[use], x, s, use_reentrant=False),
        "autocast": torch.autocast("cpu")(USES[use]),
        "inference": USES[use],
        "inner backward": inner_backward,
    }[place]
    setup = training(body, ORDINARY, (lambda y, x: None) if place == "inference" else None)
    with torch.inference_mode(place == "inference"):
        assert captures_of(setup, len(ORDINARY)) == 2


def test_an_inner_backward_that_creates_a_graph_is_not_stale():
    def penalty(x, s):
        (slope,) = torch.autograd.grad(x.exp().pow(2 + s).sum(), x, create_graph=True)
        return slope.square()

    def setup(compile):
        f, values = compile(penalty), iter(ORDINARY * 2)
        return lambda: gradient(f(x := leaf(), next(values)), x)

    compare(setup, calls=2 * len(ORDINARY))


@pytest.mark.parametrize("use", HARD)
def test_a_number_from_a_tensor_reaches_an_op(use):
    def body(x, s):
        return USES[use](x, s.item())

    assert captures_of(training(body, torch.tensor(ORDINARY)), len(ORDINARY), kernels=8) == 1


@pytest.mark.parametrize("use", ["dropout", "clamp", "exponent", "epsilon", "alpha dropout"])
def test_numbers_and_sizes_change_together(use):
    def setup(compile):
        f, calls = compile(USES[use]), enumerate(ORDINARY, 3)

        def step():
            rows, number = next(calls)
            y = f(x := leaf(rows, 8), number)
            return y, gradient(y, x)

        return step

    assert captures_of(setup, len(ORDINARY), kernels=0) == 2


TIMESTEPS = {
    "list": lambda x, t: x * torch.tensor([t], dtype=torch.long) + torch.tensor([[t], [3]] * 2),
    "batch": lambda x, t: x.sum() * torch.tensor([t] * 128),
    "scalar": lambda x, t: (x * torch.tensor(t), torch.as_tensor(t)),
    "class": lambda x, t: x * torch.LongTensor([t]) + torch.Tensor([t / 7]),
    "full": lambda x, t: x * TABLE[torch.full((4, 1), t)] + torch.full_like(x, fill_value=t),
    "index": lambda x, t: x * TABLE[t].sqrt() + TABLE[t + 1],
    "bound": lambda x, t: (x * 500).clamp(max=t) + F.softplus(x, t + 1),
    "exponent": lambda x, t: x.cos() ** (1 + t // 100),
    "power of two": lambda x, t: x / 2 ** (t // 100) + (1 << t // 100),
}


@pytest.mark.parametrize("kind", [int, np.int64])
@pytest.mark.parametrize("use", TIMESTEPS)
def test_a_timestep_varies(use, kind):
    def setup(compile):
        f, steps = compile(TIMESTEPS[use]), map(kind, range(900, -1, -100))
        return lambda: f(torch.randn(4, 8), next(steps))

    assert captures_of(setup, 10) == 2


@pytest.mark.parametrize("use", ["exponent", "base", "clamp", "norm"])
def test_an_int_reaches_an_op_and_its_gradient(use):
    numbers = [7, 6, 5, 4, 3, 2]
    assert captures_of(training(USES[use], numbers), len(numbers), kernels=8) == 2


NUMPY = {
    "operand": lambda x, s: F.dropout(s * x, s).clamp(max=1 - s) / s,
    "functions": lambda x, s: x * np.cos(s) ** 2 + np.clip(s, 0.2, 0.4) + math.sqrt(s) + s.item(),
    "branch": lambda x, s: x * max(s, 0.0) if s and s > 0 else x,
    "tensor": lambda x, s: (torch.tensor(s), torch.tensor([s, 1]), x.sin()),
    "array": lambda x, s: (torch.asarray(obj=s), x.sin()),
    "with a tensor's value": lambda x, s: (x * (s / x.abs().sum().item()), s * x[0].item()),
}


@pytest.mark.parametrize("kind", [np.float64, np.float32])
@pytest.mark.parametrize("use", NUMPY)
def test_numpy_scalars_vary_and_keep_their_types(use, kind):
    def setup(compile):
        f, values = compile(NUMPY[use]), iter(np.array(ORDINARY, kind))
        return lambda: f(torch.randn(8), next(values))

    assert captures_of(setup, len(ORDINARY)) == 2


@pytest.mark.parametrize("use", [lambda x, s: x.view(s), lambda x, s: x.__setitem__(0, s)])
def test_torch_rejects_a_numpy_scalar_as_it_does_in_eager(use):
    f = firstlight.compile(use)
    for number in np.array(ORDINARY, np.float32):
        with pytest.raises(TypeError) as expected:
            use(torch.ones(2), number)
        with pytest.raises(TypeError) as actual:
            f(torch.ones(2), number)
        assert str(actual.value) == str(expected.value)


def test_a_factory_that_writes_to_a_tensor_counts_one_version():
    def setup(compile):
        f, values = compile(lambda x, s: torch.full((3,), s, out=x).sin()), iter(ORDINARY)
        x = torch.zeros(3)
        return lambda: (f(x, next(values)), x, x._version)

    assert captures_of(setup, len(ORDINARY)) == 2


UNUSED = {
    "overflow": lambda x, s: LABELS.to(torch.int8).masked_fill(LABELS > 1, s),
    "overflow in padding": lambda x, s: F.pad(LABELS.to(torch.int8), (1, 1), value=s),
    "kernel's check": F.softshrink,
}


@pytest.mark.parametrize("use", UNUSED)
def test_an_op_whose_result_is_unused_still_rejects_a_number(use):
    f = firstlight.compile(lambda x, s: (UNUSED[use](x, s), x.sin())[1])
    with counting() as counts, running_kernels():
        for number in ORDINARY:
            f(torch.randn(4), number)
    assert counts.captures == 2
    with pytest.raises(RuntimeError, match=r"overflow|lambda must be"):
        f(torch.randn(4), -300.0)


def test_a_number_that_decides_a_size_is_specialized():
    def resize(x, s):
        return F.interpolate(x, scale_factor=1 + s).sum() + torch.arange(0, 9 * s).sum()

    def setup(compile):
        f, values = compile(resize), iter(ORDINARY * 2)
        return lambda: f(torch.randn(1, 1, 20), next(values))

    compare(setup, calls=2 * len(ORDINARY))


def test_an_error_that_the_program_catches_depends_on_the_number():
    def forgiving(x, s):
        try:
            return torch.dropout(x, s, True).sin()
        except RuntimeError:
            return x.cos()

    numbers = [2.0, 3.0, 0.5, 3.0, 0.25, 4.0]
    compare(training(forgiving, numbers), calls=len(numbers))


def test_equal_layers_share_their_dry_calls_and_common_ops_need_none(monkeypatch):
    def layers(x, s, use):
        for _ in range(6):
            x = USES[use](x, s)
        return x

    runs, trace = [], DryCall.trace
    monkeypatch.setattr(DryCall, "trace", lambda *args: runs.append(args) or trace(*args))
    for use, count in (("dropout", 0), ("clamp", 0), ("exponent", 0), ("random slope", 1)):
        firstlight.reset()
        f = firstlight.compile(layers)
        for number in ORDINARY[:3]:
            f(leaf(4, 8), number, use)
        runs.clear()
        with running_kernels():
            f(leaf(4, 8), 0.3, use)
        assert len(runs) == count


def test_a_dry_call_runs_no_kernel(monkeypatch):
    f = firstlight.compile(lambda x, s: F.alpha_dropout(x, s, True).renorm(2, 0, s))
    for number in ORDINARY[:3]:
        f(leaf(4, 8), number)
    monkeypatch.delattr(DryRunner, "_learn")
    with counting() as counts:
        f(leaf(4, 8), 0.3)
    assert (counts.replays, counts.captures) == (1, 0)


def test_a_cumulative_average_of_batch_statistics():
    def setup(compile):
        norm = torch.nn.BatchNorm1d(3, momentum=None)
        return training_step(compile(norm), norm, 5, 3)

    assert captures_of(setup, 6) == 1


@pytest.mark.parametrize("cos", [math.cos, np.cos])
def test_a_scheduled_learning_rate(cos):
    def setup(compile):
        weight = leaf(8)
        optimizer = torch.optim.AdamW([weight], lr=0.1)
        f, steps = compile(optimizer.step), itertools.count()

        def step():
            weight.grad, optimizer.param_groups[0]["lr"] = torch.randn(8), cos(next(steps) / 9)
            return f(), weight

        return step

    assert captures_of(setup, 8) == 2


@pytest.mark.parametrize(
    "use",
    [
        lambda x, s: torch.mul(input=x, other=s),
        lambda x, s: torch._foreach_mul(self=[x.sin()], scalar=s)[0],
        lambda x, s: torch.lerp(input=x, end=x.cos(), weight=s),
    ],
    ids=["mul", "foreach", "lerp"],
)
def test_a_call_with_keyword_arguments_alone(use):
    def setup(compile):
        fn, numbers = compile(lambda x, s: use(x, s) + 1), itertools.cycle(ORDINARY)
        return lambda: fn(torch.randn(8), next(numbers))

    compare(setup)
