"""Callables of one code, or of equal models, share captures and are otherwise on their own."""

import concurrent.futures
import gc
import signal
import sys
import threading
import warnings
import weakref

import pytest
import torch
from interrupting import ExpiredError, by_signal
from public import assert_replays, counting, running_kernels
from torch import nn

import firstlight
from firstlight import gc_pause
from firstlight.backends.host.arena import Arena
from firstlight.interpreter.state.guards import Guards
from firstlight.program.recording import Conditions
from firstlight.runtime import build, dispatch, turns
from firstlight.runtime.cache import sharing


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


def apply(model, x):
    return model(x).sin()


@torch.no_grad()
def test_a_live_callable_keeps_no_model_that_only_dropped_ones_ran():
    """A parametrized module has a class of its own, which holds the module."""
    live, references = firstlight.compile(apply), []
    for _ in range(3):
        model = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
        references.append(weakref.ref(model))
        firstlight.compile(apply)(model, torch.ones(4))
    del model
    gc.collect()
    assert [reference() for reference in references] == [None] * 3
    assert_replays(lambda x: live(nn.Tanh(), x), lambda x: x.tanh().sin())


def with_momentum(kind):
    """Its first step only creates state, and so leaves no capture."""
    weights = [nn.Parameter(torch.ones(2)) for _ in range(40)]
    for weight in weights:
        weight.grad = torch.ones(2)
    return kind(weights, 0.1, momentum=0.9)


def test_a_call_that_leaves_no_capture_keeps_no_local_class():
    class Local(torch.optim.SGD):
        pass

    firstlight.compile(with_momentum(Local).step)()
    reference = weakref.ref(Local)
    del Local
    gc.collect()
    assert reference() is None


def test_kernels_that_outlive_their_callables_keep_no_arena():
    def function(x):
        return (x.sin() @ x).softmax(-1) @ x

    def arenas():
        gc.collect()
        return sum(type(value) is Arena for value in gc.get_objects())

    firstlight.reset()
    for _ in range(2):
        compiled = firstlight.compile(function)
        assert_replays(compiled, function, shape=(64, 64))
        assert arenas()
        del compiled
        assert not arenas()


def test_the_regions_of_ever_new_code_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(sharing, "_KEPT_REGIONS", 4)
    exec("def run(x): return helper(x.sin())", space := {})
    for number in range(8):
        exec(f"def helper(x):\n    print(end='')\n    return x * {number}", space)
        compiled = firstlight.compile(space["run"], backend="aten")
        compiled(torch.ones(2)), compiled(torch.ones(2))
    (family,) = sharing._kept
    assert len(family._shelves) == len(family._histories) == 4


def test_compiling_runs_no_code_of_a_proxy_in_the_closure():
    class Proxy:
        @property
        def __dict__(self):
            raise RuntimeError("it is not bound yet")

    def function(x):
        return x.sin() if x.dim() else proxy

    proxy = Proxy()
    assert_replays(firstlight.compile(function), function)


def test_each_callable_counts_its_own_backward():
    both = [firstlight.compile(network()) for _ in range(2)]
    firstlight.compile(network())(torch.ones(4))
    with running_kernels(4):
        sum(compiled(torch.randn(4)).sum() for compiled in both).backward()
    first, second = (firstlight.explain(each)._totals.backward for each in both)
    assert first == second > 0


@pytest.mark.parametrize("layers", [1, 80])
def test_the_guards_of_a_capture_in_use_become_python_once(layers, monkeypatch):
    monkeypatch.setattr(sharing, "_CALLS_FOR_MANY", 20)
    generated, generate = [], Guards.generate_check
    monkeypatch.setattr(Guards, "generate_check", lambda x: generated.append(call) or generate(x))
    model, forward = nn.Sequential(*[nn.LayerNorm(4) for _ in range(layers)]), []
    compiled = firstlight.compile(model)
    with torch.no_grad(), counting() as counts:
        for call in range(30):  # noqa: B007
            torch.testing.assert_close(compiled(x := torch.randn(4)), model(x))
            forward.append(firstlight.explain(compiled)._totals.forward)
    assert generated == [8 if layers == 1 else 20] and counts.replays == 29
    assert forward == pytest.approx([forward[1] * n for n in range(30)])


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


def test_compiling_anew_for_calls_that_all_differ_all_but_stops_capturing():
    with warnings.catch_warnings(record=True) as caught, counting() as counts:
        warnings.simplefilter("always")
        for number in range(200):
            model = Mode(chr(65 + number))
            assert firstlight.compile(model)(torch.ones(1)).item() == 65 + number
    assert counts.captures == 16 + 3 and len(caught) == 1
    with counting() as counts, running_kernels(44):
        for x in torch.randn(100, 1):
            torch.testing.assert_close(firstlight.compile(Mode("!"))(x), x * 33)
    assert (counts.captures, counts.replays) == (1, 44)


def test_many_layers_that_all_differ_are_not_taken_for_compiling_anew():
    layers = [firstlight.compile(Mode(chr(65 + number)), backend="aten") for number in range(80)]
    with warnings.catch_warnings(action="error"):
        for _ in range(3):
            with counting() as counts:
                results = [layer(torch.ones(1)).item() for layer in layers]
    assert results == list(range(65, 145)) and counts.replays == 80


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


def test_a_call_that_only_creates_state_keeps_no_thread_waiting():
    def step(optimizer):
        optimizer.step()
        is_taken.append(bool(turns._current))

    is_taken = []
    firstlight.compile(step)(with_momentum(torch.optim.SGD))
    assert is_taken == [False]


def pretend_that_a_thread_captures(monkeypatch, is_wanted):
    turn = turns.Turn(None)
    monkeypatch.setattr(turns, "of_another_thread", lambda _: turn if is_wanted() else None)
    return turn


def test_a_signal_ends_a_wait_after_a_graph_break_and_the_program_cleans_up(monkeypatch):
    def function(x):
        try:
            print(end="")
            return x.sin()
        finally:
            log.append("cleaned up")

    log, regions, previous = [], iter([False, True]), signal.getsignal(signal.SIGUSR1)
    turn = pretend_that_a_thread_captures(monkeypatch, lambda: next(regions))
    send = by_signal(ExpiredError)
    monkeypatch.setattr(turn._has_ended, "wait", lambda _: log.append("waited") or send())
    try:
        with pytest.raises(ExpiredError):
            firstlight.compile(function)(torch.ones(2))
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert log == ["waited", "cleaned up"]


def test_a_call_stops_waiting_for_threads_that_never_stop_capturing(monkeypatch):
    waits = []
    pretend_that_a_thread_captures(monkeypatch, lambda: not waits.append(0)).end()
    with counting() as counts:
        torch.testing.assert_close(firstlight.compile(wave)(torch.ones(2)), wave(torch.ones(2)))
    assert counts.eager_calls == 1 and len(waits) == dispatch._MAX_WAITS + 1
