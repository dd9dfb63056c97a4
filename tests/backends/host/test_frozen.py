"""What depends on frozen weights alone is done once, and again when they are seen to change."""

import contextlib
import gc
import weakref

import pytest
import torch
from backends.cpu.agreement import build, eager
from backends.cpu.test_gemm import (
    HAS_MASKS,
    OURS,
    THEIRS,
    WIDE,
    random_convolution,
    random_matmul,
    whole_numbers,
)
from torch.nn import functional

from firstlight.backends.host.frozen import Preparations


def launched(program, *inputs):
    kernels = []
    program.run_with_hook(inputs, lambda x: kernels.append(x) or contextlib.nullcontext())
    return kernels


def kept(program):
    (preparations,) = [x for x in program.run.__globals__.values() if type(x) is Preparations]
    return [prepared.results for prepared in preparations._kept.values()]


@pytest.mark.parametrize("seed", range(100, 130))
@pytest.mark.parametrize(
    ("make", "frozen", "varying"), [(random_matmul, (0, 2), 1), (random_convolution, (1, 2), 0)]
)
def test_packed_weights_give_the_same_results(make, frozen, varying, seed):
    fn, tensors = make(seed)
    _, program = build(fn, *tensors, target=(OURS, OURS, WIDE)[seed % 3], frozen=frozen)
    for _ in range(2):
        x = tensors[varying]
        once = tuple(slice(None) if stride else slice(1) for stride in x.stride())
        x[once].copy_(whole_numbers(*x[once].shape))
        with torch.no_grad():
            torch.testing.assert_close(program(*tensors), eager(fn, tensors), rtol=0, atol=0)


@pytest.mark.skipif(not HAS_MASKS, reason="with narrow vectors, BLAS takes every matmul")
@pytest.mark.parametrize(("rows", "packs"), [(128, True), (512, False)])
def test_where_blas_is_tuned_weights_are_packed_only_for_few_rows(rows, packs):
    x, weight = whole_numbers(rows, 200), whole_numbers(300, 200)
    _, program = build(functional.linear, x, weight, target=THEIRS, frozen=(1,))
    assert torch.equal(program(x, weight)[0], functional.linear(x, weight))
    assert (Preparations in map(type, program.run.__globals__.values())) == packs


def normalized_layer(x, direction, length):
    return functional.linear(x, direction.cumsum(1).sign() * length)


@pytest.fixture
def layer():
    tensors = [whole_numbers(9, 40), whole_numbers(50, 40), whole_numbers(50, 1)]
    return build(normalized_layer, *tensors, target=OURS, frozen=(1, 2))[1], *tensors


def test_only_the_matmul_is_left(layer):
    program, *tensors = layer
    assert torch.equal(program(*tensors)[0], normalized_layer(*tensors))
    assert (len(launched(program, *tensors)), program.library_calls) == (1, 0)
    ((panels,),) = kept(program)
    program(*tensors)
    assert kept(program)[0][0] is panels


def test_a_weight_that_is_written_or_replaced_is_prepared_again(layer):
    program, x, direction, length = layer
    program(x, direction, length)
    for change in (direction.neg_, lambda: setattr(length, "data", length + 1)):
        change()
        assert torch.equal(program(x, direction, length)[0], normalized_layer(x, direction, length))
    other = whole_numbers(50, 40)
    assert torch.equal(program(x, other, length)[0], normalized_layer(x, other, length))
    assert len(kept(program)) == 2


def test_what_is_kept_goes_with_its_weights(layer):
    program, x, direction, length = layer
    weight = direction.clone()
    program(x, weight, length)
    panels = weakref.ref(kept(program)[0][0])
    del weight
    gc.collect()
    assert panels() is None


def test_results_are_never_what_is_kept():
    weight = whole_numbers(8, 8)
    _, program = build(lambda x, w: (w * 2, x @ (w * 2)), weight, weight, frozen=(1,))
    program(weight, weight)[0].zero_()
    assert all(map(torch.equal, program(weight, weight), (weight * 2, weight @ (weight * 2))))


def test_a_weight_that_the_graph_writes_is_not_frozen():
    def fn(x, weight):
        return x @ weight.add_(1)

    x, weight = whole_numbers(8, 8), whole_numbers(8, 8)
    _, program = build(fn, x, weight, frozen=(1,))
    for _ in range(2):
        want = x @ (weight + 1)
        assert torch.equal(program(x, weight)[0], want)
