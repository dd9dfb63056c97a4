"""Compiling methods leaves no trace on the user's objects, and adds no noise and little work."""

import copy
import inspect
import os
import pickle
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import count_work
from public import counting, running_kernels
from torch import nn
from torch.utils.checkpoint import checkpoint

import firstlight
from firstlight.runtime import submodules


def layers(count=3):
    return nn.Sequential(*[x for _ in range(count) for x in (nn.Linear(4, 4), nn.Tanh())])


class Base(nn.Module):
    def hook(self, x, gain=2):
        """A hook."""
        return x.sin() * gain


class Model(Base):
    def __init__(self, cell=None):
        super().__init__()
        self.cell = cell or layers()

    def forward(self, x):
        return self.cell(x)

    def sample(self, x, steps=2, between=lambda: None):
        for _ in range(steps):
            between()
            x = self.cell(x)
        return x

    def stream(self, x):
        while True:
            yield (x := self.cell(x))

    def settings(self):
        return dict(vars(self))

    def keyed(self, x, name):
        return self(x) * len(name.upper())

    def report(self, x, file):
        y = x + 1
        file.write(f"{y.numpy().sum():.2f}\n")
        return torch.from_numpy(y.numpy() * 2)

    def update(self, x, optimizer):
        optimizer.zero_grad()
        loss = self(x).square().mean()
        loss.backward()
        optimizer.step()
        print(f"{loss:.3f}")
        return loss.detach()


def overridden(model):
    return [module for module in model.modules() if "_compiled_call_impl" in vars(module)]


def replays(compiled, model, steps=2):
    x = torch.randn(3, 4)
    with counting() as counts, running_kernels():
        torch.testing.assert_close(compiled.sample(x, steps), model.sample(x, steps))
    return counts.replays


@pytest.fixture
def model():
    return Model()


@pytest.fixture
def compiled(model):
    return firstlight.compile(model)


def test_a_method_sees_its_own_attributes_as_they_are(model, compiled):
    assert [compiled.settings() for _ in range(3)] == [vars(model)] * 3


def test_a_bound_method_passes_for_the_plain_one(compiled):
    hook, x = compiled.hook, torch.randn(3, 4)
    assert hook.__func__ is Base.hook and hook.__code__ is Base.hook.__code__
    assert inspect.ismethod(hook) and hook.__self__ is compiled and hook.__doc__ == "A hook."
    assert inspect.getfullargspec(hook) == inspect.getfullargspec(Base.hook)
    plain = Base.hook.__get__(compiled)
    assert hook == plain and plain == hook and hook != compiled.sample
    assert compiled.hook in {hook} and repr(hook) == repr(plain)
    copies = copy.copy(hook), copy.deepcopy(hook), pickle.loads(pickle.dumps(hook))
    for other in (hook, firstlight.compile(hook), *copies):
        other(x), other(x)
        with running_kernels():
            torch.testing.assert_close(other(-x), plain(-x))
    assert torch.equal(weakref.WeakMethod(hook)()(x), plain(x))


def test_a_capture_follows_a_stored_method():
    pair = [firstlight.compile(Model()) for _ in range(2)]
    outer = firstlight.compile(lambda method, x: method(x), fullgraph=True)
    for compiled in pair * 2:
        for name in ("sample", "hook"):
            x, plain = torch.randn(3, 4), getattr(compiled._orig_mod, name)
            torch.testing.assert_close(outer(getattr(compiled, name), x), plain(x))
    with running_kernels():
        outer(pair[0].sample, x)


def test_dynamo_traces_a_stored_method(model, compiled):
    stored, x = compiled.sample, torch.randn(3, 4)
    theirs = torch.compile(lambda x: stored(x), backend="eager", fullgraph=True)
    torch.testing.assert_close(theirs(x), model.sample(x))


