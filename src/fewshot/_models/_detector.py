"""The adapter for :class:`AnomalyDetector`, with the words that describe one."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict

import torch
from torch import Tensor

from fewshot import anomalies
from fewshot._inspection import Inspection
from fewshot._items import preprocess_of
from fewshot._kinds import Preparation
from fewshot._models._detector_answers import DetectorPredictor
from fewshot._models._interface import (
    Drift,
    Model,
    Options,
    Picture,
    Scorecard,
    Table,
    TensorFunction,
)
from fewshot._validation import PathLike
from fewshot.anomalies import (
    DETECTOR_KIND,
    AnomalyDetector,
    DetectorFunction,
    Report,
    list_good_files,
    lowest_false_alarms,
    score_good_files,
)

_MAX_ROWS = 20  # A table of suspects or mistakes shows at most this many.


class DetectorModel(DetectorPredictor, Model):
    """The adapter for a detector of defects."""

    file_kind = DETECTOR_KIND
    fitted_class = AnomalyDetector
    options = ("false_alarms", "image_size")
    needs_labels = False
    fitted: AnomalyDetector

    @classmethod
    def fit(
        cls, examples: PathLike, encoder: str | None, device: torch.device, options: Options
    ) -> Model:
        fitted = anomalies.fit(examples, encoder=encoder, device=device, progress=True, **options)
        return cls(fitted)

    @property
    def preprocess(self) -> Preparation | None:
        return preprocess_of(self.fitted.encoder)

    @property
    def threshold(self) -> float:
        return self.fitted.threshold

    def answer(self, items: Sequence[str], *, progress: bool) -> Iterator[Inspection]:
        return self.fitted.answers(items, progress=progress)

    def list_example_files(self) -> list[str]:
        return [path for path in list_good_files(self.fitted) if path is not None]

    def summarise(self) -> list[str | Table]:
        return [*_describe_threshold(self.fitted), *_describe_suspects(self.fitted)]

    def evaluate(self, data: PathLike) -> Scorecard:
        report = self.fitted.report(data, progress=True)
        return Scorecard(
            headline=_describe_detection(report),
            details=["", _tabulate_labels(report), *_describe_mistakes(report)],
            record=_to_record(report),
            mistakes=_picture_mistakes(report),
        )

    def add(self, examples: PathLike, options: Options) -> None:
        self.fitted.false_alarms = options.get("false_alarms", self.fitted.false_alarms)
        self.fitted.add(examples, progress=True)

    def remove(self, examples: PathLike) -> None:
        raise ValueError(
            "--remove does not apply to a detector, which cannot forget a picture; put the good "
            "pictures that you want to keep in one folder, and fit with --anomalies --overwrite"
        )

    def to_tensor_function(self) -> TensorFunction:
        detector = copy.deepcopy(self.fitted).cpu().float().eval()
        graph = DetectorFunction(detector).eval()
        return TensorFunction(
            module=graph,
            output_names=("scores", "heatmaps", "features"),
            item_shape=graph.item_shape,
            metadata={"threshold": detector.threshold},
            reference=lambda inputs: {
                "scores": detector.anomaly_scores(inputs),
                "heatmaps": detector.heatmaps(inputs),
            },
        )

    def measure_drift(self, features: Mapping[str, Tensor]) -> Drift | None:
        exact, rounded = score_good_files(self.fitted, features)
        threshold = self.threshold
        changed = [(a, b) for a, b in zip(exact, rounded, strict=True) if _crosses(a, b, threshold)]
        return Drift(("scores", "heatmaps"), exact, rounded, len(changed))


def _crosses(before: float, after: float, threshold: float) -> bool:
    return min(before, after) <= threshold < max(before, after)


# The summary that ``fewshot fit`` prints.


def _describe_threshold(detector: AnomalyDetector) -> list[str]:
    n_pictures = len(list_good_files(detector))
    lowest = lowest_false_alarms(n_pictures)
    expected = max(detector.false_alarms, lowest)
    return [
        f"The detector knows {n_pictures} good pictures. "
        f"A picture fails if its score is above {detector.threshold:.3f}.",
        f"Expect about {_percent(expected)} of new good pictures to fail. The lowest rate of false "
        f"alarms that {n_pictures} pictures can support is {_percent(lowest)}.",
    ]


def _describe_suspects(detector: AnomalyDetector) -> list[str | Table]:
    suspects = detector.suspects()
    if not suspects:
        return []
    rows = [[name, f"{score:.3f}"] for name, score in suspects[:_MAX_ROWS]]
    return [
        "",
        f"Check these good pictures, because they look defective ({len(rows)} of {len(suspects)} "
        "shown). If one has a defect, fit again on all the other good pictures, with --overwrite:",
        Table(["picture", "score"], rows),
        "",
    ]


def _percent(share: float) -> str:
    return f"{100 * share:.2g}%"


# The report that ``fewshot evaluate`` prints.


def _describe_detection(report: Report) -> str:
    n_good, *defect_counts = report.counts.values()
    false_alarms = (
        f"false alarms on {len(report.false_alarm_pictures)} of {n_good} good pictures "
        f"({report.false_alarms:.1%})"
    )
    if report.auroc is None:
        return f"There are no defects to catch, and there are {false_alarms}"
    n_defects = sum(defect_counts)
    n_caught = n_defects - len(report.missed)
    return (
        f"AUROC {report.auroc:.1%}. Caught {n_caught} of {n_defects} defects "
        f"({n_caught / n_defects:.1%}), with {false_alarms}"
    )


def _tabulate_labels(report: Report) -> Table:
    rows = []
    for label, count in report.counts.items():
        if label in report.caught:
            rows.append([label, count, f"{report.caught[label]:.0%} caught"])
        else:
            rows.append([label, count, f"{report.false_alarms:.0%} false alarms"])
    return Table(["label", "pictures", "failed"], rows)


def _describe_mistakes(report: Report) -> list[str | Table]:
    missed = [[name, label, f"{score:.3f}"] for name, label, score in report.missed]
    false_alarms = [[name, f"{score:.3f}"] for name, score in report.false_alarm_pictures]
    limit = f"{report.threshold:.3f}"
    return [
        *_list_first(f"Missed defects, which scored {limit} or less", ["label", "score"], missed),
        *_list_first(f"False alarms, which scored more than {limit}", ["score"], false_alarms),
    ]


def _list_first(
    title: str, columns: Sequence[str], rows: Sequence[Sequence[object]]
) -> list[str | Table]:
    if not rows:
        return []
    if len(rows) > _MAX_ROWS:
        title += f" ({_MAX_ROWS} of {len(rows)} shown; --json lists them all)"
    return ["", f"{title}:", Table(["picture", *columns], rows[:_MAX_ROWS])]


def _to_record(report: Report) -> dict[str, object]:
    missed = [
        {"path": name, "truth": label, "score": score} for name, label, score in report.missed
    ]
    false_alarms = [{"path": name, "score": score} for name, score in report.false_alarm_pictures]
    return asdict(report) | {"missed": missed, "false_alarm_pictures": false_alarms}


def _picture_mistakes(report: Report) -> list[list[Picture]]:
    """Show the missed defects and the false alarms, the farthest from the threshold first."""
    mistakes = [(name, f"missed {label}", score) for name, label, score in report.missed]
    mistakes += [(name, "false alarm", score) for name, score in report.false_alarm_pictures]
    mistakes.sort(key=lambda mistake: abs(mistake[2] - report.threshold), reverse=True)
    return [[Picture(str(name), f"{words} {score:.3f}")] for name, words, score in mistakes]
