"""Chooses the routine and the blocks for each matrix product, from its shape and the CPU.

Each choice is a function of plain numbers. Where those are symbolic, it is made as the graph runs.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch

from firstlight.backends.cpu.gemm import loops, microkernel, packing
from firstlight.backends.cpu.gemm.blas import write_blas_bridge
from firstlight.backends.cpu.jit import Routine
from firstlight.backends.cpu.target import Target, torch_symbol
from firstlight.diagnostics import CheckFailedError
from firstlight.ir.expressions import HALF_TYPES, Buffer
from firstlight.ir.graph import Node
from firstlight.ir.sizes import Sym, exact_quotient, hint, largest, proves
from firstlight.ir.types import Size, TensorType
from firstlight.schedule.steps import Deferred, Launch, Multiply, Pack, Ref

_BLAS = {torch.float32: ("sgemm_", "f"), torch.float64: ("dgemm_", "d")}
_MAX_BLAS_INTEGER = 2**31 - 1
_POINTERS = loops.Arguments._fields.index("left")

# In multiply-adds.
_WORK_FOR_A_THREAD = 100_000
_SMALL = 1 << 21  # below this, the cost of a call outweighs a vendor's tuning

# BLAS packs both operands in every call. These few rows or columns do not repay that.
_NARROW = 60
_NARROW_IF_PACKED = 200

_FEWEST_BLOCK_ROWS = 24
_SHORTEST_RUN = 4
_DEEP = 8  # in vectors: the depth from which sums across the lanes pay
# A product with few rows waits for memory, which serves only so many rows well at a time.
_FEW_ROWS, _STREAMS = 12, 16

# Rounding errors grow with the terms in one sum. A tile sums chains of terms in registers, and a
# product sums the blocks of its depth. These keep both sums about as short as those of BLAS.
_CHAIN, _NARROW_CHAIN = 192, 64
_MANY_BLOCKS = 192


def leaves_to_aten(node: Node, target: Target) -> bool:
    """Whether ATen is quicker at an op that we would make of products."""
    if node.inputs[0].tensor.dtype in HALF_TYPES and target.multiplies_halves:
        return True
    if target.favours_blas and target.vector_bytes < 32:  # packing counts on loads with a mask
        return "convolution" in node.op.name or torch_symbol("sgemm_") is None
    return False


def launch_product(step: Multiply, target: Target) -> Launch:
    """It serves every product with this signature, once ``placed``."""
    if not step.is_packed and _suits_blas(step, target, _NARROW):
        launch = _blas(step)
        if launch is not None:
            return launch
    return _generated(step, target)


def _suits_blas(step: Multiply, target: Target, few_rows: int) -> bool:
    if not target.favours_blas or target.vector_bytes < 32:
        return target.favours_blas
    rows, columns, _ = step.sizes
    # A symbolic extent may grow, and BLAS loses less on a narrow product than we do on a wide one.
    is_narrow = proves(few_rows - rows) or proves(_NARROW - columns)
    return not is_narrow and hint(math.prod(step.sizes)) >= _SMALL


def packing_for(step: Multiply, target: Target) -> Pack | None:
    """How a right operand that never changes is best kept, if not as it is."""
    type = step.right.type
    if step.patches or type.is_symbolic or any(type.strides[:-2]):
        return None
    if _suits_blas(step, target, _NARROW_IF_PACKED):
        return None
    (depth, columns), width = type.shape[-2:], microkernel.panel_columns(target, type.dtype)
    rows = _even_share(depth, 1, packing.SQUARE)
    buffer = Buffer(TensorType(type.dtype, (_even_share(columns, 1, width) * rows,)))
    strides = (*type.strides[:-2], width, rows)
    return Pack(step.right, Ref(buffer, TensorType(type.dtype, type.shape, strides)))


def launch_packing(step: Pack) -> Launch:
    type, (width, rows) = step.source.type, step.result.type.strides[-2:]
    (depth, columns), (right_step, right_column) = type.shape[-2:], _byte_strides(step.source)[-2:]
    words = loops.Arguments._make([0] * len(loops.Arguments._fields))._replace(
        columns=columns,
        depth=depth,
        right=step.source.pointer,
        right_step=right_step,
        right_column=right_column,
        result=step.result.pointer,
        result_row=width * rows * type.dtype.itemsize,
        routine=_matrix_packing(type),
    )
    panels = -(-columns // width)
    return Launch(
        Routine(loops.write_whole_packing, type.dtype), words, step.writes, panels, panels
    )


def placed(launch: Launch, step: Multiply) -> Launch:
    args = list(launch.args)
    args[_POINTERS : _POINTERS + 4] = [matrix.pointer if matrix else 0 for matrix in step.matrices]
    return dataclasses.replace(launch, args=args, writes=step.writes)


def _chosen(choose: Callable[..., Sequence[Any]], count: int, *args: Any) -> Sequence[Any]:
    """The ``count`` results of a choice, or what stands for them until its sizes are known."""
    if Sym not in map(type, args):
        return choose(*args)
    return [Deferred(choose, args, index) for index in range(count)]


def _byte_strides(matrix: Ref | None) -> list[Size]:
    if matrix is None:
        return [0] * (loops.BATCH_DIMS + 2)
    return [stride * matrix.type.dtype.itemsize for stride in matrix.type.strides]


def _arguments(step: Multiply, routine: Any, **tiling: Any) -> list[Any]:
    left, right, addend, result = strides = [_byte_strides(matrix) for matrix in step.matrices]
    if step.patches is not None:
        # These only guide prefetching, which takes the image for a matrix.
        right = [right[-4] // math.prod(step.patches.window), step.right.type.dtype.itemsize]
    distances = (*left[-2:], *right[-2:], addend[-2], result[-2])
    given: list[Any] = [*step.sizes, 0, 0, 0, 0, *distances, routine]
    words = loops.Arguments(*given, **tiling)
    batch_strides = [stride for each in strides for stride in each[: loops.BATCH_DIMS]]
    return [*words, *step.batch[1:], *batch_strides]


def _generated(step: Multiply, target: Target) -> Launch:
    dtype = step.result.type.dtype
    width = microkernel.panel_columns(target, dtype)
    unit = 8 if step.patches is None else math.prod(step.patches.window)
    most = max(loops.panel_bytes(target) // (width * dtype.itemsize * unit), 1) * unit
    streams = step.patches is None and step.right.type.strides[-1] == 1
    constants = (width, unit, most, dtype.itemsize, streams, torch.get_num_threads())
    block_rows, block_depth, chain_lines, items, threads = _chosen(
        _blocks, 5, *step.sizes, math.prod(step.batch), *constants
    )
    pack, extra = _packing(step, width)
    sizes = {"block_rows": block_rows, "block_depth": block_depth, "chain_lines": chain_lines}
    args = [*_arguments(step, pack, **sizes, **_tiles(step, target)), *extra]
    return Launch(Routine(loops.write_product, dtype), args, (), items, threads)


@functools.lru_cache(1024)
def _blocks(
    rows: int,
    columns: int,
    depth: int,
    batch: int,
    width: int,
    unit: int,
    most: int,
    itemsize: int,
    streams: bool,
    threads: int,
) -> tuple[int, int, int, int, int]:
    """A block's rows, depth and chains, the items of work, and the threads that they are worth."""
    if streams and rows <= _FEW_ROWS and columns > 4 * width:
        most = min(max(_STREAMS, depth // _MANY_BLOCKS // unit * unit), most)
    block_depth = _even_share(depth, -(-depth // most), unit)
    # With few rows or columns, BLAS may spread a sum over the lanes of its vectors.
    chain = _NARROW_CHAIN if min(rows, columns) <= _FEW_ROWS else _CHAIN
    chain_lines = -(-block_depth * itemsize // (-(-block_depth // chain) * microkernel.CACHE_LINE))
    panels = batch * -(-columns // width)
    blocks = -(-rows * max(block_depth, loops.SHALLOWEST_BLOCK) * itemsize // loops.BLOCK_BYTES)
    while (
        blocks * panels < 8 * threads
        and (blocks * batch) % threads
        and rows >= (blocks + 1) * _FEWEST_BLOCK_ROWS
    ):
        blocks += 1  # few panels, of which the last may be narrow, would not share out evenly
    block_rows = _even_share(rows, blocks, 2)
    items = panels * -(-rows // block_rows)
    grain = -(-_WORK_FOR_A_THREAD // (block_rows * width * depth))
    return block_rows, block_depth, chain_lines, items, -(-items // grain)


def _tiles(step: Multiply, target: Target) -> dict[str, Any]:
    """The tile functions that a product needs, under their names among its arguments."""
    dtype, (_, columns, depth) = step.result.type.dtype, step.sizes
    lanes, width = target.vector_bytes // dtype.itemsize, microkernel.panel_columns(target, dtype)
    is_deep = hint(depth) >= _DEEP * lanes and step.left.type.strides[-1] == 1
    thin = Routine(microkernel.write_thin_tile, dtype) if is_deep else 0
    by_vectors = [
        Routine(microkernel.write_tile, microkernel.TileShape(dtype, rows, vectors))
        for vectors in range(1, width // lanes + 1)
        for rows in (microkernel.TILE_ROWS, microkernel.SHORT_TILE_ROWS)
    ]
    if isinstance(columns, Sym) and exact_quotient(columns, width) is not None:
        columns = 2 * width  # any number of whole panels takes the same tiles
    names = loops.Arguments._fields[loops.Arguments._fields.index("tall_tile") :]
    chosen = _chosen(_tiles_for, len(names), columns, lanes, width, thin, *by_vectors)
    return dict(zip(names, chosen, strict=True))


def _tiles_for(columns: int, lanes: int, width: int, thin_tile: Any, *by_vectors: Any) -> list[Any]:
    """A tall and a short tile for whole panels, the same for the last, and the thin columns."""
    thin = columns % lanes if thin_tile and columns % lanes <= lanes // 2 else 0
    vectors = -(-((columns - 1) % width + 1 - thin) // lanes)
    whole = by_vectors[-2:] if columns > width else (0, 0)
    last = by_vectors[2 * vectors - 2 : 2 * vectors] if vectors else (0, 0)
    return [*whole, *last, thin, thin_tile if thin else 0]


def _even_share(total: int, parts: int, unit: int) -> int:
    return -(-total // (parts * unit)) * unit


def _matrix_packing(type: TensorType) -> Routine:
    write = packing.write_row_packing if type.strides[-1] == 1 else packing.write_column_packing
    return Routine(write, type.dtype)


def _packing(step: Multiply, width: int) -> tuple[Any, list[Size]]:
    type, patches = step.right.type, step.patches
    if patches is None:
        return 0 if step.is_packed else _matrix_packing(type), []
    images, (image, row, column) = type.shape[-3], type.strides[-3:]
    rows, columns = patches.result
    across, down = patches.stride[1] * column, patches.stride[0] * row
    lines_run_on = rows == 1 or down == columns * across
    if lines_run_on and (images == 1 or image == rows * columns * across):
        length = width
    else:
        length = rows * columns if lines_run_on else columns
    if across not in (1, 2):
        length = 1
    elif exact_quotient(length, width) is not None:
        length = width

    runs = [width >> i for i in range((width // _SHORTEST_RUN).bit_length())]
    options = [*[(run, across) for run in runs], (0, 0)]
    routines = [
        Routine(packing.write_patch_packing, packing.PatchOptions(type.dtype, *x)) for x in options
    ]
    (routine,) = _chosen(_packing_for, 1, length, width, *routines)
    geometry = packing.PatchArguments(type.shape[-2:], type.strides[-4:-2], (row, column), *patches)
    return routine, [n for pair in geometry for n in pair]


def _packing_for(length: int, width: int, *routines: Any) -> list[Any]:
    """Of those for runs of a whole panel, a half and so on, and of the last, which gathers."""
    halvings = (width // math.gcd(length, width)).bit_length() - 1
    return [routines[min(halvings, len(routines) - 1)]]


def _fortran_layout(matrix: Ref) -> tuple[int, Size]:
    """How Fortran sees the transpose of a matrix: its flag and its leading dimension."""
    (rows, columns), (row_step, column_step) = matrix.type.shape[-2:], matrix.type.strides[-2:]
    if column_step == 1:
        return ord("N"), largest(row_step, columns)
    return ord("T"), largest(column_step, rows)


def _blas(step: Multiply) -> Launch | None:
    name, code = _BLAS[step.result.type.dtype]
    routine = torch_symbol(name)
    if routine is None or step.patches is not None:
        return None
    a, b, c = map(_fortran_layout, (step.right, step.left, step.result))
    rows, columns, depth = step.sizes
    numbers = (rows, columns, depth, a[1], b[1], c[1])
    if max(map(hint, numbers)) > _MAX_BLAS_INTEGER:
        return None
    alpha = int.from_bytes(struct.pack(code, 1.0), "little")
    beta = alpha if step.addend else 0
    args = _arguments(step, routine)
    args += (a[0], b[0], columns, rows, depth, alpha, 0, a[1], 0, b[1], beta, 0, c[1])
    items, work = math.prod(step.batch), math.prod(step.sizes)
    # With fewer products than threads, BLAS shares out each one itself.
    is_shared = hint(items) < torch.get_num_threads() and hint(work) > _WORK_FOR_A_THREAD
    (threads,) = _chosen(_blas_threads, 1, 1 if is_shared else items * work, *numbers)
    bridge = Routine(write_blas_bridge, step.result.type.dtype)
    return Launch(bridge, args, (), items, threads, has_own_threads=is_shared)


def _blas_threads(work: int, *numbers: int) -> list[int]:
    if max(numbers) > _MAX_BLAS_INTEGER:
        raise CheckFailedError("a matrix is too long for BLAS")
    return [-(-work // _WORK_FOR_A_THREAD)]
