"""Runs one torch function, and its autograd nodes, on shape-only tensors with other numbers.

Above the dispatcher, torch's C++ computes with a Python number, branches on it, rejects it and
saves it for the backward. Running that very code shows what eager does with a new value.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from firstlight import _torch
from firstlight.eager import shape_only
from firstlight.eager.dispatch_keys import expand, expansion
from firstlight.eager.history import with_history
from firstlight.eager.segments import Segment
from firstlight.interpreter.native.signals import reraise_if_asynchronous
from firstlight.ir.op import AtenOp, aten_op
from firstlight.ir.types import TensorType
from firstlight.program import torch_state
from firstlight.program.tensor_guards import edge_of
from firstlight.trees import leaves, map_leaves

_INDEX_DTYPES = (torch.int32, torch.int64)


@dataclass(frozen=True)
class Operand:
    type: TensorType
    requires_grad: bool


@dataclass(frozen=True)
class Written:
    """A result that is the op's own argument."""

    position: int


@dataclass
class Trace:
    """What the dispatcher saw. Two runs with an equal outline differ only in their scalars."""

    outline: list[Any] = field(default_factory=list)
    scalars: list[Any] = field(default_factory=list)
    # The ops of the forward, and then of each node. Each maps its positions to indices of scalars.
    parts: list[list[tuple[Any, dict[int, int]]]] = field(default_factory=list)


@dataclass
class DryCall:
    function: Callable[..., Any]
    values: list[Any]  # the positional arguments and then the keyword ones
    keywords: tuple[str, ...]
    state: torch_state.TorchState
    # Each op that is no view, with the types of its results. The first trace adds the backward's.
    results: list[tuple[Any, Any]]

    def trace(self, numbers: Mapping[int, Any]) -> Trace | None:
        """Replace some values, or none in the first trace. None means an error, or other ops."""
        try:
            with self._in_state():
                return _Tracer(self, is_learning=not numbers).run(numbers)
        except Exception as error:
            reraise_if_asynchronous(error)
            return None

    @contextlib.contextmanager
    def _in_state(self) -> Iterator[None]:
        state = self.state
        with (
            _torch.outside_saved_tensor_hooks(),
            torch_state.choosing_as(state),
            torch_state.keeping_autocast_cache() if state.autocast else contextlib.nullcontext(),
            torch_state.restored(state.grad_mode, state.inference_mode, state.autocast),
        ):
            yield


