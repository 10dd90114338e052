"""A small run in a process of its own: training_job.py OUT [SIGNAL step|save N].

It sends itself the signal in its Nth step, or in its Nth write to disk.
"""

import itertools
import os
import signal
import sys

import torch
import torch.distributed as dist
from helpers import noisy_task
from torch import nn

from fewshot import TrainConfig, train

CONFIG = TrainConfig(
    n_way=4, n_support=2, n_query=2, n_episodes=20, checkpoint_every=5, log_every=5
)


def make_encoder(plain=False):
    torch.manual_seed(0)
    middle = [] if plain else [nn.BatchNorm1d(8), nn.Dropout(0.2)]
    return nn.Sequential(
        nn.Linear(16, 8, bias=False), *middle, nn.Tanh(), nn.Linear(8, 4, bias=False)
    )


def run(out, encoder=None, **options):
    encoder = encoder or make_encoder()
    options = {"validation": noisy_task(1), "resume": True} | options
    train(encoder, noisy_task(), options.pop("config", CONFIG), out=out, **options)
    return encoder.state_dict()


def signal_at(name, count):
    calls = itertools.count(1)

    def hook(*_):
        if next(calls) == count:
            os.kill(os.getpid(), getattr(signal, name))

    return hook


def distributed(out):
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    results = {"plain": run(None, make_encoder(plain=True), validation=None, resume=False)}
    results["unbroken"] = run(f"{out}/rank{rank}")
    encoder = make_encoder()
    if rank == 1:
        encoder.register_forward_pre_hook(signal_at("SIGINT", 3))
    try:
        run(f"{out}/stopped", encoder)
    except KeyboardInterrupt:
        results["resumed"] = run(f"{out}/stopped")
    torch.save(results, f"{out}/{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    if "RANK" in os.environ:
        distributed(sys.argv[1])
    else:
        out, name, where, count = sys.argv[1:]
        encoder = make_encoder()
        if where == "save":
            os.fsync = signal_at(name, int(count))
        else:
            encoder.register_forward_pre_hook(signal_at(name, int(count)))
        run(out, encoder)
