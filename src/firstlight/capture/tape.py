"""Records the calls into torch as the program makes them, above autograd."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from firstlight.capture.recorder import Recorder
from firstlight.ir.graph import Node
from firstlight.ir.op import CHECK, CONTENTS
from firstlight.program import torch_state
from firstlight.program.subclasses import structure
from firstlight.program.tape import Call, Ref, mapped, tensors_in
from firstlight.program.tensor_guards import OldTensor


class Tape:
    """Once closed, it holds no tensor."""

    def __init__(
        self, recorder: Recorder, olds: dict[int, OldTensor], on_call: Callable[[], None]
    ) -> None:
        self.calls: list[Call] = []
        self.first_nodes: dict[Ref, Any] = {}
        self.olds: dict[Ref, OldTensor] = {}
        self._capture: Any = recorder, olds, on_call
        self._nodes_seen = 0
        self._refs: dict[int, tuple[weakref.ref[torch.Tensor], Ref]] = {}

    @staticmethod
    def state() -> tuple[bool, bool, torch_state.Autocast]:
        return (
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            torch_state.autocast_state(),
        )

    def ref(self, tensor: torch.Tensor) -> Ref:
        known = self._refs.get(id(tensor))
        if known is not None and known[0]() is tensor:
            return known[1]
        recorder, olds, _ = self._capture
        ref = Ref(len(self.first_nodes))
        self._refs[id(tensor)] = weakref.ref(tensor), ref
        self.first_nodes[ref] = recorder.value_of(tensor) or structure(tensor, recorder.value_of)
        if id(tensor) in olds:
            self.olds[ref] = olds[id(tensor)]
        return ref

    def add(self, function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        recorder, _, on_call = self._capture
        has_history = False

        def note(tensor: torch.Tensor) -> Ref:
            nonlocal has_history
            has_history = has_history or tensor.requires_grad
            return self.ref(tensor)

        graph, contents = recorder.graph.nodes, {}
        if len(graph) > self._nodes_seen and graph[-1].op is CHECK:
            checked = _checked_contents(graph[self._nodes_seen :])
            for tensor in tensors_in((args, *kwargs.values())):
                if (node := recorder.value_of(tensor)) in checked:
                    contents[self.ref(tensor)] = checked[node]
        self._nodes_seen = len(graph)
        args = mapped(args, torch.Tensor, note)
        kwargs = kwargs and mapped(kwargs, torch.Tensor, note)
        tensors = tensors_in(result)
        results = list(map(note, tensors))
        nodes = [recorder.value_of(x) or structure(x, recorder.value_of) for x in tensors]
        span = range(self.calls[-1].span.stop if self.calls else 0, len(recorder.log))
        state = self.state()
        self.calls.append(
            Call(function, args, kwargs, results, state, nodes, span, has_history, contents)
        )
        on_call()

    def close(self) -> None:
        self._capture = None
        for table in (self._refs, self.first_nodes, self.olds):
            table.clear()


def _checked_contents(nodes: list[Node]) -> dict[Node, Any]:
    """The values that checks expect of whole tensors."""
    checks = [node for node in nodes if node.op is CHECK and node.args[0].op is CONTENTS]
    return {check.args[0].args[0]: check.args[1] for check in checks}
