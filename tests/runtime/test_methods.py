"""Every method of a compiled module runs its tensor work compiled."""

import copy
import gc
import inspect
import pickle
import threading
import weakref

import pytest
import torch
import transformers
from helpers import count_work
from public import counting, running_kernels
from torch import nn
from torch.utils.checkpoint import checkpoint

import firstlight


def block():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh())


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = block(), block()
        self.layers = nn.ModuleList(block() for _ in range(3))
        self.scale = nn.Parameter(torch.randn(4))

    def forward(self, x):
        return self.decoder(self.encoder(x))

    def decode(self, z):
        return self.decoder(z * 2).sigmoid()

    def encode(self, x):
        for layer in self.layers:
            x = self.encoder(layer(x))
        return x.mean(0)

    def score(self, x):
        return (x * self.scale).softmax(-1)

    def training_step(self, batch, index):
        return (self(batch["x"]) * self.scale - batch["y"]).square().mean()

    def sample(self, x, steps, between=lambda: None):
        x = self.encoder(x)
        for _ in range(steps):
            between()
            x = (x + self.decoder(x)) / 2
        return x

    def step(self, x):
        return self.decoder(self.encoder(x) * 2).sin()

    def roll_out(self, x, steps):
        for _ in range(steps):
            x = self.step(x)
        return x

    def fit(self, batches):
        losses = [self.training_step({"x": x, "y": x.cos()}, 0) for x in batches]
        return torch.autograd.grad(losses, self.scale)

    def moved(self, batch):
        return [x.to("cpu") for x in batch]

    def stream(self, x):
        while (gain := (yield x)) != 0:
            x = self.decoder(x) * (gain or 1)
        return "done"

    def describe(self):
        return f"{len(self.layers)} layers"


@pytest.fixture
def model():
    return Model()


@pytest.fixture
def compiled(model):
    return firstlight.compile(model)


def settled(call, compiled, model, warm_up=2):
    """The counts of one call on new values, which runs on kernels and agrees with eager."""
    for _ in range(warm_up):
        call(compiled, torch.randn(3, 4))
    x = torch.randn(3, 4)
    with counting() as counts, running_kernels():
        actual = call(compiled, x)
    with counting() as theirs:
        torch.testing.assert_close(actual, call(model, x))
    assert (counts.captures, counts.eager_calls, theirs.calls) == (0, 0, 0)
    return counts


@pytest.mark.parametrize("name", ["decode", "encode", "score"])
def test_a_method_is_one_graph(model, compiled, name):
    assert settled(lambda m, x: getattr(m, name)(x), compiled, model).replays == 1
    assert firstlight.explain(compiled).graphs[0].replays == 1


def test_a_training_step_has_a_compiled_backward(model, compiled):
    def step(m, x):
        loss = m.training_step({"x": x, "y": x.cos()}, 0)
        return loss, torch.autograd.grad(loss, [m.scale, *m.encoder.parameters()])

    assert settled(step, compiled, model).replays >= 2
    assert any(k.part != "forward" for k in firstlight.explain(compiled).graphs[-1].kernel_list)


@torch.no_grad()
def test_a_loop_stays_in_python_even_if_it_first_ran_once(model, compiled):
    with counting() as counts:
        compiled.sample(torch.randn(3, 4), 1)
        assert settled(lambda m, x: m.sample(x, 50), compiled, model, warm_up=1).replays == 51
    assert counts.captures <= len(firstlight.explain(compiled).graphs) == 2


@torch.no_grad()
def test_the_first_call_of_a_loop_replays(compiled):
    with counting() as counts, running_kernels(10):
        compiled.sample(torch.randn(3, 4), 20)
    assert counts.captures == 1


@torch.no_grad()
def test_the_step_of_a_loop_is_one_graph(model, compiled):
    with counting() as counts:
        assert settled(lambda m, x: m.roll_out(x, 9), compiled, model).replays == 9
    assert counts.captures == 1


