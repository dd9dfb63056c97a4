"""Runs a functional graph on ATen, a node at a time. This defines what each node means."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch

from firstlight.diagnostics import CheckFailedError
from firstlight.ir.graph import Graph, Node
from firstlight.ir.op import (
    ASSUME,
    CHECK,
    CONSTANT,
    CONTENTS,
    COPY,
    DERIVE,
    PICK,
    REQUIRE,
    UPDATE,
    VIEW,
    WRITE,
    AtenOp,
    Op,
)
from firstlight.ir.rng import AnyGenerator, GeneratorInput
from firstlight.ir.sizes import Sym
from firstlight.ir.types import TensorType, concrete
from firstlight.trees import leaves, map_leaves, same_value

BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by the size of an element


class Evaluator:
    """Calls a functional graph. Grad mode and autocast must be off."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        last_reader = {value: node for node in graph.nodes for value in (node, *node.inputs)}
        for output in graph.outputs:
            del last_reader[output]
        self._dying: dict[Node, list[Node]] = {}
        for value, reader in last_reader.items():
            self._dying.setdefault(reader, []).append(value)

    def __call__(self, *inputs: Any) -> Sequence[torch.Tensor]:
        sizes = inputs[-1] if self._graph.sizes else None
        values: dict[Node, Any] = dict(zip(self._graph.inputs, inputs, strict=True))
        for node in self._graph.nodes:
            values[node] = evaluate(node, map_leaves(node.args, Node, values.__getitem__), sizes)
            for value in self._dying.get(node, ()):
                del values[value]
        return [values[output] for output in self._graph.outputs]


def evaluate(node: Node, args: Sequence[Any], sizes: Any = None) -> Any:
    """Compute one node from the values of its arguments and of the symbols."""
    op = node.op
    if op is ASSUME:
        return _assume(args[1:], sizes)
    if sizes is not None:
        args = concrete(args, sizes)
    if not isinstance(op, AtenOp):
        return _PRIMITIVES[op](node.type if sizes is None else concrete(node.type, sizes), *args)
    args = list(args)
    for position in op.writes:
        args[position] = private_copy(args[position])
    results = fresh_results(op, op(*args))
    results += leaves([args[position] for position in op.writes], torch.Tensor)
    types = node.type if isinstance(node.type, tuple) else (node.type,)
    if len(results) != len(types):
        raise _unexpected(node, "another number of results")
    results = [conform(node, x, type, sizes) for x, type in zip(results, types, strict=True)]
    return results if isinstance(node.type, tuple) else results[0]


def fresh_results(op: AtenOp, returned: Any) -> list[Any]:
    """Flatten an op's results, leaving out the arguments that it returns."""
    results: list[Any] = []
    parts = returned if len(op.fresh_results) > 1 else (returned,)
    for part, is_fresh in zip(parts, op.fresh_results, strict=False):
        if is_fresh:
            results += part if isinstance(part, (list, tuple)) else (part,)
    return results


def conform(node: Node, result: Any, type: Any, sizes: Any = None) -> Any:
    """Give an ATen result the recorded strides, which later views and kernels rely on.

    This also binds the unbacked symbols in its shape.
    """
    if not isinstance(type, TensorType):
        return result
    if type.is_symbolic:
        bind_sizes(node, result, type, sizes)
        type = concrete(type, sizes)
    if result.shape != type.shape or result.dtype != type.dtype:
        raise _unexpected(node, TensorType.of(result))
    if result.stride() == type.strides:
        return result
    if type.numel == 0:
        return result.as_strided(type.shape, type.strides)
    if node.op.is_custom:
        # Its strides may depend on values, and eager hands them on to the ops that follow.
        dims = zip(type.shape, type.strides, result.stride(), strict=True)
        if any(size > 1 and recorded != found for size, recorded, found in dims):
            raise _unexpected(node, TensorType.of(result))
    return copy(type, result)


def bind_sizes(node: Node, result: torch.Tensor, type: TensorType, sizes: list[Any]) -> None:
    """Give values to the unbacked symbols that a result's shape defines."""
    if result.dim() != len(type.shape):
        raise _unexpected(node, TensorType.of(result))
    for size, found in zip(type.shape, result.shape, strict=True):
        symbol = size.symbol if isinstance(size, Sym) else None
        if symbol is not None and sizes[symbol.number] is None:
            if found < symbol.least:
                raise _unexpected(node, f"a size of {found}")
            sizes[symbol.number] = found


