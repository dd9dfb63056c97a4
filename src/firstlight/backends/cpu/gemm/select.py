"""Chooses the routine and the block sizes for each matmul, from its shape and the CPU.

Each choice is a function of plain integers. If sizes are symbolic, it is deferred to run time.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch

from firstlight.backends.cpu.gemm import loops, microkernel, packing, skinny
from firstlight.backends.cpu.gemm.blas import write_blas_bridge
from firstlight.backends.cpu.jit import KernelSpec
from firstlight.backends.cpu.target import Target, torch_symbol
from firstlight.diagnostics import CheckFailedError
from firstlight.ir.expressions import HALF_TYPES, Buffer, Im2col
from firstlight.ir.graph import Node
from firstlight.ir.sizes import Sym, exact_quotient, hint, largest, proves, smallest
from firstlight.ir.types import Size, TensorType
from firstlight.ops.table import Kind, record_of
from firstlight.schedule.steps import Deferred, Gemm, Launch, Pack, Ref

_BLAS = {torch.float32: ("sgemm_", "f"), torch.float64: ("dgemm_", "d")}
_MAX_BLAS_INTEGER = 2**31 - 1
_POINTERS = loops.Arguments._fields.index("a")

# Work is counted in multiply-adds.
_WORK_FOR_A_THREAD = 100_000
_SMALL = 1 << 21  # For less work, the overhead of calling BLAS outweighs its tuning.

# BLAS packs both operands on every call, which does not pay off for an M or N this small.
_NARROW = 60
_NARROW_IF_PACKED = 200

# The skinny GEMM takes up to this many rows, and a B that is large enough to repay its build.
_SKINNY_M, _SKINNY_B = 12, 1 << 15

_MIN_MC = 24
_MIN_IM2COL_RUN = 4
_MIN_DOT_VECTORS = 8  # The dot kernel pays off once K is this many vectors long.
# With a small M, a GEMM is memory-bound, and hardware prefetches only so many rows of B at once.
_SMALL_M, _STREAMS = 12, 16

# Rounding error grows with the terms in a sum. These limit the terms in a micro-kernel's partial
# sum, and the number of KC slices, so that both sums are about as short as those of BLAS.
_MAX_TERMS, _MAX_NARROW_TERMS = 192, 64
_MAX_K_SLICES = 192


def leaves_to_aten(node: Node, target: Target) -> bool:
    """Return whether ATen is faster for an op that would be lowered to GEMMs."""
    if node.inputs[0].tensor.dtype in HALF_TYPES and target.multiplies_halves:
        return True
    if target.favours_blas and target.vector_bytes < 32:  # im2col needs fast masked loads.
        return record_of(node.op).kind is Kind.CONVOLUTION or torch_symbol("sgemm_") is None
    return False


def launch_gemm(step: Gemm, target: Target) -> list[Launch[KernelSpec]]:
    """Return the launches for any matmul with this signature. ``placed`` fills in their pointers.

    If there are two, each run gives one of them no threads, and so skips it.
    """
    m, few = step.sizes[0], _skinny(step, target)
    if few and proves(_SKINNY_M - m):
        return [few]
    prefers_blas = not step.is_packed and _suits_blas(step, target, _NARROW)
    many = (_blas(step) if prefers_blas else None) or _generated(step, target)
    if not few:
        return [many]
    choice = (m, few.threads, many.threads)
    few.threads, many.threads = (Deferred(_threads_by_rows, choice, i) for i in range(2))
    return [few, many]


def _threads_by_rows(m: int, skinny_threads: int, threads: int) -> tuple[int, int]:
    return (skinny_threads, 0) if m <= _SKINNY_M else (0, threads)


def _skinny(step: Gemm, target: Target) -> Launch[KernelSpec] | None:
    dtype, (m, n, k) = step.result.type.dtype, step.sizes
    if step.im2col or step.im2row or step.is_packed or target.vector_bytes < 32:
        return None
    is_along_k = step.left.type.strides[-1] == step.right.type.strides[-2] == 1
    is_long = proves(k - _MIN_DOT_VECTORS * target.vector_bytes // dtype.itemsize)
    is_wide = proves(n - skinny.NR) and hint(n * k) >= _SKINNY_B
    if not (is_along_k and is_long and is_wide and hint(m) <= _SKINNY_M):
        return None
    code, batch = KernelSpec(skinny.write_skinny_gemm, dtype), math.prod(step.batch)
    threads = _ceil_div(batch * m * n * k, _WORK_FOR_A_THREAD)
    return Launch(code, _arguments(step, 0), (), batch * _ceil_div(n, skinny.NR), threads)


def _suits_blas(step: Gemm, target: Target, narrow_m: int) -> bool:
    if step.im2col or step.im2row:
        return False
    if not target.favours_blas or target.vector_bytes < 32:
        return target.favours_blas
    m, n, _ = step.sizes
    # A symbolic size may grow, and BLAS loses less on a narrow GEMM than we do on a wide one.
    is_narrow = proves(narrow_m - m) or proves(_NARROW - n)
    return not is_narrow and hint(math.prod(step.sizes)) >= _SMALL


def packing_for(step: Gemm, target: Target) -> Pack | None:
    """Return the step that prepacks a frozen B, or None if B is better left as it is."""
    type = step.right.type
    if step.im2col or type.is_symbolic or any(type.strides[:-2]):
        return None
    if _suits_blas(step, target, _NARROW_IF_PACKED):
        return None
    (k, n), nr = type.shape[-2:], microkernel.panel_columns(target, type.dtype)
    padded_k = _round_up(k, packing.KR)
    buffer = Buffer(TensorType(type.dtype, (_round_up(n, nr) * padded_k,)))
    strides = (*type.strides[:-2], nr, padded_k)
    return Pack(step.right, Ref(buffer, TensorType(type.dtype, type.shape, strides)))


def launch_packing(step: Pack) -> Launch[KernelSpec]:
    type, (nr, padded_k) = step.source.type, step.result.type.strides[-2:]
    (k, n), (rs_b, cs_b) = type.shape[-2:], _byte_strides(step.source)[-2:]
    args = loops.Arguments._make([0] * len(loops.Arguments._fields))
    args = args._replace(n=n, k=k, b=step.source.pointer, rs_b=rs_b, cs_b=cs_b)
    rs_c = nr * padded_k * type.dtype.itemsize
    args = args._replace(c=step.result.pointer, rs_c=rs_c, routine=_matrix_packing(type))
    panels = _ceil_div(n, nr)
    return Launch(KernelSpec(loops.write_prepacking, type.dtype), args, step.writes, panels, panels)


def placed(launch: Launch[Any], step: Gemm) -> Launch[Any]:
    args = list(launch.args)
    args[_POINTERS : _POINTERS + 4] = [matrix.pointer if matrix else 0 for matrix in step.matrices]
    return dataclasses.replace(launch, args=args, writes=step.writes)


def _chosen(choose: Callable[..., Sequence[Any]], count: int, *args: Any) -> Sequence[Any]:
    """Return the ``count`` results of ``choose(*args)``, deferred if an argument is symbolic."""
    if Sym not in map(type, args):
        return choose(*args)
    return [Deferred(choose, args, index) for index in range(count)]


def _byte_strides(matrix: Ref | None) -> list[Size]:
    if matrix is None:
        return [0] * (loops.BATCH_DIMS + 2)
    return [stride * matrix.type.dtype.itemsize for stride in matrix.type.strides]


def _arguments(step: Gemm, routine: Any, **blocking: Any) -> list[Any]:
    a, b, addend, c = strides = [_byte_strides(matrix) for matrix in step.matrices]
    if step.im2col is not None:
        # With im2col, B's strides only guide prefetching, which treats the image as a matrix.
        b = [b[-4] // math.prod(step.im2col.window), step.right.type.dtype.itemsize]
    if step.im2row is not None:
        a = [0, 0]  # Each block then starts at the image's address, and packing finds its place.
    given: list[Any] = [*step.sizes, 0, 0, 0, 0, *a[-2:], *b[-2:], addend[-2], c[-2], routine]
    batch_strides = [stride for each in strides for stride in each[: loops.BATCH_DIMS]]
    return [*loops.Arguments(*given, **blocking), *step.batch[1:], *batch_strides]


def _generated(step: Gemm, target: Target) -> Launch[KernelSpec]:
    dtype = step.result.type.dtype
    nr = microkernel.panel_columns(target, dtype)
    kr = packing.KR if step.im2col is None else math.prod(step.im2col.window)
    block_bytes, im2row = loops.BLOCK_BYTES, None
    if step.im2row is not None:
        # Half a block leaves room in L2 for the image. KC is at least a cache line, so the spare
        # line of each packed row at most doubles that.
        kr, block_bytes = microkernel.CACHE_LINE // dtype.itemsize, block_bytes // 2
        im2row = KernelSpec(packing.write_im2row, dtype)
    max_kc = max(loops.panel_bytes(target) // (nr * dtype.itemsize * kr), 1) * kr
    is_b_row_major = step.im2col is None and step.right.type.strides[-1] == 1
    constants = (nr, kr, max_kc, block_bytes, dtype.itemsize, is_b_row_major)
    sizes, threads = (*step.sizes, math.prod(step.batch)), torch.get_num_threads()
    mc, kc, sum_lines, items, threads = _chosen(_blocking, 5, *sizes, *constants, threads)
    pack, extra = _packing(step, nr)
    blocking = {"im2row": im2row or 0, "mc": mc, "kc": kc, "sum_lines": sum_lines}
    args = _arguments(step, pack, **blocking, **_microkernels(step, target))
    return Launch(KernelSpec(loops.write_gemm, dtype), [*args, *extra], (), items, threads)


@functools.lru_cache(1024)
def _blocking(
    m: int,
    n: int,
    k: int,
    batch: int,
    nr: int,
    kr: int,
    max_kc: int,
    block_bytes: int,
    itemsize: int,
    is_b_row_major: bool,
    threads: int,
) -> tuple[int, int, int, int, int]:
    """Return MC, KC (a multiple of ``kr``), ``sum_lines``, the work items and a thread count."""
    if m * n * batch == 0:
        return 0, 0, 0, 0, 0
    if is_b_row_major and m <= _SMALL_M and n > 4 * nr:
        max_kc = min(max(_STREAMS, k // _MAX_K_SLICES // kr * kr), max_kc)
    kc = _round_up(_ceil_div(k, _ceil_div(k, max_kc)), kr)
    # For a small M or N, BLAS may spread each sum over vector lanes, which makes it shorter.
    sums = _ceil_div(kc, _MAX_NARROW_TERMS if min(m, n) <= _SMALL_M else _MAX_TERMS)
    sum_lines = _ceil_div(kc * itemsize, sums * microkernel.CACHE_LINE)
    panels = batch * _ceil_div(n, nr)
    blocks = _ceil_div(m * max(kc, loops.MIN_KC) * itemsize, block_bytes)
    # A few panels, of which the last may be narrow, do not divide evenly among the threads.
    while blocks * panels < 8 * threads and blocks * batch % threads and m // _MIN_MC > blocks:
        blocks += 1
    mc = _round_up(_ceil_div(m, blocks), 2)
    items = panels * _ceil_div(m, mc)
    return mc, kc, sum_lines, items, _ceil_div(items, _ceil_div(_WORK_FOR_A_THREAD, mc * nr * k))


def _microkernels(step: Gemm, target: Target) -> dict[str, Any]:
    """Return the micro-kernels that a GEMM needs, by their field names in ``Arguments``."""
    dtype, (_, n, k) = step.result.type.dtype, step.sizes
    lanes, nr = target.vector_bytes // dtype.itemsize, microkernel.panel_columns(target, dtype)
    suits_dot = hint(k) >= _MIN_DOT_VECTORS * lanes and step.left.type.strides[-1] == 1
    dot_kernel = KernelSpec(microkernel.write_dot_kernel, dtype) if suits_dot else 0
    kernels = [
        KernelSpec(microkernel.write_microkernel, microkernel.MicrokernelShape(dtype, mr, vectors))
        for vectors in range(1, nr // lanes + 1)
        for mr in (microkernel.MR, microkernel.SHORT_MR)
    ]
    if isinstance(n, Sym) and exact_quotient(n, nr) is not None:
        n = 2 * nr  # Any number of full panels needs the same kernels.
    names = loops.Arguments._fields[loops.Arguments._fields.index("tall_kernel") :]
    chosen = _chosen(_microkernels_for, len(names), n, lanes, nr, dot_kernel, *kernels)
    return dict(zip(names, chosen, strict=True))


@functools.lru_cache(1024)
def _microkernels_for(n: int, lanes: int, nr: int, dot_kernel: Any, *kernels: Any) -> list[Any]:
    """``kernels`` has a tall and a short micro-kernel for each width, from one vector to NR."""
    dots = n % lanes if dot_kernel and n % lanes <= lanes // 2 else 0
    vectors = _ceil_div((n - 1) % nr + 1 - dots, lanes)
    full = kernels[-2:] if n > nr else (0, 0)
    edge = kernels[2 * vectors - 2 : 2 * vectors] if vectors else (0, 0)
    return [*full, *edge, dots, dot_kernel if dots else 0]


def _ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)


def _round_up(number: int, multiple: int) -> int:
    return _ceil_div(number, multiple) * multiple


def _matrix_packing(type: TensorType) -> KernelSpec:
    write = packing.write_row_packing if type.strides[-1] == 1 else packing.write_column_packing
    return KernelSpec(write, type.dtype)


def _packing(step: Gemm, nr: int) -> tuple[Any, list[Size]]:
    type, im2col = step.right.type, step.im2col
    if im2col is None:
        extra = _geometry(step.left.type, (0, 3, 1, 2), step.im2row) if step.im2row else []
        return 0 if step.is_packed else _matrix_packing(type), extra
    images, (image, row, column) = type.shape[-3], type.strides[-3:]
    height, width = im2col.result
    x_step, y_step = im2col.stride[1] * column, im2col.stride[0] * row
    # ``length`` counts the adjacent columns of B that are evenly spaced in memory.
    spans_rows = height == 1 or y_step == width * x_step
    if spans_rows and (images == 1 or image == height * width * x_step):
        length = nr
    else:
        length = height * width if spans_rows else width
    if x_step not in (1, 2):
        length = 1
    elif exact_quotient(length, nr) is not None:
        length = nr

    runs = [(nr >> i, x_step) for i in range((nr // _MIN_IM2COL_RUN).bit_length())]
    options = [packing.Im2colOptions(type.dtype, *run) for run in (*runs, (0, 0))]
    routines = [KernelSpec(packing.write_im2col, option) for option in options]
    (routine,) = _chosen(_im2col_for, 1, length, nr, *routines)
    return routine, _geometry(type, (1, 0, 2, 3), im2col)


def _geometry(type: TensorType, nchw: Sequence[int], im2col: Im2col) -> list[Size]:
    """``nchw`` has the places of images, channels, height and width in the last four dimensions."""
    shape, (image, channel, row, column) = (
        [numbers[dim - 4] for dim in nchw] for numbers in (type.shape, type.strides)
    )
    geometry = packing.Im2colArguments(shape[2:], (channel, image), (row, column), *im2col)
    return [n for pair in geometry for n in pair]


def _im2col_for(length: int, nr: int, *routines: Any) -> list[Any]:
    """The routines load runs of NR columns, NR / 2 and so on, except the last, which gathers."""
    halvings = (nr // math.gcd(length, nr)).bit_length() - 1
    return [routines[min(halvings, len(routines) - 1)]]


def _fortran_layout(matrix: Ref) -> tuple[int, Size]:
    """Return the ``trans`` flag and leading dimension that give BLAS the matrix's transpose."""
    (rows, columns), (rs, cs) = matrix.type.shape[-2:], matrix.type.strides[-2:]
    if cs == 1:
        return ord("N"), largest(rs, columns)
    return ord("T"), largest(cs, rows)


