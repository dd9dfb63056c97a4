"""Real models from the Hugging Face hub settle on requests that all differ."""

import huggingface_hub
import pytest
import torch
import transformers
from public import counting, running_kernels

import firstlight

SIZES = [(1, 7), (1, 12), (3, 9), (2, 15), (1, 5), (4, 11), (1, 8)]  # of a batch, and of an item


def prompts(model, batch, length):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[1:, :2] = 0
    tokens = torch.randint(1000, 20000, mask.shape)
    options = {"min_new_tokens": 3, "max_new_tokens": 3, "pad_token_id": 0, "do_sample": True}
    return model.generate(tokens, attention_mask=mask, temperature=length / 10, **options)


def sounds(model, batch, length):
    return model(torch.randn(batch, 500 * length)).logits.softmax(-1)


def images(model, batch, length):
    return model(torch.randn(batch, 3, 8 * length, 200 - 8 * length)).logits.softmax(-1)


@pytest.mark.parametrize(
    ("name", "kind", "cut", "ask"),
    [
        ("distilbert/distilgpt2", "CausalLM", {"n_layer": 1}, prompts),
        ("google-t5/t5-small", "Seq2SeqLM", {"num_layers": 1, "num_decoder_layers": 1}, prompts),
        ("facebook/wav2vec2-base-960h", "CTC", {"num_hidden_layers": 1}, sounds),
        ("microsoft/resnet-50", "ImageClassification", {"depths": [1, 1, 1, 1]}, images),
    ],
)
@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
def test_it_takes_at_most_eight_captures(name, kind, cut, ask):
    try:
        folder = huggingface_hub.snapshot_download(
            name, allow_patterns=["config.json", "model.safetensors"]
        )
    except huggingface_hub.errors.LocalEntryNotFoundError:
        pytest.skip("the Hugging Face hub cannot be reached")
    model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(folder, **cut).eval()
    compiled = firstlight.compile(model)

    def answer(model, size):
        torch.manual_seed(size[1])
        return ask(model, *size)

    with counting() as first:
        for size in SIZES[:-2]:
            answer(compiled, size)
    with counting() as later, running_kernels(2):
        for size in SIZES[-2:]:
            torch.testing.assert_close(answer(compiled, size), answer(model, size))
    assert first.captures <= 8 and later.captures == first.eager_calls == later.eager_calls == 0
