"""A user's own images."""

import copy
import os
import unicodedata
from collections.abc import Callable, Collection
from pathlib import Path

from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset
from typing_extensions import Self

from fewshot._checks import check_integers
from fewshot._episodes import generator
from fewshot._files import PathLike
from fewshot._images import find_images, is_image, read_image, subfolders
from fewshot.datasets._table import read_table


class ImageFolder(Dataset[tuple[Tensor, int]]):
    """Images in a folder per class, or listed in a CSV, decoded as they are asked for.

    Hidden files and files that are not images are skipped. Orientation tags are applied, and
    every image is read as RGB.

    Args:
        source: A folder with one subfolder per class, or a CSV file with the columns ``path``
            and ``label``, whose paths are relative to the file.
        preprocess: From a Pillow image to a tensor: an encoder's ``preprocess``, a
            :class:`Preprocess` or a torchvision transform.
        max_per_class: Keep only the first images of each class, by path.

    Attributes:
        paths: Each item's file.
        targets: Each item's class number.
        classes: The sorted class names.
    """

    def __init__(
        self,
        source: PathLike,
        preprocess: Callable[[Image.Image], Tensor],
        *,
        max_per_class: int | None = None,
    ) -> None:
        check_integers(1, max_per_class=1 if max_per_class is None else max_per_class)
        source = Path(source).expanduser()
        if not source.exists():
            raise FileNotFoundError(f"there is no folder or CSV file at {source}")
        if source.is_file() and is_image(source.name):
            raise ValueError(f"{source} is one image; pass a folder with one subfolder per class")
        rows = _read_folder(source) if source.is_dir() else read_table(source, source.parent)
        groups: dict[str, list[str]] = {}
        for path, label in sorted(rows):
            # macOS stores accents in file names decomposed; keyboards type them composed.
            groups.setdefault(unicodedata.normalize("NFC", label), []).append(path)
        self.preprocess = preprocess
        self._fill({name: paths[:max_per_class] for name, paths in groups.items()})

    def _fill(self, groups: dict[str, list[str]]) -> None:
        self._groups, self.classes = groups, sorted(groups)
        self.paths = [path for name in self.classes for path in groups[name]]
        self.targets = [i for i, name in enumerate(self.classes) for _ in groups[name]]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.preprocess(read_image(self.paths[index])), self.targets[index]

    def split(self, *, seed: int = 0) -> tuple[Self, Self, Self]:
        """Split by class into training, validation and test sets.

        The last two get a fifth of the classes each, and at least two.
        """
        if len(self.classes) < 6:
            raise ValueError(
                f"splitting by class needs at least 6 classes, but there are {len(self.classes)}; "
                "with so few, skip training and fit a classifier on a pretrained encoder"
            )
        names = [self.classes[i] for i in generator(seed).permutation(len(self.classes))]
        n = max(2, len(names) // 5)
        return self._only(names[2 * n :]), self._only(names[n : 2 * n]), self._only(names[:n])

    def _only(self, names: Collection[str]) -> Self:
        part = copy.copy(self)
        part._fill({name: self._groups[name] for name in names})
        return part


def _read_folder(folder: Path) -> list[tuple[str, str]]:
    classes = subfolders(folder)
    loose = sorted(p.name for p in folder.iterdir() if p.is_file() and is_image(p.name))
    if loose or not classes:
        problem = f"{loose[0]} is in no class" if loose else "it has no subfolders"
        raise ValueError(
            f"{folder} must hold one subfolder of images per class, but {problem}; "
            "move each image into its class's folder, or pass a CSV of path and label"
        )
    names = {path.name.lower() for path in classes}
    if {"train", "test"} <= names <= {"train", "val", "valid", "validation", "test"}:
        raise ValueError(f"{folder} holds splits, not classes; pass one, such as {classes[0]}")
    groups = {path.name: find_images(path) for path in classes}
    if empty := [os.path.join(folder, name) for name, paths in groups.items() if not paths]:
        raise ValueError(
            f"no images in the class folder {', '.join(empty)}; add some, or remove the folder"
        )
    return [(path, name) for name, paths in groups.items() for path in paths]
