"""Heads that also learn from an episode's unlabelled queries.

All run a fixed number of steps, so an episode's result does not depend on the others in the
batch, and nothing waits for the device.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fewshot._checks import check_integers
from fewshot._geometry import squared_distances, unit
from fewshot.heads._contract import class_means, drop_absent, head, support_mean


@head
def soft_kmeans(
    support: Tensor, weights: Tensor, query: Tensor, *, n_steps: int = 10, scale: float = 10.0
) -> Tensor:
    r"""Soft k-means from the prototypes (Ren et al., 2018). Transductive.

    Each step labels the queries with :math:`\mathrm{softmax}_n(-s \lVert q - c_n \rVert^2)`,
    then takes the weighted means of support and queries together.

    Args:
        support: ``(*, S, D)``.
        weights: ``(*, S, N)``.
        query: ``(*, Q, D)``.
        n_steps: With 0 this is :func:`prototypes`.
        scale: :math:`s`. The default suits unit-length embeddings.

    Example:
        >>> soft_kmeans(torch.eye(2), torch.eye(2), torch.eye(2).flip(0)).argmax(-1)
        tensor([1, 0])
    """
    check_integers(0, n_steps=n_steps)
    rows = torch.cat([support, query], -2) - support_mean(support, weights)
    support, query = rows.split([support.shape[-2], query.shape[-2]], -2)
    logits = -scale * squared_distances(query, class_means(support, weights))
    for _ in range(n_steps):
        labels = torch.cat([weights, drop_absent(logits, weights).softmax(-1)], -2)
        logits = -scale * squared_distances(query, class_means(rows, labels))
    return logits


@head
def bd_cspn(
    support: Tensor, weights: Tensor, query: Tensor, *, scale: float = 10.0, shift: bool = True
) -> Tensor:
    r"""Prototype rectification (BD-CSPN; Liu, Song and Qin, 2020). Transductive.

    Rows are normalised, and the queries are shifted to the support's mean. Each joins its nearest
    class, whose prototype becomes the mean of its members weighted by :math:`e^{s \cos}`. Logits
    are :math:`s` times the cosine to these prototypes.

    Args:
        support: ``(*, S, D)``.
        weights: ``(*, S, N)``.
        query: ``(*, Q, D)``.
        scale: :math:`s`.
        shift: Score the shifted queries. With ``False`` the shift serves only to rectify.

    Example:
        >>> bd_cspn(torch.eye(2), torch.eye(2), torch.eye(2).flip(0)).argmax(-1)
        tensor([1, 0])
    """
    centres, query = _rectify(support, weights, query, scale, shift)
    return scale * unit(query) @ unit(centres).mT


@head
def laplacian_shot(
    support: Tensor,
    weights: Tensor,
    query: Tensor,
    *,
    n_steps: int = 20,
    n_neighbors: int = 3,
    strength: float = 0.7,
    shift: bool = True,
) -> Tensor:
    r"""LaplacianShot (Ziko et al., 2020). Transductive.

    From the squared distances :math:`a` to prototypes rectified as in :func:`bd_cspn` with
    scale 1, it repeats :math:`Y \leftarrow \mathrm{softmax}(-a + \lambda W Y)`, where :math:`W`
    marks each query's nearest queries.

    Args:
        support: ``(*, S, D)``.
        weights: ``(*, S, N)``.
        query: ``(*, Q, D)``.
        n_steps: Updates of :math:`Y`.
        n_neighbors: Neighbours of a query, itself not counted.
        strength: :math:`\lambda`.
        shift: As in :func:`bd_cspn`.

    Example:
        >>> query = torch.eye(2).repeat(4, 1)
        >>> laplacian_shot(torch.eye(2), torch.eye(2), query).argmax(-1)
        tensor([0, 1, 0, 1, 0, 1, 0, 1])
    """
    check_integers(0, n_steps=n_steps, n_neighbors=n_neighbors)
    centres, query = _rectify(support, weights, query, 1.0, shift)
    origin = query.mean(-2, keepdim=True)
    query, centres = query - origin, centres - origin
    logits = unary = drop_absent(-squared_distances(query, centres), weights)
    n_queries = query.shape[-2]
    itself = torch.eye(n_queries, dtype=torch.bool, device=query.device)
    apart = squared_distances(query, query).masked_fill(itself, torch.inf)
    nearest = apart.topk(min(n_neighbors, max(n_queries - 1, 0)), largest=False).indices
    affinity = torch.zeros_like(apart).scatter(-1, nearest, strength)
    for _ in range(n_steps):
        logits = unary + (logits.mT.softmax(-2) @ affinity.mT).mT
    return logits


def _rectify(
    support: Tensor, weights: Tensor, query: Tensor, scale: float, shift: bool
) -> tuple[Tensor, Tensor]:
    """Return BD-CSPN's prototypes, and the queries to score against them."""
    support, query = unit(support), unit(query)
    shifted = query + (support_mean(support, weights) - query.mean(-2, keepdim=True))
    rows = torch.cat([support, shifted], -2)
    cosines = unit(rows) @ unit(class_means(support, weights)).mT
    guesses = drop_absent(cosines[..., support.shape[-2] :, :], weights).argmax(-1, keepdim=True)
    members = torch.cat(
        [weights, guesses == torch.arange(weights.shape[-1], device=query.device)], -2
    )
    return class_means(
        rows, members * torch.exp(scale * (cosines - 1))
    ), shifted if shift else query


