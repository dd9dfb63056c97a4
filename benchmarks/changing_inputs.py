"""Programs whose inputs change from call to call. Each docstring goes into the table.

A step serves a few requests, and no step is repeated. Sizes are drawn from even ranges, so that
all steps are about as much work.
"""

from __future__ import annotations

import functools
import itertools
import math
import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from workloads import Program

_random = random.Random(0)


def _spread(count: int, low: int, high: int) -> list[int]:
    """One number from each of ``count`` equal parts of a range, in random order."""
    width = (high - low) // count
    numbers = [low + part * width + _random.randrange(width) for part in range(count)]
    return _random.sample(numbers, count)


def _serving(
    target: Any, requests: Callable[[], Sequence[Any]], answer: Callable[[Any, Any], Tensor]
) -> Program:
    step = torch.no_grad()(lambda compiled, batch: [answer(compiled, each) for each in batch])
    return Program(target, requests, step)


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.GroupNorm(8, n), nn.SiLU(), nn.Conv2d(n, outputs, 3, padding=1))
            for n in (inputs, outputs)
        )
        self.time, self.skip = nn.Linear(64, outputs), nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        return self.skip(x) + self.second(self.first(x) + self.time(time)[:, None, None])


class _Denoiser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.enter, self.leave = nn.Conv2d(3, 32, 3, padding=1), nn.Conv2d(32, 3, 3, padding=1)
        self.shrink = nn.Conv2d(32, 64, 3, stride=2, padding=1)
        self.down, self.middle, self.up = _Residual(32, 32), _Residual(64, 64), _Residual(96, 32)

    def forward(self, image: Tensor, timestep: int) -> Tensor:
        angles = timestep * 0.75 ** torch.arange(32)
        time = torch.cat([angles.sin(), angles.cos()])
        fine = self.down(self.enter(image), time)
        coarse = functional.interpolate(self.middle(self.shrink(fine), time), scale_factor=2)
        return self.leave(self.up(torch.cat([fine, coarse], 1), time))


def sampler() -> Program:
    """A small U-Net with channels last, at 20 new timesteps"""

    def sample(denoise: Any, timesteps: list[int]) -> Tensor:
        noise = torch.randn(1, 3, 32, 32, generator=torch.Generator().manual_seed(timesteps[0]))
        image = noise.contiguous(memory_format=torch.channels_last)
        for timestep in timesteps:
            image = image - denoise(image, timestep) / len(timesteps)
        return image

    model = _Denoiser().eval().to(memory_format=torch.channels_last)
    return _serving(model, lambda: [sorted(_spread(20, 0, 1000), reverse=True)], sample)


@functools.lru_cache(1024)
def _with_heads(shape: tuple[int, ...], heads: int) -> tuple[int, ...]:
    return *shape[:-1], 3, heads, shape[-1] // (3 * heads)


class _Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(96), nn.Linear(96, 3 * 96))
        self.merge = nn.Linear(96, 96)

    def forward(self, x: Tensor) -> Tensor:
        packed = self.project(x)
        query, key, value = packed.view(_with_heads(packed.shape, 4)).permute(2, 0, 3, 1, 4)
        weights = (query @ key.mT / math.sqrt(query.shape[-1])).softmax(-1)
        return x + self.merge((weights @ value).transpose(1, 2).flatten(2))


def cached_shapes() -> Program:
    """4 attention layers that look shapes up in an `lru_cache`, on 16 lengths from 8 to 72"""
    return _serving(
        nn.Sequential(*(_Attention() for _ in range(4))).eval(),
        lambda: [torch.randn(2, length, 96) for length in _spread(16, 8, 72)],
        lambda model, x: model(x),
    )


class _Experts(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(96, 8)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(96, 192), nn.GELU(), nn.Linear(192, 96)) for _ in range(8)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        scores, chosen = self.router(tokens).topk(2)
        shares, mixed = scores.softmax(-1), tokens.clone()
        for index, expert in enumerate(self.experts):
            token, place = (chosen == index).nonzero(as_tuple=True)
            mixed.index_add_(0, token, shares[token, place].unsqueeze(1) * expert(tokens[token]))
        return mixed


