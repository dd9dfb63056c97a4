"""Vector loads and stores for any stride: contiguous, broadcast, reversed or scattered."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from firstlight.backends.cpu.llvm.builder import Integer
from firstlight.backends.cpu.llvm.vectors import BOOL, ELEMENT_TYPES, I64, Vectors


def stored_type(dtype: torch.dtype) -> torch.dtype:
    return torch.uint8 if dtype is BOOL else dtype


class Access:
    """The lanes are ``stride`` elements apart, and the first is at ``address``."""

    def __init__(
        self, vectors: Vectors, dtype: torch.dtype, address: str, stride: int | Integer
    ) -> None:
        self._vectors = vectors
        self._function = vectors.function
        self._dtype = dtype
        self._stored = stored_type(dtype)
        self._element = ELEMENT_TYPES[self._stored]
        self._type = vectors.types[self._stored]
        self._address = address
        self._stride = stride if vectors.lanes > 1 else 1

    def load(self, shifts: str | None = None) -> str:
        """``shifts`` is a vector of further offsets, in elements, one for each lane."""
        v, stride, lanes = self._vectors, self._stride, self._vectors.lanes
        if shifts is not None or stride not in (-1, 0, 1, 2):
            value = v.masked("gather", self._stored, self._pointers(shifts), v.constant(BOOL, 1))
        elif stride == 0:
            value = v.splat(self._element, self._load(self._element, 0))
        elif stride == 1:
            value = self._load(self._type, 0)
        elif stride == -1:
            backwards = self._load(self._type, 1 - lanes)
            value = v.shuffle(self._type, backwards, "poison", reversed(range(lanes)))
        else:
            # The second vector starts one element early, so that it reads nothing past the end.
            low, high = self._load(self._type, 0), self._load(self._type, lanes - 1)
            indices = [2 * lane + (2 * lane >= lanes) for lane in range(lanes)]
            value = v.shuffle(self._type, low, high, indices)
        return v.cast(value, self._stored, self._dtype)

    def load_transposed(self) -> list[str]:
        """Return what ``load`` gives at ``lanes`` consecutive addresses, without a gather."""
        v = self._vectors
        columns = [self._load(self._type, self._stride * lane) for lane in range(v.lanes)]
        return v.transposed(self._dtype, columns)

    def store(self, value: str, mask: str | None = None) -> None:
        v, stride = self._vectors, self._stride
        value = v.cast(value, self._dtype, self._stored)
        if stride == 0:
            self._function.store(self._element, v.extract(self._stored, value), self._address)
        elif stride != 1:
            mask = mask or v.constant(BOOL, 1)
            v.masked("scatter", self._stored, self._pointers(None), mask, value)
        elif mask is None:
            self._function.store(self._type, value, self._address)
        else:
            v.masked("store", self._stored, ("ptr", self._address), mask, value)

    def store_where(self, value: str, condition: str) -> None:
        """Store the lanes for which the condition holds, and leave other memory untouched."""
        if self._stride != 0:
            self.store(value, condition)
            return
        with self._function.if_then(self._vectors.extract(BOOL, condition)):
            self.store(value)

    def store_interleaved(self, values: Sequence[str]) -> None:
        """Store value i at an offset of i elements, as ``stack`` along the last axis does.

        The vectors are staged in scratch memory, and a loop transposes one block at a time.
        """
        v, function, type = self._vectors, self._function, self._type
        count = len(values)
        staged = function.scratch_pointer(count * v.lanes * self._stored.itemsize)
        for row, value in enumerate(values):
            value = v.cast(value, self._dtype, self._stored)
            function.store(type, value, function.gep(type, staged, row))
        size = min(v.lanes, 16, 1 << (count.bit_length() - 1))
        with function.loop(0, -(-count // size)) as loop:
            first = function.smin(loop.index * size, count - size)
            block = function.gep(type, staged, first)
            rows = [function.load(type, function.gep(type, block, row)) for row in range(size)]
            columns = self._transposed(rows)
            corner = function.gep(self._element, self._address, first)
            for lane in range(v.lanes):
                vector, start = divmod(lane * size, v.lanes)
                part = v.shuffle(type, columns[vector], "poison", range(start, start + size))
                address = function.gep(self._element, corner, self._stride * lane)
                function.store(f"<{size} x {self._element}>", part, address)

    def _transposed(self, rows: list[str]) -> list[str]:
        """Reorder the elements lane by lane, in log2(len(rows)) rounds of perfect shuffles."""
        lanes, half = self._vectors.lanes, len(rows) // 2
        zipped = [lane // 2 + lanes * (lane % 2) for lane in range(2 * lanes)]
        for _ in range(len(rows).bit_length() - 1):
            rows = [
                self._vectors.shuffle(self._type, rows[row], rows[row + half], indices)
                for row in range(half)
                for indices in (zipped[:lanes], zipped[lanes:])
            ]
        return rows

    def _load(self, type: str, offset: int | Integer) -> str:
        return self._function.load(type, self._function.gep(self._element, self._address, offset))

    def _pointers(self, shifts: str | None) -> tuple[str, str]:
        v = self._vectors
        offsets = v.step_vector(self._stride)
        if shifts is not None:
            offsets = v.apply("add", I64, offsets, shifts)
        indexing = f"{self._element}, ptr {self._address}, {v.types[I64]} {offsets}"
        return f"<{v.lanes} x ptr>", self._function.value(f"getelementptr {indexing}")
