"""Errors, reason codes, counters and phase timers."""

from __future__ import annotations

import contextlib
import enum
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from firstlight.diagnostics import advice

# The file name of every function in this package starts with this.
OWN_FILES = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Location(NamedTuple):
    """A line of the user's program."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


UNKNOWN_LOCATION = Location("<unknown>", 0)


class Reason(enum.Enum):
    """Why a call runs eagerly. The names are stable; the values are the usual advice."""

    OPAQUE_CALL = "Move the call out of the compiled function."
    DISABLED = "Let the function be compiled, or disable only the part of it that needs to be."
    HIDDEN_CALLBACK = "Call the Python code directly, not through a built-in."
    OPAQUE_OBJECT = "Pass plain Python values, containers or tensors instead."
    UNSUPPORTED_CODE = "Move this construct out of the compiled function."
    ESCAPING_OBJECT = "Return and store only tensors, containers and plain objects."
    UNSUPPORTED_TENSOR = "Pass dense tensors of type Tensor or Parameter."
    UNSUPPORTED_OP = "Move the operation out of the compiled function."
    HIDDEN_DATA_READ = "Use tensor operations in place of reading the tensor's memory."
    DATA_DEPENDENT = (
        "Keep the values in tensors: use torch.where for a branch, and index with them."
    )
    ALIASED_WRITE = "Clone one of the tensors that share memory."
    TORCH_STATE = "Change torch's global state and modes outside the compiled function."
    AUTOGRAD = "Move this use of autograd out of the compiled function."
    EAGER_BACKWARD = "Call backward as after the first call, with gradients of the same kind."
    TOO_MANY_OPS = "Compile the body of the loop, not the whole loop."
    TOO_MANY_CAPTURES = "Use the value that keeps changing outside the compiled function."
    PLATFORM = "Use a supported version of Python and torch."
    COMPILER_FAULT = "This is a bug in firstlight; please report it."


@dataclass(frozen=True)
class Refusal:
    """One decision to run eagerly."""

    reason: Reason
    detail: str
    location: Location
    fix: str | None = field(default=None, compare=False)  # where the detail does not decide it

    @property
    def advice(self) -> str:
        return self.fix or advice.for_refusal(self.reason.name, self.detail) or self.reason.value

    def __str__(self) -> str:
        return f"{self.location}: {self.detail} [{self.reason.name}]. {self.advice}"


class CaptureError(RuntimeError):
    """Raised under ``fullgraph=True`` where a call would otherwise run eagerly."""

    def __init__(self, refusal: Refusal) -> None:
        super().__init__(refusal)
        self.reason = refusal.reason.name
        self.file, self.line = refusal.location


class UnsupportedError(Exception):
    """Raised by a pass that cannot compile a graph with eager's semantics."""

    def __init__(self, reason: Reason, detail: str, location: Location) -> None:
        super().__init__(detail)
        self.refusal = Refusal(reason, detail, location)


class CheckFailedError(Exception):
    """The data of this call takes another path than the recorded one. Nothing was written."""


class FallbackWarning(UserWarning):
    """A compiled callable runs eagerly, or more slowly than it was asked to."""


@dataclass
class Counters:
    """Process-wide counts, as ``firstlight.stats()`` reports them."""

    calls: int = 0
    captures: int = 0
    replays: int = 0
    eager_calls: int = 0
    kernels_built: int = 0
    kernels_loaded: int = 0


counters = Counters()


class Span(NamedTuple):
    """One interval of a phase, on the clock of ``time.perf_counter``."""

    name: str
    start: float
    end: float
    own: float  # seconds, excluding nested spans
    thread: int


class Phases(dict[str, float]):
    """Seconds spent in each phase of one compile. Phases may nest, and no second counts twice."""

    seconds_in_all = 0.0  # of every compile in this process

    def __init__(self) -> None:
        self.spans: list[Span] = []  # in the order of their ends

    @contextlib.contextmanager
    def timing(self, name: str) -> Iterator[None]:
        earlier, start = len(self.spans), time.perf_counter()
        try:
            yield
        finally:
            end, thread = time.perf_counter(), threading.get_ident()
            own = end - start - sum(s.own for s in self.spans[earlier:] if s.thread == thread)
            self.spans.append(Span(name, start, end, own, thread))
            self[name] = self.get(name, 0.0) + own
            Phases.seconds_in_all += own


startup = Phases()  # what the process does once, for all its compiles


def is_strict() -> bool:
    """Whether to verify every pass and raise the compiler's own faults, as the tests do."""
    return os.environ.get("_FIRSTLIGHT_STRICT") == "1"


def count_fallback(refusal: Refusal) -> None:
    """Count a fallback that no comparison of results would show.

    In strict mode it is an error, unless ``_FIRSTLIGHT_ALLOW`` names its reason.
    """
    counters.eager_calls += 1
    if is_strict() and refusal.reason.name not in os.environ.get("_FIRSTLIGHT_ALLOW", ""):
        raise CaptureError(refusal)


def is_logged(topic: str) -> bool:
    topics = os.environ.get("FIRSTLIGHT_LOG", "").split(",")
    return topic in topics or "all" in topics


def log(topic: str, text: Callable[[], str]) -> None:
    """Print ``text()`` if FIRSTLIGHT_LOG names the topic."""
    if is_logged(topic):
        print(f"[firstlight {topic}] {text()}", file=sys.stderr)


_warned: set[str] = set()


def is_first_time(message: str) -> bool:
    is_new = message not in _warned
    _warned.add(message)
    return is_new


def warn_once(message: str) -> None:
    if is_first_time(message):
        warnings.warn(f"firstlight: {message}", FallbackWarning, stacklevel=2)


def forget_warnings() -> None:
    _warned.clear()
