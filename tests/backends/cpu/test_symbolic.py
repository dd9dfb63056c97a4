"""A program that is built once, for symbolic sizes, serves all others with no further build."""

import os
import random
from unittest import mock

import pytest
import torch
from backends.cpu import resized_programs
from backends.cpu.agreement import assert_rounds_alike, twin
from backends.cpu.test_bounds import fenced
from backends.cpu.test_gemm import OURS, THEIRS, WIDE
from public import counting
from torch.nn import functional

import firstlight
from firstlight import _torch
from firstlight.backends.cpu import jit
from firstlight.backends.host import arena

pytestmark = pytest.mark.skipif(os.name != "posix", reason="it needs mprotect")


@pytest.fixture
def fences():
    """Results and arenas end just before a forbidden page, in programs built from now on."""
    allocate = _torch.empty_strided_cpu

    def fenced_allocation(shape, strides, dtype):
        tensor = allocate(shape, strides, dtype)
        return fenced(tensor, at_end=True) if tensor.numel() else tensor

    with (
        mock.patch.object(_torch, "empty_strided_cpu", fenced_allocation),
        mock.patch.object(arena.ArenaPool, "lease", lambda pool, n: arena.Arena(n, pool.allocate)),
    ):
        yield


def outcome(fn, tensors, place=lambda x: x):
    """Return the results followed by the gradients."""
    kinds = [
        torch.nn.Parameter if isinstance(x, torch.nn.Parameter) else torch.detach for x in tensors
    ]
    tensors = [
        kind(place(twin(x))).requires_grad_(x.requires_grad)
        for x, kind in zip(tensors, kinds, strict=True)
    ]
    results = list(fn(*tensors))
    leaves = [x for x in tensors if x.requires_grad]
    if leaves:
        results += torch.autograd.grad(results[0], leaves, results[0].detach().round().clamp(-2, 2))
    return [x.detach() for x in results]


def check_seed(make, seed, target=OURS, runs=6):
    """Return how many calls at new sizes needed no capture and no build."""
    rng, (fn, tensors) = random.Random(seed), make(seed)
    compiled, served = firstlight.compile(fn, dynamic=True, fullgraph=True), 0
    first = rng.sample(resized_programs.SIZES[2:], 3)
    with mock.patch.object(jit, "host_target", lambda: target):
        for _ in range(2):
            outcome(compiled, tensors(*first))
        for run in range(runs):
            sizes = [rng.choice(resized_programs.SIZES[: rng.choice((5, 13, 17))]) for _ in first]
            operands = tensors(*sizes)
            try:
                want = outcome(fn, operands)
            except (RuntimeError, IndexError):
                continue  # these sizes are too small for the program
            with counting() as counts:
                got = outcome(compiled, operands, lambda x, run=run: fenced(x, at_end=run % 2))
            torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
            builds = counts.captures + counts.kernels_built + counts.kernels_loaded
            served += counts.replays > 0 == builds
    return served


@pytest.mark.parametrize(
    ("make", "count"),
    [
        (resized_programs.loops, 24),
        (resized_programs.matmuls, 12),
        (resized_programs.convolutions, 8),
    ],
)
def test_random_programs_at_many_sizes(fences, make, count):
    seeds = range(count * int(os.environ.get("RESIZED_SEEDS", "1")))
    targets = (OURS, OURS, THEIRS, WIDE)
    served = [check_seed(make, seed, targets[seed % 4]) for seed in seeds]
    assert sum(served) >= 4 * len(seeds)


def assert_serves(fn, shapes, library_calls=0):
    """Build for the first list of shapes, and compare with eager at the other lists."""
    compiled = firstlight.compile(fn, dynamic=True, fullgraph=True)
    for _ in range(2):
        compiled(*map(torch.randn, shapes[0]))
    with counting() as counts:
        for each in shapes[1:]:
            tensors = [torch.randn(shape) + 1 for shape in each]
            exact = fn(*[x.double() for x in tensors])
            assert_rounds_alike(compiled(*tensors), fn(*tensors), lambda exact=exact: exact)
    assert (counts.replays, counts.captures) == (len(shapes) - 1, 0)
    (graph,) = firstlight.explain(compiled).graphs
    assert graph.library_calls == library_calls
    return counts


@pytest.mark.parametrize("first", [(3, 5), (40, 130), (4, 70_001), (2100, 300)])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.sum(),
        lambda x: x.flatten().mean(),
        lambda x: (x * x).sum(0),
        lambda x: x.softmax(-1) * x.shape[-1],
        lambda x: x.var(1),
    ],
)
def test_reductions_of_any_length_are_accurate(fences, fn, first):
    others = [(2, 2), (2, 7), (16, 9), (17, 33), (33, 1025), (3, 300_001), (50_003, 4)]
    counts = assert_serves(fn, [[shape] for shape in (first, *others)])
    assert counts.kernels_built + counts.kernels_loaded == 0


