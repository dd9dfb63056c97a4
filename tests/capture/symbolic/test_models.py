"""Whole models at changing sizes."""

import random

import pytest
import torch
import torch.nn.functional as F
import transformers
from capture.symbolic.resizing import compare
from public import counting
from torch import nn

import firstlight

_SMALL = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_CAUSAL = transformers.AutoModelForCausalLM
_WIDE = {"intermediate_size": 24, "num_key_value_heads": 1}
MODELS = {
    "llama": (_CAUSAL, _WIDE),
    "gpt2": (_CAUSAL, {}),
    "t5": (
        transformers.AutoModelForSeq2SeqLM,
        {"d_ff": 24, "d_kv": 8, "num_decoder_layers": 2, "decoder_start_token_id": 0},
    ),
    "bert": (transformers.AutoModelForMaskedLM, {"intermediate_size": 24}),
}


def language_model(name):
    torch.manual_seed(0)
    kind, options = MODELS[name]
    return kind.from_config(transformers.AutoConfig.for_model(name, **_SMALL, **_TOKENS, **options))


def padded(batch, length, side):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[1:, side] = 0
    return {"input_ids": torch.randint(3, 64, (batch, length)), "attention_mask": mask}


@pytest.mark.parametrize("name", ["bert", "llama"])
def test_training_on_batches_of_any_size(name):
    model, rng = language_model(name).train(), random.Random(0)
    compiled, parameters = firstlight.compile(model), list(model.parameters())
    with counting() as counts:
        for seed in range(24):
            inputs, seen = padded(rng.randint(1, 6), rng.randint(3, 40), -1), []
            for candidate in (compiled, model):
                torch.manual_seed(seed)
                loss = candidate(**inputs, labels=inputs["input_ids"].clone()).loss
                seen.append((loss, torch.autograd.grad(loss, parameters)))
            torch.testing.assert_close(*seen)
    assert counts.captures <= 4 and counts.eager_calls == 0 and counts.replays >= 40


@pytest.mark.parametrize(
    ("name", "batch", "options"),
    [
        ("llama", 1, {}),
        ("llama", 3, {"do_sample": True}),
        ("llama", 2, {"cache_implementation": "static"}),
        ("gpt2", 1, {"num_beams": 3}),
        ("t5", 2, {}),
    ],
)
def test_generation(name, batch, options):
    model = language_model(name).eval()
    compiled = firstlight.compile(model, fullgraph=True)
    options = {"min_new_tokens": 24, "max_new_tokens": 24, "output_logits": True, **options}
    with counting() as counts:
        for length in (5, 9, 3, 17):
            inputs, seen = padded(batch, length, 0), []
            for candidate in (compiled, model):
                torch.manual_seed(length)
                output = candidate.generate(**inputs, **options, return_dict_in_generate=True)
                seen.append((output.sequences, output.logits))
            torch.testing.assert_close(*seen)
    calls = 4 * 24 + 3 * model.config.is_encoder_decoder  # an encoder is first only watched
    assert counts.captures <= 4 and counts.replays == calls - counts.captures


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU())
        self.middle = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(4, 4, 3, 2, 1), nn.GroupNorm(2, 4))
        self.up = nn.Sequential(nn.Upsample(scale_factor=2), nn.ConvTranspose2d(4, 2, 2, 2))

    def forward(self, x):
        fine = self.down(x)
        coarse = F.interpolate(self.up(self.middle(fine)), fine.shape[2:], mode="bilinear")
        both = torch.cat([fine, coarse], 1)
        return both, F.adaptive_avg_pool2d(both, 1).flatten(1)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_images_of_any_height_and_width(layout):
    def make(*size):
        return torch.randn(size[0], 3, *size[1:], dtype=torch.float64).to(memory_format=layout)

    model, sizes = UNet().double(), [(2, 8, 12), (3, 13, 9), (2, 16, 16), (4, 9, 31)]
    compare(model, make, sizes, parameters=list(model.parameters()))


def test_graphs_with_any_numbers_of_nodes_and_edges():
    layer = nn.Linear(8, 4).double()

    def pass_messages(x, edges):
        sources, targets = edges
        messages = layer(torch.cat([x[sources], x.index_select(0, targets)], 1)).relu()
        degree = x.new_ones(len(x)).scatter_add(0, targets, x.new_ones(edges.shape[1]))
        index = targets[:, None].expand_as(messages)
        peak = torch.zeros_like(x).scatter_reduce(0, index, messages.detach(), "amax")
        return torch.zeros_like(x).index_add(0, targets, messages) / degree[:, None] + peak

    def make(nodes, edges):
        x = torch.randn(nodes, 4, dtype=torch.float64, requires_grad=True)
        return x, torch.randint(nodes, (2, edges))

    sizes = [(5, 9), (7, 20), (30, 4), (6, 6)]
    compare(pass_messages, make, sizes, parameters=list(layer.parameters()))
