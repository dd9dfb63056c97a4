"""Makes sure that LLVM has the memory and the stack that it needs. Without them it aborts."""

from __future__ import annotations

import mmap
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_Result = TypeVar("_Result")
_STACK_BYTES = 8 << 20


def has_memory(size: int) -> bool:
    """Whether the process may allocate this much now. No page is touched."""
    options = {"flags": mmap.MAP_PRIVATE} if os.name == "posix" else {}
    try:
        mmap.mmap(-1, size, **options).close()
    except OSError:
        return False
    return True


def on_large_stack(work: Callable[[], _Result]) -> _Result:
    """Run work on a thread with a large stack. Only the main thread is known to have one."""
    if threading.current_thread() is threading.main_thread():
        return work()
    with ThreadPoolExecutor(1, "firstlight llvm") as pool:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            outcome = pool.submit(work).result
        except RuntimeError:  # no thread can start, as while the interpreter exits
            outcome = work  # type: ignore[assignment]
        finally:
            threading.stack_size(usual)
        return outcome()
