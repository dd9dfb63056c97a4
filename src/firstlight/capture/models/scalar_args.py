"""Passes a varying Python number to torch as a tensor, where the result is the same.

That needs no dry call, and works for subclasses and under transforms. ``runtime_numbers`` has the
general way.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from numbers import Integral
from typing import Any

import torch

from firstlight import _torch
from firstlight.capture.derived_scalars import name_of
from firstlight.capture.models import factory_numbers, ops, runtime_numbers
from firstlight.capture.models.ops import context_of
from firstlight.interpreter.machine import Args, Kwargs, Machine
from firstlight.interpreter.models.arrays import as_python_number
from firstlight.interpreter.state.escapes import guard_contents
from firstlight.interpreter.state.scalars import NUMBER_TYPES, own_copy
from firstlight.ir.loops import COMPARISONS
from firstlight.program import torch_state
from firstlight.program.subclasses import PLAIN_TYPES

_Tensor = torch.Tensor

# These use a number at the precision of their arithmetic, which for half types is float32.
_SCALINGS = {"mul", "div", "truediv", "true_divide"}
# These round a number to the tensor's dtype, and accept a tensor in its place. A clamp is left out,
# as some releases of torch halve the gradient of an element that equals a tensor bound.
_ROUNDING = {*COMPARISONS, "add", "sub", "rsub", "lerp", "fill", "masked_fill"}
_SUMS = {"add", "sub", "rsub"}  # On a GPU, these use a number as `_SCALINGS` do.
_SCALED_OPERANDS = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}
# These raise for a number that overflows their dtype. The other ops make it infinite.
_CHECK_RANGE = {"lerp", "fill", "masked_fill"}
# These save only the number for the backward, and saved-tensor hooks never see a Python number.
_SAVE_THE_NUMBER = _SCALINGS | _SUMS
# These save the same tensors whether they get a number or a tensor.
_SAVE_AS_FOR_A_NUMBER = {*COMPARISONS, "fill", "masked_fill"}
_DEVICES = ("cpu", "cuda")  # Ops on these devices accept a 0-d CPU tensor as a scalar.


def call(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
    for keyword in ("alpha", "value") if kwargs else ():
        scalar = kwargs.get(keyword)
        is_number = type(scalar) is _Tensor and not scalar.dim() and not scalar.requires_grad
        if is_number and name_of(function).removeprefix("foreach_") in _SCALED_OPERANDS:
            kwargs = kwargs | {keyword: read_number(vm, _Tensor.item, (scalar,), {})}
    if not vm.numbers.varying:
        return ops.call(vm, function, args, kwargs)
    if (tensor := factory_numbers.call(vm, function, args, kwargs)) is not None:
        return tensor
    values = (*args, *kwargs.values())
    if all(type(x) in NUMBER_TYPES or not vm.numbers.are_reals(x) for x in values):
        return _with_python_numbers(vm, function, args, kwargs)
    if function.__name__ == "__setitem__" and not isinstance(args[-1], (float, Integral)):
        vm.numbers.specialize(args[-1])  # Torch rejects an array library's narrower floats here.
    keywords = {name: as_python_number(vm, arg) for name, arg in kwargs.items()}
    converted = tuple([as_python_number(vm, arg) for arg in args])
    with contextlib.suppress(TypeError):  # The error must name the types that the program gave.
        return _with_python_numbers(vm, function, converted, keywords)
    return ops.call(vm, function, args, kwargs)


def _with_python_numbers(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
    name, varying = getattr(function, "__name__", ""), vm.numbers.varying
    if name == "__setitem__" and len(args) == 3 and id(args[2]) in varying:
        args = *args[:2], _as_element(vm, args[2], args[0])
    # The caller's saved-tensor hooks would see a substituted tensor, which eager does not have.
    elif context_of(vm).state.saved_tensor_hooks is torch_state.Hooks.NONE:
        if name.startswith("_foreach_") and (tensors := _foreach_tensors(vm, args, kwargs)):
            return _unroll_foreach(vm, name.removeprefix("_foreach_"), tensors, args, kwargs)
        sizes = context_of(vm).sizes.numbers  # An op takes a symbolic size as it is.
        if any(id(x) in varying and x not in sizes for x in (*args, *kwargs.values())):
            substitute = _substitute(vm, function, args, kwargs)
            if substitute is not None:
                is_hooked = _is_saved_through_hooks((*args, *kwargs.values()))
                if not is_hooked or name_of(function) in _SAVE_AS_FOR_A_NUMBER:
                    return substitute()
                # A checkpoint recomputes with Python numbers, and must pack the same tensors.
                if name_of(function) in _SAVE_THE_NUMBER:
                    return _without_saved_tensor_hooks(substitute)
    return runtime_numbers.call(vm, function, args, kwargs)


def _as_element(vm: Machine, number: Any, target: torch.Tensor) -> Any:
    """Indexing makes a tensor of the number, with no op that a recorder could see."""
    scalars = context_of(vm).scalars
    if type(target) in PLAIN_TYPES and target.is_cpu and scalars.fits(number, target.dtype):
        return scalars.tensor_for(number, target.dtype)
    return number


def _is_saved_through_hooks(values: Args) -> bool:
    if _torch.saved_tensor_hooks(False) is None or not torch.is_grad_enabled():
        return False
    with _torch.DisableFunctions():
        return any(isinstance(value, _Tensor) and value.requires_grad for value in values)


def _without_saved_tensor_hooks(function: Callable[[], Any]) -> Any:
    was_tracing = _torch.suspend_saved_tensor_hooks(True)
    try:
        return function()
    finally:
        _torch.suspend_saved_tensor_hooks(was_tracing)


def _substitute(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Callable[[], Any] | None:
    """Return a function that makes the call with tensors for the varying numbers, or None."""
    scalars, varying = context_of(vm).scalars, vm.numbers.varying
    name = name_of(function)
    values = (*args, *kwargs.values())
    numbers = [value for value in values if id(value) in varying]
    if not all(map(scalars.can_hold, numbers)):
        return None
    if name.startswith("fused_") and len(numbers) == 1 and numbers[0] is kwargs.get("lr"):
        rate = scalars.tensor_for(numbers[0], torch.float64)
        return lambda: ops.call(vm, function, args, kwargs | {"lr": rate})

    operands = [x for x in values if isinstance(x, _Tensor) and x.dtype is not torch.bool]
    if not args or not operands or operands[0] is not args[0] or "out" in kwargs:
        return None
    dtype = args[0].dtype
    if not dtype.is_floating_point or not all(_is_like(x, dtype) for x in operands):
        return None
    is_half = dtype.itemsize < 4
    factor = kwargs.get(_SCALED_OPERANDS.get(name, ""))
    checks_range = name in _CHECK_RANGE or id(factor) in varying or dtype is torch.float16
    if checks_range and not all(scalars.fits(number, dtype) for number in numbers):
        return None

    if id(factor) in varying:
        is_plain = len(kwargs) == 1 and len(operands) == len(args)
        return (lambda: _scaled(vm, function, name, args, factor)) if is_plain else None
    if id(kwargs.get("alpha")) in varying:
        return None  # Torch would read the tensor's value.
    is_on_gpu = args[0].device.type == "cuda"
    scalings = _SCALINGS | _SUMS if is_on_gpu else _SCALINGS
    if name in scalings and is_half and args[0].dim():
        dtype = torch.float32
    elif name not in _SCALINGS | _ROUNDING or (is_half and name in ("lerp", *scalings)):
        return None

    def convert(value: Any) -> Any:
        if id(value) not in varying:
            return value
        tensor = scalars.tensor_for(value, dtype)
        if is_on_gpu and name == "lerp":
            # It needs its weight on the GPU. Unlike a copy, a fill does not wait for the GPU.
            on_gpu = ops.call(vm, _Tensor.new_zeros, (args[0], ()), {})
            return ops.call(vm, _Tensor.fill_, (on_gpu, tensor), {})
        return tensor

    converted = {key: convert(value) for key, value in kwargs.items()}
    return lambda: ops.call(vm, function, tuple(map(convert, args)), converted)


def _is_like(tensor: Any, dtype: torch.dtype) -> bool:
    if _torch.is_sharded_type(type(tensor)):
        # A partial DTensor may need a collective for a tensor operand, and none for a number.
        if any(placement.is_partial() for placement in tensor.placements):
            return False
    elif type(tensor) not in PLAIN_TYPES:
        return False
    return tensor.dtype is dtype and tensor.device.type in _DEVICES


def _scaled(vm: Machine, function: Any, name: str, args: Args, factor: Any) -> Any:
    """Rewrite a varying ``alpha`` or ``value`` as a multiplication of the second operand."""

    def run(method: Any, *operands: Any, **options: Any) -> Any:
        return ops.call(vm, method, operands, options)

    first, second, *rest = args
    dtype = torch.promote_types(first.dtype, torch.float32)
    is_in_place = function.__name__.endswith("_")
    # On a CPU, eager rounds `alpha` to the tensors' dtype. Otherwise it uses at least float32.
    is_rounded = not rest and first.device.type == "cpu"
    scale = context_of(vm).scalars.tensor_for(factor, first.dtype if is_rounded else dtype)
    if first.dtype is not dtype:
        second = run(_Tensor.to, second, dtype)
    if rest:
        result = run(function, first, run(_Tensor.mul, second, scale), *rest)
    else:
        method = _Tensor.addcmul_ if is_in_place else _Tensor.addcmul
        result = run(method, first, second, scale, value=-1 if name == "sub" else 1)
    return result if result.dtype is first.dtype else run(_Tensor.to, result, first.dtype)


def _foreach_tensors(vm: Machine, args: Args, kwargs: Kwargs) -> Any:
    """Return the first list of a ``_foreach_`` call, if a number varies and it can be unrolled."""
    values = [guard_contents(vm, value) for value in (*args, *kwargs.values())]
    lists = [value for value in values if type(value) in (list, tuple)]
    if not args or not lists or lists[0] is not args[0] or len(set(map(len, lists))) > 1:
        return None
    items = (*values, *(item for items in lists for item in items))
    has_tensor_of_numbers = any(isinstance(value, _Tensor) and value.dim() for value in values)
    varies = any(id(item) in vm.numbers.varying for item in items)
    return args[0] if varies and not has_tensor_of_numbers else None


def _unroll_foreach(vm: Machine, name: str, tensors: Any, args: Args, kwargs: Kwargs) -> Any:
    method = getattr(_torch.TensorBase, name, None)
    keyword = _SCALED_OPERANDS.get(name.rstrip("_"))
    if method is None or not (keyword or name.rstrip("_") in _SCALINGS | _ROUNDING):
        return runtime_numbers.call(vm, getattr(torch, f"_foreach_{name}"), args, kwargs)
    if keyword == "value" and len(args) == 4:
        kwargs, args = {keyword: args[-1]}, args[:-1]

    def call_at(index: int) -> Any:
        def pick(value: Any) -> Any:
            return value[index] if type(value) in (list, tuple) else value

        return call(vm, method, tuple(map(pick, args)), {k: pick(x) for k, x in kwargs.items()})

    results = [call_at(index) for index in range(len(tensors))]
    return tensors if name.endswith("_") else tuple(results)


def read_number(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """Model ``item`` and ``float``. A float that is read from a tensor becomes a varying number."""
    context, tensor = context_of(vm), args[0] if len(args) == 1 and not kwargs else None
    node = context.recorder.value_of(tensor) if isinstance(tensor, _Tensor) else None
    type = node and node.tensor
    is_cast = type and function is not _Tensor.item and not type.dtype.is_complex
    gives_float = type and (type.dtype.is_floating_point or is_cast)
    if node is None or not (type and gives_float and type.device.type in _DEVICES):
        return ops.call(vm, function, args, kwargs)
    with context.pause():
        value = function(tensor)  # This raises unless the tensor has one element.
    return context.scalars.read(node, own_copy(value))
