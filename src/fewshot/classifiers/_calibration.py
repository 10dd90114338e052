"""Choosing the scale of the logits and the distance beyond which an input is unknown."""

import math
import warnings
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Calibration:
    """What :meth:`PrototypicalClassifier.calibrate` found.

    Attributes:
        scale: The factor on the logits, used in place of the classifier's own.
        threshold: The squared distance to the nearest prototype above which to reject.
        keep: The share of known items that was asked to stay below it.
    """

    scale: float
    threshold: float
    keep: float


def calibration_from(distances: Tensor, answers: Tensor, keep: float) -> Calibration:
    """Calibrate on the ``(B, N)`` squared distances of examples that are in no prototype."""
    nearest = distances.min(1).values
    if len(nearest) / (len(nearest) + 1) < keep:
        warnings.warn(
            f"{len(nearest)} examples can only place a threshold that keeps about "
            f"{len(nearest) / (len(nearest) + 1):.0%} of known items; "
            f"{math.ceil(round(keep / (1 - keep), 6))} are needed for {keep:.0%}",
            stacklevel=3,
        )
    # A new item falls below the k-th smallest of n with probability k / (n + 1).
    threshold = float(np.quantile(nearest.double().numpy(force=True), keep, method="weibull"))
    return Calibration(_likeliest_scale(distances - nearest[:, None], answers), threshold, keep)


def _likeliest_scale(gaps: Tensor, answers: Tensor) -> float:
    """Minimise cross-entropy, whose slope rises with the scale, by bisection."""
    n, typical = len(gaps), float(gaps.mean())
    if typical == 0:
        return 1.0
    # If every example is right, the best scale is infinite. As in Platt scaling, allow for one
    # mistake in n + 2, which goes to the nearest other class.
    own = gaps.gather(1, answers[:, None])[:, 0]
    rival = gaps.scatter(1, answers[:, None], torch.inf).min(1).values
    target = float(own.lerp(rival, 1 / (n + 2)).sum())
    low, high = 1e-3 / typical, 1e5 / typical
    for _ in range(30):
        scale = math.sqrt(low * high)
        expected = float(((-scale * gaps).softmax(1) * gaps).sum())
        low, high = (scale, high) if expected > target else (low, scale)
    return scale
