"""How the fuzzer calls a program: alone, under a checkpoint, in threads, or struck."""

import concurrent.futures
import contextlib
import functools
import signal
import sys
import threading
import types
from collections import Counter

import torch
from interrupting import ERRORS, ExpiredError, by_signal, by_thread, struck
from sweeps.observing import PROGRAM_ERRORS, assert_as_in_eager, observe
from torch.utils.checkpoint import checkpoint

import firstlight

THREADS = 3


def alone(program, calls, rng, tally):
    compiled = firstlight.compile(program.function())
    for call in calls:
        assert_as_in_eager(program, call, observe(program, compiled, *call, tally=tally))


def under_checkpoints(program, calls, rng, tally):
    """The program has checkpoints of its own, and may be inside another."""
    compiled = firstlight.compile(program.function(), dynamic=rng.choice((None, None, True)))
    is_reentrant = rng.choice((None, None, False, True))

    def wrap(function):
        if is_reentrant is None:
            return function

        # On copies, as a second run that finds its inputs written would differ from the first.
        def body(*arguments):
            copies = [x.clone() for x in arguments[:3]]
            return tuple([x.clone() for x in function(*copies, *arguments[3:])])

        return functools.partial(checkpoint, body, use_reentrant=is_reentrant)

    for call in calls:
        assert_as_in_eager(
            program, call, observe(program, wrap(compiled), *call, tally=tally), wrap
        )


def in_threads(program, calls, rng, tally):
    """They share the callable from its first call, a counter, a tensor and the generator."""
    function, board, state = (
        program.function(),
        torch.zeros(THREADS),
        types.SimpleNamespace(calls=0),
    )
    tickets, barrier = [], threading.Barrier(THREADS)

    @firstlight.compile
    def serve(slot, *arguments):
        ticket = torch.rand((), dtype=torch.float64)
        tickets.append(ticket + 1 if ticket < 0.5 else ticket + 2)
        board[slot] += 1
        state.calls += 1
        return function(*arguments)

    def work(slot):
        own, seen = Counter(), []
        barrier.wait()
        for call in calls:
            seen.append(observe(program, functools.partial(serve, slot), *call, tally=own))
            tickets.extend(
                [x + 1 if x < 0.5 else x + 2 for x in torch.rand(3, dtype=torch.float64)]
            )
        return own, seen

    with _frequent_switches(), concurrent.futures.ThreadPoolExecutor(THREADS) as pool:
        outcomes = list(pool.map(work, range(THREADS)))
    for own, seen in outcomes:
        tally.update(own)
        for call, actual in zip(calls, seen, strict=True):
            assert_as_in_eager(program, call, actual)
    assert board.tolist() == [len(calls)] * THREADS, f"writes were lost: {board}"
    assert state.calls == THREADS * len(calls), f"the counter is at {state.calls}"
    assert len({x.item() for x in tickets}) == 4 * state.calls, "a random number came twice"


@contextlib.contextmanager
def _frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        yield
    finally:
        sys.setswitchinterval(interval)


def with_signals(program, calls, rng, tally):
    """Before most calls, another is struck in its guards, capture, build, replay or backward."""
    function, steps, log = program.function(), torch.zeros(()), []

    @firstlight.compile
    def step(*arguments):
        steps.add_(1)
        log.append(None)
        return function(*arguments)

    def train(arguments):
        roots = [x for x in step(*arguments) if x.requires_grad]
        torch.autograd.backward(roots, list(map(torch.ones_like, roots)))

    previous = signal.getsignal(signal.SIGUSR1)
    try:
        for call in calls:
            arguments = *program.arguments(*call)[0], *program.extras(call.seed)
            sender, kind = rng.choice(
                [(by_thread, ExpiredError), *[(by_signal, x) for x in ERRORS]]
            )
            moment, before = int(2 ** rng.uniform(3, 16 if len(log) < 4 else 9)), len(log)
            steps.fill_(before)
            # The program may fail by itself, unless the moment comes first.
            with contextlib.suppress(*PROGRAM_ERRORS):
                run = functools.partial(train, arguments)
                tally["struck"] += struck(run, moment, sender(kind), kind)
            assert before <= len(log) <= steps.item() <= before + 1, "a step was made twice"
            assert_as_in_eager(program, call, observe(program, step, *call, tally=tally))
    finally:
        signal.signal(signal.SIGUSR1, previous)
    causes = [fallback.reason for fallback in firstlight.explain(step).fallbacks]
    assert "COMPILER_FAULT" not in causes, "an interrupt was taken for a fault"
