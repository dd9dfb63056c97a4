"""What a call does with autograd itself: gradient flags, hooks, its own backward, checkpoints."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from firstlight import _torch
from firstlight.capture import backward, custom_functions, leaf_hooks, overriding, tensor_calls
from firstlight.capture.ambient import Hooks
from firstlight.capture.inputs import Edge, edge_of
from firstlight.capture.recorder import Recorder
from firstlight.capture.subclasses import leaves_of, structure
from firstlight.capture.tape import tensors_in
from firstlight.capture.tensor_calls import host_of
from firstlight.diagnostics import Reason
from firstlight.interpreter.rules import Model, rule, spelled_out_with_function, unseen
from firstlight.interpreter.values import MISSING
from firstlight.ir.evaluator import generators_of
from firstlight.ir.graph import Node
from firstlight.ir.op import INPUT
from firstlight.ir.types import CPU

if TYPE_CHECKING:
    from firstlight.capture.host import TorchHost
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


@dataclass
class AutogradNotes:
    hooked: list[tuple[torch.Tensor, Edge]] = field(default_factory=list)
    functions: dict[Any, custom_functions.Application] = field(default_factory=dict)  # by node
    packed: list[Packed] = field(default_factory=list)
    function_packings: set[int] = field(default_factory=set)  # the numbers of custom Functions'
    checkpointed: set[Node] = field(default_factory=set)
    effects_when_packed: int = 0  # at the last packing
    stored_when_packed: list[Any] = field(default_factory=list)  # each write's args, at the first
    accumulates: bool = False  # the call has run a backward that sets `.grad`
    unpack: Callable[[int], torch.Tensor] | None = None  # answers for the hooks, in a dry run

    def forget(self) -> None:
        self.hooked.clear()
        self.functions.clear()
        self.stored_when_packed.clear()


def _refuse(vm: Machine, detail: str) -> None:
    vm.refuse(Reason.AUTOGRAD, detail)


# Fields of a tensor


def _set_requires_grad(vm: Machine, function: Any, tensor: Any, requires_grad: Any = True) -> Any:
    host = host_of(vm)
    old = host.olds.get(id(tensor))
    if old is not None and tensor.requires_grad != requires_grad:
        if not requires_grad:
            _refuse(vm, "the call turns off the gradient of a tensor that is older")
    elif old is not None and not requires_grad:
        return function(tensor, requires_grad)
    result = host.call(function, (tensor, requires_grad), {})
    if vm.is_recording:
        host.tape.add(torch.Tensor.requires_grad_, (tensor, requires_grad), {}, tensor)
    return result


def _requires_grad(vm: Machine, descriptor: Any, args: _Args, kwargs: _Kwargs) -> Any:
    if len(args) == 1:
        return descriptor.__get__(*args)
    if args[1] is MISSING:
        return descriptor.__delete__(args[0])
    if host_of(vm).olds.get(id(args[0])) is not None:
        vm.ledger.field(args[0], "is_leaf")  # only a leaf allows it
    return _set_requires_grad(vm, descriptor.__set__, *args)


def _history(vm: Machine, descriptor: Any, args: _Args, kwargs: _Kwargs) -> Any:
    """``is_leaf``, ``grad_fn`` and the like. A new tensor's follow from the calls that made it."""
    if len(args) > 1:
        return vm.opaque(descriptor.__set__, args)
    old = host_of(vm).olds.get(id(args[0]))
    if old is None or old.has_new_history:
        return descriptor.__get__(*args)
    return vm.ledger.field(args[0], descriptor.__name__)


def _grad(vm: Machine, descriptor: Any, args: _Args, kwargs: _Kwargs) -> Any:
    host, tensor = host_of(vm), args[0]
    if len(args) == 1:
        gradient = vm.ledger.field(tensor, "grad")
        if gradient is not None and None in host.nodes_of(gradient):
            _refuse(vm, "a gradient of unknown origin is read")
        return gradient
    gradient = None if args[1] is MISSING else args[1]
    try:
        return vm.ledger.store(tensor, (getattr, "grad"), _set_grad, tensor, gradient)
    except Exception:
        _refuse(vm, "setting a gradient fails")
        raise


_set_grad = vars(_torch.TensorBase)["grad"].__set__


# Hooks


def _note_hooked(vm: Machine, tensor: torch.Tensor) -> None:
    host = host_of(vm)
    edge = edge_of(tensor)
    if id(tensor) in host.olds or edge is None:
        _refuse(vm, "the call puts a hook on a leaf, or on a tensor that is older")
    else:
        host.autograd.hooked.append((tensor, edge))


