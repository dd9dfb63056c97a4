"""Represents Python numbers that vary between calls as values in the graph.

Each is a 0-dim float64 tensor, so its arithmetic is lowered and fused like any other. The numbers
that exist before the call are the elements of one extra input.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from firstlight.capture.number_operands import NumberOperands
from firstlight.capture.symbolic.tracker import SizeTracker
from firstlight.capture.tape import Tape
from firstlight.interpreter.machine import Machine
from firstlight.interpreter.state.records import Slot
from firstlight.interpreter.state.scalars import NUMBER_TYPES, is_bool
from firstlight.ir.graph import Node
from firstlight.ir.op import CONTENTS, DERIVE, INPUT, REQUIRE, VIEW, AtenOp, aten_op
from firstlight.ir.types import CPU, TensorType
from firstlight.program.tape import TensorId

_aten = torch.ops.aten
_NUMBER = TensorType(torch.float64, ())
_TRUTH = TensorType(torch.bool, ())
_SIGNED_INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64)

_TOTAL: dict[Any, str] = {
    **dict.fromkeys((operator.add, operator.iadd), "add.Tensor"),
    **dict.fromkeys((operator.sub, operator.isub), "sub.Tensor"),
    **dict.fromkeys((operator.mul, operator.imul), "mul.Tensor"),
    **dict.fromkeys((abs, math.fabs), "abs.default"),
    **dict.fromkeys((float, operator.pos), "clone.default"),
    operator.neg: "neg.default",
    math.tanh: "tanh.default",
}
# Where Python would raise or return a complex number, these ops give inf or NaN.
_PARTIAL = {
    **dict.fromkeys((operator.truediv, operator.itruediv), "div.Tensor"),
    **dict.fromkeys((operator.pow, operator.ipow, math.pow), "pow.Tensor_Tensor"),
    **{getattr(math, name): f"{name}.default" for name in ("sqrt", "exp", "log", "sin", "cos")},
}
_TESTS = {
    **{getattr(operator, name): f"{name}.Tensor" for name in ("lt", "le", "eq", "ne", "gt", "ge")},
    math.isnan: "isnan.default",
    math.isinf: "isinf.default",
}


@functools.cache
def _op(name: str) -> AtenOp:
    return aten_op(operator.attrgetter(name)(_aten))


def _is_exact(integer: int) -> bool:
    return abs(integer) <= 2**53


def _is_single(number: Any) -> bool:
    """Whether this is an array library's float32."""
    return getattr(number, "itemsize", None) == 4 and type(number.item()) is float


