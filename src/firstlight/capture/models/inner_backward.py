"""A backward that the compiled call runs itself."""

from __future__ import annotations

import collections
from typing import TYPE_CHECKING, Any

import torch

from firstlight import _torch
from firstlight.capture.autograd import backward, leaf_hooks
from firstlight.capture.models import ops, torch_function
from firstlight.capture.models.autograd import access_grad, set_grad
from firstlight.capture.models.ops import host_of
from firstlight.diagnostics import Reason
from firstlight.interpreter.models.rules import Model
from firstlight.program.tape import tensors_in
from firstlight.program.tensor_guards import edge_of

if TYPE_CHECKING:
    from firstlight.capture.context import TorchHost
    from firstlight.interpreter.machine import Machine

_Args = tuple[Any, ...]
_Kwargs = dict[str, Any]


def _run_backward(vm: Machine, function: Any, args: _Args, kwargs: _Kwargs) -> Any:
    """The engine runs on this thread, so its ops are recorded like any others."""
    host = host_of(vm)
    outputs, targets = args[0], args[4]
    operands: list[torch.Tensor] = []
    ops.gather(vm, args, operands)
    torch_function.rejects(vm, operands)
    accumulates = kwargs["accumulate_grad"]
    leaves, nodes = (
        _guard_reach(host, outputs, targets, accumulates) if vm.is_recording else ([], set())
    )
    before = [vm.ledger.field(leaf, "grad") for leaf in leaves] if accumulates else []
    if not vm.is_recording:
        return vm.native(function, args, kwargs)

    for leaf, gradient in zip(leaves, before, strict=False):
        host.tape.add(set_grad, (leaf, gradient), {}, None)  # its shadow must accumulate alike
    with host.pause():
        saved = backward.values_of(host, _saved_on_the_way(nodes, targets))
    first_op = len(host.recorder.log)
    # The tripwire finds hooks on nodes, but only on this thread, and a GPU has one of its own.
    with torch.autograd.set_multithreading_enabled(False):
        result = host.call(_torch.run_engine, args, kwargs)
    if not backward.are_integers_dispatched(host, saved, first_op):
        vm.refuse(Reason.HIDDEN_DATA_READ, "a backward may read a tensor's memory unseen")
    if any(None in host.nodes_of(tensor) for tensor in tensors_in(result)):
        vm.refuse(Reason.AUTOGRAD, "a backward gives a gradient of unknown origin")
    for leaf, gradient in zip(leaves, before, strict=False):
        if leaf.grad is not gradient:
            access_grad(vm, None, (leaf, leaf.grad), {})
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
) -> tuple[list[Any], set[Any]]:
    """Make sure that a backward stays inside the call and runs no Python.

    Returns its leaves and its nodes.
    """
    vm, notes = host.vm, host.autograd
    if not all(isinstance(tensor, torch.Tensor) for tensor in (*outputs, *targets)):
        vm.refuse(Reason.AUTOGRAD, "a backward starts or ends at an edge")
        return [], set()
    if notes.hooked or notes.packed:
        vm.refuse(Reason.AUTOGRAD, "a backward inside the call would run hooks")
    entries = {old.edge: old.tensor for old in host.input_tensors.values() if old.edge is not None}
    leaves = [tensor for tensor in outputs if tensor.grad_fn is None]
    pending, seen = [edge_of(tensor) for tensor in outputs], set()
    while pending:
        edge = pending.pop()
        if edge is None or edge[0] is None:
            continue
        node = edge[0]
        if edge in entries:
            if accumulates or len(targets) != 1 or targets[0] is not entries[edge]:
                vm.refuse(Reason.AUTOGRAD, "a backward goes on into an older graph")
        elif node not in seen:
            seen.add(node)
            if isinstance(node, _torch.FunctionBase):
                vm.refuse(Reason.AUTOGRAD, "an inner backward would run a custom Function")
            elif type(node) is _torch.AccumulateGrad:
                leaves.append(node.variable)
            pending += node.next_functions
    for tensor in (*leaves, *targets):
        if id(tensor) in host.input_tensors:
            vm.ledger.field(tensor, "is_leaf")
            if vm.ledger.read(leaf_hooks.has_hooks, tensor):
                vm.refuse(Reason.AUTOGRAD, "a backward inside the call would run hooks")
        elif None in host.nodes_of(tensor):
            vm.refuse(Reason.AUTOGRAD, "a backward goes on into an older graph")
    return leaves, seen


OVERRIDES: dict[tuple[str, str], Model] = {
    ("autograd/graph.py", "_engine_run_backward"): _run_backward
}
