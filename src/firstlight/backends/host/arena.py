"""Memory for intermediate results, leased for one run and shared between all programs."""

from __future__ import annotations

import weakref

import torch

from firstlight import _torch
from firstlight.ir.types import TensorType


class Arena:
    __slots__ = ("__weakref__", "_bytes", "_wholes", "address", "size")

    def __init__(self, size: int) -> None:
        self.size = size = -(-size // 64) * 64  # whole elements of any type
        # Runs inside and outside inference mode share it, so it is an ordinary tensor.
        with torch.inference_mode(False):
            self._bytes = _torch.empty_strided_cpu((size,), (1,), torch.uint8)
        self.address: int = self._bytes.data_ptr()
        self._wholes: dict[torch.dtype, torch.Tensor] = {}

    def tensor(self, start: int, type: TensorType) -> torch.Tensor:
        """A tensor in the buffer that begins ``start`` bytes in."""
        offset = start // type.dtype.itemsize + type.offset
        with torch.inference_mode(False):
            empty = _torch.empty_strided_cpu((0,), (1,), type.dtype)
            return empty.set_(self._bytes.untyped_storage(), offset, type.shape, type.strides)

    def whole(self, dtype: torch.dtype) -> torch.Tensor:
        """All of it, for tensors whose places vary."""
        if dtype not in self._wholes:
            self._wholes[dtype] = self.tensor(0, TensorType(dtype, (self.size // dtype.itemsize,)))
        return self._wholes[dtype]


class ArenaPool:
    """It needs no lock: a list's ``pop`` and ``append`` are atomic."""

    def __init__(self) -> None:
        self._idle: list[Arena] = []
        self.give_back = self._idle.append

    def lease(self, size: int) -> Arena:
        try:
            arena = self._idle.pop()
        except IndexError:
            return Arena(size)
        if arena.size >= size:
            return arena
        # Sizes that creep up from call to call would otherwise fault in a new arena each time.
        size = max(size, arena.size + arena.size // 4)
        del arena
        return Arena(size)


_pools: weakref.WeakValueDictionary[str, ArenaPool] = weakref.WeakValueDictionary()


def shared_pool() -> ArenaPool:
    """The one pool. Programs keep it, and its memory goes with the last of them."""
    return _pools.setdefault("cpu", ArenaPool())
