"""How good a set of logits is."""

import torch.nn.functional as F
from torch import Tensor

from fewshot._core._checks import check_shapes
from fewshot._core._geometry import in_float64, widen


def loss_and_accuracy(logits: Tensor, answers: Tensor) -> tuple[Tensor, Tensor]:
    """Score ``(Q, N)`` logits against ``(Q,)`` columns."""
    accuracy = (logits.detach().max(1).indices == answers).to(logits.dtype).mean()
    return F.cross_entropy(logits, answers), accuracy


def episode_accuracies(logits: Tensor, answers: Tensor, n_way: int) -> Tensor:
    """Return each episode's accuracy, or NaN where a query has no finite best score."""
    check_shapes(queries=(answers, "E Q"), logits=(logits, "E Q N"))
    if logits.shape[2] != n_way:
        raise ValueError(f"the head must score {n_way} classes, got {tuple(logits.shape)}")
    best, predictions = logits.max(2)
    return in_float64((predictions == answers).sum(1) + (0 * widen(best)).sum(1)) / answers.shape[1]
