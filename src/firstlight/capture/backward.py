"""The dry backward: runs each part's real autograd nodes on shape-only tensors, and records."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from firstlight import _torch
from firstlight.capture import ambient, shapes, sharding
from firstlight.capture.autograd_graph import Part, TangledGraphError, is_custom
from firstlight.capture.inputs import Edge, edge_of
from firstlight.capture.subclasses import leaves_of, map_leaves, rebuild, structure
from firstlight.diagnostics import Reason
from firstlight.ir.graph import Node, leaves
from firstlight.ir.op import INPUT
from firstlight.ir.types import TensorType

if TYPE_CHECKING:
    from firstlight.capture.host import TorchHost

# What eager raises on each backward of such a call, whatever the data.
_CERTAIN_FAILURES = ("backward through the graph a second time", "modified by an inplace operation")


@dataclass(eq=False)
class Backward:
    """The recorded backward of one part. A tangent or gradient is a node, or a Wrapper of nodes."""

    tangents: list[Any]
    gradients: list[Any] = field(default_factory=list)  # by exit; None where eager gives None
    nodes: list[Node] = field(default_factory=list)
    span: range = range(0)  # its part of the recorder's log
    reads: set[Node] = field(default_factory=set)  # owners in the forward, which eager saved
    unpacked: dict[int, Node] = field(default_factory=dict)  # inputs, by number of the packing
    saves_tensors: bool = False
    failure: Exception | None = None


class DryRun:
    def __init__(self, host: TorchHost, visible: list[torch.Tensor], mirrors_eager: bool) -> None:
        self._host = host
        self._recorder = host.recorder
        self._mirrors_eager = mirrors_eager
        self._runner = shapes.DryRunner()
        self._forward = {*host.recorder.graph.inputs, *host.recorder.graph.nodes}
        # The layouts that gradients are expected in.
        self._expected: dict[Edge | None, Any] = {
            edge_of(tensor): sharding.as_tangent(structure(tensor, _dense)) for tensor in visible
        }
        self._current = Backward([])

    def record(self, parts: list[Part]) -> dict[Part, Backward]:
        recorder, notes = self._recorder, self._host.autograd
        usual = recorder.run, recorder.refuse
        recorder.run, recorder.refuse, notes.unpack = self._runner, _give_up, self._unpack
        try:
            with ambient.restored(False, False, ()):
                return {part: self._record(part) for part in parts if not is_custom(part.root)}
        finally:
            (recorder.run, recorder.refuse), notes.unpack = usual, None

    def _record(self, part: Part) -> Backward:
        recorder = self._recorder
        with self._host.pause():
            trees = [self._expected_at(edge) for edge in part.entries]
            trees = [map_leaves(tree, self._new_input) for tree in trees]
            tangents = [rebuild(tree, lambda tensor: tensor) for tree in trees]
        backward = self._current = Backward([map_leaves(t, recorder.value_of) for t in trees])
        first_node, first_op = len(recorder.graph.nodes), len(recorder.log)
        recorder.reached.clear()
        try:
            gradients = part.propagate(tangents)
        except RuntimeError as error:
            if not any(failure in str(error) for failure in _CERTAIN_FAILURES):
                raise TangledGraphError(f"the backward fails on shapes alone: {error}") from error
            backward.failure = type(error)(*error.args)
            return backward

        backward.nodes = recorder.graph.nodes[first_node:]
        backward.span = range(first_op, len(recorder.log))
        backward.reads = {node.owner for node in recorder.reached} & self._forward
        backward.saves_tensors = any(map(_saves_tensors, part.nodes))
        with self._host.pause():
            for edge, gradient in zip(part.exits, gradients, strict=True):
                tree = None if gradient is None else structure(gradient, self._known)
                backward.gradients.append(tree)
                if gradient is not None:
                    self._expected[edge] = structure(gradient, _dense)
        for node in backward.nodes:
            for target in leaves([node.args[i] for i in node.op.writes], Node):
                if target.owner.op is INPUT or target.owner in self._forward:
                    raise TangledGraphError(f"{node.op} in the backward writes to an operand")
        return backward

    def _expected_at(self, edge: Edge) -> Any:
        slot = _torch.gradient_slots(edge[0])[edge[1]]
        return self._expected.get(edge) or TensorType(slot.dtype, slot.shape, device=slot.device)

    def _new_input(self, type: TensorType) -> torch.Tensor:
        tensor = self._runner.adopt(shapes.empty(type))
        self._recorder.add_input(tensor)
        return tensor

    def _known(self, tensor: torch.Tensor) -> Node:
        node = self._recorder.value_of(tensor)
        if node is None:
            raise TangledGraphError("a gradient is made outside the dispatcher")
        return node

    def _unpack(self, number: int) -> torch.Tensor:
        """A stand-in for what a saved-tensor hook would give."""
        recorder, packed = self._recorder, self._host.autograd.packed[number]
        if sum(recorder.change_counts[n.owner] for n in leaves_of(packed.value)) != packed.writes:
            raise TangledGraphError("a tensor changes after a saved-tensor hook has packed it")
        with self._host.pause():
            if not self._mirrors_eager:
                return rebuild(packed.value, lambda n: self._runner.adopt(recorder.stand_in(n)))
            if number not in self._current.unpacked:
                tensor = self._new_input(packed.value.tensor.at(0))
                self._current.unpacked[number] = self._known(tensor)
            return self._runner.adopt(recorder.stand_in(self._current.unpacked[number]))


def _give_up(reason: Reason, detail: str) -> None:
    """Going on would run real ops on memory that holds nothing."""
    raise TangledGraphError(f"in the backward, {detail}")


def _dense(tensor: torch.Tensor) -> TensorType:
    type = TensorType.of(tensor)
    return type if type.is_dense else TensorType(type.dtype, type.shape, device=type.device)


def _saves_tensors(node: Any) -> bool:
    """Whether a backward that does not retain the graph leaves this node unusable."""
    if type(node) is _torch.CopySlices:
        return True
    fields = [getattr(node, name) for name in _saved_fields(type(node))]
    return any(type(saved) is tuple or saved.data is not None for saved in fields)


_saved_fields: Callable[[Any], list[str]] = functools.cache(_torch.saved_field_names)
