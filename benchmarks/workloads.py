"""The programs that are measured. The first line of each docstring goes into the table."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


@dataclass
class Program:
    """``step(compiled target, batch)`` is what is timed. It returns the tensors to check."""

    target: Any
    new_batch: Callable[[], Any]
    step: Callable[[Any, Any], Sequence[Tensor]]


def _function(target: Callable[..., Tensor], *shapes: tuple[int, ...]) -> Program:
    return Program(target, lambda: [torch.randn(s) for s in shapes], lambda f, args: [f(*args)])


def _inference(model: nn.Module, new_batch: Callable[[], dict[str, Any]]) -> Program:
    return Program(model.eval(), new_batch, torch.no_grad()(lambda f, batch: [f(**batch)[0]]))


def _training(model: nn.Module, new_batch: Callable[[], Any], loss: Callable[..., Any]) -> Program:
    parameters = list(model.parameters())

    def step(compiled: Any, batch: Any) -> Sequence[Tensor]:
        value = loss(compiled, batch)
        return [value.detach(), *torch.autograd.grad(value, parameters)]

    return Program(model.train(), new_batch, step)


def small_products() -> Program:
    """100 chained `addmm` on 20x20 matrices"""

    def chain(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
        for _ in range(100):
            total = total.addmm(left, right)
        return total

    return _function(chain, *[(20, 20)] * 3)


def diamonds() -> Program:
    """100 rounds of `cos(a) + sin(a)`"""

    def rounds(a: Tensor) -> Tensor:
        for _ in range(100):
            a = a.cos() + a.sin()
        return a

    return _function(rounds, (13,))


def harmonics() -> Program:
    """e3nn's spherical harmonics to degree 8, 4,096 points"""
    from e3nn.o3._spherical_harmonics import _spherical_harmonics as polynomials

    def on_sphere() -> Tensor:
        points = torch.randn(4096, 3)
        return points / points.norm(dim=1, keepdim=True)

    return Program(lambda p: polynomials(8, *p.unbind(1)), on_sphere, lambda f, p: [f(p)])


def bert() -> Program:
    """BERT base, inference, 128 tokens"""
    import transformers

    model = transformers.BertModel(transformers.BertConfig())
    return _inference(
        model, lambda: {"input_ids": torch.randint(model.config.vocab_size, (1, 128))}
    )


def resnet() -> Program:
    """ResNet-50, inference, one 224x224 image"""
    import transformers

    model = transformers.ResNetModel(transformers.ResNetConfig())
    return _inference(model, lambda: {"pixel_values": torch.randn(1, 3, 224, 224)})


def mlp_training() -> Program:
    """MLP of 8 layers, width 64, forward and backward"""
    layers = [f() for _ in range(8) for f in (lambda: nn.Linear(64, 64), nn.GELU)]
    model = nn.Sequential(*layers, nn.LayerNorm(64))
    return _training(
        model, lambda: torch.randn(2, 32, 64).unbind(), lambda f, b: (f(b[0]) - b[1]).pow(2).mean()
    )


def gpt2_training() -> Program:
    """GPT-2 of 12 layers, width 256, 4x128 tokens, forward and backward"""
    import transformers

    # No dropout: Inductor's random numbers differ from eager's, so results would not compare.
    sizes = {"n_embd": 256, "n_head": 4, "vocab_size": 4096, "bos_token_id": 0, "eos_token_id": 0}
    no_dropout = {f"{kind}_pdrop": 0.0 for kind in ("resid", "embd", "attn")}
    config = transformers.GPT2Config(**sizes, **no_dropout, use_cache=False)
    return _training(
        transformers.GPT2LMHeadModel(config),
        lambda: torch.randint(config.vocab_size, (4, 128)),
        lambda f, tokens: f(input_ids=tokens, labels=tokens).loss,
    )


def _small_llama() -> Any:
    import transformers

    sizes = {"hidden_size": 256, "intermediate_size": 688, "vocab_size": 4096}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, **heads, num_hidden_layers=12)
    return transformers.LlamaForCausalLM(config)


