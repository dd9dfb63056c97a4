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
from firstlight.program.tape import TensorId, TorchCall, mapped, tensors_in
from firstlight.program.tensor_guards import InputTensor


class Tape:
    """Once closed, it holds no tensor."""

    def __init__(
        self, recorder: Recorder, input_tensors: dict[int, InputTensor], on_call: Callable[[], None]
    ) -> None:
        self.calls: list[TorchCall] = []
        self.first_nodes: dict[TensorId, Any] = {}
        self.input_tensors: dict[TensorId, InputTensor] = {}
        self._capture: Any = recorder, input_tensors, on_call
        self._nodes_seen = 0
        self._refs: dict[int, tuple[weakref.ref[torch.Tensor], TensorId]] = {}

    @staticmethod
    def state() -> tuple[bool, bool, torch_state.Autocast]:
        return (
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            torch_state.autocast_state(),
        )

    def ref(self, tensor: torch.Tensor) -> TensorId:
        known = self._refs.get(id(tensor))
        if known is not None and known[0]() is tensor:
            return known[1]
        recorder, input_tensors, _ = self._capture
        ref = TensorId(len(self.first_nodes))
        self._refs[id(tensor)] = weakref.ref(tensor), ref
        self.first_nodes[ref] = recorder.value_of(tensor) or structure(tensor, recorder.value_of)
        if id(tensor) in input_tensors:
            self.input_tensors[ref] = input_tensors[id(tensor)]
        return ref

    def add(self, function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        recorder, _, on_call = self._capture
        has_history = False

        def note(tensor: torch.Tensor) -> TensorId:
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
            TorchCall(function, args, kwargs, results, state, nodes, span, has_history, contents)
        )
        on_call()

    def close(self) -> None:
        self._capture = None
        for table in (self._refs, self.first_nodes, self.input_tensors):
            table.clear()


def _checked_contents(nodes: list[Node]) -> dict[Node, Any]:
    """The values that checks expect of whole tensors."""
    checks = [node for node in nodes if node.op is CHECK and node.args[0].op is CONTENTS]
    return {check.args[0].args[0]: check.args[1] for check in checks}
