"""Which of torch's functions may be recorded, and how."""

from __future__ import annotations

import functools
import re
import types
from typing import TYPE_CHECKING, Any

import torch

from firstlight import _torch
from firstlight.capture.models import (
    autograd,
    custom_functions,
    custom_ops,
    devices,
    distributed,
    functorch,
    inner_backward,
    ops,
    saved_tensor_hooks,
    scalar_args,
    torch_function,
    torchscript,
)
from firstlight.capture.models.ops import host_of
from firstlight.diagnostics import Reason
from firstlight.interpreter.models import arrays
from firstlight.interpreter.models.rules import Model, rule, unseen
from firstlight.interpreter.models.state import query
from firstlight.interpreter.protocols import attributes, iteration
from firstlight.interpreter.state.escapes import guard_identity, inspect
from firstlight.interpreter.state.ledger import Write
from firstlight.interpreter.state.values import MISSING, describe
from firstlight.program.subclasses import is_wrapper_type

if TYPE_CHECKING:
    from firstlight.interpreter.machine import Machine

_Args = tuple[Any, ...]
_Kwargs = dict[str, Any]

_PURE = rule(inspect)
_OP_MODULES = {f"torch._C.{name}" for name in ("_nn", "_linalg", "_fft", "_special")}
_QUERY = re.compile(
    r"_?(is|are|has|get)_\w+|_(?!(\w+_)?set_)\w+_(enabled|available)|_len_torch_\w+|_check_\w+"
)
# Although they dispatch, these hand out memory or take it in.
_SHARE_MEMORY = {"numpy", "from_numpy", "frombuffer"}
_GUARDED_FIELDS = re.compile(r"shape|dtype|layout|device|ndim|nbytes|itemsize|is_(?!leaf)\w+")
_VIEW_FIELDS = {"T", "H", "mT", "mH", "real", "imag", "data"}


def model_of(function: Any) -> Model | None:
    if type(function) is types.GetSetDescriptorType:
        return _field_model(function) if function.__objclass__ is _torch.TensorBase else None
    model = torch_function.MODELS.get(function) or _MODELS.get(function) or _family_model(function)
    if model is not None and function not in torch_function.MODELS and _takes_tensors(function):
        return torch_function.overridable(model)
    return model


def _takes_tensors(function: Any) -> bool:
    if isinstance(function, type):
        return function is torch.Tensor or type(function) is type(torch.FloatTensor)
    module = getattr(function, "__module__", None) or ""
    return getattr(function, "__objclass__", None) is _torch.TensorBase or _is_op(function, module)


def _family_model(function: Any) -> Model | None:
    if isinstance(function, type):
        return ops.call if _takes_tensors(function) else None
    name, module = function.__name__, getattr(function, "__module__", None) or ""
    if _takes_tensors(function):
        if name in ops.METADATA:
            return ops.read_metadata
        return None if name in _SHARE_MEMORY else _call_op
    if (module == "torch" or module.startswith("torch._C")) and _QUERY.fullmatch(name):
        return query
    if (module, name) == ("torch._C", "__call__"):
        return torchscript.CALL
    return (
        devices.model_of(function)
        or autograd.node_method(function)
        or custom_functions.native_apply(function)
    )


def _call_op(vm: Machine, function: Any, args: _Args, kwargs: _Kwargs) -> Any:
    if args and type(args[0]) not in (torch.Tensor, list) and arrays.is_array(args[0]):
        vm.break_or_refuse(Reason.OPAQUE_OBJECT, f"C code looks into {describe(args[0])}")
    if vm.numbers.varying:
        args = tuple([arrays.as_python_number(vm, arg) for arg in args])
        kwargs = {name: arrays.as_python_number(vm, arg) for name, arg in kwargs.items()}
    return scalar_args.call(vm, function, args, kwargs)


def _max_pool1d(vm: Machine, function: Any, args: _Args, kwargs: _Kwargs) -> Any:
    """Eager's kernel for a CPU gives new, contiguous memory. Under a dispatch mode it is a view."""
    result = _call_op(vm, function, args, kwargs)
    if result.requires_grad or not result.is_cpu or is_wrapper_type(type(result)):
        return result
    layout = {"memory_format": torch.contiguous_format}
    return ops.call(vm, torch.Tensor.clone, (result,), layout)


def _read_list(vm: Machine, function: Any, args: _Args, kwargs: _Kwargs) -> Any:
    """Floats are hardly ever the same again, so a check on them would only fail."""
    if args and isinstance(args[0], torch.Tensor) and args[0].is_floating_point():
        vm.break_if_possible(Reason.DATA_DEPENDENT, "a tensor's values become a list")
    return ops.call(vm, function, args, kwargs)


