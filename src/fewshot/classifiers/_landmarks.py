"""Kernel ridge regression for many examples, by the Nystrom method.

The exact regression has one coefficient for each example, so its time grows with the cube of their
number. Here only a sample of the examples has coefficients. These are the *landmarks*. The
regression still fits the labels of all the examples, in a time that is proportional to their
number.
"""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from fewshot._core import at_least_float32, in_float64
from fewshot.classifiers._class_examples import MAX_LANDMARKS
from fewshot.classifiers._scorers import LeftOut, Support, shuffle_within_classes
from fewshot.heads import ALPHA, GaussianKernel, blend_distances

MIN_LANDMARKS = 2000
_LANDMARKS_PER_CLASS = 4

_JITTER = 1e-3  # This keeps the system solvable when some landmarks are copies of each other.
_ROWS_PER_BATCH = 1024
_BLOCK_SIZE = 256
_FOLD_SIZE = 128


def count_landmarks(n_classes: int) -> int:
    """Return the number of landmarks for this many classes."""
    wanted = max(MIN_LANDMARKS, _LANDMARKS_PER_CLASS * n_classes)
    return min(wanted, MAX_LANDMARKS)


def draw_from_classes(examples: Tensor, columns: Tensor, n_rows: int) -> Tensor:
    """Return up to ``n_rows`` sorted rows. The classes take turns to give a random example."""
    by_class = columns.argsort(stable=True)
    turns = shuffle_within_classes(examples, columns)[by_class]
    return by_class[turns.argsort(stable=True)[:n_rows]].sort().values


class Nystrom:
    """The regression of labels ``Y`` on the kernel to the landmarks.

    Let ``K`` be the ``(S, M)`` kernel between the examples and the landmarks, and ``G`` the kernel
    among the landmarks. The coefficients ``C`` solve ``(K'K + alpha G) C = K'Y``. If every example
    is a landmark, this is ordinary kernel ridge regression.

    Args:
        examples: The ``(S, D)`` embeddings.
        mark_labels: Maps some rows to ``(B, N)`` values, which are 1 where a row has a label.
        landmarks: The ``(M, D)`` landmarks.
        gains: The ``(1, D)`` factors on the features in the kernel.

    Attributes:
        gram: ``G``.
        coefficients: The ``(M, N)`` solution, in float64.
    """

    def __init__(
        self,
        examples: Tensor,
        mark_labels: Callable[[Tensor], Tensor],
        landmarks: Tensor,
        gains: Tensor,
    ) -> None:
        self._examples = examples
        self._kernel = make_kernel(landmarks, gains)
        self.gram = self._kernel(landmarks)
        system = in_float64(self.gram) * ALPHA
        system.diagonal().add_(ALPHA * _JITTER)
        batches = self.list_batches()
        label_sums = system.new_zeros(mark_labels(batches[0]).shape[1], len(landmarks))
        for rows in batches:
            kernel = in_float64(self.kernel_of(rows))
            _add_lower_triangle_of_product(system, kernel)
            positions, columns = mark_labels(rows).nonzero().to(kernel.device).unbind(1)
            label_sums.index_add_(0, columns, kernel[positions])
        self._factor = torch.linalg.cholesky(system)  # It reads only the lower triangle.
        self.coefficients = torch.cholesky_solve(label_sums.T, self._factor)

    def list_batches(self) -> list[Tensor]:
        """Return all the rows, in batches whose kernel fits in memory."""
        all_rows = torch.arange(len(self._examples), device=self._examples.device)
        return list(all_rows.split(_ROWS_PER_BATCH))

    def kernel_of(self, rows: Tensor) -> Tensor:
        """Return these rows of ``K``."""
        return self._kernel(at_least_float32(self._examples[rows]))

    def whiten(self, kernel: Tensor) -> Tensor:
        """Map ``(B, M)`` rows of ``K`` to ``W``, such that ``W'W`` is their hat matrix."""
        return torch.linalg.solve_triangular(self._factor, in_float64(kernel).T, upper=False)


def make_kernel(landmarks: Tensor, gains: Tensor) -> GaussianKernel:
    """Return the kernel to some landmarks, none of which is padding."""
    return GaussianKernel(landmarks, landmarks.new_ones(len(landmarks), 1), gains)


