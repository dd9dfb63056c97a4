"""Records a torch function whose numbers vary, so that its ops take them at run time.

The real call is eager's own, with eager's autograd nodes. Only the graph differs.
"""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from firstlight import _torch
from firstlight.capture import derived_scalars, formulas
from firstlight.capture.derived_scalars import Derivation, fits, name_of
from firstlight.capture.models import ops
from firstlight.capture.models.ops import context_of
from firstlight.capture.number_operands import Derived
from firstlight.eager.dry_call import DryCall, Operand, Written, history_since, is_view
from firstlight.interpreter.machine import Args, Kwargs, Machine
from firstlight.interpreter.native.catch_warnings import catching_warnings
from firstlight.interpreter.state.escapes import guard_contents
from firstlight.interpreter.state.scalars import own_copy
from firstlight.ir.graph import Node
from firstlight.ir.op import aten_op
from firstlight.ir.types import TensorType
from firstlight.program import torch_state
from firstlight.program.subclasses import PLAIN_TYPES
from firstlight.program.tape import Dispatched
from firstlight.program.tensor_guards import edge_of
from firstlight.trees import leaves, map_leaves

_SIZED_BY_NUMBERS = {"arange", "range"}  # A dry call cannot see the sizes that a kernel chooses.


def call(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
    context, values = context_of(vm), [*args, *kwargs.values()]
    keys = [*range(len(args)), *kwargs]
    numbers = {i: x for i, x in enumerate(values) if _is_scalar(vm, function, values, keys[i], x)}
    tensors = leaves([guard_contents(vm, x) for x in values], torch.Tensor) if numbers else []
    if not numbers or not _can_run_dry(vm, function, tensors):
        return ops.call(vm, function, args, kwargs)

    recorder, calls, nodes = context.recorder, context.tape.calls, context.recorder.graph.nodes
    values = [own_copy(x) if i in numbers else x for i, x in enumerate(values)]
    with context.pause(), _torch.DisableFunctions():
        operands = map_leaves(values, (torch.Tensor, torch.Generator), _as_operand)
        for tensor in tensors:
            edge_of(tensor)  # A view may make its node now, which is not one of this call's.
    first_call, first_op, first_node = len(calls), len(recorder.log), len(nodes)
    start, followed = _torch.next_sequence_number(), ()
    try:
        keywords = dict(zip(kwargs, values[len(args) :], strict=True))
        result = ops.call(vm, function, tuple(values[: len(args)]), keywords)
        if not vm.is_recording or any(x.contents for x in calls[first_call:]):
            return result
        entries, last_node = recorder.log[first_op:], len(nodes)
        with context.pause(), _torch.DisableFunctions(), _torch.outside_dispatch_modes():
            history = history_since(start, tensors, leaves(result, torch.Tensor)).nodes
            results = [_results_of(x) for x in entries if not is_view(aten_op(x.func))]
            dry = DryCall(function, operands, tuple(kwargs), torch_state.snapshot(), results)
            derived = catching_warnings([], _derive_once, vm, dry, numbers)
        # The numbers' nodes go before the ops that will read them.
        nodes[first_node:] = nodes[last_node:] + nodes[first_node:last_node]
        if derived is not None and _note(vm, derived, entries, history):
            followed = derived.numbers
            if history:  # An eager backward makes the call again.
                stand_in = context.scalars.stand_in_for
                taped = {keys[i]: stand_in(x) for i, x in numbers.items() if _is_in(x, followed)}
                calls[-1] = calls[-1]._replace(numbers=taped)
        return result
    finally:
        vm.numbers.specialize(tuple([x for x in numbers.values() if not _is_in(x, followed)]))


def _is_in(number: Any, numbers: Sequence[Any]) -> bool:
    return any(number is other for other in numbers)


def _is_scalar(vm: Machine, function: Any, values: list[Any], key: int | str, value: Any) -> bool:
    """An int that may be a size or an index, or that meets no float, is a symbolic size instead."""
    if id(value) not in vm.numbers.varying or type(value) is not int:
        return type(value) is float and id(value) in vm.numbers.varying
    with _torch.DisableFunctions():
        meets_floats = any(x.is_floating_point() for x in leaves(values, torch.Tensor))
    is_scalar = meets_floats and vm.ledger.is_old(value) and key in _scalar_keys(name_of(function))
    return is_scalar and context_of(vm).scalars.can_hold(value)


@functools.cache
def _scalar_keys(name: str) -> set[int | str]:
    """Return the positions and keywords where some overload takes a float, and none an int."""
    floats: set[int | str] = set()
    ints: set[int | str] = set()
    for schema in _torch.schemas_named(f"aten::{name}"):
        if "Tensor" not in str(schema):
            continue  # TorchScript's arithmetic on plain numbers has the same names.
        for position, argument in enumerate(schema.arguments):
            kind = str(argument.type).removeprefix("Optional[").removesuffix("]")
            keys = {argument.name} if argument.kwarg_only else {argument.name, position}
            if kind in ("float", "number"):
                floats |= keys
            elif "int" in kind:
                ints |= keys
    return floats - ints


def _can_run_dry(vm: Machine, function: Any, tensors: list[torch.Tensor]) -> bool:
    value_of = context_of(vm).recorder.value_of
    is_transformed = _torch.are_transforms_active() or _torch.is_forward_ad_active()
    are_plain = all(type(x) in PLAIN_TYPES and value_of(x) is not None for x in tensors)
    return are_plain and not is_transformed and name_of(function) not in _SIZED_BY_NUMBERS


def _as_operand(value: Any) -> Operand | None:
    """A dry call draws no numbers, so it needs no generator."""
    is_tensor = isinstance(value, torch.Tensor)
    return Operand(TensorType.of(value), value.requires_grad) if is_tensor else None


def _results_of(entry: Dispatched) -> tuple[Any, Any]:
    written = {entry.args[i]: Written(i) for i in aten_op(entry.func).writes}
    return entry.func, map_leaves(entry.results, Node, lambda x: written.get(x) or x.tensor)


def _note(vm: Machine, derived: Derived, entries: list[Dispatched], history: list[Any]) -> bool:
    operands = context_of(vm).scalars.operands
    if len(history) + 1 != len(derived.trace.parts) or not operands.note(derived, 0, entries):
        return False
    for part, node in enumerate(history, 1):
        operands.autograd_nodes[_torch.sequence_number(node)] = derived, part
    return True


def _derive_once(vm: Machine, dry: DryCall, numbers: Mapping[int, Any]) -> Derived | None:
    known = context_of(vm).scalars.operands.known
    key = dry.function, repr(dry), *[(place, id(number)) for place, number in numbers.items()]
    if key not in known:
        known[key] = _derive(vm, dry, numbers)
    return known[key]


def _derive(vm: Machine, dry: DryCall, numbers: Mapping[int, Any]) -> Derived | None:
    """Add the nodes that give the call's scalars, for those numbers that can vary."""
    scalars, apply = context_of(vm).scalars, vm.numbers.apply
    trace = dry.trace({})
    if trace is None:
        return None
    points = derived_scalars.branch_points(dry, trace)
    types = [x.type for x in leaves(dry.values, Operand)] + leaves(dry.results, TensorType)
    # Some kernels raise for a scalar that their dtype cannot hold, and a lowering would not.
    floats = [torch.finfo(x.dtype).max for x in types if x.dtype.is_floating_point]
    limit = min(floats, default=sys.float_info.max)
    probes = {}
    for place, number in numbers.items():
        is_ordinary = abs(number) <= limit and number not in (points or ())
        if is_ordinary and (probe := derived_scalars.probe(dry, trace, place)):
            probes[place] = probe
    changed = derived_scalars.changed_scalars(trace, probes)
    if not probes or not all(fits(trace.scalars[index], limit) for index in changed):
        return None
    followed = tuple([numbers[place] for place in probes])

    sizes = sorted({size for type in types for size in type.shape})
    found = None if points is None else derived_scalars.explain(dry, trace, probes, sizes)
    if points is None or found is None:
        derivation = Derivation(dry, trace, probes, limit)
        nodes = scalars.derive(derivation, followed, len(derivation.indices))
        return Derived(trace, dict(zip(derivation.indices, nodes, strict=True)), followed)
    for number in followed:
        for point in points:
            apply(operator.lt if number < point else operator.gt, number, point)
    values = {index: formulas.follow(x, numbers[at], apply) for index, (x, at) in found.items()}
    for value in (*followed, *values.values()):
        apply(operator.le, apply(abs, value), limit)
    return Derived(trace, {index: scalars.node_of(x) for index, x in values.items()}, followed)
