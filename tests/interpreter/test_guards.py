"""What checking the guards costs, and what a failed guard says."""

import sys

from interpreter.harness import Compiled
from interpreter.world import Child


def guards_of(function, *args):
    compiled = Compiled(function)
    compiled(*args)
    return compiled.entries[0][0]


def total(objects):
    return sum([obj.scaled() for obj in objects])


def test_python_calls_of_a_check_do_not_grow_with_the_guards():
    def calls(count):
        objects, events = [Child(n) for n in range(count)], []
        guards = guards_of(total, objects)
        assert len(guards) > 3 * count
        sys.setprofile(lambda frame, event, arg: events.append(event))
        try:
            found = guards.check(total, (objects,), {})
        finally:
            sys.setprofile(None)
        assert found is not None
        return events.count("call")

    assert calls(500) == calls(5)


def test_failure_is_named_as_python():
    objects = [Child(1), Child(2)]
    guards = guards_of(total, objects)
    objects[1].value = 2.5
    assert guards.first_failure(total, (objects,), {}) == "tuple(args[0])[1].value is 2.5, was 2"


def test_append_guards_nothing_of_what_the_list_holds():
    log = []
    compiled = Compiled(lambda: log.append(1))
    for _ in range(5):
        compiled()
    assert (log, compiled.replays) == ([1] * 5, 4)
