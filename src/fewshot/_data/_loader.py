"""Making batches for an encoder, and matching the results with their labels.

A batch is the encoder's one argument. Without a ``collate_fn``, each item's input is prepared by
the rules in ``_parts.py``, and the results are stacked. A ``collate_fn``, like a ``DataLoader``,
makes the batch by itself, and then only the labels have to be taken out of the batch.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from numbers import Number
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from fewshot._core import Device, encode, make_rng, move_to_device, progress_bar
from fewshot._data._containers import with_plain_rows
from fewshot._data._data_sets import (
    FileDataset,
    Indexable,
    check_preparation,
    is_built_in,
    preprocess_of,
    unwrap_datasets,
)
from fewshot._data._label_sets import plain_labels
from fewshot._data._open import Items, may_shuffle, open_items
from fewshot._data._parts import (
    check_no_rate_is_dropped,
    check_no_text_is_dropped,
    check_parts,
    drop_columns,
    input_of,
    is_array,
    label_keys,
    prepare,
    rebuild_mapping,
)
from fewshot._media import (
    SOUNDS,
    Preparation,
    TextNotes,
    UnreadableFile,
    are_paths,
    combine_unreadable,
    kind_of,
    read_ahead,
)
from fewshot._validation import check_integers

if TYPE_CHECKING:
    from tqdm import tqdm

_FILES_CHECKED_AT_ONCE = 64

CollateFn = Callable[[list[Any]], Any]
_Result = TypeVar("_Result")


@dataclass
class Batch:
    """Some consecutive items.

    Attributes:
        inputs: The encoder's argument, or ``None`` if no item was readable.
        size: The number of items in ``inputs``. It is ``None`` if a ``DataLoader`` does not say.
        labels: The labels that a ``DataLoader`` gave, if any.
        unreadable: The errors of the files that were left out, by their position among all items.
        positions: The positions of the items in ``inputs``. A ``DataLoader``'s items have none.
    """

    inputs: object
    size: int | None
    labels: object = None
    unreadable: dict[int, UnreadableFile] = field(default_factory=dict)
    positions: Sequence[int] = ()

    def insert_errors(self, results: Iterable[_Result]) -> Iterable[_Result | UnreadableFile]:
        """Given a result for each item in ``inputs``, put the errors in their places among them."""
        if not self.unreadable:
            return results
        by_position: dict[int, _Result | UnreadableFile] = dict(self.unreadable)
        by_position.update(zip(self.positions, results, strict=True))
        return [by_position[position] for position in sorted(by_position)]


class Loader:
    """Makes batches for an encoder from any source that :func:`open_items` accepts.

    Attributes:
        items: The opened source.
    """

    def __init__(
        self,
        source: object,
        encoder: nn.Module | None,
        batch_size: int = 64,
        collate_fn: CollateFn | None = None,
        progress: bool | str = False,
    ) -> None:
        check_integers(1, batch_size=batch_size)
        self._encoder = encoder
        self._preprocess = preprocess_of(encoder)
        self.items = open_items(source, kind_of(self._preprocess))
        if isinstance(self.items.data, DataLoader) and collate_fn is not None:
            raise TypeError(
                "a DataLoader makes its own batches, so collate_fn would not be used; "
                "give the collate_fn to the DataLoader"
            )
        self._batch_size = batch_size
        self._collate_fn = collate_fn
        self._progress = progress
        self._positions: Sequence[int] = range(self.items.count or 0)

    @property
    def names(self) -> list[str] | None:
        """The path or text of each item, unless a ``collate_fn`` may make something else of it."""
        return self.items.names if self._collate_fn is None else None

    def names_in(self, batch: Batch, n_results: int) -> list[str | None]:
        """Return a name for each result of a batch. The names are ``None`` if items have none."""
        names = self.names
        if names is None:
            return [None] * n_results
        return [names[position] for position in batch.positions]

    @property
    def expected_count(self) -> int | None:
        """The number of items. For a ``DataLoader`` it is what the sampler says, if anything."""
        if isinstance(self.items.data, DataLoader):
            return self.items.expected_count
        return len(self._positions)

    def sample(self, n_items: int) -> None:
        """Load only a fixed random sample of the items. A ``DataLoader`` is left as it is."""
        if self.items.count is not None:
            self._positions = make_rng(0).permutation(self.items.count)[:n_items].tolist()

    def check_order(self) -> None:
        """Refuse items whose results could not be matched to them by their position."""
        data = self.items.data
        if isinstance(data, DataLoader) and (may_shuffle(data) or data.drop_last):
            raise ValueError(
                "the DataLoader shuffles or drops items, so the results would not line up with its "
                "data set; use shuffle=False and drop_last=False"
            )

    def batches(self, device: Device, *, skip_unreadable: bool = False) -> Iterator[Batch]:
        """Yield the batches on ``device``.

        After an unreadable file, the remaining files are read but not yielded, so that one error
        can name all the broken files. With ``skip_unreadable``, a broken file is only left out of
        its batch.
        """
        if isinstance(self.items.data, DataLoader):
            batches = self._read_data_loader(self.items.data)
        else:
            batches = self._read_container()
        errors: list[UnreadableFile] = []
        for batch in batches:
            if not skip_unreadable:
                errors += batch.unreadable.values()
            if not errors:
                batch.inputs = move_to_device(batch.inputs, device)
                yield batch
        if errors:
            raise combine_unreadable(errors)

    def embeddings(self, device: Device) -> Iterator[Tensor]:
        """Yield each batch's ``(B, D)`` embeddings, in whatever mode the encoder is in."""
        for batch in self.batches(device):
            yield encode(self._encoder, batch.inputs, batch.size)

    def gather(self, parts: Iterable[Tensor]) -> Tensor | None:
        """Join one result per batch into one tensor. Return ``None`` if there was no batch."""
        parts = _check_equal_widths(parts)
        if self.items.count is None:
            parts = list(parts)
            return torch.cat(parts) if parts else None
        # The number of rows is known, so the results never have to be held twice.
        result = None
        start = 0
        for part in parts:
            if result is None:
                result = part.new_empty(len(self._positions), *part.shape[1:])
            result[start : start + len(part)] = part
            start += len(part)
        return result

    def _read_container(self) -> Iterator[Batch]:
        starts = range(0, len(self._positions), self._batch_size)
        groups = [self._positions[start : start + self._batch_size] for start in starts]
        data = self.items.data
        in_order = isinstance(self._positions, range)
        text_notes = TextNotes(self._preprocess)
        batches: Iterator[Batch]
        if isinstance(data, Tensor) and in_order and self._collate_fn is None:
            batches = (Batch(data[group[0] : group[-1] + 1], len(group)) for group in groups)
        else:
            batches = self._collate(groups, text_notes)
        with self._progress_bar(len(self._positions)) as bar:
            for group, batch in zip(groups, batches, strict=True):
                batch.positions = group
                if batch.unreadable:
                    batch.positions = [each for each in group if each not in batch.unreadable]
                yield batch
                bar.update(len(group))
        text_notes.warn()

    def _collate(self, groups: Sequence[Sequence[int]], text_notes: TextNotes) -> Iterator[Batch]:
        """Read and stack the items at each group of positions."""
        if self._collate_fn is None:
            check_no_text_is_dropped(self.items.data, self.items.kind, self.items.labels)
            if self.items.kind is SOUNDS:
                check_no_rate_is_dropped(self.items.data, self.items.labels)
        collator = Collator(self.items.data, self._preprocess, self._collate_fn)
        for positions, results in zip(groups, collator.fetch_each(groups), strict=True):
            readable = []
            unreadable = {}
            for position, result in zip(positions, results, strict=True):
                if isinstance(result, UnreadableFile):
                    unreadable[position] = result
                else:
                    readable.append(result)
            text_notes.count(readable)
            inputs = collator.stack(readable) if readable else None
            yield Batch(inputs, len(readable), unreadable=unreadable)

    def _read_data_loader(self, data_loader: DataLoader[object]) -> Iterator[Batch]:
        if data_loader.collate_fn is default_collate:
            check_preparation(data_loader.dataset, self._preprocess)
            if isinstance(data_loader.dataset, list | tuple):
                check_no_text_is_dropped(data_loader.dataset, self.items.kind, self.items.labels)
            if self.items.kind is SOUNDS and not isinstance(data_loader.dataset, IterableDataset):
                check_no_rate_is_dropped(cast(Any, data_loader.dataset), self.items.labels)
        keys = label_keys(data_loader.dataset)
        reads_files = self.items.kind is not None and self.items.kind.are_files
        n_batches = None
        with suppress(TypeError):  # A DataLoader over a stream has no length.
            n_batches = len(data_loader)
        with self._progress_bar(n_batches) as bar:
            for collated in data_loader:
                inputs, labels = split_batch(collated, keys, data_loader.collate_fn)
                if reads_files and are_paths(inputs):
                    collator = Collator(inputs, self._preprocess)
                    inputs = collator(range(len(inputs)))
                size = None if labels is None else len(labels)
                yield Batch(inputs, size, labels)
                bar.update()

    def _progress_bar(self, total: int | None) -> "tqdm[NoReturn]":
        title = self._progress if isinstance(self._progress, str) else "embedding"
        return progress_bar(title, total, bool(self._progress))


