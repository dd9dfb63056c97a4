"""Both directions between firstlight and the backends of torch.compile."""

import shutil

import pytest
import torch
from public import assert_replays, counting
from side_by_side import compare
from torch import nn

import firstlight


def views_and_writes(compile):
    state = torch.zeros(4, 6)

    @compile
    def fn(x, state):
        y = (x.t() * 2).exp()
        y[1:3, ::2] += x[0, 0]
        state[1] += y.sum(0)
        overlapping = y.t().contiguous().unfold(0, 3, 1).sum(-1)
        return y, y.t()[2:], overlapping, y.view(torch.int32) >> 23, *y.max(1), state * 2

    return lambda: (fn(torch.randn(8, 4)[2:], state), state)


def random_and_data_dependent(compile):
    @compile
    def fn(x):
        y = nn.functional.dropout(x.abs() + 1, 0.5) + torch.rand(5) + 1
        return y[y > 0].log() if y.sum() > 0 else y

    return lambda: fn(torch.randn(5))


def training(compile):
    layers = [nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    model = nn.Sequential(*layers, nn.Linear(16, 3), nn.LayerNorm(3))
    compiled = compile(model.to(memory_format=torch.channels_last))

    def step():
        loss = compiled(torch.randn(3, 2, 6, 6)).sin().mean()
        return loss, torch.autograd.grad(loss, list(model.parameters())), list(model.buffers())

    return step


def optimizer(compile):
    parameters = [torch.randn(size, requires_grad=True) for size in (3, 4, 5)]
    adam = torch.optim.Adam(parameters)
    compiled = compile(lambda: adam.step())

    def step():
        for parameter in parameters:
            parameter.grad = torch.randn_like(parameter)
        compiled()
        return parameters

    return step


def with_other_layouts(graph, inputs):
    """A backend may lay out its values as it likes. This one reverses their strides."""

    class Interpreter(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            result = target(*args, **kwargs)
            if not isinstance(result, torch.Tensor) or target.__name__.startswith(kept):
                return result
            axes = range(result.dim())[::-1]
            return result.permute(list(axes)).contiguous().permute(list(axes))

    kept = ("view", "permute", "as_strided", "contiguous", "clone")
    return Interpreter(graph).run


@pytest.mark.parametrize("backend", ["eager", "aot_eager", with_other_layouts])
@pytest.mark.parametrize(
    "setup", [views_and_writes, random_and_data_dependent, training, optimizer]
)
def test_our_graphs_run_on_another_backend(setup, backend):
    with counting() as counts:
        compare(setup, calls=5, backend=backend)
    assert counts.kernels_built == counts.kernels_loaded == 0


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
def test_our_graphs_run_on_inductor():
    from torch._inductor import metrics

    metrics.reset()
    compare(views_and_writes, backend="inductor", options={"fx_graph_cache": False})
    assert metrics.generated_kernel_count > 0


def test_a_backend_gets_one_fx_graph_of_aten_ops():
    seen = []

    def backend(graph, inputs):
        seen.append(([str(n.target) for n in graph.graph.nodes if n.op == "call_function"], inputs))
        return graph

    compiled = firstlight.compile(lambda x: x.sin().cos_(), backend=backend)
    assert_replays(compiled, lambda x: x.sin().cos(), is_native=False)
    ((ops, inputs),) = seen
    assert ops == ["aten.sin.default", "aten.clone.default", "aten.cos_.default"]
    assert inputs[0].shape == (3, 4)


def test_a_backend_that_fails_is_named_and_aten_takes_over(monkeypatch):
    monkeypatch.delenv("_FIRSTLIGHT_STRICT")
    compiled = firstlight.compile(torch.sin, backend=lambda graph, inputs: {}["no kernel"])
    with pytest.warns(firstlight.FallbackWarning, match="backend raised KeyError"):
        assert_replays(compiled, torch.sin, is_native=False)


def test_another_device_replays_on_aten_with_one_warning():
    firstlight.reset()
    compiled = firstlight.compile(lambda x: x.sin().sum(0), fullgraph=True)
    with pytest.warns(firstlight.FallbackWarning, match="on meta") as caught, counting() as counts:
        results = [compiled(torch.ones(3, 4, device="meta")) for _ in range(3)]
    assert (len(caught), counts.replays) == (1, 2)
    assert results[-1].is_meta and results[-1].shape == (4,)


@pytest.mark.parametrize("setup", [training, random_and_data_dependent])
def test_we_are_a_backend_of_torch_compile(setup):
    torch.compiler.reset()
    with counting() as counts:
        compare(lambda ours: setup(lambda fn: fn if ours(abs) is abs else through_torch(fn)))
    assert counts.kernels_built > 0 and counts.eager_calls == 0


def through_torch(target):
    return torch.compile(target, backend="firstlight")


def test_as_a_backend_we_serve_dynamic_shapes_and_take_our_options():
    def fn(x):
        return x.reshape(x.shape[0] * 2, -1).softmax(-1)

    compiled = torch.compile(fn, backend="firstlight", dynamic=True, options={"backend": "aten"})
    with counting() as counts:
        for rows in (3, 5):
            assert_replays(compiled, fn, (rows, 4), is_native=False)
    assert counts.kernels_built == 0
