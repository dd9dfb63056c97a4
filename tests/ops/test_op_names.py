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
