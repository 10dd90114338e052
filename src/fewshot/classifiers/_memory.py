"""What a classifier remembers of its classes, and how that grows and shrinks."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fewshot._labels import encode_labels

MAX_EXAMPLES = 32  # embeddings kept per class, for leave-one-out


@dataclass(frozen=True)
class Memory:
    """Sorted classes with their ``(N, D)`` means and ``(N,)`` counts, and some examples."""

    classes: list[Any]
    prototypes: Tensor
    counts: Tensor
    examples: Tensor
    example_columns: Tensor

    def without(self, column: int) -> "Memory":
        """Drop one class."""
        rest = torch.arange(len(self.classes), device=self.counts.device) != column
        kept = self.example_columns != column
        return Memory(
            self.classes[:column] + self.classes[column + 1 :],
            self.prototypes[rest],
            self.counts[rest],
            self.examples[kept],
            (self.example_columns - (self.example_columns > column).long())[kept],
        )


def remember(old: Memory | None, labels: Any, batches: Iterable[Tensor]) -> Memory:
    """Return ``old`` with more embeddings added, on the CPU. Sums are taken in float64."""
    added, codes = encode_labels(labels)
    before = old.classes if old else []
    if before and type(before[0]) is not type(added[0]):
        raise TypeError(
            f"the classes so far are like {before[0]!r}, so {added[0]!r} cannot join them"
        )
    classes, places = encode_labels(before + added)
    old_columns, new_columns = torch.from_numpy(places).split([len(before), len(added)])
    columns = new_columns[torch.from_numpy(codes)]
    counts = columns.bincount(minlength=len(classes))
    owners = torch.cat([old_columns[old.example_columns.cpu()], columns]) if old else columns
    kept = _rank_in_class(owners) < MAX_EXAMPLES
    examples = [old.examples.cpu()] if old else []
    wanted, done = kept[len(owners) - len(columns) :], 0
    for rows in batches:
        if done == 0:
            sums = torch.zeros(len(classes), rows.shape[1], dtype=torch.float64, device="cpu")
        rows, part = rows.cpu(), slice(done, done + len(rows))
        sums.index_add_(0, columns[part], rows.double())
        examples.append(rows[wanted[part]])
        done += len(rows)
    if old:
        sums[old_columns] += old.prototypes.cpu().double() * old.counts.cpu()[:, None]
        counts[old_columns] += old.counts.cpu()
    prototypes = (sums / counts[:, None]).to(rows.dtype)
    return Memory(classes, prototypes, counts, torch.cat(examples).to(rows.dtype), owners[kept])


def _rank_in_class(columns: Tensor) -> Tensor:
    """For each item, count the earlier items of its class."""
    ordered, order = columns.sort(stable=True)
    ranks = torch.arange(len(order), device="cpu") - torch.searchsorted(ordered, ordered)
    return torch.empty_like(ranks).scatter_(0, order, ranks)
