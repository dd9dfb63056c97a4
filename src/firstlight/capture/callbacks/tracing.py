"""Traces natively running Python line by line, to find the state that it can reach."""

from __future__ import annotations

import dis
import functools
import os
import re
import sys
import types
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from firstlight.capture.callbacks.reachable import TORCH_PACKAGES, Reachable
from firstlight.diagnostics import OWN_FILES
from firstlight.interpreter.machine import Machine
from firstlight.interpreter.state.values import is_standard_library

Instruction = tuple[str, Any]  # This is an opcode's name and its argument.

_TRUSTED_FILES = (
    *(os.path.join(os.path.dirname(torch.__path__[0]), name, "") for name in TORCH_PACKAGES),
    OWN_FILES,
)
_LOOKUPS = {"getattr", "hasattr", "vars", "__dict__", "attrgetter"}
# This matches the bytecode for the arguments of `getattr(owner.a.b, "name"[, default])`.
_CONSTANT_NAME = re.compile(r"LOAD_\w+ (LOAD_ATTR )*LOAD_CONST (LOAD_\w+ )?(PRE)?CALL\b")
_MUTATORS = {"append", "extend", "insert", "pop", "remove", "clear", "add", "update", "setdefault"}
_STORES_INTO = {"STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "DELETE_ATTR", "DELETE_SUBSCR"}


@functools.lru_cache(maxsize=1024)
def lines_of(code: types.CodeType) -> dict[int | None, list[Instruction]]:
    """Return the instructions that use a name or store something, grouped by line."""
    lines: dict[int | None, list[Instruction]] = {}
    instructions = list(dis.get_instructions(code))
    for index, x in enumerate(instructions):
        if x.argval in ("getattr", "hasattr") and _has_constant_name(instructions[index + 1 :]):
            continue  # The constant name is followed like any other attribute.
        if type(x.argval) is str or x.opname.startswith(("STORE_", "DELETE_")):
            lines.setdefault(x.positions and x.positions.lineno, []).append((x.opname, x.argval))
    return lines


def _has_constant_name(arguments: list[dis.Instruction]) -> bool:
    return _CONSTANT_NAME.match(" ".join([x.opname for x in arguments[:8]])) is not None


def may_mutate(line: Iterable[Instruction]) -> bool:
    return any(action in _STORES_INTO or name in _MUTATORS for action, name in line)


def is_watched(code: types.CodeType) -> bool:
    return not (
        code.co_filename.startswith(_TRUSTED_FILES) or is_standard_library(code.co_filename)
    )


class Watch:
    """A trace function that follows what each line names, before the line runs."""

    def __init__(self, vm: Machine) -> None:
        self.state = Reachable(vm)
        self._started: set[types.CodeType] = set()
        self._inner: set[types.CodeType] = set()  # These are closures over watched frames.
        self._opened: set[int] = set()  # The closures and defaults of these functions are known.
        self._followed: set[tuple[types.CodeType, int]] = set()
        self._import: types.FrameType | None = None

    def _on_call(self, frame: types.FrameType, event: str, arg: Any) -> Any:
        code = frame.f_code
        if self._import is not None:
            return None
        if code.co_name == "_find_and_load":  # An import is ignored, as it runs only once in eager.
            self._import = frame
            return self._on_import
        if not is_watched(code) or package_of(frame.f_globals) in TORCH_PACKAGES:
            return None  # Generated code, such as a dataclass's, is recognized by its package.
        self._on_start(frame)
        return self._on_line

    def _on_import(self, frame: types.FrameType, event: str, arg: Any) -> Any:
        if event == "return":
            self._import = None
        return self._on_import

    def _on_start(self, frame: types.FrameType) -> None:
        code = frame.f_code
        self.state.add_attributes([code.co_name])  # This finds a method that an operator calls.
        self._open(code)
        if code.co_freevars and code not in self._inner and code not in self.state.functions:
            self._on_unknown_closure(frame)

    def _on_unknown_closure(self, frame: types.FrameType) -> None:
        self._flag(f"runs {frame.f_code.co_name}, whose closure cannot be guarded")

    def _open(self, code: types.CodeType) -> None:
        if code not in self._started:
            self._started.add(code)
            self._inner.update(x for x in code.co_consts if type(x) is types.CodeType)
        for function in self.state.functions.get(code, ()):
            if id(function) not in self._opened:
                self._opened.add(id(function))
                self.state.add_closure_and_defaults(function)

    def _on_line(self, frame: types.FrameType, event: str, arg: Any) -> Any:
        code, line = frame.f_code, frame.f_lineno
        if event == "line" and (code, line) not in self._followed:
            self._followed.add((code, line))
            instructions = lines_of(code).get(line, ())
            self._follow(frame.f_globals, frame.f_builtins, instructions)
            self._check_line(code, instructions)
        return self._on_line

    def _check_line(self, code: types.CodeType, instructions: Sequence[Instruction]) -> None:
        """Subclasses override this to check a line just before it runs."""

    def _follow(
        self,
        namespace: dict[str, Any],
        builtins: dict[str, Any],
        instructions: Sequence[Instruction],
    ) -> None:
        state = self.state
        for action, name in instructions:
            if action.endswith(("_GLOBAL", "_NAME")) and action != "IMPORT_NAME":
                state.add_global(namespace, name, builtins)
            elif action == "IMPORT_NAME":
                self._follow_import(name, namespace.get("__package__"))
            elif action.endswith(("_ATTR", "_METHOD", "_CONST", "_FROM")) and name.isidentifier():
                state.add_attributes([name])
            if name in _LOOKUPS and self._is_strict(namespace):
                state.add_all_data()

    def _is_strict(self, namespace: dict[str, Any]) -> bool:
        return True

    def _follow_import(self, name: str, package: str | None) -> None:
        """An import may be relative, and may bind either the module or its top-level package."""
        found = {name, name.partition(".")[0], f"{package}.{name}".rstrip(".")} & sys.modules.keys()
        for module in sorted(found):
            self.state.add_global(sys.modules, module, {})
        if not found:
            self._flag(f"imports {name}")

    def _flag(self, problem: str) -> None:
        self.state.problem = self.state.problem or problem


def package_of(namespace: dict[str, Any]) -> str:
    return namespace.get("__name__", "").partition(".")[0]
