"""Grad mode, inference mode, autocast and the attention flags.

A call may read this state freely, because it is guarded on entry. A change to it is an effect.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from firstlight import _torch
from firstlight.capture.models import torch_function
from firstlight.capture.models.ops import PURE, context_of
from firstlight.interpreter.machine import Args, Kwargs, Machine, Model
from firstlight.interpreter.models.state import query
from firstlight.interpreter.protocols import iteration
from firstlight.interpreter.state.escapes import require_data


def _set_state(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
    result = PURE(vm, function, args, kwargs)
    if vm.is_recording:
        vm.ledger.repeat(functools.partial(function, **kwargs), *args)
        context_of(vm).state_changes.append(vm.ledger.writes[-1])
        if any(function is setter for _, setter in _torch.attention_flags):
            context_of(vm).tape.add(function, args, kwargs, None)
    return result


def _guard_autocast(vm: Machine, getter: Any, *device: Any) -> None:
    """Guard a setting as the call found it. Torch's state has it only while autocast is on."""
    if (key := (getter, *require_data(vm, device))) not in vm.memo:
        vm.memo[key] = query(vm, getter, device, {})


def _autocast_setting(model: Model, getter: Any, device: str | None = None) -> Model:
    """Model a function that reads or changes a setting. Its first argument may be the device."""

    def access(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
        if kwargs:
            return vm.opaque(function, args, kwargs)
        devices = (device,) if device else args[:1] if getter is torch.get_autocast_dtype else ()
        _guard_autocast(vm, getter, *devices)
        return model(vm, function, args, kwargs)

    return access


def _clear_autocast_cache(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> None:
    function(*args, **kwargs)
    context_of(vm).tape.add(function, (), {}, None)


def _enter_inference_mode(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """No graph break may fall inside, as leaving restores the recorder's dispatch key too."""
    vm.enter_unbreakable()
    return vm.native(function, (iteration.require_new(vm, args[0]),))


def _leave_inference_mode(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
    iteration.require_new(vm, args[0])
    vm.leave_unbreakable()
    return context_of(vm).call(function, args, kwargs)


_GETTERS = [
    *(torch.is_grad_enabled, torch.is_inference_mode_enabled, torch.is_autocast_enabled),
    *(torch.get_default_dtype, _torch.is_any_autocast_enabled, torch.is_autocast_cpu_enabled),
    *(getter for getter, _ in _torch.attention_flags),
]
_SETTERS = [
    *(
        torch.set_autocast_enabled,
        torch.autocast_increment_nesting,
        torch.autocast_decrement_nesting,
    ),
    *(setter for _, setter in _torch.attention_flags),
]
MODELS: dict[Any, Model] = {
    **dict.fromkeys(_GETTERS, PURE),
    **dict.fromkeys(_SETTERS, _set_state),
    torch.get_autocast_dtype: _autocast_setting(PURE, torch.get_autocast_dtype),
    torch.get_autocast_cpu_dtype: _autocast_setting(PURE, torch.get_autocast_dtype, "cpu"),
    torch.get_autocast_gpu_dtype: _autocast_setting(PURE, torch.get_autocast_dtype, "cuda"),
    torch.set_autocast_dtype: _autocast_setting(_set_state, torch.get_autocast_dtype),
    torch.is_autocast_cache_enabled: _autocast_setting(PURE, torch.is_autocast_cache_enabled),
    torch.set_autocast_cache_enabled: _autocast_setting(
        _set_state, torch.is_autocast_cache_enabled
    ),
    _torch.set_grad_enabled: torch_function.overridable(_set_state),
    torch.clear_autocast_cache: _clear_autocast_cache,
    _torch.InferenceMode: PURE,
    _torch.InferenceMode.__enter__.__func__: _enter_inference_mode,
    _torch.InferenceMode.__exit__.__func__: _leave_inference_mode,
}
