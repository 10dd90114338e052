"""How well an anomaly detector tells labelled defects from good pictures."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass

import numpy as np

from fewshot._display import Picture, Scorecard, Table, tabulate_first
from fewshot._media import Kind
from fewshot._rules import Inspection
from fewshot._validation import Label
from fewshot.anomalies._good_pictures import read_verdict
from fewshot.anomalies._masks import PixelCounter


@dataclass(frozen=True)
class Report:
    """The result of :meth:`AnomalyDetector.report`.

    A picture is named by its path, or else by its position among the inputs.

    Attributes:
        auroc: The chance that a defect scores higher than a good picture, whatever the threshold
            is. It is ``None`` if there is no defect.
        threshold: The score above which a picture failed.
        false_alarms: The share of the good pictures that failed.
        caught: For each label of a defect, the share of its pictures that failed.
        counts: The number of pictures of each label, with the good ones first.
        missed: The name, label and score of each defect that passed, the lowest score first.
        false_alarm_pictures: The name and score of each good picture that failed, the highest
            score first.
        pixel_auroc: The AUROC of the heat maps over all pixels, if the defects have masks.
    """

    auroc: float | None
    threshold: float
    false_alarms: float
    caught: dict[Label, float]
    counts: dict[Label, int]
    missed: list[tuple[str | int, Label, float]]
    false_alarm_pictures: list[tuple[str | int, float]]
    pixel_auroc: float | None = None

    def show(self, kind: Kind) -> Scorecard:
        """Return the report in the forms that ``fewshot evaluate`` prints.

        :meta private:
        """
        (good_label, n_good), *defects = self.counts.items()
        label_rows = [[good_label, n_good, f"{self.false_alarms:.0%} false alarms"]]
        label_rows += [[label, n, f"{self.caught[label]:.0%} caught"] for label, n in defects]
        details: list[str | Table] = ["", Table(["label", "pictures", "failed"], label_rows)]
        details += tabulate_first(
            f"Missed defects, which scored {self.threshold:.3f} or less",
            ["picture", "label", "score"],
            [[name, label, f"{score:.3f}"] for name, label, score in self.missed],
        )
        details += tabulate_first(
            f"False alarms, which scored more than {self.threshold:.3f}",
            ["picture", "score"],
            [[name, f"{score:.3f}"] for name, score in self.false_alarm_pictures],
        )
        record = asdict(self)
        record["missed"] = [
            {"path": name, "truth": label, "score": score} for name, label, score in self.missed
        ]
        record["false_alarm_pictures"] = [
            {"path": name, "score": score} for name, score in self.false_alarm_pictures
        ]
        mistakes = [(name, f"missed {label}", score) for name, label, score in self.missed]
        mistakes += [(name, "false alarm", score) for name, score in self.false_alarm_pictures]
        mistakes.sort(key=lambda mistake: abs(mistake[2] - self.threshold), reverse=True)
        pictures = [[Picture(str(name), f"{words} {score:.3f}")] for name, words, score in mistakes]
        return Scorecard(self._describe_detection(), details, record, pictures)

    def _describe_detection(self) -> str:
        n_good, *defect_counts = self.counts.values()
        false_alarms = (
            f"false alarms on {len(self.false_alarm_pictures)} of {n_good} good pictures "
            f"({self.false_alarms:.1%})"
        )
        if self.auroc is None:
            return f"There are no defects to catch, and there are {false_alarms}"
        of_pixels = "" if self.pixel_auroc is None else f", pixel AUROC {self.pixel_auroc:.1%}"
        n_defects = sum(defect_counts)
        n_caught = n_defects - len(self.missed)
        return (
            f"AUROC {self.auroc:.1%}{of_pixels}. Caught {n_caught} of {n_defects} defects "
            f"({n_caught / n_defects:.1%}), with {false_alarms}"
        )


def find_good_label(labels: Sequence[Label]) -> Label:
    """Return the label of the good pictures, as these labels spell it."""
    distinct = list(dict.fromkeys(labels))
    spellings = [label for label in distinct if read_verdict(str(label))]
    if len(spellings) > 1:
        raise ValueError(f"the good pictures have the labels {spellings}; use only one of them")
    if not spellings:
        raise ValueError(
            f"testing a detector needs good pictures, but the labels are {str(distinct)[:200]}; "
            "name the folder or the label of the good pictures 'good'"
        )
    return spellings[0]


def make_report(
    results: Iterable[tuple[Label, Inspection]], good_label: Label, threshold: float
) -> Report:
    """Compare the scores of some pictures with their labels."""
    pictures: list[tuple[str | int, Label, float]] = []
    pixels = PixelCounter()
    for position, (label, answer) in enumerate(results):
        pictures.append((answer.path or position, label, answer.score or 0.0))
        pixels.count(answer, is_good=label == good_label)
    pictures.sort(key=lambda picture: picture[2])
    good = [(name, score) for name, label, score in pictures if label == good_label]
    defects = [(name, label, score) for name, label, score in pictures if label != good_label]
    false_alarms = [(name, score) for name, score in reversed(good) if score > threshold]
    n_defects = Counter(label for _, label, _ in defects)
    n_caught = Counter(label for _, label, score in defects if score > threshold)
    defect_labels = sorted(n_defects)
    return Report(
        auroc=_measure_auroc([score for _, score in good], [score for _, _, score in defects]),
        threshold=threshold,
        false_alarms=len(false_alarms) / len(good),
        caught={label: n_caught[label] / n_defects[label] for label in defect_labels},
        counts={good_label: len(good)} | {label: n_defects[label] for label in defect_labels},
        missed=[(name, label, score) for name, label, score in defects if score <= threshold],
        false_alarm_pictures=false_alarms,
        pixel_auroc=pixels.measure_auroc(),
    )


def _measure_auroc(sorted_good: Sequence[float], defects: Sequence[float]) -> float | None:
    """Return the share of all pairs in which the defect scores higher. A tie counts half."""
    if not defects:
        return None
    n_lower = np.searchsorted(sorted_good, defects, "left")
    n_lower_or_equal = np.searchsorted(sorted_good, defects, "right")
    return float((n_lower + n_lower_or_equal).mean() / 2 / len(sorted_good))
