"""A call that cannot be recorded ends one region and starts the next."""

import contextlib
import contextvars
import io
import logging
import random
import time

import numpy as np
import pytest
import torch
from side_by_side import assert_same, leaf, observed
from torch import nn

import firstlight

pytestmark = pytest.mark.filterwarnings("error::firstlight.FallbackWarning")


def compare(setup, calls=6, compiled_ops=None, eager_calls=0):
    """After warm-up, each call replays graphs with this many ops in all, and captures nothing."""

    def run(compile):
        torch.manual_seed(0)
        random.seed(0)
        step, seen = setup(compile), []
        for _ in range(calls):
            before = firstlight.stats(), replayed_ops()
            with contextlib.redirect_stdout(io.StringIO()) as output:
                seen.append([observed(step()), output.getvalue(), torch.is_grad_enabled()])
        return seen, before

    def compile(target):
        made.append(firstlight.compile(target))
        return made[-1]

    def replayed_ops():
        return sum(g.ops * g.replays for c in made for g in firstlight.explain(c).graphs)

    made = []
    expected, _ = run(lambda target: target)
    actual, (stats, ops) = run(compile)
    assert_same(actual, expected)
    now = firstlight.stats()
    assert (now.captures, now.eager_calls) == (stats.captures, stats.eager_calls + eager_calls)
    assert replayed_ops() > ops
    assert compiled_ops in (None, replayed_ops() - ops)
    return made


def feeding(program):
    def setup(compile):
        f = compile(program)
        return lambda: f(torch.randint(9, (3,)).float())

    return setup


def shout(x):
    print("at", x)
    return x.neg()


def in_calls(x):
    return 1 + shout(shout(x.sin()).cos())


def in_loops(x):
    for i, (a, b) in enumerate(zip([1, 2, 3], {"p": 4, "q": 5, "r": 6}.values(), strict=True)):
        for _ in reversed(range(2)):
            x = shout(x * a + b + i)
    return [shout(x + k) for k in (1, 2)]


def in_a_list_that_grows(x):
    queue = [2.0]
    for scale in queue:
        x = shout(x * scale)
        if len(queue) < 3:
            queue.append(scale + 1)
    return x


def in_with_and_try(x):
    with torch.no_grad(), torch.autocast("cpu"):
        try:
            y = shout(x[None] @ x[:, None])
        finally:
            x = x + 1
        return y @ y, x, torch.is_grad_enabled()


def caught_from_a_graph_break(x):
    try:
        x = x + 1
        np.linalg.inv(np.zeros((2, 2)))
    except np.linalg.LinAlgError:
        x = x * 2
    return x - 1


def through_numpy(x):
    return torch.from_numpy(np.sort(x.exp().numpy())).log() + x


def with_python_random(x):
    return (x + 1) * random.random() + (time.time() > 0)


def with_logging(x):
    y = x + 1
    logging.getLogger(__name__).warning("value %s", f"{y}")
    return y * 2


def under_a_generator(x):
    def twice(y):
        yield shout(y)
        yield shout(y + 1)

    def inner(y):
        for value in twice(y):
            y = y + value
        return y

    return inner(x.sin()).cos()


variable = contextvars.ContextVar("variable", default=1.0)


def with_a_context_variable(x):
    token = variable.set(3.0)
    try:
        x = shout(x * variable.get())
        return x * variable.get()
    finally:
        variable.reset(token)


def with_closures_and_keywords(x):
    total = x * 0

    def add(y, *, scale):
        nonlocal total
        total = total + y * scale
        print(total, end="!", sep="")

    add(x, scale=2)
    add(total, scale=shout(x))
    return total


@pytest.mark.parametrize(
    ("program", "ops"),
    [
        (in_calls, 5),
        (in_loops, None),
        (in_a_list_that_grows, None),
        (in_with_and_try, None),
        (caught_from_a_graph_break, None),
        (through_numpy, 3),
        (with_python_random, None),
        (with_logging, 2),
        (under_a_generator, None),
        (with_a_context_variable, 3),
        (with_closures_and_keywords, None),
    ],
)
def test_the_code_around_a_graph_break_is_compiled(program, ops):
    compare(feeding(program), calls=8, compiled_ops=ops)
    assert variable.get() == 1.0


def test_a_disabled_function_runs_in_its_place():
    disabled = firstlight.disable(shout)
    (compiled,) = compare(feeding(lambda x: disabled(x + 1) * 2), compiled_ops=2, eager_calls=1)
    assert firstlight.explain(compiled).graphs[0].split.reason == "DISABLED"


def test_an_outside_iterator_advances_once_for_each_use():
    def setup(compile):
        scales = (float(i) for i in range(99))
        return feeding(lambda x: (x + next(scales)) * next(scales))(compile)

    compare(setup)


class Chatty(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.drop = nn.Linear(4, 4), nn.Dropout(0.2)

    def forward(self, x):
        hidden = self.linear(x).tanh()
        print("layer")
        return x + self.drop(hidden)


def test_layers_share_their_regions_and_gradients_flow_through():
    def setup(compile):
        net = nn.Sequential(*[Chatty() for _ in range(40)])
        f = compile(net)

        def step():
            x = leaf(2, 4)
            out = f(x)
            return out, torch.autograd.grad(out.mean(), (x, net[0].linear.weight))

        return step

    (compiled,) = compare(setup, calls=3)
    assert len(firstlight.explain(compiled).graphs) <= 6


def test_a_loop_until_convergence_reuses_one_region():
    def setup(compile):
        def root(a):
            x = a
            while (x * x - a).abs().max() > 1e-3 * a.max():
                x = (x + a / x) / 2
            return x

        f = compile(root)
        return lambda: f(torch.rand(3) * 10 ** torch.randint(12, ()) + 1)

    (compiled,) = compare(setup, calls=30)
    assert len(firstlight.explain(compiled).graphs) <= 5


def test_an_error_at_a_graph_break_has_the_users_traceback_and_state():
    def program(x):
        with torch.no_grad():
            x.add_(1)
            np.zeros(-int(x.sum() > 2))
        return x * 2

    f, x = firstlight.compile(program), torch.zeros(1)
    f(x), f(x)
    with pytest.raises(ValueError, match="negative") as caught:
        f(x)
    assert (x.item(), torch.is_grad_enabled()) == (3, True)
    assert "np.zeros" in str(caught.traceback[-1].statement)


@pytest.mark.filterwarnings("default::firstlight.FallbackWarning")
def test_a_call_that_is_all_graph_breaks_is_left_whole():
    def program(x):
        for _ in range(200):
            x = x + random.random()
        return x

    f, x = firstlight.compile(program), torch.zeros(1)
    with pytest.warns(firstlight.FallbackWarning, match="random"):
        for _ in range(3):
            random.seed(0)
            result = f(x)
    random.seed(0)
    torch.testing.assert_close(result, program(x))
    assert not firstlight.explain(f).graphs
