"""Finding the supports, the queries and the classes of a batch of episodes, from its targets.

The work is done in NumPy, where a call on a few hundred numbers takes a third of torch's time.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fewshot._core import Indices, check_shapes
from fewshot._validation import check_integers

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Side:
    """Either the supports or the queries of one episode or of several, in the order of the batch.

    An episode that has fewer of them than the largest episode is padded with its own first one.

    Attributes:
        rows: ``(*, R)`` row numbers, which count through all episodes.
        classes: ``(*, R)``, the position of each row's label among its episode's sorted labels.
        is_real: ``(*, R)``, which is false for padding.
    """

    rows: Indices
    classes: Indices
    is_real: Mask


def split_targets(
    targets: Tensor,
    n_support: int | None,
    n_query: int | None,
    is_support: Tensor | None,
    ignore_index: int,
) -> tuple[Side, Side]:
    """Return the supports and the queries of ``(B,)`` or ``(E, B)`` targets.

    The arguments are those of :func:`fewshot.prototypical_loss`, after :func:`check_split`.
    """
    classes = _Classes(_to_numpy(targets).astype(np.int64), ignore_index)
    classes.check_count()
    if n_support is not None:
        classes.check_sizes("n_support", n_support, other_part="query")
        in_support = classes.rank_rows() < n_support
    elif n_query is not None:
        classes.check_sizes("n_query", n_query, other_part="support")
        in_support = classes.rank_rows() < classes.sizes[classes.of_row] - n_query
    else:
        assert is_support is not None
        in_support = _to_numpy(is_support).ravel()[classes.rows]
        classes.check_mask(in_support)
    return classes.select(in_support), classes.select(~in_support)


def find_sampler_way(targets: Tensor, n_support: int, ignore_index: int) -> int | None:
    """Return the number of classes if all episodes are laid out as the sampler does it.

    That is all supports class by class, and then equally many queries of each class in the same
    order. Such a batch needs no sorting. For any other batch, return ``None``.
    """
    values = np.atleast_2d(_to_numpy(targets))
    n_episodes, n_rows = values.shape
    if values.size == 0:
        return None
    n_per_class = int(np.count_nonzero(values[0] == values[0, 0]))
    n_way, remainder = divmod(n_rows, n_per_class)
    if remainder > 0 or n_way < 2 or n_per_class <= n_support:
        return None
    support = values[:, : n_way * n_support].reshape(n_episodes, n_way, -1)
    query = values[:, n_way * n_support :].reshape(n_episodes, n_way, -1)
    labels = support[..., :1]
    if (support != labels).any() or (query != labels).any() or (labels == ignore_index).any():
        return None
    sorted_labels = np.sort(labels, axis=1)
    has_repeats = (sorted_labels[:, 1:] == sorted_labels[:, :-1]).any()
    return None if has_repeats else n_way


def check_split(
    targets: Tensor,
    n_support: int | None,
    n_query: int | None,
    is_support: Tensor | None,
    ignore_index: int,
) -> None:
    """Check all that can be checked without reading the values in a tensor."""
    if targets.is_floating_point() or targets.is_complex():
        raise TypeError(f"targets must be integers, got {targets.dtype}; use targets.long()")
    check_integers(-(2**63), ignore_index=ignore_index)
    if isinstance(n_support, (tuple, list)):  # torch 2.6 cannot compile a union of types.
        raise TypeError(
            f"n_support must be an integer, got {n_support!r}; for episodes that are drawn with a "
            "range of supports, give n_query instead"
        )
    options = {"n_support": n_support, "n_query": n_query, "is_support": is_support}
    given = [name for name, value in options.items() if value is not None]
    if len(given) != 1:
        raise TypeError(
            "give exactly one of n_support, n_query and is_support, because each of them tells "
            f"the supports from the queries; got {' and '.join(given) or 'none of them'}"
        )
    if is_support is None:
        check_integers(1, **{given[0]: options[given[0]]})
        return
    check_shapes(targets=(targets, "* B"), is_support=(is_support, "* B"))
    if is_support.dtype != torch.bool:
        raise TypeError(
            f"is_support must be a mask of booleans, got {is_support.dtype}; use .bool()"
        )


def _to_numpy(tensor: Tensor) -> NDArray[np.generic]:
    if torch._C._are_functorch_transforms_active():  # There, numpy() is refused.
        return np.array(tensor.tolist())
    return tensor.numpy(force=True)


class _Classes:
    """The rows of the targets that are not ignored, sorted by episode and then by label.

    Here, one label in two episodes makes two classes.

    Attributes:
        rows: The row numbers. The rows of a class keep their order.
        of_row: The class of each of those rows.
        sizes: The number of rows of each class.
    """

    def __init__(self, targets: Indices, ignore_index: int) -> None:
        self._shape = (*targets.shape[:-1], -1)  # of the arrays of a Side
        targets = np.atleast_2d(targets)
        self._n_episodes, self._n_rows = targets.shape
        first_rows = self._n_rows * np.arange(self._n_episodes)
        rows = (targets.argsort(1, kind="stable") + first_rows[:, None]).ravel()
        self.rows = rows[targets.take(rows) != ignore_index]
        labels = targets.take(self.rows)
        episodes = self.rows // self._n_rows

        starts_class = np.ones(len(labels), np.bool_)
        starts_class[1:] = (labels[1:] != labels[:-1]) | (episodes[1:] != episodes[:-1])
        self._starts = np.flatnonzero(starts_class)
        self.of_row = starts_class.cumsum() - 1
        self.sizes = np.bincount(self.of_row)
        self._labels = labels[self._starts]
        self._episodes = episodes[self._starts]
        self._ways = np.bincount(self._episodes, minlength=self._n_episodes)

        # For every row of the targets, the number that its class has within the episode.
        first_classes = self._ways.cumsum() - self._ways
        self._numbers = np.zeros(targets.size, np.int64)
        self._numbers[self.rows] = self.of_row - first_classes[episodes]

    def rank_rows(self) -> Indices:
        """Return the position of each of ``rows`` within its class."""
        return np.arange(len(self.rows)) - self._starts[self.of_row]

    def select(self, is_chosen: Mask) -> Side:
        """Arrange some of ``rows`` by episode. Every episode must have at least one of them."""
        rows = np.sort(self.rows[is_chosen])
        counts = np.bincount(rows // self._n_rows)
        columns = np.arange(counts.max())
        is_real = columns < counts[:, None]
        starts = counts.cumsum() - counts
        padded = rows[starts[:, None] + np.where(is_real, columns, 0)]
        padded = padded.reshape(self._shape)
        return Side(padded, self._numbers[padded], is_real.reshape(self._shape))

    def check_count(self) -> None:
        """Check that every episode has classes to tell apart."""
        if self._n_episodes == 0:
            raise ValueError("the batch has no episodes; pass at least one")
        episode = int(self._ways.argmin())
        if self._ways[episode] < 2:
            raise ValueError(
                f"an episode needs at least 2 classes, but targets has {self._ways[episode]}"
                f"{self._name_episode(episode)}; draw batches with EpisodicSampler and n_way of 2 "
                "or more"
            )

    def check_sizes(self, name: str, n_taken: int, other_part: str) -> None:
        """Check that every class has more than ``n_taken`` rows."""
        smallest = int(self.sizes.argmin())
        if self.sizes[smallest] <= n_taken:
            raise ValueError(
                f"{self._name_class(smallest)} has {self.sizes[smallest]} rows, which leaves no "
                f"{other_part} after {name}={n_taken}; lower {name}, or draw batches with "
                "EpisodicSampler"
            )

    def check_mask(self, in_support: Mask) -> None:
        """Check that every class has a support, and that every episode has a query."""
        n_supports = np.bincount(self.of_row[in_support], minlength=len(self.sizes))
        if n_supports.min() == 0:
            raise ValueError(
                f"{self._name_class(int(n_supports.argmin()))} has queries but no support, so it "
                "has no prototype; mark one of its rows in is_support, or set its targets to "
                "ignore_index"
            )
        n_queries = np.bincount(self.rows[~in_support] // self._n_rows, minlength=self._n_episodes)
        if n_queries.min() == 0:
            raise ValueError(
                f"is_support leaves no query{self._name_episode(int(n_queries.argmin()))}; set it "
                "to False for at least one row that is not ignored"
            )

    def _name_class(self, number: int) -> str:
        return f"class {self._labels[number]}{self._name_episode(self._episodes[number])}"

    def _name_episode(self, episode: int) -> str:
        return f" in episode {episode}" if self._n_episodes > 1 else ""
