"""A classifier's answers in detail, and the report that compares them with the true labels."""

import math
import statistics
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fewshot._answers import Answer
from fewshot._files import label_meaning
from fewshot._items import Items, Source
from fewshot._kinds import Kind, path_and_text
from fewshot._validation import Label
from fewshot.classifiers._calibration import Rejection
from fewshot.classifiers._heads import DISTANCES_PER_BATCH
from fewshot.classifiers._precision import list_cuts, wilson_interval
from fewshot.classifiers._state import Memory, State

_SHARES_ANSWERED = (0.2, 0.4, 0.6, 0.8, 0.9, 1.0)
_ROUNDING_ERROR = 1e-4  # Two embeddings of the same input differ by less than this share.


@dataclass(frozen=True)
class Report:
    """The result of :meth:`PrototypicalClassifier.report`.

    Attributes:
        accuracy: The share of correct answers. With ``reject=True``, it counts only the answers
            that were given.
        interval: Wilson's 95% interval for the accuracy. It allows for the choice of the test
            inputs, but not for the choice of the examples.
        classes: Three figures for each class that occurs as a label or as an answer. ``n`` is the
            number of inputs with that label. ``recall`` is the share of those inputs that were
            answered correctly. ``precision`` is the share of correct answers among the answers
            with that class. A share is ``None`` if there is nothing to count.
        confusions: ``(label, answer, count)`` for each kind of mistake, the most common first.
        mistakes: ``(label, Answer)`` for each wrong answer, the most confident first.
        answered: The share of the inputs that got an answer. It is 1 without ``reject=True``.
        coverage: ``(min_probability, answered, precision)`` for a few cuts. If answers below that
            probability were withheld, this share of the inputs would get an answer, and this
            share of those answers would be right.
    """

    accuracy: float
    interval: tuple[float, float]
    classes: dict[Label, dict[str, float | None]]
    confusions: list[tuple[Label, Label, int]]
    mistakes: list[tuple[Label, Answer]]
    answered: float = 1.0
    coverage: Sequence[tuple[float, float, float]] = ()

    @property
    def balanced_accuracy(self) -> float:
        """The mean recall of the classes. Unlike the accuracy, it counts all classes equally."""
        recalls = [figures["recall"] for figures in self.classes.values()]
        return statistics.fmean(recall for recall in recalls if recall is not None)

    @property
    def majority_accuracy(self) -> float:
        """The accuracy of always answering the class that has the most test inputs."""
        sizes = [figures["n"] or 0 for figures in self.classes.values()]
        return max(sizes) / sum(sizes)


def make_answers(
    state: State,
    embeddings: Tensor,
    scale: float | Tensor,
    names: Sequence[str | None],
    kind: Kind | None,
    rejection: Rejection | None = None,
) -> Iterator[Answer]:
    """Yield an answer for each embedding of a batch.

    Args:
        state: The state of the classifier.
        embeddings: The ``(B, D)`` batch.
        scale: The factor on the distances.
        names: The path or text of each input, or ``None`` for an input that has neither.
        kind: Their kind.
        rejection: The rule for withholding answers, if any should be withheld.
    """
    classes = state.memory.classes
    distances = state.head.distances(embeddings)
    nearest, columns = distances.min(1)
    second_columns = distances.scatter(1, columns[:, None], math.inf).argmin(1).tolist()
    probabilities = (-scale * distances).softmax(1).amax(1).tolist()
    is_rejected = [False] * len(distances)
    if rejection is not None:
        is_rejected = rejection.rejects(distances).tolist()
    nearest_distances = nearest.tolist()
    nearest_examples = _find_nearest_examples(state, embeddings, columns)
    for i, column in enumerate(columns.tolist()):
        path, text = path_and_text(names[i], kind)
        answer = Answer(
            path,
            label=classes[column],
            probability=probabilities[i],
            runner_up=None if second_columns[i] == column else classes[second_columns[i]],
            distance=nearest_distances[i],
            nearest_example=nearest_examples[i],
            text=text,
        )
        if is_rejected[i]:
            answer = replace(answer, label=None, probability=None, runner_up=answer.label)
        yield answer


def _find_nearest_examples(state: State, embeddings: Tensor, columns: Tensor) -> list[str | None]:
    """For each embedding, name the nearest example of the class in ``columns``."""
    memory = state.memory
    if not any(memory.sources):
        return [None] * len(embeddings)
    rows = _find_nearest_rows(state, embeddings, columns)
    return [memory.example_name(row) for row in rows.tolist()]


