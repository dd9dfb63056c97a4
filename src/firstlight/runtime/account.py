"""Counts the tensor work of one callable, and warns once if it keeps running eagerly."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import os
import re
import types
import warnings
import weakref
from collections import Counter
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch

from firstlight.diagnostics import (
    OWN_FILES,
    UNKNOWN_LOCATION,
    FallbackWarning,
    Location,
    Reason,
    Refusal,
    advice,
    is_first_time,
)
from firstlight.diagnostics.tally import Kind, Site, Work, new_tally
from firstlight.interpreter.state.values import is_installed, is_standard_library
from firstlight.ir import work
from firstlight.ir.graph import Node
from firstlight.ir.types import CPU
from firstlight.program.outputs import AttachFunction
from firstlight.program.recording import Mismatch, Recording
from firstlight.runtime import meter, stances
from firstlight.runtime.build import Built, Compiler, location_of
from firstlight.runtime.replay import Replay

_WARM_UP_CAPTURES, _WARM_UP_CALLS = 4, 16  # for each region, and in all
# The share is reviewed after 8, 16, 32... calls. At first, capturing may still be a warm-up.
_FIRST_REVIEW, _FIRST_REVIEW_OF_CAPTURES = 8, 64
_SAMPLES_OF_A_CALL, _SAMPLES_OF_A_BREAK = 2, 32  # the first runs, which are all measured
_FIRST_LATE_SAMPLE, _SAMPLE_SPACING = 256, 16  # Later samples come ever more rarely.
_EMPTY_REPLAYS = 16
_EMPTY = "it computes on no tensor. Compile the code that does the tensor work."
_NO_KERNEL = "no op of this graph has a generated kernel"
BUSY = Reason.TOO_MANY_CAPTURES, "another thread is still capturing it"
# A call with one of these is not worth loading LLVM for: a capture has weighed it, or none can run.
_NOT_WORTH_LOADING = (Reason.TOO_MANY_CAPTURES, Reason.PLATFORM)
_UNNAMED = re.compile(r"<[a-z ]+ on line (\d+)>")
_UNMEASURED = contextlib.nullcontext()
_TORCH_FILES = os.path.dirname(torch.__file__) + os.sep


@dataclasses.dataclass
class Cost:
    """The work of one run of a recording."""

    forward: float = 0.0
    has_backward: bool = False
    functions: tuple[tuple[Refusal, Work], ...] = ()  # the backwards of its custom Functions
    nodes: Sequence[Node] = ()
    _scale: float = 1.0
    _runs: int = 0

    def scale(self, sizes: Sequence[int]) -> float:
        """The work at these sizes over that of the capture, found anew in ever fewer runs."""
        self._runs += 1
        if self._runs.bit_count() == 1 and self.forward:
            self._scale = work.of_nodes(self.nodes, sizes) / self.forward
        return self._scale


def cost_of(recording: Recording | None) -> Cost:
    if recording is None:
        return Cost()
    plan, functions = recording.output_plan, Counter[Refusal]()
    for step in plan.steps:
        if type(step) is AttachFunction and (signature := step.signature).forward_work:
            detail = f"the backward of the custom Function {signature.factory.name} runs eagerly"
            refusal = Refusal(Reason.EAGER_BACKWARD, detail, signature.location)
            functions[refusal] += round(work.BACKWARD_PER_FORWARD * signature.forward_work)
    backwards = [(refusal, Work(expected_backward=n)) for refusal, n in functions.items()]
    nodes = recording.graph.nodes
    return Cost(work.of_nodes(nodes), bool(plan.segments), tuple(backwards), nodes)


class Miss(Protocol):
    """Why no earlier capture matched a call."""

    @property
    def mismatch(self) -> Mismatch: ...
    @property
    def text(self) -> str: ...
    @property
    def location(self) -> Location | None: ...


class Account:
    def __init__(self, name: str, origin: Location, compiler: Compiler) -> None:
        self._name, self._compiler = name, compiler
        self._user_line = origin if _is_users(origin.file) else _line_of_caller() or origin
        self.tally = new_tally(self)
        self.is_quiet = False  # whether a warning only sets `has_warned`
        self.forget()

    def forget(self) -> None:
        self.tally.start_again()
        self._captures = weakref.WeakKeyDictionary[Hashable, int]()  # by region
        self._left_on_aten = weakref.WeakKeyDictionary[Built, tuple[Any, Refusal | None]]()
        self._named_misses: dict[int, Miss] = {}  # the latest at each line
        self._typical = Work(work.PER_OP)  # that of the latest recording
        self._latest: Site | None = None
        self._latest_refusal: Refusal | None = None
        self._calls = self._warm_up_calls = self._empty_replays = 0
        self._is_warming_up = self.has_warned = False

    def note_capture(self, region: Hashable, cost: Cost, miss: Miss | None) -> None:
        """A call that is recorded runs eagerly. Only a region's first few are let off."""
        if cost.forward:
            self._typical = Work(cost.forward)
        if miss is not None and miss.location and not _UNNAMED.search(miss.text):
            self._named_misses[miss.location.line] = miss
        count = self._captures[region] = self._captures.get(region, 0) + 1
        if miss is None or (count <= _WARM_UP_CAPTURES and self._warm_up_calls < _WARM_UP_CALLS):
            self.tally.warm_ups += 1
            self._is_warming_up = True
        else:
            expected = work.BACKWARD_PER_FORWARD * cost.forward * cost.has_backward
            refusal = self.unsettled("the call is captured again", miss)
            self._add(refusal, Work(cost.forward, 0.0, expected), Kind.CAPTURE)

    def note_replay(self, replay: Replay, cost: Cost, sizes: Sequence[int] | None) -> None:
        built, tally = replay.program, self.tally
        # Eager work is weighed at its true sizes, so the work that it is compared with must be.
        scale = cost.scale(sizes) if sizes and tally.sites else 1.0
        forward = cost.forward * scale
        if built.program.kernels or not self._ran_on_aten(built, Work(forward)):
            tally.forward += forward
        for segment in replay.segments:  # Callables may share a replay.
            segment.on_run, tally.has_backward = functools.partial(self._note_backward, scale), True
        for refusal, amount in cost.functions:
            self._add(refusal, Work().plus(amount, scale))
        if not tally.forward:
            self._empty_replays += 1
            if self._empty_replays == _EMPTY_REPLAYS:
                self._review_empty_replays()

    def _review_empty_replays(self) -> None:
        """A module that a method calls may well be idle, as dropout is in inference."""
        refusals, line = [site.refusal for site in list(self.tally.sites.values())], self._user_line
        if stances.thread.is_driven or self.tally.backward:
            return
        if not refusals:
            self._say(f"{self._name} compiles nothing. {line}: {_EMPTY}", line)
        elif all(refusal.detail == _NO_KERNEL for refusal in refusals):
            self.warn(refusals[0], "{} compiles nothing")

    def _note_backward(self, scale: float, amount: float, how: Built | Refusal) -> None:
        self.tally.has_run_backward, amount = True, amount * scale
        if isinstance(how, Refusal):
            if self._add(how, Work(backward=amount)).runs == 2:
                self.warn(how, "part of {} runs eagerly")
        elif how.program.kernels or not self._ran_on_aten(how, Work(backward=amount)):
            self.tally.backward += amount

    def eagerly(self, refusal: Refusal) -> AbstractContextManager[None]:
        """The block runs a whole call or region eagerly."""
        site = self._latest
        if site is None or refusal is not self._latest_refusal:
            site = self._latest = self._site(Kind.CALL, refusal)
            site.guess, self._latest_refusal = self._typical, refusal
        return self._run(site, _SAMPLES_OF_A_CALL)

    def repeat_eager_run(self) -> None:
        """Count a run like the last of ``eagerly``. This is for calls that must cost nothing."""
        if self._latest is not None:
            self._latest.runs += 1

    def at_break(self, cause: Refusal | None) -> AbstractContextManager[None]:
        """The block runs the instruction at a graph break, whose capture may have been dropped."""
        if cause is None:
            return _UNMEASURED
        return self._run(self._site(Kind.BREAK, cause), _SAMPLES_OF_A_BREAK)

    def in_method(self, code: types.CodeType) -> AbstractContextManager[None]:
        """The block runs a method as plain Python, apart from the modules that it calls."""
        return self._run(self._method_site(code), _SAMPLES_OF_A_CALL)

    def note_unmeasured_method(self, code: types.CodeType) -> None:
        self._method_site(code).runs += 1

    def _method_site(self, code: types.CodeType) -> Site:
        detail = f"{code.co_name} runs its own ops eagerly, between its calls of modules"
        location = Location(code.co_filename, code.co_firstlineno)
        fix = "Nothing is needed: those modules are compiled." if is_installed(code) else None
        return self._site(Kind.METHOD, Refusal(Reason.UNSUPPORTED_CODE, detail, location, fix))

    def end_warm_up(self) -> bool:
        """Return whether the call that ends was part of the warm-up."""
        was_warming_up, self._is_warming_up = self._is_warming_up, False
        self._warm_up_calls += was_warming_up
        return was_warming_up

    def end_call(self) -> None:
        """End a call that was more than one replay. Warn if most of the work stays eager."""
        if self.end_warm_up():
            return
        calls = self._calls = self._calls + 1
        if calls < _FIRST_REVIEW or calls & (calls - 1) or self.has_warned:
            return
        # A graph that stays on ATen was asked for, has warned by itself, or could gain nothing.
        excused = {Kind.REPLAY}
        if calls < _FIRST_REVIEW_OF_CAPTURES:
            excused.add(Kind.CAPTURE)
        sites = [site for site in list(self.tally.sites.values()) if site.kind is not Kind.METHOD]
        sites = [site for site in sites if site.refusal.detail != BUSY[1]]  # part of the warm-up
        replayed = self.tally.forward + sum(x.work.forward for x in sites if x.kind in excused)
        sites = [site for site in sites if site.kind not in excused]
        eager = sum(site.work.forward for site in sites)
        worst = max(sites, key=lambda site: (site.work.forward, site.runs), default=None)
        if worst is not None and not replayed:
            self.warn(worst.refusal, "{} compiles nothing")
        elif worst is not None and eager > replayed:
            self.warn(worst.refusal, "most of {} runs eagerly")

    def warn(self, refusal: Refusal, claim: str = "{} runs eagerly") -> None:
        if not self.has_warned:
            refusal = self.placed(refusal)
            self._say(f"{claim.format(self._name)}. {refusal}", refusal.location)

    def _say(self, message: str, location: Location) -> None:
        # The equal layers that a method calls have an account each, and one warning among them.
        is_new = not self.has_warned and (not stances.thread.is_driven or is_first_time(message))
        self.has_warned = True
        if is_new and not self.is_quiet:
            warnings.warn_explicit(f"firstlight: {message}", FallbackWarning, *location)

    def unsettled(self, what: str, miss: Miss | None) -> Refusal:
        """Word the refusal for a value that changes, at the line that uses it."""
        if miss is None:
            return Refusal(Reason.TOO_MANY_CAPTURES, what, self._user_line)
        miss = self._traced_back(miss)
        fix = advice.for_recapture(miss.mismatch.name, miss.text, keeps_happening=True)
        location = miss.location or UNKNOWN_LOCATION
        detail = f"{what} because {miss.text}"
        return self.placed(Refusal(Reason.TOO_MANY_CAPTURES, detail, location, fix))

    def named(self, refusal: Refusal | None, miss: Miss | None) -> Refusal | None:
        """The interpreter knows a changing value's line, and only the guards know its name."""
        if refusal is None or miss is None or not refusal.detail.endswith("here keeps changing"):
            return refusal
        miss = self._traced_back(miss)
        fix = advice.for_recapture(miss.mismatch.name, miss.text, keeps_happening=True)
        return dataclasses.replace(refusal, detail=f"{refusal.detail}: {miss.text}", fix=fix)

    def _traced_back(self, miss: Miss) -> Miss:
        """A value that is in no variable follows from the one that has changed on its line."""
        unnamed = _UNNAMED.search(miss.text)
        return self._named_misses.get(int(unnamed[1]), miss) if unnamed else miss

    @staticmethod
    def users_line(location: Location | None) -> Location | None:
        return location if location and _is_users(location.file) else None

    def placed(self, refusal: Refusal) -> Refusal:
        """If the user's code has no line in the call, blame the line that compiled it."""
        if _is_users(refusal.location.file):
            return refusal
        return dataclasses.replace(refusal, location=self._user_line)

    def _site(self, kind: Kind, refusal: Refusal) -> Site:
        # The detail of a recapture holds values, so it would make ever more keys.
        has_values = refusal.fix is not None
        key = id(kind), refusal.location, refusal.fix if has_values else refusal.detail
        site = self.tally.sites.get(key)
        if site is None:
            site = self.tally.sites[key] = Site(kind, self.placed(refusal))
        return site

    def _add(self, refusal: Refusal, amount: Work, kind: Kind = Kind.REPLAY) -> Site:
        site = self._site(kind, refusal)
        site.runs += 1
        site.add_sample(amount)
        return site

    def _run(self, site: Site, first_samples: int) -> AbstractContextManager[None]:
        site.runs += 1
        site.warm_up_runs += self._is_warming_up
        if site.runs < site.next_sample or self._is_warming_up:
            return _UNMEASURED
        if site.samples >= first_samples:
            is_due = site.runs >= _FIRST_LATE_SAMPLE
            site.next_sample = site.runs * _SAMPLE_SPACING if is_due else _FIRST_LATE_SAMPLE
            if not is_due:
                return _UNMEASURED
        compiler, reason, is_break = self._compiler, site.refusal.reason, site.kind is Kind.BREAK
        may_load = is_break or reason not in _NOT_WORTH_LOADING
        open_log = meter.log_opener(compiler.backend, may_load, not compiler.background)
        if open_log is None:
            return _UNMEASURED
        # Printing a tensor runs dozens of tiny ops, which should not outweigh the program.
        is_one_op = is_break and site.refusal.advice in advice.ON_TEXT
        return meter.Meter(open_log, site.add_sample, is_one_op)

    def _ran_on_aten(self, built: Built, amount: Work) -> bool:
        """Count a run of a graph that has no generated kernel, unless it needs none."""
        known = self._left_on_aten.get(built)
        if known is None or known[0] is not built.program:  # A background build replaces it.
            detail = _why_on_aten(built)
            refusal = Refusal(Reason.PLATFORM, detail, location_of(built.graph)) if detail else None
            known = self._left_on_aten[built] = built.program, refusal
        refusal = built.refusal or known[1]
        if refusal is not None:
            self._add(refusal, amount)
        return refusal is not None


def _why_on_aten(built: Built) -> str | None:
    executable, nodes = built.program, (*built.graph.inputs, *built.graph.nodes)
    if not work.of_nodes(nodes):
        return None
    if not executable.is_reference:
        has_product = any(work.is_product(node.op.base_name) for node in nodes)
        is_idle = executable.library_calls and not has_product
        return _NO_KERNEL if is_idle else None
    if any(getattr(node.type, "device", CPU) != CPU for node in nodes):
        return "the graph replays on ATen, as it is not on the CPU"
    if built.compiler.background:
        return "the graph replays on ATen while its kernels are still being built"
    return "the graph replays on ATen, as backend='aten' asks"


def _is_users(file: str) -> bool:
    is_library = file.startswith((OWN_FILES, _TORCH_FILES)) or is_standard_library(file)
    return not is_library and file != UNKNOWN_LOCATION.file


def _line_of_caller() -> Location | None:
    frame = inspect.currentframe()
    while frame is not None and not _is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return Location(frame.f_code.co_filename, frame.f_lineno) if frame else None
