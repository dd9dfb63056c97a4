"""The share of tensor work that ran compiled, and the one warning that goes with it."""

import gc
import inspect
import logging
import re
import time
import types

import pytest
import torch
from outcomes import kernel_replays
from torch import nn

import firstlight
from firstlight.report import summary
from firstlight.runtime import turns

silent = pytest.mark.filterwarnings("error::firstlight.FallbackWarning")
quietly = pytest.mark.filterwarnings("ignore::firstlight.FallbackWarning")


def shares(compiled):
    """The whole share, the forward's and the backward's."""
    line = str(firstlight.explain(compiled)).splitlines()[1]
    return tuple(map(int, re.findall(r"(\d+)%", line)))


def advice(compiled):
    return str(firstlight.explain(compiled)).splitlines()[2]


def train(compiled, calls=5):
    for _ in range(calls):
        compiled(torch.randn(16, 64, requires_grad=True)).sum().backward()


def block():
    return nn.Sequential(nn.Linear(64, 64), nn.GELU())


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(i for i, line in enumerate(lines) if text in line)


@silent
def test_a_whole_graph_is_all_compiled_after_its_warm_up():
    compiled = firstlight.compile(block())
    train(compiled, 1)
    assert shares(compiled) == (0,)
    train(compiled, 20)
    assert kernel_replays(compiled) == 20
    assert shares(compiled) == (100, 100, 100)
    assert "after 1 warm-up capture" in firstlight.explain(compiled)._repr_html_()


@quietly
@pytest.mark.parametrize("disabled", [1, 2, 3])
def test_a_disabled_part_counts_by_its_work(disabled):
    blocks = [block() for _ in range(4)]
    head, tail = nn.Sequential(*blocks[disabled:]), nn.Sequential(*blocks[:disabled])
    tail = firstlight.disable(tail)
    compiled = firstlight.compile(lambda x: tail(head(x)))
    train(compiled)
    assert kernel_replays(compiled)
    assert shares(compiled) == pytest.approx([100 - 25 * disabled] * 3, abs=8)
    assert "[DISABLED]" in advice(compiled)


@silent
def test_replays_count_at_their_own_sizes_and_not_at_those_of_the_warm_up():
    head, last = nn.Sequential(block(), block(), block()), firstlight.disable(block())
    compiled = firstlight.compile(lambda x: last(head(x)))
    for rows in (2, 3, *[1024] * 16):
        compiled(torch.randn(rows, 64)).sum().backward()
    assert kernel_replays(compiled) == 16
    assert shares(compiled) == pytest.approx([75] * 3, abs=8)


@silent
def test_one_small_eager_op_is_never_rounded_away():
    first = firstlight.disable(lambda x: x[0, 0] + 1)
    compiled = firstlight.compile(lambda x: (x @ x).tanh() * first(x))
    for _ in range(12):
        compiled(torch.randn(256, 256))
    assert kernel_replays(compiled)
    assert shares(compiled) == (99, 99)


@silent
def test_work_that_no_sample_sees_still_rules_out_100():
    calls = []
    sometimes = firstlight.disable(lambda x: calls.append(0) or (len(calls) == 40 and x.sum()))
    compiled = firstlight.compile(lambda x: (x.sin(), sometimes(x))[0])
    for _ in range(45):
        compiled(torch.randn(4))
    assert kernel_replays(compiled)
    assert shares(compiled) == (99, 99)


@silent
def test_a_harmless_break_says_nothing(capsys):
    def step(x):
        y = x.sin() * 2 + x.cos()
        print(y, time.time())
        return y.tanh()

    compiled = firstlight.compile(step)
    for _ in range(20):
        compiled(torch.randn(8))
    assert kernel_replays(compiled)
    assert 70 < shares(compiled)[0] < 100
    assert f":{line_of(step, 'print')}: " in advice(compiled) and "Print or log" in advice(compiled)


