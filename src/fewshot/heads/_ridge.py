"""Ridge regression onto the labels."""

import torch
from torch import Tensor

from fewshot._core import in_float64
from fewshot.heads._head import class_means, head, real_rows


@head(transductive=False)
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
    real = real_rows(weights)
    origin, prior = class_means(support, real), class_means(weights, real)
    x, y = (support - origin) * real, (weights - prior) * real
    dual = x.shape[-2] <= x.shape[-1]
    # Centring leaves the Gram matrix singular, and float32 would lose a small alpha beside it.
    x64, y64 = in_float64(x), in_float64(y)
    gram = x64 @ x64.mT if dual else x64.mT @ x64
    alpha = alpha.to(gram.device) if isinstance(alpha, Tensor) else alpha
    system = gram + alpha * torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)
    factor = torch.linalg.cholesky_ex(system).L
    solution = torch.cholesky_solve(y64 if dual else x64.mT @ y64, factor)
    coefficients: Tensor = (x64.mT @ solution if dual else solution).to(x)
    return scale * ((query - origin) @ coefficients + prior)
