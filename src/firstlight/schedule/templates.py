"""A chain of elementwise ops that is fused once, and launched for many tensors of any length."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from firstlight.ir.expressions import Buffer
from firstlight.ir.graph import Node
from firstlight.ir.loops import Kernel
from firstlight.ir.op import Op
from firstlight.ir.types import TensorType
from firstlight.schedule.steps import Launch, Plan, Pointer, Ref, Require, Step

if TYPE_CHECKING:
    from firstlight.schedule.lower import Lowering

APPLY = Op("apply")
"""``apply(template, length, operands)``: run a template. It may write to its operands."""

LENGTH = 65_537  # stands for any length above 1


class Template:
    def __init__(self, plan: Plan, steps: Sequence[Launch | Require]) -> None:
        self.steps = steps
        self._inputs = plan.inputs
        self._outputs = [ref.buffer for ref in plan.outputs]
        self._kernels: dict[tuple[int, int], Kernel] = {}

    @classmethod
    def of(cls, plan: Plan, steps: Sequence[Step]) -> Template | None:
        """None unless all of it is flat loops."""
        flat = [
            step
            for step in steps
            if isinstance(step, Require)
            or (isinstance(step, Launch) and step.code.extents in ((1,), (LENGTH,)))
        ]
        return cls(plan, flat) if len(flat) == len(steps) and not plan.constants else None

    @property
    def can_fail(self) -> bool:
        return any(isinstance(step, Require) for step in self.steps)

    def emit(self, lowering: Lowering, node: Node) -> list[Ref]:
        _, length, operands = node.args
        assert isinstance(node.type, tuple)
        results = [lowering.allocate(type) for type in node.type if isinstance(type, TensorType)]
        refs = [*map(lowering.memory, operands), *results]
        places = dict(zip((*self._inputs, *self._outputs), (r.pointer for r in refs), strict=True))

        def place(buffer: Buffer) -> Pointer:
            if buffer not in places:
                size = length if buffer.type.numel == LENGTH else buffer.type.numel
                places[buffer] = Pointer(Buffer(TensorType(buffer.type.dtype, (size,))), 0)
            return places[buffer]

        for number, step in enumerate(self.steps):
            if isinstance(step, Require):
                lowering.emit(Require(place(step.flag).buffer, step.location))
                continue
            args = [place(pointer.buffer) for pointer in step.args]
            writes = [place(buffer).buffer for buffer in step.writes]
            lowering.emit(Launch(self._kernel(number, step.code, length), args, writes))
        return results

    def _kernel(self, number: int, kernel: Kernel, length: int) -> Kernel:
        if kernel.extents == (1,):
            return kernel
        if (number, length) not in self._kernels:
            self._kernels[number, length] = kernel._replace(extents=(length,))
        return self._kernels[number, length]
