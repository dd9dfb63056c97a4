"""An existing object that a call drops is freed when eager frees it, if that is observable."""

import types
import weakref

import pytest
import torch
from helpers import count_work
from outcomes import kernel_replays, reasons

import firstlight

pytestmark = pytest.mark.filterwarnings("ignore::firstlight.FallbackWarning")


class Owner:
    pass


class Handle:
    def __init__(self, log):
        self.log = log

    def __del__(self):
        self.log.append("freed")


def overwrite(state):
    state.held = None


def delete(state):
    del state.held


def read_and_overwrite(state):
    if state.held:
        state.held = None


def pop(state):
    state.held.pop()


def clear(state):
    state.held.clear()


DROPS = [
    (overwrite, lambda x: x),
    (overwrite, lambda x: {"inner": [x]}),
    (delete, lambda x: x),
    (read_and_overwrite, lambda x: [x]),
    (pop, lambda x: [x]),
    (clear, lambda x: {"key": x}),
]


@pytest.mark.parametrize("make", [Owner, lambda: torch.ones(1)])
@pytest.mark.parametrize(("drop", "wrap"), DROPS)
def test_weak_reference_dies_with_the_last_strong_one(drop, wrap, make):
    state = types.SimpleNamespace()

    @firstlight.compile
    def f(x, reference):
        drop(state)
        return x + 1 if reference() is None else x - 1

    for call, is_shared in enumerate([False] * 3 + [True] * 3 + [False]):
        value = make()
        state.held, reference = wrap(value), weakref.ref(value)
        value = value if is_shared else None
        assert f(torch.tensor([float(call)]), reference).item() == call + (-1 if is_shared else 1)
    assert kernel_replays(f) > 0
    assert "weak reference" in reasons(f)["ESCAPING_OBJECT"]


def test_weak_reference_to_what_the_call_still_reaches_replays_whole():
    class Child(torch.nn.Module):
        def forward(self, x):
            self.last = x
            return x * self.parent().scale

    model = torch.nn.Sequential(Child())
    model.scale, model[0].parent = 3, weakref.ref(model)
    compiled = firstlight.compile(model, fullgraph=True)
    assert [compiled(torch.tensor([float(n)])).item() for n in range(4)] == [0, 3, 6, 9]
    assert kernel_replays(compiled) == 3


def test_weak_reference_to_a_gradient():
    weight = torch.nn.Parameter(torch.ones(1))

    @firstlight.compile
    def f(x, reference):
        weight.grad = None
        return x + 1 if reference() is None else x - 1

    for call in range(3):
        weight.grad = torch.ones(1)
        reference = weakref.ref(weight.grad)
        assert f(torch.tensor([float(call)]), reference).item() == call + 1
    assert kernel_replays(f) > 0


def test_variable_that_is_deleted_after_a_graph_break():
    @firstlight.compile
    def f(x):
        owner = Owner()
        reference = weakref.ref(owner)
        print(end="")
        del owner
        return x + 1 if reference() is None else x - 1

    assert [f(torch.tensor([float(n)])).item() for n in range(4)] == [1, 2, 3, 4]
    assert kernel_replays(f) > 0


def finalized(log):
    weakref.finalize(owner := Owner(), log.append, "freed")
    return owner


@pytest.mark.parametrize("make", [Handle, finalized])
@pytest.mark.parametrize(("drop", "wrap"), DROPS)
def test_finalizer_runs_in_its_place(drop, wrap, make):
    state, log = types.SimpleNamespace(), []

    @firstlight.compile
    def f(x):
        log.append("before")
        drop(state)
        log.append("after")
        return x * len(log)

    for call in range(4):
        state.held = wrap(make(log))
        log.clear()
        assert f(torch.tensor([float(call)])).item() == 3 * call
        assert log == ["before", "freed", "after"]
    assert kernel_replays(f) > 0
    assert "runs code when it is freed" in reasons(f)["ESCAPING_OBJECT"]


def test_emptying_an_old_list_takes_linear_work():
    def work(length):
        items = [Owner() for _ in range(length)]
        f = firstlight.compile(lambda x: x * len([items.pop() for _ in range(length)]))
        return count_work(lambda: f(torch.ones(1)))

    work(1)  # The first call also imports and decodes.
    assert work(200) < 2.1 * work(100)


def test_finalizer_where_the_capture_found_none():
    state, log = types.SimpleNamespace(held=None), []

    @firstlight.compile
    def f(x):
        state.held = None
        return x * (1 + len(log))

    assert [f(torch.tensor([n + 1.0])).item() for n in range(2)] == [1, 2]
    assert kernel_replays(f) == 1
    state.held = Handle(log)
    assert f(torch.ones(1)).item() == 2


@pytest.mark.parametrize("is_old", [False, True])
def test_finalizer_of_an_object_that_dies_with_a_variable(is_old):
    state, log = types.SimpleNamespace(), []

    @firstlight.compile
    def f(x):
        last = state.held if is_old else finalized(log)
        state.held = None
        log.append("before")
        del last
        log.append("after")
        return x * 2

    for _ in range(3):
        state.held = Handle(log) if is_old else None
        log.clear()
        f(torch.ones(1))
        assert log == ["before", "freed", "after"]
    assert ("ESCAPING_OBJECT" if is_old else "OPAQUE_CALL") in reasons(f)
