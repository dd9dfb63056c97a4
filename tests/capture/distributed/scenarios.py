"""Each rank runs this file, which runs every scenario eagerly and then compiled.

A scenario takes `compile` and returns a function of the step's number, whose results are compared.
"""

import contextlib
import datetime
import json
import os
import sys
import traceback
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from public import counting
from side_by_side import assert_same, observed
from torch import nn
from torch.distributed import _functional_collectives as collectives
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, parallel
from torch.nn.parallel import DistributedDataParallel

import firstlight

RANKS, STEPS = 2, 6
SCENARIOS = {}


def scenario(replays, eager_calls=0, falls_back=""):
    """The fewest replays that the last step may make, and the most eager calls."""
    facts = replays, eager_calls, falls_back
    return lambda setup: SCENARIOS.setdefault(setup.__name__, (setup, *facts))[0]


class Block(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches, self.ignored = nn.ModuleList([Block(), Block()]), Block()

    def forward(self, x, branch):
        return self.branches[branch](x), self.ignored(x)


def blocks():
    return nn.Sequential(Block(), nn.BatchNorm1d(8), nn.Dropout(0.25), Block())


def batch(number, rows=4, width=8, is_shared=False):
    seed = RANKS * number + (0 if is_shared else dist.get_rank())
    return torch.randn(rows, width, generator=torch.Generator().manual_seed(seed))


def mesh():
    return init_device_mesh("cpu", (RANKS,))


def local(tensor):
    if isinstance(tensor, DTensor):
        return str(tensor.placements), local(tensor.detach().to_local())
    return tensor.wait() if isinstance(tensor, collectives.AsyncCollectiveTensor) else tensor


def reset_one_rank(number):
    """In the middle of a run, rank 1 alone loses all its graphs."""
    if number == 2 and dist.get_rank() == 1:
        firstlight.reset()


def training(model, loss_of, compile=lambda step: step, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    update = compile(optimizer.step)

    def step(number):
        optimizer.zero_grad()
        loss = loss_of(number)
        loss.backward()
        update()
        parameters = list(model.parameters())
        tensors = [loss, *[p.grad for p in parameters], *parameters, *model.buffers()]
        return list(map(local, tensors))

    return step


def regression(model, **options):
    return training(model, lambda number: model(batch(number)).square().mean(), **options)


@scenario(replays=3)
def ddp_around(compile):
    return regression(DistributedDataParallel(compile(blocks())), compile=compile)


@scenario(replays=2)
def ddp_inside(compile):
    return regression(compile(DistributedDataParallel(blocks())))


@scenario(replays=3)
def ddp_with_a_static_graph_and_bucket_views(compile):
    options = {"static_graph": True, "gradient_as_bucket_view": True}
    return regression(DistributedDataParallel(compile(blocks()), **options), compile=compile)


@scenario(replays=2, eager_calls=1)
def ddp_in_a_whole_compiled_step(compile):
    model = DistributedDataParallel(blocks())

    @compile
    def step(x):
        model.zero_grad()
        model(x).square().mean().backward()
        return [p.grad for p in model.parameters()]

    return lambda number: step(batch(number))


def accumulating(model):
    def loss_of(number):
        with model.no_sync():
            model(batch(100 + number)).square().mean().backward()
        return model(batch(number)).square().mean()

    return training(model, loss_of)


@scenario(replays=4)
def no_sync_around(compile):
    return accumulating(DistributedDataParallel(compile(blocks())))


@scenario(replays=4)
def no_sync_inside(compile):
    return accumulating(compile(DistributedDataParallel(blocks())))


def branching(model):
    """The ranks take different branches in some steps, and none uses the second result."""

    def loss_of(number):
        return model(batch(number), number % 2 * dist.get_rank())[0].square().mean()

    return training(model, loss_of)


@scenario(replays=2)
def unused_parameters_around(compile):
    return branching(DistributedDataParallel(compile(Branching()), find_unused_parameters=True))


@scenario(replays=2)
def unused_parameters_inside(compile):
    return branching(compile(DistributedDataParallel(Branching(), find_unused_parameters=True)))


def lopsided(model):
    """Only rank 1 loses its graphs, and only it sees a new input shape."""

    def loss_of(number):
        reset_one_rank(number)
        return model(batch(number, 4 + (number == 1) * dist.get_rank())).square().mean()

    return training(model, loss_of)


@scenario(replays=2)
def one_rank_recaptures_under_ddp(compile):
    return lopsided(compile(DistributedDataParallel(blocks())))


@scenario(replays=2)
def one_rank_recaptures_under_a_memory_budget(compile):
    return lopsided(compile(DistributedDataParallel(blocks()), memory_budget=0.5))


@scenario(replays=4)
def buckets_are_reduced_during_the_backward(compile):
    """The first bucket must leave before the gradient of the first layer has been computed."""
    layers = nn.Sequential(*[nn.Linear(1024, 1024) for _ in range(6)])
    model, replays_at_bucket = DistributedDataParallel(compile(layers), bucket_cap_mb=4), []

    def reduce(group, bucket):
        replays_at_bucket.append(firstlight.stats().replays)
        return allreduce_hook(group, bucket)

    model.register_comm_hook(None, reduce)

    def step(number):
        replays_at_bucket.clear()
        with counting() as counts:
            model(batch(number, width=1024)).square().mean().backward()
        assert not counts.replays or len(set(replays_at_bucket)) >= 3, replays_at_bucket
        return [p.grad.flatten()[::1001] for p in model.parameters()]

    return step


def sharded(model, compile_block=lambda block: block):
    for position in (0, 3):
        model[position] = compile_block(model[position])
        fully_shard(model[position], mesh=mesh())
    return fully_shard(model, mesh=mesh())


@scenario(replays=4)
def fully_shard_around_compiled_blocks(compile):
    return regression(sharded(blocks(), compile))


@scenario(replays=4)
def fully_shard_around_compiled_forwards(compile):
    def in_place(block):
        block.forward = compile(block.forward)
        return block

    return regression(sharded(blocks(), in_place))


@scenario(replays=4)
def fully_shard_inside(compile):
    return regression(compile(sharded(blocks())))


@scenario(replays=4)
def one_rank_recaptures_under_fully_shard(compile):
    return lopsided(compile(sharded(blocks())))


@scenario(replays=1)
def an_optimizer_of_shards(compile):
    return regression(sharded(blocks()), compile=compile)


@scenario(replays=1)
def adam_on_shards_with_a_schedule(compile):
    model = fully_shard(Block(), mesh=mesh())
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    step = regression(model, compile=compile, optimizer=optimizer)

    def scheduled(number):
        optimizer.param_groups[0]["lr"] = 0.01 / (1 + number)
        return step(number)

    return scheduled


def tensor_parallel():
    plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
    return nn.Sequential(*[parallel.parallelize_module(Block(), mesh(), plan) for _ in range(2)])


@scenario(replays=16)
def tensor_parallel_blocks(compile):
    model = compile(tensor_parallel())
    return training(model, lambda number: model(batch(number, is_shared=True)).square().mean())


@scenario(replays=16)
def one_rank_recaptures_under_tensor_parallelism(compile):
    model = compile(tensor_parallel())

    def loss_of(number):
        reset_one_rank(number)
        return model(batch(number, is_shared=True)).square().mean()

    return training(model, loss_of)


def distributed(number, placement, devices, rows=4):
    return distribute_tensor(batch(number, rows, is_shared=True), devices, [placement])


@scenario(replays=2)
def dtensors_as_inputs_and_tangents(compile):
    function, devices = compile(lambda x, w: (x @ w).tanh() * 2), mesh()

    def step(number):
        x = distributed(number, Shard(0), devices).requires_grad_()
        w = distributed(100 + number, Replicate(), devices, 8).requires_grad_()
        y = function(x, w)
        y.backward(distributed(200 + number, Shard(0), devices))
        return list(map(local, (y, x.grad, w.grad)))

    return step


@scenario(replays=1, eager_calls=1, falls_back="EAGER_BACKWARD")
def dtensor_tangents_with_other_placements(compile):
    function, devices = compile(lambda x: x.sin() * 2), mesh()

    def step(number):
        reset_one_rank(number)
        x = distributed(number, Shard(0), devices).requires_grad_()
        tangent = DTensor.from_local(batch(number), devices, [Partial()])
        if number % 2:
            tangent = distributed(number, Shard(1), devices)
        function(x).backward(tangent)
        return local(x.grad.full_tensor())

    return step


@scenario(replays=2, eager_calls=1)
def dtensor_ops_that_communicate(compile):
    function, devices = compile(lambda x, w: ((x.cos() @ w).relu() + 1).softmax(0)), mesh()

    def step(number):
        reset_one_rank(number)
        x = distributed(number, Shard(1), devices).requires_grad_()
        w = distributed(100 + number, Shard(0), devices, 8).requires_grad_()
        y = function(x, w)
        y.square().sum().backward()
        return list(map(local, (y, x.grad, w.grad)))

    return step


@scenario(replays=0, eager_calls=1)
def a_dtensor_backward_that_alone_communicates(compile):
    """The backward cannot be compiled, and discovering that must not communicate."""
    function, devices = compile(lambda x, w: x.softmax(1) @ w), mesh()

    def step(number):
        reset_one_rank(number)
        x = distributed(number, Replicate(), devices).requires_grad_()
        w = distributed(100 + number, Shard(1), devices, 8).requires_grad_()
        function(x, w).backward(distributed(300 + number, Shard(1), devices))
        return [local(t.grad.full_tensor()) for t in (x, w)]

    return step


def pending_sum(tensor):
    result = collectives.all_reduce(tensor, "sum", dist.group.WORLD)
    assert isinstance(result, collectives.AsyncCollectiveTensor)
    return result


@scenario(replays=2)
def pending_collectives_as_inputs_and_tangents(compile):
    model = compile(Block())

    def step(number):
        model.zero_grad()
        y = model(pending_sum(batch(number)))
        y.backward(pending_sum(batch(100 + number)))
        return [local(y), *[local(p.grad) for p in model.parameters()]]

    return step


@scenario(replays=2)
def collectives_in_the_call(compile):
    @compile
    def function(x):
        total = x.exp()
        dist.all_reduce(total)
        dist.all_reduce(total.clone())  # The result is unused, but the call must still run.
        return (total + pending_sum(x * 2)).sin() * dist.get_world_size() + dist.get_rank()

    def step(number):
        reset_one_rank(number)
        return local(function(batch(number)))

    return step


def run(setup, compile):
    torch.manual_seed(0)
    step, seen = setup(compile), []
    for number in range(STEPS):
        with counting() as counts:
            seen.append(observed(step(number)))
    return seen, counts


def verdict(setup, replays, eager_calls, falls_back):
    os.environ["_FIRSTLIGHT_ALLOW"] = falls_back
    expected, _ = run(setup, lambda target, **options: target)
    made = []

    def compile(target, **options):
        made.append(firstlight.compile(target, **options))
        return made[-1]

    actual, counts = run(setup, compile)
    try:
        assert_same(actual, expected)
        assert counts.replays >= replays and not counts.captures, counts
        assert counts.eager_calls <= eager_calls, counts
    except AssertionError:
        return "\n".join([*[str(firstlight.explain(x)) for x in made], traceback.format_exc()])
    return "as eager"


def main(folder, rank, *names):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", firstlight.FallbackWarning)
    store, patience = f"file://{folder}/store", datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", store, patience, RANKS, int(rank))
    verdicts = {}
    with contextlib.ExitStack() as stack:
        stack.callback(lambda: Path(folder, f"{rank}.json").write_text(json.dumps(verdicts)))
        for name in names or SCENARIOS:
            verdicts[name] = verdict(*SCENARIOS[name])
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
