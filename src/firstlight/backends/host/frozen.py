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

# For each storage, an object that is replaced whenever the mark is put back. Programs share them.
_epochs: weakref.WeakKeyDictionary[torch.UntypedStorage, object] = weakref.WeakKeyDictionary()
_marking = threading.Lock()


class UnfrozenError(Exception):
    """The weights must be read where they lie in this call."""


def _can_be_watched(weight: torch.Tensor) -> bool:
    """Whether nobody has a pointer to its memory already."""
    # Sharded weights are resized around each call, and torch then cannot take the mark off.
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return False
    storage = weight.untyped_storage()
    # Memory that NumPy or a mapped file shares is not resizable.
    if not storage.resizable() or storage.is_shared():
        return False
    # DLPack lends memory by holding a tensor, though never one that needs a gradient.
    is_lent = not weight.requires_grad and not _torch.is_held_by_python_alone(weight)
    return not is_lent and _torch.use_count(storage) <= 2  # with `storage`


def _epoch(weight: torch.Tensor) -> object | None:
    """It stays the same until the weight's memory is written. None if that cannot be seen."""
    storage = weight.untyped_storage()
    if not _torch.is_copy_on_write(weight) or storage not in _epochs:
        # A thread that waited here could deadlock a signal handler or the child of a fork.
        if not _can_be_watched(weight) or not _marking.acquire(blocking=False):
            return None
        try:
            _epochs[storage] = object()
            _torch.lazy_clone(weight)  # which goes at once, and leaves the mark
        except RuntimeError:  # its allocator does not allow that
            return None
        finally:
            _marking.release()
    return _epochs[storage]


@dataclass
class _Prepared:
    # Not the tensors: `swap_tensors` refuses one that has a weak reference.
    storages: list[weakref.ref[torch.UntypedStorage]]
    epochs: list[object]
    results: Sequence[torch.Tensor] | None
    has_paid: bool = False  # whether the results served a second call


class Preparations:
    """Equal layers may share a program, so there is one for each set of weights that is alive."""

    def __init__(self, prepare: Callable[..., Sequence[torch.Tensor]]) -> None:
        self._prepare = prepare
        self._kept: dict[tuple[int, ...], _Prepared] = {}

    def __call__(self, *weights: torch.Tensor) -> Sequence[torch.Tensor]:
        key, epochs = tuple(map(_torch.address_for_reading, weights)), list(map(_epoch, weights))
        kept = self._kept.get(key)
        is_same = kept is not None and kept.epochs == epochs
        if kept is not None and is_same and kept.results is not None:
            kept.has_paid = True
            return kept.results
        # Weights that change before every call are cheaper to read where they lie.
        is_worth_it = None not in epochs and (kept is None or kept.has_paid or is_same)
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
