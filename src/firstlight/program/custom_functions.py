"""Rebuilds the autograd node of a custom Function without running its forward."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from firstlight import _torch
from firstlight.diagnostics import Location
from firstlight.interpreter.native.catch_warnings import catching_warnings

_forwards = threading.local()


class NodeFactory:
    """Makes nodes of the user's Function, from a forward that the caller supplies."""

    def __init__(self, function: Any) -> None:
        self.name: str = function.__name__
        namespace = {
            "forward": staticmethod(lambda ctx, *args: _forwards.__dict__.pop("next")(ctx, *args)),
            "setup_context": staticmethod(_torch.default_setup_context()),
        }
        self._class = type(function)(function.__name__, (function,), namespace)
        _torch.share_backward(self._class, function)

    def apply(self, forward: Callable[..., Any], args: Sequence[Any]) -> Any:
        _forwards.next = forward
        return _torch.apply_function(self._class, *args)


@dataclass(frozen=True)
class Signature:
    """What a replay needs, besides tensors, to recreate the node of one ``apply``."""

    factory: NodeFactory
    is_differentiable: tuple[bool, ...]  # by output
    materializes_grads: bool
    dirty: tuple[int, ...]  # the outputs that are inputs changed in place
    location: Location
    forward_work: float  # predicts that of the backward, which runs eagerly

    def attach(self, args: Sequence[Any], outputs: Sequence[Any], saved: Sequence[Any]) -> Any:
        """Return the node and its outputs."""
        nodes = []

        def forward(ctx: Any, *_: Any) -> tuple[Any, ...]:
            nodes.append(ctx)
            ctx.save_for_backward(*saved)
            ctx.set_materialize_grads(self.materializes_grads)
            marked = zip(outputs, self.is_differentiable, strict=True)
            ctx.mark_non_differentiable(*[t for t, flag in marked if t is not None and not flag])
            ctx.mark_dirty(*[outputs[i] for i in self.dirty])
            return tuple(outputs)

        if self.dirty:  # Torch 2.14 warns, since the dirty output is not the argument itself.
            results = catching_warnings([], self.factory.apply, forward, args)
        else:
            results = self.factory.apply(forward, args)
        return nodes.pop(), results

    def outputs_of(self, args: Sequence[Any], outputs: Sequence[Any]) -> Any:
        """The tape's node saves nothing, because it never runs."""
        return self.attach(args, outputs, ())[1]
