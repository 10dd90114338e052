"""How a classifier would treat its own examples if they were new, found by leaving them out.

These estimates give the calibration, each class's accuracy, and the examples that look mislabelled.

If the encoder was tuned on an example, leaving that example out of the head is not enough. Such an
example counts only if it has held-out distances, from an encoder that was tuned without it.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fewshot._media import Kind, path_and_text
from fewshot._validation import Label
from fewshot.classifiers._calibration import HeldOutBatches
from fewshot.classifiers._class_examples import ClassExamples, HeldOutDistances
from fewshot.classifiers._scorers import ClassScorer, LeftOut

_STORED_CLASSES = 16  # Held-out distances are stored only for this many nearest classes.
_ROWS_PER_BATCH = 256


@dataclass(frozen=True)
class Suspect:
    """An example that is taken for another class when it is left out of the fit.

    Attributes:
        index: Its position among the examples that the classifier keeps, in the order of fitting.
        path: Its file, if it was given as a file.
        label: The label that it was given.
        looks_like: The class that it is nearest to.
        gap: How much nearer that class is than its own class.
        text: The example itself, if it is a text.
    """

    index: int
    path: str | None
    label: Label
    looks_like: Label
    gap: float
    text: str | None = None


def count_calibration_examples(scorer: ClassScorer) -> int:
    """Count the examples that can stand in for new inputs."""
    held_out = scorer.examples.held_out
    with_stored_distances = [distances for distances in held_out if distances]
    return len(with_stored_distances) + int(scorer.support.can_leave_out()[len(held_out) :].sum())


def left_out_batches(scorer: ClassScorer) -> HeldOutBatches:
    """Yield the distances that the examples would get as new inputs, with their true columns."""
    for distances, rows in left_out_rows(scorer):
        yield distances, scorer.examples.columns[rows]


def left_out_rows(scorer: ClassScorer) -> Iterator[LeftOut]:
    """Yield the same distances as :func:`left_out_batches`, with the examples' rows."""
    excess = scorer.estimate_excess()
    for distances, rows in _left_out(scorer):
        yield LeftOut(distances - excess, rows)


def class_accuracies(scorer: ClassScorer) -> dict[Label, float | None]:
    """Return each class's accuracy, or ``None`` if none of its examples can be left out."""
    classes = scorer.examples.classes
    if len(classes) == 1:  # Every answer would be correct, which says nothing.
        return dict.fromkeys(classes)
    n_correct = torch.zeros(len(classes), dtype=torch.int64, device="cpu")
    n_tried = torch.zeros_like(n_correct)
    for distances, rows in _left_out(scorer, for_accuracy=True):
        columns = scorer.examples.columns[rows]
        is_correct = distances.argmin(1) == columns
        n_correct += columns[is_correct].cpu().bincount(minlength=len(classes))
        n_tried += columns.cpu().bincount(minlength=len(classes))
    counts = zip(classes, n_correct.tolist(), n_tried.tolist(), strict=True)
    return {label: correct / tried if tried else None for label, correct, tried in counts}


def find_suspects(scorer: ClassScorer, kind: Kind | None) -> list[Suspect]:
    """List the examples that look mislabelled, with the largest gap first."""
    examples = scorer.examples
    found = find_misclassified(scorer)
    for row, earlier in enumerate(examples.early_suspects):
        if earlier is not None and earlier[0] in examples.column_of:
            found[row] = earlier
    suspects = []
    for row, (looks_like, gap) in found.items():
        position = int(examples.owners[row])
        path, text = path_and_text(examples.name_at(position), kind)
        suspects.append(Suspect(row, path, examples.labels[position], looks_like, gap, text))
    return sorted(suspects, key=lambda suspect: suspect.gap, reverse=True)


def find_misclassified(scorer: ClassScorer) -> dict[int, tuple[Label, float]]:
    """Map the row of each misclassified example to its nearest class and its gap."""
    examples = scorer.examples
    found = {}
    for distances, rows in _left_out(scorer):
        nearest_distances, nearest_columns = distances.min(1)
        own_distances = distances.gather(1, examples.columns[rows, None])[:, 0]
        gaps = own_distances - nearest_distances
        wrong = gaps > 0
        for row, column, gap in zip(
            rows[wrong].tolist(), nearest_columns[wrong].tolist(), gaps[wrong].tolist(), strict=True
        ):
            found[row] = (examples.classes[column], gap)
    return found


def _left_out(scorer: ClassScorer, for_accuracy: bool = False) -> Iterator[LeftOut]:
    """Yield the stored distances of tuned-on examples, and then the scorer's for the others."""
    examples = scorer.examples
    for distances, rows in _stored_distances(examples):
        yield LeftOut(distances + _offsets_of(scorer), rows)
    n_tuned_on = len(examples.held_out)
    if n_tuned_on == len(examples.embeddings):
        return
    for distances, rows in scorer.left_out_for_accuracy() if for_accuracy else scorer.left_out():
        is_new = rows >= n_tuned_on
        yield LeftOut(distances[is_new], rows[is_new])


def _offsets_of(scorer: ClassScorer) -> Tensor | float:
    """Return the offsets for uneven classes. They change later, so stored distances omit them."""
    return scorer.solution.get("offsets", 0.0)


def _stored_distances(examples: ClassExamples) -> Iterator[LeftOut]:
    rows = [row for row, distances in enumerate(examples.held_out) if distances]
    device = examples.counts.device
    for start in range(0, len(rows), _ROWS_PER_BATCH):
        batch = rows[start : start + _ROWS_PER_BATCH]
        table = [_to_all_columns(examples.held_out[row], examples.column_of) for row in batch]
        yield LeftOut(torch.tensor(table, device=device), torch.tensor(batch, device=device))


def _to_all_columns(stored: HeldOutDistances, column_of: dict[Label, int]) -> list[float]:
    """Return one distance per class. A class with no stored distance counts as far away."""
    known = {column_of[label]: distance for label, distance in stored if label in column_of}
    far = 2 * max(known.values())
    return [known.get(column, far) for column in range(len(column_of))]


def measure_held_out(scorer: ClassScorer, is_held_out: Tensor) -> dict[int, HeldOutDistances]:
    """Return the distances to store for the examples that a mask marks, by row.

    The encoder that made the scorer's examples must have been tuned without those examples.
    """
    examples = scorer.examples
    measured = {}
    for distances, rows in scorer.left_out():
        chosen = is_held_out.to(rows.device)[rows]
        without_offsets = distances[chosen] - _offsets_of(scorer)
        for row, to_classes in zip(rows[chosen].tolist(), without_offsets, strict=True):
            columns = set(to_classes.argsort()[:_STORED_CLASSES].tolist())
            columns.add(int(examples.columns[row]))
            measured[row] = [
                (examples.classes[column], float(to_classes[column])) for column in sorted(columns)
            ]
    return measured
