"""Classification among all training classes."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewshot._core import loss_and_accuracy, unit
from fewshot.training._objective import Objective, Problem

_GRID = 2


class ClassLoss(Objective, name="classes"):
    """Cross-entropy of a cosine classifier over all training classes, on every item.

    Maps are averaged to 2 x 2, so that the classifier fits crops of any size, and go through a
    batch norm without parameters.
    """

    labels: Tensor

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        config, shapes = problem.config, problem.shapes()
        channels, height, width = max(shapes)
        if any(shape[0] != channels for shape in shapes):
            raise ValueError(
                "the embedding's width changes with crop_sizes, so one classifier cannot serve "
                "them all; end the encoder in adaptive pooling, or leave out crop_sizes"
            )
        self._grid, self._scale = (min(height, _GRID), min(width, _GRID)), config.scale
        self.register_buffer("labels", problem.labels, persistent=False)
        shape = int(problem.labels.max()) + 1, channels * self._grid[0] * self._grid[1]
        directions = torch.randn(shape, generator=torch.Generator().manual_seed(config.seed))
        self.directions = nn.Parameter(unit(directions))

    def forward(self, embeddings: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Classify supports and queries alike."""
        rows = F.adaptive_avg_pool2d(embeddings, self._grid).flatten(1)
        rows = F.batch_norm(rows, None, None, training=True)
        cosines = unit(rows) @ unit(self.directions.to(rows.dtype)).T
        return loss_and_accuracy(self._scale * cosines, self.labels[indices])
