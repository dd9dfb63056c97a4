"""Past each limit a call gives eager's result, and says why it runs eagerly."""

import gc
import sys
import warnings

import pytest
import torch
from public import assert_replays, counting

import firstlight
from firstlight.capture import recorder
from firstlight.interpreter import machine

RECOMPILE_LIMIT = 16


def loop(count, at_the_end=lambda: None):
    def function(x):
        for _ in range(count):
            x = x + 1
        at_the_end()
        return x

    return function


def test_a_loop_of_too_many_ops_warns_before_it_ends_and_is_not_recorded_again(monkeypatch):
    monkeypatch.setattr(recorder, "MAX_NODES", 100)
    assert_replays(firstlight.compile(loop(100)), loop(100))
    warnings_so_far = []
    with pytest.warns(firstlight.FallbackWarning, match="over 100 ops") as caught:
        compiled = firstlight.compile(loop(1000, lambda: warnings_so_far.append(len(caught))))
        with counting() as counts:
            assert [compiled(torch.tensor(i)).item() for i in range(3)] == [1000, 1001, 1002]
    assert warnings_so_far == [1, 1, 1]
    assert (counts.captures, counts.eager_calls) == (0, 3)


def test_a_loop_on_course_for_too_many_ops_warns_long_before_the_limit(monkeypatch):
    monkeypatch.setattr(recorder, "MAX_NODES", 1000)
    iterations = []

    def function(x):
        for _ in range(3):
            for iteration in range(2000):
                x = x + 1
                iterations.append(iteration)
        return x

    iterations_until_warned = []
    monkeypatch.setattr(
        warnings, "showwarning", lambda *_: iterations_until_warned.append(len(iterations))
    )
    warnings.simplefilter("always")
    assert firstlight.compile(function)(torch.tensor(0)).item() == 6000
    assert len(iterations_until_warned) == 1 and iterations_until_warned[0] < 50


def test_a_loop_that_ends_on_a_value_is_not_judged_by_the_iterations_it_has_left(monkeypatch):
    monkeypatch.setattr(recorder, "MAX_NODES", 1000)

    def function(x):
        for _ in range(10**9):
            x = x / 2
            if x.abs().max() < 1e-6:
                break
        return x

    compiled, x = firstlight.compile(function, fullgraph=True), torch.tensor([1.0, 0.5])
    compiled(x)
    with counting() as counts:
        assert torch.equal(compiled(-x), function(-x))
    assert counts.replays == 1


def test_a_loop_of_too_much_python_runs_eagerly(monkeypatch):
    monkeypatch.setattr(machine, "MAX_STEPS", 1000)
    compiled = firstlight.compile(lambda x: x + sum([i % 7 for i in range(7000)]))
    with pytest.warns(firstlight.FallbackWarning, match="too much Python"):
        assert [compiled(torch.tensor(i)).item() for i in range(2)] == [21000, 21001]


def nested(x, depth):
    return nested(x + 1, depth - 1) if depth else x


def test_calls_nest_almost_as_deep_as_python_allows():
    depth = sys.getrecursionlimit() - 200
    assert_replays(firstlight.compile(lambda x: nested(x, depth)), lambda x: nested(x, depth))
    with pytest.raises(RecursionError):
        firstlight.compile(nested)(torch.ones(1), 3 * depth)


def test_past_the_last_capture_old_ones_replay_and_new_calls_run_eagerly():
    compiled = firstlight.compile(lambda x: x * 2)
    for rank in range(RECOMPILE_LIMIT):
        compiled(torch.ones([1] * rank))
    with counting() as counts, pytest.warns(firstlight.FallbackWarning, match="captures were made"):
        assert compiled(torch.ones([1] * RECOMPILE_LIMIT)).item() == 2
        assert compiled(torch.tensor([3.0])).item() == 6
    assert (counts.captures, counts.replays, counts.eager_calls) == (0, 1, 1)


@pytest.mark.filterwarnings("ignore")
def test_garbage_is_collected_in_the_rest_of_a_call_that_is_too_long(monkeypatch):
    monkeypatch.setattr(recorder, "MAX_NODES", 100)
    was_collecting = []
    firstlight.compile(loop(1000, lambda: was_collecting.append(gc.get_threshold()[0] > 0)))(
        torch.ones(1)
    )
    assert was_collecting == [True] and gc.get_threshold()[0] > 0
