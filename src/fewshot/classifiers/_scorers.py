"""What a classifier's scorer is, and the simplest one, which measures distances to class means."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from fewshot._core import at_least_float32, full_precision, squared_distances
from fewshot._fitted import Scorer, Solution, draw_lots, group_near_copies
from fewshot.classifiers._class_examples import ClassExamples

DISTANCES_PER_BATCH = 1 << 22
_LEAST_SIZE_FACTOR = 1.1  # Classes of similar sizes share one threshold.
# A solution may hold the embeddings of label names, and their columns, under these keys.
NAME_EMBEDDINGS = "words"
NAME_COLUMNS = "word_columns"


@dataclass(frozen=True, eq=False)
class Support:
    """The rows that a scorer compares inputs with: the examples, and then any label names.

    Attributes:
        prototypes: The ``(N, D)`` class means.
        counts: The ``(N,)`` numbers of embeddings in those means.
        examples: The ``(S, D)`` embeddings that are kept one by one.
        example_columns: The ``(S,)`` class of each, as a position among the classes.
        n_label_names: How many of the last embeddings are those of label names.
    """

    prototypes: Tensor
    counts: Tensor
    examples: Tensor
    example_columns: Tensor
    n_label_names: int = 0

    @classmethod
    def of(cls, examples: ClassExamples, solution: Solution) -> "Support":
        """Return the examples' rows, followed by the label names that ``solution`` holds."""
        support = cls(examples.prototypes, examples.counts, examples.embeddings, examples.columns)
        if NAME_EMBEDDINGS not in solution:
            return support
        return support._with_label_names(solution[NAME_EMBEDDINGS], solution[NAME_COLUMNS])

    @property
    def n_classes(self) -> int:
        """The number of classes."""
        return len(self.prototypes)

    def _with_label_names(self, embeddings: Tensor, columns: Tensor) -> "Support":
        """Add the embedding of one label name to each of these classes."""
        counts = self.counts.index_add(0, columns, torch.ones_like(columns))
        offsets = embeddings.to(self.prototypes) - self.prototypes[columns]
        return Support(
            prototypes=self.prototypes.index_add(0, columns, offsets / counts[columns, None]),
            counts=counts,
            examples=torch.cat([self.examples, embeddings.to(self.examples)]),
            example_columns=torch.cat([self.example_columns, columns]),
            n_label_names=len(embeddings),
        )

    def select(self, rows: Tensor) -> "Support":
        """Return some of the examples, with their own counts. Label names become examples."""
        columns = self.example_columns[rows]
        counts = columns.bincount(minlength=self.n_classes)
        return Support(self.prototypes, counts, self.examples[rows], columns)

    def one_hot(self, columns: Tensor) -> Tensor:
        """Map ``(B,)`` columns to ``(B, N)`` labels, in the type in which a head computes."""
        all_columns = torch.arange(self.n_classes, device=columns.device)
        dtype = torch.promote_types(self.examples.dtype, torch.float32)
        return (columns[:, None] == all_columns).to(dtype)

    def one_hot_labels(self) -> Tensor:
        """Return the ``(S, N)`` labels of the examples."""
        return self.one_hot(self.example_columns)

    def counts_without_label_names(self) -> Tensor:
        """Return the number of examples that the user gave for each class."""
        n_examples = len(self.examples) - self.n_label_names
        name_columns = self.example_columns[n_examples:]
        return self.counts - name_columns.bincount(minlength=self.n_classes)

    def can_leave_out(self) -> Tensor:
        """Mark the examples whose class has another example. The mask is false for label names."""
        mask = self.counts_without_label_names()[self.example_columns] > 1
        n_examples = len(self.examples) - self.n_label_names
        mask[n_examples:] = False
        return mask

    @cached_property
    def groups(self) -> Tensor:
        """For each row, the first of the rows with which it must be left out."""
        n_examples = len(self.examples) - self.n_label_names
        groups = torch.arange(len(self.examples), device=self.examples.device)
        examples = slice(n_examples)
        groups[examples] = group_near_copies(
            self.examples[examples], self.example_columns[examples]
        )
        return groups

    @cached_property
    def ranks(self) -> Tensor:
        """Each row's place in a shuffled order of its class, for drawing samples."""
        return shuffle_within_classes(self.examples, self.example_columns)

    def count_groups(self) -> Tensor:
        """Return the size of each class if near copies count once."""
        n_copies = self.example_columns.bincount(minlength=self.n_classes)
        n_copies -= self.example_columns[self.groups.unique()].bincount(minlength=self.n_classes)
        return self.counts - n_copies


class LeftOut(NamedTuple):
    """The ``(B, N)`` distances that some examples would get as new inputs, and their rows."""

    distances: Tensor
    rows: Tensor


