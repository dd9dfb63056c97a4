"""Emits a kernel's statements at one point in its loop nest.

LLVM's compile time grows faster than a function's length, so a long sequence of statements is
outlined into functions that pass values through scratch memory.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from firstlight.backends.cpu.llvm.builder import Function, Integer
from firstlight.backends.cpu.llvm.math import math_function
from firstlight.backends.cpu.llvm.memory import Access, stored_type
from firstlight.backends.cpu.llvm.vectors import ELEMENT_TYPES, I64, Vectors
from firstlight.backends.cpu.loops.vectorize import RUNTIME, VectorPlan
from firstlight.ir.loops import MATH_FUNCTIONS, REDUCTIONS, Statement

_MAX_STATEMENTS = 200
_MAX_INLINED_MATH = 6


class Analysis:
    """The dependences and the users of each statement of a kernel."""

    def __init__(self, plan: VectorPlan) -> None:
        kernel = plan.kernel
        self.plan = plan
        self.body, self.vector_axis = kernel.body, plan.vector_axis
        self.axes: list[int] = []  # A bit is set for each axis along which the statement varies.
        self.stage: list[int] = []  # This many passes over the row must finish before it can run.
        self.users: list[list[int]] = [[] for _ in kernel.body]
        for number, statement in enumerate(kernel.body):
            axes = stage = 0
            if statement.at is not None:
                axes = sum(1 << axis for axis, step in enumerate(statement.at.strides) if step)
            for operand in statement.operands:
                axes |= self.axes[operand]
                stage = max(stage, self.stage[operand])
                self.users[operand].append(number)
            if statement.op in REDUCTIONS:
                axes, stage = (1 << kernel.parallel) - 1, stage + 1
            self.axes.append(axes)
            self.stage.append(stage)
        self.inlines_math = sum(s.op in MATH_FUNCTIONS for s in kernel.body) <= _MAX_INLINED_MATH


@dataclass
class Scope:
    """The values that are available at one point in a function. An inner scope starts as a copy."""

    analysis: Analysis
    vectors: Vectors
    name: str
    slots: dict[int, int] = field(default_factory=dict)  # These hold values that cross functions.
    positions: dict[int, str] = field(default_factory=dict)
    values: dict[int, str] = field(default_factory=dict)
    offsets: dict[tuple[int, ...], str] = field(default_factory=dict)
    mask: str | None = None  # This selects the lanes that the previous vector did not cover.

    @property
    def function(self) -> Function:
        return self.vectors.function

    def inside(self, positions: dict[int, str], mask: str | None = None) -> Scope:
        return dataclasses.replace(
            self,
            positions=self.positions | positions,
            values=dict(self.values),
            offsets=dict(self.offsets),
            mask=mask or self.mask,
        )

    def get(self, number: int) -> str:
        name = self.values.get(number)
        if name is None:
            statement = self.analysis.body[number]
            if statement.op == "const":
                literal = statement.literal
                literal_value = float.fromhex(literal) if isinstance(literal, str) else literal
                name = self.vectors.constant(statement.dtype, literal_value)
            else:
                type = self.vectors.types[statement.dtype]
                name = self.function.load(type, self._slot(number), align=8)
            self.values[number] = name
        return name

    def compute(self, numbers: Sequence[int]) -> None:
        if len(numbers) <= _MAX_STATEMENTS:
            for number in numbers:
                self.values[number] = self._value(self.analysis.body[number])
            return
        count, parts = len(numbers), -(-len(numbers) // _MAX_STATEMENTS)
        for part in range(parts):
            self._outline(numbers[part * count // parts : (part + 1) * count // parts])

    def store(self, numbers: Sequence[int]) -> None:
        mask = self.mask if self.analysis.plan.kernel.in_place else None
        stores = [self.analysis.body[number] for number in numbers]
        for store in (store for store in stores if len(store.operands) > 1):
            value, chosen = map(self.get, store.operands)
            self._access(store).store_where(value, chosen)
        for run in self._adjacent([x for x in stores if len(x.operands) == 1], mask is None):
            values = [self.get(statement.operands[0]) for statement in run]
            access = self._access(run[0])
            if len(run) > 1:
                access.store_interleaved(values)
            else:
                access.store(values[0], mask)

    def load_transposed(self, number: int) -> list[str]:
        return self._access(self.analysis.body[number]).load_transposed()

    def _adjacent(self, stores: list[Statement], may_join: bool) -> Iterator[list[Statement]]:
        """Group strided stores to adjacent elements, so that they can be interleaved."""
        run: list[Statement] = []
        for store in sorted(stores, key=lambda store: (store.pointer, store.at)):
            assert store.at is not None
            is_strided = store.at.strides[self.analysis.vector_axis] > 1
            before = (store.pointer, (store.at.offset - 1, store.at.strides))
            if run and not (may_join and is_strided and (run[-1].pointer, run[-1].at) == before):
                yield run
                run = []
            run.append(store)
        if run:
            yield run

    def _outline(self, numbers: Sequence[int]) -> None:
        body, members = self.analysis.body, set(numbers)
        for operand in {operand for number in numbers for operand in body[number].operands}:
            if operand in self.values and operand not in members and body[operand].op != "const":
                self._spill(operand)
        module = self.function.module
        name = f"{self.name}.{len(module.functions)}"
        positions = {axis: f"%i{axis}" for axis in self.positions}
        parameters = ["ptr %args", "ptr %slots", *[f"i64 {x}" for x in positions.values()]]
        function = module.define(name, ", ".join(parameters))
        vectors = Vectors(function, self.vectors.lanes)
        part = Scope(self.analysis, vectors, name, self.slots, positions=positions)
        for number in numbers:
            part.values[number] = part._value(body[number])
            if not members.issuperset(self.analysis.users[number]):
                part._spill(number)
        arguments = [("i64", position) for position in self.positions.values()]
        self.function.call(name, "void", ("ptr", "%args"), ("ptr", "%slots"), *arguments)

    def _spill(self, number: int) -> None:
        type = self.vectors.types[self.analysis.body[number].dtype]
        self.slots.setdefault(number, len(self.slots))
        self.function.store(type, self.values[number], self._slot(number), align=8)

    def _slot(self, number: int) -> str:
        return self.function.gep("i8", "%slots", self.slots[number] * self.slot_bytes)

    @property
    def slot_bytes(self) -> int:
        return 8 * self.vectors.lanes

    def _value(self, statement: Statement) -> str:
        v, op, dtype = self.vectors, statement.op, statement.dtype
        operands = [self.get(operand) for operand in statement.operands]
        if op == "load":
            return self._load(statement, operands)
        if op == "index":
            assert statement.at is not None
            start = self._number(statement.at.offset)
            first = self.function.integer("add", self._offset(statement), start)
            steps = v.step_vector(self._number(statement.at.strides[self.analysis.vector_axis]))
            return v.apply("add", I64, v.splat("i64", first), steps)
        if op == "where":
            return v.select(dtype, *operands)
        if op in MATH_FUNCTIONS:
            return math_function(v, op, dtype, operands, self.analysis.inlines_math)
        source = self.analysis.body[statement.operands[0]].dtype
        if op == "cast":
            return v.cast(operands[0], source, dtype)
        return v.apply(op, source, *operands)

    def _load(self, statement: Statement, shifts: list[str]) -> str:
        if not shifts:
            return self._access(statement).load()
        if self.analysis.axes[statement.operands[0]] >> self.analysis.vector_axis & 1:
            return self._access(statement).load(shifts[0])
        return self._access(statement, self.vectors.extract(I64, shifts[0])).load()

    def _access(self, statement: Statement, shift: str | int = 0) -> Access:
        assert statement.at is not None
        function, element = self.function, ELEMENT_TYPES[stored_type(statement.dtype)]
        address = function.entry_argument("ptr", self.analysis.plan.numbers + statement.pointer)
        for offset in (shift, self._offset(statement), statement.at.offset):
            address = function.gep(element, address, offset)
        stride = self._number(statement.at.strides[self.analysis.vector_axis])
        return Access(self.vectors, statement.dtype, address, stride)

    def _number(self, number: int) -> int | Integer:
        """Decode a constant, or load the argument that ``RUNTIME`` tags."""
        if number < RUNTIME:
            return number
        return Integer(self.function, self.function.entry_argument("i64", number - RUNTIME))

    def _offset(self, statement: Statement) -> str:
        assert statement.at is not None
        strides = statement.at.strides
        if strides not in self.offsets:
            total = "0"
            for axis, stride in enumerate(strides):
                if stride:
                    term = self.positions[axis]
                    if stride != 1:
                        is_argument = axis != self.analysis.vector_axis
                        step = self._number(stride + RUNTIME * is_argument)
                        term = self.function.integer("mul", term, step)
                    total = term if total == "0" else self.function.integer("add", total, term)
            self.offsets[strides] = total
        return self.offsets[strides]
