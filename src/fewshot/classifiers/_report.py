"""The report that compares a classifier's answers with the true labels."""

import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass

import numpy as np

from fewshot._display import Picture, Scorecard, Table, name_item, percent, tabulate_first
from fewshot._media import Kind, path_and_text
from fewshot._rules import Answer
from fewshot._validation import Label, warn
from fewshot.classifiers._precision import list_cuts, wilson_interval

_SHARES_ANSWERED = (0.2, 0.4, 0.6, 0.8, 0.9, 1.0)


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

    def show(self, kind: Kind) -> Scorecard:
        """Return the report in the forms that ``fewshot evaluate`` prints.

        :meta private:
        """
        class_rows = [
            [label, figures["n"], percent(figures["recall"]), percent(figures["precision"])]
            for label, figures in self.classes.items()
        ]
        details: list[str | Table] = [
            "",
            Table(["class", f"{kind.name}s", "recall", "precision"], class_rows),
        ]
        if len(self.coverage) > 1:
            details += tabulate_first(
                "A minimum probability, which fewshot calibrate can set, would have these results",
                ["minimum probability", "answered", "precision"],
                [
                    [f"{cut:.3f}", percent(share), f"{right:.1%}"]
                    for cut, share, right in self.coverage
                ],
            )
        rows = []
        records = []
        pictures = []
        for label, answer in self.mistakes:
            item = name_item(answer.path, answer.text)
            example = name_item(*path_and_text(answer.nearest_example, kind))
            rows.append([item, label, answer.label, percent(answer.probability), example])
            record = asdict(answer) | {"truth": label}
            del record["error"]
            if kind.are_files or answer.path is None:
                del record["text" if kind.are_files else "path"]
            records.append(record)
            nearest = Picture(answer.nearest_example, f"near {answer.label}")
            pictures.append([Picture(answer.path, f"is {label}"), nearest])
        details += tabulate_first("Confusions", ["label", "taken for", "times"], self.confusions)
        details += tabulate_first(
            "The mistakes that the model was surest of, all of which --json lists",
            [kind.name, "label", "answer", "probability", "nearest example"],
            rows,
        )
        record = vars(self) | {
            "mistakes": records,
            "balanced_accuracy": self.balanced_accuracy,
            "majority_accuracy": self.majority_accuracy,
        }
        return Scorecard(self._describe_accuracy(), details, record, pictures)

    def _describe_accuracy(self) -> str:
        sizes = [figures["n"] for figures in self.classes.values() if figures["n"]]
        low, high = self.interval
        interval = f"(95% interval: {low:.1%} to {high:.1%})"
        if self.answered == 0:
            return f"The model rejected all {sum(sizes)} inputs."
        if self.answered < 1:
            return (
                f"The model answered {self.answered:.1%} of {sum(sizes)} inputs, and "
                f"{self.accuracy:.1%} of its answers were right {interval}."
            )
        line = f"Accuracy {self.accuracy:.1%} on {sum(sizes)} inputs {interval}"
        if len(set(sizes)) > 1:
            line += (
                f". Balanced accuracy is {self.balanced_accuracy:.1%}. Always answering the "
                f"largest class would give an accuracy of {self.majority_accuracy:.1%}."
            )
        return line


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


def warn_of_unknown_labels(labels: Iterable[Label], classes: list[Label]) -> None:
    """Warn if some of the true labels are not among the model's classes."""
    unknown = sorted(set(labels) - set(classes))
    if not unknown:
        return
    from fewshot._sources import label_meaning

    message = (
        f"the model lacks {len(unknown)} of these labels, such as {unknown[0]!r}, so their inputs "
        "count as mistakes"
    )
    class_with_meaning = {label_meaning(str(name)): name for name in classes}
    for label in unknown:
        similar = class_with_meaning.get(label_meaning(str(label)))
        if similar is not None:
            message += f"; if {label!r} means the class {similar!r}, spell it that way"
            break
    warn(message)
