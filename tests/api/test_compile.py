"""The public functions, on functions and methods."""

import copy
import dataclasses
import functools
import inspect
import pickle
import warnings

import pytest
import torch
from public import assert_replays, counting

import firstlight
from firstlight.backends.cpu.backend import CpuBackend


def wave(x, scale=2.0):
    """A docstring."""
    return (x * scale).sin() + 1


def prints(x):
    print("side effect")
    return x + 1


class Scaler:
    def __init__(self, factor):
        self.factor = factor

    def apply(self, x):
        return x.tanh() * self.factor

    @firstlight.compile
    def decorated(self, x):
        return x.tanh() * self.factor

    __call__ = apply


@pytest.mark.parametrize(
    "target",
    [wave, Scaler(3).apply, Scaler(3), functools.partial(wave, scale=3), torch.sin, lambda x: -x],
    ids=["function", "method", "object", "partial", "built-in", "lambda"],
)
def test_every_kind_of_callable_replays(target):
    assert_replays(firstlight.compile(target, fullgraph=True), target)


def test_the_decorator_takes_arguments_or_none():
    assert_replays(firstlight.compile()(wave), wave)
    assert_replays(firstlight.compile(fullgraph=True, backend="aten")(wave), wave, is_native=False)


def test_a_decorated_method_serves_each_object():
    for scaler in (Scaler(2), Scaler(5)):
        assert_replays(scaler.decorated, scaler.apply)


def test_a_compiled_function_passes_for_the_original():
    compiled = firstlight.compile(wave)
    assert (compiled.__name__, compiled.__doc__) == ("wave", "A docstring.")
    assert inspect.signature(compiled) == inspect.signature(wave)


def test_a_copied_object_keeps_its_compiled_method_bound_to_the_copy():
    scaler = Scaler(2)
    scaler.apply = firstlight.compile(scaler.apply)
    other = copy.deepcopy(scaler)
    other.factor = 7
    assert_replays(other.apply, Scaler(7).apply)


def test_compiled_functions_nest_into_one_graph():
    inner = firstlight.compile(wave)
    outer = firstlight.compile(lambda x: inner(x) * 2, fullgraph=True)
    with counting() as counts:
        assert_replays(outer, lambda x: wave(x) * 2)
    assert counts.captures == 1


def test_the_aten_backend_builds_no_kernel():
    compiled = firstlight.compile(lambda x: x.cosh() * 7, backend="aten")
    with counting() as counts:
        assert_replays(compiled, lambda x: x.cosh() * 7, is_native=False)
    assert counts.kernels_built == counts.kernels_loaded == 0
    assert firstlight.explain(compiled).graphs[0].kernels == 0


def test_fullgraph_raises_with_the_file_line_and_reason():
    with pytest.raises(firstlight.CaptureError, match="print") as caught:
        firstlight.compile(prints, fullgraph=True)(torch.ones(2))
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert (error.file, error.line) == (__file__, prints.__code__.co_firstlineno + 1)
        assert error.reason == "OPAQUE_CALL"


def test_a_callable_that_keeps_running_eagerly_says_so_once(capsys):
    def chatty(x):
        try:
            return prints(x)
        except* ValueError:  # the interpreter does not support this
            pass

    compiled = firstlight.compile(chatty)
    compiled(torch.tensor(0))
    capsys.readouterr()
    with (
        pytest.warns(firstlight.FallbackWarning, match="UNSUPPORTED_CODE") as caught,
        counting() as counts,
    ):
        results = [compiled(torch.tensor(n)).item() for n in range(4)]
    assert (results, len(caught), counts.eager_calls) == ([1, 2, 3, 4], 1, 4)
    assert capsys.readouterr().out == "side effect\n" * 4
    (fallback,) = firstlight.explain(compiled).fallbacks
    assert (fallback.reason, fallback.file, fallback.calls) == ("UNSUPPORTED_CODE", __file__, 5)


def test_explain_gives_the_cause_of_each_recapture():
    compiled = firstlight.compile(wave)
    assert "nothing has been captured" in repr(firstlight.explain(compiled))
    for size in (3, 3, 4):
        compiled(torch.randn(size))
    first, second = firstlight.explain(compiled).graphs
    assert (first.cause, first.is_built, first.kernels, first.replays) == (None, True, 1, 1)
    assert not second.is_built and "tensor 'x'" in second.cause
    assert second.cause in repr(firstlight.explain(compiled))


