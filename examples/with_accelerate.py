"""EpisodicSampler in Accelerate: python with_accelerate.py, or launch it on several processes."""

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

from fewshot import Conv4Encoder, EpisodicSampler, embed, evaluate, prototypical_loss
from fewshot.datasets import Glyphs

if __name__ == "__main__":
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    dataset, encoder = Glyphs("train"), Conv4Encoder(in_channels=1)
    # Accelerate deals the episodes out to the processes. So give each the same seed and no
    # rank, and make n_episodes a multiple of their number.
    sampler = EpisodicSampler(
        dataset.targets, n_way=10, n_support=1, n_query=3, n_episodes=20, seed=0
    )
    model, optimizer, loader = accelerator.prepare(
        encoder, torch.optim.Adam(encoder.parameters()), DataLoader(dataset, batch_sampler=sampler)
    )
    for _ in range(2):
        for images, targets in loader:
            loss, _ = prototypical_loss(model(images), targets, n_support=1)
            optimizer.zero_grad()
            accelerator.backward(loss)
            optimizer.step()

    val = Glyphs("val")
    result = evaluate(
        embed(encoder, val), val.targets, n_way=10, n_support=1, n_query=3, n_episodes=200
    )
    accelerator.print(f"validation accuracy {result.accuracy:.3f}")
    accelerator.end_training()
