"""Calls Fortran's ``sgemm`` or ``dgemm`` for each matmul in a batch."""

from __future__ import annotations

import torch

from firstlight.backends.cpu.gemm.loops import EXTRA_ARGUMENTS, batch_matrices, read_arguments
from firstlight.backends.cpu.llvm.builder import KERNEL_PARAMETERS, Module


def write_blas_bridge(module: Module, name: str, dtype: torch.dtype) -> None:
    """The extra arguments are the 13 of ``gemm``, with placeholders for the matrices.

    Fortran takes numbers by address. On a little-endian CPU, the address of a 64-bit word works.
    """
    function = module.define(name, KERNEL_PARAMETERS)
    args = read_arguments(function)
    operands = [function.gep("i64", "%args", EXTRA_ARGUMENTS + i) for i in range(13)]
    with function.loop("%begin", "%end") as loop:
        a, b, addend, c = batch_matrices(function, args, loop.index)
        with function.if_then(args.addend > 0), function.loop(0, args.m) as rows:
            source, target = addend + rows.index * args.rs_addend, c + rows.index * args.rs_c
            pointers = [("ptr", target.pointer), ("ptr", source.pointer)]
            length = ("i64", str(args.n * dtype.itemsize))
            function.call("llvm.memcpy.p0.p0.i64", "void", *pointers, length, ("i1", "false"))
        # Row-major ``A @ B`` is column-major ``B @ A``.
        operands[6], operands[8], operands[11] = b.pointer, a.pointer, c.pointer
        function.call_address(args.routine, *[("ptr", operand) for operand in operands])