@silent
def test_logging_a_tensor_counts_as_one_op():
    def step(x):
        logging.getLogger(__name__).error("%s", y := x.sin() * 2)
        return y.tanh()

    compiled = firstlight.compile(step)
    for _ in range(20):
        compiled(torch.randn(8))
    assert kernel_replays(compiled)
    assert 50 < shares(compiled)[0] < 100


@quietly
def test_calls_that_raise_are_not_all_warm_up():
    compiled = firstlight.compile(lambda x, text: x.sin() * int(text))
    for _ in range(30):
        with pytest.raises(ValueError, match="invalid literal"):
            compiled(torch.ones(4), "a")
    assert shares(compiled) == (0, 0) and "captures raise" in advice(compiled)


def test_the_largest_cause_leads_and_warns_once():
    small, large = firstlight.disable(torch.sin), firstlight.disable(block())

    def step(x):
        x = small(x * 2)
        return large(x) + 1

    compiled = firstlight.compile(step)
    with pytest.warns(firstlight.FallbackWarning, match="most of .*step runs eagerly") as caught:
        train(compiled, 40)
    assert kernel_replays(compiled)
    assert [(w.filename, w.lineno) for w in caught] == [(__file__, line_of(step, "large(x)"))]
    assert f":{line_of(step, 'large(x)')}: " in advice(compiled)


@quietly
def test_eager_calls_count_by_their_number():
    compiled = firstlight.compile(block())
    train(compiled, 4)
    with torch.autograd.set_detect_anomaly(True), torch.no_grad():
        for _ in range(9):
            compiled(torch.randn(16, 64))
    assert kernel_replays(compiled) == 3
    assert shares(compiled)[1:] == (25, 100)
    assert __file__ in advice(compiled) and "anomaly detection off" in advice(compiled)


@quietly
def test_traffic_that_never_settles_is_not_compiled():
    compiled = firstlight.compile(lambda rows: rows.sin(), dynamic=False, backend="aten")
    for size in range(2, 80):
        compiled(torch.ones(size))
    assert shares(compiled) == (0, 0)
    assert "100% of the work" in advice(compiled) and "'rows'" in advice(compiled)
    assert "Leave dynamic at None" in advice(compiled)


@pytest.mark.falls_back("EAGER_BACKWARD")
def test_an_eager_backward_counts_and_blames_no_line_of_torch():
    compiled = firstlight.compile(block())
    with pytest.warns(firstlight.FallbackWarning, match="create_graph") as caught:
        for _ in range(5):
            x = torch.randn(16, 64, requires_grad=True)
            torch.autograd.grad(compiled(x).sum(), x, create_graph=True)
    assert kernel_replays(compiled) == 4
    assert shares(compiled)[1:] == (100, 0)
    assert [warning.filename for warning in caught] == [__file__]


@silent
def test_the_backward_of_a_custom_function_is_eager():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, gradient):
            return 2 * gradient * ctx.saved_tensors[0]

    compiled = firstlight.compile(lambda x: Square.apply(x.sin()))
    for _ in range(3):
        compiled(torch.randn(4, requires_grad=True))
    assert shares(compiled) == (100, 100)
    train(compiled)
    assert kernel_replays(compiled)
    assert shares(compiled)[1] == 100 and 0 < shares(compiled)[2] < 80
    assert "Square" in advice(compiled)


@silent
def test_a_graph_on_aten_is_not_compiled():
    compiled = firstlight.compile(block(), backend="aten")
    train(compiled, 20)
    assert shares(compiled) == (0, 0, 0)
    assert "default backend" in advice(compiled)


@pytest.mark.parametrize("program", [lambda n: n + 1, lambda n: time.time() + n])
def test_a_callable_that_compiles_nothing_says_so_once(program):
    compiled = firstlight.compile(program)
    with pytest.warns(firstlight.FallbackWarning, match="compiles nothing") as caught:
        for _ in range(40):
            compiled(1)
    assert len(caught) == 1 and caught[0].filename == __file__


