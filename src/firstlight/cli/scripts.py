"""Runs a script as Python would, with its calls of ``torch.compile`` routed to us."""

from __future__ import annotations

import importlib.util
import os
import runpy
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import firstlight
from firstlight.cli import children
from firstlight.cli.errors import UsageError
from firstlight.cli.startup.firstlight_imports import AfterImport
from firstlight.report import summary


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
        AfterImport("torch", install).start()
        self._require_present()
        children.route()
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


def say(message: str) -> None:
    sys.stdout.flush()
    print(f"firstlight: {message}", file=sys.stderr)


def summarize() -> None:
    counts, summaries = children.all_work()
    if not counts["calls"]:
        say("no compiled callable was called")
        return
    text = (
        "calls {calls}, captures {captures}, replays {replays}, eager calls {eager_calls}; "
        "kernels built {kernels_built}, loaded {kernels_loaded}; compile time {seconds:.2f} s"
    )
    say("; ".join(filter(None, (text.format_map(counts), summary.last_words(summaries)))))
