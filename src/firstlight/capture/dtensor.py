"""The tensors of torch.distributed: DTensors, and the results of collectives under way."""

from __future__ import annotations

import os
import types
from typing import TYPE_CHECKING, Any

import torch

from firstlight import _torch
from firstlight.ir.op import VIEW
from firstlight.program.subclasses import Wrapper

if TYPE_CHECKING:
    from firstlight.capture.context import TorchHost

_FILES = os.path.join(os.path.dirname(torch.__file__), "distributed", "")


def is_its_code(host: TorchHost, code: types.CodeType) -> bool:
    """DTensor's C++ asks such Python which local ops to run, and those reach the recorder."""
    if not code.co_filename.startswith((_FILES, "<string>")):  # the second is of named tuples
        return False
    return any(
        _torch.is_sharded_type(type(old.tensor)) for old in reversed(host.input_tensors.values())
    )


def await_inputs(host: TorchHost) -> None:
    """Make the guards wait for the collectives whose results the region uses, and for no others."""
    recorder, input_tensors = host.recorder, host.input_tensors.values()
    awaited = set(recorder.awaited)
    wrappers = [old.tensor for old in input_tensors if old.node is None]
    pending = [x for x in wrappers if _torch.is_pending_type(type(x))]
    if pending:  # the call does not wait for those that are done, but the next call's may not be
        used = {
            x.owner for node in recorder.graph.nodes if node.op is not VIEW for x in node.inputs
        }
        awaited |= used & {node for tensor in pending for node in host.nodes_of(tensor)}
    for old in input_tensors if awaited else ():
        if old.node in awaited:
            host.vm.ledger.expect(True, has_arrived, old.tensor)


def has_arrived(tensor: torch.Tensor) -> bool:
    _torch.wait_for_collective(tensor)
    return True


def as_tangent(tree: Any) -> Any:
    """What gradient to expect for a result with this structure."""
    if type(tree) is not Wrapper:
        return tree
    if _torch.is_pending_type(tree.kind):
        return as_tangent(tree.parts[0])
    tree = tree._replace(parts=tuple(map(as_tangent, tree.parts)))
    if not _torch.is_sharded_type(tree.kind):
        return tree
    return tree._replace(metadata=_torch.sharding_of_gradient(tree.metadata))
