"""Turning whatever holds a user's items into something with a length and an index."""

import os
from collections.abc import Mapping, Sequence, Set, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from fewshot._data._data_sets import (
    FileDataset,
    Indexable,
    is_built_in,
    is_hugging_face_dataset,
    preprocess_of,
)
from fewshot._data._parts import (
    is_array,
    label_keys,
    raw_input,
)
from fewshot._media import NUMERIC_DTYPES, Kind, is_raw, kind_of, tile_of
from fewshot._validation import describe_type

_FORMATS_WITHOUT_DICTS = ("pandas", "arrow", "polars")  # of a Hugging Face data set


def batch_size_for(encoder: nn.Module | None) -> int:
    """Return the batch size that suits an encoder's kind of input."""
    preprocess = preprocess_of(encoder)
    if tile_of(preprocess) is not None:
        return 1  # Such pictures differ in shape.
    kind = kind_of(preprocess)
    if kind is None:
        return Kind.batch_size  # the field's default
    return kind.batch_size


def as_items(data: Any) -> Indexable:
    """Return ``data`` as a container in which ``[i]`` gives the item at position ``i``."""
    if isinstance(data, str) or is_raw(data):
        raise TypeError(
            f"expected a batch or an existing folder, got {str(data)[:200]!r}; "
            "put a single item in a list"
        )
    if hasattr(data, "__array__") and not isinstance(data, Tensor | Dataset):
        return _convert_array_like(data)
    if _is_hugging_face_column(data):
        holds_strings = len(data) > 0 and isinstance(data[0], str)
        return list(data) if holds_strings else data
    if isinstance(data, Mapping):
        return _split_into_rows(data)
    has_length = isinstance(data, Sized)
    if isinstance(data, IterableDataset | Set) or not has_length:
        raise TypeError(
            "expected a tensor, a list, a map-style data set or a DataLoader, "
            f"got {describe_type(data)}; put it in a list or a DataLoader"
        )
    return data


def select_items(data: Any, positions: Sequence[int]) -> Indexable:
    """Return some items of what :func:`as_items` gave, in a container that is read the same way."""
    if isinstance(data, list | tuple):
        return [data[position] for position in positions]
    if is_hugging_face_dataset(data):
        return data.select(positions)
    if isinstance(data, Tensor):
        return data[list(positions)]
    return Subset(data, positions)


def _is_hugging_face_column(data: object) -> bool:
    """Whether this is what ``dataset["name"]`` returns in the ``datasets`` library."""
    return type(data).__name__ == "Column" and hasattr(data, "column_name")


def _convert_array_like(data: Any) -> Indexable:
    """Turn a NumPy array, or a pandas column or data frame, into a tensor or a list.

    A pandas object cannot be used as it is, because its ``[i]`` does not go by position.
    """
    array = np.array(data, order="C")
    is_data_frame = hasattr(data, "columns")
    if is_data_frame and array.dtype.kind == "O" and any(isinstance(x, str) for x in array.flat):
        return data.to_dict("records")
    if array.dtype.kind in NUMERIC_DTYPES:
        return torch.from_numpy(array)
    return array.tolist()


def _split_into_rows(columns: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Cut a dict of tensors, as a tokenizer returns it, into one dict per item."""
    values = list(columns.values())
    if any(is_hugging_face_dataset(value) for value in values):
        raise TypeError(f"this data set holds the splits {', '.join(columns)}; pass one of them")
    all_arrays = all(is_array(value) for value in values)
    if not all_arrays or len({len(value) for value in values}) != 1:
        raise TypeError(
            "a dict of inputs must hold tensors with one row per item, and nothing else"
        )
    rows = zip(*values, strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]


def with_plain_rows(data: Indexable, keep_images_raw: bool) -> Indexable:
    """Undo a Hugging Face data set's format, if its rows cannot be used in that format.

    Some formats give no dicts. Others turn images into arrays, which would then skip the
    encoder's ``preprocess``. The ``"custom"`` format is the user's own transform, and is kept.
    """
    if not is_hugging_face_dataset(data):
        return data
    row_format = data.format["type"]
    has_images = any(type(feature).__name__ == "Image" for feature in data.features.values())
    skips_preprocess = keep_images_raw and has_images and row_format != "custom"
    if row_format in _FORMATS_WITHOUT_DICTS or skips_preprocess:
        return data.with_format(None, columns=data.format["columns"])
    return data


def names_of_items(data: object, kind: Kind | None) -> list[str] | None:
    """Return each item's path or text, or ``None`` if the items are something else."""
    if isinstance(data, Subset):
        names = names_of_items(data.dataset, kind)
        return None if names is None else [names[index] for index in data.indices]
    if isinstance(data, FileDataset):
        return data.paths if is_built_in(data) else None
    if kind is None:
        return None
    rows: Indexable
    if isinstance(data, list | tuple):
        rows = data
    elif (
        is_hugging_face_dataset(data) and not kind.are_files
    ):  # going through images would decode them all
        rows = with_plain_rows(data, keep_images_raw=True)
    else:
        return None
    keys = label_keys(data)
    # A Hugging Face data set is faster to iterate over than to index row by row.
    inputs = [raw_input(row, keys) for row in iter(rows)]
    name_types = (str, os.PathLike) if kind.are_files else (str,)
    if not all(isinstance(value, name_types) for value in inputs):
        return None
    return [os.fspath(value) for value in inputs]


def first_input(data: Any) -> Any:
    """Return the first item's text, path or image, or ``None`` if the items come prepared."""
    if isinstance(data, DataLoader | FileDataset | Tensor) or len(data) == 0:
        return None
    rows = with_plain_rows(data, keep_images_raw=True)
    return raw_input(rows[0], label_keys(data))
