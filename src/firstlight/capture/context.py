"""Torch as the interpreter's host: all that one capture gathers about tensors."""

from __future__ import annotations

import contextlib
import os
import types
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from firstlight import _torch
from firstlight.capture import dtensor
from firstlight.capture.callbacks.subclass_dispatch import SubclassWatch
from firstlight.capture.models import ops, table
from firstlight.capture.models.autograd import AutogradNotes
from firstlight.capture.recorder import Recorder
from firstlight.capture.scalars import Scalars
from firstlight.capture.symbolic.tracker import SizeTracker
from firstlight.capture.tape import Tape
from firstlight.diagnostics import UNKNOWN_LOCATION, Location
from firstlight.interpreter.forecast import Forecast
from firstlight.interpreter.frame import Frame
from firstlight.interpreter.machine import Machine
from firstlight.interpreter.models.rules import Model
from firstlight.interpreter.state.ledger import Slot, Write
from firstlight.ir.graph import Node
from firstlight.program import subclasses, torch_state
from firstlight.program.subclasses import unsupported_kind
from firstlight.program.tensor_guards import InputTensor, edge_of

_TORCH_FILES = os.path.dirname(torch.__file__) + os.sep
# C calls into these to make an op's Python object, to dispatch it, and to show a warning.
_TRUSTED_FILES = (
    os.path.join(_TORCH_FILES, "_ops.py"),
    os.path.join(_TORCH_FILES, "_library", "simple_registry.py"),
    os.path.join(_TORCH_FILES, "_library", "autograd.py"),
    warnings.__file__,
)


