"""Calls to ATen, for the ops that have no lowering."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from firstlight import _torch
from firstlight.diagnostics import CheckFailedError
from firstlight.ir.evaluator import fresh_results
from firstlight.ir.graph import Node, leaves, map_nodes
from firstlight.ir.op import AtenOp
from firstlight.ops import result_types
from firstlight.schedule.lower import Lowered, Lowering
from firstlight.schedule.steps import Call, Ref

# Their Python bindings take the schema's arguments and reach the same overload, in half the time.
_BOUND = frozenset({
    "aten._scaled_dot_product_flash_attention_for_cpu.default",
    "aten.addmm.default",
    "aten.baddbmm.default",
    "aten.bmm.default",
    "aten.convolution.default",
    "aten.mm.default",
})  # fmt: skip


def lower_call(lowering: Lowering, node: Node) -> Sequence[Lowered]:
    op = node.op
    assert isinstance(op, AtenOp)
    args = list(node.args)
    for position in op.writes:
        (args[position],) = map_nodes([args[position]], lambda x: lowering.writable(x, node))
    args = list(map_nodes(args, lowering.argument))
    written: list[Ref] = leaves([args[position] for position in op.writes], Ref)
    if not op.name.startswith("aten.") or "storage_offset" in op.parameters:
        # It may keep its operands, or look at the storage around them.
        for ref in leaves(args, Ref):
            ref.buffer.escapes = True
    elif op.base_name.endswith("_scatter"):
        args[0].buffer.escapes = True  # it copies all of that storage

    types = result_types(node)
    fresh = lowering.receivers(types[: len(types) - len(written)])
    targets = tuple(result.buffer if isinstance(result, Ref) else result for result in fresh)
    writes = [ref.buffer for ref in written]
    returns = _torch.schema_of(op.overload).returns
    if len(returns) > len(fresh) > 0 or any(result.type.kind() == "ListType" for result in returns):
        lowering.emit(Call(node, _flattening(node, op, len(fresh)), args, targets, writes=writes))
    else:
        positional, keywords = op.unbind(args)
        results = targets if len(targets) > 1 else next(iter(targets), None)
        lowering.emit(Call(node, _function(op), positional, results, keywords, writes))
    return [*fresh, *written]


def _function(op: AtenOp) -> Callable[..., Any]:
    if op.name in _BOUND:
        return getattr(torch, op.name.split(".")[1])
    return op.function


def _flattening(node: Node, op: AtenOp, count: int) -> Callable[..., list[Any]]:
    def call(*args: Any) -> list[Any]:
        results = fresh_results(op, op(*args))
        if len(results) != count:
            raise CheckFailedError(f"{node.location}: {op} gave another number of results")
        return results

    return call
