"""Measures the accuracy of a head on many random episodes of embeddings."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fewshot._core import (
    Episodes,
    Indices,
    VariableEpisodes,
    at_least_float32,
    check_embeddings,
    check_finite,
    check_memory,
    episode_accuracies,
    in_float64,
    in_mode,
    make_episodes,
    make_rng,
)
from fewshot._validation import Size, check_dirichlet, check_integers, largest_of, read_size
from fewshot.heads import Head, fastest_ranking, learned_parts, prototypes

# The head gets a chunk of several episodes in each call. A chunk holds about this many numbers:
# on a CPU as many as stay in the cache, and on other devices enough to keep a GPU busy.
_CPU_CHUNK = 1 << 20
_GPU_CHUNK = 1 << 25

# Just under 32 MiB, which is the largest allocation that glibc's malloc adapts to.
_LARGE_ALLOCATION_BYTES = 31 << 20

# Episodes of varying size are collected until they have this many rows, and then sorted by way.
_ROWS_PER_SORTING = 1 << 20
_PADDING = -1  # The row number of a support that an episode does not have.


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The accuracy of a head over many episodes.

    To compare two heads, evaluate both on the same episodes and subtract one result from the
    other. The difference has a paired interval, which is usually much narrower.

    Attributes:
        accuracy: The mean over the episodes, as a fraction.
        ci95: Half the width of the 95% confidence interval of that mean. It is 1.96 standard
            errors, or infinity if there is only one episode.
        per_episode: ``(n_episodes,)`` accuracies, on the CPU.
    """

    accuracy: float
    ci95: float
    per_episode: Tensor = field(repr=False)
    # Values that identify the episodes. Two results can be subtracted if these are equal.
    _episodes: tuple[object, ...] = field(default=(), repr=False)

    def __str__(self) -> str:
        return f"{100 * self.accuracy:.2f}% +- {100 * self.ci95:.2f}"

    def __sub__(self, other: "Evaluation") -> "Evaluation":
        if self._episodes != other._episodes:
            raise ValueError(
                "these results come from different episodes; "
                "evaluate both with the same labels, sizes, seed and dirichlet"
            )
        return summarize(self.per_episode - other.per_episode, self._episodes)


def evaluate(
    embeddings: Tensor,
    labels: Sized,
    *,
    n_way: Size,
    n_support: Size,
    n_query: int,
    n_episodes: int,
    head: Head = prototypes,
    seed: int = 0,
    dirichlet: float | None = None,
) -> Evaluation:
    """Measure a head's accuracy on random episodes.

    The head gets many episodes in each call, but never so many that they fill the memory.

    Args:
        embeddings: ``(B, D)``, on any device. For a head on feature maps, ``(B, P, D)``.
        labels: ``(B,)`` integers or strings.
        n_way: Classes per episode. With a pair ``(lowest, highest)``, which includes both ends,
            the number is drawn for each episode. Every episode counts equally in the mean.
        n_support: Support items per class. With a pair, the number is drawn for each class. The
            head then gets every class padded to the highest number, with rows whose embeddings
            and weights are zero.
        n_query: Query items per class. The head gets the queries in random order.
        n_episodes: The number of episodes to average over.
        head: The few-shot method; see :class:`fewshot.heads.Head`. A head that is a module runs
            in eval mode.
        seed: One seed gives the same episodes for every head and device.
        dirichlet: Unbalance the queries: each episode shares its ``n_way * n_query`` queries
            among the classes in proportions drawn from a Dirichlet distribution with this
            concentration. Veilleux et al. (2021) use 2. Every class must be large enough to
            supply all the queries.

    Example:
        >>> labels = torch.arange(10).repeat(20)
        >>> embeddings = torch.eye(10)[labels]
        >>> print(evaluate(embeddings, labels, n_way=5, n_support=1, n_query=15, n_episodes=100))
        100.00% +- 0.00
    """
    check_embeddings(embeddings, allow_maps=True)
    n_way = read_size("n_way", n_way, minimum=2)
    n_support = read_size("n_support", n_support, minimum=1)
    check_integers(1, n_query=n_query, n_episodes=n_episodes)
    check_integers(0, seed=seed)
    check_dirichlet(dirichlet)
    check_memory(8 * n_episodes, f"the results of n_episodes={n_episodes:,}", "ask for fewer")
    episodes = make_episodes(labels, n_way, n_support, n_query)
    if episodes.n_items != len(embeddings):
        raise ValueError(
            f"there are {len(embeddings)} embeddings but {episodes.n_items} labels; "
            "pass one label per row"
        )
    if dirichlet is not None:
        # Any class may have to supply all the queries, so that many are drawn from every class.
        n_queries = episodes.n_way * n_query
        if episodes.smallest < episodes.n_support + n_queries:
            raise ValueError(
                f"with dirichlet, one class may have to supply all {n_queries} queries and "
                f"{episodes.n_support} supports, but the smallest class has {episodes.smallest} "
                "items; lower n_query or n_way"
            )
        episodes = make_episodes(labels, n_way, n_support, n_queries)

    if isinstance(episodes, VariableEpisodes):
        groups = _draw_groups(episodes, n_query, n_episodes, seed, dirichlet)
        per_episode = _score_groups(head, embeddings, groups, n_support, n_episodes)
    else:
        blocks = _draw_blocks(episodes, n_query, n_episodes, seed, dirichlet)
        chunks = _split_into_chunks(blocks, embeddings, episodes.n_way)
        per_episode = _score_chunks(head, embeddings, chunks, episodes.n_way, n_support, n_episodes)
    # The embeddings are searched only after a failure, because that takes time.
    if per_episode.isnan().any():
        check_finite(embeddings)
    identity = (episodes.digest(), n_way, n_support, n_query, n_episodes, seed, dirichlet)
    return summarize(per_episode.cpu(), identity)


