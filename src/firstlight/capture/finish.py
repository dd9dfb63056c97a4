"""Turns what a call has left in its host into guards and a recording."""

from __future__ import annotations

from typing import Any

import torch

from firstlight import _torch
from firstlight.capture import dtensor
from firstlight.capture.autograd.backward import DryRun
from firstlight.capture.context import TorchHost
from firstlight.capture.models import devices
from firstlight.capture.models.saved_tensor_hooks import has_effects_since_packing
from firstlight.capture.outputs import Planner
from firstlight.capture.recorder import sizes_by_data
from firstlight.capture.symbolic.conditions import settle
from firstlight.diagnostics import (
    UNKNOWN_LOCATION,
    Reason,
    UnsupportedError,
    log,
)
from firstlight.eager import leaf_order, segments
from firstlight.eager.segments import Segment, TangledGraphError
from firstlight.eager.shape_only import DataNeededError
from firstlight.interpreter.breaks.frames import with_recipes
from firstlight.interpreter.state.effects import Effects, NotRebuildableError
from firstlight.interpreter.state.guards import Guards
from firstlight.interpreter.state.ledger import Slot
from firstlight.ir.graph import Graph, Node
from firstlight.program import torch_state
from firstlight.program.backward import Backward
from firstlight.program.outputs import with_bases
from firstlight.program.recording import Capture, Conditions, InputRecord, Recording, Rerun
from firstlight.program.tensor_guards import InputTensor, TensorCheck, edge_of


def conclude(
    outcome: Capture,
    host: TorchHost,
    roots: dict[Slot, str],
    now: torch_state.TorchState,
    is_resumed: bool,
) -> None:
    """Give the outcome its conditions, and either a recording or, on the machine, a refusal."""
    vm, recorder, state = host.vm, host.recorder, host.state
    if now.inference_mode != state.inference_mode:
        vm.refuse(Reason.TORCH_STATE, f"after the call, {torch_state.difference(state, now)}")
    for change in host.state_changes:
        change.is_dropped = now == state and not is_resumed and outcome.graph_break is None
    input_tensors = list(host.input_tensors.values())
    written = {owner for owner, count in recorder.write_counts.items() if count}
    with outcome.phases.timing("guards"):
        _guard_written_leaves(host, written)
        for old in input_tensors if host.is_differentiable else ():
            if old.requires_grad and type(old.tensor) is torch.nn.Parameter and old.tensor.is_leaf:
                vm.ledger.field(old.tensor, "grad_dtype")  # quicker, and hardly ever no leaf's
            elif old.requires_grad:
                vm.ledger.read(_gradient_dtype, old.tensor)
        dtensor.await_inputs(host)
        devices.guard_cuda_state(vm, recorder.graph)
        guards = Guards(vm.ledger, roots)
        with torch_state.restored(state.grad_mode, state.inference_mode, state.autocast):
            check = TensorCheck(input_tensors, written, recorder.offset_dependent)
        outcome.conditions = Conditions(state, guards, [old.slot for old in input_tensors], check)
    if check.overlaps:
        vm.refuse(Reason.ALIASED_WRITE, "the call writes to memory that two of its tensors share")
    if not vm.is_recording:
        return
    try:
        outcome.recording = _record(outcome, host, guards, written)
    except NotRebuildableError as error:
        outcome.spoiled_at = vm.birthplaces.get(error.culprit)
        vm.refuse(Reason.ESCAPING_OBJECT, f"{error} outlives the call")
    except DataNeededError as error:
        vm.refuse(Reason.AUTOGRAD, f"{error} in the backward depends on values")
    except TangledGraphError as error:
        vm.refuse(Reason.AUTOGRAD, str(error))
    except UnsupportedError as error:
        vm.refuse(error.refusal.reason, error.refusal.detail)


