"""Selects the kernel, and its arguments, for each loop nest and each matmul."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from firstlight.backends.cpu.gemm.select import launch_gemm, launch_packing, placed
from firstlight.backends.cpu.jit import KernelSpec
from firstlight.backends.cpu.loops.nest import write_kernel
from firstlight.backends.cpu.loops.vectorize import Version, vectorize
from firstlight.backends.cpu.target import Target
from firstlight.backends.host.writer import HostStep, KernelId
from firstlight.ir.loops import Kernel, format_kernel
from firstlight.ir.sizes import smallest
from firstlight.schedule.steps import Deferred, Gemm, Launch, LoopNest, Pack, Step


class KernelSelector:
    """Numbers the kernels of one executable. It selects once for all steps that are equal."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._ids: dict[KernelSpec, KernelId] = {}
        self._versions: dict[Kernel, list[Launch[KernelId]]] = {}  # without their pointers
        self._matmuls: dict[Hashable, list[Launch[KernelId]]] = {}

    @property
    def specs(self) -> list[KernelSpec]:
        return list(self._ids)

    def select(self, fused: Iterable[Step]) -> list[HostStep]:
        steps: list[HostStep] = []
        for step in fused:
            if isinstance(step, LoopNest):
                for version in self._versions_of(step.kernel):
                    args, work = [*version.args, *step.args], (version.items, version.threads)
                    steps.append(Launch(version.code, args, step.writes, *work))
            elif isinstance(step, Gemm):
                if (signature := step.signature) not in self._matmuls:
                    launches = launch_gemm(step, self._target)
                    self._matmuls[signature] = list(map(self._numbered, launches))
                steps += [placed(launch, step) for launch in self._matmuls[signature]]
            elif isinstance(step, Pack):
                steps.append(self._numbered(launch_packing(step)))
            else:
                steps.append(step)
        return steps

    def describe(self) -> str:
        return "\n".join(
            f"{', '.join(str(launch.code) for launch in versions)}:\n{format_kernel(kernel)}"
            for kernel, versions in self._versions.items()
        )

    def _versions_of(self, kernel: Kernel) -> list[Launch[KernelId]]:
        versions = self._versions.get(kernel)
        if versions is None:
            versions = list(map(self._numbered, _launches(vectorize(kernel, self._target))))
            self._versions[kernel] = versions
        return versions

    def _numbered(self, launch: Launch[Any]) -> Launch[KernelId]:
        code, *args = map(self._with_ids, (launch.code, *launch.args))
        return dataclasses.replace(launch, code=code, args=args)

    def _with_ids(self, word: Any) -> Any:
        if isinstance(word, KernelSpec):
            return self._ids.setdefault(word, KernelId(len(self._ids), word.kind))
        if isinstance(word, Deferred):
            return Deferred(word.function, tuple(map(self._with_ids, word.args)), word.index)
        return word


def _launches(versions: Sequence[Version]) -> list[Launch[KernelSpec]]:
    """Launch every version of a kernel. In each run, all but one get no threads and are skipped."""
    threads: list[Any] = [version.threads for version in versions]
    if len(versions) > 1:
        slack = [functools.reduce(smallest, version.needs or [0]) for version in versions]
        threads = [Deferred(_first_valid, (*threads, *slack), i) for i in range(len(versions))]
    return [
        Launch(KernelSpec(write_kernel, version.plan), version.numbers, (), version.items, count)
        for version, count in zip(versions, threads, strict=True)
    ]


@functools.lru_cache(1024)
def _first_valid(*numbers: int) -> list[int]:
    """Takes each version's threads and then its slack, which is negative if it is not valid."""
    count, chosen = len(numbers) // 2, 0
    while numbers[count + chosen] < 0:
        chosen += 1
    threads = [0] * count
    threads[chosen] = numbers[chosen]
    return threads
