"""A cache that is full makes room for what recurs, and leaves alone what never will."""

import collections
import copy
import gc
import pickle
import random
import warnings
import weakref

import pytest
import torch
from public import assert_replays, counting, running_kernels
from torch import nn

import firstlight
from firstlight.interpreter.breaks import regions
from firstlight.program.recording import Conditions
from firstlight.runtime import build, cache, capturer
from firstlight.runtime.cache import misses
from firstlight.runtime.modules import dispatchers_of

pytestmark = pytest.mark.filterwarnings("ignore::firstlight.FallbackWarning")


def scaled(x, kind):
    return x * len(kind) + ord(kind[-1])


def kind(number):
    return "k" * (1 + number % 7) + chr(0x100 + number)


def serve(compiled, number):
    """Make one call, and return whether it replayed."""
    x = torch.randn(3)
    with counting() as counts:
        torch.testing.assert_close(compiled(x, kind(number)), scaled(x, kind(number)))
    return counts.replays == 1 and not counts.eager_calls


def warmed_up(kinds, **options):
    compiled = firstlight.compile(scaled, **{"backend": "aten"} | options)
    for number in range(kinds):
        serve(compiled, number), serve(compiled, number)
    return compiled


def test_traffic_that_drifts_keeps_ending_in_replays():
    compiled = firstlight.compile(scaled, backend="aten")
    for phase in range(60):
        assert [serve(compiled, phase) for _ in range(60)][-1], phase
        assert len(firstlight.explain(compiled).graphs) <= 16


def test_a_capture_that_replaces_another_runs_kernels():
    compiled = warmed_up(2, backend="native", recompile_limit=2)
    for _ in range(20):
        serve(compiled, 2)
    assert_replays(lambda x: compiled(x, kind(2)), lambda x: scaled(x, kind(2)), shape=(3,))


def test_a_capture_in_use_outlasts_the_others():
    compiled = warmed_up(4, recompile_limit=4)
    for phase in range(4, 16):
        for _ in range(30):
            assert serve(compiled, 0)
            replayed = serve(compiled, phase)
        assert replayed


def test_many_new_kinds_at_once_replace_as_many_old_ones():
    compiled = warmed_up(16)
    rounds = [[serve(compiled, number) for number in range(16, 28)] for _ in range(40)]
    assert all(rounds[-1])


@pytest.mark.parametrize("order", ["in turn", "at random"])
def test_more_kinds_than_the_limit_do_not_thrash(order):
    compiled, rng = warmed_up(16), random.Random(0)
    numbers = [i % 20 if order == "in turn" else rng.randrange(20) for i in range(3000)]
    with counting() as early:
        for number in numbers[:1000]:
            serve(compiled, number)
    with counting() as late:
        for number in numbers[1000:]:
            serve(compiled, number)
    assert early.captures <= 12 and late.captures == 0 and late.replays > 1500


