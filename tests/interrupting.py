"""Makes an exception strike a call at a chosen moment, with no timer."""

import ctypes
import itertools
import signal
import sys
import threading
import traceback
from unittest import mock


class ExpiredError(Exception):
    pass


# The compiler catches each of the built-in ones somewhere, for reasons of its own.
ERRORS = [ExpiredError, TimeoutError, KeyError, AttributeError, TypeError, RuntimeError]


def by_signal(kind):
    """Installs a handler for SIGUSR1, which the caller must take out."""

    def handler(number, frame):
        del number, frame
        raise kind("time is up")

    signal.signal(signal.SIGUSR1, handler)
    return lambda: signal.raise_signal(signal.SIGUSR1)


def by_thread(kind):
    thread, error = ctypes.c_ulong(threading.get_ident()), ctypes.py_object(kind)
    return lambda: ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, error)


def struck(call, moment, send, kind):
    """Strike as the call's nth function starts or returns. Says whether there was an nth."""
    events, dropped = itertools.count(), []

    def on_event(frame, event, arg):
        del frame  # with it, this would look like a signal handler
        if event in ("call", "c_return") and next(events) == moment:
            sys.setprofile(None)
            send()

    try:
        with mock.patch("sys.unraisablehook", lambda info: dropped.append(info.exc_type)):
            sys.setprofile(on_event)
            try:
                call()
            finally:
                sys.setprofile(None)
    except kind as error:
        # In any program, Python answers a descriptor's AttributeError by calling `__getattr__`.
        last = traceback.extract_tb(error.__traceback__)[-1].name
        is_replaced = kind is AttributeError and last == "__getattr__" and next(events) > moment
        if error.args not in ((), ("time is up",)) and not is_replaced:
            raise
        return True
    if dropped == [kind]:  # Python drops what a finalizer raises, in any program
        return True
    assert next(events) <= moment + 1, f"the {kind.__name__} was lost at moment {moment}"
    return False
