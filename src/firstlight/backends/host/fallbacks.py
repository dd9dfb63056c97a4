"""Other builds of a graph, which take over the calls that the first build cannot serve."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from firstlight.backends import Executable
from firstlight.diagnostics import CheckFailedError
from firstlight.ir.types import Size


class NotFiniteError(CheckFailedError):
    """A kernel multiplied its zero padding by an infinity or a NaN, where eager may skip it."""


class Fallback:
    """An executable that is built when a call first needs it."""

    def __init__(self, build: Callable[[], Executable]) -> None:
        self._build = build
        self._executable: Executable | None = None

    def __call__(self, *inputs: Any) -> Sequence[torch.Tensor]:
        if self._executable is None:
            self._executable = self._build()
        return self._executable(*inputs)


class StickyFallback(Fallback):
    """A graph with random ops cannot restart, so this fails one call and takes all later ones."""

    is_taken = False

    def take(self, *_: Any) -> Sequence[torch.Tensor]:
        self.is_taken = True
        raise CheckFailedError("an operand of a convolution or of attention is not finite")


class Fallbacks(NamedTuple):
    too_large: Sequence[tuple[Sequence[Size], Fallback]] = ()  # taken if a size is negative
    not_finite: Fallback | None = None  # taken on a NotFiniteError
    unfrozen: Fallback | None = None  # taken if the first step raises UnfrozenError
