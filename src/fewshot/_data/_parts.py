"""Telling an item's input from its label.

An item has one of three forms.

1. A tuple, whose entries are called its *parts*. The first part is the input, and the second is
   the label. In ``(input, mask, label)`` the label is the last part. Only the first part reaches
   the encoder, so a part that may be a mask or a length is refused. A list is
   read like a tuple, unless it is a row of numbers.
2. A dict, such as a row of a Hugging Face data set, whose entries are called its *columns*. The
   label is in ``label``, in ``labels``, or in a column that the data set declares as a
   ``ClassLabel``. Among the other columns, an encoder of texts gets the text. Any other encoder
   gets the image or file if there is one, and otherwise all the columns, as a dict.
3. Anything else is an input with no label.

An input is *raw* if it must go through the encoder's ``preprocess`` before it can be stacked into
a batch: a text, a path or a Pillow image. An *encoded image* counts as an image. That is the dict
of ``bytes`` and ``path`` which a Hugging Face column of ``Image(decode=False)`` holds.
"""

import copy
import io
from collections.abc import Collection, Mapping, MutableMapping, Sequence
from numbers import Number, Real
from pathlib import Path
from typing import Any, TypeAlias, TypedDict, TypeGuard

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from fewshot._data._data_sets import (
    Indexable,
    is_hugging_face_dataset,
    unwrap_datasets,
)
from fewshot._media import (
    IMAGES,
    RATED_SOUNDS,
    SOUNDS,
    Kind,
    Preparation,
    Preprocess,
    is_raw,
    kind_of,
    read_image,
    states_rate,
)
from fewshot._validation import warn

Array: TypeAlias = Tensor | NDArray[Any]
Columns: TypeAlias = Mapping[str, object]

LABEL_KEYS = ("label", "labels")
_ITEMS_TO_INSPECT = 1000
_USUAL_RATES = {8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000, 88200, 96000, 192000}
_USE_COLLATE_FN = (
    "pass a collate_fn that returns the encoder's input, with several tensors in a dict"
)


def is_array(value: object) -> TypeGuard[Array]:
    """Whether a value is a tensor or a NumPy array, with at least one axis."""
    return isinstance(value, Tensor | np.ndarray) and value.ndim > 0


# Items that are tuples


def input_of(item: object, lists_are_pairs: bool) -> object:
    """Return the first part of an item that has parts, and any other item as it is.

    With ``lists_are_pairs``, even a list that starts with a number is taken to have parts.
    """
    if not isinstance(item, tuple | list):
        return item
    if isinstance(item, list) and not lists_are_pairs and _is_row_of_numbers(item):
        return item
    check_parts(item, batched=False)
    return item[0]


def _is_row_of_numbers(item: list[object]) -> bool:
    return np.isscalar(item[0]) and not isinstance(item[0], str)


def check_parts(parts: Sequence[object], batched: bool) -> None:
    """Raise an error if the parts of an item or a batch are more than input and label."""
    if len(parts) > 2:
        raise ValueError(
            f"each item has {len(parts)} parts, but only the first would reach the encoder, and "
            "the second may be a mask or a length instead of the label; make the items (input, "
            f"label) or ({{'inputs': ..., 'mask': ...}}, label), or {_USE_COLLATE_FN}"
        )
    if len(parts) > 1 and could_be_mask(parts[1], parts[0], batched):
        raise ValueError(
            "the second part of each item looks like a mask, but only the first part would reach "
            f"the encoder; pass only the inputs, or {_USE_COLLATE_FN}"
        )


def could_be_mask(mask: object, inputs: object, batched: bool = False) -> bool:
    """Whether ``mask`` holds only 0 and 1, in the shape of the first axes of ``inputs``."""
    if not is_array(mask):
        return False
    if batched and mask.ndim == 1:  # one number per item is a label, even if it is 0 or 1
        return False
    input_shape = tuple(getattr(inputs, "shape", ()))
    if input_shape[: mask.ndim] != tuple(mask.shape):
        return False
    is_zero_or_one = (mask == 0) | (mask == 1)
    return bool(is_zero_or_one.all())