@pytest.mark.parametrize("first", [(3, 200, 1000), (300, 3, 700), (40, 1000, 2)])
def test_reductions_in_two_stages(fences, first):
    def fn(x):
        flat, transposed = x.flatten(0, 1), x.transpose(0, 1)
        totals = [
            (flat * 2).amax(0),
            (x * 3).amax((0, 1)),
            (transposed + 1).amin(1),
            (transposed * 5).amin(),
        ]
        return torch.cat([total.flatten() for total in totals])

    others = [(2, 2, 2), (16, 2, 9), (17, 3, 40), (2, 16, 300), (33, 35, 7), (300, 2, 3)]
    assert_serves(fn, [[shape] for shape in (first, *others)])


def test_attention_that_outgrows_the_cache_goes_to_aten_with_no_capture():
    shapes = [[(1, 2, n, 8), (1, 2, m, 8)] for n, m in ((9, 11), (20, 3), (1500, 1600), (5, 40))]

    def attend(query, key):
        return functional.scaled_dot_product_attention(query, key, key)

    with mock.patch.object(arena, "Arena", wraps=arena.Arena) as made:
        assert_serves(attend, shapes)
    assert all(call.args[0] < 1500 * 1600 for call in made.call_args_list)


def test_growing_sizes_seldom_need_a_new_arena():
    compiled = firstlight.compile(lambda x: (x @ x.t()).softmax(-1) @ x, dynamic=True)
    with (
        mock.patch.dict(arena._pools, clear=True),
        mock.patch.object(arena, "Arena", wraps=arena.Arena) as made,
        counting() as counts,
    ):
        for length in range(100, 200):
            compiled(torch.randn(length, 8))
    assert counts.replays == 99 and 1 < made.call_count < 10


def test_sizes_that_depend_on_data():
    def fn(x):
        chosen = x[x[:, 0] > 0]
        return (chosen.t() @ chosen.softmax(0)).tanh() / chosen.shape[0]

    compiled = firstlight.compile(fn, dynamic=True, fullgraph=True)
    for length in (30, 40, 50):
        compiled(torch.randn(length, 6))
    with counting() as counts:
        for length in (20, 90, 500):
            x = torch.randn(length, 6)
            torch.testing.assert_close(compiled(x), fn(x))
    assert (counts.replays, counts.captures) == (3, 0)


def test_sizes_and_strides_beyond_32_bits():
    def fn(x, repeated):
        return x.flip(0) + 1, x.t().contiguous(), x.amax(0), repeated.argmin() + len(repeated)

    def operands(stride, length):
        x = torch.empty_strided((20, 3), (stride, 1), dtype=torch.int8)  # of which few pages exist
        return x.copy_(torch.randint(-9, 9, x.shape)), torch.ones(1, dtype=torch.int8).expand(
            length
        )

    compiled = firstlight.compile(fn, dynamic=True)
    for stride in (7, 9):
        compiled(*operands(stride, 100 * stride))
    x, repeated = operands(2**27 + 1, 2**31 + 5)
    with counting() as counts:
        *results, length = compiled(x, repeated)
    torch.testing.assert_close(results, fn(x, repeated[:2])[:3])
    assert (length, counts.replays, counts.captures) == (2**31 + 5, 1, 0)


def test_a_cache_is_written_in_place_at_a_place_that_moves():
    def fn(cache, new, start):
        end = start + new.shape[1]
        cache[:, start:end] = new
        return cache[:, :end].amax(1)

    compiled = firstlight.compile(fn, dynamic=True, fullgraph=True)
    ours, theirs, start = torch.zeros(4, 512, 16), torch.zeros(4, 512, 16), 2
    with mock.patch.object(arena, "Arena", wraps=arena.Arena) as made, counting() as counts:
        for length in (3, 5, 2, 40, 7):
            new = torch.randn(4, length, 16)
            assert torch.equal(compiled(ours, new, start), fn(theirs, new, start))
            start += length
    assert torch.equal(ours, theirs) and ours._version == theirs._version
    assert counts.replays == 4
    assert all(call.args[0] < ours.nbytes / 4 for call in made.call_args_list)


def test_frozen_weights_serve_any_number_of_rows(fences):
    layer = torch.nn.Linear(70, 35).requires_grad_(False)
    compiled = firstlight.compile(layer, dynamic=True, freeze=True)
    with counting() as counts:
        for x in (torch.randn(rows, 70) for rows in (20, 20, 2, 7, 1000)):
            torch.testing.assert_close(compiled(x), layer(x))
    assert counts.replays == 4
