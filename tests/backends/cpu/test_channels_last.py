"""Convolutions and group norms on images whose channels are adjacent."""

import math
import random

import pytest
import torch
from backends.cpu.agreement import build, check
from backends.cpu.test_gemm import HAS_MASKS, OURS, WIDE, assert_exact, whole_numbers
from public import running_kernels
from torch import nn
from torch.nn import functional

import firstlight


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def channels_last_convolution(seed):
    rng = random.Random(seed)
    dtype = rng.choice([torch.float32, torch.float32, torch.float64])
    channels, filters = rng.choice([2, 3, 16, 21, 70, 200]), rng.choice([2, 3, 8, 13, 32, 75])
    window, stride, padding, dilation = (
        [rng.choice(options) for _ in range(2)]
        for options in ((1, 2, 3, 3, 5), (1, 1, 1, 2, 3), (0, 1, 1, 4), (1, 1, 1, 2))
    )
    if rng.random() < 0.3:
        size = rng.choice((1, 3))
        window, stride, padding, dilation = ([n] * 2 for n in (size, 1, size // 2, 1))
    shape = (rng.choice((1, 3)), channels, *[rng.choice((9, 11, 16, 23)) for _ in range(2)])
    x = channels_last(whole_numbers(*shape, dtype=dtype))
    weight = channels_last(whole_numbers(filters, channels, *window, dtype=dtype))
    kind = rng.choice(["dense", "dense", "plain image", "plain weight", "gaps", "cropped"])
    if kind == "plain image" and window != [1, 1]:
        x = x.contiguous()
    elif kind == "plain weight":
        weight = weight.contiguous()
    elif kind == "gaps":
        x = channels_last(torch.cat([x, x], 1))[:, :channels]
    elif kind == "cropped":
        x = channels_last(torch.cat([x, x], 3))[..., 1 : shape[3] + 1]

    def fn(x, weight, bias=None):
        return functional.conv2d(x, weight, bias, stride, padding, dilation)

    return fn, [x, weight, whole_numbers(filters, dtype=dtype)][: rng.choice((2, 3, 3))]


@pytest.mark.parametrize("seed", range(60))
def test_convolutions_of_any_geometry(seed):
    assert_exact(*channels_last_convolution(seed), (OURS, OURS, WIDE)[seed % 3])


def test_an_image_that_repeats_one_pixel():
    x = whole_numbers(1, 1, 1, 5).expand(2, 9, 9, 5).movedim(-1, 1)
    weight = channels_last(whole_numbers(7, 5, 3, 3))
    assert_exact(lambda x, w: functional.conv2d(x, w, padding=1), [x, weight])


def test_a_large_image_is_packed_in_blocks():
    tensors = [channels_last(whole_numbers(*x)) for x in ((1, 3, 91, 87), (5, 3, 2, 2))]
    assert_exact(functional.conv2d, tensors)


@pytest.mark.parametrize(
    ("size", "channels", "library_calls"), [(32, 64, 0), (64, 64, 1), (16, 256, 0), (32, 256, 1)]
)
def test_an_image_that_is_large_beside_the_weights_stays_with_aten(size, channels, library_calls):
    shapes = (1, channels, size, size), (channels, channels, 3, 3)
    tensors = [channels_last(whole_numbers(*shape)) for shape in shapes]
    program = build(functional.conv2d, *tensors, target=OURS)[1]
    assert program.library_calls == library_calls


def test_a_convolution_with_groups_stays_with_aten():
    x, weight = channels_last(torch.randn(1, 8, 9, 9)), torch.randn(8, 4, 3, 3)
    check(lambda x, w: functional.conv2d(x, w, groups=2).relu(), x, weight, library_calls=1)


@pytest.mark.parametrize("operand", [0, 1, 2])
def test_an_infinity_spreads_as_in_eager(operand):
    def fn(*tensors):
        return functional.conv2d(*tensors, padding=1)

    images = [channels_last(torch.rand(shape)) for shape in ((2, 5, 7, 6), (9, 5, 3, 3))]
    tensors = [*images, torch.rand(9)]
    _, program = build(fn, *tensors, target=OURS)
    assert program.library_calls == 0
    tensors[operand][(1, 2, 0, 0)[: tensors[operand].dim()]] = math.inf
    torch.testing.assert_close(program(*tensors)[0], fn(*tensors), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize(
    ("shape", "groups"),
    [
        ((1, 32, 32, 32), 32),
        ((3, 21, 17, 19), 7),
        ((2, 96, 6, 50), 1),
        ((2, 6, 1, 5), 2),
        ((2, 10, 300, 1), 5),
        ((2, 12, 3, 4, 5), 3),
        ((2, 12, 257), 4),
    ],
)
def test_group_norm_and_its_statistics(shape, groups, dtype):
    def fn(x, weight, bias):
        sizes = (*shape[:2], math.prod(shape[2:]), groups)
        x = x.contiguous() if x.dim() == 3 else x
        plain = torch.native_group_norm(x, None, None, *sizes, 1e-5)[0]
        return plain, *torch.native_group_norm(x, weight, bias, *sizes, 1e-5)

    tensors = [channels_last(torch.randn(shape) + 0.5), *torch.randn(2, shape[1])]
    check(fn, *[x.to(dtype) for x in tensors])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("is_affine", [False, True])
@pytest.mark.parametrize(
    ("shape", "groups"), [((1, 16, 32, 32), 16), ((3, 21, 17, 19), 7), ((2, 12, 3, 4, 5), 1)]
)
def test_group_norm_backward(shape, groups, is_affine, dtype):
    def fn(grad, *tensors):
        with torch.enable_grad():
            x, *parameters = leaves = [x.detach().requires_grad_() for x in tensors]
            return torch.autograd.grad(functional.group_norm(x, groups, *parameters), leaves, grad)

    tensors = [channels_last(torch.randn(shape) + 0.5) for _ in range(2)]
    tensors += torch.randn(2 * is_affine, shape[1])
    check(fn, *[x.to(dtype) for x in tensors])


def test_group_norm_of_a_copy_whose_source_is_then_written():
    def fn(x, weight):
        image = x @ weight
        copy = image.mT.contiguous()
        image[:, :3] = 7
        return functional.group_norm(copy, 3), image

    check(fn, torch.randn(2, 33, 8), torch.randn(8, 12), library_calls=None)


@pytest.mark.parametrize("spread", [0, 1])
def test_group_norm_far_from_zero(spread):
    def fn(x):
        return torch.native_group_norm(x, None, None, 2, 12, 20 * 21, 4, 1e-5)

    x = channels_last(torch.randn(2, 12, 20, 21) * spread + 300_000.7)
    _, program = build(fn, x)
    assert program.library_calls == 0
    torch.testing.assert_close(program(x), [exact.float() for exact in fn(x.double().contiguous())])


@pytest.mark.parametrize("options", [{}, {"dynamic": True}, {"freeze": True}])
def test_a_network_on_images_of_changing_size(options):
    layers = [nn.Conv2d(3, 24, 3, padding=1), nn.GroupNorm(4, 24), nn.SiLU()]
    model = nn.Sequential(*layers, nn.Conv2d(24, 20, 3, 2), nn.Conv2d(20, 5, 1))
    compiled = firstlight.compile(model.to(memory_format=torch.channels_last), **options)
    sizes = [(2, 20, 24), (2, 20, 24), (3, 17, 29), (4, 9, 7), (2, 31, 18), (5, 8, 11)]
    with torch.no_grad():
        for count, height, width in sizes:
            x, before = channels_last(torch.randn(count, 3, height, width)), firstlight.stats()
            got, want = compiled(x), model(x)
            torch.testing.assert_close(got, want)
            assert got.stride() == want.stride()
    assert firstlight.stats().replays == before.replays + 1
    assert " 0 library calls" in str(firstlight.explain(compiled)) or not HAS_MASKS


def test_training_on_images_of_changing_size():
    model = nn.Sequential(nn.Conv2d(3, 18, 3, padding=1), nn.GroupNorm(3, 18), nn.SiLU())
    model = model.to(torch.float64, memory_format=torch.channels_last)
    compiled = firstlight.compile(model, dynamic=True, fullgraph=True)
    replays = firstlight.stats().replays
    with running_kernels(2):
        for size in ((2, 20, 24), (3, 17, 29), (4, 9, 7), (2, 5, 2)):
            x = channels_last(torch.randn(size[0], 3, *size[1:], dtype=torch.float64))
            leaves = [x.requires_grad_(), *model.parameters()]
            got, want = (
                torch.autograd.grad(f(x).square().sum(), leaves) for f in (compiled, model)
            )
            torch.testing.assert_close(got, want)
    assert firstlight.stats().replays >= replays + 2
