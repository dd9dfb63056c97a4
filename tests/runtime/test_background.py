"""With `background=True` no call waits for LLVM."""

import threading

import pytest
import torch
from public import assert_replays, counting, python, write
from side_by_side import compare

import firstlight
from firstlight.backends.cpu import jit


def fn(x):
    return (x * 0.6875).tanh()


@pytest.fixture
def gate(monkeypatch):
    """LLVM does nothing until this is set, and must not run on the test's thread."""
    jit.launcher()
    firstlight.reset()
    event, compile_module = threading.Event(), jit.compile_module

    def held(module):
        assert threading.current_thread() is not threading.main_thread()
        assert event.wait(60)
        return compile_module(module)

    monkeypatch.setattr(jit, "compile_module", held)
    yield event
    event.set()
    firstlight.wait()


def kernels(compiled):
    return firstlight.explain(compiled).graphs[0].kernels


def test_calls_replay_on_aten_until_the_kernels_are_there(gate):
    compiled, other = (firstlight.compile(f, background=True) for f in (fn, lambda x: fn(x) * 3))
    assert_replays(compiled, fn, is_native=False)
    assert_replays(other, lambda x: fn(x) * 3, is_native=False)
    assert (kernels(compiled), kernels(other), firstlight.stats().kernels_built) == (0, 0, 0)
    gate.set()
    firstlight.wait()
    assert (kernels(compiled), kernels(other), firstlight.stats().kernels_built) == (1, 1, 2)
    assert_replays(compiled, fn)


def test_a_later_call_takes_up_the_kernels_without_wait(gate):
    compiled = firstlight.compile(fn, background=True)
    assert_replays(compiled, fn, is_native=False)
    gate.set()
    for thread in threading.enumerate():
        if thread.name == "firstlight build":
            thread.join()
    assert_replays(compiled, fn)
    assert kernels(compiled) == 1


def test_a_backward_runs_on_kernels_that_came_after_its_forward(gate):
    def setup(compile):
        compiled, steps = compile(fn), iter(range(3))

        def step():
            x = torch.randn(7, requires_grad=True)
            y = compiled(x)
            if next(steps) == 1 and compiled is not fn:
                gate.set()
                firstlight.wait()
            return y, torch.autograd.grad(y.sum(), x)

        return step

    with counting() as counts:
        compare(setup, background=True)
    assert counts.kernels_built == 2


def test_a_build_that_fails_warns_and_leaves_the_graph_on_aten(monkeypatch):
    jit.launcher()
    firstlight.reset()
    monkeypatch.delenv("_FIRSTLIGHT_STRICT")
    monkeypatch.setattr(jit, "compile_module", lambda module: 1 / 0)
    compiled = firstlight.compile(fn, background=True)
    compiled(torch.randn(3, 4))
    with pytest.warns(firstlight.FallbackWarning, match="ZeroDivisionError"):
        firstlight.wait()
    with counting() as counts:
        torch.testing.assert_close(compiled(x := torch.randn(3, 4)), fn(x))
    assert (counts.captures, counts.replays, counts.eager_calls) == (0, 1, 1)


FORK_AND_EXIT = """
    import os, threading, time, torch, firstlight
    from firstlight.runtime.build import BackgroundJob

    torch.set_num_threads(1)  # torch's own pool does not survive a fork
    parent, run = os.getpid(), BackgroundJob._run

    def late(job):
        time.sleep(0.3 * (os.getpid() == parent))
        run(job)

    BackgroundJob._run = late

    def start_building(scale):
        def fn(x):
            for step in range(300):
                x = (x * scale + step).sin()
            return x * 0 + scale

        firstlight.reset()  # or an earlier closure's kernels would serve
        compiled = firstlight.compile(fn, background=True)
        for _ in range(2):
            compiled(torch.randn(64))
        assert threading.active_count() > 1
        return compiled

    # Before LLVM is loaded, before it is given the kernels, and while it works on them.
    for scale, delay in ((1.5, 0), (2.5, 0), (3.5, 0.32)):
        compiled = start_building(scale)
        time.sleep(delay)
        child = os.fork()
        firstlight.wait()
        assert firstlight.explain(compiled).graphs[0].kernels > 0
        assert compiled(torch.randn(64)).eq(scale).all()
        if not child:
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    start_building(4.5)
    print("exiting")
"""


def test_the_process_forks_and_exits_in_the_middle_of_a_build(tmp_path):
    done = python(write(tmp_path / "program.py", FORK_AND_EXIT))
    assert done.stdout == "exiting\n" and "Traceback" not in done.stderr
