"""Constant rows, deep sums, infinities and denormals give what they give in eager."""

import math

import pytest
import torch
from backends.cpu.agreement import assert_rounds_alike, assert_runs_alike, build, eager
from backends.cpu.test_gemm import OURS, WIDE
from public import counting
from torch.nn import functional

import firstlight
from firstlight.backends.host.fallbacks import Fallback

NORMS = {
    "layer": lambda x: functional.layer_norm(x, (768,), eps=1e-12),
    "group": lambda x: functional.group_norm(x, 4),
    "instance": functional.instance_norm,
    "batch": lambda x: functional.batch_norm(x, None, None, training=True),
    "by hand": lambda x: (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 1e-6),
    "var_mean": lambda x: (x - torch.var_mean(x, -1, keepdim=True)[1]) * 1e6,
}


def constant_rows(level, dtype=torch.float32):
    return (level * (1 + torch.rand(1, 4, 1, dtype=dtype))).repeat(2, 1, 768)


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_of_constant_rows_is_zero(name):
    _, program = build(NORMS[name], torch.randn(2, 4, 768))
    assert program.library_calls == 0
    for level in (1, 255, 1e5, 1e30):
        assert not program(constant_rows(level))[0].any()


@pytest.mark.parametrize("name", ["layer", "group", "var_mean"])
def test_a_norm_of_constant_rows_is_zero_in_float64(name):
    _, program = build(NORMS[name], torch.randn(2, 4, 768).double())
    assert program.library_calls == 0
    assert not program(constant_rows(1e5, torch.float64))[0].any()


@pytest.mark.parametrize("name", ["layer", "group"])
def test_an_even_gradient_does_not_pass_a_norm(name):
    compiled = firstlight.compile(NORMS[name], fullgraph=True)
    for level in (1, 255):
        x = constant_rows(level).requires_grad_()
        with counting() as counts:
            compiled(x).backward(torch.full_like(x, 0.37))
    assert counts.replays == 2 and not x.grad.any()


@pytest.mark.parametrize("target", [OURS, WIDE], ids=["host", "wide"])
@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(8, 50_000, 400), (13, 2000, 100), (4, 3000, 19), (64, 500, 64)]
)
def test_a_deep_matmul_loses_few_digits(rows, depth, columns, target):
    """One sum of the whole depth, or of 16 terms at a time, would be twice as far off."""
    left, right = torch.randn(rows, depth), torch.randn(depth, columns)
    _, program = build(torch.mm, left, right, target=target)
    assert program.library_calls == 0
    left.normal_()
    error = program(left, right)[0] - left.double() @ right.double()
    if target.vector_bytes >= 32:
        assert error.square().mean().sqrt() < 2.9e-7 * math.sqrt(depth)
    assert error.abs().max() < 1e-5 * math.sqrt(depth)


@pytest.mark.parametrize("size", [3, 30])
@pytest.mark.parametrize("scales", [{"alpha": 0}, {"beta": 0}, {"alpha": 0, "beta": 0}])
def test_a_coefficient_of_zero_treats_nans_as_eager_does(size, scales):
    def fn(bias, a, b):
        matmuls = [
            torch.addmm(bias, a, b, **scales),
            torch.baddbmm(bias, a[None], b[None], **scales),
            torch.addmm(bias[2:3], a[2:3], b, **scales),
            torch.addmv(bias[1], a, b[0], **scales),
            torch.addr(bias, a[2], b[0], **scales),
            torch.addbmm(bias, a[None], b[None], **scales),
        ]
        mixed = bias.lerp(a, 0), a.lerp(bias, 1), bias.add(a, alpha=0), b.addcmul(a, a, value=0)
        return *[x + 1 for x in matmuls], *mixed

    tensors = list(torch.randn(3, size, size))
    graph, program = build(fn, *tensors)
    tensors[0][1, 0], tensors[1][2, 1] = math.inf, math.nan
    assert_runs_alike(fn, graph, program, tensors)


def test_a_coefficient_that_comes_from_a_size_may_be_zero():
    def fn(bias, a, x):
        return torch.addmm(bias, a, a, alpha=len(x) - 4, beta=len(x) - 5) + x.sum()

    compiled, (bias, a) = firstlight.compile(fn, fullgraph=True), torch.randn(2, 30, 30)
    bias[0, 0] = a[1, 1] = math.nan
    for x in map(torch.randn, (7, 8, 9, 4, 5, 4)):
        with counting() as counts:
            torch.testing.assert_close(compiled(bias, a, x), fn(bias, a, x), equal_nan=True)
    assert counts.replays == 1


def convolving(is_transposed=False, **options):
    convolve = functional.conv_transpose2d if is_transposed else functional.conv2d
    return lambda x, w, _: convolve(x, w, **options) * 2


