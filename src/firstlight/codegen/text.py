"""Builds LLVM IR as text, which is far quicker than building it from objects."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from firstlight.codegen.target import Target


class Module:
    def __init__(self, target: Target) -> None:
        self.target = target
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


@dataclass
class Loop:
    """Inside the loop, ``carried`` starts as the last turn left it. Afterwards it is the result."""

    position: str
    carried: list[str]


class Function:
    def __init__(self, module: Module, signature: str) -> None:
        self.module = module
        self._signature = signature
        self._prologue: list[str] = []
        self._lines: list[str] = []
        self._block = "entry"
        self._count = 0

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
        """Give a name that is already in use its bytes on the stack."""
        self._prologue.append(f"  {name} = alloca [{size} x i8], align 64")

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

    def integer(self, op: str, left: str | int, right: str | int) -> str:
        return self.value(f"{op} i64 {left}, {right}")

    def least(self, left: str | int, right: str | int) -> str:
        return self.call("llvm.smin.i64", "i64", ("i64", str(left)), ("i64", str(right)))

    def element(self, type: str, base: str, index: str | int) -> str:
        if index == 0:
            return base
        return self.value(f"getelementptr {type}, ptr {base}, i64 {index}")

    def word(self, type: str, table: str, index: str | int) -> str:
        """Load an entry of a table of 64-bit words."""
        return self.value(f"load {type}, ptr {self.element('i64', table, index)}")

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
    def loop(
        self, begin: str | int, end: str | int, carried: Sequence[tuple[str, str]] = ()
    ) -> Iterator[Loop]:
        """A loop that runs at least once, and carries values given as (type, first value)."""
        if begin == 0 and end == 1:
            yield Loop("0", [first for _, first in carried])
            return
        before, head, after = self._block, self.fresh(), self.fresh()
        self.do(f"br label %{head}")
        self.start_block(head)
        place = len(self._lines)
        self._lines.append("")
        names = [f"%{self.fresh()}" for _ in range(len(carried) + 1)]
        loop = Loop(names[0], names[1:])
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

    def __str__(self) -> str:
        opening = f"define {self._signature} nounwind noinline {{\nentry:"
        return "\n".join([opening, *self._prologue, *self._lines, "}"])
