"""Builds a graph into a program: native kernels and library calls under one generated function."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from firstlight.codegen import jit
from firstlight.codegen.kernel import write_kernel
from firstlight.codegen.target import Target
from firstlight.codegen.tiling import Tiled, tile
from firstlight.diagnostics import Phases, log
from firstlight.ir.graph import Graph
from firstlight.ir.loops import Kernel, format_kernel
from firstlight.runtime.driver_text import DriverWriter, RoutineNumber
from firstlight.runtime.library import lower_call
from firstlight.runtime.products import launch_product, leaves_to_aten
from firstlight.runtime.stages import Stages, run_stages
from firstlight.schedule.fuse import fuse
from firstlight.schedule.lower import lower
from firstlight.schedule.memory import plan_memory
from firstlight.schedule.reroll import reroll
from firstlight.schedule.steps import Call, Launch, Multiply, Require, Step
from firstlight.schedule.templates import Template


@dataclass(frozen=True)
class Program:
    """Calls a functional graph. Grad mode and autocast must be off."""

    run: Callable[..., Sequence[torch.Tensor]]
    source: str
    kernels: int  # distinct generated kernels
    launches: int  # of generated kernels, in one run
    library_calls: int
    arena_bytes: int
    routines: dict[int, jit.Routine]  # by address, in the order of their numbers

    def __call__(self, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        return self.run(*inputs)


def build_program(graph: Graph, phases: Phases, target: Target | None = None) -> Program:
    """``target`` is the host unless given; the host must be able to run it."""
    return run_stages(program_stages(graph, phases, target))


def program_stages(graph: Graph, phases: Phases, target: Target | None = None) -> Stages[Program]:
    if not jit.has_started():
        yield functools.partial(jit.start, phases)
    cpu = target or jit.host_target()
    with phases.timing("re-roll"):
        graph = reroll(graph, _template)
    with phases.timing("lower"):
        plan = lower(graph, lower_call, lambda node: leaves_to_aten(node, cpu))
    with phases.timing("fuse"):
        fused = fuse(plan)
    with phases.timing("plan memory"):
        memory = plan_memory(fused)
    with phases.timing("emit"):
        steps, routines = _choose_routines(fused, cpu)
    codes = yield jit.prepare(routines, cpu, phases)
    with phases.timing("driver"):
        writer = DriverWriter(plan, memory, codes)
        source = writer.write(steps)
        log("driver", lambda: source)
        exec(compile(source, "<firstlight driver>", "exec"), writer.namespace)
    launches, calls = (sum(isinstance(step, kind) for step in steps) for kind in (Launch, Call))
    # Taken out of its own globals, the function is in no cycle and goes with the program.
    run = writer.namespace.pop("run")
    by_address = {code.address: routine for code, routine in zip(codes, routines, strict=True)}
    return Program(run, source, len(codes), launches, calls, memory.size, by_address)


def _template(graph: Graph) -> Template | None:
    plan = lower(graph, lower_call, lambda _: True)
    return Template.of(plan, fuse(plan))


def _choose_routines(
    fused: Sequence[Step], target: Target
) -> tuple[list[Call | Launch | Require], list[jit.Routine]]:
    """The distinct routines, and the steps with the number of a routine wherever one is needed."""
    numbers: dict[jit.Routine, RoutineNumber] = {}
    tiled: dict[Kernel, tuple[Tiled, RoutineNumber]] = {}

    def numbered(routine: jit.Routine) -> RoutineNumber:
        return numbers.setdefault(routine, RoutineNumber(len(numbers), routine.kind))

    steps: list[Call | Launch | Require] = []
    for step in fused:
        if isinstance(step, Multiply):
            step = launch_product(step, target)
            step.code = numbered(step.code)
            step.args = [numbered(x) if isinstance(x, jit.Routine) else x for x in step.args]
        elif isinstance(step, Launch):
            found = tiled.get(step.code)
            if found is None:
                choice = tile(step.code, target)
                found = tiled[step.code] = (
                    choice,
                    numbered(jit.Routine(write_kernel, choice.tiling)),
                )
            choice, number = found
            args = [*choice.numbers, *step.args]
            step = Launch(number, args, step.writes, choice.items, choice.grain)
        steps.append(step)
    log("loops", lambda: "\n".join(f"{n}:\n{format_kernel(k)}" for k, (_, n) in tiled.items()))
    return steps, list(numbers)
