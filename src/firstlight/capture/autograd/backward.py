"""The dry backward: records the real autograd nodes of each segment on shape-only tensors."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch

from firstlight import _torch
from firstlight.capture import dtensor
from firstlight.capture.context import CaptureContext
from firstlight.capture.recorder import Recorder
from firstlight.diagnostics import Reason
from firstlight.eager import shape_only
from firstlight.eager.segments import NotReplayableError, Segment, is_custom
from firstlight.interpreter.native.faults import describe_error
from firstlight.ir.graph import Node
from firstlight.ir.op import INPUT, VIEW
from firstlight.ir.types import TensorType
from firstlight.program import torch_state
from firstlight.program.backward import Backward
from firstlight.program.subclasses import is_wrapper_type, map_parts, rebuild, structure
from firstlight.program.tensor_guards import Edge, edge_of
from firstlight.trees import leaves

# A node that raises one of these errors would raise it in eager too, on any data.
_CERTAIN_FAILURES = ("backward through the graph a second time", "modified by an inplace operation")
_INDEX_DTYPES = (torch.int32, torch.int64)


class DryBackward:
    def __init__(self, context: CaptureContext, visible: list[torch.Tensor]) -> None:
        self._recorder, self._notes = context.recorder, context.autograd
        self._numbers = context.scalars.operands
        self._is_hooked = context.state.is_hooked
        self._runner = shape_only.DryRunner()
        graph = context.recorder.graph
        self._forward = {node: i for i, node in enumerate((*graph.inputs, *graph.nodes))}
        self._unpacked: list[torch.Tensor] = []  # by the running node
        self._tangent_types: dict[Edge | None, Any] = {
            edge_of(tensor): dtensor.as_tangent(structure(tensor, _dense)) for tensor in visible
        }
        self._current, self._mask = Backward([], []), 0  # The mask is the running node's.

    def record(self, segments: list[Segment]) -> dict[Segment, Backward]:
        hooks = self._recorder.hooks._replace(run=self._runner, refuse=_give_up, before_op=None)
        self._notes.unpack = self._unpack
        try:
            with self._recorder.using(hooks), torch_state.restored(False, False, ()):
                return {x: self._record(x) for x in segments if not is_custom(x.root)}
        finally:
            self._notes.unpack = None

    def _record(self, segment: Segment) -> Backward:
        recorder = self._recorder
        with recorder.pause():
            trees = [self._tangent_type(edge) for edge in segment.entries]
            trees = [map_parts(tree, self._new_input) for tree in trees]
            tangents = [rebuild(tree, lambda tensor: tensor) for tree in trees]
        trees = [map_parts(tree, recorder.value_of) for tree in trees]
        backward = self._current = Backward(trees, segment.exit_masks())
        first_node, first_op = len(recorder.graph.nodes), len(recorder.log)
        gradients = segment.propagate(tangents, self._run_node)
        if not backward.can_run:
            return Backward(trees, backward.masks, failures=backward.failures)

        backward.nodes = recorder.graph.nodes[first_node:]
        backward.span = range(first_op, len(recorder.log))
        backward.conditions, recorder.conditions = list(recorder.conditions.values()), {}
        with recorder.pause():
            for edge, gradient in zip(segment.exits, gradients, strict=True):
                tree = None if gradient is None else structure(gradient, self._known)
                backward.gradients.append(tree)
                if gradient is not None:
                    self._tangent_types[edge] = structure(gradient, _dense)
        for node in backward.nodes:
            for target in node.written:
                if target.owner.op is INPUT or target.owner in self._forward:
                    raise NotReplayableError(f"{node.op} in the backward writes to an operand")
        return backward

    def _run_node(self, number: int, node: Any, tangents: list[Any]) -> Any:
        backward, recorder = self._current, self._recorder
        mask = self._mask = backward.masks[number]
        if backward.failures and not mask & ~functools.reduce(operator.or_, backward.failures):
            backward.skipped.add(number)
            return None
        recorder.reached.clear()
        self._unpacked.clear()
        first_op = len(recorder.log)
        try:
            gradients = node(*tangents)
        except RuntimeError as error:
            if not any(failure in str(error) for failure in _CERTAIN_FAILURES):
                detail = f"the backward fails on shapes alone, with {describe_error(error)}"
                raise NotReplayableError(detail) from error
            backward.failures[mask] = type(error)(*error.args)
            backward.skipped.add(number)
            return None

        source = self._numbers.autograd_nodes.get(_torch.sequence_number(node))
        if source is not None and not self._numbers.note(*source, recorder.log[first_op:]):
            raise NotReplayableError(f"{node.name()} uses a varying number in an unforeseen way")
        kept = [*saved_by(node), *self._unpacked]
        if kept or type(node) is _torch.CopySlices:  # That node hides the one it wraps.
            backward.saving_masks.add(mask)
            values = values_of(recorder, kept)
            if not are_integers_dispatched(recorder, values, first_op):
                raise NotReplayableError(f"{node.name()} reads a tensor's memory unseen")
            # Sorting makes equal programs give equal graphs.
            read = sorted(recorder.reached & self._forward.keys(), key=self._forward.__getitem__)
            wrappers = [item for item in kept if is_wrapper_type(type(item))]
            plain = values_of(recorder, [x for x in kept if not is_wrapper_type(type(x))])
            wrapped = {value.owner for value in values_of(recorder, wrappers)}
            for value in (*values, *read):
                if value.owner in self._forward:
                    backward.saved[value] = backward.saved.get(value, 0) | mask
                    if value.owner not in wrapped or value in plain:
                        backward.unwrapped[value] = backward.unwrapped.get(value, 0) | mask
        return gradients

    def _tangent_type(self, edge: Edge) -> Any:
        slot = _torch.gradient_slots(edge[0])[edge[1]]
        known = self._tangent_types.get(edge)
        return known or TensorType(slot.dtype, slot.shape, device=slot.device)

    def _new_input(self, type: TensorType) -> torch.Tensor:
        tensor = self._runner.adopt(shape_only.empty(type))
        self._recorder.add_input(tensor)
        return tensor

    def _known(self, tensor: torch.Tensor) -> Node:
        node = self._recorder.value_of(tensor)
        if node is None:
            raise NotReplayableError("a gradient is made outside the dispatcher")
        return node

    def _unpack(self, number: int) -> torch.Tensor:
        """Return a shape-only tensor in place of the result of the user's unpack hook."""
        recorder, packed = self._recorder, self._notes.packed[number]
        if packed.has_changed(recorder):
            raise NotReplayableError("a tensor changes after a saved-tensor hook has packed it")
        with recorder.pause():
            tree, unpacked = packed.value, self._current.unpacked
            if self._is_hooked:
                if number not in unpacked:
                    unpacked[number] = self._known(self._new_input(tree.tensor.at(0)))
                    self._current.unpacking_masks.append(self._mask)
                tree = unpacked[number]
            tensor = rebuild(tree, lambda node: self._runner.adopt(recorder.stand_in(node)))
        self._unpacked.append(tensor)
        return tensor


