"""Training steps of real models on CUDA. Each is made by a function of `compile`."""

import contextlib
import functools

import torch
import transformers

DEVICE = "cuda"
_VOCABULARY = 128


def _gpt2(dropout):
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    sizes = {"n_embd": 128, "n_layer": 2, "n_head": 2, "n_positions": 64}
    tokens = {"vocab_size": _VOCABULARY, "bos_token_id": 0, "eos_token_id": None}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**rates, **sizes, **tokens))


def _llama(dropout):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "attention_dropout": dropout}
    config = transformers.LlamaConfig(**sizes, **heads, vocab_size=_VOCABULARY, eos_token_id=None)
    return transformers.LlamaForCausalLM(config)


def _resnet(dropout):
    sizes = {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [1, 1], "num_labels": 10}
    return transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes))


def _text(size, dtype, is_padded):
    tokens = torch.randint(_VOCABULARY, (2, size), device=DEVICE)
    mask = torch.ones_like(tokens)
    mask[0, -3:] = not is_padded
    return {"input_ids": tokens, "labels": tokens, "attention_mask": mask, "use_cache": False}


def _images(size, dtype, is_padded):
    pixels = torch.randn(4, 3, size, size, device=DEVICE, dtype=dtype)
    return {"pixel_values": pixels, "labels": torch.randint(10, (4,), device=DEVICE)}


MODELS = {"gpt2": (_gpt2, _text), "llama": (_llama, _text), "resnet": (_resnet, _images)}
PRECISIONS = ("float32", "bfloat16", "autocast")  # The last one also uses dropout.
OPTIMIZERS = {
    "sgd": functools.partial(torch.optim.SGD, lr=0.01, momentum=0.9, weight_decay=0.01),
    "adamw": torch.optim.AdamW,
    "adamw_single": functools.partial(torch.optim.AdamW, foreach=False),
    "adamw_fused": functools.partial(torch.optim.AdamW, fused=True),
    "adamw_capturable": functools.partial(torch.optim.AdamW, capturable=True),
}


def training(name, precision, compile):
    """The step returns the loss, the gradients and the buffers."""
    build, make_batch = MODELS[name]
    is_mixed = precision == "autocast"
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    model = build(0.1 if is_mixed else 0.0).to(DEVICE, dtype).train()
    compiled = compile(model)

    def step(size=32, is_padded=False):
        batch = make_batch(size, dtype, is_padded)
        model.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16) if is_mixed else contextlib.nullcontext():
            loss = compiled(**batch).loss
        loss.backward()
        return loss, [p.grad for p in model.parameters()], list(model.buffers())

    return step


def optimizing(name, is_scaled, compile):
    """One call runs a whole step, with clipping and an LR schedule. Scaled steps use float16."""
    layers = torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.Linear(32, 4)
    model = torch.nn.Sequential(*layers).to(DEVICE)
    optimizer = OPTIMIZERS[name](model.parameters())
    scaler = torch.amp.GradScaler(DEVICE, init_scale=256.0, growth_interval=3, enabled=is_scaled)

    @compile
    def train(x):
        optimizer.zero_grad()
        with torch.autocast(DEVICE, enabled=is_scaled):
            loss = model(x).square().mean()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    def step(overflows=False):
        optimizer.param_groups[0]["lr"] *= 0.9
        loss = train(torch.randn(8, 16, device=DEVICE) * (1e6 if overflows else 1))
        return loss, list(model.parameters()), scaler.get_scale()

    return step