def _find_nearest_rows(state: State, embeddings: Tensor, columns: Tensor | None = None) -> Tensor:
    """Return the row of each embedding's nearest example, in the given classes or in any."""
    memory = state.memory
    batch_size = max(1, DISTANCES_PER_BATCH // len(memory.examples))
    positions = torch.arange(len(embeddings), device=embeddings.device)
    nearest_rows = []
    for batch in positions.split(batch_size):
        # Label names come after the examples, and are never taken as the nearest example.
        distances = state.head.distances_to_examples(embeddings[batch])[:, : len(memory.examples)]
        if columns is not None:
            of_other_class = memory.example_columns != columns[batch, None]
            distances = distances.masked_fill(of_other_class, math.inf)
        nearest_rows.append(distances.argmin(1))
    return torch.cat(nearest_rows)


def count_own_examples(state: State, embeddings: Tensor) -> int:
    """Count the embeddings that equal one of the model's examples."""
    differences = embeddings - state.memory.examples[_find_nearest_rows(state, embeddings)]
    return int((differences.norm(dim=1) <= _ROUNDING_ERROR * embeddings.norm(dim=1)).sum())


def make_report(results: Iterable[tuple[Label, Answer]]) -> Report:
    """Count pairs of a true label and an answer. There must be at least one pair."""
    n_labelled: Counter[Label] = Counter()
    pair_counts: Counter[tuple[Label, Label]] = Counter()
    mistakes = []
    probabilities = []
    is_correct = []
    for label, answer in results:
        n_labelled[label] += 1
        if answer.label is None:  # The input was rejected.
            continue
        pair_counts[label, answer.label] += 1
        probabilities.append(answer.probability)
        is_correct.append(answer.label == label)
        if answer.label != label:
            mistakes.append((label, answer))
    mistakes.sort(key=lambda mistake: mistake[1].probability or 0, reverse=True)
    n_answers = pair_counts.total()
    accuracy = (n_answers - len(mistakes)) / max(n_answers, 1)
    confusions = [
        (label, answered, count)
        for (label, answered), count in pair_counts.most_common()
        if label != answered
    ]
    return Report(
        accuracy=accuracy,
        interval=wilson_interval(accuracy, n_answers),
        classes=_class_figures(n_labelled, pair_counts),
        confusions=confusions,
        mistakes=mistakes,
        answered=n_answers / n_labelled.total(),
        coverage=_tabulate_coverage(probabilities, is_correct, n_labelled.total()),
    )


def _class_figures(
    n_labelled: Counter[Label], pair_counts: Counter[tuple[Label, Label]]
) -> dict[Label, dict[str, float | None]]:
    n_answered: Counter[Label] = Counter()
    for (_, answered), count in pair_counts.items():
        n_answered[answered] += count
    figures = {}
    for label in sorted({*n_labelled, *n_answered}):
        n_correct = pair_counts[label, label]
        figures[label] = {
            "n": n_labelled[label],
            "recall": n_correct / n_labelled[label] if n_labelled[label] else None,
            "precision": n_correct / n_answered[label] if n_answered[label] else None,
        }
    return figures


def _tabulate_coverage(
    probabilities: Sequence[float | None], is_correct: Sequence[bool], n_inputs: int
) -> list[tuple[float, float, float]]:
    """Return the cuts that come nearest to answering some round shares of the inputs."""
    cuts = list_cuts(np.array(probabilities, dtype=np.float64), np.array(is_correct, dtype=bool))
    if not cuts:
        return []
    shares = np.array([cut.n_answered / n_inputs for cut in cuts])
    chosen = sorted({int(np.abs(shares - wanted).argmin()) for wanted in _SHARES_ANSWERED})
    return [(cuts[i].min_probability, float(shares[i]), cuts[i].precision) for i in chosen]


def find_fitted_inputs(items: Items, examples: Iterable[Source]) -> list[str]:
    """Return the paths or texts of those items that are among a model's examples."""
    known = {source.key(items.kind) for source in examples}
    sources = items.with_sources().sources if known else None
    return [source.name for source in sources or [] if source.key(items.kind) in known]


def warn_if_misleading(report: Report, items: Items, memory: Memory) -> None:
    """Warn of anything that makes the accuracy in a report misleading."""
    fitted = find_fitted_inputs(items, [source for source, _ in memory.labelled_sources()])
    if fitted:
        warnings.warn(
            f"{len(fitted)} of these inputs, such as {fitted[0][:200]!r}, are among the model's "
            "examples, so the accuracy is too high; test on inputs that were not fitted",
            stacklevel=3,
        )
    if len(memory.classes) == 1:
        warnings.warn(
            "the model has only one class, so every input is given that label and the accuracy "
            "says nothing; judge the model by the inputs that --reject (reject=True) accepts",
            stacklevel=3,
        )
    warn_of_unknown_labels(report.classes, memory.classes)


def warn_of_unknown_labels(labels: Iterable[Label], classes: list[Label]) -> None:
    """Warn if some of the true labels are not among the model's classes."""
    unknown = sorted(set(labels) - set(classes))
    if unknown:
        warnings.warn(_describe_unknown_labels(unknown, classes), stacklevel=4)


def _describe_unknown_labels(unknown: list[Label], classes: list[Label]) -> str:
    message = (
        f"the model lacks {len(unknown)} of these classes, such as {unknown[0]!r}, so their "
        "inputs count as wrong answers"
    )
    class_with_meaning = {label_meaning(str(name)): name for name in classes}
    for label in unknown:
        similar = class_with_meaning.get(label_meaning(str(label)))
        if similar is not None:
            return f"{message}; if {label!r} means the class {similar!r}, spell it that way"
    return message
