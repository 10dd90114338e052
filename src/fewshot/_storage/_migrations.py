"""Converting the content of files from earlier releases. No other code knows the old formats."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from fewshot._media import digest_text

Content = dict[str, Any]  # tensors and plain values; each kind of file has its own keys
Migration = Callable[[Content], Content]


def _keep_content(content: Content) -> Content:
    """Change nothing. The newer version only allows further values."""
    return content


def _add_empty_solution(content: Content) -> Content:
    """Version 2 of a classifier stores what its head has solved. Prototypes solve nothing."""
    return content | {"solution": {}}


# Before the three kinds of model shared one layout, each had its own.


def _share_layout(
    old: Content,
    contract: Content,
    tensors: Content,
    solution: Content,
    **values: Content,
) -> Content:
    named = tensors | {f"solution.{name}": tensor for name, tensor in solution.items()}
    return {
        "encoder": old["encoder"],
        "contract": contract,
        "tensors": named,
        "values": json.dumps(values),
    }


def _convert_sources(old: Content, sources: Sequence[Sequence[str] | None]) -> list[Any]:
    """The digest of a text now ignores letter case and spacing."""
    preprocess = (old["encoder"] or {}).get("preprocess") or {}
    if preprocess.get("kind") != "text":
        return list(sources)
    return [source and (source[0], digest_text(source[0])) for source in sources]


def _convert_classifier(old: Content) -> Content:
    settings = old["settings"]
    stored = old["tensors"]
    classes = settings["classes"]
    head = settings.get("head", "prototypes")
    n_rows, width = stored["examples"].shape
    kept = settings.get("sources") or [None] * n_rows
    unkept = settings.get("unkept", [])
    held_out = settings.get("trials", [])
    suspects = settings.get("doubts", {})
    labels = [classes[column] for column in stored["example_columns"].tolist()]
    examples = {
        "labels": labels + [label for _, label in unkept],
        "sources": _convert_sources(old, kept + [source for source, _ in unkept]),
        "classes": classes,
        "widths": settings.get("widths", [width]),
        "input_shape": settings["input_shape"],
        "text_columns": settings.get("text_columns", []),
        "numbering": settings.get("numbering", []),
        "keeps_all": head != "prototypes",
        "held_out": held_out,
        "early_suspects": [source and suspects.get(source[1]) for source in kept[: len(held_out)]],
    }
    tensors = {
        "embeddings": stored["examples"],
        "owners": torch.arange(n_rows, device="cpu"),
        "prototypes": stored["prototypes"],
        "counts": stored["counts"],
        "checked": stored["examples"][:0],
    }
    method = {
        "head": head,
        "use_label_names": settings.get("label_words", False),
        "balanced": settings.get("balanced", False),
        "early_landmarks": settings.get("early_landmarks", False),
        "chosen_encoder": settings.get("chosen_encoder"),
    }
    contract = {"normalize": settings["normalize"]}
    if head == "prototypes":  # Only the scale of prototypes describes the encoder.
        contract["scale"] = settings["scale"]
    elif old["encoder"] and old["encoder"]["kind"] in (None, "identity"):
        contract["widths"] = tuple(settings["widths"])
    copies = ("landmarks", "landmark_columns")  # These follow from the landmarks' rows.
    return _share_layout(
        old,
        contract,
        tensors,
        {name: tensor for name, tensor in old["solution"].items() if name not in copies},
        settings={"scale": settings["scale"], "normalize": settings["normalize"], "method": method},
        examples=examples,
        rule=_convert_calibration(settings),
    )


def _convert_calibration(settings: Content) -> Content:
    rule: Content = {"classes": settings["classes"], "threshold": None}
    rule |= settings["calibration"] or {}
    factors = dict(rule.pop("class_factors", ()))
    if factors:
        rule["class_factors"] = [factors.get(label, 1.0) for label in settings["classes"]]
    if "precision_target" in settings:
        rule["target"] = dict(settings["precision_target"])
        rule["min_probability"] = rule["target"].pop("min_probability")
    return rule


def _convert_multi_label_classifier(old: Content) -> Content:
    state = old["state"]
    examples = dict(state["examples"])
    embeddings = examples.pop("embeddings")
    examples["labels"] = examples.pop("label_sets")
    examples["sources"] = _convert_sources(old, examples["sources"])
    return _share_layout(
        old,
        old.get("contract", {}),
        {"embeddings": embeddings, "owners": torch.arange(len(embeddings), device="cpu")},
        state["head"],
        settings={},
        examples=examples | {"classes": state["classes"]},
        rule={"classes": state["classes"], "threshold": float(state["head"]["threshold"])},
    )


def _convert_detector(old: Content) -> Content:
    settings = old["settings"]
    tensors = dict(old["tensors"])
    tensors["embeddings"] = tensors.pop("patches")
    n_pictures = len(settings["pictures"])
    tensors["sizes"] = tensors["owners"].new_zeros(n_pictures)
    tensors["outlines"] = tensors["scores"].new_zeros(n_pictures, 512)
    tensors["signatures"] = tensors["scores"].new_zeros(n_pictures, 3, sum(settings["widths"]))
    examples = {
        "labels": [()] * n_pictures,
        "sources": [(path, None, pixels) for path, pixels in settings["pictures"]],
        "widths": settings["widths"],
        "input_shape": settings["input_shape"],
    }
    share = settings["false_alarms"]
    threshold = np.quantile(tensors["scores"].tolist(), 1 - share, method="weibull")
    return _share_layout(
        old,
        {},
        tensors,
        {},
        settings={"false_alarms": share},
        examples=examples,
        rule={"threshold": float(threshold), "false_alarms": share},
    )


# For each kind of file that has changed, the functions that turn the content of version 1 into
# that of version 2, then version 2 into version 3, and so on.
MIGRATIONS: dict[str, list[Migration]] = {
    # A classifier of version 3 may have landmarks, offsets, a vote, or a finer rule for rejecting.
    "classifier": [_add_empty_solution, _keep_content, _convert_classifier],
    "multi-label classifier": [_convert_multi_label_classifier],
    "anomaly detector": [_convert_detector],
    # An encoder of version 2 may read texts or images of over 8 bits, or pool by the mean.
    "encoder": [_keep_content],
}
