"""The autograd node that stands for one segment of a compiled call's backward."""

from __future__ import annotations

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from firstlight import _torch
from firstlight.diagnostics import (
    CheckFailedError,
    Location,
    Phases,
    Reason,
    Refusal,
    count_fallback,
    counters,
)
from firstlight.eager import leaf_order, shape_only
from firstlight.ir import work
from firstlight.ir.graph import Node
from firstlight.ir.types import concrete
from firstlight.program import torch_state
from firstlight.program.backward import BackwardGraph
from firstlight.program.outputs import AttachSegment
from firstlight.program.subclasses import Wrapper, rebuild
from firstlight.runtime import meter
from firstlight.runtime.autograd import double_backward
from firstlight.runtime.autograd.eager_graph import Run
from firstlight.runtime.autograd.saved_tensors import Saved, SavePlan, Wanted
from firstlight.runtime.autograd.tangents import tangent_unpacker
from firstlight.runtime.build import Built, Compiler, build_backward, exclusively
from firstlight.runtime.interrupts import end_abandoned_blocks

_FREED = (
    "Trying to backward through the graph a second time, with create_graph=True or an unexpected "
    "kind of gradient. Specify retain_graph=True in the first backward."
)


class _NeedsEagerError(Exception):
    """The compiled graph cannot run this backward. The message says why."""


