"""Runs one segment's backward on eager's own nodes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from firstlight import _torch
from firstlight.eager import shape_only
from firstlight.eager.segments import Segment, skipping
from firstlight.interpreter.native.signals import reraise_if_asynchronous
from firstlight.ir.evaluator import Evaluator
from firstlight.ir.graph import Node
from firstlight.ir.op import aten_op
from firstlight.program import torch_state
from firstlight.program.backward import BackwardGraph
from firstlight.program.outputs import AttachSegment
from firstlight.program.subclasses import PLAIN_TYPES, Wrapper
from firstlight.runtime.autograd import double_backward
from firstlight.runtime.autograd.eager_graph import Run, isolated
from firstlight.runtime.autograd.saved_tensors import Saved, Wanted
from firstlight.trees import leaves

_MAX_VERDICTS = 256


class Verdict(NamedTuple):
    is_as_recorded: bool
    # If eager only skips the ops of missing tangents, this has the exits that get no gradient.
    undefined: set[int] | None


class EagerBackward:
    def __init__(
        self, step: AttachSegment, backward: BackwardGraph, results: dict[int, int]
    ) -> None:
        self._step, self._backward = step, backward
        self._names = [
            f"Output {results[i]} of the compiled call" if i in results else "An intermediate"
            for i in step.outputs
        ]
        self._verdicts: dict[Any, Verdict] = {}  # by autocast and by which tangents are missing

    def segment(self, run: Run, saved: Saved, unpacked: Sequence[torch.Tensor]) -> Segment:
        """Return eager's nodes, filled with the tensors that eager would have saved."""
        step = self._step
        eager = run.eager_segment(step.number, len(step.outputs), len(step.inputs))
        with isolated():
            if eager.unfilled:
                owners, restore = self._restorer
                sizes = [run.sizes] if self._backward.graph.sizes else []
                for owner, value in zip(owners, restore(*saved.as_saved(), *sizes), strict=True):
                    if owner in eager.unfilled and not saved.is_only_original(owner):
                        eager.unfilled[owner].copy_(value)
                eager.unfilled.clear()
            for owner, original in saved.originals().items():
                if owner in eager.owners:
                    eager.owners[owner].data = original.detach()
        for number, tensor in zip(step.backward.unpacked, unpacked, strict=True):
            eager.packed[number].tensor = tensor
        return eager.segment

    @functools.cached_property
    def _restorer(self) -> tuple[list[Node], Evaluator]:
        owners, graph = self._backward.recompute_eager_saved()
        return owners, Evaluator(graph)

    def propagate(
        self, segment: Segment, tangents: Sequence[Any], wanted: Wanted, real: Sequence[Any]
    ) -> list[Any]:
        """``real`` has the program's tensor, or None, for each exit and then each entry."""
        recorded = self._step.backward
        unwanted = {i for i, mask in enumerate(recorded.masks) if not wanted.any_of(mask)}
        run_node = skipping(unwanted | recorded.skipped)
        with self._explaining_errors(tangents):
            if not torch.is_grad_enabled():
                return segment.propagate(tangents, run_node)
            pairs = zip((*segment.exits, *segment.entries), real, strict=True)
            links = {edge: tensor for edge, tensor in pairs if tensor is not None}
            return double_backward.propagate(segment, tangents, links, run_node)

    @contextlib.contextmanager
    def _explaining_errors(self, tangents: Sequence[Any]) -> Iterator[None]:
        """If eager's nodes fail, name each tangent whose class differs from its output's."""
        try:
            yield
        except Exception as error:
            trees = self._step.backward.tangents
            for name, tree, tangent in zip(self._names, trees, tangents, strict=True):
                kind = tree.kind if type(tree) is Wrapper else torch.Tensor
                if tangent is not None and type(tangent) is not kind:
                    types = f"a {kind.__name__} gradient, and got a {type(tangent).__name__}"
                    error.args = (f"{error}\n{name} expected {types}",)
            raise

    def compare(
        self, run: Run, saved: Saved, unpacked: Any, tangents: Sequence[Any], filled: Sequence[Any]
    ) -> Verdict:
        """Compare the ops that eager would now run with those recorded with no autocast on.

        ``filled`` has zeros for the missing tangents, which the compiled graph would get.
        """
        autocast = torch_state.autocast_state()
        key = autocast, *[tangent is None for tangent in tangents]
        if (verdict := self._verdicts.get(key)) is None:
            segment = self.segment(run, saved, unpacked)
            now, recorded = (
                self._trace(segment, tangents, autocast),
                self._trace(segment, filled, ()),
            )
            if now is None or now == recorded:
                verdict = Verdict(now is not None, None)
            elif autocast and self._trace(segment, filled, autocast) != recorded:
                verdict = Verdict(False, None)
            else:
                verdict = Verdict(False, {i for i, is_none in enumerate(now[1]) if is_none})
            if len(self._verdicts) >= _MAX_VERDICTS:
                self._verdicts.clear()
            self._verdicts[key] = verdict
        return verdict

    def _trace(self, segment: Segment, tangents: Sequence[Any], autocast: Any) -> Any:
        with torch_state.restored(False, False, autocast), _Trace() as trace:
            try:
                gradients = segment.propagate(tangents, skipping(self._step.backward.skipped))
            except (RuntimeError, shape_only.DataNeededError) as error:
                reraise_if_asynchronous(error)
                return None
        return trace.ops, [gradient is None for gradient in gradients]


class _Trace(_torch.DispatchMode):
    """Lists the ops that would compute something, with the dtypes of their results."""

    def __init__(self) -> None:
        super().__init__()
        self.ops: list[Any] = []
        self._run = shape_only.DryRunner()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind not in PLAIN_TYPES for kind in types):
            return NotImplemented
        result = self._run(func, args, kwargs or {})
        if not func.is_view and "zeros" not in aten_op(func).base_name:
            self.ops.append((func, [tensor.dtype for tensor in leaves(result, torch.Tensor)]))
        return result
