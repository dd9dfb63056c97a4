"""Python numbers that change from call to call, or come from tensors, need no new capture."""

import functools
import math
import random

import pytest
import torch
from side_by_side import compare, failure_of, leaf
from torch.utils.checkpoint import checkpoint

import firstlight

CALLS = 12


def captures_of(setup, calls=CALLS, **options):
    before = firstlight.stats().captures
    compare(setup, calls=calls, **options)
    return firstlight.stats().captures - before


USES = {
    "arithmetic": lambda x, s: (x * s + s) / (s + 2) - (1 - s) / x,
    "in place": lambda x, s: x.clone().mul_(s).add_(s).sub_(x, alpha=s).div_(s + 1),
    "scaled operands": lambda x, s: (
        x.add(x, alpha=s).addcmul(x, x, value=s).addcdiv(x, x, value=-s)
    ),
    "lerp": lambda x, s: torch.lerp(x, x * x, s),
    "comparison": lambda x, s: (x > s) & (x.clamp_min(s) != s),
    "fills": lambda x, s: x.masked_fill(x > 1, s) + torch.full((5,), s) + torch.tensor(s),
    "functions": lambda x, s: x * (math.sqrt(s) + math.cos(s) + 0.9**s + abs(-s)),
    "lists": lambda x, s: torch._foreach_addcmul([x, x], [x, x], [x, x], [s, 2 * s]),
    "results": lambda x, s: (x + 1, s * 2, [(s, "label")]),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("source", ["argument", "attribute", "tensor"])
@pytest.mark.parametrize("use", USES)
def test_a_float_that_varies(use, source, dtype):
    def setup(compile):
        state = functools.partial(id)
        programs = {
            "argument": lambda x, s: USES[use](x, s),
            "attribute": lambda x, _: USES[use](x, state.pair[0]),
            "tensor": lambda x, s: USES[use](x, s.item()),
        }
        f = compile(programs[source])

        def step():
            s = torch.rand(1, dtype=torch.float64) + 0.1
            state.pair = (s.item(), 1.0)
            x = torch.rand(5, dtype=dtype) + 0.5
            results = f(x, {"argument": s.item(), "tensor": s}.get(source))
            return [torch.tensor(r) if type(r) is float else r for r in results][:2]

        return step

    assert captures_of(setup) <= 2


def test_a_counter_and_a_branch_on_it():
    def setup(compile):
        state = {"calls": 0}

        def count(x):
            state["calls"] += 1
            return x / (1 - 0.9 ** state["calls"]) if state["calls"] % 3 else x

        f = compile(count)
        return lambda: (f(torch.randn(3)), state["calls"], type(state["calls"]))

    assert captures_of(setup, calls=300) <= 3


PINNING = {
    "size": lambda x, n, box: x.new_ones(n),
    "index": lambda x, n, box: x * (1, 2, 3)[n] * [4, 5, 6][n],
    "range": lambda x, n, box: sum(x * i for i in range(n + 1)),
    "key": lambda x, n, box: x * {0: 7, 1: 8, 2: 9}[n],
    "text": lambda x, n, box: (x + 1, f"{n}" * n),
    "slice": lambda x, n, box: x[:n] + 1,
    "membership": lambda x, n, box: x * (n in (1, 5)),
    "power": lambda x, n, box: x**n * 2**n,
    "whole dict": lambda x, n, box: x * box["n"] + sum(box.values()),
    "popped": lambda x, n, box: x * box["n"] + box.pop("n"),
    "restored": lambda x, n, box: (x * box["n"], box.update(n=1)),
    "integer tensor": lambda x, n, box: x.long() * n,
}


@pytest.mark.parametrize("use", PINNING)
def test_any_other_use_holds_the_number_to_its_value(use):
    def setup(compile):
        f, choose = compile(PINNING[use]), random.Random(0)

        def step():
            box = {"n": choose.randrange(3)}
            return f(torch.randn(3) * 9, choose.randrange(3), box), box

        return step

    compare(setup, calls=40)


def test_arithmetic_that_raises_in_python_still_does():
    def setup(compile):
        f, values = compile(lambda x: x * (1 / x.sum().item())), iter([1.0, 2.0, 0.0, 3.0])

        def step():
            try:
                return f(torch.tensor([next(values)]))
            except ZeroDivisionError:
                return "raised"

        return step

    assert captures_of(setup, calls=4) == 1


def test_a_branch_on_a_float_from_a_tensor_keeps_a_graph_for_each_way():
    def setup(compile):
        log = []

        def program(x):
            total = float(x.sum())
            log.append(total // 1 if total > 100 else round(1.5))
            return x * total if total > 0 else x - total

        f = compile(program)
        return lambda: (f(torch.randn(4)), log)

    assert captures_of(setup, calls=20) == 2


@pytest.mark.falls_back("EAGER_BACKWARD")
def test_a_number_that_varies_reaches_the_first_and_second_gradient():
    def setup(compile):
        f = compile(lambda x, beta: (x.sin() * beta).exp().sum())

        def step():
            x = leaf()
            loss = f(x, torch.rand(()).item())
            first = torch.autograd.grad(loss, x, retain_graph=True)
            (slope,) = torch.autograd.grad(loss, x, create_graph=True)
            return first, failure_of(torch.autograd.grad, slope.sum(), x)

        return step

    assert captures_of(setup) == 2


def test_dynamic_false_keeps_every_number_constant():
    def setup(compile):
        f, scales = compile(lambda x, s: x * s), iter([0.5, 1.5, 2.5, 0.5])
        return lambda: f(torch.randn(3), next(scales))

    assert captures_of(setup, calls=4, dynamic=False) == 3


def outcome_of(f, *args):
    try:
        return f(*args)
    except firstlight.CaptureError:
        raise
    except (RuntimeError, OverflowError) as error:
        return str(error)


CONVERSIONS = {
    "masked_fill": lambda x, s: x.masked_fill(x > 0, s),
    "fill_": lambda x, s: x.clone().fill_(s),
    "full_like": lambda x, s: torch.full_like(x, s) + x,
    "clamp_max": lambda x, s: x.clamp_max(s),
    "lerp": lambda x, s: x.lerp(x * 2, s),
    "alpha": lambda x, s: x.sub(x, alpha=s),
    "value": lambda x, s: x.addcdiv(x, x, value=s),
    "lists": lambda x, s: torch._foreach_add([x], [x], alpha=s),
    "operand": lambda x, s: x * s,
}
EXTREMES = {
    "float": [0.25, 0.5, 0.5, 1.0001, 7e4, 3.39e38, 3.4028235e38, -1e300, math.inf, math.nan],
    "int": [3, 4, 4, 70_000, 2**53 + 1, 2**64],
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("source", ["float", "int", "tensor"])
@pytest.mark.parametrize("use", CONVERSIONS)
def test_a_number_that_its_op_cannot_convert_raises_as_in_eager(use, source, dtype):
    numbers = EXTREMES["int" if source == "int" else "float"]

    def program(x, s):
        return CONVERSIONS[use](x, s.item() if source == "tensor" else s)

    def setup(compile):
        f, x, values = compile(program), torch.tensor([-2, 1, 3], dtype=dtype), iter(numbers)
        if source == "tensor":
            values = iter(torch.tensor(numbers, dtype=torch.float64))
        return lambda: outcome_of(f, x, next(values))

    compare(setup, calls=len(numbers))


CHECKPOINTED = {
    "scaling": lambda x, s: ((x / s).sin() * s + s).cos() / (s / x.exp()),
    "in place": lambda x, s: x.sin().mul_(s).add_(x, alpha=s).cos(),
    "size": lambda x, s: (x * len(x) ** -0.5).sin() * len(x),
    "fills": lambda x, s: (x.masked_fill(x > s, s) * torch.full_like(x, s) * torch.tensor(s)).sin(),
    "read from a tensor": lambda x, s: (x / x.detach().abs().max().item()).sin(),
}
SAVING_OTHERWISE = {
    "lerp": lambda x, s: x.lerp(x.sin(), s).cos(),
    "value": lambda x, s: x.addcmul(x.sin(), x.cos(), value=s).cos(),
    "clamp": lambda x, s: x.clamp_min(s).sin(),
}


def checkpointed(body, place, is_reentrant, settings):
    def setup(compile):
        run, calls = functools.partial(checkpoint, use_reentrant=is_reentrant), iter(settings)
        if place == "inside":
            f = compile(lambda x, s: run(lambda t: body(t, s), x) * s)
        else:
            f = functools.partial(run, compile(body))

        def step():
            size, number = next(calls)
            x = leaf(size)
            y = f(x, number)
            y.backward(torch.randn(size))
            return y, x.grad

        return step

    return setup


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize(
    ("place", "is_reentrant"), [("inside", False), ("inside", True), ("around", True)]
)
@pytest.mark.parametrize("use", CHECKPOINTED)
def test_a_number_varies_under_a_checkpoint(use, place, is_reentrant, dynamic):
    settings = [(4 + n, 0.5 + n / 16) for n in range(8)]
    setup = checkpointed(CHECKPOINTED[use], place, is_reentrant, settings)
    assert captures_of(setup, calls=len(settings), dynamic=dynamic) <= 4


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("place", ["inside", "around"])
@pytest.mark.parametrize("use", ["scaling", *SAVING_OTHERWISE])
def test_both_runs_of_a_checkpoint_save_the_same_tensors(use, place, dynamic):
    settings = [(4, 0.5), (4, 0.75), (5, 0.25)] * 3
    setup = checkpointed((CHECKPOINTED | SAVING_OTHERWISE)[use], place, False, settings)
    compare(setup, calls=len(settings), dynamic=dynamic)


@pytest.mark.filterwarnings("ignore::firstlight.FallbackWarning")
def test_a_graph_break_after_a_reentrant_checkpoint_leaves_gradients_on():
    def program(x, s):
        y = checkpoint(lambda t: t.sin() * s, x, use_reentrant=True)
        print(end="")
        return y.cos()

    f, before = firstlight.compile(program), firstlight.stats().replays
    for s in (0.5, 0.75, 1.25, 1.5):
        x = leaf()
        torch.testing.assert_close(*[g(x, s) for g in (f, program)])
        assert f(x, s).requires_grad and torch.is_grad_enabled()
    assert firstlight.stats().replays - before >= 8
