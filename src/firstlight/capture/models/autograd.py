"""Autograd hooks that a call registers, and the table of autograd's functions."""

from __future__ import annotations

from typing import Any

import torch

from firstlight import _torch
from firstlight.capture.models import custom_functions, ops, special_ops, torch_function
from firstlight.capture.models.ops import context_of
from firstlight.diagnostics import Reason
from firstlight.interpreter.machine import Args, Kwargs, Machine, Model
from firstlight.interpreter.models.rules import emulate_with_callee, rule, unread
from firstlight.program.tensor_guards import edge_of
from firstlight.trees import leaves


def _note_hooked(vm: Machine, tensor: torch.Tensor) -> None:
    context, edge = context_of(vm), edge_of(tensor)
    if id(tensor) in context.input_tensors or edge is None:
        vm.refuse(Reason.AUTOGRAD, "the call registers a hook on a leaf or on an input")
    else:
        context.autograd.hooked.append((tensor, edge))


def _register_hook(vm: Machine, function: Any, self: Any, hook: Any) -> Any:
    _note_hooked(vm, self)
    return _register(vm, function, torch.Tensor.register_hook, self, hook)


def _register(vm: Machine, function: Any, effect: Any, owner: Any, hook: Any) -> Any:
    """Register a hook now, and have each replay register it through ``effect``."""
    with vm.unrecorded("register_hook"):
        handle = function(owner, hook)
    vm.ledger.repeat(effect, owner, hook)
    vm.memo[_register, id(handle)] = handle
    return handle


def _remove_hook(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if (_register, id(args[0])) in vm.memo:
        return vm.opaque(function, args, kwargs)
    return vm.interpret(function, args, kwargs)


def _retain_grad(vm: Machine, function: Any, tensor: Any, /) -> None:
    _note_hooked(vm, tensor)
    context_of(vm).call(function, (tensor,), {})
    vm.ledger.repeat(function, tensor)


def _hook_node(vm: Machine, function: Any, node: Any, hook: Any, /) -> Any:
    if node not in context_of(vm).autograd.functions:
        return vm.opaque(function, (node, hook))
    return _register(vm, function, function, node, hook)


def node_method(function: Any) -> Model | None:
    """``grad_fn.name()`` needs no guard, as it follows from the node's type, which is guarded."""
    is_node = hasattr(getattr(function, "__objclass__", None), "next_functions")
    return rule(unread) if function.__name__ == "name" and is_node else None


def _pack_padded(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """Its backward reads the batch sizes by pointer. A graph break lets the rest compile."""
    operands = leaves((args, *kwargs.values()), torch.Tensor)
    if torch.is_grad_enabled() and any(x.requires_grad for x in operands):
        vm.break_or_refuse(Reason.HIDDEN_DATA_READ, "the backward of packing reads its lengths")
        return vm.native(function, args, kwargs)
    return ops.call(vm, function, args, kwargs)


def _maybe_sparse(position: int) -> Model:
    """Model an op whose weight gets a sparse gradient if this argument is set."""

    def model(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
        is_sparse = args[position] if len(args) > position else kwargs.get("sparse")
        weight = args[0] if args else kwargs.get("weight")
        needs_grad = isinstance(weight, torch.Tensor) and weight.requires_grad
        if is_sparse is True and needs_grad and torch.is_grad_enabled():
            vm.break_if_possible(Reason.AUTOGRAD, "the embedding has a sparse gradient")
        return special_ops.call(vm, function, args, kwargs)

    return model


MODELS: dict[Any, Model] = {
    torch.embedding: _maybe_sparse(4),
    torch.embedding_bag: _maybe_sparse(5),
    torch.Tensor.retain_grad: emulate_with_callee(_retain_grad),
    _torch.variable_functions._pack_padded_sequence: _pack_padded,
    _torch.FunctionBase.register_hook: emulate_with_callee(_hook_node),
    _torch.FunctionBase.register_prehook: emulate_with_callee(_hook_node),
}
OVERRIDES: dict[tuple[str, str], Model] = {
    ("_tensor.py", "Tensor.register_hook"): torch_function.unless_overridden(
        emulate_with_callee(_register_hook)
    ),
    ("utils/hooks.py", "RemovableHandle.remove"): _remove_hook,
    ("autograd/function.py", "Function.apply"): custom_functions.apply,
    ("autograd/function.py", "FunctionCtx.set_materialize_grads"): (
        custom_functions.set_materialize_grads
    ),
}
