import sys

import torch
from accelerate import Accelerator
from torch import nn

torch.manual_seed(0)
accelerator = Accelerator(cpu=True, dynamo_backend="inductor")
model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 3))
data = torch.utils.data.TensorDataset(torch.randn(64, 8), torch.randint(3, (64,)))
model, optimizer, batches = accelerator.prepare(
    model, torch.optim.AdamW(model.parameters()), torch.utils.data.DataLoader(data, batch_size=8)
)
losses = []
for inputs, labels in batches:
    loss = nn.functional.cross_entropy(model(inputs), labels)
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
accelerator.save_model(model, sys.argv[1])
torch.save(torch.tensor(losses), f"{sys.argv[1]}/result.pt")
