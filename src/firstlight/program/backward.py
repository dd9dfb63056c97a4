"""The backward of one segment of the autograd graph: as recorded, and as a functional graph."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from firstlight.ir.graph import Graph, Node
from firstlight.ir.op import INPUT
from firstlight.ir.subgraphs import extract
from firstlight.ir.types import TensorType


@dataclass(eq=False)
class Backward:
    """A tangent or gradient is a node, or a Wrapper of nodes.

    An autograd node's mask has a bit for each exit of the segment that it reaches. Eager runs the
    node, and checks and frees its saved tensors, only if one of those gradients is wanted.
    """

    tangents: list[Any]
    masks: list[int]  # by autograd node
    gradients: list[Any] = field(default_factory=list)  # by exit; None where eager gives None
    nodes: list[Node] = field(default_factory=list)
    span: range = range(0)  # its ops in the recorder's log
    saved: dict[Node, int] = field(default_factory=dict)  # eager's saved values, with masks
    unwrapped: dict[Node, int] = field(default_factory=dict)  # those saved outside any wrapper
    unpacked: dict[int, Node] = field(default_factory=dict)  # inputs from hooks, by pack order
    unpacking_masks: list[int] = field(default_factory=list)  # by unpacked input
    saving_masks: set[int] = field(default_factory=set)  # of the nodes that saved anything
    failures: dict[int, Exception] = field(default_factory=dict)  # by the failing node's mask
    skipped: set[int] = field(default_factory=set)  # nodes that only a failing backward runs
    conditions: list[Callable[[], bool]] = field(default_factory=list)  # guards of subclass state

    @property
    def can_run(self) -> bool:
        return bool(self.masks[0] & ~functools.reduce(operator.or_, self.failures, 0))

    @functools.cached_property
    def reads(self) -> dict[Node, None]:
        """The owners of the memory that eager saves."""
        return {node.owner: None for node in self.saved}


@dataclass
class BackwardGraph:
    """Its inputs are the saved values, the unpacked ones, the tangents' tensors, and sizes."""

    graph: Graph
    saved: list[int]  # indices into the forward's inputs, followed by its outputs
    views: list[TensorType | None]  # by output, how to view it to get the gradient
    shared: dict[Node, int]  # saved values that the program can reach, by recorded owner
    sources: set[Node]  # the shared values from which others may be recomputed
    is_on_budget: bool
    _cut: list[Node]
    _eager_values: dict[Node, Node]  # the values that eager saves, by recorded owner

    def recompute_eager_saved(self) -> tuple[list[Node], Graph]:
        """Return the non-input owners that eager saves, and a graph that recomputes them."""
        owners = [owner for owner in self._eager_values if owner.op is not INPUT]
        graph, _ = extract(self._cut, Graph([], [], [self._eager_values[x] for x in owners]), False)
        graph.inputs += filter(None, [self.graph.sizes])
        return owners, graph
