"""The table of the torch functions that capture can record, with the model of each."""

from __future__ import annotations

import re
import types
from typing import Any

import torch

from firstlight import _torch
from firstlight.capture.models import (
    autograd,
    custom_functions,
    custom_ops,
    data_sizes,
    devices,
    distributed,
    fields,
    functorch,
    generators,
    global_state,
    inner_backward,
    ops,
    saved_tensor_hooks,
    scalar_args,
    special_ops,
    torch_function,
    torchscript,
)
from firstlight.capture.symbolic import size_reads
from firstlight.diagnostics import Reason
from firstlight.interpreter.machine import Model
from firstlight.interpreter.models.rules import rule, unread
from firstlight.interpreter.models.state import query
from firstlight.interpreter.protocols import attributes

_READS_METADATA = torch_function.overridable(ops.read_metadata)
_ENUM_METHODS = ("__eq__", "__ne__", "__hash__", "__int__", "__index__")

# These are the C functions with a model of their own. `_family_model` covers the rest.
_MODELS: dict[Any, Model] = {
    **autograd.MODELS,
    **data_sizes.MODELS,
    **fields.MODELS,
    **functorch.MODELS,
    **generators.MODELS,
    **global_state.MODELS,
    **size_reads.MODELS,
    **special_ops.MODELS,
    **torchscript.MODELS,
    **dict.fromkeys((torch.Tensor.item, torch.Tensor.__float__), scalar_args.read_number),
    **dict.fromkeys((torch.finfo, torch.iinfo, torch.promote_types, torch.can_cast), ops.PURE),
    **{vars(_torch.AttentionBackend)[name].__func__: ops.PURE for name in _ENUM_METHODS},
    **dict.fromkeys(_torch.torch_function_tests, torch_function.has_torch_function),
    torch.device: torch_function.overridable(ops.PURE),
    vars(type(torch.FloatTensor))["__instancecheck__"]: _READS_METADATA,
    _torch.group_by_device_and_dtype: _READS_METADATA,
    _torch.parse_to: _READS_METADATA,
    _torch.dispatch_mode_count: lambda *_: 0,  # This hides the recorder from the program.
    _torch.unwrap_if_dead: rule(unread),
    _torch.log_api_usage: lambda *_: None,
}

# Interpreting these would only produce many graph breaks.
_NOT_INTERPRETED = (
    *(("random.py", name) for name in ("manual_seed", "seed")),
    *(("serialization.py", name) for name in ("save", "load")),
    ("_tensor.py", "Tensor.__deepcopy__"),
)
# These compile themselves with Dynamo.
_HIGHER_ORDER_OPS = (
    *((f"_higher_order_ops/{x}.py", x) for x in ("cond", "while_loop", "scan", "associative_scan")),
    ("nn/attention/flex_attention.py", "flex_attention"),
    ("_ops.py", "HigherOrderOperator.__call__"),
)
_HIGHER_ORDER = ops.graph_break(Reason.UNSUPPORTED_OP, "a higher-order op cannot be recorded")

# These replace torch's Python functions. Keys are a file and a name, so nothing has to be imported.
OVERRIDES: dict[tuple[str, str], Model] = {
    **autograd.OVERRIDES,
    **custom_ops.OVERRIDES,
    **devices.OVERRIDES,
    **distributed.OVERRIDES,
    **functorch.OVERRIDES,
    **inner_backward.OVERRIDES,
    **saved_tensor_hooks.OVERRIDES,
    **dict.fromkeys(_NOT_INTERPRETED, lambda vm, *call: vm.opaque(*call)),
    **dict.fromkeys(_HIGHER_ORDER_OPS, _HIGHER_ORDER),
    ("_tensor_str.py", "_str"): ops.graph_break(
        Reason.DATA_DEPENDENT, "a tensor's values become text"
    ),
    # The remaining functions matter only to Dynamo.
    ("_compile.py", "_disable_dynamo.<locals>.inner"): lambda vm, function, *call: vm.dispatch(
        attributes.get(vm, function, "__wrapped__"), *call
    ),
    ("_dynamo/mutation_guard.py", "GenerationTracker.tag"): lambda *_: None,
    ("fx/experimental/symbolic_shapes.py", "expect_true"): lambda vm, _, args, kwargs: args[0],
}

_OP_MODULES = {f"torch._C.{name}" for name in ("_nn", "_linalg", "_fft", "_special")}
_QUERY = re.compile(
    r"_?(is|are|has|get)_\w+|_(?!(\w+_)?set_)\w+_(enabled|available)|_len_torch_\w+|_check_\w+"
)
# These go through the dispatcher, but share memory with objects that the recorder cannot watch.
_SHARE_MEMORY = {"numpy", "from_numpy", "frombuffer"}


def model_of(function: Any) -> Model | None:
    """Return the model of a C function, type or field descriptor, or None if it has none."""
    if type(function) is types.GetSetDescriptorType:
        return fields.model_of(function) if function.__objclass__ is _torch.TensorBase else None
    if function in torch_function.MODELS:
        return torch_function.MODELS[function]
    model = _MODELS.get(function) or _family_model(function)
    return torch_function.overridable(model) if model and _takes_tensors(function) else model


def _takes_tensors(function: Any) -> bool:
    if isinstance(function, type):
        return function is torch.Tensor or type(function) is type(torch.FloatTensor)
    module = getattr(function, "__module__", None)
    if module in _OP_MODULES or getattr(function, "__objclass__", None) is _torch.TensorBase:
        return True
    is_in_torch = module == "torch"
    return is_in_torch and function is getattr(_torch.variable_functions, function.__name__, None)


def _family_model(function: Any) -> Model | None:
    if isinstance(function, type):
        return special_ops.call if _takes_tensors(function) else None
    name, module = function.__name__, getattr(function, "__module__", None) or ""
    if _takes_tensors(function):
        if name in ops.METADATA:
            return ops.read_metadata
        return None if name in _SHARE_MEMORY else special_ops.call
    if (module == "torch" or module.startswith("torch._C")) and _QUERY.fullmatch(name):
        return query
    if (module, name) == ("torch._C", "__call__"):
        return torchscript.CALL
    return (
        devices.model_of(function)
        or autograd.node_method(function)
        or custom_functions.native_apply(function)
    )
