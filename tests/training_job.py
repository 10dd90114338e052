"""Small runs that the tests of training share.

As a script, this file makes a run in a process of its own:

    training_job.py OUT SIGNAL step N     sends itself the signal in its Nth step
    training_job.py OUT SIGNAL group N    does the same, and signals its loader's workers too
    training_job.py OUT SIGNAL save N     sends itself the signal in its Nth write

Under torchrun it takes only OUT, and stores there the weights that each rank ends with.
"""

import itertools
import os
import signal
import sys
import time
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn  # If it is imported after the group starts, the group never ends.
from helpers import looped_loss, noisy_task
from torch import nn
from torch.utils.data import Dataset

from fewshot import EpisodicSampler, TrainConfig, heads, train
from fewshot.datasets import Preprocess

BRIEF = TrainConfig(n_way=2, n_support=1, n_query=1, n_episodes=2)
CONFIG = TrainConfig(
    n_way=4, n_support=2, n_query=2, n_episodes=20, checkpoint_every=5, log_every=5
)
HIGH_RATE = replace(CONFIG, learning_rate=0.02)
FAST = replace(
    CONFIG, objective="classes", optimizer="muon", schedule="triangle", learning_rate=0.004
)
SMALL = Preprocess(size=16)

needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")


class Mapped(nn.Module):
    """A learned head: prototypes after a linear map with dropout."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.layers = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Dropout(0.1))

    def forward(self, support, weights, query):
        return heads.prototypes(self.layers(support), weights, self.layers(query))


# The ways in which a Mapped module can be given to train as a head.
WAYS_TO_BIND = {
    "module": lambda module: module,
    "method": lambda module: module.forward,
    "partial": lambda module: partial(Mapped.forward, module),
    "keyword": lambda module: partial(lambda *rows, parts: parts[0](*rows), parts=[module]),
}


class Jittered(Dataset):
    """A data set with a random transform."""

    def __init__(self):
        self.rows, self.targets = noisy_task().tensors

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + torch.randn(16), self.targets[index]


def make_encoder(plain=False):
    """Return the same small encoder every time. A plain one has no batch norm and no dropout."""
    torch.manual_seed(0)
    middle = [] if plain else [nn.BatchNorm1d(8), nn.Dropout(0.2)]
    return nn.Sequential(
        nn.Linear(16, 8, bias=False), *middle, nn.Tanh(), nn.Linear(8, 4, bias=False)
    )


def make_opposed_task():
    """Return a validation set whose useful features are those that training learns to ignore."""
    task = noisy_task(1)
    rows, labels = task.tensors
    task.tensors = (rows.flip(1) * torch.tensor([0.2] * 12 + [1] * 4), labels)
    return task


def make_ten_classes(photos):
    """Return a folder with ten classes of three pictures each, given the photos fixture."""
    return photos("ten", {f"c{i}": (25 * i, 0, 99) for i in range(10)}, n=3)


def read_seen_classes(run):
    return torch.load(run / "encoder.pt", weights_only=True)["classes"]


def draw_episodes(labels, n_episodes=20):
    """Return the indices of the episodes that a run with CONFIG sees, one episode per row."""
    return torch.tensor(list(EpisodicSampler(labels, 4, 2, 2, n_episodes, seed=0)))


def train_in_plain_loop(episodes_per_step=1, halve_every=2000):
    """Return the weights of a run with CONFIG, computed without fewshot's training code."""
    encoder = make_encoder(plain=True)
    inputs, labels = noisy_task().tensors
    optimizer = torch.optim.Adam(encoder.parameters())
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, halve_every, 0.5)
    for episodes in draw_episodes(labels, 20 * episodes_per_step).split(episodes_per_step):
        optimizer.zero_grad()
        losses = [looped_loss(encoder(inputs[each]), labels[each], 2)[0] for each in episodes]
        torch.stack(losses).mean().backward()
        optimizer.step()
        schedule.step()
    return encoder.state_dict()


def run(out, encoder=None, config=CONFIG, **options):
    """Start or resume a validated run on noisy_task, and return the encoder's weights."""
    if encoder is None:
        encoder = make_encoder()
    options = {"validation": noisy_task(1), "resume": True} | options
    train(encoder, noisy_task(), config, out=out, **options)
    return encoder.state_dict()


def signal_at(name, count, send=lambda _, number: signal.raise_signal(number)):
    """Return a function that sends the named signal when it is called for the count-th time."""
    calls = itertools.count(1)

    def hook(*_):
        if next(calls) == count:
            send(os.getpid(), getattr(signal, name))

    return hook


def stop_and_resume(out, **options):
    """Interrupt rank 1 in its third step, and return the weights of the resumed run."""
    encoder = make_encoder()
    if dist.get_rank() == 1:
        encoder.register_forward_pre_hook(signal_at("SIGINT", 3))
    with pytest.raises(KeyboardInterrupt):
        run(out, encoder, **options)
    return run(out, **options)


def run_distributed(out):
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    results = {"plain": run(None, make_encoder(plain=True), validation=None, resume=False)}
    results["unbroken"] = run(f"{out}/rank{rank}")
    results["resumed"] = stop_and_resume(f"{out}/stopped")
    results["fast"] = run(f"{out}/fast", config=FAST)
    results["fast resumed"] = stop_and_resume(f"{out}/fast-stopped", config=FAST)

    head = Mapped()
    run(f"{out}/head", head=head)
    results["head"] = head.state_dict()
    resumed_head = Mapped()
    stop_and_resume(f"{out}/head-stopped", head=resumed_head)
    results["head resumed"] = resumed_head.state_dict()

    callback = (lambda record: True) if rank == 1 else None
    results["ended"] = run(f"{out}/ended", callback=callback)
    torch.save(results, f"{out}/{rank}.pt")
    time.sleep(0.1)  # torch 2.6 hangs if the group ends before its threads are idle.
    dist.destroy_process_group()


def run_until_signal(out, name, where, count):
    encoder = make_encoder()
    config = CONFIG
    if where == "save":
        os.fsync = signal_at(name, int(count))
    elif where == "group":
        encoder.register_forward_pre_hook(signal_at(name, int(count), os.killpg))
        config = replace(CONFIG, preload=False, num_workers=2)
    else:
        encoder.register_forward_pre_hook(signal_at(name, int(count), os.kill))
    run(out, encoder, config)


if __name__ == "__main__":
    if "RANK" in os.environ:
        run_distributed(sys.argv[1])
    else:
        run_until_signal(*sys.argv[1:])
