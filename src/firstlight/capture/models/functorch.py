"""``torch.func`` transforms and forward-mode AD that begin and end inside the call.

They work above the dispatcher, so the recorder sees plain ops on the tensors under their wrappers.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from firstlight import _torch
from firstlight.capture.models import ops, torch_function
from firstlight.capture.models.ops import context_of
from firstlight.diagnostics import Reason
from firstlight.interpreter.machine import Args, Kwargs, Machine, Model


def _query(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
    torch_function.refuse_unsupported(vm, (args, kwargs))
    return ops.read_metadata(vm, function, args, kwargs)


def _taped(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
    result = _query(vm, function, args, kwargs)
    if vm.is_recording:
        with _torch.DisableFunctions():
            context_of(vm).tape.add(function, args, kwargs, result)
    return result


def _enter(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
    level = _taped(vm, function, args, kwargs)
    vm.enter_unbreakable(outside_library=True)
    vm.trusts_library += 1  # Some of torch's batching and forward AD rules are written in Python.
    context_of(vm).recorder.ignore_meta_ops()
    return level


def _leave(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
    vm.leave_unbreakable()
    vm.trusts_library -= 1
    return _taped(vm, function, args, kwargs)


def _forbid_hooks(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
    # The active hooks may be the capture's own, which a refusal removes.
    if _torch.saved_tensor_hooks(False) is not None:
        vm.enter_unbreakable(outside_library=True)
        vm.refuse(Reason.AUTOGRAD, "torch.func allows no saved-tensor hooks")
    return _taped(vm, function, args, kwargs)


def _unrecorded(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
    with vm.unrecorded():
        return function(*args, **kwargs)


def _empty_context() -> Iterator[None]:
    yield


MODELS: dict[Any, Model] = {
    **dict.fromkeys(_torch.transform_entries, _enter),
    **dict.fromkeys(_torch.transform_exits, _leave),
    **dict.fromkeys(_torch.transform_steps, _taped),
    **{f: _forbid_hooks for f in _torch.transform_steps if f.__name__.endswith("hooks_disable")},
    **{getattr(torch, name): _taped for name in ("_make_dual", "_unpack_dual")},
    **dict.fromkeys(_torch.transform_queries, _query),
}
OVERRIDES: dict[tuple[str, str], Model] = {
    ("_functorch/predispatch.py", "lazy_load_decompositions"): _unrecorded,
    # These matter only to Dynamo and export.
    ("_dynamo/compiled_autograd.py", "_disable"): lambda vm, *_: vm.call(_empty_context),
    ("_export/utils.py", "_maybe_find_pre_dispatch_tf_mode_for_export"): lambda *_: None,
}
