"""Calls a Fortran ``?gemm`` for each product of a batch."""

from __future__ import annotations

import torch

from firstlight.backends.cpu.gemm.loops import EXTRA_ARGUMENTS, batch_matrices, read_arguments
from firstlight.backends.cpu.llvm.builder import KERNEL_PARAMETERS, Module


def write_blas_bridge(module: Module, name: str, dtype: torch.dtype) -> None:
    """The extra arguments are gemm's 13, with anything in place of the matrices.

    Fortran takes numbers by address, and the low end of a word serves.
    """
    function = module.define(name, KERNEL_PARAMETERS)
    args = read_arguments(function)
    operands = [function.element("i64", "%args", EXTRA_ARGUMENTS + i) for i in range(13)]
    with function.loop("%begin", "%end") as loop:
        left, right, addend, result = batch_matrices(function, args, loop.index)
        with function.when(args.addend > 0), function.loop(0, args.rows) as rows:
            source, target = (
                addend + rows.index * args.addend_row,
                result + rows.index * args.result_row,
            )
            ends = [("ptr", target.pointer), ("ptr", source.pointer)]
            length = ("i64", str(args.columns * dtype.itemsize))
            function.call("llvm.memcpy.p0.p0.i64", "void", *ends, length, ("i1", "false"))
        # Row-major ``left @ right`` is column-major ``right @ left``.
        operands[6], operands[8], operands[11] = right.pointer, left.pointer, result.pointer
        function.call_address(args.routine, *[("ptr", operand) for operand in operands])
    function.do("ret void")
