"""Turns each node of a functional graph into lazy values, stores or a library call."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from firstlight.diagnostics import UNKNOWN_LOCATION
from firstlight.ir.capabilities import Capabilities
from firstlight.ir.evaluator import BITS, evaluate
from firstlight.ir.expressions import (
    Buffer,
    Concatenation,
    Matmul,
    Value,
    Window,
    constant,
    expanded,
    memory_of,
    read,
)
from firstlight.ir.graph import Graph, Node
from firstlight.ir.op import CONSTANT, COPY, PICK, REQUIRE, UPDATE, VIEW, WRITE, AtenOp, Op, aten_op
from firstlight.ir.sizes import proves
from firstlight.ir.types import TensorType
from firstlight.ops.factories import EMPTY
from firstlight.ops.split_reductions import reduce
from firstlight.ops.table import IfFinite, OpContext, lower_op
from firstlight.schedule.aten_calls import aten_call
from firstlight.schedule.early_writes import journal_window, write_and_journal
from firstlight.schedule.matmul import gemm_step
from firstlight.schedule.steps import Call, Plan, Ref, Require, Store, Variable
from firstlight.schedule.templates import APPLY
from firstlight.trees import leaves, map_leaves

# What a node stands for: a lazy tensor, a tensor in memory, or a Python value.
Lowered: TypeAlias = Value | Ref | Variable | None
COPIES = (COPY, aten_op(torch.ops.aten.clone.default))


def _is_all_of(view: Value, buffer: Buffer, type: TensorType) -> bool:
    """Whether a buffer holds nothing but a view's elements, laid out as ``type`` says."""
    is_whole = not view.operands and view.offset == 0 and buffer.type.nbytes == type.nbytes
    if not is_whole or view.shape != type.shape or not type.is_dense:
        return False
    return all(
        n == 1 or a == b for n, a, b in zip(type.shape, view.layout(), type.strides, strict=True)
    )


def _evaluate(node: Node, sizes: Any, *values: Any) -> Any:
    return evaluate(node, values, sizes)


