"""The advice for a recapture follows from the kind of guard that failed."""

import pytest
import torch
from outcomes import kernel_replays

import firstlight


def program(x, options):
    y = x.sin() * len(options["size mismatch"])
    return y + 1 if x.sum() > 0 else y - 1


@pytest.mark.parametrize(
    ("x", "text", "grad_mode", "advice"),
    [
        (torch.ones(4), "ab", False, "each of torch's modes"),
        (torch.ones(4), "abc", True, "this text keeps changing"),
        (torch.ones(4, dtype=torch.float64), "ab", True, "Convert the tensor"),
        (torch.ones(5), "ab", True, "unless dynamic=False"),
        (-torch.ones(4), "ab", True, "torch.where"),
    ],
)
def test_the_fix_fits_the_guard(x, text, grad_mode, advice):
    compiled = firstlight.compile(program)
    for _ in range(2):
        compiled(torch.ones(4), {"size mismatch": "ab"})
    assert kernel_replays(compiled) == 1
    with torch.set_grad_enabled(grad_mode):
        compiled(x, {"size mismatch": text})
    first, second = firstlight.explain(compiled).graphs
    assert first.fix is None and advice in second.fix
