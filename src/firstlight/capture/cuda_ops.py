"""Declares the write that the schema of cuDNN's batch norm omits."""

from __future__ import annotations

import functools
from typing import Any

import torch

from firstlight import _torch
from firstlight.ir.op import AtenOp

BATCH_NORM = torch.ops.aten.cudnn_batch_norm.default


@functools.cache
class _UpdatingStatistics(AtenOp):
    __slots__ = ()

    def __init__(self, overload: _torch.OpOverload) -> None:
        super().__init__(overload)
        self.writes = tuple(map(self.parameters.index, ("running_mean", "running_var")))


def batch_norm_as_it_behaves(op: AtenOp, bound: list[Any]) -> AtenOp:
    """In training, cuDNN's batch norm updates the statistics that it is given."""
    given = dict(zip(op.parameters, bound, strict=True))
    updates = given["training"] and given["running_mean"] is not None
    return _UpdatingStatistics(op.overload) if updates else op
