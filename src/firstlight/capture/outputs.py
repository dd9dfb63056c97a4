"""Plans how a replay gets from the graph's plain outputs to the tensors that the program sees.

Those need eager's aliasing, version counters and autograd history. A plan is a list of steps over
one list of values, which starts with the old tensors.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from firstlight import _torch
from firstlight.eager.segments import Segment, TangledGraphError, is_custom, is_root
from firstlight.ir.graph import Node
from firstlight.ir.op import INPUT, VIEW
from firstlight.ir.types import Shape, TensorType
from firstlight.program.backward import Backward
from firstlight.program.outputs import (
    AttachFunction,
    AttachSegment,
    ComputeSize,
    MakePlaceholder,
    MakeView,
    MakeWrapper,
    OutputPlan,
    PackSaved,
    ReadNumber,
    RequireGrad,
    SetVersion,
    ViewCall,
)
from firstlight.program.subclasses import PLAIN_TYPES, Wrapper, flatten
from firstlight.program.tensor_guards import Edge, edge_of

if TYPE_CHECKING:
    from firstlight.capture.context import TorchHost


class Planner:
    def __init__(self, host: TorchHost, visible: list[torch.Tensor]) -> None:
        self.output_plan = OutputPlan(len(host.input_tensors), len(host.input_tensors))
        self.segment_starts: set[int] = set()
        self._host = host
        self._recorder = host.recorder
        self._visible = visible
        input_tensors = list(host.input_tensors.values())
        self._by_identity = {id(old.tensor): i for i, old in enumerate(input_tensors)}
        self._by_node = {old.node: i for i, old in enumerate(input_tensors) if old.node is not None}
        self._by_edge = {old.edge: i for i, old in enumerate(input_tensors) if old.edge is not None}
        self._shown = {edge_of(tensor): tensor for tensor in visible}
        self._unattached = {
            self._recorder.value_of(tensor)
            for tensor in visible
            if edge_of(tensor) is not None and is_root(tensor)
        }
        self._viewed_in_place: dict[Node, bool] = {}
        self._sharers: dict[Node, list[torch.Tensor]] = {}  # by version counter
        for tensor in (*[old.tensor for old in input_tensors], *visible):
            if id(tensor) in host.input_tensors or is_root(tensor):
                for node in filter(None, host.nodes_of(tensor)):
                    self._sharers.setdefault(self._counter_of(node), []).append(tensor)
        self._edge_shapes: dict[Edge, Shape] = {}
        self._visible_by_node = {self._recorder.value_of(tensor): tensor for tensor in visible}
        self._placeholders: set[int] = set()
        self._packed: list[int] = []  # places, by number of the packing
        if host.scalars.input_tensors:
            self.output_plan.numbers = self._new()
        for position, old in enumerate(input_tensors):
            if old.tensor.requires_grad and not old.requires_grad and old.tensor.is_leaf:
                self.output_plan.steps.append(RequireGrad(position))

    def take_sizes(self, edge_shapes: dict[Edge, Shape], is_symbolic: bool) -> None:
        self._edge_shapes = edge_shapes
        self.output_plan.sizes = self._new() if is_symbolic else None

    def copy_before_writes(self, tensor: torch.Tensor) -> None:
        position = self._by_identity[id(tensor)]
        copy = self.output_plan.copies[position] = self._new()
        old = self._host.input_tensors[id(tensor)]
        if old.edge is not None and old.has_new_history:
            self._by_edge[old.edge] = copy

    def position(self, value: Any) -> int:
        """Where a visible tensor or a context is, planning how to make it if need be."""
        if id(value) not in self._by_identity:
            is_number = type(value) in (int, float)
            self._by_identity[id(value)] = (self._read if is_number else self._make)(value)
        return self._by_identity[id(value)]

    def _read(self, number: Any) -> int:
        if type(number) is int:
            size = self._host.sizes.numbers.size_of(number)
            self.output_plan.steps.append(ComputeSize(position := self._new(), size))
            return position
        source = self.position_of_node(self._host.scalars.node_of(number))
        self.output_plan.steps.append(ReadNumber(position := self._new(), source))
        return position

    def _make(self, tensor: torch.Tensor) -> int:
        steps, base = self.output_plan.steps, _torch.base_of(tensor)
        if type(tensor) in PLAIN_TYPES:
            node = self._recorder.value_of(tensor)
            if node is None:
                raise TangledGraphError("a tensor of unknown origin outlives the call")
            if base is not None and self._recorder.value_of(base) is not None:
                self.position(base)
            position = self.position_of_node(node)
        else:
            if base is not None and (
                id(base) in self._host.input_tensors or self._is_visible(base)
            ):
                raise TangledGraphError("a view of a tensor subclass outlives the call")
            position, base = self._wrap(tensor), None
        if base is None and _torch.version_of(tensor) and not self._shares_old_counter(tensor):
            steps.append(SetVersion(position, _torch.version_of(tensor)))
        is_new_leaf = tensor.requires_grad and edge_of(tensor) is None
        if is_new_leaf and (base is None or not base.requires_grad):
            if tensor.grad is not None:
                raise TangledGraphError("a new leaf outlives the call with its gradient")
            steps.append(RequireGrad(position))
        return position

    def _shares_old_counter(self, tensor: torch.Tensor) -> bool:
        node = self._recorder.value_of(tensor)
        return node is not None and self._counter_of(node).op is INPUT

    def _counter_of(self, node: Node) -> Node:
        """The first value to have this one's version counter."""
        while node.op is VIEW:
            call = self._recorder.view_calls[node][0]
            if call.is_data or call.op.base_name == "_unsafe_view":
                break
            node = call.args[0]
        return node

    def _is_visible(self, tensor: torch.Tensor) -> bool:
        return any(tensor is other for other in self._visible)

    def _wrap(self, tensor: torch.Tensor) -> int:
        names, metadata, others = flatten(tensor)
        parts = tuple([self.position(getattr(tensor, name)) for name in names])
        layout = tensor.shape, tensor.stride()
        wrapper = Wrapper(type(tensor), names, metadata, others, *layout, parts)
        self.output_plan.steps.append(MakeWrapper(position := self._new(), wrapper))
        return position

    def position_of_node(self, node: Node) -> int:
        chain, link = [], node
        while link not in self._by_node and link.op is VIEW:
            chain.append(link)
            link = self._recorder.view_calls[link][0].args[0]
        if link not in self._by_node:
            self._by_node[link] = self.output_plan.owners[link] = self._new()
        position, unseen = self._by_node[link], self._before_detach(chain)
        for view in reversed(chain):
            call, which = self._recorder.view_calls[view]
            parent, position = position, self._new()
            self._check_parent(call, needs_history=view not in unseen)
            if view not in unseen:
                self._by_node[view] = position
            self.output_plan.steps.append(MakeView(position, parent, call, which))
        return position

    def _before_detach(self, chain: list[Node]) -> set[Node]:
        """These may be made before their base has its history, so they serve the detach alone."""
        ops = [self._recorder.view_calls[view][0].op for view in chain]
        names = [op.base_name for op in ops]
        if "detach" not in names or any(op.changes_layout for op in ops):
            return set()
        return set(chain[names.index("detach") + 1 :])

    def _check_parent(self, call: ViewCall, needs_history: bool) -> None:
        parent, is_in_place = call.args[0], call.op.changes_layout
        if self._viewed_in_place.get(parent, False) or (
            is_in_place and parent in self._viewed_in_place
        ):
            raise TangledGraphError(
                "a tensor and one whose layout it had before both outlive the call"
            )
        self._viewed_in_place[parent] = is_in_place
        needs_history &= call.grad_enabled and call.op.base_name != "detach"
        if needs_history and parent in self._unattached:
            raise TangledGraphError("a view is used before its base gets its history")

    def _new(self) -> int:
        self.output_plan.size += 1
        return self.output_plan.size - 1

    # History

    def attach(self, parts: list[Segment], backwards: dict[Segment, Backward], packs: bool) -> None:
        """The engine runs the youngest node first, so nodes are made in eager's order."""
        self.segment_starts = {part.start for part in parts}
        packed = self._host.autograd.packed if packs else []
        self._packed = [self._new() for _ in packed]
        views = [
            (_torch.sequence_number(edge[0]), tensor)
            for edge, tensor in self._shown.items()
            if edge is not None and not is_root(tensor)
        ]
        views.sort(key=lambda view: -view[0])
        for number, part in reversed(list(enumerate(parts))):
            while views and views[-1][0] < _torch.sequence_number(part.root):
                self.position(views.pop()[1])
            if is_custom(part.root):
                self._attach_function(part)
            else:
                self._attach_segment(number, part, backwards[part])
            shown = [self._shown[edge] for edge in part.entries if edge in self._shown]
            self._unattached -= set(map(self._recorder.value_of, shown))
        for _, view in reversed(views):
            self.position(view)
        self.output_plan.packs = [
            PackSaved(target, self.position_of_node(item.value), item.requires_grad)
            for target, item in zip(self._packed, packed, strict=True)
        ]

    def _attach_segment(self, number: int, part: Segment, backward: Backward) -> None:
        inputs = [self._source(edge) for edge in part.exits]
        outputs = [self._output(edge) for edge in part.entries]
        watched: dict[int, int] = {}
        for node, mask in backward.saved.items():
            for tensor in filter(self._has_history, self._sharers.get(self._counter_of(node), ())):
                # Eager checks the version of a saved wrapper, and not those of its parts.
                is_plain = type(tensor) in PLAIN_TYPES
                if checked := backward.unwrapped.get(node, 0) if is_plain else mask:
                    position = self.position(tensor)
                    watched[position] = watched.get(position, 0) | checked
        dirty = [position for position in outputs if position < len(self._host.input_tensors)]
        packed = [self._packed[packing] for packing in backward.unpacked]
        shown = [i for i, position in enumerate(inputs) if position not in self._placeholders]
        views = {
            node: self.position(self._visible_by_node[node])
            for node in backward.saved
            if node.op is VIEW and node in self._visible_by_node
        }
        views = {node: position for node, position in views.items() if position not in outputs}
        edges = outputs, inputs, shown, part.leaf_order
        self.output_plan.steps.append(
            AttachSegment(number, backward, *edges, watched, views, dirty, packed)
        )

    def _has_history(self, tensor: torch.Tensor) -> bool:
        """False for a root that comes later, which no node before it may hold."""
        edge = edge_of(tensor)
        return edge is None or edge in self._by_edge

    def _attach_function(self, part: Segment) -> None:
        node = part.root
        application = self._host.autograd.functions[node]
        saved = [tensor for tensor in application.saved if tensor is not None]
        if list(map(_torch.version_of, saved)) != application.versions:
            raise TangledGraphError("a tensor changes after a custom Function has saved it")
        edges = iter(node.next_functions)
        arguments = [next(edges) if is_tensor else (None, 0) for is_tensor in application.is_tensor]
        args = [None if edge[0] is None else self._source(edge) for edge in arguments]
        outputs: list[int | None] = []
        for slot, tensor in enumerate(application.outputs):
            if application.signature.is_differentiable[slot]:
                outputs.append(self._output((node, slot)))
            else:
                outputs.append(tensor if tensor is None else self._placeholder(self._type(tensor)))
        kept = [None if tensor is None else self.position(tensor) for tensor in application.saved]
        context = self._by_identity[id(node)] = self._new()
        packed = self._packed[application.packings]
        self.output_plan.steps.append(
            AttachFunction(context, application.signature, args, outputs, kept, packed)
        )

    def _output(self, edge: Edge) -> int:
        tensor = self._shown.get(edge)
        if tensor is None or not is_root(tensor):
            position = self._placeholder(self._type_at(edge))
        else:
            position = self.position(tensor)
        if tensor is None or is_root(tensor):
            self._by_edge[edge] = position
        return position

    def _source(self, edge: Edge) -> int:
        """A tensor whose gradient goes along this edge."""
        if edge in self._by_edge:
            return self._by_edge[edge]
        if edge in self._shown:
            return self.position(self._shown[edge])
        leaf = edge[0].variable
        if id(leaf) in self._host.input_tensors or self._is_visible(leaf):
            return self.position(leaf)
        if None in self._host.nodes_of(leaf):
            raise TangledGraphError("a gradient goes to a tensor that the call never saw")
        position = self._by_edge[edge] = self._placeholder(self._type_at(edge))
        self.output_plan.steps.append(RequireGrad(position))
        return position

    def _placeholder(self, type: TensorType) -> int:
        blank = TensorType(type.dtype, type.shape, (0,) * len(type.shape), device=type.device)
        self.output_plan.steps.append(MakePlaceholder(position := self._new(), blank))
        self._placeholders.add(position)
        return position

    def _type(self, tensor: torch.Tensor) -> TensorType:
        node = self._recorder.value_of(tensor)
        return TensorType.of(tensor) if node is None else node.tensor

    def _type_at(self, edge: Edge) -> TensorType:
        slot = _torch.gradient_slots(edge[0])[edge[1]]
        return TensorType(slot.dtype, self._edge_shapes.get(edge, slot.shape), device=slot.device)