@silent
def test_a_compiled_call_inside_a_disabled_one_is_not_eager_work():
    inner = firstlight.compile(block())
    call_inner = firstlight.disable(lambda x: inner(x))
    outer = firstlight.compile(lambda x: call_inner(x.sin()).cos())
    for _ in range(10):
        outer(torch.randn(16, 64))
    assert kernel_replays(inner) == 9
    assert shares(outer)[0] >= 99 and shares(inner)[0] == 100


def test_the_process_remembers_callables_that_are_freed():
    firstlight.reset()
    eager = firstlight.disable(torch.cos)
    compiled = firstlight.compile(lambda x: eager(x.sin()))
    for _ in range(4):
        compiled(torch.ones(4))
    assert kernel_replays(compiled) == 3
    del compiled
    gc.collect()
    assert summary.last_words([summary.of_process()]).startswith("50% ")
    firstlight.reset()
    assert not any(summary.of_process().values())


@quietly
def test_a_backward_has_a_share_only_if_one_is_known_to_run():
    compiled = firstlight.compile(lambda x: firstlight.disable(torch.cos)(x))
    for _ in range(4):
        compiled(torch.ones(4, requires_grad=True))
    assert "(forward 0%, no compiled backward)" in str(firstlight.explain(compiled))


@silent
def test_waiting_for_the_capture_of_another_thread_says_nothing(monkeypatch):
    compiled = firstlight.compile(block())
    with monkeypatch.context() as patch:
        overdue = types.SimpleNamespace(wait=lambda *_: False)
        patch.setattr(turns, "of_another_thread", lambda region: overdue)
        train(compiled, 20)
    train(compiled)
    assert kernel_replays(compiled) == 4
    assert "another thread" in advice(compiled)


def test_a_graph_without_a_kernel_says_so_once():
    compiled = firstlight.compile(lambda z: torch.fft.fft(z) * z)
    with pytest.warns(firstlight.FallbackWarning, match="compiles nothing.*no op") as caught:
        for _ in range(40):
            compiled(torch.ones(8, dtype=torch.cfloat))
    assert len(caught) == 1 and shares(compiled) == (0, 0)


@silent
def test_an_idle_submodule_of_a_method_says_nothing():
    class Sampler(nn.Module):
        def __init__(self):
            super().__init__()
            self.step, self.drop = block(), nn.Dropout()

        def sample(self, x):
            for _ in range(40):
                x = self.drop(self.step(x))
            return x

    compiled = firstlight.compile(Sampler().eval())
    for _ in range(2):
        compiled.sample(torch.randn(16, 64))
    assert kernel_replays(compiled) > 40


def test_eager_work_that_only_the_warm_up_met_rules_out_100():
    rare = firstlight.disable(torch.cos)
    compiled = firstlight.compile(lambda x, is_rare: rare(x) if is_rare else x.sin())
    for is_rare in (False, False, True, False):
        compiled(torch.ones(4), is_rare)
    assert kernel_replays(compiled) == 2
    assert shares(compiled) == (99, 99) and "[DISABLED]" in advice(compiled)


@silent
def test_a_long_warm_up_does_not_blame_a_harmless_break():
    compiled = firstlight.compile(lambda x: (x.sin(), time.time()), dynamic=False)
    for size in [*range(2, 16), 2, 2]:
        compiled(torch.ones(size))
    assert kernel_replays(compiled) == 2
    assert "captured again" in advice(compiled)


@silent
def test_the_ops_that_a_method_runs_between_its_modules_count():
    class Sampler(nn.Module):
        def __init__(self):
            super().__init__()
            self.step = block()

        def sample(self, x):
            for _ in range(12):
                x = self.step(x).softmax(-1)
            return x

    compiled = firstlight.compile(Sampler())
    with torch.no_grad():
        compiled.sample(torch.randn(16, 64))
        assert shares(compiled)[0] == 99
        for _ in range(10):
            compiled.sample(torch.randn(16, 64))
    assert kernel_replays(compiled) > 120
    assert 70 < shares(compiled)[0] < 95
    assert "sample runs its own ops eagerly" in advice(compiled)
