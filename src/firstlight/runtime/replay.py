"""Replays a recording as a transaction: run the graph, add autograd history, apply effects."""

from __future__ import annotations

import array
import functools
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from firstlight import _torch
from firstlight.diagnostics import CheckFailedError, Phases, Refusal
from firstlight.eager import shape_only
from firstlight.ir.evaluator import generators_of
from firstlight.ir.graph import Graph
from firstlight.ir.rng import AnyGenerator, RandomOps
from firstlight.ir.sizes import value_of
from firstlight.ir.types import concrete, is_symbolic
from firstlight.program import outputs, torch_state
from firstlight.program.recording import Recording
from firstlight.runtime import build
from firstlight.runtime.autograd import saved_tensors
from firstlight.runtime.autograd.eager_graph import Run
from firstlight.runtime.autograd.node import CompiledSegment

Step = Callable[[list[Any], Run | None], None]


class Replay:
    def __init__(
        self,
        recording: Recording,
        state: torch_state.TorchState,
        compiler: build.Compiler,
        phases: Phases,
    ) -> None:
        plan = recording.output_plan
        forward, backwards = compiler.split(recording, phases)
        weights = () if backwards else recording.parameters
        self.program = build.build(compiler, forward, phases, weights)
        self._run_program = self.program.__call__  # quicker than calling the object
        self._state = state
        self._effects = recording.effects
        # The extra index makes the getter return a tuple even for a single position.
        self._pick_computed = operator.itemgetter(*plan.computed, -1)
        self._plan = plan
        self._rerun = recording.rerun
        bumps = recording.version_bumps
        self._pick_written = operator.itemgetter(*bumps, -1) if bumps else None
        self._generators = _generators(forward)
        self._generator_inputs = recording.generator_positions
        self._numbers = recording.number_positions
        extras = [place for place in (plan.numbers, plan.sizes) if place is not None]
        self._inputs = [*recording.input_positions, *extras]
        private = len(forward.outputs) - len(plan.owners)
        self._outputs = [*plan.owners.values(), *range(plan.size, plan.size + private)]
        self._blank = [None] * (plan.size + private - plan.input_count)
        self._takes_all = len(recording.input_positions) == plan.input_count
        self._modes: Callable[[], Any] | None = None
        inference = recording.makes_inference_tensors
        if state.autocast or inference != state.inference_mode:
            self._modes = functools.partial(torch_state.restored, False, inference, ())

        places = [*self._inputs, *self._outputs]
        results = {position: number for number, position in enumerate(plan.computed)}
        location = build.location_of(forward)
        self.segments = [
            CompiledSegment(
                step, graph, [places[i] for i in graph.saved], results, compiler, phases, location
            )
            for step, graph in zip(plan.segments, backwards, strict=True)
        ]
        attachers = iter([segment.attach for segment in self.segments])
        self._steps: list[Step] = [
            next(attachers) if type(step) is outputs.AttachSegment else _prepare(step, state)
            for step in plan.steps
        ]

    def fallbacks(self) -> Counter[Refusal]:
        """Count the eager backwards and the runs on ATen, by cause."""
        counts = sum((segment.eager_runs for segment in self.segments), Counter[Refusal]())
        for built in (self.program, *(segment.program for segment in self.segments)):
            if built is not None and built.refusal is not None:
                counts[built.refusal] += built.runs_on_aten
        return counts

    @property
    def uses_rng(self) -> bool:
        return bool(self._generators)

    def numbers_in(self, found: list[Any]) -> list[Any]:
        """Pick the graph's scalar inputs from the objects that the guards found."""
        return [found[i] for i in self._numbers]

    def generators_in(self, found: list[Any]) -> list[torch.Generator]:
        return [found[i] for i in self._generator_inputs]

    def compute(
        self, found: list[Any], input_tensors: Sequence[Any], sizes: list[int] | None
    ) -> list[Any]:
        """Run the graph. If this raises, nothing has changed."""
        values: list[Any] = [*input_tensors, *self._blank, sizes]  # steps read `values[-1]`
        plan = self._plan
        if plan.copies:
            with torch.enable_grad():
                for source, copy in plan.copies.items():
                    values[copy] = values[source].clone()
        if plan.numbers is not None:
            values[plan.numbers] = _number_tensor(self.numbers_in(found))
            input_tensors = (*input_tensors, values[plan.numbers])
        if plan.sizes is not None:
            values[plan.sizes] = sizes
            input_tensors = (*input_tensors, sizes)
        inputs = input_tensors if self._takes_all else [values[i] for i in self._inputs]
        program: Callable[..., Any] = self._run_program
        if self._generators:
            random_ops = RandomOps(self._generators, self.generators_in(found))
            program = functools.partial(random_ops.run, program)
        _torch.set_grad_enabled(False)
        try:
            if self._modes is None:
                results = program(*inputs)
            else:
                with self._modes():
                    results = program(*inputs)
        finally:
            _torch.set_grad_enabled(self._state.grad_mode)
        for number, position in enumerate(self._outputs):
            values[position] = results[number]
        return values

    def commit(self, found: list[Any], values: list[Any]) -> Any:
        plan = self._plan
        if self._pick_written is not None:
            _torch.increment_version(self._pick_written(values)[:-1])
        run = None
        if self._rerun is not None:
            numbers = {ref: values[i] for ref, i in self._rerun.numbers.items()}
            run = Run(self._rerun, numbers, values[-1])
            for position, ref in self._rerun.saved_wrappers:
                attributes = vars(values[position])
                run.wrappers[ref] = attributes, tuple(attributes.values())
        for pack in plan.packs:
            values[pack.target] = saved_tensors.HookResult()
        if self.segments and not self._state.grad_mode:
            with torch.enable_grad():
                self._assemble(values, run)
        elif self._steps:
            self._assemble(values, run)

        result = self._effects(found, self._pick_computed(values))[0]
        if plan.packs:
            # A recomputing checkpoint raises from its last pack hook, so the effects come first.
            saved_tensors.pack(plan.packs, values)
        return result

    def _assemble(self, values: list[Any], run: Run | None) -> None:
        for step in self._steps:
            step(values, run)


