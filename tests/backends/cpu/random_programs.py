"""Seeded random tensor programs.

Values stay small whole numbers, NaN or infinite, so every order of summation gives the same bits
and any difference from eager is a fault.
"""

import math
import random

import torch
from torch.nn import functional

from firstlight.ir.types import TensorType

DTYPES = (torch.float32,) * 4 + (
    torch.float64, torch.bfloat16, torch.float16, torch.int64, torch.int32, torch.int8, torch.bool,
)  # fmt: skip
SIZES = (1, 2, 2, 3, 4, 4, 5, 6, 8, 9, 12, 16, 17, 33, 64)
MAX_ELEMENTS = 60_000


def random_values(like, generator):
    values = torch.randint(-3, 4, like.shape, generator=generator).to(like.dtype)
    if like.is_floating_point():
        odds = torch.rand(like.shape, generator=generator)
        for i, special in enumerate((math.nan, math.inf, -math.inf)):
            values[(odds >= 0.002 * i) & (odds < 0.002 * (i + 1))] = special
    return values


def random_layout(rng, shape):
    """An empty tensor whose dimensions are in any order, with gaps now and then."""
    strides, step = [0] * len(shape), 1
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.4 else range(len(shape))
    for dim in reversed(order):
        strides[dim] = step = step * rng.choice((1, 1, 1, 1, 1, 2, 3))
        step *= shape[dim]
    return torch.empty_strided(shape, strides, dtype=rng.choice(DTYPES))


def _tamed(x):
    """Clamp the finite values, so that they stay small whole numbers."""
    if x.dtype is torch.bool:
        return x
    return torch.where(x.isinf(), x, x.clamp(-3, 3)) if x.is_floating_point() else x.clamp(-3, 3)


def _wide(x):
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def _dim(rng, x):
    return rng.randrange(x.dim())


def _dims(rng, x):
    return rng.sample(range(x.dim()), rng.randint(1, x.dim()))


def _reshape(rng, x, y):
    factors, rest = [], x.numel()
    for _ in range(rng.randint(0, 3)):
        factors.append(rng.choice([n for n in range(1, min(rest, 64) + 1) if rest % n == 0]))
        rest //= factors[-1]
    shape = [*factors, rest]
    return x.reshape(rng.sample(shape, len(shape)))


def _slice(rng, x, y):
    dim = _dim(rng, x)
    start = rng.randrange(x.shape[dim])
    part = slice(start, rng.randint(start + 1, x.shape[dim]), rng.choice((1, 1, 2, 3)))
    return x[(slice(None),) * dim + (part,)]


def _select(rng, x, y):
    dim = _dim(rng, x)
    return x.select(dim, rng.randrange(x.shape[dim]))


def _cast(rng, x, y):
    dtype = rng.choice(DTYPES)
    return (x if dtype.is_floating_point else x.nan_to_num(0, 1, -1)).to(dtype)


def _index(x, size):
    return x.nan_to_num(0, 1, -1).long().abs() % size


def _gather(rng, x, y):
    dim = _dim(rng, x)
    return x.gather(dim, _index(y, x.shape[dim]))


def _index_select(rng, x, y):
    dim = _dim(rng, x)
    return x.index_select(dim, _index(y.flatten()[:7], x.shape[dim]))


def _write(rng, x, y):
    """Change a part of `x` in place, which its views and its base then see."""
    window = _slice(rng, x, y) if rng.random() < 0.7 else x
    source = y.clone() if y.shape == window.shape else window.flip(_dim(rng, window))
    if rng.random() < 0.3:
        return window.neg_()
    return window.copy_(source if x.is_floating_point() else source.nan_to_num(0, 1, -1))


def _matmul(rng, x, y):
    left = x.float().nan_to_num(0, 1, -1)
    return _tamed(left @ y.float().nan_to_num(0, 1, -1).transpose(-1, -2))


STEPS = (
    lambda rng, x, y: _tamed(x + y),
    lambda rng, x, y: _tamed(x - y),
    lambda rng, x, y: _tamed(x * y),
    lambda rng, x, y: torch.maximum(x, y),
    lambda rng, x, y: torch.where(x > y, x, y),
    lambda rng, x, y: x <= y,
    lambda rng, x, y: -x.abs(),
    lambda rng, x, y: x.relu(),
    lambda rng, x, y: (x * x).sqrt() if x.is_floating_point() else ~x,
    lambda rng, x, y: _tamed(_wide(x).sum(_dims(rng, x), keepdim=rng.random() < 0.6)),
    lambda rng, x, y: x.amax(_dims(rng, x), keepdim=rng.random() < 0.6),
    lambda rng, x, y: _tamed(x - x.amin(_dims(rng, x), keepdim=True)),
    lambda rng, x, y: _tamed(x.argmax(_dim(rng, x))),
    lambda rng, x, y: x.any(_dim(rng, x)),
    lambda rng, x, y: x.permute(rng.sample(range(x.dim()), x.dim())),
    lambda rng, x, y: x.transpose(_dim(rng, x), _dim(rng, x)).contiguous(),
    lambda rng, x, y: x.unsqueeze(rng.randint(0, x.dim())),
    lambda rng, x, y: x.expand(rng.choice((2, 3)), *x.shape),
    lambda rng, x, y: x.unfold(_dim(rng, x), 2, rng.choice((1, 2))),
    lambda rng, x, y: x.flip(_dims(rng, x)),
    lambda rng, x, y: x.repeat([rng.choice((1, 2)) for _ in x.shape]),
    lambda rng, x, y: x.tril(rng.randint(-2, 2)),
    lambda rng, x, y: functional.pad(x, [rng.randint(-1, 2) for _ in range(4)], value=1),
    lambda rng, x, y: torch.cat([x, y, x][: rng.randint(2, 3)], _dim(rng, x)),
    lambda rng, x, y: torch.stack([x, y, x, y, y][: rng.randint(2, 5)], rng.randint(0, x.dim())),
    lambda rng, x, y: _tamed(_wide(x).cumsum(_dim(rng, x))),
    *(_reshape, _reshape, _slice, _slice, _select, _cast, _gather, _index_select, _matmul),
    *(_write, _write),
)


def random_program(seed, length=14):
    """A function, and empty tensors in the layouts that it takes."""
    rng = random.Random(seed)
    shape = [rng.choice(SIZES) for _ in range(rng.randint(1, 4))]
    while math.prod(shape) > MAX_ELEMENTS:
        shape.pop()
    layouts = [random_layout(rng, [rng.choice((n, n, n, 1)) for n in shape]) for _ in range(3)]

    def run(tensors, moves):
        values = list(tensors)
        for step, first, second, step_seed in moves:
            values.append(step(random.Random(step_seed), values[first], values[second]))
        return values

    def zeros():
        return [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype).zero_() for x in layouts]

    moves, values = [], zeros()
    while len(moves) < length:
        count = len(values)
        first = max(rng.randrange(count), rng.randrange(count))
        step, second, step_seed = rng.choice(STEPS), rng.randrange(count), rng.random()
        if step is _write and TensorType.of(values[first]).may_overlap:
            continue
        try:
            result = step(random.Random(step_seed), values[first], values[second])
        except (RuntimeError, ValueError, IndexError):
            continue  # these operands do not suit this step
        if 0 < result.numel() <= MAX_ELEMENTS and result.dim() <= 6:
            moves.append((step, first, second, step_seed))
            values.append(result)
    kept = {len(values) - 1, *rng.sample(range(len(values)), 3)}
    return lambda *tensors: [
        x.clone() for i, x in enumerate(run(tensors, moves)) if i in kept
    ], layouts
