"""Every private torch name that we use.

A torch that lacks one fails this import with AttributeError or ImportError, and the API then runs
everything eagerly.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.fx._symbolic_trace import is_fx_symbolic_tracing
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["OpOverload", "OpOverloadPacket", "is_fx_symbolic_tracing"]

_C: Any = torch._C
_guards = _C._dynamo.guards  # part of the C extension: this does not import torch._dynamo

# Fail now for the names that would otherwise be looked up only at run time.
operator.attrgetter(
    *("_C._dispatch_has_kernel", "_C._dispatch_has_kernel_for_dispatch_key", "_C._dispatch_keys"),
    *("_C._functorch.is_functorch_wrapped_tensor", "_is_functional_tensor"),
    *("_C._functorch.get_dynamic_layer_stack_depth", "_C._functorch.pop_dynamic_layer_stack"),
    *("_C._functorch.push_dynamic_layer_stack", "autograd.forward_ad._current_level"),
    *("_C._vmapmode_increment_nesting", "_C._vmapmode_decrement_nesting"),
    *("_C._current_graph_task_id", "autograd.function._SingleLevelFunction"),
    *("_C._FunctionBase._input_metadata", "_C._FunctionBase._sequence_nr"),
    *("Tensor._is_zerotensor", "Tensor._cdata", "Tensor._base", "UntypedStorage._cdata"),
    *("_C._autograd._get_creation_meta", "_C._autograd.CreationMeta.NO_GRAD_MODE"),
    *("Tensor._make_wrapper_subclass", "Tensor._backward_hooks"),
    *("Tensor._post_accumulate_grad_hooks", "Tensor._use_count", "_C._will_engine_execute_node"),
    *("_C._autograd.SavedTensor.data", "_C._storage_Use_Count", "_C._parse_dispatch_key"),
    *("_C._dispatch_kernel_for_dispatch_key_is_fallthrough", "Generator._cdata"),
    *(f"ops.aten.add.Tensor.{name}" for name in ("_schema", "_op", "_op_dk")),
    *(f"ops.aten.{name}" for name in ("_to_copy", "_unsafe_view", "_efficientzerotensor")),
    *("ops.aten._native_batch_norm_legit", "_TorchCompileInductorWrapper", "_TorchCompileWrapper"),
)(torch)


class DispatchMode(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import torch._dynamo


# Allocation and views that skip the dispatcher.
empty_strided_cpu = _guards._empty_strided_cpu  # (shape, strides, dtype)
reinterpret_tensor = _guards._reinterpret_tensor  # (base, shape, strides, offset from base)
# This checks class, dispatch keys, dtype, device, gradient flag, sizes and strides, and that no
# tensor comes twice. It does not see storage offsets. The thread's modes mask the keys.
TensorGuards = _guards.TensorGuards

# The Python bindings of ATen, which are cheaper to call than torch.ops.
TensorBase = _C.TensorBase
variable_functions = _C._VariableFunctions
nn_functions = _C._nn

# `data_ptr` asks for a writable pointer, which ends a copy-on-write. Torch 2.11 has no other.
address_for_reading = getattr(TensorBase, "const_data_ptr", TensorBase.data_ptr)
is_alias_of = _C._is_alias_of
increment_version = _C._increment_version  # takes a sequence of tensors
push_dispatch_mode = _C._push_on_torch_dispatch_stack
pop_dispatch_mode = _C._pop_torch_dispatch_stack
DisableAutocast = _C._DisableAutocast


# Dispatch keys.
included_keys = _C._dispatch_tls_local_include_set
excluded_keys = _C._dispatch_tls_local_exclude_set
ForceKeys = _C._ForceDispatchKeyGuard
# The keys with which the outermost op entered the dispatcher. Ops inside it take a new snapshot.
EntryKeys = _C._RestorePythonTLSSnapshot
AUTOGRAD_KEY = _C.DispatchKeySet(_C.DispatchKey.AutogradFunctionality)
schemas_named = _C._jit_get_schemas_for_operator


def key_set(*names: str) -> Any:
    sets = [_C.DispatchKeySet(_C._parse_dispatch_key(name)) for name in names]
    return functools.reduce(operator.or_, sets)


def has_kernel(name: str, key: str) -> bool:
    return (
        _C._dispatch_has_kernel(name)
        and _C._dispatch_has_kernel_for_dispatch_key(name, key)
        and not _C._dispatch_kernel_for_dispatch_key_is_fallthrough(name, key)
    )


# Copy-on-write storage.
lazy_clone = torch._lazy_clone
is_copy_on_write = _C._is_cow_tensor


def use_count(storage: torch.UntypedStorage) -> int:
    return _C._storage_Use_Count(storage._cdata)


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


def dtype_of_code(code: int) -> torch.dtype:
    """Convert the integer by which a schema's default value names a dtype."""
    return torch.ops.aten.empty.memory_format((), dtype=code, device="meta").dtype


