"""Recognising examples that a model already has, or that are given twice."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, NoReturn

from torch import Tensor

from fewshot._core import are_same_embedding
from fewshot._data import Items, flatten_labels
from fewshot._fitted._examples import Examples, Source
from fewshot._fitted._state import E
from fewshot._validation import Label, warn

_CASES_SHOWN = 10
_SAMPLED_ROWS = 16
_ADVICE = "test on inputs that were not fitted"
_WHOLE_DECIMAL = re.compile(r"-?\d+\.0+")


class CopyFinder:
    """Sorts out the copies among the items that are added to some examples.

    Files and texts are compared before they are read. Pictures are compared again as the encoder
    sees them, because one picture may be saved in two ways.
    """

    def __init__(self, known: Examples, relabel: bool) -> None:
        self._relabelled: set[int] = set()  # A new example takes the place of each of these.
        self._new_names: dict[int, str | None] = {}
        self._known = known
        self._relabel = relabel
        self._by_digest = known.index_by("digest")
        self._by_pixels = known.index_by("pixels")
        self._replaced_pictures: list[int] = []  # These are found only while the items are read.
        self._seen_pictures: dict[str, tuple[str, Any]] = {}  # The name and label of each.
        self._n_repeats = 0
        self._conflicts: list[str] = []
        self._merged: list[str] = []
        self._look_alikes: list[str] = []

    def drop_copies(self, items: Items) -> tuple[Items, list[Source] | None]:
        """Return the files or texts that are new, with their sources. Other items all stay."""
        check_spellings(items, self._known.classes)
        sources = None
        if items.names and items.labels:
            items, sources = self._drop_copied_names(items, items.names, items.labels)
        elif self._relabel and not self._by_pixels:
            raise TypeError(
                "only pictures, files and texts can be relabelled, because only they are "
                "recognised by their content; pass the examples in one of those forms"
            )
        for pixels, (position, *_) in self._by_pixels.items():
            if position not in self._relabelled:
                name = self._known.name_at(position) or f"example {position}"
                self._seen_pictures[pixels] = (name, self._known.labels[position])
        return items, sources

    def _drop_copied_names(
        self, items: Items, names: list[str], labels: list[Any]
    ) -> tuple[Items, list[Source]]:
        if self._known.labels and not any(self._known.sources):
            warn(
                "the model was not fitted on files or texts, so it cannot recognise its examples "
                "and repeats go unnoticed"
            )
        sources = [Source.of(name, items.kind) for name in names]
        copies: dict[str | None, list[int]] = {}
        for position, source in enumerate(sources):
            if not names[position].strip():
                raise ValueError(f"{_locate(items, position)} is empty; fill it in or leave it out")
            if not str(labels[position]).strip():
                place = _locate(items, position)
                raise ValueError(f"{place} has no label; fill it in or leave it out")
            copies.setdefault(source.digest, []).append(position)

        new_labels = {}
        corrections = []
        for digest, positions in copies.items():
            known = self._by_digest.get(digest or "", [])
            known_label = self._known.labels[known[0]] if known else None
            label = self._settle_label(items, positions)
            if label is None:
                continue
            if label == known_label:
                self._n_repeats += 1
                self._note_name(known[0], sources[positions[0]], items)
            elif known and not self._relabel:
                corrections.append(
                    f"{_locate(items, positions[0])} ({_show(label)}, not {_show(known_label)})"
                )
            else:
                self._relabelled.update(known)
                new_labels[positions[0]] = label
        if corrections:
            _refuse_corrections(corrections)
        new_items = replace(items.select(list(new_labels)), labels=list(new_labels.values()))
        return new_items, [sources[position] for position in new_labels]

    def _note_name(self, position: int, source: Source, items: Items) -> None:
        """Give an example the name of its copy, if it has none or its file is gone."""
        old_name = self._known.name_at(position)
        are_files = items.kind is None or items.kind.are_files
        if old_name is None or (are_files and not os.path.isfile(old_name)):
            self._new_names[position] = source.name

    def _settle_label(self, items: Items, positions: list[int]) -> Any:
        """Return the label of an item that may be given several times, or ``None``."""
        assert items.labels is not None
        places: dict[Any, int] = {}  # The first position at which each label is given.
        for position in positions:
            places.setdefault(items.labels[position], position)
        self._n_repeats += len(positions) - len(places)
        label = next(iter(places))
        if len(places) == 1:
            return label
        if isinstance(label, tuple):
            # A picture may lie in the folder of each of its labels, or have a row for each.
            label = tuple(sorted(set(chain.from_iterable(places))))
            self._merged.append(f"{_locate(items, positions[0])} has {list(label)}")
            return label
        cases = [f"{_locate(items, position)} ({each!r})" for each, position in places.items()]
        self._conflicts.append(" is ".join(cases))
        return None

    def update(self, known: E) -> E:
        """Drop the relabelled examples, and note the new paths of files that were moved."""
        sources = [
            source._replace(name=self._new_names.get(position, source.name)) if source else None
            for position, source in enumerate(known.sources)
        ]
        renamed = replace(known, sources=sources)
        return renamed.without(self._relabelled) if self._relabelled else renamed

    def drop_seen_pictures(self, batch: Examples) -> Examples:
        """Leave out the pictures of a batch that the encoder has seen under the same label."""
        repeats = []
        for position, (source, label) in enumerate(zip(batch.sources, batch.labels, strict=True)):
            if source is None or source.pixels is None:
                continue
            name = source.name or "a picture"
            if source.pixels not in self._seen_pictures:
                self._seen_pictures[source.pixels] = (name, label)
                continue
            earlier_name, earlier_label = self._seen_pictures[source.pixels]
            if earlier_label == label:
                repeats.append(position)
            elif source.digest is None and source.pixels in self._by_pixels:
                if not self._relabel:
                    case = f"{earlier_name} ({_show(label)}, not {_show(earlier_label)})"
                    _refuse_corrections([case])
                self._replaced_pictures += self._by_pixels.pop(source.pixels)
                self._seen_pictures[source.pixels] = (name, label)
            else:
                self._look_alikes.append(
                    f"{name} ({label!r}) and {earlier_name} ({earlier_label!r})"
                )
        self._n_repeats += len(repeats)
        return batch.without(repeats) if repeats else batch

    def finish(self, examples: E) -> E:
        """Drop the pictures that were relabelled, and tell the user what was found."""
        self._warn()
        return examples.without(self._replaced_pictures) if self._replaced_pictures else examples

    def _warn(self) -> None:
        if self._n_repeats > 0:
            warn(
                "items that the model already has, or that are given twice, count only once; "
                f"there are {self._n_repeats}"
            )
        if self._conflicts:
            warn(
                "items that are given with two labels are left out, until you give each with one "
                f"label: {_list_cases(self._conflicts)}"
            )
        if self._merged:
            warn(
                "an item that is given several times with different labels gets all of them: "
                f"{_list_cases(self._merged)}"
            )
        if self._look_alikes:
            warn(
                "these pictures look the same to the encoder but have different labels, so check "
                f"their labels: {_list_cases(self._look_alikes)}"
            )


class OwnExampleFilter:
    """Keeps a model's own examples out of a test.

    Files and texts are recognised one by one. Rows of numbers may repeat by chance, so they are
    refused only if all of them are examples, or if most examples are among them about once.
    """

    def __init__(self, known: Examples) -> None:
        self.digests = {*known.index_by("digest"), *known.index_by("pixels")}
        self._known = known
        self._n_items = 0
        self._n_own = 0
        self._all_rows_are_known = bool(known.labels) and not self.digests
        stride = max(1, len(known.embeddings) // _SAMPLED_ROWS)
        self._sample = list(known.embeddings[::stride]) if self._all_rows_are_known else []
        self._n_matches = [0] * len(self._sample)

    def mark_new(self, batch: Examples, names: Sequence[str | None]) -> list[bool]:
        """Return for each item of the next batch whether it counts."""
        self._all_rows_are_known = self._all_rows_are_known and self._has_rows(batch.embeddings)
        if batch.embeddings.ndim == 2:
            for number, row in enumerate(self._sample):
                self._n_matches[number] += int(are_same_embedding(batch.embeddings, row).sum())
        marks = []
        for name, source in zip(names, batch.sources, strict=True):
            is_new = source is None or self.digests.isdisjoint((source.digest, source.pixels))
            if not is_new and name is None:  # A report gives positions for such items.
                raise ValueError(f"input {self._n_items} is an example of the model; {_ADVICE}")
            marks.append(is_new)
            self._n_items += 1
        self._n_own += marks.count(False)
        return marks

    def _has_rows(self, rows: Tensor) -> bool:
        if rows.ndim != 2:
            return False
        known = self._known.embeddings
        sample = rows[:: max(1, len(rows) // 4)]  # A few rows of each batch are evidence enough.
        return all(are_same_embedding(known, row).any() for row in sample)

    def finish(self) -> None:
        """Refuse a test without new items, and otherwise say how many were left out."""
        if self._n_items == 0:
            raise ValueError("there are no examples to score; pass at least one")
        if self._n_own == self._n_items or self._all_rows_are_known:
            raise ValueError(f"all of these inputs are among the model's examples; {_ADVICE}")
        found = [count for count in self._n_matches if count > 0]
        if len(found) > len(self._sample) / 2 and sum(found) < 2 * len(found):
            raise ValueError(f"most of the model's examples are among these inputs; {_ADVICE}")
        if self._n_own > 0:
            warn(
                f"{self._n_own} of these {self._n_items} inputs are the model's examples, and are "
                "left out"
            )


def _refuse_corrections(cases: list[str]) -> NoReturn:
    raise ValueError(
        f"the model has these examples under other labels: {_list_cases(cases)}. To change their "
        "labels, pass --relabel (relabel=True), or for a detector --remove them first; otherwise "
        "give them the model's labels, or leave them out"
    )


def _show(label: object) -> str:
    return repr(list(label) if isinstance(label, tuple) else label)


def _locate(items: Items, position: int) -> str:
    """Say where the user can find a file or a text that they gave."""
    if items.places is not None:
        return items.places[position]
    assert items.names is not None
    are_texts = items.kind is not None and not items.kind.are_files
    return f"text {position}" if are_texts else items.names[position]


def check_spellings(items: Items, classes: Sequence[Label]) -> None:
    """Report new labels that seem to be other spellings of a model's classes.

    Labels from a table or a folder are refused. So is a whole number that is spelled as a decimal,
    because pandas makes this change by itself. Other labels that are given in Python stay.
    """
    from fewshot._sources import label_meaning

    known = set(map(str, classes))
    labels = list(map(str, dict.fromkeys(flatten_labels(items.labels or []))))
    are_numbers = bool(labels) and all(map(str.isdecimal, labels))
    if items.places and are_numbers and known and not any(map(str.isdecimal, known)):
        raise ValueError(
            f"the labels are numbers such as {labels[0]}, but the model's classes have names such "
            f"as {min(known)!r}; write each label as the name of its class"
        )
    class_with_meaning = {label_meaning(name): name for name in known}
    pairs = []
    for label in labels:
        name = class_with_meaning.get(label_meaning(label))
        if name is None or label in known:
            continue
        if items.places or _WHOLE_DECIMAL.fullmatch(label) or _WHOLE_DECIMAL.fullmatch(name):
            raise ValueError(
                f"the label {label!r} would count as another class than the model's class "
                f"{name!r}; write the label as {name!r}, or give its class another name"
            )
        pairs.append(f"{label!r} beside {name!r}")
    if pairs:
        warn(
            "some labels become new classes although the model has a class that is spelled almost "
            f"alike: {_list_cases(pairs)}. If they mean the same class, spell them as the model "
            "does, and add them again with --relabel (relabel=True)"
        )


def _list_cases(cases: list[str]) -> str:
    """Name the first cases for a message, and count the others."""
    shown = "; ".join(cases[:_CASES_SHOWN])
    if len(cases) > _CASES_SHOWN:
        return f"{shown} and {len(cases) - _CASES_SHOWN} more"
    return shown
