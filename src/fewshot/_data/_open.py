"""Opening any source of items into one record, which everything else uses.

A source is a folder, a table, a data set, a ``DataLoader``, a list or an array. The readers of
folders and tables are imported only when one of those is opened.
"""

import os
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, SequentialSampler

from fewshot._data._containers import as_items, first_input, names_of_items, select_items
from fewshot._data._label_sets import plain_labels, read_label_sets, spell_like
from fewshot._data._labels import class_names, named_labels_of, numbering_of
from fewshot._media import (
    IMAGES,
    KINDS,
    OTHER_FORMATS,
    SOUNDS,
    TEXTS,
    Kind,
    as_picture,
    is_frame,
    read_measurements,
    states_rate,
)
from fewshot._validation import Label, PathLike

_STRINGS_TO_INSPECT = 15  # One is too few, because a text may also end in ".png".


@dataclass(frozen=True, eq=False)
class Items:
    """The items of a source in order, with their labels and where each came from.

    Attributes:
        data: A ``DataLoader``, or else a container with a length and an index.
        kind: The kind of input that the encoder reads, or ``None`` if it reads only tensors.
        labels: One label, or one sorted tuple of labels, per item. It is ``None`` if no labels were
            asked for, or if they arrive with the batches of a ``DataLoader``.
        places: The file or line of each item, if the items come from a folder or a table.
        batch_label_names: The class names for the numbers in a ``DataLoader``'s batches.
        numbering: The ``(number, name)`` pairs of a torchvision data set's classes.
        text_columns: The columns that the user named for the texts, if the source is a table.
        label_separator: The mark that the user named for splitting that table's labels.
        feature_columns: The columns that were read, if the source is a data frame of measurements.
        label_columns: The labels in the order of their columns, if they came as a data frame.
    """

    data: Any
    kind: Kind | None
    labels: list[Any] | None = None
    places: list[str] | None = None
    batch_label_names: dict[Label, str] = field(default_factory=dict)
    numbering: Sequence[tuple[int, str]] = ()
    text_columns: Sequence[str] = ()
    label_separator: str | None = None
    feature_columns: Sequence[str] = ()
    label_columns: Sequence[Label] = ()

    def __post_init__(self) -> None:
        if self.count is not None:
            self.check_label_count(self.count)

    @property
    def count(self) -> int | None:
        """The number of items, or ``None`` for a ``DataLoader``."""
        return None if isinstance(self.data, DataLoader) else len(self.data)

    @property
    def expected_count(self) -> int | None:
        """The number of items. For a ``DataLoader`` it is what the sampler says, if anything."""
        if not isinstance(self.data, DataLoader):
            return self.count
        if type(self.data.batch_sampler) is BatchSampler and isinstance(self.data.sampler, Sized):
            return len(self.data.sampler)
        return None

    @cached_property
    def names(self) -> list[str] | None:
        """The path or text of each item, or ``None`` if the items are something else."""
        return names_of_items(self.data, self.kind)

    def with_labels_like(self, classes: Sequence[Label]) -> "Items":
        """Read the labels of a folder or table as the ``classes`` that they stand for."""
        if not self.places or not self.labels:
            return self
        return replace(self, labels=spell_like(self.labels, classes))

    def select(self, positions: list[int]) -> "Items":
        """Return the items at these positions. The source must not be a ``DataLoader``."""
        return replace(
            self,
            data=select_items(self.data, positions),
            labels=None if self.labels is None else [self.labels[i] for i in positions],
            places=None if self.places is None else [self.places[i] for i in positions],
        )

    def check_label_count(self, n_inputs: int) -> None:
        """Raise an error unless there is one label for each of ``n_inputs`` inputs."""
        if self.labels is not None and len(self.labels) != n_inputs:
            raise ValueError(
                f"there are {n_inputs} inputs but {len(self.labels)} labels; pass one label per "
                "input, and give the inputs a batch axis even if there is only one"
            )


