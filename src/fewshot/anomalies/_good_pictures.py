"""Opening the good pictures, and noticing when defects or masks seem to be among them."""

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from fewshot._data import Items, named_labels_of, open_items
from fewshot._media import IMAGES, Kind, are_paths
from fewshot._sources import Row, Table, holds_items, refuse_masks, rows_in, splits_in, table_rows
from fewshot._validation import PathLike

_GOOD_WORDS = re.compile("good|ok|pass(ed)?|normal")
_BAD_WORDS = re.compile("bad|ng|nok|fail(ed)?|abnormal|anomal(y|ies|ous)|defect(s|ive)?|truth")
_VERDICT = re.compile(f"{_GOOD_WORDS.pattern}|{_BAD_WORDS.pattern}", re.IGNORECASE)
_NEGATIONS = {"no", "non", "not", "without"}
_FLAGS = ({"0", "1"}, {"true", "false"}, {"yes", "no"})
# The second column is one that ``fewshot predict --csv`` writes.
_VERDICT_COLUMNS = ("label", "result", "class", "status")


class MixedPictures(ValueError):
    """The labels or the folders of some pictures show that not all of them are good."""


def open_defects(defects: object, kind: Kind | None) -> Items:
    """Open any source of pictures that all show a defect, of whichever kind."""
    items = open_items(defects, kind)
    if items.count is None:
        raise TypeError("the defects cannot be a DataLoader; pass its data set instead")
    if items.names is None:
        return items
    if isinstance(defects, str | os.PathLike):
        root = Path(defects).expanduser()
        good_labels = sorted(filter(read_verdict, _collect_verdicts(defects, items.names)))
        if good_labels:
            raise ValueError(
                f"{root} also has pictures labelled {good_labels[0]!r}; pass only the defects, or "
                "delete the table's column with that word if it does not mean a good part"
            )
        refuse_masks(root, [items.names])
    return Items(items.names, kind)


def _collect_verdicts(source: PathLike, pictures: list[str]) -> set[str]:
    """Return the names of a folder's subfolders, or the cells in a table's columns of verdicts."""
    root = Path(source).expanduser()
    if root.is_dir():
        folders = {Path(picture).parent for picture in pictures}
        return {folder.name for folder in folders if folder != root}
    return set().union(*_read_verdict_columns(rows_in([source], IMAGES)).values())


def _read_verdict_columns(rows: list[Row]) -> dict[str, set[str]]:
    """Return the different values in each column that may say which pictures are good."""
    values: dict[str, set[str]] = {}
    for row in rows:
        for column, cell in row.cells.items():
            if cell:
                values.setdefault(column, set()).add(cell)
    return {
        column: cells
        for column, cells in values.items()
        if column.casefold() in _VERDICT_COLUMNS or any(map(_VERDICT.fullmatch, cells))
    }


def open_good_pictures(good: object, kind: Kind | None) -> Items:
    """Open any source of pictures without labels. Of a folder of splits, use the training split."""
    if isinstance(good, Items):
        return good
    if kind is None or not isinstance(good, str | os.PathLike):
        items = open_items(good, kind)
        if problem := _describe_mixture(_list_labels(items.data)):
            raise MixedPictures(
                f"the labels of these pictures include {problem}, but a detector takes every "
                "picture for a good one; pass only the good pictures"
            )
        # A data set of files is read from its files, so that the detector prepares the pictures.
        return items if kind is None or items.names is None else Items(items.names, kind)
    source = _choose_folder(good) if Path(good).expanduser().is_dir() else good
    if isinstance(source, Table) and source.options.label is not None:
        return _open_labelled_as_good(source, kind)
    rows = rows_in([source], IMAGES)
    for column, labels in _read_verdict_columns(rows).items():
        if problem := _describe_mixture(labels):
            raise MixedPictures(
                f"the column {column!r} of {os.fspath(good)} has {problem}, but a detector takes "
                "every picture for a good one; delete the rows of the defects, or delete that "
                "column if all the pictures are good"
            )
    paths = [row.item for row in rows]
    if Path(source).expanduser().is_dir():
        _check_subfolders(Path(source).expanduser(), paths)
    if holds_items(source):
        refuse_masks(Path(source), [paths])
    return Items(paths, kind)


def _open_labelled_as_good(table: Table, kind: Kind) -> Items:
    """Open a table whose column of labels the user has named. Each label must mean good."""
    rows = table_rows(table, IMAGES)
    for row in rows:
        if not read_verdict(row.label):
            raise MixedPictures(
                f"{row.place} has the label {row.label!r}, but a detector takes every picture for "
                "a good one; delete the rows of the defects, and label the others good"
            )
    return Items([row.item for row in rows], kind)


def _list_labels(data: Any) -> set[str]:
    """Return the labels of pictures that were given in Python, if they have any."""
    data = data.dataset if isinstance(data, DataLoader) else data
    if isinstance(data, Tensor | IterableDataset) or are_paths(data):
        return set()
    try:
        return set(map(str, named_labels_of(data)))
    except TypeError:  # The items have no labels.
        return set()


def _choose_folder(folder: PathLike) -> Path:
    path = Path(folder).expanduser()
    splits = splits_in(path)
    if splits is None:
        return path
    if splits.train is None:
        raise ValueError(f"{path} holds only test splits; pass a folder of good pictures")
    return splits.train


def _check_subfolders(root: Path, pictures: list[str]) -> None:
    """Refuse folders at any depth whose names show that not all their pictures are good."""
    names_in: dict[Path, set[str]] = {}
    for folder in {Path(picture).parent for picture in pictures}:
        while folder != root:
            names_in.setdefault(folder.parent, set()).add(folder.name)
            folder = folder.parent
    for folder, names in sorted(names_in.items()):
        if problem := _describe_mixture(names):
            good = [folder / name for name in sorted(names) if read_verdict(name)]
            advice = good[0] if good else "a folder that holds only good pictures"
            raise MixedPictures(
                f"the folders in {folder} include {problem}, but a detector takes every picture "
                f"for a good one; pass {advice}"
            )


def read_verdict(name: str) -> bool | None:
    """Return whether a name says that its pictures are good, or ``None`` if it does not tell.

    >>> [read_verdict(name) for name in ("normal_dir", "no defects", "defect_no_cap", "monday")]
    [True, True, False, None]
    """
    words = [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
    verdicts = set()
    for before, word, after in zip(["", *words], words, [*words[1:], ""], strict=False):
        is_negated = before in _NEGATIONS or after == "free"
        if _BAD_WORDS.fullmatch(word):
            verdicts.add(is_negated)
        elif _GOOD_WORDS.fullmatch(word):
            verdicts.add(not is_negated)
    return all(verdicts) if verdicts else None


def _describe_mixture(names: Collection[str]) -> str | None:
    """Name what speaks against taking all of these labels for those of good pictures."""
    if {name.casefold() for name in names} in _FLAGS:
        return " and ".join(map(repr, sorted(names)))
    good = [name for name in sorted(names) if read_verdict(name)]
    if 0 < len(good) < len(names):
        return f"others beside {good[0]!r}"
    return next((repr(name) for name in sorted(names) if read_verdict(name) is False), None)
