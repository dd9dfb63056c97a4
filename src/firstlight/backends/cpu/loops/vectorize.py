"""Chooses the axis that a kernel's vectors run along, their length, and the work for a thread.

There are no tail loops. Vectors are never longer than their axis, and the last one steps back to
end where the axis ends, so it overlaps the one before and nothing past a buffer is touched.

So code serves a range of extents. A kernel whose extents are symbolic gets a few forms, of which
the first suits the sizes at capture and the last serves any.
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
_FAR = 3  # stands for a symbolic stride in costs
_ANY_TURNS = 1 << 62
GIVEN = 1 << 62  # added to the place of a number that the code gets at run time


class Tiling(NamedTuple):
    """What the code for a kernel depends on, which is the same for many shapes.

    The code is given some numbers at run time: the extents, most of which are 0 here, and then
    strides. Along any axis but the vector axis, a stride above 1 says which number it is. Along
    the vector axis, and in the offset of an index, it says so with ``GIVEN`` added.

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
    numbers: Sequence[Size]
    items: Size  # rows or vectors, which threads share out
    threads: Size  # that the work is worth
    needs: Sequence[Size]  # the code serves while all of these are at least 0


class _Form(NamedTuple):
    """The extents that code is tuned for."""

    extents: Shape
    is_bounded: bool  # whether rows are taken to be not much longer than that
    unrolls: bool


def tile(kernel: Kernel, target: Target) -> list[Tiled]:
    """The forms of a kernel. A run takes the first that serves, and the last has no needs."""
    forms: dict[Tiling, Tiled] = {}
    for form in _forms(kernel, target):
        tiled = _tile(kernel, form, target)
        if not tiled.needs:
            return [*(x for x in forms.values() if x.tiling != tiled.tiling), tiled]
        forms.setdefault(tiled.tiling, tiled)
    raise AssertionError("the narrowest form serves any extents")


def _forms(kernel: Kernel, target: Target) -> Iterator[_Form]:
    def assuming(choose: Callable[[Sym], int]) -> Shape:
        return tuple([choose(n) if isinstance(n, Sym) else n for n in kernel.extents])

    typical = assuming(lambda n: max(n.hint, target.lanes))
    # Only rows of a known length can be kept from one pass to the next.
    may_keep = Sym in map(type, kernel.extents[kernel.parallel :]) and _has_passes(kernel)
    yield _Form(typical, may_keep, True)
    if may_keep:
        yield _Form(typical, False, False)
    yield _Form(assuming(lambda n: max(n.hint, 1)), False, False)
    yield _Form(assuming(lambda n: int(max(lower_bound(n), 1 + proves(n - 2)))), False, False)


def _has_passes(kernel: Kernel) -> bool:
    """Whether a row is visited again after a reduction."""
    follows: list[bool] = []
    for op, _, operands, at, *_ in kernel.body:
        is_after = any(follows[operand] for operand in operands)
        is_along_row = at is not None and any(s != 0 for s in at.strides[kernel.parallel :])
        if is_after and (is_along_row or op in REDUCTIONS):
            return True
        follows.append(is_after or op in REDUCTIONS)
    return False


