"""An encoder and its objective as one module."""

from functools import cache, partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from fewshot._core import encode, in_mode, widen
from fewshot.encoders import as_maps
from fewshot.heads import Head, learned_parts
from fewshot.training._augment import Augment
from fewshot.training._config import TrainConfig
from fewshot.training._feed import Feed
from fewshot.training._objective import OBJECTIVES, Objective, Problem


class Learner(nn.Module):
    """Maps a batch to its loss. This is the module that is optimised, and that DDP wraps."""

    def __init__(
        self, encoder: nn.Module, objective: Objective, config: TrainConfig, device: torch.device
    ) -> None:
        super().__init__()
        self.encoder, self.objective = encoder, objective
        runner = cast(nn.Module, torch.compile(encoder)) if config.compile else encoder
        self._embed = partial(encode, runner)  # so that it is not a submodule a second time
        self._bfloat16 = (
            device.type == "cuda" and config.bfloat16 and torch.cuda.is_bf16_supported(False)
        )

    def forward(self, inputs: Any, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Embed supports and queries in one pass: two through batch norm would break DDP."""
        if self._bfloat16:
            with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
                rows = self._embed(inputs, len(indices))
        else:
            rows = self._embed(inputs, len(indices))
        return self.objective(as_maps(self.encoder, inputs, widen(rows)), indices)


def make_objective(encoder: nn.Module, head: Head, feed: Feed, config: TrainConfig) -> Objective:
    """Return the objective that ``config`` names, having checked that it has work to do."""
    learned = {p for p in learned_parts(head).parameters() if p.requires_grad}
    if not learned and not any(p.requires_grad for p in encoder.parameters()):
        raise ValueError("the encoder has nothing to train; unfreeze some of its parameters")
    shapes = cache(partial(_map_shapes, encoder, feed, config))
    if config.crop_sizes:
        shapes()  # fail now, not when a size is reached
    objective = OBJECTIVES[config.objective](
        Problem(config, head, feed.codes, shapes, partial(feed.embeddings, encoder))
    )
    if not learned <= set(objective.parameters()):
        raise ValueError("a head with parameters is only trained with objective='episodes'")
    return objective


def _map_shapes(encoder: nn.Module, feed: Feed, config: TrainConfig) -> list[tuple[int, ...]]:
    """Embed two items at each size that training will use."""
    inputs, shapes = feed.sample(), []
    batches = [Augment()(inputs, size=side) for side in set(config.crop_sizes)] or [inputs]
    with in_mode(encoder, training=False):
        for batch in batches:
            shapes.append(tuple(as_maps(encoder, batch, encode(encoder, batch, 2)).shape[1:]))
    return shapes