def label_position(parts: Sequence[object]) -> int:
    """Return which part is the label: the second, or the last in ``(input, mask, label)``."""
    if could_be_mask(parts[1], parts[0]):
        return -1
    if len(parts) > 2:
        raise ValueError(
            f"each item has {len(parts)} parts, so it is not clear which is the label; make the "
            "items (input, label), or list the labels in the data set's attribute `targets`"
        )
    return 1


# Items that are dicts


def label_keys(dataset: object) -> tuple[str, ...]:
    """Name the keys that may hold a label: the usual ones, then any ``ClassLabel`` columns."""
    keys = list(LABEL_KEYS)
    for part in unwrap_datasets(dataset):
        if (
            not is_hugging_face_dataset(part) or part.features is None
        ):  # a stream may not know its columns
            continue
        for name, feature in part.features.items():
            is_class_label = hasattr(feature, "names")
            if is_class_label and name not in keys:
                keys.append(name)
    return tuple(keys)


def label_key(present: Collection[str], keys: Sequence[str]) -> str | None:
    """Choose the one of :func:`label_keys` that holds the label, or ``None`` if none is present."""
    found = [key for key in keys if key in present]
    if not found:
        return None
    if len(found) > 1 and found[0] not in LABEL_KEYS:
        raise ValueError(
            f"the columns {' and '.join(found)} could each be the label; rename one to 'label'"
        )
    return found[0]


def drop_columns(columns: Columns, keys: Collection[str]) -> dict[str, object]:
    """Return the columns other than ``keys``."""
    return {key: value for key, value in columns.items() if key not in keys}


def rebuild_mapping(original: Columns, content: dict[str, object]) -> Columns:
    """Put ``content`` in a mapping of the same type as ``original``.

    The type matters to some encoders. A tokenizer's mapping, for example, also offers its keys as
    attributes.
    """
    if type(original) is dict or not isinstance(original, MutableMapping):
        return content
    rebuilt = copy.copy(original)
    rebuilt.clear()
    rebuilt.update(content)
    return rebuilt


def _string_columns(columns: Columns) -> dict[str, str]:
    return {key: value for key, value in columns.items() if isinstance(value, str)}


def _array_keys(columns: Columns) -> list[str]:
    return [key for key, value in columns.items() if is_array(_numbers_to_tensor(value))]


def _find_text_key(columns: Columns) -> str | None:
    """Name the column that has a usual name for a text, or else the only column of strings."""
    from fewshot._sources import text_column  # The readers of tables load only if they are needed.

    usual = text_column(columns)
    if usual is not None:
        return usual
    keys = list(_string_columns(columns))
    return keys[0] if len(keys) == 1 else None


def _choose_text_key(columns: Columns) -> str | None:
    """Name the column for an encoder of texts, or return ``None`` if no column holds a string."""
    key = _find_text_key(columns)
    if key is not None:
        return key
    candidates = _string_columns(columns)
    if candidates:
        raise ValueError(
            f"the columns {' and '.join(candidates)} could each be the text; rename one to 'text'"
        )
    return None


def _choose_file_key(columns: Columns, kind: Kind | None) -> str | None:
    """Name the column with an image or a file, or return ``None`` if the input is the dict."""
    if "pixel_values" in columns:  # an image processor adds these, beside the image that it read
        return None
    raw_keys = [key for key, value in columns.items() if is_raw(value)]
    if kind in (IMAGES, SOUNDS):  # Hugging Face encodes both alike.
        raw_keys += [key for key, value in columns.items() if _is_encoded_image(value)]
    if kind is SOUNDS:
        raw_keys += [key for key, value in columns.items() if states_rate(value)]
    array_keys = _array_keys(columns)
    if not raw_keys and not array_keys and kind is not None:
        raw_keys = [key for key, name in _string_columns(columns).items() if kind.is_file(name)]
    if not raw_keys:
        return None
    candidates = raw_keys + array_keys
    if len(candidates) > 1:
        raise ValueError(
            f"the columns {' and '.join(candidates)} could each be the input; "
            f"keep one of them, or {_USE_COLLATE_FN}"
        )
    return raw_keys[0]


