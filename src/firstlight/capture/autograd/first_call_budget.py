"""Lets a memory budget hold on the first call, which would otherwise save all that eager saves.

Autograd gets tickets in place of the tensors. If the call can be recorded and undone, it is undone
and replayed. If not, the tensors are computed again from the graph so far.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from firstlight import _torch
from firstlight.ir import evaluator
from firstlight.ir.graph import Node, leaves, map_nodes
from firstlight.ir.op import CONSTANT, INPUT, AtenOp, aten_op
from firstlight.ir.rng import RandomOps
from firstlight.ir.types import concrete
from firstlight.program import torch_state
from firstlight.program.subclasses import rebuild

if TYPE_CHECKING:
    from firstlight.capture.context import TorchHost


@dataclass
class _Ticket:
    number: int  # of the packing
    content: Any = None
    version: int = 0


class Forgetter:
    def __init__(self, host: TorchHost) -> None:
        self._host = host
        self._tickets: list[_Ticket] | None = []  # None once nothing is forgotten any more
        self._originals: dict[Node, torch.Tensor] = {}  # of the inputs that have been written
        self._draws = RandomOps()
        self._run_op, host.recorder.run = host.recorder.run, self._run
        host.recorder.before_op = self._before_op
        host.on_stop.append(self.remember)

    def pack(self, tensor: torch.Tensor) -> _Ticket:
        ticket = _Ticket(len(self._host.autograd.packed) - 1)
        if self._tickets is None:
            self._fill(ticket, tensor)
        else:
            self._tickets.append(ticket)
        return ticket

    def unpack(self, ticket: _Ticket) -> torch.Tensor:
        self.remember()
        if _torch.version_of(ticket.content) != ticket.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                "inplace operation"
            )
        return ticket.content

    def _fill(self, ticket: _Ticket, tensor: torch.Tensor) -> None:
        ticket.content = tensor.detach()
        ticket.version = _torch.version_of(tensor)

    def _before_op(self, op: AtenOp, args: tuple[Any, ...]) -> None:
        if op.is_random:
            self._draws.add(evaluator.generators_of(args))
        for target in leaves([args[position] for position in op.writes], Node):
            if target.owner.op is INPUT and target.owner not in self._originals:
                self._originals[target.owner] = evaluator.private_copy(self._olds()[target.owner])

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._tickets is not None and aten_op(func).is_random:
            return self._draws.call(self._run_op, func, args, kwargs)
        return self._run_op(func, args, kwargs)

    def _olds(self) -> dict[Any, torch.Tensor]:
        return {old.node: old.tensor for old in self._host.input_tensors.values()}

    def undo(self) -> None:
        """Put the old tensors and the generators back as the call found them."""
        self._tickets = None
        for old in self._host.input_tensors.values():
            if old.node in self._originals:
                old.tensor.data.copy_(self._originals.pop(old.node))
            if _torch.version_of(old.tensor) != old.version:
                _torch.set_versions((old.tensor,), (old.version,))
        self._draws.give_back()

    def remember(self) -> None:
        tickets, self._tickets = self._tickets, None
        host = self._host
        host.recorder.before_op = None
        if tickets:
            with host.pause(), torch_state.restored(False, False, ()):
                with evaluator.restored_generators(self._draws.unshared_seeds()):
                    values = self._draws.again(self._run_again)
                for ticket in tickets:
                    packed = host.autograd.packed[ticket.number]
                    self._fill(ticket, rebuild(packed.value, values.__getitem__))
                    if packed.has_changed(host.recorder):
                        ticket.version = -1  # no tensor has it, so unpacking fails as in eager
        self._originals.clear()

    def _run_again(self) -> dict[Node, Any]:
        host, sizes = self._host, self._host.sizes.values
        values: dict[Node, Any] = self._olds() | self._originals
        values[host.scalars.input] = torch.tensor(host.scalars.input_tensors, dtype=torch.float64)
        for node in host.recorder.graph.nodes[: host.forward_length]:
            args = map_nodes(node.args, values.__getitem__)
            if node.op is CONSTANT:
                values[node] = evaluator.private_copy(args[0])
            elif isinstance(node.op, AtenOp) and node.op.writes:
                results = evaluator.fresh_results(node.op, node.op(*concrete(args, sizes)))
                values[node] = results if isinstance(node.type, tuple) else results[0]
            else:
                values[node] = evaluator.evaluate(node, args, sizes)
        return values
