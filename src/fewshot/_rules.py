"""The rules that turn a model's scores into answers.

A rule holds only plain values and uses only NumPy. An export stores it as the metadata of the ONNX
file, so that a model and its export decide with the same code.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from fewshot._display import Prediction, join_labels
from fewshot._media import Kind, TextFile, UnreadableFile
from fewshot._validation import Label

if TYPE_CHECKING:  # The runtime must work without this package.
    from typing_extensions import Self


# The version of the way in which the outputs and the metadata of an ONNX file give answers.
ONNX_VERSION = 3
CALIBRATION_NEEDS = "an example of every class, and more than one example of some class"

# The scores of one batch, under the names that they have as the outputs of an ONNX graph.
Outputs = Mapping[str, NDArray[Any]]

RULES: dict[str, type["Rule"]] = {}  # The rule of each kind of model.


@dataclass(frozen=True)
class Rule(ABC):
    """The base of all rules. The fields of a subclass are the keys of the ONNX metadata.

    Attributes:
        kind: The name of the kind of model in stored files, ONNX files and messages.
        answer_type: The record of one answer. It has a ``path`` and an ``error``.
        distance_outputs: The outputs that are distances, which an export in 8 bits must correct.
            The least value of the first one is what a threshold is compared with.
    """

    kind: ClassVar[str]
    answer_type: ClassVar[type[Any]]
    distance_outputs: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, kind: str) -> None:
        cls.kind = kind
        RULES[kind] = cls

    @abstractmethod
    def decide(self, outputs: Outputs) -> NDArray[Any]:
        """Return the decision on each item of a batch, in an array."""

    @abstractmethod
    def explain(self, outputs: Outputs) -> Iterator[dict[str, Any]]:
        """Yield the fields of each item's answer, apart from its path or text."""

    @property
    @abstractmethod
    def columns(self) -> Sequence[str]:
        """The names of the CSV columns that :meth:`show` fills."""

    @abstractmethod
    def show(self, answer: Any) -> Prediction:
        """Return an answer in the forms that ``fewshot predict`` prints."""

    def with_rejection(self, reject: bool) -> "Self":
        """Return the rule that rejects inputs, or the one that does not. Most rules never do."""
        return self

    def answer(self, outputs: Outputs, names: Sequence[str | None], kind: Kind | None) -> list[Any]:
        """Return the answers for a batch, given the path or the text of each item."""
        answers = []
        for name, details in zip(names, self.explain(outputs), strict=True):
            if kind is None or kind.are_files:
                answers.append(self.answer_type(name, **details))
            else:
                path = name.path if isinstance(name, TextFile) else None
                answers.append(self.answer_type(path, text=name, **details))
        return answers

    def answer_with_error(self, error: UnreadableFile) -> Any:
        """Return the answer for a file that cannot be read."""
        return self.answer_type(error.path, error=error)

    def to_values(self) -> dict[str, Any]:
        """Return the fields for storing. Those that have their default value are left out."""
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        defaults = {each.name: each.default for each in fields(self)}
        return {name: value for name, value in values.items() if value != defaults[name]}

    def to_metadata(self) -> dict[str, Any]:
        """Return the metadata of an export, or refuse a rule that a client could not follow."""
        return self.to_values()


# One label for each item


@dataclass(frozen=True)
class Answer:
    """A classifier's answer for one input.

    Attributes:
        path: The input's file, if the input was given as a file.
        label: The nearest class, or ``None`` if the input was rejected or could not be read.
        probability: The probability of ``label``, or ``None`` if there is no label.
        runner_up: The second nearest class, if there is one. For a rejected input, it is the
            nearest class.
        distance: The squared distance to the nearest class.
        nearest_example: The file or text of the nearest example of that class, if it is known.
        error: The ``ValueError`` that says why the file could not be read, or ``None``.
        text: The input, if it was a text.
    """

    path: str | None
    label: Label | None = None
    probability: float | None = None
    runner_up: Label | None = None
    distance: float | None = None
    nearest_example: str | None = None
    error: UnreadableFile | None = None
    text: str | None = None