@head
def tim(
    support: Tensor,
    weights: Tensor,
    query: Tensor,
    *,
    n_steps: int = 100,
    learning_rate: float = 1e-3,
    scale: float = 15.0,
    support_weight: float = 0.1,
    conditional_weight: float = 0.1,
) -> Tensor:
    r"""Transductive information maximisation (TIM-GD; Boudiaf et al., 2020). Not differentiable.

    A cosine classifier starts at the prototypes of the normalised support, and Adam minimises
    :math:`\lambda\,\mathrm{CE} - H(Y) + \alpha H(Y \mid X)`: cross-entropy on the support, less
    the mutual information on the queries. :math:`H(Y)` favours balanced classes.

    Args:
        support: ``(*, S, D)``.
        weights: ``(*, S, N)``.
        query: ``(*, Q, D)``.
        n_steps: Steps of Adam.
        learning_rate: Their size.
        scale: Factor on the cosines.
        support_weight: :math:`\lambda`.
        conditional_weight: :math:`\alpha`.

    Example:
        >>> tim(torch.eye(2), torch.eye(2), torch.eye(2).flip(0)).argmax(-1)
        tensor([1, 0])
    """
    check_integers(0, n_steps=n_steps)
    sizes = [support.shape[-2], query.shape[-2]]
    rows, weights = unit(torch.cat([support, query], -2)).detach(), weights.detach()
    centres = class_means(rows[..., : sizes[0], :], weights)
    # Classes lie along axis -2 from here on, so that reductions over them are vectorised.
    labels = support_weight * weights.mT / weights.sum((-2, -1), keepdim=True)
    mass, absent = labels.sum(-2, keepdim=True), weights.mT.sum(-1, keepdim=True) == 0
    columns, tiny = rows.mT.contiguous(), torch.finfo(rows.dtype).tiny
    mean, square = torch.zeros_like(centres), torch.zeros_like(centres)
    for step in range(1, n_steps + 1):
        # The gradient is written out: that is faster, and works under inference_mode.
        length = torch.linalg.vector_norm(centres, dim=-1, keepdim=True).clamp_min(1e-12)
        cosines = centres @ columns / length
        on_support, p = (
            (scale * cosines).masked_fill(absent, -torch.inf).softmax(-2).split(sizes, -1)
        )
        by_p = p.mean(-1, keepdim=True).add(tiny).log() - conditional_weight * p.add(tiny).log()
        on_query = p * (by_p - (p * by_p).sum(-2, keepdim=True)) / sizes[1]
        by_cosine = torch.cat([on_support * mass - labels, on_query], -1) * (scale / length)
        radial = (by_cosine * cosines).sum(-1, keepdim=True) / length
        gradient = (by_cosine @ rows).addcmul_(centres, radial, value=-1)
        mean.lerp_(gradient, 0.1)
        square.lerp_(gradient * gradient, 0.001)
        spread = square.div(1 - 0.999**step).sqrt_().add_(1e-8)
        centres.addcdiv_(mean, spread, value=-learning_rate / (1 - 0.9**step))
    return scale * rows[..., sizes[0] :, :] @ unit(centres).mT


@head
def pt_map(
    support: Tensor,
    weights: Tensor,
    query: Tensor,
    *,
    n_steps: int = 20,
    learning_rate: float = 0.2,
    scale: float = 10.0,
    power: float = 0.5,
    normalize: bool = True,
) -> Tensor:
    r"""PT-MAP (Hu, Gripon and Pateux, 2021). Transductive, and assumes balanced queries.

    Features are raised to a power, with negative ones keeping their sign. Each step shares the
    queries equally among the classes by optimal transport (50 Sinkhorn iterations), then moves
    each centre towards the mean of its support and its share.

    Args:
        support: ``(*, S, D)``.
        weights: ``(*, S, N)``.
        query: ``(*, Q, D)``.
        n_steps: Moves of the centres.
        learning_rate: The share of the way that a centre moves.
        scale: Factor on the squared distances in the transport.
        power: The exponent.
        normalize: After the power, normalise, centre on the episode, and normalise again.

    Example:
        >>> pt_map(torch.eye(2), torch.eye(2), torch.eye(2).flip(0)).argmax(-1)
        tensor([1, 0])
    """
    check_integers(0, n_steps=n_steps)
    sizes = [support.shape[-2], query.shape[-2]]
    rows = torch.cat([support, query], -2)
    rows = rows.sign() * (rows.abs() + 1e-6).pow(power)
    rows = unit(rows) if normalize else rows
    rows = rows - class_means(rows, F.pad(weights.sum(-1), (0, sizes[1]), value=1.0)[..., None])
    rows = unit(rows) if normalize else rows
    support, query = rows.split(sizes, -2)
    absent = weights.mT.sum(-1, keepdim=True) == 0

    def transport(centres: Tensor) -> Tensor:
        # In logarithms, since exp(-scale * distance) underflows for whole rows.
        plan = (-scale * squared_distances(centres, query)).masked_fill(absent, -torch.inf)
        for _ in range(50):
            plan = plan.log_softmax(-2).log_softmax(-1).masked_fill(absent, -torch.inf)
        return plan.log_softmax(-2).mT

    centres = class_means(support, weights)
    for _ in range(n_steps):
        labels = torch.cat([weights, transport(centres).exp()], -2)
        centres = centres.lerp(class_means(rows, labels), learning_rate)
    return transport(centres)
