"""The classifier's default head, which is :func:`fewshot.heads.kernel_ridge` on all examples.

Up to a certain number of examples, the regression is exact. With more, it is solved on landmarks.
Two corrections may be added to its distances: offsets for uneven classes, and the vote of the
labels' names.
"""

import math
from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor
from typing_extensions import Self

from fewshot._core import at_least_float32, in_float64
from fewshot._fitted import Solution, solving
from fewshot._media import TEXTS, Kind
from fewshot.classifiers._balance import fit_offsets, measure_noise
from fewshot.classifiers._class_examples import MAX_LANDMARKS, ClassExamples
from fewshot.classifiers._label_names import VOTE_ALLOWANCES, vote_distances
from fewshot.classifiers._landmarks import (
    LandmarkRegression,
    count_landmarks,
    draw_from_classes,
)
from fewshot.classifiers._scorers import (
    DISTANCES_PER_BATCH,
    ClassScorer,
    LeftOut,
    Support,
)
from fewshot.heads import (
    ALPHA,
    SHARPNESS,
    GaussianKernel,
    KernelRidge,
    add_ridge,
    blend_distances,
    fit_gains,
)

# A layer's share is its weight in the kernel. For texts the shares are fixed, because learning
# them would give the middle layer no weight, although that layer helps on new texts.
_TEXT_LAYER_SHARES = (0.2, 0.8)
_TEXT_SHARPNESS = 1.0

# For other inputs, the layers' shares are learned on a sample, as each step inverts a matrix.
_SAMPLE_SIZE = 600
_SAMPLE_PER_CLASS = 5

_MAX_CACHED_DISTANCES = 1 << 24

# To be clearly better, a misfit must be lower by this margin, and by the noise of the comparison.
_MARGIN = 0.02
_NOISE = 0.5