def open_items(
    source: object,
    kind: Kind | None,
    *,
    detect: bool = False,
    text_columns: Sequence[str] = (),
    feature_columns: Sequence[str] = (),
) -> Items:
    """Open any source, without labels. A source that is already open is returned as it is.

    Args:
        source: What the user passed.
        kind: The kind of input that the encoder reads.
        detect: Whether to find the kind from the source instead, because there is no encoder yet.
        text_columns: The columns to read if the source is a table that has them.
        feature_columns: The columns to read if the source is a data frame.
    """
    if isinstance(source, Items):
        return source
    if is_frame(source) and kind is None:
        from fewshot._data._measurements import find_measurements

        names = feature_columns or find_measurements(source, must_choose=detect)
        if names:
            rows = torch.from_numpy(read_measurements(source, names))
            return Items(rows, None, feature_columns=names)
    if isinstance(source, str | os.PathLike):
        from fewshot import _sources

        if detect:
            kind = _sources.kind_in_pool(source)
        if _sources.holds_items(source):
            path = _sources.with_default_text_columns(source, text_columns)
            return Items(_sources.items_in(path, require_kind(kind)), kind)
        if kind is not SOUNDS:
            _sources.refuse_other_file(source)
    elif detect:
        kind = detect_kind(source)
    if kind is IMAGES and isinstance(source, np.ndarray | list) and len(source) > 0:
        source = _convert_camera_frames(source)
    items = Items(source if isinstance(source, DataLoader) else as_items(source), kind)
    return _join_columns(items, text_columns)


def _join_columns(items: Items, text_columns: Sequence[str]) -> Items:
    """Read the rows of a data frame, or any other dicts, as those of the model's first table."""
    if not text_columns or not items.count or not isinstance(items.data[0], Mapping):
        return items
    if not items.data[0].keys() >= set(text_columns):
        return items
    texts = []
    for position in range(items.count):
        row = items.data[position]
        cells = [row.get(column) for column in text_columns]
        # A missing cell is None or NaN, and only NaN differs from itself.
        parts = [str(cell).strip() for cell in cells if cell is not None and cell == cell]
        texts.append(" ".join(filter(None, parts)))
    return replace(items, data=texts)


def _convert_camera_frames(source: Any) -> object:
    is_one_frame = as_picture(source) is not source
    if is_one_frame:
        raise TypeError("expected a batch, got one picture; put a single item in a list")
    first = source[0]
    return source if as_picture(first) is first else [as_picture(item) for item in source]


def open_examples(
    source: Any,
    labels: object,
    kind: Kind | None,
    *,
    detect: bool = False,
    text_columns: Sequence[str] = (),
    feature_columns: Sequence[str] = (),
    classes: Sequence[Label] = (),
    multi_label: bool = False,
    label_separator: str | None = None,
    to_learn: bool = False,
) -> Items:
    """Open any source as :func:`open_items` does, together with its labels.

    Args:
        source: What the user passed.
        labels: The labels of the items. By default they are taken from the source.
        kind: As for :func:`open_items`.
        detect: As for :func:`open_items`.
        text_columns: As for :func:`open_items`.
        feature_columns: As for :func:`open_items`.
        classes: The model's labels, for which columns of 0 and 1 without names may stand.
        multi_label: Whether each item has any number of labels.
        label_separator: The mark between such labels, for a table that names none itself.
        to_learn: Whether a folder of splits stands for its training split. If not, it is refused.
    """
    if isinstance(source, Items):
        return source
    if isinstance(source, str | os.PathLike):
        from fewshot import _sources

        path = _sources.training_split_of(source) if to_learn else source
        path = _sources.with_default_text_columns(path, text_columns)
        kind = None if detect else require_kind(kind)
        return _open_labelled_path(path, labels, kind, multi_label, label_separator)

    if is_frame(source):
        items, labels = _open_frame(source, labels, kind, detect, feature_columns)
    else:
        items = open_items(source, kind, detect=detect)
    if multi_label and is_frame(labels):
        items = replace(items, label_columns=plain_labels(list(cast(Any, labels).columns)))
    if isinstance(items.data, DataLoader):
        return _label_data_loader(items, labels, multi_label)
    if labels is None:
        if isinstance(items.data, Tensor):
            raise TypeError("labels is missing; pass the labels of each row of the inputs")
        labels = named_labels_of(items.data)
        items = replace(items, numbering=numbering_of(items.data))
    labels = read_label_sets(labels, classes) if multi_label else plain_labels(labels)
    return replace(_join_columns(items, text_columns), labels=labels)


def _open_frame(
    frame: Any, labels: Any, kind: Kind | None, detect: bool, feature_columns: Sequence[str]
) -> tuple[Items, object]:
    """Open a data frame without learning from its labels, and return those labels too."""
    from fewshot._data import _measurements

    frame = _measurements.drop_label_columns(frame, labels)
    items = open_items(frame, kind, detect=detect, feature_columns=feature_columns)
    label_column = _measurements.find_label_column(frame)
    if labels is None and items.feature_columns and label_column is not None:
        return items, frame[label_column]
    if detect and labels is not None:
        _measurements.refuse_copy_of_labels(frame, items.feature_columns, labels)
    return items, labels


