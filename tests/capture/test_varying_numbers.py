"""Python numbers that change from call to call, or come from tensors, need no new capture."""

import functools
import math
import random

import pytest
import torch
from side_by_side import compare, failure_of, leaf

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
