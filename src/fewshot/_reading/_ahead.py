"""Reading files on several threads, while the encoder works on the batch before."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

_Item = TypeVar("_Item")
_Read = TypeVar("_Read")
_MAX_THREADS = 8


def read_ahead(
    read: Callable[[_Item], _Read],
    batches: Iterable[Sequence[_Item]],
    n_threads: int,
    *,
    cores_are_busy: bool = False,
) -> Iterator[list[_Read]]:
    """Yield ``read`` of each batch's items. No more than two batches are held at once.

    If the encoder keeps all cores busy, it takes turns with the readers. That is faster, because
    all of its threads wait for any one that a reader has displaced.
    """
    pool = ThreadPoolExecutor(min(n_threads, _MAX_THREADS))
    try:
        waiting: list[Future[_Read]] = []
        for batch in batches:
            current, waiting = waiting, [pool.submit(read, item) for item in batch]
            if cores_are_busy:
                current, waiting = waiting, []
            if current:
                yield [future.result() for future in current]
        if waiting:
            yield [future.result() for future in waiting]
    finally:
        pool.shutdown(cancel_futures=True)
