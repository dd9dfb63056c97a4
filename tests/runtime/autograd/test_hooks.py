"""Hooks see what they see in eager, in eager's order."""

import itertools

import pytest
import torch
from side_by_side import as_in_eager, compare, leaf, training_step
from torch import nn
from torch.autograd.graph import get_gradient_edge, save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import firstlight

pytestmark = pytest.mark.filterwarnings("ignore::firstlight.FallbackWarning")


class Logged(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, log):
        ctx.log = log
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        ctx.log.append("function")
        return gradient * ctx.saved_tensors[0].cos(), None


class Branches(nn.Module):
    """The branches are interleaved, and one has a custom Function and a result of its own."""

    def __init__(self):
        super().__init__()
        self.layers, self.log = nn.ModuleList([nn.Linear(8, 8) for _ in range(6)]), []

    def forward(self, x):
        a, b = self.layers[0](x), self.layers[1](x)
        view = a.transpose(0, 1)
        a, b = self.layers[2](a), Logged.apply(self.layers[3](b), self.log)
        return self.layers[4](a) * self.layers[5](b) + self.layers[0](x), b, view


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


MODELS = {
    "chain": lambda: nn.Sequential(*[nn.Linear(8, 8, bias=False) for _ in range(9)]),
    "transformer": lambda: nn.TransformerEncoderLayer(8, 2, 16, 0.0),
    "convolutions": lambda: nn.Sequential(nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3), nn.LayerNorm(8)),
    "recurrent": lambda: Recurrent(8, 8, 2, bidirectional=True),
    "branches": Branches,
}
REGISTRATIONS = {
    "tensor": lambda leaf, hook: leaf.register_hook(hook),
    "accumulated": lambda leaf, hook: leaf.register_post_accumulate_grad_hook(hook),
    "node": lambda leaf, hook: get_gradient_edge(leaf).node.register_hook(hook),
}


@pytest.mark.parametrize("kind", REGISTRATIONS)
@pytest.mark.parametrize("name", MODELS)
def test_hooks_added_after_the_forward_run_in_eagers_order(name, kind):
    def setup(compile):
        f = compile(model := MODELS[name]())
        log = getattr(model, "log", [])

        def step():
            log.clear()
            outputs = f(x := leaf(2, 3, 8))
            outputs = outputs if type(outputs) is tuple else (outputs,)
            for number, output in enumerate(outputs):
                output.register_hook(lambda _, number=number: log.append(number))
            handles = [
                REGISTRATIONS[kind](tensor, lambda *_, name=name: log.append(name))
                for name, tensor in (("x", x), *model.named_parameters())
            ]
            sum(output.sum() for output in outputs).backward()
            for handle in handles:
                handle.remove()
            return log

        return step

    compare(setup, kernels=2)


@pytest.mark.parametrize("register", ["register_hook", "register_prehook"])
def test_a_hook_put_on_a_leafs_node_after_a_step_has_replayed(register):
    net, calls = nn.Linear(4, 4), []

    @firstlight.compile
    def step(x):
        (loss := net(x).square().sum()).backward()
        return loss

    for _ in range(4):
        before, loss = firstlight.stats().replays, step(torch.randn(2, 4))  # keeps the nodes alive
    assert loss.requires_grad and firstlight.stats().replays == before + 1
    node = get_gradient_edge(net.bias).node
    handle = getattr(node, register)(lambda *_: calls.append(None))
    for _ in range(3):
        step(torch.randn(2, 4))
    handle.remove()
    step(torch.randn(2, 4))
    assert len(calls) == 3


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.GELU(), nn.Dropout(), nn.Linear(8, 2))


@pytest.mark.parametrize("dynamic", [False, True])
def test_saved_tensor_hooks_get_eagers_tensors(dynamic):
    def setup(compile):
        net, rows = network(), itertools.count(3, int(dynamic))
        f = compile(lambda x: Logged.apply(net(x), []).exp())

        def step():
            packed, unpacked = [], []

            def pack(tensor):
                facts = type(tensor), tensor.requires_grad, tensor.is_leaf, torch.is_grad_enabled()
                packed.append((tensor.detach(), tensor.stride(), *facts))
                return len(packed), tensor.detach().double()

            def unpack(pair):
                unpacked.append(pair[0])
                return pair[1].float()

            with saved_tensors_hooks(pack, unpack):
                out = f(x := leaf(next(rows), 4))
            return torch.autograd.grad(out.sum(), (x, *net.parameters())), packed, unpacked

        return step

    compare(setup, dynamic=dynamic, kernels=4)


@pytest.mark.falls_back("EAGER_BACKWARD")
@pytest.mark.parametrize("unpack", [torch.Tensor.float, torch.Tensor.detach])
@pytest.mark.parametrize("create_graph", [False, True])
def test_hooks_that_lose_precision(unpack, create_graph):
    def setup(compile):
        f = compile(lambda x, w: (x * w).round().sin() * w)

        def step():
            x, w = leaf(), leaf()
            with saved_tensors_hooks(lambda t: t.detach().half(), unpack):
                out = f(x, w)
            return torch.autograd.grad(out.sum(), (x, w), create_graph=create_graph)

        return step

    compare(setup)


@as_in_eager(kernels=4, memory_budget=0.5)
def test_offloading_on_a_budget(compile):
    step = training_step(compile(net := network()), net, 3, 4)

    def offloaded():
        with save_on_cpu():
            return step()

    return offloaded


@as_in_eager(refusal="AUTOGRAD")
def test_a_hook_that_reads_what_the_call_changes(compile):
    net, place = network(), {}
    for name, layer in net.named_children():
        layer.register_forward_pre_hook(lambda *_, name=name: place.update(name=name))
    f = compile(net)

    def step():
        places = []
        with saved_tensors_hooks(lambda t: places.append(place["name"]) or t.detach(), torch.clone):
            f(leaf(3, 4))
        return places

    return step


@as_in_eager(kernels=4)
def test_a_checkpoint_around_a_custom_function(compile):
    net = network()
    f = compile(lambda x: Logged.apply(net(x), []).exp())
    return training_step(lambda x: checkpoint(f, x, use_reentrant=False), net, 3, 4)
