"""What the autograd nodes of one replayed call share."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from firstlight import _torch
from firstlight.capture import ambient, autograd_graph
from firstlight.capture.assembly import with_bases
from firstlight.capture.inputs import edge_of
from firstlight.capture.recording import Rerun


class Run:
    __slots__ = ("_draws", "_olds", "_parts", "_rerun", "_written", "live", "packed", "versions")

    def __init__(
        self,
        rerun: Rerun,
        olds: list[torch.Tensor],
        written: Collection[int],
        draws: list[tuple[torch.Generator, torch.Tensor]],
    ) -> None:
        """``olds`` and ``draws`` are the old tensors and the generators as the call found them."""
        self.live: Sequence[Callable[[], Any]] = ()
        self.packed: dict[int, Callable[[], torch.Tensor]] = {}
        self.versions = _torch.versions_of(olds)
        self._rerun = rerun
        self._olds = olds
        self._written = written
        self._draws = draws
        self._parts: list[autograd_graph.Part] | None = None

    def eager_backward(self, number: int, tangents: Sequence[Any]) -> list[torch.Tensor | None]:
        """Run one part's backward on eager's own nodes."""
        if self._parts is None:
            self._parts = self._run_forward_again()
        parts = self._parts
        # Parts run in falling order. Once the last is done, a later backward may free their nodes.
        if number == len(parts) - 1:
            self._parts = None
        return parts[number].propagate(tangents)

    def _run_forward_again(self) -> list[autograd_graph.Part]:
        if _torch.versions_of(self._olds) != self.versions:
            raise RuntimeError(
                "an input of a compiled call has been modified by an inplace operation, and this "
                "backward (with create_graph=True, or an unforeseen kind of gradient) needs it"
            )
        with ambient.restored(True, False, ()):
            olds = [t.clone() if i in self._written else t for i, t in enumerate(self._olds)]
        entries = set(filter(None, map(edge_of, olds)))
        outside = {id(t) for old in olds for t in (old, _torch.base_of(old))}
        tensors = dict(zip(self._rerun.olds, olds, strict=True))
        live = [get() for get in self.live]

        states = [generator.get_state() for generator, _ in self._draws]
        try:
            for generator, seed in self._draws:
                generator.set_state(seed)
            self._rerun.tape.run(tensors, live)
        finally:
            for (generator, _), state in zip(self._draws, states, strict=True):
                generator.set_state(state)
        shown = [tensors[ref] for ref in self._rerun.visible]
        visible = with_bases(shown, lambda tensor: id(tensor) in outside)
        return autograd_graph.split(visible, filter(autograd_graph.is_custom, live), entries)