class Scalars:
    """Implements the interpreter's ``Calculator``."""

    def __init__(self, vm: Machine, tape: Tape, sizes: SizeTracker) -> None:
        self.input = Node(INPUT, (), _NUMBER)  # `close_input` sets its length.
        self.values: list[Any] = []  # the elements of the input
        self.slots: list[Slot] = []
        self.stand_ins: dict[TensorId, Node] = {}  # tensors passed to torch in place of numbers
        self.operands = NumberOperands()
        self.has_read = False  # whether the program read a float from a tensor
        self._vm, self._tape, self._recorder, self._sizes = vm, tape, tape.recorder, sizes
        self._add = tape.recorder.add
        self._nodes: dict[Any, tuple[Node, Any]] = {}  # by id, or by `hex()` for a constant
        self._tensors: dict[tuple[int, torch.dtype], torch.Tensor] = {}

    def close_input(self) -> list[Node]:
        self.input.type = TensorType(torch.float64, (len(self.values),))
        return [self.input] if self.values else []

    def can_hold(self, number: Any) -> bool:
        """An input integer needs a guard, since the next call's may not fit a float64."""
        vm = self._vm
        if type(number) is int and vm.ledger.is_old(number):
            return vm.numbers.apply(_is_exact, number)
        if isinstance(number, int):
            return _is_exact(number)
        return isinstance(number, float) or _is_single(number)

    def fits(self, number: Any, dtype: torch.dtype) -> bool:
        """Guard that the dtype holds the number. If not, eager may raise, and a cast never does."""
        if not (dtype.is_floating_point or dtype in _SIGNED_INTEGERS) or not self.can_hold(number):
            return False
        apply = self._vm.numbers.apply
        limit = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype).max
        return dtype is torch.float64 or apply(operator.le, apply(abs, number), limit)

    def node_of(self, number: Any) -> Node:
        is_varying = id(number) in self._vm.numbers.varying
        key = id(number) if is_varying else float(number).hex()
        if key not in self._nodes:
            if is_varying and number not in self._sizes.numbers:
                slot = self._vm.ledger.slot_of(number)
                assert slot is not None
                node = self._add(VIEW, (self.input,), _NUMBER.at(len(self.values)))
                self.values.append(number)
                self.slots.append(slot)
            else:
                options = (torch.float64, None, CPU, None)
                node = self._add(_op("full.default"), ((), float(number), *options), _NUMBER)
                if is_varying:
                    size = self._sizes.numbers.size_of(number)
                    self._sizes.annotations.arguments[node] = ((), size, *options)
            self._nodes[key] = node, number
        return self._nodes[key][0]

    def read(self, source: Node, value: float) -> float:
        """Follow the float that the program takes from a tensor with one element."""
        type, self.has_read = source.tensor, True
        if type.shape:
            annotations = self._sizes.annotations
            offset = annotations.type_of(source).offset
            element = TensorType(type.dtype, (), (), type.offset, type.device)
            source = self._add(VIEW, (source.owner,), element)
            annotations.assign(source, source.tensor.at(offset))
        self._nodes[id(value)] = self._cast(source, torch.float64), value
        return self._vm.numbers.adopt(value)

    def tensor_for(self, number: Any, dtype: torch.dtype) -> torch.Tensor:
        """Return a shared, read-only tensor to pass to torch in place of the number."""
        tensor = self._tensors.get((id(number), dtype))
        if tensor is None:
            node = self._cast(self.node_of(number), dtype)
            tensor = self._tensors[id(number), dtype] = self._recorder.scalar_for(node, number)
            self.stand_ins[self._tape.ref(tensor)] = node
        return tensor

    def stand_in_for(self, number: Any) -> TensorId:
        return self._tape.ref(self.tensor_for(number, torch.float64))

    def derive(
        self, function: Callable[..., Any], numbers: Sequence[Any], count: int
    ) -> list[Node]:
        """Make each replay call a Python function of the numbers. Return a node for each result."""
        args = function, *map(self.node_of, numbers)
        results = self._add(DERIVE, args, TensorType(torch.float64, (count,)))
        return [self._add(VIEW, (results,), _NUMBER.at(index)) for index in range(count)]

    def compute(self, function: Any, operands: tuple[Any, ...], result: Any) -> bool:
        sizes = self._sizes.numbers
        are_pythons = all(type(x) in NUMBER_TYPES for x in operands)
        if are_pythons and type(result) is float:
            sizes.note_float(function, operands, result)
        elif are_pythons and sizes.compute(function, operands, result):
            return True
        is_float = isinstance(result, float) or _is_single(result)
        if not (is_float or is_bool(result)) or not all(map(self.can_hold, operands)):
            return False
        if is_bool(result) and any(map(_is_single, operands)):
            return False  # The array library decides in which precision it compares.
        if function is bool:
            function, operands = operator.ne, (*operands, 0.0)
        if function is math.isfinite and result:
            self._add(REQUIRE, ((self.node_of(operands[0]),), (None,)), None)
            return True
        if function is min or function is max:
            first, second = map(self.node_of, operands)
            op = _op("lt.Tensor" if function is min else "gt.Tensor")
            args = self._add(op, (second, first), _TRUTH), second, first
            self._nodes[id(result)] = self._add(_op("where.self"), args, _NUMBER), result
            return True
        name = _TOTAL.get(function) or _PARTIAL.get(function) or _TESTS.get(function)
        if name is None or (function in _PARTIAL and not math.isfinite(result)):
            return False
        op = _op(name)
        if function is math.log and len(operands) > 1:
            return False
        args = tuple(op.bind([self._rounded(self.node_of(x), result) for x in operands], {}))
        node = self._add(op, args, _TRUTH if function in _TESTS else _NUMBER)
        if function in _TESTS:
            self._add(REQUIRE, ((node,), (bool(result),)), None)
            self._recorder.hooks.on_check(bool(result))
            return True
        node = self._rounded(node, result)
        if function in _PARTIAL:
            self._add(REQUIRE, ((node,), (None,)), None)
        self._nodes[id(result)] = node, result
        return True

    def specialize(self, number: Any) -> None:
        if type(number) is int:
            self._sizes.numbers.specialize(number)
            return
        contents = self._add(CONTENTS, (self._nodes[id(number)][0],), float)
        self._recorder.check(contents, float(number))

    def _rounded(self, node: Node, like: Any) -> Node:
        if not _is_single(like):
            return node
        return self._cast(self._cast(node, torch.float32), torch.float64)

    def _cast(self, node: Node, dtype: torch.dtype) -> Node:
        op = _op("_to_copy.default")
        options = {"dtype": dtype, "device": None if node.tensor.device == CPU else CPU}
        return self._add(op, tuple(op.bind([node], options)), TensorType(dtype, ()))
