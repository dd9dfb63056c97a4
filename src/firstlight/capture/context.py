"""The state of one capture. It is also the interpreter's ``Host``, the link to torch."""

from __future__ import annotations

import contextlib
import os
import types
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from firstlight import _torch, trees
from firstlight.capture import dtensor
from firstlight.capture.autograd.notes import AutogradNotes
from firstlight.capture.recorder import Recorder
from firstlight.capture.scalars import Scalars
from firstlight.capture.symbolic.tracker import SizeTracker
from firstlight.capture.tape import Tape
from firstlight.diagnostics import UNKNOWN_LOCATION, Location, Phases
from firstlight.interpreter.calls import Interpreter
from firstlight.interpreter.forecast import Forecast
from firstlight.interpreter.frame import Frame
from firstlight.interpreter.machine import Host, Model
from firstlight.interpreter.state.escapes import TRANSPARENT_TYPES
from firstlight.interpreter.state.records import Slot, Write
from firstlight.interpreter.state.values import IDENTITY_TYPES
from firstlight.program import subclasses, torch_state
from firstlight.program.tensor_guards import InputTensor, edge_of

_TORCH_FILES = os.path.dirname(torch.__file__) + os.sep
# C++ calls into these files to create an op's Python object, to dispatch, and to warn.
_TRUSTED = ("_ops.py", "_library/simple_registry.py", "_library/autograd.py")
_TRUSTED_FILES = {_TORCH_FILES + x.replace("/", os.sep) for x in _TRUSTED} | {warnings.__file__}

trees.VALUE_TYPES.update((torch.Size, torch.device, torch.finfo, torch.iinfo))
IDENTITY_TYPES.update((torch.dtype, torch.layout, torch.memory_format, torch.qscheme))
IDENTITY_TYPES.add(_torch.AttentionBackend)
TRANSPARENT_TYPES.add(torch.Generator)


