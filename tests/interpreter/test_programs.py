"""Each program of programs.txt is recorded, replays, and follows every change to the world."""

from pathlib import Path

import pytest
from interpreter.comparison import compare

PROGRAMS = Path(__file__).with_name("programs.txt").read_text().strip().split("\n\n")[1:]


@pytest.mark.parametrize("body", PROGRAMS, ids=lambda body: body.splitlines()[0][:50])
@pytest.mark.parametrize("numbers_vary", [False, True])
def test_program_replays_and_is_never_stale(body, numbers_vary):
    refusals, replays, _ = compare(body, numbers_vary=numbers_vary)
    assert not refusals, refusals[0]
    assert replays == 1
