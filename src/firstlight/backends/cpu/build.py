"""Builds a graph for the CPU: generated kernels and library calls under one host function."""

from __future__ import annotations

import functools
from typing import NamedTuple

from firstlight.backends import Build, BuildOptions, Executable, run_build
from firstlight.backends.cpu import jit
from firstlight.backends.cpu.capabilities import CAPABILITIES
from firstlight.backends.cpu.device import CpuDevice
from firstlight.backends.cpu.executable import CpuExecutable
from firstlight.backends.cpu.gemm.select import leaves_to_aten, packing_for
from firstlight.backends.cpu.selection import KernelSelector
from firstlight.backends.cpu.target import Target
from firstlight.backends.host.fallbacks import Fallback, Fallbacks, StickyFallback
from firstlight.backends.host.frozen import fetch_step
from firstlight.backends.host.writer import HostStep, host_function
from firstlight.diagnostics import log
from firstlight.ir.graph import Graph, Node
from firstlight.ir.op import Op
from firstlight.ir.sizes import hint, proves
from firstlight.ir.types import Size
from firstlight.ops.table import size_limits
from firstlight.schedule.blocks import schedule
from firstlight.schedule.freeze import hoist
from firstlight.schedule.reroll import reroll
from firstlight.schedule.steps import Call, Launch, Require


class _Variant(NamedTuple):
    """One build of a graph. Its fallbacks are variants that leave more of the work to ATen."""

    graph: Graph
    options: BuildOptions
    target: Target
    declined: frozenset[Op] = frozenset()  # these go to ATen at any size
    too_large: frozenset[Op] = frozenset()  # these go to ATen unless they are provably small

    def rebuild(self) -> CpuExecutable:
        return self.options.exclusively(lambda: run_build(_build(self)))


def build(graph: Graph, options: BuildOptions, target: Target | None = None) -> Build[Executable]:
    """``target`` defaults to this machine's CPU, which must be able to run the target's code."""
    if not jit.has_started():
        yield functools.partial(jit.start, options.phases)
    return (yield from _build(_Variant(graph, options, target or jit.host_target())))


def _build(variant: _Variant) -> Build[CpuExecutable]:
    options, phases, target = variant.options, variant.options.phases, variant.target
    limits, selector = _SizeLimits(variant), KernelSelector(target)
    with phases.timing("re-roll"):
        rolled = reroll(variant.graph, CAPABILITIES)
    with phases.timing("blocks"):
        plan, fused, blocks = schedule(rolled, CAPABILITIES, limits.prefers_library, phases)
    with phases.timing("emit"):
        hoisted = None
        if options.frozen:
            hoisted = hoist(plan, fused, options.frozen, lambda step: packing_for(step, target))
        steps = selector.select(hoisted.remaining if hoisted else fused)
        early = selector.select(hoisted.steps if hoisted else [])
        if not options.is_private:
            log("loops", selector.describe)
    kernels = yield jit.prepare(selector.specs, target, phases, options.is_private)

    device, unfrozen = CpuDevice(kernels), None
    launches, calls = (sum(isinstance(step, kind) for step in steps) for kind in (Launch, Call))
    if hoisted and hoisted.plan.outputs:
        prepare = host_function(hoisted.plan, early, device, Fallbacks(), phases)
        steps.insert(0, fetch_step(hoisted.plan, prepare.run))
        unfrozen = Fallback(variant._replace(options=options._replace(frozen=())).rebuild)
    fallbacks = Fallbacks(limits.fallbacks(), _if_not_finite(variant, steps), unfrozen)
    host = host_function(plan, steps, device, fallbacks, phases)
    if not options.is_private:
        log("driver", lambda: host.source)
    specs = {kernel.address: spec for kernel, spec in zip(kernels, selector.specs, strict=True)}
    return CpuExecutable(*host, specs, blocks, len(kernels), launches, calls)


def _if_not_finite(variant: _Variant, steps: list[HostStep]) -> Fallback | None:
    padded = {x.op_to_decline for x in steps if isinstance(x, Require) and x.op_to_decline}
    if not padded:
        return None
    kind = StickyFallback if any(node.uses_rng for node in variant.graph.nodes) else Fallback
    return kind(variant._replace(declined=variant.declined | padded).rebuild)


class _SizeLimits:
    """Decides which GEMM ops are lowered, and notes up to which sizes that is valid."""

    def __init__(self, variant: _Variant) -> None:
        self._variant = variant
        self._headroom: dict[Op, dict[Size, None]] = {}  # sizes that must not be negative

    def prefers_library(self, node: Node) -> bool:
        if node.op in self._variant.declined or leaves_to_aten(node, self._variant.target):
            return True
        sizes = [size for size in size_limits(node, CAPABILITIES) if not proves(size)]
        if not sizes:
            return False
        if node.op in self._variant.too_large or any(hint(n) < 0 or n.is_unbacked for n in sizes):
            return True
        self._headroom.setdefault(node.op, {}).update(dict.fromkeys(sizes))
        return False

    def fallbacks(self) -> list[tuple[list[Size], Fallback]]:
        variant = self._variant
        return [
            (list(sizes), Fallback(variant._replace(too_large=variant.too_large | {op}).rebuild))
            for op, sizes in self._headroom.items()
        ]