def _guard_written_leaves(host: TorchHost, written: set[Node]) -> None:
    """Eager refuses to change a leaf, and gives a view's base a new history too."""
    for old in list(host.input_tensors.values()):
        if not written.isdisjoint(host.nodes_of(old.tensor)) and old.has_new_history:
            is_view = host.vm.ledger.read(_is_view, old.tensor)
            host.vm.ledger.expect(old.edge is None, getattr, old.tensor, "is_leaf")
            if is_view:
                host.vm.refuse(Reason.AUTOGRAD, "the call changes an old view, with gradients on")


def _gradient_dtype(tensor: Any) -> torch.dtype | None:
    return tensor.grad_dtype if _torch.base_of(tensor) is None and tensor.is_leaf else tensor.dtype


def _is_view(tensor: torch.Tensor) -> bool:
    return _torch.base_of(tensor) is not None


def _record(outcome: Capture, host: TorchHost, guards: Guards, written: set[Node]) -> Recording:
    vm, recorder, notes = host.vm, host.recorder, host.autograd
    kept = [application.saved for application in notes.functions.values()]
    with outcome.phases.timing("guards"):
        result = outcome.result
        if outcome.graph_break is not None:
            result = with_recipes(result, vm.ledger.is_old)
        returned = (result, *notes.functions)
        effects = Effects(
            vm.ledger,
            returned,
            host.computed_types,
            guards.position,
            vm.addresses,
            _torch.is_sharded_type,
        )
        log("effects", lambda: effects.source)
    graph = Graph([*recorder.graph.inputs, *host.scalars.close_input()], list(recorder.graph.nodes))
    host.forward_length, recorder.before_op = len(graph.nodes), None
    changed = [
        old
        for old in host.input_tensors.values()
        if not written.isdisjoint(host.nodes_of(old.tensor))
    ]
    shown = [value for value in effects.computed if isinstance(value, torch.Tensor)]
    shown += [tensor for saved in kept for tensor in saved if tensor is not None]
    shown = [tensor for tensor in shown if id(tensor) not in host.input_tensors]
    shown += [old.tensor for old in changed if old.has_new_history]
    visible = with_bases(
        shown, lambda t: id(t) in host.input_tensors or recorder.value_of(t) is None
    )

    planner = Planner(host, visible)
    with outcome.phases.timing("dry backward"):
        parts, backwards = _record_backward(host, visible)
    with outcome.phases.timing("sizes"):
        settled = settle(host, graph, shown, parts, backwards)
        assert outcome.conditions is not None
        outcome.conditions.size_guard = settled.guard(guards.position)
    outcome.sizes_by_data = any(sizes_by_data(node.op, node.args) for node in graph.nodes)
    planner.take_sizes(settled.edge_shapes, graph.sizes is not None)
    needs_rerun = _plan_history(host, planner, parts, backwards, changed)
    assembly = planner.output_plan
    assembly.computed = [planner.position(value) for value in effects.computed]

    saved: list[list[Node]] = [[] for _ in parts]
    for segment in assembly.segments:
        saved[segment.number] = [*segment.backward.reads, *segment.saved_views]
    rerun = _rerun(host, planner, shown, written, saved) if needs_rerun else None
    for part in parts:  # so that this call and its replays agree, whatever else the engine holds
        leaf_order.impose(part.exits, part.leaf_order)
    graph.outputs = list(assembly.owners)
    bumps = [planner.position(old.tensor) for old in changed for _ in range(_bumps(host, old))]
    inputs = [old.tensor for old in host.input_tensors.values() if old.node is not None]
    return Recording(
        graph,
        [i for i, old in enumerate(host.input_tensors.values()) if old.node is not None],
        [guards.position(slot) for slot in host.scalars.slots],
        assembly,
        effects.build(),
        effects.write_count,
        bumps,
        _makes_inference_tensors(host, visible, changed),
        notes.checkpointed,
        rerun,
        [i for i, tensor in enumerate(inputs) if isinstance(tensor, torch.nn.Parameter)],
    )