def _opaque(reason: Reason, detail: str) -> Model:
    def model(vm: Machine, function: Any, args: _Args, kwargs: _Kwargs) -> Any:
        vm.break_or_refuse(reason, detail)
        return vm.native(function, args, kwargs)

    return model


def _is_op(function: Any, module: str) -> bool:
    if module in _OP_MODULES:
        return True
    return module == "torch" and function is getattr(
        _torch.variable_functions, function.__name__, None
    )


@functools.cache
def _field_model(descriptor: Any) -> Model:
    name = descriptor.__name__
    if name in autograd.FIELDS:
        return torch_function.overridable(autograd.FIELDS[name])

    def access(vm: Machine, _: Any, args: _Args, kwargs: _Kwargs) -> Any:
        if len(args) == 1 and _GUARDED_FIELDS.fullmatch(name):
            return ops.read_field(vm, descriptor, args[0])
        if len(args) == 1 and name in _VIEW_FIELDS:
            result = ops.call(vm, descriptor.__get__, args, kwargs)
            if name == "data":
                host_of(vm).recorder.mark_as_data(result)
            return result
        if name == "data" and len(args) == 2 and _is_same_memory(vm, *args):
            return None  # as after `p.data -= step`
        vm.break_or_refuse(
            Reason.UNSUPPORTED_OP, f"the call uses Tensor.{name} in a way that no graph can"
        )
        if len(args) == 1:
            return descriptor.__get__(*args)
        return descriptor.__delete__(args[0]) if args[1] is MISSING else descriptor.__set__(*args)

    return torch_function.overridable(access)


def _is_same_memory(vm: Machine, tensor: torch.Tensor, other: Any) -> bool:
    first, second = (host_of(vm).recorder.value_of(x) for x in (tensor, other))
    return bool(first and second and first.owner is second.owner and first.type is second.type)


@torch_function.overridable
def _call_operator(vm: Machine, _: Any, args: _Args, kwargs: _Kwargs) -> Any:
    """``torch.ops.namespace.name(...)``."""
    operator, args = args[0], args[1:]
    if (key := (_call_operator, id(operator))) not in vm.memo:
        guard_identity(vm, operator)
        vm.memo[key] = str(operator).partition(".")[0]
    namespace = vm.memo[key]
    if namespace == "profiler":
        with vm.aside():
            result = operator(*args, **kwargs)  # a replay shows in a profile as a whole
        if result is not None:  # a range that is still open at a split is opened by each replay
            vm.ledger.makers[id(result)] = Write(operator, args)
            vm.memo[operator, id(result)] = result
        return result
    return (ops if namespace == "aten" else custom_ops).call(vm, operator, args, kwargs)


def _find_operator(vm: Machine, function: Any, args: _Args, kwargs: _Kwargs) -> Any:
    """``torch.ops`` makes its attributes on first use, and then keeps them."""
    with vm.aside(f"looking up {describe(args[1])} in torch.ops"):
        value = function(*args, **kwargs)
    vm.ledger.expect(value, getattr, *args)
    namespace = attributes.instance_dict(vm, args[0])
    vm.ledger.amend(namespace, args[1])
    return value


def _through_wrapper(vm: Machine, function: Any, args: _Args, kwargs: _Kwargs) -> Any:
    return vm.dispatch(attributes.get(vm, function, "__wrapped__"), args, kwargs)


def _nothing(vm: Machine, function: Any, args: _Args, kwargs: _Kwargs) -> None:
    pass


def _clear_autocast_cache(vm: Machine, function: Any, args: _Args, kwargs: _Kwargs) -> None:
    function(*args, **kwargs)
    host_of(vm).tape.add(function, (), {}, None)


def _enter_inference_mode(vm: Machine, function: Any, args: _Args, kwargs: _Kwargs) -> Any:
    """Leaving it puts back the dispatch keys of this moment, the recorder's among them."""
    vm.raise_fence()
    return vm.native(function, (iteration.require_new(vm, args[0]),))


def _leave_inference_mode(vm: Machine, function: Any, args: _Args, kwargs: _Kwargs) -> Any:
    iteration.require_new(vm, args[0])
    vm.lower_fence()
    return host_of(vm).call(function, args, kwargs)


def _set_state(vm: Machine, function: Any, args: _Args, kwargs: _Kwargs) -> Any:
    result = _PURE(vm, function, args, kwargs)
    if vm.is_recording:
        vm.ledger.repeat(functools.partial(function, **kwargs), *args)
        host_of(vm).state_changes.append(vm.ledger.writes[-1])
        if any(function is setter for _, setter in _torch.attention_flags):
            host_of(vm).tape.add(function, args, kwargs, None)
    return result


