"""Operators: what torch's schema says about each, and the graph's own primitives."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from firstlight import _torch
from firstlight.ir import rng


class Op:
    """An operator. There is one object for each, so ``is`` compares them."""

    parameters: tuple[str, ...] = ()
    writes: tuple[int, ...] = ()  # the positions of the arguments that it changes
    numbers: tuple[tuple[int, type], ...] = ()  # the position and type of each run-time number
    is_custom = False  # whether it belongs to another library than ATen
    is_random = False  # whether it may consume random numbers

    def __init__(self, name: str) -> None:
        self.name = self.base_name = name

    def __repr__(self) -> str:
        return self.name


class AtenOp(Op):
    """An ATen overload. A node passes it every argument, by position, in the schema's order."""

    def __init__(self, overload: _torch.OpOverload) -> None:
        super().__init__(str(overload))
        schema = _torch.schema_of(overload)
        arguments = schema.arguments
        self.overload = overload
        self.is_custom = overload.namespace != "aten"
        # This is "add_" for aten.add_.Tensor. A custom op keeps its namespace, to match no ATen op.
        self.base_name = self.name.rpartition(".")[0].removeprefix("aten.")
        self.tags = frozenset(overload.tags)
        self.parameters = tuple(a.name for a in arguments)
        # Attention's backward has the tag too, but takes its forward's seed as an argument.
        # A custom op has a kernel that we cannot see, and which may use a generator without a tag.
        is_seeded = torch.Tag.nondeterministic_seeded in self.tags
        self.is_random = self.is_custom or (is_seeded and not self.base_name.endswith("_backward"))
        self.is_composite = _torch.is_composite(overload)
        self.changes_layout = torch.Tag.inplace_view in self.tags
        if not self.changes_layout:
            self.writes = tuple(i for i, a in enumerate(arguments) if _is_written(a))
        # For each result, whether it is new rather than a written argument handed back.
        self.fresh_results = tuple(not _is_written(result) for result in schema.returns)
        self.function = _torch.raw_callable(overload)
        if self.is_random:
            self.function = functools.partial(rng.random_op, overload)
        self._positional = sum(not a.kwarg_only for a in arguments)
        self._defaults = tuple(_default(a) for a in arguments)

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """Put the arguments of a call in the schema's order, with defaults filled in."""
        bound = [*args, *self._defaults[len(args) :]]
        for name, value in kwargs.items():
            bound[self.parameters.index(name)] = value
        return bound

    def unbind(self, args: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        """Split bound arguments into positional and keyword ones."""
        count = self._positional
        return args[:count], dict(zip(self.parameters[count:], args[count:], strict=True))

    def __call__(self, *args: Any) -> Any:
        positional, keywords = self.unbind(args)
        return self.function(*positional, **keywords)


class WithNumbers(AtenOp):
    """An op whose node has a 0-d float64 tensor where the schema takes a float or an int."""

    def __init__(self, op: AtenOp, numbers: tuple[tuple[int, type], ...]) -> None:
        vars(self).update(vars(op))
        self._op, self.numbers, self.function = op, numbers, self._call
        self.tags |= {torch.Tag.data_dependent_output}  # No tracer can follow `item`.

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        bound = self.bind(args, kwargs)
        for position, kind in self.numbers:
            bound[position] = kind(bound[position].item())
        return self._op(*bound)


with_numbers = functools.cache(WithNumbers)


def _is_written(argument: Any) -> bool:
    return argument.alias_info is not None and argument.alias_info.is_write


_MEMORY_FORMATS = (torch.contiguous_format, torch.preserve_format)


def _default(argument: Any) -> Any:
    value = argument.default_value
    if isinstance(value, list):
        return tuple(value)
    # A schema keeps these enumerations as integers; the dispatcher passes the objects.
    if type(value) is int and "MemoryFormat" in str(argument.real_type):
        return _MEMORY_FORMATS[value]
    if type(value) is int and "ScalarType" in str(argument.real_type):
        return _torch.dtype_of_code(value)
    return value


_aten_ops: dict[int, AtenOp] = {}  # keyed by id, as an overload's hash is slow Python


def aten_op(overload: _torch.OpOverload) -> AtenOp:
    return _aten_ops.get(id(overload)) or _aten_ops.setdefault(id(overload), AtenOp(overload))


INPUT = Op("input")
"""``input()``: a tensor that exists before the graph runs, in any layout."""

CONSTANT = Op("constant")
"""``constant(tensor)``: a tensor that belongs to the graph and never changes."""

PICK = Op("pick")
"""``pick(results, index)``: one result of an op that has several."""

VIEW = Op("view")
"""``view(base)``: the memory of ``base``, read with this node's layout, offset and dtype.

The base is never a view itself.
"""

COPY = Op("copy")
"""``copy(value)``: the same elements in new memory, with this node's strides."""

UPDATE = Op("update")
"""``update(base, value, window)``: a copy of ``base`` in which the view ``window`` holds ``value``.

``window`` is a TensorType with the dtype of both and the shape of ``value``.
"""

CONTENTS = Op("contents")
"""``contents(tensor)``: the elements as Python values, as ``tolist`` gives them."""

DERIVE = Op("derive")
"""``derive(function, *numbers)``: a float64 vector of what Python computes from 0-d tensors.

The function takes their values, and may stop the run as a check does.
"""

CHECK = Op("check")
"""``check(value, expected)``: stop the run unless a Python value is the one that was recorded."""

REQUIRE = Op("require")
"""``require(tensors, expected)``: stop the run unless each one-element tensor is as expected.

An expectation is a bool, or None for any finite number.
"""

ASSUME = Op("assume")
"""``assume(result, *conditions)``: stop the run unless the conditions on unbacked symbols hold.

It stands right after the result that gives the last of their symbols, and later nodes rely on it.
"""

WRITE = Op("write")
"""``write(target, value)``: store into an input, or into a view of one.

Writes come last, in order, and every ``value`` is computed before the first. They leave version
counters alone. ``write(target, value, before)`` stores only the elements whose bits differ from
those of ``before``.
"""
