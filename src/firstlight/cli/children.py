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
from firstlight.report import summary

_STARTUP = os.path.join(os.path.dirname(__file__), "startup")
_FUNCTIONS = "firstlight.runtime.functions"  # imported only by a process that compiles
_LOG = "_FIRSTLIGHT_CHILDREN"  # the path of the parent's file, and its name
# A pool kills its workers, so they report as they go: after each of this many calls, and then
# whenever their calls have grown by one part in this many.
_PRECISION = 256


def _counts() -> Counter[str]:
    return Counter({**vars(counters), "seconds": Phases.seconds_in_all})


class _Reporter:
    """Sends this process's totals to the parent, if it has one."""

    def __init__(self) -> None:
        self.parents_log = ""
        self._name = ""  # of this process; not its number, which may be used again
        self._inherited = Counter[str]()
        self._is_watching = False

    def watch(self) -> None:
        def wrap_calls() -> None:
            sys.modules[_FUNCTIONS].call_wrappers.append(self._wrap)

        if not self._is_watching:
            self._is_watching = True
            AfterImport(_FUNCTIONS, wrap_calls).start()
            if hasattr(os, "register_at_fork"):
                os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        self.parents_log, self._name, self._inherited = os.environ.get(_LOG, ""), "", _counts()
        summary.forget()

    def _wrap(self, call: Callable[..., Any]) -> Callable[..., Any]:
        def reporting(target: Any, args: Any, kwargs: Any) -> Any:
            result = call(target, args, kwargs)
            if self.parents_log and counters.calls % (counters.calls // _PRECISION + 1) == 0:
                self._send()
            return result

        return reporting

    def _send(self) -> None:
        if not self._name:
            from multiprocessing.util import Finalize  # unlike `atexit`, it runs in a fork too

            self._name = os.urandom(8).hex()
            Finalize(None, self._send, exitpriority=0)
        line = json.dumps([self._name, _counts() - self._inherited, summary.of_process()])
        with contextlib.suppress(OSError), _open(self.parents_log, "ab") as log:
            log.write(f"{line}\n".encode())


_reporter = _Reporter()


def join() -> None:
    """Called in a child, once it has imported torch."""
    log = os.environ.get(_LOG, "")
    if not log.startswith(f"/proc/{os.getpid()}/"):  # the child may be a `firstlight run` too
        _reporter.parents_log = log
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


def all_work() -> tuple[Counter[str], list[dict[str, Any]]]:
    """The counts of this process and of those that it has started, and the summary of each."""
    lines: list[bytes] = []
    with contextlib.suppress(OSError), _open(os.environ.get(_LOG, ""), "rb") as log:
        lines = log.read().split(b"\n")[:-1]
    latest = {name: (counts, shares) for name, counts, shares in map(json.loads, lines)}
    total = sum((Counter(counts) for counts, _ in latest.values()), _counts())
    return total, [summary.of_process(), *[shares for _, shares in latest.values()]]


def _open(log: str, mode: str) -> IO[bytes]:
    path, _, name = log.partition(" ")
    if name not in os.readlink(path):  # the parent has ended, and another process has its number
        raise FileNotFoundError(path)
    return open(path, mode, buffering=0)
