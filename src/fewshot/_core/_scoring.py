"""The arithmetic that the loss, the heads and the classifier share.

It has three parts: the precision to compute in, distances between embeddings, and the loss and
accuracy of the resulting logits.
"""

from contextlib import AbstractContextManager, nullcontext
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from fewshot._core._checks import check_shapes

# Precision

# These devices need no trial, which could otherwise start CUDA or fall inside a CUDA graph.
_KNOWN_TO_HAVE_FLOAT64 = {"cpu": True, "cuda": True, "meta": True, "mps": False}


def full_precision(device: torch.device) -> AbstractContextManager[object]:
    """Suspend autocast, because its 16-bit products overflow or round small distances away."""
    # Torch raises an error if it is asked about autocast on the meta device.
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


def at_least_float32(rows: Tensor) -> Tensor:
    """Return ``rows`` in float32, unless they are in float64."""
    return rows if rows.dtype == torch.float64 else rows.float()


def has_float64(device: torch.device) -> bool:
    """Whether a device can hold float64 tensors. Apple's GPUs, for example, cannot."""
    if device.type in _KNOWN_TO_HAVE_FLOAT64:
        return _KNOWN_TO_HAVE_FLOAT64[device.type]
    if torch.compiler.is_compiling():
        # The compiler's tensors are fakes. A trial would always succeed, and would be cached.
        return True
    return _can_allocate_float64(device)


@cache
def _can_allocate_float64(device: torch.device) -> bool:
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except TypeError:
        return False
    return True


def in_float64(values: Tensor) -> Tensor:
    """Return ``values`` in float64. If their device lacks that type, they move to the CPU."""
    if not has_float64(values.device):
        values = values.cpu()
    return values.double()


# Distances


def l2_normalize(rows: Tensor) -> Tensor:
    """Scale rows to length 1. A row of zeros stays zero, and its gradient has an ordinary size."""
    lengths = torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
    return rows / lengths.masked_fill(lengths == 0, 1.0)


def squared_lengths(rows: Tensor) -> Tensor:
    """Map ``(*, B, D)`` rows to their ``(*, B)`` squared lengths."""
    if rows.requires_grad:
        # A norm has no derivative at zero, but this sum has derivatives of every order.
        return (rows * rows).sum(-1)
    # The norm is faster, because it needs no temporary as large as the rows.
    lengths = torch.linalg.vector_norm(rows, dim=-1)
    return lengths * lengths


def squared_distances(rows: Tensor, centres: Tensor) -> Tensor:
    """Map ``(*, Q, D)`` rows and ``(*, N, D)`` centres to ``(*, Q, N)`` squared distances.

    They are computed as ``|q|^2 - 2 q.c + |c|^2``, which needs no ``Q x N x D`` temporary. These
    terms cancel, and lose their precision, when the points are far from zero. So callers first
    subtract the mean of the support from both arguments.
    """
    distances = squared_lengths(rows).unsqueeze(-1) - distance_logits(rows, centres)
    return distances.relu()  # Rounding can leave a distance slightly below zero.


def distance_logits(rows: Tensor, centres: Tensor) -> Tensor:
    """Return ``2 q.c - |c|^2``: minus :func:`squared_distances`, without the term ``|q|^2``.

    That term is the same for all centres, so a softmax over the centres does not need it.
    """
    return rows @ (2 * centres).mT - squared_lengths(centres).unsqueeze(-2)


# Loss and accuracy


def loss_and_accuracy(logits: Tensor, answers: Tensor) -> tuple[Tensor, Tensor]:
    """Return the cross-entropy and accuracy of ``(Q, N)`` logits, given ``(Q,)`` right columns."""
    predictions = logits.detach().max(1).indices
    accuracy = (predictions == answers).to(logits.dtype).mean()
    return F.cross_entropy(logits, answers), accuracy


def episode_accuracies(logits: Tensor, answers: Tensor, n_way: int) -> Tensor:
    """Map ``(E, Q, N)`` logits and ``(E, Q)`` right columns to ``(E,)`` accuracies in float64.

    An episode's accuracy is NaN if the best logit of one of its queries is not finite.
    """
    check_shapes(queries=(answers, "E Q"), logits=(logits, "E Q N"))
    if logits.shape[2] != n_way:
        raise ValueError(
            f"the head must score {n_way} classes, but its logits have shape {tuple(logits.shape)}"
        )
    best_logits, predictions = logits.max(2)
    n_right = (predictions == answers).sum(1)
    # Zero times a finite number is zero, and zero times infinity or NaN is NaN. This marks the
    # failed episodes with no `if`, for which a GPU would have to wait.
    zero_or_nan = (0 * at_least_float32(best_logits)).sum(1)
    n_queries = answers.shape[1]
    return in_float64(n_right + zero_or_nan) / n_queries


def are_same_embedding(first: Tensor, second: Tensor) -> Tensor:
    """Mark the pairs of rows that differ no more than two embeddings of one input may."""
    tolerance = 2e-3 if first.is_cuda else 1e-5  # A GPU may multiply with 10 bits of precision.
    return (first - second).norm(dim=-1) <= tolerance * second.norm(dim=-1)