class ClassScorer(Scorer):
    """Measures the distance from an embedding to each class. The nearest class is the answer."""

    examples: ClassExamples

    def __init__(self, examples: ClassExamples, solution: Solution) -> None:
        super().__init__(examples, solution)
        self.support = Support.of(examples, solution)

    def score(self, embeddings: Tensor) -> dict[str, Tensor]:
        """Return the distances."""
        return {"distances": self.distances(embeddings)}

    def measure_doubt(self, embeddings: Tensor) -> Tensor:
        """An answer is doubtful if the second class is nearly as close as the first."""
        distances = self.distances(embeddings)
        if distances.shape[1] == 1:
            return distances[:, 0]
        nearest, second = distances.topk(2, largest=False).values.unbind(1)
        return nearest - second

    def find_nearest_rows(self, embeddings: Tensor, columns: Tensor | None = None) -> Tensor:
        """Return the row of each embedding's nearest example, in the given classes or in any."""
        n_rows = len(self.examples.embeddings)  # Label names come after these, and do not count.
        positions = torch.arange(len(embeddings), device=embeddings.device)
        nearest_rows = []
        for batch in positions.split(max(1, DISTANCES_PER_BATCH // n_rows)):
            distances = self.distances_to_examples(embeddings[batch])[:, :n_rows]
            if columns is not None:
                of_other_class = self.examples.columns != columns[batch, None]
                distances = distances.masked_fill(of_other_class, torch.inf)
            nearest_rows.append(distances.argmin(1))
        return torch.cat(nearest_rows)

    @abstractmethod
    def distances(self, embeddings: Tensor) -> Tensor:
        """Map ``(B, D)`` embeddings to their ``(B, N)`` distances to the classes."""

    @abstractmethod
    def distances_to_examples(self, embeddings: Tensor) -> Tensor:
        """Map ``(B, D)`` embeddings to their ``(B, S)`` distances to the kept examples."""

    @abstractmethod
    def left_out(self) -> Iterator[LeftOut]:
        """Yield the distances that the examples would get if the scorer had not seen them."""

    def left_out_for_accuracy(self) -> Iterator[LeftOut]:
        """Like :meth:`left_out`, but only the choice of the nearest class must be realistic."""
        return self.left_out()

    def estimate_excess(self) -> float:
        """Return how much farther a left-out example seems than a new input, on average."""
        return 0.0

    def estimate_size_factors(self) -> Tensor:
        """Return how many times farther each class's inputs lie, because the class is small."""
        return torch.ones_like(self.support.counts)


class PrototypeScorer(ClassScorer):
    """The squared distance to each class mean."""

    def __init__(self, examples: ClassExamples, solution: Solution) -> None:
        super().__init__(examples, solution)
        # Distances between points far from zero lose their precision.
        prototypes = at_least_float32(self.support.prototypes)
        self._origin = prototypes.mean(0)
        self._centres = prototypes - self._origin

    def distances(self, embeddings: Tensor) -> Tensor:
        """Return the squared distances to the prototypes."""
        return self._measure(embeddings, self._centres)

    def distances_to_examples(self, embeddings: Tensor) -> Tensor:
        """Return the squared distances to the kept examples."""
        return self._measure(embeddings, self.support.examples - self._origin)

    def _measure(self, embeddings: Tensor, centres: Tensor) -> Tensor:
        with full_precision(embeddings.device):
            rows = embeddings - self._origin
            return squared_distances(rows, centres.to(rows.dtype))

    def estimate_size_factors(self) -> Tensor:
        """On average, the squared distance to a mean of n examples is proportional to 1 + 1 / n."""
        spreads = 1 + 1 / self.support.count_groups()
        factors = spreads / spreads.min()
        return factors.where(factors >= _LEAST_SIZE_FACTOR, 1)

    def left_out(self) -> Iterator[LeftOut]:
        """Leave each example, with its near copies, out of its own prototype.

        A new input is compared with a mean of n examples, and not of n - 1. On average, that
        multiplies its squared distance by 1 - 1 / n^2.
        """
        support = self.support
        examples = at_least_float32(support.examples)
        columns = support.example_columns
        groups = support.groups
        residuals = examples - at_least_float32(support.prototypes)[columns]
        group_residuals = torch.zeros_like(residuals).index_add(0, groups, residuals)[groups]
        n_others = (support.counts[columns] - groups.bincount()[groups]).clamp_min(1)
        to_own_class = (residuals + group_residuals / n_others[:, None]).square().sum(1)
        to_own_class = to_own_class * (1 - 1 / support.count_groups()[columns].to(examples) ** 2)

        usable_rows = support.can_leave_out().nonzero()[:, 0]
        for rows in usable_rows.split(max(1, DISTANCES_PER_BATCH // support.n_classes)):
            distances = self.distances(examples[rows])
            own = to_own_class[rows, None].to(distances)
            yield LeftOut(distances.scatter(1, columns[rows, None], own), rows)


def shuffle_within_classes(rows: Tensor, columns: Tensor) -> Tensor:
    """Return each row's rank in its class. It follows from the row, and not from its position."""
    order = draw_lots(rows).argsort(stable=True)
    return torch.empty_like(columns).scatter_(0, order, ranks_in_class(columns[order]))


def ranks_in_class(columns: Tensor) -> Tensor:
    """For each item, count the earlier items of the same class.

    Example:
        >>> ranks_in_class(torch.tensor([5, 7, 5, 5]))
        tensor([0, 0, 1, 2])
    """
    sorted_columns, order = columns.sort(stable=True)
    class_starts = torch.searchsorted(sorted_columns, sorted_columns)
    sorted_ranks = torch.arange(len(order), device=order.device) - class_starts
    return torch.empty_like(sorted_ranks).scatter_(0, order, sorted_ranks)
