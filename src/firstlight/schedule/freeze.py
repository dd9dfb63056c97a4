"""Takes out of a program the steps that read only frozen weights, so that they can run once."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from firstlight.ir.expressions import Buffer
from firstlight.ir.op import AtenOp
from firstlight.ir.types import is_symbolic
from firstlight.ops.table import record_of
from firstlight.schedule.steps import Call, Gemm, LoopNest, Pack, Plan, Ref, Step


class Hoisted(NamedTuple):
    """``plan`` and ``steps`` run once on the weights, and compute what ``remaining`` reads."""

    plan: Plan
    steps: list[Step]
    remaining: list[Step]


def hoist(
    plan: Plan,
    steps: Sequence[Step],
    frozen: Collection[int],
    packing: Callable[[Gemm], Pack | None],
) -> Hoisted:
    """``frozen`` has positions among the inputs. ``packing`` says how a right operand is packed."""
    writers = Counter(buffer for step in steps for buffer in set(_results(step)))
    weights = {plan.inputs[i] for i in frozen if not plan.inputs[i].type.is_symbolic}
    fixed = {buffer for buffer in weights if buffer not in writers}
    early: list[Step] = []
    remaining: list[Step] = []
    packs: dict[Ref, Pack] = {}
    for step in steps:
        results = _results(step)
        operands = {x for x in step.buffers if x not in results and x not in plan.constants}
        are_ours = all(writers[x] == 1 and x.origin != "given" and not x.escapes for x in results)
        if operands and operands <= fixed and are_ours and _is_repeatable(step):
            early.append(step)
            fixed.update(results)
            continue
        if isinstance(step, Gemm) and step.right.buffer in fixed and (pack := packing(step)):
            if packs.setdefault(step.right, pack) is pack:
                early.append(pack)
            step = dataclasses.replace(step, right=packs[step.right].result, is_packed=True)
        remaining.append(step)

    made = dict.fromkeys(buffer for step in early for buffer in _results(step))
    needed = {buffer for step in remaining for buffer in step.buffers}
    used = {buffer for step in early for buffer in step.buffers}
    outputs = [Ref(buffer, buffer.type) for buffer in made if buffer in needed]
    for ref in outputs:
        ref.buffer.escapes = True
    inputs = [buffer for buffer in plan.inputs if buffer in used]
    return Hoisted(Plan(inputs, constants=plan.constants, outputs=outputs), early, remaining)


def _results(step: Step) -> list[Buffer]:
    if not isinstance(step, Call):
        return list(step.writes)
    results = step.results if isinstance(step.results, tuple) else (step.results,)
    return [*step.writes, *(result for result in results if isinstance(result, Buffer))]


def _is_repeatable(step: Step) -> bool:
    """Whether the step's results depend on its operands alone, and on no symbolic size."""
    if isinstance(step, LoopNest):
        places = [statement.at for statement in step.kernel.body if statement.at]
        numbers = [(at.offset, *at.strides) for at in places]
        return not is_symbolic([step.kernel.extents, numbers, [x.offset for x in step.args]])
    if isinstance(step, Gemm):
        return not is_symbolic([ref and ref.type for ref in step.matrices])
    if not isinstance(step, Call) or not isinstance(step.node.op, AtenOp):
        return False
    node = step.node
    is_pure = not (record_of(node.op).is_ordered or step.writes)
    is_symbolic_call = any(x.is_symbolic for x in (node, *node.inputs))
    return is_pure and not is_symbolic_call and len(_results(step)) == len(node.result_types)
