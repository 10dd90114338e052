"""Opening the good pictures, and noticing when defects or masks seem to be among them."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from fewshot._data import Items, named_labels_of, open_items
from fewshot._media import IMAGES, Kind, are_paths, is_frame
from fewshot._sources import (
    ROBOFLOW_TABLE,
    Table,
    find_table,
    holds_items,
    is_label_column,
    refuse_masks,
    rows_in,
    splits_in,
    subfolders,
    table_rows,
)
from fewshot._validation import PathLike

_GOOD_WORDS = re.compile("good|ok|pass(ed)?|normal|intact")
_BAD_WORDS = re.compile(
    "bad|ng|nok|fail(ed)?|abnormal|anomal(y|ies|ous)|defect(s|ive)?|truth"
    "|damaged|cracked|faulty|rejected"
)
_VERDICT = re.compile(f"{_GOOD_WORDS.pattern}|{_BAD_WORDS.pattern}", re.IGNORECASE)
_NEGATIONS = {"no", "non", "not", "without"}
_YES = re.compile(r"1(\.0)?|true|y(es)?|pos(itive)?", re.IGNORECASE)
_NO = re.compile(r"(0|-1)(\.0)?|false|n(o|one)?|neg(ative)?", re.IGNORECASE)
_NUMBERING = re.compile(r"\d+|(?<=[ _-])[a-z]$")  # as in "batch 12", "2025-03-01" and "line_a"
_MAX_LISTED = 5  # labels in one message
_MISSING_IN_FRAMES = ("nan", "None", "<NA>")
# These hold labels too. ``fewshot predict --csv`` writes the first.
_OTHER_LABEL_COLUMNS = re.compile(
    "result|status|(defect|anomaly)([ _-]?(type|class))?", re.IGNORECASE
)


class MixedPictures(ValueError):
    """The labels or the folders of some pictures show that not all of them are good."""


def open_defects(defects: object, kind: Kind | None) -> Items:
    """Open any source of pictures that all show a defect, of whichever kind."""
    items = open_items(defects, kind)
    if items.count is None:
        raise TypeError("the defects cannot be a DataLoader; pass its data set instead")
    _refuse_good_labels("the data set of defects", _list_labels(items.data))
    if items.names is None:
        return items
    for place, labels in _read_label_columns(defects).items():
        _refuse_good_labels(place, labels)
    if isinstance(defects, str | os.PathLike):
        root = Path(defects).expanduser()
        if root.is_dir():
            folders = {Path(picture).parent for picture in items.names} - {root}
            _refuse_good_labels(str(root), {folder.name for folder in folders})
        refuse_masks(root, [items.names])
    else:
        for folder, names in _find_branches(items.names).items():
            _refuse_good_labels(f"the list of defects from {folder}", names)
    return Items(items.names, kind)


def _refuse_good_labels(source: str, labels: Collection[str]) -> None:
    """Defects may have many labels, but none that means good, and no "0" beside other labels."""
    for label in sorted(labels):
        if read_verdict(label) or (_NO.fullmatch(label) and len(labels) > 1):
            raise ValueError(
                f"{source} also has pictures labelled {label!r}; pass only the defects, or "
                "change that label if it does not mean a good part"
            )


def open_good_pictures(good: object, kind: Kind | None) -> Items:
    """Open any source of pictures without labels. Of a folder of splits, use the training split."""
    if isinstance(good, Items):
        return good
    if kind is None or not isinstance(good, str | os.PathLike):
        items = open_items(good, kind)
        labels = _list_labels(items.data)
        _check_given_labels(labels, items.names or [])
        if kind is None or items.names is None:
            return items
        if not _are_all_good(labels):
            _check_list(good, items.names)
        # A data set of files is read from its files, so that the detector prepares the pictures.
        return Items(items.names, kind)
    source = _choose_source(good) if Path(good).expanduser().is_dir() else good
    if isinstance(source, Table) and source.options.label is not None:
        return _open_labelled_as_good(source, kind)
    paths = [row.item for row in rows_in([source], IMAGES)]
    root = Path(source).expanduser()
    if root.is_dir():
        _check_subfolders(root, paths)
    else:
        _check_list(source, paths)
    if holds_items(source):
        refuse_masks(root, [paths])
    if root.is_dir():  # This comes last, because the other checks name a more exact cause.
        _refuse_unclear_folders(root, paths)
    return Items(paths, kind)


def _check_list(source: object, pictures: list[str]) -> None:
    """Check the labels in a list or a table. Unless they all mean good, check the folders too."""
    columns = _read_label_columns(source)
    for place, labels in columns.items():
        if problem := _describe_labels(labels):
            raise MixedPictures(
                f"{place} labels pictures as {problem}, but a detector takes every picture for a "
                "good one; delete the rows of the defects, or delete these labels if all the "
                "pictures are good"
            )
    if not any(map(_are_all_good, columns.values())):
        _check_listed_folders(pictures)


def _read_label_columns(source: object) -> dict[str, set[str]]:
    """Return the different labels in each column that may say which pictures are good.

    The keys name the columns as a message does. A source that is not a table has none.
    """
    name, rows = _read_cells(source)
    values: dict[str, set[str]] = {}
    for row in rows:
        for column, cell in row.items():
            if cell:
                values.setdefault(column, set()).add(cell)
    flags = [column for column, cells in values.items() if all(map(_is_yes_or_no, cells))]
    if os.path.basename(name) == ROBOFLOW_TABLE:
        return {name: {_join_marked(row, flags) for row in rows}}

    verdicts = [column for column in flags if read_verdict(column) is not None]
    labels = {
        f"the column {column!r} of {name}": cells
        for column, cells in values.items()
        if column not in verdicts and _holds_labels(column, cells)
    }
    if verdicts:
        place = f"the column {' or '.join(map(repr, verdicts))} of {name}"
        labels[place] = {_judge(row, verdicts) for row in rows} - {""}
    return labels


def _read_cells(source: Any) -> tuple[str, Sequence[Mapping[str, str]]]:
    """Return the name and the rows of a table or a data frame."""
    if is_frame(source):
        rows: list[dict[str, str]] = [{} for _ in range(len(source))]
        for column in source.columns:
            for row, cell in zip(rows, map(str, source[column]), strict=True):
                row[str(column)] = "" if cell in _MISSING_IN_FRAMES else cell
        return "the data frame", rows
    if isinstance(source, str | os.PathLike):
        is_folder = Path(source).expanduser().is_dir()  # It may hold Roboflow's table.
        if table := find_table(source, labelled=is_folder):
            return str(table), [row.cells for row in rows_in([table], IMAGES)]
    return "", []


def _is_yes_or_no(cell: str) -> bool:
    return bool(_YES.fullmatch(cell) or _NO.fullmatch(cell))


def _holds_labels(column: str, cells: Collection[str]) -> bool:
    has_known_name = is_label_column(column) or _OTHER_LABEL_COLUMNS.fullmatch(column)
    return bool(has_known_name) or any(map(_VERDICT.fullmatch, cells))


def _join_marked(row: Mapping[str, str], columns: Collection[str]) -> str:
    """Return the label of a row in a table that has a column of 0 and 1 for each class."""
    marked = [column for column in columns if _YES.fullmatch(row[column])]
    return ", ".join(marked) or "none"


def _judge(row: Mapping[str, str], columns: Collection[str]) -> str:
    """Return what columns such as "defect" or "is_ok" say of a row, if they are filled in."""
    says_good = [
        bool(_YES.fullmatch(cell)) == read_verdict(column)
        for column, cell in row.items()
        if column in columns and cell
    ]
    if not says_good:
        return ""
    return "good" if all(says_good) else "defect"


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


def _check_given_labels(labels: set[str], pictures: list[str]) -> None:
    """Check the labels that were given in Python. An ``ImageFolder`` has its folders as labels."""
    are_folders = labels <= {Path(picture).parent.name for picture in pictures}
    problem = _describe_folders(labels) if are_folders else _describe_labels(labels)
    if problem is not None:
        raise MixedPictures(
            f"the labels of these pictures include {problem}, but a detector takes every picture "
            "for a good one; pass only the good pictures, and leave out their labels"
        )
    if labels and are_folders:
        root = os.path.commonpath([os.path.abspath(picture) for picture in pictures])
        _refuse_unclear_folders(Path(root), pictures)


def _list_labels(data: Any) -> set[str]:
    """Return the labels of pictures that were given in Python, if they have any."""
    data = data.dataset if isinstance(data, DataLoader) else data
    if isinstance(data, Tensor | IterableDataset) or are_paths(data):
        return set()
    try:
        return set(map(str, named_labels_of(data)))
    except TypeError:  # The items have no labels.
        return set()


def _choose_source(folder: PathLike) -> PathLike:
    """Return a folder or its training split, or Roboflow's table if that lies there."""
    path = Path(folder).expanduser()
    if splits := splits_in(path):
        if splits.train is None:
            raise ValueError(f"{path} holds only test splits; pass a folder of good pictures")
        path = splits.train
    return find_table(path, labelled=True) or path


