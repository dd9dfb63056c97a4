"""Support for DTensors, and for the results of collectives that are still in flight."""

from __future__ import annotations

import os
import types
from typing import Any

import torch

from firstlight import _torch
from firstlight.capture.recorder import Recorder
from firstlight.ir.op import VIEW
from firstlight.program.subclasses import Wrapper
from firstlight.program.tensor_guards import InputTensor

# The methods of named tuples are compiled from "<string>".
_FILES = os.path.join(os.path.dirname(torch.__file__), "distributed", ""), "<string>"


def is_sharding_code(code: types.CodeType, inputs: dict[int, InputTensor]) -> bool:
    """DTensor's C++ calls such code to choose local ops, which then reach the recorder."""
    return code.co_filename.startswith(_FILES) and any(
        _torch.is_sharded_type(type(inp.tensor)) for inp in reversed(inputs.values())
    )


def awaited_inputs(recorder: Recorder, inputs: list[InputTensor]) -> list[InputTensor]:
    """Find the results of collectives that the region uses. Its guards wait for just these."""
    awaited = set(recorder.awaited)
    pending = [x.tensor for x in inputs if not x.node and _torch.is_pending_type(type(x.tensor))]
    if pending:  # A collective that had finished in this call may be in flight in the next.
        nodes = recorder.graph.nodes
        used = {x.owner for node in nodes if node.op is not VIEW for x in node.inputs}
        awaited |= used & {node for tensor in pending for node in recorder.nodes_of(tensor)}
    return [inp for inp in inputs if inp.node in awaited]


def has_arrived(tensor: torch.Tensor) -> bool:
    _torch.wait_for_collective(tensor)
    return True


def as_tangent(tree: Any) -> Any:
    """Predict the structure of the gradient of a result."""
    if type(tree) is not Wrapper:
        return tree
    if _torch.is_pending_type(tree.kind):
        return as_tangent(tree.parts[0])
    tree = tree._replace(parts=tuple(map(as_tangent, tree.parts)))
    if not _torch.is_sharded_type(tree.kind):
        return tree
    return tree._replace(metadata=_torch.sharding_of_gradient(tree.metadata))
