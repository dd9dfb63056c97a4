"""Ops that other libraries define. A pure one stays in the graph, as a call; any other splits."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import torch

from firstlight import _torch
from firstlight.capture.callbacks.custom_kernels import KernelWatch
from firstlight.capture.models import ops as tensor_calls
from firstlight.capture.models.ops import host_of
from firstlight.diagnostics import Reason
from firstlight.eager import dispatch_keys
from firstlight.eager.segments import is_custom
from firstlight.interpreter.protocols import attributes
from firstlight.ir.op import aten_op
from firstlight.program import torch_state
from firstlight.program.tape import tensors_in

if TYPE_CHECKING:
    from firstlight.interpreter.machine import Machine

_Args = tuple[Any, ...]
_Kwargs = dict[str, Any]


def call(vm: Machine, operator: Any, args: _Args, kwargs: _Kwargs) -> Any:
    is_packet = isinstance(operator, _torch.OpOverloadPacket)
    overloads = [getattr(operator, x) for x in operator.overloads()] if is_packet else [operator]
    pure = [overload for overload in overloads if _is_declared_pure(overload)]
    if not pure:
        vm.break_or_refuse(Reason.UNSUPPORTED_OP, f"{operator} may do more than compute tensors")
        return vm.native(operator, args, kwargs)
    operands: list[torch.Tensor] = []
    tensor_calls.gather(vm, (*args, *kwargs.values()), operands)
    needs_grad = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in operands)
    if (detail := _obstacle(vm, pure, needs_grad)) is not None:
        vm.break_or_refuse(Reason.UNSUPPORTED_OP, f"{operator} {detail}")
        return vm.native(operator, args, kwargs)
    if needs_grad and len(overloads) == 1 and not torch_state.autocast_state():
        function = _differentiable(overloads[0])
        op = aten_op(overloads[0])
        fits = len(args) <= len(op.parameters) and set(kwargs) <= set(op.parameters[len(args) :])
        if function is not None and fits:
            vm.ledger.expect(function, _differentiable_of, operator)
            return vm.call(attributes.get(vm, function, "apply"), *op.bind(args, kwargs))
    return _watched_call(vm, operator, pure, args, kwargs)


def _obstacle(vm: Machine, overloads: list[Any], needs_grad: bool) -> str | None:
    ops = list(map(aten_op, overloads))
    if needs_grad and not all(op.is_composite or dispatch_keys.has_derivative(op) for op in ops):
        return "leaves its derivative to the ops in its kernel"
    if torch_state.snapshot().kernel_choices != host_of(vm).state.kernel_choices:
        return "may depend on the call's choice of attention kernels"
    return None


def _is_declared_pure(overload: Any) -> bool:
    schema = _torch.schema_of(overload)
    if schema.is_mutable or not (schema.arguments and schema.returns):
        return False
    if _torch.declares_effects(overload):
        return False
    # Under inference mode its parts would run inside the recorder, where no tripwire is.
    if _torch.is_composite(overload) and torch.is_inference_mode_enabled():
        return False
    return not any("__torch__" in str(x.type) for x in (*schema.arguments, *schema.returns))


def _watched_call(vm: Machine, operator: Any, pure: list[Any], args: _Args, kwargs: _Kwargs) -> Any:
    """A schema says nothing of what a kernel written in Python does besides computing."""
    host = host_of(vm)
    recorder, usual = host.recorder, host.recorder.run
    watch = KernelWatch()
    recorder.vouched_for.update(map(str, pure))
    recorder.run = functools.partial(watch.run, usual)
    try:
        result = tensor_calls.call(vm, operator, args, kwargs)
    finally:
        recorder.run = usual
        recorder.vouched_for.clear()
    if watch.doubt is not None:
        vm.refuse(Reason.UNSUPPORTED_OP, f"{operator} may have effects: {watch.doubt}")
    elif watch.could_read([write for write in vm.ledger.writes if not write.is_dropped]):
        vm.refuse(Reason.UNSUPPORTED_OP, f"{operator} may read what the call has changed")
    elif any(is_custom(tensor.grad_fn) for tensor in tensors_in(result)):
        vm.refuse(Reason.AUTOGRAD, f"the derivative of {operator} is out of reach")
    return result


def _differentiable_of(operator: Any) -> Any:
    if isinstance(operator, _torch.OpOverloadPacket):
        operator = getattr(operator, operator.overloads()[0])
    return _differentiable(operator)


def _differentiable(overload: Any) -> Any:
    definition, schema = _torch.custom_op_definition(overload), _torch.schema_of(overload)
    has_lists = any("List[" in str(x.type) and "Tensor" in str(x.type) for x in schema.arguments)
    has_lists |= any("List[" in str(x.type) for x in schema.returns)
    if definition is None or has_lists or any(x.kwarg_only for x in schema.arguments):
        return None
    return _function(overload, *_torch.registered_derivative(definition))


@functools.lru_cache(maxsize=1024)
def _function(overload: Any, set_up: Any, derivative: Any) -> Any:
    """The op with its registered derivative, as a Function whose forward can be interpreted."""

    def forward(ctx: Any, *inputs: Any) -> Any:
        output = overload(*inputs)
        if set_up is not None:
            set_up(ctx=ctx, inputs=inputs, output=output)
        return output

    def backward(ctx: Any, *gradients: Any) -> Any:
        if derivative is None:
            raise RuntimeError(f"no autograd formula was registered for {overload}")
        return derivative(ctx, *gradients)

    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(str(overload).replace(".", "_"), (torch.autograd.Function,), members)
