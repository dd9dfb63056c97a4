"""Builds LLVM IR as text, which is much faster than building it from llvmlite's objects."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from firstlight.backends.cpu.target import Target

# The signature that torch's thread pool calls. A kernel runs the work items in [begin, end).
KERNEL_PARAMETERS = "i64 %begin, i64 %end, ptr %args"
# A thread's stack may be tiny, so scratch memory beyond this size goes in the thread's workspace.
_MAX_STACK_BYTES = 4096


class Module:
    def __init__(self, target: Target, is_private: bool = False) -> None:
        self.target = target
        self.is_private = is_private  # It may hold the user's data, so it is not logged or cached.
        self.imports: dict[str, int] = {}  # These are symbol addresses.
        self.functions: dict[str, Function] = {}
        self.declarations: dict[str, str] = {}

    def define(self, name: str, parameters: str, result: str = "void") -> Function:
        function = self.functions[name] = Function(self, f"{result} @{name}({parameters})")
        return function

    def __str__(self) -> str:
        header = f'target triple = "{self.target.triple}"'
        return "\n".join([header, *self.declarations.values(), *map(str, self.functions.values())])


def _operator(instruction: str) -> Callable[[Integer, Integer | int], Integer]:
    return lambda self, other: Integer(
        self.function, self.function.integer(instruction, self, other)
    )


def _comparison(predicate: str) -> Callable[[Integer, Integer | int], str]:
    return lambda self, other: self.function.integer(f"icmp {predicate}", self, other)


class Integer:
    """An i64 value, which may be an address. Its operators emit instructions."""

    __slots__ = ("function", "name")

    def __init__(self, function: Function, name: str) -> None:
        self.function = function
        self.name = name

    __add__, __sub__, __mul__ = _operator("add"), _operator("sub"), _operator("mul")
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")
    __gt__, __ge__, __le__ = _comparison("sgt"), _comparison("sge"), _comparison("sle")
    ult = _comparison("ult")

    def ceil_div(self, divisor: Integer | int) -> Integer:
        return (self + (divisor - 1)) // divisor

    def at_most(self, limit: Integer | int) -> Integer:
        return Integer(self.function, self.function.smin(self, limit))

    def at_least(self, limit: Integer | int) -> Integer:
        return self.function.select(self >= limit, self, limit)

    @property
    def pointer(self) -> str:
        return self.function.value(f"inttoptr i64 {self} to ptr")

    def __str__(self) -> str:
        return self.name


Scalar: TypeAlias = Integer | str | int


def advanced(positions: list[Integer], counts: list[Integer]) -> list[str]:
    """Increment a multi-dimensional index with carries, which is faster than dividing."""
    function = positions[0].function
    carry: Integer | int = 1
    following = []
    for position, count in zip(positions[:0:-1], counts[:0:-1], strict=True):
        moved = position + carry
        wraps = moved >= count
        following.append(function.select(wraps, 0, moved))
        carry = function.select(wraps, 1, 0)
    return [str(x) for x in (positions[0] + carry, *reversed(following))]


@dataclass
class Loop:
    """``carried`` holds the phi values on entry to the body, which assigns their next values."""

    index: Integer
    carried: list[str]


class Function:
    """Emits the body of one function. A void function needs no explicit final ``ret``."""

    def __init__(self, module: Module, signature: str) -> None:
        self.module = module
        self._signature = signature
        self._prologue: list[str] = []
        self._entry_arguments: dict[int, str] = {}
        self._lines: list[str] = []
        self._block = "entry"
        self._count = 0
        self._stack_bytes = 0
        self.workspace_bytes = 0

    def fresh(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def value(self, instruction: str) -> str:
        self._count += 1
        name = f"%v{self._count}"
        self._lines.append(f"  {name} = {instruction}")
        return name

    def entry_value(self, instruction: str) -> str:
        """Emit an instruction in the entry block, where it dominates every use."""
        name = f"%{self.fresh()}"
        self._prologue.append(f"  {name} = {instruction}")
        return name

    def reserve(self, name: str, size: int) -> None:
        """Define ``name`` in the entry block as a pointer to cache-aligned scratch memory.

        The launcher passes the address of the workspace in the word before ``%args``.
        """
        size = -(-size // 64) * 64
        if self._stack_bytes + size <= _MAX_STACK_BYTES:
            self._stack_bytes += size
            memory = f"alloca [{size} x i8], align 64"
        else:
            assert KERNEL_PARAMETERS in self._signature, "only a kernel has a workspace"
            workspace = self.entry_argument("ptr", -1)
            memory = f"getelementptr i8, ptr {workspace}, i64 {self.workspace_bytes}"
            self.workspace_bytes += size
        self._prologue.append(f"  {name} = {memory}")

    def scratch_pointer(self, size: int) -> str:
        self.reserve(name := f"%{self.fresh()}", size)
        return name

    def scratch(self, size: int) -> Integer:
        return Integer(self, self.entry_value(f"ptrtoint ptr {self.scratch_pointer(size)} to i64"))

    def do(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def call(self, name: str, result: str, *arguments: tuple[str, str]) -> str:
        """Call a function with (type, value) arguments, and declare it on first use."""
        if name not in self.module.declarations and name not in self.module.functions:
            types = ", ".join([type for type, _ in arguments])
            self.module.declarations[name] = f"declare {result} @{name}({types})"
        text = f"call {result} @{name}({', '.join(map(' '.join, arguments))})"
        if result != "void":
            return self.value(text)
        self.do(text)
        return ""

    def integer(self, op: str, left: Scalar, right: Scalar) -> str:
        return self.value(f"{op} i64 {left}, {right}")

    def smin(self, left: Scalar, right: Scalar) -> str:
        return self.call("llvm.smin.i64", "i64", ("i64", str(left)), ("i64", str(right)))

    def gep(self, type: str, base: str, index: Scalar) -> str:
        if index == 0:
            return base
        return self.value(f"getelementptr {type}, ptr {base}, i64 {index}")

    def load(self, type: str, pointer: str, align: int = 1) -> str:
        return self.value(f"load {type}, ptr {pointer}, align {align}")

    def store(self, type: str, value: Scalar, pointer: str, align: int = 1) -> None:
        self.do(f"store {type} {value}, ptr {pointer}, align {align}")

    def word(self, type: str, table: str, index: Scalar) -> str:
        return self.value(f"load {type}, ptr {self.gep('i64', table, index)}")

    def argument(self, index: int, volatile: bool = False) -> Integer:
        """Load a word of ``%args``. A volatile load keeps LLVM from reusing an earlier one."""
        return Integer(self, self.word("volatile i64" if volatile else "i64", "%args", index))

    def entry_argument(self, type: str, index: int) -> str:
        """Load a word of ``%args`` once, in the entry block."""
        if index not in self._entry_arguments:
            pointer = self.entry_value(f"getelementptr i64, ptr %args, i64 {index}")
            self._entry_arguments[index] = self.entry_value(f"load {type}, ptr {pointer}")
        return self._entry_arguments[index]

    def select(self, condition: str, if_true: Scalar, if_false: Scalar) -> Integer:
        return Integer(self, self.value(f"select i1 {condition}, i64 {if_true}, i64 {if_false}"))

    def prefetch(self, address: Integer, level: int) -> None:
        """Prefetch a cache line into L1 or L2. The address does not have to be valid."""
        options = [("i32", "0"), ("i32", str(4 - level)), ("i32", "1")]
        self.call("llvm.prefetch.p0", "void", ("ptr", address.pointer), *options)

    def call_address(self, address: Integer, *arguments: tuple[str, Scalar]) -> None:
        self.do(f"call void {address.pointer}({', '.join(f'{type} {x}' for type, x in arguments)})")

    def _start_block(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self._block = label

    def _has_returned(self) -> bool:
        return bool(self._lines) and self._lines[-1].startswith("  ret ")

    @contextlib.contextmanager
    def if_then(self, condition: str) -> Iterator[None]:
        then, after = self.fresh(), self.fresh()
        self.do(f"br i1 {condition}, label %{then}, label %{after}")
        self._start_block(then)
        yield
        if not self._has_returned():
            self.do(f"br label %{after}")
        self._start_block(after)

    @contextlib.contextmanager
    def if_then_phi(self, condition: str, type: str, values: Sequence[str]) -> Iterator[list[str]]:
        """The body may replace values in the yielded list. Afterwards, the list holds the phis."""
        before, changed = self._block, list(values)
        with self.if_then(condition):
            yield changed
            inside = self._block
        changed[:] = [
            self.value(f"phi {type} [{old}, %{before}], [{new}, %{inside}]")
            for old, new in zip(values, changed, strict=True)
        ]

    @contextlib.contextmanager
    def loop(
        self, begin: Scalar, end: Scalar, carried: Sequence[tuple[str, str]] = ()
    ) -> Iterator[Loop]:
        """Emit a loop that runs at least once. Each carried value is a (type, initial value)."""
        if (str(begin), str(end)) == ("0", "1"):
            yield Loop(Integer(self, "0"), [first for _, first in carried])
            return
        before, head, after = self._block, self.fresh(), self.fresh()
        self.do(f"br label %{head}")
        self._start_block(head)
        phi_line = len(self._lines)
        self._lines.append("")
        names = [f"%{self.fresh()}" for _ in range(len(carried) + 1)]
        loop = Loop(Integer(self, names[0]), names[1:])
        yield loop
        following = self.integer("add", loop.index, 1)
        self._lines[phi_line] = "\n".join(
            f"  {name} = phi {type} [{first}, %{before}], [{last}, %{self._block}]"
            for name, (type, first), last in zip(
                names, [("i64", begin), *carried], [following, *loop.carried], strict=True
            )
        )
        self.do(f"br i1 {self.integer('icmp slt', following, end)}, label %{head}, label %{after}")
        self._start_block(after)

    @contextlib.contextmanager
    def until(self, condition: Callable[[], str]) -> Iterator[Integer]:
        """Emit a loop that tests its exit condition first, and yield the iteration count."""
        before, head, body, after = self._block, self.fresh(), self.fresh(), self.fresh()
        self.do(f"br label %{head}")
        self._start_block(head)
        phi_line, index = len(self._lines), Integer(self, f"%{self.fresh()}")
        self._lines.append("")
        self.do(f"br i1 {condition()}, label %{after}, label %{body}")
        self._start_block(body)
        yield index
        self._lines[phi_line] = f"  {index} = phi i64 [0, %{before}], [{index + 1}, %{self._block}]"
        self.do(f"br label %{head}")
        self._start_block(after)

    def __str__(self) -> str:
        # Probing keeps a frame larger than a page from skipping the stack's guard page.
        attributes = 'nounwind noinline "probe-stack"="inline-asm"'
        opening = f"define {self._signature} {attributes} {{\nentry:"
        closing = "}" if self._has_returned() else "  ret void\n}"
        return "\n".join([opening, *self._prologue, *self._lines, closing])
