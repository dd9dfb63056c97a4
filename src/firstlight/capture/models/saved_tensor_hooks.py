"""Saved-tensor hooks around a call, and checkpoints inside it."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch

from firstlight import _torch
from firstlight.capture.autograd.notes import AutogradNotes, Packed
from firstlight.capture.context import CaptureContext
from firstlight.capture.models import ops
from firstlight.capture.models.ops import context_of
from firstlight.diagnostics import Reason
from firstlight.interpreter.machine import Args, Kwargs, Machine, Model
from firstlight.interpreter.models.rules import emulate_with_callee
from firstlight.ir import rng
from firstlight.ir.evaluator import generators_of
from firstlight.ir.graph import Node
from firstlight.ir.op import INPUT
from firstlight.ir.types import CPU
from firstlight.program.subclasses import structure
from firstlight.program.torch_state import Hooks


@contextlib.contextmanager
def watching_hooks(
    context: CaptureContext, is_outer_hook: bool, hooks: Any = None
) -> Iterator[None]:
    """Record what the active hooks pack, so that a dry run need not call them."""
    hooks = hooks or _torch.saved_tensor_hooks(False)
    if hooks is None:
        yield
        return
    pack = functools.partial(_pack, context, hooks[0], is_outer_hook)
    watch = torch.autograd.graph.saved_tensors_hooks(
        pack, functools.partial(_unpack, context.autograd, hooks[1])
    )

    def leave() -> None:
        if (_torch.saved_tensor_hooks(False) or (None,))[0] is pack:
            watch.__exit__()

    context.vm.trusted.add(_pack.__code__)
    context.on_stop.append(leave)  # Parts of torch refuse to run under any hooks.
    watch.__enter__()
    try:
        yield
    finally:
        leave()


def _pack(context: CaptureContext, pack: Any, is_outer_hook: bool, tensor: torch.Tensor) -> Any:
    notes, recorder = context.autograd, context.recorder
    number = len(notes.packed)
    with context.vm.unrecorded("a saved-tensor hook"), _torch.DisableFunctions():
        if context.vm.is_recording:
            nodes = recorder.nodes_of(tensor)
            if None in nodes:
                context.vm.refuse(Reason.AUTOGRAD, "a tensor of unknown origin is saved")
            writes = sum(recorder.change_counts[node.owner] for node in nodes if node)
            value = structure(tensor, recorder.value_of)
            is_ours = is_outer_hook and context.state.saved_tensor_hooks is Hooks.NONE
            version = _version_counter(tensor) if is_ours and type(value) is Node else None
            packed = Packed(value, writes, tensor.requires_grad, is_outer_hook, version)
            notes.packed.append(packed)
            if context.state.saved_tensor_hooks is Hooks.CHECKPOINT:
                notes.effects_when_packed = _effect_count(context)
            elif not number:
                notes.stored_when_packed = [write.args for write in context.vm.ledger.writes]
        return number, pack(tensor)


def _version_counter(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    """Return an empty tensor that shares this tensor's version counter, and the version."""
    counter = tensor.detach()
    counter.data = counter.new_empty(0)
    return counter, _torch.version_of(tensor)


def _unpack(notes: AutogradNotes, unpack: Any, packed: tuple[int, Any]) -> torch.Tensor:
    return unpack(packed[1]) if notes.unpack is None else notes.unpack(packed[0])


def _effect_count(context: CaptureContext) -> int:
    """Count the writes so far to inputs, to generators and to Python objects older than the call.

    A checkpoint restores only the default generators before it recomputes.
    """
    recorder = context.recorder
    written = sum(count for node, count in recorder.write_counts.items() if node.op is INPUT)
    written += recorder.generator_uses
    writes, transient = context.vm.ledger.writes, set(map(id, context.state_changes))
    return written + sum(not (w.is_dropped or id(w) in transient) for w in writes)