def _check_equal_widths(parts: Iterable[Tensor]) -> Iterator[Tensor]:
    """Yield the results of the batches, if each item's result has the same shape in all of them."""
    first_shape = None
    for number, part in enumerate(parts):
        shape = tuple(part.shape[1:])
        first_shape = first_shape or shape
        if shape != first_shape:
            raise ValueError(
                f"the width of the embeddings changed from {first_shape} in the first batch to "
                f"{shape} in batch {number + 1}, because the encoder's output depends on the size "
                "of its input; bring all inputs to one size, or pool over the positions, as "
                'Conv4Encoder(pool="mean") does'
            )
        yield part


class LabelReader:
    """Hands out the labels of one batch after another.

    The labels cannot be attached when a batch is made, because the size of a ``DataLoader``'s
    batch may be known only after the encoder has run.

    Attributes:
        n_read: The number of labels that have been handed out.
    """

    def __init__(self, items: Items) -> None:
        self._items = items
        self.n_read = 0

    def read(self, batch: Batch, size: int) -> list[Any]:
        """Return the labels of the next batch, which has ``size`` items."""
        start = self.n_read
        self.n_read += size
        if self._items.labels is not None:
            if self.n_read > len(self._items.labels):
                self._items.check_label_count(self.n_read)
            return self._items.labels[start : self.n_read]
        if batch.labels is None:
            raise TypeError(
                "the DataLoader's batches hold no labels; make each batch a pair of inputs and "
                "labels or a dict with a 'label' key, or pass labels"
            )
        names = self._items.batch_label_names
        return [names.get(label, label) for label in plain_labels(batch.labels)]

    def finish(self) -> None:
        """Raise an error if labels are left over after the last batch."""
        self._items.check_label_count(self.n_read)


