"""Choosing the items of an unlabelled pool that are most worth labelling.

An item is *covered* to the degree that it resembles its nearest labelled item. Each suggestion is
the item whose label would raise the coverage of the pool most. With a classifier, the items that
it doubts count more than those that it is sure of.
"""

import math
import statistics
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fewshot._core import Device, are_same_embedding, full_precision, make_rng, squared_distances
from fewshot._data import Items, Loader, batch_size_for, open_items, preprocess_of
from fewshot._fitted import FittedModel, Scorer, Source
from fewshot._media import UnreadableFile, combine_unreadable, kind_of
from fewshot._validation import PathLike, check_integers, describe_type, warn
from fewshot.classifiers import Method, MultiLabelClassifier, PrototypicalClassifier
from fewshot.fitting._cache import EmbeddingCache
from fewshot.fitting._encoder_setup import (
    adapt_preprocess,
    choose_encoder,
    load_given_encoder,
)

_Model = FittedModel[Any, Any, Any]

# Every candidate is compared with every other, in a matrix that takes 400 MB at this size.
_MAX_CANDIDATES = 10_000
_ROWS_AT_ONCE = 1_000

# An item's radius takes in this share of the candidates, and at least this number of them.
_NEIGHBOUR_SHARE = 0.025
_MIN_NEIGHBOURS = 50
# The least radius, as a share of the typical distance between two items. Without it, one large and
# tight group would get many picks before a small group gets its first.
_MIN_RADIUS = 0.65

_MAX_DOUBT_POWER = 4  # See _choose_doubt_power.


@dataclass(frozen=True, eq=False)
class _Candidates:
    """The items that may be suggested.

    Attributes:
        positions: Their ``(C,)`` positions in the pool.
        embeddings: Their ``(C, D)`` embeddings.
        copies: How often each occurs in the pool, as ``(C,)`` floats.
        doubts: The ``(C,)`` doubts of the model.
    """

    positions: Tensor
    embeddings: Tensor
    copies: Tensor
    doubts: Tensor

    def select(self, rows: Tensor | slice) -> "_Candidates":
        """Return some of the candidates."""
        return _Candidates(*(tensor[rows] for tensor in vars(self).values()))

    @staticmethod
    def join(parts: Sequence["_Candidates"]) -> "_Candidates":
        """Return the candidates of all the parts, in order."""
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        return _Candidates(*map(torch.cat, columns))


def suggest(
    items: object,
    n: int,
    *,
    classifier: PrototypicalClassifier | MultiLabelClassifier | None = None,
    encoder: nn.Module | PathLike | None = None,
    device: Device = None,
    progress: bool = False,
) -> list[int]:
    """Return the positions of the ``n`` items that are most worth labelling, the best first.

    The suggestions are typical of the pool and differ from each other. The same arguments always
    give the same result. An item that occurs several times is suggested at most once. Empty texts
    and unreadable files are never suggested. If fewer than ``n`` items remain, all of them are
    returned, with a warning.

    If the pool has more than 10,000 different items, only a fixed random sample of that size is
    embedded and considered.

    Args:
        items: A folder, a table, a file with one text on each line, a data set, a list of images
            or texts, or a ``(B, D)`` array of embeddings. Any labels in it are ignored. The
            positions in a folder are those of its files in sorted order. The positions in a table
            do not count its empty rows, so to index a data frame, pass its column as a list.
        n: How many items to suggest, up to 10,000.
        classifier: A fitted classifier. Its examples and their near neighbours are then avoided,
            and the items that it is unsure of are favoured.
        encoder: What compares the items if there is no classifier yet, as in :func:`fit`. For
            texts, the default is an English or a multilingual MiniLM.
        device: Where that encoder runs, as in :func:`fit`. A classifier stays on its device.
        progress: Whether to show a progress bar on stderr.

    Example:
        >>> rows = torch.tensor([[0.0], [0.0], [5.0], [5.0], [5.0]])
        >>> suggest(rows, 2)
        [2, 0]
    """
    positions, _ = choose_items(items, n, classifier, encoder, device, progress=progress)
    return positions


