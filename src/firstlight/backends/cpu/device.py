"""How a host function runs CPU kernels: a constant table of steps, and the bases of each run."""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch

from firstlight import _torch
from firstlight.backends.cpu import jit
from firstlight.backends.cpu.addresses import address_appender
from firstlight.backends.cpu.capabilities import CAPABILITIES
from firstlight.backends.cpu.launcher import TableEntry, table_of
from firstlight.backends.host.writer import DeviceStep, HostStep, HostWriter, KernelId
from firstlight.ir.expressions import Buffer
from firstlight.ir.sizes import Sym
from firstlight.schedule.steps import Launch, Pointer

_MANY_TENSORS = 500  # in one table; for fewer, a native loop over them would not repay its build


class CpuDevice:
    capabilities = CAPABILITIES

    def __init__(self, kernels: Sequence[jit.LoadedKernel]) -> None:
        self.allocate = _torch.empty_strided_cpu
        self._kernels = kernels

    def address(self, kernel: KernelId) -> int:
        return self._kernels[kernel.number].address

    def workspace_size(self, host: HostWriter, steps: Sequence[HostStep]) -> str | None:
        if not (size := self._bytes_per_thread(steps)):
            return None
        host.code.add(f"threads = {host.code.bind(torch.get_num_threads, 'thread_count')}()")
        return f"threads * {size}"

    def launch(self, host: HostWriter, steps: Sequence[DeviceStep]) -> tuple[str, list[Buffer]]:
        workspace_bytes = self._bytes_per_thread(steps)
        bases = _Bases(host, workspace_bytes > 0, {x for step in steps for x in step.writes})
        rows = []
        for step in steps:
            if isinstance(step, Launch):
                function, words = self.address(step.code), (step.items, step.threads, *step.args)
            else:
                function, words = 0, (1, 1, Pointer(step.flag, 0))
            pairs: list[int] = []
            for word in words:
                word = self.address(word) if type(word) is KernelId else word
                pairs += (0, word) if type(word) is int else bases.pair(word)
            rows.append((function, pairs))
        count = len(bases.numbers) + len(bases.tensors)
        for _, pairs in rows:
            pairs[::2] = [base % count for base in pairs[::2]]
        table = host.code.bind(
            table_of([TableEntry(*row) for row in rows], workspace_bytes), "table"
        )
        # The function holds the kernels so that they stay loaded.
        host.code.objects.update(launch=jit.launcher(), kernels=self._kernels)
        return f"launch({table}, {bases.packed()})", list(bases.tensors)

    def _bytes_per_thread(self, steps: Sequence[HostStep]) -> int:
        used = {step.code for step in steps if isinstance(step, Launch)}
        return max((self._kernels[kernel.number].workspace_bytes for kernel in used), default=0)


class _Bases:
    """The values that change between runs of one table: numbers, and then tensors' addresses."""

    def __init__(self, host: HostWriter, has_workspaces: bool, written: set[Buffer]) -> None:
        first = ("0", "workspaces", "threads") if has_workspaces else ("0",)
        self.numbers = {expression: i for i, expression in enumerate(first)}
        self.tensors: dict[Buffer, int] = {}
        self._host, self._written = host, written

    def pair(self, word: Any) -> tuple[int, int]:
        """Express a kernel's argument as the index of a base and a constant offset."""
        host = self._host
        if type(word) is not Pointer:
            return self._number(host.number(word)), 0
        buffer, offset = word
        shift = ""
        if isinstance(offset, Sym):
            shift, offset = f" + {host.number(offset)}", 0
        if place := host.place_in_arena(buffer):
            return self._number(place[0] + shift), place[1] + offset
        # Tensors get negative indices, because the count of numbers is not known yet.
        base = self.tensors.setdefault(buffer, ~len(self.tensors))
        if shift:
            address = host.code.bind(self._address_getter(buffer), "address")
            base = self._number(f"{address}({host.tensor(buffer)}){shift}")
        return base, offset

    def packed(self) -> str:
        """An expression for all the bases as bytes."""
        code, numbers = self._host.code, ", ".join(self.numbers)

        def pack(count: int) -> str:
            code.objects.setdefault(f"pack{count}", struct.Struct(f"{count}q").pack)
            return f"pack{count}"

        if not self.tensors:
            return f"{pack(len(self.numbers))}({numbers})"
        tensors = f"({', '.join(map(self._host.tensor, reversed(self.tensors)))},)"
        if len(self.tensors) >= _MANY_TENSORS and (append := address_appender()):
            return f"{code.bind(append, 'append')}({pack(len(self.numbers))}({numbers}), {tensors})"
        getters = tuple(map(self._address_getter, reversed(self.tensors)))
        # One `map` is faster than hundreds of call sites that each run once.
        if len(set(getters)) == 1:
            function = code.bind(getters[0], "address")
        else:
            function = f"{code.bind(operator.call, 'call')}, {code.bind(getters, 'addresses')}"
        return f"{pack(len(self.numbers) + len(getters))}({numbers}, *map({function}, {tensors}))"

    def _number(self, expression: str) -> int:
        return self.numbers.setdefault(expression, len(self.numbers))

    def _address_getter(self, buffer: Buffer) -> Callable[[torch.Tensor], int]:
        """Reads avoid ``data_ptr``, which copies a lazy clone and invalidates a frozen weight."""
        may_write = buffer.origin != "planned" and buffer in self._written
        return torch.Tensor.data_ptr if may_write else _torch.address_for_reading
