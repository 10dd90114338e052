"""The pictures that ``fewshot predict --heatmaps`` saves. Drawing them needs no torch."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, PngImagePlugin

from fewshot._inspection import lay_over, to_levels
from fewshot._rules import Inspection

# Each saved picture has this tag. Only a file that has it may be replaced.
_TAG = "Software"
_SIGNATURE = "fewshot heat map"


class Overlay(NamedTuple):
    """A heat map to lay over a picture.

    Attributes:
        levels: The map, as places on the colour scale.
        white: The value that is white in a picture of more than 8 bits.
        score: The picture's score.
    """

    levels: Image.Image
    white: float | None
    score: float

    @classmethod
    def of(cls, answer: object, model: Any) -> "Overlay | None":
        """Return the heat map of an answer, if it has one."""
        if not isinstance(answer, Inspection) or answer.heatmap is None or answer.score is None:
            return None
        return cls(to_levels(answer.heatmap, model.threshold), model.preprocess.white, answer.score)

    def save(self, picture: str, target: Path) -> None:
        """Save a picture with this map laid over it."""
        tags = PngImagePlugin.PngInfo()
        tags.add_text(_TAG, _SIGNATURE)
        drawn = lay_over(picture, self.levels, self.white)
        target.parent.mkdir(parents=True, exist_ok=True)
        # Stronger compression would take seconds for a photo.
        drawn.save(target, "PNG", pnginfo=tags, compress_level=1)


def plan_heatmaps(folder: str, pictures: Sequence[str]) -> dict[str, Path]:
    """Return the file for each picture's heat map. Refuse to replace any other kind of file.

    The files keep the pictures' names, and their subfolders below the folder that they share.
    """
    root = Path(folder).expanduser()
    try:
        root.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError):
        raise ValueError(
            f"--heatmaps needs a folder, but {folder} is a file or is in one"
        ) from None
    sources = {picture: Path(os.path.abspath(picture)) for picture in pictures}
    # A path's first part is its drive. It is left out, as pictures may lie on several drives.
    relative = {picture: Path(*source.parts[1:]) for picture, source in sources.items()}
    shared = os.path.commonpath([path.parent for path in relative.values()] or [Path()])

    inputs = {source.resolve() for source in sources.values()}
    taken: set[str] = set()
    targets = {}
    for picture, path in relative.items():
        target = _choose_free_name(root / path.relative_to(shared), taken)
        if target.exists() and (target.resolve() in inputs or not _is_heatmap(target)):
            raise ValueError(
                f"--heatmaps would replace {target}, which is an input or is not a heat map; "
                "name an empty folder outside the inputs"
            )
        targets[picture] = target
    return targets


def _choose_free_name(path: Path, taken: set[str]) -> Path:
    """Give a path the suffix ``.png``, and a number if another picture has taken that name."""
    target = path.with_suffix(".png")
    number = 1
    while str(target).casefold() in taken:  # Many file systems ignore the case of letters.
        number += 1
        target = path.with_name(f"{path.stem}-{number}.png")
    taken.add(str(target).casefold())
    return target


def _is_heatmap(path: Path) -> bool:
    try:
        with Image.open(path, formats=["PNG"]) as image:
            return image.info.get(_TAG) == _SIGNATURE
    except (OSError, Image.DecompressionBombError):
        return False
