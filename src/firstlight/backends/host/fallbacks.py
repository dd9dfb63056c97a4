"""Second programs for a graph, which take the calls that the first cannot serve."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from firstlight.backends import Stages, run_stages
from firstlight.diagnostics import CheckFailedError
from firstlight.runtime import build

Program = Callable[..., Sequence[torch.Tensor]]


class NotFiniteError(CheckFailedError):
    """An op multiplied its padding by an infinity or a NaN, which eager may not do."""


class Detour:
    """A program that is built when a call first needs it."""

    def __init__(self, stages: Callable[[], Stages[Program]]) -> None:
        self._stages = stages
        self._program: Program | None = None

    def __call__(self, *inputs: Any) -> Sequence[torch.Tensor]:
        if self._program is None:
            self._program = build.exclusively(lambda: run_stages(self._stages()))
        return self._program(*inputs)


class LastingDetour(Detour):
    """For a graph that draws random numbers, and so cannot start again within a call.

    The call that needs it fails, and it takes all the later ones from their start.
    """

    is_taken = False

    def take(self, *_: Any) -> Sequence[torch.Tensor]:
        self.is_taken = True
        raise CheckFailedError("an operand of a convolution or of attention is not finite")