def summarize(per_episode: Tensor, episodes: tuple[object, ...]) -> Evaluation:
    """Make a result from each episode's accuracy, and from values that identify the episodes."""
    n_failed = int(per_episode.isnan().sum())
    if n_failed > 0:
        raise ValueError(
            f"the head gave NaN scores in {n_failed} episodes; check the head's options"
        )
    n_episodes = len(per_episode)
    ci95 = math.inf
    if n_episodes > 1:
        ci95 = 1.96 * float(per_episode.std()) / math.sqrt(n_episodes)
    return Evaluation(float(per_episode.mean()), ci95, per_episode, episodes)


def _draw_blocks(
    episodes: Episodes, n_query: int, n_episodes: int, seed: int, dirichlet: float | None
) -> Iterator[tuple[Indices, Indices]]:
    """Yield the episodes, ``E`` of them at a time.

    Yields:
        ``(E, S + Q)`` row numbers, with the supports class by class and then the shuffled queries;
        and the ``(E, Q)`` classes of those queries, from 0 to ``n_way - 1``.
    """
    block_size = episodes.block_size
    for block_number, start in enumerate(range(0, n_episodes, block_size)):
        rng = make_rng(seed, 0, block_number)  # The 0 is the epoch.
        items = episodes.block(rng)
        support = items[..., : episodes.n_support].reshape(block_size, -1)
        query, answers = _draw_queries(rng, items[..., episodes.n_support :], n_query, dirichlet)

        # The last block is drawn whole and then cut, so that no episode depends on n_episodes.
        n_remaining = n_episodes - start
        yield np.hstack([support, query])[:n_remaining], answers[:n_remaining]


def _draw_queries(
    rng: np.random.Generator, candidates: Indices, n_query: int, dirichlet: float | None
) -> tuple[Indices, Indices]:
    """Return ``(E, Q)`` shuffled queries and their classes, given ``(E, N, C)`` candidates."""
    n_episodes, n_way, n_per_class = candidates.shape
    n_queries = n_way * n_query
    if dirichlet is None:
        chosen = np.tile(np.arange(n_queries, dtype=np.int64), (n_episodes, 1))
    else:
        chosen = _choose_unbalanced(rng, dirichlet, n_episodes, n_way, n_queries)
    chosen = rng.permuted(chosen, axis=1)  # Otherwise a head could read the classes' order.
    query = np.take_along_axis(candidates.reshape(n_episodes, -1), chosen, axis=1)
    return query, chosen // n_per_class


