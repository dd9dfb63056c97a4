"""Watches the Python that torch calls natively: custom ops' kernels, and subclasses' dispatch."""

from __future__ import annotations

import dis
import functools
import os
import re
import sys
import types
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from firstlight.capture.reachable import TORCH_PACKAGES, Reachable
from firstlight.capture.subclasses import unlisted_attributes
from firstlight.diagnostics import Reason
from firstlight.interpreter.machine import Machine, idle_machine
from firstlight.interpreter.values import is_standard_library
from firstlight.ir.graph import leaves

if TYPE_CHECKING:
    from firstlight.capture.host import TorchHost
    from firstlight.interpreter.ledger import Write

_TRUSTED_FILES = (
    *(os.path.join(os.path.dirname(torch.__path__[0]), name, "") for name in TORCH_PACKAGES),
    os.path.join(os.path.dirname(os.path.dirname(__file__)), ""),
)
_LOOKUPS = {"getattr", "hasattr", "vars", "__dict__", "attrgetter"}
# The instructions for `owner.a.b, "name"`, and perhaps a default, up to the call.
_CONSTANT_NAME = re.compile(r"LOAD_\w+ (LOAD_ATTR )*LOAD_CONST (LOAD_\w+ )?(PRE)?CALL\b")
_MUTATORS = {"append", "extend", "insert", "pop", "remove", "clear", "add", "update", "setdefault"}
_STORES_INTO = {"STORE_ATTR", "STORE_SUBSCR", "DELETE_ATTR", "DELETE_SUBSCR"}
_WARNINGS = ("warnings", "warn")
# These read or change something of torch's that neither the recorder nor a guard sees.
_UNSEEN = {"tolist", "numpy", "data_ptr", "__array__", "__dlpack__", "__repr__", "__format__"}
_UNSEEN |= {"manual_seed", "seed", "set_state", "get_state", "set_rng_state", "get_rng_state"}
_UNSEEN |= {"initial_seed", "backends", "get_num_threads"}


@functools.lru_cache(maxsize=1024)
def _lines(code: types.CodeType) -> dict[int | None, list[tuple[str, Any]]]:
    """The instructions that name something, by line."""
    lines: dict[int | None, list[tuple[str, Any]]] = {}
    instructions = list(dis.get_instructions(code))
    for index, x in enumerate(instructions):
        if x.argval in ("getattr", "hasattr") and _has_constant_name(instructions[index + 1 :]):
            continue  # the constant stands for the attribute
        if type(x.argval) is str or x.opname.startswith(("STORE_", "DELETE_")):
            lines.setdefault(x.positions and x.positions.lineno, []).append((x.opname, x.argval))
    return lines


def _has_constant_name(arguments: list[dis.Instruction]) -> bool:
    return _CONSTANT_NAME.match(" ".join([x.opname for x in arguments[:8]])) is not None


def _instructions(code: types.CodeType) -> list[tuple[str, Any]]:
    return [instruction for line in _lines(code).values() for instruction in line]


def _names_that_may_change(code: types.CodeType) -> set[str]:
    """The names on each line that stores into an object, or calls a method that does."""
    return {name for line in _lines(code).values() if _may_mutate(line) for _, name in line}


def _may_mutate(line: Iterable[tuple[str, Any]]) -> bool:
    return any(action in _STORES_INTO or name in _MUTATORS for action, name in line)


def _is_shared_store(action: str) -> bool:
    return action.startswith(("STORE_", "DELETE_")) and "_FAST" not in action


def _is_watched(code: types.CodeType) -> bool:
    return not (
        code.co_filename.startswith(_TRUSTED_FILES) or is_standard_library(code.co_filename)
    )


