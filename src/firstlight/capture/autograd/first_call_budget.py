"""Applies a memory budget to the first call, which would otherwise save all that eager saves.

A pack hook drops each activation. If the call can be recorded and undone, it is undone and then
replayed. Otherwise the activations are recomputed from the graph recorded so far.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from firstlight import _torch
from firstlight.capture.context import CaptureContext
from firstlight.ir import evaluator
from firstlight.ir.graph import Node
from firstlight.ir.op import CONSTANT, INPUT, AtenOp, aten_op
from firstlight.ir.rng import RandomOps
from firstlight.ir.types import concrete
from firstlight.program import torch_state
from firstlight.program.subclasses import rebuild
from firstlight.trees import leaves, map_leaves


@dataclass
class _Handle:
    number: int  # its index in `AutogradNotes.packed`
    content: Any = None
    version: int = 0

    def fill(self, tensor: torch.Tensor) -> None:
        self.content, self.version = tensor.detach(), _torch.version_of(tensor)


class ActivationDropper:
    def __init__(self, context: CaptureContext) -> None:
        self._context = context
        self._handles: list[_Handle] | None = []  # None once dropping has stopped
        self._originals: dict[Node, torch.Tensor] = {}  # copies of mutated inputs
        self._random_ops = RandomOps((), context.recorder.generators)
        self._run_op = context.recorder.hooks.run
        context.on_stop.append(self.recompute)

    def pack(self, tensor: torch.Tensor) -> _Handle:
        handle = _Handle(len(self._context.autograd.packed) - 1)
        if self._handles is None:
            handle.fill(tensor)
        else:
            self._handles.append(handle)
        return handle

    def unpack(self, handle: _Handle) -> torch.Tensor:
        self.recompute()
        if _torch.version_of(handle.content) != handle.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                "inplace operation"
            )
        return handle.content

    def before_op(self, op: AtenOp, args: tuple[Any, ...]) -> None:
        if self._handles is None:
            return
        if op.is_random:
            self._random_ops.add(evaluator.generators_of(args))
        for target in leaves([args[position] for position in op.writes], Node):
            if target.owner.op is INPUT and target.owner not in self._originals:
                self._originals[target.owner] = evaluator.private_copy(self._inputs()[target.owner])

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._handles is not None and aten_op(func).is_random:
            return self._random_ops.call(self._run_op, func, args, kwargs)
        return self._run_op(func, args, kwargs)

    def _inputs(self) -> dict[Any, torch.Tensor]:
        return {inp.node: inp.tensor for inp in self._context.input_tensors.values()}

    def undo(self) -> None:
        """Restore the input tensors and the random generators to their state before the call."""
        self._handles = None
        for inp in self._context.input_tensors.values():
            if inp.node in self._originals:
                inp.tensor.data.copy_(self._originals.pop(inp.node))
            if _torch.version_of(inp.tensor) != inp.version:
                _torch.set_versions((inp.tensor,), (inp.version,))
        self._random_ops.give_back()

    def recompute(self) -> None:
        context, handles, self._handles = self._context, self._handles, None
        if handles:
            with context.pause(), torch_state.restored(False, False, ()):
                with evaluator.restored_generators(self._random_ops.unshared_seeds()):
                    values = self._random_ops.again(self._run_again)
                for handle in handles:
                    packed = context.autograd.packed[handle.number]
                    handle.fill(rebuild(packed.value, values.__getitem__))
                    if packed.has_changed(context.recorder):
                        handle.version = -1  # Unpacking then fails, as in eager.
        self._originals.clear()

    def _run_again(self) -> dict[Node, Any]:
        context = self._context
        sizes = [symbol.captured for symbol in context.sizes.assumptions.symbols]
        values: dict[Node, Any] = self._inputs() | self._originals
        values[context.scalars.input] = torch.tensor(context.scalars.values, dtype=torch.float64)
        for node in context.recorder.graph.nodes[: context.forward_length]:
            args = map_leaves(node.args, Node, values.__getitem__)
            if node.op is CONSTANT:
                values[node] = evaluator.private_copy(args[0])
            elif isinstance(node.op, AtenOp) and node.op.writes:
                results = evaluator.fresh_results(node.op, node.op(*concrete(args, sizes)))
                values[node] = results if isinstance(node.type, tuple) else results[0]
            else:
                values[node] = evaluator.evaluate(node, args, sizes)
        return values