def check_readable(paths: Sequence[str], preprocess: Preparation) -> None:
    """Read every file, so that the user hears of all broken files at once and before long work."""
    collator = Collator(paths, preprocess)
    errors = []
    for start in range(0, len(paths), _FILES_CHECKED_AT_ONCE):
        stop = min(start + _FILES_CHECKED_AT_ONCE, len(paths))
        results = collator.fetch(range(start, stop))
        errors += [result for result in results if isinstance(result, UnreadableFile)]
    if errors:
        raise combine_unreadable(errors)


class Collator:
    """Fetches, prepares and stacks the items of one data set. Files are read in parallel."""

    def __init__(
        self, data: Indexable, preprocess: Preparation | None, collate_fn: CollateFn | None = None
    ) -> None:
        self._preprocess = preprocess
        self._collate_fn = collate_fn
        self._label_keys = label_keys(data)
        if collate_fn is None:
            check_preparation(data, preprocess)
            self._data = with_plain_rows(data, keep_images_raw=preprocess is not None)
            self._parallel = all(
                _only_reads_files(part, preprocess) for part in unwrap_datasets(data)
            )
        else:
            self._data = data
            self._parallel = False

    def __call__(self, indices: Sequence[int]) -> Any:
        """Return the batch of these items. All of them must be readable."""
        items = self.fetch(indices)
        for item in items:
            if isinstance(item, UnreadableFile):
                raise item
        return self.stack(items)

    def fetch(self, indices: Sequence[int]) -> list[Any]:
        """Return each item, ready to be stacked, or the ``UnreadableFile`` that it raised."""
        (items,) = self.fetch_each([indices])
        return items

    def fetch_each(self, batches: Iterable[Sequence[int]]) -> Iterator[list[Any]]:
        """Like :meth:`fetch`, for batch after batch. With a spare core, files are read ahead."""
        if not self._parallel:
            return ([self._fetch_one(index) for index in indices] for indices in batches)
        n_threads = torch.get_num_threads()
        n_cores = os.cpu_count() or 1
        encoder_uses_all_cores = n_threads >= n_cores and not torch.cuda.is_initialized()
        return read_ahead(
            self._fetch_one, batches, n_threads, cores_are_busy=encoder_uses_all_cores
        )

    def stack(self, items: list[Any]) -> Any:
        """Make one batch of what :meth:`fetch` gave."""
        if self._collate_fn is None:
            return _stack(items)
        batch = self._collate_fn(items)
        inputs, labels = split_batch(batch, self._label_keys, self._collate_fn)
        if labels is not None:
            _check_labels_are_not_lengths(labels, items, self._label_keys)
        return inputs

    def _fetch_one(self, index: int) -> object:
        try:
            item = self._data[index]
            if self._collate_fn is not None:
                return item
            value = input_of(item, lists_are_pairs=isinstance(self._data, Dataset))
            # In a pair such as (dict, label), every column of the dict belongs to the input.
            keys_to_drop = self._label_keys if value is item else ()
            prepared = prepare(value, self._preprocess, keys_to_drop)
        except UnreadableFile as error:
            return error.with_traceback(None)  # a traceback would keep the image in memory
        is_empty_cell = prepared is None or isinstance(prepared, float)  # pandas writes NaN
        if is_empty_cell and kind_of(self._preprocess) is not None:
            raise ValueError(f"item {index} is missing ({prepared}); fill it in or leave it out")
        return prepared


