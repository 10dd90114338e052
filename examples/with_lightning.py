"""Train with an EpisodicSampler under Lightning.

Run `python with_lightning.py`. Add `--devices 2` to train in two processes.
"""

import argparse

import lightning
import torch
from torch.utils.data import DataLoader

from fewshot import Conv4Encoder, EpisodicSampler, prototypical_loss
from fewshot.datasets import Glyphs


class ProtoNet(lightning.LightningModule):
    def __init__(self, n_episodes):
        super().__init__()
        self.n_episodes = n_episodes
        self.encoder = Conv4Encoder(in_channels=1)

    def make_loader(self, split, fixed):
        dataset = Glyphs(split)
        sampler = EpisodicSampler(
            dataset.targets,
            n_way=10,
            n_support=1,
            n_query=3,
            n_episodes=self.n_episodes,
            seed=0,
            fixed=fixed,
            rank=self.global_rank,
            world_size=self.trainer.world_size,
        )
        # Lightning starts the workers before it sets the sampler's epoch. Without this line,
        # a run that resumes between two epochs would repeat the episodes of epoch 0.
        sampler.set_epoch(self.trainer.fit_loop.epoch_progress.current.processed)
        return DataLoader(dataset, batch_sampler=sampler, num_workers=1)

    def train_dataloader(self):
        return self.make_loader("train", fixed=False)

    def val_dataloader(self):
        return self.make_loader("val", fixed=True)

    def training_step(self, batch):
        images, targets = batch
        return prototypical_loss(self.encoder(images), targets, n_support=1).loss

    def validation_step(self, batch):
        images, targets = batch
        _, accuracy = prototypical_loss(self.encoder(images), targets, n_support=1)
        self.log("val_accuracy", accuracy, batch_size=1, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--devices", type=int, default=1)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    trainer = lightning.Trainer(
        devices=arguments.devices,
        max_epochs=2,
        use_distributed_sampler=False,  # the sampler divides the episodes among the processes
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(ProtoNet(n_episodes=15))
    trainer.print(f"validation accuracy {trainer.callback_metrics['val_accuracy']:.3f}")
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
