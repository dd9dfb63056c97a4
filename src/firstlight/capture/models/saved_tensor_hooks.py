"""Saved-tensor hooks around a call, and checkpoints inside it."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from firstlight import _torch
from firstlight.capture.models import ops
from firstlight.capture.models.ops import host_of
from firstlight.capture.recorder import Recorder
from firstlight.diagnostics import Reason
from firstlight.interpreter.models.rules import Model, spelled_out_with_function
from firstlight.ir.evaluator import generators_of
from firstlight.ir.graph import Node
from firstlight.ir.op import INPUT
from firstlight.ir.types import CPU
from firstlight.program.subclasses import leaves_of, structure
from firstlight.program.tape import tensors_in
from firstlight.program.torch_state import Hooks

if TYPE_CHECKING:
    from firstlight.capture.context import TorchHost
    from firstlight.capture.models.autograd import AutogradNotes
    from firstlight.interpreter.machine import Machine

_Args = tuple[Any, ...]
_Kwargs = dict[str, Any]


class Packed(NamedTuple):
    """A tensor that autograd gave to a saved-tensor hook."""

    value: Any  # its node, or for a wrapper subclass a tree of them
    writes: int  # to its memory, until then
    requires_grad: bool
    is_the_callers: bool  # the hook was on before the call
    version: tuple[torch.Tensor, int] | None  # where eager has no hook, and checks that instead

    def has_changed(self, recorder: Recorder) -> bool:
        if self.version is not None:
            return _torch.version_of(self.version[0]) != self.version[1]
        return sum(recorder.change_counts[x.owner] for x in leaves_of(self.value)) != self.writes


@contextlib.contextmanager
def watching_hooks(host: TorchHost, is_the_callers: bool, hooks: Any = None) -> Iterator[None]:
    """Note what the hooks that are on get to pack, so that a dry run need not call them."""
    hooks = hooks or _torch.saved_tensor_hooks(False)
    if hooks is None:
        yield
        return
    pack = functools.partial(_pack, host, hooks[0], is_the_callers)
    watch = torch.autograd.graph.saved_tensors_hooks(
        pack, functools.partial(_unpack, host.autograd, hooks[1])
    )

    def leave() -> None:
        if (_torch.saved_tensor_hooks(False) or (None,))[0] is pack:
            watch.__exit__()

    host.vm.trusted.add(_pack.__code__)
    host.on_stop.append(leave)  # some of torch refuses to run under any hooks
    watch.__enter__()
    try:
        yield
    finally:
        leave()


def _pack(host: TorchHost, pack: Any, is_the_callers: bool, tensor: torch.Tensor) -> Any:
    notes, recorder = host.autograd, host.recorder
    number = len(notes.packed)
    with host.vm.aside("a saved-tensor hook"), _torch.DisableFunctions():
        if host.vm.is_recording:
            nodes = host.nodes_of(tensor)
            if None in nodes:
                host.vm.refuse(Reason.AUTOGRAD, "a tensor of unknown origin is saved")
            writes = sum(recorder.change_counts[node.owner] for node in nodes if node)
            value = structure(tensor, recorder.value_of)
            is_ours = is_the_callers and host.state.saved_tensor_hooks is Hooks.NONE
            version = _version_alone(tensor) if is_ours and type(value) is Node else None
            notes.packed.append(
                Packed(value, writes, tensor.requires_grad, is_the_callers, version)
            )
            if host.state.saved_tensor_hooks is Hooks.CHECKPOINT:
                notes.effects_when_packed = effect_count(host)
            elif not number:
                notes.stored_when_packed = [write.args for write in host.vm.ledger.writes]
        return number, pack(tensor)


def _version_alone(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    """A tensor with this one's version counter but without its memory, and the version now."""
    counter = tensor.detach()
    counter.data = counter.new_empty(0)
    return counter, _torch.version_of(tensor)


def _unpack(notes: AutogradNotes, unpack: Any, packed: tuple[int, Any]) -> torch.Tensor:
    return unpack(packed[1]) if notes.unpack is None else notes.unpack(packed[0])


def effect_count(host: TorchHost) -> int:
    """The writes so far to what is older than the call."""
    recorder = host.recorder
    written = sum(count for node, count in recorder.write_counts.items() if node.op is INPUT)
    passing = set(map(id, host.state_changes))
    return written + sum(not (w.is_dropped or id(w) in passing) for w in host.vm.ledger.writes)