class _Watch:
    """A trace function that follows what each line names, before the line runs."""

    def __init__(self, vm: Machine) -> None:
        self.state = Reachable(vm)
        self._started: set[types.CodeType] = set()
        self._inner: set[types.CodeType] = set()  # their free variables belong to watched frames
        self._opened: set[int] = set()  # the ids of the functions whose variables are known
        self._followed: set[tuple[types.CodeType, int]] = set()
        self._import: types.FrameType | None = None

    def _on_call(self, frame: types.FrameType, event: str, arg: Any) -> Any:
        code = frame.f_code
        if self._import is not None:
            return None
        if code.co_name == "_find_and_load":  # a module's body runs once, in eager too
            self._import = frame
            return self._on_import
        if not _is_watched(code) or _package_of(frame.f_globals) in TORCH_PACKAGES:
            return None  # the second for generated code, such as a dataclass's
        self._on_start(frame)
        return self._on_line

    def _on_import(self, frame: types.FrameType, event: str, arg: Any) -> Any:
        if event == "return":
            self._import = None
        return self._on_import

    def _on_start(self, frame: types.FrameType) -> None:
        code = frame.f_code
        self.state.add_attributes([code.co_name])  # finds a method that an operator has called
        self._open(code)
        if code.co_freevars and code not in self._inner and code not in self.state.functions:
            self._on_unknown_closure(frame)

    def _on_unknown_closure(self, frame: types.FrameType) -> None:
        self._object(f"runs {frame.f_code.co_name}, whose variables are out of reach")

    def _open(self, code: types.CodeType) -> None:
        if code not in self._started:
            self._started.add(code)
            self._inner.update(x for x in code.co_consts if type(x) is types.CodeType)
        for function in self.state.functions.get(code, ()):
            if id(function) not in self._opened:
                self._opened.add(id(function))
                self.state.add_variables(function)

    def _on_line(self, frame: types.FrameType, event: str, arg: Any) -> Any:
        code, line = frame.f_code, frame.f_lineno
        if event == "line" and (code, line) not in self._followed:
            self._followed.add((code, line))
            self._follow(code, frame.f_globals, frame.f_builtins, _lines(code).get(line, ()))
        return self._on_line

    def _follow(
        self,
        code: types.CodeType,
        namespace: dict[str, Any],
        builtins: dict[str, Any],
        instructions: Sequence[tuple[str, Any]],
    ) -> None:
        state = self.state
        for action, name in instructions:
            if action.endswith(("_GLOBAL", "_NAME")) and action != "IMPORT_NAME":
                state.add_global(namespace, name, builtins)
            elif action == "IMPORT_NAME":
                self._follow_import(name, namespace.get("__package__"))
            elif action.endswith(("_ATTR", "_METHOD", "_CONST", "_FROM")) and name.isidentifier():
                state.add_attributes([name])
            if name in _LOOKUPS and self._looks_closely(namespace):
                state.add_all_data()

    def _looks_closely(self, namespace: dict[str, Any]) -> bool:
        return True

    def _follow_import(self, name: str, package: str | None) -> None:
        """The statement may be relative, and gives the module or the top of its package."""
        found = {name, name.partition(".")[0], f"{package}.{name}".rstrip(".")} & sys.modules.keys()
        for module in sorted(found):
            self.state.add_global(sys.modules, module, {})
        if not found:
            self._object(f"imports {name}")

    def _object(self, doubt: str) -> None:
        self.state.doubt = self.state.doubt or doubt


class KernelWatch(_Watch):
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
        if self.state.doubt is None and self.state.tensors:
            return f"uses {self.state.tensors[0]}"
        return self.state.doubt

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        previous = sys.gettrace()
        try:
            sys.settrace(self._on_call)
            return function(*args)
        finally:
            sys.settrace(previous)
            if (name := self.state.changed()) is not None:
                self._object(f"changes {name}")

    def could_read(self, writes: Sequence[Write]) -> bool:
        """Whether the kernel may have seen a write, which a replay would make only later."""
        return any(
            id(arg) in self.state.objects or (self._reads_cells and type(arg) is types.CellType)
            for write in writes
            for arg in write.args[:2]
        )

    def _on_start(self, frame: types.FrameType) -> None:
        self._package = self._package or _package_of(frame.f_globals)
        if frame.f_code not in self._examined:
            mark = self._mark()
            super()._on_start(frame)
            self._examine(frame.f_code, frame.f_globals, frame.f_builtins, mark)

    def _looks_closely(self, namespace: dict[str, Any]) -> bool:
        """Libraries are full of tables that they only read, so only the kernel's package is."""
        return _package_of(namespace) == self._package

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
            code, namespace, builtins, [x for x in instructions if is_own or x[1] not in _WARNINGS]
        )
        for action, name in instructions:
            is_outer = name in code.co_freevars and code not in self._inner
            is_shared = action.endswith(("_GLOBAL", "_ATTR") if is_own else "_GLOBAL")
            if action.startswith(("STORE_", "DELETE_")) and (is_outer or is_shared):
                self._object(f"assigns to {name}")
        changed = _names_that_may_change(code)
        for name in self.state.mutables[mark[0] :]:
            if is_own or name in changed:
                self._object(f"uses {name}")
        # On other values it may call the functions that it names.
        for other, (function, *_) in (
            list(self.state.functions.items())[mark[1] :] if is_own else ()
        ):
            if _is_watched(other) and other not in self._examined and self.state.doubt is None:
                self._examine(other, function.__globals__, function.__builtins__, self._mark())


def _package_of(namespace: dict[str, Any]) -> str:
    return namespace.get("__name__", "").partition(".")[0]


class SubclassWatch:
    """A replay does not run a wrapper subclass's ``__torch_dispatch__``.

    So that must have no effect, and what it reads is guarded. What it reads in the dry backward is
    compared again before each compiled backward.
    """

    def __init__(self, host: TorchHost) -> None:
        self._host = host
        self._current: _DispatchWatch | None = None

    def start(self, kinds: Sequence[type], args: Sequence[Any]) -> None:
        """Watch the dispatch that is about to run."""
        if all(map(_is_torchs_own, kinds)):
            return
        host, tensors = self._host, leaves(args, torch.Tensor)
        wrappers = [tensor for tensor in tensors if type(tensor) in kinds]
        if host.forward_length is not None:
            host.recorder.saved_wrappers.update(host.olds.keys() & set(map(id, wrappers)))
        if self._current is None or not self._current.is_tracing():
            self._current = _DispatchWatch(host, tensors)
        self._current.add_wrappers(wrappers)


