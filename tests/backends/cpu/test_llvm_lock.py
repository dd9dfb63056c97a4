"""An exception can strike a finalizer that unloads code. Other threads must still get to LLVM."""

from public import python

PROGRAM = """
import contextlib, itertools, sys, threading
from firstlight.backends.cpu import jit

llvm = jit._llvm()
for moment in range(12):
    events = itertools.count()

    def strike(frame, event, arg):
        if event in ("call", "c_return") and next(events) == moment:
            raise TimeoutError

    with contextlib.suppress(TimeoutError):
        sys.setprofile(strike)
        llvm.ffi.lib.LLVMPY_DisposeString(None)  # which llvmlite wraps only on its first use
        sys.setprofile(None)
    other = threading.Thread(target=llvm.ffi.lib.LLVMPY_GetVersionInfo, daemon=True)
    other.start()
    other.join(20)
    assert not other.is_alive(), moment
"""


def test_an_exception_in_a_call_of_llvm_leaves_its_lock_free():
    python("-c", PROGRAM)
