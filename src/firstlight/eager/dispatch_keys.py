"""Gives a kernel the dispatch keys that it has in eager.

Inside ``__torch_dispatch__`` torch excludes every key above Python. The ops that a kernel calls
would then miss autocast, lazy conjugation and negation, autograd and ``torch.func``.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from firstlight import _torch
from firstlight.ir.modes import Autocast
from firstlight.ir.op import AtenOp
from firstlight.ops.table import record_of
from firstlight.program import torch_state

_LAZY = _torch.key_set("Conjugate", "Negative", "ZeroTensor")
_SNAPSHOT = _torch.key_set("PythonTLSSnapshot")
_VERSIONS = _torch.key_set("ADInplaceOrView")
_AUTOGRAD = _torch.key_set("AutogradOther", "AutogradNestedTensor")
_AUTOGRAD |= _torch.AUTOGRAD_KEY
_TRANSFORMS = _torch.key_set(
    *("FuncTorchDynamicLayerFrontMode", "FuncTorchDynamicLayerBackMode", "FuncTorchGradWrapper"),
    *("FuncTorchBatched", "FuncTorchVmapMode", "Batched", "VmapMode", "Functionalize"),
)

# These ops call matmul, but are only reached from `cdist`, whose autocast rule disables autocast.
_PARTS_OF_CDIST = ("_euclidean_dist", "_cdist_forward")

SUBCLASS = object()  # the `caller` inside a subclass's dispatch, where eager has autocast off


def autocast_inside(op: AtenOp, caller: Any) -> Autocast:
    """Return the autocast state that the kernel sees when the torch function ``caller`` runs it.

    An op that autocast has a rule for turns autocast off for all that it calls.
    """
    if caller is SUBCLASS or not _may_call_autocast_ops(op):
        return ()
    with _torch.EntryKeys():
        state = torch_state.autocast_state()
    if not state:
        return ()
    outer = _aten_name(caller)
    return tuple(
        (device, dtype)
        for device, dtype, _ in state
        if not (_has_autocast_rule(op.overload.name(), device) or _casts_arguments(outer, device))
    )


def _aten_name(function: Any) -> str:
    """Return "" for another library's op, whose name may clash with an ATen op's."""
    if isinstance(function, _torch.OpOverloadPacket):
        function = getattr(function, function.overloads()[0])
    if isinstance(function, _torch.OpOverload) and function.namespace != "aten":
        return ""
    return getattr(function, "__name__", "").partition(".")[0]


def run_kernel(op: AtenOp, autocast: Autocast, run: Callable[..., Any], *args: Any) -> Any:
    """Call ``run``, which runs the op's kernel, under eager's dispatch keys."""
    if _calls_no_op(op):
        return run(*args)
    if op.is_custom or op.is_composite:
        return run_parts(op, autocast, _without_cache, run, *args)
    # Where autograd is on, its kernel has excluded the key that counts versions and tracks views.
    keys = _restored_keys(op) if torch.is_inference_mode_enabled() else _LAZY
    with _torch.ForceKeys(_torch.included_keys(), _torch.excluded_keys() - keys):
        if not autocast:
            return run(*args)
        _enable(autocast)
        return _without_cache(run, *args)


def run_parts(op: AtenOp, autocast: Autocast, run: Callable[..., Any], *args: Any) -> Any:
    """Like ``run_kernel``, for an op whose inner ops may reach a dispatch mode."""
    included, excluded = _torch.included_keys(), _torch.excluded_keys() - _restored_keys(op)
    if op.is_custom and torch.is_inference_mode_enabled():
        excluded |= _AUTOGRAD
    with _torch.EntryKeys(), _torch.ForceKeys(included, excluded):
        _enable(autocast)
        return run(*args)


@functools.cache
def _calls_no_op(op: AtenOp) -> bool:
    """Most ops call no other, and so skip the cost of restoring keys."""
    is_simple = op.overload.is_view or op.changes_layout or torch.Tag.pointwise in op.tags
    return is_simple and not (op.is_custom or op.is_composite)


@functools.cache
def _may_call_autocast_ops(op: AtenOp) -> bool:
    if op.is_custom or op.is_composite:
        return True
    return not (_calls_no_op(op) or record_of(op).lowering or op.base_name in _PARTS_OF_CDIST)


def _enable(autocast: Autocast) -> None:
    for device, _ in autocast:
        torch.set_autocast_enabled(device, True)  # This sets a key, which ForceKeys restores.


def _without_cache(run: Callable[..., Any], *args: Any) -> Any:
    """A cast that a kernel left in autocast's cache would have no node in the graph."""
    was_cached = torch.is_autocast_cache_enabled()
    try:
        torch.set_autocast_cache_enabled(False)
        return run(*args)
    finally:
        torch.set_autocast_cache_enabled(was_cached)


@functools.cache
def _restored_keys(op: AtenOp) -> Any:
    """A key stays excluded if the op has a kernel for it, as that has run and excluded it."""
    name, keys = op.overload.name(), _LAZY | _SNAPSHOT
    if not _torch.has_kernel(name, "ADInplaceOrView"):
        keys |= _VERSIONS
    if op.is_custom:
        keys |= _TRANSFORMS if has_derivative(op) else _TRANSFORMS | _AUTOGRAD
    return keys


def has_derivative(op: AtenOp) -> bool:
    keys = ("Autograd", "AutogradCPU", "AutogradCUDA", "AutogradXPU", "AutogradMPS")
    return any(_torch.has_kernel(op.overload.name(), key) for key in keys)


@functools.cache
def _casts_arguments(function: str, device: str) -> bool:
    schemas = _torch.schemas_named(f"aten::{function}") if function else ()
    names = [f"{schema.name}.{schema.overload_name}".rstrip(".") for schema in schemas]
    return any(_has_autocast_rule(name, device) for name in names)


def _has_autocast_rule(name: str, device: str) -> bool:
    return _torch.has_kernel(name, f"Autocast{device.upper()}")


@functools.cache
def expansion(op: AtenOp) -> Callable[..., Any] | None:
    """Return a function that decomposes a composite op, so that its inner ops are recorded."""
    if _torch.has_elementwise_loop(op.overload):
        return _torch.run_elementwise_loop
    # Composites arrive whole where autograd is off altogether, as under inference mode.
    return _torch.run_composite if op.is_composite else None


def expand(mode: Any, op: AtenOp, caller: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an op that has an expansion, and send its inner ops to the dispatch mode."""
    run: Any = expansion(op)

    def under_the_mode() -> Any:
        _torch.push_dispatch_mode(mode)
        try:
            return run(op.overload, args, kwargs)
        finally:
            _torch.pop_dispatch_mode(None)

    return run_parts(op, autocast_inside(op, caller), under_the_mode)
