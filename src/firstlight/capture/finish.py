"""Builds the guards and the recording from the context that a finished call leaves."""

from __future__ import annotations

from typing import Any

import torch

from firstlight import _torch
from firstlight.capture import dtensor
from firstlight.capture.autograd.backward import DryBackward
from firstlight.capture.context import CaptureContext
from firstlight.capture.models import devices
from firstlight.capture.models.saved_tensor_hooks import has_effects_since_packing
from firstlight.capture.outputs import Planner
from firstlight.capture.recorder import sizes_by_data
from firstlight.diagnostics import UNKNOWN_LOCATION, Reason, UnsupportedError, log
from firstlight.eager import leaf_order
from firstlight.eager.history import with_bases
from firstlight.eager.segments import NotReplayableError, Segment, split
from firstlight.eager.shape_only import DataNeededError
from firstlight.interpreter.breaks.frames import with_saved_iterators
from firstlight.interpreter.state.effects import Effects, NotRebuildableError
from firstlight.interpreter.state.guards import Guards
from firstlight.interpreter.state.records import Slot
from firstlight.ir.graph import Graph, Node
from firstlight.program import torch_state
from firstlight.program.backward import Backward
from firstlight.program.recording import Capture, Conditions, InputRecord, Program, Recording, Rerun
from firstlight.program.tensor_guards import InputTensor, TensorCheck, edge_of


def finish(
    outcome: Capture,
    context: CaptureContext,
    roots: dict[Slot, str],
    now: torch_state.TorchState,
    is_resumed: bool,
) -> None:
    """Set ``outcome.program``. If it gets no recording, the machine holds the refusal."""
    vm, recorder, state = context.vm, context.recorder, context.state
    if now.inference_mode != state.inference_mode:
        vm.refuse(Reason.TORCH_STATE, f"after the call, {torch_state.difference(state, now)}")
    for change in context.state_changes:
        change.is_dropped = now == state and not is_resumed and outcome.graph_break is None
    inputs = list(context.input_tensors.values())
    written = {owner for owner, count in recorder.write_counts.items() if count}
    with context.phases.timing("guards"):
        mutated = [inp for inp in inputs if not written.isdisjoint(recorder.nodes_of(inp.tensor))]
        for inp in mutated:
            # Eager refuses to change a leaf, and changing a view also changes its base's history.
            if inp.has_new_history:
                is_view = vm.ledger.read(_is_view, inp.tensor)
                vm.ledger.expect(inp.edge is None, getattr, inp.tensor, "is_leaf")
                if is_view:
                    detail = "the call changes an input that is a view, with gradients on"
                    vm.refuse(Reason.AUTOGRAD, detail)
        for inp in inputs if context.is_differentiable else ():
            if inp.requires_grad and type(inp.tensor) is torch.nn.Parameter and inp.tensor.is_leaf:
                vm.ledger.field(inp.tensor, "grad_dtype")  # This guard is the cheaper one.
            elif inp.requires_grad:
                vm.ledger.read(_gradient_dtype, inp.tensor)
        for inp in dtensor.awaited_inputs(recorder, inputs):
            vm.ledger.expect(True, dtensor.has_arrived, inp.tensor)
        devices.guard_cuda_state(vm, recorder.graph)
        guards = Guards(vm.ledger, roots)
        with torch_state.restored(state.grad_mode, state.inference_mode, state.autocast):
            check = TensorCheck(inputs, written, recorder.offset_dependent)
        program = outcome.program = Program(
            conditions=Conditions(state, guards, [inp.slot for inp in inputs], check),
            graph_break=outcome.graph_break,
            end=outcome.end,
            checks=context.checks,
            specializations=context.sizes.specializations,
            warns=vm.repeats_warnings,
            phases=context.phases,
        )
    if check.overlaps:
        vm.refuse(Reason.ALIASED_WRITE, "the call writes to memory that two of its tensors share")
    if not vm.is_recording:
        return
    try:
        program.recording = _record(context, program, outcome, mutated)
    except NotRebuildableError as error:
        outcome.refused_at = vm.created_at.get(error.culprit)
        vm.refuse(Reason.ESCAPING_OBJECT, f"{error} outlives the call")
    except DataNeededError as error:
        outcome.refused_at = context.autograd.place_of(error.sequence_number)
        vm.refuse(Reason.AUTOGRAD, f"{error} in the backward depends on values")
    except NotReplayableError as error:
        outcome.refused_at = context.autograd.place_of(error.sequence_number)
        vm.refuse(Reason.AUTOGRAD, str(error))
    except UnsupportedError as error:
        vm.refuse(error.refusal.reason, error.refusal.detail)


