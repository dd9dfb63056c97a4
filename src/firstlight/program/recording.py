"""The result of a capture: its guards, and the recording that a replay runs."""

from __future__ import annotations

import enum
import functools
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from firstlight.diagnostics import Phases, Refusal
from firstlight.interpreter.frame import Place
from firstlight.interpreter.state.guards import Guards
from firstlight.interpreter.state.records import Slot
from firstlight.ir.graph import Graph, Node
from firstlight.program import torch_state
from firstlight.program.outputs import OutputPlan
from firstlight.program.size_guards import SizeGuard
from firstlight.program.tape import Dispatched, TensorId, TorchCall, WrapperOp
from firstlight.program.tensor_guards import TensorCheck


class Mismatch(enum.IntEnum):
    """The kind of guard that rejects a call. A higher value means that more guards passed."""

    TORCH_STATE, PYTHON_STATE, TENSOR_TYPE, TENSOR_SIZE, SIZE_CONDITION, TENSOR_VALUES = range(6)


@dataclass
class Conditions:
    """All the guards of one capture."""

    state: torch_state.TorchState
    guards: Guards
    tensor_slots: list[Slot]
    tensor_check: TensorCheck
    size_guard: SizeGuard | None = None

    def __post_init__(self) -> None:
        self._pick_tensors = self.guards.picker(self.tensor_slots)
        self.passes: Callable[[Any], bool] = self.tensor_check.__call__  # or a native version

    def match(self, *roots: Any) -> tuple[list[Any], Any, list[int] | None] | None:
        """Return the input objects, input tensors and symbols. The caller checks ``state``."""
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

    def mismatch(
        self, state: torch_state.TorchState, *roots: Any
    ) -> tuple[Mismatch, Callable[[], str]]:
        """Return the kind of the first failing guard, and a function that explains it."""
        if state != self.state:
            return Mismatch.TORCH_STATE, lambda: torch_state.difference(self.state, state)
        found = self.guards.check(*roots)
        if found is None:
            return Mismatch.PYTHON_STATE, lambda: self.guards.first_failure(*roots)
        tensors, check, size_guard = self._pick_tensors(found), self.tensor_check, self.size_guard
        if not check(tensors):
            is_size = re.search("(size|stride) mismatch", check.failure(tensors, str))
            kind = Mismatch.TENSOR_SIZE if is_size else Mismatch.TENSOR_TYPE
            return kind, lambda: check.failure(tensors, self._name)
        if size_guard is not None and size_guard(found, tensors) is None:
            return Mismatch.SIZE_CONDITION, lambda: size_guard.failure(found, tensors, self._name)
        return Mismatch.TENSOR_VALUES, lambda: "the tensors' values lead another way"

    def _name(self, where: Slot | int) -> str:
        return self.guards.name(self.tensor_slots[where] if isinstance(where, int) else where)


class InputRecord(NamedTuple):
    """The properties of an input tensor that the autograd graph depends on."""

    value: Any  # a node, or a Wrapper of nodes
    storage_offset: int  # 0 unless the call relies on it
    requires_grad: bool
    has_history: bool
    is_written: bool
    is_saved_wrapper: bool  # whether the backward reads its attributes


@dataclass
class Rerun:
    """The data needed to rebuild eager's autograd graph for a replayed call."""

    calls: list[TorchCall]
    log: list[Dispatched]
    wrapper_ops: dict[int, WrapperOp]
    state: torch_state.TorchState
    input_tensors: dict[TensorId, InputRecord]
    numbers: dict[TensorId, int]  # plan positions of the tensors that replaced numbers
    packings: list[int] | None  # the pack indices that `calls` use, if hooks are on
    saved: list[Collection[Node]]  # by segment, the saved owners and views
    visible: list[TensorId]
    segment_starts: set[int]

    @functools.cached_property
    def saved_wrappers(self) -> list[tuple[int, TensorId]]:
        inputs = enumerate(self.input_tensors.items())
        return [(position, ref) for position, (ref, inp) in inputs if inp.is_saved_wrapper]


@dataclass
class Recording:
    """What a replay runs. It holds none of the user's tensors."""

    graph: Graph
    input_positions: list[int]  # of the graph's inputs among the input tensors
    number_positions: list[int]  # of the varying numbers among the objects that guards find
    generator_positions: list[int]  # likewise, for each GeneratorInput
    output_plan: OutputPlan
    effects: Callable[[list[Any], Any], Any]  # also fills each custom Function's `ctx`
    effect_count: int
    version_bumps: list[int]  # input positions, once for each bump
    makes_inference_tensors: bool
    checkpointed: set[Node]
    rerun: Rerun | None
    parameters: list[int]  # indices of the graph's inputs


class Specialization(NamedTuple):
    value: int
    is_in_op: bool  # False if Python code needed the value


@dataclass
class Program:
    """What one capture leaves for later calls."""

    conditions: Conditions
    graph_break: Refusal | None  # why the region ends before the call does
    end: Place | None  # where that graph break is
    checks: list[Any]  # the place and outcome of each check on tensor values
    specializations: dict[Place, Specialization]
    warns: bool  # whether the effects repeat a warning from torch
    phases: Phases
    recording: Recording | None = None
    sizes_by_data: bool = False  # whether an op has a data-dependent result size


@dataclass
class Capture:
    """The outcome of one real call."""

    result: Any = None
    error: BaseException | None = None
    program: Program | None = None  # None if no guards were built
    refusal: Refusal | None = None
    graph_break: Refusal | None = None
    end: Place | None = None
    refused_at: Place | None = None  # A graph break here would have avoided the refusal.
    was_set_up: bool = False  # The call only created state, so its recording was dropped.
    is_undone: bool = False  # The call was rolled back, and must be made again.
    fault: Exception | None = None  # a bug in firstlight

    @property
    def recording(self) -> Recording | None:
        return self.program.recording if self.program else None


class Variation(NamedTuple):
    """Which values become symbols after changing. With ``at_once``, arguments need not change."""

    numbers: bool = True
    sizes: bool = True
    at_once: bool = False
