"""A small run in a process of its own: training_job.py OUT [SIGNAL step|group|save N].

It sends itself the signal in its Nth step, to its loader's workers too, or in its Nth write.
"""

import itertools
import os
import signal
import sys
from dataclasses import replace

import torch
import torch.distributed as dist
from helpers import noisy_task
from torch import nn

from fewshot import TrainConfig, heads, train

CONFIG = TrainConfig(
    n_way=4, n_support=2, n_query=2, n_episodes=20, checkpoint_every=5, log_every=5
)
FAST = replace(
    CONFIG, objective="classes", optimizer="muon", schedule="triangle", learning_rate=0.004
)


class Mapped(nn.Module):
    """A learned head: prototypes after a linear map with dropout."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.layers = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Dropout(0.1))

    def forward(self, support, weights, query):
        return heads.prototypes(self.layers(support), weights, self.layers(query))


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


def signal_at(name, count, send=lambda _, number: signal.raise_signal(number)):
    calls = itertools.count(1)

    def hook(*_):
        if next(calls) == count:
            send(os.getpid(), getattr(signal, name))

    return hook


def stop_and_resume(out, **options):
    encoder = make_encoder()
    if dist.get_rank() == 1:
        encoder.register_forward_pre_hook(signal_at("SIGINT", 3))
    try:
        run(out, encoder, **options)
    except KeyboardInterrupt:
        return run(out, **options)


def distributed(out):
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    results = {"plain": run(None, make_encoder(plain=True), validation=None, resume=False)}
    results["unbroken"] = run(f"{out}/rank{rank}")
    results["resumed"] = stop_and_resume(f"{out}/stopped")
    results["fast"] = run(f"{out}/fast", config=FAST)
    results["fast resumed"] = stop_and_resume(f"{out}/fast-stopped", config=FAST)
    run(f"{out}/head", head=(head := Mapped()))
    stop_and_resume(f"{out}/head-stopped", head=(again := Mapped()))
    results["head"], results["head resumed"] = head.state_dict(), again.state_dict()
    results["ended"] = run(f"{out}/ended", callback=(lambda record: True) if rank else None)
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
            send = os.killpg if where == "group" else os.kill
            encoder.register_forward_pre_hook(signal_at(name, int(count), send))
        workers = {"preload": False, "num_workers": 2} if where == "group" else {}
        run(out, encoder, config=replace(CONFIG, **workers))
