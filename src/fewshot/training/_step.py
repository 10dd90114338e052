"""One optimiser step, on any device."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fewshot._batches import encode
from fewshot._checks import check_shapes
from fewshot._geometry import unit, widen
from fewshot.heads import Head
from fewshot.losses import _score
from fewshot.training._config import TrainConfig


class Step:
    """Embeds an episode, scores it and updates the weights, never reading a value on the host.

    Attributes:
        totals: The sums of loss and accuracy since it was last zeroed.
    """

    def __init__(
        self,
        encoder: nn.Module,
        head: Head,
        inputs: Callable[[Any], Any],
        config: TrainConfig,
        device: torch.device,
        *,
        captured: bool = False,
    ) -> None:
        self._encoder, self._head, self._inputs, self._config = encoder, head, inputs, config
        self._cuda = cuda = device.type == "cuda"
        self._bfloat16 = cuda and config.bfloat16 and torch.cuda.is_bf16_supported(False)
        parameters = [p for p in encoder.parameters() if p.requires_grad]
        if not parameters:
            raise ValueError("the encoder has nothing to train; unfreeze some of its parameters")
        # A captured step can only see a new learning rate through a tensor.
        self._rate = torch.tensor(config.learning_rate, device=device)
        self.optimizer = torch.optim.AdamW(
            parameters,
            lr=self._rate if cuda else config.learning_rate,
            weight_decay=config.weight_decay,
            fused=cuda or None,
            capturable=captured,
        )
        self._weights = torch.eye(config.n_way, device=device).repeat_interleave(
            config.n_support, 0
        )
        self._answers = torch.arange(config.n_way, device=device).repeat_interleave(config.n_query)
        self.totals = torch.zeros(2, device=device)

    def set_learning_rate(self, rate: float) -> None:
        """Set the learning rate of the following steps."""
        self.optimizer.param_groups[0]["lr"] = self._rate.fill_(rate) if self._cuda else rate

    def load_optimizer(self, state: dict[int, Any]) -> None:
        """Load the optimiser's moments, keeping the options that suit this device."""
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})

    def __call__(self, item: Any) -> None:
        config = self._config
        self.optimizer.zero_grad()
        inputs = self._inputs(item)
        if config.augment is not None:
            inputs = config.augment(inputs)
        # One pass for support and queries: two through batch norm would break DDP's backward.
        if self._bfloat16:
            with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
                rows = widen(encode(self._encoder, inputs))
        else:
            rows = widen(encode(self._encoder, inputs))
        rows = unit(rows) if config.normalize else rows
        support, query = rows.split([len(self._weights), len(self._answers)])
        logits = self._head(support, self._weights.to(rows.dtype), query)
        check_shapes(query=(query, "Q D"), weights=(self._weights, "S N"), logits=(logits, "Q N"))
        if not logits.requires_grad:
            raise ValueError("the head gives no gradient; train with prototypes, matching or ridge")
        loss, accuracy = _score(config.scale * logits, self._answers)
        loss.backward()
        with warnings.catch_warnings():  # the steps before a capture are not captured
            warnings.filterwarnings("ignore", ".*running without CUDA graph capture")
            self.optimizer.step()
        self.totals += torch.stack([loss.detach(), accuracy])
