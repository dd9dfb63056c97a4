"""``firstlight demo``: compile a model, check it against eager, and time both."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

import firstlight

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TOLERANCE = 1e-4  # as a share of the largest element
_LENGTH = 32
_ITERATIONS = 30
_BATCHES = (
    ("The sun rose over the harbour.", "A compiler turns one program into another."),
    ("Dawn came early that June, and found the boats already out.", "Nobody likes to wait."),
    ("Bread needs flour, water, salt and time.", "The last train had left an hour before."),
    ("It rained.", "Each layer of the network reads what the one before it wrote."),
)

Inputs = dict[str, torch.Tensor]


def run(built_in: bool) -> int:
    model, batches = (None if built_in else _pretrained()) or _built_in()
    with torch.no_grad():
        expected = [model(**batch)[0] for batch in batches]

        start = time.perf_counter()
        compiled = firstlight.compile(model, fullgraph=True)
        compiled(**batches[0])  # runs for real, and is recorded
        compiled(**batches[0])  # builds the kernels, and replays
        startup = time.perf_counter() - start

        before = firstlight.stats().replays
        actual = [compiled(**batch)[0] for batch in batches[1:]]
        replays = firstlight.stats().replays - before
        eager, ours = _median_seconds((model, compiled), batches[1])

    pairs = zip(actual, expected[1:], strict=True)
    error = float(torch.stack([(a - e).abs().max() / e.abs().max() for a, e in pairs]).max())
    stats = firstlight.stats()
    kernels = f"{stats.kernels_built} kernels built, {stats.kernels_loaded} read from the cache"
    print(f"compile   {startup:.2f} s for the imports and the first two calls; {kernels}")
    replayed = f"{replays} of {len(actual)} new inputs replayed"
    print(f"check     {replayed}; {error:.1e} from eager at most")
    print(f"speed     {ours * 1e3:.1f} ms a call, eager {eager * 1e3:.1f} ms: {eager / ours:.2f}x")
    if replays == len(actual) and error < TOLERANCE:
        return 0
    print(f"FAILED: every input must replay, within {TOLERANCE:.0e} of eager")
    return 1


def _pretrained() -> tuple[nn.Module, list[Inputs]] | None:
    try:
        import transformers
    except ImportError:
        print(f"note      {MODEL} needs the package transformers; using a built-in model")
        return None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        model = transformers.AutoModel.from_pretrained(MODEL).eval()
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    except OSError:
        print(f"note      {MODEL} cannot be downloaded (no network?); using a built-in model")
        return None
    print(f"model     {MODEL}, 2 sentences of {_LENGTH} tokens")
    options = {"padding": "max_length", "max_length": _LENGTH, "return_tensors": "pt"}
    return model, [dict(tokenizer(list(batch), **options)) for batch in _BATCHES]


class _Encoder(nn.Module):
    def __init__(self, width: int = 384, layers: int = 6) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, width)
        self.blocks = nn.Sequential(*(_Block(width) for _ in range(layers)))

    def forward(self, text: torch.Tensor) -> tuple[torch.Tensor]:
        return (self.blocks(self.embedding(text)),)


class _Block(nn.Module):
    def __init__(self, width: int, heads: int = 12) -> None:
        super().__init__()
        self.heads = heads
        self.projection = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = self.projection(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(parts[0], parts[1], parts[2])
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def _built_in() -> tuple[nn.Module, list[Inputs]]:
    print(f"model     a built-in transformer with random weights, 2 texts of {_LENGTH} bytes")
    texts = [[list(text.encode().ljust(_LENGTH)[:_LENGTH]) for text in batch] for batch in _BATCHES]
    return _Encoder().eval(), [{"text": torch.tensor(batch)} for batch in texts]


def _median_seconds(calls: Sequence[Callable[..., Any]], inputs: Inputs) -> list[float]:
    """Interleave the calls, so that a busy machine slows them alike."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(_ITERATIONS):
        for call, record in zip(calls, times, strict=True):
            start = time.perf_counter()
            call(**inputs)
            record.append(time.perf_counter() - start)
    return [statistics.median(record) for record in times]
