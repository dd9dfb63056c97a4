"""A drop-in compiler for PyTorch that compiles in about a second and needs no C++ compiler."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from firstlight.backends.cpu import forks as _forks  # noqa: F401  (a fork may come before any build)
from firstlight.diagnostics import CaptureError, FallbackWarning

if TYPE_CHECKING:
    from firstlight.api import compile, disable, explain, install, reset, stats, uninstall, wait

__all__ = [
    "CaptureError",
    "FallbackWarning",
    "compile",
    "disable",
    "explain",
    "install",
    "reset",
    "stats",
    "uninstall",
    "wait",
]


def __getattr__(name: str) -> Any:
    """Torch is imported when the first function is asked for."""
    if name not in __all__:
        raise AttributeError(f"module 'firstlight' has no attribute {name!r}")
    from firstlight import api

    value = globals()[name] = getattr(api, name)
    return value


def __dir__() -> list[str]:
    return list(__all__)