def require_kind(kind: Kind | None) -> Kind:
    """Refuse to read files for an encoder that takes only tensors."""
    if kind is None:
        raise TypeError(
            "the encoder takes only tensors, so it cannot read images or texts from a folder or a "
            "table; pass tensors in Python, or fit with an encoder that has preprocessing, such as "
            "encoder.preprocess = datasets.Preprocess(size=...)"
        )
    return kind


def _open_labelled_path(
    path: PathLike, labels: object, kind: Kind | None, multi_label: bool, separator: str | None
) -> Items:
    """Open a table, or a folder in which each subfolder stands for one label."""
    from fewshot import _sources

    table = _sources.find_table(path, labelled=True)
    if table is not None and multi_label:
        table = _sources.with_several_labels(table, separator)
    is_folder = Path(path).expanduser().is_dir()
    source = path if table is None or (is_folder and not multi_label) else table
    kind, rows = _sources.list_examples(source, kind, own_labels=labels is not None)
    if labels is None and multi_label:
        labels = [[row.label] if table is None else row.labels for row in rows]
    elif labels is None:
        labels = [row.label for row in rows]
    return Items(
        [row.item for row in rows],
        kind,
        labels=read_label_sets(labels) if multi_label else plain_labels(labels),
        places=[row.place for row in rows],
        text_columns=_sources.named_text_columns(source),
        label_separator=table.label_separator if table is not None and multi_label else None,
    )


def _label_data_loader(items: Items, labels: object, multi_label: bool) -> Items:
    """Prepare the labels of a ``DataLoader``, whose items are not read until its batches are."""
    if multi_label:
        raise TypeError(
            "a DataLoader does not work with several labels per item; pass its data set instead"
        )
    if labels is None:
        dataset = items.data.dataset
        return replace(
            items, batch_label_names=class_names(dataset), numbering=numbering_of(dataset)
        )
    if may_shuffle(items.data):
        raise ValueError(
            "the DataLoader shuffles its items, so the labels would not line up with them; "
            "put the labels in its batches, or use shuffle=False"
        )
    return replace(items, labels=plain_labels(labels))


def may_shuffle(loader: DataLoader[object]) -> bool:
    """Return whether a ``DataLoader``'s sampler can change the order of the items."""
    if isinstance(loader.dataset, IterableDataset):
        return False
    sampler = loader.batch_sampler or loader.sampler
    if type(sampler) is BatchSampler:
        return not isinstance(sampler.sampler, SequentialSampler | range | list)
    return not isinstance(sampler, SequentialSampler | range | list)


def detect_kind(source: object) -> Kind | None:
    """Return the kind of input in a container, or ``None`` if it holds embeddings."""
    if isinstance(source, DataLoader) and not isinstance(source.dataset, Sized):
        return IMAGES  # Looking at a stream would use up its first item.
    data = as_items(source.dataset if isinstance(source, DataLoader) else source)
    if len(data) == 0:
        raise ValueError("there are no examples to fit; pass at least one")
    is_array_or_list = hasattr(source, "ndim") or isinstance(source, list)
    if is_array_or_list and _is_vector(data[0]):
        return None
    if not isinstance(first_input(data), str | os.PathLike):
        return _kind_of_item(first_input(data))
    positions = range(min(len(data), _STRINGS_TO_INSPECT))
    kinds = [_kind_of_item(first_input(select_items(data, [i]))) for i in positions]
    if kinds.count(TEXTS) > len(kinds) / 2:
        return TEXTS
    return next(kind for kind in kinds if kind is not TEXTS)


def _is_vector(item: object) -> bool:
    if isinstance(item, list):
        return all(isinstance(value, Real) for value in item)
    return isinstance(item, Tensor | np.ndarray) and item.ndim == 1


def _kind_of_item(item: object) -> Kind:
    """Return the kind of one path, text or decoded item. Anything else counts as an image."""
    if states_rate(item):
        return SOUNDS
    if not isinstance(item, str | os.PathLike):
        return next((kind for kind in KINDS.values() if isinstance(item, kind.in_memory)), IMAGES)
    suffix = Path(item).suffix.lower()
    for kind in KINDS.values():
        if kind.are_files and suffix in kind.suffixes:
            return kind
    names_a_file = not isinstance(item, str) or os.path.isfile(item) or suffix in OTHER_FORMATS
    return IMAGES if names_a_file else TEXTS
