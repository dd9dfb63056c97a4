"""Decides whether a custom op's Python kernel only computes."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from firstlight.capture.callbacks.tracing import (
    Instruction,
    Watch,
    is_watched,
    lines_of,
    may_mutate,
    package_of,
)
from firstlight.interpreter.machine import idle_machine

if TYPE_CHECKING:
    from firstlight.interpreter.state.ledger import Write

_WARNINGS = ("warnings", "warn")


class KernelWatch(Watch):
    """A replay runs a custom op's kernel before any effect, and again if a later check fails.

    So the kernel must have no effect, and must not read what the call has changed. Other values
    may take it down other branches, so all of a function counts, and not just the lines that run.
    """

    def __init__(self) -> None:
        super().__init__(idle_machine())
        self._package: str | None = None  # the kernel's own
        self._examined: set[types.CodeType] = set()
        self._reads_cells = False

    @property
    def doubt(self) -> str | None:
        stateful = [*self.state.tensors, *self.state.generators]  # ops change these unseen
        return self.state.doubt or (f"uses {stateful[0]}" if stateful else None)

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        previous = sys.gettrace()
        try:
            sys.settrace(self._on_call)
            return function(*args)
        finally:
            sys.settrace(previous)
            if (name := self.state.changed()) is not None:
                self._suspect(f"changes {name}")

    def could_read(self, writes: Sequence[Write]) -> bool:
        """Whether the kernel may have seen a write, which a replay would make only later."""
        return any(
            id(arg) in self.state.objects or (self._reads_cells and type(arg) is types.CellType)
            for write in writes
            for arg in write.args[:2]
        )

    def _on_start(self, frame: types.FrameType) -> None:
        if frame.f_code not in self._examined:
            mark = self._mark()
            if self._package is None:  # besides the op's arguments, it may have some bound to it
                self._package = package_of(frame.f_globals)
                for name, value in frame.f_locals.items():
                    is_argument = isinstance(value, (torch.Tensor, list, tuple))
                    self.state.add(name, value, is_setting=not is_argument)
            super()._on_start(frame)
            self._examine(frame.f_code, frame.f_globals, frame.f_builtins, mark)

    def _looks_closely(self, namespace: dict[str, Any]) -> bool:
        """Only at the kernel's own package, as libraries have many tables that they just read."""
        return package_of(namespace) == self._package

    def _mark(self) -> tuple[int, int]:
        """What is found from now on was named by the function that is examined next."""
        return len(self.state.mutables), len(self.state.functions)

    def _on_unknown_closure(self, frame: types.FrameType) -> None:
        self._reads_cells = True
        for name in frame.f_code.co_freevars:
            self.state.add(name, frame.f_locals.get(name))

    def _examine(
        self,
        code: types.CodeType,
        namespace: dict[str, Any],
        builtins: dict[str, Any],
        mark: tuple[int, int],
    ) -> None:
        self._examined.add(code)
        is_own = self._looks_closely(namespace)
        self._open(code)
        instructions = _instructions(code)
        # Libraries warn of unusual arguments. If this call does, its line is followed as it runs.
        self._follow(
            namespace, builtins, [x for x in instructions if is_own or x[1] not in _WARNINGS]
        )
        for action, name in instructions:
            is_outer = name in code.co_freevars and code not in self._inner
            is_shared = action.endswith(("_GLOBAL", "_ATTR") if is_own else "_GLOBAL")
            if action.startswith(("STORE_", "DELETE_")) and (is_outer or is_shared):
                self._suspect(f"assigns to {name}")
        changed = _names_that_may_change(code)
        for name in self.state.mutables[mark[0] :]:
            if is_own or name in changed:
                self._suspect(f"uses {name}")
        # On other values it may call the functions that it names.
        named = list(self.state.functions.items())[mark[1] :] if is_own else []
        for other, (function, *_) in named:
            if is_watched(other) and other not in self._examined and self.state.doubt is None:
                self._examine(other, function.__globals__, function.__builtins__, self._mark())


def _instructions(code: types.CodeType) -> list[Instruction]:
    return [instruction for line in lines_of(code).values() for instruction in line]


def _names_that_may_change(code: types.CodeType) -> set[str]:
    """The names on each line that stores into an object, or calls a method that does."""
    return {name for line in lines_of(code).values() if may_mutate(line) for _, name in line}
