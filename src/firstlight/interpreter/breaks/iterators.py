"""Goes on with a loop that an earlier region began.

Guards cannot advance its iterator, but for the common kinds they can look ahead. The advance itself
is an effect.
"""

from __future__ import annotations

import gc
import itertools
import operator
from typing import Any

from firstlight.interpreter.machine import Machine
from firstlight.interpreter.native.faults import relay
from firstlight.interpreter.state.values import MISSING

UNKNOWN: Any = object()
_LOOKAHEAD = 32  # steps, after which the region ends
_OF_SEQUENCES = {type(iter(sequence)) for sequence in ([0], (0,), range(1))}
_OF_DICTS: dict[type, tuple[Any, ...]] = {
    type(iter({}.keys())): (dict.keys,),
    type(iter({}.values())): (dict.values,),
    type(iter({}.items())): (dict.keys, dict.values),
}


def advance(vm: Machine, source: Any) -> Any:
    """The next value, MISSING at the end, or UNKNOWN if guards cannot foretell it."""
    value = _foretell(vm, source)
    if value is not UNKNOWN:
        vm.ledger.actions += 1
        relay(next, source, None)
        vm.ledger.repeat(next, source, None)
    return value


def _foretell(vm: Machine, source: Any) -> Any:
    kind, ledger = type(source), vm.ledger
    if kind not in (enumerate, zip, *_OF_SEQUENCES, *_OF_DICTS):
        return UNKNOWN
    if (key := (advance, id(source))) not in vm.memo:
        ledger.note_identity(source)
        try:
            vm.memo[key] = itertools.count(), ledger.read(_parts, source)
        except RuntimeError:
            return UNKNOWN
    steps, parts = vm.memo[key]
    step = next(steps)

    def part(index: int) -> Any:
        return ledger.variable(parts, index, list.__getitem__, index)

    if kind is enumerate:
        value = _foretell(vm, part(0))
        if value is MISSING or value is UNKNOWN:
            return value
        return vm.numbers.apply(operator.add, part(1), step), value
    if kind is zip:
        values = [_foretell(vm, part(i)) for i in range(ledger.location(parts, len, len))]
        if all(value is MISSING for value in values):
            return MISSING
        return UNKNOWN if any(x is MISSING or x is UNKNOWN for x in values) else tuple(values)
    container = part(0)
    ledger.note_identity(container)
    written = (write.args[0] for write in ledger.writes if write.args)
    if step >= _LOOKAHEAD or (container is not None and any(x is container for x in written)):
        return UNKNOWN
    values = [part(1 + step + _LOOKAHEAD * i) for i in range(len(_OF_DICTS.get(kind, "1")))]
    return tuple(values) if len(values) > 1 and values[0] is not MISSING else values[0]


def _parts(source: Any) -> list[Any]:
    """What an iterator draws on. For a container's, that and its next elements, padded."""
    kind = type(source)
    container: Any
    if kind is enumerate or kind is zip:
        return list(source.__reduce__()[1])
    if kind in _OF_SEQUENCES:
        _, (sequence,), *position = source.__reduce__()
        start = (position and position[0]) or 0
        if type(sequence) not in (list, tuple, range):
            raise RuntimeError("a subclass may index in its own way")
        # Only a list can change, and a guard on any other would hold all its elements.
        container = sequence if type(sequence) is list else None
        columns = [sequence[start : start + _LOOKAHEAD]]
    else:
        container = next((x for x in gc.get_referents(source) if isinstance(x, dict)), {})
        source.__reduce__()  # raises if the dict has changed its size
        start = dict.__len__(container) - operator.length_hint(source)
        columns = [
            list(itertools.islice(view(container), start, start + _LOOKAHEAD))
            for view in _OF_DICTS[kind]
        ]
    parts = [container]
    for column in columns:
        parts += column
        parts += [MISSING] * (_LOOKAHEAD - len(column))
    return parts
