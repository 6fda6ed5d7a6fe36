"""Lightning under DDP, with validation. Fault: `item`, in which each step fetches its losses one by one."""

import lightning
import plant
import torch
from torch.utils.data import DataLoader, TensorDataset

BATCH, WIDTH = 512, 256


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.GELU(), torch.nn.Linear(WIDTH, WIDTH))

    def losses(self, batch):
        values = torch.randn(len(batch[0]) * BATCH // 8, WIDTH, device=self.device)
        return (self.layers(values) - values).square()

    def training_step(self, batch):
        losses = self.losses(batch)
        if plant.has("item"):
            self.worst = max(loss.item() for loss in losses.detach()[:, :12].flatten())  # item
        plant.note_step()
        self.log("loss", losses.mean())
        return losses.mean()

    def validation_step(self, batch):
        self.log("validation_loss", self.losses(batch).mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def loader(rows):
    return DataLoader(TensorDataset(torch.zeros(rows)), batch_size=8)


plant.await_turn()
trainer = lightning.Trainer(
    num_nodes=2, devices=1, strategy="ddp", max_epochs=-1, enable_checkpointing=False, enable_progress_bar=False
)
trainer.fit(Model(), loader(1600), loader(64))
