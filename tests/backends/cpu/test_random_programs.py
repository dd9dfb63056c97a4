"""Random programs give the same bits in eager, in the evaluator and in native code."""

import pytest
import torch
from backends.cpu.agreement import build, eager, twin
from backends.cpu.random_programs import random_program, random_values

from firstlight.ir.evaluator import Evaluator


def check_seed(seed, length, target=None):
    fn, layouts = random_program(seed, length)
    generator = torch.Generator().manual_seed(seed)
    first, second = ([twin(x, random_values(x, generator)) for x in layouts] for _ in range(2))
    graph, program = build(fn, *first, target=target)
    assert program.launches > 0
    theirs = [twin(x) for x in second]
    want = eager(fn, theirs) + theirs
    for run in (Evaluator(graph), program):
        ours = [twin(x) for x in second]
        with torch.no_grad():
            got = [*run(*ours), *ours]
        torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True, check_stride=True)


@pytest.mark.parametrize("seed", range(150))
def test_short_programs(seed):
    check_seed(seed, 12)


@pytest.mark.parametrize("seed", range(1000, 1030))
def test_long_programs(seed):
    check_seed(seed, 50)
