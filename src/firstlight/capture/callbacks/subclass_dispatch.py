"""Guards what a wrapper subclass's dispatch reads, and refuses the op if that has effects."""

from __future__ import annotations

import sys
import types
from collections.abc import Sequence
from typing import Any

import torch

from firstlight import _torch
from firstlight.capture.callbacks.tracing import Instruction, Watch, is_watched, may_mutate
from firstlight.capture.context import CaptureContext
from firstlight.diagnostics import Reason
from firstlight.interpreter.calls import Interpreter
from firstlight.ir.graph import Node
from firstlight.ir.op import aten_op
from firstlight.program.subclasses import structure, unlisted_attributes
from firstlight.program.tape import WrapperOp
from firstlight.trees import leaves, map_leaves

# These read or change torch state that neither the recorder nor a guard tracks.
_UNTRACKED = {"tolist", "numpy", "data_ptr", "__array__", "__dlpack__", "__repr__", "__format__"}
_UNTRACKED |= {"manual_seed", "seed", "set_state", "get_state", "set_rng_state", "get_rng_state"}
_UNTRACKED |= {"initial_seed", "backends", "get_num_threads"}


class SubclassWatch:
    """A replay does not run a wrapper subclass's ``__torch_dispatch__``.

    The method must therefore have no effect, and its reads are guarded. Its reads in the dry
    backward are checked before each compiled backward.
    """

    def __init__(self, context: CaptureContext) -> None:
        self._context = context
        self._current: _DispatchWatch | None = None

    def start(self, func: Any, kinds: Sequence[type], args: Sequence[Any]) -> None:
        if all(map(_is_torchs_own, kinds)):
            return
        context, tensors = self._context, leaves(args, torch.Tensor)
        wrappers = [tensor for tensor in tensors if type(tensor) in kinds]
        if context.forward_length is not None:
            inputs = context.input_tensors.keys() & set(map(id, wrappers))
            context.recorder.saved_wrappers.update(inputs)
        if self._current is None or not self._current.is_tracing():
            self._current = _DispatchWatch(context, func, tensors)
        self._current.add_wrappers(wrappers)


def _is_torchs_own(kind: Any) -> bool:
    code = getattr(kind.__torch_dispatch__, "__code__", None)
    return kind.__module__.startswith("torch.") and not (code and is_watched(code))


class _DispatchWatch(Watch):
    """Traces one op on wrappers, including the ops on any wrappers nested inside them."""

    def __init__(self, context: CaptureContext, func: Any, operands: list[torch.Tensor]) -> None:
        self._is_backward = context.forward_length is not None
        super().__init__(Interpreter(host=None) if self._is_backward else context.vm)
        self._recorder = recorder = context.recorder
        self._func = func
        with _torch.DisableFunctions():
            self._operands = [node for tensor in operands for node in recorder.nodes_of(tensor)]
        self._first_op, self._first_node = len(recorder.log), len(recorder.graph.nodes)
        has_history = torch.is_grad_enabled() and any(x.requires_grad for x in operands)
        self._has_backward = self._is_backward or has_history
        self._unlisted: set[str] = set()  # Flattening a wrapper drops these attributes.
        self._own: set[int] = set()  # These are the ids of the wrappers and their dicts.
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
            self._flag("holds an object that may change before the backward")
        sys.settrace(self._on_call)
        self._keep_tracing()

    def _on_call(self, frame: types.FrameType, event: str, arg: Any) -> Any:
        code = frame.f_code
        if self._outermost is None and is_watched(code) and code.co_name != "__torch_dispatch__":
            self._flag(f"delegates to {code.co_name}")
        is_untracked = code.co_name in _UNTRACKED and not is_watched(code)
        if is_untracked and isinstance(frame.f_locals.get("self"), torch.Tensor):
            self._flag(f"calls Tensor.{code.co_name}")
        local = super()._on_call(frame, event, arg)
        if self._outermost is None and code.co_name == "__torch_dispatch__":
            self._outermost, local = frame, self._on_line
        return local if self._keep_tracing() else None

    def _on_line(self, frame: types.FrameType, event: str, arg: Any) -> Any:
        if not self.is_tracing():
            return None
        if is_watched(frame.f_code):
            super()._on_line(frame, event, arg)
        if event == "return" and frame is self._outermost:
            self._outermost = None
            if (name := self.state.changed_name()) is not None:
                self._flag(f"changes {name}")
            if self._is_backward:
                readings = self.state.readings.items()
                shared = {key: x.holds for key, x in readings if key[0] not in self._own}
                self._recorder.conditions.update(shared)
            if self._keep_tracing() and arg is not NotImplemented:
                self._stop()
                if not self._is_backward:
                    self._note_results(arg)
        return self._on_line if self._keep_tracing() else None

    def _note_results(self, results: Any) -> None:
        """Record the results, so that a retrace can skip a dispatch whose settings may change."""
        recorder, op = self._recorder, aten_op(self._func)
        if op.writes or None in self._operands or len(recorder.log) == self._first_op:
            return
        nodes: list[Node | None] = []

        def note(part: torch.Tensor) -> Node | None:
            nodes.append(recorder.value_of(part))
            return nodes[-1]

        with _torch.DisableFunctions():
            trees = map_leaves(results, torch.Tensor, lambda tensor: structure(tensor, note))
        operands = list(filter(None, self._operands))
        known = {*recorder.graph.nodes[self._first_node :], *[node.owner for node in operands]}
        if nodes and all(node is not None and node.owner in known for node in nodes):
            entry = WrapperOp(self._func, operands, trees, len(recorder.log))
            recorder.wrapper_ops[self._first_op] = entry

    def _check_line(self, code: types.CodeType, instructions: Sequence[Instruction]) -> None:
        for action, name in instructions:
            if name in _UNTRACKED and action.endswith(("_ATTR", "_METHOD")):
                self._flag(f"uses {name}")
        if self._is_backward:  # Eager has not run this line yet, so stop before any effect.
            stored = {x for action, x in instructions if _is_shared_store(action)}
            changed = stored.intersection(self.state.settings)
            if code.co_name != "__init__" and may_mutate(instructions):
                changed |= set(self.state.mutables).intersection(self.state.settings)
            if changed:
                self._flag(f"may change {min(changed)} in the backward")

    def _keep_tracing(self) -> bool:
        """Stop and refuse if there is a problem, and return whether tracing continues."""
        state = self.state
        if state.caches:
            self._flag(f"uses the cache of {state.caches[0]}")
        if self._has_backward and (names := [*state.tensors, *self._unlisted & state.names]):
            self._flag(f"reads {min(names)}, which may change before the backward")
        if self.is_tracing() and (self.state.problem or not self._recorder.is_active):
            self._stop()
            if self.state.problem is not None:
                self._recorder.refuse(Reason.HIDDEN_CALLBACK, f"{self._name} {self.state.problem}")
        return self.is_tracing()

    def _stop(self) -> None:
        sys.settrace(self._previous)


def _is_shared_store(action: str) -> bool:
    return action.startswith(("STORE_", "DELETE_")) and "_FAST" not in action
