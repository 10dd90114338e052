"""Episodic training of any encoder."""

from fewshot.training._augment import Augment
from fewshot.training._config import TrainConfig
from fewshot.training._loop import train

__all__ = ["Augment", "TrainConfig", "train"]
