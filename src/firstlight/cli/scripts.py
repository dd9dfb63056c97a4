"""Runs a script as Python would, with its calls of ``torch.compile`` routed to us."""

from __future__ import annotations

import contextlib
import importlib.abc
import importlib.util
import os
import runpy
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import firstlight
from firstlight.cli.errors import UsageError
from firstlight.diagnostics import Phases, counters


@dataclass(frozen=True)
class Script:
    name: str
    args: Sequence[str]
    is_module: bool

    def run(self, prepare: Callable[[], None] = lambda: None) -> int:
        """Return the exit status. ``prepare`` is called once torch has been imported."""
        sys.argv = [self.name, *self.args]
        if not sys.flags.safe_path:
            folder = os.path.dirname(os.path.realpath(self.name))
            sys.path[0] = os.getcwd() if self.is_module else folder

        def install() -> None:
            firstlight.install()
            prepare()

        process = os.getpid()
        with _after_import("torch", install):
            self._require_present()
            status = self._status()
        if os.getpid() != process:  # the script has forked, and only the parent reports
            sys.exit(status)
        return status

    def _require_present(self) -> None:
        if not self.is_module:
            if not os.path.isfile(self.name) or not os.access(self.name, os.R_OK):
                raise UsageError(f"cannot read the script {self.name!r}")
            return
        try:
            spec = importlib.util.find_spec(self.name)
        except (ImportError, ValueError) as error:
            raise UsageError(f"cannot find the module {self.name!r}: {error}") from error
        if spec is None:
            raise UsageError(f"cannot find the module {self.name!r}")

    def _status(self) -> int:
        try:
            if self.is_module:
                runpy.run_module(self.name, run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(self.name, run_name="__main__")
        except SystemExit as exit:
            if exit.code is None or isinstance(exit.code, int):
                return exit.code or 0
            print(exit.code, file=sys.stderr)
            return 1
        except BaseException as error:
            frames = error.__traceback__
            while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
                frames = frames.tb_next
            sys.excepthook(type(error), error.with_traceback(frames), frames)
            return 130 if isinstance(error, KeyboardInterrupt) else 1
        return 0


class _ImportWatcher(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name, self._action = name, action

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != self._name:
            return None
        others = (f.find_spec(name, path, target) for f in sys.meta_path if f is not self)
        spec: Any = next(filter(None, others), None)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_then_act(module: Any) -> None:
                del spec.loader.exec_module
                execute(module)
                self._action()

            spec.loader.exec_module = execute_then_act
        return spec


@contextlib.contextmanager
def _after_import(name: str, action: Callable[[], None]) -> Iterator[None]:
    """A script may set variables that torch reads on import, so we must not import it first."""
    if name in sys.modules:
        action()
    watcher = _ImportWatcher(name, action)
    sys.meta_path.insert(0, watcher)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(watcher)


def say(message: str) -> None:
    sys.stdout.flush()
    print(f"firstlight: {message}", file=sys.stderr)


def summarize() -> None:
    if not counters.calls:
        say("no compiled callable was called")
        return
    say(
        f"calls {counters.calls}, captures {counters.captures}, replays {counters.replays}, "
        f"eager calls {counters.eager_calls}; kernels built {counters.kernels_built}, "
        f"loaded {counters.kernels_loaded}; compile time {Phases.seconds_in_all:.2f} s"
    )
