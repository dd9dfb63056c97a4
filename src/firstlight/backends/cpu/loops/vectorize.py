"""Chooses a kernel's vector axis, its vector length, and how its work is divided among threads.

There are no remainder loops. A vector is never longer than its axis, and the last one is moved
back to end where the axis ends. It overlaps the previous one, and touches nothing out of bounds.

The code therefore works for a range of extents. A kernel with symbolic extents is versioned: the
first version is tuned for the sizes at capture, and the last works for any size.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from firstlight.backends.cpu.target import Target
from firstlight.ir.loops import MATH_FUNCTIONS, REDUCTIONS, Affine, Kernel, Statement, weight
from firstlight.ir.sizes import Sym, exact_quotient, lower_bound, proves
from firstlight.ir.types import Shape, Size

# Costs are counted in simple instructions.
_WORK_FOR_A_THREAD = 16_000  # Less work than this does not justify waking a thread.
_MEMORY_ACCESS = 3
_HORIZONTAL_REDUCTION = 12
# Each pair is an unroll factor and the highest cost of a reduction's body that gets it.
_UNROLLING = ((4, 32), (2, 96))
# A body of this cost with a math function is unrolled twice, to overlap the latencies.
_INTERLEAVED_MATH = range(20, 96)
MAX_FLOAT32_TERMS = 32  # A lane adds this many terms, and then accumulates their sum in float64.
_SHORT_AXIS = 8  # An inner extent up to this size is a constant in the code.
_STRIP_ROWS = 16  # This is a cache line of float32.
_MAX_TRANSPOSED_LOADS = 4
_SYMBOLIC_STRIDE = 3  # The cost model assumes this stride.
_UNBOUNDED = 1 << 62
RUNTIME = 1 << 62  # This tags a number as the index of a kernel argument.


class VectorPlan(NamedTuple):
    """Everything that a kernel's code depends on. Many shapes share one plan.

    Extents and then strides are passed as arguments, so most extents in ``kernel`` are 0. Along
    the vector axis and in offsets, ``RUNTIME + i`` stands for argument i. Along other axes, a
    stride i above 1 does. The vector axis is the last parallel axis, or the last axis of all.
    """

    kernel: Kernel
    vector_axis: int
    lanes: int
    has_overlap: bool  # The last vector may overlap the previous one.
    numbers: int  # This many integer arguments precede the pointers.
    trip_bounds: tuple[int, ...]  # These bound the trip counts of the inner loops.
    strip: int  # If nonzero, the axis before the vector axis is strip-mined by this many rows.

    def step_along(self, axis: int) -> int:
        if axis == self.vector_axis:
            return self.lanes
        return self.strip if self.strip and axis == self.vector_axis - 1 else 1


class Version(NamedTuple):
    plan: VectorPlan
    numbers: Sequence[Size]
    items: Size  # Threads divide these rows or vectors among themselves.
    threads: Size
    needs: Sequence[Size]  # The version is valid when none of these is negative.


class _Assumption(NamedTuple):
    """The extents that a version is tuned for."""

    extents: Shape
    is_bounded: bool  # Rows are assumed to be not much longer than these extents.
    unrolls: bool


def vectorize(kernel: Kernel, target: Target) -> list[Version]:
    """Return the versions of a kernel. A run takes the first valid one; the last always is."""
    versions: dict[VectorPlan, Version] = {}
    for assumed in _assumptions(kernel, target):
        version = _version(kernel, assumed, target)
        if not version.needs:
            return [*(x for x in versions.values() if x.plan != version.plan), version]
        versions.setdefault(version.plan, version)
    raise AssertionError("the narrowest version is valid for any extents")


def _assumptions(kernel: Kernel, target: Target) -> Iterator[_Assumption]:
    def assuming(choose: Callable[[Sym], int]) -> Shape:
        return tuple([choose(n) if isinstance(n, Sym) else n for n in kernel.extents])

    typical = assuming(lambda n: max(n.hint, target.lanes))
    # A row can be cached between passes only if its length is bounded.
    may_cache = Sym in map(type, kernel.extents[kernel.parallel :]) and _has_passes(kernel)
    yield _Assumption(typical, may_cache, True)
    if may_cache:
        yield _Assumption(typical, False, False)
    yield _Assumption(assuming(lambda n: max(n.hint, 1)), False, False)
    yield _Assumption(assuming(lambda n: int(max(lower_bound(n), 1 + proves(n - 2)))), False, False)


def _has_passes(kernel: Kernel) -> bool:
    """Return whether a row is visited again after a reduction."""
    follows: list[bool] = []
    for op, _, operands, at, *_ in kernel.body:
        is_after = any(follows[operand] for operand in operands)
        is_along_row = at is not None and any(s != 0 for s in at.strides[kernel.parallel :])
        if is_after and (is_along_row or op in REDUCTIONS):
            return True
        follows.append(is_after or op in REDUCTIONS)
    return False


def _version(kernel: Kernel, assumed: _Assumption, target: Target) -> Version:
    """All choices are made on ``model``, a copy of the kernel with a number for each symbol."""
    arithmetic = sum(weight(statement.op) for statement in kernel.body)
    model = _cost_model(kernel, assumed.extents)
    axes = range(len(kernel.extents))
    costs = [_cost(model, axis, target, arithmetic) for axis in axes]
    axis = min(reversed(axes), key=costs.__getitem__)
    extent = assumed.extents[axis]
    vector_axis = kernel.parallel - 1 if axis < kernel.parallel else axes[-1]
    kernel, model = _interchanged(kernel, model, axis, vector_axis)
    length = kernel.extents[vector_axis]

    lanes, strip = _fitting_lanes(extent, min(target.lanes, 8)), 0
    across = _strip_axis(model) if lanes > 2 else None
    if across is None:
        lanes = _lanes(model, extent, target, arithmetic, assumed.unrolls or length == extent)
    else:
        kernel, model = _interchanged(kernel, model, across, vector_axis - 1)
        strip = _STRIP_ROWS

    general, numbers = _generalized(kernel, vector_axis)
    has_overlap = exact_quotient(length, lanes) is None
    has_overlap |= vector_axis == 0 and not kernel.in_place
    trip_bounds = _trip_bounds(kernel, model if assumed.is_bounded else kernel, vector_axis, lanes)
    plan = VectorPlan(general, vector_axis, lanes, has_overlap, len(numbers), trip_bounds, strip)

    steps = [plan.step_along(axis) for axis in axes]
    spans = list(zip(kernel.extents, steps, strict=True))
    items = math.prod((n + step - 1) // step for n, step in spans[: kernel.parallel])
    elements = math.ceil(_WORK_FOR_A_THREAD / costs[axis])
    threads = (math.prod(kernel.extents) + elements - 1) // elements
    needs = [n - step for n, step in spans if step > 1]
    rows = zip(trip_bounds, spans[kernel.parallel :], strict=True)
    needs += [trips * step - n for trips, (n, step) in rows if trips != _UNBOUNDED]
    return Version(plan, numbers, items, threads, [need for need in needs if not proves(need)])


def _cost_model(kernel: Kernel, extents: Shape) -> Kernel:
    def plain(statement: Statement) -> Statement:
        if statement.at is None or Sym not in map(type, statement.at.strides):
            return statement
        strides = [_SYMBOLIC_STRIDE if isinstance(x, Sym) else x for x in statement.at.strides]
        return statement._replace(at=Affine(0, tuple(strides)))

    model = kernel._replace(extents=extents, body=tuple(map(plain, kernel.body)))
    return kernel if model == kernel else model


def _trip_bounds(kernel: Kernel, model: Kernel, vector_axis: int, lanes: int) -> tuple[int, ...]:
    """Bounds are rounded up, so that a row that grows between calls seldom needs a new kernel."""
    has_sums = any(op == "sum" and dtype is torch.float32 for op, dtype, *_ in kernel.body)
    if not (has_sums or kernel.in_place or _has_passes(kernel)):
        return (_UNBOUNDED,) * (len(kernel.extents) - kernel.parallel)  # The code needs no bound.
    bounds = []
    fewest = MAX_FLOAT32_TERMS if len(kernel.extents) == kernel.parallel + 1 else 1
    for axis, extent in list(enumerate(model.extents))[kernel.parallel :]:
        if isinstance(extent, Sym):
            bounds.append(_UNBOUNDED)
            continue
        trips = -(-extent // lanes) if axis == vector_axis else extent
        is_exact = _is_short(kernel.extents[axis])
        bounds.append(trips if is_exact else max(1 << (trips - 1).bit_length(), fewest))
    return tuple(bounds)


def _is_short(extent: Size) -> bool:
    return not isinstance(extent, Sym) and extent <= _SHORT_AXIS


def _generalized(kernel: Kernel, vector_axis: int) -> tuple[Kernel, list[Size]]:
    """Move extents and strides out of the kernel into arguments, as ``VectorPlan`` describes."""
    numbers = [*kernel.extents, 0]  # The 0 keeps strides out of index 1, which means stride 1.
    places: dict[tuple[int, Size], int] = {}

    def place(axis: int, number: Size) -> int:
        is_constant = not isinstance(number, Sym) if axis == vector_axis else number in (0, 1)
        if is_constant:
            return number
        if (axis, number) not in places:
            places[axis, number] = len(numbers) + RUNTIME * (axis == vector_axis)
            numbers.append(number)
        return places[axis, number]

    def general(at: Affine) -> Affine:
        strides = tuple(itertools.starmap(place, enumerate(at.strides)))
        return Affine(place(vector_axis, at.offset), strides)

    body = [s._replace(at=general(s.at)) if s.at else s for s in kernel.body]
    inner = [n if _is_short(n) else 0 for n in kernel.extents[kernel.parallel :]]
    extents = (*[0] * kernel.parallel, *inner)
    return kernel._replace(extents=extents, body=tuple(body)), numbers


def _lanes(kernel: Kernel, extent: int, target: Target, arithmetic: int, unrolls: bool) -> int:
    widest = min(max(statement.dtype.itemsize for statement in kernel.body), 4)
    lanes = _fitting_lanes(extent, target.vector_bytes // widest)
    if not any(statement.dtype.is_floating_point for statement in kernel.body):
        return lanes  # Integer latencies are short, and int64 already fills several registers.
    if kernel.parallel < len(kernel.extents):
        factors = [factor for factor, most in _UNROLLING if arithmetic <= most]
    else:
        has_math = any(statement.op in MATH_FUNCTIONS for statement in kernel.body)
        factors = [2] * (has_math and arithmetic in _INTERLEAVED_MATH)
    for longer in (lanes * factor for factor in factors if unrolls and widest == 4):
        if extent % longer == 0 or extent >= 4 * longer:
            return longer
    return lanes


def transposed_loads(kernel: Kernel, across: int, along: int) -> list[int]:
    """Return the loads that are strided along one axis and contiguous across another."""
    return [
        number
        for number, (op, dtype, operands, at, *_) in enumerate(kernel.body)
        if op == "load" and at and not operands and dtype is not torch.bool
        if at.strides[across] == 1 and at.strides[along] > 2
    ]


def _strip_axis(kernel: Kernel) -> int | None:
    """Return an axis to strip-mine, so that loads can be transposed instead of gathered."""
    last = len(kernel.extents) - 1
    if kernel.parallel <= last or kernel.in_place:
        return None  # The last strip overlaps the previous one, so some rows would run twice.
    for axis in range(last):
        loads = transposed_loads(kernel, axis, last) if kernel.extents[axis] >= _STRIP_ROWS else []
        if 0 < len(loads) <= _MAX_TRANSPOSED_LOADS:
            return axis
    return None


def _fitting_lanes(extent: int, most: int) -> int:
    return min(most, 1 << (extent.bit_length() - 1))


def _cost(kernel: Kernel, axis: int, target: Target, arithmetic: int) -> float:
    """Estimate the instructions per element if this axis is vectorized."""
    extent = kernel.extents[axis]
    lanes = _fitting_lanes(extent, target.lanes)
    per_vector: float = arithmetic
    reductions = 0
    varying: list[bool] = []
    for statement in kernel.body:
        stride = statement.at.strides[axis] if statement.at else 0
        operands_vary = any(varying[operand] for operand in statement.operands)
        varying.append(stride != 0 or operands_vary)
        reductions += statement.op in REDUCTIONS
        if statement.op == "load":
            is_scattered = abs(stride) > 1 or operands_vary
            per_vector += 2 * lanes if is_scattered else _MEMORY_ACCESS * abs(stride)
        elif statement.op == "store":
            per_vector += 3 * lanes if abs(stride) > 1 else _MEMORY_ACCESS * abs(stride)
    cost = per_vector * -(-extent // lanes) / extent
    if axis >= kernel.parallel:
        cost += _HORIZONTAL_REDUCTION * reductions / math.prod(kernel.extents[kernel.parallel :])
    return cost


def _interchanged(kernel: Kernel, model: Kernel, axis: int, place: int) -> tuple[Kernel, Kernel]:
    moved = _with_axis_at(kernel, axis, place)
    return moved, moved if model is kernel else _with_axis_at(model, axis, place)


def _with_axis_at(kernel: Kernel, axis: int, place: int) -> Kernel:
    if axis == place:
        return kernel
    order = [other for other in range(len(kernel.extents)) if other != axis]
    order.insert(place, axis)

    def permuted(statement: Statement) -> Statement:
        if statement.at is None:
            return statement
        strides = tuple(statement.at.strides[old] for old in order)
        return statement._replace(at=Affine(statement.at.offset, strides))

    extents = tuple(kernel.extents[old] for old in order)
    return kernel._replace(extents=extents, body=tuple(map(permuted, kernel.body)))
