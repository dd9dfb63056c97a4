"""Optimizers and hand-written loops over parameters."""

import copy

import pytest
import torch
from side_by_side import as_in_eager, compare, failure_of
from torch import nn, optim

import firstlight

DENSE = {
    "Adadelta": {"weight_decay": 0.1},
    "Adafactor": {"weight_decay": 0.1},
    "Adagrad": {"lr_decay": 0.1},
    "Adam": {"amsgrad": True, "weight_decay": 0.1},
    "Adamax": {},
    "AdamW": {"maximize": True},
    "ASGD": {"t0": 3},
    "NAdam": {},
    "RAdam": {},
    "RMSprop": {"centered": True, "momentum": 0.5},
    "Rprop": {},
    "SGD": {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
}


def parameters(count=6, dtype=torch.float32):
    shapes = [(3 + i % 5, 7) if i % 2 else (20 + i % 50,) for i in range(count)]
    return [nn.Parameter(torch.randn(shape, dtype=dtype)) for shape in shapes]


def stepping(step, optimizer):
    def run():
        params = [p for group in optimizer.param_groups for p in group["params"]]
        for p in params:
            p.grad = torch.randn_like(p)
        step()
        return params, [p._version for p in params], optimizer.state_dict()

    return run


def counted(setup, calls):
    before = firstlight.stats()
    compare(setup, calls=calls)
    after = firstlight.stats()
    assert after.eager_calls == before.eager_calls
    return after.captures - before.captures, after.replays - before.replays


def test_every_dense_optimizer_is_listed():
    classes = {
        n for n, c in vars(optim).items() if isinstance(c, type) and c is not optim.Optimizer
    }
    assert classes == {*DENSE, "Muon", "LBFGS", "SparseAdam"}


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("name", DENSE)
def test_steps_replay(name, foreach):
    def setup(compile):
        optimizer = getattr(optim, name)(parameters(10), foreach=foreach, **DENSE[name])
        return stepping(compile(optimizer.step), optimizer)

    captures, _ = counted(setup, calls=12)
    assert captures <= 5


def test_muon():
    def setup(compile):
        optimizer = optim.Muon([nn.Parameter(torch.randn(1, 1)) for _ in range(4)])
        return stepping(compile(optimizer.step), optimizer)

    assert counted(setup, calls=5)[0] <= 2


@pytest.mark.filterwarnings("ignore::firstlight.FallbackWarning")
@as_in_eager(refusal="AUTOGRAD")
def test_lbfgs_and_sparse_adam(compile):
    table, weight = nn.Embedding(5, 2, sparse=True), nn.Parameter(torch.randn(3))
    sparse, lbfgs = optim.SparseAdam(table.parameters()), optim.LBFGS([weight], max_iter=3)
    sparse_step, lbfgs_step = compile(sparse.step), compile(lbfgs.step)

    def closure():
        lbfgs.zero_grad()
        loss = (weight - 1).pow(4).sum()
        loss.backward()
        return loss

    def step():
        table(torch.tensor([1, 3])).sum().backward()
        return sparse_step(), lbfgs_step(closure), table.weight, weight

    return step


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("name", ["Adam", "SGD", "RAdam"])
def test_a_schedule_that_moves_the_rate_and_the_betas(name, foreach):
    def setup(compile):
        params = parameters(40)
        groups = [{"params": params[:20]}, {"params": params[20:], "weight_decay": 0.01}]
        optimizer = getattr(optim, name)(groups, foreach=foreach)
        schedule = optim.lr_scheduler.OneCycleLR(optimizer, [0.01, 0.02], total_steps=60)
        step = stepping(compile(optimizer.step), optimizer)
        return lambda: (step()[0], schedule.step())

    captures, replays = counted(setup, calls=50)
    assert captures <= 4
    assert replays >= 44


@as_in_eager(calls=16)
def test_the_life_of_an_optimizer(compile):
    net = nn.Sequential(*[nn.Linear(3, 3) for _ in range(4)])
    optimizer, seen = optim.AdamW(net[:3].parameters()), []
    optimizer.register_step_post_hook(lambda *_: seen.append("stepped"))
    events = iter(range(16))
    compiled = compile(optimizer.step)

    def closure():
        optimizer.zero_grad(set_to_none=True)
        loss = net[1:](x).square().mean()
        loss.backward()
        return loss

    def step():
        event = next(events)
        x.normal_()
        if event == 5:
            optimizer.add_param_group({"params": net[3].parameters(), "lr": 0.1})
        if event == 10:
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        return compiled(closure), list(net.parameters()), optimizer.state_dict(), seen

    x = torch.empty(2, 3)
    return step


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_other_dtypes_and_layouts(dtype):
    def setup(compile):
        params = parameters(10, dtype)
        params += [nn.Parameter(torch.randn(4, 6, dtype=dtype).t()[::k]) for k in (1, 1, 2, 2)]
        optimizer = optim.Adam(params)
        step = stepping(compile(optimizer.step), optimizer)
        return lambda: step()[0]

    assert counted(setup, calls=5)[0] == 2


def clip_and_average(params, averages, decay):
    with torch.no_grad():
        nn.utils.clip_grad_norm_(params, 1.0)
        for p, average in zip(params, averages, strict=True):
            p -= 0.1 * p.grad.sign()
            average.lerp_(p, 1 - decay)


def test_a_hand_written_loop():
    def setup(compile):
        params, f = parameters(12), compile(clip_and_average)
        averages = [torch.zeros_like(p) for p in params]

        def step():
            for p in params:
                p.grad = torch.randn_like(p)
            f(params, averages, torch.rand(()).item())
            return params, averages, [p.grad for p in params]

        return step

    assert counted(setup, calls=6)[0] == 2


@as_in_eager
def test_chains_that_read_each_others_tensors(compile):
    def ring(tensors):
        for i, tensor in enumerate(tensors):
            tensor.mul_(0.5).add_(tensors[(i + 5) % len(tensors)])
        tensors[0][1:].neg_()

    f, tensors = compile(ring), list(torch.randn(16, 9))
    return lambda: (f(tensors), tensors)


@pytest.mark.filterwarnings("ignore::firstlight.FallbackWarning")
@as_in_eager(refusal="ALIASED_WRITE")
def test_tensors_that_come_to_overlap(compile):
    f, memory = compile(lambda xs: torch._foreach_add_(xs, 1)), torch.zeros(64)
    spacings = iter([8, 8, 5])

    def step():
        spacing = next(spacings)
        f([memory[spacing * i :][:8] for i in range(8)])
        return memory

    return step


def test_a_step_that_fails_leaves_what_eager_leaves():
    def setup(compile):
        params, faults = parameters(10), iter([None, None, None, "sparse", "zero", None])
        optimizer = optim.Adam(params)
        compiled = compile(optimizer.step)

        def step():
            fault = next(faults)
            for p in params:
                p.grad = torch.randn_like(p)
            if fault == "sparse":
                params[7].grad = params[7].grad.to_sparse()
            if fault == "zero":
                optimizer.state[params[7]]["step"].fill_(-1)
            try:
                outcome = failure_of(compiled)
            except ZeroDivisionError:
                outcome = "division by zero"
            return outcome, params, optimizer.state_dict()

        return step

    compare(setup, calls=6)


def test_as_many_kernels_for_twenty_parameters_as_for_two_thousand():
    def kernels(count):
        params = [nn.Parameter(torch.randn(100 + 2 * i + 1)) for i in range(count)]
        optimizer = optim.Adam(params)
        compiled = firstlight.compile(optimizer.step, fullgraph=True)
        for _ in range(3):
            for p in params:
                p.grad = torch.ones_like(p)
            compiled()
        graph = firstlight.explain(compiled).graphs[-1]
        assert graph.replays == 1
        assert graph.library_calls == 0
        return graph.kernels

    assert kernels(20) == kernels(2000)