@dataclass(frozen=True)
class ClassRule(Rule, kind="classifier"):
    """Gives the nearest class, unless the input is too far from every class or too unsure.

    Attributes:
        classes: The sorted labels.
        threshold: The distance beyond which an input is rejected. With ``None``, no input is.
        class_factors: For each class, a factor on that threshold, if some class needs one.
        min_probability: An input is also rejected if no class has at least this probability.
        scale: The calibrated factor on the distances, from which the probabilities are computed.
        keep: The share of inputs from known classes that the threshold is meant to accept.
        target: The other fields of the ``PrecisionTarget`` that ``min_probability`` serves.
    """

    answer_type = Answer
    distance_outputs = ("distances",)

    classes: list[Label]
    threshold: float | None
    class_factors: list[float] | None = None
    min_probability: float = 0.0
    scale: float | None = None
    keep: float | None = None
    target: dict[str, Any] | None = None

    def with_rejection(self, reject: bool) -> "Self":
        """Return this rule if it can reject inputs. Without ``reject``, return one that won't."""
        if not reject:
            return replace(self, threshold=None)
        if self.threshold is None:
            raise ValueError(
                f"rejecting needs a calibrated classifier, which needs {CALIBRATION_NEEDS}; add "
                "examples with fewshot fit --add, or in Python call add() or calibrate()"
            )
        if self.target is not None and self.target["is_stale"]:
            raise ValueError(
                f"the precision target of {100 * self.target['precision']:g}% was withdrawn when "
                "the model changed, so it cannot reject by that target; set it again with "
                "fewshot calibrate, or drop it with classifier.precision_target = None"
            )
        return self

    def to_metadata(self) -> dict[str, Any]:
        """Refuse a precision target that was withdrawn."""
        if self.target is not None:
            self.with_rejection(True)
        return self.to_values()

    def decide(self, outputs: Outputs) -> NDArray[np.int64]:
        """Return the column of each item's class, or -1 if the item is rejected."""
        distances = outputs["distances"]
        columns = distances.argmin(1)
        if self.threshold is None:
            return columns
        thresholds = self.threshold * np.array(self.class_factors or [1.0])
        is_far = (distances > thresholds).all(1)
        is_unsure = outputs["probabilities"].max(1) < self.min_probability
        return np.where(is_far | is_unsure, -1, columns)

    def predict(self, outputs: Outputs) -> list[Label | None]:
        """Return each item's label, or ``None`` if the item is rejected."""
        return self.name_classes(self.decide(outputs).tolist())

    def name_classes(self, columns: list[int]) -> list[Label | None]:
        """Turn the results of :meth:`decide` into labels."""
        return [None if column == -1 else self.classes[column] for column in columns]

    def explain(self, outputs: Outputs) -> Iterator[dict[str, Any]]:
        """Yield each item's label, probability, runner-up and distance."""
        rows = zip(
            self.predict(outputs), outputs["distances"], outputs["probabilities"], strict=True
        )
        for label, distances, probabilities in rows:
            nearest, *others = distances.argsort(kind="stable")[:2]
            details: dict[str, Any] = {"label": label, "distance": float(distances[nearest])}
            if label is None:
                details["runner_up"] = self.classes[nearest]
            else:
                details["probability"] = float(probabilities[nearest])
                details["runner_up"] = self.classes[others[0]] if others else None
            yield details

    @property
    def columns(self) -> Sequence[str]:
        """The fields of an answer that are printed."""
        return ("label", "probability", "runner_up", "distance", "nearest_example")

    def show(self, answer: Answer) -> Prediction:
        """Show the label with its probability."""
        if answer.label is None:
            # The words go in the second cell, so that a script cannot mistake them for a label.
            line = ["", "none of these"]
            caption = "(none of these)"
        else:
            line = [str(answer.label), f"{answer.probability:.3f}"]
            caption = f"{answer.label} {answer.probability:.0%}"
        record = {name: getattr(answer, name) for name in self.columns}
        # Rejected inputs have no probability, so they come first, starting with the farthest.
        confidence = (answer.probability or 0, -(answer.distance or 0))
        labels = [] if answer.label is None else [answer.label]
        return Prediction(line, record, list(record.values()), caption, confidence, labels)


# Any number of labels for each item


@dataclass(frozen=True)
class MultiLabelAnswer:
    """A multi-label classifier's answer for one input.

    Attributes:
        path: The input's file, if the input was given as a file.
        labels: The sorted labels that apply to the input.
        probabilities: The probability of each label that the classifier knows.
        error: The ``ValueError`` that says why the file could not be read, or ``None``.
        text: The input, if it was a text.
    """

    path: str | None
    labels: list[Label] = field(default_factory=list)
    probabilities: dict[Label, float] = field(default_factory=dict)
    error: UnreadableFile | None = None
    text: str | None = None


