"""Holds the table of branch points, and the formulas that rely on it, to the installed torch."""

import pytest
import torch
import torch.nn.functional as F
from public import counting
from side_by_side import assert_same, observed

import firstlight
from firstlight.capture import derived_scalars
from firstlight.capture.models import scalar_args
from firstlight.eager.dry_call import DryCall

# The first number on each side of 0 and 1 is captured. The others, round ones included, replay.
NUMBERS = [0.11, 0.23, 0.5, 0.25, 1e-20, 0.999, 1.7, 2.0, 3.0, 1.001, 20.0, 1e4]
NUMBERS += [-0.3, -0.5, -1.0, -2.0, -1e-20, 0.0, 1.0]
LABELS, SIGNS = torch.tensor([1, 0, 3]), torch.tensor([1, -1, 1])


def data():
    """Some elements equal the numbers, since a derivative has a rule for ties."""
    rows = [[0.5, -0.5, 2, 0.7], [-2, 0.25, -1.2, 3], [1, -1, 0.1, 0]]
    return torch.tensor(rows, dtype=torch.float64, requires_grad=True)


def recurrent(function, gates):
    def use(x, s):
        weights = [x[:1, :1].repeat(gates, 1)] * 4
        state = x[:2, :1, None]
        state = (state, state) if gates == 4 else state
        return function(x[:, :1, None], state, weights, False, 2, s, True, False, False)[0]

    return use


def attention(x, s):
    attend, heads = F.scaled_dot_product_attention, [x[None, None]] * 3
    return attend(*heads, scale=s), attend(*heads, dropout_p=s)


def with_statistics(function, rank):
    def use(x, s):
        x, mean = x.view(1, 3, 4) if rank == 3 else x.T, x.new_zeros(3)
        return function(x, None, None, mean, mean + 1, True, s, s, False), mean

    return use


def operator(name):
    return lambda x, s: getattr(x, f"__{name}__")(s)


def method(name):
    return lambda x, s: getattr(x, name)(s)


def dropout(name):
    return lambda x, s: getattr(torch, name)(x, s, True)


USES = {
    **{name: method(name) for name in ("clamp_min", "clamp_max", "logit")},
    **{name: method(name) for name in ("mul", "div", "fmod", "remainder")},
    **{name: operator(name) for name in ("truediv", "mod", "lt", "le", "gt", "ge", "eq", "ne")},
    **{name: dropout(name) for name in ("dropout", "feature_dropout", "native_dropout")},
    **{name: dropout(name) for name in ("alpha_dropout", "feature_alpha_dropout")},
    "lstm": recurrent(torch.lstm, 4),
    "gru": recurrent(torch.gru, 3),
    "rnn_tanh": recurrent(torch.rnn_tanh, 1),
    "rnn_relu": recurrent(torch.rnn_relu, 1),
    "clamp": lambda x, s: (x.clamp(s, 0.5), x.clamp(-s, s), x.clamp(s, s), x.clamp(max=s)),
    "clip": lambda x, s: (x.clip(-0.5, s), x.clip(min=s)),
    "hardtanh": lambda x, s: F.hardtanh(x, -3, s),
    "leaky_relu": lambda x, s: F.leaky_relu(x, s),
    "threshold": lambda x, s: F.threshold(x, s, s),
    "elu": lambda x, s: F.elu(x, s),
    "softplus": lambda x, s: F.softplus(x, s, s),
    "hardshrink": lambda x, s: F.hardshrink(x, s),
    "softshrink": lambda x, s: F.softshrink(x, s),
    "where": lambda x, s: (torch.where(x > 0, x, s), torch.where(x > 0, s, x)),
    "masked_fill": lambda x, s: x.masked_fill(x > 0, s),
    "index_fill": lambda x, s: x.index_fill(1, LABELS, s),
    "fill": lambda x, s: x.sin().fill_(s),
    "scatter": lambda x, s: x.scatter(1, LABELS[None], s),
    "nan_to_num": lambda x, s: (x + SIGNS[:, None] / 0).nan_to_num(s, s, s),
    "constant_pad_nd": lambda x, s: torch.constant_pad_nd(x, (1, -1), s),
    "pad": lambda x, s: F.pad(x, (1, -1), value=s),
    "lerp": lambda x, s: x.lerp(x.cos(), s),
    "addcmul": lambda x, s: x.addcmul(x.sin(), x.cos(), value=s),
    "addcdiv": lambda x, s: x.addcdiv(x.sin(), x.cos(), value=s),
    "add": lambda x, s: (x + s, x.add(x.cos(), alpha=s)),
    "sub": lambda x, s: (x - s, x.sub(x.cos(), alpha=s)),
    "rsub": lambda x, s: (torch.rsub(x, s), torch.rsub(x, x.cos(), alpha=s)),
    "pow": lambda x, s: x.cos().pow(s),
    "linspace": lambda x, s: x * torch.linspace(s, -s, 4),
    "layer_norm": lambda x, s: F.layer_norm(x, (4,), eps=s),
    "group_norm": lambda x, s: F.group_norm(x, 1, eps=s),
    "rms_norm": lambda x, s: F.rms_norm(x, (4,), eps=s),
    "batch_norm": with_statistics(torch.batch_norm, 2),
    "instance_norm": with_statistics(torch.instance_norm, 3),
    "cosine_similarity": lambda x, s: F.cosine_similarity(x, x.cos(), eps=s),
    "smooth_l1_loss": lambda x, s: F.smooth_l1_loss(x, x.cos(), beta=s),
    "huber_loss": lambda x, s: F.huber_loss(x, x.cos(), delta=s),
    "margin_ranking_loss": lambda x, s: F.margin_ranking_loss(x[:, 0], x[:, 1], SIGNS, s),
    "cosine_embedding_loss": lambda x, s: F.cosine_embedding_loss(x, x.cos(), SIGNS, s),
    "hinge_embedding_loss": lambda x, s: F.hinge_embedding_loss(x[:, 0], SIGNS, s),
    "cross_entropy_loss": lambda x, s: F.cross_entropy(x, LABELS, label_smoothing=s),
    "uniform": lambda x, s: x * x.sin().uniform_(-s, s),
    "normal": lambda x, s: (torch.normal(x, s), x.sin().normal_(s, s)),
    "exponential": lambda x, s: x * x.sin().exponential_(s),
    "bernoulli": lambda x, s: x * x.sin().bernoulli_(s),
    "scaled_dot_product_attention": attention,
    "addmm": lambda x, s: x[:, :3].addmm(x, x.T, beta=s, alpha=s),
    "baddbmm": lambda x, s: x[None, :, :3].baddbmm(x[None], x.T[None], beta=s, alpha=s),
}