def test_a_generator_method_checks_its_arguments_when_called(compiled):
    with pytest.raises(TypeError, match="missing 1 required"):
        compiled.stream()
    assert compiled.stream(torch.randn(4)).__qualname__ == "Model.stream"


def test_attributes_that_are_copied_meanwhile_hold_nothing_of_ours(model, compiled):
    saved = []

    def between():
        attributes = dict(vars(model.cell))
        saved.append((pickle.dumps(attributes), copy.deepcopy(attributes), copy.deepcopy(model)))

    compiled.sample(torch.randn(3, 4), 3, between)
    for data, attributes, other in saved:
        assert b"firstlight" not in data and not overridden(other)
        assert pickle.loads(data).get("_compiled_call_impl") is None
        assert attributes.get("_compiled_call_impl") is None


@torch.no_grad()
def test_ctrl_c_at_any_moment_leaves_no_override():
    def interrupt(frame, event, arg):
        nonlocal left
        if event in ("call", "c_return") and frame.f_code.co_filename == submodules.__file__:
            left -= 1
            if left == 0:
                raise KeyboardInterrupt

    model, x = Model(layers(1)), torch.randn(3, 4)
    for moment in range(1, 999):
        compiled, left = firstlight.compile(model), moment
        try:
            sys.setprofile(interrupt)
            compiled.sample(x, 1)
            break
        except KeyboardInterrupt:
            assert not overridden(model) and submodules.thread.driver is None
        finally:
            sys.setprofile(None)
    assert left > 0 and moment > 20


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_fork_drops_the_overrides_of_other_threads(model, compiled):
    def fork():
        if not (child := os.fork()):
            os._exit(len(overridden(model)))
        return os.waitpid(child, 0)[1]

    statuses = []
    with ThreadPoolExecutor(1) as pool:
        compiled.sample(torch.randn(3, 4), 1, lambda: statuses.append(pool.submit(fork).result()))
    assert statuses == [0]


def test_a_shared_submodule_stays_compiled_when_the_other_method_ends(model, compiled):
    other, x = firstlight.compile(Model(model.cell)), torch.randn(3, 4)
    replays(other, model, 4)
    inside, go = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(compiled.sample, x, 1, lambda: (inside.set(), go.wait(60)))
        inside.wait(60)
        with counting() as counts:
            other.sample(x, 3, lambda: (go.set(), first.result()))
    assert counts.calls == 3 and not overridden(model)


def test_a_submodule_need_not_be_hashable():
    class Cell(nn.Linear):
        __hash__ = None

        def forward(self, x):
            return x.sin() * 2

    model = Model(Cell(1, 1))
    assert replays(firstlight.compile(model), model, 4) == 2


@torch.no_grad()
def test_a_cheap_method_does_not_visit_a_large_model_each_time():
    def work(count):
        model, x = Model(), torch.randn(3, 4)
        model.rest = layers(count)
        compiled = firstlight.compile(model)
        for _ in range(20):
            compiled.sample(x, 1)
        return count_work(lambda: [compiled.sample(x, 1) for _ in range(100)])

    assert work(400) < 1.2 * work(40)


@torch.no_grad()
@pytest.mark.parametrize("is_kept", [False, True])
def test_a_replaced_submodule_is_soon_compiled(model, compiled, is_kept):
    model.rest = layers(300)
    for _ in range(12):
        compiled.sample(torch.randn(3, 4))
    model.old, model.cell = model.cell if is_kept else None, layers()
    compiled.sample(torch.randn(3, 4))
    assert replays(compiled, model) == 2


@torch.no_grad()
@pytest.mark.parametrize(("count", "calls"), [(1, 256), (3, 302)])
def test_a_tiny_submodule_is_soon_left_to_eager(count, calls):
    model = Model(layers(count))
    compiled = firstlight.compile(model)
    with counting() as counts:
        replays(compiled, model, 301)
        compiled.sample(torch.randn(3, 4))
    assert counts.calls == calls


