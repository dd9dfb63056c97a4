"""A seeded slice of the sweep over PyTorch's OpInfo samples."""

import random
import runpy
import warnings
from pathlib import Path

sweep = runpy.run_path(str(Path(__file__).with_name("op_sweep.py")))


def test_gradients_of_a_slice_of_the_ops():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        ops = random.Random(0).sample(sweep["entries"](), 60)
        verdicts = {sweep["label"](op): sweep["check"](op, samples=2) for op in ops}
    assert not {name: verdict for name, verdict in verdicts.items() if verdict.startswith("WRONG")}
    # The others seed the generator or define a class in each call, or need lazy conjugation.
    assert list(verdicts.values()).count("replayed") >= 53
