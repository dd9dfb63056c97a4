"""Decides whether a custom op's Python kernel is pure."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from firstlight.capture.callbacks.tracing import (
    Watch,
    is_watched,
    lines_of,
    may_mutate,
    package_of,
)
from firstlight.interpreter.calls import Interpreter
from firstlight.interpreter.state.records import Write

_WARNINGS = ("warnings", "warn")


class KernelWatch(Watch):
    """A replay runs a custom op's kernel before any effect, and again if a later check fails.

    So the kernel must have no effect, and must not read what the call has changed. Other inputs
    may take other branches, so whole functions are examined, not only the lines that run.
    """

    def __init__(self) -> None:
        super().__init__(Interpreter(host=None))
        self._kernel_package: str | None = None
        self._examined: set[types.CodeType] = set()
        self._reads_cells = False

    @property
    def problem(self) -> str | None:
        stateful = [*self.state.tensors, *self.state.generators]  # Ops may change these.
        return self.state.problem or (f"uses {stateful[0]}" if stateful else None)

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        previous = sys.gettrace()
        try:
            sys.settrace(self._on_call)
            return function(*args)
        finally:
            sys.settrace(previous)
            if (name := self.state.changed_name()) is not None:
                self._flag(f"changes {name}")

    def could_read(self, writes: Sequence[Write]) -> bool:
        """Return whether the kernel may have seen a write that a replay makes only afterwards."""
        return any(
            id(arg) in self.state.objects or (self._reads_cells and type(arg) is types.CellType)
            for write in writes
            for arg in write.args[:2]
        )

    def _on_start(self, frame: types.FrameType) -> None:
        if frame.f_code not in self._examined:
            mark = self._mark()
            if self._kernel_package is None:  # The first frame is the kernel's.
                self._kernel_package = package_of(frame.f_globals)
                for name, value in frame.f_locals.items():
                    is_argument = isinstance(value, (torch.Tensor, list, tuple))
                    self.state.add(name, value, is_setting=not is_argument)
            super()._on_start(frame)
            self._examine(frame.f_code, frame.f_globals, frame.f_builtins, mark)

    def _is_strict(self, namespace: dict[str, Any]) -> bool:
        """Other packages are checked loosely, as libraries have many tables that they only read."""
        return package_of(namespace) == self._kernel_package

    def _mark(self) -> tuple[int, int]:
        """Entries past these lengths will belong to the function that is examined next."""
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
        is_own = self._is_strict(namespace)
        self._open(code)
        lines = lines_of(code).values()
        instructions = [instruction for line in lines for instruction in line]
        # Libraries warn about unusual arguments. Such a line counts only if it actually runs.
        followed = [x for x in instructions if is_own or x[1] not in _WARNINGS]
        self._follow(namespace, builtins, followed)
        for action, name in instructions:
            is_outer = name in code.co_freevars and code not in self._inner
            is_shared = action.endswith(("_GLOBAL", "_ATTR") if is_own else "_GLOBAL")
            if action.startswith(("STORE_", "DELETE_")) and (is_outer or is_shared):
                self._flag(f"assigns to {name}")
        changed = {name for line in lines if may_mutate(line) for _, name in line}
        for name in self.state.mutables[mark[0] :]:
            if is_own or name in changed:
                self._flag(f"uses {name}")
        # With other inputs, the code may call any function that it names.
        named = list(self.state.functions.items())[mark[1] :] if is_own else []
        for other, (function, *_) in named:
            if is_watched(other) and other not in self._examined and self.state.problem is None:
                self._examine(other, function.__globals__, function.__builtins__, self._mark())