class LandmarkRegression:
    """The regression of a classifier's centred labels, and its class means among the landmarks.

    Attributes:
        coefficients: The ``(M, N)`` solution.
        closeness: The ``(1, N)`` mean of the kernel over all pairs of landmarks within each class.
    """

    def __init__(self, support: Support, landmark_rows: Tensor, gains: Tensor) -> None:
        self._support = support
        self._landmark_rows = landmark_rows
        landmarks = support.select(landmark_rows)
        self._one_hot = landmarks.one_hot_labels()
        self._nystrom = Nystrom(
            support.examples, self._mark_labels, at_least_float32(landmarks.examples), gains
        )
        gram = self._nystrom.gram
        self._pair_sums = (gram @ self._one_hot * self._one_hot).sum(0, keepdim=True)
        self.closeness = self._pair_sums / landmarks.counts**2
        # The solution is linear in the labels, so centring it is the same as centring those.
        coefficients = self._nystrom.coefficients
        self.coefficients = (coefficients - coefficients.mean(1, keepdim=True)).to(gram)

    def _mark_labels(self, rows: Tensor) -> Tensor:
        return self._support.one_hot(self._support.example_columns[rows])

    def left_out(self) -> Iterator[LeftOut]:
        """Leave out a small share of every class at a time, in closed form."""
        support = self._support
        position_among_landmarks = torch.full_like(support.example_columns, -1)
        position_among_landmarks[self._landmark_rows] = torch.arange(
            len(self._landmark_rows), device=self._landmark_rows.device
        )
        for rows in self._folds(is_landmark=position_among_landmarks >= 0):
            kernel = self._nystrom.kernel_of(rows)
            predictions = self._predict_without(rows, kernel)
            class_means = self._class_means_without(position_among_landmarks[rows], kernel)
            yield LeftOut(blend_distances(predictions, *class_means), rows)

    def _folds(self, is_landmark: Tensor) -> Iterator[Tensor]:
        """Deal the rows out to folds like cards, so that no fold holds a whole class."""
        support = self._support
        rows = support.can_leave_out().nonzero()[:, 0]
        rows = rows[support.ranks[rows].argsort(stable=True)]
        columns = support.example_columns[rows]
        # A class's landmarks are dealt one after the other, so no fold holds all of them either.
        sort_keys = torch.where(is_landmark[rows], 2 * columns, 2 * columns + 1)
        ordered_rows = rows[sort_keys.argsort(stable=True)]
        n_folds = max(math.ceil(len(rows) / _FOLD_SIZE), _LANDMARKS_PER_CLASS)
        for fold in range(min(n_folds, len(rows))):
            yield ordered_rows[fold::n_folds]

    def _predict_without(self, rows: Tensor, kernel: Tensor) -> Tensor:
        """Return the regression's outputs for these examples, had it been fitted without them."""
        one_hot = self._mark_labels(rows)
        fitted = kernel @ self.coefficients + 1 / self._support.n_classes
        # With H as these rows' block of the hat matrix, their residuals grow by (I - H)^-1.
        whitened = self._nystrom.whiten(kernel)
        complement = -whitened.T @ whitened
        complement.diagonal().add_(1)
        factor = torch.linalg.cholesky(complement)
        residuals = torch.cholesky_solve(in_float64(one_hot - fitted), factor)
        return one_hot - residuals.to(one_hot)

    def _class_means_without(self, positions: Tensor, kernel: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean kernel to each class and within each class, without a fold's landmarks.

        Args:
            positions: For each row of the fold, its position among the landmarks, or else -1.
            kernel: The ``(B, M)`` kernel between the fold and the landmarks.
        """
        is_landmark = positions >= 0
        lost = positions[is_landmark]
        lost_one_hot = self._one_hot[lost]
        n_remaining = self._one_hot.sum(0) - lost_one_hot.sum(0)
        sums = kernel @ self._one_hot
        remaining_sums = sums - kernel[:, lost] @ lost_one_hot
        lost_pairs = (lost_one_hot * (sums + remaining_sums)[is_landmark]).sum(0)
        return remaining_sums / n_remaining, (self._pair_sums - lost_pairs) / n_remaining**2


def _add_lower_triangle_of_product(total: Tensor, rows: Tensor) -> None:
    """Add ``rows' rows`` to ``total``. Skipping the blocks above the diagonal halves the time."""
    for start in range(0, len(total), _BLOCK_SIZE):
        stop = start + _BLOCK_SIZE
        total[start:stop, :stop] += rows[:, start:stop].T @ rows[:, :stop]
