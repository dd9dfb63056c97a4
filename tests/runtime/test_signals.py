"""Exceptions of signal handlers, and those that another thread sets, reach the caller."""

import gc
import itertools
import signal
import sys
import threading

import pytest
import torch
from interrupting import ERRORS, ExpiredError, by_signal, by_thread, struck
from public import compile_afresh, counting

import firstlight


@pytest.fixture(autouse=True)
def as_users_run_it(monkeypatch):
    """Turn off strict mode, which would raise an error that the compiler has swallowed."""
    monkeypatch.delenv("_FIRSTLIGHT_STRICT")
    previous = signal.getsignal(signal.SIGUSR1)
    yield
    signal.signal(signal.SIGUSR1, previous)


def process_state():
    modes = torch._C._len_torch_dispatch_stack(), torch.is_grad_enabled(), sys.gettrace()
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGUSR1)]
    return modes, handlers, gc.isenabled(), gc.get_threshold()


class Trainer:
    def __init__(self):
        self.total, self.log = torch.zeros(2), []
        self.weight = torch.ones(2, requires_grad=True)
        self.compiled = compile_afresh(self.forward)

    def forward(self, x):
        self.total.add_(1)
        self.log.append(1)
        return (x * self.weight).sin().sum()

    def step(self):
        x = torch.randn(2)
        (gradient,) = torch.autograd.grad(self.compiled(x), self.weight)
        return gradient, x * x.cos()


@pytest.mark.parametrize(("sender", "kinds"), [(by_signal, ERRORS), (by_thread, [ExpiredError])])
@pytest.mark.parametrize("calls_before", [0, 1, 3, 10], ids=["capture", "build", "replay", "hot"])
def test_at_any_moment_of_a_training_step(sender, kinds, calls_before):
    moment, trainer, warm = 0, Trainer(), Trainer()
    for _ in range(3):
        warm.step()  # this keeps the kernels loaded
    for kind in itertools.cycle(kinds):
        if calls_before < 10 or not moment:
            trainer = Trainer()
            for _ in range(calls_before):
                trainer.step()
        send, steps = sender(kind), len(trainer.log)
        before, total = process_state(), trainer.total[0].item()
        if not struck(trainer.step, moment, send, kind):
            break
        assert process_state() == before, moment
        added = trainer.total[0].item() - total, len(trainer.log) - steps
        # A capture runs the program's statements, and so may stop between them as eager does.
        is_whole = calls_before and sender is by_signal
        assert added in ([(0, 0), (1, 1)] if is_whole else [(0, 0), (1, 0), (1, 1)]), moment
        trainer.step()
        with counting() as counts:
            torch.testing.assert_close(*trainer.step())
        assert (counts.replays, counts.eager_calls) == (2, 0), moment
        (graph,) = firstlight.explain(trainer.compiled).graphs
        assert graph.kernels, moment
        moment += 1 + moment // (6 if calls_before < 10 else 100)
    assert moment > 50


@pytest.mark.parametrize("kind", ERRORS)
def test_in_the_guards_of_a_call_without_effects(kind):
    def program(x):
        return x * options["scale"]

    options, f, x = {"scale": 2}, firstlight.compile(program), torch.ones(2)
    f(x), f(x)
    send = by_signal(kind)
    with counting() as counts:
        moments = next(n for n in itertools.count() if not struck(lambda: f(x), n, send, kind))
        assert f(x + 1).tolist() == [4, 4]
    assert moments > 30 and (counts.captures, counts.eager_calls) == (0, 0)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_capture_whose_program_catches_the_exception_is_not_kept(fullgraph):
    def program(x):
        try:
            for _ in range(300):
                x = x + 1
        except ExpiredError:
            return -x
        return x

    f, results = firstlight.compile(program, fullgraph=fullgraph), []
    send = by_signal(ExpiredError)
    lines = itertools.count()

    def on_event(frame, event, arg):
        if frame.f_code.co_name == "count_step" and next(lines) == 100:
            send()

    sys.setprofile(on_event)
    try:
        results.append(f(torch.zeros(())).item())
    finally:
        sys.setprofile(None)
    with counting() as counts:
        results += [f(torch.tensor(float(n))).item() for n in range(3)]
    assert -300 < results[0] < 0 and results[1:] == [300, 301, 302]
    assert (counts.captures, counts.replays) == (1, 2)


@pytest.mark.filterwarnings("ignore::firstlight.FallbackWarning")
def test_a_signal_ends_a_wait_inside_the_call():
    def program(x):
        x.add_(1)
        is_waiting.set()
        try:
            threading.Event().wait(60)
        except ExpiredError:
            return x * 2

    def send():
        is_waiting.wait(60)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    by_signal(ExpiredError)
    f, x = firstlight.compile(program), torch.zeros(())
    for count in range(1, 5):
        is_waiting, sender = threading.Event(), threading.Timer(0.2, send)
        sender.start()
        assert f(x) == 2 * count
        sender.join()


def test_an_exception_that_is_kept_holds_no_open_block_of_a_backward():
    """Such a block would restore the backward's grad mode whenever the exception is freed."""
    send = by_thread(ExpiredError)
    for moment in itertools.count():
        trainer, exits, kept = Trainer(), itertools.count(), []
        trainer.step()
        loss = trainer.compiled(torch.randn(2))

        def on_event(frame, event, arg, moment=moment, exits=exits):
            is_exit = event == "call" and frame.f_code.co_name == "__exit__"
            del frame  # with it, this would look like a signal handler
            if is_exit and next(exits) == moment:
                sys.setprofile(None)
                send()

        before = process_state()
        sys.setprofile(on_event)
        try:
            loss.backward()
        except ExpiredError as error:
            kept.append(error)
        sys.setprofile(None)
        if not kept:
            break
        kept.clear()
        gc.collect()
        assert process_state() == before, moment
    assert moment > 5
