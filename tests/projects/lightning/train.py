import hydra
import lightning
import torch
from src.logging import show


class Line(lightning.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.lr, self.layer = lr, torch.nn.Linear(1, 1)

    def training_step(self, x):
        loss = (self.layer(x) - 2 * x).square().mean()
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


@hydra.main(version_base="1.3", config_path="configs", config_name="train")
def main(config):
    lightning.seed_everything(0)
    trainer = lightning.Trainer(
        strategy="ddp",
        num_nodes=config.nodes,
        max_steps=config.steps,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(Line(config.lr), torch.utils.data.DataLoader(torch.arange(8.0)[:, None], 8))
    if trainer.is_global_zero:
        show(trainer.world_size, trainer.callback_metrics["loss"].item(), hydra.__version__)


if __name__ == "__main__":
    main()
