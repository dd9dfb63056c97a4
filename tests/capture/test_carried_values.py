"""Calls that differ only in what they carry along settle, and give this call's values."""

import collections
import contextlib
import functools
import io
import pathlib
import time

import numpy as np
import pytest
import torch
from public import counting, running_kernels
from side_by_side import as_in_eager, assert_same, leaf, observed
from torch import nn
from torch.autograd import Variable
from torch.utils.data import default_collate

import firstlight

Batch = collections.namedtuple("Batch", "x step name")
WARM_UP, CALLS = 6, 12
RATES = [1 / (i + 2) for i in range(CALLS)]


def assert_settles(make, arguments, most=3, **options):
    """`make()` gives the callable. After a few calls, all are replays that agree with eager."""
    eager, compiled = make(), firstlight.compile(make(), **options)

    def call(i):
        args = arguments(i)
        assert_same(observed(compiled(*args)), observed(eager(*args)))

    with counting() as early:
        for i in range(WARM_UP):
            call(i)
    with counting() as late, running_kernels(CALLS - WARM_UP):
        for i in range(WARM_UP, CALLS):
            call(i)
    assert early.captures <= most
    assert (late.captures, late.eager_calls) == (0, 0)


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def moved(batch):
    return {k: v.float() if torch.is_tensor(v) else v for k, v in batch.items()}


def unpacking(batch):
    x, names = batch
    return x.sin(), names


def collated(i):
    return default_collate([(torch.randn(3), f"{i}-{k}.png") for k in range(2 + i % 4)])


CASES = {
    "an unused index": (lambda b: (b[0] * 2, b[1]), lambda i: (torch.randn(3), i)),
    "a used number": (lambda b: b[0] * b[1] + b[2], lambda i: (torch.randn(3), i, 0.1 * i)),
    "a used size": (lambda b: b[0].repeat(b[1]) + 1, lambda i: (torch.randn(3), i + 2)),
    "numbers in a list": (lambda b: sum(b[0] * w for w in b[1]), lambda i: [leaf(), [i, i / 2]]),
    "a named tuple": (
        lambda b: b._replace(x=b.x * b.step),
        lambda i: Batch(torch.randn(3), i, f"{i}.png"),
    ),
    "a collated batch": (unpacking, collated),
    "a dict": (
        lambda b: moved(b) | {"y": b["x"] + 1},
        lambda i: {"x": torch.randn(3), "id": b"id%d" % i, "path": pathlib.Path(str(i)), "i": i},
    ),
    "a slice": (lambda b: b[0][b[1]] * 2, lambda i: (torch.randn(30), slice(i, i + 3))),
    "a range": (lambda b: (b[0] * 2, b[1]), lambda i: (torch.randn(3), range(i))),
    "a count of names": (lambda b: (b[0] / len(b[1]), b[1][0]), collated),
    "results by name": (
        lambda b: dict(zip(b[1], b[0].sin(), strict=True)),
        lambda i: (torch.randn(2, 3), [f"{i}.png", f"{i}.jpg"]),
    ),
    "a table of rates": (lambda b: b[0] * RATES[b[1]], lambda i: (torch.randn(3), i)),
    "an array": (lambda b: (b[0] + 1, type(b[1])), lambda i: (torch.randn(3), np.arange(i))),
}


@pytest.mark.parametrize("case", CASES)
def test_a_batch_settles(case):
    function, batch = CASES[case]
    assert_settles(lambda: function, lambda i: (batch(i),), fullgraph=True)


def test_tuples_that_reach_torch_are_guarded():
    def function(x, rows, dims, parts):
        return torch.tensor(rows) + x.sum(dims).sum() + torch.cat(parts).sum()

    compiled, x = firstlight.compile(function, fullgraph=True), torch.randn(2, 3, 4)
    with running_kernels():
        for n in (1, 2, 3, 2, 1, 3, 2):
            args = x, [(n,) * n, (0.5,) * n], (0, 1, 2)[:n], tuple(torch.randn(n, 2))
            torch.testing.assert_close(compiled(*args), function(*args))