def test_a_training_step_that_another_method_calls(model, compiled):
    settled(lambda m, x: m.fit([x, -x]), compiled, model)
    assert any("square" in line.text for line in firstlight.explain(compiled).graphs[-1].sources)


def test_a_generator_method(model, compiled):
    def stream(m, x):
        steps = m.stream(x)
        values = [next(steps), next(steps), steps.send(3), m.encoder(x)]
        with pytest.raises(StopIteration, match="done"):
            steps.send(0)
        return values

    assert settled(stream, compiled, model).replays == 2
    assert inspect.isgeneratorfunction(compiled.stream)


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def __getattr__(self, name):
        return self._modules["inner"] if name == "inner" else getattr(self.inner, name)

    def generate(self, *args, **kwargs):
        return self.inner.generate(*args, **kwargs)


def test_a_method_that_a_wrapper_passes_on(model):
    assert settled(lambda m, x: m.decode(x), firstlight.compile(Wrapper(model)), model).replays == 1


def test_generate_through_a_wrapper_with_its_encoder():
    sizes = {"vocab_size": 50, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0)
    model = Wrapper(transformers.T5ForConditionalGeneration(config)).eval()
    options = {"min_new_tokens": 3, "max_new_tokens": 3}
    options |= {"output_logits": True, "return_dict_in_generate": True}

    def generate(m, x):
        return m.generate(x.mul(9).abs().long() + 2, **options).logits

    assert settled(generate, firstlight.compile(model), model).replays == 4


@pytest.mark.parametrize("call", [lambda m, x: m.decode(x), lambda m, x: m.sample(x, 3)])
def test_hooks_fire_once_and_see_the_originals(model, compiled, call):
    seen = []
    model.decoder.register_forward_hook(lambda module, args, result: seen.append(module))
    call(model, torch.randn(3, 4))
    expected = seen.copy()
    for _ in range(4):
        seen.clear()
        call(compiled, torch.randn(3, 4))
        assert seen == expected
    settled(call, compiled, model)


def test_other_threads_see_an_eager_original_and_keep_their_captures(model, compiled):
    x, calls = torch.randn(3, 4), []

    def elsewhere():
        with counting() as eager:
            model.sample(x, 2)
        with counting() as replayed:
            compiled(x)
        calls.append((eager.calls, replayed.captures))

    def between():
        thread = threading.Thread(target=elsewhere)
        thread.start()
        thread.join()

    compiled(x)
    compiled.sample(x, 3, between)
    assert calls == [(0, 0)] * 3


def test_the_modules_are_left_as_they_were_even_by_an_error(model, compiled):
    before = [set(vars(module)) for module in model.modules()]
    with pytest.raises(ZeroDivisionError):
        compiled.sample(torch.randn(3, 4), 2, lambda: 1 / 0)
    assert [set(vars(module)) for module in model.modules()] == before
    with counting() as counts:
        model.sample(torch.randn(3, 4), 3)
    assert counts.calls == 0


def test_a_module_that_is_copied_meanwhile_is_its_own(model, compiled):
    model.rnn, copies, x = nn.GRU(4, 4), [], torch.randn(3, 4)

    def between():
        assert b"firstlight" not in pickle.dumps(model.rnn)
        copies.append(object.__new__(nn.Linear))
        vars(copies[0]).update(vars(model.encoder[0]), _parameters={"weight": x, "bias": None})
        torch.testing.assert_close(torch.jit.script(model.encoder)(x), model.encoder.forward(x))

    compiled.sample(x, 1, between)
    assert torch.equal(copies[0](x), x @ x.T)


def test_methods_that_do_no_model_work_compile_nothing(compiled):
    with counting() as counts:
        for _ in range(3):
            compiled.load_state_dict(compiled.to(torch.float32).train().state_dict())
            assert compiled.describe() == "3 layers" and compiled.moved([torch.ones(1)])
    assert counts.calls == 0
    assert type(compiled).decode is Model.decode and compiled.decode == compiled.decode
    assert list(inspect.signature(compiled.decode).parameters) == ["z"]