def outcome(function, number):
    torch.manual_seed(0)
    x = data()
    try:
        results = function(x, number)
        total = sum(y.sin().sum() for y in (results if type(results) is tuple else [results]))
        gradient = torch.autograd.grad(total + x.sum(), x)
    except firstlight.CaptureError:
        raise
    except (RuntimeError, ValueError) as error:
        return str(error)
    return observed([results, gradient, torch.rand(2)])


def test_every_function_in_the_table_has_a_case():
    assert USES.keys() == derived_scalars._BRANCH_POINTS.keys()


@pytest.mark.parametrize("name", USES)
def test_formulas_hold_between_the_branch_points(name, monkeypatch):
    monkeypatch.setattr(scalar_args, "_substitute", lambda *args: None)
    dry, trace = [], DryCall.trace
    monkeypatch.setattr(DryCall, "trace", lambda *args: dry.append(args[0]) or trace(*args))
    compiled = firstlight.compile(USES[name], backend="aten")
    for index, number in enumerate(NUMBERS):
        earlier = len(dry)
        with counting() as counts:
            assert_same(outcome(compiled, number), outcome(USES[name], number), f"at {number}")
        if 2 <= index < 6:
            assert (counts.eager_calls, counts.captures, len(dry)) == (0, 0, earlier)
    assert name in {derived_scalars.name_of(call.function) for call in dry}


SUBSTITUTED = {"clamp_min", "clamp_max", *scalar_args._SCALINGS, *scalar_args._ROUNDING}


@pytest.mark.parametrize("name", sorted(SUBSTITUTED & USES.keys()))
def test_no_result_changes_where_a_tensor_could_replace_the_number(name):
    compiled = firstlight.compile(USES[name], backend="aten")
    with counting() as counts:
        for number in NUMBERS:
            assert_same(outcome(compiled, number), outcome(USES[name], number), f"at {number}")
    assert counts.captures < len(NUMBERS) / 2


@pytest.mark.parametrize("name", ["dropout", "alpha_dropout", "cross_entropy_loss", "pow", "lerp"])
@pytest.mark.parametrize("numbers", [(1e-19, 6e-18, 0.3, 0.6), (1e19, 2e19, 2.5, 1.5)])
def test_a_capture_with_an_extreme_number_serves_ordinary_ones(name, numbers, monkeypatch):
    monkeypatch.setattr(scalar_args, "_substitute", lambda *args: None)
    compiled = firstlight.compile(USES[name], backend="aten")
    with counting() as counts:
        for number in numbers:
            assert_same(outcome(compiled, number), outcome(USES[name], number), f"at {number}")
    assert counts.captures <= 2