def _give_up(reason: Reason, detail: str) -> None:
    """An ordinary refusal would go on to run real ops on uninitialized memory."""
    raise NotReplayableError(f"in the backward, {detail}")


def _dense(tensor: torch.Tensor) -> TensorType:
    type = TensorType.of(tensor)
    return type if type.is_dense else TensorType(type.dtype, type.shape, device=type.device)


def saved_by(node: Any) -> Iterator[Any]:
    """Yield the tensors that an autograd node saved, or what a hook packed in their place."""
    for name in _saved_fields(type(node)):
        saved = getattr(node, name)
        for item in saved if type(saved) is tuple else (saved,):
            if (data := item.data) is not None:
                yield data


_saved_fields: Callable[[Any], list[str]] = functools.cache(_torch.saved_field_names)


def values_of(recorder: Recorder, saved: list[Any]) -> list[Node]:
    tensors = [item for item in saved if isinstance(item, torch.Tensor)]
    return leaves([recorder.nodes_of(tensor) for tensor in tensors], Node)


def are_integers_dispatched(recorder: Recorder, saved: list[Node], first_op: int) -> bool:
    """Whether each saved integer tensor has gone into an op since ``first_op``.

    C++ may read lengths or offsets through a pointer, and a recording would keep their values.
    """
    unseen = {x.owner for x in saved if x.tensor.dtype in _INDEX_DTYPES and x.tensor.numel}
    for entry in recorder.log[first_op:] if unseen else ():
        if entry.node.op is not VIEW:
            unseen.difference_update(operand.owner for operand in leaves(entry.args, Node))
    return not unseen
