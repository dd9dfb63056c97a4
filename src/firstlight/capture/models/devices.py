"""Records queries about devices, streams and backends as guarded reads.

A guard only repeats a query that the program has already made in this process, so it never
initializes a device that eager would have left alone.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

import torch

from firstlight import _torch
from firstlight.diagnostics import Reason
from firstlight.interpreter.machine import Args, Kwargs, Machine, Model
from firstlight.interpreter.native.faults import relay
from firstlight.interpreter.protocols import attributes
from firstlight.interpreter.state.escapes import require_data
from firstlight.ir.graph import Graph, Node
from firstlight.ir.types import TensorType
from firstlight.trees import same_value

# No op changes the results of these. Memory statistics are left out, as every op changes those.
_QUERY = re.compile(
    r"_(cuda|xpu|mtia|accelerator)_("
    r"get(Accelerator|Device|DeviceCount|DeviceIndex|ArchFlags|CompiledVersion|AllocatorBackend)"
    r"|get(Current|CurrentRaw|Default)Stream|canDeviceAccessPeer|get_\w+"
    r"|is(Built|InBadFork|CurrentStreamCapturing|AllocatorInitialized))"
    r"|_mps_is_\w+|get(Compile|Runtime)Version|getVersionInt|_supported_qengines"
)
_DEVICE_SWITCH = re.compile(r"_(cuda|xpu|accelerator)_(exchange|maybeExchange)Device")
_STREAM_FIELDS = ("stream_id", "device_index", "device_type")
_NO_DEVICE = (RuntimeError, AssertionError)  # Torch raises these if there is no usable device.


def model_of(function: Any) -> Model | None:
    name = function.__name__
    owner = getattr(function, "__objclass__", None) or getattr(function, "__self__", None)
    if isinstance(owner, type) and issubclass(owner, torch.Stream):
        return _STREAM_METHODS.get(name)
    if not name:  # pybind11's property getters have no name.
        return _read_property if function in _property_getters() else None
    if not (getattr(function, "__module__", None) or "").startswith("torch._C"):
        return None
    if _QUERY.fullmatch(name):
        return query
    if _DEVICE_SWITCH.fullmatch(name):
        return _switch_device
    return _current_stream if name == "_accelerator_getStream" else None


def query(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """Errors are guarded too, since most queries raise without a driver and programs catch that."""
    values = require_data(vm, (*args, *kwargs.values()))
    guard = _guard_for(function, tuple(kwargs))
    try:
        with vm.unrecorded():
            answer = relay(function, *args, **kwargs)
    except _NO_DEVICE as error:
        _expect(vm, _error_as_constant(error), guard, values)
        raise
    except Exception as error:
        vm.refuse(Reason.OPAQUE_CALL, f"{function.__name__} raised {type(error).__name__}")
        raise
    _expect(vm, answer, guard, values)
    return answer


def _expect(vm: Machine, answer: Any, guard: Any, values: Args) -> None:
    """Add the guard only once, although each layer of a model may repeat the query."""
    key = (guard, repr(values))
    if key not in vm.memo or not same_value(vm.memo[key], answer):
        vm.memo[key] = answer
        vm.ledger.expect(answer, guard, *values)


@functools.cache
def _guard_for(function: Any, keywords: tuple[str, ...]) -> Callable[..., Any]:
    def guard(*values: Any) -> Any:
        count = len(values) - len(keywords)
        try:
            return function(*values[:count], **dict(zip(keywords, values[count:], strict=True)))
        except _NO_DEVICE as error:
            return _error_as_constant(error)

    guard.__name__ = function.__name__  # A failed guard is reported by this name.
    return guard


def _error_as_constant(error: Exception) -> tuple[type, str]:
    return type(error), str(error)


def _switch_device(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """Allow ``with torch.cuda.device(index)`` if the index is negative or already current."""
    if kwargs or len(args) != 1 or type(index := require_data(vm, args[0])) is not int:
        return vm.opaque(function, args, kwargs)
    if index < 0:
        return query(vm, function, args, kwargs)
    module = getattr(torch, function.__name__.split("_")[1])
    current = module.current_device_index if module is torch.accelerator else module.current_device
    if query(vm, current, (), {}) != index:
        return vm.opaque(function, args, kwargs)
    with vm.unrecorded(function.__name__):
        return relay(function, index)


# A Stream object is only a handle, so guards compare the three fields that identify its stream.


def _current_stream(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
    query(vm, _current_stream_fields, args, kwargs)
    with vm.unrecorded(function.__name__):
        return relay(function, *args, **kwargs)


def _current_stream_fields(index: int) -> tuple[int, ...]:
    stream = torch.accelerator.current_stream(index)
    return tuple([getattr(stream, name) for name in _STREAM_FIELDS])


def _fields_of(vm: Machine, stream: torch.Stream) -> tuple[int, ...]:
    return tuple([attributes.get(vm, stream, name) for name in _STREAM_FIELDS])


def _new_stream(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """Without an id, a stream is taken from a pool, and the next call gets another."""
    if len(args) != 1 or not all(name in kwargs for name in _STREAM_FIELDS):
        return vm.opaque(function, args, kwargs)
    require_data(vm, tuple(kwargs.values()))
    return vm.native(function, args, kwargs)


def _call_on_fields(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
    for stream in args:
        if isinstance(stream, torch.Stream):
            _fields_of(vm, stream)
    return vm.native(function, args, kwargs)


def _stream_is_capturing(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if kwargs or len(args) != 1 or not isinstance(args[0], torch.Stream):
        return vm.opaque(function, args, kwargs)
    return query(vm, _is_capturing, _fields_of(vm, args[0]), {})


def _is_capturing(*fields: int) -> bool:
    return torch.Stream(**dict(zip(_STREAM_FIELDS, fields, strict=True))).is_capturing()


_STREAM_METHODS: dict[str, Model] = {
    "__new__": _new_stream,
    "is_capturing": _stream_is_capturing,
    **dict.fromkeys(("__eq__", "__ne__", "__hash__"), _call_on_fields),
}


@functools.cache
def _property_getters() -> set[Any]:
    kinds = _torch.device_property_types
    getters = [x.fget for kind in kinds for x in vars(kind).values() if isinstance(x, property)]
    return {getattr(getter, "__func__", getter) for getter in getters}


def _read_property(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
    return vm.ledger.read(function, *args)


def guard_cuda_state(vm: Machine, graph: Graph) -> None:
    """Guard the state that selects a call's CUDA ops. Only a graph break can change it."""
    if not torch.cuda.is_initialized() or not any(map(_is_on_cuda, graph.nodes)):
        return
    for getter in (torch.cuda.current_device, attention_priority):
        vm.ledger.read(getter)
    # Kernels do not run while a CUDA graph is captured, so checks would read garbage.
    if vm.ledger.read(torch.cuda.is_current_stream_capturing):
        vm.refuse(Reason.TORCH_STATE, "a CUDA graph is being captured")


def _is_on_cuda(node: Node) -> bool:
    types = [x.type for x in (node, *node.inputs)]
    return any(isinstance(x, TensorType) and x.device.type == "cuda" for x in types)


def attention_priority() -> tuple[int, ...]:
    return tuple(_torch.attention_priority())


# These load a library, search for a package or fill a cache, so only their results are guarded.
OVERRIDES: dict[tuple[str, str], Model] = {
    **{
        (f"{package}/__init__.py", name): query
        for package in ("cuda", "xpu")
        for name in ("_lazy_init", "device_count", "get_device_properties")
    },
    ("backends/cudnn/__init__.py", "_init"): query,
    ("cuda/amp/common.py", "amp_definitely_not_available"): query,
}
