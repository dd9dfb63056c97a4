"""Rebuilds eager's autograd graph of a replayed call, for a backward that cannot run compiled.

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
from firstlight.eager.history import with_bases, with_history
from firstlight.ir.graph import Node
from firstlight.ir.op import INPUT
from firstlight.ir.types import TensorType, concrete
from firstlight.program import torch_state
from firstlight.program.recording import InputRecord, Rerun
from firstlight.program.subclasses import Wrapper, rebuild
from firstlight.program.tape import TensorId
from firstlight.program.tensor_guards import edge_of
from firstlight.runtime.autograd.saved_tensors import Saved
from firstlight.trees import same_value


class EagerSegment(NamedTuple):
    """Eager's nodes for one segment, in a graph that is separate from the program's."""

    segment: segments.Segment
    owners: dict[Node, torch.Tensor]  # the tensors whose memory its nodes have saved
    unfilled: dict[Node, torch.Tensor]  # aliases of the owners that have no values yet
    packed: weakref.WeakValueDictionary[int, Unpacked]  # by the number of the pack hook's call


class Unpacked:
    """Passes a tensor from the caller's unpack hook to one of eager's nodes."""

    tensor: torch.Tensor


class Run:
    """The state that the autograd nodes of one replayed call share."""

    __slots__ = ("_numbers", "_rerun", "_segments", "holders", "sizes", "wrappers")

    def __init__(self, rerun: Rerun, numbers: dict[TensorId, torch.Tensor], sizes: Any) -> None:
        self.holders: list[weakref.ref[Saved]] = []
        self.sizes = sizes
        # The attributes of each wrapper that eager saves, and their values in the forward.
        self.wrappers: dict[TensorId, tuple[dict[str, Any], tuple[Any, ...]]] = {}
        self._rerun, self._numbers = rerun, numbers
        self._segments: dict[int, EagerSegment] = {}

    def eager_segment(self, number: int, entries: int, exits: int) -> EagerSegment:
        from firstlight.runtime.autograd.shape_only_forward import DIFFERS

        if number not in self._segments:
            with isolated():
                self._segments = self._make_segments() | self._segments
        found = self._segments.get(number)
        if not found or (len(found.segment.entries), len(found.segment.exits)) != (entries, exits):
            raise RuntimeError(DIFFERS)
        return found

    def has_changed_wrapper(self) -> bool:
        return not all(same_value(tuple(now.values()), was) for now, was in self.wrappers.values())

    def free(self, number: int) -> None:
        self._segments.pop(number, None)

    def _make_segments(self) -> dict[int, EagerSegment]:
        from firstlight.runtime.autograd.shape_only_forward import ShapeOnlyForward

        rerun = self._rerun
        forward = ShapeOnlyForward(rerun, self.sizes, {x for saved in rerun.saved for x in saved})
        with torch_state.restored(True, False, ()):
            input_tensors = self._stand_ins()
        entries = set(filter(None, map(edge_of, input_tensors.values())))
        outside = {id(t) for x in input_tensors.values() for t in (x, _torch.base_of(x))}
        tensors = input_tensors | self._numbers
        unpacked: weakref.WeakValueDictionary[int, Unpacked] = weakref.WeakValueDictionary()
        with self._packing_into(unpacked):
            customs = forward.run(tensors)
        for ref, (attributes, _) in self.wrappers.items():
            vars(input_tensors[ref]).update(attributes)

        shown = [tensors[ref] for ref in rerun.visible]
        visible = with_bases(shown, lambda tensor: id(tensor) in outside)
        split = segments.split(visible, customs, entries, rerun.segment_starts)
        records = rerun.input_tensors.items()
        owners = {x.value: input_tensors[ref] for ref, x in records if _is_plain(x)}
        owners |= forward.owners
        blanks = {owner: tensor.data for owner, tensor in forward.owners.items()}
        return {
            number: EagerSegment(segment, _among(owners, saved), _among(blanks, saved), unpacked)
            for number, (segment, saved) in enumerate(zip(split, rerun.saved, strict=False))
        }

    def _packing_into(self, unpacked: Any) -> contextlib.AbstractContextManager[Any]:
        if self._rerun.packings is None:
            return contextlib.nullcontext()
        numbers = iter(self._rerun.packings)
        return torch.autograd.graph.saved_tensors_hooks(
            lambda _: unpacked.setdefault(next(numbers), Unpacked()), lambda x: x.tensor
        )

    def _stand_ins(self) -> dict[TensorId, torch.Tensor]:
        """Make a stand-in for each input. If eager saves the input, the two share memory."""
        holders = [saved for holder in self.holders if (saved := holder()) is not None]
        kept = {x: t for saved in holders for x, t in saved.originals().items() if x.op is INPUT}
        kept |= {x: t for saved in holders for x, t in saved.input_aliases()}
        records = self._rerun.input_tensors
        plain = filter(_is_plain, records.values())
        find = {x.value: self._stand_in(x, kept.get(x.value)) for x in plain}.__getitem__
        return {ref: _with_history(x, rebuild(x.value, find)) for ref, x in records.items()}

    def _stand_in(self, record: InputRecord, kept: torch.Tensor | None) -> torch.Tensor:
        type = concrete(record.value.tensor, self.sizes)
        if kept is not None and TensorType.of(kept) is type:
            # `.data` has its own version counter, so repeating a write leaves the input's alone.
            return kept.data if record.is_written else kept.detach()
        offset = record.storage_offset
        whole = shape_only.empty(TensorType(type.dtype, (offset + type.span,), device=type.device))
        return whole.as_strided(type.shape, type.strides, offset).detach()


def _among(tensors: dict[Node, torch.Tensor], owners: Iterable[Node]) -> dict[Node, torch.Tensor]:
    return {owner: tensors[owner] for owner in owners if owner in tensors}


def _is_plain(record: InputRecord) -> bool:
    return type(record.value) is not Wrapper


def _with_history(record: InputRecord, tensor: torch.Tensor) -> torch.Tensor:
    # A wrapper's own dispatch would run for a detach, and may give a tensor of another class.
    tensor = tensor if _is_plain(record) or tensor.is_leaf else tensor.detach()
    if not record.has_history:
        return tensor.requires_grad_(record.requires_grad)
    return with_history([tensor])[0]


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Suspend the modes, transforms and hooks of the running backward."""
    with (
        _torch.outside_transforms(),
        _torch.outside_batched_backward(),
        _torch.outside_dispatch_modes(),
        _torch.outside_saved_tensor_hooks(),
        torch_state.restored(False, False, ()),
    ):
        yield
