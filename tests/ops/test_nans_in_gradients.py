"""A NaN or an infinity reaches the gradients that it reaches in eager."""

import math

import pytest
import torch
from side_by_side import compare
from torch.nn import functional


@pytest.mark.parametrize("size", [5, 70, 128])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_hardtanh_at_a_nan(size, dtype):
    def setup(compile):
        fn = compile(lambda x: functional.relu6(x) * 2)
        levels = iter([1.0, 7.0, math.nan, 2.0])

        def step():
            x = torch.randn(size, dtype=dtype) * 4
            x[::2] = next(levels)
            fn(x.requires_grad_()).sum().backward()
            return x.grad

        return step

    compare(setup, calls=4, kernels=2)


def test_an_infinite_score_spoils_only_the_gradient_of_its_own_value():
    def setup(compile):
        fn = compile(lambda *operands: functional.scaled_dot_product_attention(*operands))

        def step():
            query, key, value = torch.rand(3, 1, 2, 32, 8)
            key[0, 0, 5, 1] = math.inf
            fn(query, key, value.requires_grad_()).backward(torch.ones_like(value))
            assert value.grad[0, 0, :5].isfinite().all()
            return value.grad

        return step

    compare(setup, kernels=2)