class CaptureContext(Host):
    """``overrides`` are keyed by code object, or for torch's functions by (file, qualname)."""

    computed_types = (torch.Tensor, _torch.FunctionBase)
    library_files = _TORCH_FILES

    def __init__(
        self,
        models: Callable[[Any], Model | None],
        torch_overrides: Mapping[tuple[str, str], Model],
        overrides: Mapping[Any, Model],
    ) -> None:
        self._models, self._torch_overrides, self._overrides = models, torch_overrides, overrides
        self.state = torch_state.snapshot()  # on entry
        self.phases = Phases()
        self.vm = vm = Interpreter(self)
        vm.trusted.add(_torch.start_cuda.__code__)  # The first op on a GPU calls this.
        self.recorder = Recorder(self.location, vm.refuse)
        self.checks: list[Any] = []  # the place and outcome of each check on tensor values
        self.state_changes: list[Write] = []  # dropped if the call restores torch's state
        self.is_differentiable = False  # whether any result requires grad
        self.input_tensors: dict[int, InputTensor] = {}  # by id, in the order found
        self.generator_slots: list[Slot] = []  # of the recorder's generators
        self.autograd = AutogradNotes()
        self.tape = Tape(self.recorder, self.input_tensors)
        self.sizes = SizeTracker(vm, self.tape, self.state, self.autograd.packed)
        self.scalars = vm.numbers.calculator = Scalars(vm, self.tape, self.sizes)
        self.on_input_tensor: Callable[[], None] | None = None
        self.on_stop: list[Callable[[], None]] = []
        self.forward_length: int | None = None  # in nodes; set when the forward ends
        self._is_recorder_pushed = self._has_read_values = False
        self._open_calls = 0
        self._forecast = Forecast()
        self._library_frame: Frame | None = None
        self._location = UNKNOWN_LOCATION

    @contextlib.contextmanager
    def recording_ops(self) -> Iterator[None]:
        _torch.push_dispatch_mode(self.recorder)
        self._is_recorder_pushed = True
        try:
            yield
        finally:
            self._pop_recorder()

    def _pop_recorder(self) -> None:
        if not self._is_recorder_pushed:
            return
        self._is_recorder_pushed = False
        above = []  # modes that the program has entered and not left
        while _torch.dispatch_mode_count():
            mode = _torch.pop_dispatch_mode(None)
            if mode is self.recorder:
                break
            above.append(mode)
        for mode in reversed(above):
            _torch.push_dispatch_mode(mode)

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._open_calls += 1  # This inlines `inside_torch`, which costs more than a small op.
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
        elif self.vm.breaker is not None:
            self.autograd.note_new_nodes(self.vm.outermost_place)

    def final_size(self, size: int) -> float:
        """Predict nothing after a read of tensor values, which may end a loop early."""
        return size if self._has_read_values else self._forecast.total(self.vm.frame, size)

    def location(self) -> Location:
        """The stack is walked only once for each library frame."""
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
        """Leaving an inference mode that the call entered would reinstall the recorder."""
        return torch.is_inference_mode_enabled() == self.state.inference_mode

    def note_check(self, outcome: Any) -> None:
        self._has_read_values = True
        if self.vm.breaker is not None:
            self.checks.append((self.vm.outermost_place(), outcome))

    def close(self) -> None:
        """Release the program's objects, as its autograd graph may keep this context alive."""
        self.vm.stop()
        self.vm.forget()
        self.tape.close()
        self.recorder.forget_tensors()
        self.sizes.retracer = None
        self.input_tensors.clear()
        self._library_frame, self._forecast = None, Forecast()
        self.autograd.forget()

    def first_sight(self, value: Any, slot: Slot) -> None:
        kind, ledger = slot.kind, self.vm.ledger
        if issubclass(kind, torch.Generator):
            self.recorder.generators.append(value)
            self.generator_slots.append(slot)
        if not issubclass(kind, torch.Tensor):
            return
        if self.on_input_tensor is not None:
            self.on_input_tensor()
        with self.recorder.pause(), _torch.DisableFunctions():
            fault = _fault(value)
            if fault is not None:
                ledger.expect(fault, _fault, value)
                self.vm.unsupported_objects[id(value)] = fault
                return
            node = self.recorder.add_input(value) if kind in subclasses.PLAIN_TYPES else None
            inp = self.input_tensors[id(value)] = InputTensor(
                value, slot, node, _torch.version_of(value), value.requires_grad, edge_of(value)
            )
            self.sizes.add_input(inp, len(self.input_tensors) - 1)
            if node is None:
                self.vm.lookup(kind, "__torch_dispatch__")
                flattens = subclasses.Flattens(value)
                ledger.expect(True, flattens, value)
                for name in flattens.answer[0]:
                    ledger.field(value, name)

    def model_of(self, function: Any) -> Model | None:
        return self._models(function)

    def override_of(self, code: types.CodeType) -> Model | None:
        if not code.co_filename.startswith(_TORCH_FILES):
            return self._overrides.get(code)
        key = code.co_filename.removeprefix(_TORCH_FILES).replace(os.sep, "/"), code.co_qualname
        return self._overrides.get(key) or self._torch_overrides.get(key)

    def size_for_guards(self, number: int) -> int | None:
        return self.sizes.for_guards(number, self.input_tensors)

    def are_one(self, left: Any, right: Any) -> bool:
        """Dropout returns an empty tensor itself, but its steps make another."""
        inputs, vm = self.sizes.dropout_inputs, self.vm
        if not inputs or not issubclass(type(left), torch.Tensor):
            return False
        first, second = [inputs.get(x, x) for x in map(self.recorder.value_of, (left, right))]
        if first is not second or first not in inputs.values():
            return False
        return not vm.call(bool, vm.call(torch.Tensor.numel, left))

    def trusts(self, code: types.CodeType) -> bool:
        if self._open_calls and dtensor.is_sharding_code(code, self.input_tensors):
            return True
        # Any `__torch_dispatch__` that gets here is the recorder's or a wrapper subclass's.
        return code.co_name == "__torch_dispatch__" or code.co_filename in _TRUSTED_FILES

    def pause(self) -> contextlib.AbstractContextManager[None]:
        return self.recorder.pause()

    def stop(self) -> None:
        self.recorder.stop()
        while self.on_stop:
            self.on_stop.pop()()
        # Torch restores the mode stack after an op, so inside one the recorder stays on it, idle.
        if not (self._open_calls or self.recorder.open_ops) and self.can_suspend():
            self._pop_recorder()


def _fault(tensor: torch.Tensor) -> str | None:
    kind = type(tensor)
    if kind not in subclasses.PLAIN_TYPES and not subclasses.is_wrapper_type(kind):
        return f"a tensor of the class {kind.__name__}"
    if _torch.is_functorch_wrapper(tensor):
        return "a tensor that torch.func has wrapped"
    return subclasses.unsupported_kind(tensor)