def _numbers_to_tensor(value: object) -> object:
    """Turn a list of numbers, at any depth, into a tensor. Return any other value as it is."""
    if not isinstance(value, list):
        return value
    first: object = value
    while isinstance(first, list) and first:
        first = first[0]
    return torch.tensor(value) if isinstance(first, Number) else value


# Encoded images


class _EncodedImage(TypedDict):
    """The content of an image file, or its path, or both."""

    bytes: bytes | None
    path: str | None


def _is_encoded_image(value: object) -> TypeGuard[_EncodedImage]:
    return isinstance(value, dict) and value.keys() == {"bytes", "path"}


def _prepare_encoded_image(image: _EncodedImage, preprocess: Preprocess) -> Tensor | None:
    """Return the encoder's input, or ``None`` if the cell is empty."""
    if image["bytes"] is None:
        return None if image["path"] is None else preprocess(image["path"])
    file = io.BytesIO(image["bytes"])
    file.name = image["path"] or "that is stored in the data set"  # for error messages
    return preprocess(read_image(file, preprocess.white))


def _open_encoded_image(image: _EncodedImage) -> Image.Image | Path | None:
    """Return the image without decoding its pixels, or else its path."""
    if image["bytes"] is None:
        return None if image["path"] is None else Path(image["path"])
    try:
        return Image.open(io.BytesIO(image["bytes"]))
    except OSError:  # preparing the image will report this, and name the file
        return None


# Items of any form


def prepare(value: object, preprocess: Preparation | None, labels: Sequence[str]) -> object:
    """Make one input ready to be stacked. A dict loses the columns that ``labels`` names."""
    if isinstance(preprocess, Preprocess) and _is_encoded_image(value):
        return _prepare_encoded_image(value, preprocess)
    if (kind := kind_of(preprocess)) is not None:
        value = kind.from_array(value)
    if isinstance(value, Mapping):
        return _prepare_dict(value, preprocess, labels)
    if preprocess is not None and (isinstance(value, str) or is_raw(value)):
        return preprocess(value)
    if is_raw(value):
        raise TypeError(
            "the encoder has no preprocessing for image files; "
            "set encoder.preprocess = datasets.Preprocess(size=...), or pass tensors"
        )
    if isinstance(value, list):
        return torch.tensor(value)
    return value


def _prepare_dict(item: Columns, preprocess: Preparation | None, labels: Sequence[str]) -> object:
    columns = drop_columns(item, labels)
    kind = kind_of(preprocess)
    if kind is not None and not kind.are_files:
        input_key = _choose_text_key(columns)
    else:
        input_key = _choose_file_key(columns, kind)
    if input_key is not None:
        return prepare(columns[input_key], preprocess, ())
    ready = {key: _numbers_to_tensor(value) for key, value in columns.items() if not is_raw(value)}
    return rebuild_mapping(item, ready)


def raw_input(item: object, labels: Sequence[str]) -> Any:
    """Return the text, path or image that an item holds, or ``None`` if it holds no raw input.

    Unlike :func:`prepare`, this needs no encoder, so it can be used to choose one.
    """
    value = item
    if isinstance(item, tuple | list) and item:
        value = item[0]
    if isinstance(value, Mapping) and not _is_encoded_image(value) and not states_rate(value):
        value = _find_raw_column(drop_columns(value, labels))
    if _is_encoded_image(value):
        return _open_encoded_image(value)
    if isinstance(value, str) or is_raw(value) or states_rate(value):
        return value
    return None


def _find_raw_column(columns: Columns) -> object:
    """Return the first image or file, or else the text. A dict that holds arrays has neither."""
    if _array_keys(columns):
        return None
    for value in columns.values():
        names_file = isinstance(value, str) and (IMAGES.is_file(value) or SOUNDS.is_file(value))
        if is_raw(value) or names_file or _is_encoded_image(value) or states_rate(value):
            return value
    text_key = _find_text_key(columns)
    return None if text_key is None else columns[text_key]


