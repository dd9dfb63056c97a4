"""A chain of elementwise ops that is fused once, and launched for many tensors of any length."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from firstlight.ir.expressions import Buffer
from firstlight.ir.loops import Kernel
from firstlight.ir.op import Op
from firstlight.ir.types import TensorType
from firstlight.schedule.steps import LoopNest, Plan, Pointer, Ref, Require

APPLY = Op("apply")
"""``apply(template, length, operands)``: run a template. It may write to its operands."""

LENGTH = 65_537  # a placeholder for any length above 1


class Template:
    def __init__(self, plan: Plan, steps: Sequence[LoopNest | Require]) -> None:
        self.steps = steps
        self._buffers = [*plan.inputs, *(ref.buffer for ref in plan.outputs)]
        self._kernels: dict[tuple[int, int], Kernel] = {}

    def instantiate(self, length: int, refs: Sequence[Ref]) -> Iterator[LoopNest | Require]:
        """``refs`` has the operands, and then the memory for the results."""
        places = dict(zip(self._buffers, (r.pointer for r in refs), strict=True))

        def place(buffer: Buffer) -> Pointer:
            if buffer not in places:
                size = length if buffer.type.numel == LENGTH else buffer.type.numel
                places[buffer] = Pointer(Buffer(TensorType(buffer.type.dtype, (size,))), 0)
            return places[buffer]

        for number, step in enumerate(self.steps):
            if isinstance(step, Require):
                yield Require(place(step.flag).buffer, step.location)
                continue
            if (number, length) not in self._kernels:
                extents = (1,) if step.kernel.extents == (1,) else (length,)
                self._kernels[number, length] = step.kernel._replace(extents=extents)
            args = [place(pointer.buffer) for pointer in step.args]
            writes = [place(buffer).buffer for buffer in step.writes]
            yield LoopNest(self._kernels[number, length], args, writes)