def llama_training() -> Program:
    """Llama of 12 layers, width 256, 4x128 tokens, forward and backward"""
    model = _small_llama()
    return _training(
        model,
        lambda: torch.randint(model.config.vocab_size, (4, 128)),
        lambda f, tokens: f(input_ids=tokens, labels=tokens, use_cache=False).loss,
    )


def llama_generation() -> Program:
    """Llama of 12 layers, width 256, generating 24 tokens after 16"""
    model = _small_llama().eval()
    lengths = {"min_new_tokens": 24, "max_new_tokens": 24}

    def step(compiled: Any, prompt: Tensor) -> Sequence[Tensor]:
        model.forward = compiled
        options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        return model.generate(prompt, **lengths, **options).logits

    return Program(model.forward, lambda: torch.randint(3, model.config.vocab_size, (1, 16)), step)


def _on_images(model: nn.Module, count: int, size: int) -> Program:
    """One image is for inference, and more are for training."""
    shape = (count, 3, size, size)
    if count == 1:
        return _inference(model, lambda: {"pixel_values": torch.randn(shape)})
    return _training(
        model,
        lambda: {"pixel_values": torch.randn(shape), "labels": torch.randint(2, (count,))},
        lambda f, batch: f(**batch).loss,
    )


def _vit(width: int) -> nn.Module:
    import transformers

    sizes = {"num_attention_heads": width // 64, "intermediate_size": 4 * width}
    return transformers.ViTForImageClassification(
        transformers.ViTConfig(hidden_size=width, **sizes)
    )


def _mobilenet() -> nn.Module:
    import transformers

    config = transformers.MobileNetV2Config(classifier_dropout_prob=0.0, initializer_range=0.2)
    return transformers.MobileNetV2ForImageClassification(config)


def _convnext() -> nn.Module:
    import transformers

    config = transformers.ConvNextConfig(layer_scale_init_value=0.1)
    return transformers.ConvNextForImageClassification(config)


def vit() -> Program:
    """ViT small, inference, one 224x224 image"""
    return _on_images(_vit(384), 1, 224)


def vit_training() -> Program:
    """ViT tiny, four 224x224 images, forward and backward"""
    return _on_images(_vit(192), 4, 224)


def mobilenet() -> Program:
    """MobileNetV2, inference, one 224x224 image"""
    return _on_images(_mobilenet(), 1, 224)


def convnext() -> Program:
    """ConvNeXt tiny, inference, one 224x224 image"""
    return _on_images(_convnext(), 1, 224)


def convnext_training() -> Program:
    """ConvNeXt tiny, four 128x128 images, forward and backward"""
    return _on_images(_convnext(), 4, 128)


def adam() -> Program:
    """Adam's step on 400 small tensors"""
    parameters = [nn.Parameter(torch.randn(shape)) for shape in [(10, 10), (10,)] * 200]
    optimizer = torch.optim.Adam(parameters, lr=0.01)

    def step(compiled: Any, gradients: list[Tensor]) -> Sequence[Tensor]:
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        compiled()
        return parameters

    return Program(lambda: optimizer.step(), lambda: list(map(torch.randn_like, parameters)), step)


def distinct_ops(count: int) -> Program:
    """A chain of ops in which no two constants are alike, so that no work can be shared."""
    uniform = random.Random(0).uniform
    constants = [(uniform(0.9, 1.1), uniform(-0.1, 0.1), uniform(1, 2)) for _ in range(count // 3)]

    def chain(x: Tensor) -> Tensor:
        for scale, shift, limit in constants:
            x = (x * scale + shift).clamp(max=limit)
        return x

    return _function(chain, (64, 64))


USUAL = (
    *(small_products, diamonds, harmonics, bert, resnet),
    *(mlp_training, gpt2_training, llama_training, llama_generation, adam),
)
FURTHER = (vit, mobilenet, convnext, vit_training, convnext_training)
WORKLOADS = {build.__name__: build for build in (*USUAL, *FURTHER)}
