"""Splits a call's autograd graph into segments, each of which a replay runs as one node.

One node for the whole call would differ from eager. A tensor that the program can reach must also
get the gradient of its uses inside the call, and a backward from one output must leave the other
outputs' saved tensors alone. So a segment has a single root, from which all its nodes are reached.

A segment also ends after enough leaf gradients, so that communication overlaps the backward and
saved tensors are freed early. And it ends where eager would run another segment's node before this
one's next gradient, since hooks can observe that order.
"""

from __future__ import annotations

import functools
import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from firstlight import _torch
from firstlight.eager import leaf_order
from firstlight.eager.shape_only import DataNeededError
from firstlight.program.subclasses import is_wrapper_type
from firstlight.program.tensor_guards import Edge, edge_of

_Leading = list[tuple[Edge, Any]]  # edges, each with its target inside the call, or None
_SEGMENT_BYTES = 8 << 20  # of finished gradients: a third of a bucket of DistributedDataParallel
_MANY_LEAVES = 32  # After this many leaves, a segment ends even where the graph is wide.
_SAFE_DEPTH = 100  # in nodes, for a thread with a small stack


class NotReplayableError(Exception):
    """A replay could not reproduce the call's autograd graph or its outputs."""

    sequence_number: int | None = None  # of the autograd node that is to blame


_RunNode = Callable[[int, Any, list[Any]], Any]  # takes an index, a node and tangents


def skipping(numbers: Collection[int]) -> _RunNode:
    return lambda number, node, tangents: None if number in numbers else node(*tangents)


@dataclass(eq=False)
class Segment:
    entries: list[Edge]  # where gradients arrive; after `split`, all at the root
    nodes: list[Any] = field(default_factory=list)  # in the order in which the engine runs them
    exits: list[Edge] = field(default_factory=list)
    start: int = 0  # the root's number among all the call's nodes
    leaf_order: list[int] = field(default_factory=list)  # exits from the call, in eager's order

    @property
    def root(self) -> Any:
        return self.nodes[0]

    def exit_masks(self) -> list[int]:
        """Return for each node the exits that it reaches, as bits."""
        bits = {edge: 1 << number for number, edge in enumerate(self.exits)}
        masks: dict[Any, int] = {}
        for node in reversed(self.nodes):
            masks[node] = 0
            for edge in node.next_functions:
                masks[node] |= bits.get(edge) or masks.get(edge[0], 0)
        return [masks[node] for node in self.nodes]

    def propagate(
        self, tangents: Sequence[torch.Tensor | None], run: _RunNode | None = None
    ) -> list[torch.Tensor | None]:
        """Run the nodes as the engine would, but without calling hooks or freeing saved tensors.

        ``run`` replaces the call of each node, and returns None to skip it.
        """
        work = functools.partial(self._propagate, tangents, run or skipping(()))
        return _in_own_backward(work) if _torch.is_in_backward() else work()

    def _propagate(
        self, tangents: Sequence[torch.Tensor | None], run: _RunNode
    ) -> list[torch.Tensor | None]:
        arrived: dict[Edge, torch.Tensor] = {}
        exits = set(self.exits)

        def deliver(edges: Sequence[Edge], gradients: Sequence[torch.Tensor | None]) -> None:
            for edge, gradient in zip(edges, gradients, strict=True):
                if edge[0] is not None and gradient is not None:
                    gradient, earlier = _fitted(gradient, edge), arrived.get(edge)
                    arrived[edge] = gradient if earlier is None else earlier + gradient

        deliver(self.entries, tangents)
        for number, node in enumerate(self.nodes):
            edges = [(node, slot) for slot in range(len(_torch.gradient_slots(node)))]
            incoming = [None if edge in exits else arrived.pop(edge, None) for edge in edges]
            has_tangent = any(tangent is not None for tangent in incoming)
            try:
                if has_tangent and (results := run(number, node, incoming)) is not None:
                    deliver(node.next_functions, results if type(results) is tuple else (results,))
            except (NotReplayableError, DataNeededError) as error:
                error.sequence_number = _torch.sequence_number(node)
                raise
        return [arrived.get(edge) for edge in self.exits]


