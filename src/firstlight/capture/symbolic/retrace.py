"""Makes each call on the tape again, on shadows, and then the backward."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from firstlight import _torch
from firstlight.capture import recorder
from firstlight.capture.symbolic.annotations import MismatchError, laid_out_like
from firstlight.capture.symbolic.decompositions import for_shadows
from firstlight.capture.symbolic.matcher import Matcher, type_of
from firstlight.capture.symbolic.symints import from_torch, to_torch
from firstlight.diagnostics import log
from firstlight.eager import segments
from firstlight.eager.segments import Segment, is_custom
from firstlight.interpreter.native.faults import describe_error
from firstlight.interpreter.native.signals import reraise_if_asynchronous
from firstlight.ir.graph import Node, leaves
from firstlight.ir.sizes import Sym
from firstlight.ir.types import Shape, TensorType, is_symbolic
from firstlight.program import torch_state
from firstlight.program.backward import Backward
from firstlight.program.outputs import with_bases
from firstlight.program.subclasses import Wrapper, leaves_of, map_leaves, rebuild, structure
from firstlight.program.tape import TensorId, TorchCall, mapped, tensors_in
from firstlight.program.tensor_guards import Edge, InputTensor, edge_of

if TYPE_CHECKING:
    from firstlight.capture.context import TorchHost

_MAX_RESTARTS = 8


class SecondRun:
    def __init__(self, host: TorchHost, follows_data: bool) -> None:
        self._host, self._tape = host, host.tape
        self._annotations = host.sizes.annotations
        self._assumptions = self._annotations.assumptions
        self._matcher = Matcher(self._annotations, host.recorder.log)
        self._matcher.follows_data = follows_data
        self._mirrors_eager = host.state.saved_tensor_hooks is not torch_state.Hooks.NONE
        self._restarts = 0
        self._rewind()

    def _rewind(self) -> None:
        self._done = 0
        self._solved_before = self._assumptions.solved
        self._shadows: dict[TensorId, Any] = {}
        self._nodes: dict[TensorId, Any] = {}
        self._customs: dict[Any, None] = {}
        self._earlier: set[Any] = set()  # the edges that lead out of the call

    def catch_up(self) -> None:
        calls = self._tape.calls
        self._host.sizes.blame()
        with self._apart_from_the_program(is_behind=self._done < len(calls) - 1):
            while self._done < len(calls) and self._host.sizes.second_run is self:
                call = calls[self._done]
                try:
                    self._follow(call)
                    self._nodes.update(zip(call.results, call.nodes, strict=True))
                    self._done += 1
                except Exception as error:
                    reraise_if_asynchronous(error)
                    if self._recover(call, error):
                        break
        if self._done < len(calls) and self._host.sizes.second_run is self:
            self.catch_up()

    def _recover(self, call: TorchCall, error: Exception) -> bool:
        """Pin what the call could not take as symbols. Says whether the run starts over."""
        name = getattr(call.function, "__name__", call.function)
        log(
            "captures",
            lambda: f"{self._host.location()}: {name} pins its sizes, as {describe_error(error)}",
        )
        numbers, types = self._operands(call)
        made = [
            size for (node, _), size in self._annotations.late.items() if self._made(call, node)
        ]
        for sizes in (numbers, [*types, *made]):
            before = self._assumptions.solved
            self._annotations.specialize(sizes)
            if self._assumptions.solved > before:
                break
        if call.has_history:
            # Its operands' shadows still have symbolic sizes, and their history is needed.
            self._restarts += 1
            if self._restarts > _MAX_RESTARTS or self._assumptions.solved == self._solved_before:
                self._host.sizes.give_up(error)
            self._rewind()
        elif self._assumptions.solved == before:
            if None in types:
                self._host.sizes.give_up(error)
            self._skip(call)
            self._nodes.update(zip(call.results, call.nodes, strict=True))
            self._done += 1
        return call.has_history

    def _made(self, call: TorchCall, node: Node) -> bool:
        entries = (self._host.recorder.log[i] for i in call.span)
        return any(entry.node in (node, *node.args[:1]) for entry in entries)

    def _operands(self, call: TorchCall) -> tuple[list[Any], list[TensorType | None]]:
        """The symbolic numbers that a call takes, and its tensors' types: None if unknown."""
        found: list[Any] = []
        mapped((call.args, call.kwargs), (TensorId, Sym), found.append)
        numbers = [self._assumptions.resolved(x) for x in found if type(x) is Sym]
        trees = [self._node(x) for x in found if type(x) is TensorId]
        nodes = [node for tree in trees for node in list(leaves_of(tree)) or [None]]
        return leaves(numbers, Sym), [
            self._annotations.type_of(node) if node else None for node in nodes
        ]

    def _node(self, ref: TensorId) -> Any:
        return self._nodes.get(ref) or self._tape.first_nodes[ref]

    def _follow(self, call: TorchCall) -> None:
        if not call.has_history and not self._is_symbolic(call):
            self._skip(call)
            return
        args, kwargs = mapped((call.args, call.kwargs), (TensorId, Sym), self._operand)
        is_in_state = call.state == self._tape.state()
        state = contextlib.nullcontext() if is_in_state else torch_state.restored(*call.state)
        with state, self._matcher.expecting(call.span, call.function):
            results = tensors_in(for_shadows(call.function)(*args, **kwargs))
        for ref, node, shadow in zip(call.results, call.nodes, results, strict=True):
            self._assign(node, shadow)
            self._shadows[ref] = shadow
            if call.has_history and is_custom(shadow.grad_fn):
                self._customs[shadow.grad_fn] = None

    def _assign(self, tree: Any, shadow: Any) -> None:
        types = list(leaves_of(structure(shadow, type_of)))
        if not types or (type(tree) is Wrapper and is_symbolic(types)):
            raise MismatchError("a tensor has no shadow, or is a wrapper with symbolic sizes")
        for node, found in zip(leaves_of(tree), types, strict=True):
            self._annotations.assign(node, found)

    def _skip(self, call: TorchCall) -> None:
        for ref, node in zip(call.results, call.nodes, strict=True):
            if ref in self._shadows and node is not self._node(ref):
                del self._shadows[ref]  # its layout has changed in place

    def _is_symbolic(self, call: TorchCall) -> bool:
        numbers, types = self._operands(call)
        if numbers or any(type is not None and type.is_symbolic for type in types):
            return True
        entries = [self._host.recorder.log[i] for i in call.span]
        if None in types:  # a wrapper of torch.func shows what it holds to the dispatcher alone
            operands = [x for entry in entries for x in leaves(entry.args, Node)]
            return any(self._annotations.type_of(x).is_symbolic for x in operands)
        return self._matcher.follows_data and any(
            recorder.sizes_by_data(entry.node.op, entry.args) for entry in entries
        )

    def _operand(self, value: TensorId | Sym) -> Any:
        if isinstance(value, Sym):
            return to_torch(self._assumptions, value)
        if value not in self._shadows:
            self._shadows[value] = self._as_found(
                self._node(value), self._tape.input_tensors.get(value)
            )
        return self._shadows[value]

    def _as_found(self, tree: Any, old: InputTensor | None) -> torch.Tensor:
        shadow = self._shadow_of(tree).requires_grad_(old is not None and old.requires_grad)
        if old is None or old.edge is None:
            return shadow
        with torch_state.restored(True, False, ()), self._matcher.expecting(range(0)):
            result = _torch.apply_function(_Earlier, shadow, self._shadow_of(tree))
        self._earlier.add(edge_of(result))
        return result

    def _shadow_of(self, tree: Any) -> torch.Tensor:
        """A wrapper subclass can have one if its own sizes are constant, as a weight's are."""
        types = map_leaves(tree, lambda node: node and self._annotations.type_of(node))
        if type(types) is TensorType:
            return self._matcher.shadow(types)
        if tree is None or is_symbolic(list(leaves_of(types))) or _is_distributed(tree.kind):
            raise MismatchError("a tensor of this kind has no shadow")
        with self._matcher.expecting(range(0)):
            return rebuild(types, self._matcher.shadow)

    @contextlib.contextmanager
    def _apart_from_the_program(self, is_behind: bool = False) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._host.pause())
            stack.enter_context(_torch.DisableFunctions())
            if _torch.saved_tensor_hooks(False) is not None:
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_kept, self._unpacked))
            if is_behind:
                stack.enter_context(torch_state.keeping_autocast_cache())
                stack.enter_context(torch_state.choosing_as(self._host.state))
            yield

    def _unpacked(self, shadow: torch.Tensor) -> torch.Tensor:
        """Under the caller's hooks, the dry backward takes each saved tensor as a new input."""
        type = type_of(shadow)
        if type is None or not self._mirrors_eager:
            return shadow
        return self._matcher.shadow(type.at(0))

    def is_contiguous(self, type: TensorType, args: Any, kwargs: dict[str, Any]) -> None:
        """Assume what the answer rests on."""
        with self._apart_from_the_program(), self._matcher.expecting(range(0)):
            self._matcher.shadow(type).is_contiguous(*args, **kwargs)

    def backward(
        self,
        shown: Sequence[torch.Tensor],
        parts: list[Segment],
        backwards: dict[Segment, Backward],
    ) -> dict[Edge, Shape]:
        """Type the dry backward. Returns the shape of the gradient at each end of a part."""
        with self._apart_from_the_program():
            twins = self._parts(shown, {part.start for part in parts})
            if list(map(_outline, parts)) != list(map(_outline, twins)):
                raise MismatchError("the shadows have another autograd graph")
            shapes = {}
            for part, twin in zip(parts, twins, strict=True):
                edges = zip((*part.entries, *part.exits), (*twin.entries, *twin.exits), strict=True)
                shapes.update({edge: _shape_at(other) for edge, other in edges})
                if part in backwards and backwards[part].can_run:
                    self._propagate(twin, backwards[part])
        return shapes

    def check_views(self, shown: Sequence[torch.Tensor]) -> None:
        """A view that outlives the call is made again by its own op, whose sizes we must know."""
        view_calls = self._host.recorder.view_calls
        packed = [
            node
            for p in self._host.autograd.packed
            if self._mirrors_eager
            for node in leaves_of(p.value)
        ]
        for node in (*packed, *(node for tensor in shown for node in self._host.nodes_of(tensor))):
            while node in view_calls:
                if node in self._matcher.unmatched_views:
                    raise MismatchError("the shadows have made a view another way")
                node = view_calls[node][0].args[0]

    def _parts(self, shown: Sequence[torch.Tensor], starts: set[int]) -> list[Segment]:
        input_tensors = {
            id(self._shadows[ref]) for ref in self._tape.input_tensors if ref in self._shadows
        }
        visible = [self._shadows[self._tape.ref(t)] for t in shown if edge_of(t) is not None]
        visible = with_bases(visible, lambda tensor: id(tensor) in input_tensors)
        return segments.split(visible, self._customs, self._earlier, starts)

    def _propagate(self, twin: Segment, backward: Backward) -> None:
        annotations, tangents = self._annotations, []
        for edge, node in zip(twin.entries, backward.tangents, strict=True):
            if type(node) is Wrapper:
                annotations.specialize(_shape_at(edge))
            else:
                annotations.assign(node, laid_out_like(node.tensor, _shape_at(edge)))
            tangents.append(self._shadow_of(node))
        for number, node in backward.unpacked.items():
            saved = self._host.autograd.packed[number].value
            annotations.assign(node, annotations.type_of(saved).at(0))
        with torch_state.restored(False, False, ()), self._matcher.expecting(backward.span):
            gradients = twin.propagate(tangents, segments.skipping(backward.skipped))
        for node, gradient in zip(backward.gradients, gradients, strict=True):
            if node is not None or gradient is not None:
                self._assign(node, gradient)


class _Earlier(torch.autograd.Function):
    """Stands for the history that an old tensor came with."""

    @staticmethod
    def forward(ctx: Any, _: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(result)
        return result


def _kept(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def _is_distributed(kind: type) -> bool:
    return _torch.is_sharded_type(kind) or _torch.is_pending_type(kind)


def _outline(part: Segment) -> tuple[int, int, bool]:
    return len(part.entries), len(part.exits), is_custom(part.root)


def _shape_at(edge: Edge) -> Shape:
    return tuple(map(from_torch, _torch.gradient_slots(edge[0])[edge[1]].shape))