def _register_hook(vm: Machine, function: Any, self: Any, hook: Any) -> Any:
    _note_hooked(vm, self)
    with vm.aside("register_hook"):
        handle = function(self, hook)
    vm.ledger.repeat(torch.Tensor.register_hook, self, hook)
    vm.memo[_register_hook, id(handle)] = handle
    return handle


def _remove_hook(vm: Machine, function: Any, args: _Args, kwargs: _Kwargs) -> Any:
    if (_register_hook, id(args[0])) in vm.memo:
        return vm.opaque(function, args, kwargs)
    return vm.interpret(function, args, kwargs)


def _retain_grad(vm: Machine, function: Any, tensor: Any, /) -> None:
    _note_hooked(vm, tensor)
    host_of(vm).call(function, (tensor,), {})
    vm.ledger.repeat(function, tensor)


def _hook_node(vm: Machine, function: Any, node: Any, hook: Any, /) -> Any:
    if node not in host_of(vm).autograd.functions:
        return vm.opaque(function, (node, hook))
    with vm.aside("register_hook"):
        handle = function(node, hook)
    vm.ledger.repeat(function, node, hook)
    vm.memo[_register_hook, id(handle)] = handle
    return handle


def node_method(function: Any) -> Model | None:
    """The name of a node follows from its type, which is guarded."""
    owner = getattr(function, "__objclass__", None)
    return (
        rule(unseen) if function.__name__ == "name" and hasattr(owner, "next_functions") else None
    )


# A backward inside the call


def _run_backward(vm: Machine, function: Any, args: _Args, kwargs: _Kwargs) -> Any:
    """The engine runs on this thread, so its ops are recorded like any others."""
    host = host_of(vm)
    outputs, targets = args[0], args[4]
    operands: list[torch.Tensor] = []
    tensor_calls.gather(vm, args, operands)
    overriding.rejects(vm, operands)
    accumulates = kwargs["accumulate_grad"]
    leaves, nodes = (
        _guard_reach(host, outputs, targets, accumulates) if vm.is_recording else ([], [])
    )
    before = [vm.ledger.field(leaf, "grad") for leaf in leaves] if accumulates else []
    if not vm.is_recording:
        return vm.native(function, args, kwargs)

    for leaf, gradient in zip(leaves, before, strict=False):
        host.tape.add(_set_grad, (leaf, gradient), {}, None)  # its shadow must accumulate alike
    with host.pause():
        saved = backward.values_of(host, _saved_on_the_way(nodes, targets))
    first_op = len(host.recorder.log)
    # The tripwire finds hooks on nodes, but only on this thread, and a GPU has one of its own.
    with torch.autograd.set_multithreading_enabled(False):
        result = host.call(_torch.run_engine, args, kwargs)
    if not backward.are_integers_dispatched(host, saved, first_op):
        vm.refuse(Reason.HIDDEN_DATA_READ, "a backward may read a tensor's memory unseen")
    if any(None in host.nodes_of(tensor) for tensor in tensors_in(result)):
        _refuse(vm, "a backward gives a gradient of unknown origin")
    for leaf, gradient in zip(leaves, before, strict=False):
        if leaf.grad is not gradient:
            _grad(vm, None, (leaf, leaf.grad), {})
    host.autograd.accumulates |= accumulates
    if vm.is_recording:
        host.tape.add(function, args, kwargs, result)
    return result


def _saved_on_the_way(nodes: set[Any], targets: Any) -> list[Any]:
    """What the nodes that a backward will run have saved. With no targets, it runs them all."""
    earlier = collections.defaultdict(list)
    for node in nodes:
        for following, _ in node.next_functions:
            earlier[following].append(node)
    leaves = {id(node.variable): node for node in nodes if type(node) is _torch.AccumulateGrad}
    ends = [leaves.get(id(x)) or x.grad_fn for x in targets]
    ends = [end for end in ends if end is not None]
    running = set() if targets else nodes
    for end in ends:
        ends += [node for node in earlier[end] if node not in running]
        running.update(earlier[end])
    try:
        return [saved for node in running for saved in backward.saved_by(node)]
    except RuntimeError:  # a node has been freed, and the backward will say so
        return []


