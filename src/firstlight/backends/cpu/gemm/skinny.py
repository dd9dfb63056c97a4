"""A GEMM for a few rows of A and a column-major B, as in a linear layer on a few tokens.

Packing B would cost more than multiplying by it, so vectors run along K and B is read in place.
A work item is NR columns of C.
"""

from __future__ import annotations

import torch

from firstlight.backends.cpu.gemm.loops import Arguments, batch_matrices, read_arguments
from firstlight.backends.cpu.gemm.microkernel import CACHE_LINE
from firstlight.backends.cpu.llvm.builder import KERNEL_PARAMETERS, Integer, Module
from firstlight.backends.cpu.llvm.vectors import Vectors

MR, NR = 3, 4  # With a register for each row of A and one for B, a tile takes 16.
_MAX_TERMS = 64  # A lane adds this many products, and then a new partial sum starts.


def write_skinny_gemm(module: Module, name: str, dtype: torch.dtype) -> None:
    """N must be at least NR, and K at least one vector."""
    function, size = module.define(name, KERNEL_PARAMETERS), dtype.itemsize
    args, narrow = read_arguments(function), Vectors(function, NR)
    v = Vectors(function, module.target.vector_bytes // size)
    begin, end = Integer(function, "%begin"), Integer(function, "%end")
    tiles = args.n.ceil_div(NR)
    with function.loop(begin // tiles, end.ceil_div(tiles)) as batches:
        a, b, addend, c = batch_matrices(function, args, batches.index)
        done = batches.index * tiles
        with (
            function.loop(begin - begin.at_most(done), (end - done).at_most(tiles)) as across,
            function.loop(0, args.m.ceil_div(MR)) as down,
        ):
            # The last tiles repeat some columns and rows, and store the same values again.
            column = (across.index * NR).at_most(args.n - NR)
            rows = [(down.index * MR + row).at_most(args.m - 1) for row in range(MR)]
            a_rows = [a + row * args.rs_a for row in rows]
            sums = _tile(v, dtype, args, a_rows, b + column * args.cs_b)
            with function.if_then_phi(args.addend > 0, narrow.types[dtype], sums) as sums:
                places = [addend + row * args.rs_addend + column * size for row in rows]
                sums[:] = [
                    narrow.apply("add", dtype, total, narrow.load(dtype, place))
                    for total, place in zip(sums, places, strict=True)
                ]
            for row, total in zip(rows, sums, strict=True):
                narrow.store(dtype, total, c + row * args.rs_c + column * size)


def _tile(
    v: Vectors, dtype: torch.dtype, args: Arguments, a_rows: list[Integer], b: Integer
) -> list[str]:
    """Return a vector of NR dot products for each row."""
    function, narrow, size = v.function, Vectors(v.function, NR), v.lanes * dtype.itemsize
    b_columns = [b + args.cs_b * column for column in range(NR)]
    zeros, steps = ["zeroinitializer"] * (MR * NR), args.k // v.lanes

    def accumulated(sums: list[str], step: Integer, mask: str | None = None) -> list[str]:
        offset, sums = step * size, list(sums)
        a_vectors = [v.load(dtype, row + offset, mask) for row in a_rows]
        for column, address in enumerate(b_columns):
            b_vector = v.load(dtype, address + offset, mask)
            for row, a_vector in enumerate(a_vectors):
                i = row * NR + column
                sums[i] = v.apply("fma", dtype, a_vector, b_vector, sums[i])
        return sums

    # The partial vector at the end of K starts the first sum.
    with function.if_then_phi(args.k % v.lanes > 0, v.types[dtype], zeros) as tail:
        tail[:] = accumulated(tail, steps, v.lane_mask(args.k % v.lanes))
    carried = [(narrow.types[dtype], "zeroinitializer")] * MR + [(v.types[dtype], x) for x in tail]
    next_b = b + args.cs_b * NR
    with function.loop(0, steps.ceil_div(_MAX_TERMS), carried) as parts:
        first, initial = parts.index * _MAX_TERMS, [(v.types[dtype], x) for x in parts.carried[MR:]]
        with function.loop(first, (first + _MAX_TERMS).at_most(steps), initial) as loop:
            # The next tile's columns usually follow in one piece, which memory streams fastest.
            for line in range(0, NR * size, CACHE_LINE):
                function.prefetch(next_b + loop.index * (NR * size) + line, level=2)
            loop.carried = accumulated(loop.carried, loop.index)
        sums = [_lane_sums(v, dtype, loop.carried[row * NR :][:NR]) for row in range(MR)]
        totals = [
            narrow.apply("add", dtype, *pair) for pair in zip(parts.carried, sums, strict=False)
        ]
        parts.carried = totals + zeros
    return totals


def _lane_sums(v: Vectors, dtype: torch.dtype, vectors: list[str]) -> str:
    """Sum the lanes of each of NR vectors, into one vector of NR lanes."""
    function = v.function
    while v.lanes > NR:
        half = Vectors(function, v.lanes // 2)
        parts = (range(half.lanes), range(half.lanes, v.lanes))
        vectors = [
            half.apply("add", dtype, *[v.shuffle(v.types[dtype], x, "poison", p) for p in parts])
            for x in vectors
        ]
        v = half
    while len(vectors) > 1:
        parts = (range(0, 2 * v.lanes, 2), range(1, 2 * v.lanes, 2))
        vectors = [
            v.apply("add", dtype, *[v.shuffle(v.types[dtype], x, y, p) for p in parts])
            for x, y in zip(vectors[::2], vectors[1::2], strict=True)
        ]
    return vectors[0]
