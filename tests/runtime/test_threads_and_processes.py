"""One compiled model under threads, forked workers and spawned processes."""

import concurrent.futures
import contextlib
import copy
import gc
import sys
import threading
import warnings

import pytest
import torch
from public import compile_afresh, counting, python, write
from torch import nn

import firstlight
from firstlight import gc_pause
from firstlight.runtime import build
from firstlight.runtime.functions import dispatcher_of

THREADS, CALLS = 8, 12


def network():
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.LayerNorm(32), nn.Linear(32, 4))


@pytest.fixture
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def at_once(work, threads=THREADS):
    barrier = threading.Barrier(threads)

    def run(number):
        barrier.wait()
        return work(number)

    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        return list(pool.map(run, range(threads), timeout=120))


def result_and_gradients(model, x, is_training):
    with torch.set_grad_enabled(is_training):
        y = model(x)
    if not is_training:
        return y
    return y, torch.autograd.grad(y.square().mean(), list(model.parameters()))


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("is_training", [False, True])
def test_threads_share_a_model_from_its_first_call(is_training, background, frequent_switches):
    model, inputs = network(), torch.randn(THREADS, CALLS, 5, 16)
    compiled = firstlight.compile(model, background=background)
    with counting() as counts:
        actual = at_once(
            lambda number: [result_and_gradients(compiled, x, is_training) for x in inputs[number]]
        )
    expected = [[result_and_gradients(model, x, is_training) for x in xs] for xs in inputs]
    torch.testing.assert_close(actual, expected)
    assert counts.eager_calls == 0
    assert counts.replays >= THREADS * (CALLS - 2) * (1 + is_training)
    assert len(firstlight.explain(compiled).graphs) <= 2


def test_the_collector_stays_paused_until_the_last_thread_has_captured():
    entered, may_leave, usual = threading.Event(), threading.Event(), gc.get_threshold()

    def first():
        with gc_pause.paused():
            entered.set()
            may_leave.wait(60)

    thread = threading.Thread(target=first)
    thread.start()
    entered.wait(60)
    with gc_pause.paused():
        may_leave.set()
        thread.join()
        assert gc.get_threshold()[0] == 0
    assert gc.get_threshold() == usual


def test_many_first_calls_at_once_leave_room_for_other_captures():
    threads = 24
    inside = threading.Barrier(threads)

    @firstlight.disable
    def meet():
        if threading.current_thread() is not threading.main_thread():
            inside.wait(60)

    def function(x):
        meet()
        for _ in range(200):
            x = x.sin() + 1
        return x

    compiled = firstlight.compile(function)
    at_once(lambda _: compiled(torch.ones(3)), threads)
    compiled(torch.ones(3, 2, dtype=torch.float64))
    x = torch.randn(3, 2, dtype=torch.float64)
    with counting() as counts:
        torch.testing.assert_close(compiled(x), function(x))
    assert (counts.replays, counts.captures) == (1, 0)


def test_threads_train_models_of_their_own(frequent_switches):
    models, inputs = [network() for _ in range(THREADS)], torch.randn(CALLS, 5, 16)

    def train(model, compile):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        forward, update = compile(model), compile(optimizer.step)
        for x in inputs:
            optimizer.zero_grad()
            forward(x).square().mean().backward()
            update()
        return model.state_dict()

    expected = [train(copy.deepcopy(model), lambda target: target) for model in models]
    with counting() as counts:
        actual = at_once(lambda number: train(models[number], firstlight.compile))
    torch.testing.assert_close(actual, expected)
    assert counts.eager_calls == 0 and counts.replays >= THREADS * 3 * (CALLS - 2)


def test_a_backward_runs_on_another_thread_than_its_forward():
    model, inputs = network(), torch.randn(THREADS, 5, 16)
    compiled, parameters = firstlight.compile(model), list(model.parameters())
    losses = [compiled(x).square().mean() for x in inputs]
    with counting() as counts:
        actual = at_once(lambda number: torch.autograd.grad(losses[number], parameters))
    torch.testing.assert_close(actual, [result_and_gradients(model, x, True)[1] for x in inputs])
    assert counts.replays >= THREADS - 1


def test_the_number_of_threads_may_change_between_calls():
    model, usual = network(), torch.get_num_threads()
    compiled = firstlight.compile(model)
    compiled(torch.randn(4096, 16))
    try:
        for threads in (1, 3, 2, 5):
            torch.set_num_threads(threads)
            x = torch.randn(4096, 16)
            with counting() as counts:
                actual = result_and_gradients(compiled, x, True)
            torch.testing.assert_close(actual, result_and_gradients(model, x, True))
            assert (counts.replays, counts.captures) == (2, 0)
    finally:
        torch.set_num_threads(usual)


