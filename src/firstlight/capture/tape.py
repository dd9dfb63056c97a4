"""Records the program's calls of torch functions, above autograd and the dispatcher."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from firstlight.capture.recorder import Recorder
from firstlight.ir.op import CHECK, CONTENTS
from firstlight.program import torch_state
from firstlight.program.subclasses import structure
from firstlight.program.tape import TensorId, TorchCall
from firstlight.program.tensor_guards import InputTensor
from firstlight.trees import leaves, map_leaves


class Tape:
    def __init__(self, recorder: Recorder, inputs_by_id: dict[int, InputTensor]) -> None:
        self.recorder = recorder
        self.calls: list[TorchCall] = []
        self.first_nodes: dict[TensorId, Any] = {}  # each tensor's value when first seen
        self.input_tensors: dict[TensorId, InputTensor] = {}
        self.on_call: Callable[[], None] | None = None
        self._inputs_by_id = inputs_by_id
        self._nodes_seen = 0
        self._refs: dict[int, tuple[weakref.ref[torch.Tensor], TensorId]] = {}

    def ref(self, tensor: torch.Tensor) -> TensorId:
        known = self._refs.get(id(tensor))
        if known is not None and known[0]() is tensor:
            return known[1]
        ref, value_of = TensorId(len(self.first_nodes)), self.recorder.value_of
        self._refs[id(tensor)] = weakref.ref(tensor), ref
        self.first_nodes[ref] = value_of(tensor) or structure(tensor, value_of)
        if id(tensor) in self._inputs_by_id:
            self.input_tensors[ref] = self._inputs_by_id[id(tensor)]
        return ref

    def add(self, function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        recorder, has_history = self.recorder, False

        def note(tensor: torch.Tensor) -> TensorId:
            nonlocal has_history
            has_history = has_history or tensor.requires_grad
            return self.ref(tensor)

        graph, contents = recorder.graph.nodes, {}
        if len(graph) > self._nodes_seen and graph[-1].op is CHECK:
            checks = [node.args for node in graph[self._nodes_seen :] if node.op is CHECK]
            checked = {read.args[0]: values for read, values in checks if read.op is CONTENTS}
            for tensor in leaves((args, *kwargs.values()), torch.Tensor):
                if (node := recorder.value_of(tensor)) in checked:
                    contents[self.ref(tensor)] = checked[node]
        self._nodes_seen = len(graph)
        args = map_leaves(args, torch.Tensor, note)
        kwargs = kwargs and map_leaves(kwargs, torch.Tensor, note)
        tensors = leaves(result, torch.Tensor)
        results = list(map(note, tensors))
        nodes = [recorder.value_of(x) or structure(x, recorder.value_of) for x in tensors]
        span = range(self.calls[-1].span.stop if self.calls else 0, len(recorder.log))
        state = torch_state.modes()
        fields = results, state, nodes, span, has_history, contents
        self.calls.append(TorchCall(function, args, kwargs, *fields, numbers={}))
        if self.on_call is not None:
            self.on_call()

    def close(self) -> None:
        for table in (self._refs, self.first_nodes, self.input_tensors):
            table.clear()
