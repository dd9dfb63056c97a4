"""Generators that a call makes or seeds. One that it only uses is an input, like a tensor.

The guards make each new generator, so from then on it is an input too.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from firstlight import _torch
from firstlight.capture.models import ops
from firstlight.capture.models.ops import context_of
from firstlight.interpreter.machine import Machine, Model
from firstlight.interpreter.models.rules import emulate, emulate_with_callee
from firstlight.interpreter.state.escapes import inspect, require_data
from firstlight.trees import is_number_type


def _make(vm: Machine, device: Any = "cpu") -> Any:
    require_data(vm, device)
    with vm.unrecorded("Generator"):
        return vm.ledger.read(torch.Generator, device)


def _seed(vm: Machine, function: Any, generator: Any, seed: Any, /) -> Any:
    """No number in a graph holds every seed, so the guards seed a generator for it to copy."""
    if not is_number_type(type(seed)):
        return vm.opaque(function, (generator, seed))
    if not vm.ledger.is_old(seed):
        inspect(vm, seed)
    with vm.unrecorded("manual_seed"):
        op = _copy_state_op()
        source = vm.ledger.read(seeded, vm.ledger.field(generator, "device"), seed)
    context_of(vm).recorder.vouched_for.add(str(op))
    with _torch.DisableFunctions():
        ops.call(vm, op, (generator, source), {})
    return generator


def seeded(device: torch.device, seed: int) -> torch.Generator:
    return torch.Generator(device).manual_seed(seed)


@functools.cache
def _copy_state_op() -> Any:
    """Seeding is an op, so that it stays in order with the random ops and is undone with them."""

    def copy_state(generator: torch.Generator, source: torch.Generator) -> None:
        generator.set_state(source.get_state())

    name = "firstlight::copy_generator_state"
    torch.library.define(name, "(Generator generator, Generator source) -> ()")
    torch.library.impl(name, "default", copy_state)
    return torch.ops.firstlight.copy_generator_state.default


MODELS: dict[Any, Model] = {
    torch.Generator: emulate(_make),
    torch.Generator.manual_seed: emulate_with_callee(_seed),
}