def _in_own_backward(work: Callable[[], Any]) -> Any:
    """Nodes skip gradients that the running backward does not need, so nest one that needs all."""
    results = []
    with _torch.outside_dispatch_modes(), _torch.DisableTransforms(), torch.enable_grad():
        start = torch.empty(0, requires_grad=True).view(0)
        tangent = torch.empty(0)
    # Asking the engine for `create_graph` would make it warn of a cycle that is not there.
    in_grad_mode = torch.enable_grad()(work) if torch.is_grad_enabled() else work
    start.register_hook(lambda _: results.append(in_grad_mode()))
    assert start.grad_fn is not None
    start.grad_fn.register_prehook(lambda _: (None,))
    with _torch.outside_batched_backward():
        options = {"keep_graph": False, "allow_unreachable": True, "accumulate_grad": True}
        _torch.run_engine((start,), (tangent,), create_graph=False, **options)
    return results.pop()


def _fitted(gradient: torch.Tensor, edge: Edge) -> torch.Tensor:
    slot = _torch.gradient_slots(edge[0])[edge[1]]
    if list(gradient.shape) != slot.shape:
        pairs = zip(slot.shape[::-1], gradient.shape[::-1], strict=False)
        is_summable = all(size == found or size == 1 for size, found in pairs)
        if gradient.dim() < len(slot.shape) or not is_summable:  # Eager's engine raises too.
            raise NotReplayableError("a derivative gives a gradient of the wrong shape")
        gradient = gradient.sum_to_size(slot.shape)
    dtype = edge[0].variable.grad_dtype if _is_leaf(edge[0]) else slot.dtype
    return gradient if dtype in (None, gradient.dtype) else gradient.to(dtype)


def is_custom(node: Any) -> bool:
    return isinstance(node, _torch.FunctionBase)


def is_root(tensor: torch.Tensor) -> bool:
    """Whether a replay gives the tensor its history from a segment, rather than by a view op."""
    is_plain_view = _torch.base_of(tensor) is not None and not is_wrapper_type(type(tensor))
    return not is_plain_view or is_custom((edge_of(tensor) or (None,))[0])


def split(
    visible: Iterable[torch.Tensor],
    customs: Iterable[Any],
    entries: Collection[Edge],
    starts: Collection[int] | None = (),
) -> list[Segment]:
    """Return the segments in backward order. ``entries`` are the edges of non-leaf inputs.

    Given the ``starts`` of an earlier split, it cuts an equal graph alike, whatever its sizes.
    Given None, it chooses the cuts itself.
    """
    slots: dict[Any, dict[int, None]] = defaultdict(dict, {node: {} for node in customs})
    viewed: list[Edge] = []
    for tensor in visible:
        edge = edge_of(tensor)
        if edge is None and _is_invalid_view(tensor):
            raise NotReplayableError("a view that autograd has invalidated outlives the call")
        if edge is not None and edge not in entries:
            if is_root(tensor):
                slots[edge[0]][edge[1]] = None
            else:
                viewed.append(edge)
    roots = set(slots)
    views = {edge: _viewed(edge, slots, entries) for edge in viewed}

    def following(node: Any) -> Iterable[tuple[Edge, Any]]:
        for edge in node.next_functions:
            anchor = views.get(edge, edge)
            if anchor[0] is not None:
                is_outside = anchor in entries or _is_leaf(anchor[0])
                yield edge, None if is_outside else anchor[0]

    segments: list[Segment] = []
    segment_of: dict[Any, Segment] = {}
    users: dict[Any, set[Segment]] = defaultdict(set)
    edges = dict(_in_order(roots, following))
    chooses = starts is None
    starts = set(_cuts_by_size(edges)) if starts is None else starts
    view_numbers = sorted(_torch.sequence_number(node) for node, _ in views)
    running: Segment | None = None

    def must_cut(segment: Segment | None, edge: Edge, target: Any) -> bool:
        """Whether sending this gradient as early as the segment runs would be observable."""
        if target is None:
            return segment is not running
        # In half precision the order of a sum matters, so a segment adds one term to a shared sum.
        is_repeated = segment in users[target]
        is_shared = target in roots or len(users[target]) > is_repeated
        return is_shared and (is_repeated or segment is not running) and _is_half(edge)

    for number, (node, leading) in enumerate(edges.items()):
        segment = next(iter(users[node]), None)
        is_first = node in roots or number in starts or len(users[node]) > 1
        while view_numbers and view_numbers[-1] > _torch.sequence_number(node):
            view_numbers.pop()
            running = None
        if chooses and not is_first:
            is_first = any(must_cut(segment, edge, target) for edge, target in leading)
        if segment is None or is_first or is_custom(segment.root):
            edges_in = [(node, slot) for slot in sorted(slots[node])]
            running = segment = Segment(edges_in, start=number)
            segments.append(segment)
        segment.nodes.append(node)
        segment_of[node] = segment
        for edge, target in leading:
            if target is not None:
                users[target].add(segment)
                if edge not in views:
                    slots[target][edge[1]] = None

    for segment in segments:
        outgoing = (pair for node in segment.nodes for pair in edges[node])
        leaving = [edge for edge, to in outgoing if segment_of.get(to) is not segment]
        segment.exits = list(dict.fromkeys(leaving))
    if chooses:
        numbers = {
            (segment, edge): i for segment in segments for i, edge in enumerate(segment.exits)
        }
        for segment, edge in leaf_order.predict(edges, segment_of):
            segment.leaf_order.append(numbers[segment, edge])
    return segments


