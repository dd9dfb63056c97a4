"""Chooses the axis that a kernel's vectors run along, their length, and the work for a thread.

There are no tail loops. Vectors are never longer than their axis, and the last one steps back to
end where the axis ends, so it overlaps the one before and nothing past a buffer is touched.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from firstlight.codegen.target import Target
from firstlight.ir.loops import MATH_FUNCTIONS, REDUCTIONS, Affine, Kernel, Statement, weight

# In simple instructions: the least work that repays waking a thread.
_WORK_FOR_A_THREAD = 16_000
_MEMORY_ACCESS = 3
_COMBINING_LANES = 12
# Short bodies take several registers at a time, so that a reduction is not one long chain.
_UNROLLING = ((4, 32), (2, 96))
# So do bodies with a few long functions, whose chains then overlap.
_INTERLEAVED_MATH = range(20, 96)
MAX_FLOAT32_TERMS = 32  # a lane adds up this many, and carries their sum on in float64
_SHORT_AXIS = 8  # an inner axis no longer than this has its extent in the code
_STRIP_ROWS = 16  # a cache line of float32
_MAX_TURNED_LOADS = 4


class Tiling(NamedTuple):
    """What the code for a kernel depends on, which is the same for many shapes.

    The code is given some numbers at run time: the extents, most of which are 0 here, and then
    strides. Along any axis but the vector axis, a stride above 1 says which number it is.

    The vector axis is the last parallel axis, or the last axis of all.
    """

    kernel: Kernel
    vector_axis: int
    lanes: int
    is_ragged: bool  # whether the last vector overlaps the one before
    numbers: int
    most_turns: tuple[int, ...]  # of the loop along each inner axis
    strip: int  # if not 0, an item takes this many rows of the axis before the vector axis

    def step_along(self, axis: int) -> int:
        if axis == self.vector_axis:
            return self.lanes
        return self.strip if self.strip and axis == self.vector_axis - 1 else 1


class Tiled(NamedTuple):
    tiling: Tiling
    numbers: Sequence[int]
    items: int  # rows or vectors, which threads share out
    grain: int


def tile(kernel: Kernel, target: Target) -> Tiled:
    arithmetic = sum(weight(statement.op) for statement in kernel.body)
    axes = range(len(kernel.extents))
    costs = [_cost(kernel, axis, target, arithmetic) for axis in axes]
    axis = min(reversed(axes), key=costs.__getitem__)
    extent = kernel.extents[axis]
    vector_axis = kernel.parallel - 1 if axis < kernel.parallel else axes[-1]
    kernel = _moved(kernel, axis, vector_axis)

    lanes, strip = _fitting_lanes(extent, min(target.lanes, 8)), 0
    across = _strip_axis(kernel) if lanes > 2 else None
    if across is None:
        lanes = _lanes(kernel, extent, target, arithmetic)
    else:
        kernel, strip = _moved(kernel, across, vector_axis - 1), _STRIP_ROWS

    general, numbers = _generalized(kernel, vector_axis)
    is_ragged = extent % lanes != 0 or (vector_axis == 0 and not kernel.in_place)
    most_turns = _most_turns(kernel, vector_axis, lanes)
    tiling = Tiling(general, vector_axis, lanes, is_ragged, len(numbers), most_turns, strip)
    items = math.prod(-(-kernel.extents[a] // tiling.step_along(a)) for a in range(kernel.parallel))
    work = costs[axis] * math.prod(kernel.extents)
    return Tiled(tiling, numbers, items, math.ceil(_WORK_FOR_A_THREAD * items / work))


def _most_turns(kernel: Kernel, vector_axis: int, lanes: int) -> tuple[int, ...]:
    """Round bounds, so that a row that grows from call to call seldom needs another kernel."""
    bounds = []
    fewest = MAX_FLOAT32_TERMS if len(kernel.extents) == kernel.parallel + 1 else 1
    for axis, extent in list(enumerate(kernel.extents))[kernel.parallel :]:
        turns = -(-extent // lanes) if axis == vector_axis else extent
        bounds.append(
            turns if extent <= _SHORT_AXIS else max(1 << (turns - 1).bit_length(), fewest)
        )
    return tuple(bounds)


def _generalized(kernel: Kernel, vector_axis: int) -> tuple[Kernel, list[int]]:
    numbers = [*kernel.extents, 0]  # the spare one keeps strides from place 1
    places: dict[tuple[int, int], int] = {}

    def place(axis: int, stride: int) -> int:
        if axis == vector_axis or stride in (0, 1):
            return stride
        if (axis, stride) not in places:
            places[axis, stride] = len(numbers)
            numbers.append(stride)
        return places[axis, stride]

    body = [
        s._replace(at=Affine(s.at.offset, tuple(itertools.starmap(place, enumerate(s.at.strides)))))
        if s.at
        else s
        for s in kernel.body
    ]
    inner = [n if n <= _SHORT_AXIS else 0 for n in kernel.extents[kernel.parallel :]]
    extents = (*[0] * kernel.parallel, *inner)
    return kernel._replace(extents=extents, body=tuple(body)), numbers


def _lanes(kernel: Kernel, extent: int, target: Target, arithmetic: int) -> int:
    widest = min(max(statement.dtype.itemsize for statement in kernel.body), 4)
    lanes = _fitting_lanes(extent, target.vector_bytes // widest)
    if kernel.parallel < len(kernel.extents):
        factors = [factor for factor, most in _UNROLLING if arithmetic <= most]
    else:
        has_math = any(statement.op in MATH_FUNCTIONS for statement in kernel.body)
        factors = [2] * (has_math and arithmetic in _INTERLEAVED_MATH)
    for longer in (lanes * factor for factor in factors if widest == 4):
        if extent % longer == 0 or extent >= 4 * longer:
            return longer
    return lanes


def turned_loads(kernel: Kernel, across: int, along: int) -> list[int]:
    """The loads whose elements are far apart along one axis, and neighbours across another."""
    return [
        number
        for number, (op, dtype, operands, at, *_) in enumerate(kernel.body)
        if op == "load" and at and not operands and dtype is not torch.bool
        if at.strides[across] == 1 and at.strides[along] > 2
    ]


def _strip_axis(kernel: Kernel) -> int | None:
    """An axis across which loads can be read in squares and turned, rather than gathered."""
    last = len(kernel.extents) - 1
    if kernel.parallel <= last or kernel.in_place:
        return None  # the last strip overlaps the one before
    for axis in range(last):
        loads = turned_loads(kernel, axis, last) if kernel.extents[axis] >= _STRIP_ROWS else []
        if 0 < len(loads) <= _MAX_TURNED_LOADS:
            return axis
    return None


def _fitting_lanes(extent: int, most: int) -> int:
    return min(most, 1 << (extent.bit_length() - 1))


def _cost(kernel: Kernel, axis: int, target: Target, arithmetic: int) -> float:
    """The instructions for one element, with vectors along this axis."""
    extent = kernel.extents[axis]
    lanes = _fitting_lanes(extent, target.lanes)
    for_a_vector: float = arithmetic
    reductions = 0
    varying: list[bool] = []
    for statement in kernel.body:
        stride = statement.at.strides[axis] if statement.at else 0
        operands_vary = any(varying[operand] for operand in statement.operands)
        varying.append(stride != 0 or operands_vary)
        reductions += statement.op in REDUCTIONS
        if statement.op == "load":
            is_scattered = abs(stride) > 1 or operands_vary
            for_a_vector += 2 * lanes if is_scattered else _MEMORY_ACCESS * abs(stride)
        elif statement.op == "store":
            for_a_vector += 3 * lanes if abs(stride) > 1 else _MEMORY_ACCESS * abs(stride)
    cost = for_a_vector * -(-extent // lanes) / extent
    if axis >= kernel.parallel:
        cost += _COMBINING_LANES * reductions / math.prod(kernel.extents[kernel.parallel :])
    return cost


def _moved(kernel: Kernel, axis: int, place: int) -> Kernel:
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