def _rerun(
    host: TorchHost, planner: Planner, shown: list[torch.Tensor], written: set[Node], saved: Any
) -> Rerun:
    tape, notes, input_tensors = host.tape, host.autograd, {}
    for old in host.input_tensors.values():
        ref = tape.ref(old.tensor)
        offset = old.tensor.storage_offset() if old.node in host.recorder.offset_dependent else 0
        is_written = not written.isdisjoint(host.nodes_of(old.tensor))
        is_saved = id(old.tensor) in host.recorder.saved_wrappers
        flags = old.requires_grad, old.edge is not None, is_written, is_saved
        input_tensors[ref] = InputRecord(tape.first_nodes[ref], int(offset), *flags)
    packings = [n for n in range(len(notes.packed)) if n not in notes.function_packings]
    return Rerun(
        tape.calls,
        host.recorder.log,
        host.recorder.wrapper_ops,
        host.state,
        input_tensors,
        {ref: planner.position_of_node(node) for ref, node in host.scalars.stand_ins.items()},
        packings if _is_hooked(host) else None,
        saved,
        [tape.ref(tensor) for tensor in shown if edge_of(tensor) is not None],
        planner.segment_starts,
        host.sizes.annotations.assumptions.resolved,
    )


def _bumps(host: TorchHost, old: InputTensor) -> int:
    """How far a replay must raise a written tensor's version counter."""
    writes = sum(host.recorder.write_counts[node] for node in host.nodes_of(old.tensor) if node)
    # Tensors that share a counter each show the others' writes too.
    count = min(_torch.version_of(old.tensor) - old.version, writes)
    return count - 1 if old.has_new_history else count  # autograd adds one for a new history


def _record_backward(
    host: TorchHost, visible: list[torch.Tensor]
) -> tuple[list[Segment], dict[Segment, Backward]]:
    notes = host.autograd
    if any(edge_of(tensor) != edge for tensor, edge in notes.hooked):
        raise TangledGraphError("a tensor changes in place after it has got a hook")
    entries = {old.edge for old in host.input_tensors.values() if old.edge is not None}
    parts = segments.split(visible, notes.functions, entries, starts=None)
    if _is_hooked(host):
        _check_packing(host)
    with host.listening():
        return parts, DryRun(host, visible, _is_hooked(host)).record(parts) if parts else {}


def _is_hooked(host: TorchHost) -> bool:
    """The caller's saved-tensor hooks get just the tensors that eager would give them."""
    return host.state.saved_tensor_hooks is not torch_state.Hooks.NONE


def _check_packing(host: TorchHost) -> None:
    notes = host.autograd
    if not all(type(p.value) is Node and p.is_the_callers for p in notes.packed):
        raise TangledGraphError("saved-tensor hooks are on around a checkpoint or a subclass")
    if notes.packed and has_effects_since_packing(host):
        raise TangledGraphError("the call has effects after a saved-tensor hook has run")


def _plan_history(
    host: TorchHost,
    planner: Planner,
    parts: list[Segment],
    backwards: dict[Segment, Backward],
    changed: list[InputTensor],
) -> bool:
    """Says whether the call has a backward that can run."""
    can_run = any(backward.can_run for backward in backwards.values())
    if can_run and host.autograd.accumulates:
        # The tape cannot run again, as it would add to `.grad`. Behind a freed node none needs it.
        if not any(backward.failures for backward in backwards.values()):
            raise TangledGraphError("the call runs a backward, and leaves another to be run")
        can_run = False
    for old in changed:
        if old.has_new_history:
            planner.copy_before_writes(old.tensor)
    planner.attach(parts, backwards, packs=_is_hooked(host))
    return can_run


def _makes_inference_tensors(
    host: TorchHost, visible: list[torch.Tensor], changed: list[InputTensor]
) -> bool:
    inputs = set(host.recorder.graph.inputs)
    fresh = [t for t in visible if not any(n and n.owner in inputs for n in host.nodes_of(t))]
    kinds = {tensor.is_inference() for tensor in fresh}
    kinds |= {True for old in changed if old.tensor.is_inference()}
    if len(kinds) > 1:
        detail = "the call makes tensors both in and out of inference mode"
        raise UnsupportedError(Reason.TORCH_STATE, detail, UNKNOWN_LOCATION)
    return kinds.pop() if kinds else host.state.inference_mode