def run_elementwise_loop(overload: OpOverload, args: Any, kwargs: Any) -> Any:
    """Run a ``_foreach_`` op as a CPU does: as one ordinary op for each tensor."""
    return overload._op_dk(_C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)


def has_elementwise_loop(overload: OpOverload) -> bool:
    name, has_kernel = overload.name(), _C._dispatch_has_kernel_for_dispatch_key
    return name.startswith("aten::_foreach_") and has_kernel(name, "CompositeExplicitAutograd")


def is_functorch_wrapper(tensor: torch.Tensor) -> bool:
    return _C._functorch.is_functorch_wrapped_tensor(tensor) or torch._is_functional_tensor(tensor)


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Whether the tensor stands for zeros and has no memory."""
    return tensor._is_zerotensor()


disabled_torch_function = _C._disabled_torch_function_impl
disabled_torch_dispatch = _C._disabled_torch_dispatch_impl


# The state of a thread.
set_grad_enabled = _C._set_grad_enabled
is_any_autocast_enabled = _C._is_any_autocast_enabled
dispatch_mode_count = _C._len_torch_dispatch_stack
function_mode_count = _C._len_torch_function_stack
is_torch_function_enabled = _C._is_torch_function_enabled
are_transforms_active = _C._are_functorch_transforms_active
is_jit_tracing = _C._is_tracing
is_profiling = _C._autograd._profiler_enabled
InferenceMode = _C._InferenceMode
DisableSubclassFunctions = _C.DisableTorchFunctionSubclass
torch_function_tests = (
    _C._has_torch_function,
    _C._has_torch_function_unary,
    _C._has_torch_function_variadic,
)
unwrap_if_dead = _C._functorch.unwrap_if_dead
log_api_usage = _C._log_api_usage_once
group_by_device_and_dtype = _C._group_tensors_by_device_and_dtype
device_property_types = [getattr(_C, f"_{x}DeviceProperties", object) for x in ("Cuda", "Xpu")]
start_cuda = vars(torch.cuda)["_lazy_init"]
cuda_device_index = vars(torch.cuda)["_get_device_index"]
parse_to = _C._nn._parse_to
# Each pair is a flag's getter and setter. They choose among attention kernels.
attention_flags = tuple(
    (getattr(_C, f"_get_{name}_sdp_enabled"), getattr(_C, f"_set_sdp_use_{name}"))
    for name in ("flash", "math", "mem_efficient", "cudnn", "overrideable")
)
AttentionBackend = _C._SDPBackend
library_flags = (
    (_C._get_mkldnn_enabled, _C._set_mkldnn_enabled),
    (_C._get_cudnn_enabled, _C._set_cudnn_enabled),
)
attention_priority = _C._get_sdp_priority_order
matmul_precision = _C._get_fp32_precision_getter  # (backend, op)
is_deterministic = _C._get_deterministic_algorithms


def is_forward_ad_active() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


# The `__torch_function__` protocol.
DisableFunctions, EnableFunctions = _C.DisableTorchFunction, _C._EnableTorchFunction
are_all_functions_disabled = _C._is_torch_function_all_disabled
is_function_mode_on = _C._is_torch_function_mode_enabled
function_mode_at = _C._get_function_stack_at
push_function_mode = _C._push_on_torch_function_stack
pop_function_mode = _C._pop_torch_function_stack
make_subclass = TensorBase._make_subclass


def device_mode_class() -> type:
    """The mode that ``with torch.device(...)`` enters."""
    from torch.utils._device import DeviceContext

    return DeviceContext


# What torch.func and forward-mode AD are built from.
_functorch = _C._functorch
unwrap_once = _functorch.get_unwrapped
is_transformed = _functorch.is_functorch_wrapped_tensor
transform_entries = (
    *(getattr(_functorch, f"_{name}_increment_nesting") for name in ("vmap", "grad", "jvp")),
    _C._enter_dual_level,
)
transform_exits = (
    *(getattr(_functorch, f"_{name}_decrement_nesting") for name in ("vmap", "grad", "jvp")),
    _C._exit_dual_level,
)
transform_steps = (
    *(_functorch._add_batch_dim, _functorch._remove_batch_dim),
    *(_functorch._wrap_for_grad, _functorch._unwrap_for_grad),
    *(_functorch.set_inplace_requires_grad_allowed, _C._set_fwd_grad_enabled),
    *(_C._autograd._saved_tensors_hooks_disable, _C._autograd._saved_tensors_hooks_enable),
)
transform_queries = (
    *(are_transforms_active, is_transformed, _functorch.is_batchedtensor),
    *(_functorch.get_inplace_requires_grad_allowed, _C._is_fwd_grad_enabled),
    _C._autograd._saved_tensors_hooks_get_disabled_error_message,
)

# TorchScript, and the ops of other libraries.
ScriptFunction, ScriptMethod, ScriptObject = _C.ScriptFunction, _C.ScriptMethod, _C.ScriptObject
script_readers = tuple(
    vars(ScriptObject)[name].__func__
    for name in ("getattr", "hasattr", "_has_method", "_get_method")
)
parse_schema = _C.parse_schema
is_dispatched = _C._dispatch_has_kernel  # takes an op's name


def custom_op_definition(overload: OpOverload) -> Any:
    """What ``torch.library.custom_op`` made for this op, or None."""
    from torch._library.custom_ops import OPDEFS

    return OPDEFS.get(overload.name())


def registered_derivative(definition: Any) -> tuple[Any, Any]:
    """Return a custom op's ``setup_context`` and ``backward``. Either may be None."""
    return definition._setup_context_fn, definition._backward_fn


