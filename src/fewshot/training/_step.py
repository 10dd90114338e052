"""One optimiser step, on any device."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fewshot._core import processes, synchronized
from fewshot.training._augment import Augment
from fewshot.training._config import TrainConfig, crop_size, learning_rate
from fewshot.training._feed import Batch
from fewshot.training._graph import Replayed
from fewshot.training._learner import Learner
from fewshot.training._muon import Muon

Moments = dict[int, Any]


class Step:
    """Scores a batch and updates the weights, never reading a value on the host.

    Attributes:
        totals: The sums of loss and accuracy since it was last zeroed.
    """

    def __init__(
        self,
        learner: Learner,
        inputs: Callable[[Batch], Any],
        config: TrainConfig,
        device: torch.device,
    ) -> None:
        self._inputs, self._config = inputs, config
        self._cuda = cuda = device.type == "cuda"
        self._captured = cuda and config.cuda_graph and processes()[1] == 1
        muon = [Muon(learner.encoder, config.weight_decay)] if config.optimizer == "muon" else []
        taken = {p for each in muon for group in each.param_groups for p in group["params"]}
        # A captured step can only see a new learning rate through a tensor. Fused AdamW reads it
        # as float32, whatever the default type.
        self._rates = [torch.zeros((), dtype=torch.float32, device=device) for _ in range(2)]
        adamw = torch.optim.AdamW(
            [{"params": [p for p in learner.parameters() if p.requires_grad and p not in taken]}],
            lr=self._rates[0] if cuda else config.learning_rate,
            weight_decay=config.weight_decay,
            fused=cuda or None,
            capturable=self._captured,
        )
        self._optimizers: list[torch.optim.Optimizer] = [adamw, *muon]
        self._learner = synchronized(learner, device)
        self._updates: dict[int | None, Callable[[Batch], None]] = {}
        self.totals = torch.zeros(2, device=device)

    def moments(self) -> tuple[Moments, Moments]:
        """Return the state of AdamW, and of Muon."""
        adamw, *muon = (optimizer.state_dict()["state"] for optimizer in self._optimizers)
        return adamw, muon[0] if muon else {}

    def load_moments(self, *moments: Moments) -> None:
        """Load what :meth:`moments` gave, keeping the options that suit this device."""
        for optimizer, state in zip(self._optimizers, moments, strict=False):
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})

    def __call__(self, batch: Batch, step: int) -> None:
        """Take step number ``step``, counted from 0."""
        self._set_rates(learning_rate(self._config, step))
        side = crop_size(self._config, step)
        if side not in self._updates:  # a graph holds one size, so each gets its own
            update = partial(self._update, side=side)
            self._updates = {side: Replayed(update) if self._captured else update}
        self._updates[side](batch)

    def release(self) -> None:
        """Free the gradients and any captured graph now, and not at some later collection."""
        self._learner.zero_grad()
        self._updates.clear()

    def _set_rates(self, rate: float) -> None:
        values = rate, rate * self._config.muon_factor
        for optimizer, tensor, value in zip(self._optimizers, self._rates, values, strict=False):
            shared = tensor.fill_(value) if self._cuda else value
            for group in optimizer.param_groups:
                group["lr"] = shared

    def _update(self, batch: Batch, side: int | None) -> None:
        self._learner.zero_grad()
        inputs, augment = self._inputs(batch), self._config.augment
        if side is not None:
            inputs = (augment or Augment())(inputs, size=side)
        elif augment is not None:
            inputs = augment(inputs)
        loss, accuracy = self._learner(inputs, batch[0])
        loss.backward()
        for optimizer in self._optimizers:
            optimizer.step()
        self.totals += torch.stack([loss.detach(), accuracy])
