"""Classifiers that take labels in and give labels out."""

from fewshot.classifiers._calibration import Calibration
from fewshot.classifiers._prototypical import PrototypicalClassifier

__all__ = ["Calibration", "PrototypicalClassifier"]
