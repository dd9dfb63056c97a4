"""The CPU that code is generated for, and the C functions that torch's libraries export."""

from __future__ import annotations

import ctypes
import functools
import os
from typing import NamedTuple

import torch


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    favours_blas: bool  # whether BLAS is likely to beat our GEMM kernels

    @property
    def lanes(self) -> int:
        """The float32 elements in one register."""
        return self.vector_bytes // 4

    @property
    def registers(self) -> int:
        return 16 if self.triple.startswith("x86_64") and self.vector_bytes < 64 else 32

    @property
    def multiplies_halves(self) -> bool:
        """Whether the CPU may have instructions for matmuls in half precision."""
        return not self.triple.startswith("x86_64") or "+avx512bf16" in self.features

    @property
    def sleef_suffix(self) -> str | None:
        """SLEEF's name for this instruction set, if the ABI passes its vectors in registers."""
        if "windows" in self.triple:
            return None
        if self.triple.startswith("x86_64"):
            return {64: "avx512f", 32: "avx2"}.get(self.vector_bytes)
        return "advsimd" if self.triple.startswith(("aarch64", "arm64")) else None


@functools.cache
def _libraries() -> list[ctypes.CDLL]:
    folder = os.path.join(os.path.dirname(torch.__file__), "lib")
    names = ("libtorch_cpu.so", "libtorch_cpu.dylib", "torch_cpu.dll")
    paths = [os.path.join(folder, name) for name in names]
    return [ctypes.CDLL(path) for path in paths if os.path.exists(path)]


@functools.cache
def torch_symbol(name: str) -> int | None:
    """The address of a C function in torch, if this build has it."""
    for library in _libraries():
        function = getattr(library, name, None)
        if function is not None:
            return ctypes.cast(function, ctypes.c_void_p).value
    return None
