"""Data-dependent sizes stay symbolic through 0 and 1, with eager's results, strides and errors."""

import random

import pytest
import torch
import torch.nn.functional as F
from capture.symbolic.resizing import compare, with_gradients
from public import counting, running_kernels
from side_by_side import assert_same

import firstlight

ROWS = 40
COUNTS = (3, 0, 1, 2, 0, 1, 17, 40, 5)
WEIGHT = torch.randn(6, 6, dtype=torch.float64, requires_grad=True)


def picking(count):
    x = torch.randn(ROWS, 6, dtype=torch.float64, requires_grad=True)
    return x, torch.randperm(ROWS) < count


def outcome(function, count):
    torch.manual_seed(count)
    args, strides = picking(count), []

    def noting_strides(*args):
        result = function(*args)
        results = result if isinstance(result, tuple) else (result,)
        strides.extend(x.stride() for x in results if torch.is_tensor(x))
        return result

    try:
        return [with_gradients(noting_strides, args, [WEIGHT]), strides]
    except (RuntimeError, IndexError) as error:
        if isinstance(error, firstlight.CaptureError):
            raise
        return [type(error).__name__, str(error)]


def counts_of(function, counts):
    compiled = firstlight.compile(function)
    with counting() as counted:
        for count in counts:
            assert_same(outcome(compiled, count), outcome(function, count), f"at {count}")
    return counted


def scattered(x, mask):
    (rows,) = torch.where(mask)
    return torch.zeros_like(x).index_add_(0, rows, F.silu(x[rows] @ WEIGHT) * x[rows, 0, None])


def assigned(x, mask):
    out = x.clone()
    out[mask] += F.linear(x[mask], WEIGHT, WEIGHT[0]).relu()
    return out


def gated(x, mask):
    gate, up = F.linear(x[mask], WEIGHT).chunk(2, -1)
    return F.gelu(gate) * up


def stored_for_later(x, mask):
    row = x[0].exp().sin().tanh()  # No kernel over the picked rows may be the one that stores this.
    return x[mask] * row, row @ WEIGHT


ANY_COUNT = {
    "scattered": scattered,
    "assigned": assigned,
    "gated": gated,
    "stored_for_later": stored_for_later,
    "sum": lambda x, mask: x[mask].exp().sum(0),
    "norm": lambda x, mask: F.layer_norm(x[mask], (6,), WEIGHT[0], WEIGHT[1]).softmax(-1),
    "softmax_down": lambda x, mask: x[mask].softmax(0).sum(1),
    "gram": lambda x, mask: (lambda y: y.T @ y)(x[mask]),
    "two_masks": lambda x, mask: torch.cat([x[mask].sin(), x[~mask].cos()]) * 2,
    "reshaped": lambda x, mask: x[mask].view(-1, 2, 3).amax(-1).flatten(),
    "dropout": lambda x, mask: (F.dropout(x[mask] @ WEIGHT, 0.3).sin(), torch.rand(3)),
    "loss": lambda x, mask: F.cross_entropy(x[mask], x.argmax(1)[mask], reduction="sum"),
    "length": lambda x, mask: x.sum() + x.new_ones(len(x[mask]), 2).sum(),
    "elements": lambda x, mask: x[mask[:, None] & (x > 0)].tanh(),
}


@pytest.mark.parametrize("name", ANY_COUNT)
@pytest.mark.parametrize("second", [0, 1, 4])
def test_one_capture_serves_every_count(name, second):
    with running_kernels(len(COUNTS)):
        counted = counts_of(ANY_COUNT[name], (6, second, *COUNTS))
    assert (counted.captures, counted.eager_calls) == (2, 0)
    assert counted.replays >= 2 * len(COUNTS)  # each has a forward and a backward


def aliased(x, mask):
    picked = x.detach()[mask]
    picked[:, :3].contiguous().add_(1)  # This is a copy for two rows, and a view for one.
    return picked


SOME_COUNTS = {
    "max": lambda x, mask: x[mask].max(),
    "unused_max": lambda x, mask: (x[mask].amax(0), x * 2)[1],
    "infinity_norm": lambda x, mask: (x[mask].norm(torch.inf, 0), x * 2)[1],
    "mean": lambda x, mask: x[mask].mean(0),
    "first": lambda x, mask: x[mask][0] * 2,
    "tail": lambda x, mask: x[mask][1:] * 2,
    "squeeze": lambda x, mask: x[mask].squeeze() * 2,
    "broadcast": lambda x, mask: x[mask] * x[:2],
    "broadcast_by_another": lambda x, mask: x[mask] * x[mask & (x[:, 0] > 0)],
    "ambiguous_view": lambda x, mask: x[mask].view(len(x[mask]), -1) * 2,
    "aliased": aliased,
    "columns": lambda x, mask: x[mask].T * 2,
    "nonzero": lambda x, mask: (mask[:, None] & (x > 0)).nonzero(),
    "contiguity": lambda x, mask: x * x[mask][:, :2].is_contiguous(),
    "dropout_across": lambda x, mask: (F.dropout(x[mask].T, 0.5), torch.rand(3)),
    "copy_of_a_column": lambda x, mask: x[mask][:, -1].float().double(),
    "sorted_column": lambda x, mask: x[mask][:, -1].sort().values,
    "always_empty": lambda x, mask: x[mask][:, None][:0] * 2,
    "gather_from": lambda x, mask: x[mask][torch.zeros(3, dtype=torch.long)] * 2,
}