def gradients(stride=1, padding=1, groups=1):
    def fn(x, w, grad):
        options = ([stride] * 2, [padding] * 2, [1, 1], False, [0, 0], groups)
        size = (x.shape[-1] + 2 * padding - 3) // stride + 1
        grad, wanted = grad[..., :size, :size].contiguous(), [True, True, False]
        return torch.ops.aten.convolution_backward(grad, x, w, None, *options, wanted)[:2]

    return fn


def attending(length):
    def fn(query, key, value):
        query = query[:, :, :length]
        return functional.scaled_dot_product_attention(query, key, value, is_causal=True)

    return fn


def attention_gradients(query, key, value):
    ops = torch.ops.aten
    results = ops._scaled_dot_product_flash_attention_for_cpu(query, key, value, is_causal=True)
    backward = ops._scaled_dot_product_flash_attention_for_cpu_backward
    return backward(torch.ones_like(query), query, key, value, *results, 0.0, True)


DENSE, DEPTHWISE = [[(2, 4, 8, 8), (4, channels, 3, 3), (2, 4, 8, 8)] for channels in (4, 1)]
HEADS = [(1, 1, 600, 4)] * 3  # eager takes keys 512 at a time
PADDED = {
    "padded": (convolving(padding=1), DENSE),
    "depthwise": (convolving(padding=1, groups=4), DEPTHWISE),
    "transposed": (convolving(True), DENSE),
    "transposed with phases": (convolving(True, stride=2, output_padding=1), DENSE),
    "transposed depthwise": (convolving(True, groups=4), DEPTHWISE),
    "gradients": (gradients(), DENSE),
    "gradients with phases": (gradients(stride=2, padding=0), DENSE),
    "depthwise gradients": (gradients(groups=4), DEPTHWISE),
    "causal": (attending(600), HEADS),
    "causal with one query": (attending(1), HEADS),
    "causal gradients": (attention_gradients, HEADS),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", PADDED)
def test_padding_spreads_no_infinity(name, dtype, monkeypatch):
    fn, shapes = PADDED[name]
    _, program = build(fn, *[torch.randn(shape, dtype=dtype) for shape in shapes])
    for operand in range(3):
        for place in (0, 5, -1):
            tensors = [torch.randn(shape, dtype=dtype) for shape in shapes]
            tensors[operand].view(-1)[place] = math.inf
            assert_same_values(program(*tensors), fn, tensors)
    monkeypatch.delattr(Fallback, "__call__")  # finite data needs no fallback
    tensors = [torch.randn(shape, dtype=dtype) for shape in shapes]
    assert_same_values(program(*tensors), fn, tensors)


def assert_same_values(results, fn, tensors):
    exact = eager(fn, [x.double() for x in tensors])
    for got, want, truth in zip(results, eager(fn, tensors), exact, strict=True):
        assert_rounds_alike(got, want, lambda truth=truth: truth)


def test_a_graph_with_dropout_settles_on_infinite_weights():
    def fn(x, weight):
        return functional.conv_transpose1d(functional.dropout(x), weight) + 1

    compiled = firstlight.compile(fn, fullgraph=True)
    x, weight = torch.randn(1, 3, 10), torch.randn(3, 4, 3)
    weight[0, 0, 0] = math.inf
    for seed in range(6):
        torch.manual_seed(seed)
        with counting() as counts:
            got = compiled(x, weight), torch.rand(1)
        torch.manual_seed(seed)
        torch.testing.assert_close(got, (fn(x, weight), torch.rand(1)), equal_nan=True)
    assert (counts.replays, counts.captures) == (1, 0)


def test_a_large_odd_exponent_keeps_the_sign():
    def fn(x):
        return (x * 2) ** (2**24 + 1)

    x = torch.tensor([-1.0])
    assert_runs_alike(fn, *build(fn, x), [x])


@pytest.fixture
def flush_denormals():
    if not torch.set_flush_denormal(False):
        pytest.skip("this CPU cannot flush denormals")
    yield torch.set_flush_denormal
    torch.set_flush_denormal(False)


@pytest.mark.parametrize("modes", [(True, False), (False, True)])
def test_constants_follow_the_flushing_of_denormals(modes, flush_denormals):
    def fn(x):
        return (x + 1e-40).log(), x + (torch.arange(8) * 1e-42).log()

    compiled, x = firstlight.compile(fn, fullgraph=True), torch.zeros(8)
    for flushes in modes:
        flush_denormals(flushes)
        compiled(x + 1)
        with counting() as counts:
            torch.testing.assert_close(compiled(x), fn(x))
        assert counts.replays == 1


def test_all_threads_flush_denormals_if_the_caller_does(flush_denormals):
    x = torch.full((1 << 20,), 1e-30)
    _, program = build(lambda x: (x * 1e-10).log(), x)
    for flushes in (False, True) * 10:  # the caller takes the share of a worker that is late
        flush_denormals(flushes)
        (result,) = program(x)
        flush_denormals(False)
        assert result.isinf().all() if flushes else result.isfinite().all()
    assert (x * 1e-10).all()