def _choose_unbalanced(
    rng: np.random.Generator, concentration: float, n_episodes: int, n_way: int, n_queries: int
) -> Indices:
    """Choose ``n_queries`` positions per episode, among ``n_queries`` candidates of each class."""
    proportions = rng.dirichlet([concentration] * n_way, n_episodes)
    # Rounding the running totals, and not each count, makes the counts add up to n_queries.
    running_totals = np.rint(proportions.cumsum(1) * n_queries)
    counts = np.diff(running_totals, prepend=0)
    is_chosen = np.arange(n_queries) < counts[..., None]  # Each class gives its first candidates.
    _, positions = is_chosen.reshape(n_episodes, -1).nonzero()
    return positions.reshape(n_episodes, n_queries)


def _split_into_chunks(
    blocks: Iterable[tuple[Indices, Indices]], embeddings: Tensor, n_way: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Move each block to the embeddings' device, and split it into chunks that suit the device."""
    numbers_per_chunk = _CPU_CHUNK if embeddings.is_cpu else _GPU_CHUNK
    # A row has its features, and one number for each class.
    numbers_per_row = embeddings.shape[1:].numel() + n_way
    for indices, answers in blocks:
        n_episodes, rows_per_episode = indices.shape
        episodes_per_chunk = max(1, numbers_per_chunk // (rows_per_episode * numbers_per_row))
        n_chunks = math.ceil(n_episodes / episodes_per_chunk)
        index_chunks = torch.from_numpy(indices).to(embeddings.device).chunk(n_chunks)
        answer_chunks = torch.from_numpy(answers).to(embeddings.device).chunk(n_chunks)
        yield from zip(index_chunks, answer_chunks, strict=True)


def _score_chunks(
    head: Head,
    embeddings: Tensor,
    chunks: Iterator[tuple[Tensor, Tensor]],
    n_way: int,
    n_support: Size,
    n_episodes: int,
) -> Tensor:
    """Call the head on every chunk, and return the ``(n_episodes,)`` accuracies."""
    dtype = at_least_float32(
        embeddings[:0]
    ).dtype  # The slice is empty, so that nothing is converted.
    one_hot = torch.eye(n_way, dtype=dtype, device=embeddings.device)
    weights = one_hot.repeat_interleave(largest_of(n_support), 0)
    accuracies = in_float64(torch.empty(n_episodes, device=embeddings.device))
    is_padded = isinstance(n_support, tuple)
    compute_logits = head if is_padded else fastest_ranking(head, embeddings)
    _keep_freed_memory()

    start = 0
    with in_mode(learned_parts(head), training=False):
        for indices, answers in chunks:
            n_in_chunk, n_queries = answers.shape
            chunk_weights = weights.expand(n_in_chunk, -1, -1)
            if is_padded:
                rows, chunk_weights = _gather_with_padding(embeddings, indices, chunk_weights)
            else:
                rows = _gather(embeddings, indices)
            support, query = rows.split([len(weights), n_queries], 1)
            logits = compute_logits(support, chunk_weights, query)
            accuracies[start : start + n_in_chunk] = episode_accuracies(logits, answers, n_way)
            start += n_in_chunk
            # Free the rows first, so that the next chunk reuses memory that is still in the cache.
            del rows, support, query
    return accuracies


def _gather(embeddings: Tensor, indices: Tensor) -> Tensor:
    """Return ``embeddings[indices]``, but faster."""
    if embeddings.ndim == 2:
        return torch.embedding(embeddings, indices)
    return embeddings.index_select(0, indices.flatten()).unflatten(0, indices.shape)


def _keep_freed_memory() -> None:
    """Make the allocator keep each chunk's memory for the next chunk.

    The malloc of glibc returns free memory to the system, but keeps twice as much as the largest
    allocation that it has freed. Without a large one, every chunk's temporaries would cause new
    page faults. The array below is never written to, so it costs next to nothing.
    """
    np.empty(_LARGE_ALLOCATION_BYTES, np.uint8)


# Episodes of varying size. Supports can be padded, because their weights tell a head which rows to
# ignore. Queries have no weights, and a transductive head would learn from padding among them. So
# the episodes in one call of the head all have the same way, and thus equally many queries.


class _Group(NamedTuple):
    """``E`` episodes that have the same number of classes.

    Attributes:
        n_way: The number of classes.
        positions: ``(E,)``, the place of each episode among all episodes.
        indices: ``(E, S + Q)`` row numbers as from :func:`_draw_blocks`, or ``_PADDING``.
        answers: ``(E, Q)``, the classes of the queries.
    """

    n_way: int
    positions: Indices
    indices: Indices
    answers: Indices


def _draw_groups(
    episodes: VariableEpisodes, n_query: int, n_episodes: int, seed: int, dirichlet: float | None
) -> Iterator[_Group]:
    """Yield all episodes in groups. A block has few episodes of each way, so blocks are joined."""
    waiting: dict[int, list[_Group]] = defaultdict(list)  # by their way
    n_waiting_rows = 0
    for block_number, start in enumerate(range(0, n_episodes, episodes.block_size)):
        rng = make_rng(seed, 0, block_number)  # The 0 is the epoch.
        for group in _draw_block_in_groups(rng, episodes, start, n_query, dirichlet):
            waiting[group.n_way].append(group)
            n_waiting_rows += group.indices.size
        is_last_block = start + episodes.block_size >= n_episodes
        if is_last_block or n_waiting_rows >= _ROWS_PER_SORTING:
            for groups in waiting.values():
                yield _join_groups(groups, n_episodes)
            waiting.clear()
            n_waiting_rows = 0


def _draw_block_in_groups(
    rng: np.random.Generator,
    episodes: VariableEpisodes,
    start: int,
    n_query: int,
    dirichlet: float | None,
) -> Iterator[_Group]:
    """Draw the block whose first episode has the position ``start``, and yield it way by way."""
    items = episodes.block(rng)
    counts = episodes.draw_support_counts(rng)
    support, candidates = np.split(items, [episodes.n_support], axis=2)
    support[np.arange(episodes.n_support) >= counts[..., None]] = _PADDING
    ways = np.count_nonzero(counts, axis=1)
    for n_way in np.unique(ways).tolist():
        members = np.flatnonzero(ways == n_way)
        n_candidates = n_query if dirichlet is None else n_way * n_query
        own_candidates = candidates[members, :n_way, :n_candidates]
        query, answers = _draw_queries(rng, own_candidates, n_query, dirichlet)
        own_support = support[members, :n_way].reshape(len(members), -1)
        yield _Group(n_way, start + members, np.hstack([own_support, query]), answers)


def _join_groups(groups: list[_Group], n_episodes: int) -> _Group:
    """Join groups of one way, without the episodes that the last block has beyond the end."""
    positions = np.concatenate([group.positions for group in groups])
    indices = np.concatenate([group.indices for group in groups])
    answers = np.concatenate([group.answers for group in groups])
    is_wanted = positions < n_episodes
    return _Group(groups[0].n_way, positions[is_wanted], indices[is_wanted], answers[is_wanted])


def _score_groups(
    head: Head, embeddings: Tensor, groups: Iterator[_Group], n_support: Size, n_episodes: int
) -> Tensor:
    """Return the ``(n_episodes,)`` accuracies, in the order in which the episodes were drawn."""
    accuracies = in_float64(torch.empty(n_episodes, device=embeddings.device))
    for n_way, positions, indices, answers in groups:
        if len(positions) == 0:
            continue
        chunks = _split_into_chunks([(indices, answers)], embeddings, n_way)
        places = torch.from_numpy(positions).to(accuracies.device)
        accuracies[places] = _score_chunks(head, embeddings, chunks, n_way, n_support, len(places))
    return accuracies


def _gather_with_padding(
    embeddings: Tensor, indices: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Return a chunk's embeddings and its ``(E, S, N)`` weights, both with zeros for padding."""
    is_padding = indices == _PADDING
    rows = _gather(embeddings, indices.clamp_min(0))
    rows[is_padding] = 0
    n_support_rows = weights.shape[1]
    return rows, weights.masked_fill(is_padding[:, :n_support_rows, None], 0)
