"""Calibration, which gives a classifier its rule.

Calibration chooses the scale of the logits, and the distance beyond which an input is rejected. It
needs to know how the classifier treats new inputs. So it takes the distances of labelled inputs
that were not fitted, or of the examples when they are left out in turn.
"""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fewshot._rules import ClassRule
from fewshot._validation import Label, warn
from fewshot.classifiers._scorers import ClassScorer

DEFAULT_KEEP = 0.95

# Batches of (B, N) distances of examples that were not fitted, with their (B,) true columns.
HeldOutBatches = Iterable[tuple[Tensor, Tensor]]

_MAX_GAPS = 1 << 23  # This bounds the memory that fitting the scale takes. See _summarize.
_BISECTION_STEPS = 30
_LEAST_THRESHOLD = 1e-5  # This is a share of the usual gap between two classes.
# The chance that any class gets a threshold of its own although none needs one.
_CHANCE_OF_FALSE_FINDING = 0.2


@dataclass(frozen=True)
class Calibration:
    """The result of :meth:`PrototypicalClassifier.calibrate`.

    Attributes:
        scale: The factor on the logits. It is used in place of the classifier's own scale.
        threshold: An input is rejected if its squared distance to every class is above this.
        keep: The share of inputs from known classes that should be accepted. So ``1 - keep`` is
            the rate of false rejections.
        class_factors: ``(label, factor)`` for each class that needs a wider threshold, in order to
            accept the same share. The threshold of that class is multiplied by the factor.
    """

    scale: float
    threshold: float
    keep: float
    class_factors: tuple[tuple[Label, float], ...] = ()


def highest_keep(n_examples: int) -> float:
    """Return the highest share that a threshold from this many examples can promise to accept.

    A new input falls below the largest of n distances with probability n / (n + 1).
    """
    return n_examples / (n_examples + 1)


def count_items_needed(share: float) -> int:
    """Return the fewest items that can support a share, given that the next item may fail."""
    return math.ceil(round(share / (1 - share), 6))


def fit_rule(
    scorer: ClassScorer,
    batches: HeldOutBatches,
    keep: float,
    *,
    per_class: bool,
    equal_classes: bool = False,
    outsiders: Tensor | None = None,
    scale: float | None = None,
) -> ClassRule:
    """Calibrate on examples that were not fitted.

    Args:
        scorer: What measured their distances.
        batches: The distances and true columns of those examples.
        keep: The share of such examples that the threshold should accept.
        per_class: Whether a class may get a wider threshold, so that it too keeps that share.
        equal_classes: Whether all classes count equally in the choice of the scale.
        outsiders: The ``(B, N)`` distances of inputs that belong to no class. If they are given,
            they set the threshold in place of ``keep``.
        scale: The scale, if it must stay as it is.
    """
    classes = scorer.examples.classes
    size_factors = scorer.estimate_size_factors()
    known, gaps, gap_columns = _summarize(batches, size_factors)
    if scale is None:
        scale = _likeliest_scale(gaps, gap_columns, equal_classes)
    if per_class:
        threshold, factors = _fit_class_thresholds(known, len(classes), keep)
    else:
        threshold = _quantile(known.to_nearest, keep)
        factors = np.ones(len(classes))
    known_distances = known.relative_to(factors)
    factors = factors * to_numpy(size_factors)

    if outsiders is not None:
        outsider_distances = (to_numpy(outsiders) / factors).min(1)
        threshold, share = _separate(known_distances, outsider_distances)
        accepts_all = share == highest_keep(len(known.columns))
        keep = max(keep, share) if accepts_all else share
    elif keep > highest_keep(len(known.columns)):
        warn(
            f"{len(known.columns)} examples can only place a threshold that accepts about "
            f"{highest_keep(len(known.columns)):.0%} of the inputs from known classes; "
            f"{count_items_needed(keep)} are needed for {100 * keep:g}%"
        )
    # Identical examples have a distance of 0, which rounding alone would exceed.
    threshold = max(threshold, _LEAST_THRESHOLD * float(gaps.mean())) or _LEAST_THRESHOLD
    class_factors = factors.tolist() if (factors != 1).any() else None
    return ClassRule(classes, threshold, class_factors, scale=scale, keep=keep)