@dataclass(frozen=True)
class MultiLabelRule(Rule, kind="multi-label classifier"):
    """Gives each of the ``classes`` whose probability is at least the ``threshold``."""

    answer_type = MultiLabelAnswer

    classes: list[Label]
    threshold: float

    def decide(self, outputs: Outputs) -> NDArray[np.bool_]:
        """Return ``(B, N)`` booleans, which say whether each item gets each label."""
        return outputs["probabilities"] >= self.threshold

    def predict(self, outputs: Outputs) -> list[list[Label]]:
        """Return the sorted labels of each item."""
        return [[self.classes[i] for i in np.flatnonzero(row)] for row in self.decide(outputs)]

    def explain(self, outputs: Outputs) -> Iterator[dict[str, Any]]:
        """Yield each item's labels, and the probabilities of all the labels."""
        for labels, row in zip(self.predict(outputs), outputs["probabilities"], strict=True):
            probabilities = dict(zip(self.classes, row.tolist(), strict=True))
            yield {"labels": labels, "probabilities": probabilities}

    @property
    def columns(self) -> Sequence[str]:
        """One column for the labels, and one for each probability."""
        return ["label", *(f"probability_{label}" for label in self.classes)]

    def show(self, answer: MultiLabelAnswer) -> Prediction:
        """Show the labels with their probabilities."""
        probabilities = answer.probabilities
        names = join_labels(answer.labels)
        figures = ", ".join(f"{probabilities[label]:.3f}" for label in answer.labels)
        return Prediction(
            # The words go in the second cell, so that a script cannot mistake them for a label.
            line=[names, figures or "no label"],
            record={"labels": answer.labels, "probabilities": probabilities},
            cells=[json.dumps(answer.labels, ensure_ascii=False), *probabilities.values()],
            caption=names or "(no label)",
            # An answer is as unsure as the label that is closest to the threshold.
            confidence=(min(abs(each - self.threshold) for each in probabilities.values()),),
            labels=answer.labels,
        )


# Pass or fail


@dataclass(frozen=True, eq=False)
class Inspection:
    """An anomaly detector's answer for one picture. An unreadable file has only an ``error``.

    Attributes:
        path: The picture's file, if it was given as a file.
        is_defect: Whether the score is above the detector's threshold.
        score: How far the most unusual places in the picture are from the good pictures.
        heatmap: That distance for each of ``(H, W)`` places, which cover the whole picture.
        error: The ``ValueError`` that says why the file could not be read, or ``None``.
    """

    path: str | None
    is_defect: bool | None = None
    score: float | None = None
    heatmap: NDArray[np.float32] | None = None
    error: UnreadableFile | None = None


@dataclass(frozen=True)
class DefectRule(Rule, kind="anomaly detector"):
    """Fails a picture whose score is above the ``threshold``, which aims at ``false_alarms``."""

    answer_type = Inspection
    distance_outputs = ("scores", "heatmaps")

    threshold: float
    false_alarms: float | None = None

    def decide(self, outputs: Outputs) -> NDArray[np.bool_]:
        """Return ``(B,)`` booleans, which are true for the pictures with a defect."""
        return outputs["scores"] > self.threshold

    def explain(self, outputs: Outputs) -> Iterator[dict[str, Any]]:
        """Yield each picture's verdict, score and heat map."""
        rows = zip(self.decide(outputs), outputs["scores"], outputs["heatmaps"], strict=True)
        for is_defect, score, heatmap in rows:
            heatmap = heatmap.astype(np.float32)
            yield {"is_defect": bool(is_defect), "score": float(score), "heatmap": heatmap}

    @property
    def columns(self) -> Sequence[str]:
        """The verdict, and the two numbers that it follows from."""
        return ("result", "score", "threshold")

    def show(self, answer: Inspection) -> Prediction:
        """Show the verdict with the score."""
        assert answer.score is not None
        result = "fail" if answer.is_defect else "pass"
        cells = [result, answer.score, self.threshold]
        return Prediction(
            line=[result, f"{answer.score:.3f}"],
            record=dict(zip(self.columns, cells, strict=True)),
            cells=cells,
            caption=f"{result} {answer.score:.3f}",
            confidence=(abs(answer.score - self.threshold),),
            labels=[result],
        )