@pytest.mark.parametrize("name", SOME_COUNTS)
@pytest.mark.parametrize("second", [0, 1, 4])
def test_where_a_small_count_makes_a_difference(name, second):
    counts_of(SOME_COUNTS[name], (2, second, *COUNTS))


def test_dropout_returns_an_empty_tensor_itself():
    compiled = firstlight.compile(lambda x, mask: (rows := x[mask], F.dropout(rows, 0.5)))
    for count in (3, 4, 0, 2, 0):
        rows, dropped = compiled(*picking(count))
        assert (dropped is rows) == (count == 0)


@pytest.mark.parametrize("first", [0, 3])
def test_dropout_returns_an_empty_tensor_itself_from_the_first_capture(first):
    def program(x, mask):
        return (rows := x[mask].sin()), F.dropout(rows, 0.5)

    compiled = firstlight.compile(program, dynamic=True)
    for count in (first, 0, 4, 0, 2, 5):
        rows, dropped = compiled(*picking(count))
        assert (dropped is rows) == (count == 0)
    with running_kernels(1):
        compiled(*picking(7))


@pytest.mark.parametrize("second", [0, 4])
def test_the_program_sees_that_dropout_returns_an_empty_tensor_itself(second):
    def program(x, mask):
        rows = x[mask]
        return x.sin() * (F.dropout(F.dropout(rows, 0.5), 0.5) is rows)

    compiled = firstlight.compile(program)
    for count in (3, second, *COUNTS):
        assert compiled(*picking(count)).any() == (count == 0)
    with running_kernels(2):
        assert [compiled(*picking(count)).any() for count in (0, 6)] == [True, False]


STEPS = [
    *(torch.sin, torch.relu, lambda y: y * 2, lambda y: y + y.sum(), lambda y: y.float().double()),
    *(lambda y: y.transpose(0, -1), lambda y: y.contiguous(), lambda y: y.clone()),
    *(lambda y: y[None], lambda y: y[..., None], lambda y: y.flatten(), lambda y: y[..., :2]),
    *(lambda y: y.softmax(-1), lambda y: y.sum(-1, keepdim=True), lambda y: y.cumsum(0)),
    *(lambda y: y * y.sum(0), lambda y: torch.cat([y, y]), lambda y: torch.stack([y, y], -1)),
    *(lambda y: y.expand(2, *y.shape), lambda y: y @ y.transpose(0, -1), lambda y: y.squeeze(0)),
]


def random_chain(seed):
    rng = random.Random(seed)
    steps = rng.choices(STEPS, k=4)

    def chain(x, mask):
        y = x[mask]
        for step in steps:
            y = step(y)
        return y

    return counts_of(chain, (3, rng.choice((0, 1, 2)), 1, 0, 2, 9))


def test_random_chains():
    assert sum(random_chain(seed).replays for seed in range(12)) >= 36


def test_experts_that_get_few_tokens():
    experts = [torch.nn.Linear(6, 6).double() for _ in range(6)]

    def route(x):
        weights, picks = (x @ WEIGHT).softmax(-1).topk(2)
        out = torch.zeros_like(x)
        for number, expert in enumerate(experts):
            rows, ranks = torch.where(picks == number)
            out.index_add_(0, rows, expert(x[rows]).tanh() * weights[rows, ranks, None])
        return out

    def make(seed):
        torch.manual_seed(seed)
        return torch.randn(4, 6, dtype=torch.float64, requires_grad=True)

    parameters = [WEIGHT, *[p for expert in experts for p in expert.parameters()]]
    compare(route, make, [(seed,) for seed in range(12)], parameters=parameters)


