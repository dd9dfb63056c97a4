"""Matmuls, convolutions and attention."""

import math
import random

import pytest
import torch
from backends.cpu.agreement import build, check
from torch.nn import functional

from firstlight.backends.cpu.gemm import select
from firstlight.backends.cpu.jit import host_target
from firstlight.backends.cpu.target import torch_symbol

# Both our GEMM and BLAS run on any host.
OURS = host_target()._replace(favours_blas=False)
THEIRS = host_target()._replace(favours_blas=True)
# LLVM splits vectors that are too long, so the blocks for AVX-512 run on any host too.
WIDE = OURS._replace(vector_bytes=64)
WITHOUT_HALVES = OURS.features.replace("+avx512bf16", "-avx512bf16")
HAS_MASKS = OURS.vector_bytes >= 32


def whole_numbers(*shape, dtype=torch.float32):
    """Matmuls of these are exact in any order."""
    return torch.randint(-3, 4, shape).to(dtype)


def random_matrix(rng, batch, rows, columns, dtype):
    kind = rng.choice(["rows", "rows", "columns", "columns", "padded", "gaps", "repeated"])
    if kind == "columns":
        return whole_numbers(*batch, columns, rows, dtype=dtype).mT
    wide = whole_numbers(*batch, rows, 2 * columns + 1, dtype=dtype)
    if kind == "repeated":
        return wide[..., :1, :columns].expand(*batch, rows, columns)
    matrix = wide[..., 1::2] if kind == "gaps" else wide[..., :columns]
    return matrix.contiguous() if kind == "rows" else matrix


def assert_exact(fn, tensors, target=OURS):
    _, program = build(fn, *tensors, target=target)
    assert program.library_calls == 0, program.source
    for tensor in tensors:
        once = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())
        tensor[once].copy_(whole_numbers(*tensor[once].shape))
    want = fn(*tensors)
    want = [want] if torch.is_tensor(want) else list(want)
    with torch.no_grad():
        torch.testing.assert_close(program(*tensors), want, rtol=0, atol=0)
    return program


def random_matmul(seed):
    rng = random.Random(seed)
    dtype = rng.choice([torch.float32, torch.float32, torch.float64])
    sizes = (1, 2, 3, 5, 7, 8, 13, 16, 17, 24, 25, 49, 64, 131, 300, 530)
    rows, columns, depth = (rng.choice(sizes) for _ in range(3))
    batch = rng.choice([(), (), (3,)])
    left = random_matrix(rng, batch, rows, depth, dtype)
    right = random_matrix(rng, batch, depth, columns, dtype)
    shape = rng.choice([(columns,), (rows, 1), (*batch, rows, columns), ()])
    scales = rng.choice([{}, {}, {"alpha": 2}, {"beta": -1}, {"beta": 0}])
    add = torch.baddbmm if batch else torch.addmm

    def fn(bias, left, right):
        return left @ right, add(bias, left, right, **scales)

    return fn, [whole_numbers(*shape, dtype=dtype), left, right]


@pytest.fixture
def blas_at_any_size(monkeypatch):
    """Send even small matmuls to BLAS on a target that favours it."""
    monkeypatch.setattr(select, "_SMALL", 0)
    monkeypatch.setattr(select, "_NARROW", 0)


@pytest.mark.parametrize("seed", range(60))
def test_matmuls_of_any_shape_and_layout(blas_at_any_size, seed):
    assert_exact(*random_matmul(seed), (OURS, OURS, THEIRS, WIDE)[seed % 4])


def test_a_large_matmul_goes_to_blas_where_that_is_tuned():
    tensors = [whole_numbers(200), whole_numbers(150, 170), whole_numbers(200, 170).t()]
    assert "gemm" in assert_exact(torch.addmm, tensors, OURS).source
    kind = "blas" if torch_symbol("sgemm_") else "gemm"
    assert kind in assert_exact(torch.addmm, tensors, THEIRS).source


@pytest.mark.skipif(not HAS_MASKS, reason="with narrow vectors, BLAS takes every matmul")
@pytest.mark.parametrize(("rows", "columns"), [(16, 512), (512, 49)])
def test_a_narrow_matmul_is_generated_though_blas_is_tuned(rows, columns):
    tensors = [whole_numbers(rows, 300), whole_numbers(300, columns)]
    assert "gemm" in assert_exact(torch.mm, tensors, THEIRS).source