def test_stats_is_a_snapshot_and_reset_forgets():
    compiled, x = firstlight.compile(wave), torch.randn(3)
    firstlight.reset()
    before = firstlight.stats()
    for _ in range(3):
        compiled(x)
    stats = firstlight.stats()
    assert (stats.calls, stats.captures, stats.replays, stats.eager_calls) == (3, 1, 2, 0)
    assert not any(dataclasses.astuple(before))
    firstlight.reset()
    compiled(x)
    assert (firstlight.stats().captures, firstlight.stats().replays) == (1, 0)


def test_one_call_builds_nothing_and_wait_builds_forward_and_backward():
    def fn(x):
        return (x.atan() * 0.8125).cos()

    firstlight.reset()
    compiled = firstlight.compile(fn)
    compiled(torch.randn(9, requires_grad=True))
    assert not firstlight.explain(compiled).graphs[0].is_built
    firstlight.wait()
    with counting() as counts:
        compiled(torch.randn(9, requires_grad=True)).backward(torch.ones(9))
    assert (counts.replays, counts.kernels_built, counts.kernels_loaded) == (2, 0, 0)


def test_a_disabled_function_runs_eagerly():
    disabled = firstlight.disable(wave)
    compiled, x = firstlight.compile(lambda x: disabled(x) * 2), torch.randn(3)
    with counting() as counts:
        assert all(torch.equal(compiled(x), wave(x) * 2) for _ in range(3))
    assert (counts.replays, counts.eager_calls) == (2, 2)


@pytest.mark.parametrize(
    "variable", ["FIRSTLIGHT_DISABLE", "TORCH_COMPILE_DISABLE", "TORCHDYNAMO_DISABLE"]
)
def test_a_variable_turns_everything_off(monkeypatch, variable):
    monkeypatch.setenv(variable, "1")
    assert firstlight.compile(wave) is wave
    assert "turned off" in repr(firstlight.explain(wave))
    monkeypatch.setenv(variable, "0")
    assert_replays(firstlight.compile(wave), wave)


@pytest.mark.parametrize(
    ("options", "error", "named"),
    [
        ({"target": 3}, TypeError, "target must be callable, not int"),
        ({"target": torch.nn.ReLU}, TypeError, "the class ReLU"),
        ({"backend": 3}, TypeError, "backend"),
        ({"fullgraph": "yes"}, TypeError, "fullgraph"),
        ({"dynamic": 1}, TypeError, "dynamic"),
        ({"background": None}, TypeError, "background"),
        ({"freeze": 0}, TypeError, "freeze"),
        ({"backend": "natvie"}, ValueError, "natvie"),
        ({"memory_budget": 1.5}, ValueError, "memory_budget"),
        ({"memory_budget": float("nan")}, ValueError, "memory_budget"),
        ({"memory_budget": "half"}, TypeError, "memory_budget"),
        ({"fulgraph": True}, TypeError, "fulgraph"),
    ],
)
def test_a_bad_argument_is_named(options, error, named):
    with pytest.raises(error, match=named):
        firstlight.compile(**{"target": wave, **options})


def test_explain_and_disable_name_a_bad_argument():
    with pytest.raises(TypeError, match="not this function"):
        firstlight.explain(wave)
    with pytest.raises(TypeError, match="not str"):
        firstlight.disable("wave")


def test_an_option_of_torchs_warns_once():
    firstlight.reset()
    with pytest.warns(firstlight.FallbackWarning, match="'mode'") as caught:
        compiled = [firstlight.compile(wave, mode="max-autotune") for _ in range(2)]
    assert len(caught) == 1
    assert_replays(compiled[0], wave)
    assert firstlight.compile(wave, disable=True) is wave


@pytest.fixture
def broken_compiler(monkeypatch):
    monkeypatch.setattr(CpuBackend, "build", lambda *_: 1 / 0)


def test_a_fault_of_ours_warns_once_and_runs_eagerly(broken_compiler, monkeypatch):
    monkeypatch.delenv("_FIRSTLIGHT_STRICT")
    compiled = firstlight.compile(wave)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for x in torch.randn(4, 3).tolist():
            assert torch.equal(compiled(torch.tensor(x)), wave(torch.tensor(x)))
    assert ["ZeroDivisionError" in str(warning.message) for warning in caught] == [True]
    assert firstlight.explain(compiled).fallbacks[0].reason == "COMPILER_FAULT"


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_fault_of_ours_raises_if_strict_or_fullgraph(broken_compiler, monkeypatch, fullgraph):
    if fullgraph:
        monkeypatch.delenv("_FIRSTLIGHT_STRICT")
    compiled = firstlight.compile(wave, fullgraph=fullgraph)
    compiled(torch.ones(3))
    with pytest.raises(firstlight.CaptureError, match="COMPILER_FAULT") as caught:
        compiled(torch.ones(3))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
