"""Passes a varying number to torch as a tensor, where that means the same, or else pins it."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from firstlight import _torch
from firstlight.capture.models import ops
from firstlight.capture.models.ops import host_of
from firstlight.interpreter.state.escapes import guard_contents
from firstlight.interpreter.state.scalars import own_copy
from firstlight.program import torch_state
from firstlight.program.subclasses import PLAIN_TYPES

if TYPE_CHECKING:
    from firstlight.interpreter.machine import Machine

_Args = tuple[Any, ...]
_Kwargs = dict[str, Any]
_Tensor = torch.Tensor

# These use a number at the precision of their arithmetic, which for half types is float32.
_SCALINGS = {"mul", "div", "truediv", "true_divide"}
# These round it to the tensor's type, and take a tensor wherever they take a number.
_OTHERS = {"add", "sub", "rsub", "lt", "le", "gt", "ge", "eq", "ne", "lerp", "fill", "masked_fill"}
_OTHERS |= {"clamp_min", "clamp_max"}
_SUMS = {"add", "sub", "rsub"}  # on a GPU these use a number as the scalings do
_NEED_ONE_DEVICE = {"clamp_min", "clamp_max", "lerp"}
_SCALED_OPERANDS = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}
# These reject a number that the type of their arithmetic cannot hold. The rest make it infinite.
_CHECK_RANGE = {"lerp", "fill", "masked_fill", "clamp_min", "clamp_max"}
# For the backward these save the number alone, which as a Python number passes through no hook.
_SAVE_THE_NUMBER = {*_SCALINGS, "add", "sub", "rsub"}
_SAVE_AS_FOR_A_NUMBER = {"lt", "le", "gt", "ge", "eq", "ne", "fill", "masked_fill"}
_DEVICES = ("cpu", "cuda")  # their ops take a CPU tensor with no dimensions as a number
_COPIERS = {"tensor", "as_tensor"}
_FACTORIES = {"tensor": 0, "as_tensor": 0, "scalar_tensor": 0, "full": 1, "full_like": 1}


def call(vm: Machine, function: Any, args: _Args, kwargs: _Kwargs) -> Any:
    """The model of every torch function on tensors."""
    if function is torch.nn.functional.one_hot:
        return _one_hot(vm, function, args, kwargs)
    for keyword in ("alpha", "value") if kwargs else ():
        scalar = kwargs.get(keyword)
        is_number = type(scalar) is _Tensor and not scalar.dim() and not scalar.requires_grad
        if is_number and _name(function).removeprefix("foreach_") in _SCALED_OPERANDS:
            kwargs = kwargs | {keyword: read_number(vm, _Tensor.item, (scalar,), {})}
    varying = vm.numbers.varying
    # The caller's hooks must get what eager saves, and the tensor for a number is saved too.
    if varying and host_of(vm).state.saved_tensor_hooks is torch_state.Hooks.NONE:
        name = getattr(function, "__name__", "")
        if name.startswith("_foreach_") and (tensors := _loop_over(vm, args, kwargs)):
            return _one_by_one(vm, name.removeprefix("_foreach_"), tensors, args, kwargs)
        sizes = host_of(vm).sizes.numbers
        # An op takes a size as it is, but `torch.tensor` would read it at once.
        numbers = [value for value in (*args, *kwargs.values()) if id(value) in varying]
        if numbers and (name in _COPIERS or not all(number in sizes for number in numbers)):
            substitute = _substitute(vm, function, args, kwargs)
            if substitute is not None and not _is_saved_through_hooks((*args, *kwargs.values())):
                return substitute()
            # A checkpoint inside the call runs its function again natively, with Python's numbers.
            if substitute is not None and _name(function) in _SAVE_THE_NUMBER:
                with _without_saved_tensor_hooks():
                    return substitute()
            if substitute is not None and _name(function) in {*_SAVE_AS_FOR_A_NUMBER, *_FACTORIES}:
                return substitute()
    return ops.call(vm, function, args, kwargs)


def _is_saved_through_hooks(values: _Args) -> bool:
    if _torch.saved_tensor_hooks(False) is None or not torch.is_grad_enabled():
        return False
    with _torch.DisableFunctions():
        return any(isinstance(value, _Tensor) and value.requires_grad for value in values)


@contextlib.contextmanager
def _without_saved_tensor_hooks() -> Iterator[None]:
    was_tracing = _torch.suspend_saved_tensor_hooks(True)
    try:
        yield
    finally:
        _torch.suspend_saved_tensor_hooks(was_tracing)


def _one_hot(vm: Machine, function: Any, args: _Args, kwargs: _Kwargs) -> Any:
    """Its C++ reads the least and the greatest class to check them. A scatter checks them too."""
    classes = (*args[1:], kwargs.get("num_classes"))[0]
    if not args or type(args[0]) not in PLAIN_TYPES or type(classes) is not int:
        return ops.call(vm, function, args, kwargs)
    if vm.numbers.apply(operator.le, classes, 0):
        return ops.call(vm, function, args, kwargs)
    with vm.aside("one_hot"):
        function(*args, **kwargs)
    index = ops.call(vm, _Tensor.unsqueeze, (args[0], -1), {})
    shape = (*ops.read_metadata(vm, _Tensor.size, args[:1], {}), classes)
    zeros = ops.call(vm, _Tensor.new_zeros, (index, shape), {})
    return ops.call(vm, _Tensor.scatter_, (zeros, -1, index, 1), {})


def _name(function: Any) -> str:
    """The same for ``mul``, ``mul_``, ``__mul__``, ``__imul__`` and ``__rmul__``."""
    return function.__name__.removeprefix("__i").removeprefix("__r").strip("_")


def _substitute(
    vm: Machine, function: Any, args: _Args, kwargs: _Kwargs
) -> Callable[[], Any] | None:
    scalars, varying = host_of(vm).scalars, vm.numbers.varying
    name = _name(function)
    values = (*args, *kwargs.values())
    numbers = [value for value in values if id(value) in varying]
    if not all(map(scalars.can_hold, numbers)):
        return None
    if name.startswith("fused_") and len(numbers) == 1 and numbers[0] is kwargs.get("lr"):
        rate = scalars.tensor_for(numbers[0], torch.float64)
        return lambda: ops.call(vm, function, args, kwargs | {"lr": rate})
    if name in _FACTORIES:
        return _filled(vm, function, args, kwargs, numbers)

    operands = [x for x in values if isinstance(x, _Tensor) and x.dtype is not torch.bool]
    if not operands or operands[0] is not args[0] or "out" in kwargs:
        return None
    dtype = args[0].dtype
    if not dtype.is_floating_point or not all(_is_like(x, dtype) for x in operands):
        return None
    is_half = dtype.itemsize < 4
    factor = kwargs.get(_SCALED_OPERANDS.get(name, ""))
    checks_range = name in _CHECK_RANGE or id(factor) in varying or dtype is torch.float16
    if checks_range and not all(_fits(vm, number, dtype) for number in numbers):
        return None

    if id(factor) in varying:
        is_plain = len(kwargs) == 1 and len(operands) == len(args)
        return (lambda: _scaled(vm, function, name, args, factor)) if is_plain else None
    is_on_gpu = args[0].device.type == "cuda"
    scalings = _SCALINGS | _SUMS if is_on_gpu else _SCALINGS
    if name in scalings and is_half and args[0].dim():
        dtype = torch.float32
    elif name not in _SCALINGS | _OTHERS or (is_half and name in ("lerp", *scalings)):
        return None

    def convert(value: Any) -> Any:
        if id(value) not in varying:
            return value
        tensor = scalars.tensor_for(value, dtype)
        if is_on_gpu and name in _NEED_ONE_DEVICE:
            # Unlike a copy, a fill does not wait for the GPU.
            on_gpu = ops.call(vm, _Tensor.new_zeros, (args[0], ()), {})
            return ops.call(vm, _Tensor.fill_, (on_gpu, tensor), {})
        return tensor

    converted = {key: convert(value) for key, value in kwargs.items()}
    return lambda: ops.call(vm, function, tuple(map(convert, args)), converted)


def _fits(vm: Machine, number: Any, dtype: torch.dtype) -> bool:
    """Eager rejects a number that overflows, which a tensor would turn into infinity."""
    apply, limit = vm.numbers.apply, torch.finfo(dtype).max
    return dtype is torch.float64 or apply(operator.le, apply(abs, number), limit)


def _is_like(tensor: Any, dtype: torch.dtype) -> bool:
    if _torch.is_sharded_type(type(tensor)):
        # A partial sum may need a collective for a tensor operand, and none for a number.
        if any(placement.is_partial() for placement in tensor.placements):
            return False
    elif type(tensor) not in PLAIN_TYPES:
        return False
    return tensor.dtype is dtype and tensor.device.type in _DEVICES


def _scaled(vm: Machine, function: Any, name: str, args: _Args, factor: Any) -> Any:
    """``alpha`` and ``value`` scale the second operand."""

    def run(method: Any, *operands: Any, **options: Any) -> Any:
        return ops.call(vm, method, operands, options)

    first, second, *rest = args
    dtype = torch.promote_types(first.dtype, torch.float32)
    is_in_place = function.__name__.endswith("_")
    # On a CPU eager rounds `alpha` to the tensors' type. Otherwise it uses that of its arithmetic.
    is_rounded = not rest and first.device.type == "cpu"
    scale = host_of(vm).scalars.tensor_for(factor, first.dtype if is_rounded else dtype)
    if first.dtype is not dtype:
        second = run(_Tensor.to, second, dtype)
    if rest:
        result = run(function, first, run(_Tensor.mul, second, scale), *rest)
    else:
        method = _Tensor.addcmul_ if is_in_place else _Tensor.addcmul
        result = run(method, first, second, scale, value=-1 if name == "sub" else 1)
    return result if result.dtype is first.dtype else run(_Tensor.to, result, first.dtype)


def _filled(
    vm: Machine, function: Any, args: _Args, kwargs: _Kwargs, numbers: list[Any]
) -> Callable[[], Any] | None:
    position, number = _FACTORIES[function.__name__], numbers[0]
    is_integer = type(number) is int and function.__name__ in _COPIERS
    is_plain = len(numbers) == 1 and (type(number) is float or is_integer)
    if (
        kwargs.get("requires_grad")
        or not is_plain
        or len(args) <= position
        or args[position] is not number
    ):
        return None

    def make() -> Any:
        stale = (
            *args[:position],
            number + 0 if is_integer else own_copy(number),
            *args[position + 1 :],
        )
        tensor = ops.call(vm, function, stale, kwargs)
        if not is_integer and not (
            tensor.dtype.is_floating_point
            and _is_like(tensor, tensor.dtype)
            and _fits(vm, number, tensor.dtype)
        ):
            vm.numbers.specialize(number)
        elif vm.is_recording:
            fill = number if is_integer else host_of(vm).scalars.tensor_for(number, tensor.dtype)
            ops.call(vm, _Tensor.fill_, (tensor, fill), {})
            if not tensor.is_inference():
                _torch.set_versions((tensor,), (0,))
        return tensor

    return make


def _loop_over(vm: Machine, args: _Args, kwargs: _Kwargs) -> Any:
    """The first list of a ``_foreach_`` call that has a varying number, and that we can unroll."""
    values = [guard_contents(vm, value) for value in (*args, *kwargs.values())]
    lists = [value for value in values if type(value) in (list, tuple)]
    if not lists or lists[0] is not args[0] or len(set(map(len, lists))) > 1:
        return None
    items = (*values, *(item for items in lists for item in items))
    has_tensor_of_numbers = any(isinstance(value, _Tensor) and value.dim() for value in values)
    varies = any(id(item) in vm.numbers.varying for item in items)
    return args[0] if varies and not has_tensor_of_numbers else None


def _one_by_one(vm: Machine, name: str, tensors: Any, args: _Args, kwargs: _Kwargs) -> Any:
    method = getattr(_torch.TensorBase, name, None)
    keyword = _SCALED_OPERANDS.get(name.rstrip("_"))
    if method is None or not (keyword or name.rstrip("_") in _SCALINGS | _OTHERS):
        return ops.call(vm, getattr(torch, f"_foreach_{name}"), args, kwargs)
    if keyword == "value" and len(args) == 4:
        kwargs, args = {keyword: args[-1]}, args[:-1]

    def pick(value: Any, index: int) -> Any:
        return value[index] if type(value) in (list, tuple) else value

    results = [
        call(
            vm,
            method,
            tuple([pick(x, i) for x in args]),
            {k: pick(x, i) for k, x in kwargs.items()},
        )
        for i in range(len(tensors))
    ]
    return tensors if name.endswith("_") else tuple(results)


def read_number(vm: Machine, function: Any, args: _Args, kwargs: _Kwargs) -> Any:
    """``item`` and ``float``. A float that comes from a tensor varies."""
    host, tensor = host_of(vm), args[0] if len(args) == 1 and not kwargs else None
    node = host.recorder.value_of(tensor) if isinstance(tensor, _Tensor) else None
    type = node and node.tensor
    if node is None or not (type and type.dtype.is_floating_point and type.device.type in _DEVICES):
        return ops.call(vm, function, args, kwargs)
    with host.pause():
        value = function(tensor)  # raises for any size but one
    return host.scalars.read(node, own_copy(value))
