"""What the autograd nodes of one replayed call share."""

from __future__ import annotations

from collections.abc import Callable, Collection

import torch

from firstlight import _torch
from firstlight.capture import ambient, autograd_graph
from firstlight.capture.assembly import with_bases
from firstlight.capture.inputs import edge_of
from firstlight.capture.recording import Rerun
from firstlight.capture.tape import Ref
from firstlight.ir.evaluator import drawing_again
from firstlight.ir.sizes import Sym, value_of


class Run:
    __slots__ = (
        "_draws",
        "_numbers",
        "_olds",
        "_parts",
        "_rerun",
        "_written",
        "packed",
        "sizes",
        "versions",
    )

    def __init__(
        self,
        rerun: Rerun,
        olds: list[torch.Tensor],
        numbers: dict[Ref, torch.Tensor],
        written: Collection[int],
        draws: list[tuple[torch.Generator, torch.Tensor]],
        sizes: list[int],
    ) -> None:
        """``draws`` has the generators as the call found them.

        ``olds`` has copies of the old tensors that are small or that the call wrote. The others are
        the program's own, and only their versions show whether they have changed.
        """
        self.packed: dict[int, Callable[[], torch.Tensor]] = {}
        self.versions = _torch.versions_of(olds)
        self.sizes = sizes
        self._rerun = rerun
        self._olds = olds
        self._numbers = numbers
        self._written = written
        self._draws = draws
        self._parts: list[autograd_graph.Part] | None = None

    def eager_part(self, number: int, entries: int, exits: int) -> autograd_graph.Part:
        """One part's backward as eager's own nodes, in a graph apart from the program's."""
        if self._parts is None:
            with _torch.outside_transforms(), _torch.outside_dispatch_modes():
                self._parts = self._run_forward_again()
        for part in self._parts[number : number + 1]:
            if (len(part.entries), len(part.exits)) == (entries, exits):
                return part
        raise RuntimeError(
            "firstlight: a call's second run differs from its first. Please report it"
        )

    def _run_forward_again(self) -> list[autograd_graph.Part]:
        if _torch.versions_of(self._olds) != self.versions:
            raise RuntimeError(
                "an input of a compiled call has been modified by an inplace operation, and this "
                "backward (with create_graph=True, or an unforeseen kind of gradient) needs it"
            )
        with ambient.restored(True, False, ()):
            olds = [self._twin(i, *flags) for i, flags in enumerate(self._rerun.flags)]
        entries = set(filter(None, map(edge_of, olds)))
        outside = {id(t) for old in olds for t in (old, _torch.base_of(old))}
        tensors = dict(zip(self._rerun.olds, olds, strict=True)) | self._numbers

        with drawing_again(self._draws), ambient.choosing_as(self._rerun.state):
            customs = self._rerun.tape.run(tensors, self._value_of)
        shown = [tensors[ref] for ref in self._rerun.visible]
        visible = with_bases(shown, lambda tensor: id(tensor) in outside)
        return autograd_graph.split(visible, customs, entries, self._rerun.part_starts)

    def _value_of(self, size: Sym) -> int:
        return value_of(self._rerun.resolved(size), self.sizes)

    def _twin(self, position: int, requires_grad: bool, has_history: bool) -> torch.Tensor:
        twin = self._olds[position].detach()
        if position in self._written and not has_history:
            twin = twin.clone()
        if requires_grad:
            twin.requires_grad_()
        if not has_history:
            return twin
        return twin.clone() if position in self._written else twin.view_as(twin)