class TorchHost:
    computed_types: tuple[type, ...] = (torch.Tensor, _torch.FunctionBase)
    library_files = _TORCH_FILES

    def __init__(self, overrides: Mapping[types.CodeType, Model]) -> None:
        self.state = torch_state.snapshot()  # as the call found it
        self.vm = Machine(self)
        self.vm.trusted.add(_torch.start_cuda.__code__)  # the first op on a GPU calls it
        self.recorder = Recorder(self.location, self.vm.refuse)
        self.recorder.on_check = self._note_check
        self.recorder.final_size = self._final_size
        self.checks: list[Any] = []  # the place and the outcome of each check on values
        self.state_changes: list[Write] = []  # needed only if the region leaves them in force
        self.is_differentiable = False  # some tensor has been given a history
        self.input_tensors: dict[int, InputTensor] = {}  # by id, in the order found
        self.sizes = SizeTracker(self)
        self.tape = Tape(self.recorder, self.input_tensors, self.sizes.follow_call)
        self.first_argument = 0  # the slot of the call's `args`, which that of `kwargs` follows
        self.autograd = AutogradNotes()
        self.scalars = self.vm.numbers.calculator = Scalars(self)
        self.on_old_tensor: Callable[[], None] | None = None
        self.on_stop: list[Callable[[], None]] = []
        self.forward_length: int | None = None  # in nodes, once a dry backward has added more
        self.recorder.on_subclass = SubclassWatch(self).start
        self._overrides = overrides
        self._is_listening = False
        self._open_calls = 0
        self._forecast = Forecast()
        self._has_read_values = False
        self._library_frame: Frame | None = None
        self._location = UNKNOWN_LOCATION

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Send this thread's ops to the recorder."""
        _torch.push_dispatch_mode(self.recorder)
        self._is_listening = True
        try:
            yield
        finally:
            self._stop_listening()

    def _stop_listening(self) -> None:
        if not self._is_listening:
            return
        self._is_listening = False
        above = []  # modes that the program has entered and not left
        while _torch.dispatch_mode_count():
            mode = _torch.pop_dispatch_mode(None)
            if mode is self.recorder:
                break
            above.append(mode)
        for mode in reversed(above):
            _torch.push_dispatch_mode(mode)

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._open_calls += 1  # as `inside_torch`, which would cost more than many an op
        try:
            return self.vm.native(function, args, kwargs)
        finally:
            self._leave_torch()

    @contextlib.contextmanager
    def inside_torch(self) -> Iterator[None]:
        self._open_calls += 1
        try:
            yield
        finally:
            self._leave_torch()

    def _leave_torch(self) -> None:
        self._open_calls -= 1
        if not self.vm.is_recording:
            self.stop()

    def _final_size(self, size: int) -> float:
        """A loop that looks at values may end on any turn, however many it has left."""
        return size if self._has_read_values else self._forecast.total(self.vm.frame, size)

    def location(self) -> Location:
        """While a library's frame runs, the blame stays on one line, or on that frame."""
        frame = self.vm.frame
        if frame is None or frame is not self._library_frame:
            self._location = self.vm.location()
            # The user's frames are quick to locate, and must not be kept alive.
            file = frame.code.source.co_filename if frame else ""
            is_library = file != self._location.file or file.startswith(_TORCH_FILES)
            self._library_frame = frame if is_library else None
        elif frame.code.source.co_filename == self._location.file:
            self._location = Location(self._location.file, frame.line)
        return self._location

    def can_suspend(self) -> bool:
        """An inference mode that the call has entered would bring the recorder back on its exit."""
        return torch.is_inference_mode_enabled() == self.state.inference_mode

    def _note_check(self, outcome: Any) -> None:
        self._has_read_values = True
        if self.vm.breaker is not None:
            self.checks.append((self.vm.breaker.outermost_place(), outcome))

    def close(self) -> None:
        """Let go of the program's objects. Its autograd graph may keep this host alive."""
        self.vm.stop()
        self.vm.forget()
        self.tape.close()
        self.recorder.forget_tensors()
        self.sizes.second_run = None
        self.input_tensors.clear()
        self._library_frame, self._forecast = None, Forecast()
        self.autograd.forget()

    def nodes_of(self, tensor: torch.Tensor) -> list[Node | None]:
        """The values of a tensor: several for a wrapper subclass, and None for one unknown."""
        if type(tensor) in subclasses.PLAIN_TYPES:
            while (node := self.recorder.value_of(tensor)) is None and _torch.is_transformed(
                tensor
            ):
                tensor = _torch.unwrap_once(tensor)  # ops reach the recorder below torch.func
            return [node]
        return [self.recorder.value_of(part) for part in subclasses.plain_parts(tensor)]

    # The Host protocol

    def first_sight(self, value: Any, slot: Slot) -> None:
        kind, ledger = slot.kind, self.vm.ledger
        if not issubclass(kind, torch.Tensor):
            return
        if self.on_old_tensor is not None:
            self.on_old_tensor()
        with self.pause(), _torch.DisableFunctions():
            fault = _fault(value)
            if fault is not None:
                ledger.expect(fault, _fault, value)
                self.vm.untouchable[id(value)] = fault
                return
            node = self.recorder.add_input(value) if kind in subclasses.PLAIN_TYPES else None
            old = self.input_tensors[id(value)] = InputTensor(
                value, slot, node, _torch.version_of(value), value.requires_grad, edge_of(value)
            )
            self.sizes.first_sight(old)
            if node is None:
                self.vm.lookup(kind, "__torch_dispatch__")
                flattens = subclasses.Flattens(value)
                ledger.expect(True, flattens, value)
                for name in flattens.answer[0]:
                    ledger.field(value, name)

    def model_of(self, function: Any) -> Model | None:
        return table.model_of(function)

    def override_of(self, code: types.CodeType) -> Model | None:
        if code.co_filename.startswith(_TORCH_FILES):
            path = code.co_filename.removeprefix(_TORCH_FILES).replace(os.sep, "/")
            return table.OVERRIDES.get((path, code.co_qualname))
        return self._overrides.get(code)

    def trusts(self, code: types.CodeType) -> bool:
        if self._open_calls and dtensor.is_its_code(self, code):
            return True
        # Only the recorder and wrapper subclasses get this far with a `__torch_dispatch__`.
        return code.co_name == "__torch_dispatch__" or code.co_filename in _TRUSTED_FILES

    @contextlib.contextmanager
    def pause(self) -> Iterator[None]:
        was_active, self.recorder.is_active = self.recorder.is_active, False
        try:
            yield
        finally:
            self.recorder.is_active = was_active and self.vm.is_recording

    def stop(self) -> None:
        self.recorder.is_active = False
        while self.on_stop:
            self.on_stop.pop()()
        # An open op or inference mode would put the recorder back, so then it stays, idle.
        is_in_torch = self._open_calls or self.recorder.open_ops
        if not is_in_torch and torch.is_inference_mode_enabled() == self.state.inference_mode:
            self._stop_listening()


def _fault(tensor: torch.Tensor) -> str | None:
    kind = type(tensor)
    if kind not in subclasses.PLAIN_TYPES and not subclasses.is_wrapper_type(kind):
        return f"a tensor of the class {kind.__name__}"
    if _torch.is_functorch_wrapper(tensor):
        return "a tensor that torch.func has wrapped"
    return unsupported_kind(tensor)


ops.register_constants()
