"""Choosing which columns of a data frame are measurements, and which are ids or labels."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewshot._data._parts import LABEL_KEYS
from fewshot._media import is_raw, list_numeric_columns
from fewshot._validation import warn

# Names such as patient_id and SampleId mean ids, even if several rows share one.
_ID_NAME = re.compile(r"(?i:(.*[ _-])?id)|.*[a-z](Id|ID)")
# These names mean ids if no two rows share a value.
_INDEX_NAME = re.compile(r"idx|index|unnamed.*|row|no\.?|serial", re.IGNORECASE)
# These may mean ids, as in sample_no, or a measurement, as in uv_index.
_DOUBTFUL_NAME = re.compile(
    r".*(idx|index|[ _-]no\.?|[ _-]nr|number)|(sample|row|record|user|patient|customer|order)id",
    re.IGNORECASE,
)
_MIN_ROWS_OF_A_COUNT = 8
_KEEP_ADVICE = "if it is a measurement, convert it with astype(float)"


def find_measurements(frame: Any, must_choose: bool) -> list[str]:
    """Name the columns of a frame that holds only numbers, apart from its labels.

    With ``must_choose``, ids are left out, and other columns beside the numbers must say that they
    are texts or files.
    """
    from fewshot._sources import kind_of_files, text_column

    label = str(find_label_column(frame))
    numeric = [name for name in list_numeric_columns(frame) if name != label]
    others = [name for name in frame.columns if str(name) not in (*numeric, label)]
    if not others:
        return drop_ids(frame, numeric) if must_choose else numeric
    first_cells = [np.asarray(frame[name])[0] for name in others if len(frame) > 0]
    words = [cell for cell in first_cells if isinstance(cell, str)]
    has_items = text_column(others) or kind_of_files(words) or any(map(is_raw, first_cells))
    if must_choose and numeric and not has_items:
        raise ValueError(
            f"the data frame has columns of numbers, but also {others[0]!r}, which holds something "
            "else; drop such columns to learn from the numbers, or pass only the column of texts"
        )
    return []


def find_label_column(frame: Any) -> object:
    """Return the column whose name says that it holds the labels, or ``None``."""
    return next((name for name in frame.columns if str(name).casefold() in LABEL_KEYS), None)


def drop_label_columns(frame: Any, labels: Any) -> Any:
    """Leave out the columns that were taken from this frame to be passed as its labels."""
    if hasattr(labels, "columns"):
        given = {name: labels[name] for name in labels.columns}
    else:
        given = {getattr(labels, "name", None): labels}
    # pandas numbers the columns that have no name, so an equal number alone says nothing.
    taken = [
        name
        for name in frame.columns
        if name in given and (isinstance(name, str) or np.array_equal(frame[name], given[name]))
    ]
    return frame[[name for name in frame.columns if name not in taken]] if taken else frame


def refuse_copy_of_labels(frame: Any, names: Sequence[str], labels: Any) -> None:
    """Refuse a column of whole numbers that equals the labels."""
    listed = np.asarray(labels, dtype=object).tolist()
    for name, values in _read_columns(frame, names).items():
        if values.dtype.kind != "f" and values.tolist() == listed:
            raise ValueError(
                f"the column {name!r} equals the labels, so the model would only learn to copy it; "
                f"drop that column, or {_KEEP_ADVICE}"
            )


def drop_ids(frame: Any, names: list[str]) -> list[str]:
    """Return the names of the columns of numbers, without those that only identify the rows."""
    columns = _read_columns(frame, names)
    ids = [name for name, values in columns.items() if _holds_ids(name, values)]
    others = [name for name in names if name not in ids]
    if not others:
        return names
    doubtful = [name for name in others if _may_hold_ids(name, columns[name])]
    if 0 < len(doubtful) < len(others):  # Otherwise there is nothing else to learn from.
        raise ValueError(
            f"the column {doubtful[0]!r} has a different whole number in each row, so it may only "
            f"identify the rows; drop that column, or {_KEEP_ADVICE}"
        )
    for name in ids:
        warn(f"the column {name!r} numbers the rows, so it is left out")
    return others


def _read_columns(frame: Any, names: Sequence[str]) -> dict[str, NDArray[Any]]:
    keys = {str(key): key for key in frame.columns}
    return {name: np.asarray(frame[keys[name]]) for name in names}


def _holds_ids(name: str, values: NDArray[Any]) -> bool:
    numbers = values.astype(np.float64)
    if not (numbers == numbers.round()).all():
        return False
    if _ID_NAME.fullmatch(name):
        return True
    if _INDEX_NAME.fullmatch(name) and len(np.unique(numbers)) == len(numbers):
        return True
    if values.dtype.kind == "f" or len(numbers) < _MIN_ROWS_OF_A_COUNT:
        return False
    return numbers[0] in (0, 1) and bool((np.diff(numbers) == 1).all())


def _may_hold_ids(name: str, values: NDArray[Any]) -> bool:
    if values.dtype.kind not in "iu" or len(values) < _MIN_ROWS_OF_A_COUNT:
        return False
    if _DOUBTFUL_NAME.fullmatch(name) and len(np.unique(values)) == len(values):
        return True
    return bool((values[1:] > values[:-1]).all())
