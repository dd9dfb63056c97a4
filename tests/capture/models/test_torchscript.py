"""Scripted and traced functions and modules."""

import pytest
import torch
from outcomes import fed, like_eager
from public import python
from torch import Tensor, nn

import firstlight

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def helper(x):
    return x.sin()


def unlike_its_python(x, scale: float = 2.0, n: int = 2):
    y = helper(x) if torch.jit.is_scripting() else x
    if n > 2:
        y = y + 1
    return y, x.long() * scale, x.long() * 2**n


@like_eager()
def test_a_script_is_followed_where_its_python_differs(compile):
    f = compile(torch.jit.script(unlike_its_python))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(globals(), "helper", torch.cos)
        yield fed(f)
        yield fed(lambda x: f(x, 3, n=3))


def with_control_flow(xs: list[Tensor], limit: Tensor | None = None):
    total = torch.zeros(xs[0].shape, dtype=xs[0].dtype, device=xs[0].device)
    xs.append(xs[0])
    for i, x in enumerate(xs):
        total = total + x.type_as(total) * i
    if limit is not None:
        assert bool(limit > 0), "the limit is negative"
        total = total.clamp(max=limit)
    first, second = total.chunk(2)
    return {"first": first, "second": second + total.size(0)}


@like_eager(2, 3)
def test_loops_branches_containers_and_errors(compile):
    f = compile(torch.jit.script(with_control_flow))

    def failure(*args):
        with pytest.raises((RuntimeError, torch.jit.Error)) as caught:
            f(*args)
        return caught.type

    yield lambda: (f(xs := [torch.randn(4), torch.randn(4)]), xs)
    yield lambda: f([torch.randn(4)], torch.rand(()))
    yield lambda: failure([torch.randn(4)], -torch.rand(()))
    yield lambda: (failure([]), failure("no list"))


def trained(f, module, *shape):
    def stage():
        module.zero_grad()
        f(torch.randn(shape)).square().sum().backward()
        return [p.grad for p in module.parameters()], list(module.buffers())

    return stage


@like_eager()
def test_a_scripted_module_follows_its_state(compile):
    layers = nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.Dropout(), nn.Softmax(1)
    net = torch.jit.script(nn.Sequential(*layers))
    f = compile(net)
    yield trained(f, net, 8, 4)
    net.eval()
    yield fed(f)
    getattr(net, "0").weight = nn.Parameter(torch.randn(4, 4))
    yield fed(f)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@like_eager()
def test_a_traced_module(compile):
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.25)
    net = torch.jit.trace(layer, torch.randn(3, 2, 4), check_trace=False)
    yield fed(compile(lambda x: net(x) + 1), 3, 2, 4)


def test_the_sizes_in_a_trace_stay_symbolic():
    traced = torch.jit.trace(lambda x: x.view(x.size(0) * 2, -1) + x.size(0), torch.randn(2, 4))
    f = firstlight.compile(traced, fullgraph=True, backend="aten")
    for rows in range(3, 9):
        x = torch.randn(rows, 4)
        torch.testing.assert_close(f(x), traced(x))
    assert [graph.replays for graph in firstlight.explain(f).graphs] == [0, 4]


@like_eager()
def test_an_untranslatable_script_breaks_the_graph(compile):
    @torch.jit.script
    def chatty(x):
        print("")
        return x + 1

    yield fed(compile(lambda x: chatty(x.sin()) * 2))


def test_a_script_is_followed_through_a_wrapper_of_its_call():
    python(
        "-c",
        """if True:
        import torch
        original = torch.ScriptFunction.__call__
        torch.ScriptFunction.__call__ = lambda *args: original(*args) + 1
        import firstlight
        script = torch.jit.trace(lambda x: x * 2, torch.ones(3))
        compiled = firstlight.compile(lambda x: script(x), fullgraph=True)
        assert [compiled(torch.tensor([n])).item() for n in (1.0, 2.0, 3.0)] == [3, 5, 7]
        assert firstlight.stats().replays == 2
        """,
    )