@pytest.mark.parametrize("calls", [1, 2, 5])
def test_traffic_that_drifts_too_fast_stops_capturing_and_warns_once(calls, monkeypatch):
    compiled, looks, compare = warmed_up(16), [], misses.compare
    monkeypatch.setattr(misses, "compare", lambda *args: looks.append(0) or compare(*args))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with counting() as early:
            for call in range(2000):
                serve(compiled, 16 + call // calls)
        looks.clear()
        with counting() as late:
            for call in range(2000, 4000):
                serve(compiled, 16 + call // calls)
    assert early.captures <= 20 and late.captures == 0 and len(looks) < 12
    assert len(caught) == 1 and "another str" in str(caught[0].message)
    assert len(firstlight.explain(compiled).fallbacks) == 1
    assert [serve(compiled, 9999) for _ in range(600)][-1]


def test_kinds_that_come_back_rarely_get_no_capture():
    compiled = warmed_up(16)
    with counting() as counts:
        for call in range(6000):
            serve(compiled, 16 + call % 300)
    assert counts.captures <= 1


def test_graph_breaks_at_a_changing_value_are_given_up_if_they_cost_too_much():
    def function(x, options):
        for _ in range(4):
            x = x.sin() if options["tag"].islower() else x
        return x

    compiled, x = firstlight.compile(function, backend="aten"), torch.randn(3)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for calls in (range(200), range(200, 300)):
            with counting() as counts:
                for call in calls:
                    options = {"tag": f"r{call}"}
                    torch.testing.assert_close(compiled(x, options), function(x, options))
    assert (counts.captures, counts.replays, counts.eager_calls) == (0, 0, 100)
    assert len(caught) == 1 and "options['tag']" in str(caught[0].message)
    assert caught[0].lineno == function.__code__.co_firstlineno + 2


@pytest.mark.parametrize("differs", ["text", "shape", "class"])
def test_a_call_is_checked_in_full_only_by_the_capture_that_fits(differs, monkeypatch):
    def function(x, options):
        return x * len(options.name.split())

    def arguments(number):
        name = "a " * (1 + number * (differs == "text"))
        options = classes[number * (differs == "class")]()
        options.name = name
        return torch.randn(2 + number * (differs == "shape")), options

    classes = [type(f"Options{number}", (), {}) for number in range(9)]
    compiled = firstlight.compile(function, dynamic=False, recompile_limit=8, backend="aten")
    for number in [*sorted([*range(8)] * 2), *[*range(9)] * 8]:
        compiled(*arguments(number))
    checked, match = [], Conditions.match
    monkeypatch.setattr(Conditions, "match", lambda *args: checked.append(0) or match(*args))
    with counting() as counts:
        for inputs in map(arguments, [3, 0, 8, 7, 1, 8, 5]):
            torch.testing.assert_close(compiled(*inputs), function(*inputs))
    assert (len(checked), counts.replays, counts.eager_calls) == (5, 5, 2)


def test_misses_among_replays_are_seldom_compared_and_yet_noticed(monkeypatch):
    compiled, looks, compare = warmed_up(16), [], misses.compare
    monkeypatch.setattr(misses, "compare", lambda *args: looks.append(0) or compare(*args))
    for call in range(2000):
        assert serve(compiled, 0) and not serve(compiled, 16 + call)
    assert len(looks) < 80
    assert [serve(compiled, 0) and serve(compiled, 9999) for _ in range(300)][-1]


def test_a_call_that_always_raises_is_not_captured_for_ever(monkeypatch):
    def checked(x):
        if x.dim() != 1:
            raise ValueError("not a vector")
        return x.sin()

    compiled, captures = firstlight.compile(checked), []
    capture = capturer.capture
    monkeypatch.setattr(capturer, "capture", lambda *args: captures.append(0) or capture(*args))
    for _ in range(100):
        with pytest.raises(ValueError, match="not a vector"):
            compiled(torch.ones(2, 2))
    assert len(captures) <= 16
    compiled(torch.ones(5))
    assert_replays(compiled, checked, shape=(5,))


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.adapters, self.active = nn.Linear(4, 4), nn.ModuleDict(), None

    def forward(self, x):
        assert any(name == self.active for name in self.adapters)
        return self.base(x) + self.adapters[self.active](x)


def swap_and_serve(model, compiled, name):
    if name not in model.adapters:
        model.adapters[name] = nn.Linear(4, 4)
    model.active = name
    for x in torch.randn(3, 2, 4):
        torch.testing.assert_close(compiled(x), model(x))


@torch.no_grad()
def test_each_of_many_new_adapters_takes_one_capture():
    compiled = firstlight.compile(model := Adapted(), backend="aten")
    with warnings.catch_warnings(action="error"), counting() as counts:
        for number in range(50):
            swap_and_serve(model, compiled, f"task{number}")
    assert (counts.captures, counts.replays, counts.eager_calls) == (50, 100, 0)


@torch.no_grad()
def test_more_adapters_in_turn_than_the_limit_do_not_thrash():
    compiled = firstlight.compile(model := Adapted(), backend="aten")
    model.adapters.update({f"task{number}": nn.Linear(4, 4) for number in range(20)})
    for _ in range(5):
        with counting() as counts:
            for name in list(model.adapters):
                swap_and_serve(model, compiled, name)
    assert (counts.captures, counts.replays) == (0, 48)


CELLS = {
    "helper": "def helper(x):\n    return x + {0}",
    "method": "def forward(self, x):\n    return x - {0}\nBlock.forward = forward",
    "class": "class Block(nn.Module):\n    def forward(self, x):\n        return x - {0}\n"
    "block = Block()",
}


@pytest.mark.parametrize("calls", [1, 2])
@pytest.mark.parametrize("cell", CELLS)
def test_forty_edits_in_a_notebook_each_take_one_capture(cell, calls):
    notebook = {"nn": nn, "__name__": "notebook"}
    for source in (CELLS["helper"], CELLS["class"], "def run(x): return block(helper(x)).sin()"):
        exec(source.format(0), notebook)
    first, run = weakref.ref(notebook["Block"]), notebook["run"]
    compiled = firstlight.compile(run, backend="aten")
    with warnings.catch_warnings(action="error"), counting() as counts:
        for edit in range(40):
            exec(compile(CELLS[cell].format(edit), f"<cell {edit}>", "exec"), notebook)
            for x in torch.randn(calls, 3, 4):
                torch.testing.assert_close(compiled(x), run(x))
    assert (counts.captures, counts.eager_calls) == (40, 0)
    assert_replays(compiled, run, is_native=False)
    graphs = firstlight.explain(compiled).graphs
    assert len(graphs) == 16 and not any(graph.split for graph in graphs)
    gc.collect()
    assert cell != "class" or first() is None


def test_the_graph_breaks_of_edited_code_leave_room_for_new_ones(monkeypatch):
    for module in (regions, cache):
        monkeypatch.setattr(module, "MAX_BREAKS", 4)
    cell = "def helper(x):\n    sorted([1], key=lambda n: print(end='') or n)\n    return x * {}"
    exec("def run(x): return helper(x.sin()) + 1", notebook := {})
    compiled = firstlight.compile(run := notebook["run"], recompile_limit=32)
    for edit in range(8):
        exec(cell.format(edit), notebook)
        for x in torch.randn(3, 3):
            compiled(x)
    with counting() as counts, running_kernels(2):
        torch.testing.assert_close(compiled(-x), run(-x))
    assert (counts.captures, counts.eager_calls) == (0, 0)


@pytest.mark.parametrize(("kinds", "rests"), [(9, True), (5, False)])
def test_a_small_region_after_a_break_rests_unless_most_calls_replay(kinds, rests):
    def function(x, kind):
        print(end="")
        return scaled(x, kind)

    compiled = firstlight.compile(function, backend="aten", recompile_limit=4)
    for number in range(4):
        serve(compiled, number), serve(compiled, number)
    replays = sum(serve(compiled, call % kinds) for call in range(900))
    assert replays < 100 if rests else replays == 720
    assert [serve(compiled, 0) for _ in range(1100)][-1]


def test_functions_of_one_name_that_stay_in_use_are_not_taken_for_edits():
    spaces = [{} for _ in range(3)]
    for number, space in enumerate(spaces):
        exec(f"def act(x): return x + {number}", space)
    compiled = firstlight.compile(lambda act, x: act(x), backend="aten", recompile_limit=2)
    with counting() as counts:
        for call in range(90):
            assert compiled(spaces[call % 3]["act"], torch.zeros(1)).item() == call % 3
    assert counts.captures == 3


def test_a_class_that_is_made_for_each_call_is_not_taken_for_an_edit():
    compiled = firstlight.compile(lambda pair: pair.a + pair.b, backend="aten")
    with counting() as counts:
        for call in range(200):
            pair = collections.namedtuple("Pair", "a b")(torch.ones(1), torch.tensor(call))
            assert compiled(pair).item() == call + 1
    assert counts.captures <= 20


@pytest.mark.parametrize("limit", [1, 3, 24])
def test_the_limit_is_the_number_of_captures_of_a_region(limit):
    with counting() as counts, warnings.catch_warnings(action="error"):
        compiled = warmed_up(limit, recompile_limit=limit)
    assert (counts.captures, counts.replays) == (limit, limit)
    with pytest.warns(firstlight.FallbackWarning, match="recompile_limit"):
        assert not serve(compiled, limit)
    assert all(serve(compiled, number) for number in range(limit))


def test_under_fullgraph_a_call_past_the_limit_raises():
    compiled = warmed_up(2, recompile_limit=2, fullgraph=True)
    for number in range(2, 60):
        with pytest.raises(firstlight.CaptureError) as raised:
            compiled(torch.ones(3), kind(number))
        assert raised.value.reason == "TOO_MANY_CAPTURES"
    assert serve(compiled, 0)


def install_and_compile(model, **options):
    firstlight.install()
    try:
        return torch.compile(model, **options)
    finally:
        firstlight.uninstall()


@pytest.mark.parametrize(
    "make",
    [
        install_and_compile,
        lambda model, **options: install_and_compile(model, backend="firstlight", **options),
        lambda model, **options: copy.deepcopy(firstlight.compile(model, **options)),
        lambda model, **options: pickle.loads(pickle.dumps(firstlight.compile(model, **options))),
    ],
)
def test_the_limit_reaches_torch_compile_and_copies(make):
    compiled = make(nn.Tanh(), recompile_limit=2)
    with counting() as counts:
        for rank in range(4):
            compiled(torch.ones([2] * rank))
    assert (counts.captures, counts.eager_calls) == (2, 2)


@pytest.mark.parametrize("compile", [firstlight.compile, install_and_compile])
@pytest.mark.parametrize(
    ("limit", "error"), [("8", TypeError), (2.0, TypeError), (True, TypeError), (-1, ValueError)]
)
def test_a_bad_limit_is_named(compile, limit, error):
    with pytest.raises(error, match=f"recompile_limit .* not {limit!r}"):
        compile(scaled, recompile_limit=limit)


@pytest.mark.parametrize(("name", "asked"), [("recompile_limit", None), ("cache_size_limit", 3)])
def test_torch_compile_takes_a_missing_limit_from_dynamos_config(name, asked):
    from torch._dynamo import config

    with config.patch({name: 20}):
        configured = install_and_compile(nn.Tanh(), recompile_limit=asked)
    both = configured, install_and_compile(nn.Tanh())
    limits = [dispatchers_of(each)[0].compiler.recompile_limit for each in both]
    assert limits == [asked or 20, 16]


def test_a_limit_of_zero_is_an_error_but_for_torch_compile():
    with pytest.raises(ValueError, match="recompile_limit"):
        firstlight.compile(recompile_limit=0)
    assert install_and_compile(scaled, recompile_limit=0) is scaled


def exhaust_memory(*_):
    torch.empty(1 << 60, dtype=torch.uint8)


def raise_memory_error(*_):
    raise MemoryError


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("fail", [exhaust_memory, raise_memory_error])
@pytest.mark.parametrize("stage", ["capture", "build", "replay"])
def test_a_failed_allocation_costs_one_call(stage, fail, fullgraph, monkeypatch):
    def wave(x):
        return x.sin() * 2

    compiled, x = firstlight.compile(wave, fullgraph=fullgraph), torch.randn(3, 4)
    for _ in range(["capture", "build", "replay"].index(stage)):
        compiled(x)
    with monkeypatch.context() as patch, counting() as counts:
        if stage == "capture":
            patch.setattr("firstlight.capture.capture.finish", lambda *_, **__: fail())
        else:
            patch.setattr(build, "build" if stage == "build" else "watcher", fail)
        torch.testing.assert_close(compiled(x), wave(x))
    assert (counts.captures, counts.eager_calls) == (0, 1)
    with counting() as counts, running_kernels():
        for x in torch.randn(2, 3, 4):
            torch.testing.assert_close(compiled(x), wave(x))
    assert (counts.captures, counts.eager_calls) == (stage == "capture", 0)


@pytest.mark.falls_back("PLATFORM")
@pytest.mark.parametrize("place", ["LLVM", "backward"])
def test_a_build_without_memory_is_tried_again(place, monkeypatch):
    def gradient(function, x):
        return torch.autograd.grad(function(x).sum(), x)

    def wave(x):
        return (x * 1.0625).sin().square()

    compiled, inputs = firstlight.compile(wave), torch.randn(3, 5, 7, requires_grad=True)
    gradient(compiled, inputs[0])
    with monkeypatch.context() as patch, pytest.warns(firstlight.FallbackWarning, match="memory"):
        firstlight.diagnostics.forget_warnings()
        if place == "LLVM":
            patch.setattr("firstlight.backends.cpu.jit.has_memory", lambda size: False)
        y = compiled(x := inputs[1])
        patch.setattr(build, "build", raise_memory_error if place == "backward" else build.build)
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x), gradient(wave, x))
    with counting() as counts, running_kernels(2):
        torch.testing.assert_close(gradient(compiled, inputs[2]), gradient(wave, inputs[2]))
    assert (counts.replays, counts.eager_calls) == (2, 0)
