"""Keeps what was computed from frozen weights, for as long as their memory is not written.

Version counters miss fused optimizers and writes through ``.data``. So a weight's storage is marked
copy-on-write instead. Torch takes the mark off, and copies nothing, whenever anything asks for a
pointer through which it could write.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from firstlight import _torch
from firstlight.ir.graph import Node
from firstlight.ir.op import Op
from firstlight.schedule.steps import Call, Plan, Ref

# For each storage, a token that is replaced whenever the storage is marked again.
_epochs: weakref.WeakKeyDictionary[torch.UntypedStorage, object] = weakref.WeakKeyDictionary()
_marking = threading.Lock()


class UnfrozenError(Exception):
    """No prepared weights are available, so this call must read the weights themselves."""


def _can_be_watched(weight: torch.Tensor) -> bool:
    """Whether every write will clear the mark: nobody may hold a raw pointer already."""
    # Sharded weights are resized around each call, and torch then cannot take the mark off.
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return False
    storage = weight.untyped_storage()
    # Memory that NumPy or a mapped file shares is not resizable.
    if not storage.resizable() or storage.is_shared():
        return False
    # DLPack lends memory by holding a tensor, though never one that needs a gradient.
    is_lent = not weight.requires_grad and not _torch.is_held_by_python_alone(weight)
    return not is_lent and _torch.use_count(storage) <= 2  # the weight and this local


def _epoch(weight: torch.Tensor) -> object | None:
    """A token that changes when the weight is written, or None if writes cannot be seen."""
    storage = weight.untyped_storage()
    if not _torch.is_copy_on_write(weight) or storage not in _epochs:
        # A thread that waited here could deadlock a signal handler or the child of a fork.
        if not _can_be_watched(weight) or not _marking.acquire(blocking=False):
            return None
        try:
            _epochs[storage] = object()
            _torch.lazy_clone(weight)  # the clone is freed at once, but the mark stays
        except RuntimeError:  # the storage's allocator has no copy-on-write
            return None
        finally:
            _marking.release()
    return _epochs[storage]


@dataclass
class _Prepared:
    # These refer to storages, because `swap_tensors` refuses a tensor with a weak reference.
    storages: list[weakref.ref[torch.UntypedStorage]]
    epochs: list[object]
    results: Sequence[torch.Tensor] | None
    was_reused: bool = False


class Preparations:
    """Caches results for each live set of weights, as equal layers may share an executable."""

    def __init__(self, prepare: Callable[..., Sequence[torch.Tensor]]) -> None:
        self._prepare = prepare
        self._kept: dict[tuple[int, ...], _Prepared] = {}

    def __call__(self, *weights: torch.Tensor) -> Sequence[torch.Tensor]:
        key, epochs = tuple(map(_torch.address_for_reading, weights)), list(map(_epoch, weights))
        kept = self._kept.get(key)
        is_same = kept is not None and kept.epochs == epochs
        if kept is not None and is_same and kept.results is not None:
            kept.was_reused = True
            return kept.results
        # Weights that change before every call are cheaper to read directly.
        is_worth_it = None not in epochs and (kept is None or kept.was_reused or is_same)
        del kept
        self._kept.pop(key, None)
        owner = weakref.ref(self)

        def forget(_: object) -> None:
            if (alive := owner()) is not None:
                alive._kept.pop(key, None)

        with torch.inference_mode(False), torch.no_grad():
            results = self._prepare(*weights) if is_worth_it else None
        storages = [weakref.ref(weight.untyped_storage(), forget) for weight in weights]
        self._kept[key] = _Prepared(storages, epochs, results)
        if results is None:
            raise UnfrozenError
        return results


def fetch_step(plan: Plan, prepare: Callable[..., Sequence[torch.Tensor]]) -> Call:
    """The step that fetches the results of ``prepare``, which later steps treat as inputs."""
    for ref in plan.outputs:
        ref.buffer.origin = "given"
    weights = [Ref(buffer, buffer.type) for buffer in plan.inputs]
    results = tuple(ref.buffer for ref in plan.outputs)
    return Call(Node(Op("prepared"), (), None), Preparations(prepare), weights, results)
