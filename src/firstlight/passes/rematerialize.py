"""Chooses which forward values a backward saves, and which it computes again.

Saving a value costs its bytes. Computing it again costs its work, also counted in bytes, and needs
its operands. The cheapest choice is a minimum cut.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from firstlight.ir.capabilities import Capabilities
from firstlight.ir.graph import Node
from firstlight.ir.op import CONSTANT, DERIVE, INPUT, PICK, AtenOp
from firstlight.ir.sizes import hint
from firstlight.ir.types import TensorType
from firstlight.ops.table import is_fusible
from firstlight.passes.min_cut import SINK, SOURCE, Network

_NEVER = 1 << 200
_SAVED_BYTE = 1 << 24  # the cost of saving one byte; whole numbers keep the flow exact
_CHECKPOINT_PENALTY = 1 << 20
_BUDGET_SEARCH_STEPS = 9


def choose_saved(savers: Sequence[Saver], memory_budget: float) -> list[list[Node]]:
    """Choose the values that each backward saves. The budget is a share of the default bytes."""

    def cuts(price_of_work: float, is_on_budget: bool) -> tuple[list[list[Node]], int]:
        choices = [saver.cut(price_of_work, is_on_budget) for saver in savers]
        pairs = zip(savers, choices, strict=True)
        costly = {node for saver, saved in pairs for node in saved if node not in saver.free}
        return choices, sum(hint(node.tensor.nbytes) for node in costly)

    best, size = cuts(1.0, is_on_budget=False)
    if memory_budget >= 1:
        return best
    # Make work cheaper until the saved bytes fit.
    limit, low, high = memory_budget * size, -20.0, 0.0
    best, size = cuts(0.0, is_on_budget=True)
    for _ in range(_BUDGET_SEARCH_STEPS if size < limit else 0):
        middle = (low + high) / 2
        trial, size = cuts(2**middle, is_on_budget=True)
        if size <= limit:
            best, low = trial, middle
        else:
            high = middle
    return best


@dataclass
class Saver:
    """The cut for one backward. The collections hold nodes that own their memory, never views."""

    needed: Collection[Node]  # read by the backward
    free: Collection[Node]  # alive in any case, so saving them costs nothing
    checkpointed: Collection[Node]
    caps: Capabilities

    def _candidates(self, is_on_budget: bool) -> list[Node]:
        found = dict.fromkeys(self.needed)
        pending = list(found)
        while pending:
            node = pending.pop()
            if node not in self.free and self._can_repeat(node, is_on_budget):
                for operand in node.inputs:
                    if operand.owner not in found:
                        found[operand.owner] = None
                        pending.append(operand.owner)
        return list(found)

    def _can_repeat(self, node: Node, is_on_budget: bool) -> bool:
        if node.op in (INPUT, DERIVE) or node.uses_rng:
            return False
        if is_on_budget or node in self.checkpointed:
            return True
        # A checkpoint's values come from the program's tensors, which may have changed by then.
        owners = (operand.owner for operand in node.inputs)
        if self.checkpointed and any(x in self.free or x in self.checkpointed for x in owners):
            return False
        if not isinstance(node.op, AtenOp):
            return True
        return not node.inputs or is_fusible(node, self.caps)

    def cut(self, price_of_work: float, is_on_budget: bool) -> list[Node]:
        candidates = self._candidates(is_on_budget)
        # Each value has two vertices: "it is computed in the backward" and "it is available".
        computed = {node: 2 + 2 * i for i, node in enumerate(candidates)}
        network = Network(2 + 2 * len(candidates))
        for node, vertex in computed.items():
            network.connect(vertex, vertex + 1, self._cost_of_saving(node, is_on_budget))
            if node in self.free or not self._can_repeat(node, is_on_budget):
                network.connect(SOURCE, vertex, _NEVER)
                continue
            if node not in self.checkpointed:
                work = _work(node, self.caps) * price_of_work
                network.connect(SOURCE, vertex, int(work * _SAVED_BYTE))
            for operand in node.inputs:
                network.connect(computed[operand.owner] + 1, vertex, _NEVER)
        for node in self.needed:
            network.connect(computed[node] + 1, SINK, _NEVER)
        in_backward = network.sink_side()
        return [node for node, v in computed.items() if in_backward[v + 1] and not in_backward[v]]

    def _cost_of_saving(self, node: Node, is_on_budget: bool) -> int:
        if node in self.free:
            return 0
        if not isinstance(node.type, TensorType) or node.op is CONSTANT:
            return _NEVER
        penalty = _CHECKPOINT_PENALTY if node in self.checkpointed else 1
        least = self.caps.min_copy_cost if node.op is INPUT and not is_on_budget else 1
        return max(hint(node.type.nbytes), least) * _SAVED_BYTE * penalty


def _work(node: Node, caps: Capabilities) -> float:
    operands = [x.type.converted(hint) for x in node.inputs if isinstance(x.type, TensorType)]
    if node.op is PICK or not operands:
        return 0
    result = next(iter(node.result_types), None)
    largest = max(operands, key=lambda type: type.nbytes)
    if not isinstance(result, TensorType):
        return largest.nbytes
    result = result.converted(hint)
    if isinstance(node.op, AtenOp) and not is_fusible(node, caps):
        # An m by k by n matmul has operands and a result whose sizes multiply to (mkn) squared.
        sizes = sorted(type.numel for type in operands)[-2:]
        return largest.nbytes + math.sqrt(math.prod(sizes) * result.numel) * caps.multiply_cost
    if isinstance(node.type, tuple) or result.numel < largest.numel:
        return largest.nbytes * caps.reduced_byte_cost
    return result.nbytes * caps.fused_byte_cost
