"""What ``torch.compiler.set_stance`` and torch's tracers ask of compiled callables."""

from __future__ import annotations

import threading
from collections.abc import Callable

from torch.compiler import is_dynamo_compiling, is_exporting

from firstlight import _torch


class _Thread(threading.local):
    may_capture: Callable[[], bool] | None = None  # a limit that a caller has set for its call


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
