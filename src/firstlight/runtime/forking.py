"""Makes a fork wait for the compiler's late imports.

The child has no other thread, so it would wait for ever for a module that one had begun to import.
"""

from __future__ import annotations

import importlib
import os
import sys

# A fork runs its hooks in reverse order, and must know of the JIT's before it starts to wait.
import firstlight.backends.cpu.jit  # noqa: F401


def _finish_imports() -> None:
    # A module has a lock from before it is found, and is in `sys.modules` only later.
    for name in list(sys.modules["_frozen_importlib"]._module_locks):
        if name.startswith("firstlight."):
            importlib.import_module(name)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_finish_imports)