def _gradient_dtype(tensor: Any) -> torch.dtype | None:
    return tensor.grad_dtype if _torch.base_of(tensor) is None and tensor.is_leaf else tensor.dtype


def _is_view(tensor: torch.Tensor) -> bool:
    return _torch.base_of(tensor) is not None


def _record(
    context: CaptureContext, program: Program, outcome: Capture, mutated: list[InputTensor]
) -> Recording:
    vm, recorder, notes = context.vm, context.recorder, context.autograd
    inputs, position = context.input_tensors, program.conditions.guards.position
    with context.phases.timing("guards"):
        result = outcome.result
        if program.graph_break is not None:
            result = with_saved_iterators(result, vm.ledger.is_old)
        effects = Effects(
            vm.ledger,
            (result, *notes.functions),
            context.computed_types,
            position,
            vm.addresses,
            _torch.is_sharded_type,
        )
        log("effects", lambda: effects.function.text)
    graph = Graph(recorder.graph.inputs + context.scalars.close_input(), recorder.graph.nodes[:])
    context.forward_length = len(graph.nodes)
    # A tensor is visible if the program can reach it after the call.
    escaping = [value for value in effects.computed if isinstance(value, torch.Tensor)]
    escaping += [x for call in notes.functions.values() for x in call.saved if x is not None]
    escaping = [tensor for tensor in escaping if id(tensor) not in inputs]
    escaping += [inp.tensor for inp in mutated if inp.has_new_history]
    visible = with_bases(escaping, lambda x: id(x) in inputs or recorder.value_of(x) is None)

    planner = Planner(context, visible)
    with context.phases.timing("dry backward"):
        segments, backwards = _record_backward(context, visible)
    with context.phases.timing("sizes"):
        edge_shapes = context.sizes.finish_retrace(escaping, segments, backwards)
        program.conditions.size_guard = context.sizes.apply(graph, backwards.values(), position)
    context.scalars.operands.apply()
    program.sizes_by_data = any(sizes_by_data(node.op, node.args) for node in graph.nodes)
    planner.take_sizes(edge_shapes, graph.sizes is not None)

    needs_rerun = any(backward.can_run for backward in backwards.values())
    if needs_rerun and notes.accumulates:
        # A rerun would add to `.grad` again. It is not needed if the inner backward freed a node.
        if not any(backward.failures for backward in backwards.values()):
            raise NotReplayableError("the call runs a backward, and leaves another to be run")
        needs_rerun = False
    for inp in mutated:
        if inp.has_new_history:
            planner.copy_before_writes(inp)
    planner.attach(segments, backwards)
    plan = planner.plan
    plan.computed = [planner.position(value) for value in effects.computed]
    rerun = _rerun(context, planner, escaping, mutated, len(segments)) if needs_rerun else None
    for segment in segments:  # This call then accumulates in the same order as its replays.
        leaf_order.impose(segment.exits, segment.leaf_order)
    graph.outputs = list(plan.owners)
    plain = [inp.tensor for inp in inputs.values() if inp.node is not None]
    outcome.result = effects.without_copies(outcome.result)
    return Recording(
        graph=graph,
        input_positions=[i for i, inp in enumerate(inputs.values()) if inp.node is not None],
        number_positions=[position(slot) for slot in context.scalars.slots],
        generator_positions=[position(slot) for slot in context.generator_slots],
        output_plan=plan,
        effects=effects.function.build(),
        effect_count=effects.write_count,
        version_bumps=[
            planner.position(inp.tensor) for inp in mutated for _ in range(_bumps(context, inp))
        ],
        makes_inference_tensors=_makes_inference_tensors(context, visible, mutated),
        checkpointed=notes.checkpointed,
        rerun=rerun,
        parameters=[i for i, x in enumerate(plain) if isinstance(x, torch.nn.Parameter)],
    )