def _unexpected(node: Node, result: object) -> CheckFailedError:
    return CheckFailedError(f"{node.location}: {node.op} gave {result}")


def view(type: TensorType, base: torch.Tensor) -> torch.Tensor:
    start = int(base.storage_offset()) * base.dtype.itemsize
    offset, misalignment = divmod(start, type.dtype.itemsize)
    if misalignment:
        raise CheckFailedError(f"an input is not aligned for a view as {type.dtype}")
    if base.dtype == type.dtype:
        return base.as_strided(type.shape, type.strides, offset + type.offset)
    empty = base.new_empty(0, dtype=type.dtype)
    return empty.set_(base.untyped_storage(), offset + type.offset, type.shape, type.strides)


def copy(type: TensorType, value: torch.Tensor) -> torch.Tensor:
    result = torch.empty_strided(type.shape, type.strides, dtype=type.dtype, device=type.device)
    # copy_ refuses a broadcast target, whose repeats need writing only once.
    once = tuple(slice(None) if stride else slice(1) for stride in type.strides)
    result[once].copy_(value[once])
    return result


def private_copy(argument: Any) -> Any:
    return map_leaves(argument, torch.Tensor, lambda tensor: copy(TensorType.of(tensor), tensor))


def generators_of(args: Sequence[Any]) -> list[AnyGenerator]:
    """Return the generators that a random op with these arguments uses."""
    given = leaves(args, (torch.Generator, GeneratorInput))
    devices = leaves(args, torch.device) or [x.tensor.device for x in leaves(args, Node)[:2]]
    devices = [device for device in devices if device.type != "cpu"]  # A number is on the CPU.
    if given or not devices:
        return given or [torch.default_generator]
    defaults = getattr(getattr(torch, devices[0].type, None), "default_generators", None)
    return [defaults[devices[0].index or 0]] if defaults else []


@contextlib.contextmanager
def restored_generators(seeds: Collection[tuple[torch.Generator, torch.Tensor]]) -> Iterator[None]:
    """Set generators to earlier states for a while."""
    states = [(generator, generator.get_state()) for generator, _ in seeds]
    try:
        for generator, seed in seeds:
            generator.set_state(seed)
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)


def _update(
    type: TensorType, base: torch.Tensor, value: torch.Tensor, window: TensorType
) -> torch.Tensor:
    result = copy(type, base)
    view(window, result).copy_(value)
    return result


def _derive(type: TensorType, function: Callable[..., Any], *numbers: Any) -> torch.Tensor:
    return torch.tensor(function(*[x.item() for x in numbers]), dtype=type.dtype, device="cpu")


def _check(_: None, value: Any, expected: Any) -> None:
    if not same_value(value, expected):
        raise CheckFailedError("a value read from a tensor has changed")


def _assume(conditions: Sequence[Any], sizes: list[int]) -> None:
    for condition in conditions:
        if not condition.holds(sizes):
            raise CheckFailedError(f"{condition.location} assumes that {condition}")


def _require(_: None, tensors: Sequence[torch.Tensor], expected: Sequence[bool | None]) -> None:
    for tensor, truth in zip(tensors, expected, strict=True):
        value = tensor.item()
        if not (math.isfinite(value) if truth is None else value is truth):
            raise CheckFailedError("a condition on a number from a tensor has changed")


def _write(
    _: None, target: torch.Tensor, value: torch.Tensor, before: torch.Tensor | None = None
) -> None:
    target = target.data  # this leaves the version counter alone
    if before is None or target.is_meta:
        target.copy_(value)
        return
    target, value, before = map(_bits, (target, value, before))
    changed = (value != before).nonzero(as_tuple=True)
    target[changed] = value[changed]


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """An integer view with at least one dimension, in which NaNs and zeros compare by bits."""
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor[None]
    return tensor.view(BITS[tensor.itemsize])


_PRIMITIVES: dict[Op, Callable[..., Any]] = {
    CONSTANT: lambda _, tensor: tensor,
    PICK: lambda _, results, index: results[index],
    VIEW: view,
    COPY: copy,
    UPDATE: _update,
    CONTENTS: lambda _, tensor: tensor.tolist(),
    DERIVE: _derive,
    CHECK: _check,
    REQUIRE: _require,
    WRITE: _write,
}