def declares_effects(overload: OpOverload) -> bool:
    from torch._library.simple_registry import singleton

    effect = singleton.find(overload.name()).effect.effect
    return effect is not None or "c10d" in overload.namespace


# Autograd.
FunctionBase = _C._FunctionBase
AccumulateGrad = _C._functions.AccumulateGrad
set_sequence_number = AccumulateGrad._set_sequence_nr  # (node, number)
CopySlices = _C._functions.CopySlices
apply_function = vars(FunctionBase)["apply"]  # (cls, *args), without the Python around it
saved_tensor_hooks = _C._autograd._top_saved_tensors_default_hooks  # takes False
are_saved_tensor_hooks_allowed = _C._autograd._saved_tensors_hooks_is_enabled
keeps_graph = _C._autograd._get_current_graph_task_keep_graph
set_versions = _C._autograd._unsafe_set_version_counter  # (tensors, versions)
DisableTransforms = _C._DisableFuncTorch
run_engine = torch.autograd.Variable._execution_engine.run_backward
# False during `autograd.grad` and `backward(inputs=...)`, which may leave nodes out.
runs_all_nodes = torch.autograd.Variable._execution_engine.is_checkpoint_valid
push_saved_tensor_hooks = _C._autograd._push_saved_tensors_default_hooks  # (pack, unpack)
suspend_saved_tensor_hooks = _C._autograd._saved_tensors_hooks_set_tracing
pop_saved_tensor_hooks = _C._autograd._pop_saved_tensors_default_hooks


