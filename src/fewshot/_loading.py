"""Opening a stored model of any kind. An ONNX file is opened without torch."""

import os
from typing import Any

import fewshot
from fewshot._validation import PathLike


def load(path: PathLike) -> Any:
    """Open a stored model of any kind, with no network and without running code from the file.

    A file from ``fewshot fit`` or from a model's ``save`` gives the model that was saved, on the
    CPU and in eval mode. A file whose name ends in ``.onnx`` gives what
    :func:`fewshot.runtime.load` gives, which needs no torch.

    If the encoder is a module of your own, the file holds only its weights. Build the module, and
    call ``PrototypicalClassifier.load(path, encoder)`` instead.
    """
    if is_onnx(path):
        return fewshot.runtime.load(path)
    # If the file is missing, damaged or no model at all, loading it as a classifier will say so.
    model_class = find_model_class(path) or fewshot.PrototypicalClassifier
    return model_class.load(path)


def is_onnx(path: PathLike) -> bool:
    """Whether a path is that of an exported model, going by its name."""
    return os.fspath(path).lower().endswith(".onnx")


def find_model_class(path: PathLike) -> Any:
    """Return the class of the model in a stored file, or ``None`` if the file holds no model."""
    from fewshot._fitted import MODELS
    from fewshot._storage import read_kind

    # Importing a kind of model adds it to MODELS.
    from fewshot.anomalies import AnomalyDetector  # noqa: F401
    from fewshot.classifiers import MultiLabelClassifier  # noqa: F401

    return MODELS.get(read_kind(path) or "")
