"""What ``torch.compiler.set_stance``, torch's tracers and a calling method ask of a call."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling, is_exporting

from firstlight import _torch
from firstlight.program.recording import Variation


class _Thread(threading.local):
    may_capture: Callable[[], bool] | None = None  # a limit that a caller has set for its call
    is_driven = False  # whether the call comes from a module's method that runs as plain Python


thread = _Thread()


def is_traced() -> bool:
    """Whether Dynamo, export, FX or ``jit.trace`` is running. They must trace the original."""
    return (
        is_dynamo_compiling()
        or is_exporting()
        or _torch.is_fx_symbolic_tracing()
        or _torch.is_jit_tracing()
    )


def must_call_original() -> bool:
    return is_traced() or _torch.stance() == "force_eager"


def may_capture(name: str, cause: Callable[[], object]) -> bool:
    """As in torch, the first compile counts as a recompile."""
    stance = _torch.stance()
    if stance == "fail_on_recompile":
        raise RuntimeError(
            f"{name} needs a recompile under the stance 'fail_on_recompile': "
            f"{cause() or 'this is its first call'}"
        )
    return stance != "eager_on_recompile" and (thread.may_capture is None or thread.may_capture())


def variation_for(usual: Variation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Variation:
    """A method that feeds batches of tokens to a model for inference will change their length.

    Captures of its first sizes would never replay, so they are symbolic at once.
    """
    if not (thread.is_driven and usual.sizes) or torch.is_grad_enabled():
        return usual
    with _torch.DisableFunctions():
        tensors = [x for x in (*args, *kwargs.values()) if issubclass(type(x), torch.Tensor)]
        has_tokens = any(x.dim() > 1 and x.dtype in (torch.int32, torch.int64) for x in tensors)
    return usual._replace(at_once=True) if has_tokens else usual