@contextlib.contextmanager
def _set_aside(count: int, pop: Callable[[], Any], push: Callable[[Any], Any]) -> Iterator[None]:
    popped = [pop() for _ in range(count)]
    try:
        yield
    finally:
        for item in reversed(popped):
            push(item)


def outside_dispatch_modes() -> contextlib.AbstractContextManager[None]:
    return _set_aside(dispatch_mode_count(), lambda: pop_dispatch_mode(None), push_dispatch_mode)


def outside_transforms() -> contextlib.AbstractContextManager[None]:
    stack = _C._functorch
    depth = stack.get_dynamic_layer_stack_depth()
    return _set_aside(depth, stack.pop_dynamic_layer_stack, stack.push_dynamic_layer_stack)


@contextlib.contextmanager
def outside_saved_tensor_hooks() -> Iterator[None]:
    popped = []
    try:
        while (hooks := saved_tensor_hooks(False)) is not None:
            pop_saved_tensor_hooks()
            popped.append(hooks)
        yield
    finally:
        for hooks in reversed(popped):
            push_saved_tensor_hooks(*hooks)


@contextlib.contextmanager
def outside_batched_backward() -> Iterator[None]:
    """The engine will not start under ``is_grads_batched``. Batched tensors work regardless."""
    _C._vmapmode_increment_nesting()
    depth = _C._vmapmode_decrement_nesting()
    for _ in range(depth):
        _C._vmapmode_decrement_nesting()
    try:
        yield
    finally:
        for _ in range(depth):
            _C._vmapmode_increment_nesting()


def is_in_backward() -> bool:
    return _C._current_graph_task_id() != -1


def is_wanted(node: Any) -> bool:
    """Whether the running backward executes an autograd node, or returns its gradient."""
    # The engine may throw for a leaf, which costs as much as a small backward. So ask a new view's
    # node instead, which returns a gradient only if it is wanted.
    leaf = node.variable if type(node) is AccumulateGrad and not are_transforms_active() else None
    if leaf is not None and leaf.requires_grad:
        was_enabled = torch.is_grad_enabled()
        try:
            set_grad_enabled(True)
            with DisableDispatch():
                view = leaf[...].grad_fn
        finally:
            set_grad_enabled(was_enabled)
        if view is not None and view.next_functions[0][0] is node:
            return view(leaf) is not None
    try:
        return _C._will_engine_execute_node(node)
    except RuntimeError:  # for a leaf whose gradient `autograd.grad` returns
        return True


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def versions_of(tensors: list[torch.Tensor]) -> list[int]:
    try:
        return list(map(_get_version, tensors))
    except RuntimeError:
        return list(map(version_of, tensors))


_get_version = vars(TensorBase)["_version"].__get__
has_storage = _C._has_storage


def address_of(value: Any) -> int:
    """Return the address of the C++ object behind a tensor, a storage or a generator."""
    return value._cdata


def dispatch_keys_of(tensor: torch.Tensor) -> int:
    return _C._dispatch_keys(tensor).raw_repr()


base_of: Callable[[torch.Tensor], torch.Tensor | None] = operator.attrgetter("_base")


def was_viewed_without_grad(view: torch.Tensor) -> bool:
    return _C._autograd._get_creation_meta(view) == _C._autograd.CreationMeta.NO_GRAD_MODE


def has_hooks(tensor: torch.Tensor) -> bool:
    hooks = tensor._backward_hooks or tensor._post_accumulate_grad_hooks
    return bool(hooks) or tensor.retains_grad


def gradient_slots(node: Any) -> Any:
    """The shape and dtype of each gradient that an autograd node takes."""
    return node._input_metadata


next_sequence_number = _C._autograd._get_sequence_nr  # that this thread's next node will get
running_node = _C._current_autograd_node


def sequence_number(node: Any) -> int:
    return node._sequence_nr()


def is_held_by_python_alone(tensor: torch.Tensor) -> bool:
    return _C.TensorBase._use_count(tensor) == 1


def saved_field_names(node_type: type) -> list[str]:
    """The attributes that show what a node has saved, without unpacking it."""
    return [name for name in vars(node_type) if name.startswith("_raw_saved_")]


