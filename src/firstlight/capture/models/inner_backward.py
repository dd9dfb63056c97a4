"""Records ``backward()`` or ``autograd.grad()`` when the compiled call runs it itself."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from firstlight import _torch
from firstlight.capture.autograd import backward, leaf_hooks
from firstlight.capture.models import ops, torch_function
from firstlight.capture.models.fields import access_grad, set_grad
from firstlight.capture.models.ops import context_of
from firstlight.diagnostics import Reason
from firstlight.interpreter.machine import Args, Kwargs, Machine, Model
from firstlight.program.tensor_guards import edge_of

_RUNS_HOOKS = "a backward inside the call would run hooks"
_LEAVES_CALL = "a backward continues into history from before the call"


def _run_backward(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """The engine runs on this thread, so its ops are recorded like any others."""
    context = context_of(vm)
    outputs, targets = args[0], args[4]
    operands: list[torch.Tensor] = []
    ops.guard_operands(vm, args, operands)
    torch_function.refuse_unsupported(vm, operands)
    accumulates = kwargs["accumulate_grad"]
    leaves, nodes = _guard_reach(vm, outputs, targets, accumulates)
    before = [vm.ledger.field(leaf, "grad") for leaf in leaves] if accumulates else []
    if not vm.is_recording:
        return vm.native(function, args, kwargs)

    for leaf, gradient in zip(leaves, before, strict=False):
        # When the tape runs again, it must accumulate into the same initial gradient.
        context.tape.add(set_grad, (leaf, gradient), {}, None)
    with context.pause():
        saved = backward.values_of(context.recorder, _saved_by_running_nodes(nodes, targets))
    first_op = len(context.recorder.log)
    # Hooks on nodes are detected only on this thread, and the engine has a thread for each GPU.
    with torch.autograd.set_multithreading_enabled(False), _following_numbers(vm, args[3]):
        result = context.call(_torch.run_engine, args, kwargs)
    if not backward.are_integers_dispatched(context.recorder, saved, first_op):
        vm.refuse(Reason.HIDDEN_DATA_READ, "a backward may read a tensor's memory directly")
    if None in ops.nodes_in(vm, result):
        vm.refuse(Reason.AUTOGRAD, "a backward returns a gradient of unknown origin")
    for leaf, gradient in zip(leaves, before, strict=False):
        if leaf.grad is not gradient:
            access_grad(vm, None, (leaf, leaf.grad), {})
    context.autograd.accumulates |= accumulates
    if vm.is_recording:
        context.tape.add(function, args, kwargs, result)
    return result


@contextlib.contextmanager
def _following_numbers(vm: Machine, creates_graph: bool) -> Iterator[None]:
    """Pass varying numbers on to the ops of the autograd nodes that have saved them."""
    context = context_of(vm)
    recorder, operands = context.recorder, context.scalars.operands
    makers: dict[int, int] = {}  # by index in the log, the sequence number of the running node
    usual = recorder.hooks.before_op

    def before_op(*op: Any) -> None:
        if (node := _torch.running_node()) is not None:
            makers[len(recorder.log)] = _torch.sequence_number(node)
        if usual is not None:
            usual(*op)

    hooks = recorder.hooks._replace(before_op=before_op if operands.autograd_nodes else usual)
    with recorder.using(hooks):
        yield
    ran: dict[int, list[Any]] = collections.defaultdict(list)
    for index, number in makers.items():
        ran[number] += recorder.log[index : index + 1]
    for number in sorted(ran.keys() & operands.autograd_nodes.keys()):
        derived, part = operands.autograd_nodes[number]
        # With `create_graph`, new nodes save the scalars, and no dry call has run those.
        is_saved_again = creates_graph and derived.ops_in(part)
        if is_saved_again or not operands.note(derived, part, ran[number]):
            vm.numbers.specialize(derived.numbers)


def _saved_by_running_nodes(nodes: set[Any], targets: Any) -> list[Any]:
    """Return the tensors saved by the nodes that lead to a target, or by all if there is none."""
    parents = collections.defaultdict(list)
    for node in nodes:
        for child, _ in node.next_functions:
            parents[child].append(node)
    by_leaf = {id(node.variable): node for node in nodes if type(node) is _torch.AccumulateGrad}
    ends = [by_leaf.get(id(x)) or x.grad_fn for x in targets]
    ends = [end for end in ends if end is not None]
    running = set() if targets else nodes
    for end in ends:
        ends += [node for node in parents[end] if node not in running]
        running.update(parents[end])
    try:
        return [saved for node in running for saved in backward.saved_by(node)]
    except RuntimeError:  # A node has been freed, which the real backward will report.
        return []


def _guard_reach(vm: Machine, outputs: Any, targets: Any, accumulates: bool) -> tuple[Any, Any]:
    """Refuse if a backward leaves the call or runs Python. Return its leaves and its nodes."""
    if not all(isinstance(tensor, torch.Tensor) for tensor in (*outputs, *targets)):
        vm.refuse(Reason.AUTOGRAD, "a backward starts or ends at a GradientEdge")
    if not vm.is_recording:
        return [], set()
    context = context_of(vm)
    if context.autograd.hooked or context.autograd.packed:
        vm.refuse(Reason.AUTOGRAD, _RUNS_HOOKS)
    input_edges = {x.edge: x.tensor for x in context.input_tensors.values() if x.edge is not None}
    leaves = [tensor for tensor in outputs if tensor.grad_fn is None]
    pending, seen = [edge_of(tensor) for tensor in outputs], set()
    while pending:
        edge = pending.pop()
        if edge is None or edge[0] is None:
            continue
        node = edge[0]
        if edge in input_edges:
            if accumulates or len(targets) != 1 or targets[0] is not input_edges[edge]:
                vm.refuse(Reason.AUTOGRAD, _LEAVES_CALL)
        elif node not in seen:
            seen.add(node)
            if isinstance(node, _torch.FunctionBase):
                vm.refuse(Reason.AUTOGRAD, "an inner backward would run a custom Function")
            elif type(node) is _torch.AccumulateGrad:
                leaves.append(node.variable)
            pending += node.next_functions
    for tensor in (*leaves, *targets):
        if id(tensor) in context.input_tensors:
            vm.ledger.field(tensor, "is_leaf")
            if vm.ledger.read(leaf_hooks.has_hooks, tensor):
                vm.refuse(Reason.AUTOGRAD, _RUNS_HOOKS)
        elif None in ops.nodes_in(vm, tensor):
            vm.refuse(Reason.AUTOGRAD, _LEAVES_CALL)
    return leaves, seen


OVERRIDES: dict[tuple[str, str], Model] = {
    ("autograd/graph.py", "_engine_run_backward"): _run_backward
}
