"""Data frames whose columns are measurements. pandas and polars are not dependencies."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

NUMERIC_DTYPES = "biuf"  # NumPy's codes for booleans, signed and unsigned integers, and floats


def is_frame(value: object) -> bool:
    """Return whether a value is a data frame."""
    return hasattr(value, "columns") and hasattr(value, "__array__")


def list_numeric_columns(frame: Any) -> list[str]:
    """Name the columns that hold numbers."""
    columns = {str(name): _read_column(frame, name) for name in frame.columns}
    return [name for name, column in columns.items() if column.dtype.kind in NUMERIC_DTYPES]


def _read_column(frame: Any, name: object) -> NDArray[Any]:
    column = frame[name]
    # pandas may hold numbers as objects, for example after a frame was transposed.
    return np.asarray(column.infer_objects() if hasattr(column, "infer_objects") else column)


def read_measurements(frame: Any, names: Sequence[str]) -> NDArray[Any]:
    """Return the named columns as a ``(B, D)`` array, whatever their order in the frame is."""
    present = [str(name) for name in frame.columns]
    if unclear := [name for name in names if present.count(name) != 1]:
        raise ValueError(
            f"the data frame must have exactly one column called {unclear[0]!r}, as that of the "
            f"examples had; its columns are {str(present)[:300]}"
        )
    keys = dict(zip(present, frame.columns, strict=True))
    columns = []
    for name in names:
        column = _read_column(frame, keys[name])
        if column.dtype.kind not in NUMERIC_DTYPES or not np.isfinite(column).all():
            raise ValueError(
                f"the column {name!r} has a value that is missing, infinite or no number; correct "
                "it, or leave out its row"
            )
        columns.append(column)
    rows = np.stack(columns, 1)
    return rows if rows.dtype.kind == "f" else rows.astype(np.float64)
