"""Custom ``autograd.Function``s. The forward is recorded; the backward stays the user's node."""

from __future__ import annotations

import dataclasses
import inspect
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from firstlight import _torch
from firstlight.capture.models import torch_function
from firstlight.capture.models.ops import host_of
from firstlight.diagnostics import Reason
from firstlight.interpreter.models.rules import Model
from firstlight.interpreter.protocols import attributes
from firstlight.program.custom_functions import NodeFactory, Signature
from firstlight.program.tape import tensors_in

if TYPE_CHECKING:
    from firstlight.interpreter.machine import Machine


@dataclass
class Application:
    """One recorded ``apply``."""

    signature: Signature
    is_tensor: list[bool]  # by argument
    outputs: list[Any]  # None where it was no tensor
    saved: list[Any]
    versions: list[int]  # of the saved tensors
    packings: slice  # their numbers among what saved-tensor hooks have packed


def apply(vm: Machine, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    host, cls = host_of(vm), args[0]
    if _torch.are_transforms_active() or _torch.is_forward_ad_active():
        vm.refuse(Reason.AUTOGRAD, f"{cls.__name__} has rules of its own for transforms")
        return vm.native(function, args, kwargs)
    if torch_function.rejects(vm, (args, kwargs)):
        return vm.native(function, args, kwargs)
    forward, setup = (attributes.get(vm, cls, name) for name in ("forward", "setup_context"))
    has_setup = setup is not _torch.default_setup_context()
    if kwargs or (has_setup and len(args) - 1 < len(inspect.signature(forward).parameters)):
        bound = _bound_arguments(vm, forward, args[1:], kwargs) if has_setup else None
        if bound is None:
            return vm.opaque(function, args, kwargs)
        args = (cls, *bound)
    runs = []

    def run_forward(ctx: Any, *inputs: Any) -> Any:
        vm.memo[apply, id(ctx)] = True
        result = vm.call(forward, *inputs) if has_setup else vm.call(forward, ctx, *inputs)
        if has_setup:
            vm.call(setup, ctx, inputs, result)
        dirty = ctx.dirty_tensors or ()
        with _torch.DisableFunctions():
            if any(_torch.base_of(tensor) is not None for tensor in tensors_in(dirty)):
                vm.refuse(Reason.AUTOGRAD, f"{cls.__name__} changes a view in place")
        runs.append((ctx, result, list(ctx.to_save or ()), dirty, len(host.autograd.packed)))
        return result

    shim = vm.memo.get((NodeFactory, cls)) or vm.memo.setdefault(
        (NodeFactory, cls), NodeFactory(cls)
    )
    changes = len(host.state_changes)
    with host.inside_torch():
        result = shim.apply(run_forward, args[1:])
    if vm.is_recording and len(host.state_changes) > changes:
        # Torch has put the grad mode back unseen, and a replay must not leave it as `forward` did.
        vm.ledger.repeat(_torch.set_grad_enabled, torch.is_grad_enabled())
        host.state_changes.append(vm.ledger.writes[-1])
    if vm.is_recording:
        with _torch.DisableFunctions():
            _note(vm, shim, args[1:], result, *runs.pop())
    return result


def native_apply(function: Any) -> Model | None:
    """From torch 2.14 ``apply`` is written in C, and comes bound to its class."""
    cls = getattr(function, "__self__", None)
    if function.__name__ != "apply" or not isinstance(cls, torch.autograd.function.FunctionMeta):
        return None
    return lambda vm, bound, args, kwargs: apply(vm, _torch.apply_function, (cls, *args), kwargs)


def _bound_arguments(vm: Machine, forward: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    bound = vm.call(
        attributes.get(vm, vm.call(inspect.signature, forward), "bind"), *args, **kwargs
    )
    vm.call(attributes.get(vm, bound, "apply_defaults"))
    return None if bound.kwargs else bound.args


def set_materialize_grads(
    vm: Machine, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    """Torch keeps this flag where it cannot be read back."""
    function(*args, **kwargs)
    ctx, flag = (*args, *kwargs.values())
    vm.memo[apply, id(ctx)] = flag


def _note(
    vm: Machine,
    shim: NodeFactory,
    args: Any,
    result: Any,
    ctx: Any,
    returned: Any,
    saved: list[Any],
    dirty: Any,
    first_packing: int,
) -> None:
    host = host_of(vm)
    outputs, originals = (
        [item if isinstance(item, torch.Tensor) else None for item in _as_tuple(value)]
        for value in (result, returned)
    )
    if any(None in host.nodes_of(tensor) for tensor in tensors_in([outputs, saved])):
        vm.refuse(Reason.AUTOGRAD, "a custom Function gives a tensor of unknown origin")
    flags = tuple(tensor is not None and tensor.grad_fn is ctx for tensor in outputs)
    changed = [i for i, tensor in enumerate(outputs) if any(tensor is other for other in dirty)]
    old = tuple([i for i in changed if flags[i] and id(outputs[i]) in host.input_tensors])
    for node in (n for tensor in tensors_in(dirty) for n in host.nodes_of(tensor) if n):
        host.recorder.write_counts[node.owner] += 1  # marking it raises its version once more
    signature = Signature(shim, flags, vm.memo[apply, id(ctx)], old)
    is_tensor = [isinstance(arg, torch.Tensor) for arg in args]
    versions = [_torch.version_of(tensor) for tensor in tensors_in(saved)]
    packings = slice(first_packing, len(host.autograd.packed))
    host.autograd.function_packings.update(range(packings.start, packings.stop))
    application = Application(signature, is_tensor, outputs, saved, versions, packings)
    if any(flags):
        host.autograd.functions[ctx] = application
    tensor_args = [arg if flag else None for arg, flag in zip(args, is_tensor, strict=True)]
    taped = dataclasses.replace(signature, dirty=tuple(changed))
    host.tape.add(taped.outputs_of, (tensor_args, originals), {}, outputs)
    for tensor in tensors_in(saved) if any(flags) else ():
        if type(tensor) is not torch.Tensor and id(tensor) not in host.input_tensors:
            vm.ledger.repeat(id, tensor)  # only the effects give a tensor its class and attributes


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)