class Lowering:
    def __init__(
        self, graph: Graph, caps: Capabilities, declined: set[Node], in_place: set[Node]
    ) -> None:
        """Nodes in ``declined`` are left to ATen. Those in ``in_place`` write an input early."""
        self._graph = graph
        self._declined, self._in_place = declined, in_place
        self._outputs = set(graph.outputs)
        self._caps = caps
        self._plan = Plan()
        self._emit = self._plan.sequence.append
        self._location = UNKNOWN_LOCATION  # the source line of the current node
        self._values: dict[Node, Value] = {}
        self._refs: dict[Node, Ref] = {}
        self._variables: dict[Node, Variable] = {}
        self._results: dict[Node, Sequence[Lowered]] = {}
        self._placed: set[Value] = set()
        self._reusable: set[Buffer] = set()  # not inputs, so their last reader may overwrite them
        self._last_reader: dict[Node, Node | None] = {
            operand.owner: node for node in graph.nodes for operand in node.inputs
        }
        self._last_reader.update(dict.fromkeys(graph.outputs))
        self._primitives: dict[Op, Callable[[Node], Lowered]] = {
            COPY: self._copy,
            REQUIRE: self._require,
            UPDATE: self._update,
            WRITE: self._write,
        }

    def run(self) -> Plan:
        plan = self._plan
        for node in self._graph.inputs:
            if node is self._graph.sizes:
                plan.sizes = self._variables[node] = Variable()
                continue
            plan.inputs.append(Buffer(node.tensor, "given"))
            self._bind(node, Ref(plan.inputs[-1], node.tensor.at(0)))
        for node in self._graph.nodes:
            self._lower(node)
        plan.outputs = list(map(self._memory, self._graph.outputs))
        return plan

    def _memory(self, node: Node) -> Ref:
        """Have a tensor stored with its recorded strides, and return where."""
        if node not in self._refs:
            if node.op is VIEW:
                self._refs[node] = Ref(self._memory(node.args[0]).buffer, node.tensor)
            else:
                home = self._plan.homes.setdefault(self._values[node], Buffer(node.tensor))
                self._bind(node, Ref(home, node.tensor))
        return self._refs[node]

    def _argument(self, node: Node) -> Ref | Variable:
        return self._variables.get(node) or self._memory(node)

    def _allocate(self, type: TensorType, origin: str = "planned") -> Ref:
        buffer = Buffer(type.at(0), origin)
        if type.is_dense:
            self._reusable.add(buffer)
        return Ref(buffer, buffer.type)

    def _receivers(self, types: Sequence[Any]) -> list[Ref | Variable | None]:
        return [
            self._allocate(type, "result") if isinstance(type, TensorType) else type and Variable()
            for type in types
        ]

    def _writable(self, operand: Node, writer: Node) -> Ref:
        """Return memory that holds ``operand`` and that ``writer`` may change."""
        ref = self._refs.get(operand)
        if (
            ref is not None
            and operand.op is not VIEW
            and ref.buffer in self._reusable
            and not ref.buffer.escapes
            and self._last_reader[operand] is writer
            and (writer.op is UPDATE or sum(x.owner is operand for x in writer.inputs) == 1)
        ):
            return ref
        if not self._caps.can_access(operand.type):
            return self._evaluated(Node(COPY, (operand,), operand.tensor.at(0), writer.location))
        private = self._allocate(operand.tensor)
        if operand.op is not EMPTY:
            self._store(private.buffer, Window.of(private.type), self._values[operand])
        return private

    def _finish(self, result: Value | Concatenation, type: TensorType) -> Value | Ref:
        """Give what a lowering returned the recorded type, and a place in the sequence."""
        if isinstance(result, Value) and not type.is_dense:
            result = Concatenation([(Window.of(type), result)])
        if isinstance(result, Concatenation):
            ref = self._allocate(type)
            self._fill(ref.buffer, result)
            return ref
        value = result.to(type.dtype)
        buffer = value.source
        if isinstance(buffer, Buffer) and buffer.contents and _is_all_of(value, buffer, type):
            self._place(value)
            buffer.type = type
            self._reusable.add(buffer)
            return Ref(buffer, type)
        is_new = value.strides is None and value.op != "const" and value not in self._placed
        if not is_new or value.shape != type.shape:
            value = Value("copy", type.dtype, type.shape, (value,))
        value.strides = type.strides
        return self._place(value)

    def _lower(self, node: Node) -> None:
        self._location, op = node.location, node.op
        results: Sequence[Lowered]
        if op is PICK:
            results = [self._results[node.args[0]][node.args[1]]]
        elif op is APPLY:
            results = self._apply(node)
        elif op is VIEW:
            results = [self._view(node)]
        elif op is CONSTANT:
            self._constant(node)
            return
        elif node in self._in_place:
            results = [self._write_early(node)]
        elif node in self._outputs and (taken := self._takes_over(node)):
            results = [taken]
        elif isinstance(op, AtenOp):
            results = self._aten(node) or self._library_call(node)
        elif op in self._primitives and all(x in self._values for x in node.inputs):
            results = [self._primitives[op](node)]
        else:
            results = [self._evaluated(node)]
        if isinstance(node.type, tuple):
            self._results[node] = results
        else:
            self._bind(node, results[0])

    def _bind(self, node: Node, lowered: Lowered) -> None:
        if isinstance(lowered, Value):
            self._values[node] = lowered
        elif isinstance(lowered, Variable):
            self._variables[node] = lowered
        elif lowered is not None:
            self._refs[node] = lowered
            type = lowered.type
            if self._caps.can_access(type):
                self._values[node] = self._place(read(lowered.buffer, type.dtype, Window.of(type)))

    def _place(self, root: Value) -> Value:
        """Append the values that one node's lowering made, operands first."""
        placed, stack = self._placed, [root]
        while stack:
            value = stack[-1]
            if value in placed:
                stack.pop()
                continue
            needed = (value.source,) if isinstance(value.source, Value) else ()
            waiting = [x for x in (*value.operands, *needed) if x.op != "const" and x not in placed]
            if waiting:
                stack += reversed(waiting)
                continue
            placed.add(value)
            if isinstance(value.source, Buffer) and value.source.contents is not None:
                contents, value.source.contents = value.source.contents, None
                self._fill(value.source, contents)
            self._emit(value)
            if value.op == "checked":
                self._require_none(value.detail)
        return root

    def _stored(self, value: Value) -> tuple[Buffer, Window]:
        source, window = memory_of(value)
        if isinstance(source, Buffer):
            self._place(value)
            return source, window
        home = Buffer(TensorType(source.dtype, source.shape, source.layout()))
        return self._plan.homes.setdefault(self._place(source), home), window

    def _fill(self, buffer: Buffer, contents: Concatenation | Matmul) -> None:
        if isinstance(contents, Matmul):
            self._emit(gemm_step(contents, buffer, self._stored, self._is_intact))
            return
        pieces = [(window, self._place(x.to(buffer.type.dtype))) for window, x in contents.pieces]
        for window, piece in pieces:
            self._store(buffer, window, piece, contents.is_disjoint)

    def _is_intact(self, view: Value) -> bool:
        """Whether a view was placed lately, and no step has written to its buffer since."""
        for item in reversed(self._plan.sequence[-self._caps.max_fusion_distance :]):
            if item is view:
                return True
            if isinstance(item, Value):
                continue
            if view.source in ([item.buffer] if isinstance(item, Store) else item.writes):
                return False
        return False

    def _require_none(self, failure: Value, op_to_decline: Op | None = None) -> None:
        """Stop the run if any element of ``failure`` is true."""
        buffer = Buffer(TensorType(torch.bool, (1,) * failure.rank))
        flag = reduce(OpContext(buffer.type, self._caps), "amax", failure, range(failure.rank))
        if not proves(failure.numel - 1):  # a kernel over no elements is skipped
            self._store(buffer, Window.of(buffer.type), constant(False, torch.bool))
        self._store(buffer, Window.of(buffer.type), self._place(flag))
        self._emit(Require(buffer, self._location, op_to_decline))

    def _store(self, buffer: Buffer, window: Window, value: Value, is_piece: bool = False) -> None:
        value = expanded(value, window.shape)
        repeats = [d for d, n in enumerate(window.shape) if n != 1 and window.strides[d] == 0]
        if repeats:
            source, origin = memory_of(value)
            for dim in repeats:
                window, origin = window.narrowed(dim, 0, 1), origin.narrowed(dim, 0, 1)
            value = read(source, value.dtype, origin)
        self._place(value)
        self._emit(Store(buffer, window, value, is_piece))

    def _aten(self, node: Node) -> list[Lowered] | None:
        if node in self._declined:
            return None
        results = lower_op(node, self._caps, self._operand)
        if results is None:
            return None
        results, samples = results if isinstance(results, IfFinite) else (results, ())
        types, first = node.result_types, results[0]
        has_gaps = isinstance(node.type, TensorType) and not node.type.is_dense
        if has_gaps and isinstance(first, Value) and node not in self._laid_out:
            types = (TensorType(node.tensor.dtype, node.tensor.shape),)
        finished = [
            type and self._finish(result or Concatenation([]), type)
            for result, type in zip(results, types, strict=True)
        ]
        for sample in samples:
            self._require_none(~(abs(sample) < math.inf), node.op)
        return finished

    def _library_call(self, node: Node) -> list[Lowered]:
        args, writes = list(node.args), node.op.writes
        for i in writes:
            args[i] = map_leaves(args[i], Node, lambda x: self._writable(x, node))
        args = map_leaves(args, Node, self._argument)
        written, types = leaves([args[i] for i in writes], Ref), node.result_types
        fresh = self._receivers(types[: len(types) - len(written)])
        self._emit(aten_call(node, args, fresh, written))
        return [*fresh, *written]

    def _apply(self, node: Node) -> list[Ref]:
        template, length, operands = node.args
        results = list(map(self._allocate, node.result_types))
        self._plan.sequence += template.instantiate(
            length, [*map(self._memory, operands), *results]
        )
        return results

    @functools.cached_property
    def _laid_out(self) -> set[Node]:
        """Find the nodes whose strides may matter. The others are only stored in other tensors."""
        found = set(self._outputs)
        for node in self._graph.nodes:
            found.update(node.inputs[:1] if node.op in (UPDATE, WRITE) else node.inputs)
        return found

    def _operand(self, node: Node) -> Value:
        """An empty tensor has no value. It reaches only the lowerings that expect one."""
        return self._values.get(node) or Value("empty", node.tensor.dtype, node.tensor.shape)

    def _constant(self, node: Node) -> None:
        tensor, type = node.args[0], node.tensor
        buffer = Buffer(type, "given")
        self._plan.constants[buffer] = tensor
        self._bind(node, Ref(buffer, type))
        if type.numel == 1 and self._caps.can_access(type):
            number = constant(tensor.item(), type.dtype)
            self._values[node] = self._place(Value("copy", type.dtype, type.shape, (number,)))

    def _view(self, node: Node) -> Lowered:
        base, type = node.args[0], node.tensor
        if base not in self._refs and type.dtype is base.tensor.dtype and type.numel != 0:
            return self._place(read(self._values[base], type.dtype, Window.of(type)))
        buffer = self._memory(base).buffer
        if buffer.origin == "given" and type.dtype.itemsize > base.tensor.dtype.itemsize:
            self._evaluated(node)  # the evaluator checks that the input is aligned
        return Ref(buffer, type)

    def _copy(self, node: Node) -> Lowered:
        return self._finish(self._values[node.args[0]], node.tensor)

    def _takes_over(self, node: Node) -> Ref | None:
        """An output that copies a view of a whole tensor can take that tensor's memory instead."""
        if node.op not in COPIES:
            return None
        view, type = node.args[0], node.tensor
        base = view.owner
        is_whole = (type.dtype, type.span) == (base.tensor.dtype, base.tensor.span)
        if view.type is not type or not (is_whole and type.is_dense) or base in self._outputs:
            return None
        buffer = self._memory(base).buffer
        if buffer.origin == "given" or buffer.escapes:
            return None
        buffer.escapes = True
        return Ref(buffer, type)

    def _update(self, node: Node) -> Lowered:
        base, value, window = node.args
        ref = self._writable(base, node)
        self._store(ref.buffer, Window.of(window), self._values[value])
        return ref

    def _write_early(self, node: Node) -> Ref:
        journal = self._plan.journal = self._plan.journal or Variable()
        ref = self._memory(node.args[0])
        if isinstance(node.op, AtenOp):
            args = (journal, *map_leaves(node.args, Node, self._argument))
            function = functools.partial(write_and_journal, node.op)
            self._emit(Call(node, function, args, writes=[ref.buffer]))
        elif node.op is UPDATE and self._refs.get(node.args[1]) != Ref(ref.buffer, node.args[2]):
            window = Ref(ref.buffer, node.args[2])
            self._emit(Call(node, journal_window, (journal, window)))
            self._store(ref.buffer, Window.of(window.type), self._values[node.args[1]])
        return ref

    def _require(self, node: Node) -> None:
        pairs = zip(map(self._values.__getitem__, node.args[0]), node.args[1], strict=True)
        tests = [abs(x) < math.inf if truth is None else x.equals(truth) for x, truth in pairs]
        self._require_none(self._place(~functools.reduce(operator.and_, tests)))

    def _write(self, node: Node) -> None:
        target, value, *before = node.args
        ref = self._memory(target)
        if not before:
            self._store(ref.buffer, Window.of(ref.type), self._values[value])
            return
        dtype, stored = BITS[ref.type.dtype.itemsize], map(self._memory, (value, *before))
        new, old = (read(x.buffer, dtype, Window.of(x.type)) for x in stored)
        changed = self._place(new.differs(old))
        self._emit(Store(ref.buffer, Window.of(ref.type), new, mask=changed))

    def _evaluated(self, node: Node) -> Any:
        """Leave a primitive to the evaluator."""
        args = map_leaves(node.args, Node, self._argument)
        (result,) = self._receivers([node.type])
        target = result.buffer if isinstance(result, Ref) else result
        writes = [args[0].buffer] if node.op is WRITE else []
        function = functools.partial(_evaluate, node)
        self._emit(Call(node, function, (self._plan.sizes, *args), target, writes=writes))
        return result
