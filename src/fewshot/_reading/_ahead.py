"""Reading files on several threads, while the encoder works on the batch before."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

_Item = TypeVar("_Item")
_Read = TypeVar("_Read")
_MAX_THREADS = 8


def read_ahead(
    read: Callable[[_Item], _Read], batches: Iterable[Sequence[_Item]], n_threads: int
) -> Iterator[list[_Read]]:
    """Yield ``read`` of each batch's items. No more than two batches are held at once."""
    pool = ThreadPoolExecutor(min(n_threads, _MAX_THREADS))
    try:
        waiting: list[Future[_Read]] = []
        for batch in batches:
            current, waiting = waiting, [pool.submit(read, item) for item in batch]
            if current:
                yield [future.result() for future in current]
        if waiting:
            yield [future.result() for future in waiting]
    finally:
        pool.shutdown(cancel_futures=True)
