"""`install()`, and what `torch.compiler` asks of any compiler."""

import copy
import inspect
import io
import operator
import pickle

import numpy as np
import pytest
import torch
from public import assert_replays, counting
from side_by_side import compare
from torch import nn

import firstlight


def wave(x):
    return x.sin() * 2


@pytest.fixture
def installed():
    firstlight.install()
    yield
    firstlight.uninstall()


@pytest.fixture
def sent_to_torch(monkeypatch):
    """Installs over a stand-in for torch.compile, and lists the requests that reach it."""
    requests = []

    def torchs(model=None, *, backend=None, mode=None):
        requests.append({"backend": backend, "mode": mode})
        return model

    monkeypatch.setattr(torch, "compile", torchs)
    firstlight.install()
    yield requests
    firstlight.uninstall()


def test_uninstall_puts_back_what_was_there():
    original, reset = torch.compile, torch.compiler.reset
    firstlight.install()
    firstlight.install()
    kept, compiled = torch.compile, torch.compile(wave)
    firstlight.uninstall()
    firstlight.uninstall()
    assert kept is not original and torch.compile is original and torch.compiler.reset is reset
    assert_replays(compiled, wave)
    with counting() as counts:
        kept(wave, backend="eager")(torch.ones(2))
    assert counts.calls == 0


def test_install_does_nothing_when_firstlight_is_turned_off(monkeypatch):
    monkeypatch.setenv("FIRSTLIGHT_DISABLE", "1")
    original = torch.compile
    firstlight.install()
    assert torch.compile is original


@pytest.mark.filterwarnings("error::firstlight.FallbackWarning")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"backend": "inductor", "mode": "max-autotune", "fullgraph": True, "dynamic": True},
        {"options": {"trace.enabled": True}, "name": "x", "disable": False},
        {list(inspect.signature(torch.compile).parameters)[-1]: None},  # each version has its own
        {"recompile_limit": 4, "isolate_recompiles": True, "backend": None, "fullgraph": None},
    ],
)
def test_every_argument_is_accepted_and_gives_native_code(installed, options):
    for compiled in (torch.compile(wave, **options), torch.compile(**options)(wave)):
        assert_replays(compiled, wave)
        assert firstlight.explain(compiled).graphs[0].kernels


def test_the_other_ways_to_ask(installed):
    module = nn.Linear(4, 2)
    assert_replays(torch.compiler.compile(wave), wave)
    assert_replays(torch.compile(model=module), module)
    assert torch.compile(module)._orig_mod is module
    assert torch.compile(wave, disable=True) is wave
    module.compile()
    assert_replays(module, module.forward)
    assert repr(firstlight.explain(module)).startswith("Linear: 1 graph")
    with pytest.raises(TypeError, match="fulgraph"):
        torch.compile(wave, fulgraph=True)


def test_a_pickle_names_only_torch_and_a_copy_stays_ours(installed):
    compiled = torch.compile(nn.Linear(4, 2), fullgraph=True)
    data = pickle.dumps(compiled)
    assert b"firstlight" not in data
    assert_replays(pickle.loads(data), compiled._orig_mod)
    assert_replays(copy.deepcopy(compiled), compiled._orig_mod)


