"""Turns the scalar arguments that come from varying numbers into operands of their nodes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from firstlight.eager.dry_call import Trace
from firstlight.ir.graph import Node
from firstlight.ir.op import AtenOp, with_numbers
from firstlight.program.tape import Dispatched
from firstlight.trees import leaves, same_value


class Derived(NamedTuple):
    """The scalars of one torch call."""

    trace: Trace
    nodes: dict[int, Node]  # by the index of each scalar that varies
    numbers: tuple[Any, ...]  # that they come from

    def ops_in(self, part: int) -> set[Any]:
        """Return the ops that take a varying scalar in one part of the trace."""
        ops = self.trace.parts[part]
        return {func for func, places in ops if any(i in self.nodes for i in places.values())}


class NumberOperands:
    def __init__(self) -> None:
        self.known: dict[Any, Derived | None] = {}  # Equal calls share their dry calls.
        # By sequence number, the call that made an autograd node, and its part of the trace.
        self.autograd_nodes: dict[int, tuple[Derived, int]] = {}
        self._operands: dict[Node, dict[int, Node]] = {}

    def note(self, derived: Derived, part: int, entries: Sequence[Dispatched]) -> bool:
        """Pair the ops that really ran with a part of the trace. Return whether they agree."""
        trace, ops, funcs = derived.trace, derived.trace.parts[part], derived.ops_in(part)
        dry, real = [x for x in ops if x[0] in funcs], [x for x in entries if x.func in funcs]
        if [func for func, _ in dry] != [entry.func for entry in real]:
            return False
        found = {}
        for (_, places), entry in zip(dry, real, strict=True):
            node = entry.node
            if not isinstance(node.op, AtenOp) or len(node.args) != len(entry.args):
                return False
            if not all(same_value(node.args[at], trace.scalars[i]) for at, i in places.items()):
                return False
            found[node] = {at: derived.nodes[i] for at, i in places.items() if i in derived.nodes}
        self._operands.update({node: operands for node, operands in found.items() if operands})
        return True

    def apply(self) -> None:
        """Change the nodes in place. This comes last, as the retrace of sizes needs constants."""
        for node, operands in self._operands.items():
            kinds: Any = tuple([(at, type(node.args[at])) for at in operands])
            node.op = with_numbers(node.op, kinds)
            node.args = tuple([operands.get(at, arg) for at, arg in enumerate(node.args)])
            node.inputs = tuple(leaves(node.args, Node))
