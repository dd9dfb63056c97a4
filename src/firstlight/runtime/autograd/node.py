"""The autograd node that stands for one part of a compiled call's backward."""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Sequence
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
    warn_once,
)
from firstlight.eager import leaf_order, shape_only
from firstlight.ir.graph import Node
from firstlight.ir.types import concrete
from firstlight.program import torch_state
from firstlight.program.backward import BackwardGraph
from firstlight.program.outputs import AttachSegment
from firstlight.program.subclasses import Wrapper, rebuild
from firstlight.runtime import build as building
from firstlight.runtime.autograd import double_backward
from firstlight.runtime.autograd.eager_graph import Run
from firstlight.runtime.autograd.saved_tensors import Saved, SavePlan, Wanted
from firstlight.runtime.autograd.tangents import tangent_unpacker
from firstlight.runtime.build import Built, Compiler

_FREED = (
    "Trying to backward through the graph a second time, with create_graph=True or an unforeseen "
    "kind of gradient. Specify retain_graph=True in the first backward."
)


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
        self.step = step
        self._location = location
        self.program: Built | None = None  # built when it is first needed
        self.eager_runs: collections.Counter[Refusal] = collections.Counter()
        self._graph = backward.graph
        self._views = [(i, type) for i, type in enumerate(backward.views) if type is not None]
        self._plan = SavePlan(step, backward, saved)
        # A second gradient flows back into the outputs that eager saves.
        self._saved_outputs = [i for i, x in enumerate(step.outputs) if x in step.watched]
        self._unlinked = [None] * len(step.inputs)
        self._make_eager = backward, results
        self._build = functools.partial(building.build_backward, compiler, backward.graph, phases)
        self._unpack = tangent_unpacker(step.backward.tangents) if step.backward.can_run else None
        self._is_flat = all(type(tree) is Node for tree in step.backward.gradients)

    def attach(self, values: list[Any], run: Run | None) -> None:
        step = self.step
        inputs = [values[i] for i in (*step.inputs, *step.dirty)]
        # What a second gradient flows into. A fence lets the program drop or change the tensor.
        sources: list[Any] = self._unlinked
        if step.backward.saving_masks:
            sources = inputs[: len(step.inputs)]
            for i in step.shown_inputs:
                if not sources[i].is_leaf:
                    sources[i] = double_backward.fence(sources[i])
        outputs = _torch.apply_function(Compiled, (self, values, run, sources), *inputs)
        for position, output in zip(step.outputs, outputs, strict=True):
            values[position] = output
        # Only now have the outputs that were changed in place got their last versions.
        saved = outputs[0].grad_fn.saved = Saved(self._plan, values)
        if run is not None:
            run.holders.append(weakref.ref(saved))

    def forward(self, ctx: Any, values: list[Any]) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.sizes = values[-1]
        outputs = tuple([values[i] for i in self.step.outputs])
        if self._saved_outputs:
            # Saving a wrapper would detach it, through its own Python.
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
            gradients = self._gradients(ctx, wanted, unpacked, tangents)
            if not _torch.keeps_graph() and saved.free(wanted) and ctx.run is not None:
                ctx.run.free(self.step.number)
        if len(self.step.leaf_order) > 1:
            leaf_order.impose(exits, self.step.leaf_order)
        return gradients

    def _gradients(self, ctx: Any, wanted: Wanted, unpacked: Any, tangents: Any) -> Sequence[Any]:
        missing = [tangent is None for tangent in tangents]
        if all(missing):
            return self._unlinked
        gradients = self._compiled_backward(ctx, unpacked, tangents, any(missing))
        if not isinstance(gradients, str):
            return gradients
        if ctx.run is None:
            raise RuntimeError(_FREED)
        self._note_eager_run(gradients)
        part = self._eager.part(ctx.run, ctx.saved, unpacked)
        return self._eager.propagate(part, tangents, wanted, (*ctx.sources, *self._outputs(ctx)))

    @functools.cached_property
    def _eager(self) -> Any:
        from firstlight.runtime.autograd.eager_backward import EagerBackward

        return EagerBackward(self.step, *self._make_eager)

    def _outputs(self, ctx: Any) -> list[torch.Tensor | None]:
        """The outputs that eager saves, while they still have this node."""
        outputs: list[torch.Tensor | None] = [None] * len(self.step.outputs)
        if self._saved_outputs and torch.is_grad_enabled():
            weak = getattr(ctx, "weak_outputs", None)
            kept = ctx.saved_tensors if weak is None else [output() for output in weak]
            for i, output in zip(self._saved_outputs, kept, strict=True):
                if output is not None and output.grad_fn is ctx:
                    outputs[i] = output
        return outputs

    def _note_eager_run(self, cause: str) -> None:
        refusal = Refusal(
            Reason.EAGER_BACKWARD, f"the backward runs eagerly, as {cause}", self._location
        )
        self.eager_runs[refusal] += 1
        count_fallback(refusal)
        if self.eager_runs[refusal] == 2:
            warn_once(f"{refusal.location}: {refusal.detail}")

    def _compiled_backward(
        self, ctx: Any, unpacked: Any, tangents: Any, lacks_tangents: bool
    ) -> Sequence[Any] | str:
        """The gradients, or why the compiled graph does not serve."""
        if torch.is_grad_enabled():
            return "create_graph=True"
        if interception := torch_state.interception():
            return f"{interception} is on"
        conditions = self.step.backward.conditions
        if conditions and not all(holds() for holds in conditions):
            return "something that a subclass's dispatch reads has changed"
        if ctx.run is not None and ctx.run.wrappers and ctx.run.has_changed_wrapper():
            return "an attribute of a saved wrapper has changed"
        sizes = ctx.sizes
        whole = self._with_zeros(tangents, sizes) if lacks_tangents else tangents
        plain = self._unpack and self._unpack(sizes, *whole)
        if plain is None:
            return "a gradient is batched, or of an unforeseen kind"
        inputs = ctx.saved.graph_inputs(unpacked)
        if inputs is None:
            return "a saved tensor has got another size, dtype or memory"
        may_differ = (lacks_tangents or _torch.is_any_autocast_enabled()) and ctx.run is not None
        if may_differ and not self._eager.is_as_recorded(
            ctx.run, ctx.saved, unpacked, tangents, whole
        ):
            return "autocast, or the lack of a gradient for some result of an op, changes its ops"
        if self._graph.sizes:
            plain = (*plain, sizes)
        program = self.program or self.build()
        try:
            with _torch.DisableAutocast():
                results = list(program(*inputs, *plain))
        except CheckFailedError:
            return "its values lead another way"
        counters.replays += 1
        for i, type in self._views:
            type = concrete(type, sizes) if type.is_symbolic else type
            results[i] = _torch.reinterpret_tensor(
                results[i], type.shape, type.strides, type.offset
            )
        if self._is_flat:
            return results
        supply = iter(results)
        return [
            None if tree is None else rebuild(tree, lambda _: next(supply))
            for tree in self.step.backward.gradients
        ]

    def _with_zeros(self, tangents: Sequence[Any], sizes: Any) -> list[Any]:
        pairs = zip(tangents, self.step.backward.tangents, strict=True)
        return [
            shape_only.zeros(concrete(tree.tensor, sizes))
            if x is None and type(tree) is Node
            else x
            for x, tree in pairs
        ]

    def build(self) -> Built:
        program: Built = building.exclusively(lambda: self.program or self._build())
        self.program = program
        return program


class Compiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *_: torch.Tensor) -> Any:
        ctx.segment, values, ctx.run, ctx.sources = call
        return ctx.segment.forward(ctx, values)

    @staticmethod
    def backward(ctx: Any, *tangents: Any) -> Any:
        segment = ctx.segment
        return None, *segment.backward(ctx, tangents), *[None] * len(segment.step.dirty)
