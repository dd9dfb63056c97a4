"""Chooses the routine and the blocks for each matrix product, from its shape and the CPU."""

from __future__ import annotations

import math
import struct
from typing import Any

import torch

from firstlight.codegen import packing, product, tiles
from firstlight.codegen.blas import write_blas_bridge
from firstlight.codegen.jit import Routine
from firstlight.codegen.target import Target, torch_symbol
from firstlight.ir.expressions import HALF_TYPES
from firstlight.ir.graph import Node
from firstlight.schedule.steps import Launch, Multiply, Ref

_BLAS = {torch.float32: ("sgemm_", "f"), torch.float64: ("dgemm_", "d")}
_MAX_BLAS_INTEGER = 2**31 - 1

# In multiply-adds.
_WORK_FOR_A_THREAD = 100_000
_SMALL = 1 << 21  # below this, the cost of a call outweighs a vendor's tuning

_BLOCK_BYTES = 3 << 17  # most of the second cache
_FEWEST_BLOCK_ROWS = 24
_SHORTEST_RUN = 4
_DEEP = 8  # in vectors: the depth from which sums across the lanes pay
# A product with few rows waits for memory, which serves only so many rows well at a time.
_FEW_ROWS, _STREAMS = 12, 16


def leaves_to_aten(node: Node, target: Target) -> bool:
    """Whether ATen is quicker at an op that we would make of products."""
    if node.inputs[0].tensor.dtype in HALF_TYPES and target.multiplies_halves:
        return True
    if target.favours_blas and target.vector_bytes < 32:  # packing counts on loads with a mask
        return "convolution" in node.op.name or torch_symbol("sgemm_") is None
    return False


def launch_product(step: Multiply, target: Target) -> Launch:
    is_small = math.prod(step.sizes) < _SMALL and target.vector_bytes >= 32
    if target.favours_blas and not is_small:
        launch = _blas(step)
        if launch is not None:
            return launch
    return _generated(step, target)


def _byte_strides(matrix: Ref | None) -> list[int]:
    if matrix is None:
        return [0] * (product.BATCH_DIMS + 2)
    return [stride * matrix.type.dtype.itemsize for stride in matrix.type.strides]


