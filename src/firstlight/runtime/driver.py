"""Builds a graph into a program: native kernels and library calls under one generated function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from firstlight.codegen import jit
from firstlight.codegen.target import Target
from firstlight.codegen.tiling import Tiled, Tiling, tile
from firstlight.diagnostics import Phases, log
from firstlight.ir.graph import Graph
from firstlight.ir.loops import Kernel, format_kernel
from firstlight.runtime.driver_text import DriverWriter, NativeStep
from firstlight.runtime.library import lower_call
from firstlight.schedule.fuse import fuse
from firstlight.schedule.lower import lower
from firstlight.schedule.memory import plan_memory
from firstlight.schedule.steps import Call, Launch, Step


@dataclass(frozen=True)
class Program:
    """Calls a functional graph. Grad mode and autocast must be off."""

    run: Callable[..., Sequence[torch.Tensor]]
    source: str
    kernels: int  # distinct generated kernels
    launches: int  # of generated kernels, in one run
    library_calls: int
    arena_bytes: int

    def __call__(self, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        return self.run(*inputs)


def build_program(graph: Graph, phases: Phases, target: Target | None = None) -> Program:
    """``target`` is the host unless given; the host must be able to run it."""
    with phases.timing("lower"):
        plan = lower(graph, lower_call)
    with phases.timing("fuse"):
        steps = fuse(plan)
    with phases.timing("plan memory"):
        memory = plan_memory(steps)
    linked, kernels = _link(steps, phases, target)
    with phases.timing("driver"):
        writer = DriverWriter(plan, memory)
        source = writer.write(linked)
        log("driver", lambda: source)
        exec(compile(source, "<firstlight driver>", "exec"), writer.namespace)
    launches = sum(isinstance(step, Launch) and isinstance(step.code, Kernel) for step in steps)
    calls = sum(isinstance(step, Call) or step.code == "gemm" for step in steps)
    # Taken out of its own globals, the function is in no cycle and goes with the program.
    return Program(writer.namespace.pop("run"), source, kernels, launches, calls, memory.size)


def _link(
    steps: Sequence[Step], phases: Phases, target: Target | None
) -> tuple[list[Call | NativeStep], int]:
    """Give each launch its code. Also returns the number of distinct kernels."""
    if not any(isinstance(step, Launch) for step in steps):
        return [step for step in steps if isinstance(step, Call)], 0
    with phases.timing("llvm"):
        routines = jit.routines()
    target = target or jit.host_target()

    numbers: dict[Tiling, int] = {}
    tiled: dict[Kernel, tuple[Tiled, int]] = {}
    with phases.timing("emit"):
        for step in steps:
            if (
                isinstance(step, Launch)
                and isinstance(step.code, Kernel)
                and step.code not in tiled
            ):
                choice = tile(step.code, target)
                tiled[step.code] = choice, numbers.setdefault(choice.tiling, len(numbers))
    log(
        "loops", lambda: "\n".join(f"kernel{n}:\n{format_kernel(k)}" for k, (_, n) in tiled.items())
    )
    codes = jit.build_kernels(list(numbers), target, phases)

    linked: list[Call | NativeStep] = []
    for step in steps:
        if isinstance(step, Call):
            linked.append(step)
        elif isinstance(step.code, Kernel):
            choice, number = tiled[step.code]
            args = [choice.first_extent, *step.args]
            launch = Launch(f"kernel{number}", args, step.writes, choice.items, choice.grain)
            linked.append(NativeStep(launch, codes[number]))
        else:
            linked.append(NativeStep(step, routines.codes.get(step.code)))
    return linked, len(codes)