def test_a_changing_template_formats_a_tensor():
    compiled = firstlight.compile(lambda x, template: template % x.sum(), backend="aten")
    for i in range(3):
        assert compiled(torch.ones(2), f"step {i}: %.1f") == f"step {i}: 2.0"


class Stepping(nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = []

    @logged
    def forward(self, x, step, *rest, **named):
        y = x.sin()
        time.time()
        self.seen.append((step, rest, named))
        return (y * step).tanh(), self.seen[-1]


def test_arguments_cross_a_graph_break_in_a_module():
    assert_settles(Stepping, lambda i: (torch.randn(3), i, f"{i}.png", (i,) * (i + 1)), most=6)


def test_a_variable_that_a_region_never_loads_has_no_guard():
    def function(x, extra):
        y = x.sin()
        time.time()
        y = y.cos()
        time.time()
        return y + 1, extra

    compiled, extras = firstlight.compile(function), [None, 1, "a", torch.ones(2), (), 2.5]
    for extra in extras:
        with running_kernels(0) if extra is not None else contextlib.nullcontext():
            y, returned = compiled(x := torch.randn(3), extra)
        torch.testing.assert_close(y, x.sin().cos() + 1)
        assert returned is extra
    graphs = firstlight.explain(compiled).graphs
    assert len(graphs) == 2 * len(extras) + 1


def test_a_resumed_frame_shows_its_variables():
    def function(x, name, fails):
        y = x.sin()
        print(end="", file=io.StringIO())
        if fails:
            raise KeyError(y.shape)
        return y + 1, locals()["name"]

    compiled = firstlight.compile(function)
    assert [compiled(torch.ones(2), f"n{i}", False)[1] for i in range(4)] == [
        "n0",
        "n1",
        "n2",
        "n3",
    ]
    with pytest.raises(KeyError) as caught:
        compiled(torch.ones(2), "last", True)
    assert caught.traceback[-1].locals["name"] == "last"


@pytest.mark.parametrize("outer", [torch.float16, torch.bfloat16])
def test_nested_autocast_settles(outer):
    def function(x, w):
        with torch.autocast("cpu", dtype=outer, cache_enabled=False):
            y = x @ w
            with torch.autocast("cpu", enabled=False):
                z = y.float() @ w + 1
            with torch.autocast("cpu"):
                return (z @ w).dtype, torch.get_autocast_dtype("cpu"), z

    arguments = lambda i: (torch.randn(2, 4), torch.eye(4))  # noqa: E731
    assert_settles(lambda: function, arguments, most=1, fullgraph=True)


def test_autocast_takes_the_dtype_that_each_call_finds():
    def function(x):
        with torch.autocast("cpu"):
            return x @ x

    compiled = firstlight.compile(function, fullgraph=True)
    for dtype in (torch.bfloat16, torch.float16) * 2:
        with torch.autocast("cpu", dtype=dtype, enabled=False):
            assert compiled(torch.ones(2, 2)).dtype is dtype
            assert torch.get_autocast_dtype("cpu") is dtype


@as_in_eager(kernels=2)
def test_variable_detaches(compile):
    def function(x):
        weight = Variable(x * 2, requires_grad=True)
        return Variable(x.exp()) * weight + x + Variable(torch.zeros(x.shape)), weight

    compiled = compile(function)

    def step():
        y, weight = compiled(x := leaf())
        y.sum().backward()
        return y, x.grad, weight, weight.grad

    return step


@as_in_eager(kernels=2)
def test_a_template_on_meta_gets_kernels(compile):
    template = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).to("meta")
    compiled = compile(lambda weights, x: torch.func.functional_call(template, weights, (x,)))

    def step():
        weights = {"0.weight": leaf(4, 4), "0.bias": leaf(4)}
        y = compiled(weights, torch.randn(2, 4))
        y.sum().backward()
        return y, [x.grad for x in weights.values()], template[0].weight.is_meta

    return step
