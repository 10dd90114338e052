"""Noticing the masks of a segmentation data set among pictures that would become examples."""

import os
import re
from collections.abc import Iterable, Sequence
from itertools import chain, filterfalse
from pathlib import Path

from PIL import Image

from fewshot._media import UnreadableFile, have_one_size, read_image

# In a path, these mark a mask or its photo, as in "a_mask.png", "masks/a.png" and "images/a.jpg".
_MASK_MARKS = re.compile(
    r"[ _.-](mask|seg|segmentation|gt|label)$|(?<=[/\\])(masks?|images?|imgs?|ground_truth)[/\\]"
)
# These words may also name a class, so a picture's content must confirm them.
_MASK_WORD = re.compile(r"(mask|seg|segmentation|gt|label|annotation|truth|groundtruth)s?")
_PHOTO_WORD = re.compile(r"(image|img|frame|photo)s?|rgb|jpe?g|png")
_N_PAIRS_TO_OPEN = 5  # in each folder
_SAMPLE_SIDE = 64  # pixels
_N_MASK_COLOURS = 8
_MIN_MASK_SHARE = 0.9  # The edges of a mask that was scaled or saved as JPEG have other colours.


def refuse_masks(folder: Path, files_of_classes: Sequence[list[str]]) -> None:
    """Refuse two images that look like a photo and its mask."""
    if pair := _find_pair(folder, files_of_classes):
        raise ValueError(
            f"{pair[0]} and {pair[1]} look like a picture and its mask or its copy; move the "
            f"masks and copies out of {folder}, or give different pictures different names"
        )


def _find_pair(folder: Path, files_of_classes: Sequence[list[str]]) -> tuple[str, str] | None:
    """Look at the names first, and compare colours only if the names show no pair."""
    for files in files_of_classes:
        if pair := _find_pair_by_name(files):
            return pair
    root = folder if folder.is_dir() else folder.parent
    return _find_pair_by_content(root, chain.from_iterable(files_of_classes))


def _find_pair_by_name(files: Iterable[str]) -> tuple[str, str] | None:
    """Find two images of one class that are named like a photo and its mask."""
    first_files: dict[str, str] = {}
    for file in files:
        photo_name = _MASK_MARKS.sub("", file.rpartition(".")[0].lower())
        first = first_files.setdefault(photo_name, file)
        if first == file:
            continue
        # Without a mark in its name, a picture is taken for a mask only if its size fits.
        is_marked = Path(first).stem.lower() != Path(file).stem.lower()
        if is_marked or have_one_size(first, file):
            return first, file
    return None


def _find_pair_by_content(root: Path, files: Iterable[str]) -> tuple[str, str] | None:
    """Find a folder with pictures of few colours, which are named like the masks of photos."""
    photos: dict[tuple[str, ...], str] = {}
    masks = []
    for file in files:
        words = _split_words(file.removeprefix(str(root)))
        if any(map(_MASK_WORD.fullmatch, words)):
            masks.append(file)
        else:
            photos.setdefault(_strip_marks(file), file)

    pairs_by_folder: dict[str, list[tuple[str, str]]] = {}
    for mask in masks:
        if photo := photos.get(_strip_marks(mask)):
            pairs_by_folder.setdefault(os.path.dirname(mask), []).append((photo, mask))
    for pairs in pairs_by_folder.values():
        sample = pairs[:_N_PAIRS_TO_OPEN]
        confirmed = [pair for pair in sample if _look_like_photo_and_mask(*pair)]
        if len(confirmed) > len(sample) / 2:
            return confirmed[0]
    return None


def _split_words(name: str) -> list[str]:
    return re.findall(r"\d+|[^\W\d_]+", name.lower())


def _strip_marks(file: str) -> tuple[str, ...]:
    """Return the words of a file's name that a photo and its mask share."""
    stem, _ = os.path.splitext(os.path.basename(file))
    words = filterfalse(_MASK_WORD.fullmatch, _split_words(stem))
    return tuple(filterfalse(_PHOTO_WORD.fullmatch, words))


def _look_like_photo_and_mask(photo: str, mask: str) -> bool:
    try:
        return _has_few_colours(mask) and not _has_few_colours(photo)
    except (UnreadableFile, FileNotFoundError):  # It is reported when it is read for the encoder.
        return False


def _has_few_colours(file: str) -> bool:
    picture = read_image(file, needed=_SAMPLE_SIDE)
    sample = picture.resize((_SAMPLE_SIDE, _SAMPLE_SIDE), Image.Resampling.NEAREST)
    n_pixels = _SAMPLE_SIDE**2
    counts = sorted((count for count, _ in sample.getcolors(n_pixels) or []), reverse=True)
    return sum(counts[:_N_MASK_COLOURS]) >= _MIN_MASK_SHARE * n_pixels
