"""Guards thousands of tensors in native code."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import torch

from firstlight.backends.cpu import fingerprints
from firstlight.backends.cpu.fingerprints import Verdict
from firstlight.diagnostics import UnsupportedError
from firstlight.program.subclasses import PLAIN_TYPES
from firstlight.program.tensor_guards import TensorCheck


def in_bulk(check: TensorCheck, examples: Sequence[torch.Tensor]) -> Callable[[Any], bool]:
    """A quicker form of a check that the examples have passed.

    It passes tensors that look like the last to pass. On all others the check itself decides.
    """
    try:
        compare = fingerprints.comparer()
    except UnsupportedError:  # LLVM cannot run now
        return check
    if compare is None or not all(
        type(tensor) in PLAIN_TYPES and fingerprints.can_compare(tensor) for tensor in examples
    ):
        return check
    table = (ctypes.c_uint64 * (fingerprints.WORDS * len(examples)))()
    compare(tuple(examples), table, 1)

    def passes(tensors: tuple[torch.Tensor, ...]) -> bool:
        verdict = compare(tensors, table, 0)
        if verdict == Verdict.SAME or (verdict == Verdict.MOVED and not check.watches_memory):
            return True
        if not (check.memory_fits(tensors) if verdict == Verdict.MOVED else check(tensors)):
            return False
        compare(tensors, table, 1)
        return True

    return passes
