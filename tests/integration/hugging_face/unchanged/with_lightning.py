"""Lightning as its documentation has it for torchrun, with nothing of ours."""
# ruff: noqa: E402

import sys

WARM = set(sys.modules)

import os

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_only
from torch.utils.data import DataLoader
from watching import STEPS, after_step


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch, _):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class Saving(ModelCheckpoint):
    def on_train_batch_end(self, trainer, *arguments):
        super().on_train_batch_end(trainer, *arguments)
        after_step(trainer.global_step, WARM)


rank_zero_only(print)("speaks for rank 0")
lightning.seed_everything(0)
workers = int(os.environ["LOCAL_WORLD_SIZE"])
trainer = lightning.Trainer(
    accelerator="cpu",
    strategy="ddp",
    devices=workers,
    num_nodes=int(os.environ["WORLD_SIZE"]) // workers,
    max_steps=STEPS,
    callbacks=[Saving("out", save_last=True, every_n_train_steps=1)],
    enable_progress_bar=False,
)
trainer.fit(Model(), DataLoader(torch.randn(200, 4), batch_size=4), ckpt_path="last")
