"""Words the share of tensor work that ran compiled, and the change that would raise it most."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from firstlight.diagnostics import tally
from firstlight.diagnostics.tally import Totals

forget = tally.clear_all


def share(totals: Totals) -> str:
    eager_backward = totals.eager_backward
    if totals.backward + eager_backward:  # So the program does call backward.
        eager_backward += totals.unseen_backward
    eager = totals.eager_forward + eager_backward
    compiled, warm_ups = totals.forward + totals.backward, totals.warm_ups
    if not compiled + eager:
        return "0% of tensor work ran compiled: none has run, apart from warm-up captures"
    is_sure = not totals.doubts
    parts = [f"forward {_percent(totals.forward, totals.eager_forward, is_sure)}"]
    if totals.backward + eager_backward:
        parts.append(f"backward {_percent(totals.backward, eager_backward, True)}")
    elif totals.unseen_backward:
        parts.append("no compiled backward")
    besides = f", after {warm_ups:,} warm-up capture{'s' * (warm_ups > 1)}" if warm_ups else ""
    overall = _percent(compiled, eager, is_sure)
    return f"{overall} of tensor work ran compiled ({', '.join(parts)}){besides}"


def best_change(totals: Totals) -> str | None:
    """Name the cause of the most eager work, among those that the user can do something about."""
    if not totals.causes:
        return None
    cause, amount = max(totals.causes.items(), key=lambda item: (_has_fix(item[0]), item[1]))
    if amount < 1:
        return f"most to gain, one graph break fewer: {cause}"
    whole = totals.forward + totals.backward + totals.eager_forward + totals.eager_backward
    part = min(round(100 * amount / whole), 100 if math.isclose(amount, whole) else 99)
    lead = "most to gain" if _has_fix(cause) else "eager"
    return f"{lead}, {f'{part}%' if part else 'under 1%'} of the work: {cause}"


def _has_fix(cause: str) -> bool:
    return "]. Nothing is needed" not in cause


def lines(totals: Totals) -> list[str]:
    return [] if totals == Totals() else list(filter(None, [share(totals), best_change(totals)]))


def _percent(compiled: float, eager: float, is_sure: bool) -> str:
    """Round so that 100% means all, and 0% means none."""
    if not compiled or (is_sure and not eager):
        return "100%" if compiled else "0%"
    return f"{min(max(round(100 * compiled / (compiled + eager)), 1), 99)}%"


def of_process() -> dict[str, Any]:
    """This process's totals, as data that JSON can hold."""
    return vars(tally.process_totals())


def last_words(processes: Iterable[dict[str, Any]]) -> str:
    return "; ".join(lines(Totals.of(Totals(**data) for data in processes)))
