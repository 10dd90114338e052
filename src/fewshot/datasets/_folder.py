"""A user's own images."""

import copy
from collections.abc import Callable, Collection
from typing import Any

from PIL import Image
from torch import Tensor
from typing_extensions import Self

from fewshot._core import make_rng
from fewshot._data import FileDataset
from fewshot._media import IMAGES, Preprocess, kind_of, read_image, read_picture
from fewshot._sources import labelled_files
from fewshot._validation import PathLike


class ImageFolder(FileDataset):
    """Images in a folder per class, or listed in a CSV, decoded as they are asked for.

    Hidden files and files that are not images are skipped. Orientation tags are applied, and
    every image is read as RGB.

    Args:
        source: A folder with one subfolder per class, or a CSV file with the columns ``path``
            and ``label``, whose paths are relative to the file.
        preprocess: From a Pillow image to a tensor: an encoder's ``preprocess``, a
            :class:`Preprocess` or a torchvision transform. With the ``preprocess`` of a
            :class:`fewshot.encoders.SoundEncoder`, the files are sounds.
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
        self.preprocess = preprocess
        self._set_files(labelled_files(source, kind_of(preprocess) or IMAGES, max_per_class))

    def _set_files(self, files_by_class: dict[str, list[str]]) -> None:
        self._groups = files_by_class
        self.classes = sorted(files_by_class)
        self.paths = []
        self.targets: list[int] = []
        for number, name in enumerate(self.classes):
            self.paths += files_by_class[name]
            self.targets += [number] * len(files_by_class[name])

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        path = self.paths[index]
        if isinstance(self.preprocess, Preprocess):
            # A Preprocess gives the bit depth, and lets a large JPEG be decoded at a smaller size.
            item: Any = read_picture(path, self.preprocess)
        elif kind_of(self.preprocess) is None:
            item = read_image(path)
        else:
            item = path
        return self.preprocess(item), self.targets[index]

    def split(self, *, seed: int = 0) -> tuple[Self, Self, Self]:
        """Split by class into training, validation and test sets.

        The validation and test sets each get a fifth of the classes, and at least two.
        """
        n_classes = len(self.classes)
        if n_classes < 6:
            raise ValueError(
                f"splitting by class needs at least 6 classes, but there are {n_classes}; "
                "with so few, skip training and fit a classifier on a pretrained encoder"
            )
        shuffled = [self.classes[number] for number in make_rng(seed).permutation(n_classes)]
        n_held_out = max(2, n_classes // 5)
        test = self._select_classes(shuffled[:n_held_out])
        validation = self._select_classes(shuffled[n_held_out : 2 * n_held_out])
        training = self._select_classes(shuffled[2 * n_held_out :])
        return training, validation, test

    def _select_classes(self, names: Collection[str]) -> Self:
        subset = copy.copy(self)
        subset._set_files({name: self._groups[name] for name in names})
        return subset