def test_a_getter_soon_stops_visiting_the_submodules(model, compiled):
    def work():
        for _ in range(40):
            compiled.describe()
        return count_work(compiled.describe)

    small = work()
    model.layers.extend(block() for _ in range(50))
    assert work() == small


def test_a_patched_method_is_followed(model, compiled, monkeypatch):
    settled(lambda m, x: m.decode(x), compiled, model)
    monkeypatch.setattr(Model, "decode", lambda self, z: self.encoder(z) + 1)
    settled(lambda m, x: m.decode(x), compiled, model)


def test_a_method_inside_a_compiled_function_is_inlined(model, compiled):
    stored = compiled.score
    outer = firstlight.compile(lambda x: stored(compiled.sample(x, 2)), fullgraph=True)
    assert settled(lambda f, x: f(x), outer, lambda x: model.score(model.sample(x, 2))).replays == 1


class Chatty(Model):
    def once(self, x):
        y = self.encoder(x) * 2
        print(end="")
        return y.sin()

    def often(self, x):
        for _ in (1,):
            print(end=""), print(end=""), print(end=""), print(end="")
        return self.encoder(self.once(self.once(x).cos()))

    def keyed(self, x, name):
        return self.encoder(x) * len(name.upper())

    def recomputed(self, x, reentrant):
        for _ in range(3):
            x = checkpoint(self.decoder, x, use_reentrant=reentrant)
        return x


def test_a_method_may_have_a_graph_break():
    model = Chatty()
    assert settled(lambda m, x: m.once(x), firstlight.compile(model), model).replays == 2


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["often", "keyed"])
def test_a_method_that_does_not_settle_goes_back_to_python(name):
    model, names = Chatty(), (f"file{'x' * i}" for i in range(99))
    compiled = firstlight.compile(model)
    for _ in range(8):
        getattr(compiled, name)(torch.randn(3, 4), *[next(names)] * (name == "keyed"))
    settled(lambda m, x: getattr(m, name)(x, *["new"] * (name == "keyed")), compiled, model, 0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_loop_of_checkpoints(reentrant):
    model = Chatty()

    def gradient(m, x):
        x = x.clone().requires_grad_()
        m.recomputed(x, reentrant).sum().backward()
        return x.grad

    settled(gradient, firstlight.compile(model), model)


def test_a_copy_has_its_own_methods_and_nothing_keeps_a_module_alive():
    compiled = firstlight.compile(Model())
    settled(lambda m, x: m.sample(m.decode(x), 2), compiled, compiled._orig_mod)
    other = copy.deepcopy(compiled)
    other.decoder[0].bias.data += 1
    settled(lambda m, x: m.sample(m.decode(x), 2), other, other._orig_mod)
    references = [weakref.ref(compiled.decoder), weakref.ref(other._orig_mod)]
    compiled.decoder = block()
    del other
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@pytest.mark.parametrize("name", ["sample", "decode"])
def test_a_submodule_that_torch_has_compiled(name):
    model = Model()
    model.decoder = torch.compile(model.decoder, backend="eager", fullgraph=True)
    arguments = [3] * (name == "sample")
    settled(lambda m, x: getattr(m, name)(x, *arguments), firstlight.compile(model), model)


@torch.no_grad()
def test_the_lengths_of_tokens_in_a_loop_are_symbolic_at_once():
    class Writer(nn.Sequential):
        def generate(self, tokens):
            for _ in range(3):
                tokens = torch.cat([tokens, self(tokens)[:, -1:].argmax(-1)], 1)
            return tokens

    model = Writer(nn.Embedding(9, 4), block())
    compiled = firstlight.compile(model)
    with counting() as counts, running_kernels(8):
        for length in (2, 7, 4):
            prompt = torch.randint(9, (1, length))
            assert torch.equal(compiled.generate(prompt), model.generate(prompt))
    assert counts.captures == 1
