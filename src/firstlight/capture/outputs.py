"""Builds the ``OutputPlan``, by which a replay turns the graph's outputs into eager's tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from firstlight import _torch
from firstlight.capture.context import CaptureContext
from firstlight.eager.segments import NotReplayableError, Segment, is_custom, is_root
from firstlight.interpreter.state.scalars import is_real
from firstlight.ir.graph import Node
from firstlight.ir.op import INPUT, VIEW
from firstlight.ir.types import Shape, TensorType
from firstlight.program import outputs as steps
from firstlight.program.backward import Backward
from firstlight.program.subclasses import PLAIN_TYPES, Wrapper, flatten
from firstlight.program.tensor_guards import Edge, InputTensor, edge_of


class Planner:
    def __init__(self, context: CaptureContext, visible: list[torch.Tensor]) -> None:
        inputs = list(context.input_tensors.values())
        self.plan = steps.OutputPlan(len(inputs), len(inputs))
        self.segment_starts: set[int] = set()
        self._context, self._recorder = context, context.recorder
        self._inputs, self._add = context.input_tensors, self.plan.steps.append
        self._visible = {id(tensor) for tensor in visible}
        # These three tables map to positions in the plan's list of values.
        self._by_identity = {id(inp.tensor): i for i, inp in enumerate(inputs)}
        self._by_node = {inp.node: i for i, inp in enumerate(inputs) if inp.node is not None}
        self._by_edge = {inp.edge: i for i, inp in enumerate(inputs) if inp.edge is not None}
        self._tensor_at = {edge_of(tensor): tensor for tensor in visible}
        self._unattached = {
            self._recorder.value_of(tensor)
            for tensor in visible
            if edge_of(tensor) is not None and is_root(tensor)
        }
        self._viewed_in_place: dict[Node, bool] = {}
        self._sharers: dict[Node, list[torch.Tensor]] = {}  # by version counter
        for tensor in (*[inp.tensor for inp in inputs], *visible):
            if id(tensor) in self._inputs or is_root(tensor):
                for node in filter(None, self._recorder.nodes_of(tensor)):
                    self._sharers.setdefault(self._counter_of(node), []).append(tensor)
        self._edge_shapes: dict[Edge, Shape] = {}
        self._visible_by_node = {self._recorder.value_of(tensor): tensor for tensor in visible}
        self._placeholders: set[int] = set()
        self._packed: list[int] = []  # positions of the packed tensors
        if context.scalars.values:
            self.plan.numbers = self._new()
        for position, inp in enumerate(inputs):
            if inp.tensor.requires_grad and not inp.requires_grad and inp.tensor.is_leaf:
                self._add(steps.RequireGrad(position))

    def take_sizes(self, edge_shapes: dict[Edge, Shape], is_symbolic: bool) -> None:
        self._edge_shapes = edge_shapes
        self.plan.sizes = self._new() if is_symbolic else None

    def copy_before_writes(self, inp: InputTensor) -> None:
        copy = self.plan.copies[self._by_identity[id(inp.tensor)]] = self._new()
        if inp.edge is not None:
            self._by_edge[inp.edge] = copy

    def position(self, value: Any) -> int:
        """Return the position of a tensor, number or ``ctx``, adding steps to make it if needed."""
        if id(value) not in self._by_identity:
            is_number = is_real(value)
            self._by_identity[id(value)] = (self._read if is_number else self._make)(value)
        return self._by_identity[id(value)]

    def _read(self, number: Any) -> int:
        if type(number) is int:
            return self._emit(steps.ComputeSize, self._context.sizes.numbers.size_of(number))
        node = self._context.scalars.node_of(number)
        return self._emit(steps.ReadNumber, self.position_of_node(node), type(number))

    def _make(self, tensor: torch.Tensor) -> int:
        base, node = _torch.base_of(tensor), self._recorder.value_of(tensor)
        if type(tensor) in PLAIN_TYPES:
            if node is None:
                raise NotReplayableError("a tensor of unknown origin outlives the call")
            if base is not None and self._recorder.value_of(base) is not None:
                self.position(base)
            position = self.position_of_node(node)
        else:
            if base is not None and self._is_reachable(base):
                raise NotReplayableError("a view of a tensor subclass outlives the call")
            position, base = self._wrap(tensor), None
        has_own_counter = base is None and not (node and self._counter_of(node).op is INPUT)
        if has_own_counter and _torch.version_of(tensor):
            self._add(steps.SetVersion(position, _torch.version_of(tensor)))
        is_new_leaf = tensor.requires_grad and edge_of(tensor) is None
        if is_new_leaf and (base is None or not base.requires_grad):
            if tensor.grad is not None:
                raise NotReplayableError("a new leaf outlives the call with its gradient")
            self._add(steps.RequireGrad(position))
        return position

    def _counter_of(self, node: Node) -> Node:
        """Find the node that created this node's version counter."""
        while node.op is VIEW:
            call = self._recorder.views[node][0]
            if call.is_data or call.op.base_name == "_unsafe_view":
                break
            node = call.args[0]
        return node

    def _is_reachable(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._inputs or id(tensor) in self._visible

    def _wrap(self, tensor: torch.Tensor) -> int:
        names, metadata, others = flatten(tensor)
        parts = tuple([self.position(getattr(tensor, name)) for name in names])
        layout = tensor.shape, tensor.stride()
        wrapper = Wrapper(type(tensor), names, metadata, others, *layout, parts)
        return self._emit(steps.MakeWrapper, wrapper)

    def position_of_node(self, node: Node) -> int:
        chain, link = [], node
        while link not in self._by_node and link.op is VIEW:
            chain.append(link)
            link = self._recorder.views[link][0].args[0]
        if link not in self._by_node:
            self._by_node[link] = self.plan.owners[link] = self._new()
        position, unseen = self._by_node[link], self._before_detach(chain)
        for view in reversed(chain):
            call, which = self._recorder.views[view]
            position = self._emit(steps.MakeView, position, call, which)
            self._check_parent(call, needs_history=view not in unseen)
            if view not in unseen:
                self._by_node[view] = position
        return position

    def _before_detach(self, chain: list[Node]) -> set[Node]:
        """Views that feed a detach may be made before their base has history, so are not reused."""
        ops = [self._recorder.views[view][0].op for view in chain]
        names = [op.base_name for op in ops]
        if "detach" not in names or any(op.changes_layout for op in ops):
            return set()
        return set(chain[names.index("detach") + 1 :])

    def _check_parent(self, call: steps.ViewCall, needs_history: bool) -> None:
        parent, is_in_place = call.args[0], call.op.changes_layout
        if self._viewed_in_place.get(parent, False) or (
            is_in_place and parent in self._viewed_in_place
        ):
            raise NotReplayableError("two layouts of one tensor outlive the call")
        self._viewed_in_place[parent] = is_in_place
        needs_history &= call.grad_enabled and call.op.base_name != "detach"
        if needs_history and parent in self._unattached:
            raise NotReplayableError("a view is used before its base gets its history")

    def _new(self) -> int:
        self.plan.size += 1
        return self.plan.size - 1

    def _emit(self, step: Callable[..., Any], *fields: Any) -> int:
        self._add(step(target := self._new(), *fields))
        return target

    def attach(self, segments: list[Segment], backwards: dict[Segment, Backward]) -> None:
        """Create autograd nodes in eager's order, since the engine runs the newest first."""
        self.segment_starts = {segment.start for segment in segments}
        packed = self._context.autograd.packed if self._context.state.is_hooked else []
        self._packed = [self._new() for _ in packed]
        views = [
            (_torch.sequence_number(edge[0]), tensor)
            for edge, tensor in self._tensor_at.items()
            if edge is not None and not is_root(tensor)
        ]
        views.sort(key=lambda view: -view[0])
        for number, segment in reversed(list(enumerate(segments))):
            while views and views[-1][0] < _torch.sequence_number(segment.root):
                self.position(views.pop()[1])
            if is_custom(segment.root):
                self._attach_function(segment)
            else:
                self._attach_segment(number, segment, backwards[segment])
            shown = [self._tensor_at[x] for x in segment.entries if x in self._tensor_at]
            self._unattached -= set(map(self._recorder.value_of, shown))
        for _, view in reversed(views):
            self.position(view)
        self.plan.packs = [
            steps.PackSaved(target, self.position_of_node(item.value), item.requires_grad)
            for target, item in zip(self._packed, packed, strict=True)
        ]

    def _attach_segment(self, number: int, segment: Segment, backward: Backward) -> None:
        inputs = [self._source(edge) for edge in segment.exits]
        outputs = [self._output(edge) for edge in segment.entries]
        watched: dict[int, int] = {}
        for node, mask in backward.saved.items():
            for tensor in filter(self._has_history, self._sharers.get(self._counter_of(node), ())):
                # Eager checks the version of a saved wrapper, and not those of its inner tensors.
                is_plain = type(tensor) in PLAIN_TYPES
                if checked := backward.unwrapped.get(node, 0) if is_plain else mask:
                    position = self.position(tensor)
                    watched[position] = watched.get(position, 0) | checked
        dirty = [position for position in outputs if position < len(self._inputs)]
        packed = [self._packed[packing] for packing in backward.unpacked]
        shown = [i for i, position in enumerate(inputs) if position not in self._placeholders]
        views = {
            node: self.position(self._visible_by_node[node])
            for node in backward.saved
            if node.op is VIEW and node in self._visible_by_node
        }
        views = {node: position for node, position in views.items() if position not in outputs}
        edges = outputs, inputs, shown, segment.leaf_order
        self._add(steps.AttachSegment(number, backward, *edges, watched, views, dirty, packed))

    def _has_history(self, tensor: torch.Tensor) -> bool:
        """False for the root of a later segment, which an earlier node must not hold."""
        edge = edge_of(tensor)
        return edge is None or edge in self._by_edge

    def _attach_function(self, segment: Segment) -> None:
        node = segment.root
        application = self._context.autograd.functions[node]
        saved = [tensor for tensor in application.saved if tensor is not None]
        if list(map(_torch.version_of, saved)) != application.versions:
            raise NotReplayableError("a tensor changes after a custom Function has saved it")
        edges = iter(node.next_functions)
        arguments = [next(edges) if is_tensor else (None, 0) for is_tensor in application.is_tensor]
        args = [None if edge[0] is None else self._source(edge) for edge in arguments]
        outputs: list[int | None] = []
        for slot, tensor in enumerate(application.outputs):
            if application.signature.is_differentiable[slot]:
                outputs.append(self._output((node, slot)))
            elif tensor is None:
                outputs.append(None)
            else:
                known = self._recorder.value_of(tensor)
                outputs.append(self._placeholder(known.tensor if known else TensorType.of(tensor)))
        kept = [None if tensor is None else self.position(tensor) for tensor in application.saved]
        packed = self._packed[application.packings]
        fields = application.signature, args, outputs, kept, packed
        self._by_identity[id(node)] = self._emit(steps.AttachFunction, *fields)

    def _output(self, edge: Edge) -> int:
        tensor = self._tensor_at.get(edge)
        if tensor is None or not is_root(tensor):
            position = self._placeholder(self._type_at(edge))
        else:
            position = self.position(tensor)
        if tensor is None or is_root(tensor):
            self._by_edge[edge] = position
        return position

    def _source(self, edge: Edge) -> int:
        """Return the position of a tensor whose gradient flows along this edge."""
        if edge in self._by_edge:
            return self._by_edge[edge]
        if edge in self._tensor_at:
            return self.position(self._tensor_at[edge])
        leaf = edge[0].variable
        if self._is_reachable(leaf):
            return self.position(leaf)
        if None in self._recorder.nodes_of(leaf):
            raise NotReplayableError("a gradient goes to a tensor that the call never saw")
        position = self._by_edge[edge] = self._placeholder(self._type_at(edge))
        self._add(steps.RequireGrad(position))
        return position

    def _placeholder(self, type: TensorType) -> int:
        blank = TensorType(type.dtype, type.shape, (0,) * len(type.shape), device=type.device)
        position = self._emit(steps.MakePlaceholder, blank)
        self._placeholders.add(position)
        return position

    def _type_at(self, edge: Edge) -> TensorType:
        slot = _torch.gradient_slots(edge[0])[edge[1]]
        return TensorType(slot.dtype, self._edge_shapes.get(edge, slot.shape), device=slot.device)
