"""Keeping the processes of a run in step, and stopping them together."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from fewshot.training._config import TrainConfig


def processes() -> tuple[int, int]:
    """Return this process's rank and the number of processes."""
    distributed = dist.is_available() and dist.is_initialized()
    return (dist.get_rank(), dist.get_world_size()) if distributed else (0, 1)


def wrap(encoder: nn.Module, config: TrainConfig, device: torch.device) -> Any:
    """Wrap the encoder for the step only, so that checkpoints keep its own keys."""
    wrapped: Any = encoder
    if processes()[1] > 1:
        device_ids = [device] if device.type == "cuda" else None
        # Pretrained models have parameters that embedding never uses, such as a mask token.
        wrapped = nn.parallel.DistributedDataParallel(
            encoder, device_ids, find_unused_parameters=True
        )
    return torch.compile(wrapped) if config.compile else wrapped


def any_rank(flag: bool, device: torch.device) -> bool:
    """Whether ``flag`` is set on some rank. It waits for all of them."""
    if processes()[1] == 1:
        return flag
    dist.all_reduce(votes := torch.tensor(int(flag), device=device))
    return bool(votes)


def copy_buffers_from_rank_0(encoder: nn.Module) -> None:
    """Make running statistics, which each rank updates alone, the same everywhere."""
    if processes()[1] > 1:
        for buffer in encoder.buffers():
            dist.broadcast(buffer, 0)


@contextmanager
def deferred_ctrl_c() -> Iterator[Callable[[], bool]]:
    """Turn the first Ctrl-C into a flag, so that the step can finish. A second one acts at once."""
    presses: list[int] = []

    def note(number: int, frame: object) -> None:
        presses.append(number)
        # torchrun passes on the Ctrl-C that its workers may have had from the terminal already.
        if len(presses) > min(processes()[1], 2):
            raise KeyboardInterrupt

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, note))
        yield lambda: bool(presses)
