"""Emits the loop nest of a kernel: ``void kernel(i64 begin, i64 end, ptr args)``.

``args`` holds the plan's integer arguments, then the pointers. A row is the iteration space of the
inner axes, and each level of dependent reductions takes one pass over it. Each statement is
hoisted to the outermost loop that its operands allow.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from firstlight.backends.cpu.llvm.builder import (
    KERNEL_PARAMETERS,
    Integer,
    Module,
    Scalar,
    advanced,
)
from firstlight.backends.cpu.llvm.vectors import BOOL, F32, F64, I64, Vectors
from firstlight.backends.cpu.loops.body import Analysis, Scope
from firstlight.backends.cpu.loops.vectorize import MAX_FLOAT32_TERMS, VectorPlan, transposed_loads
from firstlight.ir.loops import REDUCTIONS, weight

# A value that costs this many instructions is cached for later passes instead of recomputed.
_WORTH_CACHING = 6
_MAX_CACHED_BYTES = 1 << 17


def write_kernel(module: Module, name: str, plan: VectorPlan) -> None:
    _Writer(module, name, plan).write()


def _identity(op: str, dtype: torch.dtype) -> float:
    if op in ("sum", "prod"):
        return op == "prod"
    if dtype.is_floating_point:
        return -math.inf if op == "amax" else math.inf
    if dtype is BOOL:
        return op == "amin"
    return torch.iinfo(dtype).min if op == "amax" else torch.iinfo(dtype).max


class _Accumulator(NamedTuple):
    number: int
    dtype: torch.dtype
    name: str


class _Writer:
    def __init__(self, module: Module, name: str, plan: VectorPlan) -> None:
        self._name = name
        self._plan = plan
        self._kernel = kernel = plan.kernel
        self._analysis = Analysis(plan)
        self._function = module.define(name, KERNEL_PARAMETERS)
        self._vectors = Vectors(self._function, plan.lanes)
        self._inner_axes = range(kernel.parallel, len(kernel.extents))
        self._max_trips = math.prod(plan.trip_bounds)
        self._cached: dict[int, str] = {}
        self._cached_bytes = 0

        self._hoisted: list[int] = []
        self._row: list[int] = []
        self._row_stores: list[int] = []
        self._passes: dict[int, list[int]] = {}  # Each pass has reductions and stores.
        self._last_stage = max(self._analysis.stage)
        for number, statement in enumerate(kernel.body):
            stage = self._analysis.stage[number]
            if statement.op in REDUCTIONS:
                self._passes.setdefault(stage - 1, []).append(number)
            elif statement.op == "store" and self._is_inner(number):
                stage = self._last_stage if kernel.in_place else stage
                self._passes.setdefault(stage, []).append(number)
            elif statement.op == "store":
                self._row_stores.append(number)
            elif statement.op != "const" and not self._is_inner(number):
                varies_along = self._analysis.axes[number].bit_length()
                is_invariant = varies_along < kernel.parallel - bool(plan.strip)
                (self._hoisted if is_invariant else self._row).append(number)

    def write(self) -> None:
        scope = Scope(self._analysis, self._vectors, self._name)
        with self._parallel_loops(scope) as row:
            for stage in range(self._last_stage + 1):
                ready = [n for n in self._row if self._analysis.stage[n] == stage]
                row.compute([n for n in ready if n not in row.values])
                if stage in self._passes:
                    self._pass(row, stage)
            row.store(self._row_stores)
        if scope.slots:
            self._function.reserve("%slots", len(scope.slots) * scope.slot_bytes)

    def _is_inner(self, number: int) -> bool:
        return self._analysis.axes[number] >> self._kernel.parallel != 0

    def _extent(self, axis: int) -> Integer:
        known = self._kernel.extents[axis]
        return Integer(self._function, str(known or self._function.entry_argument("i64", axis)))

    def _trip_count(self, axis: int) -> Integer:
        known, step = self._kernel.extents[axis], self._plan.step_along(axis)
        if known:
            return Integer(self._function, str(-(-known // step)))
        return self._extent(axis).ceil_div(step) if step > 1 else self._extent(axis)

    def _entered(self, scope: Scope, axis: int, iteration: str) -> Scope:
        function, v, plan = self._function, self._vectors, self._plan
        if axis != plan.vector_axis:
            return scope.inside({axis: iteration})
        start = function.integer("mul", iteration, plan.lanes)
        if not plan.has_overlap:
            return scope.inside({axis: start})
        extent = self._extent(axis)
        position = function.smin(start, function.integer("sub", extent, plan.lanes))
        covered = v.splat("i64", function.integer("sub", start, position))
        narrow = [v.cast(x, I64, torch.int32) for x in (v.step_vector(1), covered)]
        return scope.inside({axis: position}, v.apply("ge", torch.int32, *narrow))

    @contextlib.contextmanager
    def _parallel_loops(self, scope: Scope) -> Iterator[Scope]:
        function, last = self._function, self._kernel.parallel - 1
        if last == 0:
            scope.compute(self._hoisted)
            with function.loop("%begin", "%end") as loop:
                yield self._entered(scope, 0, loop.index.name)
            return
        *counts, trips = map(self._trip_count, range(last + 1))
        begin, end = Integer(function, "%begin"), Integer(function, "%end")
        first = begin // trips
        starts = [first]
        for count in reversed(counts[1:]):
            starts[:1] = starts[0] // count, starts[0] % count
        with function.loop(first, end.ceil_div(trips), [("i64", str(x)) for x in starts]) as outer:
            hoisted = scope.inside(dict(enumerate(outer.carried)))
            hoisted.compute(self._hoisted)
            outer.carried = advanced([Integer(function, x) for x in outer.carried], counts)
            done = outer.index * trips
            with function.loop(begin - begin.at_most(done), (end - done).at_most(trips)) as loop:
                vector = self._entered(hoisted, last, loop.index.name)
                if self._plan.strip:
                    with self._strip(vector) as row:
                        yield row
                else:
                    yield vector

    @contextlib.contextmanager
    def _strip(self, scope: Scope) -> Iterator[Scope]:
        """Loop over the rows of a strip, after transposing the loads that would be gathers."""
        function, v, height = self._function, self._vectors, self._plan.strip
        axis = self._plan.vector_axis - 1
        top = Integer(function, scope.positions[axis]) * height
        top = top.at_most(self._extent(axis) - height)
        buffers = []
        for number in transposed_loads(self._kernel, axis, axis + 1):
            dtype = self._kernel.body[number].dtype
            size = v.lanes * dtype.itemsize
            buffer = function.scratch(height * size)
            buffers.append((number, dtype, size, buffer))
            with function.loop(0, height // v.lanes) as squares:
                first = squares.index * v.lanes
                rows = scope.inside({axis: str(top + first)}).load_transposed(number)
                for i, row in enumerate(rows):
                    v.store(dtype, row, buffer + (first + i) * size)
        with function.loop(0, height) as loop:
            inside = scope.inside({axis: str(top + loop.index)})
            for number, dtype, size, buffer in buffers:
                inside.values[number] = v.load(dtype, buffer + loop.index * size)
            yield inside

    def _pass(self, row: Scope, stage: int) -> None:
        body, v = self._kernel.body, self._vectors
        reductions = [number for number in self._passes[stage] if body[number].op != "store"]
        is_long = self._max_trips > MAX_FLOAT32_TERMS
        widened = [is_long and body[n].op == "sum" and body[n].dtype is F32 for n in reductions]
        totals = [
            self._initial(number, F64 if is_wide else body[number].dtype)
            for number, is_wide in zip(reductions, widened, strict=True)
        ]
        totals = self._inner_loops(row, stage, self._inner_axes[0], "0", totals)
        for number, dtype, total in totals:
            if self._plan.vector_axis in self._inner_axes:
                total = v.reduce(REDUCTIONS[body[number].op], dtype, total)
            row.values[number] = v.cast(total, dtype, body[number].dtype)

    def _initial(self, number: int, dtype: torch.dtype) -> _Accumulator:
        identity = _identity(self._kernel.body[number].op, dtype)
        return _Accumulator(number, dtype, self._vectors.constant(dtype, identity))

    def _inner_loops(
        self,
        scope: Scope,
        stage: int,
        axis: int,
        iteration: str,
        totals: list[_Accumulator],
        span: tuple[Scalar, Scalar] | None = None,
    ) -> list[_Accumulator]:
        """Emit a pass from ``axis`` inwards. ``span`` limits the iterations of that axis."""
        function, body = self._function, self._kernel.body
        if axis not in self._inner_axes:
            roots = self._passes[stage]
            self._compute_for(roots, scope, iteration, stage)
            scope.store([number for number in roots if body[number].op == "store"])
            return [self._combined(total, self._term(scope, total.number)) for total in totals]

        count = self._trip_count(axis)
        inside = math.prod(self._plan.trip_bounds[axis + 1 - self._kernel.parallel :])
        is_wide = any(total.dtype is not body[total.number].dtype for total in totals)
        # One float32 partial sum may cover this many iterations of this axis.
        chunk = MAX_FLOAT32_TERMS // inside if is_wide else 0
        carried = [(self._vectors.types[total.dtype], total.name) for total in totals]
        span = span or (0, count.ceil_div(chunk) if chunk else count)
        with function.loop(*span, carried) as loop:
            totals = [x._replace(name=name) for x, name in zip(totals, loop.carried, strict=True)]
            if chunk:
                first = loop.index * chunk
                fresh = [self._initial(x.number, body[x.number].dtype) for x in totals]
                bounds = (first, (first + chunk).at_most(count))
                sums = self._inner_loops(scope, stage, axis, iteration, fresh, bounds)
                totals = [self._combined(x, y.name) for x, y in zip(totals, sums, strict=True)]
            else:
                iteration = str(Integer(function, iteration) * count + loop.index)
                scope = self._entered(scope, axis, loop.index.name)
                totals = self._inner_loops(scope, stage, axis + 1, iteration, totals)
            loop.carried = [total.name for total in totals]
        return totals

    def _term(self, scope: Scope, number: int) -> str:
        statement = self._kernel.body[number]
        term = scope.get(statement.operands[0])
        if scope.mask and self._plan.vector_axis in self._inner_axes:
            identity = self._initial(number, statement.dtype).name
            return self._vectors.select(statement.dtype, scope.mask, term, identity)
        return term

    def _combined(self, total: _Accumulator, term: str) -> _Accumulator:
        v, statement = self._vectors, self._kernel.body[total.number]
        term = v.cast(term, statement.dtype, total.dtype)
        return total._replace(name=v.apply(REDUCTIONS[statement.op], total.dtype, total.name, term))

    def _needed(self, roots: list[int]) -> set[int]:
        """Return the inner statements that the roots depend on, stopping at cached ones."""
        needed: set[int] = set()
        stack = list(roots)
        while stack:
            for operand in self._kernel.body[stack.pop()].operands:
                if operand not in needed and self._is_inner(operand):
                    needed.add(operand)
                    if operand not in self._cached:
                        stack.append(operand)
        return needed

    def _compute_for(self, roots: list[int], scope: Scope, iteration: str, stage: int) -> None:
        """Compute the operands of the roots, and cache the costly ones that later passes use."""
        function, body = self._function, self._kernel.body
        needed = self._needed(roots)
        for number in sorted(needed & self._cached.keys()):
            type = self._vectors.types[body[number].dtype]
            address = function.gep(type, self._cached[number], iteration)
            scope.values[number] = function.load(type, address)
        computed = sorted(needed - self._cached.keys())
        scope.compute(computed)

        later = self._needed([n for s, others in self._passes.items() if s > stage for n in others])
        costs: dict[int, int] = {}
        for number in computed:
            cost = weight(body[number].op) + sum(costs.get(x, 0) for x in body[number].operands)
            costs[number] = min(cost, _WORTH_CACHING)
        for number in sorted(n for n in later if costs.get(n) == _WORTH_CACHING):
            users = self._analysis.users[number]
            size = self._max_trips * self._plan.lanes * body[number].dtype.itemsize
            is_frontier = any(r not in needed and r not in roots for r in users)
            if is_frontier and self._cached_bytes + size <= _MAX_CACHED_BYTES:
                type = self._vectors.types[body[number].dtype]
                row = self._cached[number] = function.scratch_pointer(size)
                address = function.gep(type, row, iteration)
                function.store(type, scope.get(number), address)
                self._cached_bytes += size
