"""Another library's op is not taken for the ATen op of the same name."""

import pytest
import torch
from side_by_side import compare


@torch.library.custom_op("namesakes::linear", mutates_args=())
def linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x @ weight


@pytest.mark.parametrize("op", [linear, torch.ops.namesakes.linear], ids=["definition", "packet"])
def test_autocast_stays_on_inside_it(op):
    def setup(compile):
        fn = compile(lambda x: op(x * 2, x) + 1)

        def step():
            with torch.autocast("cpu"):
                return fn(torch.randn(4, 4))

        return step

    compare(setup)


@torch.library.custom_op("namesakes::noisy", mutates_args=())
def noisy(x: torch.Tensor, dropout_p: float) -> torch.Tensor:
    return torch.nn.functional.dropout(x, dropout_p) + torch.rand_like(x)


def test_its_dropout_rate_says_nothing_of_its_random_numbers():
    def branch(x):
        y = noisy(x, 0.0)
        return y + 1 if x.sum() > 0 else y * 2

    def setup(compile):
        fn = compile(branch)
        return lambda: [fn(sign * torch.rand(8)) for sign in (1, -1)]

    compare(setup)
