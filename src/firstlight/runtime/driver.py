"""Builds a graph into a program: native kernels and library calls under one generated function."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from firstlight.codegen import jit
from firstlight.codegen.kernel import write_kernel
from firstlight.codegen.target import Target
from firstlight.codegen.tiling import Tiled, tile
from firstlight.diagnostics import Phases, log
from firstlight.ir.graph import Graph, Node
from firstlight.ir.loops import Kernel, format_kernel
from firstlight.ir.op import Op
from firstlight.ir.sizes import hint, proves, smallest
from firstlight.ir.types import Size
from firstlight.ops import room_of
from firstlight.runtime import building
from firstlight.runtime.driver_lines import RoutineNumber
from firstlight.runtime.driver_text import DriverWriter
from firstlight.runtime.library import lower_call
from firstlight.runtime.products import launch_product, leaves_to_aten, placed
from firstlight.runtime.stages import Stages, run_stages
from firstlight.schedule.fuse import fuse
from firstlight.schedule.lower import lower
from firstlight.schedule.memory import plan_memory
from firstlight.schedule.reroll import reroll
from firstlight.schedule.steps import Call, Deferred, Launch, Multiply, Require, Step
from firstlight.schedule.templates import Template


@dataclass(frozen=True)
class Program:
    """Calls a functional graph. Grad mode and autocast must be off."""

    run: Callable[..., Sequence[torch.Tensor]]
    source: str
    kernels: int  # distinct generated kernels
    launches: int  # of generated kernels, in one run
    library_calls: int
    arena_bytes: int  # at the sizes of the capture
    routines: dict[int, jit.Routine]  # by address, in the order of their numbers

    def __call__(self, *inputs: Any) -> Sequence[torch.Tensor]:
        return self.run(*inputs)


def build_program(graph: Graph, phases: Phases, target: Target | None = None) -> Program:
    """``target`` is the host unless given; the host must be able to run it."""
    return run_stages(program_stages(graph, phases, target))


def program_stages(
    graph: Graph, phases: Phases, target: Target | None = None, avoided: frozenset[Op] = frozenset()
) -> Stages[Program]:
    """The ``avoided`` ops stay with ATen wherever they might outgrow their lowerings."""
    if not jit.has_started():
        yield functools.partial(jit.start, phases)
    cpu = target or jit.host_target()
    rooms = _Rooms(cpu, avoided)
    with phases.timing("re-roll"):
        rolled = reroll(graph, _template)
    with phases.timing("lower"):
        plan = lower(rolled, lower_call, rooms.prefers_library)
    with phases.timing("fuse"):
        fused = fuse(plan)
    with phases.timing("plan memory"):
        memory = plan_memory(fused)
    with phases.timing("emit"):
        steps, routines = _choose_routines(fused, cpu)
    codes = yield jit.prepare(routines, cpu, phases)
    with phases.timing("driver"):
        writer = DriverWriter(plan, memory, codes)
        detours = [
            (list(room), _Detour(graph, phases, cpu, avoided | {op}))
            for op, room in rooms.needed.items()
        ]
        source = writer.write(steps, detours)
        log("driver", lambda: source)
        exec(compile(source, "<firstlight driver>", "exec"), writer.namespace)
    launches, calls = (sum(isinstance(step, kind) for step in steps) for kind in (Launch, Call))
    # Taken out of its own globals, the function is in no cycle and goes with the program.
    run = writer.namespace.pop("run")
    by_address = {code.address: routine for code, routine in zip(codes, routines, strict=True)}
    return Program(run, source, len(codes), launches, calls, memory.hinted_size, by_address)


class _Rooms:
    """Decides which heavy ops are lowered, and notes the sizes up to which that holds."""

    def __init__(self, target: Target, avoided: frozenset[Op]) -> None:
        self._target, self._avoided = target, avoided
        self.needed: dict[Op, dict[Size, None]] = {}

    def prefers_library(self, node: Node) -> bool:
        if leaves_to_aten(node, self._target):
            return True
        room = [size for size in room_of(node) if not proves(size)]
        if not room:
            return False
        if node.op in self._avoided or any(hint(size) < 0 or size.is_late for size in room):
            return True
        self.needed.setdefault(node.op, {}).update(dict.fromkeys(room))
        return False


class _Detour:
    """The program for sizes at which some op is too large to lower, built if they ever come."""

    def __init__(
        self, graph: Graph, phases: Phases, target: Target, avoided: frozenset[Op]
    ) -> None:
        self._stages = functools.partial(program_stages, graph, phases, target, avoided)
        self._program: Program | None = None

    def __call__(self, *inputs: Any) -> Sequence[torch.Tensor]:
        if self._program is None:
            self._program = building.exclusively(lambda: run_stages(self._stages()))
        return self._program(*inputs)


def _template(graph: Graph) -> Template | None:
    plan = lower(graph, lower_call, lambda _: True)
    return Template.of(plan, fuse(plan))


def _choose_routines(
    fused: Sequence[Step], target: Target
) -> tuple[list[Call | Launch | Require], list[jit.Routine]]:
    """The distinct routines, and the steps with the number of a routine wherever one is needed."""
    numbers: dict[jit.Routine, RoutineNumber] = {}
    forms: dict[Kernel, list[Launch]] = {}  # without their pointers
    products: dict[Any, Launch] = {}

    def numbered(word: Any) -> Any:
        if isinstance(word, jit.Routine):
            return numbers.setdefault(word, RoutineNumber(len(numbers), word.kind))
        if isinstance(word, Deferred):
            return Deferred(word.function, tuple(map(numbered, word.args)), word.index)
        return word

    steps: list[Call | Launch | Require] = []
    for step in fused:
        if isinstance(step, Multiply):
            if (signature := step.signature) not in products:
                launch = products[signature] = launch_product(step, target)
                launch.code, launch.args = numbered(launch.code), list(map(numbered, launch.args))
            steps.append(placed(products[signature], step))
        elif isinstance(step, Launch):
            launches = forms.get(step.code)
            if launches is None:
                launches = forms[step.code] = _launches(tile(step.code, target))
                for launch in launches:
                    launch.code = numbered(launch.code)
            steps += [
                Launch(x.code, [*x.args, *step.args], step.writes, x.items, x.threads)
                for x in launches
            ]
        else:
            steps.append(step)
    log("loops", lambda: "\n".join(_described(*pair) for pair in forms.items()))
    return steps, list(numbers)


def _launches(forms: Sequence[Tiled]) -> list[Launch]:
    """One for each form of a kernel. In any run, all but one are worth no thread."""
    threads: list[Any] = [form.threads for form in forms]
    if len(forms) > 1:
        slack = [functools.reduce(smallest, form.needs or [0]) for form in forms]
        threads = [Deferred(_first_that_serves, (*threads, *slack), i) for i in range(len(forms))]
    return [
        Launch(jit.Routine(write_kernel, form.tiling), form.numbers, (), form.items, worth)
        for form, worth in zip(forms, threads, strict=True)
    ]


def _first_that_serves(*numbers: int) -> list[int]:
    count, chosen = len(numbers) // 2, 0
    while numbers[count + chosen] < 0:
        chosen += 1
    threads = [0] * count
    threads[chosen] = numbers[chosen]
    return threads


def _described(kernel: Kernel, launches: Sequence[Launch]) -> str:
    return f"{', '.join(str(launch.code) for launch in launches)}:\n{format_kernel(kernel)}"
