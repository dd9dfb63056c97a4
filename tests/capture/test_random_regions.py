"""Seeded random programs with tensor ops and steps that cannot be recorded, beside eager."""

import itertools
import os
import random
import re

import pytest
import torch
from interpreter import test_random_programs as programs
from interpreter import world
from interpreter.comparison import define, observe
from interpreter.test_programs import PROGRAMS

import firstlight

BATCHES = int(os.environ.get("RANDOM_BATCHES", "2"))
START = "a, b, out, items, table, thing, t = 1, 2, [], [1], {'a': 1}, Child(1), w.x * ONES"
EXTRA = {
    "N": ["(os.getppid() and $N)", "(print(end='') or $N)", "eval('a')"],
    "S": ["t = t * 2 + 1", "t = (t + $N).sin()", "print(end='')", "os.getppid()"] * 5,
}


@pytest.mark.filterwarnings("ignore::firstlight.FallbackWarning")
@pytest.mark.parametrize("batch", range(BATCHES))
def test_regions_agree_with_eager(batch, monkeypatch):
    monkeypatch.setattr(world, "ONES", torch.ones(2), raising=False)
    for kind, choices in EXTRA.items():
        monkeypatch.setitem(programs.CHOICES, kind, programs.CHOICES[kind] + choices)
    replayed = 0
    for seed in range(20 * batch, 20 * batch + 20):
        rng = random.Random(seed)
        body = f"{START}\n{programs.block(rng, 0, 6)}\nw.t = t + 1\na, b, out, items, table, thing"
        program, replays = define(body), firstlight.stats().replays
        compiled = firstlight.compile(program, backend="aten")
        for disturbance in (None, None, None, *rng.sample(world.DISTURBANCES, 12), None):
            actual, expected = (observe(listed(f), disturbance) for f in (compiled, program))
            assert actual == expected, f"seed {seed}, after `{disturbance}`:\n{body}"
        replayed += firstlight.stats().replays > replays
    assert replayed >= 15


@pytest.mark.filterwarnings("ignore::firstlight.FallbackWarning")
def test_written_programs_break_at_every_other_read(monkeypatch):
    monkeypatch.setattr(world, "ONES", torch.ones(2), raising=False)
    reads, replayed = itertools.cycle(["(os.getppid() and w).", "w."]), 0
    for body in PROGRAMS:
        program = define("w.t = ONES * 2\n" + re.sub(r"\bw\.", lambda _: next(reads), body))
        compiled, replays = firstlight.compile(program, backend="aten"), firstlight.stats().replays
        relevant = [d for d in world.DISTURBANCES if re.match(r"(del )?(\w+.\w*)", d)[2] in body]
        for disturbance in (None, None, None, None, *relevant[:12], None):
            actual, expected = (observe(listed(f), disturbance) for f in (compiled, program))
            assert actual == expected, f"after `{disturbance}`:\n{body}"
        replayed += firstlight.stats().replays > replays
    assert replayed >= 0.9 * len(PROGRAMS)  # A live generator can prevent a replay.


def listed(function):
    def call(w):
        return function(w), vars(w).pop("t", torch.zeros(())).tolist()

    return call
