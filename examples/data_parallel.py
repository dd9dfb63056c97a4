"""Trains a small network on several processes, each with its own data.

torchrun --standalone --nproc-per-node=2 examples/data_parallel.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import firstlight


def main() -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    network = nn.Sequential(nn.Linear(16, 128), nn.GELU(), nn.LayerNorm(128), nn.Linear(128, 1))
    model = DistributedDataParallel(firstlight.compile(network))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    update = firstlight.compile(optimizer.step)

    losses = []
    for _ in range(60):
        x = torch.randn(64, 16)
        loss = nn.functional.mse_loss(model(x), x.sin().sum(1, keepdim=True))
        loss.backward()
        update()
        optimizer.zero_grad()
        losses.append(loss.item())

    stats = firstlight.stats()
    print(
        f"rank {dist.get_rank()}: loss {losses[0]:.3f} -> {losses[-1]:.3f}, "
        f"{stats.replays} replays, {stats.eager_calls} eager calls"
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