def _tile(kernel: Kernel, form: _Form, target: Target) -> Tiled:
    """``model`` is the kernel with a number for each symbol, on which all choices are made."""
    arithmetic = sum(weight(statement.op) for statement in kernel.body)
    model = _modelled(kernel, form.extents)
    axes = range(len(kernel.extents))
    costs = [_cost(model, axis, target, arithmetic) for axis in axes]
    axis = min(reversed(axes), key=costs.__getitem__)
    extent = form.extents[axis]
    vector_axis = kernel.parallel - 1 if axis < kernel.parallel else axes[-1]
    kernel, model = _moved(kernel, model, axis, vector_axis)
    length = kernel.extents[vector_axis]

    lanes, strip = _fitting_lanes(extent, min(target.lanes, 8)), 0
    across = _strip_axis(model) if lanes > 2 else None
    if across is None:
        lanes = _lanes(model, extent, target, arithmetic, form.unrolls or length == extent)
    else:
        kernel, model = _moved(kernel, model, across, vector_axis - 1)
        strip = _STRIP_ROWS

    general, numbers = _generalized(kernel, vector_axis)
    is_ragged = exact_quotient(length, lanes) is None
    is_ragged |= vector_axis == 0 and not kernel.in_place
    most_turns = _most_turns(kernel, model if form.is_bounded else kernel, vector_axis, lanes)
    tiling = Tiling(general, vector_axis, lanes, is_ragged, len(numbers), most_turns, strip)

    steps = [tiling.step_along(axis) for axis in axes]
    spans = list(zip(kernel.extents, steps, strict=True))
    items = math.prod((n + step - 1) // step for n, step in spans[: kernel.parallel])
    elements = math.ceil(_WORK_FOR_A_THREAD / costs[axis])
    threads = (math.prod(kernel.extents) + elements - 1) // elements
    needs = [n - step for n, step in spans if step > 1]
    rows = zip(most_turns, spans[kernel.parallel :], strict=True)
    needs += [turns * step - n for turns, (n, step) in rows if turns != _ANY_TURNS]
    return Tiled(tiling, numbers, items, threads, [need for need in needs if not proves(need)])


def _modelled(kernel: Kernel, extents: Shape) -> Kernel:
    def plain(statement: Statement) -> Statement:
        if statement.at is None or Sym not in map(type, statement.at.strides):
            return statement
        strides = [_FAR if isinstance(stride, Sym) else stride for stride in statement.at.strides]
        return statement._replace(at=Affine(0, tuple(strides)))

    model = kernel._replace(extents=extents, body=tuple(map(plain, kernel.body)))
    return kernel if model == kernel else model


def _most_turns(kernel: Kernel, model: Kernel, vector_axis: int, lanes: int) -> tuple[int, ...]:
    """Round bounds, so that a row that grows from call to call seldom needs another kernel."""
    has_sums = any(op == "sum" and dtype is torch.float32 for op, dtype, *_ in kernel.body)
    if not (has_sums or kernel.in_place or _has_passes(kernel)):
        return (_ANY_TURNS,) * (len(kernel.extents) - kernel.parallel)  # nothing depends on them
    bounds = []
    fewest = MAX_FLOAT32_TERMS if len(kernel.extents) == kernel.parallel + 1 else 1
    for axis, extent in list(enumerate(model.extents))[kernel.parallel :]:
        if isinstance(extent, Sym):
            bounds.append(_ANY_TURNS)
            continue
        turns = -(-extent // lanes) if axis == vector_axis else extent
        is_exact = _is_short(kernel.extents[axis])
        bounds.append(turns if is_exact else max(1 << (turns - 1).bit_length(), fewest))
    return tuple(bounds)


def _is_short(extent: Size) -> bool:
    return not isinstance(extent, Sym) and extent <= _SHORT_AXIS


def _generalized(kernel: Kernel, vector_axis: int) -> tuple[Kernel, list[Size]]:
    numbers = [*kernel.extents, 0]  # the spare one keeps strides from place 1
    places: dict[tuple[int, Size], int] = {}

    def place(axis: int, number: Size) -> int:
        """An offset counts as a stride along the vector axis."""
        is_constant = not isinstance(number, Sym) if axis == vector_axis else number in (0, 1)
        if is_constant:
            return number
        if (axis, number) not in places:
            places[axis, number] = len(numbers) + GIVEN * (axis == vector_axis)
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
        return lanes  # such chains are short, and indices fill several registers as it is
    if kernel.parallel < len(kernel.extents):
        factors = [factor for factor, most in _UNROLLING if arithmetic <= most]
    else:
        has_math = any(statement.op in MATH_FUNCTIONS for statement in kernel.body)
        factors = [2] * (has_math and arithmetic in _INTERLEAVED_MATH)
    for longer in (lanes * factor for factor in factors if unrolls and widest == 4):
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


def _moved(kernel: Kernel, model: Kernel, axis: int, place: int) -> tuple[Kernel, Kernel]:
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
