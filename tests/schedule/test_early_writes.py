"""A write to part of a large input copies none of it, and is undone if the run fails."""

import pytest
import torch
from backends.cpu.agreement import assert_runs_alike, build, shuffled, twin

from firstlight.diagnostics import CheckFailedError


def by_index_copy(cache, new, at):
    cache.index_copy_(2, at, new)


def by_index_put(cache, new, at):
    cache[:, :, at] = new


def by_slice(cache, new, at):
    cache[:, :, 5:8] = new


def by_scatter(cache, new, at):
    cache.scatter_(2, at.view(1, 1, 3, 1).expand_as(new), new)


def by_layer(cache, new, at):
    for layer in range(2):
        cache[layer].index_add_(1, at, new[layer] + cache[1 - layer].amax())


def by_slice_for_each_layer(cache, new, at):
    for layer in range(2):
        cache[layer, :, 4:7] = new[layer] + cache[1 - layer].amax()


def twice(cache, new, at):
    cache.index_copy_(2, at, new)
    cache.index_copy_(2, at + 1, new + cache.amin())


WRITES = [
    *(by_index_copy, by_index_put, by_slice, by_scatter),
    *(by_layer, by_slice_for_each_layer, twice),
]


def operands():
    cache, new = torch.randn(2, 4, 256, 16), torch.randn(2, 4, 3, 16)
    return cache, new, torch.tensor([9, 3, 4]), torch.tensor([1, 0])


def attending(write):
    def fn(cache, new, at, rows):
        before = cache[:, :, 3:6] * 2  # lazy, and needed after the write
        write(cache, new, at)
        return cache.amax(2)[rows], before + cache[:, :, 4:7]

    return fn


@pytest.mark.parametrize("write", WRITES)
def test_the_cache_is_not_copied(write):
    fn, tensors = attending(write), operands()
    graph, program = build(fn, *tensors)
    assert program.arena_bytes < tensors[0].nbytes / 8
    assert_runs_alike(fn, graph, program, list(map(shuffled, tensors)))
    program(*tensors)
    assert tensors[0]._version == 0


@pytest.mark.parametrize("write", WRITES)
def test_a_later_failure_leaves_the_cache_as_it_was(write):
    cache, new, at, rows = operands()
    _, program = build(attending(write), cache, new, at, rows)
    before = twin(cache)
    with pytest.raises(CheckFailedError):
        program(cache, new, at, rows + 1)
    assert torch.equal(cache, before)


@pytest.mark.parametrize("write", WRITES)
def test_old_and_new_contents_can_both_be_results(write):
    def fn(cache, new, at, rows):
        before = cache.clone()
        write(cache, new, at)
        between = cache.clone()
        cache[1, :, 3:5] += 1
        return before, between, cache.amax(2)

    tensors = operands()
    assert_runs_alike(fn, *build(fn, *tensors), list(map(shuffled, tensors)))


def test_many_equal_caches_are_not_copied():
    def fn(new, at, *caches):
        for cache in caches:
            new = new + cache.index_copy_(2, at, new).amax(2, keepdim=True)
        return new

    cache, new, at, _ = operands()
    tensors = [new, at, *[torch.randn_like(cache) for _ in range(6)]]
    graph, program = build(fn, *tensors)
    assert program.arena_bytes < cache.nbytes / 8
    assert_runs_alike(fn, graph, program, list(map(shuffled, tensors)))
