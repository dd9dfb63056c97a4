"""What a call does with autograd itself: gradient flags, `.grad` and hooks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from firstlight import _torch
from firstlight.capture.models import custom_functions, ops, torch_function
from firstlight.capture.models.ops import host_of
from firstlight.capture.models.saved_tensor_hooks import Packed
from firstlight.diagnostics import Reason
from firstlight.interpreter.models.rules import Model, rule, spelled_out_with_function, unseen
from firstlight.interpreter.state.values import MISSING
from firstlight.ir.graph import Node
from firstlight.program.tape import tensors_in
from firstlight.program.tensor_guards import Edge, edge_of

if TYPE_CHECKING:
    from firstlight.interpreter.machine import Machine

_Args = tuple[Any, ...]
_Kwargs = dict[str, Any]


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


# Fields of a tensor


def _set_requires_grad(vm: Machine, function: Any, tensor: Any, requires_grad: Any = True) -> Any:
    host = host_of(vm)
    old = host.input_tensors.get(id(tensor))
    if old is not None and tensor.requires_grad != requires_grad:
        if not requires_grad:
            vm.refuse(Reason.AUTOGRAD, "the call turns off the gradient of a tensor that is older")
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
    if host_of(vm).input_tensors.get(id(args[0])) is not None:
        vm.ledger.field(args[0], "is_leaf")  # only a leaf allows it
    return _set_requires_grad(vm, descriptor.__set__, *args)


def _history(vm: Machine, descriptor: Any, args: _Args, kwargs: _Kwargs) -> Any:
    """``is_leaf``, ``grad_fn`` and the like. A new tensor's follow from the calls that made it."""
    if len(args) > 1:
        return vm.opaque(descriptor.__set__, args)
    old = host_of(vm).input_tensors.get(id(args[0]))
    if old is None or old.has_new_history:
        return descriptor.__get__(*args)
    return vm.ledger.field(args[0], descriptor.__name__)


def access_grad(vm: Machine, descriptor: Any, args: _Args, kwargs: _Kwargs) -> Any:
    host, tensor = host_of(vm), args[0]
    if len(args) == 1:
        gradient = vm.ledger.field(tensor, "grad")
        if gradient is not None and None in host.nodes_of(gradient):
            vm.refuse(Reason.AUTOGRAD, "a gradient of unknown origin is read")
        return gradient
    gradient = None if args[1] is MISSING else args[1]
    try:
        return vm.ledger.store(tensor, (getattr, "grad"), set_grad, tensor, gradient)
    except Exception:
        vm.refuse(Reason.AUTOGRAD, "setting a gradient fails")
        raise


set_grad = vars(_torch.TensorBase)["grad"].__set__


# Hooks


def _note_hooked(vm: Machine, tensor: torch.Tensor) -> None:
    host = host_of(vm)
    edge = edge_of(tensor)
    if id(tensor) in host.input_tensors or edge is None:
        vm.refuse(Reason.AUTOGRAD, "the call puts a hook on a leaf, or on a tensor that is older")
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


# Derivatives that no graph can hold


def _pack_padded(vm: Machine, function: Any, args: _Args, kwargs: _Kwargs) -> Any:
    """Its derivative reads the batch sizes by pointer. A break spares the rest of the call."""
    if torch.is_grad_enabled() and any(
        x.requires_grad for x in tensors_in((args, *kwargs.values()))
    ):
        vm.break_or_refuse(Reason.HIDDEN_DATA_READ, "the backward of packing reads lengths unseen")
        return vm.native(function, args, kwargs)
    return ops.call(vm, function, args, kwargs)


FIELDS: dict[str, Model] = {
    "requires_grad": _requires_grad,
    "grad": access_grad,
    "_grad": access_grad,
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
    ("_tensor.py", "Tensor.register_hook"): torch_function.unless_overridden(
        spelled_out_with_function(_register_hook)
    ),
    ("utils/hooks.py", "RemovableHandle.remove"): _remove_hook,
    ("autograd/function.py", "Function.apply"): custom_functions.apply,
    ("autograd/function.py", "FunctionCtx.set_materialize_grads"): (
        custom_functions.set_materialize_grads
    ),
}