def _guard_reach(
    host: TorchHost, outputs: Any, targets: Any, accumulates: bool
) -> tuple[list[Any], Any]:
    """Make sure that a backward stays inside the call and runs no Python.

    Returns its leaves and its nodes.
    """
    vm, notes = host.vm, host.autograd
    if not all(isinstance(tensor, torch.Tensor) for tensor in (*outputs, *targets)):
        _refuse(vm, "a backward starts or ends at an edge")
        return [], []
    if notes.hooked or notes.packed:
        _refuse(vm, "a backward inside the call would run hooks")
    entries = {old.edge: old.tensor for old in host.olds.values() if old.edge is not None}
    leaves = [tensor for tensor in outputs if tensor.grad_fn is None]
    pending, seen = [edge_of(tensor) for tensor in outputs], set()
    while pending:
        edge = pending.pop()
        if edge is None or edge[0] is None:
            continue
        node = edge[0]
        if edge in entries:
            if accumulates or len(targets) != 1 or targets[0] is not entries[edge]:
                _refuse(vm, "a backward goes on into a graph that is older than the call")
        elif node not in seen:
            seen.add(node)
            if isinstance(node, _torch.FunctionBase):
                _refuse(vm, "a backward inside the call would run a custom Function")
            elif type(node) is _torch.AccumulateGrad:
                leaves.append(node.variable)
            pending += node.next_functions
    for tensor in (*leaves, *targets):
        if id(tensor) in host.olds:
            vm.ledger.field(tensor, "is_leaf")
            if vm.ledger.read(leaf_hooks.has_hooks, tensor):
                _refuse(vm, "a backward inside the call would run hooks")
        elif None in host.nodes_of(tensor):
            _refuse(vm, "a backward goes on into a graph that is older than the call")
    return leaves, seen


def _pack_padded(vm: Machine, function: Any, args: _Args, kwargs: _Kwargs) -> Any:
    """Its derivative reads the batch sizes by pointer. A break spares the rest of the call."""
    if torch.is_grad_enabled() and any(
        x.requires_grad for x in tensors_in((args, *kwargs.values()))
    ):
        vm.split_or_refuse(Reason.HIDDEN_DATA_READ, "the backward of packing reads lengths unseen")
        return vm.native(function, args, kwargs)
    return tensor_calls.call(vm, function, args, kwargs)


# Saved-tensor hooks and checkpoints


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
                _refuse(host.vm, "a tensor of unknown origin is saved")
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
        _refuse(vm, "a checkpoint has a context of its own, or does not say if it is reentrant")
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
            _refuse(vm, "a checkpointed function has effects, which its recomputation repeats")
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
        return tensor_calls.call(vm, op, (device,), {})


def _cuda_generator_state(vm: Machine, function: Any, device: Any = "cuda") -> Any:
    vm.call(torch.cuda.init)
    index = vm.call(_torch.cuda_device_index, device, optional=True)
    return _generator_state(vm, function, torch.device("cuda", index))


FIELDS: dict[str, Model] = {
    "requires_grad": _requires_grad,
    "grad": _grad,
    "_grad": _grad,
    **dict.fromkeys(("is_leaf", "grad_fn", "output_nr", "grad_dtype"), _history),
}
MODELS: dict[Any, Model] = {
    torch.Tensor.requires_grad_: spelled_out_with_function(_set_requires_grad),
    torch.Tensor.retain_grad: spelled_out_with_function(_retain_grad),
    _torch.variable_functions._pack_padded_sequence: _pack_padded,
    _torch.FunctionBase.register_hook: spelled_out_with_function(_hook_node),
    _torch.FunctionBase.register_prehook: spelled_out_with_function(_hook_node),
}
OVERRIDES: dict[tuple[str, str], Model] = {
    ("_tensor.py", "Tensor.register_hook"): overriding.unless_overridden(
        spelled_out_with_function(_register_hook)
    ),
    ("utils/hooks.py", "RemovableHandle.remove"): _remove_hook,
    ("autograd/graph.py", "_engine_run_backward"): _run_backward,
    ("autograd/function.py", "Function.apply"): custom_functions.apply,
    ("autograd/function.py", "FunctionCtx.set_materialize_grads"): (
        custom_functions.set_materialize_grads
    ),
    ("utils/checkpoint.py", "checkpoint"): _checkpoint,
    ("cuda/random.py", "get_rng_state"): spelled_out_with_function(_cuda_generator_state),
    ("random.py", "get_rng_state"): spelled_out_with_function(_generator_state),
}
