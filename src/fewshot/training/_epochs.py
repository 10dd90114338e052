"""Batches that go through all items before any comes again."""

import zlib
from typing import Any

from fewshot._core import Indices, encode_labels, generator


class Epochs:
    """Stands in for ``Episodes``, with batches of their size that ignore the classes."""

    def __init__(self, labels: Any, n_way: int, n_support: int, n_query: int) -> None:
        classes, self._codes = encode_labels(labels)
        if not 2 <= len(classes) < len(self._codes):
            raise ValueError(
                "leaving one out needs two classes, and a second item in one of them; add some"
            )
        self._size = min(n_way * (n_support + n_query), len(self._codes))
        self._last: tuple[tuple[int, int], Indices] | None = None

    def digest(self) -> int:
        """Return a checksum of the items' classes."""
        return zlib.crc32(self._codes.data)

    def episode(self, seed: int, epoch: int, position: int) -> Indices:
        """Return one batch. The few items that would not fill one wait for the next shuffle."""
        number, batch = divmod(position, len(self._codes) // self._size)
        if self._last is None or self._last[0] != (seed, number):
            order = generator(seed, epoch, number).permutation(len(self._codes))
            self._last = (seed, number), order.astype(self._codes.dtype)
        return self._last[1][batch * self._size : (batch + 1) * self._size]
