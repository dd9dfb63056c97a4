"""Retraces each call on the tape, and then the backward, on symbolic tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from firstlight import _torch
from firstlight.capture.autograd.notes import Packed
from firstlight.capture.recorder import sizes_by_data
from firstlight.capture.symbolic.annotations import Annotations, MismatchError, laid_out_like
from firstlight.capture.symbolic.decompositions import symbolic_form
from firstlight.capture.symbolic.matcher import Matcher, type_of
from firstlight.capture.symbolic.oblivious import small_sizes
from firstlight.capture.symbolic.symints import from_torch, to_torch
from firstlight.capture.tape import Tape
from firstlight.diagnostics import log
from firstlight.eager.history import with_bases, with_history
from firstlight.eager.segments import Segment, is_custom, skipping, split
from firstlight.interpreter.native.faults import describe_error
from firstlight.interpreter.native.signals import reraise_if_asynchronous
from firstlight.ir.graph import Node
from firstlight.ir.sizes import Sym
from firstlight.ir.types import Shape, TensorType, is_symbolic
from firstlight.program import torch_state
from firstlight.program.backward import Backward
from firstlight.program.subclasses import Wrapper, leaves_of, map_parts, rebuild, structure
from firstlight.program.tape import TensorId, TorchCall
from firstlight.program.tensor_guards import Edge, InputTensor, edge_of
from firstlight.trees import leaves, map_leaves

_MAX_RESTARTS = 8


class Retracer:
    def __init__(
        self,
        tape: Tape,
        annotations: Annotations,
        state: torch_state.TorchState,
        packed: list[Packed],
        allows_unbacked: bool,
        least_size: Callable[[int], int],
    ) -> None:
        self._tape, self._recorder, self._state, self._packed = tape, tape.recorder, state, packed
        self._annotations, self._assumptions = annotations, annotations.assumptions
        self._matcher = Matcher(annotations, tape.recorder.log, allows_unbacked, least_size)
        self._restarts = 0
        self._rewind()

    def _rewind(self) -> None:
        self._done = 0
        self._solved_before = self._assumptions.solved
        self._tensors: dict[TensorId, Any] = {}
        self._nodes: dict[TensorId, Any] = {}
        self._customs: dict[Any, None] = {}
        self._input_edges: set[Any] = set()

    def catch_up(self) -> Exception | None:
        """Retrace the new calls. Return an error that specializing their sizes did not cure."""
        calls = self._tape.calls
        with self._isolated(is_behind=self._done < len(calls) - 1):
            while self._done < len(calls):
                call = calls[self._done]
                try:
                    self._follow(call)
                except Exception as error:
                    reraise_if_asynchronous(error)
                    if not self._recover(call, error):
                        return error
                    if call.has_history:
                        break
        return self.catch_up() if self._done < len(calls) else None

    def _recover(self, call: TorchCall, error: Exception) -> bool:
        """Specialize a failed call's numbers, or else its tensors. Return whether to go on."""
        name = getattr(call.function, "__name__", call.function)
        subject = f"{self._assumptions.location}: {name}"
        log("captures", lambda: f"{subject} specializes its sizes, as {describe_error(error)}")
        numbers, types = self._operands(call)
        ops = {self._recorder.log[i].node for i in call.span}
        unbacked = self._annotations.unbacked.items()
        made = [size for (x, _), size in unbacked if any(op in (x, *x.args[:1]) for op in ops)]
        before = self._assumptions.solved
        # The real call may have taken another path for a size-oblivious size of 0 or 1.
        small = small_sizes(leaves(types, TensorType)) + numbers
        self._assumptions.exclude_small(
            [n for n in small if any(x.captured < 2 for x in n.symbols)]
        )
        if self._assumptions.solved == before:
            self._annotations.specialize(numbers)
        if self._assumptions.solved == before:
            self._annotations.specialize([*types, *made])
        if call.has_history:
            # The operands keep their stale sizes, and can be remade only along with their history.
            self._restarts += 1
            if self._restarts > _MAX_RESTARTS or self._assumptions.solved == self._solved_before:
                return False
            self._rewind()
        elif self._assumptions.solved == before:
            if None in types:
                return False
            self._skip(call)
        return True

    def _operands(self, call: TorchCall) -> tuple[list[Any], list[TensorType | None]]:
        """Return a call's symbolic numbers, and its tensors' types, with None where unknown."""
        found: list[Any] = []
        map_leaves((call.args, call.kwargs), (TensorId, Sym), found.append)
        numbers = [self._assumptions.resolved(x) for x in found if type(x) is Sym]
        trees = [self._node(x) for x in found if type(x) is TensorId]
        nodes = [node for tree in trees for node in leaves_of(tree) or [None]]
        return leaves(numbers, Sym), [node and self._annotations.type_of(node) for node in nodes]

    def _node(self, ref: TensorId) -> Any:
        return self._nodes.get(ref) or self._tape.first_nodes[ref]

    def _follow(self, call: TorchCall) -> None:
        if not call.has_history and not self._is_symbolic(call):
            self._skip(call)
            return
        args, kwargs = map_leaves((call.args, call.kwargs), (TensorId, Sym), self._operand)
        is_in_state = call.state == torch_state.modes()
        state = contextlib.nullcontext() if is_in_state else torch_state.restored(*call.state)
        with state, self._matcher.expecting(call.span, call.function):
            results = leaves(symbolic_form(call.function)(*args, **kwargs), torch.Tensor)
        for ref, node, tensor in zip(call.results, call.nodes, results, strict=True):
            self._assign(node, tensor)
            self._tensors[ref] = tensor
            # A cast that does nothing returns an input, whose stand-in history is a custom node.
            is_input = call.has_history and edge_of(tensor) in self._input_edges
            if call.has_history and not is_input and is_custom(tensor.grad_fn):
                self._customs[tensor.grad_fn] = None
        self._advance(call)

    def _assign(self, tree: Any, tensor: Any) -> None:
        types = leaves_of(structure(tensor, type_of))
        if not types or (type(tree) is Wrapper and is_symbolic(types)):
            raise MismatchError("a result is not symbolic, or is a wrapper with symbolic sizes")
        for node, found in zip(leaves_of(tree), types, strict=True):
            self._annotations.assign(node, found)

    def _skip(self, call: TorchCall) -> None:
        for ref, node in zip(call.results, call.nodes, strict=True):
            if ref in self._tensors and node is not self._node(ref):
                del self._tensors[ref]  # The call changed its layout in place.
        self._advance(call)

    def _advance(self, call: TorchCall) -> None:
        self._nodes.update(zip(call.results, call.nodes, strict=True))
        self._done += 1

    def _is_symbolic(self, call: TorchCall) -> bool:
        numbers, types = self._operands(call)
        if numbers or is_symbolic(types):
            return True
        ops = [self._recorder.log[i] for i in call.span]
        if None in types:  # Only the dispatcher sees the tensor inside a torch.func wrapper.
            operands = leaves([op.args for op in ops], Node)
            return any(self._annotations.type_of(x).is_symbolic for x in operands)
        return self._matcher.allows_unbacked and any(sizes_by_data(x.node.op, x.args) for x in ops)

    def _operand(self, value: TensorId | Sym) -> Any:
        if isinstance(value, Sym):
            return to_torch(self._assumptions, value)
        if value not in self._tensors:
            inp = self._tape.input_tensors.get(value)
            self._tensors[value] = self._with_grad_state(self._tensor_for(self._node(value)), inp)
        return self._tensors[value]

    def _with_grad_state(self, tensor: torch.Tensor, inp: InputTensor | None) -> torch.Tensor:
        if inp is None or inp.edge is None:
            return tensor.requires_grad_(inp is not None and inp.requires_grad)
        with torch_state.restored(True, False, ()), self._matcher.expecting():
            (tensor,) = with_history([tensor])
        self._input_edges.add(edge_of(tensor))
        return tensor

    def _tensor_for(self, tree: Any) -> torch.Tensor:
        """A wrapper subclass is supported if its sizes are constant, as a weight's are."""
        types = map_parts(tree, lambda node: node and self._annotations.type_of(node))
        if type(types) is TensorType:
            return self._matcher.tensor(types)
        if tree is None or is_symbolic(leaves_of(types)) or _is_distributed(tree.kind):
            raise MismatchError("a tensor of this kind cannot be symbolic")
        with self._matcher.expecting():
            return rebuild(types, self._matcher.tensor)

    @contextlib.contextmanager
    def _isolated(self, is_behind: bool = False) -> Iterator[None]:
        """Hide the retrace from the recorder, and from the program's modes and hooks."""
        with self._recorder.pause(), _torch.DisableFunctions(), contextlib.ExitStack() as stack:
            if _torch.saved_tensor_hooks(False) is not None:
                hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: x, self._unpack)
                stack.enter_context(hooks)
            if is_behind:
                stack.enter_context(torch_state.keeping_autocast_cache())
                stack.enter_context(torch_state.choosing_as(self._state))
            yield

    def _unpack(self, tensor: torch.Tensor) -> torch.Tensor:
        """Under the caller's hooks, the dry backward takes each saved tensor as a new input."""
        type = type_of(tensor)
        return self._matcher.tensor(type.at(0)) if type and self._state.is_hooked else tensor

    def is_contiguous(self, type: TensorType, args: Any, kwargs: dict[str, Any]) -> None:
        """Let torch decide on symbolic sizes, which records the assumptions that it needs."""
        with self._isolated(), self._matcher.expecting():
            self._matcher.tensor(type).is_contiguous(*args, **kwargs)

    def backward(
        self,
        escaping: Sequence[torch.Tensor],
        segments: list[Segment],
        backwards: dict[Segment, Backward],
    ) -> dict[Edge, Shape]:
        tensors, shapes = self._tensors, {}
        with self._isolated():
            inputs = {id(tensors[ref]) for ref in self._tape.input_tensors if ref in tensors}
            visible = [tensors[self._tape.ref(x)] for x in escaping if edge_of(x) is not None]
            visible = with_bases(visible, lambda tensor: id(tensor) in inputs)
            copies = split(visible, self._customs, self._input_edges, {x.start for x in segments})
            if list(map(_outline, segments)) != list(map(_outline, copies)):
                raise MismatchError("the retrace has another autograd graph")
            for real, copy in zip(segments, copies, strict=True):
                edges = zip(real.entries + real.exits, copy.entries + copy.exits, strict=True)
                shapes.update({edge: _shape_at(other) for edge, other in edges})
                if real in backwards and backwards[real].can_run:
                    self._propagate(copy, backwards[real])
        return shapes

    def check_views(self, escaping: Sequence[torch.Tensor]) -> None:
        """A replay repeats the view ops of escaping tensors, so it needs their symbolic sizes."""
        views, nodes = self._recorder.views, leaves([*map(self._recorder.nodes_of, escaping)], Node)
        if self._state.is_hooked:
            nodes += [node for packed in self._packed for node in leaves_of(packed.value)]
        for node in nodes:
            while node in views:
                if node in self._matcher.unmatched_views:
                    raise MismatchError("the retrace made a view with another op")
                node = views[node][0].args[0]

    def _propagate(self, segment: Segment, backward: Backward) -> None:
        annotations, tangents = self._annotations, []
        for edge, node in zip(segment.entries, backward.tangents, strict=True):
            if type(node) is Wrapper:
                annotations.specialize(_shape_at(edge))
            else:
                annotations.assign(node, laid_out_like(node.tensor, _shape_at(edge)))
            tangents.append(self._tensor_for(node))
        for number, node in backward.unpacked.items():
            annotations.assign(node, annotations.type_of(self._packed[number].value).at(0))
        with torch_state.restored(False, False, ()), self._matcher.expecting(backward.span):
            gradients = segment.propagate(tangents, skipping(backward.skipped))
        for node, gradient in zip(backward.gradients, gradients, strict=True):
            if node is not None or gradient is not None:
                self._assign(node, gradient)


def _is_distributed(kind: type) -> bool:
    return _torch.is_sharded_type(kind) or _torch.is_pending_type(kind)


def _outline(segment: Segment) -> tuple[int, int, bool]:
    return len(segment.entries), len(segment.exits), is_custom(segment.root)


def _shape_at(edge: Edge) -> Shape:
    return tuple(map(from_torch, _torch.gradient_slots(edge[0])[edge[1]].shape))
