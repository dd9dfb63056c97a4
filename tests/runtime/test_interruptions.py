"""Warnings, tracebacks, debuggers and Ctrl-C."""

import contextlib
import gc
import io
import itertools
import os
import pdb
import signal
import sys
import traceback
import warnings
from unittest import mock

import pytest
import torch
from public import compile_afresh
from torch.nn import functional

import firstlight

STRIDE = int(os.environ.get("INTERRUPT_DENSITY", "6"))


@pytest.fixture(autouse=True)
def ctrl_c_raises():
    """A shell starts its background jobs with Ctrl-C ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def warnings_of(f):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        f(torch.randn(4))
    return [(str(w.message), w.category, w.filename, w.lineno) for w in caught]


def warns_in_python(x):
    warnings.warn("of the caller", stacklevel=2)
    warnings.warn(DeprecationWarning("of an instance"), stacklevel=1)
    return functional.mse_loss(x, x[:, None])


def warns_in_a_binding(x):
    return torch.tensor(x) + 1


def warns_in_a_kernel(x):
    return x[:1].std(0) + torch.cov(x[:1])


@pytest.mark.parametrize("backend", ["native", "aten"])
@pytest.mark.parametrize("program", [warns_in_python, warns_in_a_binding, warns_in_a_kernel])
def test_each_call_gives_eagers_warnings_from_eagers_lines(program, backend, capfd):
    f, expected = firstlight.compile(program, fullgraph=True, backend=backend), warnings_of(program)
    assert expected
    assert [warnings_of(f) for _ in range(4)] == [expected] * 4
    assert sum(graph.replays for graph in firstlight.explain(f).graphs) >= 2
    assert not capfd.readouterr().err


def test_a_warning_that_torch_gives_once_is_not_repeated():
    f = firstlight.compile(lambda x: x[[[0, 1]]] + 1)  # indexing by nested lists is deprecated
    counts = [len(warnings_of(f)) for _ in range(4)]
    assert counts[2:] == [len(warnings_of(f.__wrapped__))] * 2
    assert firstlight.explain(f).graphs[-1].replays >= 2


def test_an_error_names_the_users_lines_in_a_first_call_and_after_replays():
    def look_up(table, rows):
        return table[rows] * 2

    def program(table, rows):
        return look_up(table + 1, rows)

    def lines(f):
        with pytest.raises(IndexError) as caught:
            f(torch.randn(3), torch.tensor([7]))
        frames = traceback.extract_tb(caught.tb)
        return [(x.name, x.lineno) for x in frames if x.filename == __file__], frames[-1].line

    f = firstlight.compile(program)
    assert lines(f) == lines(program)
    for _ in range(3):
        f(torch.randn(3), torch.tensor([1]))
    assert firstlight.explain(f).graphs[0].replays == 2
    assert lines(f) == lines(program)


def test_a_tracer_stays_on_and_hears_of_later_lines():
    def later():
        return 1

    def tracer(frame, event, arg):
        heard.append(frame.f_code)
        return tracer

    heard, previous, f = [], sys.gettrace(), firstlight.compile(lambda x: x.sin() + 1)
    inputs = torch.randn(3, 4)
    sys.settrace(tracer)
    try:
        results = [f(x) for x in inputs]
        later()
    finally:
        sys.settrace(previous)
    torch.testing.assert_close(torch.stack(results), inputs.sin() + 1)
    assert later.__code__ in heard
    assert firstlight.explain(f).graphs[0].replays == 2


def test_a_breakpoint_sees_the_variables_of_its_function(monkeypatch):
    def inspected(x):
        doubled = x * 2
        breakpoint()
        return doubled

    def debug():
        commands = io.StringIO("p doubled.tolist()\ncontinue\n")
        pdb.Pdb(stdin=commands, stdout=output, nosigint=True).set_trace(sys._getframe(1))

    output, f = io.StringIO(), firstlight.compile(lambda x: inspected(x + 1) + 1)
    monkeypatch.setattr(sys, "breakpointhook", debug)
    with warnings.catch_warnings(action="ignore"):
        assert [f(torch.tensor([n])).item() for n in range(3)] == [3, 5, 7]
    assert all(f"[{n}]" in output.getvalue() for n in (2, 4, 6))
    assert firstlight.explain(f).graphs[0].replays == 2


def torch_state():
    stacks = torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()
    flags = torch.is_grad_enabled(), torch._C._is_torch_function_enabled(), gc.isenabled()
    return stacks, flags, sys.gettrace(), signal.getsignal(signal.SIGINT), list(warnings.filters)


def interrupted(call, moment, counts=lambda code: True):
    """Send Ctrl-C as the call's nth function starts or returns. Return whether there was one."""
    events, dropped = itertools.count(), []

    def on_event(frame, event, arg):
        if event != "c_call" and counts(frame.f_code) and next(events) == moment:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    try:
        with mock.patch("sys.unraisablehook", lambda info: dropped.append(info.exc_type)):
            sys.setprofile(on_event)
            call()
            sys.setprofile(None)
    except KeyboardInterrupt:
        return True
    if dropped == [KeyboardInterrupt]:  # Python drops what a finalizer raises, in any program
        return True
    assert not dropped
    assert next(events) <= moment + 1, "the interrupt was lost"
    return False


def stepper(has_break):
    total, log = torch.zeros(2), []

    def step(x):
        with torch.no_grad(), torch.device("cpu"):
            total.add_(x)
            log.append(1)
            if has_break:
                print(end="")
            return total * torch.ones(2)

    return compile_afresh(step, backend="aten"), total, log


@pytest.mark.parametrize("has_break", [False, True])
def test_ctrl_c_never_separates_a_replays_writes_from_its_effects(has_break):
    f, total, log = stepper(has_break)
    for _ in range(3):
        f(torch.ones(2))
    before, captures = torch_state(), firstlight.stats().captures
    x, moment = torch.ones(2), 0
    while interrupted(lambda: f(x), moment):
        assert (torch_state(), total[0].item()) == (before, len(log)), moment
        moment += 1
    assert moment > 50
    assert firstlight.stats().captures == captures


@pytest.mark.parametrize("calls_before", [0, 1])
def test_ctrl_c_in_a_capture_or_a_build_leaves_the_callable_usable(calls_before):
    before, x, moment = torch_state(), torch.ones(2), 0
    while True:
        f, total, _ = stepper(has_break=True)
        for _ in range(calls_before):
            f(x)
        if not interrupted(lambda f=f: f(x), moment):
            break
        assert torch_state() == before, moment
        for _ in range(3):
            expected, replays = total + 1, firstlight.stats().replays
            assert torch.equal(f(x), expected), moment
        assert firstlight.stats().replays > replays, moment
        moment += 1 + moment // STRIDE
    assert moment > 200


@pytest.mark.parametrize(
    "counts",
    [
        lambda code: code.co_name in ("_ask_torch", "_pop_mode", "_push_mode"),
        lambda code: code.co_filename == contextlib.__file__ and code.co_name == "__exit__",
    ],
    ids=["while a mode is set aside", "as a block of the compiler ends"],
)
def test_ctrl_c_between_a_change_of_torchs_state_and_its_undoing(counts):
    before, x = torch_state(), torch.ones(2)
    for moment in itertools.count():
        f, _, _ = stepper(has_break=True)
        if not interrupted(lambda f=f: f(x), moment, counts):
            break
        assert torch_state() == before, moment
    assert moment > 10
