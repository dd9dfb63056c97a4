"""The types in which eager computes."""

from __future__ import annotations

import functools

import torch

from firstlight.ir.expressions import HALF_TYPES, Operand, Value, converted
from firstlight.ir.sizes import Sym

_NUMBER_TYPES = {bool: torch.bool, int: torch.int64, Sym: torch.int64, float: torch.float32}


def _category(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else int(dtype is not torch.bool)


@functools.cache
def _promoted(operands: tuple[tuple[int, torch.dtype], ...]) -> torch.dtype:
    """A weaker operand has a say only if it is of a higher category than the stronger ones."""
    top = max(_category(dtype) for _, dtype in operands)
    strongest = max(strength for strength, dtype in operands if _category(dtype) == top)
    dtypes = [dtype for strength, dtype in operands if strength == strongest]
    return functools.reduce(torch.promote_types, dtypes)


def common_type(*operands: Operand) -> torch.dtype:
    """As ``torch.result_type``: numbers yield to 0-dimensional tensors, and those to the rest."""
    ranked = [
        (2 if x.shape else 1, x.dtype) if isinstance(x, Value) else (0, _NUMBER_TYPES[type(x)])
        for x in operands
    ]
    dtype = _promoted(tuple(ranked))
    if dtype is torch.float32 and not any(s and d.is_floating_point for s, d in ranked):
        return torch.get_default_dtype()
    return dtype


def arithmetic_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALF_TYPES else dtype


def rounded(operand: Operand, dtype: torch.dtype) -> Value:
    """An operand as it is once converted to ``dtype``, ready for arithmetic."""
    return converted(operand, dtype).widened()


def promoted(*operands: Operand) -> list[Value]:
    """The operands of an elementwise op, ready for arithmetic."""
    dtype = common_type(*operands)
    return [rounded(operand, dtype) for operand in operands]


def float_type(result: torch.dtype, *operands: Operand) -> torch.dtype:
    """The type of an op that turns integers into floats."""
    dtype = common_type(*operands)
    return dtype if dtype.is_floating_point else result
