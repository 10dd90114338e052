"""Fixed inputs for the stored models in format-*/, and the answers that a model gives to them."""

import inspect

import numpy as np
import torch
from PIL import Image

TEXTS = ["card loan card", "a loan", "bad card"]
ROWS = torch.tensor([[0.0, 0.0], [1.0, -1.0], [-2.0, 0.5]])
MODELS_OF_TEXTS = ("tuned_text", "multi_label", "voting_text", "named_text")


def draw_picture(number):
    """Return stripes whose colour and direction depend on the number."""
    y, x, channel = np.indices((32, 32, 3))
    pixels = (x * (number % 3 + 1) * 4 + y * (number % 5) + channel * (number % 3) * 70) % 256
    return Image.fromarray(pixels.astype(np.uint8))


def make_tone(number):
    """Return a waveform whose pitch and length depend on the number."""
    times = np.arange(6000 * (number % 3 + 1) + 100 * (number % 5)) / 16_000
    return np.sin(2 * np.pi * (300 + 900 * (number % 3) + number) * times).astype(np.float32)


def choose_inputs(path):
    if path.stem == "sounds":
        return [make_tone(number) for number in (100, 101, 102)]
    if path.stem == "tiled_detector":
        return [draw_picture(number).resize((80, 32)) for number in (100, 101, 102)]
    if path.stem in MODELS_OF_TEXTS:
        return TEXTS
    if path.stem == "landmarks":
        return ROWS
    return [draw_picture(number) for number in (100, 101, 102)]


def record_answers(model, inputs):
    """Return a model's scores and decisions, as plain values."""
    if hasattr(model, "anomaly_scores"):
        scores = model.anomaly_scores(inputs)
    else:
        scores = model.predict_proba(inputs).flatten()
    can_reject = "reject" in inspect.signature(model.predict).parameters
    can_reject = can_reject and getattr(model.rule, "threshold", None) is not None
    decisions = model.predict(inputs, reject=True) if can_reject else model.predict(inputs)
    if not isinstance(decisions, list):
        decisions = decisions.tolist()
    return {"scores": scores.tolist(), "decisions": decisions}