def experts() -> Program:
    """8 experts, of which some get one token or none, on 16 batches of 6 tokens"""
    return _serving(_Experts().eval(), lambda: torch.randn(16, 6, 96).unbind(), lambda f, x: f(x))


def schedules() -> Program:
    """An MLP's forward and backward 16 times, with a new dropout rate, bound and label smoothing"""
    layers = nn.ModuleList(nn.Linear(96, 96) for _ in range(4))
    parameters, clock = list(layers.parameters()), itertools.count()

    def loss(x: Tensor, labels: Tensor, decay: float) -> Tensor:
        for layer in layers:
            x = functional.dropout(layer(x).relu(), 0.2 * decay).clamp(max=4 - decay)
        return functional.cross_entropy(x, labels, label_smoothing=0.1 * decay)

    def new_batch() -> list[tuple[Tensor, Tensor, float]]:
        decays = [0.9999 ** next(clock) for _ in range(16)]
        return [(torch.randn(48, 96), torch.randint(96, (48,)), decay) for decay in decays]

    def step(compiled: Any, batch: Any) -> Sequence[Tensor]:
        return [torch.autograd.grad(compiled(*each), parameters) for each in batch][-1]

    return Program(loss, new_batch, step)


def _pretrained(kind: str, name: str) -> Any:
    import transformers

    return getattr(transformers, kind).from_pretrained(name, dtype=torch.float32).eval()


def sentences() -> Program:
    """Pretrained MiniLM, on 6 padded batches of 1 to 6 sentences of 8 to 44 tokens"""

    def padded(count: int, longest: int) -> dict[str, Tensor]:
        lengths = [longest, *(_random.randrange(4, longest) for _ in range(count - 1))]
        mask = (torch.arange(longest) < torch.tensor(lengths)[:, None]).long()
        return {"input_ids": torch.randint(1000, 9000, mask.shape) * mask, "attention_mask": mask}

    return _serving(
        _pretrained("AutoModel", "sentence-transformers/all-MiniLM-L6-v2"),
        lambda: list(map(padded, range(6, 0, -1), sorted(_spread(6, 8, 44)))),
        lambda model, batch: model(**batch).last_hidden_state,
    )


def beam_search() -> Program:
    """Pretrained flan-t5-small, generating 8 tokens with 3 beams for 2 prompts of 8 to 40 tokens"""
    options = {"num_beams": 3, "min_new_tokens": 8, "max_new_tokens": 8}
    options |= {"return_dict_in_generate": True, "output_scores": True}
    return _serving(
        _pretrained("AutoModelForSeq2SeqLM", "google/flan-t5-small"),
        lambda: [torch.randint(3, 9000, (1, length)) for length in _spread(2, 8, 40)],
        lambda model, prompt: model.generate(prompt, **options).sequences_scores,
    )


def speech() -> Program:
    """Pretrained wav2vec2 base, on 2 clips of 0.75 to 1.25 seconds"""
    return _serving(
        _pretrained("AutoModelForCTC", "facebook/wav2vec2-base-960h"),
        lambda: [torch.randn(1, samples) for samples in _spread(2, 12_000, 20_000)],
        lambda model, clip: model(clip).logits,
    )


def images() -> Program:
    """Pretrained ResNet-50, on 4 images of 160 to 256 pixels a side"""

    def new_batch() -> list[Tensor]:
        sides = zip(_spread(4, 160, 256), _spread(4, 160, 256), strict=True)
        return [torch.randn(1, 3, *side) for side in sides]

    model = _pretrained("AutoModelForImageClassification", "microsoft/resnet-50")
    return _serving(model, new_batch, lambda model, image: model(image).logits)


CHANGING = {
    build.__name__: build
    for build in (
        *(sampler, cached_shapes, experts, schedules),
        *(sentences, beam_search, speech, images),
    )
}
