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
    """The recorded backward of one part. A tangent or gradient is a node, or a Wrapper of nodes.

    A *mask* has a bit for each exit. Eager runs a node only if the gradient of an exit behind it is
    wanted, and only then checks and frees what that node saved.
    """

    tangents: list[Any]
    masks: list[int]  # by node of the part
    gradients: list[Any] = field(default_factory=list)  # by exit; None where eager gives None
    nodes: list[Node] = field(default_factory=list)
    span: range = range(0)  # its part of the recorder's log
    saved: dict[Node, int] = field(default_factory=dict)  # what eager saved, with its nodes' masks
    unwrapped: dict[Node, int] = field(default_factory=dict)  # those saved outside any wrapper
    unpacked: dict[int, Node] = field(default_factory=dict)  # inputs, by number of the packing
    unpacking_masks: list[int] = field(default_factory=list)  # of the nodes that take those
    saving_masks: set[int] = field(default_factory=set)  # of the nodes that saved anything
    failures: dict[int, Exception] = field(default_factory=dict)  # by the mask of the failing node
    skipped: set[int] = field(default_factory=set)  # the nodes that only a failing backward runs
    conditions: list[Callable[[], bool]] = field(default_factory=list)  # on subclasses' settings

    @property
    def can_run(self) -> bool:
        return bool(self.masks[0] & ~functools.reduce(operator.or_, self.failures, 0))

    @functools.cached_property
    def reads(self) -> dict[Node, None]:
        """The owners of what eager saved."""
        return {node.owner: None for node in self.saved}


@dataclass
class BackwardGraph:
    """Its inputs are the saved values, the unpacked ones, the tangents' tensors, and sizes."""

    graph: Graph
    saved: list[int]  # places among the forward's inputs, followed by its outputs
    views: list[TensorType | None]  # by output, how to view it to get the gradient
    shared: dict[Node, int]  # the program's own tensors among the saved values, by recorded owner
    sources: set[Node]  # those of them that other values may be computed from
    is_on_budget: bool
    _cut: list[Node]
    _eagers: dict[Node, Node]  # the values that eager saves, by recorded owner

    def eagers_saved(self) -> tuple[list[Node], Graph]:
        """The owners that eager saves, inputs aside, and a graph from the saved values to them."""
        owners = [owner for owner in self._eagers if owner.op is not INPUT]
        graph, _ = extract(self._cut, Graph([], [], [self._eagers[x] for x in owners]), False)
        graph.inputs += filter(None, [self.graph.sizes])
        return owners, graph