def _blas(step: Gemm) -> Launch[KernelSpec] | None:
    name, code = _BLAS[step.result.type.dtype]
    routine = torch_symbol(name)
    if routine is None:
        return None
    a, b, c = map(_fortran_layout, (step.right, step.left, step.result))
    m, n, k = step.sizes
    numbers = (m, n, k, a[1], b[1], c[1])
    if max(map(hint, numbers)) > _MAX_BLAS_INTEGER:
        return None
    alpha = int.from_bytes(struct.pack(code, 1.0), "little")
    beta = alpha if step.addend else 0
    args = _arguments(step, routine)
    args += (a[0], b[0], n, m, k, alpha, 0, a[1], 0, b[1], beta, 0, c[1])
    items, work = math.prod(step.batch), math.prod(step.sizes)
    # With fewer matmuls than threads, BLAS parallelizes each one itself.
    is_threaded = hint(items) < torch.get_num_threads() and hint(work) > _WORK_FOR_A_THREAD
    shared = smallest(items * work, 1) if is_threaded else items * work  # 0 skips an empty GEMM
    (threads,) = _chosen(_blas_threads, 1, shared, *numbers)
    bridge = KernelSpec(write_blas_bridge, step.result.type.dtype)
    return Launch(bridge, args, (), items, threads, has_own_threads=is_threaded)


def _blas_threads(work: int, *numbers: int) -> list[int]:
    if max(numbers) > _MAX_BLAS_INTEGER:
        raise CheckFailedError("a matrix is too long for BLAS")
    return [_ceil_div(work, _WORK_FOR_A_THREAD)]
