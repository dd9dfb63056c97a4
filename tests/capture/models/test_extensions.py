"""Custom ops, `__torch_function__`, transforms inside a call, and custom Functions."""

import itertools
import random

import numpy as np
import pytest
import torch
from outcomes import fed, like_eager
from torch import Tensor, func, nn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import firstlight

_names = (f"extensions::op{i}" for i in itertools.count())


def custom_op(kernel, mutates_args=()):
    return torch.library.custom_op(next(_names), kernel, mutates_args=mutates_args)


def differentiated(f, *shape, twice=False):
    def stage():
        x = torch.randn(shape or (4,), requires_grad=True)
        out = f(x)
        (gradient,) = torch.autograd.grad(out.square().sum(), x, create_graph=twice)
        if twice:
            (gradient,) = torch.autograd.grad(gradient.sum(), x)
        return out.detach(), gradient.clone()

    return stage


def fullgraph(compile, target):
    """Make any graph break an error, since counting replays would not notice one."""
    return target if compile(abs) is abs else firstlight.compile(target, fullgraph=True)


@pytest.mark.falls_back("EAGER_BACKWARD")
@like_eager()
def test_a_pure_op_stays_in_the_graph_with_its_derivative(compile):
    def sine(x: Tensor, scale: float = 2.0) -> Tensor:
        return torch.from_numpy(np.sin(x.detach().numpy()) * scale)

    def set_up(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])
        ctx.scale = inputs[1]

    op = custom_op(sine)
    op.register_autograd(
        lambda ctx, g: (g * ctx.saved_tensors[0].cos() * ctx.scale, None), setup_context=set_up
    )
    f = fullgraph(compile, lambda x: op(x + 1) * op(x, scale=3.0))
    yield fed(f)
    yield differentiated(f)
    yield differentiated(f, twice=True)


@like_eager()
def test_a_random_op_is_neither_merged_nor_dropped(compile):
    name = next(_names)
    torch.library.define(name, "(Tensor x) -> Tensor")
    torch.library.impl(name, "cpu", lambda x: x + torch.rand(()))
    op = getattr(torch.ops.extensions, name.partition("::")[2])
    yield fed(fullgraph(compile, lambda x: (op(x), op(x) * torch.rand(()), op(x))[1:]))


@like_eager()
def test_an_op_with_effects_runs_in_its_place(compile):
    log = []

    def noted(x: Tensor) -> Tensor:
        log.append("op")
        return x * len(log)

    def double(x: Tensor) -> None:
        x.mul_(2)

    first, second = custom_op(noted), custom_op(double, mutates_args=["x"])

    @compile
    def f(x):
        log.append("before")
        y = first(x + 1)
        second(y)
        log.append("after")
        return y.sin()

    yield fed(f)
    yield log


@like_eager()
def test_an_op_that_reaches_state_through_a_module_runs_once(compile):
    def noisy(x: Tensor) -> Tensor:
        return x * np.random.rand()

    np.random.seed(0)
    op = custom_op(noisy)
    f = compile(lambda x: x.sin() if op(x).sum() > 0 else x.cos())
    yield lambda: [f(sign * torch.rand(4)) for sign in (1, -1)]
    yield np.random.rand()


@like_eager()
def test_an_op_sees_what_the_call_has_written(compile):
    scale = 0.0

    def scaled(x: Tensor) -> Tensor:
        return x * scale

    op = custom_op(scaled)

    @compile
    def f(x):
        nonlocal scale
        scale = 5.0
        return op(x + 1)

    def stage():
        nonlocal scale
        scale = random.random()
        return f(torch.randn(4))

    yield stage


class Measured(Tensor):
    calls = None

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if cls.calls is not None:
            cls.calls.append(function.__name__)
        function = torch.cos if function is torch.sin else function
        result = super().__torch_function__(function, types, args, kwargs)
        if isinstance(result, Measured):
            result.unit = getattr(args[0], "unit", None)
        return result


@like_eager()
def test_a_subclass_sees_exactly_the_calls_that_eager_makes(compile):
    layer = nn.Linear(4, 4)
    f = fullgraph(compile, lambda x: functional.relu(layer(torch.sin(x) / x.shape[0]))[1:] ** 2)

    def stage(unit):
        layer.zero_grad()
        x = torch.randn(3, 4).as_subclass(Measured)
        x.unit, Measured.calls = unit, []
        out = f(x)
        calls, Measured.calls = Measured.calls, None
        out.sum().backward()
        return type(out), out.unit, out.as_subclass(Tensor), calls, layer.weight.grad

    yield lambda: stage("metre")
    yield lambda: stage("second")


@like_eager(1)
def test_an_object_that_is_not_a_tensor_overrides_a_function(compile):
    class Diagonal:
        values = torch.arange(4.0)

        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return cls.values * args[1] if function is torch.matmul else NotImplemented

    yield fed(fullgraph(compile, lambda x: torch.matmul(Diagonal(), x) + 1))
    add = compile(lambda x: torch.add(Diagonal(), x))

    def stage():
        with pytest.raises(TypeError) as caught:
            add(torch.ones(4))
        return caught.type

    yield stage


class Scaling(TorchFunctionMode):
    def __init__(self, scale):
        self.scale, self.calls = scale, []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.calls.append(function.__name__)
        result = function(*args, **kwargs or {})
        return result * self.scale if function in (torch.sin, Tensor.add) else result


