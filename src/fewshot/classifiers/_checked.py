"""Checked inputs, which have true labels but are not learned from. They serve to calibrate."""

import math
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from fewshot._core import are_same_embedding
from fewshot._fitted import Examples
from fewshot._validation import Label
from fewshot.classifiers._calibration import HeldOutBatches
from fewshot.classifiers._left_out import left_out_batches
from fewshot.classifiers._scorers import ClassScorer

ROWS_AT_ONCE = 1024
MAX_KEPT_FOR_THRESHOLD = 2000


def keep_checked(given: Examples, limit: float = math.inf) -> dict[str, Any]:
    """Return the fields of the examples' record that hold these inputs, or an even sample.

    Without any inputs, these fields make the record forget the earlier ones.
    """
    stride = max(1, math.ceil(len(given.labels) / limit))
    return {
        "checked": given.embeddings[::stride].clone(),
        "checked_labels": given.labels[::stride],
        "checked_contents": given.contents[::stride],
    }


def measure_new(scorer: ClassScorer, given: Examples) -> HeldOutBatches:
    """Yield the inputs' distances. If some are examples, all examples are left out in turn."""
    embeddings, labels = _drop_own(scorer, given.embeddings, given.labels, given.contents)
    if labels:
        yield from _measure(scorer, embeddings, scorer.examples.require_columns(labels))
    if len(labels) < len(given.labels):
        yield from left_out_batches(scorer)


def measure_again(scorer: ClassScorer) -> HeldOutBatches:
    """Yield the distances of the kept inputs. A class without any has its examples left out."""
    examples = scorer.examples
    kept = (examples.checked, examples.checked_labels, examples.checked_contents)
    embeddings, labels = _drop_own(scorer, *kept)
    columns = examples.find_columns(labels)
    is_known = columns >= 0
    if is_known.any():
        yield from _measure(scorer, embeddings[is_known], columns[is_known])
    if not set(labels).issuperset(examples.classes):
        for distances, true_columns in left_out_batches(scorer):
            is_unchecked = ~torch.isin(true_columns, columns)
            if is_unchecked.any():
                yield distances[is_unchecked], true_columns[is_unchecked]


def _measure(scorer: ClassScorer, embeddings: Tensor, columns: Tensor) -> HeldOutBatches:
    batches = map(scorer.distances, embeddings.split(ROWS_AT_ONCE))
    return zip(batches, columns.split(ROWS_AT_ONCE), strict=True)


def _drop_own(
    scorer: ClassScorer, embeddings: Tensor, labels: list[Label], contents: list[str | None]
) -> tuple[Tensor, list[Label]]:
    is_new = [row is None for row in find_own_rows(scorer, embeddings, contents)]
    return embeddings[is_new], list(compress(labels, is_new))


def find_own_rows(
    scorer: ClassScorer, embeddings: Tensor, contents: list[str | None]
) -> list[int | None]:
    """For each input, return the row of the example that has its content or its embedding."""
    if not contents:
        return []
    examples = scorer.examples
    known = examples.contents
    row_of = {known[owner]: row for row, owner in enumerate(examples.owners.tolist())}
    row_of.pop(None, None)
    rows = torch.cat([scorer.find_nearest_rows(part) for part in embeddings.split(ROWS_AT_ONCE)])
    are_same = are_same_embedding(examples.embeddings[rows], embeddings).tolist()
    matches = zip(contents, rows.tolist(), are_same, strict=True)
    return [row if is_same else row_of.get(content) for content, row, is_same in matches]