def test_what_is_not_finite_reaches_only_its_row_and_column():
    left, right = torch.ones(7, 9), torch.ones(9, 19)
    _, program = build(torch.mm, left, right, target=OURS)
    left[6, 8], right[0, 18] = math.inf, math.nan
    torch.testing.assert_close(program(left, right)[0], left @ right, equal_nan=True)


def test_a_write_through_data_is_seen():
    x, weight = whole_numbers(40, 64), whole_numbers(96, 64)
    _, program = build(functional.linear, x, weight, target=OURS)
    program(x, weight)
    weight.data.neg_()
    assert torch.equal(program(x, weight)[0], functional.linear(x, weight))


def test_half_precision_is_multiplied_in_float32_and_rounded_once():
    tensors = [torch.randn(shape).bfloat16() for shape in ((40,), (30, 50), (50, 40))]
    check(lambda *x: torch.addmm(*x) * 2, *tensors, library_calls=None)


def random_convolution(seed):
    rng = random.Random(seed)
    rank = rng.choice([1, 2, 2, 2])
    groups, channels, filters = rng.choice([(1, 3, 8), (1, 70, 13), (2, 5, 6), (9, 1, 1)])
    window, stride, padding, dilation = (
        [rng.choice(options) for _ in range(rank)]
        for options in ((1, 1, 2, 3, 3, 5), (1, 1, 1, 2), (0, 1, 1, 2), (1, 1, 1, 2))
    )
    if rng.random() < 0.4:
        size = rng.choice((1, 3))
        window, stride, padding, dilation = ([n] * rank for n in (size, 1, size // 2, 1))
    x = whole_numbers(
        rng.choice((1, 3)), groups * channels, *[rng.choice((9, 11, 16, 24, 31)) for _ in window]
    )
    weight = whole_numbers(groups * filters, channels, *window)
    convolve = functional.conv1d if rank == 1 else functional.conv2d

    def fn(*tensors):
        with torch.enable_grad():
            leaves = [x.detach().requires_grad_() for x in tensors]
            result = convolve(*leaves, stride, padding, dilation, groups).relu()
            return result.detach(), *torch.autograd.grad(
                result, leaves, result.detach().clamp(max=2)
            )

    return fn, [x, weight, whole_numbers(len(weight))]


@pytest.mark.parametrize("seed", range(60))
def test_convolutions_and_their_gradients(blas_at_any_size, seed):
    assert_exact(
        *random_convolution(seed), (OURS, OURS, OURS, THEIRS, WIDE)[seed % 5] if HAS_MASKS else OURS
    )


def test_a_large_batch_gives_its_weight_gradient_in_parts():
    def fn(grad, x, weight):
        return torch.nn.grad.conv2d_weight(x, weight.shape, grad, padding=1)

    tensors = [whole_numbers(*shape) for shape in ((6, 8, 64, 64), (6, 12, 64, 64), (8, 12, 3, 3))]
    assert assert_exact(fn, tensors).arena_bytes < tensors[1].nbytes * 9 / 2


def test_a_transposed_convolution():
    def fn(x, weight, bias):
        return functional.conv_transpose2d(x, weight, bias, 2, 1, 1, groups=2)

    assert_exact(fn, [whole_numbers(2, 6, 7, 9), whole_numbers(6, 5, 3, 4), whole_numbers(10)])


@pytest.mark.parametrize("mask", ["none", "causal", "additive", "a masked row"])
@pytest.mark.parametrize(
    ("key_heads", "dtype"), [(4, torch.float32), (2, torch.float32), (1, torch.bfloat16)]
)
def test_attention_forward_and_backward(mask, key_heads, dtype):
    def fn(query, key, value, grad, bias):
        with torch.enable_grad():
            leaves = [x.transpose(1, 2).detach().requires_grad_() for x in (query, key, value)]
            result = functional.scaled_dot_product_attention(
                *leaves,
                attn_mask=None if mask in ("none", "causal") else bias,
                is_causal=mask == "causal",
                enable_gqa=True,
            )
            return result.detach(), *torch.autograd.grad(result, leaves, grad)

    bias = torch.randn(2, 1, 19, 23)
    if mask == "a masked row":
        bias[0, 0, 3:5] = -math.inf
    key, value = torch.randn(2, 2, 23, key_heads, 24)
    tensors = torch.randn(2, 19, 4, 24), key, value, torch.randn(2, 4, 19, 24), bias
    check(fn, *[x.to(dtype) for x in tensors], target=OURS._replace(features=WITHOUT_HALVES))