def _check_subfolders(root: Path, pictures: list[str]) -> None:
    """Refuse folders at any depth whose names show that not all their pictures are good."""
    names_in: dict[Path, set[str]] = {}
    for folder in {Path(picture).parent for picture in pictures}:
        while folder != root:
            names_in.setdefault(folder.parent, set()).add(folder.name)
            folder = folder.parent
    for folder, names in sorted(names_in.items()):
        if problem := _describe_folders(names):
            good = [folder / name for name in sorted(names) if read_verdict(name)]
            advice = good[0] if good else "a folder that holds only good pictures"
            raise MixedPictures(
                f"the folders in {folder} include {problem}, but a detector takes every picture "
                f"for a good one; pass {advice}, or rename the folders if all of them are good"
            )


def _refuse_unclear_folders(root: Path, pictures: list[str]) -> None:
    """Refuse folders with different names, because they may be classes.

    Names that differ only in their numbering are accepted. So are all the folders inside one whose
    name means good, which may be ``root`` itself.
    """
    root_index = len(Path(os.path.abspath(root)).parts) - 1

    def is_called_good(picture: str) -> bool:
        folders = Path(os.path.abspath(picture)).parts[root_index:-1]
        return any(map(read_verdict, folders))

    unclear = [picture for picture in pictures if not is_called_good(picture)]
    for folder, names in sorted(_find_branches(unclear).items()):
        patterns = {_NUMBERING.sub("#", name.casefold()) for name in names}
        if len(patterns) > 1:
            listed = _quote_some(names)
            raise MixedPictures(
                f"the folders in {folder} include {listed}, which may be classes, but a detector "
                "takes every picture for a good one; pass only the folder of good pictures, or if "
                "all of them are good, put these folders into one that is named 'good', and pass "
                "that one"
            )


