"""Custom ``autograd.Function``s. The forward is recorded, and the user's backward still runs."""

from __future__ import annotations

import dataclasses
import inspect
from typing import Any

import torch

from firstlight import _torch
from firstlight.capture.autograd.notes import Application
from firstlight.capture.models import ops, torch_function
from firstlight.capture.models.ops import context_of
from firstlight.diagnostics import Reason
from firstlight.interpreter.machine import Args, Kwargs, Machine, Model
from firstlight.interpreter.protocols import attributes
from firstlight.ir import work
from firstlight.program.custom_functions import NodeFactory, Signature
from firstlight.trees import leaves


def apply(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
    context, cls = context_of(vm), args[0]
    if _torch.are_transforms_active() or _torch.is_forward_ad_active():
        vm.refuse(Reason.AUTOGRAD, f"{cls.__name__} is applied under torch.func or forward AD")
        return vm.native(function, args, kwargs)
    if torch_function.refuse_unsupported(vm, (args, kwargs)):
        return vm.native(function, args, kwargs)
    forward, setup = (attributes.get(vm, cls, name) for name in ("forward", "setup_context"))
    has_setup = setup is not _torch.default_setup_context()
    if kwargs or (has_setup and len(args) - 1 < len(inspect.signature(forward).parameters)):
        bound = _bound_arguments(vm, forward, args[1:], kwargs) if has_setup else None
        if bound is None:
            return vm.opaque(function, args, kwargs)
        args = (cls, *bound)
    runs, nodes = [], context.recorder.graph.nodes
    start = len(nodes)

    def run_forward(ctx: Any, *inputs: Any) -> Any:
        vm.memo[apply, id(ctx)] = True
        result = vm.call(forward, *inputs) if has_setup else vm.call(forward, ctx, *inputs)
        if type(result) is tuple:
            vm.ledger.whole(result)
        if has_setup:
            vm.call(setup, ctx, inputs, result)
        dirty = ctx.dirty_tensors or ()
        with _torch.DisableFunctions():
            if any(_torch.base_of(tensor) is not None for tensor in leaves(dirty, torch.Tensor)):
                vm.refuse(Reason.AUTOGRAD, f"{cls.__name__} changes a view in place")
        runs.append((ctx, result, list(ctx.to_save or ()), dirty, len(context.autograd.packed)))
        return result

    if (NodeFactory, cls) not in vm.memo:
        vm.memo[NodeFactory, cls] = NodeFactory(cls)
    factory = vm.memo[NodeFactory, cls]
    changes = len(context.state_changes)
    with context.inside_torch():
        result = factory.apply(run_forward, args[1:])
    if vm.is_recording and len(context.state_changes) > changes:
        # Torch restored the grad mode in C++, and a replay must also undo what `forward` set.
        vm.ledger.repeat(_torch.set_grad_enabled, torch.is_grad_enabled())
        context.state_changes.append(vm.ledger.writes[-1])
    if vm.is_recording:
        with _torch.DisableFunctions():
            _record_apply(vm, factory, args[1:], result, runs.pop(), work.of_nodes(nodes[start:]))
    return result


def native_apply(function: Any) -> Model | None:
    """From torch 2.14 ``apply`` is written in C, and is bound to its class."""
    cls = getattr(function, "__self__", None)
    if function.__name__ != "apply" or not isinstance(cls, torch.autograd.function.FunctionMeta):
        return None
    return lambda vm, bound, args, kwargs: apply(vm, _torch.apply_function, (cls, *args), kwargs)


def _bound_arguments(vm: Machine, forward: Any, args: Any, kwargs: Kwargs) -> Any:
    signature = vm.call(inspect.signature, forward)
    bound = vm.call(attributes.get(vm, signature, "bind"), *args, **kwargs)
    vm.call(attributes.get(vm, bound, "apply_defaults"))
    return None if bound.kwargs else bound.args


def set_materialize_grads(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> None:
    """Remember the flag here, because torch offers no way to read it back."""
    function(*args, **kwargs)
    ctx, flag = (*args, *kwargs.values())
    vm.memo[apply, id(ctx)] = flag


def _record_apply(
    vm: Machine, factory: NodeFactory, args: Args, result: Any, run: Any, cost: float
) -> None:
    ctx, returned, saved, dirty, first_packing = run
    context = context_of(vm)
    outputs, originals = (
        [item if isinstance(item, torch.Tensor) else None for item in _as_tuple(value)]
        for value in (result, returned)
    )
    if None in ops.nodes_in(vm, [outputs, saved]):
        vm.refuse(Reason.AUTOGRAD, "a custom Function returns a tensor of unknown origin")
    flags = tuple(tensor is not None and tensor.grad_fn is ctx for tensor in outputs)
    changed = [i for i, tensor in enumerate(outputs) if any(tensor is other for other in dirty)]
    inputs = [i for i in changed if flags[i] and id(outputs[i]) in context.input_tensors]
    for node in filter(None, ops.nodes_in(vm, dirty)):
        context.recorder.write_counts[node.owner] += 1  # `mark_dirty` bumps the version again.
    signature = Signature(
        factory, flags, vm.memo[apply, id(ctx)], tuple(inputs), vm.location(), cost
    )
    is_tensor = [isinstance(arg, torch.Tensor) for arg in args]
    versions = [_torch.version_of(tensor) for tensor in leaves(saved, torch.Tensor)]
    packings = slice(first_packing, len(context.autograd.packed))
    context.autograd.function_packings.update(range(packings.start, packings.stop))
    if any(flags):
        application = Application(signature, is_tensor, outputs, saved, versions, packings)
        context.autograd.functions[ctx] = application
    tensor_args = [arg if flag else None for arg, flag in zip(args, is_tensor, strict=True)]
    taped = dataclasses.replace(signature, dirty=tuple(changed))
    context.tape.add(taped.outputs_of, (tensor_args, originals), {}, outputs)
    for tensor in leaves(saved, torch.Tensor) if any(flags) else ():
        if type(tensor) is not torch.Tensor and id(tensor) not in context.input_tensors:
            # A replay restores a tensor's class and attributes only if some effect refers to it.
            vm.ledger.repeat(id, tensor)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)
