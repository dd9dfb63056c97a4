"""Seeded random programs that take tensors of many sizes.

Each maker gives a function, and another that makes its tensors from three sizes. Values are small
whole numbers, so any difference from eager is a fault.
"""

import random

import torch
from backends.cpu import random_programs as fixed
from backends.cpu.test_gemm import whole_numbers
from torch.nn import functional

SIZES = (2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 47, 64, 70, 130)


def _along(rng, x, part):
    dim = rng.randrange(x.dim())
    return x[(slice(None),) * dim + (part(x.shape[dim]),)]


def _slice(rng, x, y):
    parts = (
        lambda n: slice(1, None),
        lambda n: slice(None, -1),
        lambda n: slice(None, None, 2),
        lambda n: slice(n // 2, None),
        lambda n: -1,
        lambda n: 0,
    )
    return _along(rng, x, rng.choice(parts))


def _flatten(rng, x, y):
    first = rng.randrange(x.dim() - 1)
    flat = x.flatten(first, first + 1)
    if rng.random() < 0.5:
        return flat
    return fixed._tamed(flat * 2).unflatten(
        first, x.shape[first : first + 2][:: rng.choice((1, -1))]
    )


def _write(rng, x, y):
    x = x.clone()
    _slice(rng, x, y).neg_()
    return x


def _with_size(rng, x, y):
    size = x.shape[rng.randrange(x.dim())]
    ramp = torch.arange(x.shape[-1]) - size // 2
    return rng.choice((lambda: (x + size) % 3, lambda: fixed._tamed(x + ramp)))()


_NEED_NUMBERS = (fixed._reshape, fixed._slice, fixed._select, fixed._write, fixed._index_select)
STEPS = (
    *(step for step in fixed.STEPS if step not in _NEED_NUMBERS),
    *(_slice, _slice, _slice, _flatten, _flatten, _flatten, _write, _with_size),
)


def loops(seed, length=10):
    rng = random.Random(seed)
    dims = [rng.choice((0, 1, 2, None)) for _ in range(rng.randint(1, 3))]
    constant = rng.choice((3, 8, 20))
    kinds = [
        ([rng.random() < 0.8 for _ in dims], rng.sample(range(len(dims)), len(dims)))
        for _ in range(3)
    ]
    dtypes = [rng.choice(fixed.DTYPES) for _ in kinds]

    def tensors(*sizes):
        made = []
        for (present, order), dtype in zip(kinds, dtypes, strict=True):
            shape = [constant if dim is None else sizes[dim] for dim in dims]
            shape = [n if is_present else 1 for n, is_present in zip(shape, present, strict=True)]
            x = torch.empty_permuted(shape, order, dtype=dtype)
            made.append(x.copy_(fixed.random_values(x, None)))
        return made

    # Sizes that fit together here, being distinct primes, do so at all sizes.
    moves, values = [], tensors(11, 13, 19)
    while len(moves) < length:
        first = max(rng.randrange(len(values)), rng.randrange(len(values)))
        step, second, choices = rng.choice(STEPS), rng.randrange(len(values)), _Choices([], rng)
        try:
            result = step(choices, values[first], values[second])
        except (RuntimeError, ValueError, IndexError):
            continue  # these operands do not suit this step
        if 0 < result.numel() <= 30_000 and result.dim() <= 5:
            moves.append((step, first, second, choices.made))
            values.append(result)
    kept = sorted({len(values) - 1, *rng.sample(range(len(values)), 3)})

    def fn(*values):
        values = list(values)
        for step, first, second, made in moves:
            values.append(step(_Choices(list(made)), values[first], values[second]))
        return [values[i].clone() for i in kept]

    return fn, tensors


class _Choices:
    """Notes the choices of a generator or, with none, makes them again inside a compiled call."""

    def __init__(self, made, rng=None):
        self.made, self._rng = made, rng

    def _choose(self, kind, *args):
        if self._rng is None:
            return self.made.pop(0)
        self.made.append(getattr(self._rng, kind)(*args))
        return self.made[-1]

    def random(self):
        return self._choose("random")

    def randrange(self, end):
        return self._choose("randrange", end)

    def randint(self, first, last):
        return self._choose("randint", first, last)

    def sample(self, items, count):
        return self._choose("sample", items, count)

    def choice(self, items):
        return items[self.randrange(len(items))]


def matmuls(seed):
    rng = random.Random(seed)
    dtype = rng.choice([torch.float32, torch.float32, torch.float64])
    constants = [rng.choice((None, None, 1, 6, 24, 70)) for _ in range(3)]
    batch, transposed = rng.choice([(), (3,)]), [rng.random() < 0.5 for _ in range(2)]
    add = torch.baddbmm if batch else torch.addmm

    def tensors(*sizes):
        rows, columns, depth = (fixed or size for fixed, size in zip(constants, sizes, strict=True))
        matrices = [
            whole_numbers(*batch, *shape[:: -1 if flip else 1], dtype=dtype)
            for shape, flip in zip(((rows, depth), (depth, columns)), transposed, strict=True)
        ]
        matrices = [x.mT if flip else x for x, flip in zip(matrices, transposed, strict=True)]
        return [whole_numbers(columns, dtype=dtype), *matrices]

    return lambda bias, left, right: [left @ right, add(bias, left, right).relu()], tensors


def convolutions(seed):
    rng = random.Random(seed)
    groups, channels, filters = rng.choice([(1, 3, 8), (1, 20, 13), (2, 5, 6), (9, 1, 1)])
    window, stride, padding, dilation = (
        [rng.choice(options) for _ in range(2)]
        for options in ((1, 1, 2, 3, 3), (1, 1, 1, 2), (0, 1, 1, 2), (1, 1, 1, 2))
    )
    if rng.random() < 0.5:
        size, step = rng.choice((1, 3)), rng.choice((1, 1, 2))
        window, stride, padding, dilation = ([n] * 2 for n in (size, step, size // 2, 1))
    count, pooling = rng.choice((None, None, 1)), rng.choice(("none", "max", "average"))

    rounds_up = rng.random() < 0.5

    def tensors(images, *sizes):
        size = [n + 2 * (k - 1) for n, k in zip(sizes, window, strict=True)]
        x = whole_numbers(count or min(images, 5), groups * channels, *size)
        weight = whole_numbers(groups * filters, channels, *window)
        # The sizes of parameters stay constants.
        return [x.requires_grad_(), *map(torch.nn.Parameter, (weight, whole_numbers(len(weight))))]

    def fn(*operands):
        result = functional.conv2d(*operands, stride, padding, dilation, groups).clamp(-2, 2)
        if pooling == "max":
            return [functional.max_pool2d(result, 3, 2, 1, ceil_mode=rounds_up)]
        return [result if pooling == "none" else functional.avg_pool2d(result, 2)]

    return fn, tensors
