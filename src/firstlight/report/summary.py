"""Words the share of tensor work that ran compiled, and the change that would raise it most."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from firstlight.diagnostics import tally
from firstlight.diagnostics.tally import Totals

_CAUSE = "cause: "


def share(totals: Totals) -> str:
    eager = totals.eager_forward + totals.eager_backward
    compiled, warm_ups = totals.forward + totals.backward, totals.warm_ups
    if not compiled + eager:
        return "0% of tensor work ran compiled: none has run, apart from warm-up captures"
    is_sure = not totals.doubts
    parts = [f"forward {_percent(totals.forward, totals.eager_forward, is_sure)}"]
    if totals.backward + totals.eager_backward:
        parts.append(f"backward {_percent(totals.backward, totals.eager_backward, is_sure)}")
    besides = f", after {warm_ups:,} warm-up capture{'s' * (warm_ups > 1)}" if warm_ups else ""
    overall = _percent(compiled, eager, is_sure)
    return f"{overall} of tensor work ran compiled ({', '.join(parts)}){besides}"


def best_change(totals: Totals) -> str | None:
    """Name the cause of the most eager work."""
    if not totals.causes:
        return None
    cause, amount = max(totals.causes.items(), key=lambda item: item[1])
    if amount < 1:
        return f"most to gain, one graph break fewer: {cause}"
    whole = totals.forward + totals.backward + totals.eager_forward + totals.eager_backward
    part = min(round(100 * amount / whole), 100 if math.isclose(amount, whole) else 99)
    return f"most to gain, {f'{part}%' if part else 'under 1%'} of the work: {cause}"


def lines(totals: Totals) -> list[str]:
    return list(filter(None, [share(totals), best_change(totals)]))


def _percent(compiled: float, eager: float, is_sure: bool) -> str:
    """Round so that 100% means all, and 0% means none."""
    if not compiled or (is_sure and not eager):
        return "100%" if compiled else "0%"
    return f"{min(max(round(100 * compiled / (compiled + eager)), 1), 99)}%"


def of_process() -> dict[str, float]:
    """This process's totals, as numbers that can be added to another's, key by key."""
    numbers = vars(tally.process_totals()).copy()
    causes = {_CAUSE + cause: amount for cause, amount in numbers.pop("causes").items()}
    return numbers | causes


def totals_in(numbers: Mapping[str, Any]) -> Totals:
    """Read a sum of results of ``of_process``, which may have other keys too."""
    fields = {name: numbers.get(name, 0) for name in vars(Totals()) if name != "causes"}
    causes = {
        k.removeprefix(_CAUSE): n for k, n in numbers.items() if k.startswith(_CAUSE) and n > 0
    }
    return Totals(**fields, causes=causes)
