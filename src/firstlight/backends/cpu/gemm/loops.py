"""The blocked loops of a GEMM, ``C = addend + A @ B``, in the terms of BLIS.

A work item is an MC x NR block of C. For each KC slice of K, a KC x NR panel of B is packed into
the workspace, where it stays in L1 while the micro-kernel passes over it, MR rows of A at a time.
The micro-kernel broadcasts single elements of A, so A is packed only if it is column-major, or
is the im2row matrix of an image.
Nothing that is packed here outlives the call, but B may arrive prepacked.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from firstlight.backends.cpu.gemm.microkernel import (
    CACHE_LINE,
    MR,
    SHORT_MR,
    MicrokernelArguments,
    panel_columns,
    panel_lines,
    prefetched_rows,
)
from firstlight.backends.cpu.llvm.builder import KERNEL_PARAMETERS, Function, Integer, Module
from firstlight.backends.cpu.llvm.vectors import Vectors
from firstlight.backends.cpu.target import Target

BATCH_DIMS = 3
BLOCK_BYTES = 3 << 17  # An MC x KC block of A fills most of L2.
MIN_KC = 8  # MC is chosen as if KC were at least this large.
_PACKED_COLUMNS = 8  # Packing reads this many columns of A at a time.
_MANY_PANELS = 16  # With more panels, missing the cache on A once costs less than prefetching it.


def panel_bytes(target: Target) -> int:
    """A panel fills L1, unless that makes KC so small that C is stored too often."""
    return max(1 << 15, 256 * panel_lines(target) * CACHE_LINE)


class Arguments(NamedTuple):
    """The first words of a GEMM's ``%args``. Row (rs) and column (cs) strides are in bytes.

    They are followed by the batch sizes except the first, the batch strides of each of the four
    matrices, and the arguments of the packing routine.
    """

    m: Any
    n: Any
    k: Any
    a: Any
    b: Any
    addend: Any  # This is 0 if there is no addend.
    c: Any
    rs_a: Any
    cs_a: Any
    rs_b: Any
    cs_b: Any
    rs_addend: Any
    rs_c: Any
    routine: Any  # This is the packing routine for B, or BLAS, or 0 if B is prepacked.
    im2row: Any = 0  # If not 0, this routine packs the rows of A from an image.
    mc: Any = 0
    kc: Any = 0
    sum_lines: Any = 0
    tall_kernel: Any = 0
    short_kernel: Any = 0
    edge_tall_kernel: Any = 0  # The edge kernels compute the last panel.
    edge_short_kernel: Any = 0
    dot_columns: Any = 0  # These last columns would fill too little of a vector.
    dot_kernel: Any = 0


_BATCH_SIZES = len(Arguments._fields)
_BATCH_STRIDES = _BATCH_SIZES + BATCH_DIMS - 1
EXTRA_ARGUMENTS = _BATCH_STRIDES + 4 * BATCH_DIMS


def im2row_stride(kc: Integer, dtype: torch.dtype) -> Integer:
    """A packed row has a spare cache line, because packing stores whole lines."""
    return kc * dtype.itemsize + CACHE_LINE


def read_arguments(function: Function) -> Arguments:
    return Arguments(*[function.argument(i) for i in range(len(Arguments._fields))])


def batch_matrices(function: Function, args: Arguments, number: Integer) -> list[Integer]:
    """Return the addresses of A, B, the addend and C for one matmul of the batch."""
    addresses = [args.a, args.b, args.addend, args.c]
    for dim in reversed(range(BATCH_DIMS)):
        position = number
        if dim:
            size = function.argument(_BATCH_SIZES + dim - 1)
            position, number = number % size, number // size
        for i in range(4):
            addresses[i] += position * function.argument(_BATCH_STRIDES + i * BATCH_DIMS + dim)
    return addresses


def write_gemm(module: Module, name: str, dtype: torch.dtype) -> None:
    _Loops(module.define(name, KERNEL_PARAMETERS), dtype).write()


def write_prepacking(module: Module, name: str, dtype: torch.dtype) -> None:
    """Pack B into C, as K x NR panels that start ``rs_c`` bytes apart."""
    function = module.define(name, KERNEL_PARAMETERS)
    args, nr = read_arguments(function), panel_columns(module.target, dtype)
    with function.loop("%begin", "%end") as panels:
        column, target = panels.index * nr, args.c + panels.index * args.rs_c
        _pack(args.routine, args.b, 0, args.k, column, (args.n - column).at_most(nr), target)


def _pack(routine: Integer, *panel: Integer | int) -> None:
    """``panel`` has the fields of ``packing._Panel``."""
    routine.function.call_address(routine, ("ptr", "%args"), *[("i64", x) for x in panel])


class _Block(NamedTuple):
    """An MC x KC block of A at row ``ic`` and column ``pc``, and the matrices that it meets."""

    ic: Integer
    mc: Integer
    pc: Integer
    kc: Integer
    a: Integer
    b: Integer
    addend: Integer  # After the first slice of K, this is C itself.
    rs_addend: Integer
    c: Integer


class _Loops:
    def __init__(self, function: Function, dtype: torch.dtype) -> None:
        self._function = function
        self._dtype = dtype
        self._target = target = function.module.target
        self._nr = panel_columns(target, dtype)
        self._args = read_arguments(function)
        self._panel = function.scratch(panel_bytes(target))
        self._dot_panel = function.scratch(panel_bytes(target) // 2)
        self._packs_a = self._args.cs_a > dtype.itemsize
        # Packed A has one spare column, and its rows are rounded up to a multiple of MR.
        spare = BLOCK_BYTES // MIN_KC + panel_bytes(target)
        self._packed_a = function.scratch(BLOCK_BYTES + spare)
        self._zeros = function.scratch(self._nr * dtype.itemsize)
        words = len(MicrokernelArguments._fields)
        self._kernel_args = function.entry_value(f"alloca [{words} x i64]")

    def write(self) -> None:
        function, args = self._function, self._args
        Vectors(function, self._nr).store(self._dtype, "zeroinitializer", self._zeros)
        begin, end = Integer(function, "%begin"), Integer(function, "%end")
        panels, blocks = args.n.ceil_div(self._nr), args.m.ceil_div(args.mc)
        with function.loop(begin // panels, end.ceil_div(panels)) as outer:
            matrices = batch_matrices(function, args, outer.index // blocks)
            done = outer.index * panels
            span = (begin - begin.at_most(done), (end - done).at_most(panels))
            ic = outer.index % blocks * args.mc
            with function.loop(0, args.k.ceil_div(args.kc)) as slices:
                self._macro_kernel(self._block(matrices, ic, slices.index), *span)

    def _block(self, matrices: list[Integer], ic: Integer, k_slice: Integer) -> _Block:
        args, select = self._args, self._function.select
        a, b, addend, c = matrices
        pc, is_first = k_slice * args.kc, k_slice <= 0
        c += ic * args.rs_c
        addend = select(args.addend > 0, addend + ic * args.rs_addend, 0)
        return _Block(
            ic=ic,
            mc=(args.m - ic).at_most(args.mc),
            pc=pc,
            kc=(args.k - pc).at_most(args.kc),
            a=a + ic * args.rs_a + pc * args.cs_a,
            b=b,
            addend=select(is_first, addend, c),
            rs_addend=select(is_first, args.rs_addend, args.rs_c),
            c=c,
        )

    def _macro_kernel(self, block: _Block, begin: Integer, end: Integer) -> None:
        """Multiply a block of A by the panels of B from ``begin`` to ``end``."""
        function, args, size = self._function, self._args, self._dtype.itemsize
        select, packs_a, line = function.select, self._packs_a, CACHE_LINE // size
        with function.if_then(packs_a):
            self._pack_a(block)
        has_image = args.im2row > 0
        with function.if_then(has_image):
            _pack(args.im2row, block.a, block.pc, block.kc, block.ic, block.mc, self._packed_a)
        a = select(has_image, self._packed_a, block.a)
        rs_a = select(has_image, im2row_stride(block.kc, self._dtype), args.rs_a)
        # Each micro-kernel call prefetches some rows of the next panel of B, or some columns
        # if B is transposed.
        packs_b = args.routine > 0
        is_transposed = select(packs_b, args.cs_b, 0) > size
        step = select(is_transposed, CACHE_LINE, args.rs_b)
        some_columns = args.cs_b * panel_lines(self._target)
        piece = select(is_transposed, some_columns, step * block.kc.ceil_div(line))
        # During the first few panels, it also prefetches its rows of the next block of A.
        is_last = block.pc + block.kc >= args.k
        next_rows = block.mc * args.rs_a - block.pc * size
        next_a = block.a + select(is_last, next_rows, block.kc * size)
        next_a = select(has_image, a, next_a)
        # With many panels A needs no prefetch. If a transposed B then has more columns than these
        # calls prefetch, those for A take the rest.
        is_wide = args.n > _MANY_PANELS * self._nr
        covered = block.mc.ceil_div(MR) * panel_lines(self._target)
        helps_b = select(is_wide, select(is_transposed, self._nr, 0), 0) > covered
        self._set_args(
            k=block.kc,
            sum_lines=args.sum_lines,
            rs_a=select(packs_a, size, rs_a),
            cs_a=select(packs_a, MR * size, size),
            rs_addend=block.rs_addend,
            rs_c=args.rs_c,
            next_b_step=step,
            next_b_stride=select(is_transposed, args.cs_b, CACHE_LINE),
            next_a_stride=select(helps_b, args.cs_b, rs_a),
        )

        with function.loop(begin, end) as panels:
            column = panels.index * self._nr
            columns = (args.n - column).at_most(self._nr)
            with function.if_then(packs_b):
                _pack(args.routine, block.b, block.pc, block.kc, column, columns, self._panel)
            prepacked = block.b + column * args.cs_b + block.pc * args.rs_b
            panel = select(packs_b, self._panel, prepacked)
            wraps = panels.index + 1 >= end
            next_column = select(wraps, begin, panels.index + 1) * self._nr
            next_pc = select(wraps, block.pc + block.kc, block.pc)
            next_b = block.b + next_column * args.cs_b + next_pc * args.rs_b
            prefetched = prefetched_rows(self._target)
            next_row = ((panels.index - begin) * prefetched).at_most(MR - prefetched)

            is_edge = column + self._nr >= args.n
            dots = select(is_edge, args.dot_columns, 0)
            wide = columns - dots
            tall = select(is_edge, args.edge_tall_kernel, args.tall_kernel)
            short = select(is_edge, args.edge_short_kernel, args.short_kernel)
            with function.if_then(dots > 0):
                self._fill_dot_panel(panel, wide, dots, block.kc)
            with self._micro_panels(block.mc) as (index, row, rows):
                packed = self._packed_a + self._packed_offset(index, block.kc)
                ahead = next_a + (row + next_row) * rs_a
                left_out = (covered + index * prefetched).at_most(self._nr - prefetched)
                more_b = next_b + left_out * args.cs_b
                self._set_args(
                    m=rows,
                    a=select(packs_a, packed, a + row * rs_a),
                    next_b=next_b + index.at_most(line - 1) * piece,
                    next_a=select(helps_b, more_b, select(is_wide, self._panel, ahead)),
                )
                self._call(select(rows > SHORT_MR, tall, short), block, row, column, wide, panel)
                self._call(args.dot_kernel, block, row, column + wide, dots, self._dot_panel)

    @contextlib.contextmanager
    def _micro_panels(self, mc: Integer) -> Iterator[tuple[Integer, Integer, Integer]]:
        """Loop over the micro-panels of A, and yield the index, first row and row count of each."""
        function = self._function
        with function.loop(0, mc.ceil_div(MR), [("i64", "0")]) as loop:
            row = Integer(function, loop.carried[0])
            # For the last 7 or 8 rows, two short kernels waste less than a tall and a short one.
            takes_two = (mc - row - (MR + 1)).ult(2 * SHORT_MR - MR)
            rows = function.select(takes_two, SHORT_MR, (mc - row).at_most(MR))
            yield loop.index, row, rows
            loop.carried[0] = str(row + rows)

    def _call(
        self, kernel: Integer, block: _Block, row: Integer, column: Integer, n: Integer, b: Integer
    ) -> None:
        function, offset = self._function, column * self._dtype.itemsize
        with function.if_then(n > 0):
            addend = block.addend + row * block.rs_addend + offset
            addend = function.select(block.addend > 0, addend, self._zeros)
            self._set_args(n=n, b=b, addend=addend, c=block.c + row * self._args.rs_c + offset)
            function.call_address(kernel, ("ptr", self._kernel_args))

    def _set_args(self, **arguments: Integer) -> None:
        for name, value in arguments.items():
            index = MicrokernelArguments._fields.index(name)
            pointer = self._function.gep("i64", self._kernel_args, index)
            self._function.do(f"store i64 {value}, ptr {pointer}")

    def _fill_dot_panel(self, panel: Integer, first: Integer, count: Integer, kc: Integer) -> None:
        """Transpose ``count`` columns of a panel, so that each is contiguous for the dot kernel."""
        function, dtype, size = self._function, self._dtype, self._dtype.itemsize
        scalar = Vectors(function, 1)
        with function.loop(0, count) as columns, function.loop(0, kc) as rows:
            source = panel + (rows.index * self._nr + first + columns.index) * size
            target = self._dot_panel + (columns.index * kc + rows.index) * size
            scalar.store(dtype, scalar.load(dtype, source), target)

    def _pack_a(self, block: _Block) -> None:
        """Copy a column-major block into contiguous micro-panels, a few columns at a time."""
        function, dtype, size = self._function, self._dtype, self._dtype.itemsize
        v, cs_a, kc = Vectors(function, 8), self._args.cs_a, block.kc
        with function.loop(0, kc.ceil_div(_PACKED_COLUMNS)) as groups:
            first = groups.index * _PACKED_COLUMNS
            with self._micro_panels(block.mc) as (index, row, rows):
                mask, target = v.lane_mask(rows), self._packed_a + self._packed_offset(index, kc)
                with function.loop(first, (first + _PACKED_COLUMNS).at_most(kc)) as columns:
                    source = block.a + row * size + columns.index * cs_a
                    function.prefetch(source + cs_a * _PACKED_COLUMNS, level=2)
                    column = v.load(dtype, source, mask)
                    v.store(dtype, column, target + columns.index * (MR * size))

    def _packed_offset(self, index: Integer, kc: Integer) -> Integer:
        """A micro-panel has a spare column, because packing stores vectors longer than MR."""
        return index * (kc + 1) * (MR * self._dtype.itemsize)
