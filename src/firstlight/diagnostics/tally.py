"""The tensor work that a callable has run, compiled and eagerly, in the units of ``ir/work.py``."""

from __future__ import annotations

import enum
import weakref
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from firstlight.diagnostics import Reason, Refusal

_MAX_CAUSES = 16
_IDLE_BREAK = 1e-9  # This ranks graph breaks that run no op by their runs, after all other causes.
# At these graph breaks any Python may run, and it may do more in a run that was not measured.
_RUN_PYTHON = (Reason.DISABLED, Reason.UNSUPPORTED_CODE, Reason.HIDDEN_CALLBACK)


class Work(NamedTuple):
    forward: float = 0.0
    backward: float = 0.0
    # Eager autograd nodes run after the call, unseen, so their work is predicted from the forward.
    expected_backward: float = 0.0

    def plus(self, other: Work, times: float = 1.0) -> Work:
        (a, b, c), (x, y, z) = self, other
        return Work(a + x * times, b + y * times, c + z * times)


class Kind(enum.Enum):
    """What runs eagerly at a site."""

    CALL = enum.auto()  # a whole call, or a region of it
    BREAK = enum.auto()  # the instruction at a graph break
    CAPTURE = enum.auto()  # a call that is recorded after the warm-up
    REPLAY = enum.auto()  # a graph on ATen, or a replay's backward
    METHOD = enum.auto()  # a method's own ops, between its calls of compiled modules


@dataclass
class Site:
    """One place and reason for which work runs eagerly. Only some of its runs are measured."""

    kind: Kind
    refusal: Refusal
    guess: Work = field(default_factory=Work)  # for one run, until one has been measured
    runs: int = 0
    warm_up_runs: int = 0  # of those
    samples: int = 0
    next_sample: float = 0  # No run before this one is measured.
    sampled: Work = field(default_factory=Work)  # the sum of the samples

    def add_sample(self, work: Work) -> None:
        self.samples, self.sampled = self.samples + 1, self.sampled.plus(work)

    @property
    def work(self) -> Work:
        runs = self.runs - self.warm_up_runs
        if not self.samples:
            return Work().plus(self.guess, runs)
        return Work().plus(self.sampled, runs / self.samples)

    @property
    def may_have_run_ops(self) -> bool:
        """The warm-up and the runs that were not measured count here too."""
        runs_python = self.kind is Kind.BREAK and self.refusal.reason in _RUN_PYTHON
        is_unseen = self.samples < self.runs and (runs_python or not self.samples)
        is_unseen |= "numpy" in self.refusal.detail  # No meter sees what NumPy does to a tensor.
        return self.runs > 0 and (is_unseen or self.sampled.forward > 0)


@dataclass
class Totals:
    """Plain numbers and text, which can be added up across callables and processes."""

    forward: float = 0.0  # compiled, as is `backward`
    backward: float = 0.0
    eager_forward: float = 0.0
    eager_backward: float = 0.0
    unseen_backward: float = 0.0  # what would run eagerly, if the program calls backward at all
    warm_ups: int = 0
    doubts: int = 0  # sites that may have run ops eagerly, measured or not
    causes: dict[str, float] = field(default_factory=dict)  # eager work by refusal, the most first

    @classmethod
    def of(cls, parts: Iterable[Totals]) -> Totals:
        numbers, causes = Counter[str](), Counter[str]()
        for part in parts:
            fields = vars(part).copy()
            causes.update(fields.pop("causes"))
            numbers.update(fields)
        return cls(**numbers, causes=dict(causes.most_common(_MAX_CAUSES)))


@dataclass(eq=False)
class Tally:
    forward: float = 0.0  # compiled, as is `backward`
    backward: float = 0.0
    warm_ups: int = 0  # recordings that count neither way
    has_backward: bool = False  # whether a replay has made a compiled autograd node
    has_run_backward: bool = False  # whether such a node has run, compiled or not
    sites: dict[tuple[Any, ...], Site] = field(default_factory=dict)

    def totals(self) -> Totals:
        parts = [Totals(self.forward, self.backward, warm_ups=self.warm_ups)]
        sites = list(self.sites.values())
        # A value that keeps changing is one cause, whether the call is captured again or not.
        causes = {_cause(site.refusal): site.refusal for site in sites}
        for site in sites:
            forward, backward, expected = site.work
            # Only a compiled node tells us that a backward runs. If one never does, none does.
            backward += expected * self.has_run_backward
            unseen = expected * (not self.has_backward)
            amount = forward + backward or _IDLE_BREAK * site.runs * (site.kind is Kind.BREAK)
            cause = {str(causes[_cause(site.refusal)]): amount} if amount else {}
            parts.append(
                Totals(0.0, 0.0, forward, backward, unseen, 0, site.may_have_run_ops, cause)
            )
        return Totals.of(parts)

    def start_again(self) -> None:
        """What it has counted still counts for the process."""
        global _retired
        _retired = Totals.of([self.totals(), _retired])
        self.clear()

    def clear(self) -> None:
        vars(self).update(vars(Tally()))


def _cause(refusal: Refusal) -> object:
    return refusal.location if refusal.reason is Reason.TOO_MANY_CAPTURES else refusal


_live: set[Tally] = set()
_retired = Totals()  # of the callables that have been freed


def new_tally(owner: object) -> Tally:
    """Make a tally that goes on counting for the process once its owner has been freed."""
    tally = Tally()
    _live.add(tally)
    weakref.finalize(owner, _retire, tally).atexit = False
    return tally


def _retire(tally: Tally) -> None:
    _live.discard(tally)
    tally.start_again()


def process_totals() -> Totals:
    return Totals.of([_retired, *[tally.totals() for tally in _live.copy()]])


def clear_all() -> None:
    global _retired
    _retired = Totals()
    for tally in _live.copy():
        tally.clear()