def choose_items(
    items: object,
    n: int,
    classifier: _Model | None,
    encoder: nn.Module | PathLike | None,
    device: Device,
    *,
    progress: bool,
    use_cache: bool = False,
) -> tuple[list[int], list[Any]]:
    """Do the work of :func:`suggest`. Also return any classifier's answers for the chosen items."""
    check_integers(1, n=n)
    if n > _MAX_CANDIDATES:
        raise ValueError(
            f"at most {_MAX_CANDIDATES:,} items can be suggested at once, but {n:,} were asked "
            "for; label fewer items, fit a model, and then ask for more with that model"
        )
    pool, model = _open_pool(items, classifier, encoder, device)
    scorer = None if classifier is None else classifier.get_state().scorer
    examples = None
    if scorer is not None and scorer.examples.labels:
        examples = scorer.examples.embeddings.cpu().float()
    embedder = _Embedder(pool, model, EmbeddingCache(model) if use_cache else None, progress)
    candidates = _find_candidates(embedder, scorer, examples, n)
    n_found = 0 if candidates is None else len(candidates.positions)
    if n_found < n:
        warn(
            f"only {n_found} of the {pool.count} items can be suggested, although {n} were asked "
            "for; repeats, empty or unreadable items, and a model's examples do not count"
        )
    if candidates is None:
        return [], []
    doubt_power = _choose_doubt_power(classifier)
    weights = candidates.copies * _rank(candidates.doubts) ** doubt_power
    # A good model has a high doubt_power, so items near its examples already have low weights.
    # The coverage from those examples is lowered, so that their nearness does not count twice.
    example_share = 1 / math.sqrt(doubt_power)
    rows = cover(candidates.embeddings, weights, examples, min(n, n_found), example_share)
    answers = []
    if classifier is not None:
        state = classifier.get_state()
        chosen = candidates.embeddings[rows].to(state.examples.embeddings)
        outputs = classifier.measure_for_rule(state, chosen)
        answers = state.rule.with_rejection(False).answer(outputs, [None] * len(rows), None)
    return candidates.positions[rows].tolist(), answers


def _open_pool(
    items: object, classifier: object, encoder: nn.Module | PathLike | None, device: Device
) -> tuple[Items, _Model]:
    """Return the pool, and the model that embeds it. That model is unfitted if none was given."""
    if classifier is None:
        module = None if encoder is None else load_given_encoder(encoder, device)
        pool = open_items(items, kind_of(preprocess_of(module)), detect=module is None)
        if module is None:
            module, _ = choose_encoder(pool, device, compare=False)
        module = adapt_preprocess(module, pool)
        classifier = PrototypicalClassifier.for_encoder(module, Method("kernel_ridge"))
    elif encoder is not None:
        raise ValueError("a classifier brings its own encoder, so pass only one of the two")
    elif isinstance(classifier, FittedModel) and classifier.needs_labels:
        pool = classifier.open_inputs(Path(items) if isinstance(items, str) else items)
    else:
        raise TypeError(
            f"classifier must be a result of fewshot.fit, got {describe_type(classifier)}; for an "
            "ONNX file, load the model that it was exported from. A detector of defects cannot be "
            "used here, so leave it out if that is what you have"
        )
    if pool.count is None:
        raise TypeError("the items of a DataLoader have no positions; pass its data set instead")
    return pool, classifier


def _choose_doubt_power(classifier: object) -> float:
    """Return the exponent on the rank of each item's doubt.

    It rises as the model improves, because a weak model must still explore the pool.
    """
    if not isinstance(classifier, PrototypicalClassifier):
        return 1.0
    accuracies = [each for each in classifier.leave_one_out().values() if each is not None]
    if not accuracies:
        return 1.0
    accuracy = statistics.fmean(accuracies)
    # Ranks from 0 to 1 that are raised to the power p have the mean 1 / (p + 1). This power makes
    # that mean equal to the model's rate of mistakes.
    power = math.inf if accuracy == 1 else accuracy / (1 - accuracy)
    # With very few examples per class, that rate is not yet reliable.
    examples_per_class = int(classifier.counts.sum()) / len(classifier.classes)
    return max(1.0, min(power, examples_per_class, _MAX_DOUBT_POWER))


# The candidates


