"""Repeats a call's torch functions without computing anything, to rebuild its autograd nodes."""

from __future__ import annotations

import itertools
from collections.abc import Collection
from typing import Any

import torch

from firstlight import _torch
from firstlight.eager import dispatch_keys, shape_only
from firstlight.eager.dispatch_keys import expand, expansion
from firstlight.eager.segments import is_custom
from firstlight.eager.shape_only import LAZY_ZEROS, is_on_meta
from firstlight.ir.graph import Node
from firstlight.ir.op import INPUT, VIEW, AtenOp, aten_op
from firstlight.ir.sizes import Sym, value_of
from firstlight.ir.types import TensorType, concrete
from firstlight.program import torch_state
from firstlight.program.recording import Rerun
from firstlight.program.subclasses import PLAIN_TYPES, Wrapper, plain_parts, rebuild
from firstlight.program.tape import Dispatched, TensorId, TorchCall
from firstlight.trees import leaves, map_leaves

DIFFERS = "firstlight: the rebuilt autograd graph differs from the recorded one. Please report it"


class ShapeOnlyForward(_torch.DispatchMode):
    """Each op returns uninitialized memory in the recorded layout. View ops really run."""

    def __init__(self, rerun: Rerun, sizes: Any, wanted: Collection[Node]) -> None:
        super().__init__()
        self.owners: dict[Node, torch.Tensor] = {}  # the `wanted` tensors, for the caller to fill
        self._rerun, self._sizes, self._wanted = rerun, sizes, wanted
        self._next = self._end = 0
        self._caller: Any = None

    def run(self, tensors: dict[TensorId, torch.Tensor]) -> list[Any]:
        """Add each result to ``tensors``, which has the inputs. Return the custom nodes."""
        customs: dict[Any, None] = {}
        with torch_state.keeping_autocast_cache(), torch_state.choosing_as(self._rerun.state):
            for state, calls in itertools.groupby(self._rerun.calls, key=lambda call: call.state):
                with torch_state.restored(*state):
                    for call in calls:
                        results = self._make(call, tensors)
                        tensors.update(zip(call.results, results, strict=True))
                        for node, tensor in zip(call.nodes, results, strict=True):
                            if type(node) is Node and node.op is VIEW and node in self._wanted:
                                self.owners[node] = tensor
                        customs.update({t.grad_fn: None for t in results if is_custom(t.grad_fn)})
        return list(customs)

    def _make(self, call: TorchCall, tensors: dict[TensorId, torch.Tensor]) -> list[torch.Tensor]:
        def operand(value: TensorId | Sym) -> Any:
            if isinstance(value, Sym):
                return value_of(value, self._sizes)
            if value in call.contents:
                like = tensors[value]
                return torch.tensor(call.contents[value], dtype=like.dtype, device=like.device)
            return tensors[value]

        args, kwargs = map_leaves((list(call.args), call.kwargs), (TensorId, Sym), operand)
        for key, ref in call.numbers.items():
            given = args if type(key) is int else kwargs
            given[key] = type(given[key])(tensors[ref].item())
        self._next, self._end, self._caller = call.span.start, call.span.stop, call.function
        _torch.push_dispatch_mode(self)
        try:
            return leaves(call.function(*args, **kwargs), torch.Tensor)
        finally:
            _torch.pop_dispatch_mode(None)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _torch.is_faking():
            return func(*args, **kwargs)
        if any(kind not in PLAIN_TYPES for kind in types):
            self._caller = dispatch_keys.SUBCLASS
            return self._wrapper_results(func, (*args, *kwargs.values()))
        if expansion(op := aten_op(func)) is not None:
            return expand(self, op, self._caller, args, kwargs)
        bound = op.bind(args, kwargs)
        entry = None if func.is_view else self._take(func)
        if entry is None and not _computes_nothing(op, bound):
            raise RuntimeError(DIFFERS)
        if entry is None or entry.node.op is VIEW or op.changes_layout or func is LAZY_ZEROS:
            return func(*args, **kwargs)
        return self._results(op, bound, entry)

    def _wrapper_results(self, func: Any, args: Any) -> Any:
        """Rebuild the recorded results, since the subclass's dispatch might now run other ops."""
        ahead = map(self._rerun.wrapper_ops.get, range(self._next, self._end))
        entry = next((x for x in ahead if x is not None and x.func is func), None)
        if entry is None:
            return NotImplemented  # the subclass runs, and its inner ops reach this mode
        self._next = entry.stop
        parts = [part for tensor in leaves(args, torch.Tensor) for part in plain_parts(tensor)]
        made = dict(zip(entry.operands, parts, strict=True))

        def blank(node: Node) -> torch.Tensor:
            if node not in made:
                source = next((x for x in made if x.owner is node.owner), node.owner)
                layout, window = concrete((source.tensor, node.tensor), self._sizes)
                if source not in made:
                    made[source] = self._note(source, shape_only.empty(layout))
                if node not in made:
                    made[node] = _same_memory(made[source], layout, window)
            return made[node]

        return map_leaves(entry.results, (Node, Wrapper), lambda tree: rebuild(tree, blank))

    def _take(self, func: Any) -> Dispatched | None:
        log = self._rerun.log
        for number in range(self._next, self._end):
            if log[number].func is func:
                self._next = number + 1
                return log[number]
        return None

    def _results(self, op: AtenOp, bound: list[Any], entry: Dispatched) -> Any:
        recorded = entry.node.args if entry.node.op.writes else entry.args
        known: dict[Node, torch.Tensor] = {}
        for position in op.writes:
            targets = leaves(recorded[position], Node)
            for node, tensor in zip(targets, leaves(bound[position], torch.Tensor), strict=True):
                layout = concrete(node.tensor, self._sizes)
                if tensor.shape != layout.shape:  # `out=` resizes an empty tensor
                    tensor.resize_(layout.span).as_strided_(layout.shape, layout.strides)
                known[node] = self._note(node, tensor)

        def result(node: Node) -> torch.Tensor:
            if node in known:
                return known[node]
            return self._note(node, shape_only.empty(concrete(node.tensor, self._sizes)))

        return map_leaves(entry.results, Node, result)

    def _note(self, node: Node, tensor: torch.Tensor) -> torch.Tensor:
        owner = node.owner
        if owner in self._wanted and owner.op is not INPUT and owner not in self.owners:
            if node is owner:
                self.owners[owner] = tensor
            else:  # the owner is a constant, which no op has produced
                type, window = concrete((owner.tensor, node.tensor), self._sizes)
                layout = type.shape, type.strides, -window.offset
                self.owners[owner] = _torch.reinterpret_tensor(tensor, *layout)
        return tensor


def _same_memory(tensor: torch.Tensor, layout: TensorType, window: TensorType) -> torch.Tensor:
    """Given a tensor that is the view ``layout`` of some owner, return the view ``window``."""
    start = (tensor.storage_offset() - layout.offset) * layout.dtype.itemsize
    offset = start // window.dtype.itemsize + window.offset
    view = torch.empty(0, dtype=window.dtype, device=window.device)
    return view.set_(tensor.untyped_storage(), offset, window.shape, window.strides)


def _computes_nothing(op: AtenOp, bound: list[Any]) -> bool:
    """Whether the op may be missing from the recorder's log."""
    if op.overload.is_view or op.changes_layout or op.name == _torch.WAIT:
        return True
    return is_on_meta(bound) or op.base_name in ("_unsafe_view", "_has_same_storage_numel")
