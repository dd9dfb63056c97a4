"""Follows the symbolic sizes of one capture: from the old tensors, through each call into torch.

Whatever cannot be followed is *pinned*: the capture then holds for that size's present value alone.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from firstlight.capture.symbolic.annotations import Annotations, dense_strides
from firstlight.capture.symbolic.inputs import SizeHistory, marked_dims
from firstlight.capture.symbolic.overlap import assume_no_overlap
from firstlight.capture.symbolic.python_ints import SizeNumbers
from firstlight.diagnostics import log
from firstlight.interpreter.breaks.frames import Place
from firstlight.interpreter.native.faults import describe_error
from firstlight.interpreter.state.ledger import Slot, root_of
from firstlight.ir.sizes import Sym, hint
from firstlight.ir.types import Size, TensorType
from firstlight.program.recording import Specialization
from firstlight.program.size_guards import Sources
from firstlight.program.tensor_guards import InputTensor

if TYPE_CHECKING:
    from firstlight.capture.context import TorchHost
    from firstlight.capture.symbolic.retrace import SecondRun


class SizeTracker:
    def __init__(self, host: TorchHost) -> None:
        self.annotations = Annotations()
        self.numbers = SizeNumbers(host.vm, self)
        self.sources = Sources()
        self.is_allowed = False
        self.second_run: SecondRun | None = None  # from the first symbol on
        self.specializations: dict[Place, Specialization] = {}  # the first at each instruction
        self.annotations.assumptions.on_specialize = self._note_pin
        self._is_in_op = False
        self._host = host
        self._history = SizeHistory()
        self._at_once = False

    def allow(self, history: SizeHistory, at_once: bool) -> None:
        """With ``at_once``, the sizes of the arguments are symbols before they have changed."""
        self.is_allowed, self._history, self._at_once = True, history, at_once
        history.begin()
        if self._follows_data:
            self._start()

    @property
    def _follows_data(self) -> bool:
        return self._at_once or self._history.data_sizes_vary

    @property
    def values(self) -> list[int]:
        """Of the symbols, in this call."""
        return [symbol.hint for symbol in self.annotations.assumptions.symbols]

    @property
    def has_symbols(self) -> bool:
        """False once all are pinned."""
        assumptions = self.annotations.assumptions
        return any(type(assumptions.resolved(symbol)) is Sym for symbol in assumptions.symbols)

    def follow_call(self) -> None:
        """A call has been put on the tape."""
        if self.second_run is not None and self._host.vm.is_recording:
            self._is_in_op = True
            self.second_run.catch_up()
            self._is_in_op = False

    def _note_pin(self, value: int) -> None:
        vm = self._host.vm
        if vm.breaker is not None and vm.frame is not None:
            self.specializations.setdefault(
                vm.outermost_place(), Specialization(value, self._is_in_op)
            )

    def blame(self) -> None:
        self.annotations.assumptions.location = self._host.location()

    def symbol(self, value: int, least: int) -> Any:
        self._start()
        self.blame()
        return self.annotations.assumptions.symbol(value, least, "a size")

    def _start(self) -> None:
        if self.second_run is None:
            from firstlight.capture.symbolic.retrace import SecondRun

            self.second_run = SecondRun(self._host, self._follows_data)

    def first_sight(self, old: InputTensor) -> None:
        if not self.is_allowed or old.node is None or old.slot.kind is torch.nn.Parameter:
            return
        real = old.node.tensor
        sizes, strides = self._history.changes(old.slot, real)
        dynamic, static = marked_dims(old.tensor)
        if self._at_once and self._is_argument(old.slot):
            dynamic = strides = set(range(len(real.shape)))
        varying = (sizes | dynamic) - static
        if not varying and not strides:
            return
        shape = tuple(self._size(n, dim in varying) for dim, n in enumerate(real.shape))
        type = TensorType(real.dtype, shape, self._strides(real, shape, strides), 0, real.device)
        if type.is_symbolic:
            self.sources.tensors[len(self._host.input_tensors) - 1] = old.symbolic = type
            self.annotations.assign(old.node, type)

    def _is_argument(self, slot: Slot) -> bool:
        return root_of(slot).index - self._host.first_argument in (0, 1)

    def _size(self, value: int, varies: bool) -> Size:
        return self.symbol(value, 2) if varies and value >= 2 else value

    def _strides(self, real: TensorType, shape: Any, changed: set[int]) -> list[Size]:
        """The guard checks these, so a stride that equals a product may be taken for it."""
        strides = dense_strides(real, shape)
        for dim in sorted(range(len(shape)), key=real.strides.__getitem__):
            if strides[dim] is None:
                spans = [s * n for s, n in zip(strides, shape, strict=True) if s is not None]
                found = [span for span in spans if hint(span) == real.strides[dim]]
                strides[dim] = found[0] if found else self._size(real.strides[dim], dim in changed)
        if not real.may_overlap and Sym in map(type, (*shape, *strides)):
            assume_no_overlap(self.annotations.assumptions, TensorType(real.dtype, shape, strides))
        return strides

    def type_of(self, tensor: torch.Tensor) -> TensorType | None:
        """None unless it is symbolic."""
        node = self._host.recorder.value_of(tensor) if self.second_run else None
        type = node and self.annotations.type_of(node)
        return type if type and type.is_symbolic else None

    def pin_parts(self, tensor: torch.Tensor) -> None:
        """A wrapper has no symbolic sizes of its own, so those of what it holds must not vary."""
        if self._host.recorder.value_of(tensor) is None:
            parts = filter(None, self._host.nodes_of(tensor))
            self.annotations.specialize([self.annotations.type_of(part) for part in parts])

    def give_up(self, why: object) -> None:
        cause = describe_error(why) if isinstance(why, BaseException) else why
        log("captures", lambda: f"{self._host.location()}: sizes stay constant, as {cause}")
        self.blame()
        self.annotations.assumptions.specialize_all()
        self.is_allowed, self.second_run = False, None
