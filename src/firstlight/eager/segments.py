"""Cuts a call's real autograd graph into parts, each of which can be one node of ours.

One node for a whole call would not be eager. A tensor that the program can see must get the
gradient from its uses inside the call too, and a backward from one output must leave the others'
saved tensors and inputs alone. So a part has a single root, and all its nodes lie behind that root.

A long part is cut again, into *stages*. Each hands over its gradients and frees what it saved
before the next starts, so communication can overlap the backward and the peak of memory is lower.

A part runs all at once, at its root's turn. So it is also cut where eager would run a node of
another part before this one's next gradient is finished, as hooks could see that order.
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
from firstlight.program.subclasses import is_wrapper_type
from firstlight.program.tensor_guards import Edge, edge_of

_Leading = list[tuple[Edge, Any]]  # edges, each with the node that must wait for it, or None
_STAGE_BYTES = 8 << 20  # of finished gradients: a third of a bucket of DistributedDataParallel
_MANY_LEAVES = 32  # with this many finished, a stage ends even where the graph is wide
_SAFE_DEPTH = 100  # in nodes, for a thread with a small stack


class TangledGraphError(Exception):
    pass


_RunNode = Callable[[int, Any, list[Any]], Any]  # takes a node's number, the node and its tangents


def skipping(numbers: Collection[int]) -> _RunNode:
    return lambda number, node, tangents: None if number in numbers else node(*tangents)


@dataclass(eq=False)
class Segment:
    entries: list[Edge]  # where gradients arrive; after `split`, all at the root
    nodes: list[Any] = field(default_factory=list)  # in the order in which the engine runs them
    exits: list[Edge] = field(default_factory=list)
    start: int = 0  # the root's number among all the call's nodes
    leaf_order: list[int] = field(default_factory=list)  # the exits that leave the call, in turn

    @property
    def root(self) -> Any:
        return self.nodes[0]

    def exit_masks(self) -> list[int]:
        """For each node, the exits that lie behind it, as bits."""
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
        """Run the nodes as the engine would, but with no hook, and leaving all that they saved.

        ``run`` stands in for the call of each node, and gives None for one that it leaves out.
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
            if has_tangent and (results := run(number, node, incoming)) is not None:
                deliver(node.next_functions, results if type(results) is tuple else (results,))
        return [arrived.get(edge) for edge in self.exits]


def _in_own_backward(work: Callable[[], Any]) -> Any:
    """Nodes skip the gradients that the running backward does not want. This one wants all."""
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
        if gradient.dim() < len(slot.shape) or not is_summable:  # eager's engine raises too
            raise TangledGraphError("a derivative gives a gradient of the wrong shape")
        gradient = gradient.sum_to_size(slot.shape)
    dtype = edge[0].variable.grad_dtype if _is_leaf(edge[0]) else slot.dtype
    return gradient if dtype in (None, gradient.dtype) else gradient.to(dtype)


def is_custom(node: Any) -> bool:
    return isinstance(node, _torch.FunctionBase)


def is_root(tensor: torch.Tensor) -> bool:
    """Whether a tensor with history gets it from a part, rather than by being made as a view."""
    is_plain_view = _torch.base_of(tensor) is not None and not is_wrapper_type(type(tensor))
    return not is_plain_view or is_custom((edge_of(tensor) or (None,))[0])