class _Embedder:
    """Embeds items of a pool, unless the cache has them.

    Attributes:
        errors: The errors of the files that could not be read.
    """

    def __init__(
        self, pool: Items, model: _Model, cache: EmbeddingCache | None, progress: bool
    ) -> None:
        self.pool = pool
        self.model = model
        self.errors: list[UnreadableFile] = []
        self._cache = cache
        self._progress = progress

    def embed(self, positions: list[int]) -> dict[int, Tensor]:
        """Return the embedding of each readable item, on the CPU and in the order of the pool."""
        cache = self._cache
        names = self.pool.names
        if cache is None or names is None:
            return {position: row for batch in self._compute(positions) for position, row in batch}
        keys = {position: cache.make_key(names[position]) for position in positions}
        rows = cache.read(list(keys.values()))
        for batch in self._compute([each for each in positions if keys[each] not in rows]):
            rows |= {keys[position]: row for position, row in batch}
            # A file may have changed since its key was made.
            unchanged = [each for each, _ in batch if cache.make_key(names[each]) == keys[each]]
            cache.write({keys[each]: rows[keys[each]] for each in unchanged})
        return {position: rows[key] for position, key in keys.items() if key in rows}

    def _compute(self, positions: list[int]) -> Iterator[list[tuple[int, Tensor]]]:
        if not positions:
            return
        model = self.model
        batch_size = _ROWS_AT_ONCE if model.encoder is None else batch_size_for(model.encoder)
        items = self.pool.select(positions)
        loader = Loader(items, model.encoder, batch_size, progress=self._progress)
        for batch, embeddings, _ in model.embed_all(model.examples, loader, skip_unreadable=True):
            self.errors += batch.unreadable.values()
            readable = [positions[index] for index in batch.positions]
            yield list(zip(readable, embeddings.cpu().float(), strict=True))


def _find_candidates(
    embedder: _Embedder, scorer: Scorer | None, examples: Tensor | None, n: int
) -> _Candidates | None:
    """Embed the different items of the pool that have no label, or a sample of them."""
    copies_by_position = _count_copies(embedder.pool, embedder.model.examples.index_by("digest"))
    positions = make_rng(0).permutation(list(copies_by_position)).tolist()
    found: list[_Candidates] = []
    # Some repeats show only in their embeddings, so the first sample may turn out to be too small.
    for start in range(0, len(positions), _MAX_CANDIDATES):
        sample = sorted(positions[start : start + _MAX_CANDIDATES])
        rows = embedder.embed(sample)
        if rows:
            found.append(_make_candidates(rows, copies_by_position, scorer))
            found = [_drop_equal_embeddings(_Candidates.join(found), examples)]
            if len(found[0].positions) >= n:
                break
    if embedder.errors:
        warn(f"unreadable files are left out: {combine_unreadable(embedder.errors)}")
    if not found or len(found[0].positions) == 0:
        return None
    return found[0].select(slice(_MAX_CANDIDATES))


def _count_copies(pool: Items, labelled: Container[str]) -> dict[int, int]:
    """Map the first position of each file or text that has no label to its number of copies."""
    if pool.names is None:
        return dict.fromkeys(range(len(pool.data)), 1)
    first_positions: dict[str | None, int] = {}
    copies: Counter[int] = Counter()
    for position, name in enumerate(pool.names):
        digest = Source.of(name, pool.kind).digest
        if name.strip() and digest not in labelled:
            copies[first_positions.setdefault(digest, position)] += 1
    return copies


def _make_candidates(
    rows: dict[int, Tensor], copies: dict[int, int], scorer: Scorer | None
) -> _Candidates:
    embeddings = torch.stack(list(rows.values()))
    doubts = embeddings.new_zeros(len(embeddings))
    if scorer is not None:
        batches = embeddings.split(_ROWS_AT_ONCE)
        parts = [scorer.measure_doubt(batch.to(scorer.examples.embeddings)) for batch in batches]
        doubts = torch.cat(parts).detach().cpu()
    return _Candidates(
        positions=torch.tensor(list(rows), device="cpu"),
        embeddings=embeddings,
        copies=embeddings.new_tensor([copies[position] for position in rows]),
        doubts=doubts,
    )


def _drop_equal_embeddings(candidates: _Candidates, examples: Tensor | None) -> _Candidates:
    """Leave out each candidate that equals an example or an earlier candidate."""
    rows = candidates.embeddings
    if examples is not None:
        rows = torch.cat([examples, rows])
    n_examples = len(rows) - len(candidates.embeddings)
    copies = [0.0] * n_examples + candidates.copies.tolist()
    for later, earlier in _find_equal_rows(rows):
        copies[earlier] += copies[later]
        copies[later] = 0
    candidates.copies.copy_(rows.new_tensor(copies[n_examples:]))
    return candidates.select(candidates.copies > 0)


