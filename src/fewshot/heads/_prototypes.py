"""The nearest class mean."""

from dataclasses import dataclass

from torch import Tensor

from fewshot._core import full_precision, squared_distances, unit
from fewshot.heads._head import class_means, head, support_mean


def _rank(support: Tensor, weights: Tensor, query: Tensor) -> Tensor:
    """Return scores that order each query's classes as :func:`prototypes` does.

    Leaving out the term that all of a query's logits share, it reads the queries once, not thrice.
    """
    means = NearestMean.fit(support, weights)
    halfway = means.origin + means.centres / 2
    return (means.centres @ query.mT - (means.centres * halfway).sum(-1, keepdim=True)).mT


@head(transductive=False, ranking=_rank)
def prototypes(
    support: Tensor,
    weights: Tensor,
    query: Tensor,
    *,
    scale: float | Tensor = 1.0,
    normalize: bool = False,
) -> Tensor:
    r"""Prototypical Networks (Snell, Swersky and Zemel, 2017).

    The logit of class :math:`n` is :math:`-s \lVert q - c_n \rVert^2`, where :math:`c_n` is the
    weighted mean of its support.

    Args:
        support: ``(*, S, D)``.
        weights: ``(*, S, N)``.
        query: ``(*, Q, D)``.
        scale: :math:`s`, a number or a learned tensor.
        normalize: Put all rows on the unit sphere first.

    Returns:
        ``(*, Q, N)`` logits.

    Example:
        >>> import torch
        >>> support = torch.tensor([[0.0, 0.0], [4.0, 0.0]])
        >>> prototypes(support, torch.eye(2), torch.tensor([[1.0, 0.0]]))
        tensor([[-1., -9.]])
    """
    if normalize:
        support, query = unit(support), unit(query)
    return -scale * NearestMean.fit(support, weights).distances(query)


@dataclass(frozen=True)
class NearestMean:
    """Class means, found once, as offsets from an origin among them: that keeps distances exact."""

    origin: Tensor
    centres: Tensor

    @classmethod
    def fit(cls, support: Tensor, weights: Tensor) -> "NearestMean":
        """Average ``(*, S, D)`` rows by their ``(*, S, N)`` weights."""
        origin = support_mean(support, weights).detach()
        return cls(origin, class_means(support - origin, weights))

    @classmethod
    def of(cls, means: Tensor) -> "NearestMean":
        """Take ``(N, D)`` means that are known."""
        return cls(origin := means.mean(0), means - origin)

    def distances(self, query: Tensor) -> Tensor:
        """Map ``(*, Q, D)`` rows to their ``(*, Q, N)`` squared distances."""
        with full_precision(query.device):
            rows = query - self.origin
            return squared_distances(rows, self.centres.to(rows.dtype))
