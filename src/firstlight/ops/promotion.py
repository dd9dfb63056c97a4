"""Type promotion: the dtypes in which eager computes."""

from __future__ import annotations

import functools

import torch

from firstlight.ir.expressions import HALF_TYPES, Operand, RuntimeNumber, Value, converted
from firstlight.ir.sizes import Sym

_NUMBER_TYPES = {bool: torch.bool, int: torch.int64, Sym: torch.int64, float: torch.float32}
_NUMBER_TYPES[RuntimeNumber] = torch.float32


def _category(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else int(dtype is not torch.bool)


@functools.cache
def _promoted(operands: tuple[tuple[int, torch.dtype], ...]) -> torch.dtype:
    """An operand of lower priority counts only if its category (bool, int, float) is higher."""
    top = max(_category(dtype) for _, dtype in operands)
    highest = max(priority for priority, dtype in operands if _category(dtype) == top)
    dtypes = [dtype for priority, dtype in operands if priority == highest]
    return functools.reduce(torch.promote_types, dtypes)


def common_type(*operands: Operand) -> torch.dtype:
    """Like ``torch.result_type``: numbers yield to 0-d tensors, and those to other tensors."""
    ranked = [
        (2 if x.shape else 1, x.dtype) if isinstance(x, Value) else (0, _NUMBER_TYPES[type(x)])
        for x in operands
    ]
    dtype = _promoted(tuple(ranked))
    if dtype is torch.float32 and not any(p and d.is_floating_point for p, d in ranked):
        return torch.get_default_dtype()
    return dtype


def arithmetic_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALF_TYPES else dtype


def rounded(operand: Operand, dtype: torch.dtype) -> Value:
    """Round an operand to ``dtype``, and widen it again if that is half precision."""
    return converted(operand, dtype).widened()


def promoted(*operands: Operand) -> list[Value]:
    dtype = common_type(*operands)
    return [rounded(operand, dtype) for operand in operands]


def float_type(result: torch.dtype, *operands: Operand) -> torch.dtype:
    """Return the dtype in which an op such as ``exp``, which turns ints into floats, computes."""
    dtype = common_type(*operands)
    return dtype if dtype.is_floating_point else result
