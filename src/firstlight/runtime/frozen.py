"""Keeps what was computed from frozen weights, for as long as those very weights are unchanged."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from firstlight import _torch


class _Prepared(NamedTuple):
    weights: list[weakref.ref[torch.Tensor]]
    marks: list[int]
    results: Sequence[torch.Tensor]


def _marks(weights: Sequence[torch.Tensor]) -> list[int]:
    """They change with every write, but for one through ``.data`` or to an inference tensor."""
    return [*_torch.versions_of(list(weights)), *map(torch.Tensor.data_ptr, weights)]


class Preparations:
    """Equal layers may share a program, so there is one for each set of weights that is alive."""

    def __init__(self, prepare: Callable[..., Sequence[torch.Tensor]]) -> None:
        self._prepare = prepare
        self._kept: dict[tuple[int, ...], _Prepared] = {}

    def __call__(self, *weights: torch.Tensor) -> Sequence[torch.Tensor]:
        key, marks = tuple(map(id, weights)), _marks(weights)
        kept = self._kept.get(key)
        if kept is not None and kept.marks == marks:
            return kept.results
        del kept
        self._kept.pop(key, None)
        owner = weakref.ref(self)

        def forget(_: object) -> None:
            if (alive := owner()) is not None:
                alive._kept.pop(key, None)

        with torch.inference_mode(False), torch.no_grad():
            results = self._prepare(*weights)
        self._kept[key] = _Prepared([weakref.ref(x, forget) for x in weights], marks, results)
        return results