def _is_torchs_own(kind: Any) -> bool:
    code = getattr(kind.__torch_dispatch__, "__code__", None)
    return kind.__module__.startswith("torch.") and not (code and _is_watched(code))


class _DispatchWatch(_Watch):
    """For one op on wrappers, with the ops on the wrappers inside those."""

    def __init__(self, host: TorchHost, operands: list[torch.Tensor]) -> None:
        self._is_backward = host.forward_length is not None
        super().__init__(idle_machine() if self._is_backward else host.vm)
        self._recorder = host.recorder
        has_history = torch.is_grad_enabled() and any(x.requires_grad for x in operands)
        self._has_backward = self._is_backward or has_history
        self._unlisted: set[str] = set()  # attributes that a wrapper loses when it is flattened
        self._own: set[int] = set()  # the ids of the wrappers and their dicts
        self._name = ""
        self._outermost: types.FrameType | None = None
        self._previous = sys.gettrace()

    def is_tracing(self) -> bool:
        return sys.gettrace() == self._on_call

    def add_wrappers(self, wrappers: list[torch.Tensor]) -> None:
        self._name = self._name or f"the dispatch of {type(wrappers[0]).__name__}"
        sys.settrace(None)
        self.state.add_attributes(["__torch_dispatch__"])
        before = len(self.state.settings)
        for wrapper in wrappers:
            self.state.add("its own attributes", wrapper, is_setting=False)
            self._own.update((id(wrapper), id(vars(wrapper))))
            if self._has_backward:
                self._unlisted |= unlisted_attributes(wrapper)
        if self._has_backward and len(self.state.settings) > before:
            self._object("holds an object that may change before the backward")
        sys.settrace(self._on_call)
        self._judge()

    def _on_call(self, frame: types.FrameType, event: str, arg: Any) -> Any:
        code = frame.f_code
        if self._outermost is None and _is_watched(code) and code.co_name != "__torch_dispatch__":
            self._object(f"is left to {code.co_name}")
        if code.co_name in _UNSEEN and not _is_watched(code) and self._takes_a_tensor(frame):
            self._object(f"calls Tensor.{code.co_name}")
        local = super()._on_call(frame, event, arg)
        if self._outermost is None and code.co_name == "__torch_dispatch__":
            self._outermost, local = frame, self._on_line
        return local if self._judge() else None

    @staticmethod
    def _takes_a_tensor(frame: types.FrameType) -> bool:
        return isinstance(frame.f_locals.get("self"), torch.Tensor)

    def _on_line(self, frame: types.FrameType, event: str, arg: Any) -> Any:
        if not self.is_tracing():
            return None
        if _is_watched(frame.f_code):
            super()._on_line(frame, event, arg)
        if event == "return" and frame is self._outermost:
            self._outermost = None
            if (name := self.state.changed()) is not None:
                self._object(f"changes {name}")
            if self._is_backward:
                readings = self.state.readings.items()
                shared = {key: x.holds for key, x in readings if key[0] not in self._own}
                self._recorder.conditions.update(shared)
            if self._judge() and arg is not NotImplemented:
                self._stop()
        return self._on_line if self._judge() else None

    def _follow(
        self,
        code: types.CodeType,
        namespace: dict[str, Any],
        builtins: dict[str, Any],
        instructions: Sequence[tuple[str, Any]],
    ) -> None:
        for action, name in instructions:
            if name in _UNSEEN and action.endswith(("_ATTR", "_METHOD")):
                self._object(f"uses {name}")
        super()._follow(code, namespace, builtins, instructions)
        if self._is_backward:  # eager has not run this yet, so an effect must not happen even once
            stored = {x for action, x in instructions if _is_shared_store(action)}
            changed = stored.intersection(self.state.settings)
            if code.co_name != "__init__" and _may_mutate(instructions):
                changed |= set(self.state.mutables).intersection(self.state.settings)
            if changed:
                self._object(f"may change {min(changed)} in the backward")

    def _judge(self) -> bool:
        """Whether to go on watching."""
        state = self.state
        if state.caches:
            self._object(f"uses the cache of {state.caches[0]}")
        if self._has_backward and (names := [*state.tensors, *self._unlisted & state.names]):
            self._object(f"reads {min(names)}, which may change before the backward")
        if self.is_tracing() and (self.state.doubt or not self._recorder.is_active):
            self._stop()
            if self.state.doubt is not None:
                self._recorder.refuse(Reason.HIDDEN_CALLBACK, f"{self._name} {self.state.doubt}")
        return self.is_tracing()

    def _stop(self) -> None:
        sys.settrace(self._previous)
