"""Answering only what is sure enough: the cut on the probability that gives a wanted precision."""

import math
from dataclasses import asdict, dataclass, replace
from itertools import compress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fewshot._fitted import Examples
from fewshot._rules import ClassRule
from fewshot._validation import Label, warn
from fewshot.classifiers._calibration import count_items_needed, fit_rule, to_numpy
from fewshot.classifiers._checked import ROWS_AT_ONCE, find_own_rows
from fewshot.classifiers._left_out import left_out_rows
from fewshot.classifiers._scorers import ClassScorer

_Z_95 = 1.96  # The standard normal quantile of a 95% interval.
# The checked items must reach the target with this many standard errors to spare. Without a margin,
# new inputs would miss the target half of the time.
_Z_MARGIN = 0.8


@dataclass(frozen=True)
class PrecisionTarget:
    """The result of :meth:`PrototypicalClassifier.calibrate` with a ``precision``.

    Attributes:
        precision: The share of the given answers that should be right.
        min_probability: ``reject=True`` withholds an answer whose probability is below this.
        answered: The share of the checked inputs that got an answer.
        n_checked: The number of checked inputs.
        is_stale: Whether the target was withdrawn, because it could not be reached again after the
            examples changed. ``reject=True`` is then refused.
    """

    precision: float
    min_probability: float
    answered: float
    n_checked: int
    is_stale: bool = False

    @classmethod
    def of(cls, rule: ClassRule) -> "PrecisionTarget | None":
        """Return the target that a rule serves, if any.

        :meta private:
        """
        if rule.target is None:
            return None
        return cls(min_probability=rule.min_probability, **rule.target)

    @property
    def answered_interval(self) -> tuple[float, float]:
        """Wilson's 95% interval for the share of new inputs that will get an answer."""
        return wilson_interval(self.answered, self.n_checked)

    def describe(self) -> list[str]:
        """Return sentences that say what the target does."""
        precision = f"{100 * self.precision:g}%"
        if self.is_stale:
            return [
                f"The precision target of {precision} cannot be set for these examples, so predict "
                "--reject is refused until you run fewshot calibrate again."
            ]
        low, high = self.answered_interval
        return [
            f"For a precision of {precision}, predict --reject withholds answers whose "
            f"probability is below {self.min_probability:.3f}.",
            f"Judging by {self.n_checked} checked items, it will answer about {self.answered:.0%} "
            f"of the inputs (95% interval: {low:.0%} to {high:.0%}).",
        ]


def wilson_interval(share: float, n: int, z: float = _Z_95) -> tuple[float, float]:
    """Return Wilson's interval for a share that was seen among ``n`` items."""
    centre = (n * share + z**2 / 2) / (n + z**2)
    half_width = z * math.sqrt(n * share * (1 - share) + z**2 / 4) / (n + z**2)
    return max(0.0, centre - half_width), min(1.0, centre + half_width)


@dataclass(frozen=True)
class Cut:
    """What happens to some labelled inputs if answers below a probability are withheld."""

    min_probability: float
    n_answered: int
    precision: float


def list_cuts(probabilities: NDArray[np.float64], is_correct: NDArray[np.bool_]) -> list[Cut]:
    """Return every distinct cut, starting with the strictest. The last one withholds nothing."""
    order = np.argsort(-probabilities, kind="stable")
    descending = probabilities[order].tolist()
    running_correct = is_correct[order].cumsum().tolist()
    cuts = []
    for position, probability in enumerate(descending):
        n_answered = position + 1
        precision = running_correct[position] / n_answered
        if n_answered == len(descending):
            cuts.append(Cut(probability, n_answered, precision))
        elif descending[n_answered] < probability:
            # The cut lies halfway to the next probability, where rounding cannot move an answer.
            cuts.append(Cut((probability + descending[n_answered]) / 2, n_answered, precision))
    return cuts


def measure_checked(scorer: ClassScorer, given: Examples) -> tuple[Tensor, list[Label]]:
    """Return the distances and the labels of inputs that the user has just passed."""
    if not given.labels:
        raise ValueError(
            "a precision target needs checked inputs that were not fitted; pass a few hundred with "
            "their labels"
        )
    own_rows = find_own_rows(scorer, given.embeddings, given.contents)
    n_own = len(own_rows) - own_rows.count(None)
    if n_own == len(own_rows):
        raise ValueError(
            "all the checked items are among the model's examples; check a random sample of real "
            "inputs that were not fitted"
        )
    if n_own > 0:
        warn(
            f"{n_own} of these {len(own_rows)} checked items are among the model's examples, so "
            "each of them is answered as if the model had not learned it"
        )
    return _measure_as_new(scorer, given.embeddings, given.labels, own_rows)


def _measure_as_new(
    scorer: ClassScorer, embeddings: Tensor, labels: list[Label], own_rows: list[int | None]
) -> tuple[Tensor, list[Label]]:
    """Return the distances and the labels. An input that is an example is left out of the fit.

    Such an input must still count. Users add the inputs that the model got wrong, so the others
    alone would make it seem better than it is.
    """
    distances = torch.cat([scorer.distances(batch) for batch in embeddings.split(ROWS_AT_ONCE)])
    wanted = set(own_rows) - {None}
    left_out = {}
    for batch, rows in left_out_rows(scorer) if wanted else []:
        for position, row in enumerate(rows.tolist()):
            if row in wanted:
                left_out[row] = batch[position].clone()
    for position, own_row in enumerate(own_rows):
        if own_row in left_out:
            distances[position] = left_out[own_row]
    is_usable = [row is None or row in left_out for row in own_rows]
    return distances[is_usable], list(compress(labels, is_usable))


