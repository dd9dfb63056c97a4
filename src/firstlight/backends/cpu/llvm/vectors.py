"""Elementwise vector operations. They match eager on every value, and use no fast-math."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable

import torch

from firstlight.backends.cpu.llvm.builder import Function, Integer, Scalar

F32, F64, I32, I64, BOOL = torch.float32, torch.float64, torch.int32, torch.int64, torch.bool

# float16 and bfloat16 values are held as their bit patterns.
ELEMENT_TYPES = {
    BOOL: "i1", torch.uint8: "i8", torch.int8: "i8", torch.int16: "i16", I32: "i32", I64: "i64",
    torch.float16: "i16", torch.bfloat16: "i16", F32: "float", F64: "double",
}  # fmt: skip

_UNSIGNED = (BOOL, torch.uint8)
_FLOAT_OPS = {
    "add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "eq": "fcmp oeq", "ne": "fcmp une",
    "lt": "fcmp olt", "le": "fcmp ole", "gt": "fcmp ogt", "ge": "fcmp oge",
}  # fmt: skip
_FLOAT_INTRINSICS = {
    "abs": "fabs", "sqrt": "sqrt", "floor": "floor", "ceil": "ceil", "trunc": "trunc",
    "round": "roundeven", "copysign": "copysign", "fma": "fmuladd",
}  # fmt: skip
_SIGNED_OPS = {
    "add": "add", "sub": "sub", "mul": "mul", "and": "and", "or": "or", "xor": "xor",
    "shl": "shl", "shr": "ashr", "eq": "icmp eq", "ne": "icmp ne",
    "lt": "icmp slt", "le": "icmp sle", "gt": "icmp sgt", "ge": "icmp sge",
}  # fmt: skip
_UNSIGNED_OPS = {
    **_SIGNED_OPS, "shr": "lshr",
    "lt": "icmp ult", "le": "icmp ule", "gt": "icmp ugt", "ge": "icmp uge",
}  # fmt: skip
_BOOL_OPS = {**_UNSIGNED_OPS, "add": "or", "maximum": "or", "mul": "and", "minimum": "and"}


def _to_float32(number: float) -> float:
    if abs(number) < 2.0**-126:
        # A conversion would give 0 while this thread flushes denormals.
        return math.ldexp(round(math.ldexp(number, 149), 0), -149)
    try:
        return struct.unpack("f", struct.pack("f", number))[0]
    except OverflowError:
        return math.copysign(math.inf, number)


class Vectors:
    """Emits operations on vectors with a fixed number of lanes. A value is an LLVM operand."""

    def __init__(self, function: Function, lanes: int) -> None:
        self.function = function
        self.lanes = lanes
        self.types = {dtype: f"<{lanes} x {name}>" for dtype, name in ELEMENT_TYPES.items()}

    def constant(self, dtype: torch.dtype, number: float) -> str:
        if dtype.is_floating_point:
            rounded = _to_float32(number) if dtype is F32 else number
            return f"splat ({ELEMENT_TYPES[dtype]} 0x{struct.pack('>d', rounded).hex()})"
        return f"splat ({ELEMENT_TYPES[dtype]} {int(number)})"

    def step_vector(self, step: int | Integer, element: str = "i64") -> str:
        """Return ``<0, step, 2 * step, ...>``. A step that is not constant needs i64 elements."""
        if isinstance(step, Integer):
            return self.apply("mul", I64, self.step_vector(1), self.splat("i64", step.name))
        return f"<{', '.join(f'{element} {lane * step}' for lane in range(self.lanes))}>"

    def splat_i32(self, number: Integer) -> str:
        return self.splat("i32", self.function.value(f"trunc i64 {number} to i32"))

    def lane_mask(self, count: Integer) -> str:
        """Select the first ``count`` lanes."""
        return self.apply("lt", I32, self.step_vector(1, "i32"), self.splat_i32(count))

    def extract(self, dtype: torch.dtype, value: str, lane: Scalar = 0) -> str:
        return self.function.value(f"extractelement {self.types[dtype]} {value}, i64 {lane}")

    def load(self, dtype: torch.dtype, address: Integer, mask: str | None = None) -> str:
        """Lanes outside the mask are zero, and their memory is not touched."""
        if mask is not None:
            return self.masked("load", dtype, ("ptr", address.pointer), mask)
        return self.function.load(self.types[dtype], address.pointer)

    def store(
        self, dtype: torch.dtype, value: str, address: Integer, mask: str | None = None
    ) -> None:
        if mask is not None:
            self.masked("store", dtype, ("ptr", address.pointer), mask, value)
        else:
            self.function.store(self.types[dtype], value, address.pointer)

    def gather(self, dtype: torch.dtype, address: Integer, offsets: str, mask: str) -> str:
        """``offsets`` is an i32 vector, in elements."""
        indexing = f"{ELEMENT_TYPES[dtype]}, ptr {address.pointer}, {self.types[I32]} {offsets}"
        pointers = self.function.value(f"getelementptr {indexing}")
        return self.masked("gather", dtype, (f"<{self.lanes} x ptr>", pointers), mask)

    def masked(
        self, kind: str, dtype: torch.dtype, where: tuple[str, str], mask: str, value: str = ""
    ) -> str:
        """Call ``llvm.masked.<kind>``, where the kind is load, store, gather or scatter."""
        lanes, type = self.lanes, self.types[dtype]
        letter = "f" if dtype in (F32, F64) else "i"
        pointer = "p0" if where[0] == "ptr" else f"v{lanes}p0"
        name = f"llvm.masked.{kind}.v{lanes}{letter}{8 * dtype.itemsize}.{pointer}"
        common = [where, ("i32", str(dtype.itemsize)), (self.types[BOOL], mask)]
        if value:
            return self.function.call(name, "void", (type, value), *common)
        return self.function.call(name, type, *common, (type, "zeroinitializer"))

    def transposed(self, dtype: torch.dtype, rows: list[str]) -> list[str]:
        """Transpose a square matrix. Each round swaps the blocks that lie off the diagonal."""
        rows, lanes, block = list(rows), range(self.lanes), self.lanes // 2
        while block:
            upper = [self.lanes + lane - block if lane & block else lane for lane in lanes]
            lower = [self.lanes + lane if lane & block else lane + block for lane in lanes]
            for row in (row for row in lanes if not row & block):
                pair = (self.types[dtype], rows[row], rows[row + block])
                rows[row] = self.shuffle(*pair, upper)
                rows[row + block] = self.shuffle(*pair, lower)
            block //= 2
        return rows

    def splat(self, element: str, scalar: str) -> str:
        type = f"<{self.lanes} x {element}>"
        first = self.function.value(f"insertelement {type} poison, {element} {scalar}, i64 0")
        zeros = f"<{self.lanes} x i32> zeroinitializer"
        return self.function.value(f"shufflevector {type} {first}, {type} poison, {zeros}")

    def shuffle(self, type: str, first: str, second: str, indices: Iterable[int]) -> str:
        lanes = [f"i32 {index}" for index in indices]
        mask = f"<{len(lanes)} x i32> <{', '.join(lanes)}>"
        return self.function.value(f"shufflevector {type} {first}, {type} {second}, {mask}")

    def select(self, dtype: torch.dtype, mask: str, if_true: str, if_false: str) -> str:
        type, i1 = self.types[dtype], self.types[BOOL]
        return self.function.value(f"select {i1} {mask}, {type} {if_true}, {type} {if_false}")

    def convert(self, opcode: str, value: str, source: torch.dtype, to: torch.dtype) -> str:
        return self.function.value(f"{opcode} {self.types[source]} {value} to {self.types[to]}")

    def apply(self, op: str, dtype: torch.dtype, *operands: str | float) -> str:
        """``dtype`` is the type of the operands. A Python number becomes a constant vector."""
        names = [x if isinstance(x, str) else self.constant(dtype, x) for x in operands]
        if dtype.is_floating_point:
            instructions = _FLOAT_OPS
        elif dtype in _UNSIGNED:
            instructions = _BOOL_OPS if dtype is BOOL else _UNSIGNED_OPS
        else:
            instructions = _SIGNED_OPS
        if op in instructions:
            return self.function.value(f"{instructions[op]} {self.types[dtype]} {', '.join(names)}")
        if op in ("maximum", "minimum"):
            first, second = names
            wins = self.apply("gt" if op == "maximum" else "lt", dtype, first, second)
            best = self.select(dtype, wins, first, second)
            if not dtype.is_floating_point:
                return best
            return self.select(dtype, self.apply("ne", dtype, first, first), first, best)
        if dtype.is_floating_point:
            return self._float_op(op, dtype, names)
        return self._integer_op(op, dtype, names)

    def _float_op(self, op: str, dtype: torch.dtype, operands: list[str]) -> str:
        type = self.types[dtype]
        if op == "neg":
            return self.function.value(f"fneg {type} {operands[0]}")
        name = f"llvm.{_FLOAT_INTRINSICS[op]}.v{self.lanes}f{8 * dtype.itemsize}"
        return self.function.call(name, type, *[(type, operand) for operand in operands])

    def _integer_op(self, op: str, dtype: torch.dtype, operands: list[str]) -> str:
        x = operands[0]
        if op == "not":
            return self.apply("xor", dtype, x, -1)
        if op == "neg":
            return self.apply("sub", dtype, 0, x)
        if op == "abs":
            negated = x if dtype in _UNSIGNED else self.apply("neg", dtype, x)
            return self.apply("maximum", dtype, x, negated)
        if op == "fma":
            return self.apply("add", dtype, self.apply("mul", dtype, x, operands[1]), operands[2])
        return self._divide(op, dtype, x, operands[1])

    def _divide(self, op: str, dtype: torch.dtype, x: str, y: str) -> str:
        """Emit a truncating ``div`` or ``rem`` that never traps. Lowerings check for zero."""
        assert op in ("div", "rem"), op
        type = self.types[dtype]
        y = self.select(dtype, self.apply("eq", dtype, y, 0), self.constant(dtype, 1), y)
        if dtype in _UNSIGNED:
            return self.function.value(f"u{op} {type} {x}, {y}")
        negates = self.apply("eq", dtype, y, -1)
        y = self.select(dtype, negates, self.constant(dtype, 1), y)
        result = self.function.value(f"s{op} {type} {x}, {y}")
        return self.select(dtype, negates, self.apply("neg", dtype, result), result)

    def cast(self, value: str, source: torch.dtype, to: torch.dtype) -> str:
        if source is to:
            return value
        if source in (torch.float16, torch.bfloat16):
            return self.cast(self._from_half(value, source), F32, to)
        if to in (torch.float16, torch.bfloat16):
            return self._to_half(self.cast(value, source, F32), to)
        if to is BOOL:
            return self.apply("ne", source, value, 0)
        if source.is_floating_point and to.is_floating_point:
            return self.convert("fpext" if to is F64 else "fptrunc", value, source, to)
        if source.is_floating_point:
            # Eager converts through a wide integer. An out-of-range value gives poison, so freeze.
            wide = I64 if to in (I64, torch.uint8) else I32
            whole = self.convert("fptosi", value, source, wide)
            return self.cast(self.function.value(f"freeze {self.types[wide]} {whole}"), wide, to)
        if to.is_floating_point:
            return self.convert("uitofp" if source in _UNSIGNED else "sitofp", value, source, to)
        if ELEMENT_TYPES[source] == ELEMENT_TYPES[to]:
            return value
        if source.itemsize > to.itemsize:
            return self.convert("trunc", value, source, to)
        return self.convert("zext" if source in _UNSIGNED else "sext", value, source, to)

    def _from_half(self, bits: str, dtype: torch.dtype) -> str:
        if dtype is torch.bfloat16:
            wide = self.apply("shl", I32, self.convert("zext", bits, dtype, I32), 16)
            return self.convert("bitcast", wide, I32, F32)
        halves = f"<{self.lanes} x half>"
        half = self.function.value(f"bitcast {self.types[dtype]} {bits} to {halves}")
        return self.function.value(f"fpext {halves} {half} to {self.types[F32]}")

    def _to_half(self, value: str, dtype: torch.dtype) -> str:
        if dtype is torch.float16:
            halves = f"<{self.lanes} x half>"
            half = self.function.value(f"fptrunc {self.types[F32]} {value} to {halves}")
            return self.function.value(f"bitcast {halves} {half} to {self.types[dtype]}")
        # Round to nearest, ties to even. NaNs are set apart, as the carry could make them numbers.
        bits = self.convert("bitcast", value, F32, I32)
        is_odd = self.apply("and", I32, self.apply("shr", I32, bits, 16), 1)
        rounded = self.apply("add", I32, self.apply("add", I32, bits, 0x7FFF), is_odd)
        is_nan = self.apply("ne", F32, value, value)
        rounded = self.select(I32, is_nan, self.constant(I32, 0x7FC00000), rounded)
        return self.convert("trunc", self.apply("shr", I32, rounded, 16), I32, dtype)

    def reduce(self, op: str, dtype: torch.dtype, value: str) -> str:
        """Reduce the lanes pairwise, and return a splat of the result."""
        vectors = self
        while vectors.lanes > 1:
            half, type = vectors.lanes // 2, vectors.types[dtype]
            low = self.shuffle(type, value, "poison", range(half))
            high = self.shuffle(type, value, "poison", range(half, 2 * half))
            vectors = Vectors(self.function, half)
            value = vectors.apply(op, dtype, low, high)
        return self.shuffle(vectors.types[dtype], value, "poison", [0] * self.lanes)
