"""Resident memory over 100,000 training steps, and over 1,000 models compiled and dropped.

scripts/sweep long_runs
"""

import gc
import os
from pathlib import Path

import torch
from public import counting
from torch import nn

import firstlight

MAX_GROWTH = 1.05  # from the end of the first tenth of a run to its end


def training_step():
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 4))
    optimizer = torch.optim.AdamW(model.parameters())
    forward, update = firstlight.compile(model), firstlight.compile(optimizer.step)

    def step(number):
        optimizer.param_groups[0]["lr"] = 1 / (1000 + number)
        optimizer.zero_grad()
        forward(torch.randn(8, 16)).square().mean().backward()
        update()

    return step


def train_and_drop(number):
    """Each number gives other sizes, and so other kernels. (GELU would fill oneDNN's cache.)"""
    width = 3 + number
    model = firstlight.compile(nn.Sequential(nn.Linear(4, width), nn.SiLU(), nn.LayerNorm(width)))
    for _ in range(2):
        model(torch.randn(2, 4)).square().sum().backward()


def resident_megabytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def is_flat(title, work, count):
    sizes = []
    with counting() as counts:
        for number in range(count):
            work(number)
            if (number + 1) % (count // 10) == 0:
                sizes.append(resident_megabytes())
    print(f"{count:,} {title}, MiB after each tenth:", *[f"{size:.1f}" for size in sizes])
    print(f"  {vars(counts)}")
    return counts.replays >= count and sizes[-1] <= MAX_GROWTH * sizes[0]


if __name__ == "__main__":
    runs = [("steps", training_step(), 100_000), ("models", train_and_drop, 1000)]
    raise SystemExit(0 if all([is_flat(*run) for run in runs]) else 1)  # noqa: C419
