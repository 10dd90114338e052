"""Estimating the score that only a given share of good pictures exceeds, and describing it."""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from fewshot._validation import warn

MIN_SCORES_FOR_CURVE = 5
_SHARE_CALLED_ODD = 0.01  # About this share of ordinary scores is taken for odd ones.
# For a normal distribution, this turns the median deviation into the standard deviation. The
# estimate is as steady as the usual one from 37% of the scores.
_MEDIAN_DEVIATIONS_PER_STANDARD = 1.4826
_MEDIAN_EFFICIENCY = 0.37
_SCORES_ABOVE_FOR_QUANTILE = 5
_LEAST_SCORE = 1e-9
_LEAST_SHARE_OF_FALSE_ALARMS = 0.2  # Known defects may lower the rate to this share of itself.


def estimate_threshold(
    good: Sequence[float], false_alarms: float, n_parts: int, defects: Sequence[float] = ()
) -> float:
    """Return the threshold for the scores of some good pictures, which show ``n_parts`` parts.

    If all known defects lie above that threshold, it moves up to halfway towards the nearest.
    """
    threshold = _estimate_quantile(good, false_alarms, n_parts)
    if len(defects) == 0:
        return threshold
    halfway = math.sqrt(threshold * max(min(defects), 0))
    highest = _estimate_quantile(good, _LEAST_SHARE_OF_FALSE_ALARMS * false_alarms, n_parts)
    return max(threshold, min(halfway, highest))


def _estimate_quantile(scores: Sequence[float], share_above: float, n_parts: int) -> float:
    """Return the score that the given share of new good pictures should exceed.

    It comes from a log-normal curve that is fitted to the scores. The plain quantile is used if
    the scores are too few to fit a curve, or so many that several of them lie above it.
    """
    if n_parts < MIN_SCORES_FOR_CURVE or n_parts * share_above >= _SCORES_ABOVE_FOR_QUANTILE:
        # The "weibull" method puts the k-th smallest of n scores at the share k / (n + 1).
        return float(np.quantile(scores, 1 - share_above, method="weibull"))
    ordered = np.sort(scores)
    # Only a few may be left out, because more would be a look that good parts really have.
    max_odd = min(len(scores) // 5, max(2, len(scores) // 20))
    n_odd = min(max_odd, int(np.count_nonzero(mark_odd(ordered))))
    # An odd low score would widen the curve too, and so raise the threshold.
    lowest, _ = _find_usual_range(ordered)
    logarithms = np.log(ordered[: len(ordered) - n_odd].clip(lowest))
    # This is the usual interval for one more draw from a normal distribution.
    n = min(len(logarithms), n_parts)
    deviations = _find_t_quantile(1 - share_above, n - 1) * math.sqrt(1 + 1 / n)
    return float(np.exp(logarithms.mean() + deviations * logarithms.std(ddof=1)))


def mark_odd(scores: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Mark the scores that are far higher than most. They would inflate a mean and its spread."""
    _, highest = _find_usual_range(scores)
    # If most scores are equal, the limit is that score itself, apart from rounding.
    return (scores > highest) & ~np.isclose(scores, highest)


def _find_usual_range(scores: NDArray[np.float64]) -> tuple[float, float]:
    """Return the lowest and the highest score that would not count as odd."""
    logarithms = np.log(scores.clip(_LEAST_SCORE))
    median = np.median(logarithms)
    deviation = _MEDIAN_DEVIATIONS_PER_STANDARD * np.median(np.abs(logarithms - median))
    n_deviations = _find_t_quantile(1 - _SHARE_CALLED_ODD, _MEDIAN_EFFICIENCY * len(scores))
    factor = np.exp(n_deviations * deviation)
    return np.exp(median) / factor, np.exp(median) * factor


def _find_t_quantile(share: float, degrees_of_freedom: float) -> float:
    """Approximate Student's t by the first terms of its Cornish-Fisher expansion.

    >>> round(_find_t_quantile(0.95, 19), 3)
    1.729
    """
    z = NormalDist().inv_cdf(share)
    terms = [
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
    ]
    return float(sum(term / degrees_of_freedom**power for power, term in enumerate(terms)))


def warn_of_few_parts(n_pictures: int, n_parts: int, false_alarms: float) -> None:
    """Say what the threshold can promise, if the good pictures show few different parts."""
    if n_parts < n_pictures:
        warn(
            f"the {n_pictures} good pictures form {n_parts} groups of near copies, so the "
            f"threshold is set as for {n_parts} different parts; if the groups are variants of the "
            "product, fit one detector for each variant"
        )
    if n_parts == 1:
        warn("one good picture can only place a threshold that is rough; add more, or calibrate")
    elif n_parts < MIN_SCORES_FOR_CURVE and false_alarms < 1 / (n_parts + 1):
        warn(
            f"{n_parts} good pictures can only place a threshold that gives about "
            f"{_percent(1 / (n_parts + 1))} of false alarms; {MIN_SCORES_FOR_CURVE} are needed for "
            f"{_percent(false_alarms)}"
        )


def describe_false_alarms(n_parts: int, false_alarms: float) -> str:
    """Return a sentence on how many good pictures will fail."""
    if n_parts == 1:
        return "The threshold is rough, because it comes from changed copies of the one picture."
    lowest_seen = 1 / (n_parts + 1)
    if n_parts < MIN_SCORES_FOR_CURVE:
        false_alarms = max(false_alarms, lowest_seen)
    line = f"Expect about {_percent(false_alarms)} of new good pictures to fail."
    if false_alarms < lowest_seen:
        line += f" That is an estimate, as {n_parts} pictures cannot show so low a rate."
    return line


def _percent(share: float) -> str:
    return f"{100 * share:.2g}%"
