"""The architectures whose libraries CI leaves out."""

import pytest
from sweeps import zoo


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("name", ["peft LoRA on llama", "e3nn forces"])
def test_it_replays_whole_with_eagers_gradients(name, is_training):
    row = zoo.measure(name, is_training)
    assert (row.regions, row.eager_because) == (1, None)