def to_numpy(distances: Tensor) -> NDArray[np.float64]:
    """Return a tensor as an array of doubles."""
    return distances.cpu().double().numpy(force=True)


def _quantile(distances: NDArray[np.float64], keep: float) -> float:
    # The "weibull" method puts the k-th smallest of n distances at the share k / (n + 1).
    return float(np.quantile(distances, keep, method="weibull"))


@dataclass(frozen=True)
class _Known:
    """For each example that was not fitted, its own class and its nearest class, with distances."""

    columns: NDArray[np.int64]
    to_own: NDArray[np.float64]
    nearest_columns: NDArray[np.int64]
    to_nearest: NDArray[np.float64]

    def relative_to(self, factors: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return the least threshold that would accept each example, given the classes' factors."""
        by_own_class = self.to_own / factors[self.columns]
        by_nearest_class = self.to_nearest / factors[self.nearest_columns]
        return np.minimum(by_own_class, by_nearest_class)


def _fit_class_thresholds(
    known: _Known, n_classes: int, keep: float
) -> tuple[float, NDArray[np.float64]]:
    """Give a wider threshold to each class that a common threshold would reject too often.

    A threshold from one class's few examples is noisy, and lets more outsiders through. So a class
    gets one only if more of its examples are rejected than chance can explain.

    Returns:
        The common threshold of the other classes, and the ``(N,)`` factors on it.
    """
    class_sizes = np.bincount(known.columns, minlength=n_classes)
    most_by_chance = [_most_by_chance(size, 1 - keep, n_classes) for size in class_sizes.tolist()]
    needs_own = np.zeros(n_classes, dtype=bool)
    while True:  # The common threshold falls when a class leaves it, which may affect another.
        common = _quantile(known.to_nearest[~needs_own[known.columns]], keep)
        is_rejected = known.to_nearest > common
        n_rejected = np.bincount(known.columns[is_rejected], minlength=n_classes)
        newly_found = (n_rejected > most_by_chance) & ~needs_own
        if not newly_found.any():
            break
        needs_own |= newly_found

    factors = np.ones(n_classes)
    if common > 0:
        # A class's own threshold must reach those of its examples that no other class accepts.
        to_reach = np.where(is_rejected, known.to_own, known.to_nearest)
        for column in needs_own.nonzero()[0]:
            factors[column] = max(1.0, _quantile(to_reach[known.columns == column], keep) / common)
    return common, factors


@functools.lru_cache(maxsize=1024)
def _most_by_chance(n_examples: int, rate: float, n_classes: int) -> int:
    """Return the most rejections among a class's examples that are plausible at this rate."""
    tail = 0.0
    for count in range(n_examples, 0, -1):
        log_choices = (
            math.lgamma(n_examples + 1)
            - math.lgamma(count + 1)
            - math.lgamma(n_examples - count + 1)
        )
        log_outcome = count * math.log(rate) + (n_examples - count) * math.log1p(-rate)
        tail += math.exp(log_choices + log_outcome)  # This is the binomial distribution.
        if tail > _CHANCE_OF_FALSE_FINDING / n_classes:
            return count
    return 0


class _GrowingRows:
    """Collects batches of rows in one tensor, which is replaced by a larger one when it is full.

    A list of many small tensors would do the same job. But they would lie between the large
    batches of distances in memory, and keep the C library from reusing the space of those.
    """

    def __init__(self) -> None:
        self._storage = torch.empty(0)
        self._n_rows = 0

    @property
    def rows(self) -> Tensor:
        """The rows so far."""
        return self._storage[: self._n_rows]

    def append(self, batch: Tensor) -> None:
        """Add rows at the end."""
        n_rows = self._n_rows + len(batch)
        if n_rows > len(self._storage):
            larger = batch.new_empty(2 * n_rows, *batch.shape[1:])
            if self._n_rows > 0:
                larger[: self._n_rows] = self.rows
            self._storage = larger
        if len(batch) > 0:
            self._storage[self._n_rows : n_rows] = batch
        self._n_rows = n_rows

    def drop_every_second(self) -> None:
        """Keep the first row, the third row, and so on."""
        kept = self.rows[::2].clone()
        self._n_rows = 0
        self.append(kept)


def _summarize(batches: HeldOutBatches, size_factors: Tensor) -> tuple[_Known, Tensor, Tensor]:
    """Return a record of all the examples, and a sample of their gaps with their true columns.

    The record's distances are divided by ``size_factors``. A *gap* is a distance minus the same
    example's least distance. Whenever the sample has grown too large, every second row is dropped.
    """
    column_pairs = _GrowingRows()  # For each example, its own class and its nearest class.
    distance_pairs = _GrowingRows()
    sampled_gaps = _GrowingRows()
    sampled_columns = _GrowingRows()
    stride = 1
    for distances, columns in batches:
        columns = columns.to(distances.device)
        adjusted = distances / size_factors.to(distances)
        to_own = adjusted.gather(1, columns[:, None])[:, 0]
        to_nearest, nearest_columns = adjusted.min(1)
        column_pairs.append(torch.stack([columns, nearest_columns], 1))
        distance_pairs.append(torch.stack([to_own, to_nearest], 1))
        sample = distances[::stride]
        sampled_gaps.append(sample - sample.amin(1, keepdim=True))
        sampled_columns.append(columns[::stride])
        if sampled_gaps.rows.numel() > _MAX_GAPS:
            sampled_gaps.drop_every_second()
            sampled_columns.drop_every_second()
            stride *= 2
    if sampled_gaps.rows.numel() == 0:
        raise ValueError(
            "calibration needs a class with more than one example; add examples, or pass labelled "
            "inputs that were not fitted"
        )
    all_columns = column_pairs.rows.numpy(force=True)
    all_distances = to_numpy(distance_pairs.rows)
    known = _Known(
        columns=all_columns[:, 0],
        to_own=all_distances[:, 0],
        nearest_columns=all_columns[:, 1],
        to_nearest=all_distances[:, 1],
    )
    return known, sampled_gaps.rows, sampled_columns.rows


def _separate(known: NDArray[np.float64], outsiders: NDArray[np.float64]) -> tuple[float, float]:
    """Find the threshold that best separates two sets of distances (Youden's index).

    Returns:
        The threshold, and the share of new inputs from known classes that it should accept.
    """
    if len(outsiders) == 0:
        raise ValueError("outsiders is empty; pass at least one input, or leave the argument out")
    known = np.sort(known)
    outsiders = np.sort(outsiders)
    # Each known distance is tried as the threshold.
    n_known_accepted = np.arange(1, len(known) + 1)
    n_outsiders_accepted = outsiders.searchsorted(known, "right")
    best = int(np.argmax(n_known_accepted / len(known) - n_outsiders_accepted / len(outsiders)))
    threshold = known[best]
    rejected_outsiders = outsiders[n_outsiders_accepted[best] :]
    if len(rejected_outsiders) > 0:
        threshold = (threshold + rejected_outsiders[0]) / 2
    return float(threshold), (best + 1) / (len(known) + 1)


def _likeliest_scale(gaps: Tensor, true_columns: Tensor, equal_classes: bool) -> float:
    """Find the scale with the lowest cross-entropy.

    At that scale, the gap that the softmax expects equals the gap of the true class. The expected
    gap falls as the scale rises, so bisection finds the point.
    """
    mean_gap = float(gaps.mean())
    if mean_gap == 0:
        return 1.0
    # If every example is classified correctly, the best scale is infinite. So, as in Platt
    # scaling, one example in n + 2 is assumed to belong to the nearest other class.
    true_gaps = gaps.gather(1, true_columns[:, None])[:, 0]
    rival_gaps = gaps.scatter(1, true_columns[:, None], torch.inf).min(1).values
    weights = torch.ones_like(true_gaps)
    if equal_classes:
        weights = weights / true_columns.bincount()[true_columns]
    effective_size = float(weights.sum() ** 2 / (weights**2).sum())
    target = float((weights * true_gaps.lerp(rival_gaps, 1 / (effective_size + 2))).sum())
    low = 1e-3 / mean_gap
    high = 1e5 / mean_gap
    for _ in range(_BISECTION_STEPS):
        scale = math.sqrt(low * high)
        probabilities = (-scale * gaps).softmax(1)
        expected_gaps = (probabilities * gaps).sum(1)
        if float((weights * expected_gaps).sum()) > target:
            low = scale
        else:
            high = scale
    return scale
