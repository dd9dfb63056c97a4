"""Makes one call for real, and comes back with its outcome and with what a replay needs."""

from __future__ import annotations

import contextlib
import gc
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from firstlight import _torch
from firstlight.capture import ambient, autograd_graph
from firstlight.capture.assembly import Assembly, Planner, with_bases
from firstlight.capture.autograd_graph import TangledGraphError
from firstlight.capture.backward import DryRun
from firstlight.capture.differentiation import effect_count, watching_hooks
from firstlight.capture.forgetting import Forgetter
from firstlight.capture.host import TorchHost
from firstlight.capture.inputs import TensorCheck, edge_of
from firstlight.capture.shapes import DataNeededError
from firstlight.capture.tape import Ref, Tape
from firstlight.diagnostics import (
    UNKNOWN_LOCATION,
    Location,
    Phases,
    Reason,
    Refusal,
    UnsupportedError,
    log,
)
from firstlight.interpreter.effects import Effects, NotRebuildableError
from firstlight.interpreter.guards import Guards
from firstlight.interpreter.ledger import Slot
from firstlight.interpreter.numbers import History
from firstlight.interpreter.regions import Breaks, Resumption, Splitter
from firstlight.interpreter.rules import Model
from firstlight.interpreter.suspension import Place, with_recipes
from firstlight.ir.graph import Graph, Node

_MANY_STATES = 32
_MAX_SNAPSHOT_BYTES = 1 << 14


@dataclass
class Conditions:
    """When a later call would go the same way."""

    state: ambient.Ambient
    guards: Guards
    tensor_slots: list[Slot]
    tensor_check: TensorCheck

    def __post_init__(self) -> None:
        self._pick_tensors = self.guards.picker(self.tensor_slots)
        self.passes: Callable[[Any], bool] = self.tensor_check  # or a quicker form of it

    def match(self, *roots: Any) -> tuple[list[Any], Any] | None:
        """The old objects of this call, and the tensors among them. The caller checks ``state``."""
        found = self.guards.check(*roots)
        if found is None:
            return None
        tensors = self._pick_tensors(found)
        return (found, tensors) if self.passes(tensors) else None

    def mismatch(self, state: ambient.Ambient, *roots: Any) -> str:
        if state != self.state:
            return ambient.difference(self.state, state)
        found = self.guards.check(*roots)
        if found is None:
            return self.guards.first_failure(*roots)
        tensors = self._pick_tensors(found)
        if self.tensor_check(tensors):
            return "the tensors' values lead another way"
        return self.tensor_check.failure(tensors, lambda i: self.guards.name(self.tensor_slots[i]))


@dataclass
class Rerun:
    """What it takes to make eager's autograd graph of a replayed call."""

    tape: Tape
    state: ambient.Ambient
    olds: list[Ref]
    flags: list[tuple[bool, bool]]  # whether each old tensor required grad, and had history
    numbers: dict[Ref, int]  # the tensors that stood for numbers, and their places
    visible: list[Ref]


@dataclass
class Recording:
    """It holds no tensor of the user's."""

    graph: Graph
    input_positions: list[int]  # of the graph's inputs, among the old tensors
    number_positions: list[int]  # of the old numbers in its last input, among what guards find
    assembly: Assembly
    effects: Callable[[list[Any], Any], Any]  # fills custom Functions' contexts too
    effect_count: int
    version_bumps: list[int]  # old tensors, each as often as its counter rises
    makes_inference_tensors: bool
    checkpointed: set[Node]
    rerun: Rerun | None


@dataclass
class Capture:
    """One real call: a result or an error, and a recording or a refusal."""

    result: Any = None
    error: BaseException | None = None
    conditions: Conditions | None = None
    recording: Recording | None = None
    refusal: Refusal | None = None
    split: Refusal | None = None  # why the region ends before the call does
    end: Place | None = None  # where it does
    spoiled_at: Place | None = None  # a break there would have avoided the refusal
    checks: list[Any] = field(default_factory=list)
    was_set_up: bool = False  # the recording was dropped, as no later call would fit it
    is_undone: bool = False  # the call has left no trace, and is still to be made
    fault: Exception | None = None  # of our own
    phases: Phases = field(default_factory=Phases)


