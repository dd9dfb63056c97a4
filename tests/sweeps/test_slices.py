"""Quick seeded slices of the long sweeps."""

import random
from collections import Counter

import pytest
import torch
from sweeps import fuzz, numbers, samples, zoo

pytestmark = pytest.mark.filterwarnings("ignore")
ARCHITECTURES = ("GRU", "Transformer", "Normalizations", "gpt2", "t5", "llama", "vit")
MADE_OF_OTHERS = ("einsum", "linalg.pinv", "pinverse", "unsafe_split", "nn.Bilinear", "nn.GRU")


def test_random_programs_with_gradients():
    tally = sum(map(fuzz.check, range(100, 180)), Counter())
    assert tally["replayed"] >= 100 and tally["backwards"] >= 60


def test_samples_with_a_number_that_varies():
    from torch.testing._internal.common_methods_invocations import op_db

    found = []
    for info in random.Random(0).sample(op_db, 120):
        if not any(name in info.name for name in numbers.UNBOUNDED):
            found += [numbers.check(info, *case) for case in numbers.cases(info, torch.float32, 1)]
    assert sum(found) >= 0.9 * len(found) >= 9


def verdicts_of(names, setting):
    known, setting = samples.entries(), samples.SETTINGS[setting]
    found = {name: samples.worst(samples.verdicts(name, known[name], setting, 2)) for name in names}
    found = {name: verdict for name, verdict in found.items() if verdict}
    assert not {name: verdict for name, verdict in found.items() if verdict.startswith("WRONG")}
    return found


@pytest.mark.parametrize("setting", samples.PLAIN)
def test_samples_of_ops_and_modules(setting):
    rng = random.Random(str(samples.PLAIN[setting].dtype))
    names = rng.sample(sorted(samples.entries()), 60 if setting in ("float32", "errors") else 20)
    found = verdicts_of(names, setting)
    assert sum(":" not in verdict for verdict in found.values()) >= 0.8 * len(found) > 0


@pytest.mark.parametrize("setting", samples.MODES)
def test_samples_in_other_modes(setting):
    names = random.Random(setting).sample(sorted(samples.entries()), 25)
    found = verdicts_of([*names, *MADE_OF_OTHERS], setting)
    # No graph holds a lazy conjugate, and most complex backwards make one.
    expected = [v for v in found.values() if ":" not in v or "lazily conjugated" in v]
    assert len(expected) >= 0.8 * len(found) > 0
    if setting not in ("complex", "conjugate"):
        assert sum(":" not in verdict for verdict in found.values()) >= 0.8 * len(found)
    assert "replayed" in found.values() or setting == "conjugate"


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_replays_whole(name, is_training):
    row = zoo.measure(name, is_training)
    assert (row.regions, row.eager_because) == (1, None)
