"""Eager's own autograd graph of a replayed call, for the backwards that no compiled graph serves.

The forward is not computed again, as its inputs may have changed since. The nodes are made on
shape-only tensors, which then get the values that eager would have saved.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from firstlight import _torch
from firstlight.eager import segments, shape_only
from firstlight.interpreter.state.values import same_value
from firstlight.ir.graph import Node
from firstlight.ir.op import INPUT
from firstlight.ir.types import TensorType, concrete
from firstlight.program import torch_state
from firstlight.program.outputs import with_bases
from firstlight.program.recording import InputRecord, Rerun
from firstlight.program.subclasses import Wrapper, rebuild
from firstlight.program.tape import TensorId
from firstlight.program.tensor_guards import edge_of
from firstlight.runtime.autograd.double_backward import with_history
from firstlight.runtime.autograd.saved_tensors import Saved


class EagerPart(NamedTuple):
    """One part's nodes, in a graph apart from the program's."""

    part: segments.Segment
    owners: dict[Node, torch.Tensor]  # the tensors whose memory its nodes have saved
    unfilled: dict[Node, torch.Tensor]  # aliases of those that have no values yet
    packed: weakref.WeakValueDictionary[int, Slot]  # by number, what its nodes hold under hooks


class Slot:
    """Where a node of eager's finds what the caller's hook has unpacked."""

    tensor: torch.Tensor


class Run:
    """What the autograd nodes of one replayed call share."""

    __slots__ = ("_numbers", "_parts", "_rerun", "holders", "sizes", "wrappers")

    def __init__(self, rerun: Rerun, numbers: dict[TensorId, torch.Tensor], sizes: Any) -> None:
        self.holders: list[weakref.ref[Saved]] = []
        self.sizes = sizes
        # The attributes of each wrapper that eager saves, and their values in the forward.
        self.wrappers: dict[TensorId, tuple[dict[str, Any], tuple[Any, ...]]] = {}
        self._rerun = rerun
        self._numbers = numbers
        self._parts: dict[int, EagerPart] = {}

    def eager_part(self, number: int, entries: int, exits: int) -> EagerPart:
        from firstlight.runtime.autograd.shape_only_forward import DIFFERS

        if number not in self._parts:
            with apart_from_the_backward():
                self._parts = self._make_parts() | self._parts
        found = self._parts.get(number)
        if found is None or (len(found.part.entries), len(found.part.exits)) != (entries, exits):
            raise RuntimeError(DIFFERS)
        return found

    def has_changed_wrapper(self) -> bool:
        return not all(same_value(tuple(now.values()), was) for now, was in self.wrappers.values())

    def free(self, number: int) -> None:
        self._parts.pop(number, None)

    def _make_parts(self) -> dict[int, EagerPart]:
        from firstlight.runtime.autograd.shape_only_forward import ShapeOnlyForward

        rerun = self._rerun
        forward = ShapeOnlyForward(rerun, self.sizes, {x for saved in rerun.saved for x in saved})
        with torch_state.restored(True, False, ()):
            input_tensors = self._twins()
        entries = set(filter(None, map(edge_of, input_tensors.values())))
        outside = {id(t) for old in input_tensors.values() for t in (old, _torch.base_of(old))}
        tensors = input_tensors | self._numbers
        slots: weakref.WeakValueDictionary[int, Slot] = weakref.WeakValueDictionary()
        with self._packing_into(slots):
            customs = forward.run(tensors)
        for ref, (attributes, _) in self.wrappers.items():
            vars(input_tensors[ref]).update(attributes)

        shown = [tensors[ref] for ref in rerun.visible]
        visible = with_bases(shown, lambda tensor: id(tensor) in outside)
        parts = segments.split(visible, customs, entries, rerun.segment_starts)
        owners = {
            rerun.input_tensors[ref].value: twin
            for ref, twin in input_tensors.items()
            if _is_plain(rerun.input_tensors[ref])
        }
        owners |= forward.owners
        blanks = {owner: tensor.data for owner, tensor in forward.owners.items()}
        return {
            number: EagerPart(part, _among(owners, saved), _among(blanks, saved), slots)
            for number, (part, saved) in enumerate(zip(parts, rerun.saved, strict=False))
        }

    def _packing_into(self, slots: Any) -> contextlib.AbstractContextManager[Any]:
        if self._rerun.packings is None:
            return contextlib.nullcontext()
        numbers = iter(self._rerun.packings)
        return torch.autograd.graph.saved_tensors_hooks(
            lambda _: slots.setdefault(next(numbers), Slot()), lambda slot: slot.tensor
        )

    def _twins(self) -> dict[TensorId, torch.Tensor]:
        """Stand-ins for the old tensors. Those that eager saves share the program's memory."""
        holders = [saved for holder in self.holders if (saved := holder()) is not None]
        kept = {x: t for saved in holders for x, t in saved.originals().items() if x.op is INPUT}
        kept |= {x: t for saved in holders for x, t in saved.input_aliases()}
        input_tensors = self._rerun.input_tensors
        plain = {
            old.value: self._twin(old, kept.get(old.value))
            for old in input_tensors.values()
            if _is_plain(old)
        }
        return {
            ref: _with_history(old, rebuild(old.value, plain.__getitem__))
            for ref, old in input_tensors.items()
        }

    def _twin(self, old: InputRecord, kept: torch.Tensor | None) -> torch.Tensor:
        type = concrete(old.value.tensor, self.sizes)
        if kept is not None and TensorType.of(kept) is type:
            # `.data` has a version counter of its own, for the call's writes to raise.
            return kept.data if old.is_written else kept.detach()
        whole = TensorType(type.dtype, (old.storage_offset + type.span,), device=type.device)
        return (
            shape_only.empty(whole)
            .as_strided(type.shape, type.strides, old.storage_offset)
            .detach()
        )


def _among(tensors: dict[Node, torch.Tensor], owners: Iterable[Node]) -> dict[Node, torch.Tensor]:
    return {owner: tensors[owner] for owner in owners if owner in tensors}


def _is_plain(old: InputRecord) -> bool:
    return type(old.value) is not Wrapper


def _with_history(old: InputRecord, twin: torch.Tensor) -> torch.Tensor:
    # A wrapper's own dispatch would run for a detach, and may give a tensor of another class.
    twin = twin if _is_plain(old) or twin.is_leaf else twin.detach()
    if not old.has_history:
        return twin.requires_grad_(old.requires_grad)
    return with_history([twin])[0]


@contextlib.contextmanager
def apart_from_the_backward() -> Iterator[None]:
    """Set aside all that watches or transforms the ops of the running backward."""
    with (
        _torch.outside_transforms(),
        _torch.outside_batched_backward(),
        _torch.outside_dispatch_modes(),
        _torch.outside_saved_tensor_hooks(),
        torch_state.restored(False, False, ()),
    ):
        yield