def _rerun(
    context: CaptureContext,
    planner: Planner,
    escaping: list[torch.Tensor],
    mutated: list[InputTensor],
    segment_count: int,
) -> Rerun:
    tape, recorder, notes = context.tape, context.recorder, context.autograd
    written, inputs = {id(inp.tensor) for inp in mutated}, {}
    for key, inp in context.input_tensors.items():
        offset = inp.tensor.storage_offset() if inp.node in recorder.offset_dependent else 0
        ref = tape.ref(inp.tensor)
        inputs[ref] = InputRecord(
            value=tape.first_nodes[ref],
            storage_offset=int(offset),
            requires_grad=inp.requires_grad,
            has_history=inp.edge is not None,
            is_written=key in written,
            is_saved_wrapper=key in recorder.saved_wrappers,
        )
    saved = {x.number: [*x.backward.reads, *x.saved_views] for x in planner.plan.segments}
    packings = [n for n in range(len(notes.packed)) if n not in notes.function_packings]
    return Rerun(
        calls=context.sizes.resolved_calls(),
        log=recorder.log,
        wrapper_ops=recorder.wrapper_ops,
        state=context.state,
        input_tensors=inputs,
        numbers={ref: planner.position_of_node(x) for ref, x in context.scalars.stand_ins.items()},
        packings=packings if context.state.is_hooked else None,
        saved=[saved.get(number, []) for number in range(segment_count)],
        visible=[tape.ref(tensor) for tensor in escaping if edge_of(tensor) is not None],
        segment_starts=planner.segment_starts,
    )


def _bumps(context: CaptureContext, inp: InputTensor) -> int:
    """Count how often a replay must bump a mutated input's version counter."""
    recorder = context.recorder
    writes = sum(recorder.write_counts[node] for node in recorder.nodes_of(inp.tensor) if node)
    # A shared counter also counts the writes to other tensors.
    count = min(_torch.version_of(inp.tensor) - inp.version, writes)
    return count - 1 if inp.has_new_history else count  # `mark_dirty` bumps it once.


def _record_backward(
    context: CaptureContext, visible: list[torch.Tensor]
) -> tuple[list[Segment], dict[Segment, Backward]]:
    notes = context.autograd
    if any(edge_of(tensor) != edge for tensor, edge in notes.hooked):
        raise NotReplayableError("a tensor changes in place after it has got a hook")
    entries = {inp.edge for inp in context.input_tensors.values() if inp.edge is not None}
    segments = split(visible, notes.functions, entries, starts=None)
    if context.state.is_hooked:  # The caller's hooks must get exactly eager's tensors.
        if not all(type(p.value) is Node and p.is_outer_hook for p in notes.packed):
            raise NotReplayableError("saved-tensor hooks are on around a checkpoint or a subclass")
        if notes.packed and has_effects_since_packing(context):
            raise NotReplayableError("the call has effects after a saved-tensor hook has run")
    context.recorder.generators = []  # A compiled backward is given none.
    with context.recording_ops():
        return segments, DryBackward(context, visible).record(segments) if segments else {}


def _makes_inference_tensors(
    context: CaptureContext, visible: list[torch.Tensor], mutated: list[InputTensor]
) -> bool:
    inputs, nodes_of = set(context.recorder.graph.inputs), context.recorder.nodes_of
    fresh = [t for t in visible if not any(n and n.owner in inputs for n in nodes_of(t))]
    kinds = {tensor.is_inference() for tensor in fresh}
    kinds |= {True for inp in mutated if inp.tensor.is_inference()}
    if len(kinds) > 1:
        detail = "the call makes tensors both in and out of inference mode"
        raise UnsupportedError(Reason.TORCH_STATE, detail, UNKNOWN_LOCATION)
    return kinds.pop() if kinds else context.state.inference_mode
