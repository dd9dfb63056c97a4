"""The ways to run a workload. Each takes what is to be compiled, and gives what to call."""

from __future__ import annotations

import importlib
import io
from collections.abc import Callable
from typing import Any

import torch


def _firstlight(**options: Any) -> Callable[[Any], Any]:
    return lambda target: importlib.import_module("firstlight").compile(target, **options)


def _frozen_inductor(target: Any) -> Any:
    importlib.import_module("torch._inductor.config").freezing = True
    return torch.compile(target)


class _OnnxRuntime:
    """A model that is exported on its first call. It gives only its first result."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._session: Any = None

    def __call__(self, **inputs: torch.Tensor) -> list[torch.Tensor]:
        self._session = self._session or self._exported(inputs)
        arrays = {name: tensor.numpy() for name, tensor in inputs.items()}
        return [torch.from_numpy(array) for array in self._session.run(None, arrays)]

    def _exported(self, inputs: dict[str, torch.Tensor]) -> Any:
        import onnxruntime

        class FirstResult(torch.nn.Module):
            def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
                return self.model(**dict(zip(inputs, tensors, strict=True)))[0]

        wrapper, file = FirstResult().eval(), io.BytesIO()
        wrapper.model = self._model
        examples = tuple(inputs.values())
        torch.onnx.export(wrapper, examples, file, input_names=list(inputs), dynamo=False)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        return onnxruntime.InferenceSession(file.getvalue(), options)


ENGINES: dict[str, Callable[[Any], Any]] = {
    "eager": lambda target: target,
    "firstlight": _firstlight(),
    "firstlight-frozen": _firstlight(freeze=True),
    "firstlight-symbolic": _firstlight(dynamic=True),
    "inductor": lambda target: torch.compile(target),
    "inductor-frozen": _frozen_inductor,
    "onnxruntime": _OnnxRuntime,
}
