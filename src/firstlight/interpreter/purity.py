"""Watches Python that runs natively, and tells whether it could reach the program's state."""

from __future__ import annotations

import dis
import sys
import types
from collections.abc import Callable
from typing import Any

from firstlight.interpreter.ledger import Write
from firstlight.interpreter.values import MISSING, is_constant, is_immutable_class

_PURE_MODULES = {"math", "cmath", "operator", "_operator", "itertools", "functools", "typing"}
_IMPURE_BUILTINS = {"print", "open", "input", "exec", "eval", "setattr", "delattr", "breakpoint"}
_ATTRIBUTE_LOADS = {"LOAD_ATTR", "LOAD_METHOD"}
_STORES = {"STORE_GLOBAL", "STORE_ATTR", "DELETE_GLOBAL", "DELETE_ATTR"}


class PurityWatch:
    """Looks at each function that starts, if it is of the same package as the first.

    Such a function is pure if it assigns to no attribute or outer variable, and names nothing but
    constants, functions and modules that do no I/O. What other packages do is taken on trust.
    """

    def __init__(self, ignored_files: str, pure_types: tuple[type, ...]) -> None:
        self.doubt: str | None = None
        self._ignored_files = ignored_files
        self._pure_types = pure_types
        self._package: str | None = None
        self._seen: set[types.CodeType] = set()
        self._namespaces: set[int] = set()  # the ids of those that were read
        self._reads_cells = False

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        previous = sys.gettrace()
        try:
            sys.settrace(self._on_call)
            return function(*args)
        finally:
            sys.settrace(previous)

    def could_read(self, write: Write) -> bool:
        """Whether the code may have seen a write, which a replay would make only later."""
        return any(
            id(arg) in self._namespaces or (self._reads_cells and type(arg) is types.CellType)
            for arg in write.args[:2]
        )

    def _on_call(self, frame: types.FrameType, event: str, arg: Any) -> None:
        code, package = frame.f_code, frame.f_globals.get("__name__", "").partition(".")[0]
        if self._package is None and not code.co_filename.startswith(self._ignored_files):
            self._package = None if _is_standard(package) or package == "firstlight" else package
        if package == self._package and code not in self._seen:
            self._seen.add(code)
            self.doubt = self.doubt or self._examine(frame)

    def _examine(self, frame: types.FrameType) -> str | None:
        code = frame.f_code
        self._namespaces.add(id(frame.f_globals))
        self._reads_cells |= bool(code.co_freevars)
        # The variables of an enclosing function that is being watched are its own business.
        is_inner = any(code in outer.co_consts for outer in self._seen)
        value: Any = None  # that the last instruction has loaded
        for instruction in dis.get_instructions(code):
            action, name = instruction.opname, instruction.argval
            is_outer = action.endswith("_DEREF") and name in code.co_freevars and not is_inner
            if action in _STORES or (is_outer and action != "LOAD_DEREF"):
                return f"{code.co_name} assigns to {name}"
            if is_outer:
                value = frame.f_locals.get(name, MISSING)
            elif action == "LOAD_GLOBAL":
                value = frame.f_globals.get(name, frame.f_builtins.get(name, MISSING))
            elif action in _ATTRIBUTE_LOADS and isinstance(value, (type, types.ModuleType)):
                value = getattr(value, name, None)
            else:
                value = value if action == "EXTENDED_ARG" else None
                continue
            if not self._is_harmless(value):
                return f"{code.co_name} uses {name}"
        return None

    def _is_harmless(self, value: Any) -> bool:
        kind = type(value)
        if isinstance(value, types.ModuleType):
            self._namespaces.add(id(vars(value)))
            return not _has_effects(value.__name__)
        if not callable(value):
            return is_constant(value)
        if not is_constant(value) and not is_constant(getattr(value, "__self__", None)):
            return False  # a method, of an object that it may change
        self._namespaces.add(id(value))
        module = getattr(value, "__module__", None) or ""
        if module == "builtins":
            return value.__name__ not in _IMPURE_BUILTINS
        is_function = kind is types.FunctionType or is_immutable_class(kind)
        return (is_function or isinstance(value, self._pure_types)) and not _has_effects(module)


def _is_standard(module: str) -> bool:
    return module.partition(".")[0] in sys.stdlib_module_names


def _has_effects(module: str) -> bool:
    return _is_standard(module) and module not in _PURE_MODULES
