"""Random programs give the same bits when their graphs go through FX."""

import pytest
import torch
from backends.cpu.agreement import eager, twin
from backends.cpu.random_programs import random_program, random_values
from helpers import trace

from firstlight.backends import BuildOptions, run_build
from firstlight.backends.fx import FxBackend
from firstlight.diagnostics import Phases
from firstlight.runtime.build import exclusively


@pytest.mark.parametrize("seed", range(60))
def test_a_random_program(seed):
    fn, layouts = random_program(seed, 20)
    generator = torch.Generator().manual_seed(seed)
    first, second = ([twin(x, random_values(x, generator)) for x in layouts] for _ in range(2))
    backend = FxBackend(lambda graph, inputs: graph)
    program = run_build(backend.build(trace(fn, *first), BuildOptions(Phases(), exclusively)))
    ours, theirs = ([twin(x) for x in second] for _ in range(2))
    actual, expected = [*program(*ours), *ours], [*eager(fn, theirs), *theirs]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, check_stride=True)
