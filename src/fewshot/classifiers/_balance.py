"""Offsets that let every class count equally, however many examples it has.

Regression favours a large class, because most of the examples near any input belong to it. The
remedy is to add an offset to each class's distance. The offsets depend only on the sizes of the
classes, so they can be fitted even when the small classes have very few examples.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from fewshot.classifiers._scorers import LeftOut, Support
from fewshot.heads import BLEND

_SCALE = 3.0  # The factor on the distances while fitting. The result hardly depends on it.
_MAX_SLOPE = 3.0
# A class with one example cannot be left out, so its slope cannot be fitted. With N classes, it is
# _SINGLE_SLOPE + _SINGLE_SLOPE_BY_CLASSES / N. Both were chosen on validation data.
_SINGLE_SLOPE = 0.2
_SINGLE_SLOPE_BY_CLASSES = 0.5
_BISECTION_STEPS = 20
_MAX_ROWS_PER_CLASS = 200
_MAX_DISTANCES = 1 << 22


def fit_offsets(
    support: Support, left_out: Iterable[LeftOut], closeness: Tensor, mean_sizes: Tensor
) -> Tensor:
    """Return the ``(N,)`` offsets. The least of them is 0.

    Args:
        support: The examples. At least one class must have two of them.
        left_out: The distances that the examples get when they are left out, without offsets.
        closeness: The ``(N,)`` mean of the kernel over all pairs in each class's mean.
        mean_sizes: The ``(N,)`` numbers of examples in those means.
    """
    is_testable = support.counts_without_label_names() > 1
    noise = measure_noise(support, closeness, mean_sizes)
    distances, columns = _sample(support, left_out)
    distances = distances - noise / (mean_sizes - 1).clamp_min(1)

    # A class with one example is never the right answer here, so it would mislead the fit.
    distances = distances.masked_fill(~is_testable, torch.inf)
    log_counts = support.counts.to(distances).log()
    slope = 0.0
    if support.counts[is_testable].min() < support.counts.max():
        slope = _fit_slope(distances, columns, log_counts)
    # The fitted slope holds only among the sizes that it was fitted on. It can be steep merely
    # because the largest class is the widest one, as it is after two classes were merged.
    fitted_log_counts = log_counts.clamp_min(log_counts[is_testable].min())
    single_slope = _SINGLE_SLOPE + _SINGLE_SLOPE_BY_CLASSES / support.n_classes
    by_size = slope * fitted_log_counts - single_slope * (fitted_log_counts - log_counts)
    offsets = by_size - noise / mean_sizes
    return offsets - offsets.min()


def measure_noise(support: Support, closeness: Tensor, mean_sizes: Tensor) -> Tensor:
    """Return the noise of the classes. A mean of n examples seems farther away by noise / n."""
    variances = (1 - closeness) * mean_sizes / (mean_sizes - 1).clamp_min(1)
    return BLEND * variances[support.counts_without_label_names() > 1].mean()


def _sample(support: Support, left_out: Iterable[LeftOut]) -> tuple[Tensor, Tensor]:
    """Return the distances and true columns of a bounded number of examples from each class."""
    affordable = max(2, _MAX_DISTANCES // support.n_classes**2)
    is_sampled = support.ranks < min(affordable, _MAX_ROWS_PER_CLASS)
    sampled_distances = []
    sampled_rows = []
    for distances, rows in left_out:
        sampled_distances.append(distances[is_sampled[rows]])
        sampled_rows.append(rows[is_sampled[rows]])
    return torch.cat(sampled_distances), support.example_columns[torch.cat(sampled_rows)]


def _fit_slope(distances: Tensor, columns: Tensor, log_counts: Tensor) -> float:
    """Find the factor on the log counts that gives the lowest class-balanced cross-entropy.

    At that slope, the log count that the softmax expects equals that of the true class, on average
    over the classes. The expected value falls as the slope rises, so bisection finds the point.
    """
    weights = 1 / columns.bincount()[columns].to(distances)
    excess_over_true = log_counts - log_counts[columns, None]
    low = 0.0
    high = _MAX_SLOPE
    for _ in range(_BISECTION_STEPS):
        slope = (low + high) / 2
        probabilities = (-_SCALE * (distances + slope * log_counts)).softmax(1)
        expected_excess = (probabilities * excess_over_true).sum(1)
        if float((weights * expected_excess).sum()) > 0:
            low = slope
        else:
            high = slope
    return low