def _arguments(step: Multiply, routine: Any, **tiling: Any) -> list[Any]:
    matrices = (step.left, step.right, step.addend, step.result)
    left, right, addend, result = strides = [_byte_strides(matrix) for matrix in matrices]
    if step.patches is not None:
        # These only guide prefetching, which takes the image for a matrix.
        right = [right[-4] // math.prod(step.patches.window), step.right.type.dtype.itemsize]
    pointers = [matrix.pointer if matrix else 0 for matrix in matrices]
    distances = (*left[-2:], *right[-2:], addend[-2], result[-2])
    given: list[Any] = [*step.sizes, *pointers, *distances, routine]
    words = product.Arguments(*given, **tiling)
    batch_strides = [stride for each in strides for stride in each[: product.BATCH_DIMS]]
    return [*words, *step.batch[1:], *batch_strides]


def _generated(step: Multiply, target: Target) -> Launch:
    rows, columns, depth = step.sizes
    dtype = step.result.type.dtype
    width = tiles.panel_columns(target, dtype)
    unit = 8 if step.patches is None else math.prod(step.patches.window)
    most = max(product.panel_bytes(target) // (width * dtype.itemsize * unit), 1) * unit
    if rows <= _FEW_ROWS and step.patches is None and step.right.type.strides[-1] == 1:
        most = _STREAMS if columns > 4 * width else most
    block_depth = _even_share(depth, -(-depth // most), unit)

    panels = math.prod(step.batch) * -(-columns // width)
    blocks = -(-rows * block_depth * dtype.itemsize // _BLOCK_BYTES)
    threads = torch.get_num_threads()
    while (
        blocks * panels < 8 * threads
        and (blocks * math.prod(step.batch)) % threads
        and rows >= (blocks + 1) * _FEWEST_BLOCK_ROWS
    ):
        blocks += 1  # few panels, of which the last may be narrow, would not share out evenly
    block_rows = _even_share(rows, blocks, 2)

    pack, extra = _packing(step, width)
    sizes = {"block_rows": block_rows, "block_depth": block_depth}
    args = [*_arguments(step, pack, **sizes, **_tiles(step, target)), *extra]
    items = panels * -(-rows // block_rows)
    grain = -(-_WORK_FOR_A_THREAD // (block_rows * width * depth))
    return Launch(Routine(product.write_product, dtype), args, step.writes, items, grain)


def _tiles(step: Multiply, target: Target) -> dict[str, Any]:
    """The tile functions that a product needs, under their names among its arguments."""
    dtype, (_, columns, depth) = step.result.type.dtype, step.sizes
    lanes, width = target.vector_bytes // dtype.itemsize, tiles.panel_columns(target, dtype)
    chosen: dict[str, Any] = {}
    last, thin = (columns - 1) % width + 1, columns % lanes
    if 0 < thin <= lanes // 2 and depth >= _DEEP * lanes and step.left.type.strides[-1] == 1:
        chosen.update(thin_columns=thin, thin_tile=Routine(tiles.write_thin_tile, dtype))
        last -= thin
    for prefix, filled in (("", width if columns > width else 0), ("last_", last)):
        for name, rows in (("tall", tiles.TILE_ROWS), ("short", tiles.SHORT_TILE_ROWS)):
            shape = tiles.TileShape(dtype, rows, -(-filled // lanes))
            chosen[f"{prefix}{name}_tile"] = Routine(tiles.write_tile, shape) if filled else 0
    return chosen


def _even_share(total: int, parts: int, unit: int) -> int:
    return -(-total // (parts * unit)) * unit


def _packing(step: Multiply, width: int) -> tuple[Routine, list[int]]:
    type, patches = step.right.type, step.patches
    if patches is None:
        write = packing.write_row_packing if type.strides[-1] == 1 else packing.write_column_packing
        return Routine(write, type.dtype), []
    images, (image, row, column) = type.shape[-3], type.strides[-3:]
    rows, columns = patches.result
    across, down = patches.stride[1] * column, patches.stride[0] * row
    lines_run_on = rows == 1 or down == columns * across
    if lines_run_on and (images == 1 or image == rows * columns * across):
        run = width
    else:
        run = math.gcd(rows * columns if lines_run_on else columns, width)
    has_runs = run >= _SHORTEST_RUN and across in (1, 2)
    options = packing.PatchOptions(type.dtype, *((run, across) if has_runs else (0, 0)))
    geometry = packing.PatchArguments(type.shape[-2:], type.strides[-4:-2], (row, column), *patches)
    return Routine(packing.write_patch_packing, options), [n for pair in geometry for n in pair]


def _fortran_layout(matrix: Ref) -> tuple[int, int]:
    """How Fortran sees the transpose of a matrix: its flag and its leading dimension."""
    (rows, columns), (row_step, column_step) = matrix.type.shape[-2:], matrix.type.strides[-2:]
    if column_step == 1:
        return ord("N"), max(row_step, columns)
    return ord("T"), max(column_step, rows)


def _blas(step: Multiply) -> Launch | None:
    name, code = _BLAS[step.result.type.dtype]
    routine = torch_symbol(name)
    if routine is None or step.patches is not None:
        return None
    a, b, c = map(_fortran_layout, (step.right, step.left, step.result))
    rows, columns, depth = step.sizes
    if max(rows, columns, depth, a[1], b[1], c[1]) > _MAX_BLAS_INTEGER:
        return None
    alpha = int.from_bytes(struct.pack(code, 1.0), "little")
    beta = alpha if step.addend else 0
    args = _arguments(step, routine)
    args += (a[0], b[0], columns, rows, depth, alpha, 0, a[1], 0, b[1], beta, 0, c[1])
    items, grain = math.prod(step.batch), -(-_WORK_FOR_A_THREAD // math.prod(step.sizes))
    bridge = Routine(write_blas_bridge, step.result.type.dtype)
    launch = Launch(bridge, args, step.writes, items, grain)
    if items < torch.get_num_threads() and math.prod(step.sizes) > _WORK_FOR_A_THREAD:
        # With fewer products than threads, BLAS shares out each one itself.
        launch.grain, launch.has_own_threads = items, True
    return launch
