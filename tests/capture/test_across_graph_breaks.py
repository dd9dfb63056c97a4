"""What lives across a graph break: text that changes, generators, iterators and open states."""

import collections
import contextlib
import io
import itertools
import time

import numpy as np
import pytest
import torch
from capture.test_regions import compare, feeding
from torch import nn

import firstlight

pytestmark = pytest.mark.filterwarnings("error::firstlight.FallbackWarning")


def with_a_loss_in_its_lines(x):
    loss = x.sum()
    line = f"loss {loss.item():.3f} {loss:.1f} " + "%d|%.2f" % (loss.item(), float(loss))  # noqa: UP031
    print(line)
    x = x * 2
    print("again", ", ".join([line, "{}!".format(line)]))  # noqa: UP032
    return x + 1, line


def with_a_clock(x):
    start, stamp = time.time(), str(time.time_ns())
    x = x.sin()
    print(time.time() >= start)
    return x * 2, bool(stamp)


def with_numpy_scalars(x):
    mean = (x + 1).numpy().mean()
    return x * mean + np.sqrt(mean) / 2


def with_a_list_of_floats(x):
    return x * (x + 1).tolist()[0]


def with_an_integer_from_a_tensor(x):
    return x.sin() * int(x.square().sum())


@contextlib.contextmanager
def scope(log, name):
    log.append(name)
    try:
        yield 2
    finally:
        log.append(f"/{name}")


def in_a_generators_context(x):
    log = []
    with contextlib.suppress(KeyError), scope(log, "a") as scale, scope(log, "b"):
        x = x * scale
        print(x)
        x = x + 1
        raise KeyError
    return x * 3, log


def with_a_coroutine(x):
    def accumulate(total):
        try:
            while True:
                total = total + (yield total)
        except ValueError:
            return -total

    def delegate():
        yield (yield from accumulate(1))

    worker = delegate()
    next(worker)
    first = worker.send(x * 2)
    print(1)
    second = worker.send(x + 1)
    print(2)
    return first + second + worker.throw(ValueError)


NET = nn.Sequential(nn.Linear(3, 3), nn.Sequential(nn.Tanh(), nn.Linear(3, 3)))


def over_parameters(x):
    for name, weight in NET.named_parameters():
        x = x + weight.sum()
        print(name)
    return x


def over_other_iterators(x):
    for a, b in itertools.product([1, 2], collections.deque([3, 4])):
        x = x * a + b
        print(a)
    for key, value in {"p": 5, "q": 6}.items():
        x = x - value
        print(key)
    return x


def over_more_than_guards_foresee(x):
    for i, value in enumerate(range(100, 180)):
        if i == 0:
            print(value)
        x = x + value
    return x


def in_a_handler(x):
    try:
        x = x + 1
        {}["key"]
    except KeyError as error:
        print("caught", error)
    return x * 3


@torch.inference_mode()
def in_inference_mode(x):
    y = x.sin()
    print(y.is_inference())
    return y * 2


@pytest.mark.parametrize(
    "program",
    [
        *(with_a_loss_in_its_lines, with_a_clock, with_numpy_scalars, with_a_list_of_floats),
        *(with_an_integer_from_a_tensor, in_a_generators_context, with_a_coroutine),
        *(over_parameters, over_other_iterators, over_more_than_guards_foresee),
        *(in_a_handler, in_inference_mode),
    ],
)
def test_it_settles(program):
    compare(feeding(program), calls=8)


def test_a_tensor_that_nothing_reads_after_a_graph_break_is_not_stored():
    def program(x):
        unread, view, in_handler, in_loop = x.exp(), x[1:], x.sin(), x.cos()
        y = unread + view.sum()
        for _ in range(2):
            y = y + in_loop
            print(end="")
        try:
            x.add_(1)  # A view that was still alive would share its memory.
            raise KeyError
        except KeyError:
            return y * in_handler

    compare(feeding(program))


def test_a_line_for_a_log_needs_no_graph_break():
    log, steps = [], [0]

    def program(x):
        steps[0] += 1
        log.append(f"step {steps[0]}: {x.sum().item():.1f}")
        return x * 2

    f = firstlight.compile(program, fullgraph=True)
    for n in range(12):
        f(torch.full((2,), n / 2))
    assert log == [f"step {n + 1}: {n:.1f}" for n in range(12)]
    assert [graph.replays for graph in firstlight.explain(f).graphs] == [0, 10]


def test_a_string_that_varies_is_guarded_wherever_it_matters():
    def program(x, name):
        choices = {"aa": x.sin(), "bb": x.cos()}
        return choices.get(name, x) * getattr(torch, name, torch.neg)(x) + len(f"{name}!")

    f = firstlight.compile(program, fullgraph=True, backend="aten")
    for name in ["aa", "bb", "abs", "exp", "none"] * 2:
        x = torch.randn(3)
        torch.testing.assert_close(f(x, name), program(x, name))
    assert sum(graph.replays for graph in firstlight.explain(f).graphs) == 5


def test_a_progress_bar_runs_whole():
    tqdm = pytest.importorskip("tqdm").tqdm

    def program(x):
        for i in (bar := tqdm(range(3), file=io.StringIO())):
            x = x * 2 + i
            bar.set_postfix(total=x.sum().item())
        return x

    compare(feeding(program))


def test_a_use_of_a_value_that_never_settles_becomes_a_graph_break():
    def setup(compile):
        history = {}

        def program(x):
            y = x.sin()
            history[f"step {len(history)}"] = y
            return y.cos()

        return feeding(program)(compile)

    compare(setup, calls=12)


def test_an_object_of_the_programs_is_finalized_where_it_is_dropped():
    log = []

    class Noisy:
        def __del__(self):
            log.append("freed")

    def program(x):
        noisy = Noisy()
        del noisy
        log.append("after")
        return x + 1

    f = firstlight.compile(program)
    with pytest.warns(firstlight.FallbackWarning, match="freed"):
        for _ in range(3):
            f(torch.ones(1))
    assert log == ["freed", "after"] * 3
