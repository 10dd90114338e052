"""What a model has learned from: the embeddings, the labels and the identity of its examples."""

import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import chain, compress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from typing_extensions import Self

from fewshot._data import Items, flatten_labels
from fewshot._media import IMAGES, Kind, digest_bytes, digest_text, missing_image_error
from fewshot._validation import Label

_LEAST_SPREAD = 1e-6  # A smaller spread is only rounding.


class Source(NamedTuple):
    """What is known of the origin of an example. Two examples with an equal digest are copies.

    Attributes:
        name: The text, or the absolute path that the file had when it was read.
        digest: A hash of the file's content, or of the text without its letter case and spacing.
        pixels: For a picture, a hash of what the encoder saw.
    """

    name: str | None = None
    digest: str | None = None
    pixels: str | None = None

    @property
    def content(self) -> str | None:
        """The hash by which the example is best recognised."""
        return self.digest or self.pixels

    @classmethod
    def of(cls, item: str, kind: Kind | None) -> "Source":
        """Identify a text, or the file at a path."""
        if kind is not None and not kind.are_files:
            return cls(item, digest_text(item))
        if not os.path.isfile(item):
            if kind in (None, IMAGES):
                raise missing_image_error(item)
            raise FileNotFoundError(f"there is no file at {item[:200]}")
        return cls(os.path.abspath(item), digest_bytes(Path(item).read_bytes()))


def with_pixels(source: Source | None, picture: Tensor) -> Source:
    """Return the source of a picture, with the hash of what the encoder saw."""
    pixels = digest_bytes(picture.cpu().float().numpy(force=True).tobytes())
    return (source or Source())._replace(pixels=pixels)


