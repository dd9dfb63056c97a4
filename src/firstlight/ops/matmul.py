"""Matrix multiplication."""

from __future__ import annotations

from firstlight.ir.assumptions import Assumptions
from firstlight.ir.expressions import HALF_TYPES, Number, Value, matmul
from firstlight.ir.graph import Node
from firstlight.ir.sizes import Sym
from firstlight.ir.types import Shape, TensorType
from firstlight.ops.shapes import broadcast, same, same_shape
from firstlight.ops.split_reductions import reduce
from firstlight.ops.table import Kind, OpContext, define, lowers, shapes
from firstlight.ops.views import reshaped, transposed


def _stores_operands(node: Node) -> bool:
    return node.tensor.dtype not in HALF_TYPES  # a fused kernel widens those first


@shapes("mm bmm", may_raise=False)
def _mm_shape(a: Assumptions, x: TensorType, mat2: TensorType) -> Shape:
    same(a, x.shape[-1], mat2.shape[-2])
    return *same_shape(a, x.shape[:-2], mat2.shape[:-2]), x.shape[-2], mat2.shape[-1]


@shapes("baddbmm", may_raise=False)
def _addmm_shape(a: Assumptions, x: TensorType, batch1: TensorType, batch2: TensorType) -> Shape:
    return broadcast(a, [_mm_shape(a, batch1, batch2), x.shape])


define("addmm", shape=lambda a, x, mat1, mat2: _addmm_shape(a, x, mat1, mat2), may_raise=False)
define("addmm_ baddbmm_", has_fast_binding=False, stores_operands=None)


@lowers("mm.default", kind=Kind.MATMUL, has_fast_binding=True, stores_operands=_stores_operands)
@lowers("bmm.default", kind=Kind.MATMUL, has_fast_binding=True)
def mm(ctx: OpContext, left: Value, right: Value) -> Value | None:
    return addmm(ctx, None, left, right, beta=0, alpha=1)


@lowers("addmm.default", kind=Kind.MATMUL, has_fast_binding=True, stores_operands=_stores_operands)
@lowers("baddbmm.default", kind=Kind.MATMUL, has_fast_binding=True)
def addmm(
    ctx: OpContext, bias: Value | None, left: Value, right: Value, *, beta: Number, alpha: Number
) -> Value | None:
    if not ctx.out.dtype.is_floating_point:
        return None
    if isinstance(alpha, Sym) or isinstance(beta, Sym):
        return None  # either may be 0 in some calls
    if alpha == 0:
        return None  # whether eager then spreads the operands' NaNs depends on its BLAS and sizes
    left, right = left.widened(), right.widened()
    if bias is not None:
        bias = None if beta == 0 else bias.widened() if beta == 1 else bias.widened() * beta
    if alpha == 1:
        return multiplied(ctx, left, right, bias)
    result = multiplied(ctx, left, right, None) * alpha
    return result if bias is None else result + bias


def multiplied(
    ctx: OpContext, left: Value, right: Value, bias: Value | None, strides: Shape | None = None
) -> Value:
    """Compute ``bias + left @ right``. With a vector operand, a fused sum is as fast as a GEMM."""
    if left.shape[-2] != 1 and right.shape[-1] != 1:
        return matmul(left, right, bias, strides=strides)
    terms = left * transposed(right)
    sums = reduce(ctx, "sum", terms, [terms.rank - 1])
    result = reshaped(sums, (*terms.shape[:-2], left.shape[-2], right.shape[-1]))
    return result if bias is None else result + bias


@shapes("mv")
def _matrix_by_vector(a: Assumptions, x: TensorType, vec: TensorType) -> Shape:
    same(a, x.shape[1], vec.shape[0])
    return x.shape[:1]


@shapes("dot")
def _dot(a: Assumptions, x: TensorType, tensor: TensorType) -> Shape:
    same_shape(a, x.shape, tensor.shape)
    return ()
