"""Real models from the Hugging Face hub replay whole, and agree with eager."""

import functools

import huggingface_hub
import pytest
import torch
import transformers
from public import counting

import firstlight


def tokens():
    mask = torch.ones(2, 24, dtype=torch.long)
    mask[1, torch.randint(8, 20, ()) :] = 0
    return {"input_ids": torch.randint(1000, 20000, (2, 24)), "attention_mask": mask}


def image():
    return {"pixel_values": torch.randn(1, 3, 224, 224)}


def downloaded(name):
    try:
        return huggingface_hub.snapshot_download(
            name, allow_patterns=["config.json", "model.safetensors"]
        )
    except huggingface_hub.errors.LocalEntryNotFoundError:
        pytest.skip("the Hugging Face hub cannot be reached")


@pytest.mark.parametrize(
    ("name", "kind", "inputs"),
    [
        ("google-bert/bert-base-uncased", "AutoModel", tokens),
        ("distilbert/distilgpt2", "AutoModelForCausalLM", tokens),
        ("microsoft/resnet-50", "AutoModelForImageClassification", image),
        ("google/vit-base-patch16-224", "AutoModelForImageClassification", image),
    ],
)
@torch.no_grad()
def test_it_replays_as_one_graph(name, kind, inputs):
    model = getattr(transformers, kind).from_pretrained(downloaded(name)).eval()
    compiled = firstlight.compile(model, fullgraph=True)
    model(**inputs())  # the library fills its caches in a first call
    compiled(**inputs())
    batch = inputs()
    with counting() as counts:
        actual = compiled(**batch)[0]
    assert (counts.replays, counts.captures) == (1, 0)
    assert firstlight.explain(compiled).graphs[0].kernels > 0

    expected = model(**batch)[0]
    if not torch.allclose(actual, expected, rtol=1.3e-6, atol=1e-5):
        wide = {k: v.double() if v.is_floating_point() else v for k, v in batch.items()}
        distance = functools.partial(torch.dist, model.double()(**wide)[0], p=torch.inf)
        assert distance(actual) <= 2 * distance(expected)
