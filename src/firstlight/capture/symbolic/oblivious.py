"""Decides where a size-oblivious dimension may stay so, which means that it may be 0 or 1.

Such a dimension never broadcasts. The ops here compute the same for it as for a longer one, and lay
their results out alike if their operands are row-major. Any other use narrows it to 2 and up, or
specializes it if it is smaller now.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from firstlight.ir.assumptions import Assumptions
from firstlight.ir.op import AtenOp
from firstlight.ir.sizes import may_be_small, proves
from firstlight.ir.types import Size, TensorType, contiguous_strides
from firstlight.ops.shapes import elementwise
from firstlight.ops.table import Kind, record_of
from firstlight.trees import leaves

# These give their result the strides of an operand that has no gaps.
COPIES = {"clone", "_to_copy", "sort", "zeros_like", "ones_like", "full_like", "empty_like"}
_OPS = {
    *COPIES,
    *("index", "index_select", "gather", "embedding", "nonzero", "cat", "stack", "topk"),
    *("index_add", "index_put", "_index_put_impl", "index_copy", "scatter", "scatter_add"),
    *("sum", "mean", "amax", "amin", "max", "min", "argmax", "argmin", "any", "all", "cumsum"),
    *("_softmax", "_softmax_backward_data", "_log_softmax", "_log_softmax_backward_data"),
    *("native_layer_norm", "native_layer_norm_backward", "linalg_vector_norm"),
    *("zeros", "ones", "full", "empty", "arange", "zero", "new_zeros", "new_ones", "new_full"),
    *("nll_loss_forward", "nll_loss_backward", "mse_loss", "mse_loss_backward"),
    *("slice_backward", "select_backward", "embedding_dense_backward"),
}
_FORMATS = (torch.contiguous_format, torch.preserve_format)


def small_sizes(types: Sequence[TensorType]) -> list[Size]:
    """List the sizes in these layouts that may be 0 or 1 for being size-oblivious."""
    return [n for x in types for n in (*x.shape, *x.strides, x.offset) if may_be_small(n)]


def is_oblivious(op: AtenOp, args: Sequence[Any]) -> bool:
    """Whether this call treats sizes of 0 and 1 as it does the others."""
    record, name, operands = record_of(op), op.base_name.removesuffix("_"), leaves(args, TensorType)
    if record.kind is Kind.MATMUL or name == "nonzero":
        return True  # Their results have one layout, whatever the operands'.
    if record.shape is None or (record.shape is not elementwise and name not in _OPS):
        return False
    if any(x not in _FORMATS for x in leaves(args, torch.memory_format)):
        return False
    if name == "clone":  # `contiguous` and `reshape` may not need it for a single row.
        return is_contiguous(operands[0])
    return all(map(_is_row_major, operands))


def assume_eager_strides(assumptions: Assumptions, type: TensorType, had_gaps: bool) -> None:
    """The program can see this tensor, so bound the sizes for which eager has other strides.

    An empty tensor's strides follow other rules, and a copy of a single row keeps its gaps.
    """
    sizes = small_sizes([type])
    if not is_contiguous(type) or 1 in type.shape or any(map(may_be_small, type.strides)):
        assumptions.exclude_small(sizes, least=1)
    if had_gaps or assumptions.resolved(type.numel) == 0:
        assumptions.exclude_small(sizes)


def is_contiguous(type: TensorType) -> bool:
    return type.strides == contiguous_strides(type.shape)


def _is_row_major(type: TensorType) -> bool:
    """Dimensions of size 1 count too, as torch sorts all strides to lay out a result."""
    reach: Size = 0
    for size, stride in zip(type.shape[::-1], type.strides[::-1], strict=True):
        if stride != 0:
            if not proves(stride - reach):
                return False
            reach = size * stride
    return True
