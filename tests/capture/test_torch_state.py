"""Modules, hooks, ambient modes and aliasing."""

import contextlib

import torch
from outcomes import fed, like_eager
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrizations, parametrize, prune
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode


@like_eager()
def test_hooks_come_and_go(compile):
    net, seen = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), []
    f = compile(net)
    yield fed(f)
    for register in (
        lambda: net[1].register_forward_pre_hook(lambda m, args: (args[0] * 2,)),
        lambda: net.register_forward_hook(lambda m, a, k, out: out + 1, with_kwargs=True),
        lambda: net[0].register_forward_hook(lambda m, a, out: seen.append(out.detach())),
        lambda: nn.modules.module.register_module_forward_hook(
            lambda m, a, out: -out if type(m) is nn.Tanh else None
        ),
    ):
        with register():
            yield fed(f)
        yield fed(f)
    yield seen


@like_eager()
def test_module_tree_is_edited(compile):
    net = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
    f = compile(net)
    yield fed(f)
    net.append(nn.LayerNorm(4))
    yield fed(f)
    net[1] = nn.GELU()
    yield fed(f)
    net[0].forward = lambda x: x * 2
    yield fed(f)
    net.double()
    yield lambda: f(torch.randn(2, 4).double())


@like_eager()
def test_parametrization_of_the_callable_itself(compile):
    layer = nn.Linear(4, 4)
    f = compile(lambda x: layer(x))
    yield fed(f)
    parametrize.register_parametrization(layer, "weight", nn.Softplus())
    yield fed(f)
    with parametrize.cached(), torch.no_grad():
        yield fed(f)
    parametrize.remove_parametrizations(layer, "weight", leave_parametrized=False)
    yield fed(f)


@like_eager()
def test_torchs_own_parametrizations(compile):
    for wrap in (
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        parametrizations.orthogonal,
        nn.utils.spectral_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    ):
        layer = wrap(nn.Linear(4, 4))
        yield fed(compile(layer))
        yield list(layer.buffers())


@like_eager()
def test_lazy_module(compile):
    yield fed(compile(nn.LazyLinear(3)))


@like_eager()
def test_buffer_rebound_inside_the_call(compile):
    class Average(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(4))

        def forward(self, x):
            self.mean = 0.9 * self.mean + 0.1 * x.mean(0)
            self.last = x
            return x - self.mean

    net = Average()
    yield fed(compile(net))
    yield net.state_dict(), net.last


MODES = (
    torch.no_grad,
    torch.inference_mode,
    torch.enable_grad,
    lambda: torch.autocast("cpu", torch.bfloat16),
    lambda: sdpa_kernel(SDPBackend.MATH),
)


def attention():
    layer = nn.Linear(4, 4)
    return lambda x: functional.scaled_dot_product_attention(layer(x), x, x.abs())


@like_eager()
def test_modes_around_the_call(compile):
    f = compile(attention())
    for mode in (contextlib.nullcontext, *MODES):
        with mode():
            yield fed(f, 1, 1, 2, 4)


@like_eager()
def test_modes_inside_the_call(compile):
    attend = attention()

    @compile
    def f(x, mode):
        with mode():
            y = attend(x)
        return y, torch.is_grad_enabled()

    for mode in MODES:
        yield fed(lambda x, mode=mode: f(x, mode), 1, 1, 2, 4)


@like_eager()
def test_mode_that_the_call_leaves_changed(compile):
    f = compile(lambda x: (torch.set_grad_enabled(False), x + 1)[1])

    def stage():
        with torch.enable_grad():
            return f(torch.randn(4)), torch.is_grad_enabled()

    yield stage


@like_eager(2)
def test_modes_that_watch_each_op(compile):
    names = []

    class Functions(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return (torch.cos if func is torch.sin else func)(*args, **kwargs or {})

    class Ops(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            names.append(str(func))
            return func(*args, **kwargs or {})

    f = compile(lambda x: torch.sin(x) + torch.ones(4))

    def within(mode, x):
        with mode():
            return f(x)

    yield fed(f)
    yield fed(lambda x: within(Functions, x))
    yield fed(lambda x: within(Ops, x))
    yield fed(compile(lambda x: within(Functions, x)))
    yield fed(f)
    yield names


@like_eager(1, 2, 3)
def test_function_transforms(compile):
    f = compile(lambda x: (x.sin() * x).sum())
    yield fed(f, 4)
    yield fed(torch.func.grad(f), 4)
    yield fed(torch.func.vmap(f), 3, 4)
    yield fed(lambda x: torch.func.jvp(f, (x,), (x,)), 4)
    yield fed(compile(torch.func.vmap(torch.func.grad(f))), 3, 4)
    yield fed(f, 4)


@like_eager()
def test_functional_call_restores_the_module(compile):
    layer = nn.Linear(4, 2)
    weight = layer.weight
    f = compile(lambda w, x: torch.func.functional_call(layer, {"weight": w}, (x,)))
    yield lambda: (f(torch.randn(2, 4), torch.randn(3, 4)), layer.weight is weight)


@like_eager()
def test_writes_through_views_and_their_versions(compile):
    @compile
    def f(x):
        row = x[0]
        row.mul_(2)
        x.t()[3] += row[:2]
        x[x > 0] = 0.5
        return row, x

    def stage():
        x = torch.randn(2, 4)
        row, same = f(x)
        row.zero_()
        return x, same is x

    yield stage


@like_eager(2)
def test_arguments_that_come_to_share_memory(compile):
    f = compile(lambda a, b: a.add_(1) * b)
    yield lambda: f(torch.randn(4), torch.randn(4))
    yield fed(lambda x: (f(x, x), x), 4)
    yield fed(lambda x: (f(x[:4], x[2:]), x), 6)


@like_eager()
def test_tensor_utilities_that_are_written_in_python(compile):
    @compile
    def f(x):
        first, second = x
        parts = torch.einsum("i,j->ij", first, second).split([1, 3])
        grid = torch.meshgrid(first, second, indexing="ij")
        padded = functional.pad(x, (1, 1), value=torch.finfo(x.dtype).min)
        scaled = functional.interpolate(x[None], scale_factor=2.0)
        density = torch.distributions.Normal(first, 1.0).log_prob(second)
        return parts, grid, padded, scaled, density, x.norm(), 2**x, x.unflatten(1, (2, 2))

    yield fed(f)
