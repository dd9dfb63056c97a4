"""Finds the writes to an input that are better done in place and in program order.

A functional graph changes a copy of the input and writes back at its end. For a large tensor of
which little changes, such as a cache of keys, those copies would cost more than all the rest. An
early write first journals what it replaces, and a run that fails later puts that back.

A scatter is done early at any size, so that it meets other threads' writes as it does in eager.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from firstlight.ir.capabilities import Capabilities
from firstlight.ir.graph import Graph, Node
from firstlight.ir.op import UPDATE, VIEW, WRITE
from firstlight.ir.sizes import hint
from firstlight.ops.scatters import Undo
from firstlight.ops.table import record_of


def write_and_journal(op: Any, journal: list[Undo], target: torch.Tensor, *args: Any) -> None:
    undo = record_of(op).undo
    assert undo is not None
    target = target.data  # this alias has a version counter of its own
    journal.append(undo(target, *args))
    op(target, *args)


def journal_window(journal: list[Undo], target: torch.Tensor) -> None:
    journal.append(functools.partial(target.data.copy_, target.data.clone()))


def roll_back(journal: list[Undo]) -> None:
    for undo in reversed(journal):
        undo()


def _is_scatter(node: Node) -> bool:
    return record_of(node.op).undo is not None


def changes_a_part(node: Node) -> bool:
    return node.op is UPDATE or _is_scatter(node)


def with_early_writes(graph: Graph, caps: Capabilities) -> tuple[Graph, set[Node]]:
    """Drop the closing writes that can be done early, and return the nodes that do them instead."""
    writes: dict[Node, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if node.op is WRITE:
            writes[node.args[0].owner].append(node)
    writes = {owner: each for owner, each in writes.items() if _pays(owner, each, caps)}
    if not writes or not any(map(changes_a_part, graph.nodes)):
        return graph, set()
    search = _Search(graph)
    done = {write for owner, each in writes.items() for write in search.follow(owner, each)}
    nodes = [node for node in graph.nodes if node not in done]
    return Graph(graph.inputs, nodes, graph.outputs), search.in_place


def _pays(owner: Node, writes: Sequence[Node], caps: Capabilities) -> bool:
    type, scatters = owner.tensor, any(_is_scatter(write.args[1]) for write in writes)
    is_worth_it = scatters or hint(type.nbytes) >= caps.min_early_write_bytes
    return is_worth_it and caps.can_access(type) and not type.may_overlap


class _Search:
    def __init__(self, graph: Graph) -> None:
        self.in_place: set[Node] = set()
        self._outputs = set(graph.outputs)
        self._places = {node: place for place, node in enumerate(graph.nodes)}
        self._readers: dict[Node, list[Node]] = defaultdict(list)  # by the owner of what they read
        self._updates: dict[tuple[Any, ...], Node] = {}
        self._viewed = {node.args[0] for node in graph.nodes if node.op is VIEW}
        for node in graph.nodes:
            operands = node.inputs[1:2] if node.op in (VIEW, WRITE) else node.inputs
            for operand in operands:
                self._readers[operand.owner].append(node)
            if node.op is UPDATE:
                self._updates[node.args] = node

    def follow(self, owner: Node, writes: Sequence[Node]) -> list[Node]:
        """Return the longest prefix of an input's writes that can be done early."""
        state, aliases = owner, [owner]  # the input's current value, and the nodes in its memory
        done: list[Node] = []
        for write in writes:
            target, value, *before = write.args
            update = self._updates.get((state, value, target.tensor))
            scatters = self._scatters(state, target, value, before)
            if before and not scatters:
                break  # an update would store all of the window
            steps = [*scatters, *filter(None, [update])]
            if not steps or not self._are_safe(steps, aliases, write, writes):
                break
            self.in_place.update(steps)
            done.append(write)
            if update is None and target is not owner:
                break  # no node holds the whole input after this write
            state, aliases = steps[-1], [steps[-1], *scatters[-1:]]
        return done

    def _scatters(self, state: Node, target: Node, value: Node, before: list[Node]) -> list[Node]:
        """Return the scatters, in order, that turn the target's part of ``state`` into ``value``.

        The copy that was taken ``before`` them comes first, and does nothing once it is in place.
        """
        chain: list[Node] = []
        while (_is_scatter(value) or value in before) and value is not state:
            if target.op is VIEW and value in self._viewed:
                return []  # the offset of its view would count from the start of the input
            chain.insert(0, value)
            value = value.args[0]
        return chain if value.owner is state and value.tensor is target.tensor else []

    def _are_safe(
        self, steps: Sequence[Node], aliases: Sequence[Node], write: Node, writes: Sequence[Node]
    ) -> bool:
        """Whether nothing reads what a step replaces, from that step on."""
        closes_scatters = len(steps) > 1 and steps[-1].op is UPDATE
        harmless = {*writes[: writes.index(write)], *steps[len(steps) - closes_scatters :]}
        for step in steps[: len(steps) - closes_scatters]:
            later = [
                reader
                for alias in dict.fromkeys(aliases)
                for reader in self._readers[alias]
                if self._places[reader] >= self._places[step] and reader not in harmless
            ]
            if later != [step]:
                return False
            aliases = [step]
        return self._outputs.isdisjoint(steps)
