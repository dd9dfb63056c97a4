"""What is saved for the backward, and when it is freed."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from side_by_side import as_in_eager, compare, failure_of, leaf, training_step
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import firstlight
from firstlight.capture.autograd.backward import saved_by
from firstlight.capture.autograd.first_call_budget import ActivationDropper


def transformer(layers=4):
    layer = nn.TransformerEncoderLayer(32, 4, 128, 0.0, "gelu", batch_first=True, norm_first=True)
    return nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)


def saved_tensors(out):
    """Find what a tensor's autograd graph has saved, in eager's nodes and in compiled ones."""
    pending, seen = [out.grad_fn], {None, out.grad_fn}
    for node in pending:
        yield from node.saved.tensors if hasattr(node, "saved") else saved_by(node)
        following = {edge[0] for edge in node.next_functions} - seen
        seen |= following
        pending += following


def saved_bytes(fn, model, x):
    """Add up the distinct storages that a call saves, other than the weights."""
    out = fn(x)
    sizes = {
        t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in saved_tensors(out)
    }
    out.sum().backward()
    for weight in model.parameters():
        sizes.pop(weight.untyped_storage().data_ptr(), None)
    return sum(sizes.values())


def replayed_bytes(fn, model, **options):
    compiled = firstlight.compile(fn, fullgraph=True, **options)
    compiled(torch.randn(2, 16, 32))
    before = firstlight.stats().replays
    size = saved_bytes(compiled, model, torch.randn(2, 16, 32))
    assert firstlight.stats().replays >= before + 2
    return size


def test_a_transformer_saves_less_than_eager_and_less_again_on_a_budget():
    model = transformer()
    default = replayed_bytes(model, model)
    assert default <= 0.9 * saved_bytes(model, model, torch.randn(2, 16, 32))
    assert replayed_bytes(model, model, memory_budget=0.5) <= 0.55 * default
    assert replayed_bytes(model, model, memory_budget=0) <= 0.1 * default


def test_a_checkpoint_inside_saves_its_boundaries():
    model = transformer()

    def checkpointed(x):
        for layer in model.layers:
            x = checkpoint(layer, x, use_reentrant=False)
        return x

    assert replayed_bytes(checkpointed, model) <= 6 * 2 * 16 * 32 * 4


def test_a_dropout_mask_is_saved_at_a_byte_an_element():
    assert replayed_bytes(lambda x: F.dropout(x.requires_grad_()), nn.Identity()) == 2 * 16 * 32


@pytest.mark.parametrize("budget", [0, 0.3, 0.7])
def test_every_budget_gives_eagers_gradients(budget):
    def setup(compile):
        net = nn.Sequential(nn.Linear(6, 6), nn.Dropout(0.4), nn.LayerNorm(6), nn.Linear(6, 6))
        net = nn.Sequential(net, nn.Softmax(1), nn.BatchNorm1d(6), nn.Linear(6, 2))
        return training_step(compile(net), net, 16, 6)

    compare(setup, memory_budget=budget)


@as_in_eager
def test_hooks_that_give_back_another_layout(compile):
    net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    step = training_step(compile(net), net, 3, 4)

    def hooked():
        with saved_tensors_hooks(lambda t: t.detach().t().contiguous().numpy(), unpack):
            return step()

    def unpack(array):
        return torch.from_numpy(array).t()

    return hooked


def test_the_dry_run_calls_no_hook():
    unpacked = []
    f = firstlight.compile(lambda x: x.sin().exp(), fullgraph=True)
    with saved_tensors_hooks(lambda t: t.detach(), lambda t: unpacked.append(t) or t):
        f(leaf())
    assert len(firstlight.explain(f).graphs) == 1
    assert not unpacked


@pytest.mark.parametrize("runs_backward", [False, True])
def test_nothing_outlives_its_graph(runs_backward):
    f = firstlight.compile(lambda x, w: ((x @ w).tanh() @ w).exp(), fullgraph=True)
    w = leaf(3, 3)
    gc.disable()
    try:
        for _ in range(3):
            x = leaf(2, 3) * 2
            out = f(x, w)
            storages = [weakref.ref(t.untyped_storage()) for t in (x, out)]
            loss = out.sum()
            del x, out
            if runs_backward:
                loss.backward()
            else:
                del loss
            assert [storage() for storage in storages] == [None, None]
    finally:
        gc.enable()
    assert firstlight.explain(f).graphs[0].replays == 2


def test_a_budget_holds_on_the_first_call():
    model, x = transformer(), torch.randn(2, 16, 32)
    compiled = firstlight.compile(model, fullgraph=True, memory_budget=0.3)
    assert saved_bytes(compiled, model, x) == saved_bytes(compiled, model, x)


def test_the_first_call_on_a_budget_keeps_no_activation_meanwhile():
    storages = []

    def deep(x):
        for _ in range(20):
            x = x.exp().cos()
        return x

    alive = []
    original = ActivationDropper.pack

    def watching_pack(self, tensor):
        storages.append(weakref.ref(tensor.untyped_storage()))
        alive.append(len({storage() for storage in storages} - {None}))
        return original(self, tensor)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ActivationDropper, "pack", watching_pack)
        firstlight.compile(deep, fullgraph=True, memory_budget=0.5)(leaf())
    assert len(alive) == 40
    assert max(alive) <= 3


REFUSALS = {
    "effect": None,
    "opaque call": "OPAQUE_CALL",
    "transform": "AUTOGRAD",
    "changed tensor": "AUTOGRAD",
}


@pytest.mark.filterwarnings("ignore::firstlight.FallbackWarning")
@pytest.mark.parametrize("obstacle", REFUSALS)
def test_a_first_call_on_a_budget_that_cannot_be_undone(obstacle):
    def setup(compile):
        net, log = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Tanh()), []

        def model(x):
            y = net(x)
            if obstacle == "effect":
                log.append(y.detach())
            elif obstacle == "opaque call":
                print(end="")
            elif obstacle == "transform":
                y = y + torch.func.grad(torch.sum)(x.detach())
            else:
                y.add_(1)
            return net(y)

        step = training_step(compile(model), net, 6, 4)
        return lambda: (failure_of(step), log)

    compare(setup, refusal=REFUSALS[obstacle], memory_budget=0.5)
