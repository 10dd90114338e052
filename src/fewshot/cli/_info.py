"""``fewshot info``, which says what a model holds. For an ONNX file, it imports no torch."""

import json
from argparse import ArgumentParser, Namespace
from typing import Any

import fewshot
from fewshot._display import Table
from fewshot._loading import is_onnx, load
from fewshot.cli._terminal import print_report

# The values that are printed under the encoder, if the model has them.
_TITLES = {
    "text_columns": "Text columns",
    "n_examples": "Examples",
    "n_defects": "Known defects",
    "threshold": "Threshold",
    "keep": "Target share of known inputs to keep",
    "precision": "Precision target",
    "min_probability": "Minimum probability",
    "false_alarms": "Share of false alarms",
}


def add_arguments(parser: ArgumentParser) -> None:
    """Add the flags of this command."""
    parser.add_argument("model", metavar="MODEL", help="A file from fewshot fit or fewshot export.")
    parser.add_argument("--json", action="store_true", help="Print the facts as JSON.")


def run(arguments: Namespace) -> None:
    """Print the kind of model, its encoder, its thresholds and its classes."""
    record = _describe(arguments.model)
    if arguments.json:
        print(json.dumps(record, indent=1))
        return
    lines: list[str | Table] = [
        f"Kind: {record['kind']} of {record['media']}",
        f"Encoder: {record['encoder'] or 'none, or not recorded'}",
    ]
    for key, title in _TITLES.items():
        value = record.get(key)
        if value is not None:
            lines.append(
                f"{title}: {value:.4g}" if isinstance(value, float) else f"{title}: {value}"
            )
    if record["threshold"] is None:
        lines.append("The model is not calibrated, so it cannot reject inputs.")
    if "classes" in record:
        counts = record.get("counts") or ["unknown"] * len(record["classes"])
        rows = list(zip(record["classes"], counts, strict=True))
        lines += ["", Table(["class", "examples"], rows)]
    print_report(lines)


def _describe(path: str) -> dict[str, Any]:
    model = load(path)
    if is_onnx(path):
        contents = model.contents
    else:
        from fewshot._fitted import describe_contents

        contents = describe_contents(model)
    kind = fewshot._media.kind_of(model.preprocess)
    record = {"kind": model.rule.kind, "media": fewshot._media.name_media(kind)}
    record |= {"encoder": None} | contents | model.rule.to_values()
    target = record.pop("target", None)
    if target is not None and not target["is_stale"]:
        record["precision"] = target["precision"]
    if model.text_columns:
        record["text_columns"] = list(model.text_columns)
    return record
