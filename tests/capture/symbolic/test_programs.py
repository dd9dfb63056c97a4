"""What programs do with sizes."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from capture.symbolic.resizing import PAIRS, compare, matrix, with_gradients
from public import counting
from side_by_side import assert_same, observed
from torch import nn
from torch.utils.checkpoint import checkpoint

import firstlight

TABLE = torch.randn(64, 64, dtype=torch.float64)


class Halve(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.shape = x.shape
        return x.flatten() / 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient.view(ctx.shape) / 2


def written(x):
    y = x * 2
    y[:, 1:] += x[:, :-1]
    y[-1] = 0
    y[:, x.shape[1] - 2] = x[:, 0]
    return y


def halves(x):
    y = torch.cat([x, x * 2], 1).detach()
    y[:, : x.shape[1]] *= y[:, x.shape[1] :]
    return y


def penalty(x):
    (gradient,) = torch.autograd.grad(x.sin().mean(), x, create_graph=True)
    return gradient.square().sum(1)


def scripted_by_shape(x):
    assert x.shape == (len(x), x.size(-1)) and x.shape[1:] != (1,), f"{x.shape}"
    *_, last = shape = x.shape + (1,)  # noqa: RUF005
    return x.reshape(*shape[:-1], last), shape, x.shape.numel(), math.prod(x.shape), x.stride()


FOLLOWED = [
    lambda x: x.view(-1) / x.numel(),
    lambda x: x.t().reshape(-1).view(x.shape[0], -1).softmax(1),
    lambda x: x[None, ..., x.shape[1] - 2] * x[len(x) - 1, 0],
    lambda x: x * x.shape[1] ** -0.5 + math.sqrt(len(x)),
    lambda x: x + torch.arange(x.shape[1]) + torch.ones(len(x), 1),
    lambda x: x + TABLE[: x.shape[0], : x.shape[1]],
    lambda x: (x @ x.t()).tril().mean(0),
    lambda x: (x[:, -1], x[None, ..., None].expand(2, -1, -1, 3)),
    lambda x: F.pad(x, (0, x.shape[0], 1, 1)).flip(0).repeat(2, 1),
    lambda x: x.new_full((max(x.shape[0], 4), min(x.shape[1], 6)), len(x)),
    lambda x: x.new_zeros(math.ceil(x.shape[1] / 2) + 1, int(len(x) * 1.5), x.shape[1] % 3 + 2),
    lambda x: (x.sum(), torch.tensor(x.shape[1]), x.shape[0] ** 2 - 1),
    lambda x: torch.stack([x, x.cumsum(1)], -1).amax(1),
    lambda x: F.dropout(x, 0.3) + torch.rand(x.shape),
    lambda x: F.one_hot(x.argmax(1) % 2, 3) * x[:, :1],
    lambda x: x @ x[0],
    lambda x: torch.linalg.inv(x.detach() @ x.detach().t() + torch.eye(len(x))),
    lambda x: checkpoint(lambda y: y.exp().view(-1), x, use_reentrant=False) * 2,
    lambda x: Halve.apply(x.sin()).cos(),
    lambda x: F.linear(x[None, :, None], TABLE[:3, : x.shape[1]]).relu_(),
    lambda x: x * len(x[:2, :2].abs().mul(0).tolist()),
    written,
    halves,
    penalty,
    scripted_by_shape,
]


@pytest.mark.parametrize("function", FOLLOWED, ids=lambda f: f"line{f.__code__.co_firstlineno}")
@pytest.mark.parametrize("backend", ["native", "aten"])
def test_one_more_capture_serves_all_sizes(function, backend):
    compare(function, matrix, [(3, 5), (4, 9), (3, 3), (7, 7), (6, 3), (2, 33)], backend=backend)


def test_with_dynamic_the_first_capture_does():
    compare(lambda x, n: x.mean(0) * n, lambda m, n: (matrix(m, n), n), captures=1, dynamic=True)


def test_without_dynamic_each_size_is_captured():
    compare(torch.sin, matrix, [*PAIRS[:3], PAIRS[0]], captures=3, dynamic=False)


def test_marks_are_honoured():
    def marked(rows, columns):
        x = torch.randn(rows, columns)
        torch._dynamo.mark_dynamic(x, 0)
        torch._dynamo.mark_static(x, 1)
        return x

    compare(lambda x: x.exp(), marked, [(2, 3), (5, 3), (9, 3)], captures=1)
    compare(lambda x: x.exp(), marked, [(2, 3), (2, 4), (2, 5), (9, 4)], captures=3)


def test_sizes_that_are_equal_by_chance_stay_apart():
    compare(lambda x: x.t() @ x / len(x), matrix, [(3, 3), (5, 5), (4, 9), (8, 2)])


def test_sizes_of_0_and_1_broadcast_as_in_eager():
    def make(rows, others):
        return matrix(rows, 3), matrix(others, 3)

    sizes = [(2, 2), (4, 4), (5, 1), (7, 1), (1, 6), (1, 3), (0, 1), (1, 1), (9, 9), (0, 1)]
    compare(lambda x, y: (x * y).sum(0), make, sizes, captures=6)


def test_a_branch_on_a_size_takes_a_capture_for_each_way():
    def f(x):
        return x.sin() if x.shape[1] > 6 else x.cos()

    compiled = compare(f, matrix, captures=3)
    cause = firstlight.explain(compiled).graphs[-1].cause
    assert "x.shape[1] is 2" in cause and "x.shape[1] >= 7" in cause
    assert f"test_programs.py:{f.__code__.co_firstlineno + 1}" in cause


def test_a_loop_over_a_size_specializes_that_size_alone():
    sizes = [(2, 3), (3, 4), (3, 9), (2, 5), (2, 7)]
    compare(lambda x: sum(x[i] * i for i in range(len(x))), matrix, sizes, captures=3)


def test_a_slice_that_is_cut_short_at_another_size():
    sizes = [(2, 9), (2, 12), (2, 20), (2, 4), (2, 3), (2, 7)]
    compare(lambda x: x[:, -6:] + x[:, :6], matrix, sizes, captures=3)


def test_integers_that_change_are_symbols_too():
    def write(cache, new, position):
        cache[:, position : position + new.shape[1]] = new
        return cache[:, : position + new.shape[1]].sum(1)

    def make(position, length):
        return torch.randn(2, 40), torch.randn(2, length), position

    compare(write, make, [(3, 2), (5, 3), (0, 4), (20, 9), (30, 2)])


def test_inputs_with_gaps_and_other_orders():
    def make(rows, columns):
        return torch.randn(rows, columns + rows)[:, :columns], torch.randn(columns, rows).t()

    compare(lambda x, y: (x.contiguous(), x * y, y.add_(1)), make)


@pytest.mark.parametrize(
    ("function", "bad"),
    [
        (lambda x, y: x + y, (4, 5)),
        (lambda x, y: x.t() @ y, (4, 5)),
        (lambda x, y: torch.cat([x, y], 1), (4, 5)),
        (lambda x, y: x.view(len(y) // 2, -1), (5, 8)),
        (lambda x, y: x[len(y) - 1] * 2, (4, 5)),
        (lambda x, y: x.to(torch.int8).fill_(len(y)), (200, 200)),
        (lambda x, y: x.long() // (len(y) - 3), (3, 3)),
    ],
)
def test_sizes_that_do_not_fit_raise_eagers_error(function, bad):
    def make(rows, others):
        return torch.randn(rows, 3), torch.randn(others, 3)

    compiled = compare(function, make, [(4, 4), (8, 8), (12, 12)])
    with pytest.raises((RuntimeError, IndexError)) as expected:
        function(*make(*bad))
    with pytest.raises(expected.type) as actual:
        compiled(*make(*bad))
    assert str(actual.value) == str(expected.value)


def test_inputs_that_come_to_overlap_are_noticed():
    def shift(target, source):
        return target.add_(source).sum() + source.sum()

    compiled = firstlight.compile(shift)
    with counting() as counts:
        for length in (3, 4, 5, 14):
            memories = [torch.arange(30.0) for _ in range(2)]
            results = []
            for f, x in zip((compiled, shift), memories, strict=True):
                try:
                    results.append(f(x[:length], x[10 : 10 + length]))
                except RuntimeError as error:
                    results.append(str(error))
            assert_same(*[observed(pair) for pair in zip(results, memories, strict=True)])
    assert counts.replays == 1


@pytest.mark.falls_back("EAGER_BACKWARD")
def test_a_second_gradient_at_a_new_size():
    def f(x):
        return x.view(len(x), 1, -1).tanh().mean(2) * x.shape[1]

    compiled = firstlight.compile(f, fullgraph=True)
    with counting() as counts:
        for size in PAIRS:
            x, seen = matrix(*size), []
            for candidate in (compiled, f):
                (gradient,) = torch.autograd.grad(candidate(x).sum(), x, create_graph=True)
                seen.append(torch.autograd.grad(gradient.square().sum(), x))
            torch.testing.assert_close(*seen)
    assert counts.captures == 2


def test_two_forwards_of_different_sizes_before_their_backwards():
    compiled = compare(lambda x: x.exp().mean(1), matrix)
    x, y = matrix(5, 4), matrix(9, 6)
    gradients = torch.autograd.grad(compiled(x).sum() + compiled(y).sum(), (x, y))
    torch.testing.assert_close(gradients, (x.exp() / 4, y.exp() / 6))


def test_a_whole_step_with_its_backward():
    def run(compile):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 3))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        @compile
        def step(x, target):
            optimizer.zero_grad(set_to_none=False)
            loss = F.cross_entropy(model(x).flatten(0, 1), target.flatten())
            loss.backward()
            optimizer.step()
            return loss.detach()

        return [step(torch.randn(*size, 4), torch.randint(3, size)) for size in PAIRS]

    with counting() as counts:
        torch.testing.assert_close(run(firstlight.compile(fullgraph=True)), run(lambda f: f))
    assert counts.captures == 2


@pytest.mark.parametrize(
    "context",
    [
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone),
    ],
    ids=["inference", "autocast", "hooks"],
)
def test_under_other_states_of_torch(context):
    layer = nn.Linear(4, 4)
    compiled = firstlight.compile(lambda x: layer(layer(x).relu())[:, -1], backend="aten")
    with counting() as counts:
        for size in PAIRS:
            x, seen = torch.randn(*size, 4), []
            for f in (compiled, lambda x: layer(layer(x).relu())[:, -1]):
                with context():
                    y = f(x)
                seen.append([y, y.requires_grad and torch.autograd.grad(y.sum(), layer.weight)])
            torch.testing.assert_close(*seen)
    assert (counts.captures, counts.eager_calls) == (2, 0)


def test_sizes_cross_a_graph_break():
    def f(x):
        shape, rows = x.shape, len(x)
        y = x.flatten().sin()
        print(end="")
        return y.view(shape) * rows

    compare(f, matrix, captures=4, fullgraph=False)


LSTM = nn.LSTM(4, 4, batch_first=True)


@pytest.mark.filterwarnings("ignore::firstlight.FallbackWarning")
@pytest.mark.parametrize(
    "middle",
    [
        lambda x: LSTM(x)[0],
        lambda x: x * torch.linspace(0, 1, x.shape[1])[:, None],
        lambda x: print(f"{x.shape}") or x,
    ],
    ids=["lstm", "linspace", "text"],
)
def test_what_keeps_specializing_a_size_becomes_a_graph_break(middle):
    def f(x):
        return middle(x.sin()).cos().mean(1)

    compiled = firstlight.compile(f)
    for lengths in (range(10, 18), range(18, 40)):
        with counting() as counts:
            for length in lengths:
                x = torch.randn(2, length, 4, requires_grad=True)
                assert_same(*[with_gradients(g, (x,)) for g in (compiled, f)])
    assert counts.captures == 0 and counts.replays >= 4 * len(lengths)


def test_a_memory_budget():
    model = nn.Sequential(*[f() for _ in range(3) for f in (lambda: nn.Linear(4, 4), nn.Tanh)])
    parameters = list(model.parameters())
    compare(model, lambda *size: torch.randn(*size, 4), parameters=parameters, memory_budget=0.3)


def test_a_checkpoint_around_the_call():
    def block(x):
        first, second = x.repeat(1, 2).chunk(2, 1)
        return F.dropout(first.softmax(1) * second.sin()) @ x.t()

    compiled = firstlight.compile(block, fullgraph=True)
    with counting() as counts:
        for size in PAIRS:
            x = matrix(*size)
            seen = [
                with_gradients(functools.partial(checkpoint, f, use_reentrant=False), (x,))
                for f in (compiled, block)
            ]
            assert_same(*seen)
    assert counts.captures == 2


class Scaled(torch.Tensor):
    """Like a quantized weight, this wrapper gives plain results."""

    def __new__(cls, values, scale):
        return cls._make_wrapper_subclass(cls, values.shape, values.stride(), dtype=scale.dtype)

    def __init__(self, values, scale):
        self.values, self.scale = values, scale

    def __tensor_flatten__(self):
        return ["values", "scale"], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return Scaled(**parts)

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        if func.is_view:
            return Scaled(func(args[0].values, *args[1:]), args[0].scale)
        return func(*[x.values * x.scale if isinstance(x, Scaled) else x for x in args])


def test_a_wrapped_weight_leaves_the_batch_symbolic():
    weight = Scaled(torch.randint(-9, 9, (3, 4), dtype=torch.int8), torch.tensor(0.5))
    compare(lambda x: F.linear(x, weight).relu(), lambda *n: torch.randn(*n, 4, requires_grad=True))


def test_a_wrapper_whose_own_size_changes_is_specialized():
    def make(rows):
        return Scaled(torch.ones(rows, 4), torch.tensor(0.5)), torch.randn(rows, 4)

    compiled = firstlight.compile(lambda w, x: (w * x).mean(0) * len(w), fullgraph=True)
    with counting() as counts:
        for rows in (2, 3, 4, 3):
            w, x = make(rows)
            torch.testing.assert_close(compiled(w, x), x.sum(0) / 2)
    assert (counts.captures, counts.replays) == (3, 1)


def masked(x):
    picked = x[x[:, 0] > 0]
    return picked.softmax(0) / len(picked), picked.shape


def routed(x):
    result = torch.zeros_like(x)
    for expert in range(3):
        (rows,) = torch.where(x[:, :3].argmax(1) == expert)
        result.index_add_(0, rows, x[rows].tanh() * expert)
    return result


@pytest.mark.parametrize(
    "function",
    [
        masked,
        routed,
        lambda x: (x > 0).nonzero() + 1,
        lambda x: x.detach().mul(3).round().unique(return_counts=True),
        lambda x: x.new_ones(len(x.detach().masked_select(x > 0))),
        lambda x: x.repeat_interleave((x[:, 0] > 0) + 1, 0) * 2,
    ],
    ids=["mask", "experts", "nonzero", "unique", "count", "repeat"],
)
def test_sizes_that_depend_on_values(function):
    def make(seed):
        torch.manual_seed(seed)
        return matrix(60, 4)

    compare(function, make, [(seed,) for seed in range(8)])


def test_a_size_from_values_that_falls_to_1_or_0():
    def make(count):
        return (torch.arange(9.0)[:, None].expand(9, 2).neg() + count).requires_grad_()

    compare(lambda x: x[x[:, 0] > 0].exp(), make, [(n,) for n in (3, 5, 1, 0, 7, 1, 0)])
