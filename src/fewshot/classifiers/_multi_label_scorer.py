"""From embeddings to a probability for each label, when an item may have any number of labels.

Kernel ridge regression gives each label a score. The scores that the examples get when they are
left out in turn then show how a score becomes a probability, and where to put the threshold.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fewshot._core import full_precision, in_float64
from fewshot._fitted import Examples, Scorer, Solution, group_near_copies
from fewshot.classifiers._landmarks import Nystrom, count_landmarks, draw_from_classes, make_kernel
from fewshot.heads import ALPHA, SHARPNESS, fit_gains

# The Gaussian prior on the slope and the intercept that turn a score into a logit. At its mean, a
# score of one half gives a probability of one half.
_PRIOR_MEAN = (8.0, -4.0)
_PRIOR_PRECISION = (0.1, 1.0)
_MIN_SLOPE = 1.0  # A higher score must never make a label less probable.
_N_NEWTON_STEPS = 15


class MultiLabelScorer(Scorer):
    """Gives a probability for each label.

    The solution holds these tensors:

    - ``landmarks``: the ``(M, D)`` embeddings that inputs are compared with. They are all the
      examples and names, or a sample if those are many.
    - ``gains``: the ``(1, D)`` factors on the features in the kernel.
    - ``coefficients`` and ``intercepts``: the ``(M, N)`` and ``(N,)`` terms of each label's logit.
    - ``name_weights``: for pictures, the ``(N, D)`` linear term from the labels' names, if any.
    - ``threshold``: the probability from which a label should be given.
    - ``left_out_decisions``: the ``(S, N)`` labels that the examples get when they are left out.
    """

    def __init__(self, examples: Examples, solution: Solution) -> None:
        super().__init__(examples, solution)
        self._kernel = make_kernel(solution["landmarks"], solution["gains"])

    def score(self, embeddings: Tensor) -> dict[str, Tensor]:
        """Map ``(B, D)`` embeddings to the ``(B, N)`` probabilities of the labels."""
        with full_precision(embeddings.device):
            scores = self._kernel(embeddings) @ self.solution["coefficients"]
            if "name_weights" in self.solution:
                scores = scores + embeddings @ self.solution["name_weights"].T
            return {"probabilities": torch.sigmoid(scores + self.solution["intercepts"])}

    def measure_doubt(self, embeddings: Tensor) -> Tensor:
        """Add up the variances of the labels, each of which is highest at a probability of 1/2."""
        probabilities = self.score(embeddings)["probabilities"]
        return (probabilities * (1 - probabilities)).sum(1)


def solve_labels(
    embeddings: Tensor,
    targets: Tensor,
    widths: Sequence[int],
    n_examples: int,
    names: Tensor | None = None,
    spreads: Tensor | float = 1.0,
) -> Solution:
    """Return the solution of a :class:`MultiLabelScorer`.

    Args:
        embeddings: The ``(S, D)`` examples, which may be followed by the names of labels.
        targets: ``(S, N)`` floats, which are 1 where a row has a label and 0 elsewhere.
        widths: The widths of the parts of an embedding that should count equally.
        n_examples: The number of rows that are examples.
        names: For pictures, the ``(N, D)`` embeddings of the labels' names. A code has zeros.
        spreads: What to divide the features by.
    """
    n_landmarks = count_landmarks(targets.shape[1])
    rows = draw_from_classes(embeddings, _find_rarest_labels(targets), n_landmarks)
    landmarks = embeddings[rows]
    shares = landmarks.new_full((len(widths),), 1 / len(widths))
    one_class = landmarks.new_ones(len(landmarks), 1)
    gains = fit_gains(landmarks / spreads, one_class, widths, ALPHA, SHARPNESS, shares) / spreads
    coefficients, left_out_scores = regress(embeddings, targets, landmarks, gains)

    # If only one row has a label, leaving it out says nothing about what that label's scores mean.
    targets = in_float64(targets)
    is_informative = targets.sum(0) > 1
    scores = left_out_scores[:n_examples]
    targets = targets[:n_examples]
    mask = is_informative.expand_as(targets)

    if names is not None:
        cosines = in_float64(embeddings @ names.T)
        centred = cosines - cosines.mean(0)
        name_slope = _fit_name_slope(centred, targets - scores)
        scores = scores + name_slope * centred
    slopes, intercepts = _calibrate(scores, targets, mask)
    probabilities = torch.sigmoid(scores * slopes + intercepts)
    threshold = _choose_threshold(probabilities[mask], targets[mask])
    of_names = {}
    if names is not None:
        of_names["name_weights"] = names * (name_slope * slopes[:, None]).to(names)
        intercepts = intercepts - name_slope * slopes * cosines.mean(0)
    return of_names | {
        "landmarks": landmarks,
        "gains": gains,
        "coefficients": (coefficients * slopes).to(landmarks),
        "intercepts": intercepts.to(landmarks),
        "threshold": threshold.to(landmarks),
        "left_out_decisions": (probabilities >= threshold).to(landmarks.device),
    }


def _fit_name_slope(cosines: Tensor, residuals: Tensor) -> float:
    """Return the factor with which the names best explain what the examples alone get wrong."""
    slope = (cosines * residuals).sum() / cosines.square().sum().clamp_min(1e-12)
    return max(0.0, float(slope))


def _find_rarest_labels(targets: Tensor) -> Tensor:
    """Return the column of each row's rarest label, or -1. Rare labels then get landmarks too."""
    frequencies = torch.where(targets > 0, targets.sum(0), torch.inf)
    return frequencies.argmin(1).masked_fill(targets.sum(1) == 0, -1)


