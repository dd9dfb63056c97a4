"""A compiled callable keeps nothing alive that eager would not, and is freed with its model."""

import contextlib
import gc
import sys
import weakref

import pytest
import torch
from public import counting
from sweeps import long_runs
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import firstlight
from firstlight.backends.cpu.jit import LoadedKernel


@contextlib.contextmanager
def without_the_collector():
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, tangent):
        return 2 * ctx.saved_tensors[0] * tangent


def with_graph_break(x):
    y = x.sin()
    sys.stdout.flush()
    return y * x


def hooked(x):
    y = x.exp()
    if y.requires_grad:
        y.register_hook(lambda gradient: gradient * 2)
    return y * x


PROGRAMS = {
    "plain": lambda x: (x @ x).tanh(),
    "view": lambda x: x.exp()[1:].t(),
    "custom Function": lambda x: Square.apply(x.cos()).exp(),
    "hook": hooked,
    "graph break": with_graph_break,
    "branch": lambda x: x.exp() if x.sum() > -1e9 else x,
    "checkpoint": lambda x: torch.utils.checkpoint.checkpoint(
        torch.tanh, x @ x, use_reentrant=False
    ),
}


@pytest.mark.parametrize("use", ["inference", "backward", "no backward"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_inputs_and_results_go_when_the_caller_drops_them(name, use):
    compiled = firstlight.compile(PROGRAMS[name])
    PROGRAMS[name](torch.ones(2, 2, requires_grad=True))  # torch imports some things on first use
    with without_the_collector(), counting() as counts:
        for call in range(3):
            x = torch.randn(80, 80, requires_grad=use != "inference")
            y = compiled(x)
            if use == "backward":
                y.sum().backward()
            memories = [
                StorageWeakRef(t.untyped_storage()) for t in (x, y, x.grad) if t is not None
            ]
            del x, y
            assert all(memory.expired() for memory in memories), f"call {call}"
    assert counts.replays >= 2


def test_a_kept_loss_holds_no_input_after_its_backward():
    compiled = firstlight.compile(nn.Sequential(nn.Linear(80, 80), nn.Tanh(), nn.Linear(80, 1)))
    with without_the_collector(), counting() as counts:
        for _ in range(3):
            x = torch.randn(80, 80)
            memory, loss = StorageWeakRef(x.untyped_storage()), compiled(x).sum()
            loss.backward()
            del x
            assert memory.expired()
    assert counts.replays == 4


def live_code():
    gc.collect()
    return sum(type(value) is LoadedKernel for value in gc.get_objects())


@pytest.mark.parametrize("calls", [1, 4])
def test_deleting_a_model_frees_its_weights_and_its_code(calls):
    long_runs.train_and_drop(0)
    before = live_code()
    model = nn.Sequential(nn.Linear(23, 29), nn.Softplus(), nn.BatchNorm1d(29))
    optimizer = torch.optim.Adam(model.parameters())
    compiled, update = firstlight.compile(model), firstlight.compile(optimizer.step)
    for _ in range(calls):
        compiled(torch.randn(7, 23)).square().sum().backward()
        update()
    assert calls == 1 or live_code() > before
    references = [weakref.ref(x) for x in (model, optimizer, *model.parameters(), *model.buffers())]
    with without_the_collector():
        del model, optimizer, compiled, update
        assert [reference() for reference in references] == [None] * len(references)
    assert live_code() <= before


def test_a_compiled_function_does_not_keep_the_models_that_it_was_given():
    compiled = firstlight.compile(lambda model, x: model(x).sum())
    with counting() as counts:
        for _ in range(3):
            model = nn.Linear(4, 4)
            compiled(model, torch.randn(4)).backward()
            references = [weakref.ref(model), weakref.ref(model.weight)]
            with without_the_collector():
                del model
                assert [reference() for reference in references] == [None, None]
    assert counts.replays == 4


def blocks_after(work, count):
    for number in range(count):
        work(number)
    gc.collect()
    return sys.getallocatedblocks()


def test_calls_leave_no_objects_behind():
    step = long_runs.training_step()
    before = blocks_after(step, 300)
    with counting() as counts:
        assert blocks_after(step, 1000) - before < 500  # an object for each call would make 1000
    assert (counts.replays, counts.captures) == (3000, 0)


def test_dropped_models_leave_no_objects_behind():
    before = blocks_after(long_runs.train_and_drop, 10)
    with counting() as counts:
        assert blocks_after(long_runs.train_and_drop, 10) - before < 100
    assert counts.replays >= 20
