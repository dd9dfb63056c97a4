"""Rebuilds the autograd node of a custom Function without running its forward."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from firstlight import _torch
from firstlight.interpreter.native.catch_warnings import catching_warnings

_forwards = threading.local()


class NodeFactory:
    """Makes nodes of the user's Function, from a forward that the caller supplies."""

    def __init__(self, function: Any) -> None:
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
    """What a node needs, besides tensors, to stand where the user's forward put one."""

    shim: NodeFactory
    is_differentiable: tuple[bool, ...]  # by output
    materializes_grads: bool
    dirty: tuple[int, ...]  # the outputs that have a history already, which the node continues

    def attach(self, args: Sequence[Any], outputs: Sequence[Any], saved: Sequence[Any]) -> Any:
        """Returns the node and its outputs."""
        nodes = []

        def forward(ctx: Any, *_: Any) -> tuple[Any, ...]:
            nodes.append(ctx)
            ctx.save_for_backward(*saved)
            ctx.set_materialize_grads(self.materializes_grads)
            marked = zip(outputs, self.is_differentiable, strict=True)
            ctx.mark_non_differentiable(*[t for t, flag in marked if t is not None and not flag])
            ctx.mark_dirty(*[outputs[i] for i in self.dirty])
            return tuple(outputs)

        if self.dirty:  # torch 2.14 warns that the argument is only a stand-in for the output
            results = catching_warnings([], self.shim.apply, forward, args)
        else:
            results = self.shim.apply(forward, args)
        return nodes.pop(), results

    def outputs_of(self, args: Sequence[Any], outputs: Sequence[Any]) -> Any:
        """For the tape, whose node gives the graph its shape but never runs."""
        return self.attach(args, outputs, ())[1]