def _find_equal_rows(embeddings: Tensor) -> list[tuple[int, int]]:
    """Pair each row with the first earlier row that equals it, up to rounding."""
    # Sorting along a random direction puts equal rows next to each other.
    generator = torch.Generator().manual_seed(0)
    direction = torch.randn(embeddings.shape[1], generator=generator, device="cpu").float()
    order = (embeddings @ direction).argsort(stable=True)
    ordered = embeddings[order]
    differs = ~are_same_embedding(ordered[:-1], ordered[1:])
    pairs = []
    for group in order.tensor_split(differs.nonzero()[:, 0] + 1):
        first, *later_rows = sorted(group.tolist())
        pairs += [(later, first) for later in later_rows]
    return sorted(pairs)


def _rank(values: Tensor) -> Tensor:
    """Replace the values by their ranks, as shares that are 1 for the highest value."""
    n_not_higher = torch.searchsorted(values.sort().values, values, right=True)
    return n_not_higher / len(values)


# The choice


def cover(
    embeddings: Tensor, weights: Tensor, examples: Tensor | None, n: int, example_share: float = 1.0
) -> list[int]:
    """Pick ``n`` rows, each of which raises the weighted sum of the coverage of all rows most.

    A row's coverage is its highest similarity to a picked row or to one of the ``examples``. Its
    similarity to an example is first multiplied by ``example_share``.
    """
    similarities, to_examples = _compare(embeddings, examples)
    coverage = example_share * to_examples

    def sum_gains(rows: Tensor) -> Tensor:
        """For each possible pick, add up how much it would raise the coverage of these rows."""
        total = torch.zeros_like(coverage, dtype=torch.float64)
        for some in rows.split(_ROWS_AT_ONCE):
            rises = (similarities[some] - coverage[some, None]).relu_()
            total += (rises * weights[some, None]).sum(0)
        return total

    gains = sum_gains(torch.arange(len(embeddings), device=embeddings.device))
    picks = []
    for _ in range(n):
        pick = int(gains.argmax())
        picks.append(pick)
        # A pick changes the coverage of few rows, so only their part of the gains is renewed.
        raised = (similarities[pick] > coverage).nonzero()[:, 0]
        gains -= sum_gains(raised)
        coverage[raised] = similarities[pick, raised]
        gains += sum_gains(raised)
        gains[pick] = -torch.inf
    return picks


def _compare(embeddings: Tensor, examples: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the ``(C, C)`` similarities of the rows, and each row's highest to any example.

    The similarity of two rows is ``exp(-d / (r1 r2))``, where ``d`` is their squared distance, and
    a row's radius ``r`` is the distance within which it has a certain number of neighbours. A class
    whose items vary a lot is then covered by one pick about as well as a tight class is.
    """
    n_rows = len(embeddings)
    origin = embeddings.mean(0)
    centred = embeddings - origin
    mean_squared_distance = 2 * float(centred.square().sum(1).mean())
    if mean_squared_distance == 0:  # All rows are equal, so any radius will do.
        mean_squared_distance = 1
    n_neighbours = min(max(_MIN_NEIGHBOURS, int(_NEIGHBOUR_SHARE * n_rows)), (n_rows + 1) // 2)

    def measure_distances(rows: Tensor) -> Tensor:
        with full_precision(rows.device):
            return squared_distances(rows - origin, centred)

    # The matrix is large, so it is filled in parts and then changed in place.
    matrix = embeddings.new_empty(n_rows, n_rows)
    squared_radii = embeddings.new_empty(n_rows)
    for start in range(0, n_rows, _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        matrix[part] = measure_distances(embeddings[part])
        squared_radii[part] = matrix[part].kthvalue(n_neighbours).values
    squared_radii.clamp_min_(_MIN_RADIUS**2 * mean_squared_distance)
    radii = squared_radii.sqrt()
    similarities = matrix.div_(-radii[:, None]).div_(radii).exp_()

    # An example may lie far outside the pool, so it takes the radius of the row that it covers.
    to_nearest_example = embeddings.new_full((n_rows,), torch.inf)
    if examples is not None:
        for rows in examples.split(_ROWS_AT_ONCE):
            to_nearest_example = torch.minimum(to_nearest_example, measure_distances(rows).amin(0))
    return similarities, torch.exp(-to_nearest_example / squared_radii)
