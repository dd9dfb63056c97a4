"""Decides which sizes of the old tensors are symbols."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field

import torch

from firstlight import _torch
from firstlight.interpreter.state.ledger import Slot, path_of
from firstlight.ir.types import TensorType


@dataclass
class SizeHistory:
    """The layouts that the earlier captures of one region found."""

    data_sizes_vary: bool = False  # an op has given another size than it did at capture
    _captures: list[list[tuple[Slot, TensorType]]] = field(default_factory=list)
    # Naming a tensor costs more than comparing it, so this is filled only once a layout differs.
    _by_path: dict[Hashable, set[TensorType]] = field(default_factory=dict)
    _named: int = 0  # captures

    def begin(self) -> None:
        self._captures.append([])

    def changes(self, slot: Slot, type: TensorType) -> tuple[set[int], set[int]]:
        """Note a tensor. Returns the dimensions whose sizes, and whose strides, have differed."""
        *earlier, current = self._captures
        place = len(current)
        current.append((slot, type))
        if all(place < len(found) and found[place][1] is type for found in earlier):
            return set(), set()
        for found in earlier[self._named :]:
            for other_slot, other in found:
                self._by_path.setdefault(path_of(other_slot), set()).add(other)
        self._named = len(earlier)
        others = [
            t for t in self._by_path.get(path_of(slot), ()) if len(t.shape) == len(type.shape)
        ]
        dims = range(len(type.shape))
        return (
            {d for d in dims for other in others if other.shape[d] != type.shape[d]},
            {d for d in dims for other in others if other.strides[d] != type.strides[d]},
        )


def marked_dims(tensor: torch.Tensor) -> tuple[set[int], set[int]]:
    """The dimensions that the user has marked as dynamic, and as static."""
    marks = vars(tensor)
    if not marks:
        return set(), set()
    dynamic = {dim for name in _torch.DYNAMIC_MARKS for dim in marks.get(name, ())}
    return dynamic, set(marks.get(_torch.STATIC_MARK, ()))
