"""Finds the equal chains of elementwise ops that a loop over tensors leaves at the end of a graph.

Each kind of chain is lowered and fused once, for any length. Every chain of the kind then costs a
few rows in the launcher's table. It is found by structure, so a hand-written loop gets what an
optimizer does.
"""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch

from firstlight.diagnostics import Phases
from firstlight.ir.capabilities import Capabilities
from firstlight.ir.graph import Graph, Node
from firstlight.ir.op import INPUT, PICK, REQUIRE, VIEW, WRITE
from firstlight.ir.types import Size, TensorType
from firstlight.ops.factories import FULL
from firstlight.ops.table import Kind, is_fusible, record_of
from firstlight.passes.simplify import argument_key, remove_dead_code
from firstlight.schedule.blocks import schedule
from firstlight.schedule.early_writes import changes_a_part
from firstlight.schedule.steps import LoopNest, Require
from firstlight.schedule.templates import APPLY, LENGTH, Template
from firstlight.trees import map_leaves


@dataclass(eq=False)
class _Chain:
    nodes: list[Node] = field(default_factory=list)
    operands: list[Node] = field(default_factory=list)
    outputs: list[Node] = field(default_factory=list)
    length: Size = 1


def reroll(graph: Graph, caps: Capabilities) -> Graph:
    outputs = set(graph.outputs)
    kinds: dict[Any, list[_Chain]] = defaultdict(list)
    for chain in _chains(graph, caps):
        if (key := _structure(chain, outputs, caps)) is not None:
            kinds[key].append(chain)

    rolled: set[Node] = set()
    checks: list[Node] = []
    work: list[Node] = []
    replacements: dict[Node, Node] = {}
    for chains in kinds.values():
        if len(chains) < caps.min_rerolled_chains:
            continue
        checking, working = (_template(body, caps) for body in _bodies(chains[0]))
        if not (checking and working) or any(isinstance(x, Require) for x in working.steps):
            continue
        for chain in chains:
            rolled.update(chain.nodes)
            location, operands = chain.nodes[-1].location, tuple(chain.operands)
            if checking.steps:
                checks.append(Node(APPLY, (checking, chain.length, operands), (), location))
            types = tuple([node.type for node in chain.outputs])
            work.append(Node(APPLY, (working, chain.length, operands), types, location))  # type: ignore[arg-type]
            picks = [Node(PICK, (work[-1], i), type, location) for i, type in enumerate(types)]
            replacements.update(zip(chain.outputs, picks, strict=True))
            work += picks
    if not rolled:
        return graph
    # All checks come before any write, and the chains read their operands before others write.
    rest = [node for node in graph.nodes if node not in rolled]
    writes = [node for node in rest if node.op is WRITE]
    nodes = [*(node for node in rest if node.op is not WRITE), *checks, *work, *writes]
    return Graph(graph.inputs, nodes, [replacements.get(node, node) for node in graph.outputs])


def _template(graph: Graph, caps: Capabilities) -> Template | None:
    """Fuse a chain. It makes a template only if all its kernels are flat loops."""
    plan, steps, _ = schedule(graph, caps, lambda _: True, Phases())
    flat = [
        step
        for step in steps
        if isinstance(step, Require)
        or (isinstance(step, LoopNest) and step.kernel.extents in ((1,), (LENGTH,)))
    ]
    return Template(plan, flat) if len(flat) == len(steps) and not plan.constants else None


def _is_literal(node: Node) -> bool:
    return node.op is FULL and not node.inputs and node.tensor.numel == 1


