"""The examples of a classifier that gives one label, together with the mean of each class.

A *column* is a position among the sorted classes.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from fewshot._core import in_float64
from fewshot._data import Items
from fewshot._fitted import Examples
from fewshot._validation import Label

# The prototypes head needs only class means. For leave-one-out, it also keeps this many examples.
MAX_KEPT_PER_CLASS = 32
# The kernel_ridge head keeps all the examples, up to these limits.
MAX_EXAMPLES = 1_000_000
MAX_LANDMARKS = 10_000

# An example's distances to some classes, measured with an encoder that was tuned without it.
HeldOutDistances = list[tuple[Label, float]]


_HEADS = ("prototypes", "kernel_ridge")


@dataclass(frozen=True)
class Method:
    """How a classifier learns. Only :func:`fewshot.fit` sets more than the head.

    Attributes:
        head: ``"prototypes"`` or ``"kernel_ridge"``.
        use_label_names: Whether the names of the labels may serve as examples.
        balanced: Whether every class counts equally, however many examples it has.
        early_landmarks: Whether to use landmarks as soon as they are faster than an exact solution.
        chosen_encoder: The name of the encoder, if it was chosen from the examples.
    """

    head: str
    use_label_names: bool = False
    balanced: bool = False
    early_landmarks: bool = False
    chosen_encoder: str | None = None

    def __post_init__(self) -> None:
        if self.head not in _HEADS:
            raise ValueError(f"head must be {' or '.join(map(repr, _HEADS))}, got {self.head!r}")


def explain_excess(n_examples: int, n_classes: int) -> str | None:
    """Name the limit of the kernel_ridge head that these numbers exceed, if there is one."""
    if n_examples > MAX_EXAMPLES:
        return (
            f"the kernel_ridge head holds at most {MAX_EXAMPLES:,} examples, and this makes "
            f"{n_examples:,}"
        )
    max_classes = MAX_LANDMARKS // 2  # Leaving out a landmark needs a second one of its class.
    if n_examples > MAX_LANDMARKS and n_classes > max_classes:
        return (
            f"with more than {MAX_LANDMARKS:,} examples, the kernel_ridge head holds at most "
            f"{max_classes:,} classes, and this makes {n_classes:,}"
        )
    return None


@dataclass(frozen=True, eq=False, kw_only=True)
class ClassExamples(Examples):
    """Examples with one label each. An example that has no row still counts towards its mean.

    Attributes:
        keeps_all: Whether every example has a row, and not only the first few of each class. An
            example that has neither a row nor a source is not listed.
        prototypes: The ``(N, D)`` class means.
        counts: The ``(N,)`` numbers of examples in those means.
        held_out: The encoder was tuned on the first ``len(held_out)`` rows, and each of them has
            one entry here. An entry is empty if its example was in no held-out fold.
        early_suspects: For each of those rows that looked mislabelled before tuning, the nearer
            class and the gap. Tuning hides these, because it learns wrong labels too.
        named: The classes that were given by their names. These stay without examples too.
        checked: The ``(C, D)`` embeddings of the inputs on which the model was calibrated.
        checked_labels: Their true labels.
        checked_contents: The hash of each one's content, if it is known.
    """

    keeps_all: bool = False
    prototypes: Tensor = field(default_factory=lambda: torch.empty(0, 0))
    counts: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.int64))
    held_out: list[HeldOutDistances] = field(default_factory=list)
    early_suspects: list[tuple[Label, float] | None] = field(default_factory=list)
    named: list[Label] = field(default_factory=list)
    checked: Tensor = field(default_factory=lambda: torch.empty(0, 0))
    checked_labels: list[Label] = field(default_factory=list)
    checked_contents: list[str | None] = field(default_factory=list)

    @cached_property
    def columns(self) -> Tensor:
        """The column of each row."""
        return self.find_columns(self.labels)[self.owners]

    @cached_property
    def untaught(self) -> list[Label]:
        """The classes that have a name but no example."""
        return [label for label in self.named if self.counts[self.column_of[label]] == 0]

    def with_names(self, names: Sequence[str]) -> Self:
        """Add classes by their names alone."""
        if isinstance(names, str) or not all(isinstance(name, str) for name in names):
            raise TypeError(f"classes must be a list of names, got {str(names)[:100]}")
        if not self.keeps_all or self.held_out or any(isinstance(x, int) for x in self.classes):
            raise ValueError(
                "a class can be given by its name only to a model with the default head, which is "
                "not tuned and whose labels are strings; give the class an example instead"
            )
        classes: list[Label] = sorted({*self.classes, *map(str, names)})
        columns = self.counts.new_tensor([classes.index(label) for label in self.classes])
        prototypes = self.embeddings.new_zeros(len(classes), sum(self.widths))
        counts = self.counts.new_zeros(len(classes)).index_copy(0, columns, self.counts)
        if self.classes:
            prototypes[columns] = self.prototypes
        named: list[Label] = sorted({*self.named, *map(str, names)})
        return replace(self, classes=classes, prototypes=prototypes, counts=counts, named=named)

    def count(self) -> dict[str, Any]:
        """Also count the examples that are not listed."""
        return {"n_examples": int(self.counts.sum()), "counts": self.counts.tolist()}

    def taught_only(self) -> Self:
        """Leave out the classes that have no example."""
        return replace(self, named=[])._drop([], self.prototypes, self.counts)

    def find_columns(self, labels: Iterable[Label]) -> Tensor:
        """Return the column of each label, or -1 for a label that is not a class."""
        columns = [self.column_of.get(label, -1) for label in labels]
        return torch.tensor(columns, dtype=torch.int64, device=self.counts.device)

    @cached_property
    def column_of(self) -> dict[Label, int]:
        """The column of each class."""
        return {label: column for column, label in enumerate(self.classes)}

    def require_columns(self, labels: list[Label]) -> Tensor:
        """Return the column of each label, or raise an error for a label that is not a class."""
        for label in labels:
            if label not in self.column_of:
                raise ValueError(
                    f"there is no class {label!r}; the classes are {str(self.classes)[:200]}"
                )
        return self.find_columns(labels)

    def expecting(self, items: Items) -> Self:
        """Also refuse at once what would be too many examples."""
        n_examples = int(self.counts.sum()) + (items.expected_count or 0)
        self._check_limits(n_examples, len({*self.classes, *(items.labels or [])}))
        return super().expecting(items)

    def _check_limits(self, n_examples: int, n_classes: int) -> None:
        excess = explain_excess(n_examples, n_classes) if self.keeps_all else None
        if excess is not None:
            raise ValueError(f"{excess}; use fewer, or fit with the head 'prototypes'")

    def extended(self, batches: Iterable[Examples]) -> Self:
        """Also update the class means. Only the rows that are kept stay in memory."""
        counts = Counter(dict(zip(self.classes, self.counts.tolist(), strict=True)))
        sums = _ClassSums(self)

        def count_each() -> Iterator[Examples]:
            n_examples = counts.total()
            for batch in batches:
                is_kept = []
                for label in batch.labels:
                    counts[label] += 1
                    is_kept.append(self.keeps_all or counts[label] <= MAX_KEPT_PER_CLASS)
                n_examples += len(is_kept)
                self._check_limits(n_examples, len(counts))  # A stream has no known length.
                sums.add(batch.labels, batch.embeddings)
                if any(is_kept) or any(batch.sources):
                    yield _drop_rows(batch, is_kept)

        listed = super().extended(count_each())
        if counts.total() == self.counts.sum():
            return self
        classes = sorted(counts)
        sizes = torch.tensor([counts[label] for label in classes], device=listed.owners.device)
        prototypes = sums.select(classes) / in_float64(sizes[:, None].clamp_min(1))
        return replace(
            listed, classes=classes, prototypes=prototypes.to(listed.embeddings), counts=sizes
        )

    def without(self, positions: Collection[int]) -> Self:
        """Also update the class means, which needs the row of each example that is removed."""
        for position in set(positions) - set(self.owners.tolist()):
            raise ValueError(
                f"{self.name_at(position) or 'an example'} cannot be taken out, because the "
                f"prototypes head stores only the first {MAX_KEPT_PER_CLASS} examples of a class "
                "separately; fit the model again"
            )
        is_removed = self._mark_rows(positions)
        columns = self.columns[is_removed]
        sums = in_float64(self.prototypes) * in_float64(self.counts[:, None])
        removed = in_float64(self.embeddings[is_removed])
        sums = sums.index_add(0, columns.to(sums.device), removed, alpha=-1)
        counts = self.counts - columns.bincount(minlength=len(self.classes))
        prototypes = (sums / in_float64(counts[:, None].clamp_min(1))).to(self.prototypes)
        return self._drop(positions, prototypes, counts)

    def without_class(self, label: Label) -> Self:
        """Remove one class and its examples."""
        counts = self.counts.index_fill(0, self.require_columns([label]), 0)
        positions = [position for position, each in enumerate(self.labels) if each == label]
        named = [each for each in self.named if each != label]
        return replace(self, named=named)._drop(positions, self.prototypes, counts)

    def _mark_rows(self, positions: Collection[int]) -> Tensor:
        is_marked = torch.zeros(len(self.labels), dtype=torch.bool, device=self.owners.device)
        is_marked[list(positions)] = True
        return is_marked[self.owners]

    def _drop(self, positions: Collection[int], prototypes: Tensor, counts: Tensor) -> Self:
        row_stays = (~self._mark_rows(positions)).tolist()
        class_stays = (counts > 0).index_fill(0, self.find_columns(self.named), True)
        return replace(
            super().without(positions),
            classes=list(compress(self.classes, class_stays.tolist())),
            prototypes=prototypes[class_stays],
            counts=counts[class_stays],
            held_out=list(compress(self.held_out, row_stays)),
            early_suspects=list(compress(self.early_suspects, row_stays)),
        )


def _drop_rows(batch: Examples, is_kept: list[bool]) -> Examples:
    """Keep some rows of a batch. The other examples stay listed if they have a source."""
    if all(is_kept):
        return batch
    rows = [row for row, stays in enumerate(is_kept) if stays]
    reduced = replace(batch, embeddings=batch.embeddings[rows], owners=batch.owners[rows])
    if any(batch.sources):
        return reduced
    labels = [batch.labels[row] for row in rows]
    owners = batch.owners[: len(rows)]
    return replace(reduced, owners=owners, labels=labels, sources=[None] * len(rows))


class _ClassSums:
    """The sum of each class's embeddings in float64. Each class gets a slot when it arrives."""

    def __init__(self, start: ClassExamples) -> None:
        self._slot_of = dict(start.column_of)
        self._sums = in_float64(start.prototypes) * in_float64(start.counts[:, None])

    def add(self, labels: list[Label], embeddings: Tensor) -> None:
        """Add ``(B, D)`` embeddings to the classes that their labels name."""
        slots = [self._slot_of.setdefault(label, len(self._slot_of)) for label in labels]
        rows = in_float64(embeddings)
        if len(self._sums) < len(self._slot_of):
            # The tensor doubles, so that the total time of growing stays linear.
            larger = rows.new_zeros(2 * len(self._slot_of), rows.shape[1])
            if len(self._sums) > 0:
                larger[: len(self._sums)] = self._sums
            self._sums = larger
        self._sums.index_add_(0, torch.tensor(slots, dtype=torch.int64, device=rows.device), rows)

    def select(self, classes: list[Label]) -> Tensor:
        """Return the ``(N, D)`` sums of these classes."""
        return self._sums[[self._slot_of[label] for label in classes]]
