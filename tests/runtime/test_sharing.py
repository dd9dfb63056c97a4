"""Callables of one code, or of equal models, share captures and are otherwise on their own."""

import concurrent.futures
import gc
import sys
import threading
import warnings
import weakref

import pytest
import torch
from public import assert_replays, counting, running_kernels
from torch import nn

import firstlight
from firstlight import gc_pause
from firstlight.program.recording import Conditions
from firstlight.runtime import build, turns


def network(width=8):
    return nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 2))


def wave(x):
    return x.sin() * 2


def fold(make):
    """Nothing of it outlives the call."""
    model = make()
    compiled = firstlight.compile(model)
    for x in torch.randn(3, 5, 4):
        actual, expected = (
            torch.autograd.grad(call(x).square().sum(), list(model.parameters()))
            for call in (compiled, model)
        )
        torch.testing.assert_close(actual, expected)


def test_the_folds_of_a_cross_validation_share_one_capture_and_soon_its_kernels(monkeypatch):
    for _ in range(2):
        fold(network)
        gc.collect()
    monkeypatch.setattr(build, "build", None)
    with counting() as counts, running_kernels(6):
        fold(network)
    assert (counts.captures, counts.replays, counts.eager_calls) == (0, 6, 0)


def test_a_local_class_is_shared_and_yet_freed():
    class Local(nn.Linear):
        pass

    with counting() as counts, gc_pause.paused():
        for _ in range(3):
            fold(lambda kind=Local: kind(4, 2))
    assert counts.captures == 1
    reference = weakref.ref(Local)
    del Local
    gc.collect(), gc.collect()  # The first frees the compiled module's subclass.
    assert reference() is None


class Scaler:
    def __init__(self, scale):
        self.scale = scale

    def apply(self, x):
        return x.cos() * self.scale


@pytest.mark.parametrize(
    "make",
    [lambda scale: lambda x: x.cos() * scale, lambda scale: Scaler(scale).apply],
    ids=["closure", "method"],
)
def test_new_closures_and_methods_share_and_keep_their_own_values(make):
    with counting() as counts:
        for number in range(30):
            x, function = torch.randn(3, 4), make(number + 0.5)
            torch.testing.assert_close(firstlight.compile(function)(x), function(x))
    assert (counts.captures, counts.replays) == (2, 28)
    assert_replays(firstlight.compile(make(-1.0)), make(-1.0))


def test_the_regions_around_a_graph_break_are_shared():
    def noisy(x):
        y = x.sin()
        sys.stdout.flush()
        return y * x

    first, x = firstlight.compile(noisy), torch.randn(3)
    first(x), first(x)
    with counting() as counts, running_kernels(2):
        torch.testing.assert_close(firstlight.compile(noisy)(-x), noisy(-x))
    assert (counts.captures, counts.replays) == (0, 2)
    with pytest.raises(firstlight.CaptureError):
        firstlight.compile(noisy, fullgraph=True)(x)


def test_a_learned_graph_break_comes_only_with_a_capture_that_ends_there():
    def tagged(x, tag):
        y = x.sin()
        return y * 2 if tag.islower() else y

    unsettled, x = firstlight.compile(tagged), torch.randn(3)
    for number in range(12):
        unsettled(x, f"a{number}")
    assert any(graph.split for graph in firstlight.explain(unsettled).graphs)
    with counting() as counts, running_kernels(2):
        torch.testing.assert_close(firstlight.compile(tagged)(-x, "a99"), tagged(-x, "a99"))
    assert counts.captures == 0
    steady = firstlight.compile(tagged)
    assert_replays(lambda x: steady(x, "a0"), lambda x: tagged(x, "a0"), shape=(3,))
    assert not any(graph.split for graph in firstlight.explain(steady).graphs)


def test_a_training_step_is_shared_across_a_collection():
    def train():
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        @firstlight.compile
        def step(x):
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        for x in torch.randn(3, 5, 4):
            step(x)

    for _ in range(2):  # Torch sets a flag of its own in a process's first step.
        train()
        gc.collect()
    with counting() as counts, running_kernels(3):
        train()
    assert (counts.captures, counts.replays) == (0, 3)


@pytest.mark.parametrize(
    "options",
    [{"backend": "aten"}, {"dynamic": True}, {"freeze": True}, {"memory_budget": 0.5}],
    ids=str,
)
def test_other_options_take_their_own_capture(options):
    with counting() as counts:
        for each in ({}, options, options):
            firstlight.compile(wave, **each)(torch.ones(3))
    assert (counts.captures, counts.replays) == (2, 1)


