"""Builds LLVM IR as text, which is far quicker than building it from objects."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from firstlight.backends.cpu.target import Target

# How torch's thread pool calls a function: do the items from ``begin`` to ``end``.
KERNEL_PARAMETERS = "i64 %begin, i64 %end, ptr %args"
# A thread's stack may be tiny. Past this, a kernel's scratch memory is in the thread's workspace.
_MAX_STACK_BYTES = 4096


class Module:
    def __init__(self, target: Target, is_private: bool = False) -> None:
        self.target = target
        self.is_private = is_private  # its constants may be the user's data: no log or file gets it
        self.imports: dict[str, int] = {}  # the addresses of functions from outside
        self.functions: dict[str, Function] = {}
        self._declarations: dict[str, str] = {}

    def define(self, name: str, parameters: str, result: str = "void") -> Function:
        function = self.functions[name] = Function(self, f"{result} @{name}({parameters})")
        return function

    def declare(self, name: str, result: str, parameters: Sequence[str]) -> None:
        if name not in self._declarations and name not in self.functions:
            self._declarations[name] = f"declare {result} @{name}({', '.join(parameters)})"

    def __str__(self) -> str:
        header = f'target triple = "{self.target.triple}"'
        return "\n".join([header, *self._declarations.values(), *map(str, self.functions.values())])


def _operator(instruction: str) -> Callable[[Integer, Integer | int], Integer]:
    return lambda self, other: Integer(
        self.function, self.function.integer(instruction, self, other)
    )


def _comparison(predicate: str) -> Callable[[Integer, Integer | int], str]:
    return lambda self, other: self.function.integer(f"icmp {predicate}", self, other)


class Integer:
    """A 64-bit number or address at run time. Its operators write instructions."""

    __slots__ = ("function", "name")

    def __init__(self, function: Function, name: str) -> None:
        self.function = function
        self.name = name

    __add__, __sub__, __mul__ = _operator("add"), _operator("sub"), _operator("mul")
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")
    __gt__, __ge__, __le__ = _comparison("sgt"), _comparison("sge"), _comparison("sle")
    is_below = _comparison("ult")  # and not negative

    def over(self, divisor: Integer | int) -> Integer:
        """The quotient, rounded up."""
        return (self + (divisor - 1)) // divisor

    def at_most(self, limit: Integer | int) -> Integer:
        return Integer(self.function, self.function.least(self, limit))

    @property
    def pointer(self) -> str:
        return self.function.value(f"inttoptr i64 {self} to ptr")

    def __str__(self) -> str:
        return self.name


Scalar: TypeAlias = Integer | str | int


@dataclass
class Loop:
    """Inside the loop, ``carried`` starts as the last turn left it. Afterwards it is the result."""

    index: Integer
    carried: list[str]

    @property
    def position(self) -> str:
        return self.index.name


class Function:
    def __init__(self, module: Module, signature: str) -> None:
        self.module = module
        self._signature = signature
        self._prologue: list[str] = []
        self._early_arguments: dict[int, str] = {}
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

    def early_value(self, instruction: str) -> str:
        """A value computed on entry, and so known everywhere."""
        name = f"%{self.fresh()}"
        self._prologue.append(f"  {name} = {instruction}")
        return name

    def reserve(self, name: str, size: int) -> None:
        """Define ``name`` on entry as a pointer to scratch memory, aligned to a cache line.

        The launcher passes the address of the workspace in the word before ``%args``.
        """
        size = -(-size // 64) * 64
        if self._stack_bytes + size <= _MAX_STACK_BYTES:
            self._stack_bytes += size
            place = f"alloca [{size} x i8], align 64"
        else:
            assert KERNEL_PARAMETERS in self._signature, "only a kernel has a workspace"
            workspace = self.early_argument("ptr", -1)
            place = f"getelementptr i8, ptr {workspace}, i64 {self.workspace_bytes}"
            self.workspace_bytes += size
        self._prologue.append(f"  {name} = {place}")

    def scratch_pointer(self, size: int) -> str:
        self.reserve(name := f"%{self.fresh()}", size)
        return name

    def scratch(self, size: int) -> Integer:
        return Integer(self, self.early_value(f"ptrtoint ptr {self.scratch_pointer(size)} to i64"))

    def do(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def call(self, name: str, result: str, *arguments: tuple[str, str]) -> str:
        """Call a function with (type, value) arguments, and declare it if need be."""
        self.module.declare(name, result, [type for type, _ in arguments])
        text = f"call {result} @{name}({', '.join(map(' '.join, arguments))})"
        if result != "void":
            return self.value(text)
        self.do(text)
        return ""

    def integer(self, op: str, left: Scalar, right: Scalar) -> str:
        return self.value(f"{op} i64 {left}, {right}")

    def least(self, left: Scalar, right: Scalar) -> str:
        return self.call("llvm.smin.i64", "i64", ("i64", str(left)), ("i64", str(right)))

    def element(self, type: str, base: str, index: Scalar) -> str:
        if index == 0:
            return base
        return self.value(f"getelementptr {type}, ptr {base}, i64 {index}")

    def word(self, type: str, table: str, index: Scalar) -> str:
        """Load an entry of a table of 64-bit words."""
        return self.value(f"load {type}, ptr {self.element('i64', table, index)}")

    def argument(self, index: int, again: bool = False) -> Integer:
        """A word of ``%args``. With ``again``, LLVM may not keep it from an earlier load."""
        place = self.element("i64", "%args", index)
        return Integer(self, self.value(f"load {'volatile ' * again}i64, ptr {place}"))

    def early_argument(self, type: str, index: int) -> str:
        """A word of ``%args``, loaded once on entry."""
        if index not in self._early_arguments:
            place = self.early_value(f"getelementptr i64, ptr %args, i64 {index}")
            self._early_arguments[index] = self.early_value(f"load {type}, ptr {place}")
        return self._early_arguments[index]

    def choose(self, condition: str, if_true: Scalar, if_false: Scalar) -> Integer:
        return Integer(self, self.value(f"select i1 {condition}, i64 {if_true}, i64 {if_false}"))

    def prefetch(self, address: Integer, near: bool = True) -> None:
        """Ask for a line in the first cache, or else the second. Any address will do."""
        options = [("i32", "0"), ("i32", "3" if near else "2"), ("i32", "1")]
        self.call("llvm.prefetch.p0", "void", ("ptr", address.pointer), *options)

    def call_address(self, address: Integer, *arguments: tuple[str, Scalar]) -> None:
        self.do(f"call void {address.pointer}({', '.join(f'{type} {x}' for type, x in arguments)})")

    def start_block(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self._block = label

    @contextlib.contextmanager
    def when(self, condition: str, leaves: bool = False) -> Iterator[None]:
        """Code that runs if a condition holds. With ``leaves``, it ends in a ``ret``."""
        then, after = self.fresh(), self.fresh()
        self.do(f"br i1 {condition}, label %{then}, label %{after}")
        self.start_block(then)
        yield
        if not leaves:
            self.do(f"br label %{after}")
        self.start_block(after)

    @contextlib.contextmanager
    def changing(self, condition: str, type: str, values: Sequence[str]) -> Iterator[list[str]]:
        """Code that runs if a condition holds, and replaces the values in the list that it gets."""
        before, changed = self._block, list(values)
        with self.when(condition):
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
        """A loop that runs at least once, and carries values given as (type, first value)."""
        if (str(begin), str(end)) == ("0", "1"):
            yield Loop(Integer(self, "0"), [first for _, first in carried])
            return
        before, head, after = self._block, self.fresh(), self.fresh()
        self.do(f"br label %{head}")
        self.start_block(head)
        place = len(self._lines)
        self._lines.append("")
        names = [f"%{self.fresh()}" for _ in range(len(carried) + 1)]
        loop = Loop(Integer(self, names[0]), names[1:])
        yield loop
        following = self.integer("add", loop.position, 1)
        self._lines[place] = "\n".join(
            f"  {name} = phi {type} [{first}, %{before}], [{last}, %{self._block}]"
            for name, (type, first), last in zip(
                names, [("i64", begin), *carried], [following, *loop.carried], strict=True
            )
        )
        self.do(f"br i1 {self.integer('icmp slt', following, end)}, label %{head}, label %{after}")
        self.start_block(after)

    @contextlib.contextmanager
    def until(self, condition: Callable[[], str]) -> Iterator[Integer]:
        """A loop that may not run at all. It gives the number of the turn."""
        before, head, body, after = self._block, self.fresh(), self.fresh(), self.fresh()
        self.do(f"br label %{head}")
        self.start_block(head)
        place, turn = len(self._lines), Integer(self, f"%{self.fresh()}")
        self._lines.append("")
        self.do(f"br i1 {condition()}, label %{after}, label %{body}")
        self.start_block(body)
        yield turn
        self._lines[place] = f"  {turn} = phi i64 [0, %{before}], [{turn + 1}, %{self._block}]"
        self.do(f"br label %{head}")
        self.start_block(after)

    def __str__(self) -> str:
        # A frame larger than a page is probed, so that it cannot step over the end of the stack.
        attributes = 'nounwind noinline "probe-stack"="inline-asm"'
        opening = f"define {self._signature} {attributes} {{\nentry:"
        return "\n".join([opening, *self._prologue, *self._lines, "}"])
