"""Builds a graph into a program: native kernels and library calls under one generated function."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from firstlight.backends import Stages, run_stages
from firstlight.backends.cpu import jit
from firstlight.backends.cpu.gemm.select import leaves_to_aten, packing_for
from firstlight.backends.cpu.routines import Routines
from firstlight.backends.cpu.target import Target
from firstlight.backends.host.fallbacks import Detour, LastingDetour
from firstlight.backends.host.frozen import Preparations
from firstlight.backends.host.writer import Detours, DriverWriter
from firstlight.diagnostics import Phases, log
from firstlight.ir.graph import Graph, Node
from firstlight.ir.op import Op
from firstlight.ir.sizes import hint, proves
from firstlight.ir.types import Size
from firstlight.ops import room_of
from firstlight.schedule.aten_calls import lower_call
from firstlight.schedule.blocks import Block, schedule
from firstlight.schedule.freeze import hoist
from firstlight.schedule.memory import plan_memory
from firstlight.schedule.reroll import reroll
from firstlight.schedule.steps import Call, Launch, Plan, Ref, Require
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
    blocks: Collection[Block]  # held, so that other graphs can share them

    def __call__(self, *inputs: Any) -> Sequence[torch.Tensor]:
        return self.run(*inputs)


class _Options(NamedTuple):
    target: Target
    frozen: Collection[int]
    avoided: frozenset[Op]  # these stay with ATen wherever they might outgrow their lowerings
    is_private: bool  # the graph's constants may be the user's data
    declined: frozenset[Op] = frozenset()  # these stay with ATen at any size


def build_program(
    graph: Graph, phases: Phases, target: Target | None = None, frozen: Collection[int] = ()
) -> Program:
    """``target`` is the host unless given; the host must be able to run it.

    ``frozen`` has the positions of the inputs that seldom change, which may be packed and folded.
    """
    return run_stages(program_stages(graph, phases, target, frozen))


def program_stages(
    graph: Graph,
    phases: Phases,
    target: Target | None = None,
    frozen: Collection[int] = (),
    is_private: bool = False,
) -> Stages[Program]:
    if not jit.has_started():
        yield functools.partial(jit.start, phases)
    options = _Options(target or jit.host_target(), frozen, frozenset(), is_private)
    return (yield from _stages(graph, phases, options))


def _stages(graph: Graph, phases: Phases, options: _Options) -> Stages[Program]:
    target, rooms, routines = options.target, _Rooms(options), Routines(options.target)
    with phases.timing("re-roll"):
        rolled = reroll(graph, _template)
    with phases.timing("blocks"):
        plan, fused, blocks = schedule(rolled, lower_call, rooms.prefers_library, phases)
    with phases.timing("emit"):
        hoisted = None
        if options.frozen:
            hoisted = hoist(plan, fused, options.frozen, lambda step: packing_for(step, target))
        steps = routines.choose(hoisted.remaining if hoisted else fused)
        early = routines.choose(hoisted.steps if hoisted else [])
        if not options.is_private:
            log("loops", routines.describe)
    codes = yield jit.prepare(routines.distinct, target, phases, options.is_private)

    launches, calls = (sum(isinstance(step, kind) for step in steps) for kind in (Launch, Call))

    def rebuilt(**changes: Any) -> Callable[[], Stages[Program]]:
        return functools.partial(_stages, graph, phases, options._replace(**changes))

    too_large = [
        (list(room), Detour(rebuilt(avoided=options.avoided | {op})))
        for op, room in rooms.needed.items()
    ]
    not_finite = unfrozen = None
    if padded := {x.op_to_decline for x in steps if isinstance(x, Require) and x.op_to_decline}:
        kind = LastingDetour if any(node.uses_rng for node in graph.nodes) else Detour
        not_finite = kind(rebuilt(declined=options.declined | padded))
    if hoisted and hoisted.plan.outputs:
        prepare, _, _ = _drive(hoisted.plan, early, codes, phases, Detours())
        steps.insert(0, _preparing(hoisted.plan, prepare))
        unfrozen = Detour(rebuilt(frozen=()))
    detours = Detours(too_large, not_finite, unfrozen)
    run, source, arena_bytes = _drive(plan, steps, codes, phases, detours)
    if not options.is_private:
        log("driver", lambda: source)
    by_address = {code.address: x for code, x in zip(codes, routines.distinct, strict=True)}
    return Program(run, source, len(codes), launches, calls, arena_bytes, by_address, blocks)


def _drive(
    plan: Plan,
    steps: Sequence[Call | Launch | Require],
    codes: Sequence[jit.Code],
    phases: Phases,
    detours: Detours,
) -> tuple[Callable[..., Sequence[torch.Tensor]], str, int]:
    """The function that runs some steps, its source, and the size of its arena."""
    with phases.timing("plan memory"):
        memory = plan_memory(steps)
    with phases.timing("driver"):
        writer = DriverWriter(plan, memory, codes)
        source = writer.write(steps, detours)
        exec(compile(source, "<firstlight driver>", "exec"), writer.namespace)
    # Taken out of its own globals, the function is in no cycle and goes with the program.
    return writer.namespace.pop("run"), source, memory.hinted_size


def _preparing(plan: Plan, prepare: Callable[..., Sequence[torch.Tensor]]) -> Call:
    """A step that fetches what ``prepare`` made of the weights. The others take that as given."""
    for ref in plan.outputs:
        ref.buffer.origin = "given"
    weights = [Ref(buffer, buffer.type) for buffer in plan.inputs]
    results = tuple(ref.buffer for ref in plan.outputs)
    return Call(Node(Op("prepared"), (), None), Preparations(prepare), weights, results)


class _Rooms:
    """Decides which heavy ops are lowered, and notes the sizes up to which that holds."""

    def __init__(self, options: _Options) -> None:
        self._options = options
        self.needed: dict[Op, dict[Size, None]] = {}

    def prefers_library(self, node: Node) -> bool:
        if node.op in self._options.declined or leaves_to_aten(node, self._options.target):
            return True
        room = [size for size in room_of(node) if not proves(size)]
        if not room:
            return False
        if node.op in self._options.avoided or any(hint(n) < 0 or n.is_unbacked for n in room):
            return True
        self.needed.setdefault(node.op, {}).update(dict.fromkeys(room))
        return False


def _template(graph: Graph) -> Template | None:
    plan, steps, _ = schedule(graph, lower_call, lambda _: True, Phases())
    return Template.of(plan, steps)