@dataclass(frozen=True, eq=False, kw_only=True)
class Examples:
    """The examples of a model. This record is never changed, only replaced as a whole.

    An example's *position* is its place in ``labels``. It usually has one *row* in ``embeddings``,
    but a subclass may keep no row or many rows of it.

    Attributes:
        embeddings: The ``(R, D)`` rows.
        owners: For each row, the position of its example.
        labels: Each example's label, or its tuple of labels.
        sources: Each example's origin, if anything is known of it.
        classes: The sorted distinct labels.
        widths: The widths of the layers that lie side by side in an embedding.
        input_shape: The shape of one input, if the encoder was given tensors.
        text_columns: The columns that the user named for the texts in the first table.
        label_separator: The mark that the user named for splitting that table's labels.
        feature_columns: The columns of the first data frame, if the examples are measurements.
        are_standardized: Whether each column of that frame counts with the same spread.
        label_columns: The labels in the order of their columns, if they first came as a data frame.
        numbering: The ``(number, name)`` pairs that torchvision data sets gave for the classes.
        phrases: The names of the classes that a text tower has embedded, in plain words.
        phrase_embeddings: One row for each of those, to compare with an embedding's last layer.
    """

    embeddings: Tensor = field(default_factory=lambda: torch.empty(0, 0))
    owners: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.int64))
    labels: list[Any] = field(default_factory=list)
    sources: list[Source | None] = field(default_factory=list)
    classes: list[Label] = field(default_factory=list)
    widths: Sequence[int] = ()
    input_shape: list[int] | None = None
    text_columns: Sequence[str] = ()
    label_separator: str | None = None
    feature_columns: Sequence[str] = ()
    are_standardized: bool = False
    label_columns: Sequence[Label] = ()
    numbering: Sequence[tuple[int, str]] = ()
    phrases: Sequence[str] = ()
    phrase_embeddings: Tensor = field(default_factory=lambda: torch.empty(0, 0))

    @property
    def names(self) -> list[str]:
        """The paths or texts of the examples that have one."""
        return [source.name for source in self.sources if source and source.name is not None]

    @property
    def contents(self) -> list[str | None]:
        """The hash of each example's content, if it is known."""
        return [None if source is None else source.content for source in self.sources]

    def name_at(self, position: int) -> str | None:
        """Return an example's path or text, if that is known."""
        source = self.sources[position]
        return None if source is None else source.name

    def count(self) -> dict[str, Any]:
        """Return the number of examples, and that of each class."""
        counts = Counter(flatten_labels(self.labels))
        return {"n_examples": len(self.labels), "counts": [counts[each] for each in self.classes]}

    def measure_spreads(self) -> Tensor | float:
        """Return what to divide the features by, so that added rows leave them standardised."""
        if not self.are_standardized:
            return 1.0
        spreads = self.embeddings.std(0, correction=0)
        return torch.where(spreads > _LEAST_SPREAD, spreads, 1)

    def embed_nothing(self) -> Tensor:
        """Return the embeddings of a batch without items."""
        return self.embeddings[:0]

    # Changing

    def check_numbering(self, items: Items) -> list[tuple[int, str]]:
        """Refuse class numbers that meant other classes before. Return all the known numbers."""
        name_of = dict(self.numbering)
        number_of = {name: number for number, name in self.numbering}
        for number, name in items.numbering:
            known_name = name_of.setdefault(number, name)
            known_number = number_of.setdefault(name, number)
            if known_name != name or known_number != number:
                raise ValueError(
                    f"this data set's class {number} is {name!r}, but for the model class {number} "
                    f"is {known_name!r} and {name!r} is class {known_number}; give both data sets "
                    "the same class folders, or use fewshot.datasets.ImageFolder, which matches "
                    "classes by name"
                )
        return sorted(name_of.items())

    def check_label_type(self, labels: list[Any]) -> None:
        """Refuse strings for a model whose labels are integers, and the reverse."""
        label = next(iter(flatten_labels(labels)), None)
        if self.classes and label is not None and type(label) is not type(self.classes[0]):
            raise TypeError(
                f"the label {label!r} cannot join classes such as {self.classes[0]!r}, because it "
                "has another type than the model's labels; pass labels of the same type"
            )

    def expecting(self, items: Items) -> Self:
        """Check items before any work is done on them, and note the way in which they were read."""
        examples = replace(self, numbering=self.check_numbering(items))
        if self.labels:  # The first table decides how later ones are read.
            return examples
        return replace(
            examples,
            text_columns=items.text_columns,
            label_separator=items.label_separator,
            feature_columns=items.feature_columns,
            label_columns=items.label_columns,
        )

    def extended(self, batches: Iterable["Examples"]) -> Self:
        """Return these examples followed by those of all the batches."""
        parts: list[Examples] = list(batches)
        if not parts:
            return self
        last = parts[-1]
        if self.labels:
            parts.insert(0, self)
        owners = []
        labels: list[Any] = []
        for part in parts:
            owners.append(part.owners + len(labels))
            labels += part.labels
        return replace(
            self,
            embeddings=torch.cat([part.embeddings for part in parts]).to(last.embeddings.dtype),
            owners=torch.cat(owners),
            labels=labels,
            sources=list(chain.from_iterable(part.sources for part in parts)),
            classes=sorted(set(flatten_labels(labels))),
            widths=last.widths,
            input_shape=self.input_shape or parts[0].input_shape or last.input_shape,
        )

    def without(self, positions: Collection[int]) -> Self:
        """Remove some examples, and any class that is left with no example."""
        stays = torch.ones(len(self.labels), dtype=torch.bool, device=self.owners.device)
        stays[list(positions)] = False
        new_positions = stays.cumsum(0) - 1
        row_stays = stays[self.owners]
        labels = list(compress(self.labels, stays.tolist()))
        return replace(
            self,
            embeddings=self.embeddings[row_stays],
            owners=new_positions[self.owners[row_stays]],
            labels=labels,
            sources=list(compress(self.sources, stays.tolist())),
            classes=sorted(set(flatten_labels(labels))),
        )

    # Finding

    def index_by(self, attribute: str) -> dict[str, list[int]]:
        """Map each value of one of the fields of :class:`Source` to the positions that have it."""
        positions: dict[str, list[int]] = {}
        for position, source in enumerate(self.sources):
            value = None if source is None else getattr(source, attribute)
            if value is not None:
                positions.setdefault(value, []).append(position)
        return positions

    # Storing

    def without_names(self) -> Self:
        """Return the record without any text or path."""
        return replace(self, sources=[each and each._replace(name=None) for each in self.sources])

    def split_fields(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Return the tensors, and the other values, which JSON can hold."""
        everything = {each.name: getattr(self, each.name) for each in fields(self)}
        tensors = {name: value for name, value in everything.items() if isinstance(value, Tensor)}
        return tensors, {name: everything[name] for name in everything if name not in tensors}

    @classmethod
    def from_fields(cls, tensors: Mapping[str, Tensor], values: Mapping[str, Any]) -> Self:
        """Rebuild the record from the results of :meth:`split_fields`."""
        arguments: dict[str, Any] = {**tensors, **values}
        arguments["sources"] = [Source(*each) if each else None for each in values["sources"]]
        arguments["labels"] = [
            tuple(label) if isinstance(label, list) else label for label in values["labels"]
        ]
        return cls(**arguments)

    def converted(self, convert: Callable[[Tensor], Tensor]) -> Self:
        """Return the record with each tensor moved or cast."""
        tensors, _ = self.split_fields()
        changes: dict[str, Any] = {name: convert(tensor) for name, tensor in tensors.items()}
        return replace(self, **changes)