def _only_reads_files(data: object, preprocess: Preparation | None) -> bool:
    """Whether fetching runs none of the user's code, which may be random or not thread-safe."""
    if isinstance(data, FileDataset):
        return is_built_in(data) and _is_registered_file_reader(data.preprocess)
    return are_paths(data) and _is_registered_file_reader(preprocess)


def _is_registered_file_reader(preprocess: object) -> bool:
    """Whether ``preprocess`` reads files, and has its kind's own class rather than a subclass."""
    kind = kind_of(preprocess)
    return kind is not None and kind.are_files and type(preprocess) is kind.preparation


def _stack(values: list[Any]) -> object:
    """Stack prepared inputs. Dicts are stacked column by column, and texts stay a list."""
    first = values[0]
    if isinstance(first, Mapping):
        columns = {key: _stack([value[key] for value in values]) for key in first}
        return rebuild_mapping(first, columns)
    if not isinstance(first, Tensor | np.ndarray | np.generic | Number | tuple | list):
        return values
    try:
        return default_collate(values)
    except RuntimeError as error:
        if "size" not in str(error):
            raise
        raise ValueError(
            f"the items differ in size ({error}); pass a collate_fn that pads them, "
            "or bring them to one size"
        ) from None


# Batches that a collate_fn made


def split_batch(batch: Any, labels: Sequence[str], collate_fn: object) -> tuple[Any, Any]:
    """Return the input and the labels of a batch. The labels are ``None`` if it holds none.

    Args:
        batch: The encoder's input, a pair of that and the labels, or a dict that holds both.
        labels: The keys under which a dict may hold the labels.
        collate_fn: The function that made the batch.
    """
    if isinstance(batch, Mapping):
        found = [key for key in labels if key in batch]
        if not found:
            return batch, None
        return rebuild_mapping(batch, drop_columns(batch, found)), batch[found[0]]
    made_by_default_collate = collate_fn is default_collate
    if not _has_parts(batch, made_by_default_collate):
        return batch, None
    if not made_by_default_collate and (len(batch) > 2 or _count_axes(batch[-1]) > 1):
        raise ValueError(
            "collate_fn must return the encoder's input, or a pair of that input and one label "
            "per item; put several tensors, such as inputs and a mask, in one dict"
        )
    check_parts(batch, batched=True)
    if len(batch) == 1:
        return batch[0], None
    return batch[0], batch[1]


def _count_axes(value: object) -> int:
    """Return the number of axes of an array. Anything else, such as a list, counts as one."""
    return getattr(value, "ndim", 1)


def _has_parts(batch: object, made_by_default_collate: bool) -> bool:
    """Whether a batch is ``(inputs, labels)``, rather than a list with one entry per item."""
    if not isinstance(batch, tuple | list):
        return False
    if isinstance(batch, PackedSequence):  # a named tuple, but a single input
        return False
    if all(isinstance(entry, str) for entry in batch):
        return False
    if isinstance(batch, tuple) or made_by_default_collate:  # which turns tuples into lists
        return True
    if len(batch) != 2:
        return False
    # The two entries of this list are two items if they look alike, and otherwise a pair.
    first, second = batch
    return type(first) is not type(second) or _count_axes(first) != _count_axes(second)


def _check_labels_are_not_lengths(labels: Any, items: list[Any], keys: Sequence[str]) -> None:
    """Refuse a ``collate_fn`` that returns ``(padded inputs, lengths)``."""
    returned = labels.tolist() if is_array(labels) else list(labels)
    lengths = [_input_length(item) for item in items]
    if returned != lengths:
        return
    true_labels = [_item_label(item, keys) for item in items]
    if returned != true_labels:  # the labels may happen to equal the lengths
        raise ValueError(
            "collate_fn returned the items' lengths where their labels belong, so the encoder "
            "would never see them; return the padded inputs and their lengths in one dict"
        )


def _input_length(item: object) -> int | None:
    """Return the length of an item's input, or of a dict's first sequence."""
    candidates = [item]
    if isinstance(item, tuple):
        candidates = list(item[:1])
    elif isinstance(item, Mapping):
        candidates = list(item.values())
    for value in candidates:
        if is_array(value) or isinstance(value, list):
            return len(value)
    return None


def _item_label(item: object, keys: Sequence[str]) -> object:
    """Return an item's label as a plain value, or ``None`` if it has no label."""
    label = None
    if isinstance(item, tuple) and len(item) > 1:
        label = item[1]
    elif isinstance(item, Mapping):
        label = next((item[key] for key in keys if key in item), None)
    return label.tolist() if isinstance(label, Tensor | np.ndarray) else label
