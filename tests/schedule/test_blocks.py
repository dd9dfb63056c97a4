"""Equal layers are lowered and fused once, and run as they would if each had been."""

import gc
from unittest import mock

import pytest
import torch
from backends.cpu.agreement import build, check
from public import counting
from side_by_side import as_in_eager, training_step
from torch import nn

import firstlight
from firstlight.schedule import blocks


def stack(count):
    return nn.Sequential(*[nn.TransformerEncoderLayer(16, 2, 32) for _ in range(count)])


def blocks_fused(model, *shape):
    firstlight.reset()
    gc.collect()
    step = training_step(firstlight.compile(model, fullgraph=True), model, *shape)
    with mock.patch.object(blocks, "fuse", wraps=blocks.fuse) as spy, counting() as counts:
        step(), step()
    assert counts.replays >= 2
    return spy.call_count


def test_more_layers_fuse_no_more_blocks():
    assert blocks_fused(stack(4), 5, 3, 16) == blocks_fused(stack(16), 5, 3, 16)


def test_the_segments_of_a_backward_share_their_blocks():
    def layers(count):
        return nn.Sequential(*[x for _ in range(count) for x in (nn.Linear(900, 900), nn.Tanh())])

    assert blocks_fused(layers(9), 4, 900) == blocks_fused(layers(18), 4, 900)


def test_a_block_goes_with_its_last_program():
    gc.collect()
    before = len(blocks._known)
    _, program = build(lambda x: ((x @ x).erf() @ x).cos() @ x, torch.randn(7, 7))
    assert len(blocks._known) == before + 3
    del program
    gc.collect()
    assert len(blocks._known) == before


def test_cuts_add_no_launch():
    def layers(x, w, gain):
        for _ in range(4):
            normal = torch.rms_norm(x, (64,), gain)
            x = x + ((normal @ w).sigmoid() * (normal @ w.t())) @ w
        return x

    tensors = torch.randn(32, 64), torch.randn(64, 64) / 8, torch.randn(64)
    with mock.patch.object(blocks, "cut", lambda graph, *_: [graph.nodes]):
        whole = check(layers, *tensors)
    in_blocks = check(layers, *tensors)
    assert in_blocks.blocks
    assert in_blocks.launches == whole.launches


@pytest.mark.parametrize(
    "between",
    [
        lambda i, y, x: y * (0.5 + i % 2),
        lambda i, y, x: y.copysign(torch.tensor([0.0, -0.0][i % 2])),
        lambda i, y, x: y + torch.tensor([float(i), 1.0] * 4),
        lambda i, y, x: (x, y)[i % 2] - (y, x)[i % 2],
        lambda i, y, x: y[:, i % 2 :][:, :1] + y,
        lambda i, y, x: y.sum(i % 2, keepdim=True) + y,
    ],
    ids=["number", "sign of zero", "constant", "order", "offset", "dimension"],
)
def test_layers_that_nearly_agree_share_nothing_wrong(between):
    def layers(x, w):
        for i in range(6):
            x = between(i, x @ w, x).tanh()
        return x

    assert check(layers, torch.randn(8, 8), torch.randn(8, 8) / 3).blocks


def test_a_tensor_that_is_filled_in_a_loop_is_not_copied_in_each_iteration():
    def recurrence(x, w):
        out = torch.empty(12, 64, 64)
        for step in range(12):
            out[step] = x = (x @ w).tanh()
        return out

    program = check(recurrence, torch.randn(64, 64), torch.randn(64, 64) / 8)
    assert program.arena_bytes < 12 * 64 * 64 * 4


@as_in_eager
def test_caches_are_written_early_in_each_block(compile):
    caches, w = [torch.zeros(1024, 8) for _ in range(4)], torch.randn(8, 8) / 3

    def decode(x, position):
        for cache in caches:
            cache.index_copy_(0, position, x @ w)
            x = (x @ w + cache.sum(0)).tanh()
        return x

    compiled = compile(decode)
    return lambda: (compiled(torch.randn(2, 8), torch.randperm(1024)[:2]), caches)


def test_a_failure_in_a_late_block_undoes_the_writes_of_the_early_ones():
    def decode(x, w, first, second, position):
        first[:2] += x @ w
        second.index_copy_(0, position, (x @ w.t()).tanh() @ w)

    compiled, x, w = firstlight.compile(decode), torch.randn(2, 8), torch.randn(8, 8)
    first, second = torch.zeros(1024, 8), torch.zeros(1024, 8)
    with counting() as counts:
        for start in (0, 5):
            compiled(x, w, first, second, torch.tensor([start, 1]))
    with pytest.raises(IndexError):
        compiled(x, w, first, second, torch.tensor([2000, 1]))
    assert counts.replays == 1
    torch.testing.assert_close(first[:2], 3 * x @ w)


@as_in_eager
def test_a_stack_trains_as_in_eager(compile):
    model = stack(4).double()
    compiled = compile(model)
    return training_step(lambda x: compiled(x.double()), model, 5, 3, 16)
