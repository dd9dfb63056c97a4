"""What a capture comes back with."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from firstlight.diagnostics import (
    Phases,
    Refusal,
)
from firstlight.interpreter.breaks.frames import Place
from firstlight.interpreter.state.guards import Guards
from firstlight.interpreter.state.ledger import Slot
from firstlight.ir.graph import Graph, Node
from firstlight.program import torch_state
from firstlight.program.outputs import OutputPlan
from firstlight.program.size_guards import SizeGuard
from firstlight.program.tape import Dispatched, TensorId, TorchCall, WrapperOp
from firstlight.program.tensor_guards import TensorCheck


@dataclass
class Conditions:
    """When a later call would go the same way."""

    state: torch_state.TorchState
    guards: Guards
    tensor_slots: list[Slot]
    tensor_check: TensorCheck
    size_guard: SizeGuard | None = None

    def __post_init__(self) -> None:
        self._pick_tensors = self.guards.picker(self.tensor_slots)
        self.passes: Callable[[Any], bool] = self.tensor_check.__call__  # or a quicker form of it

    def match(self, *roots: Any) -> tuple[list[Any], Any, list[int] | None] | None:
        """The old objects of this call, the tensors among them, and the values of the symbols.

        The caller checks ``state``.
        """
        found = self.guards.check(*roots)
        if found is None:
            return None
        tensors = self._pick_tensors(found)
        if not self.passes(tensors):
            return None
        if self.size_guard is None:
            return found, tensors, None
        sizes = self.size_guard(found, tensors)
        return None if sizes is None else (found, tensors, sizes)

    def mismatch(self, state: torch_state.TorchState, *roots: Any) -> tuple[int, Callable[[], str]]:
        """How many of the guards hold, and what says why the next does not."""
        if state != self.state:
            return 0, lambda: torch_state.difference(self.state, state)
        found = self.guards.check(*roots)
        if found is None:
            return 1, lambda: self.guards.first_failure(*roots)
        tensors, size_guard = self._pick_tensors(found), self.size_guard
        if not self.tensor_check(tensors):
            return 2, lambda: self.tensor_check.failure(tensors, self._name)
        if size_guard is not None and size_guard(found, tensors) is None:
            return 3, lambda: size_guard.failure(found, tensors, self._name)
        return 4, lambda: "the tensors' values lead another way"

    def _name(self, old: Slot | int) -> str:
        return self.guards.name(self.tensor_slots[old] if isinstance(old, int) else old)


class InputRecord(NamedTuple):
    """An old tensor, as far as autograd's graph depends on it."""

    value: Any  # its node, or for a wrapper subclass a tree of them
    storage_offset: int  # 0 unless the call relies on it
    requires_grad: bool
    has_history: bool
    is_written: bool
    is_saved_wrapper: bool  # the backward's dispatch sees its attributes as they are by then


@dataclass
class Rerun:
    """What it takes to make eager's autograd graph of a replayed call."""

    calls: list[TorchCall]
    log: list[Dispatched]
    wrapper_ops: dict[int, WrapperOp]
    state: torch_state.TorchState
    input_tensors: dict[TensorId, InputRecord]
    numbers: dict[TensorId, int]  # the tensors that stood for numbers, and their places
    packings: list[int] | None  # the numbers of what the calls give to saved-tensor hooks, if any
    saved: list[Collection[Node]]  # by part, the owners of what it saves, and its saved views
    visible: list[TensorId]
    segment_starts: set[int]
    resolved: Callable[[Any], Any]  # for the sizes on the tape

    @functools.cached_property
    def saved_wrappers(self) -> list[tuple[int, TensorId]]:
        """Each with its position among the old tensors."""
        return [
            (i, ref)
            for i, (ref, old) in enumerate(self.input_tensors.items())
            if old.is_saved_wrapper
        ]


@dataclass
class Recording:
    """It holds no tensor of the user's."""

    graph: Graph
    input_positions: list[int]  # of the graph's inputs, among the old tensors
    number_positions: list[int]  # of the old numbers in its last input, among what guards find
    output_plan: OutputPlan
    effects: Callable[[list[Any], Any], Any]  # fills custom Functions' contexts too
    effect_count: int
    version_bumps: list[int]  # old tensors, each as often as its counter rises
    makes_inference_tensors: bool
    checkpointed: set[Node]
    rerun: Rerun | None
    parameters: list[int]  # among the graph's inputs


@dataclass
class Capture:
    """One real call: a result or an error, and a recording or a refusal."""

    result: Any = None
    error: BaseException | None = None
    conditions: Conditions | None = None
    recording: Recording | None = None
    refusal: Refusal | None = None
    graph_break: Refusal | None = None  # why the region ends before the call does
    end: Place | None = None  # where it does
    spoiled_at: Place | None = None  # a break there would have avoided the refusal
    checks: list[Any] = field(default_factory=list)
    specializations: dict[Place, Specialization] = field(default_factory=dict)  # of sizes
    warns: bool = False  # its effects repeat a warning that torch gave
    sizes_by_data: bool = False  # whether the size of some op's result depends on values
    was_set_up: bool = False  # the recording was dropped, as no later call would fit it
    is_undone: bool = False  # the call has left no trace, and is still to be made
    fault: Exception | None = None  # of our own
    phases: Phases = field(default_factory=Phases)


class Specialization(NamedTuple):
    value: int
    is_in_op: bool  # rather than in Python


class Variation(NamedTuple):
    """What may become a symbol once it has changed, and whether an argument need not change."""

    numbers: bool = True
    sizes: bool = True
    at_once: bool = False