def _chains(graph: Graph, caps: Capabilities) -> list[_Chain]:
    """Find the connected sets of elementwise nodes that no node outside the chains reads."""
    readers = Counter(x for node in graph.nodes for x in node.inputs)
    viewed = {node.args[0] for node in graph.nodes if node.op is VIEW}
    most = caps.max_chain_readers
    leader: dict[Node, Node] = {}

    def find(node: Node) -> Node:
        while leader[node] is not node:
            leader[node] = node = leader[leader[node]]
        return node

    fusible: dict[Any, bool] = {}

    def fuses(node: Node) -> bool:
        signature = (node.op, node.type, *[operand.type for operand in node.inputs])
        if signature not in fusible:
            fusible[signature] = is_fusible(node, caps)
        return fusible[signature]

    needed_elsewhere: set[Node] = set()
    members = []
    for node in reversed(graph.nodes):
        if node.op is WRITE:
            target, value = node.args[:2]
            belongs = target.op is INPUT and target not in viewed and readers[target] <= most
            # A write to part of an input is left for ``early_writes`` to do in place.
            belongs = belongs and len(node.args) == 2 and not changes_a_part(value)
            if belongs:
                leader[target] = target  # its readers must be in the chain that writes it
        elif node in needed_elsewhere or readers[node] > most or _is_literal(node):
            belongs = False
        else:
            belongs = node.op is REQUIRE or (
                record_of(node.op).kind is Kind.ELEMENTWISE and fuses(node)
            )
        if belongs:
            members.append(node)
            leader[node] = node
        else:
            needed_elsewhere.update(node.inputs)

    for node in members:
        for operand in node.inputs:
            if operand in leader:
                leader[find(operand)] = find(node)
    chains: dict[Node, _Chain] = defaultdict(_Chain)
    for node in reversed(members):
        chains[find(node)].nodes.append(node)
    return list(chains.values())


def _structure(chain: _Chain, outputs: set[Node], caps: Capabilities) -> Any:
    """Return a key that equal chains share at any length, or None if this one cannot be rolled."""
    numbers: dict[Node, str] = {}
    layouts = set()

    @functools.cache
    def type_key(type: Any) -> Any:
        if type is None:
            return None
        if type.numel == 1:
            return type.dtype, bool(type.shape)
        layouts.add(TensorType(torch.float32, type.shape, type.strides))
        return type.dtype

    key: list[Any] = []
    for node in chain.nodes:
        for operand in node.inputs:
            if operand in numbers:
                continue
            if not caps.can_access(operand.type):
                return None
            numbers[operand] = f"%{len(numbers)}"
            if _is_literal(operand):
                key.append((type_key(operand.type), argument_key(operand.args[1])))
            else:
                chain.operands.append(operand)
                key.append(type_key(operand.type))
        numbers[node] = f"%{len(numbers)}"
        args = node.args[1:2] if node.op is FULL else node.args
        key.append((node.op, type_key(node.type), node in outputs, argument_key(args, numbers)))
        if node in outputs:
            chain.outputs.append(node)

    if len(layouts) > 1 or not all(layout.is_dense for layout in layouts):
        return None
    chain.length = layouts.pop().numel if layouts else 1
    # Cutting a chain off from the kernel that makes its operand costs a trip through memory.
    is_update = any(node.op is WRITE for node in chain.nodes)
    is_apart = all(x.owner.op is INPUT or x.tensor.numel == 1 for x in chain.operands)
    return tuple(key) if is_update or is_apart else None


def _bodies(chain: _Chain) -> tuple[Graph, Graph]:
    """Copy the chain for flat tensors, as one graph of its checks and one of all the rest."""

    def flat(type: Any) -> Any:
        if type is None:
            return None
        return TensorType(type.dtype, (LENGTH,) if type.numel != 1 else (1,) * bool(type.shape))

    inputs = [Node(INPUT, (), flat(operand.type)) for operand in chain.operands]
    copies = dict(zip(chain.operands, inputs, strict=True))
    nodes = []
    for node in chain.nodes:
        for member in (*(x for x in node.inputs if x not in copies), node):
            type, args = flat(member.type), map_leaves(member.args, Node, copies.__getitem__)
            if member.op is FULL:
                args = (type.shape, *args[1:])
            copies[member] = Node(member.op, args, type, member.location)
            nodes.append(copies[member])
    work = [node for node in nodes if node.op is not REQUIRE]
    checks = Graph(inputs, [node for node in work if node.op is not WRITE])
    if required := [node for node in nodes if node.op is REQUIRE]:
        together = tuple(sum((node.args[i] for node in required), ()) for i in (0, 1))
        checks.add(REQUIRE, together, None, required[0].location)
    return remove_dead_code(checks), Graph(inputs, work, [copies[x] for x in chain.outputs])