def regress(
    embeddings: Tensor, targets: Tensor, landmarks: Tensor, gains: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the ``(M, N)`` coefficients, and the ``(S, N)`` scores of the rows when left out."""
    nystrom = Nystrom(embeddings, lambda rows: targets[rows], landmarks, gains)
    # A row's leverage is the weight of its own label in its score. Removing that part gives the
    # score that the row would get from a fit to the other rows.
    left_out_scores = []
    for rows in nystrom.list_batches():
        kernel = in_float64(nystrom.kernel_of(rows))
        leverages = nystrom.whiten(kernel).square().sum(0)[:, None]
        scores = kernel @ nystrom.coefficients
        left_out_scores.append((scores - leverages * in_float64(targets[rows])) / (1 - leverages))
    scores = torch.cat(left_out_scores)

    # Near copies are left out together, by their block of the same weights.
    groups = group_near_copies(embeddings, _find_rarest_labels(targets))
    for group in (groups.bincount() > 1).nonzero()[:, 0]:
        rows = (groups == group).nonzero()[:, 0]
        kernel = in_float64(nystrom.kernel_of(rows))
        whitened = nystrom.whiten(kernel)
        leverages = whitened.T @ whitened
        from_others = kernel @ nystrom.coefficients - leverages @ in_float64(targets[rows])
        identity = torch.eye(len(rows)).to(leverages)
        scores[rows.to(scores.device)] = torch.linalg.solve(identity - leverages, from_others)
    return nystrom.coefficients, scores


def _calibrate(scores: Tensor, targets: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return the ``(N,)`` slopes and intercepts that turn ``(S, N)`` scores into logits.

    A rare label has too few examples for a fit of its own. So one fit to all the labels comes
    first, and serves as the prior for each label's fit.
    """
    shared = fit_logistic(
        scores.reshape(-1, 1),
        targets.reshape(-1, 1),
        mask.reshape(-1, 1),
        prior_mean=scores.new_tensor([_PRIOR_MEAN]),
    )
    slopes, intercepts = fit_logistic(scores, targets, mask, prior_mean=shared).unbind(1)
    return slopes.clamp_min(_MIN_SLOPE), intercepts


def fit_logistic(scores: Tensor, targets: Tensor, mask: Tensor, prior_mean: Tensor) -> Tensor:
    """Fit a logistic curve to each column of ``(S, N)`` scores, by Newton's method.

    Only the entries in ``mask`` count. The result holds ``(N, 2)`` slopes and intercepts.
    """
    prior_precision = torch.diag(scores.new_tensor(_PRIOR_PRECISION))
    features = torch.stack([scores.T, torch.ones_like(scores.T)], 2)  # (N, S, 2)
    parameters = scores.new_zeros(scores.shape[1], 2)
    for _ in range(_N_NEWTON_STEPS):
        probabilities = torch.sigmoid(scores * parameters[:, 0] + parameters[:, 1])
        errors = torch.where(mask, probabilities - targets, 0).T[:, :, None]
        variances = torch.where(mask, probabilities * (1 - probabilities), 0).T[:, :, None]
        gradients = (features * errors).sum(1) + (parameters - prior_mean) @ prior_precision
        hessians = features.mT @ (features * variances) + prior_precision
        parameters = parameters - torch.linalg.solve(hessians, gradients[:, :, None])[:, :, 0]
    return parameters


def _choose_threshold(probabilities: Tensor, targets: Tensor) -> Tensor:
    """Return the threshold for the highest micro-F1, given flat probabilities and their truth.

    For calibrated probabilities, that threshold is half of the highest F1. This varies less from
    one set of examples to another than the place of the highest F1 does.
    """
    if not targets.any():
        return probabilities.new_tensor(0.5)
    order = probabilities.argsort(descending=True, stable=True)
    n_correct = targets[order].cumsum(0)
    n_given = torch.ones_like(n_correct).cumsum(0)
    f1_scores = 2 * n_correct / (n_given + targets.sum())
    return f1_scores.max() / 2