PROCESSES = """
import torch
import firstlight

def transform(x):
    return (x * 2).tanh().softmax(-1)

warm, cold = firstlight.compile(transform), firstlight.compile(lambda x: transform(x))

class Data(torch.utils.data.Dataset):
    def __init__(self, model):
        self.model, self.items = model, torch.randn(8, 512, 64)

    def __len__(self):
        return len(self.items)

    @torch.no_grad()
    def __getitem__(self, index):
        x, before = self.items[index], firstlight.stats().replays
        results = warm(x), cold(x[1:]), self.model(x)
        return results, firstlight.stats().replays - before

if __name__ == "__main__":
    torch.set_num_threads(2)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU())
    data = Data(firstlight.compile(model))
    with torch.no_grad():
        for x in data.items[:2]:
            warm(x), data.model(x)
    for method, workers in (("fork", 2), ("spawn", 1)):
        options = {"num_workers": workers, "multiprocessing_context": method, "timeout": 120}
        loaded = list(torch.utils.data.DataLoader(data, batch_size=None, **options))
        for x, (results, replays) in zip(data.items, loaded, strict=True):
            torch.testing.assert_close(results, [transform(x), transform(x[1:]), model(x)])
        print(method, [replays for _, replays in loaded])
"""


def test_forked_and_spawned_data_loader_workers(tmp_path):
    done = python(write(tmp_path / "load.py", PROCESSES))
    assert done.stdout == "fork [2, 2, 3, 3, 3, 3, 3, 3]\nspawn [0, 3, 3, 3, 3, 3, 3, 3]\n"


FORK_IN_A_BUILD = """
import gc, os, signal, sys, threading
import torch
import firstlight

def kernels_of_a_new_function():
    compiled = firstlight.compile(lambda x: (x * 2).sin())
    compiled(torch.ones(5)), compiled(torch.ones(5))
    return firstlight.explain(compiled).graphs[0].kernels

class Stalling:
    def find_spec(self, name, *_):
        if name == "firstlight.schedule.blocks":
            is_importing.set()
            has_forked.wait(0.5)  # times out if the fork waits for the import

is_importing, has_forked = threading.Event(), threading.Event()
sys.meta_path.insert(0, Stalling())
builder = threading.Thread(target=kernels_of_a_new_function)
builder.start()
assert is_importing.wait(120)
if not (child := os.fork()):
    signal.alarm(120)
    print(kernels_of_a_new_function(), gc.get_threshold()[0] > 0, flush=True)
    os._exit(0)
has_forked.set()
os.waitpid(child, 0)
"""


def test_a_fork_while_another_thread_starts_the_first_build(tmp_path):
    assert python(write(tmp_path / "fork.py", FORK_IN_A_BUILD)).stdout == "1 True\n"


def test_another_thread_keeps_control_of_the_collector():
    try:
        with gc_pause.paused():
            at_once(lambda _: gc.disable(), threads=1)
        assert not gc.isenabled() and gc.get_threshold()[0] > 0
    finally:
        gc.enable()


def test_a_capture_does_not_make_another_threads_warning_skip_its_filter(frequent_switches):
    def work(number):
        missed = 0
        while number and not is_done.is_set():
            with contextlib.suppress(UserWarning):
                warnings.warn("to be raised", stacklevel=1)
                missed += 1
        for _ in range(0 if number else 40):
            compile_afresh(lambda x: sum(x + i for i in range(30)))(torch.ones(2))
        is_done.set()
        return missed

    is_done = threading.Event()
    with warnings.catch_warnings(action="error"):
        assert at_once(work, threads=2) == [0, 0]


def test_a_replay_survives_another_thread_dropping_its_capture(monkeypatch):
    def drop_captures(built, inputs):
        region.entries, region.to_try = [], ()  # as when a graph break is added
        return built.program(*inputs)

    compiled, total = firstlight.compile(lambda x: x.add_(1).sin()), torch.zeros(3)
    compiled(total)
    region = dispatcher_of(compiled)._cache.start
    monkeypatch.setattr(build, "watcher", drop_captures)
    with counting() as counts:
        torch.testing.assert_close(compiled(total), torch.full((3,), 2.0).sin())
    assert counts.replays == 1 and not region.to_try
