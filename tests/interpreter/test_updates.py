"""What another thread adds to a number between a replay's guards and its effects is kept."""

import collections
import types

import pytest
from interpreter.comparison import EverythingVaries
from interpreter.harness import Compiled, picture

TOTAL = 0


class Slotted:
    __slots__ = ("n",)


class Checked:
    calls = 0

    def __setattr__(self, name, value):
        super().__setattr__(name, value)


def new_state():
    global TOTAL
    TOTAL = Checked.calls = count = 0

    def bump():
        nonlocal count
        count += 3

    slotted = Slotted()
    slotted.n = 1
    return types.SimpleNamespace(
        n=0,
        x=0.5,
        log=[],
        table={"a": 1},
        items=[0, 0.25],
        counts=collections.Counter(),
        groups=collections.defaultdict(float),
        slotted=slotted,
        checked=Checked(),
        bump=bump,
    )


def define(body):
    made = {}
    exec("def program(s):\n global TOTAL\n " + body.replace("\n", "\n "), globals(), made)
    return made["program"]


def overlapping(body, history):
    """The state after three calls that all pass their guards before any applies its effects."""
    compiled = Compiled(define(body), history)
    compiled(new_state())
    ((guards, effects, numbers),) = compiled.entries
    state = new_state()
    for found in [guards.check(compiled.function, (state,), {}) for _ in range(3)]:
        effects(found, numbers(found))
    return picture((state, TOTAL, Checked.calls))


def in_turn(body):
    program, state = define(body), new_state()
    for _ in range(3):
        program(state)
    return picture((state, TOTAL, Checked.calls))


@pytest.mark.parametrize("numbers_vary", [False, True])
@pytest.mark.parametrize(
    "body",
    [
        "s.n += 1",
        "s.n = s.n + 2",
        "s.n = 5 - s.n",
        "s.n = (s.n + 3) % 4",
        "s.x *= 1.5",
        "s.x = 0.25 * 3 + 0.75 * s.x",
        "for _ in range(2000):\n s.n += 1",
        "s.n += 2\ns.x -= 1\ns.n -= 1",
        "TOTAL += 1.5",
        "s.bump()",
        "s.table['a'] += 1",
        "s.table['b'] = s.table.get('b', 0) + 1",
        "s.table.setdefault('b', 10)\ns.table['b'] += 1",
        "s.table[1, 2] = s.table.get((1, 2), 0.5) * 3",
        "s.items[0] += 1\ns.items[1] /= 2",
        "s.counts['a'] += 1",
        "s.groups['a'] += 0.5",
        "s.slotted.n += 1",
        "s.checked.calls += 1",
        "Checked.calls += 1",
        "s.fresh = getattr(s, 'fresh', 0) + 1",
        # These only look like updates.
        "s.n = 0\ns.n += 1",
        "one = s.n + 1 - s.n\nif s.n >= 0:\n s.n = 1",
        "if 'b' not in s.table:\n s.table['b'] = s.n + 2",
    ],
)
def test_overlapping_replays_end_as_calls_in_turn_do(body, numbers_vary):
    assert overlapping(body, EverythingVaries() if numbers_vary else None) == in_turn(body)


def test_update_of_an_unset_slot():
    def program(obj):
        obj.n = getattr(obj, "n", 4) + 1
        return obj.n

    compiled = Compiled(program)
    assert (compiled(Slotted()), compiled(Slotted()), compiled.replays) == (5, 5, 1)


def test_what_a_call_keeps_of_a_counter_is_as_fresh_as_the_counter():
    body = "before = s.n\ns.n += 1\ns.x += s.n\ns.log.append((before, s.n, f'call {s.n}'))"
    assert overlapping(body, EverythingVaries()) == in_turn(body)
