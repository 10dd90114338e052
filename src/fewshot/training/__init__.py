"""Episodic training of any encoder."""

# Importing an objective registers it.
from fewshot.training import (
    _bank_loss as _bank_loss,
    _class_loss as _class_loss,
    _episode_loss as _episode_loss,
)
from fewshot.training._augment import Augment
from fewshot.training._config import TrainConfig
from fewshot.training._saving import load_head
from fewshot.training._train import train

__all__ = ["Augment", "TrainConfig", "load_head", "train"]