def _check_listed_folders(pictures: list[str]) -> None:
    """Refuse a list of files from folders whose names show that not all of them are good."""
    for folder, names in sorted(_find_branches(pictures).items()):
        # Files from "good" and from only some of its neighbours were probably picked with care.
        has_good = any(map(read_verdict, names))
        takes_all = has_good and folder.is_dir() and len(names) >= len(subfolders(folder))
        problem = _describe_folders(names) if takes_all else _name_defects(names)
        if problem is not None:
            raise MixedPictures(
                f"these pictures lie in folders of {folder} that include {problem}, but a "
                "detector takes every picture for a good one; leave out the defects, or if there "
                "are none, list the pictures in a table that gives each the label 'good'"
            )


def _find_branches(pictures: list[str]) -> dict[Path, set[str]]:
    """Map each folder that has pictures in several subfolders to those subfolders' names."""
    names_in: dict[Path, set[str]] = {}
    for parent in {os.path.dirname(picture) for picture in pictures}:
        folder = Path(os.path.abspath(parent))
        for step in [folder, *folder.parents][:-1]:
            names_in.setdefault(step.parent, set()).add(step.name)
    return {folder: names for folder, names in names_in.items() if len(names) > 1}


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


def _are_all_good(labels: Collection[str]) -> bool:
    return bool(labels) and all(map(read_verdict, labels))


def _quote_some(names: Collection[str]) -> str:
    first_names = sorted(names)[:_MAX_LISTED]
    return ", ".join(map(repr, first_names))


def _describe_labels(labels: Collection[str]) -> str | None:
    """Name the labels that suggest defects. Labels may differ only if all of them mean good."""
    if len(labels) > 1 and not _are_all_good(labels):
        return _quote_some(labels)
    return _name_defects(labels)


def _describe_folders(names: Collection[str]) -> str | None:
    """Name the folders that suggest defects. Here, different names alone do not suggest them."""
    good = [name for name in sorted(names) if read_verdict(name)]
    if 0 < len(good) < len(names):
        return f"others beside {good[0]!r}"
    return _name_defects(names)


def _name_defects(names: Collection[str]) -> str | None:
    """Return a name that means a defect, or two that are opposites, as "rust" and "no rust" are."""
    if len(names) == 2 and any(map(_YES.fullmatch, names)) and any(map(_NO.fullmatch, names)):
        return " and ".join(map(repr, sorted(names)))
    by_letters = {re.sub(r"[\W_]", "", name.casefold()): name for name in sorted(names)}
    for letters, name in by_letters.items():
        if read_verdict(name) is False:
            return repr(name)
        for prefix in sorted(_NEGATIONS):
            if prefix + letters in by_letters:
                return f"{name!r} and {by_letters[prefix + letters]!r}"
    return None
