"""Kernels over large tensors, where loops are split, tiled and shared between threads."""

import pytest
import torch
from backends.cpu.agreement import check
from torch.nn import functional


def whole_numbers(*shape, dtype=torch.float32):
    return torch.randint(-3, 4, shape).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int8])
@pytest.mark.parametrize("shape", [(16, 8), (17, 5), (300, 257), (3, 40, 33)])
def test_transposes(shape, dtype):
    x = whole_numbers(*shape, dtype=dtype)
    y = whole_numbers(*x.mT.shape, dtype=dtype)
    check(lambda x, y: ((y + x.mT).contiguous(), x.mT.contiguous()), x, y)


@pytest.mark.parametrize(
    ("shape", "dims"),
    [
        ((1_000_003,), (0,)),
        ((3, 70_001), (1,)),
        ((5, 300, 301), (0, 1, 2)),
        ((1031, 600), (0,)),
        ((2, 700, 515), (1,)),
        ((40, 7, 1500), (0, 2)),
        ((70, 9, 5, 6), (0, 2, 3)),
    ],
)
def test_long_reductions(shape, dims):
    def fn(x):
        y = x * 2
        return y.sum(dims), y.amax(dims), y - y.amin(dims, keepdim=True)

    check(fn, whole_numbers(*shape))


@pytest.mark.parametrize("length", [1, 7, 8, 9, 31, 33, 100_003])
def test_an_update_in_place_visits_each_element_once(length):
    def fn(x, counts):
        x.mul_(2).add_(1)
        counts.add_(1)

    check(fn, whole_numbers(length), whole_numbers(length, dtype=torch.uint8))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_windows_over_images(layout):
    def fn(x, weight):
        x = functional.conv2d(x, weight, padding=1, groups=12)
        return functional.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True)

    x = whole_numbers(2, 12, 20, 21).contiguous(memory_format=layout)
    check(fn, x, whole_numbers(12, 1, 3, 3))