def test_each_backend_of_the_users_gets_its_graph_and_is_freed():
    class Backend:
        graphs = 0

        def __call__(self, graph, inputs):
            self.graphs += 1
            return graph.forward

    backends = [Backend(), Backend()]
    for backend in backends:
        assert_replays(firstlight.compile(wave, backend=backend), wave, is_native=False)
    assert [backend.graphs for backend in backends] == [1, 1]
    reference = weakref.ref(backends.pop(0))
    gc.collect()
    assert reference() is None


@torch.no_grad()
def test_frozen_weights_are_never_confused():
    x, older = torch.randn(8, 4), []
    with counting() as counts:
        for number in range(6):
            model = network()  # It may get the memory of one that was dropped.
            compiled = firstlight.compile(model, freeze=True)
            older += [(compiled, model)] * (number % 2)
            for actual, expected in [(compiled, model), *older] * 3:
                torch.testing.assert_close(actual(x), expected(x))
    assert counts.captures == 1 and counts.eager_calls == 0


class Mode(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def forward(self, x):
        return x * ord(self.name[0])


@pytest.mark.parametrize(
    "make", [lambda n: network(n + 2), lambda n: Mode(chr(65 + n))], ids=["sizes", "attribute"]
)
@torch.no_grad()
def test_many_models_of_one_class_try_only_their_own_guards(make, monkeypatch):
    models, x = [make(number) for number in range(40)], torch.randn(3, 4)
    compiled = [firstlight.compile(model, backend="aten") for model in models]
    with warnings.catch_warnings(action="error"):
        for call in compiled * 2:
            call(x)
    tried, match = [], Conditions.match
    monkeypatch.setattr(Conditions, "match", lambda *args: tried.append(0) or match(*args))
    with counting() as counts:
        torch.testing.assert_close([call(-x) for call in compiled], [m(-x) for m in models])
    assert counts.replays == len(tried) == 40
    assert not any(each.program.conditions.size_guard for each in entries_of(compiled[-1]))


def entries_of(compiled):
    return firstlight.runtime.modules.dispatchers_of(compiled)[0].entries


def test_limits_warnings_and_reports_belong_to_each_callable():
    both = [firstlight.compile(wave, recompile_limit=2) for _ in range(2)]
    for compiled, ranks in zip(both, [(1, 2, 1), (3, 1, 1)], strict=True):
        for rank in ranks:
            compiled(torch.ones([2] * rank))
        with pytest.warns(firstlight.FallbackWarning, match="recompile_limit"):
            compiled(torch.ones(()))
    replays = [[graph.replays for graph in firstlight.explain(each).graphs] for each in both]
    assert replays == [[1, 0], [0, 2]]
    assert not firstlight.explain(firstlight.compile(wave)).graphs


def test_compiling_anew_for_calls_that_all_differ_stops_capturing():
    with warnings.catch_warnings(record=True) as caught, counting() as counts:
        warnings.simplefilter("always")
        for number in range(200):
            model = Mode(chr(65 + number))
            assert firstlight.compile(model)(torch.ones(1)).item() == 65 + number
    assert counts.captures == 16 and len(caught) == 1


def test_reset_forgets_what_is_shared():
    for _ in range(2):
        firstlight.reset()
        firstlight.compile(wave)(torch.ones(3))
        assert firstlight.stats().captures == 1


def branching(x):
    for _ in range(100):
        x = x.sin() + 1
    sys.stdout.flush()
    return x * 2 if x.dim() > 1 else -x


@pytest.mark.parametrize("has_own_callable", [False, True])
def test_threads_that_warm_up_together_capture_what_one_thread_would(has_own_callable):
    shared, inputs = firstlight.compile(branching), [torch.randn(3), torch.randn(2, 3)] * 4
    barrier = threading.Barrier(len(inputs))

    def request(x):
        compiled = firstlight.compile(branching) if has_own_callable else shared
        barrier.wait(60)
        return compiled(x)

    with counting() as counts, concurrent.futures.ThreadPoolExecutor(len(inputs)) as pool:
        torch.testing.assert_close(list(pool.map(request, inputs)), list(map(branching, inputs)))
    assert (counts.captures, counts.replays, counts.eager_calls) == (4, 12, 0)


def test_a_thread_does_not_wait_for_a_capture_that_has_stopped_recording(monkeypatch):
    monkeypatch.setattr(turns.Turn, "wait", None)
    has_entered, may_leave = threading.Event(), threading.Event()

    def pause(_):
        has_entered.set()
        return may_leave.wait(60)

    def function(x, pauses):
        sorted(pauses, key=pause)
        return x + 1

    compiled = firstlight.compile(function)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        first = pool.submit(compiled, torch.ones(1), [0])
        assert has_entered.wait(60)
        try:
            assert compiled(torch.ones(1), []).item() == 2
        finally:
            may_leave.set()
        assert first.result().item() == 2
