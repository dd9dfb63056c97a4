"""Linear layers on a few rows."""

import math
import random

import pytest
import torch
from backends.cpu.agreement import build, check
from backends.cpu.test_gemm import HAS_MASKS, OURS, THEIRS, WIDE, assert_exact, whole_numbers
from torch.nn import functional

import firstlight

pytestmark = pytest.mark.skipif(
    not HAS_MASKS, reason="with narrow vectors, BLAS takes every matmul"
)


def skinny_matmul(seed):
    rng = random.Random(seed)
    dtype = rng.choice([torch.float32, torch.float32, torch.float64])
    columns, depth = rng.choice([(4, 8195), (5, 6600), (33, 1031), (131, 257), (258, 128)])
    rows, batch, gap = rng.randint(2, 12), rng.choice([(), (), (3,)]), rng.choice([0, 0, 3])
    left, right = (
        whole_numbers(*batch, count, depth + gap, dtype=dtype)[..., :depth]
        for count in (rows, columns)
    )
    bias = whole_numbers(*rng.choice([(columns,), (*batch, rows, columns)]), dtype=dtype)
    add = torch.baddbmm if batch else torch.addmm
    return lambda bias, a, b: (a @ b.mT, add(bias, a, b.mT)), [bias, left, right]


@pytest.mark.parametrize("seed", range(24))
def test_any_shape(seed):
    program = assert_exact(*skinny_matmul(seed), (OURS, THEIRS, WIDE)[seed % 3])
    assert "skinny_gemm" in program.source and program.kernels == 1


def test_long_sums_round_as_well_as_eager():
    program = check(functional.linear, torch.rand(5, 40_000), torch.rand(9, 40_000))
    assert "skinny_gemm" in program.source


def test_what_is_not_finite_reaches_only_its_row_and_column():
    x, weight = torch.ones(4, 261), torch.ones(130, 261)
    _, program = build(functional.linear, x, weight)
    assert "skinny_gemm" in program.source
    x[2, 0], weight[127, 0], weight[5, 260] = math.inf, math.nan, math.inf
    torch.testing.assert_close(program(x, weight)[0], x @ weight.T, equal_nan=True)


def test_a_symbolic_number_of_rows_is_tested_in_each_run():
    weight = whole_numbers(150, 259)
    compiled = firstlight.compile(lambda x: functional.linear(x, weight), dynamic=True)
    replays = firstlight.stats().replays
    for rows in (3, 4, 12, 13, 70, 2):
        x = whole_numbers(rows, 259)
        assert torch.equal(compiled(x), x @ weight.T)
    assert firstlight.stats().replays == replays + 5
    assert "skinny_gemm" in str(firstlight.explain(compiled))
