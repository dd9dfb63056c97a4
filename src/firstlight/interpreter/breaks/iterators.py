"""Continues a loop that an earlier region began.

Guards must not advance the loop's iterator, but for common types they can look ahead. The advance
itself is an effect.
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
_LOOKAHEAD = 32  # The region ends after this many iterations.
SEQUENCE_ITERATORS = {type(iter(sequence)) for sequence in ([0], (0,), range(1))}
_DICT_COLUMNS: dict[type, tuple[Any, ...]] = {
    type(iter({}.keys())): (dict.keys,),
    type(iter({}.values())): (dict.values,),
    type(iter({}.items())): (dict.keys, dict.values),
}


def advance_old(vm: Machine, source: Any) -> Any:
    """The next value, MISSING at the end, or UNKNOWN if guards cannot predict it."""
    value = _peek(vm, source)
    if value is not UNKNOWN:
        vm.ledger.actions += 1
        relay(next, source, None)
        vm.ledger.repeat(next, source, None)
    return value


def _peek(vm: Machine, source: Any) -> Any:
    kind, ledger = type(source), vm.ledger
    if kind not in (enumerate, zip, *SEQUENCE_ITERATORS, *_DICT_COLUMNS):
        return UNKNOWN
    if (key := (_peek, id(source))) not in vm.memo:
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
        value = _peek(vm, part(0))
        if value is MISSING or value is UNKNOWN:
            return value
        return vm.numbers.apply(operator.add, part(1), step), value
    if kind is zip:
        values = [_peek(vm, part(i)) for i in range(ledger.location(parts, len, len))]
        if all(value is MISSING for value in values):
            return MISSING
        return UNKNOWN if any(x is MISSING or x is UNKNOWN for x in values) else tuple(values)
    container = part(0)
    ledger.note_identity(container)
    written = (write.args[0] for write in ledger.writes if write.args)
    if step >= _LOOKAHEAD or (container is not None and any(x is container for x in written)):
        return UNKNOWN
    columns = len(_DICT_COLUMNS[kind]) if kind in _DICT_COLUMNS else 1
    values = [part(1 + step + _LOOKAHEAD * i) for i in range(columns)]
    return tuple(values) if columns > 1 and values[0] is not MISSING else values[0]


def _parts(source: Any) -> list[Any]:
    """The arguments of enumerate or zip, or else the container and its next elements, padded."""
    kind = type(source)
    container: Any
    if kind is enumerate or kind is zip:
        return list(source.__reduce__()[1])
    if kind in SEQUENCE_ITERATORS:
        _, (sequence,), *position = source.__reduce__()
        start = (position and position[0]) or 0
        if type(sequence) not in (list, tuple, range):
            raise RuntimeError("a subclass may index in its own way")
        # Only a list can change, and a guard on a tuple or range would compare all of it.
        container = sequence if type(sequence) is list else None
        columns = [sequence[start : start + _LOOKAHEAD]]
    else:
        container = next((x for x in gc.get_referents(source) if isinstance(x, dict)), {})
        source.__reduce__()  # This raises if the dict has changed size.
        start = dict.__len__(container) - operator.length_hint(source)
        columns = [
            list(itertools.islice(view(container), start, start + _LOOKAHEAD))
            for view in _DICT_COLUMNS[kind]
        ]
    parts = [container]
    for column in columns:
        parts += column
        parts += [MISSING] * (_LOOKAHEAD - len(column))
    return parts
