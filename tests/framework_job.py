"""Record the episodes that Lightning and Accelerate hand to a step: framework_job.py OUT."""

import json
import os
import sys
from pathlib import Path

import lightning
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

from fewshot import EpisodicSampler


def sampler(n_episodes=4, **options):
    return EpisodicSampler(torch.arange(60) % 6, 2, 1, 2, n_episodes, seed=0, **options)


class Recorder(lightning.LightningModule):
    def __init__(self, num_workers=0):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.num_workers = num_workers
        self.trained = []
        self.validated = []

    def train_dataloader(self):
        episodes = sampler(rank=self.global_rank, world_size=self.trainer.world_size)
        episodes.set_epoch(self.trainer.fit_loop.epoch_progress.current.processed)
        return DataLoader(range(60), batch_sampler=episodes, num_workers=self.num_workers)

    def val_dataloader(self):
        return DataLoader(range(60), batch_sampler=sampler(fixed=True))

    def training_step(self, batch):
        self.trained.append(batch.tolist())
        return self.weight**2

    def validation_step(self, batch):
        self.validated.append(batch.tolist())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def in_lightning(n_epochs, devices=1, num_workers=0, checkpoint=None):
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=devices,
        max_epochs=n_epochs,
        use_distributed_sampler=False,
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(Recorder(num_workers), ckpt_path=checkpoint)
    return trainer


def in_accelerate(n_episodes):
    loader = Accelerator(cpu=True).prepare(DataLoader(range(60), batch_sampler=sampler(n_episodes)))
    return [batch.tolist() for _ in range(2) for batch in loader]


if __name__ == "__main__":
    seen = [in_accelerate(8), in_lightning(2, devices=2).lightning_module.trained]
    Path(sys.argv[1], f"{os.environ['RANK']}.json").write_text(json.dumps(seen))
    # The threads of an open group can abort the process while Python exits.
    torch.distributed.destroy_process_group()
