"""The bank of good patches, and how far other patches are from it.

The method follows AnomalyDINO (Damm et al.). A *patch* is one position in a feature map. Its
distance from a good picture is one minus its cosine to that picture's nearest patch. Its distance
from the bank is the mean for the two nearest pictures, so that one chance match cannot hide a
defect. A picture consists of one or more *tiles*. Half of a tile's mean distance is subtracted from
each of its patches. The tile's *score* is the mean of the highest 1% of these values, and the
picture's score is that of its worst tile.

A patch holds features from several depths of the encoder, side by side. Each depth finds its own
nearest patches. Their distances are combined by the geometric mean, so that a depth whose distances
are always larger does not count more than the others.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from typing_extensions import Self

from fewshot._core import at_least_float32, full_precision, l2_normalize, squared_lengths
from fewshot._fitted import Examples, draw_lots, group_near_copies
from fewshot._tiles import TILES_AT_ONCE
from fewshot.encoders import flatten_grid

# These are the labels of a good picture and of a known defect.
GOOD = ()
DEFECT = ("defect",)
MAX_DEFECTS = 100
_SHARE_OF_WORST_PATCHES = 0.01
_DISCOUNTED_SHARE = 0.5
_PARTS_OVER_COPIES = 2.0  # Another part scores higher than a copy. This is from validation data.
_MAX_GRID_SIDE = 32
_MIN_DISTANCE = 1e-6  # A smaller distance is only rounding, and may be negative.

# The first limit is 14 MB. It keeps the search to about a fifth of the time of DINOv2-S.
_MAX_VALUES = 3072 * 1152
_MAX_PATCHES = 4096
_PROJECTED_WIDTH = 128  # The patches to keep are chosen on this many random directions.
_MAX_CANDIDATES = 50_000  # Among more patches than this, the bank is chosen from a sample.
_N_FOLDS = 5
# To find near copies, a picture is pooled to this many patches on a side, and then projected.
_OUTLINE_SIDE = 4
_OUTLINE_WIDTH = 512
# Checked pictures show one part if they are this near, as a share of the bank's usual gap.
_GAP_OF_ONE_PART = 0.25
# New patches join the bank when they hold this many values, which bounds the memory of fitting.
_MAX_WAITING_VALUES = 50_000_000
_MAX_WAITING_PATCHES = 32_768
_PER_PICTURE = ("scores", "discounts", "sizes", "outlines", "signatures")


def align_depths(grids: Sequence[Tensor]) -> list[Tensor]:
    """Put ``(B, width, h, w)`` grids on that of the middle one, as ``(B, h, w, width)`` patches."""
    n_rows, n_columns = grids[len(grids) // 2].shape[2:]
    stride = math.ceil(max(n_rows, n_columns) / _MAX_GRID_SIDE)
    shape = (max(1, n_rows // stride), max(1, n_columns // stride))
    depths = []
    for grid in grids:
        resized = _resize_grid(at_least_float32(grid), shape)
        depths.append(l2_normalize(flatten_grid(resized)).unflatten(1, shape))
    return depths


def _resize_grid(grid: Tensor, shape: tuple[int, int]) -> Tensor:
    """Resize a grid so that it still covers the whole picture, and skips none of its positions."""
    window = (max(1, grid.shape[2] // shape[0]), max(1, grid.shape[3] // shape[1]))
    if window != (1, 1):
        grid = functional.avg_pool2d(grid, window, ceil_mode=True)
    if grid.shape[2:] != shape:
        grid = functional.interpolate(grid, shape, mode="bilinear")
    return grid


def score_tiles(distances: Tensor) -> tuple[Tensor, Tensor]:
    """Map the ``(*, P)`` distances of each tile's patches to ``(*,)`` scores and discounts.

    The *discount* is the amount that was subtracted in a score. A change of lighting raises all of
    a picture's distances, while a defect raises only a few. The whole mean is not subtracted, so
    that a picture which is wrong everywhere still fails.
    """
    discounts = _DISCOUNTED_SHARE * distances.mean(-1)
    scores = _find_worst(distances).values.mean(-1) - discounts
    return scores, discounts


def _find_worst(distances: Tensor) -> torch.return_types.topk:
    return distances.topk(math.ceil(_SHARE_OF_WORST_PATCHES * distances.shape[-1]))


@dataclass(frozen=True, eq=False, kw_only=True)
class Bank(Examples):
    """The pictures of a detector. The rows of ``embeddings`` are the good patches that are kept.

    Attributes:
        scores: The score that each good picture gets from the patches of the other pictures.
        discounts: The amount that was subtracted in each of those scores.
        sizes: The number of patches that each picture had.
        outlines: A short vector for each picture, by which near copies are found. It is zero for a
            defect, and for a picture from a file that had no outlines or signatures.
        signatures: For each picture, the ``(3, D)`` signature of its worst tile.
        defect_tiles: The ``(K, h, w, D)`` patches of the worst tile of each known defect.
        checked_good: The scores of the good pictures on which the threshold was last calibrated.
        checked_defects: The same for the defects among them.
        n_checked_parts: The number of those good pictures, if near copies count once.
    """

    scores: Tensor = field(default_factory=lambda: torch.empty(0))
    discounts: Tensor = field(default_factory=lambda: torch.empty(0))
    sizes: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.int64))
    outlines: Tensor = field(default_factory=lambda: torch.empty(0))
    signatures: Tensor = field(default_factory=lambda: torch.empty(0))
    defect_tiles: Tensor = field(default_factory=lambda: torch.empty(0))
    checked_good: Sequence[float] = ()
    checked_defects: Sequence[float] = ()
    n_checked_parts: int = 0

    @property
    def good(self) -> list[int]:
        """The positions of the good pictures."""
        return [position for position, label in enumerate(self.labels) if label != DEFECT]

    @property
    def defects(self) -> list[int]:
        """The positions of the known defects."""
        return [position for position, label in enumerate(self.labels) if label == DEFECT]

    def count(self) -> dict[str, Any]:
        """Return the numbers of good pictures and of known defects."""
        return {"n_examples": len(self.good), "n_defects": len(self.defects)}

    def group_pictures(self) -> Tensor:
        """For each picture, return the first of its near copies. They are left out together."""
        groups = torch.arange(len(self.labels), device=self.owners.device)
        compared = self.outlines.any(1).nonzero()[:, 0]
        one_class = torch.zeros(len(compared))
        groups[compared] = compared[group_near_copies(self.outlines[compared], one_class)]
        return groups

    def count_parts(self) -> int:
        """Return the number of good pictures, if near copies count once."""
        return len(self.group_pictures()[self.good].unique())

    def count_parts_behind_threshold(self) -> int:
        """Return the number of checked parts after a calibration, and else of the bank's own."""
        return self.n_checked_parts or self.count_parts()

    def count_parts_among(self, outlines: Tensor) -> int:
        """Return the number of other pictures, given by their outlines, if near copies count once.

        The pictures may all show one part. So the bank says how near two different parts can be.
        """
        parts = self.outlines[self.group_pictures()[self.good].unique()]
        if len(parts) > 1:
            gaps = torch.cdist(parts, parts).fill_diagonal_(torch.inf).amin(1)
            limit = _GAP_OF_ONE_PART * gaps.median()
            is_repeat = [
                (torch.cdist(outline[None], outlines[:row]) < limit).any()
                for row, outline in enumerate(outlines)
            ]
            outlines = outlines[~torch.stack(is_repeat)]
        return len(group_near_copies(outlines, torch.zeros(len(outlines))).unique())

    def embed_nothing(self) -> Tensor:
        """Return the tiles of no pictures."""
        return self.embeddings[:0, None, None, None]

    def without(self, positions: Collection[int]) -> Self:
        """Also drop what describes the pictures. The other scores are not computed again."""
        others = sorted(set(range(len(self.labels))) - set(positions))
        changes: dict[str, Any] = {name: getattr(self, name)[others] for name in _PER_PICTURE}
        stays = [row for row, position in enumerate(self.defects) if position not in positions]
        return replace(super().without(positions), defect_tiles=self.defect_tiles[stays], **changes)

    def extended(self, batches: Iterable[Examples]) -> Self:
        """Add batches of pictures, each with its ``(n, h, w, D)`` tiles. The bank stays small."""
        bank = self
        waiting: list[Examples] = []
        for batch in batches:
            if DEFECT in batch.labels:
                bank = bank._with_defects(batch)
            elif batch.labels:
                waiting.append(batch)
            n_values = sum(each.embeddings.numel() for each in waiting)
            n_patches = n_values // sum(batch.widths)
            is_enough = n_patches >= _MAX_WAITING_PATCHES or n_values >= _MAX_WAITING_VALUES
            if is_enough and len(bank.labels) + sum(len(each.labels) for each in waiting) >= 2:
                bank = bank._with_good(waiting)
                waiting.clear()
        return bank._with_good(waiting) if waiting else bank

    def _append(self, batches: Sequence[Examples]) -> Self:
        """List new pictures, whose scores are not known yet. Only good ones add patches."""
        flat = []
        sizes = []
        outlines = []
        for batch in batches:
            n_patches = 0 if DEFECT in batch.labels else batch.embeddings.shape[1:4].numel()
            patches = batch.embeddings.flatten(1, 3)[:, :n_patches].flatten(0, 1)
            owners = batch.owners.repeat_interleave(n_patches)
            flat.append(replace(batch, embeddings=patches, owners=owners))
            sizes += [n_patches] * len(batch.labels)
            outline = make_outlines(batch.embeddings)
            outlines.append(outline if n_patches > 0 else torch.zeros_like(outline))
        new = {
            "scores": patches.new_zeros(len(sizes)),
            "discounts": patches.new_zeros(len(sizes)),
            "sizes": owners.new_tensor(sizes),
            "outlines": torch.cat(outlines),
            "signatures": patches.new_zeros(len(sizes), 3, patches.shape[1]),
        }
        changes: dict[str, Any] = {
            name: torch.cat([getattr(self, name).to(new[name]), new[name]]) for name in _PER_PICTURE
        }
        return replace(super().extended(flat), **changes)

    def _with_defects(self, batch: Examples) -> Self:
        if len(self.defects) + len(batch.labels) > MAX_DEFECTS:
            raise ValueError(
                f"a detector learns at most {MAX_DEFECTS} defects; pass fewer, or fit a classifier"
            )
        if not self.outlines[self.good].any(1).all():
            raise ValueError(
                "this detector's file does not describe its good pictures well enough to learn "
                "defects; fit it again on the good pictures and the defects"
            )
        worst_tiles = []
        for tiles in batch.embeddings:
            scores, _ = score_tiles(self.measure_tiles(tiles.flatten(1, 2)))
            worst_tiles.append(tiles[scores.argmax()])
        new = torch.stack(worst_tiles)
        return replace(
            self._append([batch]), defect_tiles=torch.cat([self.defect_tiles.to(new), new])
        )

    def _with_good(self, batches: Sequence[Examples]) -> Self:
        """Add the patches of new pictures, score all pictures, and thin the bank."""
        tile_size = batches[0].embeddings.shape[2:4].numel()
        everything = self._append(batches)
        groups = everything.group_pictures()
        counts = everything.owners.bincount(minlength=len(groups)).tolist()
        sizes = [size or tile_size for size in everything.sizes.tolist()]  # 0 means unknown.
        whole = [owner for owner in everything.good if counts[owner] == sizes[owner]]
        partial = [owner for owner in everything.good if 0 < counts[owner] < sizes[owner]]
        folds = _deal_into_folds(whole, groups, draw_lots(everything.outlines))
        if len(everything.good) == 1:
            folds = []  # There is no other picture to score this one by.
        # The empty fold leaves no picture out, so it gives the final bank.
        bank, *fold_banks = everything._thin_without_each([[], *folds])

        scores = everything.scores.clone()
        discounts = everything.discounts.clone()
        signatures = everything.signatures.clone()
        for fold, fold_bank in zip(folds, fold_banks, strict=True):
            for owner in fold:
                tiles = everything.embeddings[everything.owners == owner].unflatten(
                    0, (-1, tile_size)
                )
                is_left_out = groups == groups[owner]
                distances = fold_bank.measure_tiles(tiles, is_left_out)
                tile_scores, tile_discounts = score_tiles(distances)
                worst = tile_scores.argmax()
                scores[owner] = tile_scores[worst]
                discounts[owner] = tile_discounts[worst]
                signatures[owner] = fold_bank.sign(tiles[worst], distances[worst], is_left_out)
        for owner in partial:
            # Only the most unusual patches of this picture are left, so it cannot be scored again.
            # But if even those have come nearer to the bank, all its distances shrink as much.
            patches = everything.embeddings[everything.owners == owner]
            farthest = bank.measure_distances(patches, groups == groups[owner]).max()
            shrinkage = (farthest / (scores[owner] + discounts[owner])).clamp_max(1)
            scores[owner] *= shrinkage
            discounts[owner] *= shrinkage
        return replace(bank, scores=scores, discounts=discounts, signatures=signatures)

    def scored_by_copies(self, tiles: Tensor) -> Self:
        """Score the only picture by the ``(n, P, D)`` tiles of its changed copies."""
        distances = self.measure_tiles(tiles)
        scores, discounts = score_tiles(distances)
        worst = scores.argmax(0, keepdim=True)
        return replace(
            self,
            scores=_PARTS_OVER_COPIES * scores[worst],
            discounts=_PARTS_OVER_COPIES * discounts[worst],
            signatures=self.sign(tiles[worst], distances[worst]),
        )

    def measure_tiles(self, tiles: Tensor, is_left_out: Tensor | None = None) -> Tensor:
        """Like :meth:`measure_distances` for ``(n, P, D)`` patches, but in little memory."""
        parts = tiles.split(TILES_AT_ONCE)
        return torch.cat([self.measure_distances(part, is_left_out) for part in parts])

    def sign(self, tiles: Tensor, distances: Tensor, is_left_out: Tensor | None = None) -> Tensor:
        """Map ``(*, P, D)`` patches with their distances to the ``(*, 3, D)`` signatures."""
        worst_rows = _find_worst(distances).indices.unsqueeze(-1)
        worst = tiles.gather(-2, worst_rows.expand(*worst_rows.shape[:-1], tiles.shape[-1]))
        nearest = [
            good[closeness.argmax(-1)] for _, good, closeness in self._compare(worst, is_left_out)
        ]
        differences = worst - torch.cat(nearest, -1)
        squares = differences.square().mean(-2).clamp_min(_MIN_DISTANCE**2)
        depths = squares.split(list(self.widths), -1)
        profile = torch.cat([depth / depth.mean(-1, keepdim=True) for depth in depths], -1)
        return torch.stack([differences.mean(-2), tiles.mean(-2), profile], -2)

    def measure_distances(self, queries: Tensor, is_left_out: Tensor | None = None) -> Tensor:
        """Return the ``(*,)`` distances of ``(*, D)`` patches. A mask may leave pictures out."""
        distances = [
            squared_lengths(query) / 2 - self._average_two_pictures(closeness)
            for query, _, closeness in self._compare(queries, is_left_out)
        ]
        logarithms = torch.stack(distances).clamp_min(_MIN_DISTANCE).log()
        return logarithms.mean(0).exp()

    def _compare(
        self, queries: Tensor, is_left_out: Tensor | None
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """For each depth, yield the queries, the good patches, and how close each pair is."""
        query_depths = queries.split(list(self.widths), -1)
        good_depths = self.embeddings.to(queries.dtype).split(list(self.widths), -1)
        for query, good in zip(query_depths, good_depths, strict=True):
            # At length 1, one minus the cosine is half of the squared distance. The latter is also
            # right for a patch of zeros, which a ReLU can give.
            offsets = -squared_lengths(good) / 2
            if is_left_out is not None:
                offsets = offsets.masked_fill(is_left_out[self.owners], -torch.inf)
            with full_precision(query.device):
                closeness = functional.linear(query, good, offsets)
            yield query, good, closeness

    def _average_two_pictures(self, closeness: Tensor) -> Tensor:
        """Average the highest of ``(*, M)`` values with the highest one from another picture."""
        first, rows = closeness.max(-1)
        owners = self.owners.int()  # These are faster to compare than 64 bits.
        is_same_picture = owners == owners[rows].unsqueeze(-1)
        second = closeness.masked_fill_(is_same_picture, -torch.inf).amax(-1)
        has_no_second = second == -torch.inf
        return torch.where(has_no_second, first, (first + second) / 2)

    def _thin_without_each(self, folds: Sequence[Sequence[int]]) -> list[Self]:
        """Return a bank that is small enough for each fold, chosen without that fold's pictures.

        Taking a picture out after the choice would not do. Its patches have displaced the similar
        patches of other pictures, so it would look more unusual than a new picture does.
        """
        capacity = min(_MAX_PATCHES, _MAX_VALUES // self.embeddings.shape[1])
        if len(self.embeddings) <= capacity:
            return [self] * len(folds)
        # The patches that were chosen before come first, and all of them stay candidates.
        lots = draw_lots(self.embeddings)
        lots[:capacity] = 0
        rows = lots.argsort(stable=True)[:_MAX_CANDIDATES].sort().values
        patches = self.embeddings[rows]
        owners = self.owners[rows]
        on_cpu = owners.cpu()
        is_allowed = torch.stack([~torch.isin(on_cpu, on_cpu.new_tensor(fold)) for fold in folds])
        masks = choose_distinct(patches, capacity, is_allowed).to(patches.device)
        return [replace(self, embeddings=patches[mask], owners=owners[mask]) for mask in masks]


def _deal_into_folds(pictures: list[int], groups: Tensor, lots: Tensor) -> list[list[int]]:
    """Give near copies one fold. The order in which the pictures came makes no difference."""
    folds: dict[int, list[int]] = {}
    group_numbers: dict[int, int] = {}
    group_of = groups.tolist()
    for picture in sorted(pictures, key=lots.tolist().__getitem__):
        number = group_numbers.setdefault(group_of[picture], len(group_numbers))
        folds.setdefault(number % _N_FOLDS, []).append(picture)
    return list(folds.values())


def make_outlines(tiles: Tensor) -> Tensor:
    """Map ``(B, n, h, w, D)`` patches to short vectors that keep the distances between pictures."""
    on_cpu = tiles.flatten(1, 2).detach().cpu().float().permute(0, 3, 1, 2)
    pooled = functional.adaptive_avg_pool2d(on_cpu, _OUTLINE_SIDE).flatten(1)
    # Each value is added to one random feature, with a random sign. This is a count sketch.
    generator = np.random.RandomState(0)  # Its numbers never change, and stored models need them.
    features = torch.from_numpy(generator.randint(_OUTLINE_WIDTH, size=pooled.shape[1]))
    signs = torch.from_numpy(generator.choice([-1, 1], pooled.shape[1]))
    outlines = pooled.new_zeros(len(pooled), _OUTLINE_WIDTH).index_add(1, features, pooled * signs)
    return outlines.to(tiles)


def choose_distinct(patches: Tensor, n_kept: int, is_allowed: Tensor) -> Tensor:
    """Mark patches that are spread as widely as possible, once for each row of ``is_allowed``.

    This is the greedy choice of PatchCore (Roth et al., 2022): each next patch is the farthest one
    from those chosen so far. So the rare looks of good parts are kept, and repeats are dropped.
    Both masks are ``(K, M)``, and on the CPU.

    Example:
        >>> patches = torch.tensor([[0.0], [0.1], [5.0], [5.1], [2.0]])
        >>> choose_distinct(patches, 3, torch.ones(1, 5, dtype=torch.bool))
        tensor([[ True, False, False,  True,  True]])
    """
    points = patches.detach().cpu().float()
    if points.shape[1] > _PROJECTED_WIDTH:
        generator = torch.Generator().manual_seed(0)
        shape = (points.shape[1], _PROJECTED_WIDTH)
        directions = torch.randn(shape, generator=generator, dtype=points.dtype, device="cpu")
        points = points @ directions
    points = points - points.mean(0)
    lengths = squared_lengths(points)
    columns = points.T.contiguous()

    # A patch that is chosen or not allowed has the distance -inf, so that it is not chosen again.
    # The others start farther away than any patch is, and farthest if they are far from the mean.
    to_chosen = torch.where(is_allowed, lengths + 4 * lengths.max() + 1, -torch.inf)
    for _ in range(n_kept):
        farthest = torch.from_numpy(to_chosen.numpy().argmax(1))  # NumPy's is faster.
        to_new = torch.addmm(lengths, points[farthest], columns, alpha=-2)
        to_new += lengths[farthest, None]
        torch.minimum(to_chosen, to_new, out=to_chosen)
        to_chosen.scatter_(1, farthest[:, None], -torch.inf)
    return to_chosen.isneginf() & is_allowed
