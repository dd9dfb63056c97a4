"""Writes the loops of a kernel: ``void kernel(i64 begin, i64 end, ptr args)``.

It does the items from ``begin`` to ``end``, which is how torch's thread pool calls it. ``args``
holds the tiling's numbers, then the pointers. Each statement is placed in the outermost loop that
it can be in. Reductions take a pass over the row for each round of them.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from firstlight.backends.cpu.llvm.builder import KERNEL_PARAMETERS, Integer, Module, Scalar
from firstlight.backends.cpu.llvm.vectors import BOOL, F32, F64, I64, Vectors
from firstlight.backends.cpu.loops.body import Facts, Scope
from firstlight.backends.cpu.loops.vectorize import MAX_FLOAT32_TERMS, Tiling, turned_loads
from firstlight.ir.loops import REDUCTIONS, weight

_MAX_KEPT_BYTES = 1 << 17  # of a row's values, kept from one pass to the next
_WORTH_KEEPING = 6  # in simple instructions


def write_kernel(module: Module, name: str, tiling: Tiling) -> None:
    _Writer(module, name, tiling).write()


def _identity(op: str, dtype: torch.dtype) -> float:
    if op in ("sum", "prod"):
        return op == "prod"
    if dtype.is_floating_point:
        return -math.inf if op == "amax" else math.inf
    if dtype is BOOL:
        return op == "amin"
    return torch.iinfo(dtype).min if op == "amax" else torch.iinfo(dtype).max


def _advanced(positions: list[Integer], counts: list[Integer]) -> list[str]:
    """The positions of the next line. They carry like digits, which is quicker than dividing."""
    function = positions[0].function
    carry: Integer | int = 1
    following = []
    for position, count in zip(positions[:0:-1], counts[:0:-1], strict=True):
        moved = position + carry
        wraps = moved >= count
        following.append(function.choose(wraps, 0, moved))
        carry = function.choose(wraps, 1, 0)
    return [str(x) for x in (positions[0] + carry, *reversed(following))]


class _Total(NamedTuple):
    """What a reduction has combined so far."""

    number: int
    dtype: torch.dtype
    name: str


class _Writer:
    def __init__(self, module: Module, name: str, tiling: Tiling) -> None:
        self._name = name
        self._tiling = tiling
        self._kernel = kernel = tiling.kernel
        self._facts = Facts(tiling)
        self._function = module.define(name, KERNEL_PARAMETERS)
        self._vectors = Vectors(self._function, tiling.lanes)
        self._inner_axes = range(kernel.parallel, len(kernel.extents))
        self._turns = math.prod(tiling.most_turns)  # of one pass, at most
        self._kept: dict[int, str] = {}
        self._kept_bytes = 0

        self._outer: list[int] = []
        self._row: list[int] = []
        self._row_stores: list[int] = []
        self._passes: dict[int, list[int]] = {}  # the reductions and stores of each
        self._last_stage = max(self._facts.stage)
        for number, statement in enumerate(kernel.body):
            stage = self._facts.stage[number]
            if statement.op in REDUCTIONS:
                self._passes.setdefault(stage - 1, []).append(number)
            elif statement.op == "store" and self._is_inner(number):
                stage = self._last_stage if kernel.in_place else stage
                self._passes.setdefault(stage, []).append(number)
            elif statement.op == "store":
                self._row_stores.append(number)
            elif statement.op != "const" and not self._is_inner(number):
                varies_along = self._facts.axes[number].bit_length()
                is_invariant = varies_along < kernel.parallel - bool(tiling.strip)
                (self._outer if is_invariant else self._row).append(number)

    def write(self) -> None:
        function = self._function
        scope = Scope(self._facts, self._vectors, self._name)
        with self._parallel_loops(scope) as row:
            for stage in range(self._last_stage + 1):
                row.compute(
                    [n for n in self._row if self._facts.stage[n] == stage and n not in row.values]
                )
                if stage in self._passes:
                    self._pass(row, stage)
            row.store(self._row_stores)
        function.do("ret void")
        if scope.slots:
            function.reserve("%slots", len(scope.slots) * scope.slot_bytes)

    def _is_inner(self, number: int) -> bool:
        return self._facts.axes[number] >> self._kernel.parallel != 0

    def _extent(self, axis: int) -> Integer:
        known = self._kernel.extents[axis]
        return Integer(self._function, str(known or self._function.early_argument("i64", axis)))

    def _turns_along(self, axis: int) -> Integer:
        known, step = self._kernel.extents[axis], self._tiling.step_along(axis)
        if known:
            return Integer(self._function, str(-(-known // step)))
        return self._extent(axis).over(step) if step > 1 else self._extent(axis)

    def _entered(self, scope: Scope, axis: int, turn: str) -> Scope:
        """The scope of one turn of the loop along an axis."""
        function, v, tiling = self._function, self._vectors, self._tiling
        if axis != tiling.vector_axis:
            return scope.inside({axis: turn})
        start = function.integer("mul", turn, tiling.lanes)
        if not tiling.is_ragged:
            return scope.inside({axis: start})
        extent = self._extent(axis)
        position = function.least(start, function.integer("sub", extent, tiling.lanes))
        covered = v.splat("i64", function.integer("sub", start, position))
        narrow = [v.cast(x, I64, torch.int32) for x in (v.steps(1), covered)]
        return scope.inside({axis: position}, v.apply("ge", torch.int32, *narrow))

    @contextlib.contextmanager
    def _parallel_loops(self, scope: Scope) -> Iterator[Scope]:
        function, last = self._function, self._kernel.parallel - 1
        if last == 0:
            scope.compute(self._outer)
            with function.loop("%begin", "%end") as loop:
                yield self._entered(scope, 0, loop.position)
            return
        *counts, turns = map(self._turns_along, range(last + 1))
        begin, end = Integer(function, "%begin"), Integer(function, "%end")
        first_line = begin // turns
        starts = [first_line]
        for count in reversed(counts[1:]):
            starts[:1] = starts[0] // count, starts[0] % count
        with function.loop(first_line, end.over(turns), [("i64", str(x)) for x in starts]) as lines:
            line = scope.inside(dict(enumerate(lines.carried)))
            line.compute(self._outer)
            lines.carried = _advanced([Integer(function, x) for x in lines.carried], counts)
            done = lines.index * turns
            with function.loop(begin - begin.at_most(done), (end - done).at_most(turns)) as loop:
                vector = self._entered(line, last, loop.position)
                with (
                    self._strip(vector)
                    if self._tiling.strip
                    else contextlib.nullcontext(vector) as row
                ):
                    yield row

    @contextlib.contextmanager
    def _strip(self, scope: Scope) -> Iterator[Scope]:
        """A loop over some neighbouring rows. Loads that run across them are turned beforehand."""
        function, v, height = self._function, self._vectors, self._tiling.strip
        axis = self._tiling.vector_axis - 1
        top = (Integer(function, scope.positions[axis]) * height).at_most(
            self._extent(axis) - height
        )
        tiles = {}
        for number in turned_loads(self._kernel, axis, axis + 1):
            dtype = self._kernel.body[number].dtype
            tiles[number] = function.scratch(height * v.lanes * dtype.itemsize)
            with function.loop(0, height // v.lanes) as squares:
                first = squares.index * v.lanes
                rows = scope.inside({axis: str(top + first)}).load_square(number)
                for i, row in enumerate(rows):
                    v.store(dtype, row, tiles[number] + (first + i) * (v.lanes * dtype.itemsize))
        with function.loop(0, height) as loop:
            inside = scope.inside({axis: str(top + loop.index)})
            for number, tile in tiles.items():
                dtype = self._kernel.body[number].dtype
                inside.values[number] = v.load(
                    dtype, tile + loop.index * (v.lanes * dtype.itemsize)
                )
            yield inside

    def _pass(self, row: Scope, stage: int) -> None:
        body, v = self._kernel.body, self._vectors
        reductions = [number for number in self._passes[stage] if body[number].op != "store"]
        is_long = self._turns > MAX_FLOAT32_TERMS
        widened = [is_long and body[n].op == "sum" and body[n].dtype is F32 for n in reductions]
        totals = [
            self._nothing(number, F64 if is_wide else body[number].dtype)
            for number, is_wide in zip(reductions, widened, strict=True)
        ]
        totals = self._inner_loops(row, stage, self._inner_axes[0], "0", totals)
        for number, dtype, total in totals:
            if self._tiling.vector_axis in self._inner_axes:
                total = v.total(REDUCTIONS[body[number].op], dtype, total)
            row.values[number] = v.cast(total, dtype, body[number].dtype)

    def _nothing(self, number: int, dtype: torch.dtype) -> _Total:
        identity = _identity(self._kernel.body[number].op, dtype)
        return _Total(number, dtype, self._vectors.constant(dtype, identity))

    def _inner_loops(
        self,
        scope: Scope,
        stage: int,
        axis: int,
        turn: str,
        totals: list[_Total],
        span: tuple[Scalar, Scalar] | None = None,
    ) -> list[_Total]:
        """The loops of a pass from ``axis`` inwards. ``span`` is a part of that axis's turns."""
        function, body = self._function, self._kernel.body
        if axis not in self._inner_axes:
            roots = self._passes[stage]
            self._compute_for(roots, scope, turn, stage)
            scope.store([number for number in roots if body[number].op == "store"])
            return [self._combined(total, self._term(scope, total.number)) for total in totals]

        count = self._turns_along(axis)
        inside = math.prod(self._tiling.most_turns[axis + 1 - self._kernel.parallel :])
        is_wide = any(total.dtype is not body[total.number].dtype for total in totals)
        # The turns of this axis that one float32 sum may take.
        part = MAX_FLOAT32_TERMS // inside if is_wide else 0
        carried = [(self._vectors.types[total.dtype], total.name) for total in totals]
        with function.loop(*span or (0, count.over(part) if part else count), carried) as loop:
            totals = [x._replace(name=name) for x, name in zip(totals, loop.carried, strict=True)]
            if part:
                first = loop.index * part
                fresh = [self._nothing(x.number, body[x.number].dtype) for x in totals]
                bounds = (first, (first + part).at_most(count))
                parts = self._inner_loops(scope, stage, axis, turn, fresh, bounds)
                totals = [self._combined(x, y.name) for x, y in zip(totals, parts, strict=True)]
            else:
                turn = str(Integer(function, turn) * count + loop.index)
                scope = self._entered(scope, axis, loop.position)
                totals = self._inner_loops(scope, stage, axis + 1, turn, totals)
            loop.carried = [total.name for total in totals]
        return totals

    def _term(self, scope: Scope, number: int) -> str:
        statement = self._kernel.body[number]
        term = scope.get(statement.operands[0])
        if scope.mask and self._tiling.vector_axis in self._inner_axes:
            nothing = self._nothing(number, statement.dtype).name
            return self._vectors.select(statement.dtype, scope.mask, term, nothing)
        return term

    def _combined(self, total: _Total, term: str) -> _Total:
        v, statement = self._vectors, self._kernel.body[total.number]
        term = v.cast(term, statement.dtype, total.dtype)
        return total._replace(name=v.apply(REDUCTIONS[statement.op], total.dtype, total.name, term))

    def _needed(self, roots: list[int]) -> set[int]:
        """The inner statements that these read, up to those that an earlier pass kept."""
        needed: set[int] = set()
        stack = list(roots)
        while stack:
            for operand in self._kernel.body[stack.pop()].operands:
                if operand not in needed and self._is_inner(operand):
                    needed.add(operand)
                    if operand not in self._kept:
                        stack.append(operand)
        return needed

    def _compute_for(self, roots: list[int], scope: Scope, turn: str, stage: int) -> None:
        function, body = self._function, self._kernel.body
        needed = self._needed(roots)
        for number in sorted(needed & self._kept.keys()):
            type = self._vectors.types[body[number].dtype]
            address = function.element(type, self._kept[number], turn)
            scope.values[number] = function.value(f"load {type}, ptr {address}, align 1")
        computed = sorted(needed - self._kept.keys())
        scope.compute(computed)

        later = self._needed([n for s, others in self._passes.items() if s > stage for n in others])
        costs: dict[int, int] = {}
        for number in computed:
            cost = weight(body[number].op) + sum(costs.get(x, 0) for x in body[number].operands)
            costs[number] = min(cost, _WORTH_KEEPING)
        for number in sorted(n for n in later if costs.get(n) == _WORTH_KEEPING):
            readers = self._facts.readers[number]
            size = self._turns * self._tiling.lanes * body[number].dtype.itemsize
            is_frontier = any(r not in needed and r not in roots for r in readers)
            if is_frontier and self._kept_bytes + size <= _MAX_KEPT_BYTES:
                self._keep(scope, number, turn, size)
                self._kept_bytes += size

    def _keep(self, scope: Scope, number: int, turn: str, size: int) -> None:
        function, type = self._function, self._vectors.types[self._kernel.body[number].dtype]
        row = self._kept[number] = function.scratch_pointer(size)
        address = function.element(type, row, turn)
        function.do(f"store {type} {scope.get(number)}, ptr {address}, align 1")
