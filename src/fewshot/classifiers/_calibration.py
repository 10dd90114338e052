"""Calibration, and the rule for rejecting inputs that it gives.

Calibration chooses the scale of the logits, and the distance beyond which an input is rejected. It
needs to know how the classifier treats new inputs. So it takes the distances of labelled inputs
that were not fitted, or of the examples when they are left out in turn.
"""

import functools
import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fewshot._validation import Label
from fewshot.classifiers._precision import (
    count_items_needed,
    describe_stale_target,
    fit_precision_target,
)
from fewshot.classifiers._state import Calibration, State

DEFAULT_KEEP = 0.95

# Batches of (B, N) distances of examples that were not fitted, with their (B,) true columns.
HeldOutBatches = Iterable[tuple[Tensor, Tensor]]

_MAX_GAPS = 1 << 23  # This bounds the memory that fitting the scale takes. See _summarize.
_BISECTION_STEPS = 30
# The chance that any class gets a threshold of its own although none needs one.
_CHANCE_OF_FALSE_FINDING = 0.2


def check_keep(keep: float) -> None:
    """Check the share of inputs from known classes that should be accepted."""
    if not 0 < keep < 1:
        raise ValueError(f"keep must be a share between 0 and 1, such as 0.95, got {keep}")


def highest_keep(n_examples: int) -> float:
    """Return the highest share that a threshold from this many examples can promise to accept.

    A new input falls below the largest of n distances with probability n / (n + 1).
    """
    return n_examples / (n_examples + 1)


def fit_calibration(
    state: State,
    batches: HeldOutBatches,
    keep: float,
    *,
    equal_classes: bool,
    outsiders: Tensor | None = None,
    scale: float | None = None,
) -> Calibration:
    """Calibrate on examples that were not fitted.

    Args:
        state: The state of the classifier.
        batches: The distances and true columns of those examples.
        keep: The share of such examples that the threshold should accept.
        equal_classes: Whether all classes count equally in the choice of the scale.
        outsiders: The ``(B, N)`` distances of inputs that belong to no class. If they are given,
            they set the threshold in place of ``keep``.
        scale: The scale, if it must stay as it is.
    """
    known, gaps, gap_columns = _summarize(batches)
    if scale is None:
        scale = _likeliest_scale(gaps, gap_columns, equal_classes)
    classes = state.memory.classes
    if state.balanced:
        threshold, factors = _fit_class_thresholds(known, len(classes), keep)
    else:
        threshold = _quantile(known.to_nearest, keep)
        factors = np.ones(len(classes))
    pairs = zip(classes, factors.tolist(), strict=True)
    class_factors = tuple((label, factor) for label, factor in pairs if factor != 1)

    if outsiders is not None:
        outsider_distances = (_to_numpy(outsiders) / factors).min(1)
        threshold, keep = _separate(known.relative_to(factors), outsider_distances)
    elif keep > highest_keep(len(known.columns)):
        warnings.warn(
            f"{len(known.columns)} examples can only place a threshold that accepts about "
            f"{highest_keep(len(known.columns)):.0%} of the inputs from known classes; "
            f"{count_items_needed(keep)} are needed for {100 * keep:g}%",
            stacklevel=3,
        )
    return Calibration(scale, threshold, keep, class_factors)


def _to_numpy(distances: Tensor) -> NDArray[np.float64]:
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


def _summarize(batches: HeldOutBatches) -> tuple[_Known, Tensor, Tensor]:
    """Return a record of all the examples, and a sample of their gaps with their true columns.

    A *gap* is a distance minus the same example's least distance. Whenever the sample has grown
    too large, every second row of it is dropped.
    """
    column_pairs = _GrowingRows()  # For each example, its own class and its nearest class.
    distance_pairs = _GrowingRows()
    sampled_gaps = _GrowingRows()
    sampled_columns = _GrowingRows()
    stride = 1
    for distances, columns in batches:
        columns = columns.to(distances.device)
        to_own = distances.gather(1, columns[:, None])[:, 0]
        to_nearest, nearest_columns = distances.min(1)
        column_pairs.append(torch.stack([columns, nearest_columns], 1))
        distance_pairs.append(torch.stack([to_own, to_nearest], 1))
        sampled_gaps.append(distances[::stride] - to_nearest[::stride, None])
        sampled_columns.append(columns[::stride])
        if sampled_gaps.rows.numel() > _MAX_GAPS:
            sampled_gaps.drop_every_second()
            sampled_columns.drop_every_second()
            stride *= 2
    if sampled_gaps.rows.numel() == 0:
        raise ValueError(
            "calibration needs more than one example per class; add examples, or pass labelled "
            "inputs that were not fitted"
        )
    all_columns = column_pairs.rows.numpy(force=True)
    all_distances = _to_numpy(distance_pairs.rows)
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