# Items with a second part that is no label


def check_no_rate_is_dropped(data: Indexable, labels: Collection[object] | None) -> None:
    """Refuse sounds that come as ``(samples, rate)``, which has the form of ``(input, label)``."""
    item = data[0] if len(data) > 0 else None
    if not isinstance(item, tuple | list) or len(item) != 2 or not is_array(item[0]):
        return
    number = item[1]
    if isinstance(number, Real) and number in _USUAL_RATES and number not in (labels or ()):
        raise TypeError(
            f"each sound is paired with a number such as {number}, which may be its rate or its "
            f"label; pass only the samples, or state their rate in {RATED_SOUNDS}"
        )


def check_no_text_is_dropped(
    data: Indexable, kind: Kind | None, labels: Collection[object] | None = None
) -> None:
    """Warn or raise an error if the items hold a second text, which the encoder would never see.

    ``(title, body)`` has the same form as ``(text, label)``. With the labels at hand, the two can
    be told apart, and the first is refused. Without them, the second texts must look like
    the names of classes.

    Args:
        data: Items that are read with no ``collate_fn``.
        kind: The kind of input that the encoder reads.
        labels: The items' labels, whether they were passed separately or taken from the items.
    """
    reads_texts = kind is not None and not kind.are_files
    # An encoder with no preprocess may read texts too, but its data set may be slow or random.
    may_read_texts = kind is None and isinstance(data, list | tuple)
    if len(data) == 0 or not (reads_texts or may_read_texts):
        return
    items = [data[index] for index in range(min(len(data), _ITEMS_TO_INSPECT))]
    if reads_texts and isinstance(items[0], Mapping):
        _warn_of_unread_columns(items, label_keys(data))
    second_texts = [item[1] for item in items if _starts_with_two_texts(item)]
    if second_texts:
        _check_second_texts(second_texts, labels)


def _starts_with_two_texts(item: object) -> bool:
    if not isinstance(item, tuple | list) or len(item) < 2:
        return False
    return isinstance(item[0], str) and isinstance(item[1], str)


def _check_second_texts(texts: list[str], labels: Collection[object] | None) -> None:
    """Accept the second parts of pairs only if they are labels, or look like class names."""
    if labels is None:
        are_labels = _are_single_words(texts) or _mostly_repeat(texts)
    else:
        # A user may pass other labels on purpose, such as numbers in place of the class names.
        are_other_labels = _are_single_words(texts) and _mostly_repeat(texts)
        are_labels = are_other_labels or set(texts) <= {str(label) for label in labels}
    if not are_labels:
        raise ValueError(
            f"each item holds two texts, but the encoder reads only the first, so "
            f"{texts[0][:60]!r} would be dropped; join the two, as in [first + ' ' + second for "
            "first, second in items], or pass only the first"
        )


def _warn_of_unread_columns(rows: list[Columns], labels: Sequence[str]) -> None:
    """Warn of columns beside the text that hold running text, rather than ids or categories."""
    columns = _string_columns(drop_columns(rows[0], labels))
    text_key = _find_text_key(columns)
    if text_key is None:
        return
    unread = []
    for key in drop_columns(columns, [text_key]):
        texts = [str(row.get(key)) for row in rows]
        if not _are_single_words(texts) and not _mostly_repeat(texts):
            unread.append(key)
    if unread:
        warn(
            f"the encoder reads only the column {text_key!r}, and not {' or '.join(unread)}; "
            "join the texts in one column, or remove the columns that are not needed"
        )


def _are_single_words(texts: list[str]) -> bool:
    """Whether each text is one word. Other scripts do not count, as some use no spaces."""
    return all(text.isascii() and len(text.split()) <= 1 for text in texts)


def _mostly_repeat(texts: list[str]) -> bool:
    """Whether each distinct text occurs twice or more on average, as class names do."""
    return 2 * len(set(texts)) <= len(texts)
