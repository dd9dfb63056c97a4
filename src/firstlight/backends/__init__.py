"""A build as a generator that yields its jobs for LLVM, so that they can run on another thread.

Only those jobs do. Python on a second thread would fight the user's program for the GIL.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator
from typing import Any, TypeAlias, TypeVar

Result = TypeVar("Result")
# It is sent the result of each job. A job must be safe to start over.
Stages: TypeAlias = Generator[Callable[[], Any], Any, Result]


def run_stages(stages: Stages[Result]) -> Result:
    """Do every job here and now."""
    result = None
    while True:
        try:
            job = stages.send(result)
        except StopIteration as end:
            return end.value
        result = job()


class BackgroundJob:
    """The thread is no daemon: the process must not exit under LLVM's feet."""

    def __init__(self, work: Callable[[], Any]) -> None:
        self._work = work
        self._outcome: tuple[Any, Exception | None] | None = None
        self._start()

    def is_done(self) -> bool:
        if not self._thread.is_alive() and self._outcome is None:
            self._start()  # this is the child of a fork, and the thread stayed with the parent
        return self._outcome is not None

    def wait(self) -> None:
        while not self.is_done():
            self._thread.join()

    def result(self) -> Any:
        assert self._outcome is not None
        value, error = self._outcome
        if error is not None:
            raise error
        return value

    def _start(self) -> None:
        self._thread = threading.Thread(target=self._run, name="firstlight build", daemon=False)
        self._thread.start()

    def _run(self) -> None:
        try:
            self._outcome = self._work(), None
        except Exception as error:
            self._outcome = None, error
