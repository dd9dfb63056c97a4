"""Loads and stores of vectors, for each way in which their lanes can lie in memory."""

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
        """``shifts`` moves each lane by a number of elements of its own."""
        v, stride, lanes = self._vectors, self._stride, self._vectors.lanes
        if shifts is not None or stride not in (-1, 0, 1, 2):
            value = v.masked("gather", self._stored, self._pointers(shifts), v.constant(BOOL, 1))
        elif stride == 0:
            value = v.splat(self._element, self._load(self._element, 0))
        elif stride == 1:
            value = self._load(self._type, 0)
        elif stride == -1:
            value = self._reversed(self._load(self._type, 1 - lanes))
        else:
            # The second vector starts one early, so that it ends on the last element needed.
            low, high = self._load(self._type, 0), self._load(self._type, lanes - 1)
            picks = [2 * lane + (2 * lane >= lanes) for lane in range(lanes)]
            value = v.shuffle(self._type, low, high, picks)
        return v.cast(value, self._stored, self._dtype)

    def load_square(self) -> list[str]:
        """What ``load`` gives here and at the next elements, as many times as there are lanes."""
        v = self._vectors
        columns = [self._load(self._type, self._stride * lane) for lane in range(v.lanes)]
        return v.transposed(self._dtype, columns)

    def store(self, value: str, mask: str | None = None) -> None:
        v, stride = self._vectors, self._stride
        value = v.cast(value, self._dtype, self._stored)
        if stride == 0:
            first = self._function.value(f"extractelement {self._type} {value}, i64 0")
            self._store(self._element, first, self._address)
        elif stride != 1:
            v.masked(
                "scatter", self._stored, self._pointers(None), mask or v.constant(BOOL, 1), value
            )
        elif mask is None:
            self._store(self._type, value, self._address)
        else:
            v.masked("store", self._stored, ("ptr", self._address), mask, value)

    def store_where(self, value: str, condition: str) -> None:
        """The memory of the other lanes is not touched."""
        if self._stride != 0:
            self.store(value, condition)
            return
        first = f"extractelement {self._vectors.types[BOOL]} {condition}, i64 0"
        with self._function.when(self._function.value(first)):
            self.store(value)

    def store_interleaved(self, values: Sequence[str]) -> None:
        """Store each value one element after the one before, as ``stack`` along the last axis does.

        The vectors wait in scratch memory, and a loop transposes them a block at a time.
        """
        v, function, type = self._vectors, self._function, self._type
        count = len(values)
        tile = function.scratch_pointer(count * v.lanes * self._stored.itemsize)
        for row, value in enumerate(values):
            value = v.cast(value, self._dtype, self._stored)
            self._store(type, value, function.element(type, tile, row))
        size = min(v.lanes, 16, 1 << (count.bit_length() - 1))
        with function.loop(0, -(-count // size)) as loop:
            first = function.least(function.integer("mul", loop.position, size), count - size)
            block = function.element(type, tile, first)
            rows = [
                function.value(f"load {type}, ptr {function.element(type, block, row)}, align 1")
                for row in range(size)
            ]
            columns = self._transposed(rows)
            corner = function.element(self._element, self._address, first)
            for lane in range(v.lanes):
                vector, start = divmod(lane * size, v.lanes)
                part = v.shuffle(type, columns[vector], "poison", range(start, start + size))
                address = function.element(self._element, corner, self._stride * lane)
                self._store(f"<{size} x {self._element}>", part, address)

    def _transposed(self, rows: list[str]) -> list[str]:
        """The same elements with all first lanes first, by one perfect shuffle for each bit."""
        lanes, half = self._vectors.lanes, len(rows) // 2
        zipped = [lane // 2 + lanes * (lane % 2) for lane in range(2 * lanes)]
        for _ in range(len(rows).bit_length() - 1):
            rows = [
                self._vectors.shuffle(self._type, rows[row], rows[row + half], picks)
                for row in range(half)
                for picks in (zipped[:lanes], zipped[lanes:])
            ]
        return rows

    def _load(self, type: str, offset: int | Integer) -> str:
        address = self._function.element(self._element, self._address, offset)
        return self._function.value(f"load {type}, ptr {address}, align 1")

    def _store(self, type: str, value: str, address: str) -> None:
        self._function.do(f"store {type} {value}, ptr {address}, align 1")

    def _reversed(self, value: str) -> str:
        return self._vectors.shuffle(
            self._type, value, "poison", reversed(range(self._vectors.lanes))
        )

    def _pointers(self, shifts: str | None) -> tuple[str, str]:
        v = self._vectors
        offsets = v.multiples(self._stride)
        if shifts is not None:
            offsets = v.apply("add", I64, offsets, shifts)
        indexing = f"{self._element}, ptr {self._address}, {v.types[I64]} {offsets}"
        return f"<{v.lanes} x ptr>", self._function.value(f"getelementptr {indexing}")