class _Tracer(_torch.DispatchMode):
    def __init__(self, call: DryCall, is_learning: bool) -> None:
        super().__init__()
        self._call, self._trace, self._done = call, Trace(parts=[[]]), 0
        self._ops, self._is_learning, self._is_backward = self._trace.parts[0], is_learning, False
        self._runner = shape_only.DryRunner()
        self._tensors: dict[int, tuple[int, torch.Tensor]] = {}  # numbered, by address

    def run(self, numbers: Mapping[int, Any]) -> Trace:
        call, trace = self._call, self._trace
        values = [numbers.get(i, value) for i, value in enumerate(call.values)]
        values = map_leaves(values, Operand, self._operand)
        count, start = len(values) - len(call.keywords), _torch.next_sequence_number()
        with self._on():
            keywords = dict(zip(call.keywords, values[count:], strict=True))
            result = call.function(*values[:count], **keywords)
        trace.outline.append(self._described(result))
        segment = history_since(start, leaves(values, torch.Tensor), leaves(result, torch.Tensor))
        if segment.nodes:
            slots = [_torch.gradient_slots(node)[slot] for node, slot in segment.entries]
            tangents = [self._blank(TensorType(x.dtype, x.shape, device=x.device)) for x in slots]
            trace.parts += [[] for _ in segment.nodes]
            self._is_backward, self._ops = True, []
            with torch_state.restored(False, False, ()), self._on():
                segment.propagate(tangents, self._run_node)
        return trace

    def _run_node(self, number: int, node: Any, tangents: list[Any]) -> Any:
        self._ops = self._trace.parts[number + 1]
        gradients = node(*tangents)
        self._ops = []  # Summing gradients is the work of no node.
        self._trace.outline.append((type(node), self._described(gradients)))
        return gradients

    @contextlib.contextmanager
    def _on(self) -> Iterator[None]:
        _torch.push_dispatch_mode(self)
        try:
            yield
        finally:
            _torch.pop_dispatch_mode(None)

    def _operand(self, operand: Operand) -> torch.Tensor:
        tensor = self._blank(operand.type)
        if operand.requires_grad and self._call.state.grad_mode:
            return with_history([tensor])[0]  # A leaf could not be changed in place.
        return tensor.requires_grad_(operand.requires_grad)

    def _blank(self, type: TensorType) -> torch.Tensor:
        """C++ may read indices or lengths through a pointer, so those are zeros."""
        tensor = (shape_only.zeros if type.dtype in _INDEX_DTYPES else shape_only.empty)(type)
        self._note(self._runner.adopt(tensor) if self._is_learning else tensor)
        return tensor

    def _note(self, tensor: torch.Tensor) -> None:
        self._tensors.setdefault(tensor.data_ptr(), (len(self._tensors), tensor))

    def _described(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            known = self._tensors.get(value.data_ptr())
            if known is None:  # C++ made it without the dispatcher, perhaps from the number.
                with _torch.DisableDispatch():
                    return repr(value.tolist())
            return known[0]
        if isinstance(value, (tuple, list)):
            return [self._described(item) for item in value]
        return value

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, kwargs, trace = aten_op(func), kwargs or {}, self._trace
        if expansion(op) is not None:
            caller = None if self._is_backward else self._call.function
            return expand(self, op, caller, args, kwargs)
        bound, places, outline = op.bind(args, kwargs), {}, [func]
        for position, value in enumerate(bound):
            if type(value) is float or (type(value) is int and position in _scalar_positions(op)):
                places[position], value = len(trace.scalars), type(value)
                trace.scalars.append(bound[position])
            outline.append(self._described(value))
        trace.outline.append(outline)
        self._ops.append((func, places))

        is_new = self._is_learning and self._is_backward
        if is_new or is_view(op):
            result = self._runner(func, args, kwargs)
            for tensor in leaves(result, torch.Tensor):
                self._note(tensor)
            if not is_view(op):  # Later runs reuse the types, as the runner may run the kernel.
                types = Written(0) if op.writes else map_leaves(result, torch.Tensor, TensorType.of)
                self._call.results.append((func, types))
            return result
        (expected, results), self._done = self._call.results[self._done], self._done + 1
        if func is not expected:
            raise RuntimeError(f"the real call has not run {func} here")
        results = map_leaves(results, TensorType, self._blank)
        return map_leaves(results, Written, lambda written: bound[written.position])


def is_view(op: AtenOp) -> bool:
    """These ops compute nothing, so they really run."""
    is_free = op.base_name == "_unsafe_view" or op.overload is shape_only.LAZY_ZEROS
    return op.overload.is_view or op.changes_layout or is_free


@functools.cache
def _scalar_positions(op: AtenOp) -> set[int]:
    """An int counts as a scalar where the schema would take a float too."""
    kinds = [str(argument.type) for argument in _torch.schema_of(op.overload).arguments]
    return {i for i, kind in enumerate(kinds) if "number" in kind or "Tensor" in kind}


def history_since(
    start: int, operands: Sequence[torch.Tensor], results: Sequence[torch.Tensor]
) -> Segment:
    """Return the autograd nodes that one call has made, from the sequence number ``start`` on."""
    # A view that is changed in place has the new history on its base.
    roots = [x if (base := _torch.base_of(x)) is None else base for x in operands]
    roots += [x for x in results if not any(x is operand for operand in operands)]
    edges = list(dict.fromkeys(filter(None, map(edge_of, roots))))
    made = range(start, _torch.next_sequence_number())
    found: dict[Any, int] = {}
    pending = edges[:]
    while pending:
        node = pending.pop()[0]
        if node is None or node in found or type(node) is _torch.AccumulateGrad:
            continue
        if (number := _torch.sequence_number(node)) in made:
            found[node] = number
            pending += node.next_functions
    entries = [edge for edge in edges if edge[0] in found]
    return Segment(entries, sorted(found, key=found.__getitem__, reverse=True))
