"""Reads and writes of a tensor's attributes, such as ``shape``, ``data`` and ``grad``."""

from __future__ import annotations

import functools
import re
from typing import Any

import torch

from firstlight import _torch
from firstlight.capture.models import ops, torch_function
from firstlight.capture.models.ops import context_of
from firstlight.capture.symbolic import size_reads
from firstlight.diagnostics import Reason
from firstlight.interpreter.machine import Args, Kwargs, Machine, Model
from firstlight.interpreter.models.rules import emulate_with_callee
from firstlight.interpreter.state.values import MISSING
from firstlight.program.subclasses import PLAIN_TYPES

_GUARDED = re.compile(r"shape|dtype|layout|device|ndim|nbytes|itemsize|is_(?!leaf)\w+")
_VIEWS = {"T", "H", "mT", "mH", "real", "imag", "data"}
set_grad = vars(_torch.TensorBase)["grad"].__set__


@functools.cache
def model_of(descriptor: Any) -> Model:
    """The model gets ``(tensor,)`` to read, and ``(tensor, value)`` to write. MISSING deletes."""
    name = descriptor.__name__

    def access(vm: Machine, _: Any, args: Args, kwargs: Kwargs) -> Any:
        if len(args) == 1 and _GUARDED.fullmatch(name):
            value = descriptor.__get__(*args)
            return size_reads.follow(context_of(vm).sizes, name, args, {}, value)
        if len(args) == 1 and name in _VIEWS:
            result = ops.call(vm, descriptor.__get__, args, kwargs)
            if name == "data":
                context_of(vm).recorder.mark_as_data(result)
            return result
        if name == "data" and len(args) == 2 and _is_same_memory(vm, *args):
            return None  # `p.data -= step` ends with such an assignment.
        vm.break_or_refuse(Reason.UNSUPPORTED_OP, f"this use of Tensor.{name} cannot be recorded")
        if len(args) == 1:
            return descriptor.__get__(*args)
        return descriptor.__delete__(args[0]) if args[1] is MISSING else descriptor.__set__(*args)

    return torch_function.overridable(_AUTOGRAD_FIELDS.get(name, access))


def _is_same_memory(vm: Machine, tensor: torch.Tensor, other: Any) -> bool:
    first, second = (context_of(vm).recorder.value_of(x) for x in (tensor, other))
    return bool(first and second and first.owner is second.owner and first.type is second.type)


def _set_requires_grad(vm: Machine, function: Any, tensor: Any, requires_grad: Any = True) -> Any:
    context = context_of(vm)
    if id(tensor) in context.input_tensors and not requires_grad:
        if tensor.requires_grad == requires_grad:
            return function(tensor, requires_grad)
        vm.refuse(Reason.AUTOGRAD, "the call turns off requires_grad on an input")
    result = context.call(function, (tensor, requires_grad), {})
    if vm.is_recording:
        context.tape.add(torch.Tensor.requires_grad_, (tensor, requires_grad), {}, tensor)
    return result


def _variable(vm: Machine, new: Any, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    """``Variable(tensor)`` detaches it, and asks no ``__torch_function__``."""
    flag = (*args[1:], kwargs.get("requires_grad", False))[0]
    is_usual = args and len(args) + len(kwargs) <= 2 and kwargs.keys() <= {"requires_grad"}
    is_plain = is_usual and type(args[0]) in PLAIN_TYPES and type(flag) is bool
    if not is_plain or (flag and not args[0].is_floating_point()):
        return vm.opaque(new, (cls, *args), kwargs)
    if torch_function.refuse_unsupported(vm, args):
        return vm.native(new, (cls, *args), kwargs)
    with _torch.DisableFunctions():
        tensor = ops.call(vm, torch.Tensor.detach, args[:1], {})
        if flag:
            _set_requires_grad(vm, torch.Tensor.requires_grad_, tensor)
    return tensor


def _requires_grad(vm: Machine, descriptor: Any, args: Args, kwargs: Kwargs) -> Any:
    if len(args) == 1:
        return descriptor.__get__(*args)
    if args[1] is MISSING:
        return descriptor.__delete__(args[0])
    if id(args[0]) in context_of(vm).input_tensors:
        vm.ledger.field(args[0], "is_leaf")  # The assignment raises unless this is a leaf.
    return _set_requires_grad(vm, descriptor.__set__, *args)


def _history(vm: Machine, descriptor: Any, args: Args, kwargs: Kwargs) -> Any:
    """Only an input needs a guard. Other tensors get their history from the recorded calls."""
    if len(args) > 1:
        return vm.opaque(descriptor.__set__, args)
    input = context_of(vm).input_tensors.get(id(args[0]))
    if input is None or input.has_new_history:
        return descriptor.__get__(*args)
    return vm.ledger.field(args[0], descriptor.__name__)


def access_grad(vm: Machine, descriptor: Any, args: Args, kwargs: Kwargs) -> Any:
    if len(args) == 1:
        gradient = vm.ledger.field(args[0], "grad")
        if None in ops.nodes_in(vm, gradient):
            vm.refuse(Reason.AUTOGRAD, "a gradient of unknown origin is read")
        return gradient
    tensor, gradient = args[0], None if args[1] is MISSING else args[1]
    try:
        return vm.ledger.store(tensor, (getattr, "grad"), set_grad, tensor, gradient)
    except Exception:
        vm.refuse(Reason.AUTOGRAD, "setting a gradient fails")
        raise


_AUTOGRAD_FIELDS: dict[str, Model] = {
    "requires_grad": _requires_grad,
    **dict.fromkeys(("grad", "_grad"), access_grad),
    **dict.fromkeys(("is_leaf", "grad_fn", "output_nr", "grad_dtype"), _history),
}
MODELS: dict[Any, Model] = {
    torch.Tensor.requires_grad_: emulate_with_callee(_set_requires_grad),
    torch.autograd.Variable.__new__: emulate_with_callee(_variable),
}
