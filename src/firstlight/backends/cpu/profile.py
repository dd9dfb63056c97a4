"""Runs a native program a kernel at a time, so that each can be timed or named to a profiler."""

from __future__ import annotations

import types
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from firstlight.backends.cpu.jit import Routine

_MAX_NAMED_OPS = 5
_DATA_MOVES = frozenset({"load", "store", "const", "index"})


def kernel_names(program: Any) -> dict[int, str]:
    """By address. The numbers are those in the logs. A program that is not native has none."""
    routines = getattr(program, "routines", {}).items()
    return {
        address: f"{routine.kind}{number}{summary(routine)}"
        for number, (address, routine) in enumerate(routines)
    }


def loop_nest(routine: Routine) -> Any:
    """The Kernel that a routine is made from, if any."""
    return getattr(routine.options, "kernel", None)


def summary(routine: Routine) -> str:
    """The first few ops of a loop nest."""
    kernel = loop_nest(routine)
    if kernel is None:
        return ""
    ops = list(dict.fromkeys(s.op for s in kernel.body if s.op not in _DATA_MOVES)) or ["copy"]
    return f"[{','.join(ops[:_MAX_NAMED_OPS])}{',...' if len(ops) > _MAX_NAMED_OPS else ''}]"


def profiler_range(name: str) -> AbstractContextManager[Any]:
    return torch.profiler.record_function(f"firstlight::{name}")


def run(
    program: Any,
    inputs: Sequence[Any],
    around: Callable[[str], AbstractContextManager[Any]],
) -> Sequence[torch.Tensor]:
    """Call the program, with each of its kernels inside ``around(name)``."""
    names = kernel_names(program)
    return run_launches(program, inputs, lambda address, _: around(names[address]))


def run_launches(
    program: Any,
    inputs: Sequence[Any],
    around: Callable[[int, list[int]], AbstractContextManager[Any]],
) -> Sequence[torch.Tensor]:
    """The same, where ``around`` takes a routine's address, and its items and then arguments."""
    if not getattr(program, "routines", None):
        return program(*inputs)
    from firstlight.backends.cpu.launcher import entries_of, table_of, words_of, workspace_bytes_of

    namespace = program.run.__globals__
    launch_all = namespace["launch"]

    def launch(table: bytes, bases: bytes) -> int:
        for number, entry in enumerate(entries_of(table), 1):
            step = table_of([entry], workspace_bytes_of(table))
            items, threads, *arguments = words_of(entry, bases)
            if not entry.function:
                if launch_all(step, bases):
                    return number
            elif items and threads:
                with around(entry.function, [items, *arguments]):
                    launch_all(step, bases)
        return 0

    return types.FunctionType(program.run.__code__, namespace | {"launch": launch})(*inputs)