def _number_tensor(numbers: list[Any]) -> torch.Tensor:
    try:
        return torch.frombuffer(array.array("d", numbers), dtype=torch.float64)
    except OverflowError as error:
        raise CheckFailedError("an integer is too large for a float") from error


def _generators(graph: Graph) -> list[AnyGenerator]:
    random_ops = [node for node in graph.nodes if node.uses_rng]
    return list({generator: None for op in random_ops for generator in generators_of(op.args)})


def _prepare(step: Any, state: torch_state.TorchState) -> Step:
    target = step.target
    is_sized = type(step) is outputs.MakeView and is_symbolic(step.call.args)

    def make_view(values: list[Any], _: Run | None) -> None:
        call = step.call
        args = concrete(call.args[1:], values[-1]) if is_sized else call.args[1:]
        modes = call.grad_enabled, call.inference_mode
        if call.is_data:
            result = values[step.parent].data
        elif modes == (torch.is_grad_enabled(), state.inference_mode):
            result = call.op(values[step.parent], *args)
        else:
            with torch_state.restored(*modes, ()):
                result = call.op(values[step.parent], *args)
        values[target] = result if step.which is None else result[step.which]

    def make_wrapper(values: list[Any], _: Run | None) -> None:
        values[target] = step.wrapper.wrap(*[values[part] for part in step.wrapper.parts])

    def make_placeholder(values: list[Any], _: Run | None) -> None:
        values[target] = shape_only.empty(concrete(step.type, values[-1]))

    def compute_size(values: list[Any], _: Run | None) -> None:
        values[target] = value_of(step.size, values[-1])

    def read_number(values: list[Any], _: Run | None) -> None:
        values[target] = step.kind(values[step.source].item())

    def set_version(values: list[Any], _: Run | None) -> None:
        _torch.set_versions((values[target],), (step.version,))

    def require_grad(values: list[Any], _: Run | None) -> None:
        values[target].requires_grad_()

    def attach_function(values: list[Any], _: Run | None) -> None:
        args, plain, saved = (
            [None if position is None else values[position] for position in positions]
            for positions in (step.args, step.outputs, step.saved)
        )
        with torch.enable_grad(), saved_tensors.packing_later([values[i] for i in step.packed]):
            values[target], results = step.signature.attach(args, plain, saved)
        for position, result in zip(step.outputs, results, strict=True):
            if position is not None:
                values[position] = result

    return {
        outputs.MakeView: make_view,
        outputs.MakeWrapper: make_wrapper,
        outputs.MakePlaceholder: make_placeholder,
        outputs.ReadNumber: read_number,
        outputs.ComputeSize: compute_size,
        outputs.SetVersion: set_version,
        outputs.RequireGrad: require_grad,
        outputs.AttachFunction: attach_function,
    }[type(step)]
