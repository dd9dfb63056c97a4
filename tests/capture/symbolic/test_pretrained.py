"""Real models from the Hugging Face hub generate eager's tokens."""

import huggingface_hub
import pytest
import torch
import transformers
from public import counting

import firstlight

PROMPTS = (
    "translate English to German: Good morning",
    "summarize: The first light of the day came",
)


def text(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return [tokenizer(prompt, return_tensors="pt") for prompt in PROMPTS]


def sound(folder):
    generator = torch.Generator().manual_seed(0)
    return [{"input_features": torch.randn(1, 80, 3000, generator=generator)} for _ in PROMPTS]


@pytest.mark.parametrize(
    ("name", "kind", "inputs"),
    [
        ("distilbert/distilgpt2", "AutoModelForCausalLM", text),
        ("google-t5/t5-small", "AutoModelForSeq2SeqLM", text),
        ("openai/whisper-tiny", "AutoModelForSpeechSeq2Seq", sound),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_generation(name, kind, inputs):
    try:
        folder = huggingface_hub.snapshot_download(
            name, allow_patterns=["*.json", "*.txt", "*.model", "model.safetensors"]
        )
    except huggingface_hub.errors.LocalEntryNotFoundError:
        pytest.skip("the Hugging Face hub cannot be reached")
    model = getattr(transformers, kind).from_pretrained(folder).eval()
    compiled = firstlight.compile(model, fullgraph=True)
    options = {"min_new_tokens": 12, "max_new_tokens": 12, "do_sample": False}
    with counting() as counts:
        for prompt in inputs(folder):
            expected = model.generate(**prompt, **options)
            assert torch.equal(compiled.generate(**prompt, **options), expected)
    assert counts.captures <= 6 and counts.replays >= 18
