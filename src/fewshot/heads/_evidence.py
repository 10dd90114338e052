"""How much each layer of an embedding counts in a kernel, as the examples themselves say."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fewshot._core import in_float64, squared_distances
from fewshot.heads._head import class_means, real_rows

_PRIOR_POWER = 1.2  # layers that spread the examples further, the late ones, start with more
_PRIOR_PRECISION = 0.3
_N_STEPS = 25
_STEP_SIZE = 0.2


def layer_gains(
    support: Tensor,
    weights: Tensor,
    widths: Sequence[int],
    alpha: float,
    sharpness: float,
    shares: Tensor | None = None,
) -> Tensor:
    """Return ``(*, 1, D)`` factors, ``sqrt(sharpness w_g / s_g)`` on each feature of layer ``g``.

    The ``shares`` ``w`` are learned, unless they are given.
    """
    if sum(widths) != support.shape[-1]:
        raise ValueError(f"widths must sum to D = {support.shape[-1]}, got {list(widths)}")
    real = real_rows(weights)
    layers = ((support - class_means(support, real)) * real).split(list(widths), -1)
    # The mean squared distance between two rows is twice their variance.
    n_others = (real.sum((-2, -1)) - 1).clamp_min(1)
    spreads = torch.stack([2 * (x * x).sum((-2, -1)) / n_others for x in layers], -1)
    spreads = spreads.masked_fill(spreads == 0, 1.0) / sharpness
    if len(widths) == 1:
        shares = torch.ones_like(spreads)
    elif shares is None:
        with torch.no_grad():
            apart = torch.stack([squared_distances(x, x) for x in layers], -3)
            start = _PRIOR_POWER * spreads.log()
            shares = _likeliest(apart / spreads[..., None, None], weights, start, alpha)
    gains = (shares / spreads).sqrt().unsqueeze(-2).split(1, -1)
    return torch.cat([g.expand(*g.shape[:-1], n) for g, n in zip(gains, widths, strict=True)], -1)


def centred_labels(weights: Tensor) -> Tensor:
    """Take from each row of labels an equal share for every class that is present."""
    present = (weights.sum(-2, keepdim=True) != 0).to(weights.dtype)
    return weights - real_rows(weights) * present / present.sum(-1, keepdim=True)


def regularized(gram: Tensor, weights: Tensor, alpha: float) -> Tensor:
    """Return ``gram + alpha I`` in float64, with padding cut off from the examples."""
    real = real_rows(weights)
    system = in_float64(gram * (real * real.mT))
    system.diagonal(dim1=-2, dim2=-1).add_(alpha)
    return system


def _likeliest(apart: Tensor, weights: Tensor, start: Tensor, alpha: float) -> Tensor:
    """Move the ``(*, G)`` logits of the layers' shares from ``start``, by Adam.

    Each class's column of labels is one draw of a Gaussian process, with an amplitude that is
    solved for. The gradient is written out: that is faster, and works under inference_mode.
    """
    labels = in_float64(centred_labels(weights))
    n_rows = real_rows(weights).sum((-2, -1), keepdim=True)
    n_draws = (weights.sum(-2, keepdim=True) != 0).sum(-1, keepdim=True) - 1
    informative = n_rows > n_draws + 1  # with one example per class, labels say nothing
    factor, n_rows = (0.5 * n_draws * informative).to(labels.device), n_rows.to(labels.device)
    real = real_rows(weights) * real_rows(weights).mT
    logits, mean, square = start, torch.zeros_like(start), torch.zeros_like(start)
    for step in range(1, _N_STEPS + 1):
        shares = logits.softmax(-1)
        gram = torch.exp(-(shares[..., None, None] * apart).sum(-3)) * real
        inverse = torch.cholesky_inverse(
            torch.linalg.cholesky_ex(regularized(gram, weights, alpha)).L
        )
        solved = inverse @ labels
        misfit = (labels * solved).sum((-2, -1), keepdim=True).clamp_min(1e-12)
        by_gram = factor * (inverse - n_rows * solved @ solved.mT / misfit)
        by_share = -((by_gram.to(gram) * gram).unsqueeze(-3) * apart).sum((-2, -1))
        gradient = shares * (by_share - (shares * by_share).sum(-1, keepdim=True))
        gradient = gradient + _PRIOR_PRECISION * (logits - start)
        mean, square = mean.lerp(gradient, 0.1), square.lerp(gradient * gradient, 0.001)
        spread = (square / (1 - 0.999**step)).sqrt() + 1e-8
        logits = logits - _STEP_SIZE * mean / (1 - 0.9**step) / spread
    return logits.softmax(-1)