def share_backward(factory: Any, function: Any) -> None:
    """Make ``factory`` create autograd nodes of the same class as ``function`` does."""
    factory._backward_cls = function._backward_cls


def default_setup_context() -> Any:
    return torch.autograd.function._SingleLevelFunction.setup_context


# torch.distributed, which is imported only if the program does so.
WAIT = "_c10d_functional.wait_tensor.default"


def wait_for_collective(tensor: torch.Tensor) -> None:
    torch.ops._c10d_functional.wait_tensor.default(tensor)


def _is_subclass(kind: type, module: str, name: str) -> bool:
    return issubclass(kind, getattr(sys.modules.get(f"torch.distributed.{module}"), name, ()))


def is_pending_type(kind: type) -> bool:
    """Whether it wraps the result of a collective that may still be under way."""
    return _is_subclass(kind, "_functional_collectives", "AsyncCollectiveTensor")


def is_sharded_type(kind: type) -> bool:
    return _is_subclass(kind, "tensor._api", "DTensor")


def sharding_of_gradient(metadata: Any) -> Any:
    """Predict the ``__tensor_flatten__`` metadata of a DTensor's gradient from its own."""
    placements, *layout, _requires_grad = metadata
    whole = sys.modules["torch.distributed.tensor"].Replicate()
    return tuple([whole if x.is_partial() else x for x in placements]), *layout, False


def is_faking() -> bool:
    """Whether ops run on fake tensors, as they do while a DTensor works out its result's sizes."""
    return _mode_of_kind(_FAKE) is not None


_mode_of_kind, _FAKE = _C._get_dispatch_mode, _C._TorchDispatchModeKey.FAKE


# Tensors with symbolic sizes.
DYNAMIC_MARKS = tuple(f"_dynamo_{kind}_indices" for kind in ("dynamic", "weak_dynamic", "unbacked"))
STATIC_MARK = "_dynamo_static_indices"
DisableDispatch = _C._DisableTorchDispatch


def make_wrapper(kind: Any, shape: Any, strides: Any, offset: Any, dtype: Any, device: Any) -> Any:
    """A tensor with no memory, whose sizes may be SymInts."""
    return TensorBase._make_wrapper_subclass(
        kind, shape, strides, offset, dtype=dtype, device=device
    )


# torch.compile. Only `compile_backend` imports Dynamo.


def stance() -> str:
    """Return the stance that ``torch.compiler.set_stance`` has set."""
    current = getattr(sys.modules.get("torch._dynamo.eval_frame"), "_stance", None)
    return "default" if current is None else current.stance


def configured_recompile_limit() -> int | None:
    """Return the limit in Dynamo's config, if the program has changed it."""
    config: Any = sys.modules.get("torch._dynamo.config")
    if config is None or config.recompile_limit == config._config["recompile_limit"].default:
        return None
    return config.recompile_limit


def compile_backend(backend: Any, mode: str | None, options: Any) -> Any:
    """A torch.compile backend, as a function of an FX graph and example inputs."""
    if backend == "inductor":
        return torch._TorchCompileInductorWrapper(mode, options, False)
    return torch._TorchCompileWrapper(backend, mode, options, False)


# What torch.compiler.disable wraps a function in: the file under torch/, and the code's name.
DISABLING_WRAPPERS = (
    # What torch's own `compile` wraps one in. If this were interpreted, Dynamo would trace us.
    ("_dynamo/eval_frame.py", "_TorchDynamoContext.__call__.<locals>.compile_wrapper"),
    ("_dynamo/eval_frame.py", "DisableContext.__call__.<locals>._fn"),
    (
        "_dynamo/external_utils.py",
        "get_nonrecursive_disable_wrapper.<locals>.nonrecursive_disable_wrapper",
    ),
)


# `Module.__call__` calls a module's attribute of this name, if it is set, in place of `_call_impl`.
CALL_OVERRIDE = "_compiled_call_impl"
MODULE_CALL = "nn/modules/module.py", "Module._wrapped_call_impl"


def call_impl(module: Any) -> Any:
    return module._call_impl
