"""A graph built for the CPU. For profiles it can also launch its kernels one at a time."""

from __future__ import annotations

import types
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from firstlight.backends import Executable, KernelHook, KernelInfo
from firstlight.backends.cpu.jit import KernelSpec
from firstlight.backends.cpu.launcher import split_table
from firstlight.backends.cpu.tensor_guard import native_guard
from firstlight.ir.loops import Kernel
from firstlight.program.tensor_guards import TensorCheck
from firstlight.schedule.blocks import Block

_MAX_NAMED_OPS = 5
_DATA_MOVES = frozenset({"load", "store", "const", "index"})


@dataclass(frozen=True)
class CpuExecutable(Executable):
    run: Callable[..., Sequence[torch.Tensor]]
    source: str
    arena_bytes: int
    specs: dict[int, KernelSpec]  # by address, in the order of the kernels' numbers
    blocks: Collection[Block]  # kept alive so that other graphs can share their lowering
    kernels: int = 0
    launches: int = 0
    library_calls: int = 0

    def __call__(self, *inputs: Any) -> Sequence[torch.Tensor]:
        return self.run(*inputs)

    def bulk_guard(self, check: TensorCheck, examples: Sequence[Any]) -> Callable[[Any], bool]:
        native = native_guard(check, examples) if self.kernels else None
        return native or check.__call__

    def list_kernels(self) -> list[KernelInfo]:
        return [
            KernelInfo(f"{spec.kind}{number}{summary(spec)}", address, loop_nest(spec))
            for number, (address, spec) in enumerate(self.specs.items())
        ]

    def run_with_hook(self, inputs: Sequence[Any], hook: KernelHook) -> Sequence[torch.Tensor]:
        kernels = {kernel.key: kernel for kernel in self.list_kernels()}
        return self.run_launches(inputs, lambda address, _: hook(kernels[address]))

    def run_launches(
        self, inputs: Sequence[Any], hook: Callable[[int, list[int]], AbstractContextManager[Any]]
    ) -> Sequence[torch.Tensor]:
        """``hook`` takes each kernel's address, and its work items followed by its arguments."""
        namespace = self.run.__globals__

        def launch(table: bytes, bases: bytes) -> int:
            for number, (step, function, words) in enumerate(split_table(table, bases), 1):
                items, threads, *arguments = words
                if not function:
                    if namespace["launch"](step, bases):
                        return number
                elif items and threads:
                    with hook(function, [items, *arguments]):
                        namespace["launch"](step, bases)
            return 0

        return types.FunctionType(self.run.__code__, namespace | {"launch": launch})(*inputs)


def loop_nest(spec: KernelSpec) -> Kernel | None:
    return getattr(spec.options, "kernel", None)


def summary(spec: KernelSpec) -> str:
    """The first few ops of a loop kernel, for its name."""
    kernel = loop_nest(spec)
    if kernel is None:
        return ""
    ops = list(dict.fromkeys(s.op for s in kernel.body if s.op not in _DATA_MOVES)) or ["copy"]
    return f"[{','.join(ops[:_MAX_NAMED_OPS])}{',...' if len(ops) > _MAX_NAMED_OPS else ''}]"
