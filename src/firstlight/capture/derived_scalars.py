"""Finds the scalar arguments of ops that torch's C++ derives from a call's varying numbers.

Dry calls with other numbers show which they are. In general a replay makes the dry call again, to
get their values and to check that all else is the same. It needs none for a function that is known
not to branch on its numbers, if each scalar is a simple formula of one of them.
"""

from __future__ import annotations

import array
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from firstlight import _torch
from firstlight.capture import formulas
from firstlight.capture.formulas import Formula
from firstlight.diagnostics import CheckFailedError
from firstlight.eager.dry_call import DryCall, Trace
from firstlight.trees import same_value

_REMEMBERED_CALLS = 256

# Above the dispatcher, these functions and their derivatives compare a number with these alone.
_BRANCH_POINTS: dict[str, tuple[int, ...]] = {
    name: points
    for points, names in {
        (): """clamp clip clamp_min clamp_max hardtanh leaky_relu threshold elu softplus hardshrink
            softshrink logit where masked_fill index_fill fill scatter nan_to_num constant_pad_nd
            mul div truediv lt le gt ge eq ne fmod remainder mod lerp addcmul addcdiv linspace
            layer_norm group_norm rms_norm smooth_l1_loss huber_loss margin_ranking_loss
            cosine_embedding_loss hinge_embedding_loss uniform normal exponential bernoulli""",
        (0,): "pow pad batch_norm instance_norm cosine_similarity",
        (1,): "add sub rsub",
        (0, 1): """dropout feature_dropout alpha_dropout feature_alpha_dropout native_dropout
            lstm gru rnn_tanh rnn_relu scaled_dot_product_attention cross_entropy_loss
            addmm baddbmm""",
    }.items()
    for name in names.split()
}


class Probe(NamedTuple):
    """A dry call in which one number was different, and only scalars changed."""

    number: Any
    trace: Trace


def name_of(function: Any) -> str:
    """Return "mul" for each of ``mul``, ``mul_``, ``__mul__``, ``__imul__`` and ``__rmul__``."""
    name = function.__name__.partition(".")[0]  # An overload has its own name after a dot.
    return name.removeprefix("__i").removeprefix("__r").strip("_")


def branch_points(call: DryCall, trace: Trace) -> tuple[int, ...] | None:
    """Return the values at which torch may branch on the call's numbers, or None if unknown."""
    function, (forward, *nodes) = call.function, trace.parts
    if len(forward) == 1 and not nodes:
        packet = forward[0][0].overloadpacket
        is_bound = packet.__name__ == function.__name__.partition(".")[0]
        overloads = [getattr(packet, name) for name in packet.overloads()]
        if is_bound and not any(map(_torch.is_composite, overloads)):
            return ()  # The arguments go straight to the dispatcher.
    is_operator = isinstance(function, (_torch.OpOverload, _torch.OpOverloadPacket))
    return None if is_operator else _BRANCH_POINTS.get(name_of(function))  # Names may clash.


def probe(call: DryCall, trace: Trace, place: int) -> Probe | None:
    """Return None if the number seems to decide more than scalars, such as a size or a branch."""
    number = call.values[place]
    # Rounding hides extreme numbers: `1 - p` is constant near 0, and `n - 1` equals a huge `n`.
    moderate = min(max(abs(number), 0.01), 100) * (-1 if number < 0 else 1)
    whole = int(moderate)
    others = (whole + 1, whole - 1) if type(number) is int else (moderate * 0.71, moderate * 1.37)
    for other in (x for x in others if not math.isclose(x, number)):
        found = call.trace({place: other})
        if found is not None and found.outline == trace.outline:
            return Probe(other, found)
    return None


def changed_scalars(trace: Trace, probes: Mapping[int, Probe]) -> dict[int, list[int]]:
    """Map the index of each scalar that a probe has changed to the places of those numbers."""
    changed: dict[int, list[int]] = {}
    for place, (_, other) in probes.items():
        for index, pair in enumerate(zip(trace.scalars, other.scalars, strict=True)):
            if not same_value(*pair):
                changed.setdefault(index, []).append(place)
    return changed


def explain(
    call: DryCall, trace: Trace, probes: Mapping[int, Probe], sizes: Sequence[int]
) -> dict[int, tuple[Formula, int]] | None:
    """Give each scalar that changes a formula and the place of its number, or return None."""
    found = {}
    for index, (place, *others) in changed_scalars(trace, probes).items():
        runs = (call.values[place], trace), probes[place]
        formula = formulas.find([(number, run.scalars[index]) for number, run in runs], sizes)
        if others or formula is None:
            return None
        found[index] = formula, place
    return found


def fits(scalar: float, limit: float) -> bool:
    """Whether the op's dtypes hold the scalar, and the float64 that carries it does so exactly."""
    return abs(scalar) <= (limit if type(scalar) is float else min(limit, 2**53))


class Derivation:
    """The function of a ``derive`` node. It takes the numbers, and returns the derived scalars."""

    def __init__(
        self, call: DryCall, trace: Trace, probes: Mapping[int, Probe], limit: float
    ) -> None:
        self.indices = sorted(changed_scalars(trace, probes))
        self._call, self._trace, self._places, self._limit = call, trace, list(probes), limit
        self._derive = functools.lru_cache(_REMEMBERED_CALLS)(self._run)

    def __call__(self, *numbers: float) -> list[float]:
        scalars = self._derive(array.array("d", numbers).tobytes())  # Bytes tell 0.0 from -0.0.
        if scalars is None:
            raise CheckFailedError("a number takes another path through a torch function")
        return scalars

    def _run(self, packed: bytes) -> list[float] | None:
        values, known = self._call.values, self._trace
        pairs = zip(self._places, array.array("d", packed), strict=True)
        found = self._call.trace({place: type(values[place])(x) for place, x in pairs})
        if found is None or found.outline != known.outline:
            return None
        derived = [found.scalars[index] for index in self.indices]
        for index in self.indices:
            found.scalars[index] = known.scalars[index]
        fit = all(fits(scalar, self._limit) for scalar in derived)
        return derived if fit and same_value(found.scalars, known.scalars) else None
