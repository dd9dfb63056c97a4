"""The rules for when an instruction becomes a graph break."""

from __future__ import annotations

import os
from collections import defaultdict
from typing import Any

from torch.nn import functional

from firstlight.diagnostics import Location, Reason, Refusal
from firstlight.interpreter.breaks.frames import Key, key_of, line_at
from firstlight.interpreter.breaks.regions import Breaks
from firstlight.interpreter.frame import Place
from firstlight.ir.graph import Node
from firstlight.ir.op import CHECK, REQUIRE
from firstlight.program.recording import Capture, Program
from firstlight.runtime.cache import Region

# A cause becomes a graph break after this many captures, branch paths, or values of a size.
_UNUSED_CAPTURES, _BRANCH_PATHS, _SPECIALIZATIONS = 4, 4, 3

_Checks = list[tuple[Place, Any]]  # the place and outcome of each check on tensor values


def watch_changing_reads(breaks: Breaks, region: Region) -> None:
    """If no recent capture has replayed, make the next break at the first value that differs."""
    recent = region.entries[-_UNUSED_CAPTURES:]
    if len(recent) == _UNUSED_CAPTURES and not any(entry.calls for entry in recent):
        breaks.unsettled = recent[-1].program.conditions.guards.reads


def break_at_refusal(breaks: Breaks, outcome: Capture) -> bool:
    """Add a graph break that avoids this capture's refusal. Return whether there is one."""
    refusal, graph_break = outcome.refusal, outcome.graph_break
    if refusal is None:
        return False
    if outcome.refused_at is not None and breaks.learn(outcome.refused_at, refusal):
        return True
    if graph_break and outcome.end and refusal.reason is Reason.ESCAPING_OBJECT:
        # The open frames cannot be saved, so the whole innermost call must run natively.
        detail = f"{graph_break.detail}, and {refusal.detail}"
        return breaks.learn(outcome.end[:-1], Refusal(refusal.reason, detail, graph_break.location))
    return False


def break_at_instability(breaks: Breaks, region: Region, program: Program) -> bool:
    """Add a graph break at a check or a size that keeps changing. Return whether there is one."""
    failed = [entry.program.checks for entry in region.entries if entry.failed_checks]
    if (place := _coin_toss(program) or _unstable_check(failed, program.checks)) is not None:
        return _break_at(breaks, place, Reason.DATA_DEPENDENT, "this depends on a tensor's values")
    if program.graph_break and (place := _outside_op(region, program)) is not None:
        return breaks.learn(place, program.graph_break)
    for place, specialization in program.specializations.items():
        values = region.specialized.setdefault(key_of(place), set())
        values.add(specialization.value)
        if len(values) >= _SPECIALIZATIONS:
            reason = Reason.UNSUPPORTED_OP if specialization.is_in_op else Reason.TOO_MANY_CAPTURES
            detail = "this needs the value of a size that keeps changing"
            return _break_at(breaks, place, reason, detail)
    return False


def _outside_op(region: Region, program: Program) -> Place | None:
    """Move a break in a module of torch out to its call, if the captures that end there go unused.

    Tables with sparse gradients all have their own sizes, and a parameter's sizes are constants.
    """
    end, cause = program.end, program.graph_break
    if not end or len(end) < 3 or not cause or cause.reason is not Reason.AUTOGRAD:
        return None
    forward, function = [source.co_filename for source, _, _ in end[-2:]]
    is_in_module = function == functional.__file__ and forward.startswith(os.path.dirname(function))
    unused = sum(entry.program.end == end and not entry.calls for entry in region.entries)
    return end[:-2] if is_in_module and unused >= _SPECIALIZATIONS else None


def _both_ways(checks: _Checks) -> list[Place]:
    """A branch that goes both ways in one call is in a loop, where its paths multiply."""
    taken = {key_of(place) for place, outcome in checks if outcome is True}
    return [place for place, outcome in checks if outcome is False and key_of(place) in taken]


def _coin_toss(program: Program) -> Place | None:
    """Find a loop's branch on random numbers alone, as in LayerDrop. It need not fail first."""
    places = _both_ways(program.checks)
    if not places or program.recording is None:
        return None
    graph = program.recording.graph
    data, drawn, tosses = set(graph.inputs), set[Node](), 0
    for node in graph.nodes:
        operands = {operand.owner for operand in node.inputs}
        results = [node, *(target.owner for target in node.written)]
        if not data.isdisjoint(operands):
            data.update(results)
        elif node.uses_rng or not drawn.isdisjoint(operands):
            drawn.update(results)
            tosses += node.op in (CHECK, REQUIRE)
    return places[0] if tosses > 1 else None


def _unstable_check(failed: list[_Checks], checks: _Checks) -> Place | None:
    """Find a check that has too many outcomes for each to get a capture."""
    for other in reversed(failed):
        pairs = zip(other, checks, strict=False)
        fork = next((pair for pair in pairs if pair[0] != pair[1]), None)
        if fork is None or fork[0][0] != fork[1][0]:
            continue  # Guards tell these two captures apart, or they take the same path.
        place, outcome = fork[1]
        # A number that has changed once will probably change again.
        is_open_ended = type(outcome) is not bool or place in _both_ways(other) + _both_ways(checks)
        return place if is_open_ended or _paths([*failed, checks]) >= _BRANCH_PATHS else None
    return None


def _paths(captures: list[_Checks], start: int = 0) -> int:
    """The most of these captures that only a tensor's values tell apart."""
    first, end = captures[0], min(map(len, captures))
    while start < end and all(other[start] == first[start] for other in captures):
        start += 1
    forks: dict[Key, dict[str, list[_Checks]]] = defaultdict(lambda: defaultdict(list))
    for checks in captures:
        if start < len(checks):
            place, outcome = checks[start]
            forks[key_of(place)][repr(outcome)].append(checks)
    counts = (sum(_paths(side, start + 1) for side in fork.values()) for fork in forks.values())
    return max(counts, default=1)


def _break_at(breaks: Breaks, place: Place, reason: Reason, detail: str) -> bool:
    location = Location(place[-1][0].co_filename, line_at(place))
    return breaks.learn(place, Refusal(reason, detail, location))
