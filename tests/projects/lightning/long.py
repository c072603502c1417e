"""Trains slowly, and leaves saving and requeueing to Lightning."""

import sys
import time
from pathlib import Path

import lightning
import torch
from train import Line


class Slow(Line):
    def on_train_batch_end(self, *_):
        time.sleep(0.2 if self.trainer.world_size > 1 else 0)
        if self.trainer.is_global_zero:
            with Path("steps").open("a") as file:
                print(self.global_step, file=file)


lightning.seed_everything(0)
trainer = lightning.Trainer(
    strategy="ddp",
    num_nodes=int(sys.argv[1]),
    max_steps=150,
    logger=False,
    enable_progress_bar=False,
)
model = Slow(0.001)
trainer.fit(model, torch.utils.data.DataLoader(torch.arange(8.0)[:, None], 8))
if trainer.is_global_zero:
    print("WEIGHT", model.layer.weight.item())
