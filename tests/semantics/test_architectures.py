"""A slice of architectures.py."""

import pytest
from semantics.architectures import build, compare

NAMES = ("GRU", "MultiheadAttention", "Transformer", "Normalizations", "gpt2", "t5", "llama", "vit")


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_architecture_replays_like_eager(name, is_training):
    reasons, replays = compare(*build(name), is_training)
    assert reasons == []
    assert replays > 0
