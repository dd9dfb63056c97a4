"""Rounding: the same as eager's where that is defined, and no worse elsewhere."""

import math

import pytest
import torch
from backends.cpu.agreement import build
from torch.nn import functional

aten = torch.ops.aten

SPECIAL = [
    0.0,
    -0.0,
    math.inf,
    -math.inf,
    math.nan,
    1e-40,
    -1e-40,
    88.7,
    -87.4,
    -103.9,
    3e38,
    -3e38,
]


def run(fn, *tensors):
    _, program = build(fn, *map(torch.ones_like, tensors))
    assert program.launches > 0 and program.library_calls == 0
    return program(*tensors)[0]


@pytest.mark.parametrize(("fn", "reach"), [(torch.exp, 90), (torch.tanh, 11), (torch.erf, 5)])
def test_written_out_functions_are_within_two_units_in_the_last_place(fn, reach):
    small = torch.logspace(-30, 0, 20_000)
    x = torch.cat([torch.linspace(-reach, reach, 400_000), small, -small, torch.tensor(SPECIAL)])
    got, exact = run(fn, x), fn(x.double())
    want = exact.float()
    finite = want.isfinite()
    unit = torch.nextafter(want.abs(), torch.tensor(math.inf)) - want.abs()
    assert ((got - exact).abs() / unit)[finite].max() <= 2
    torch.testing.assert_close(got[~finite], want[~finite], equal_nan=True)
    assert torch.equal(got.signbit()[finite], want.signbit()[finite])


def test_gelu_is_as_accurate_as_eagers():
    x = torch.cat([torch.linspace(-8, 8, 400_000), torch.tensor([-1e30, 1e30, 1e-30, -0.0])])
    got, exact = run(functional.gelu, x), functional.gelu(x.double())
    errors = [
        ((y - exact) / x.abs().clamp(min=1e-38)).abs().max() for y in (got, functional.gelu(x))
    ]
    assert errors[0] <= 2 * errors[1]
    assert run(functional.gelu, torch.tensor([math.nan, 1.0])).isnan().tolist() == [True, False]


HALF_PROGRAMS = {
    "a chain": lambda x, y: (x * y + x) / y - x,
    "numbers": lambda x, y: (x * 0.3 + 0.7) / 1.1 - y,
    "alpha": lambda x, y: torch.add(x, y, alpha=0.5),
    "powers": lambda x, y: x**2 + y**3,
    "there and back": lambda x, y: (x.float() * 1.001).to(x.dtype).float() + y,
    "gradients": lambda x, y: aten.sigmoid_backward(x, y) + aten.mse_loss_backward(x, x, y, 1),
    "comparisons": lambda x, y: torch.where(x > 0.1, x.clamp(max=0.3), y),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", HALF_PROGRAMS)
def test_half_precision_rounds_where_eager_does(name, dtype):
    fn = HALF_PROGRAMS[name]
    x, y = (torch.cat([torch.tensor(SPECIAL), torch.randn(4084)]).to(dtype) for _ in range(2))
    torch.testing.assert_close(run(fn, x, y), fn(x, y), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("shape", "dim"), [((3_000_017,), 0), ((1 << 21,), 0), ((100_000, 24), 0), ((24, 100_000), 1)]
)
def test_long_sums_are_as_accurate_as_eagers(shape, dim):
    x = torch.rand(shape) + 100
    exact = x.double().sum(dim)
    ours, theirs = ((s - exact).abs().max() for s in (run(lambda x: x.sum(dim), x), x.sum(dim)))
    assert ours <= max(2 * theirs, exact.max() * 2**-23)


def test_a_norm_loses_no_digits_to_a_large_mean():
    def fn(x):
        return functional.layer_norm(x, (512,))

    x = torch.randn(64, 512) + 1000
    exact = fn(x.double())
    assert (run(fn, x) - exact).abs().max() <= 2 * (fn(x) - exact).abs().max()


def test_nothing_is_reassociated_or_contracted():
    def fn(x, y):
        return ((x + 1e8) - 1e8) + (x * y - x * y.neg().neg()) + x * 0 + (x * x - y)

    x = torch.cat([torch.tensor(SPECIAL), torch.randn(500)])
    torch.testing.assert_close(run(fn, x, x * x), fn(x, x * x), rtol=0, atol=0, equal_nan=True)