def capture(
    target: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    overrides: Mapping[types.CodeType, Model],
    origin: Location,
    spares_memory: bool = False,
    history: History | None = None,
    skips_set_up: bool = False,
    breaks: Breaks | None = None,
) -> Capture:
    """``origin`` is blamed for what no one line has caused."""
    outcome, host = Capture(), TorchHost(overrides)
    vm, state = host.vm, host.state
    vm.numbers.history = history
    splitter = vm.splitter = Splitter(vm, breaks, host.can_suspend) if breaks else None
    host.on_old_tensor = _SetUpWatch(host) if skips_set_up else None
    can_forget = state.grad_mode and state.saved_tensor_hooks is not ambient.Hooks.EAGERS_TENSORS
    can_forget &= _torch.are_saved_tensor_hooks_allowed()
    forgetter = Forgetter(host) if spares_memory and can_forget else None
    hooks = forgetter and (forgetter.pack, forgetter.unpack)
    torch.clear_autocast_cache()  # a cast from it would have no origin
    with outcome.phases.timing("record"), collector_off(), contextlib.closing(host):
        with outcome.phases.timing("capture"), host.listening():
            roots = {vm.ledger.add_root(target): "self"}
            *slots, args, kwargs = vm.ledger.add_arguments(args, kwargs)
            roots.update(zip(slots, ("args", "kwargs"), strict=True))
            try:
                with watching_hooks(host, is_the_callers=True, hooks=hooks):
                    if splitter is None:
                        outcome.result = vm.call(target, *args, **kwargs)
                    else:
                        outcome.result = splitter.run(target, args, kwargs)
            except BaseException as error:
                outcome.error = error
                return outcome
            vm.splitter = None
            vm.finish()
        if splitter is not None:
            outcome.split, outcome.spoiled_at = splitter.cause, splitter.spoiled_at
            outcome.checks = host.checks
            outcome.end = outcome.result.place if outcome.split else None
        if not vm.is_recording and vm.refusal is None:
            outcome.was_set_up = True
            return outcome
        try:
            _conclude(outcome, host, state, roots, is_resumed=type(target) is Resumption)
        except Exception as error:
            outcome.fault = error
            vm.refuse(Reason.COMPILER_FAULT, f"capture raised {error!r}")
        outcome.refusal = vm.refusal
        if forgetter is not None and vm.is_recording and _can_undo(host, outcome):
            forgetter.undo()
            outcome.result, outcome.is_undone = None, True
    if outcome.refusal is not None:
        outcome.recording = None
        if outcome.refusal.location == UNKNOWN_LOCATION:
            outcome.refusal = Refusal(outcome.refusal.reason, outcome.refusal.detail, origin)
    return outcome


class _SetUpWatch:
    """Stops the recording of a call that makes state for many tensors, as a first step does."""

    def __init__(self, host: TorchHost) -> None:
        self._host = host
        self._writes_seen = self._states_made = 0

    def __call__(self) -> None:
        vm = self._host.vm
        for write in vm.ledger.writes[self._writes_seen :]:
            self._writes_seen += 1
            if len(write.args) == 3 and isinstance(write.args[0], dict):
                is_state = type(write.args[2]) is dict and not vm.ledger.is_old(write.args[2])
                self._states_made += is_state and id(write.args[1]) in self._host.olds
        if self._states_made >= _MANY_STATES and vm.is_recording:
            vm.stop()


def _can_undo(host: TorchHost, outcome: Capture) -> bool:
    if outcome.recording is None or outcome.recording.effect_count or not host.autograd.packed:
        return False
    olds = host.olds.values()
    return not any(old.has_new_history or old.as_found() is not old.tensor for old in olds)