# The call may use these freely: the state is guarded on entry, and a change to it is an effect.
_AMBIENT = [
    *(torch.is_grad_enabled, torch.is_inference_mode_enabled, torch.is_autocast_enabled),
    *(torch.get_default_dtype, _torch.is_any_autocast_enabled, _torch.InferenceMode),
    *(getter for getter, _ in _torch.attention_flags),
]
_SETTERS = [
    *(torch.set_autocast_enabled, torch.set_autocast_dtype, torch.set_autocast_cache_enabled),
    *(torch.autocast_increment_nesting, torch.autocast_decrement_nesting),
    *(setter for _, setter in _torch.attention_flags),
]
_READS_METADATA = torch_function.overridable(ops.read_metadata)
_ENUM_METHODS = ("__eq__", "__ne__", "__hash__", "__int__", "__index__")

_MODELS: dict[Any, Model] = {
    **dict.fromkeys(_AMBIENT, _PURE),
    **dict.fromkeys(_SETTERS, _set_state),
    _torch.set_grad_enabled: torch_function.overridable(_set_state),  # modes hear of this one
    **{vars(_torch.AttentionBackend)[name].__func__: _PURE for name in _ENUM_METHODS},
    torch.device: torch_function.overridable(_PURE),
    **dict.fromkeys((torch.finfo, torch.iinfo), _PURE),
    **dict.fromkeys((torch.promote_types, torch.can_cast), _PURE),
    **dict.fromkeys(_torch.torch_function_tests, ops.has_torch_function),
    **functorch.MODELS,
    **torchscript.MODELS,
    torch.Tensor.tolist: _read_list,
    torch.max_pool1d: _max_pool1d,
    **autograd.MODELS,
    vars(type(torch.FloatTensor))["__instancecheck__"]: _READS_METADATA,
    **ops.SIZE_MODELS,
    torch.Tensor.item: scalar_args.read_number,
    torch.Tensor.__float__: scalar_args.read_number,
    torch.Tensor.storage_offset: ops.storage_offset,
    _torch.InferenceMode.__enter__.__func__: _enter_inference_mode,
    _torch.InferenceMode.__exit__.__func__: _leave_inference_mode,
    _torch.dispatch_mode_count: lambda *_: 0,  # the recorder is none of the program's business
    _torch.unwrap_if_dead: rule(unseen),
    _torch.log_api_usage: _nothing,
    _torch.group_by_device_and_dtype: _READS_METADATA,
    torch.clear_autocast_cache: _clear_autocast_cache,
    _torch.parse_to: _READS_METADATA,
}

# Each would be cut into many regions, to no gain.
_WITHOUT_OPS = (
    *(("random.py", name) for name in ("manual_seed", "seed")),
    *(("serialization.py", name) for name in ("save", "load")),
    ("_tensor.py", "Tensor.__deepcopy__"),
)
_SELF_COMPILING = (
    *((f"_higher_order_ops/{x}.py", x) for x in ("cond", "while_loop", "scan", "associative_scan")),
    ("nn/attention/flex_attention.py", "flex_attention"),
    ("_ops.py", "HigherOrderOperator.__call__"),
)

# By file and name, so that nothing has to be imported.
OVERRIDES: dict[tuple[str, str], Model] = {
    ("_ops.py", "OpOverload.__call__"): _call_operator,
    ("_ops.py", "OpOverloadPacket.__call__"): _call_operator,
    ("_ops.py", "TorchBindOpOverload.__call__"): _call_operator,
    ("_ops.py", "OpOverloadPacket.__getattr__"): _find_operator,
    ("_ops.py", "_OpNamespace.__getattr__"): _find_operator,
    ("_ops.py", "_Ops.__getattr__"): _find_operator,
    # These concern Dynamo alone.
    ("_compile.py", "_disable_dynamo.<locals>.inner"): _through_wrapper,
    ("_dynamo/mutation_guard.py", "GenerationTracker.tag"): _nothing,
    ("fx/experimental/symbolic_shapes.py", "expect_true"): lambda vm, _, args, kwargs: args[0],
    ("_tensor_str.py", "_str"): _opaque(Reason.DATA_DEPENDENT, "a tensor's values become text"),
    **dict.fromkeys(_WITHOUT_OPS, lambda vm, *call: vm.opaque(*call)),
    # These compile themselves, with Dynamo.
    **dict.fromkeys(
        _SELF_COMPILING, _opaque(Reason.UNSUPPORTED_OP, "no graph holds a higher-order op")
    ),
    **autograd.OVERRIDES,
    **inner_backward.OVERRIDES,
    **saved_tensor_hooks.OVERRIDES,
    **distributed.OVERRIDES,
    **devices.OVERRIDES,
    **functorch.OVERRIDES,
}