def test_a_loop_over_the_experts_that_were_hit():
    stacked = torch.randn(5, 6, 6, dtype=torch.float64, requires_grad=True)

    def route(x, picks):
        hot = F.one_hot(picks, 5).T
        out = torch.zeros_like(x)
        for (expert,) in (hot.sum(1) > 0).nonzero():
            (rows,) = torch.where(hot[expert])
            out.index_add_(0, rows, F.linear(x[rows], stacked[expert]).sin())
        return out

    def make(*picks):
        return torch.randn(4, 6, dtype=torch.float64, requires_grad=True), torch.tensor(picks)

    picks = [(0, 1, 1, 1), (2, 2, 4, 4), (0, 4, 0, 0), (3, 1, 3, 1), (0, 1, 1, 1)]
    compare(route, make, picks, parameters=[stacked])


def test_an_index_from_a_tensor_that_is_negative_or_out_of_range():
    def function(x, mask, index):
        return x[index] * x[mask].sum()

    compiled = firstlight.compile(function)
    for count, index in enumerate(map(torch.tensor, (1, 2, 0, 39, -1, 40, -2, -41, 3))):
        seen = [outcome(lambda *x, f=f: f(*x, index), count) for f in (compiled, function)]  # noqa: B023
        assert_same(*seen)


@pytest.mark.parametrize("cast", ["float", "contiguous", "to", "type_as"])
def test_a_cast_that_returns_an_input_with_history(cast):
    def function(x):
        return getattr(x, cast)(*[x] * (cast in ("to", "type_as"))).sin()

    compare(function, lambda rows, columns: torch.rand(rows, columns, requires_grad=True) + 1)


def test_inputs_that_are_often_short():
    def function(*parts):
        return sum(F.silu(part @ WEIGHT).sum(0) for part in parts), parts[0] * 2

    def make(seed):
        counts = random.Random(seed).choices(range(4), k=5)
        return tuple(torch.randn(n, 6, dtype=torch.float64, requires_grad=True) for n in counts)

    compiled = firstlight.compile(function)
    with counting() as counted, running_kernels(20):
        for seed in range(30):
            seen = []
            for candidate in (compiled, function):
                torch.manual_seed(seed)
                seen.append(with_gradients(candidate, make(seed), [WEIGHT]))
            assert_same(*seen)
    assert counted.captures <= 5 and counted.eager_calls == 0


def test_a_split_by_counts():
    def function(x, picks):
        counts = torch.bincount(picks, minlength=5).tolist()
        parts = x[picks.argsort(stable=True)].split(counts)
        return torch.cat([F.linear(part, WEIGHT * (i + 1)).relu() for i, part in enumerate(parts)])

    def call(candidate, seed):
        torch.manual_seed(seed)
        x = torch.randn(7, 6, dtype=torch.float64, requires_grad=True)
        return with_gradients(candidate, (x, torch.randint(5, (7,))), [WEIGHT])

    compiled = firstlight.compile(function)
    for seed in range(12):
        assert_same(call(compiled, seed), call(function, seed))
    with counting() as counted, running_kernels(20):
        for seed in range(12, 32):
            assert_same(call(compiled, seed), call(function, seed))
    assert (counted.captures, counted.eager_calls) == (0, 0)


def test_an_input_that_was_empty_may_later_share_memory_with_a_written_one():
    def function(x, y):
        x.add_(1)
        return y * 2

    compiled = firstlight.compile(function)
    for rows in (3, 0):
        compiled(torch.zeros(4, 2), torch.zeros(rows, 2))
    x = torch.zeros(4, 2)
    assert compiled(x, x[:3]).tolist() == [[2, 2]] * 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_kernels_that_were_tuned_for_many_rows(dtype):
    weight = torch.randn(96, 96).div(10).to(dtype)

    def function(x, few, many):
        return x[few].sin(), (x[many.nonzero()[:, 0]] @ weight).softmax(0)

    x, places = torch.randn(40_000, 96).to(dtype), torch.arange(40_000)
    compiled = firstlight.compile(function)
    with counting() as counted, running_kernels(4):
        for count in (39_000, 40_000, 0, 1, 2, 33):
            args = x, places < 3, places < count
            torch.testing.assert_close(compiled(*args), function(*args))
    assert (counted.captures, counted.eager_calls) == (2, 0)


@pytest.mark.filterwarnings("ignore::firstlight.FallbackWarning")
@pytest.mark.parametrize("name", ["scattered", "assigned", "gated", "norm"])
def test_a_second_gradient(name, monkeypatch):
    monkeypatch.setenv("_FIRSTLIGHT_ALLOW", "EAGER_BACKWARD")

    def differentiated(function, count):
        torch.manual_seed(count)
        x, mask = picking(count)
        (slope,) = torch.autograd.grad(function(x, mask).square().sum(), x, create_graph=True)
        return list(torch.autograd.grad(slope.square().sum(), (x, WEIGHT)))

    compiled = firstlight.compile(ANY_COUNT[name])
    for count in (5, 3, 0, 1, 4):
        assert_same(differentiated(compiled, count), differentiated(ANY_COUNT[name], count))
