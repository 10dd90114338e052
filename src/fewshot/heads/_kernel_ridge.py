"""Kernel ridge regression onto the labels, blended with class means in the kernel's space."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fewshot._core import full_precision, in_float64, squared_distances
from fewshot.heads._evidence import centred_labels, layer_gains, regularized
from fewshot.heads._head import class_means, class_shares, head, real_rows

ALPHA = 0.02
BLEND = 2.0
SHARPNESS = 0.3


@head(transductive=False)
def kernel_ridge(
    support: Tensor,
    weights: Tensor,
    query: Tensor,
    *,
    alpha: float = ALPHA,
    blend: float = BLEND,
    sharpness: float = SHARPNESS,
    widths: Sequence[int] | None = None,
    scale: float | Tensor = 1.0,
) -> Tensor:
    r"""Kernel ridge regression, with a Gaussian kernel whose width is set by the support.

    The kernel is :math:`k(x, x') = \exp(-\gamma \sum_g w_g d_g / s_g)`. Here :math:`d_g` is the
    squared distance within layer :math:`g` of the embedding, :math:`s_g` its mean over pairs of
    supports, and the weights :math:`w` sum to 1. They are learned from the support, by the
    marginal likelihood of a Gaussian process.

    Regression onto the centred labels, as scikit-learn's ``KernelRidge(alpha)`` does it, maps a
    query to a point :math:`f` among the one-hot corners :math:`e_n`. The logit of class :math:`n`
    is :math:`-s\,(\lVert f - e_n \rVert^2 + \beta \lVert \phi(q) - \mu_n \rVert^2)`, where
    :math:`\mu_n` is the mean of its support in the kernel's space.

    Args:
        support: ``(*, S, D)``.
        weights: ``(*, S, N)``.
        query: ``(*, Q, D)``.
        alpha: The ridge; positive.
        blend: :math:`\beta`.
        sharpness: :math:`\gamma`. The classifier uses 1 for texts.
        widths: Of the layers that lie side by side in ``D``. By default it is one layer.
        scale: :math:`s`.

    Example:
        >>> support = torch.tensor([[-2.0], [2.0], [0.0]])  # both classes have their mean at 0
        >>> weights = torch.tensor([[1.0, 0.0], [1.0, 0.0], [0.0, 1.0]])
        >>> kernel_ridge(support, weights, torch.tensor([[1.7], [0.2]])).argmax(-1)
        tensor([0, 1])
    """
    if not (alpha > 0 and sharpness > 0 and blend >= 0):
        raise ValueError(
            "alpha and sharpness must be positive and blend at least 0, "
            f"got {alpha}, {sharpness} and {blend}"
        )
    gains = layer_gains(support, weights, widths or [support.shape[-1]], alpha, sharpness)
    return -scale * KernelRidge.fit(support, weights, gains, alpha).distances(query, blend)


@dataclass(frozen=True)
class KernelRidge:
    """The method, solved once for a support.

    Attributes:
        support: ``(*, S, D)``.
        weights: ``(*, S, N)``.
        gains: ``(*, 1, D)`` factors on the features, after which the kernel is ``exp(-d)``.
        coefficients: ``(*, S, N)`` of the regression.
        closeness: ``(*, 1, N)`` mean kernel within each class.
    """

    support: Tensor
    weights: Tensor
    gains: Tensor
    coefficients: Tensor
    closeness: Tensor

    @classmethod
    def fit(
        cls, support: Tensor, weights: Tensor, gains: Tensor, alpha: float = ALPHA
    ) -> "KernelRidge":
        """Solve in float64, since near-copies among the examples leave only the ridge."""
        gram = kernel(support, support, weights, gains)
        shares = class_shares(weights)
        closeness = (gram @ shares * shares).sum(-2, keepdim=True)
        factor = torch.linalg.cholesky_ex(regularized(gram, weights, alpha)).L
        coefficients = torch.cholesky_solve(in_float64(centred_labels(weights)), factor)
        return cls(support, weights, gains, coefficients.to(support), closeness)

    def distances(self, query: Tensor, blend: float = BLEND) -> Tensor:
        """Map ``(*, Q, D)`` rows to ``(*, Q, N)``."""
        with full_precision(query.device):
            similar = kernel(query.to(self.support.dtype), self.support, self.weights, self.gains)
            present = (self.weights.sum(-2, keepdim=True) != 0).to(similar.dtype)
            points = similar @ self.coefficients + present / present.sum(-1, keepdim=True)
            return blended(points, similar @ class_shares(self.weights), self.closeness, blend)


def kernel(rows: Tensor, support: Tensor, weights: Tensor, gains: Tensor) -> Tensor:
    """Return the ``(*, Q, S)`` kernel between rows and the support."""
    return torch.exp(-apart(rows, support, weights, gains))


def apart(rows: Tensor, support: Tensor, weights: Tensor, gains: Tensor) -> Tensor:
    """Return the ``(*, Q, S)`` squared distances in the kernel's exponent."""
    origin = class_means(support, real_rows(weights)).detach()
    return squared_distances((rows - origin) * gains, (support - origin) * gains)


def blended(points: Tensor, similar: Tensor, closeness: Tensor, blend: float = BLEND) -> Tensor:
    """Return distances from the regression's output and the mean kernel to each class."""
    to_corners = (points * points).sum(-1, keepdim=True) - 2 * points + 1
    return (to_corners + blend * (1 - 2 * similar + closeness)).relu()
