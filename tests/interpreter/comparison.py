"""Runs a program on a series of changed worlds, captured or replayed, and compares with CPython."""

import textwrap

from interpreter import world
from interpreter.harness import Compiled, picture

_DISTURBANCES = {line: compile(line, "<disturbance>", "exec") for line in world.DISTURBANCES}
_TEMPLATE = """
def program(w):
    global GAIN
    try:
{}
    except Exception as error:
        return type(error), str(error)
"""


def define(body):
    """Define a function of a World. If its last line is an expression, it returns that value."""
    *lines, last = textwrap.dedent(body).strip().splitlines()
    try:
        compile(last, "", "eval")
        last = last if last.startswith(" ") else f"return {last}"
    except SyntaxError:
        pass
    made = {}
    exec(_TEMPLATE.format(textwrap.indent("\n".join([*lines, last]), " " * 8)), vars(world), made)
    return made["program"]


def observe(function, disturbance):
    w = world.World()
    if disturbance is not None:
        exec(_DISTURBANCES[disturbance], vars(world), {"w": w})
    return picture((function(w), w.state()))


class EverythingVaries(dict):
    """A history in which each number has changed before."""

    def setdefault(self, path, value):
        return None


def compare(body, disturbances=world.DISTURBANCES, numbers_vary=False):
    """Returns the refusals and replays on the undisturbed world, and the replays in all."""
    program = define(body)
    compiled = Compiled(program, EverythingVaries() if numbers_vary else None)
    for disturbance in (None, None, *disturbances):
        actual, expected = observe(compiled, disturbance), observe(program, disturbance)
        assert actual == expected, (
            f"after `{disturbance}`:\n{body}\n{_difference(actual, expected)}"
        )
        if disturbance is None:
            refusals = list(compiled.refusals)
            replays = compiled.replays
        del compiled.entries[1:]
    assert not [r for r in compiled.refusals if r.reason.name == "COMPILER_FAULT"], body
    return refusals, replays, compiled.replays


def _difference(actual, expected):
    if type(actual) is type(expected) is tuple and len(actual) == len(expected):
        return next(_difference(a, e) for a, e in zip(actual, expected, strict=True) if a != e)
    return f"{actual} is not {expected}"
