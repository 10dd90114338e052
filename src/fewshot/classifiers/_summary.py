"""What ``fewshot fit`` says about a classifier."""

from collections.abc import Sequence

from fewshot._display import Table, name_item, tabulate_first
from fewshot._media import IMAGES, Kind
from fewshot._rules import CALIBRATION_NEEDS, ClassRule
from fewshot.classifiers._calibration import highest_keep
from fewshot.classifiers._label_names import VOTE_WEIGHTS
from fewshot.classifiers._left_out import Suspect, class_accuracies, count_calibration_examples
from fewshot.classifiers._precision import PrecisionTarget
from fewshot.classifiers._scorers import ClassScorer

_UNEVEN_RATIO = 2  # The summary mentions the balance if one class is this many times another.


def summarize_classifier(
    scorer: ClassScorer,
    rule: ClassRule,
    kind: Kind | None,
    suspects: Sequence[Suspect],
    chosen_encoder: str | None,
) -> list[str | Table]:
    """Return the classes, the suspected labels, the choices that were made and the calibration."""
    rows = [
        [name_item(suspect.path, suspect.text), suspect.label, suspect.looks_like]
        for suspect in suspects
        if suspect.path or suspect.text
    ]
    target = PrecisionTarget.of(rule)
    title = "Check these labels first, because the examples look like another class"
    return [
        _tabulate_classes(scorer),
        *tabulate_first(title, ["example", "labelled", "looks like"], rows),
        "",
        *_describe_choices(scorer, chosen_encoder),
        *_describe_rejection(scorer, rule, kind),
        *([] if target is None else target.describe()),
    ]


def _tabulate_classes(scorer: ClassScorer) -> Table:
    accuracies = class_accuracies(scorer)
    counts = scorer.examples.counts.tolist()
    rows = []
    for (label, accuracy), count in zip(accuracies.items(), counts, strict=True):
        if accuracy is not None:
            figure = f"{accuracy:.0%}"
        elif len(accuracies) == 1:
            figure = "unknown: there is only one class"
        elif count == 0:
            figure = "known only by its name"
        elif count < 2:
            figure = "needs a second example"
        else:
            figure = "unknown: tuning used every example"
        rows.append([label, count, figure])
    return Table(["class", "examples", "leave-one-out accuracy"], rows)


def _describe_choices(scorer: ClassScorer, name: str | None) -> list[str]:
    """Say what ``fit`` has decided for the user, and how to decide otherwise."""
    lines = []
    if name is not None:
        lines.append(
            f"The encoder {name} was chosen automatically. To use it in every fit, pass "
            f"--encoder {name}."
        )
    if VOTE_WEIGHTS in scorer.solution:
        lines.append("The names of the classes agree with the examples, so they are used too.")
    counts = scorer.examples.counts
    if counts.max() >= _UNEVEN_RATIO * counts.min() and "offsets" in scorer.solution:
        lines.append(
            "The classes are uneven, but each counts equally. To favour the classes that have "
            "more examples, fit with --no-balanced."
        )
    return lines


def _describe_rejection(scorer: ClassScorer, rule: ClassRule, kind: Kind | None) -> list[str]:
    lines = []
    if len(rule.classes) == 1:
        lines.append(
            "The model has only one class. Use predict --reject to flag unusual inputs, "
            "or predict --csv to see their distances."
        )
        if kind is IMAGES:
            lines.append(
                "This model compares whole pictures. To find small defects and see where they are, "
                "use fewshot fit --anomalies instead."
            )
    if rule.threshold is None or rule.keep is None:
        return [
            *lines,
            f"Not calibrated: predict --reject needs {CALIBRATION_NEEDS}. Until then, the "
            "probabilities only rank the answers.",
        ]
    keep = rule.keep
    if rule.target is None:  # A few examples cannot promise a high share.
        keep = min(keep, highest_keep(count_calibration_examples(scorer)))
    noun = "input" if kind is None else kind.name
    lines.append(
        f"Calibrated: predict --reject aims to keep {keep:.0%} of known {noun}s, "
        f"so it wrongly rejects about {1 - keep:.0%} of them."
    )
    return lines
