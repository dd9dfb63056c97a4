"""A compiled module passes for the original."""

import copy
import gc
import inspect
import io
import pickle
import weakref

import pytest
import torch
import transformers
from public import assert_replays, counting
from torch import nn
from torch.nn.utils import parametrize

import firstlight


class Net(nn.Module):
    def __init__(self, gain=2.0):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("shift", torch.randn(4))
        self.gain = gain

    def forward(self, x, *, negate=False):
        y = self.linear(x).relu() * self.gain + self.shift
        return -y if negate else y

    def twice(self, x):
        return self(x) + self.forward(x)


class Doubled(nn.Module):
    def forward(self, weight):
        return weight * 2


@pytest.fixture
def net():
    return Net()


@pytest.fixture
def compiled(net):
    return firstlight.compile(net, fullgraph=True)


def test_it_has_the_originals_class_signature_and_state(net, compiled):
    assert isinstance(compiled, Net) and compiled.__class__ is Net and compiled._orig_mod is net
    assert inspect.signature(compiled.forward) == inspect.signature(net.forward)
    assert inspect.signature(type(compiled).forward) == inspect.signature(Net.forward)
    assert list(map(id, compiled.parameters())) == list(map(id, net.parameters()))
    assert list(compiled.state_dict()) == ["shift", "linear.weight", "linear.bias"]
    assert repr(compiled) == repr(net) and set(dir(net)) <= set(dir(compiled))
    assert type(type(compiled)(gain=3)) is type(compiled._replicate_for_data_parallel()) is Net
    assert_replays(compiled, net)


def test_attributes_are_shared_both_ways(net, compiled):
    assert_replays(compiled, net)
    compiled.gain, compiled.linear, net.shift = 5.0, nn.Linear(4, 4), torch.ones(4)
    assert (net.gain, net.linear, compiled.shift) == (5.0, compiled.linear, net.shift)
    assert_replays(compiled, net)
    assert compiled.eval() is compiled and not net.training
    del compiled.gain
    with pytest.raises(AttributeError, match="'Net' object has no attribute 'gain'"):
        _ = compiled.gain


def test_it_follows_loading_and_casting(net, compiled):
    assert_replays(compiled, net)
    other = Net()
    compiled.load_state_dict(other.state_dict())
    assert_replays(compiled, other)
    compiled.double()
    assert_replays(lambda x: compiled(x.double()), lambda x: other.double()(x.double()))


def test_its_methods_run_compiled_and_the_originals_do_not(net, compiled):
    compiled.twice(torch.randn(3, 4))
    x = torch.randn(3, 4)
    with counting() as theirs:
        expected = net.twice(x)
    with counting() as ours:
        torch.testing.assert_close(compiled.twice(x), expected)
    assert (theirs.calls, ours.replays) == (0, 2)
    assert len(firstlight.explain(compiled).graphs) == 2


def test_hooks_run_whichever_they_were_put_on(net, compiled):
    assert_replays(compiled, net)
    compiled.register_forward_hook(lambda module, args, result: result + 1)
    net.register_forward_pre_hook(lambda module, args: (args[0] * 2,))
    assert_replays(compiled, lambda x: net.forward(x * 2) + 1)


def test_its_forward_can_be_wrapped(net, compiled):
    before = compiled.forward
    compiled.forward = lambda x: before(x) * 3
    assert_replays(compiled, lambda x: Net.forward(net, x) * 3)
    del compiled.forward
    assert_replays(compiled, lambda x: Net.forward(net, x))


def saved_and_loaded(module):
    file = io.BytesIO()
    torch.save(module, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate",
    [copy.copy, copy.deepcopy, saved_and_loaded, lambda module: pickle.loads(pickle.dumps(module))],
)
def test_a_copy_is_compiled_too(net, compiled, duplicate):
    assert_replays(compiled, net)
    other = duplicate(compiled)
    assert (other.linear.weight is net.linear.weight) == (duplicate is copy.copy)
    assert_replays(other, net)
    other.gain = 9.0
    assert net.gain == 2.0
    assert_replays(other, other._orig_mod)


def test_it_can_be_part_of_another_and_be_compiled_again(net, compiled):
    outer = nn.Sequential(compiled, nn.Tanh())
    assert list(outer.state_dict()) == list(nn.Sequential(net).state_dict())
    assert_replays(firstlight.compile(outer, fullgraph=True), lambda x: net(x).tanh())
    assert firstlight.compile(compiled)._orig_mod is net


def test_a_container_keeps_its_protocol():
    stack = nn.Sequential(nn.Linear(4, 4), nn.GELU())
    compiled = firstlight.compile(stack, fullgraph=True)
    assert len(compiled) == 2 and list(compiled) == list(stack) and compiled[0] is stack[0]
    assert type(compiled[:1]) is nn.Sequential
    assert_replays(compiled, stack)
    compiled.append(nn.LayerNorm(4))
    assert len(stack) == 3
    assert_replays(compiled, stack)


@pytest.mark.parametrize("when", ["before", "on the original", "on the compiled one"])
def test_a_parametrization(when):
    linear = nn.Linear(4, 4)
    weight = linear.weight.detach().clone()
    if when == "before":
        parametrize.register_parametrization(linear, "weight", Doubled())
    compiled = firstlight.compile(linear, fullgraph=True)
    if when != "before":
        assert_replays(compiled, linear)
        owner = linear if when == "on the original" else compiled
        parametrize.register_parametrization(owner, "weight", Doubled())
    assert torch.equal(compiled.weight, weight * 2)
    assert_replays(compiled, lambda x: x @ (weight * 2).T + linear.bias)
    parametrize.remove_parametrizations(compiled, "weight", leave_parametrized=False)
    assert type(linear) is nn.Linear and torch.equal(compiled.weight, weight)
    assert_replays(compiled, linear)


def test_a_lazy_module():
    lazy = nn.LazyLinear(5)
    compiled = firstlight.compile(lazy)
    compiled(torch.randn(3, 4))
    assert compiled.__class__ is nn.Linear
    assert_replays(compiled, lazy)


def test_nothing_of_ours_keeps_a_module_alive():
    net = Net()
    compiled = firstlight.compile(net)
    assert_replays(compiled, net)
    references = [weakref.ref(net), weakref.ref(net.linear.weight)]
    del net, compiled
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def small_language_model():
    config = transformers.GPT2Config(
        n_layer=1, n_embd=16, n_head=2, vocab_size=50, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config).eval()


def test_save_pretrained_writes_what_the_original_would(tmp_path):
    model = small_language_model()
    model.save_pretrained(tmp_path / "eager")
    firstlight.compile(model).save_pretrained(tmp_path / "compiled")
    eager, compiled = (
        {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()}
        for name in ("eager", "compiled")
    )
    assert compiled == eager and "model.safetensors" in eager


def test_generate_runs_compiled_and_the_original_stays_eager():
    model = small_language_model()
    compiled = firstlight.compile(model, fullgraph=True)
    options = {"min_new_tokens": 3, "max_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    compiled.generate(torch.tensor([[5, 6, 7]]), **options)
    prompt = torch.tensor([[9, 3, 20]])
    with counting() as theirs:
        expected = model.generate(prompt, **options)
    with counting() as ours:
        actual = compiled.generate(prompt, **options)
    torch.testing.assert_close(actual.logits, expected.logits)
    assert (theirs.calls, ours.replays) == (0, 3)
