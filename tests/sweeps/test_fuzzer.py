"""A quick seeded slice of each kind of random program that disturbs a call."""

from collections import Counter

import pytest
from sweeps import fuzz


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [kind for kind in fuzz.KINDS if kind != "plain"])
def test_random_programs(kind):
    tally = sum((fuzz.check(seed, kind) for seed in range(12)), Counter())
    assert tally["replayed"] >= 20 and tally["backwards"] >= 12
    assert kind != "signals" or tally["struck"] >= 30