@dataclass(frozen=True, eq=False)
class Rejection:
    """The rule by which ``reject=True`` withholds an answer.

    Attributes:
        thresholds: An input is rejected if it is farther than this from every class, ``(N,)``.
        scale: The factor on the distances that gives the logits.
        min_probability: An input is also rejected if no class has at least this probability.
    """

    thresholds: Tensor
    scale: float
    min_probability: float

    @classmethod
    def of(cls, state: State) -> "Rejection":
        """Return the rule of a calibrated classifier."""
        calibration = state.calibration
        if calibration is None:
            raise ValueError(
                "rejecting needs a calibrated classifier, and calibration needs more than one "
                "example per class; call calibrate(), or run fewshot fit with more examples"
            )
        factors = dict(calibration.class_factors)
        values = [calibration.threshold * factors.get(label, 1) for label in state.memory.classes]
        target = state.precision_target
        if target is not None and target.is_stale:
            warnings.warn(describe_stale_target(target.precision), stacklevel=4)
        return cls(
            thresholds=torch.tensor(values, dtype=torch.float64, device="cpu"),
            scale=calibration.scale,
            min_probability=0.0 if target is None else target.min_probability,
        )

    def rejects(self, distances: Tensor) -> Tensor:
        """Map ``(B, N)`` distances to a ``(B,)`` mask of the inputs that get no answer."""
        is_far = (distances > self.thresholds.to(distances.dtype).to(distances.device)).all(1)
        if self.min_probability == 0:  # There is no precision target.
            return is_far
        probabilities = (-self.scale * distances).softmax(1).amax(1)
        return is_far | (probabilities < self.min_probability)


def calibrate_for_precision(
    state: State,
    distances: Tensor,
    labels: list[Label],
    precision: float,
    keep: float,
    outsiders: Tensor | None,
) -> State:
    """Return the state with a new calibration and a precision target, from checked inputs.

    Args:
        state: The state of the classifier.
        distances: The ``(B, N)`` distances of the checked inputs.
        labels: Their true labels. If a label is not a class, any answer to that input is wrong.
        precision: The share of the answers that should be right.
        keep: As for :func:`fit_calibration`.
        outsiders: As for :func:`fit_calibration`.
    """
    classes = state.memory.classes
    if len(classes) == 1:
        raise ValueError(
            "the model has only one class, so every answer has the probability 1, and no cut can "
            "set a precision; add another class, or choose a threshold with keep or outsiders"
        )
    column_of = {label: column for column, label in enumerate(classes)}
    columns = torch.tensor([column_of.get(label, -1) for label in labels], device=distances.device)
    is_known = columns >= 0
    if not is_known.any():
        raise ValueError(
            f"no checked item has one of the model's labels, such as {classes[0]!r}; "
            "spell the labels as the model does"
        )
    batches = [(distances[is_known], columns[is_known])]
    calibration = fit_calibration(state, batches, keep, equal_classes=False, outsiders=outsiders)

    is_accepted = ~Rejection.of(state.calibrated(calibration, None)).rejects(distances)
    probabilities = (-calibration.scale * distances).softmax(1).amax(1)
    is_correct = distances.argmin(1) == columns
    target = fit_precision_target(
        _to_numpy(probabilities[is_accepted]),
        is_correct[is_accepted].numpy(force=True),
        n_checked=len(labels),
        precision=precision,
    )
    return state.calibrated(calibration, target)
