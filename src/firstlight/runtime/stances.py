"""What ``torch.compiler.set_stance`` asks of compiled callables."""

from __future__ import annotations

from collections.abc import Callable

from torch.compiler import is_dynamo_compiling

from firstlight import _torch


def must_stand_aside() -> bool:
    """Whether to call the original at once. Dynamo, too, must trace the original and not us."""
    return is_dynamo_compiling() or _torch.stance() == "force_eager"


def may_capture(name: str, cause: Callable[[], str | None]) -> bool:
    """Asked when no capture serves a call. As in torch, a first compile counts as a recompile."""
    stance = _torch.stance()
    if stance == "fail_on_recompile":
        raise RuntimeError(
            f"{name} needs a recompile under the stance 'fail_on_recompile': "
            f"{cause() or 'this is its first call'}"
        )
    return stance != "eager_on_recompile"
