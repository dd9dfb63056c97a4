"""Routes the Python processes that a script starts, and adds up their work.

Each child appends what it has done to a file in the parent's memory, so no file is left behind.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections import Counter
from collections.abc import Callable
from typing import IO, Any

import firstlight
from firstlight.cli.startup.firstlight_imports import AfterImport
from firstlight.diagnostics import Phases, counters

_STARTUP = os.path.join(os.path.dirname(__file__), "startup")
_LOG = "_FIRSTLIGHT_CHILDREN"  # the path of the parent's file, and its name
# A pool kills its workers, so they report as they go: after each of this many calls, and then
# whenever their calls have grown by one part in this many.
_PRECISION = 256

Work = dict[str, float]


def own_work() -> Work:
    return {**vars(counters), "seconds": Phases.seconds_in_all}


class _Reporter:
    """Sends this process's work to the parent, if it has one."""

    def __init__(self) -> None:
        self.log: str | None = None
        self._sent: Work = {}
        self._has_finalizer = self._is_watching = False

    def watch(self) -> None:
        def wrap_calls() -> None:
            sys.modules["firstlight.runtime.functions"].call_wrappers.append(self._wrap)

        if not self._is_watching:
            self._is_watching = True
            AfterImport("firstlight.runtime.functions", wrap_calls).start()
            if hasattr(os, "register_at_fork"):
                os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        self.log, self._sent, self._has_finalizer = os.environ.get(_LOG), own_work(), False

    def _wrap(self, call: Callable[..., Any]) -> Callable[..., Any]:
        def reporting(target: Any, args: Any, kwargs: Any) -> Any:
            result = call(target, args, kwargs)
            if self.log and counters.calls % (counters.calls // _PRECISION + 1) == 0:
                self._send()
            return result

        return reporting

    def _send(self) -> None:
        from multiprocessing.util import Finalize  # unlike `atexit`, this runs in its workers too

        if not self._has_finalizer:
            self._has_finalizer = True
            Finalize(None, self._send, exitpriority=0)
        work = own_work()
        sent, self._sent = self._sent, work
        if work["calls"] < sent.get("calls", 0):  # after `firstlight.reset()`
            sent = {}
        line = json.dumps({key: work.get(key, 0) - sent.get(key, 0) for key in work | sent})
        with contextlib.suppress(OSError), _open(str(self.log), "ab") as log:
            log.write(f"{line}\n".encode())


_reporter = _Reporter()


def join() -> None:
    """Called in a child, once it has imported torch."""
    _reporter.log = _reporter.log or os.environ.get(_LOG)
    _reporter.watch()
    firstlight.install()


def route() -> None:
    """Route the processes that this one starts from now on."""
    paths = _STARTUP, os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    os.environ["_FIRSTLIGHT_PYTHON"] = str((sys.prefix, sys.hexversion))
    if hasattr(os, "memfd_create"):  # only on Linux
        name = f"firstlight-{os.urandom(8).hex()}"
        os.environ[_LOG] = f"/proc/{os.getpid()}/fd/{os.memfd_create(name)} {name}"
    _reporter.watch()


def all_work() -> Counter[str]:
    """The work of this process and of those that it has started."""
    work = Counter[str](own_work())
    with contextlib.suppress(OSError), _open(os.environ.get(_LOG, ""), "rb") as log:
        for line in log.read().split(b"\n")[:-1]:
            work.update(json.loads(line))
    return work


def _open(log: str, mode: str) -> IO[bytes]:
    path, _, name = log.partition(" ")
    if name not in os.readlink(path):  # the parent has ended, and another process has its number
        raise FileNotFoundError(path)
    return open(path, mode, buffering=0)