def test_torch_code_that_is_handed_compile_calls_it_for_the_user(installed):
    module, file = nn.Linear(4, 2), io.BytesIO()
    torch.save(torch.compile(module), file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert isinstance(loaded, nn.Linear)
    assert_replays(loaded, module)
    assert_replays(torch.utils._pytree.tree_map(torch.compile, [wave])[0], wave)


def test_the_default_backend_is_the_one_set_when_compile_was_called(installed):
    graphs = []
    torch.compiler.set_default_backend(lambda graph, inputs: graphs.append(graph) or graph)
    try:
        theirs, ours = torch.compile(wave), torch.compile(wave, backend="inductor")
    finally:
        torch.compiler.set_default_backend(None)
    assert_replays(ours, wave)
    assert not graphs and firstlight.explain(ours).graphs[0].kernels == 1
    assert_replays(theirs, wave, is_native=False)
    assert len(graphs) == 1


def test_the_backend_firstlight_takes_its_own_options(installed):
    compiled = torch.compile(wave, backend="firstlight", options={"backend": "aten"})
    assert_replays(compiled, wave, is_native=False)
    assert not firstlight.explain(compiled).graphs[0].kernels
    with pytest.raises(ValueError, match="memory_budget"):
        torch.compile(wave, backend="firstlight", options={"memory_budget": 2})


def test_torch_compiler_reset_forgets_the_captures(installed):
    compiled = torch.compile(wave)
    assert_replays(compiled, wave)
    torch.compiler.reset()
    assert not firstlight.explain(compiled).graphs
    assert_replays(compiled, wave)


@pytest.mark.parametrize(("dynamic", "captures"), [(True, 1), (None, 2), (False, 4)])
def test_dynamic(installed, dynamic, captures):
    compiled = torch.compile(wave, dynamic=dynamic)
    with counting() as counts:
        for x in map(torch.randn, (5, 6, 7, 8)):
            torch.testing.assert_close(compiled(x), wave(x))
    assert (counts.captures, counts.replays) == (captures, 4 - captures)


def test_wrap_numpy_goes_to_torch_for_its_gradients(installed):
    square = torch.compiler.wrap_numpy(lambda a: np.sum(a * a))
    x = torch.arange(3.0, requires_grad=True)
    torch.compile(square, fullgraph=True, backend="eager")(x).backward()
    assert x.grad.tolist() == [0, 2, 4]


def test_aot_compile_goes_to_torch(installed):
    x = torch.randn(3)
    compiled = torch.compile(wave, fullgraph=True, backend="eager")
    assert torch.equal(compiled.aot_compile(((x,), {}))(x), wave(x))


@pytest.mark.parametrize("name", ["compiler.nested_compile_region", "_dynamo.nonstrict_trace"])
def test_a_marked_function_is_part_of_the_graph(installed, name):
    marked = operator.attrgetter(name)(torch)(lambda x: x.cos())
    assert_replays(torch.compile(lambda x: marked(x) + 1, fullgraph=True), lambda x: x.cos() + 1)


@pytest.mark.parametrize("stance", ["eager_then_compile", "aot_eager_then_compile"])
def test_a_stance_that_starts_eagerly_is_what_we_do_anyway(installed, stance):
    with torch.compiler.set_stance(stance):
        assert_replays(torch.compile(wave), wave)


def test_a_backend_that_the_script_chose_gets_the_graphs(installed):
    modes = []

    def backend(graph, inputs, mode):
        modes.append(mode)
        return graph

    assert_replays(torch.compile(wave, backend=backend, mode="mine"), wave, is_native=False)
    assert modes == ["mine"]


def test_torchs_own_calls_go_to_torch(installed):
    with counting() as counts:
        result = torch.cond(torch.tensor(True), torch.sin, torch.cos, (torch.zeros(2),))
    assert result.tolist() == [0, 0] and counts.calls == 0


ELSEWHERE = torch.ones(3, device="meta")


@pytest.mark.parametrize(
    ("target", "args"),
    [
        (wave, [ELSEWHERE]),
        (lambda batch: wave(batch["x"]), [{"x": ELSEWHERE}]),
        (nn.Embedding(2, 2, device="meta"), [torch.tensor(1)]),
        (lambda: wave(ELSEWHERE), []),
    ],
    ids=["argument", "batch", "weights", "closure"],
)
def test_calls_on_another_device_go_to_torch(sent_to_torch, target, args):
    compiled = torch.compile(target, mode="reduce-overhead")
    compiled(*args)
    with counting() as counts:
        assert compiled(*args).is_meta
    assert counts.calls == 0 and sent_to_torch == [{"backend": None, "mode": "reduce-overhead"}]


def test_a_class_goes_to_torch(sent_to_torch):
    assert torch.compile(nn.ReLU) is nn.ReLU and len(sent_to_torch) == 1


def test_a_model_that_moves_to_another_device_goes_to_torch_then(sent_to_torch):
    compiled = torch.compile(wave)
    assert_replays(compiled, wave)
    assert not sent_to_torch
    compiled(ELSEWHERE)
    assert len(sent_to_torch) == 1


@pytest.mark.parametrize("recursive", [True, False])
def test_torch_compiler_disable(recursive):
    disabled = torch.compiler.disable(wave, recursive=recursive)
    compiled, x = firstlight.compile(lambda x: disabled(x) + 1), torch.randn(3)
    with counting() as counts:
        assert all(torch.equal(compiled(x), wave(x) + 1) for _ in range(3))
    before, after = firstlight.explain(compiled).graphs
    assert "wave is disabled" in before.split.detail
    assert (before.ops, after.ops, counts.replays) == (0, 1, 2)


def test_what_dynamo_disables_in_torch_itself_is_still_compiled():
    torch.compile(wave, backend="eager")(torch.ones(1))
    assert torch.optim.Adam._init_group._torchdynamo_disable

    def setup(compile):
        weight = torch.randn(5, requires_grad=True)
        adam = torch.optim.Adam([weight])
        compiled = compile(lambda: adam.step())

        def step():
            weight.grad = torch.randn(5)
            return compiled(), weight

        return step

    compare(setup, calls=5)


def test_the_stance_force_eager():
    compiled, x = firstlight.compile(wave), torch.randn(3, 4)
    assert_replays(compiled, wave)
    with torch.compiler.set_stance("force_eager"), counting() as counts:
        assert torch.equal(compiled(x), wave(x))
    assert counts.replays == 0
    assert_replays(compiled, wave)


def test_the_stance_fail_on_recompile():
    compiled = firstlight.compile(wave)
    compiled(torch.randn(3, 4))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_replays(compiled, wave)
        with pytest.raises(RuntimeError, match=r"fail_on_recompile.*tensor 'x'"):
            compiled(torch.randn(5))
    assert_replays(compiled, wave, (5,))


def test_the_stance_eager_on_recompile():
    compiled, x = firstlight.compile(wave), torch.randn(5)
    compiled(torch.randn(3, 4))
    with torch.compiler.set_stance("eager_on_recompile"):
        assert_replays(compiled, wave)
        with counting() as counts:
            assert torch.equal(compiled(x), wave(x))
    assert (counts.captures, counts.eager_calls) == (0, 1)


def test_the_other_annotations_do_no_harm(installed):
    allowed = torch.compiler.allow_in_graph(lambda x: x.cos())
    constant = torch.compiler.assume_constant_result(lambda: 3)

    def annotated(x):
        torch._dynamo.graph_break()
        return allowed(x) * constant() + torch.compiler.is_compiling()

    compiled = torch.compile(annotated, fullgraph=True)

    def step(x):
        torch.compiler.cudagraph_mark_step_begin()
        torch._dynamo.mark_dynamic(x, 0)
        return compiled(x)

    assert_replays(step, lambda x: x.cos() * 3)


def test_dynamo_traces_the_original_of_what_we_compiled():
    linear = nn.Linear(4, 4)
    module, function, x = firstlight.compile(linear), firstlight.compile(wave), torch.randn(4)
    outer = torch.compile(lambda x: function(module(x)), backend="eager", fullgraph=True)
    with counting() as counts:
        assert torch.equal(outer(x), wave(linear(x)))
    assert counts.calls == 0