@contextlib.contextmanager
def collector_off() -> Iterator[None]:
    """Collections would double the time, and run finalizers under the tripwire."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _conclude(
    outcome: Capture,
    host: TorchHost,
    state: ambient.Ambient,
    roots: dict[Slot, str],
    is_resumed: bool,
) -> None:
    vm, recorder, now = host.vm, host.recorder, ambient.snapshot()
    if now.inference_mode != state.inference_mode:
        vm.refuse(Reason.TORCH_STATE, f"after the call, {ambient.difference(state, now)}")
    for change in host.state_changes:
        change.is_dropped = now == state and not is_resumed and outcome.split is None
    olds = list(host.olds.values())
    written = {owner for owner, count in recorder.write_counts.items() if count}
    with outcome.phases.timing("guards"):
        _guard_written_leaves(host, written)
        for old in olds if host.is_differentiable else ():
            if old.requires_grad:
                vm.ledger.read(_gradient_dtype, old.tensor)
        guards = Guards(vm.ledger, roots)
        with ambient.restored(state.grad_mode, state.inference_mode, state.autocast):
            check = TensorCheck(olds, written, recorder.offset_dependent)
        outcome.conditions = Conditions(state, guards, [old.slot for old in olds], check)
    if check.overlaps:
        vm.refuse(Reason.ALIASED_WRITE, "the call writes to memory that two of its tensors share")
    if not vm.is_recording:
        return
    try:
        outcome.recording = _record(outcome, host, state, guards, written)
    except NotRebuildableError as error:
        vm.refuse(Reason.ESCAPING_OBJECT, f"{error} outlives the call")
    except DataNeededError as error:
        vm.refuse(Reason.AUTOGRAD, f"{error} in the backward depends on values")
    except TangledGraphError as error:
        vm.refuse(Reason.AUTOGRAD, str(error))
    except UnsupportedError as error:
        vm.refuse(error.refusal.reason, error.refusal.detail)


def _guard_written_leaves(host: TorchHost, written: set[Node]) -> None:
    """Eager refuses to change a leaf, and gives a view's base a new history too."""
    for old in list(host.olds.values()):
        if not written.isdisjoint(host.nodes_of(old.tensor)) and old.has_new_history:
            is_view = host.vm.ledger.read(_is_view, old.tensor)
            host.vm.ledger.expect(old.edge is None, getattr, old.tensor, "is_leaf")
            if is_view:
                host.vm.refuse(Reason.AUTOGRAD, "the call changes an old view, with gradients on")


def _gradient_dtype(tensor: Any) -> torch.dtype | None:
    return tensor.grad_dtype if _torch.base_of(tensor) is None and tensor.is_leaf else tensor.dtype


def _is_view(tensor: torch.Tensor) -> bool:
    return _torch.base_of(tensor) is not None


def _record(
    outcome: Capture, host: TorchHost, state: ambient.Ambient, guards: Guards, written: set[Node]
) -> Recording:
    vm, recorder, notes = host.vm, host.recorder, host.autograd
    kept = [application.saved for application in notes.functions.values()]
    with outcome.phases.timing("guards"):
        result = outcome.result
        if outcome.split is not None:
            result = with_recipes(result, vm.ledger.is_old)
        returned = (result, *notes.functions)
        effects = Effects(vm.ledger, returned, host.computed_types, guards.position, vm.addresses)
        log("effects", lambda: effects.source)
    graph = Graph([*recorder.graph.inputs, *host.scalars.close_input()], list(recorder.graph.nodes))
    host.forward_length, recorder.before_op = len(graph.nodes), None
    changed = [
        old for old in host.olds.values() if not written.isdisjoint(host.nodes_of(old.tensor))
    ]
    shown = [value for value in effects.computed if isinstance(value, torch.Tensor)]
    shown += [tensor for saved in kept for tensor in saved if tensor is not None]
    shown = [tensor for tensor in shown if id(tensor) not in host.olds]
    shown += [old.tensor for old in changed if old.has_new_history]
    visible = with_bases(shown, lambda t: id(t) in host.olds or recorder.value_of(t) is None)

    planner = Planner(host, visible)
    with outcome.phases.timing("dry backward"):
        needs_rerun = _plan_history(host, planner, visible, changed, state)
    assembly = planner.assembly
    assembly.computed = [planner.position(value) for value in effects.computed]

    rerun = None
    if needs_rerun:
        refs = [host.tape.ref(old.tensor) for old in host.olds.values()]
        flags = [(old.requires_grad, old.edge is not None) for old in host.olds.values()]
        numbers = {ref: planner.position_of_node(n) for ref, n in host.scalars.stand_ins.items()}
        rerun = Rerun(
            host.tape,
            state,
            refs,
            flags,
            numbers,
            [host.tape.ref(t) for t in shown if edge_of(t) is not None],
        )
    graph.outputs = list(assembly.owners)
    bumps = []
    for old in changed:
        writes = sum(recorder.write_counts[node] for node in host.nodes_of(old.tensor) if node)
        # Tensors that share a counter each show the others' writes too.
        count = min(_torch.version_of(old.tensor) - old.version, writes)
        # Autograd adds one itself when it gives an input a new history.
        bumps += [planner.position(old.tensor)] * (count - old.has_new_history)
    return Recording(
        graph,
        [i for i, old in enumerate(host.olds.values()) if old.node is not None],
        [guards.position(slot) for slot in host.scalars.slots],
        assembly,
        effects.build(),
        effects.write_count,
        bumps,
        _makes_inference_tensors(host, visible, changed, state),
        notes.checkpointed,
        rerun,
    )