def fit_rule_for_precision(
    scorer: ClassScorer,
    distances: Tensor,
    labels: list[Label],
    precision: float,
    keep: float,
    *,
    per_class: bool,
    outsiders: Tensor | None = None,
) -> ClassRule:
    """Calibrate on checked inputs, and add the minimum probability that gives a precision.

    If one of the ``labels`` is not a class, any answer to that input is wrong.
    """
    classes = scorer.examples.classes
    if len(classes) == 1:
        raise ValueError(
            "the model has only one class, so every answer has the probability 1, and no cut can "
            "set a precision; add another class, or choose a threshold with keep or outsiders"
        )
    columns = scorer.examples.find_columns(labels)
    is_known = columns >= 0
    if not is_known.any():
        raise ValueError(
            f"no checked item is new and has one of the model's labels, such as {classes[0]!r}; "
            "check items that were not fitted, and spell their labels as the model does"
        )
    batches = [(distances[is_known], columns[is_known])]
    rule = fit_rule(scorer, batches, keep, per_class=per_class, outsiders=outsiders)
    return _add_cut(rule, distances, columns, precision)


def _add_cut(rule: ClassRule, distances: Tensor, columns: Tensor, precision: float) -> ClassRule:
    """Add the minimum probability that gives a precision, among the answers that a rule accepts."""
    assert rule.scale is not None
    probabilities = to_numpy((-rule.scale * distances).softmax(1))
    answers = rule.decide({"distances": to_numpy(distances), "probabilities": probabilities})
    is_accepted = answers != -1
    is_correct = answers == columns.numpy(force=True)
    target = _fit_target(
        probabilities.max(1)[is_accepted], is_correct[is_accepted], len(columns), precision
    )
    details = asdict(target)
    return replace(rule, min_probability=details.pop("min_probability"), target=details)


def fit_target_again(
    scorer: ClassScorer, earlier: ClassRule, *, per_class: bool
) -> ClassRule | None:
    """Set a target after the examples have changed, if the kept inputs can still show it."""
    assert earlier.target is not None and earlier.keep is not None
    precision = earlier.target["precision"]
    try:
        distances, labels = _measure_kept(scorer, earlier)
        return fit_rule_for_precision(
            scorer, distances, labels, precision, earlier.keep, per_class=per_class
        )
    except ValueError:
        return None


def fit_cut_again(scorer: ClassScorer, earlier: ClassRule, rule: ClassRule) -> ClassRule:
    """Give the earlier target to a rule with another threshold, or else withdraw that target."""
    assert earlier.target is not None
    try:
        distances, labels = _measure_kept(scorer, earlier)
        columns = scorer.examples.find_columns(labels)
        return _add_cut(rule, distances, columns, earlier.target["precision"])
    except ValueError:
        return replace(rule, target=earlier.target | {"is_stale": True})


def _measure_kept(scorer: ClassScorer, earlier: ClassRule) -> tuple[Tensor, list[Label]]:
    assert earlier.target is not None
    examples = scorer.examples
    # A new class brings inputs of which the checked ones say nothing. A class needs no checked
    # input only if the earlier target already held with it.
    covered = set(examples.checked_labels)
    if not earlier.target["is_stale"]:
        covered.update(earlier.classes)
    if not examples.checked_labels or not covered.issuperset(examples.classes):
        raise ValueError("the kept inputs do not cover the classes")
    own_rows = find_own_rows(scorer, examples.checked, examples.checked_contents)
    return _measure_as_new(scorer, examples.checked, examples.checked_labels, own_rows)


def _fit_target(
    probabilities: NDArray[np.float64],
    is_correct: NDArray[np.bool_],
    n_checked: int,
    precision: float,
) -> PrecisionTarget:
    """Find the lowest cut that reaches the precision, or raise an error that says why none does.

    Args:
        probabilities: The probability of each answer that the threshold on the distance accepts.
        is_correct: Whether each of those answers is right.
        n_checked: The number of checked inputs, including those that the threshold rejects.
        precision: The share of the answers that should be right.
    """
    cuts = list_cuts(probabilities, is_correct)
    for cut in reversed(cuts):
        if _safe_precision(cut) >= precision:
            answered = cut.n_answered / n_checked
            return PrecisionTarget(precision, cut.min_probability, answered, n_checked)

    target = f"a precision of {100 * precision:g}%"
    n_needed = count_items_needed(precision)
    if len(probabilities) < n_needed:
        raise ValueError(
            f"{n_checked} checked items are too few to show {target}, which needs at least "
            f"{n_needed} answers with no mistake; check more items, and if possible a few hundred"
        )
    best = max(cuts, key=_safe_precision)
    raise ValueError(
        f"{target} is out of reach on these {n_checked} checked items. The highest target that "
        f"they support is {math.floor(100 * _safe_precision(best))}%, which would answer "
        f"{best.n_answered / n_checked:.0%} of them; add examples to the model, check more items, "
        "or ask for a lower precision"
    )


def _safe_precision(cut: Cut) -> float:
    """Return the precision that a cut can promise, which is less than it showed."""
    low, _ = wilson_interval(cut.precision, cut.n_answered, _Z_MARGIN)
    # However right a few answers were, the next one could be wrong.
    with_one_mistake = cut.n_answered / (cut.n_answered + 1)
    return round(min(low, with_one_mistake), 9)
