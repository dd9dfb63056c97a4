"""What another thread changes during a capture, or between a replay's guards and its effects."""

import collections
import functools
import threading
import types

import pytest
from interpreter.comparison import EverythingVaries
from interpreter.harness import Compiled, another_thread  # noqa: F401

from firstlight.diagnostics import Reason
from firstlight.interpreter.machine import Host


def define(body, **names):
    names |= {"collections": collections, "types": types}
    exec("def program(s):\n " + body.replace("\n", "\n "), names)
    return names["program"]


def marker():
    """Marks the point in a program at which ``at_the_marker`` runs its action."""


def at_the_marker(monkeypatch, action):
    def model(vm, function, args, kwargs):
        thread = threading.Thread(target=action)
        thread.start()
        thread.join()

    overrides = {marker.__code__: model}
    monkeypatch.setattr(Host, "override_of", lambda host, code: overrides.get(code))


STORES = [
    ("s.new = []\nmeanwhile()", "s.new.append(1)"),
    ("s.new = []\nmeanwhile()\ns.new.append(2)", "s.new.append(1)"),
    ("s.new = {'n': 0}\ns.new['n'] += 1\nmeanwhile()", "s.new['n'] += 1"),
    ("s.table.setdefault('a', []).append(2)\nmeanwhile()", "s.table['a'].append(1)"),
    ("s.log.append((1, set()))\nmeanwhile()", "s.log[-1][1].add(1)"),
    ("s.log.extend([collections.deque()])\nmeanwhile()", "s.log[-1].append(1)"),
    ("s.new = types.SimpleNamespace(n=0)\ns.new.m = 1\nmeanwhile()", "s.new.n += 1"),
    ("s.new = {}\ns.new['a'] = [0] * 100\nmeanwhile()", "s.new['a'].pop()"),
]


@pytest.mark.parametrize(("body", "statement"), STORES)
def test_change_to_a_stored_container_is_not_recorded_as_the_calls(body, statement, monkeypatch):
    state = types.SimpleNamespace(table={}, log=[])
    at_the_marker(monkeypatch, lambda: define(statement)(state))
    compiled = Compiled(define(body, meanwhile=marker))
    compiled(state)
    (refusal,) = compiled.refusals
    assert refusal.reason is Reason.ESCAPING_OBJECT
    assert "another thread" in refusal.detail


@pytest.mark.parametrize(
    ("body", "statement"), [*STORES, ("s.k = 1\nmeanwhile()\nreturn s.k", "s.k = 5")]
)
def test_change_by_a_cached_function_is_not_recorded_as_the_calls(body, statement):
    state = types.SimpleNamespace(table={}, log=[])
    compiled = Compiled(define(body, meanwhile=functools.cache(lambda: define(statement)(state))))
    compiled(state)
    (refusal,) = compiled.refusals
    assert refusal.detail == "a function under lru_cache changes what the call has stored"


@pytest.mark.parametrize("body", [body for body, _ in STORES])
def test_the_calls_own_changes_to_a_stored_container_replay(body):
    compiled = Compiled(define(body, meanwhile=lambda: None))
    for _ in range(2):
        compiled(types.SimpleNamespace(table={}, log=[]))
    assert (compiled.refusals, compiled.replays) == ([], 1)


@pytest.mark.parametrize(
    ("body", "statement", "stale"),
    [
        ("s.n += 1", "s.n += 1", "counters"),
        # The call only reads it, so it counts as first.
        ("s.n += 1\nreturn s.m + 1", "s.m += 1", None),
        ("s.n += s.m\ns.m = 0", "s.m += 1", "overwritten"),
        ("s.text += '.'", "s.text += '.'", "overwritten"),
        ("batch, s.log = s.log, []\nreturn len(batch)", "s.log.append(1)", "overwritten"),
        ("return s.log.pop()", "s.log[0] = None", "overwritten"),
        ("s.log.append(1)", "s.log.append(1)", None),
    ],
)
def test_guards_tell_which_reads_have_gone_stale(body, statement, stale):
    def new_state():
        return types.SimpleNamespace(n=1, m=2, text="ab", log=[3])

    compiled, state = Compiled(define(body), EverythingVaries()), new_state()
    compiled(new_state())
    ((guards, _, _),) = compiled.entries
    found = guards.check(compiled.function, (state,), {})

    def stale_reads():
        names = ("counters", "overwritten")
        return [name for name in names if not guards.still_hold(getattr(guards, name), found)]

    assert stale_reads() == []
    define(statement)(state)
    assert stale_reads() == ([stale] if stale else [])