def split(
    visible: Iterable[torch.Tensor],
    customs: Iterable[Any],
    entries: Collection[Edge],
    starts: Collection[int] | None = (),
) -> list[Segment]:
    """The parts, each before those behind it. ``entries`` lead to what is older than the call.

    Given the ``starts`` of an earlier split, it cuts an equal graph alike, whatever its sizes.
    Given None, it chooses the cuts itself.
    """
    slots: dict[Any, dict[int, None]] = defaultdict(dict, {node: {} for node in customs})
    views: dict[Edge, Edge] = {}
    for tensor in visible:
        edge = edge_of(tensor)
        if edge is None and _is_spoiled_view(tensor):
            raise TangledGraphError("a view that autograd has given up on outlives the call")
        if edge is not None and edge not in entries:
            if is_root(tensor):
                slots[edge[0]][edge[1]] = None
            else:
                views[edge] = edge
    roots = set(slots)
    for edge in views:
        views[edge] = _viewed(edge, slots, entries)

    def following(node: Any) -> Iterable[tuple[Edge, Any]]:
        """Each edge of a node, with the node inside the call that must wait for it."""
        for edge in node.next_functions:
            anchor = views.get(edge, edge)
            if anchor[0] is not None:
                is_outside = anchor in entries or _is_leaf(anchor[0])
                yield edge, None if is_outside else anchor[0]

    parts: list[Segment] = []
    part_of: dict[Any, Segment] = {}
    users: dict[Any, set[Segment]] = defaultdict(set)
    edges = dict(_in_order(roots, following))
    chooses = starts is None
    starts = set(_stage_starts(edges)) if starts is None else starts
    view_turns = sorted(_torch.sequence_number(node) for node, _ in views)
    running: Segment | None = None

    def must_cut(part: Segment | None, edge: Edge, target: Any) -> bool:
        """Whether sending a gradient along this edge at the part's turn would show."""
        if target is None:
            return part is not running
        # In half precision the order of a sum shows, so a part adds one term to those of others.
        is_repeated = part in users[target]
        is_shared = target in roots or len(users[target]) > is_repeated
        return is_shared and (is_repeated or part is not running) and _is_half(edge)

    for number, (node, leading) in enumerate(edges.items()):
        part = next(iter(users[node]), None)
        is_first = node in roots or number in starts or len(users[node]) > 1
        while view_turns and view_turns[-1] > _torch.sequence_number(node):
            view_turns.pop()
            running = None
        if chooses and not is_first:
            is_first = any(must_cut(part, edge, target) for edge, target in leading)
        if part is None or is_first or is_custom(part.root):
            running = part = Segment([(node, slot) for slot in sorted(slots[node])], start=number)
            parts.append(part)
        part.nodes.append(node)
        part_of[node] = part
        for edge, target in leading:
            if target is not None:
                users[target].add(part)
                if edge not in views:
                    slots[target][edge[1]] = None

    for part in parts:
        leaving = (
            e for node in part.nodes for e, target in edges[node] if part_of.get(target) is not part
        )
        part.exits = list(dict.fromkeys(leaving))
    if chooses:
        numbers = {(part, edge): i for part in parts for i, edge in enumerate(part.exits)}
        for part, edge in leaf_order.predict(edges, part_of):
            part.leaf_order.append(numbers[part, edge])
    return parts


def _stage_starts(edges: dict[Any, _Leading]) -> Iterator[int]:
    """Once enough gradients are finished, the next fork through which all others must flow."""
    uses = Counter(edge[0] for leading in edges.values() for edge, _ in leading)
    pending: set[Any] = set()
    size = count = 0
    for number, (node, leading) in enumerate(edges.items()):
        pending.discard(node)
        if size >= _STAGE_BYTES and len(leading) > 1 and (not pending or count >= _MANY_LEAVES):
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
    """All that lies between these edges, as one part."""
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
    """Each node once all before it are done, the youngest first."""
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

    So some nodes hold those that follow in a list, which lets go of them one by one, from its end.
    """
    for start in range(0, len(order), _SAFE_DEPTH):
        order[start].metadata[__name__] = order[start + 1 : start + 1 + _SAFE_DEPTH][::-1]


def _by_age(node: Any) -> tuple[int, int, Any]:
    return -_torch.sequence_number(node), id(node), node


def _is_spoiled_view(tensor: torch.Tensor) -> bool:
    """Such as one of ``split``'s after its base has changed. Made anew, it would work again."""
    try:
        tensor.grad_fn  # noqa: B018
    except RuntimeError:
        return not _torch.was_viewed_without_grad(tensor)  # that one never had a history
    return False


def _is_half(edge: Edge) -> bool:
    return _torch.gradient_slots(edge[0])[edge[1]].dtype in (torch.bfloat16, torch.float16)


def _is_leaf(node: Any) -> bool:
    return type(node) is _torch.AccumulateGrad


def _viewed(edge: Edge, roots: dict[Any, dict[int, None]], entries: Collection[Edge]) -> Edge:
    """The edge of the root, leaf or old tensor that a view was made from."""
    while True:
        node, slot = edge
        if edge in entries or _is_leaf(node) or slot in roots.get(node, ()):
            return edge
        if node is None or is_custom(node) or len(node.next_functions) != 1:
            raise TangledGraphError("a view's gradient passes through more than views")
        edge = node.next_functions[0]