def _cuts_by_size(edges: dict[Any, _Leading]) -> Iterator[int]:
    """After enough leaf gradients, cut at the next fork that all the others flow through."""
    uses = Counter(edge[0] for leading in edges.values() for edge, _ in leading)
    pending: set[Any] = set()
    size = count = 0
    for number, (node, leading) in enumerate(edges.items()):
        pending.discard(node)
        if size >= _SEGMENT_BYTES and len(leading) > 1 and (not pending or count >= _MANY_LEAVES):
            yield number
            size = count = 0
        for (following, _), target in leading:
            uses[following] -= 1
            if target is not None:
                pending.add(target)
            elif _is_leaf(following) and not uses[following]:
                leaf = following.variable
                size, count = size + leaf.numel() * leaf.itemsize, count + 1


def between(entries: list[Edge], exits: list[Edge]) -> Segment:
    stops = set(exits)

    def inside(edges: Iterable[Edge]) -> _Leading:
        return [
            (edge, edge[0])
            for edge in edges
            if edge[0] is not None and edge not in stops and not _is_leaf(edge[0])
        ]

    roots = {node for _, node in inside(entries)}
    nodes = [node for node, _ in _in_order(roots, lambda node: inside(node.next_functions))]
    return Segment(entries, nodes, exits)


def _in_order(
    roots: set[Any], following: Callable[[Any], Iterable[tuple[Edge, Any]]]
) -> Iterator[tuple[Any, _Leading]]:
    """Yield the nodes as the engine runs them: of those that are ready, the newest first."""
    waiting: Counter[Any] = Counter()
    edges: dict[Any, _Leading] = {}
    pending = list(roots)
    while pending:
        node = pending.pop()
        if node not in edges:
            edges[node] = list(following(node))
            targets = [target for _, target in edges[node] if target is not None]
            waiting.update(targets)
            pending += targets

    ready, order = sorted(_by_age(node) for node in roots if not waiting[node]), []
    while ready:
        order.append(node := heapq.heappop(ready)[-1])
        yield node, edges[node]
        for _, target in edges[node]:
            waiting[target] -= 1
            if target is not None and not waiting[target]:
                heapq.heappush(ready, _by_age(target))
    if len(order) > _SAFE_DEPTH:
        _free_without_recursion(order)


def _free_without_recursion(order: list[Any]) -> None:
    """Torch frees the nodes that Python has seen recursively, and a long chain overflows the stack.

    So some nodes hold the following ones in a list, which releases them one by one.
    """
    for start in range(0, len(order), _SAFE_DEPTH):
        order[start].metadata[__name__] = order[start + 1 : start + 1 + _SAFE_DEPTH][::-1]


def _by_age(node: Any) -> tuple[int, int, Any]:
    return -_torch.sequence_number(node), id(node), node


def _is_invalid_view(tensor: torch.Tensor) -> bool:
    """An output of ``torch.split`` raises once its base has changed. A replayed one would not."""
    try:
        tensor.grad_fn  # noqa: B018
    except RuntimeError:
        return not _torch.was_viewed_without_grad(tensor)  # Such a view never had a history.
    return False


def _is_half(edge: Edge) -> bool:
    return _torch.gradient_slots(edge[0])[edge[1]].dtype in (torch.bfloat16, torch.float16)


def _is_leaf(node: Any) -> bool:
    return type(node) is _torch.AccumulateGrad


def _viewed(edge: Edge, roots: dict[Any, dict[int, None]], entries: Collection[Edge]) -> Edge:
    """Find the edge of the root, leaf or input that a view was made from."""
    while True:
        node, slot = edge
        if edge in entries or _is_leaf(node) or slot in roots.get(node, ()):
            return edge
        if node is None or is_custom(node) or len(node.next_functions) != 1:
            raise NotReplayableError("a view's gradient passes through more than views")
        edge = node.next_functions[0]