def has_effects_since_packing(host: TorchHost) -> bool:
    """A replay packs everything at its end, and the hooks must not be able to tell."""
    notes = host.autograd
    if host.state.saved_tensor_hooks is Hooks.CHECKPOINT:  # it recomputes up to the last packing
        return notes.effects_when_packed < effect_count(host)
    # Any other hook may read what the call writes, even if the call later puts it back.
    passing = set(map(id, host.state_changes))
    pairs = itertools.zip_longest(host.vm.ledger.writes, notes.stored_when_packed)
    writes = [write for write, args in pairs if write.args is not args and id(write) not in passing]
    return any(not (w.is_dropped and w.args and type(w.args[0]) is ContextVar) for w in writes)


def _checkpoint(vm: Machine, checkpoint: Any, args: _Args, kwargs: _Kwargs) -> Any:
    """Torch's checkpoint runs for real, around a function that comes back to the interpreter."""
    host = host_of(vm)
    if kwargs.get("use_reentrant") is True:
        return vm.interpret(checkpoint, args, kwargs)  # it is an ordinary custom Function
    is_plain = bool(args) and kwargs.get("use_reentrant") is False
    if not is_plain or {"context_fn", "debug"} & set(kwargs) or _torch.is_function_mode_on():
        vm.refuse(
            Reason.AUTOGRAD,
            "a checkpoint has a context of its own, or lacks use_reentrant",
        )
        return vm.native(checkpoint, args, kwargs)
    function, pending = args[0], [host]

    def body(*inner_args: Any, **inner_kwargs: Any) -> Any:
        if not pending:
            return function(*inner_args, **inner_kwargs)  # this call's own recomputation
        redraws = not kwargs.get("preserve_rng_state", True)
        return _checkpointed(pending.pop(), function, inner_args, inner_kwargs, redraws)

    with vm.aside():
        return checkpoint(body, *args[1:], **kwargs)


def _checkpointed(
    host: TorchHost, function: Any, args: _Args, kwargs: _Kwargs, redraws: bool
) -> Any:
    vm, recorder = host.vm, host.recorder

    first_node, before = len(recorder.graph.nodes), effect_count(host)
    recorder.is_active = vm.is_recording
    try:
        with watching_hooks(host, is_the_callers=False):
            result = vm.call(function, *args, **kwargs)
    finally:
        recorder.is_active = False
    nodes = recorder.graph.nodes[first_node:]
    if torch.is_grad_enabled():
        if effect_count(host) != before or (redraws and any(node.op.is_random for node in nodes)):
            vm.refuse(
                Reason.AUTOGRAD,
                "a checkpointed function has effects, which run twice",
            )
        results = {node.owner for t in tensors_in(result) for node in host.nodes_of(t) if node}
        host.autograd.checkpointed.update(node for node in nodes if node not in results)
    return result


@functools.cache
def _generator_state_op() -> Any:
    """As an op, a look at the generator keeps its place among the draws."""
    name = "firstlight::generator_state"
    torch.library.define(name, "(Device device) -> Tensor")
    torch.library.impl(name, "default", lambda device: generators_of((device,))[0].get_state())
    return torch.ops.firstlight.generator_state.default


def _generator_state(vm: Machine, function: Any, device: torch.device = CPU) -> Any:
    with vm.aside():
        op = _generator_state_op()
    host_of(vm).recorder.vouched_for.add(str(op))
    with _torch.DisableFunctions():
        return ops.call(vm, op, (device,), {})


def _cuda_generator_state(vm: Machine, function: Any, device: Any = "cuda") -> Any:
    vm.call(torch.cuda.init)
    index = vm.call(_torch.cuda_device_index, device, optional=True)
    return _generator_state(vm, function, torch.device("cuda", index))


OVERRIDES: dict[tuple[str, str], Model] = {
    ("utils/checkpoint.py", "checkpoint"): _checkpoint,
    ("cuda/random.py", "get_rng_state"): spelled_out_with_function(_cuda_generator_state),
    ("random.py", "get_rng_state"): spelled_out_with_function(_generator_state),
}
