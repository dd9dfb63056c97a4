"""``torch.func`` transforms and forward-mode AD that begin and end inside the call.

They work above the dispatcher, so the recorder sees plain ops on the tensors under their wrappers.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from firstlight import _torch
from firstlight.capture.models import ops, torch_function
from firstlight.capture.models.ops import host_of
from firstlight.diagnostics import Reason
from firstlight.interpreter.models.rules import Model

if TYPE_CHECKING:
    from firstlight.interpreter.machine import Machine

_Args = tuple[Any, ...]
_Kwargs = dict[str, Any]


def _query(vm: Machine, function: Any, args: _Args, kwargs: _Kwargs) -> Any:
    torch_function.rejects(vm, (args, kwargs))
    return ops.read_metadata(vm, function, args, kwargs)


def _step(vm: Machine, function: Any, args: _Args, kwargs: _Kwargs) -> Any:
    result = _query(vm, function, args, kwargs)
    if vm.is_recording:
        with _torch.DisableFunctions():
            host_of(vm).tape.add(function, args, kwargs, result)
    return result


def _enter(vm: Machine, function: Any, args: _Args, kwargs: _Kwargs) -> Any:
    level = _step(vm, function, args, kwargs)
    vm.raise_fence(outside_library=True)
    vm.trusts_library += 1  # some of torch's rules for batches and tangents are written in Python
    host_of(vm).recorder.ignores_meta = True
    return level


def _leave(vm: Machine, function: Any, args: _Args, kwargs: _Kwargs) -> Any:
    vm.lower_fence()
    vm.trusts_library -= 1
    return _step(vm, function, args, kwargs)


def _forbid_hooks(vm: Machine, function: Any, args: _Args, kwargs: _Kwargs) -> Any:
    if _torch.saved_tensor_hooks(False) is not None:  # they may be ours, and go with the recording
        vm.raise_fence(outside_library=True)
        vm.refuse(Reason.AUTOGRAD, "torch.func allows no saved-tensor hooks")
    return _step(vm, function, args, kwargs)


def _once(vm: Machine, function: Any, args: _Args, kwargs: _Kwargs) -> Any:
    with vm.aside():
        return function(*args, **kwargs)


def _nothing_around() -> Iterator[None]:
    yield


MODELS: dict[Any, Model] = {
    **dict.fromkeys(_torch.transform_entries, _enter),
    **dict.fromkeys(_torch.transform_exits, _leave),
    **dict.fromkeys(_torch.transform_steps, _step),
    **{f: _forbid_hooks for f in _torch.transform_steps if f.__name__.endswith("hooks_disable")},
    **{getattr(torch, name): _step for name in ("_make_dual", "_unpack_dual")},
    **dict.fromkeys(_torch.transform_queries, _query),
}
OVERRIDES: dict[tuple[str, str], Model] = {
    ("_functorch/predispatch.py", "lazy_load_decompositions"): _once,
    # These concern Dynamo and export alone.
    ("_dynamo/compiled_autograd.py", "_disable"): lambda vm, *_: vm.call(_nothing_around),
    ("_export/utils.py", "_maybe_find_pre_dispatch_tf_mode_for_export"): lambda *_: None,
}
