"""The autograd node that stands for one part of a compiled call's backward."""

from __future__ import annotations

import contextlib
import copy
import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from firstlight import _torch
from firstlight.capture import ambient
from firstlight.capture.assembly import AttachSegment
from firstlight.capture.autograd_graph import Part
from firstlight.capture.inputs import Edge
from firstlight.capture.subclasses import Wrapper, rebuild
from firstlight.diagnostics import CheckFailedError, Phases, counters, is_strict, warn_once
from firstlight.ir import evaluator
from firstlight.ir.graph import Node
from firstlight.ir.types import concrete
from firstlight.passes.partition import BackwardGraph
from firstlight.runtime import building, higher_order
from firstlight.runtime.building import Compiler, Executable
from firstlight.runtime.run import Run
from firstlight.runtime.tangents import tangent_unpacker

_FREED = (
    "Trying to backward through the graph a second time, with create_graph=True or an unforeseen "
    "kind of gradient. Specify retain_graph=True in the first backward."
)


class Segment:
    def __init__(
        self,
        step: AttachSegment,
        backward: BackwardGraph,
        saved: list[int],
        results: dict[int, int],
        state: ambient.Ambient,
        compiler: Compiler,
        phases: Phases,
    ) -> None:
        self.step = step
        self.program: Executable | None = None  # built when it is first needed
        self._graph = backward.graph
        self._views = [(i, type) for i, type in enumerate(backward.views) if type is not None]
        self._is_hooked = state.saved_tensor_hooks is not ambient.Hooks.NONE
        # Saving is what makes autograd check versions, which under hooks it does not.
        watched = () if self._is_hooked else step.watched
        # The graph's saved inputs come first.
        self._kept = list(dict.fromkeys((*saved, *watched)))
        outputs = zip(step.outputs, step.backward.tangents, strict=True)
        wrappers = {position for position, tree in outputs if type(tree) is Wrapper}
        self._kept_wrappers = [i for i, position in enumerate(self._kept) if position in wrappers]
        self._fenced = step.shown_inputs if step.backward.saves_tensors else []
        self._names = [
            f"Output {results[i]} of the compiled call" if i in results else "An inner value"
            for i in step.outputs
        ]
        self._saved_count = len(saved)
        self._build = functools.partial(building.build, compiler, backward.graph, phases)
        self._unpack = tangent_unpacker(step.backward.tangents)
        self._is_flat = all(type(tree) is Node for tree in step.backward.gradients)

    def attach(self, values: list[Any], run: Run | None) -> None:
        step = self.step
        inputs = [values[i] for i in (*step.inputs, *step.dirty)]
        # What a second gradient flows into. Those that the program may drop are held by a fence.
        sources = inputs[: len(step.inputs)] if step.backward.saves_tensors else []
        for i in self._fenced:
            sources[i] = higher_order.fence(sources[i])
        outputs = _torch.apply_function(Compiled, (self, values, run, sources), *inputs)
        for position, output in zip(step.outputs, outputs, strict=True):
            values[position] = output

    def forward(self, ctx: Any, values: list[Any]) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.sizes = values[-1]
        kept = [values[i] for i in self._kept]
        if self._kept_wrappers:
            # Saving an output detaches it, through a wrapper's own Python. Only its version counts.
            ctx.wrappers = {self._kept[i]: weakref.ref(kept[i]) for i in self._kept_wrappers}
            with _torch.DisableDispatch():
                for i in self._kept_wrappers:
                    kept[i] = kept[i].detach()
        ctx.to_save = tuple(kept)
        if self.step.dirty:
            ctx.mark_dirty(*[values[i] for i in self.step.dirty])
        return tuple([values[i] for i in self.step.outputs])

    def backward(self, ctx: Any, tangents: Sequence[Any]) -> Sequence[Any]:
        recorded, run, sources = self.step.backward, ctx.run, ctx.sources
        if recorded.failure is not None:
            raise copy.copy(recorded.failure)
        kept = ctx.saved_tensors if recorded.saves_tensors else ()
        saved = kept[: self._saved_count]
        if recorded.unpacked:
            saved += tuple([run.packed[number]() for number in recorded.unpacked])
        if not _torch.keeps_graph():
            ctx.run = ctx.sources = None
            for number in recorded.unpacked:
                del run.packed[number]

        with _torch.DisableFunctions():  # eager's nodes never call a `__torch_function__`
            return self._gradients(ctx, run, sources, kept, saved, tangents)

    def _gradients(
        self, ctx: Any, run: Run | None, sources: Any, kept: Any, saved: Any, tangents: Any
    ) -> Sequence[Any]:
        recorded = self.step.backward
        if not (torch.is_grad_enabled() or ambient.interception()):
            gradients = self._compiled_backward(saved, tangents, ctx.sizes)
            if gradients is not None:
                return gradients
        if all(tangent is None for tangent in tangents):
            return [None] * len(recorded.gradients)
        if run is None:
            raise RuntimeError(_FREED)
        part = run.eager_part(self.step.number, len(tangents), len(recorded.gradients))
        with self._naming_unforeseen(tangents):
            if not torch.is_grad_enabled():
                return part.propagate(tangents)
            return higher_order.propagate(part, tangents, self._links(ctx, part, sources, kept))

    def _links(
        self, ctx: Any, part: Part, sources: Sequence[Any], kept: Sequence[Any]
    ) -> dict[Edge, torch.Tensor]:
        """Where a second gradient must join the program's graph: our inputs, and saved outputs."""
        links = dict(zip(part.exits, sources, strict=False))
        at = dict(zip(self._kept, kept, strict=False))
        if self._kept_wrappers:
            at |= {position: wrapper() for position, wrapper in ctx.wrappers.items()}
        for entry, position in zip(part.entries, self.step.outputs, strict=True):
            if at.get(position) is not None and at[position].grad_fn is ctx:
                links[entry] = at[position]
        return links

    @contextlib.contextmanager
    def _naming_unforeseen(self, tangents: Sequence[Any]) -> Iterator[None]:
        """If eager's nodes fail on a tangent of another class than its output, say so."""
        try:
            yield
        except Exception as error:
            trees = self.step.backward.tangents
            for name, tree, tangent in zip(self._names, trees, tangents, strict=True):
                kind = tree.kind if type(tree) is Wrapper else torch.Tensor
                if tangent is not None and type(tangent) is not kind:
                    found = type(tangent).__name__
                    error.args = (
                        f"{error}\n{name} expected a {kind.__name__} gradient, and got a {found}",
                    )
            raise

    def _compiled_backward(self, saved: Sequence[Any], tangents: Sequence[Any], sizes: Any) -> Any:
        plain = self._unpack(sizes, *tangents)
        if plain is None:
            return None
        if self._is_hooked:  # a hook may give back any layout
            pairs = zip(self._graph.inputs, saved, strict=False)
            saved = [evaluator.conform(node, x, node.type, sizes) for node, x in pairs]
        if self._graph.sizes:
            plain = (*plain, sizes)
        program = self.program or self.build()
        try:
            with _torch.DisableAutocast():
                results = list(program(*saved, *plain))
        except CheckFailedError:
            return None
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

    def build(self) -> Executable:
        program: Executable = building.exclusively(self._built)
        self.program = program
        return program

    def _built(self) -> Executable:
        try:
            return self.program or self._build()
        except Exception as error:
            if is_strict():
                raise
            warn_once(f"building a backward raised {error!r}; it runs on ATen. Please report this")
            return evaluator.Evaluator(self._graph)


class Compiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *_: torch.Tensor) -> Any:
        ctx.segment, values, ctx.run, ctx.sources = call
        return ctx.segment.forward(ctx, values)

    @staticmethod
    def backward(ctx: Any, *tangents: Any) -> Any:
        segment = ctx.segment
        return None, *segment.backward(ctx, tangents), *[None] * len(segment.step.dirty)