def has_effects_since_packing(context: CaptureContext) -> bool:
    """A replay calls all pack hooks at its end, so no effect may follow one in the capture."""
    notes = context.autograd
    if context.state.saved_tensor_hooks is Hooks.CHECKPOINT:
        # A checkpoint recomputes only as far as the last packed tensor.
        return notes.effects_when_packed < _effect_count(context)
    # Any other hook may read what the call writes, even if the call later restores it.
    transient = set(map(id, context.state_changes))
    pairs = itertools.zip_longest(context.vm.ledger.writes, notes.stored_when_packed)
    writes = [w for w, args in pairs if w.args is not args and id(w) not in transient]
    return any(not (w.is_dropped and w.args and type(w.args[0]) is ContextVar) for w in writes)


def _checkpoint(vm: Machine, checkpoint: Any, args: Args, kwargs: Kwargs) -> Any:
    """Run torch's checkpoint natively, around a function that re-enters the interpreter."""
    if kwargs.get("use_reentrant") is True:
        return vm.interpret(checkpoint, args, kwargs)  # This kind is an ordinary custom Function.
    is_plain = bool(args) and kwargs.get("use_reentrant") is False
    if not is_plain or {"context_fn", "debug"} & set(kwargs) or _torch.is_function_mode_on():
        vm.refuse(Reason.AUTOGRAD, "a checkpoint has a custom context, or lacks use_reentrant")
        return vm.native(checkpoint, args, kwargs)
    function, pending = args[0], [vm]

    def body(*inner_args: Any, **inner_kwargs: Any) -> Any:
        if not pending:
            return function(*inner_args, **inner_kwargs)  # The backward is recomputing.
        rng_varies = not kwargs.get("preserve_rng_state", True)
        return _checkpointed(pending.pop(), function, inner_args, inner_kwargs, rng_varies)

    with vm.unrecorded():
        return checkpoint(body, *args[1:], **kwargs)


def _checkpointed(vm: Machine, function: Any, args: Args, kwargs: Kwargs, rng_varies: bool) -> Any:
    context = context_of(vm)
    recorder = context.recorder
    first_node, before = len(recorder.graph.nodes), _effect_count(context)
    recorder.is_active = vm.is_recording
    try:
        with watching_hooks(context, is_outer_hook=False):
            result = vm.call(function, *args, **kwargs)
    finally:
        recorder.is_active = False
    nodes = recorder.graph.nodes[first_node:]
    if torch.is_grad_enabled():
        is_random = rng_varies and any(node.op.is_random for node in nodes)
        if _effect_count(context) != before or is_random:
            vm.refuse(Reason.AUTOGRAD, "a checkpointed function has effects, which run twice")
        results = {node.owner for node in ops.nodes_in(vm, result) if node}
        context.autograd.checkpointed.update(node for node in nodes if node not in results)
    return result


def _default_generator_state(device: torch.device) -> torch.Tensor:
    return rng.resolve(generators_of((device,))[0]).get_state()


@functools.cache
def _generator_state_op() -> Any:
    """Reading the RNG state is an op, so that it stays in order with the random ops."""
    name = "firstlight::generator_state"
    torch.library.define(name, "(Device device) -> Tensor")
    torch.library.impl(name, "default", _default_generator_state)
    return torch.ops.firstlight.generator_state.default


def _generator_state(vm: Machine, function: Any, device: torch.device = CPU) -> Any:
    with vm.unrecorded():
        op = _generator_state_op()
    context_of(vm).recorder.vouched_for.add(str(op))
    with _torch.DisableFunctions():
        return ops.call(vm, op, (device,), {})


def _cuda_generator_state(vm: Machine, function: Any, device: Any = "cuda") -> Any:
    vm.call(torch.cuda.init)
    index = vm.call(_torch.cuda_device_index, device, optional=True)
    return _generator_state(vm, function, torch.device("cuda", index))


OVERRIDES: dict[tuple[str, str], Model] = {
    ("utils/checkpoint.py", "checkpoint"): _checkpoint,
    ("cuda/random.py", "get_rng_state"): emulate_with_callee(_cuda_generator_state),
    ("random.py", "get_rng_state"): emulate_with_callee(_generator_state),
}
