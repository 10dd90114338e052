"""Reading labels from any container, with one label or with any number for each item."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence, Sized
from itertools import chain, islice
from typing import Any

import numpy as np
from torch import Tensor

from fewshot._core import encode_labels
from fewshot._validation import Label, describe_type, warn

LabelSet = tuple[Label, ...]  # The distinct labels of one item, sorted.

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def plain_labels(labels: object) -> list[Label]:
    """Check labels in any container, and return them as Python integers or strings."""
    classes, codes = encode_labels(labels)
    return [classes[code] for code in codes.tolist()]


def flatten_labels(labels: Sequence[Any]) -> Iterable[Label]:
    """Return the single labels in a list that holds one label, or one label set, for each item."""
    return chain.from_iterable(labels) if labels and isinstance(labels[0], tuple) else labels


def spell_like(labels: list[Any], classes: Sequence[Label]) -> list[Any]:
    """Turn the names of folders into their classes, and numbers into integers if those are."""
    from fewshot._sources import folder_name_of

    names = set(flatten_labels(labels))
    class_of: dict[Any, Label]
    if not classes or isinstance(classes[0], str):
        class_of = {folder_name_of(label): label for label in classes}
        class_of |= {label: label for label in classes}  # A class's own name comes first.
    elif all(_INTEGER.fullmatch(str(name)) for name in names):
        class_of = {name: int(name) for name in names}
    else:
        return labels

    def translate(name: Label) -> Label:
        return class_of.get(name, name)

    if labels and isinstance(labels[0], tuple):
        return [tuple(sorted(map(translate, row))) for row in labels]
    return list(map(translate, labels))


def read_label_sets(labels: Any, classes: Sequence[Label] = ()) -> list[LabelSet]:
    """Check lists of labels, or rows of 0 and 1 whose columns stand for the labels.

    Columns without names are a model's ``classes`` if they are as many, and otherwise are numbered.

    Example:
        >>> read_label_sets([["b", "a"], []]), read_label_sets([[1, 0, 1], [0, 1, 0]])
        ([('a', 'b'), ()], [(0, 2), (1,)])
    """
    if hasattr(labels, "toarray"):  # A sparse matrix.
        labels = labels.toarray()
    if isinstance(labels, str | bytes | Mapping) or not isinstance(labels, Sized):
        raise TypeError(f"labels must hold one list per item, got {describe_type(labels)}")
    column_names = None
    if hasattr(labels, "columns"):  # A data frame. pandas and polars are not dependencies.
        column_names = list(labels.columns)
        labels = np.asarray(labels)
    rows = [_to_list(row, position) for position, row in enumerate(labels)]
    if _are_rows_of_0_and_1(rows):
        width = len(rows[0])
        are_numbers = all(_INTEGER.fullmatch(str(label)) for label in classes)
        in_order = sorted(classes, key=int) if are_numbers else classes
        default_names = in_order if len(classes) == width else range(width)
        rows = _name_marked_columns(rows, column_names or default_names, classes)
    elif column_names is not None:
        raise ValueError(
            "a data frame of labels must have several columns that hold only 0 and 1; fill in its "
            "empty cells, or pass the one column that holds lists of labels"
        )
    all_labels = list(chain.from_iterable(rows))
    return _regroup(plain_labels(all_labels) if all_labels else [], rows)


def _to_list(row: object, position: int) -> list[object]:
    if isinstance(row, Tensor | np.ndarray):
        row = row.tolist()
    if isinstance(row, str | bytes | Mapping) or not isinstance(row, Collection):
        raise TypeError(
            f"the labels of item {position} must be a list, got {str(row)[:60]!r}; put a single "
            "label in a list, pass [] if no label applies, and leave out items that are not "
            "labelled yet"
        )
    if any(isinstance(label, str) and not label.strip() for label in row):
        raise ValueError(f"item {position} has an empty label; pass [] if no label applies")
    return list(row)


def _are_rows_of_0_and_1(rows: list[list[object]]) -> bool:
    """A single column is not counted, because ``[[0], [1]]`` are lists of labels too."""
    widths = set(map(len, rows))
    if len(widths) != 1 or widths.pop() < 2:
        return False
    return all(value in (0, 1) for row in rows for value in row)


def _name_marked_columns(
    rows: list[list[object]], names: Sequence[object], classes: Sequence[Label]
) -> list[list[object]]:
    columns = zip(*rows, strict=True)
    unused = [name for name, column in zip(names, columns, strict=True) if not any(column)]
    if unused and not classes:
        warn(
            f"{len(unused)} columns of the labels, such as {unused[0]!r}, hold no 1, so they are "
            "left out; a model's `classes` lists the labels that it knows, in the order of the "
            "columns of its predict_proba"
        )
    return [[name for name, mark in zip(names, row, strict=True) if mark] for row in rows]


def _regroup(labels: list[Label], groups: Sequence[Sized]) -> list[LabelSet]:
    """Cut a flat list of labels into pieces that are as long as the groups."""
    remaining = iter(labels)
    return [tuple(sorted(set(islice(remaining, len(group))))) for group in groups]
