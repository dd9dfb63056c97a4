"""Keeps OpenMP usable in the child of a fork.

GNU OpenMP's workers stay with the parent, and the child would wait for them for ever. Eager has the
same problem, but fused kernels use threads at smaller sizes and would hang where eager does not.
"""

from __future__ import annotations

import ctypes
import os
import sys
from pathlib import Path

_OMP_PAUSE_SOFT = 1
_PF_FORKNOEXEC = 0x40  # Linux's flag for a process that was forked and has run no new program


def _was_forked_with_openmp() -> bool:
    try:
        # The flags are the seventh field after the program's name.
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    except OSError:
        return False
    try:
        parent = Path(f"/proc/{os.getppid()}/maps")
        return bool(flags & _PF_FORKNOEXEC) and b"libgomp" in parent.read_bytes()
    except OSError:
        return True


def _end_workers() -> None:
    """End the OpenMP workers of the thread that forks. They start again when needed."""
    if "torch" not in sys.modules:
        return
    from firstlight.backends.cpu.target import torch_symbol  # which imports torch

    if pause := torch_symbol("omp_pause_resource_all"):
        ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(pause)(_OMP_PAUSE_SOFT)


# After a fork that came before this import, it is too late to end the workers.
MAY_USE_OPENMP = not _was_forked_with_openmp()
if MAY_USE_OPENMP and hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_end_workers)
