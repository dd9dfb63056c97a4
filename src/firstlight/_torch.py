"""Every private torch name that we use.

A torch that lacks one fails this import with AttributeError or ImportError, and the API then runs
everything eagerly.
"""

from __future__ import annotations

from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["OpOverload", "OpOverloadPacket", "TorchDispatchMode"]

_C: Any = torch._C
_guards = _C._dynamo.guards  # part of the C extension: this does not import torch._dynamo

# Allocation and views that skip the dispatcher.
empty_strided_cpu = _guards._empty_strided_cpu  # (shape, strides, dtype)
reinterpret_tensor = _guards._reinterpret_tensor  # (base, shape, strides, offset from base)
assert_size_stride = _guards.assert_size_stride  # (tensor, shape, strides)
TensorGuards = _guards.TensorGuards

# The Python bindings of ATen, which are cheaper to call than torch.ops.
TensorBase = _C.TensorBase
variable_functions = _C._VariableFunctions
nn_functions = _C._nn

is_alias_of = _C._is_alias_of
increment_version = _C._increment_version  # takes a sequence of tensors
push_dispatch_mode = _C._push_on_torch_dispatch_stack
pop_dispatch_mode = _C._pop_torch_dispatch_stack
DisableAutocast = _C._DisableAutocast


def schema_of(overload: OpOverload) -> Any:
    return overload._schema


def raw_callable(overload: OpOverload) -> Any:
    """The C function behind an overload, without the Python frame of ``__call__``."""
    return overload._op


def is_composite(overload: OpOverload) -> bool:
    """Whether the op is only a C++ function of other ops, with no kernel of its own."""
    name, has_kernel = overload.name(), _C._dispatch_has_kernel_for_dispatch_key
    return (
        _C._dispatch_has_kernel(name)
        and has_kernel(name, "CompositeImplicitAutograd")
        and not has_kernel(name, "CPU")
    )


def run_composite(overload: OpOverload, args: Any, kwargs: Any) -> Any:
    return overload._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def decomposition_of(overload: OpOverload) -> Any:
    """torch's Python definition of an op in terms of others, or None."""
    from torch._decomp import decomposition_table

    return decomposition_table.get(overload)


def dtype_of_code(code: int) -> torch.dtype:
    """The dtype that a schema's default value stands for."""
    return torch.ops.aten.empty.memory_format((), dtype=code, device="meta").dtype


def run_elementwise_loop(overload: OpOverload, args: Any, kwargs: Any) -> Any:
    """Run a ``_foreach_`` op as a CPU does: as one ordinary op for each tensor."""
    return overload._op_dk(_C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)


def has_elementwise_loop(overload: OpOverload) -> bool:
    name = overload.name()
    return name.startswith("aten::_foreach_") and _C._dispatch_has_kernel_for_dispatch_key(
        name, "CompositeExplicitAutograd"
    )


def is_functorch_wrapper(tensor: torch.Tensor) -> bool:
    return _C._functorch.is_functorch_wrapped_tensor(tensor) or torch._is_functional_tensor(tensor)


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Whether the tensor stands for zeros and has no memory."""
    return tensor._is_zerotensor()


disabled_torch_function = _C._disabled_torch_function_impl
disabled_torch_dispatch = _C._disabled_torch_dispatch_impl


def onednn_linear() -> Any:
    """oneDNN's ``(input, weight, bias, activation, scalars, algorithm)``, in builds that have it."""
    return raw_callable(torch.ops.mkldnn._linear_pointwise.default)