@like_eager()
def test_modes_around_and_inside_the_call(compile):
    def inside(x):
        with Scaling(2.0) as mode:
            y = torch.sin(x) + 1
            print(end="")
            y = y + 1
        return torch.sin(y), mode.calls

    f = fullgraph(compile, lambda x: functional.relu(torch.sin(x) + x.shape[0]) / x.T.sum())

    def around(x, scale):
        with Scaling(scale) as mode, Scaling(2.0):
            return f(x), mode.calls

    yield fed(f)
    yield fed(lambda x: around(x, 2.0))
    yield fed(lambda x: around(x, 3.0))
    yield fed(compile(inside))


@like_eager()
def test_default_devices(compile):
    def program(x):
        with torch.device("cpu"):
            return x + torch.arange(4), torch.get_default_dtype()

    f, g = fullgraph(compile, program), fullgraph(compile, lambda x: (x + 1, torch.ones(1).device))
    yield fed(g)
    try:
        torch.set_default_device("meta")
        yield lambda: (f(x := torch.randn(4, device="cpu")), g(x))
    finally:
        torch.set_default_device(None)
    yield fed(g)


@pytest.mark.falls_back("EAGER_BACKWARD")
@like_eager()
def test_transforms_inside_the_call(compile):
    weight = torch.randn(4, 4, requires_grad=True)

    def curve(x):
        return (weight @ x).sin().cumsum(0) * x

    for transformed in (
        lambda x: func.vmap(curve)(torch.stack([x, x * x])),
        func.grad(lambda x: curve(x).sum()),
        func.jacrev(curve),
    ):
        f = fullgraph(compile, transformed)
        yield differentiated(f)
        yield differentiated(f, twice=True)

    def dual(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(curve(forward_ad.make_dual(x, x.cos()))).tangent

    with torch.no_grad():
        for transformed in (dual, func.jacfwd(curve), func.hessian(lambda x: curve(x).sum())):
            yield fed(fullgraph(compile, transformed), 4)


@like_eager()
def test_gradients_for_each_sample(compile):
    net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))
    weights = {name: weight.detach() for name, weight in net.named_parameters()}

    def loss(weights, x, label):
        return functional.cross_entropy(func.functional_call(net, weights, x[None]), label[None])

    f = fullgraph(compile, func.vmap(func.grad(loss), in_dims=(None, 0, 0)))
    yield lambda: f(weights, torch.randn(3, 4), torch.randint(2, (3,)))


@like_eager()
def test_a_graph_break_inside_a_transform_runs_all_of_it_eagerly(compile):
    def chatty(row):
        print(end="")
        return row * 2

    yield fed(compile(lambda x: func.vmap(chatty)(x.sin()).cos()))


@pytest.mark.falls_back("EAGER_BACKWARD")
@pytest.mark.filterwarnings("ignore:flex_attention")
@like_eager()
def test_higher_order_ops_and_batched_backwards(compile):
    from torch.nn.attention.flex_attention import flex_attention

    yield fed(compile(lambda x: torch.cond(x.sum() > 0, Tensor.sin, Tensor.cos, (x,)) * 2))
    yield fed(compile(lambda x: flex_attention(x * 2, x, x) + 1), 1, 1, 4, 16)
    f = compile(lambda x: x.sin().cumsum(0) * x)
    yield fed(lambda x: torch.autograd.functional.jacobian(f, x, vectorize=True), 4)


@like_eager()
def test_reentrant_checkpoints_recompute_the_same_dropout_masks(compile):
    net = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Tanh())

    def program(x):
        for _ in range(2):
            x = checkpoint(net, x.sin(), use_reentrant=True)
        return x

    f = fullgraph(compile, program)

    def stage():
        net.zero_grad()
        x = torch.randn(3, 4, requires_grad=True)
        f(x).sum().backward()
        return x.grad, net[0].weight.grad

    yield stage


class Exponentiate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x.exp_())
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0] * 3


@pytest.mark.falls_back("EAGER_BACKWARD")
@like_eager()
def test_a_function_that_marks_its_argument_dirty(compile):
    def on_a_new_tensor(x):
        y = x / 4
        view = y[:2]
        Exponentiate.apply(y)
        return y * view.sum()

    f, g = (
        fullgraph(compile, on_a_new_tensor),
        fullgraph(compile, lambda y: Exponentiate.apply(y).sin()),
    )

    def on_an_input(x):
        y = x / 4
        return g(y) + y * y._version

    yield differentiated(f)
    yield differentiated(f, twice=True)
    yield differentiated(on_an_input)


@like_eager()
def test_a_sparse_tensor_breaks_the_graph_only_where_it_is_used(compile):
    edges = torch.eye(4).to_sparse()
    f = compile(lambda x, edges: torch.sparse.mm(edges, x.sin()).cos())
    yield fed(lambda x: f(x, edges), 4, 4)


@like_eager()
def test_experts_chosen_by_masks_train(compile):
    experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))

    @compile
    def f(x):
        out = torch.zeros_like(x)
        for number, expert in enumerate(experts):
            chosen = x[:, :2].argmax(1) == number
            out[chosen] = expert(x[chosen])
        return out

    yield differentiated(f, 32, 4)
