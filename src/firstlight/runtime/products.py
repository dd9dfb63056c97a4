"""Chooses the routine for each matrix product, by rule from its shape and the CPU.

``lower_product`` is the one entry. A routine emits the steps that compute the bare product and
returns it as a lazy value, so the bias and whatever follows fuse into the next kernel.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from firstlight import _torch
from firstlight.codegen.jit import host_target
from firstlight.codegen.target import torch_symbol
from firstlight.ir.expressions import Value
from firstlight.ir.graph import Node
from firstlight.ir.types import TensorType
from firstlight.ops import fits_kernels
from firstlight.schedule.lower import Lowered, Lowering
from firstlight.schedule.steps import Call, Launch, Ref

_PRODUCTS = ("aten.mm.default", "aten.bmm.default")
_PRODUCTS_WITH_BIAS = ("aten.addmm.default", "aten.baddbmm.default")
_BLAS = {torch.float32: ("sgemm_", "f"), torch.float64: ("dgemm_", "d")}
_MAX_BLAS_INTEGER = 2**31 - 1

# In multiply-adds. Above the first, oneDNN repays its overhead on a CPU that MKL does not favour.
_ONEDNN_PAYS = 3_000_000
_WORK_FOR_A_THREAD = 100_000
_FEWEST_ROWS = 8  # a product with fewer is bound by memory, and takes as long as one with these


class Product(NamedTuple):
    """``beta * bias + alpha * (left @ right)``, with or without a batch dimension."""

    node: Node
    left: Node
    right: Node
    bias: Node | None = None
    beta: Any = 0
    alpha: Any = 1

    @property
    def sizes(self) -> tuple[int, int, int]:
        """Rows, columns and depth."""
        return *self.node.tensor.shape[-2:], self.left.tensor.shape[-1]  # type: ignore[return-value]


def lower_product(lowering: Lowering, node: Node) -> Lowered:
    """The result of a matrix product, or None to leave the node to ATen."""
    if node.op.name in _PRODUCTS:
        product = Product(node, *node.args)
    elif node.op.name in _PRODUCTS_WITH_BIAS:
        bias, left, right, beta, alpha = node.args
        product = Product(node, left, right, bias, beta, alpha)
    else:
        return None
    if not all(fits_kernels(x.type) for x in (node, *node.inputs)):
        return None
    if not all(isinstance(x, (int, float)) for x in (product.beta, product.alpha)):
        return None
    for routine in _ROUTINES:
        result = routine(lowering, product)
        if result is not None:
            return result
    return None


def _with_epilogue(lowering: Lowering, product: Product, bare: Value) -> Lowered:
    result = bare if product.alpha == 1 else bare * product.alpha
    if product.bias is not None and product.beta != 0:
        bias = lowering.value(product.bias)
        result = result + (bias if product.beta == 1 else bias * product.beta)
    return lowering.finish(result, product.node.tensor)


def _is_plain(product: Product) -> bool:
    return product.alpha == 1 and (product.bias is None or product.beta == 0)


def _onednn(lowering: Lowering, product: Product) -> Lowered:
    rows, columns, depth = product.sizes
    type, right = product.node.tensor, product.right.tensor
    if (
        type is not TensorType(torch.float32, (rows, columns))
        or max(rows, _FEWEST_ROWS) * columns * depth < _ONEDNN_PAYS
        or not right.is_dense
        or product.left.tensor.strides != (depth, 1)
        or not host_target().cpu.startswith("znver")
        or not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled)
    ):
        return None
    weight = lowering.memory(product.right)
    transposed = TensorType(type.dtype, (columns, depth), right.strides[::-1], weight.type.offset)
    bias = product.bias
    adds_bias = (
        bias is not None
        and product.alpha == product.beta == 1
        and (bias.tensor.shape, bias.tensor.strides) == ((columns,), (1,))
    )
    args = [
        lowering.memory(product.left),
        Ref(weight.buffer, transposed),
        lowering.memory(bias) if bias is not None and adds_bias else None,
        *("none", (), ""),
    ]
    result = lowering.allocate(type, "result")
    lowering.emit(Call(product.node, _torch.onednn_linear(), args, result.buffer))
    if adds_bias or _is_plain(product):
        return result
    return _with_epilogue(lowering, product, lowering.load(result))


def _blas_layout(type: TensorType) -> tuple[int, int] | None:
    """How Fortran sees the transpose of a matrix: its flag and its leading dimension."""
    (rows, columns), (row_step, column_step) = type.shape[-2:], type.strides[-2:]
    if (column_step == 1 or columns == 1) and (row_step >= columns or rows == 1):
        return ord("N"), row_step if rows > 1 else columns
    if (row_step == 1 or rows == 1) and (column_step >= rows or columns == 1):
        return ord("T"), column_step if columns > 1 else rows
    return None


def _blas(lowering: Lowering, product: Product) -> Lowered:
    """Row-major ``left @ right`` is column-major ``right @ left``."""
    type = product.node.tensor
    name, code = _BLAS.get(type.dtype, ("", ""))
    routine = torch_symbol(name) if name else None
    a, b, c = (_blas_layout(x.tensor) for x in (product.right, product.left, product.node))
    rows, columns, depth = product.sizes
    if routine is None or a is None or b is None or c is None or c[0] != ord("N"):
        return None
    if max(rows, columns, depth, a[1], b[1], c[1]) > _MAX_BLAS_INTEGER:
        return None
    right, left = lowering.memory(product.right), lowering.memory(product.left)
    result = lowering.allocate(type)
    one = int.from_bytes(struct.pack(code, 1.0), "little")
    is_batched = len(type.shape) == 3
    args: list[Any] = [
        *(routine, a[0], b[0], columns, rows, depth),
        *(one, right.pointer, a[1], left.pointer, b[1]),
        *(0, result.pointer, c[1]),
        *(x.type.strides[0] * type.dtype.itemsize * is_batched for x in (right, left, result)),
    ]
    items = type.shape[0] if is_batched else 1
    # With fewer products than threads, BLAS shares out each one itself.
    work = rows * columns * depth
    grain = -(-_WORK_FOR_A_THREAD // work) if items >= torch.get_num_threads() else items
    lowering.emit(Launch("gemm", args, [result.buffer], items, grain, product.node))
    return (
        result if _is_plain(product) else _with_epilogue(lowering, product, lowering.load(result))
    )


# In order of preference. Each gives None for a product that it does not suit.
_ROUTINES: tuple[Callable[[Lowering, Product], Lowered], ...] = (_onednn, _blas)
