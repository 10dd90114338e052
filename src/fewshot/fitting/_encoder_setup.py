"""Choosing and loading the encoder for some items, and adapting its preprocessing to them."""

import copy
import math
import os
import random
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from fewshot._core import Device, move_to_device
from fewshot._data import Items, batch_size_for, first_input, label_keys, preprocess_of, raw_input
from fewshot._media import Tokenize, look_foreign
from fewshot._validation import Label, PathLike, warn
from fewshot.classifiers import PrototypicalClassifier, explains_clearly_better, prefers_own_units
from fewshot.encoders import ScaledColumns, declare, load_encoder

_Module = TypeVar("_Module", bound=nn.Module)
_Encoder = TypeVar("_Encoder", bound=nn.Module | None)

_TEXTS_FOR_LANGUAGE = 1000

# Two encoders are compared on a sample of the examples.
_SAMPLE_SIZE = 200
_MIN_PER_CLASS = 5


def choose_encoder(
    items: Items, device: Device, *, compare: bool
) -> tuple[nn.Module | None, str | None]:
    """Return the default encoder for some items, and its name if there was a choice to make.

    With ``compare``, the items have one label each, and two candidates may be tried on them.
    """
    kind = items.kind
    if kind is None:  # The items are embeddings already, or measurements.
        return _choose_scaling(items, device, compare), None
    positions = _sample_positions(items.labels or []) if compare and items.count else []
    if kind.default_encoder is None:
        raise ValueError(f"there is no default encoder for {kind.name}s; name one with --encoder")
    names = [kind.default_encoder]
    if compare and kind.rival_encoder is not None:
        names.append(kind.rival_encoder)

    errors: dict[str, OSError] = {}
    available = _load_available(names, device, errors)
    name, encoder = next(available, ("", None))
    if encoder is None:
        raise errors[names[0]]
    if kind.multilingual_encoder is not None and _are_foreign(items, encoder):
        name = kind.multilingual_encoder
        warn(f"many of these texts do not look English, so the encoder is {name}")
        return load_given_encoder(name, device), name
    # Without a sample there is nothing to compare, so the rival is needed only as a substitute.
    rival_name, rival = next(available, ("", None)) if positions else ("", None)
    if rival is not None and not _is_clearly_better(encoder, rival, items.select(positions)):
        return rival, rival_name
    for missing in errors:
        warn(
            f"the encoder {missing} is not on this computer and could not be downloaded, so {name} "
            "is used without comparing the two; fit again with a network to let them be compared, "
            f"or pass --encoder {name}"
        )
    return encoder, name if len(names) > 1 else None


def _are_foreign(items: Items, english: nn.Module) -> bool:
    preprocess = preprocess_of(english)
    if not items.names or not isinstance(preprocess, Tokenize):
        return False
    stride = math.ceil(len(items.names) / _TEXTS_FOR_LANGUAGE)
    return look_foreign(items.names[::stride], preprocess)


def _choose_scaling(items: Items, device: Device, compare: bool) -> nn.Module | None:
    """Standardise the columns of a data frame, unless their own units explain the labels better."""
    if not items.feature_columns:
        return None
    rows = move_to_device(items.data, device)
    if compare and prefers_own_units(rows, items.labels or []):
        return None
    return ScaledColumns.of(rows)


def _load_available(
    names: Sequence[str], device: Device, errors: dict[str, OSError]
) -> Iterator[tuple[str, nn.Module]]:
    """Load those of the encoders that are on this computer or can be downloaded, one at a time."""
    for name in names:
        try:
            yield name, load_given_encoder(name, device)
        except OSError as error:
            errors[name] = error


def _sample_positions(labels: Sequence[Label]) -> list[int]:
    """Take a few examples from some random classes. A class with one example tells nothing."""
    positions_by_label = defaultdict(list)
    for position, label in enumerate(labels):
        positions_by_label[label].append(position)
    classes = [positions for positions in positions_by_label.values() if len(positions) > 1]
    if len(classes) < 2:
        return []
    generator = random.Random(0)
    generator.shuffle(classes)
    per_class = max(_MIN_PER_CLASS, _SAMPLE_SIZE // len(classes))
    sample: list[int] = []
    for positions in classes:
        if len(sample) < _SAMPLE_SIZE:
            sample += generator.sample(positions, min(per_class, len(positions)))
    return sorted(sample)


def _is_clearly_better(first: nn.Module, second: nn.Module, sample: Items) -> bool:
    """Return whether the first encoder explains the labels clearly better than the second."""
    embedded = []
    for encoder in (first, second):
        classifier = PrototypicalClassifier(encoder, head="kernel_ridge")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The real fit gives these notes for all the examples.
            classifier.fit(sample, batch_size=batch_size_for(encoder))
        embedded.append(classifier.examples)
    return explains_clearly_better(embedded[0], embedded[1], sample.kind)


def load_given_encoder(encoder: nn.Module | PathLike, device: Device) -> nn.Module:
    """Return the encoder as a module on the device."""
    if not isinstance(encoder, str | os.PathLike):
        return encoder.to(device)
    if device is None and torch.cuda.is_available():
        device = "cuda"
    return load_encoder(encoder).to(device)


def adapt_preprocess(encoder: _Encoder, items: Items) -> _Encoder:
    """Return an encoder with the same weights, whose preprocessing suits these examples.

    Examples that are already tensors change nothing, because later inputs must be prepared in the
    same way as they were.
    """
    if encoder is None or items.kind is None or items.kind.adapt_preprocess is None:
        return encoder
    if first_input(items.data) is None:
        return encoder
    preprocess = items.kind.adapt_preprocess(preprocess_of(encoder), _raw_inputs(items))
    return with_contract(encoder, preprocess=preprocess)


def with_contract(encoder: _Module, **changes: Any) -> _Module:
    """Return an encoder with another contract and the same tensors. The user's stays as it is."""
    shared = {id(tensor): tensor for tensor in (*encoder.parameters(), *encoder.buffers())}
    changed = copy.deepcopy(encoder, memo=shared)
    declare(changed, **changes)
    return changed


def _raw_inputs(items: Items) -> Iterator[object]:
    """Yield the file, text or picture of each item. An item that is a tensor already has none."""
    if items.names is not None:
        yield from items.names
        return
    keys = label_keys(items.data)
    for position in range(len(items.data)):
        value = raw_input(items.data[position], keys)
        if value is not None:
            yield value
