"""Calls through ``torch.ops``. A pure custom op stays in the graph; any other is a graph break."""

from __future__ import annotations

import functools
from typing import Any

import torch

from firstlight import _torch
from firstlight.capture.callbacks.custom_kernels import KernelWatch
from firstlight.capture.models import ops, runtime_numbers, torch_function
from firstlight.capture.models.ops import context_of
from firstlight.diagnostics import Reason
from firstlight.eager import dispatch_keys
from firstlight.eager.segments import is_custom
from firstlight.interpreter.machine import Args, Kwargs, Machine, Model
from firstlight.interpreter.protocols import attributes
from firstlight.interpreter.state.escapes import guard_identity
from firstlight.interpreter.state.records import Write
from firstlight.interpreter.state.values import describe
from firstlight.ir.op import aten_op
from firstlight.program import torch_state
from firstlight.trees import leaves


@torch_function.overridable
def _call_operator(vm: Machine, _: Any, args: Args, kwargs: Kwargs) -> Any:
    operator, args = args[0], args[1:]
    if (key := (_call_operator, id(operator))) not in vm.memo:
        guard_identity(vm, operator)
        vm.memo[key] = str(operator).partition(".")[0]
    namespace = vm.memo[key]
    if namespace == "profiler":
        with vm.unrecorded():
            result = operator(*args, **kwargs)  # A profile shows a replay as a single event.
        if result is not None:  # If the range is open at a graph break, each replay opens it.
            vm.ledger.makers[id(result)] = Write(operator, args)
            vm.memo[operator, id(result)] = result
        return result
    call = runtime_numbers.call if namespace == "aten" else _call_custom
    return call(vm, operator, args, kwargs)


def _find_operator(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """``torch.ops`` creates each attribute on first use, and then caches it."""
    with vm.unrecorded(f"looking up {describe(args[1])} in torch.ops"):
        value = function(*args, **kwargs)
    vm.ledger.expect(value, getattr, *args)
    vm.ledger.forget_absence(attributes.instance_dict(vm, args[0]), args[1])
    return value


def _call_custom(vm: Machine, operator: Any, args: Args, kwargs: Kwargs) -> Any:
    is_packet = isinstance(operator, _torch.OpOverloadPacket)
    overloads = [getattr(operator, x) for x in operator.overloads()] if is_packet else [operator]
    pure = [overload for overload in overloads if _is_declared_pure(overload)]
    if not pure:
        vm.break_or_refuse(Reason.UNSUPPORTED_OP, f"{operator} may do more than compute tensors")
        return vm.native(operator, args, kwargs)
    operands: list[torch.Tensor] = []
    ops.guard_operands(vm, [x for x in (*args, *kwargs.values()) if type(x) is not float], operands)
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
    return _call_watched(vm, operator, pure, args, kwargs)


def _obstacle(vm: Machine, pure: list[Any], needs_grad: bool) -> str | None:
    differentiable = (x.is_composite or dispatch_keys.has_derivative(x) for x in map(aten_op, pure))
    if needs_grad and not all(differentiable):
        return "leaves its derivative to the ops in its kernel"
    if torch_state.snapshot().kernel_choices != context_of(vm).state.kernel_choices:
        return "may depend on the call's choice of attention kernels"
    return None


def _is_declared_pure(overload: Any) -> bool:
    schema = _torch.schema_of(overload)
    if schema.is_mutable or not (schema.arguments and schema.returns):
        return False
    if _torch.declares_effects(overload):
        return False
    # In inference mode it would decompose inside the recorder, where callbacks go undetected.
    if _torch.is_composite(overload) and torch.is_inference_mode_enabled():
        return False
    return not any("__torch__" in str(x.type) for x in (*schema.arguments, *schema.returns))


def _call_watched(vm: Machine, operator: Any, pure: list[Any], args: Args, kwargs: Kwargs) -> Any:
    """Trace the op's kernel, because a schema does not declare the side effects of Python code."""
    recorder, watch = context_of(vm).recorder, KernelWatch()
    run = functools.partial(watch.run, recorder.hooks.run)
    recorder.vouched_for.update(map(str, pure))
    try:
        with recorder.using(recorder.hooks._replace(run=run)):
            result = runtime_numbers.call(vm, operator, args, kwargs)
    finally:
        recorder.vouched_for.clear()
    if watch.problem is not None:
        vm.refuse(Reason.UNSUPPORTED_OP, f"{operator} may have effects: {watch.problem}")
    elif watch.could_read([write for write in vm.ledger.writes if not write.is_dropped]):
        vm.refuse(Reason.UNSUPPORTED_OP, f"{operator} may read what the call has changed")
    elif any(is_custom(tensor.grad_fn) for tensor in leaves(result, torch.Tensor)):
        vm.refuse(Reason.AUTOGRAD, f"the derivative of {operator} cannot be recorded")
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
def _function(overload: Any, setup: Any, derivative: Any) -> Any:
    """Wrap an op and its registered derivative in a Function whose forward can be interpreted."""

    def forward(ctx: Any, *inputs: Any) -> Any:
        output = overload(*inputs)
        if setup is not None:
            setup(ctx=ctx, inputs=inputs, output=output)
        return output

    def backward(ctx: Any, *gradients: Any) -> Any:
        if derivative is None:
            raise RuntimeError(f"no autograd formula was registered for {overload}")
        return derivative(ctx, *gradients)

    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(str(overload).replace(".", "_"), (torch.autograd.Function,), members)


_CALLABLE = ("OpOverload", "OpOverloadPacket", "TorchBindOpOverload")
_NAMESPACES = ("OpOverloadPacket", "_OpNamespace", "_Ops")
OVERRIDES: dict[tuple[str, str], Model] = {
    **{("_ops.py", f"{cls}.__call__"): _call_operator for cls in _CALLABLE},
    **{("_ops.py", f"{cls}.__getattr__"): _find_operator for cls in _NAMESPACES},
}
