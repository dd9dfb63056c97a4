import sys

import lightning
import torch
from torch import nn

losses = []


class Classifier(lightning.LightningModule):
    def __init__(self, width):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(8, width), nn.GELU(), nn.Linear(width, 3))

    def forward(self, inputs):
        return self.layers(inputs)

    def training_step(self, batch):
        loss = nn.functional.cross_entropy(self(batch[0]), batch[1])
        self.log("loss", loss)
        losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


torch.manual_seed(0)
data = torch.utils.data.TensorDataset(torch.randn(64, 8), torch.randint(3, (64,)))
trainer = lightning.Trainer(
    accelerator="cpu", max_epochs=1, logger=False, enable_checkpointing=False
)
trainer.fit(torch.compile(Classifier(32)), torch.utils.data.DataLoader(data, batch_size=8))
trainer.save_checkpoint(f"{sys.argv[1]}/model.ckpt")
torch.save(torch.tensor(losses), f"{sys.argv[1]}/result.pt")
