"""Calls to ATen, for the ops that have no lowering."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from firstlight import _torch
from firstlight.diagnostics import CheckFailedError
from firstlight.ir.evaluator import fresh_results
from firstlight.ir.graph import Node
from firstlight.ir.op import AtenOp
from firstlight.ops.table import record_of
from firstlight.schedule.steps import Call, Ref, Variable
from firstlight.trees import leaves


def aten_call(
    node: Node, args: Sequence[Any], fresh: Sequence[Ref | Variable | None], written: Sequence[Ref]
) -> Call:
    """``fresh`` receives the op's new results, and ``written`` has the arguments it changes."""
    op = node.op
    assert isinstance(op, AtenOp)
    if op.is_custom or "storage_offset" in op.parameters:
        # It may keep its operands, or look at the storage around them.
        for ref in leaves(args, Ref):
            ref.buffer.escapes = True
    elif op.base_name.endswith("_scatter"):
        args[0].buffer.escapes = True  # it copies the whole storage of its first operand

    targets = tuple(result.buffer if isinstance(result, Ref) else result for result in fresh)
    writes = [ref.buffer for ref in written]
    returns = _torch.schema_of(op.overload).returns
    if len(returns) > len(fresh) > 0 or any(result.type.kind() == "ListType" for result in returns):
        return Call(node, _flattening(node, op, len(fresh)), args, targets, writes=writes)
    positional, keywords = op.unbind(args)
    results = targets if len(targets) > 1 else next(iter(targets), None)
    function = getattr(torch, op.base_name) if record_of(op).has_fast_binding else op.function
    return Call(node, function, positional, results, keywords, writes)


def _flattening(node: Node, op: AtenOp, count: int) -> Callable[..., list[Any]]:
    def call(*args: Any) -> list[Any]:
        results = fresh_results(op, op(*args))
        if len(results) != count:
            raise CheckFailedError(f"{node.location}: {op} gave another number of results")
        return results

    return call
