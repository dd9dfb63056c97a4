"""Memory for intermediate results, leased for one run and shared between all executables."""

from __future__ import annotations

import weakref
from collections.abc import Callable

import torch

from firstlight.backends import idle_memory
from firstlight.ir.types import TensorType

Allocate = Callable[..., torch.Tensor]  # takes a shape, strides and a dtype


class Arena:
    __slots__ = ("__weakref__", "_allocate", "_bytes", "_wholes", "address", "size")

    def __init__(self, size: int, allocate: Allocate) -> None:
        self.size = size = -(-size // 64) * 64  # a multiple of every element size
        self._allocate = allocate
        # Runs inside and outside inference mode share it, so it must be an ordinary tensor.
        with torch.inference_mode(False):
            self._bytes = allocate((size,), (1,), torch.uint8)
        self.address: int = self._bytes.data_ptr()
        self._wholes: dict[torch.dtype, torch.Tensor] = {}

    def tensor(self, start: int, type: TensorType) -> torch.Tensor:
        """A tensor in the buffer that begins ``start`` bytes into the arena."""
        offset = start // type.dtype.itemsize + type.offset
        with torch.inference_mode(False):
            empty = self._allocate((0,), (1,), type.dtype)
            return empty.set_(self._bytes.untyped_storage(), offset, type.shape, type.strides)

    def whole(self, dtype: torch.dtype) -> torch.Tensor:
        """The arena as one flat tensor, from which each run cuts those of symbolic size."""
        if dtype not in self._wholes:
            self._wholes[dtype] = self.tensor(0, TensorType(dtype, (self.size // dtype.itemsize,)))
        return self._wholes[dtype]


class ArenaPool:
    """Keeps the idle arenas. It needs no lock, as a list's ``pop`` and ``append`` are atomic."""

    def __init__(self, allocate: Allocate) -> None:
        self.allocate = allocate
        self._idle: list[Arena] = []
        self.give_back, self.clear = self._idle.append, self._idle.clear
        idle_memory.add(self)

    def lease(self, size: int) -> Arena:
        try:
            arena = self._idle.pop()
        except IndexError:
            return Arena(size, self.allocate)
        if arena.size >= size:
            return arena
        # Sizes that creep up from call to call would otherwise fault in a new arena each time.
        size = max(size, arena.size + arena.size // 4)
        del arena
        return Arena(size, self.allocate)


_pools: weakref.WeakValueDictionary[Allocate, ArenaPool] = weakref.WeakValueDictionary()


def shared_pool(allocate: Allocate) -> ArenaPool:
    """The pool for one allocator. Its memory is freed with the last executable that uses it."""
    return _pools.setdefault(allocate, ArenaPool(allocate))
