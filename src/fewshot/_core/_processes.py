"""Keeping the processes of a run in step."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


def processes() -> tuple[int, int]:
    """Return this process's rank and the number of processes."""
    distributed = dist.is_available() and dist.is_initialized()
    return (dist.get_rank(), dist.get_world_size()) if distributed else (0, 1)


def synchronized(module: nn.Module, device: torch.device) -> nn.Module:
    """Wrap a module so that its gradients are averaged over the processes, if there are several."""
    if processes()[1] == 1:
        return module
    device_ids = [device] if device.type == "cuda" else None
    # Pretrained models have parameters that embedding never uses, such as a mask token.
    return nn.parallel.DistributedDataParallel(module, device_ids, find_unused_parameters=True)


def summed(values: Tensor) -> Tensor:
    """Return a new tensor with the sum over all ranks. It waits for all of them."""
    total = values.clone()
    if processes()[1] > 1:
        dist.all_reduce(total)
    return total


def any_rank(flag: bool, device: torch.device) -> bool:
    """Whether ``flag`` is set on some rank. It waits for all of them."""
    return flag if processes()[1] == 1 else bool(summed(torch.tensor(int(flag), device=device)))


def copy_buffers_from_rank_0(*modules: nn.Module) -> None:
    """Make running statistics, which each rank updates alone, the same everywhere."""
    if processes()[1] > 1:
        for module in modules:
            for buffer in module.buffers():
                dist.broadcast(buffer, 0)


@contextmanager
def rank_0_first() -> Iterator[None]:
    """Hold the other ranks back until rank 0 is through, for longer than NCCL's ten minutes."""
    rank, world_size = processes()
    group: Any = world_size > 1 and dist.new_group(backend="gloo", timeout=timedelta(days=1))
    if rank > 0:
        dist.barrier(group)
    yield
    if rank == 0 and world_size > 1:
        dist.barrier(group)
