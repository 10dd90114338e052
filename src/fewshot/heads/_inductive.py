"""Heads that answer each query by itself."""

import torch
from torch import Tensor

from fewshot._geometry import squared_distances, unit
from fewshot.heads._contract import class_means, head, support_mean


@head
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
        >>> support = torch.tensor([[0.0, 0.0], [4.0, 0.0]])
        >>> prototypes(support, torch.eye(2), torch.tensor([[1.0, 0.0]]))
        tensor([[-1., -9.]])
    """
    if normalize:
        support, query = unit(support), unit(query)
    origin = support_mean(support, weights).detach()
    centres = class_means(support - origin, weights)
    return -scale * squared_distances(query - origin, centres)


@head
def matching(
    support: Tensor, weights: Tensor, query: Tensor, *, scale: float | Tensor = 10.0
) -> Tensor:
    r"""Matching Networks (Vinyals et al., 2016), without full-context embeddings.

    A query attends to the support rows with :math:`\mathrm{softmax}_i(s \cos(q, x_i))`, and the
    logit of a class is the logarithm of the attention on its rows.

    Args:
        support: ``(*, S, D)``.
        weights: ``(*, S, N)``.
        query: ``(*, Q, D)``.
        scale: :math:`s`. The paper has 1, which makes the attention nearly flat.

    Example:
        >>> matching(torch.eye(2), torch.eye(2), torch.tensor([[0.1, 3.0]])).argmax(-1)
        tensor([1])
    """
    cosines = unit(query) @ unit(support).mT
    attention = (scale * cosines).masked_fill(weights.sum(-1).unsqueeze(-2) == 0, -torch.inf)
    return (attention.softmax(-1) @ weights).clamp_min(torch.finfo(weights.dtype).tiny).log()


@head
def ridge(
    support: Tensor,
    weights: Tensor,
    query: Tensor,
    *,
    alpha: float | Tensor = 1.0,
    scale: float | Tensor = 1.0,
) -> Tensor:
    r"""Ridge regression onto the labels (R2-D2; Bertinetto et al., 2019), with an intercept.

    With centred support :math:`X` and labels :math:`Y`, a centred query scores
    :math:`s\,(q X^\top (X X^\top + \alpha I)^{-1} Y + \bar y)`. This equals scikit-learn's
    ``Ridge(alpha)``, and solves the smaller of the ``S x S`` and ``D x D`` systems.

    Args:
        support: ``(*, S, D)``.
        weights: ``(*, S, N)``.
        query: ``(*, Q, D)``.
        alpha: The penalty on the squared coefficients; positive.
        scale: :math:`s`.

    Example:
        >>> ridge(torch.eye(2), torch.eye(2), torch.tensor([[1.0, 0.0]]))
        tensor([[0.7500, 0.2500]])
    """
    if not isinstance(alpha, Tensor) and not alpha > 0:
        raise ValueError(f"alpha must be positive, got {alpha}")
    real = (weights.sum(-1, keepdim=True) != 0).to(weights.dtype)
    origin, prior = class_means(support, real), class_means(weights, real)
    x, y = (support - origin) * real, (weights - prior) * real
    dual = x.shape[-2] <= x.shape[-1]
    # Centring leaves the Gram matrix singular, and float32 would lose a small alpha beside it.
    x64, y64 = x.double(), y.double()
    gram = x64 @ x64.mT if dual else x64.mT @ x64
    system = gram + alpha * torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)
    solution = torch.linalg.solve_ex(system, y64 if dual else x64.mT @ y64).result
    coefficients: Tensor = (x64.mT @ solution if dual else solution).to(x.dtype)
    return scale * ((query - origin) @ coefficients + prior)
