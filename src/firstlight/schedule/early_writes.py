"""Finds the writes to an input that are better done where they stand, and in place.

A functional graph changes a copy of the input and writes back at its end. For a large tensor of
which little changes, such as a cache of keys, those copies would cost more than all the rest. An
early write first notes what it replaces, and a run that fails later puts that back.

A scatter is done early at any size, so that it meets other threads' writes as it does in eager.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from firstlight.ir.graph import Graph, Node
from firstlight.ir.op import UPDATE, VIEW, WRITE
from firstlight.ir.sizes import hint
from firstlight.ops import fits_kernels

_FEWEST_BYTES = 1 << 14  # less is copied sooner than its old contents are noted

Undo: TypeAlias = Callable[[], Any]
_aten = torch.ops.aten


def _undo_window(target: torch.Tensor) -> Undo:
    return functools.partial(target.copy_, target.clone())


def _undo_slices(target: torch.Tensor, dim: int, index: torch.Tensor, *_: Any) -> Undo:
    old = target.index_select(dim, index)
    return functools.partial(target.index_copy_, dim, index.to(torch.int64, copy=True), old)


def _undo_elements(target: torch.Tensor, dim: int, index: torch.Tensor, *_: Any) -> Undo:
    return functools.partial(target.scatter_, dim, index.clone(), target.gather(dim, index))


def _undo_indexed(target: torch.Tensor, indices: Sequence[torch.Tensor | None], *_: Any) -> Undo:
    indices = [None if index is None else index.clone() for index in indices]
    return functools.partial(_aten.index_put_, target, indices, _aten.index(target, indices))


_SCATTERS: dict[str, Callable[..., Undo]] = {
    "aten._index_put_impl_.default": _undo_indexed,
    "aten.index_add_.default": _undo_slices,
    "aten.index_copy_.default": _undo_slices,
    "aten.index_put_.default": _undo_indexed,
    "aten.index_reduce_.default": _undo_slices,
    "aten.scatter_.reduce": _undo_elements,
    "aten.scatter_.src": _undo_elements,
    "aten.scatter_.value": _undo_elements,
    "aten.scatter_.value_reduce": _undo_elements,
    "aten.scatter_add_.default": _undo_elements,
    "aten.scatter_reduce_.two": _undo_elements,
}


def scattering(op: Any) -> Callable[..., None]:
    """The op as an early write. It takes the journal first."""
    undo = _SCATTERS[op.name]

    def scatter(journal: list[Undo], target: torch.Tensor, *args: Any) -> None:
        target = target.data  # which has a version counter of its own
        journal.append(undo(target, *args))
        op(target, *args)

    return scatter


def note_window(journal: list[Undo], target: torch.Tensor) -> None:
    journal.append(_undo_window(target.data))


def roll_back(journal: list[Undo]) -> None:
    for undo in reversed(journal):
        undo()


def changes_a_part(node: Node) -> bool:
    return node.op is UPDATE or node.op.name in _SCATTERS


def with_early_writes(graph: Graph) -> tuple[Graph, set[Node]]:
    """The graph without the writes that are done early, and the nodes that do them."""
    writes: dict[Node, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if node.op is WRITE:
            writes[node.args[0].owner].append(node)
    writes = {owner: each for owner, each in writes.items() if _are_better_early(owner, each)}
    if not writes or not any(map(changes_a_part, graph.nodes)):
        return graph, set()
    search = _Search(graph)
    done = {write for owner, each in writes.items() for write in search.follow(owner, each)}
    nodes = [node for node in graph.nodes if node not in done]
    return Graph(graph.inputs, nodes, graph.outputs), search.in_place


def _are_better_early(owner: Node, writes: Sequence[Node]) -> bool:
    type, scatters = owner.tensor, any(write.args[1].op.name in _SCATTERS for write in writes)
    is_worth_it = scatters or hint(type.nbytes) >= _FEWEST_BYTES
    return is_worth_it and fits_kernels(type) and not type.may_overlap


class _Search:
    def __init__(self, graph: Graph) -> None:
        self.in_place: set[Node] = set()
        self._outputs = set(graph.outputs)
        self._places = {node: place for place, node in enumerate(graph.nodes)}
        self._readers: dict[Node, list[Node]] = defaultdict(list)  # of an owner's memory
        self._updates: dict[tuple[Any, ...], Node] = {}
        self._viewed = {node.args[0] for node in graph.nodes if node.op is VIEW}
        for node in graph.nodes:
            operands = node.inputs[1:2] if node.op in (VIEW, WRITE) else node.inputs
            for operand in operands:
                self._readers[operand.owner].append(node)
            if node.op is UPDATE:
                self._updates[node.args] = node

    def follow(self, owner: Node, writes: Sequence[Node]) -> list[Node]:
        """Those of an input's writes, from the first on, that can be done early."""
        state, aliases = owner, [owner]  # what the input holds by now, and all that lies in it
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
                break  # nothing reads the whole again
            state, aliases = steps[-1], [steps[-1], *scatters[-1:]]
        return done

    def _scatters(self, state: Node, target: Node, value: Node, before: list[Node]) -> list[Node]:
        """The scatters, in order, that make ``value`` of the target's part of ``state``.

        The copy that was taken ``before`` them comes first. In place it has nothing to do.
        """
        chain: list[Node] = []
        while (value.op.name in _SCATTERS or value in before) and value is not state:
            if target.op is VIEW and value in self._viewed:
                return []  # a view counts from the start of its buffer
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
