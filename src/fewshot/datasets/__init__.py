"""Data sets that give ``(float image, int)`` and have ``targets`` and ``classes``."""

from fewshot._preprocess import Preprocess
from fewshot.datasets._folder import ImageFolder
from fewshot.datasets._glyphs import Glyphs
from fewshot.datasets._labels_of import labels_of
from fewshot.datasets._omniglot import Omniglot
from fewshot.datasets._photos import CIFARFS, MiniImageNet

__all__ = [
    "CIFARFS",
    "Glyphs",
    "ImageFolder",
    "MiniImageNet",
    "Omniglot",
    "Preprocess",
    "labels_of",
]