def _plan_history(
    host: TorchHost,
    planner: Planner,
    visible: list[torch.Tensor],
    changed: list[Any],
    state: ambient.Ambient,
) -> bool:
    """Says whether the call has a backward that can run."""
    notes = host.autograd
    if any(edge_of(tensor) != edge for tensor, edge in notes.hooked):
        raise TangledGraphError("a tensor changes in place after it has got a hook")
    entries = {old.edge for old in host.olds.values() if old.edge is not None}
    parts = autograd_graph.split(visible, notes.functions, entries)
    mirrors_eager = state.saved_tensor_hooks is ambient.Hooks.EAGERS_TENSORS
    if mirrors_eager:
        is_plain = all(type(p.value) is Node and p.is_the_callers for p in notes.packed)
        if notes.packed and notes.effects_when_packed < effect_count(host):
            # A recomputation stops at the last tensor that it saves.
            raise TangledGraphError("a checkpointed call has effects after its last saved tensor")
        if not is_plain or any(application.saved for application in notes.functions.values()):
            raise TangledGraphError("a checkpoint holds another, a subclass or a custom Function")
    with host.listening():
        backwards = DryRun(host, visible, mirrors_eager).record(parts) if parts else {}
    can_run = any(backward.failure is None for backward in backwards.values())
    if can_run and notes.accumulates:
        # The tape cannot run again, as it would add to `.grad`. Behind a freed node none needs it.
        if all(backward.failure is None for backward in backwards.values()):
            raise TangledGraphError("the call runs a backward, and leaves another to be run")
        can_run = False
    for old in changed:
        if can_run or old.has_new_history:
            planner.copy_before_writes(old.tensor)
    if can_run:
        saved = {owner for backward in backwards.values() for owner in backward.reads}
        for old in host.olds.values():
            if old.node is not None and old.node not in saved and _is_cheap_to_copy(old.tensor):
                planner.snapshot(old.tensor)
    planner.attach(parts, backwards)
    if mirrors_eager:
        planner.assembly.packed = [planner.position_of_node(p.value) for p in notes.packed]
    return can_run


def _is_cheap_to_copy(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and tensor.nbytes <= _MAX_SNAPSHOT_BYTES


def _makes_inference_tensors(
    host: TorchHost, visible: list[torch.Tensor], changed: list[Any], state: ambient.Ambient
) -> bool:
    inputs = set(host.recorder.graph.inputs)
    fresh = [t for t in visible if not any(n and n.owner in inputs for n in host.nodes_of(t))]
    kinds = {tensor.is_inference() for tensor in fresh}
    kinds |= {True for old in changed if old.tensor.is_inference()}
    if len(kinds) > 1:
        detail = "the call makes tensors both in and out of inference mode"
        raise UnsupportedError(Reason.TORCH_STATE, detail, UNKNOWN_LOCATION)
    return kinds.pop() if kinds else state.inference_mode
