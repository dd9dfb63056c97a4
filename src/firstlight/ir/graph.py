"""The graph: one flat, typed list of nodes in SSA form.

A graph has one of two forms.

*Recorded*: ATen ops as eager ran them. An op with ``writes`` changes its arguments in place, and
its results are its fresh ones only. Every view op has become a ``view``.

*Functional*: no node changes another's value, until the closing ``write`` nodes. An op with
``writes`` works on private copies of those arguments, with the same strides, and its results are
the fresh ones followed by the copies. No output is a view, an input or a constant, and no node is
output twice.

In both, a list among an op's results is spliced in. A node with one result has its type; a node
with any other number has a tuple type, and is read through ``pick``.

A *symbolic* graph has Syms in its types and arguments. Its last input is the list of the symbols'
values. An unbacked symbol is None there until the op that determines it has run.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from firstlight.diagnostics import UNKNOWN_LOCATION, Location
from firstlight.ir.op import PICK, VIEW, Op
from firstlight.ir.types import TensorType, ValueType, is_symbolic
from firstlight.trees import leaves, map_leaves


class Node:
    """One op and its value. An argument is a Node, a constant, or a flat tuple of those.

    Passes never change a node, so graphs can share nodes. Only capture does, to add symbolic sizes.
    """

    __slots__ = ("args", "inputs", "location", "op", "type")

    def __init__(
        self, op: Op, args: tuple[Any, ...], type: ValueType, location: Location = UNKNOWN_LOCATION
    ) -> None:
        self.op = op
        self.args = args
        self.type = type
        self.location = location
        self.inputs: tuple[Node, ...] = tuple(leaves(args, Node))

    @property
    def tensor(self) -> TensorType:
        assert isinstance(self.type, TensorType), f"{self.op} does not give one tensor"
        return self.type

    @property
    def result_types(self) -> tuple[Any, ...]:
        return self.type if isinstance(self.type, tuple) else (self.type,)

    @property
    def written(self) -> list[Node]:
        return leaves([self.args[position] for position in self.op.writes], Node)

    @property
    def owner(self) -> Node:
        """Return the node that owns this one's memory: the base of a view, or else itself."""
        return self.args[0] if self.op is VIEW else self

    @property
    def is_symbolic(self) -> bool:
        return is_symbolic(self.type) or is_symbolic(self.args)

    @property
    def uses_rng(self) -> bool:
        """Whether this call may consume random numbers. Attention does so only for dropout."""
        op = self.op
        if op.is_custom or not op.is_random or "dropout_p" not in op.parameters:
            return op.is_random
        return self.args[op.parameters.index("dropout_p")] != 0

    def rewired(self, replacements: Mapping[Node, Node]) -> Node:
        """Return this node with some inputs replaced, or itself if none is."""
        if all(replacements.get(node, node) is node for node in self.inputs):
            return self
        args = map_leaves(self.args, Node, lambda node: replacements.get(node, node))
        return Node(self.op, args, self.type, self.location)

    def __repr__(self) -> str:
        return f"<{self.op}: {self.type}>"


@dataclass
class Graph:
    inputs: list[Node] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)  # in running order, without the inputs
    outputs: list[Node] = field(default_factory=list)

    @property
    def sizes(self) -> Node | None:
        """Return the input that holds the values of the symbols, if the graph is symbolic."""
        return self.inputs[-1] if self.inputs and self.inputs[-1].type is list else None

    def add(
        self, op: Op, args: tuple[Any, ...], type: ValueType, location: Location = UNKNOWN_LOCATION
    ) -> Node:
        node = Node(op, args, type, location)
        self.nodes.append(node)
        return node

    def add_with_results(
        self, op: Op, args: tuple[Any, ...], types: Sequence[Any], location: Location
    ) -> list[Node]:
        """Add an op, and return a node for each of its results."""
        if len(types) == 1:
            return [self.add(op, args, types[0], location)]
        node = self.add(op, args, tuple(types), location)
        return [self.add(PICK, (node, i), type, location) for i, type in enumerate(types)]