def test_a_tiny_method_is_soon_left_to_eager(model, compiled):
    with counting() as counts, running_kernels(250):
        for x in torch.randn(300, 3, 4):
            torch.testing.assert_close(compiled.hook(x), model.hook(x))
    assert counts.calls == 256


@torch.no_grad()
@pytest.mark.filterwarnings("error")
def test_a_method_that_fills_its_cache_slowly_goes_back_to_python(model):
    compiled, x = firstlight.compile(model, recompile_limit=2), torch.randn(3, 4)
    for length in range(40):
        compiled.keyed(x, "x" * (length // 3))
    with counting() as counts, running_kernels():
        torch.testing.assert_close(compiled.keyed(-x, "new"), model.keyed(-x, "new"))
    assert (counts.captures, counts.eager_calls) == (0, 0)


@pytest.mark.filterwarnings("error")
def test_side_effects_and_steps_happen_once_and_quietly(model, capsys):
    def run(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
        torch.manual_seed(0)
        for _ in range(20):
            model.report(model.update(torch.randn(3, 4), optimizer)[None], sys.stdout)
        return capsys.readouterr().out, model.state_dict()

    expected = run(copy.deepcopy(model))
    with running_kernels(18):
        actual = run(firstlight.compile(model))
    assert actual[0] == expected[0]
    torch.testing.assert_close(actual[1], expected[1])


def test_under_install_methods_on_another_device_are_left_alone(model):
    firstlight.install()
    try:
        compiled = torch.compile(model.to("meta"))
    finally:
        firstlight.uninstall()
    x = torch.empty(3, 4, device="meta")
    for _ in range(3):
        compiled.sample(x, 2, lambda: not overridden(model) or pytest.fail("overridden"))


def test_a_submodule_that_a_method_deletes_is_freed_at_once(model, compiled):
    def delete():
        reference = weakref.ref(model.spare.weight)
        del model.spare
        assert reference() is None

    for _ in range(2):
        model.spare = nn.Linear(4, 4)
        compiled.sample(torch.randn(3, 4), 1, delete)


def test_a_method_may_recurse_as_deep_as_in_eager():
    class Counter(Model):
        def count(self, depth):
            return depth and self.count(depth - 1) + 1

    compiled, depth = firstlight.compile(Counter()), sys.getrecursionlimit() - 200
    assert [compiled.count(depth) for _ in range(20)] == [depth] * 20


class Checkpointed(Model):
    def __init__(self):
        super().__init__(nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.LayerNorm(4)))

    def loss(self, x, reentrant):
        for _ in range(3):
            x = checkpoint(self.cell, x, use_reentrant=reentrant)
        return x.square().sum()

    def fit(self, x, reentrant):
        self.loss(x, reentrant).backward()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("is_inside", [False, True])
def test_a_checkpoint_is_recomputed_as_it_was_run(reentrant, is_inside):
    def gradient(model, x):
        x = x.clone().requires_grad_()
        model.fit(x, reentrant) if is_inside else model.loss(x, reentrant).backward()
        return x.grad

    model = Checkpointed()
    compiled = firstlight.compile(model)
    with running_kernels(6):
        for x in torch.randn(5, 3, 4):
            torch.testing.assert_close(gradient(compiled, x), gradient(model, x))


def test_threads_that_come_and_go_leave_no_override(model, compiled):
    @torch.no_grad()
    def serve(x):
        pickle.dumps(copy.deepcopy(model))
        return compiled.sample(x)

    requests, interval = torch.randn(60, 3, 4), sys.getswitchinterval()
    serve(requests[0]), serve(requests[0])
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool, counting() as counts, running_kernels(100):
            answers = torch.stack(list(pool.map(serve, requests)))
    finally:
        sys.setswitchinterval(interval)
    torch.testing.assert_close(answers, model.sample(requests))
    assert (counts.captures, counts.replays) == (0, 120) and not overridden(model)
