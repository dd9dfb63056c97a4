"""Matrix products."""

from __future__ import annotations

from firstlight.ir.expressions import Number, Value, matmul
from firstlight.ir.sizes import Sym
from firstlight.ir.types import Shape, TensorType
from firstlight.ops.split_reductions import reduce
from firstlight.ops.table import lowers
from firstlight.ops.views import reshaped, transposed


@lowers("mm.default", "bmm.default", is_heavy=True)
def product(out: TensorType, left: Value, right: Value) -> Value | None:
    return product_with_bias(out, None, left, right, beta=0, alpha=1)


@lowers("addmm.default", "baddbmm.default", is_heavy=True)
def product_with_bias(
    out: TensorType, bias: Value | None, left: Value, right: Value, *, beta: Number, alpha: Number
) -> Value | None:
    if not out.dtype.is_floating_point:
        return None
    if isinstance(alpha, Sym) or isinstance(beta, Sym):
        return None  # it may be 0 in some calls
    if alpha == 0:
        return None  # whether eager then spreads the operands' NaNs depends on its BLAS and sizes
    left, right = left.widened(), right.widened()
    if bias is not None:
        bias = None if beta == 0 else bias.widened() if beta == 1 else bias.widened() * beta
    if alpha == 1:
        return multiplied(left, right, bias)
    result = multiplied(left, right) * alpha
    return result if bias is None else result + bias


def multiplied(
    left: Value, right: Value, bias: Value | None = None, strides: Shape | None = None
) -> Value:
    """``bias + left @ right``. A matrix times a vector is a plain sum, since tiles save nothing."""
    if left.shape[-2] != 1 and right.shape[-1] != 1:
        return matmul(left, right, bias, strides=strides)
    terms = left * transposed(right)
    sums = reduce("sum", terms, [terms.rank - 1])
    result = reshaped(sums, (*terms.shape[:-2], left.shape[-2], right.shape[-1]))
    return result if bias is None else result + bias
