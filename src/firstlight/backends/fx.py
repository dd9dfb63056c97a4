"""Runs a graph on a torch.compile backend.

Such a backend may choose other layouts, use other random numbers and reorder reads of data. So it
gets only the runs of pure tensor ops, each as one FX graph, and ATen runs the nodes between them.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from firstlight import _torch
from firstlight.backends import Backend, Build, BuildOptions, Executable
from firstlight.backends.cpu.capabilities import CAPABILITIES
from firstlight.diagnostics import Phases, is_strict, warn_once
from firstlight.interpreter.native.faults import describe_error
from firstlight.interpreter.native.signals import reraise_if_asynchronous
from firstlight.ir.evaluator import conform, evaluate
from firstlight.ir.graph import Graph, Node
from firstlight.ir.modes import InModes
from firstlight.ir.op import COPY, PICK, UPDATE, VIEW, AtenOp
from firstlight.ir.types import TensorType
from firstlight.trees import map_leaves

aten = torch.ops.aten
CompileFx = Callable[[fx.GraphModule, list[torch.Tensor]], Callable[..., Any]]
_UNTRACEABLE = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


class FxBackend(Backend):
    capabilities = CAPABILITIES  # only the partitioner reads these
    takes_symbolic_sizes = False  # FX would need torch's own symbols, and so sympy
    builds_quickly = False

    def __init__(self, compile_fx: CompileFx) -> None:
        self._compile_fx = compile_fx

    def build(self, graph: Graph, options: BuildOptions) -> Build[Executable]:
        yield from ()
        return _FxExecutable(graph, self._compile_fx, options.phases)


class _FxExecutable(Executable):
    def __init__(self, graph: Graph, backend: CompileFx, phases: Phases) -> None:
        self._graph = graph
        # A view is made where it is read, so it is in no step.
        nodes = [node for node in graph.nodes if node.op is not VIEW]
        runs = [(is_pure, list(run)) for is_pure, run in itertools.groupby(nodes, _is_pure)]
        last_run = {x.owner: i for i, (_, run) in enumerate(runs) for n in run for x in n.inputs}
        last_run |= dict.fromkeys(graph.outputs, len(runs))

        self._steps: list[Callable[[dict[Node, Any]], None]] = []
        for i, (is_pure, run) in enumerate(runs):
            needed = [node for node in run if last_run.get(node, i) > i]
            is_fx = is_pure and needed
            self._steps.append(_Subgraph(run, needed, backend, phases) if is_fx else _on_aten(run))
        self._dying: list[list[Node]] = [[] for _ in range(len(runs) + 1)]
        for node, i in last_run.items():
            self._dying[i].append(node)

    def __call__(self, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        values: dict[Node, Any] = dict(zip(self._graph.inputs, inputs, strict=True))
        for step, dying in zip(self._steps, self._dying, strict=False):
            step(values)
            for node in dying:
                values.pop(node, None)
        return [values[node] for node in self._graph.outputs]


def _is_pure(node: Node) -> bool:
    op = node.op
    if op is PICK:
        return _is_pure(node.args[0])
    types = node.type if isinstance(node.type, tuple) else (node.type,)
    if not all(type is None or (isinstance(type, TensorType) and type.is_dense) for type in types):
        return False
    if not isinstance(op, AtenOp) or isinstance(op, InModes):  # FX would lose the modes
        return op in (COPY, UPDATE)
    returns = _torch.schema_of(op.overload).returns
    has_one_level = len(returns) == 1 or len(returns) == len(types) > 1
    is_in_place = op.writes == (0,) and op.fresh_results == (False,)
    is_plain = (is_in_place or not op.writes) and not (node.uses_rng or op.tags & _UNTRACEABLE)
    return is_plain and has_one_level and any(types) and "storage_offset" not in op.parameters


def _read(node: Node, values: dict[Node, Any]) -> Any:
    return evaluate(node, [values[node.owner]]) if node.op is VIEW else values[node]


def _on_aten(nodes: Sequence[Node]) -> Callable[[dict[Node, Any]], None]:
    def run(values: dict[Node, Any]) -> None:
        for node in nodes:
            values[node] = evaluate(node, map_leaves(node.args, Node, lambda x: _read(x, values)))

    return run


class _Subgraph:
    """One FX graph. It is compiled in its first run, whose inputs are the backend's examples."""

    def __init__(
        self, nodes: Sequence[Node], outputs: list[Node], backend: CompileFx, phases: Phases
    ) -> None:
        writer = _FxWriter(nodes)
        self._module = writer.module(outputs)
        self._inputs, self._outputs = writer.inputs, outputs
        self._backend, self._phases = backend, phases
        self._compiled: Callable[..., Any] | None = None

    def __call__(self, values: dict[Node, Any]) -> None:
        inputs = [_plain(_read(node, values)) for node in self._inputs]
        if self._compiled is None:
            self._compiled = self._compile(inputs)
        for node, result in zip(self._outputs, self._compiled(*inputs), strict=True):
            values[node] = _plain(conform(node, result, node.type))

    def _compile(self, inputs: list[torch.Tensor]) -> Callable[..., Any]:
        try:
            with self._phases.timing("backend"):
                return self._backend(self._module, inputs)
        except Exception as error:
            reraise_if_asynchronous(error)
            if is_strict():
                raise RuntimeError("the backend failed") from error
            warn_once(f"the backend raised {describe_error(error)}; its graph replays through ATen")
            return self._module


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, as a tensor that is no view, needs no gradient and has version 0."""
    return _torch.reinterpret_tensor(tensor, tensor.shape, tensor.stride(), 0)


class _FxWriter:
    """FX values may have any strides, so a view first lays out its base as eager does."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.inputs: list[Node] = []
        self._graph = fx.Graph()
        self._values: dict[Node, Any] = {}
        own = set(nodes)
        for node in dict.fromkeys(x for each in nodes for x in each.inputs if x.owner not in own):
            self._values[node] = self._graph.placeholder(f"in{len(self.inputs)}")
            self.inputs.append(node)
        for node in nodes:
            self._values[node] = self._translate(node, map_leaves(node.args, Node, self._value))

    def module(self, outputs: Sequence[Node]) -> fx.GraphModule:
        self._graph.output(tuple(self._values[node] for node in outputs))
        return fx.GraphModule({}, self._graph)

    def _call(self, function: Any, *args: Any, **keywords: Any) -> fx.Node:
        return self._graph.call_function(function, args, keywords)

    def _translate(self, node: Node, args: Sequence[Any]) -> fx.Node:
        op = node.op
        if isinstance(op, AtenOp):
            if op.writes:
                args = [self._call(aten.clone.default, args[0]), *args[1:]]
            positional, keywords = op.unbind([list(x) if type(x) is tuple else x for x in args])
            result = self._call(op.overload, *positional, **keywords)
            is_list = _torch.schema_of(op.overload).returns[0].type.kind() == "ListType"
            is_list_of_one = is_list and not isinstance(node.type, tuple)
            return self._call(operator.getitem, result, 0) if is_list_of_one else result
        if op is PICK:
            return self._call(operator.getitem, *args)
        memory = self._memory(args[0], node.tensor, is_copy=op is COPY)
        if op is UPDATE:
            _, value, window = args
            layout = list(window.shape), list(window.strides), window.offset
            memory = self._call(aten.as_strided_scatter.default, memory, value, *layout)
        return self._window(memory, node.tensor, node.tensor.numel)

    def _value(self, node: Node) -> fx.Node:
        if node not in self._values:  # a view of one of the subgraph's own nodes
            base, type = node.owner.tensor, node.tensor
            memory = self._memory(self._values[node.owner], base)
            if type.dtype != base.dtype:
                memory = self._call(aten.view.dtype, memory, type.dtype)
            self._values[node] = self._window(memory, type, base.nbytes // type.dtype.itemsize)
        return self._values[node]

    def _memory(self, value: fx.Node, type: TensorType, is_copy: bool = False) -> fx.Node:
        """The elements of a dense type in one dimension, in the order of their addresses."""
        ordered = self._call(aten.permute.default, value, _outermost_first(type))
        as_one = aten.clone.default if is_copy else aten.contiguous.default
        ordered = self._call(as_one, ordered, memory_format=torch.contiguous_format)
        return self._call(aten.view.default, ordered, [type.numel])

    def _window(self, memory: fx.Node, type: TensorType, length: int) -> fx.Node:
        if not type.is_dense or type.numel != length:
            layout = list(type.shape), list(type.strides), type.offset
            return self._call(aten.as_strided.default, memory, *layout)
        # Backends fuse through view and permute, but seldom through as_strided.
        order = _outermost_first(type)
        ordered = self._call(aten.view.default, memory, [type.shape[axis] for axis in order])
        return self._call(aten.permute.default, ordered, list(map(order.index, range(len(order)))))


def _outermost_first(type: TensorType) -> list[int]:
    return sorted(range(len(type.shape)), key=lambda axis: -type.strides[axis])
