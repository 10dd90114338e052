"""Keeps the processes of a distributed run in step. With one process, nothing is exchanged."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn


def rank_and_world_size() -> tuple[int, int]:
    """Return this process's rank and the number of processes."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def _is_distributed() -> bool:
    _, world_size = rank_and_world_size()
    return world_size > 1


def wrap_in_ddp(module: nn.Module, device: torch.device) -> nn.Module:
    """Wrap a module so that its gradients are averaged over the processes, if there are several."""
    if not _is_distributed():
        return module
    device_ids = [device] if device.type == "cuda" else None
    # Pretrained models have parameters that embedding never uses, such as a mask token.
    return nn.parallel.DistributedDataParallel(module, device_ids, find_unused_parameters=True)


def sum_over_ranks(values: Tensor) -> Tensor:
    """Wait for all processes, and return a new tensor with the sum of their ``values``."""
    total = values.clone()
    if _is_distributed():
        dist.all_reduce(total)
    return total


def any_rank(flag: bool, device: torch.device) -> bool:
    """Wait for all processes, and return whether ``flag`` is set in any of them."""
    if not _is_distributed():
        return flag
    vote = torch.tensor(1 if flag else 0, device=device)
    return bool(sum_over_ranks(vote) > 0)


def copy_buffers_from_rank_0(*modules: nn.Module) -> None:
    """Give all processes the running statistics of rank 0, as each updates its own alone."""
    if not _is_distributed():
        return
    for module in modules:
        for buffer in module.buffers():
            dist.broadcast(buffer, src=0)


@contextmanager
def rank_0_first() -> Iterator[None]:
    """Let rank 0 run the body of the ``with`` statement, and only then the other ranks."""
    rank, world_size = rank_and_world_size()
    if world_size == 1:
        yield
        return
    # The default group would time out after ten minutes with NCCL, and preparing data may take
    # longer than that.
    group = cast("dist.ProcessGroup", dist.new_group(backend="gloo", timeout=timedelta(days=1)))
    if rank == 0:
        yield
        dist.barrier(group)
    else:
        dist.barrier(group)
        yield