class KernelScorer(ClassScorer):
    """Kernel ridge regression, blended with the class means in the kernel's space.

    The solution holds ``gains``, ``coefficients`` and ``closeness``, as :class:`KernelRidge` takes
    them. It may also hold ``landmark_rows`` and ``offsets``.
    """

    @classmethod
    def solve(
        cls,
        examples: ClassExamples,
        label_names: Solution,
        kind: Kind | None,
        *,
        balanced: bool,
        early_landmarks: bool,
    ) -> Self:
        """Choose how much each layer counts, solve the regression, and fit any offsets.

        Args:
            examples: The examples.
            label_names: The part of the solution that holds the names of the labels.
            kind: The kind of input that was embedded, if that is known.
            balanced: Whether every class should count equally, however many examples it has.
            early_landmarks: Whether to use landmarks as soon as they are faster than an exact
                solution.
        """
        support = Support.of(examples, label_names)
        n_landmarks = count_landmarks(support.n_classes)
        if len(examples.embeddings) <= (n_landmarks if early_landmarks else MAX_LANDMARKS):
            gains = choose_gains(support, examples, kind)
            rows = at_least_float32(support.examples)
            ridge = KernelRidge.fit(rows, support.one_hot_labels(), gains)
            solved = {"coefficients": ridge.coefficients, "closeness": ridge.closeness}
            scorer = cls(examples, label_names | solved | {"gains": gains})
        else:
            rows = draw_from_classes(support.examples, support.example_columns, n_landmarks)
            gains = choose_gains(support.select(rows), examples, kind)
            regression = LandmarkRegression(support, rows, gains)
            solved = {"coefficients": regression.coefficients, "closeness": regression.closeness}
            scorer = cls(examples, label_names | solved | {"gains": gains, "landmark_rows": rows})
            scorer._landmark_regression = regression

        if balanced and examples.counts.min() < examples.counts.max():
            ridge = scorer._ridge
            scorer.solution["offsets"] = fit_offsets(
                support, scorer.left_out(), ridge.closeness[0], ridge.weights.sum(0)
            )
        return scorer

    def __init__(self, examples: ClassExamples, solution: Solution) -> None:
        super().__init__(examples, solution)
        self._has_landmarks = "landmark_rows" in solution
        basis = solution.get("landmark_rows", slice(None))
        self._ridge = KernelRidge(
            at_least_float32(self.support.examples[basis]),
            self.support.one_hot(self.support.example_columns[basis]),
            at_least_float32(solution["gains"]),
            at_least_float32(solution["coefficients"]),
            at_least_float32(solution["closeness"]),
        )

    def distances(self, embeddings: Tensor) -> Tensor:
        """Return the distances of kernel ridge regression, with their corrections.

        With only one class, the distance is minus the logarithm of the mean kernel. That ranks
        the inputs in the same order, but it keeps growing after the kernel has reached zero.
        """
        if self.support.n_classes > 1:
            return self._correct(self._ridge.distances(embeddings), embeddings)
        exponents = self._ridge.exponents(embeddings)
        return math.log(exponents.shape[1]) - (-exponents).logsumexp(1, keepdim=True)

    def _correct(
        self, distances: Tensor, embeddings: Tensor, own_shares: Tensor | None = None
    ) -> Tensor:
        """Add the vote of the labels' names and the offsets, as far as the solution has them."""
        votes = vote_distances(embeddings, self.solution, own_shares)
        if votes is not None:
            distances = distances + votes
        if "offsets" in self.solution:
            distances = distances + self.solution["offsets"]
        return distances

    def distances_to_examples(self, embeddings: Tensor) -> Tensor:
        """Return minus the logarithm of the kernel."""
        if not self._has_landmarks:
            return self._ridge.exponents(embeddings)
        return self._kernel_to_examples.exponents(embeddings.to(self._ridge.support.dtype))

    @cached_property
    def _kernel_to_examples(self) -> GaussianKernel:
        examples = at_least_float32(self.support.examples)
        return GaussianKernel(examples, examples.new_ones(len(examples), 1), self._ridge.gains)

    # Leaving examples out.

    def left_out(self) -> Iterator[LeftOut]:
        """Leave out some examples of every class at a time, in closed form.

        Leaving out a single example would weaken only its own class, which would make that
        example look worse than a new input does.
        """
        support = self.support
        if len(support.examples) * support.n_classes <= _MAX_CACHED_DISTANCES:
            batches = iter(self._cached_left_out)
        else:
            batches = self._left_out_without_corrections()
        for distances, rows in batches:
            own_shares = support.one_hot(support.example_columns[rows]) / support.counts
            yield LeftOut(self._correct(distances, support.examples[rows], own_shares), rows)

    @cached_property
    def _cached_left_out(self) -> list[LeftOut]:
        """The offsets, the calibration and the summary of a model all need these distances."""
        with solving(self.support.examples.device):
            return list(self._left_out_without_corrections())

    @cached_property
    def _landmark_regression(self) -> LandmarkRegression:
        return LandmarkRegression(self.support, self.solution["landmark_rows"], self._ridge.gains)

    def _left_out_without_corrections(self) -> Iterator[LeftOut]:
        if not self.support.can_leave_out().any():
            return iter([])
        if self.support.n_classes == 1:
            return self._left_out_of_one_class()
        if self._has_landmarks:
            return self._landmark_regression.left_out()
        return self._left_out_exactly()

    def _left_out_exactly(self) -> Iterator[LeftOut]:
        """In each round, leave out one example of every class, together with its near copies."""
        one_hot = self._ridge.weights
        gram = self._kernel(self._ridge.support)
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(add_ridge(gram, one_hot, ALPHA)))
        class_sums = gram @ one_hot
        for rows in _plan_rounds(self.support):
            yield LeftOut(self._distances_without(rows, gram, inverse, class_sums), rows)

    def estimate_excess(self) -> float:
        """A mean of n examples seems farther by its variance over n, and one of n - 1 by more."""
        if self.support.n_classes == 1 or self._has_landmarks:
            return super().estimate_excess()
        sizes = self._ridge.weights.sum(0)
        noise = measure_noise(self.support, self._ridge.closeness[0], sizes)
        n_groups = self.support.count_groups()
        by_class = noise / (n_groups - 1).clamp_min(1) - noise / n_groups
        return float(by_class[self.support.example_columns[self.support.can_leave_out()]].mean())

    def left_out_for_accuracy(self) -> Iterator[LeftOut]:
        """If most classes have two examples, use only the class means in the kernel's space.

        Leaving out one example per class would then remove half of the data. Regression adds
        little to means of two, and for a mean the effect of leaving one out can be corrected,
        as in :meth:`PrototypeScorer.left_out`.
        """
        support = self.support
        counts = support.counts_without_label_names()
        usable_counts = counts[counts > 1]
        has_pairs = len(usable_counts) > 0 and usable_counts.median() == 2
        has_corrections = "offsets" in self.solution or VOTE_ALLOWANCES in self.solution
        if not has_pairs or self._has_landmarks or has_corrections:
            yield from self.left_out()
            return
        ridge = self._ridge
        rows = support.can_leave_out().nonzero()[:, 0]
        mean_kernel = self._kernel(ridge.support[rows]) @ ridge.weights / support.counts
        to_means = 1 - 2 * mean_kernel + ridge.closeness
        # This is (n + 1) / (n - 1) for an example's own class, and 1 for the others.
        correction = 1 + ridge.weights[rows] * 2 / (support.counts - 1).clamp_min(1)
        yield LeftOut(to_means * correction, rows)

    def _kernel(self, embeddings: Tensor) -> Tensor:
        return torch.exp(-self._ridge.exponents(embeddings))

    def _left_out_of_one_class(self) -> Iterator[LeftOut]:
        examples = self.support.examples
        all_rows = torch.arange(len(examples), device=examples.device)
        basis_rows = self.solution.get("landmark_rows", all_rows)
        groups = self.support.groups
        for rows in all_rows.split(max(1, DISTANCES_PER_BATCH // len(basis_rows))):
            is_itself = groups[rows, None] == groups[basis_rows]
            exponents = self._ridge.exponents(examples[rows]).masked_fill(is_itself, torch.inf)
            n_others = (~is_itself).sum(1, keepdim=True).to(exponents)
            yield LeftOut(n_others.log() - (-exponents).logsumexp(1, keepdim=True), rows)

    def _distances_without(
        self, rows: Tensor, gram: Tensor, inverse: Tensor, class_sums: Tensor
    ) -> Tensor:
        """Return the distances of these examples under a fit to all the other examples.

        Args:
            rows: The examples to leave out. Each class must keep one.
            gram: The ``(S, S)`` kernel between the examples.
            inverse: The inverse of ``gram`` plus the ridge.
            class_sums: The ``(S, N)`` sum of each example's kernel over each class.
        """
        ridge = self._ridge
        counts = self.support.counts
        one_hot = ridge.weights[rows]

        # The residuals of the left-out rows follow from their block of the inverse.
        block_rows = rows.to(inverse.device)
        factor = torch.linalg.cholesky(inverse[block_rows[:, None], block_rows])
        residuals = torch.cholesky_solve(in_float64(ridge.coefficients[rows]), factor)
        predictions = one_hot - residuals.to(one_hot)

        # The class means in the kernel's space lose the terms of the left-out rows.
        n_remaining = counts - one_hot.sum(0)
        to_left_out = gram[rows[:, None], rows] @ one_hot
        kernel_to_class = (class_sums[rows] - to_left_out) / n_remaining
        lost_pairs = (one_hot * (2 * class_sums[rows] - to_left_out)).sum(0)
        kernel_within_class = (ridge.closeness * counts**2 - lost_pairs) / n_remaining**2
        return blend_distances(predictions, kernel_to_class, kernel_within_class)


def _plan_rounds(support: Support) -> list[Tensor]:
    """Return the rows of each round. The order in which the examples came makes no difference."""
    usable = support.can_leave_out().nonzero()[:, 0]
    examples = at_least_float32(support.examples[usable])
    direction = torch.arange(1, examples.shape[1] + 1, device=examples.device).sin()
    by_content = usable[(examples * direction).sum(1).argsort(stable=True)]
    rounds: dict[int, list[int]] = {}
    ranks_by_class: dict[int, dict[int, int]] = {}
    columns = support.example_columns.tolist()
    groups = support.groups.tolist()
    for row in by_content.tolist():
        ranks = ranks_by_class.setdefault(columns[row], {})
        rank = ranks.setdefault(groups[row], len(ranks))
        rounds.setdefault(rank, []).append(row)
    return [usable.new_tensor(rows) for rows in rounds.values()]


def choose_gains(support: Support, known: ClassExamples, kind: Kind | None) -> Tensor:
    """Return the ``(1, D)`` factors on the features, which say how much each layer counts."""
    widths = known.widths
    spreads = known.measure_spreads()
    examples = at_least_float32(support.examples) / spreads
    one_hot = support.one_hot_labels()
    if kind is TEXTS and len(widths) <= len(_TEXT_LAYER_SHARES):
        shares = examples.new_tensor(_TEXT_LAYER_SHARES)
        return fit_gains(examples, one_hot, widths, ALPHA, _TEXT_SHARPNESS, shares)
    rows = _sample_rows(support)
    sampled_classes = one_hot[rows].any(0)
    sampled_labels = one_hot[rows][:, sampled_classes]
    return fit_gains(examples[rows], sampled_labels, widths, ALPHA, SHARPNESS) / spreads


def _sample_rows(support: Support) -> Tensor:
    """Take five examples from each class in turn, until the sample is full."""
    turns = support.ranks // _SAMPLE_PER_CLASS
    priorities = turns * support.n_classes + support.example_columns
    return priorities.argsort(stable=True)[:_SAMPLE_SIZE].sort().values


def explains_clearly_better(first: ClassExamples, second: ClassExamples, kind: Kind | None) -> bool:
    """Return whether one embedding of some examples explains their labels better than another."""
    degrees_of_freedom = len(first.labels) * (len(first.classes) - 1)
    needed_lead = _MARGIN + _NOISE / math.sqrt(degrees_of_freedom)
    return _measure_misfit(second, kind) - _measure_misfit(first, kind) > needed_lead


def _measure_misfit(labelled: ClassExamples, kind: Kind | None) -> float:
    """Return how badly the kernel explains the labels, so that encoders can be compared.

    The regression is the mean of a Gaussian process. This is -2 times the logarithm of that
    process's marginal likelihood, for each example and class, and up to a constant.
    """
    support = Support.of(labelled, {})
    examples = at_least_float32(support.examples)
    one_hot = support.one_hot_labels()
    kernel = GaussianKernel(examples, one_hot, choose_gains(support, labelled, kind))
    factor = torch.linalg.cholesky(add_ridge(kernel(examples), one_hot, ALPHA))
    centred_labels = in_float64(one_hot) - 1 / support.n_classes
    variance = (centred_labels * torch.cholesky_solve(centred_labels, factor)).mean()
    return float(variance.log() + 2 * factor.diagonal().log().mean())