class CompiledSegment:
    def __init__(
        self,
        step: AttachSegment,
        backward: BackwardGraph,
        saved: list[int],
        results: dict[int, int],
        compiler: Compiler,
        phases: Phases,
        location: Location,
    ) -> None:
        self.step, self._backward, self._results, self._location = step, backward, results, location
        self.program: Built | None = None  # built when it is first needed
        self.eager_runs = Counter[Refusal]()
        self._work = work.of_nodes(step.backward.nodes)
        self.on_run: Callable[[float, Built | Refusal], None] = lambda *_: None
        self._views = [(i, type) for i, type in enumerate(backward.views) if type is not None]
        self._plan = SavePlan(step, backward, saved)
        # A double backward flows back into the outputs that eager saves.
        self._saved_outputs = [i for i, x in enumerate(step.outputs) if x in step.watched]
        self._unlinked = [None] * len(step.inputs)
        self._build = functools.partial(build_backward, compiler, backward.graph, phases)
        self._unpack = tangent_unpacker(step.backward.tangents) if step.backward.can_run else None
        self._is_flat = all(type(tree) is Node for tree in step.backward.gradients)

    def attach(self, values: list[Any], run: Run | None) -> None:
        step = self.step
        inputs = [values[i] for i in (*step.inputs, *step.dirty)]
        # A double backward flows into these. A fence lets the program free or mutate the tensor.
        sources: list[Any] = self._unlinked
        if step.backward.saving_masks:
            sources = inputs[: len(step.inputs)]
            for i in step.visible_inputs:
                if not sources[i].is_leaf:
                    sources[i] = double_backward.fence(sources[i])
        outputs = _torch.apply_function(Compiled, (self, values, run, sources), *inputs)
        for position, output in zip(step.outputs, outputs, strict=True):
            values[position] = output
        # Outputs that were mutated in place have their final versions only now.
        saved = outputs[0].grad_fn.saved = Saved(self._plan, values)
        if run is not None:
            run.holders.append(weakref.ref(saved))

    def forward(self, ctx: Any, values: list[Any]) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.sizes, ctx.on_run = values[-1], self.on_run  # another callable may replay it next
        outputs = tuple([values[i] for i in self.step.outputs])
        if self._saved_outputs:
            # Saving a wrapper subclass would detach it, which runs its `__torch_dispatch__`.
            kept = [outputs[i] for i in self._saved_outputs]
            if Wrapper in map(type, self.step.backward.tangents):
                ctx.weak_outputs = list(map(weakref.ref, kept))
            else:
                ctx.to_save = tuple(kept)
        if self.step.dirty:
            ctx.mark_dirty(*[values[i] for i in self.step.dirty])
        return outputs

    def backward(self, ctx: Any, tangents: Sequence[Any]) -> Sequence[Any]:
        saved, wanted = ctx.saved, Wanted(exits := ctx.next_functions)
        unpacked = saved.unpack(wanted) if self.step.packed and not saved.is_spent(wanted) else []
        with _torch.DisableFunctions():  # eager's nodes never call a `__torch_function__`
            saved.check(ctx, wanted)
            paused = meter.pause() if meter.running else None
            try:
                gradients = self._gradients(ctx, wanted, unpacked, tangents)
            finally:
                if paused is not None:
                    paused.set_paused(False)
            if not _torch.keeps_graph() and saved.free(wanted) and ctx.run is not None:
                ctx.run.free(self.step.number)
        if len(self.step.leaf_order) > 1:
            leaf_order.impose(exits, self.step.leaf_order)
        return gradients

    def _gradients(self, ctx: Any, wanted: Wanted, unpacked: Any, tangents: Any) -> Sequence[Any]:
        missing = [tangent is None for tangent in tangents]
        if all(missing):
            return self._unlinked
        try:
            return self._compiled_backward(ctx, unpacked, tangents, any(missing))
        except _NeedsEagerError as error:
            detail = f"the backward runs eagerly, as {error}"
        if ctx.run is None:
            raise RuntimeError(_FREED)
        refusal = Refusal(Reason.EAGER_BACKWARD, detail, self._location)
        self.eager_runs[refusal] += 1
        ctx.on_run(self._work, refusal)
        count_fallback(refusal)
        segment = self._eager.segment(ctx.run, ctx.saved, unpacked)
        return self._eager.propagate(segment, tangents, wanted, (*ctx.sources, *self._outputs(ctx)))

    @functools.cached_property
    def _eager(self) -> Any:
        from firstlight.runtime.autograd.eager_backward import EagerBackward

        return EagerBackward(self.step, self._backward, self._results)

    def _outputs(self, ctx: Any) -> list[torch.Tensor | None]:
        """Return the outputs that eager saves, if this node is still their ``grad_fn``."""
        outputs: list[torch.Tensor | None] = [None] * len(self.step.outputs)
        if self._saved_outputs and torch.is_grad_enabled():
            weak = getattr(ctx, "weak_outputs", None)
            kept = ctx.saved_tensors if weak is None else [output() for output in weak]
            for i, output in zip(self._saved_outputs, kept, strict=True):
                if output is not None and output.grad_fn is ctx:
                    outputs[i] = output
        return outputs

    def _compiled_backward(self, ctx: Any, unpacked: Any, tangents: Any, has_none: bool) -> Any:
        run, sizes, conditions = ctx.run, ctx.sizes, self.step.backward.conditions
        if torch.is_grad_enabled():
            raise _NeedsEagerError("create_graph=True")
        if interception := torch_state.interception():
            raise _NeedsEagerError(f"{interception} is on")
        if conditions and not all(holds() for holds in conditions):
            raise _NeedsEagerError("something that a subclass's dispatch reads has changed")
        if run is not None and run.wrappers and run.has_changed_wrapper():
            raise _NeedsEagerError("an attribute of a saved wrapper has changed")
        filled = self._with_zeros(tangents, sizes) if has_none else tangents
        plain = self._unpack and self._unpack(sizes, *filled)
        if plain is None:
            raise _NeedsEagerError("a gradient is batched, or of an unexpected kind")
        inputs = ctx.saved.graph_inputs(unpacked)
        if inputs is None:
            raise _NeedsEagerError("a saved tensor's size, dtype or storage has changed")
        undefined = None
        if (has_none or _torch.is_any_autocast_enabled()) and run is not None:
            is_as_recorded, undefined = self._eager.compare(
                run, ctx.saved, unpacked, tangents, filled
            )
            if not is_as_recorded and (undefined is None or not self._is_flat):
                raise _NeedsEagerError("autocast or an undefined gradient changes its ops")
        if self._backward.graph.sizes:
            plain = (*plain, sizes)
        program = self.program or self.build()
        try:
            with _torch.DisableAutocast():
                results: list[Any] = list(program(*inputs, *plain))
        except CheckFailedError:
            raise _NeedsEagerError("a check on a tensor's values has failed") from None
        for i, type in self._views:
            type = concrete(type, sizes) if type.is_symbolic else type
            layout = type.shape, type.strides, type.offset
            results[i] = _torch.reinterpret_tensor(results[i], *layout)
        if undefined is not None:
            results = [None if i in undefined else result for i, result in enumerate(results)]
            # Zeros add nothing, unless an op that eager skips multiplies them by an infinity.
            if not all(x is None or x.sum().isfinite() for x in results):
                raise _NeedsEagerError("an undefined gradient meets a value that is not finite")
        counters.replays += 1
        ctx.on_run(self._work, program)
        if self._is_flat:
            return results
        supply = iter(results)
        return [
            None if tree is None else rebuild(tree, lambda _: next(supply))
            for tree in self.step.backward.gradients
        ]

    def _with_zeros(self, tangents: Sequence[Any], sizes: Any) -> list[Any]:
        filled = list(tangents)
        for i, tree in enumerate(self.step.backward.tangents):
            if filled[i] is None and type(tree) is Node:
                filled[i] = shape_only.zeros(concrete(tree.tensor, sizes))
        return filled

    def build(self) -> Built:
        self.program = program = exclusively(lambda: self.program or self._build())
        return program


class Compiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *_: torch.Tensor) -> Any:
        ctx.segment, values, ctx.run, ctx.sources = call
        return ctx.segment.forward(ctx, values)

    @staticmethod
    def backward(ctx: Any, *tangents: Any) -> Any:
        segment = ctx.segment
        try:
            return None, *segment.backward(ctx, tangents), *[None] * len(segment.step.dirty)
        except BaseException as error:
            end_abandoned_blocks(error)
            raise
