"""Scoring pictures by the bank of good patches, and by how much they resemble known defects.

A tile's *signature* has three parts. Its *difference* says how its worst patches differ from their
nearest good ones. Its *look* is its mean patch. Its *profile* says which features hold most of the
squared differences. A tile's score rises if these parts resemble those of the known defects more
than those of the good pictures' worst tiles, and falls otherwise.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fewshot._core import full_precision, l2_normalize
from fewshot._fitted import Scorer, Solution
from fewshot._tiles import TILES_AT_ONCE
from fewshot.anomalies._bank import Bank, score_tiles

# These numbers were chosen on validation data.
_DIFFERENCE_WEIGHT = 0.45
_LOOK_WEIGHT = 0.1
_PROFILE_SMOOTHING = 1.5  # The values of a profile have the mean 1.


class _Parts(NamedTuple):
    """The parts of some signatures, ready to be compared."""

    difference: Tensor
    look: Tensor
    profile: Tensor


class PatchScorer(Scorer):
    """Gives each picture a score and heat maps. Its solution describes the known defects."""

    examples: Bank

    def __init__(self, examples: Bank, solution: Solution) -> None:
        super().__init__(examples, solution)
        if solution:
            good = examples.signatures[examples.good]
            self._mean_look = good[:, 1].mean(0)
            self._good = self._split(good)
            self._defects = self._split(solution["signatures"])

    @classmethod
    def solve(cls, bank: Bank) -> "PatchScorer":
        """Score the known defects by the good pictures that the bank has now."""
        if len(bank.defect_tiles) == 0:
            return cls(bank, {})
        tiles = bank.defect_tiles.flatten(1, 2)
        distances = bank.measure_tiles(tiles)
        scores, _ = score_tiles(distances)
        return cls(bank, {"scores": scores, "signatures": bank.sign(tiles, distances)})

    def score(self, embeddings: Tensor) -> dict[str, Tensor]:
        """Map ``(B, n, h, w, D)`` tiles to ``(B,)`` scores, and to their stacked maps."""
        parts = [self._score_tiles(tiles) for tiles in embeddings.split(TILES_AT_ONCE, 1)]
        scores, maps = (torch.cat(each, 1) for each in zip(*parts, strict=True))
        return {"scores": scores.amax(1), "heatmaps": maps.flatten(1, 2)}

    def _score_tiles(self, tiles: Tensor) -> tuple[Tensor, Tensor]:
        bank = self.examples
        distances = bank.measure_distances(tiles)
        scores, discounts = score_tiles(distances.flatten(2))
        maps = (distances - discounts[:, :, None, None]).relu()
        if self.solution:
            factors = self._weigh(bank.sign(tiles.flatten(2, 3), distances.flatten(2)))
            scores = scores * factors
            maps = maps * factors[:, :, None, None]
        assert bank.input_shape is not None
        return scores, functional.interpolate(maps, bank.input_shape[1:], mode="bilinear")

    def _split(self, signatures: Tensor) -> _Parts:
        difference, look, profile = signatures.unbind(-2)
        # The difference tells the kinds of defect apart best at the earliest depth.
        earliest = difference[..., : self.examples.widths[0]]
        return _Parts(l2_normalize(earliest), l2_normalize(look - self._mean_look), profile)

    def _weigh(
        self,
        signatures: Tensor,
        without_good: Tensor | None = None,
        without_defects: Tensor | None = None,
    ) -> Tensor:
        """Map ``(*, 3, D)`` signatures to factors. The masks leave some pictures out for each."""
        own = self._split(signatures)
        to_good = _measure_likeness(own, self._good, without_good)
        to_defects = _measure_likeness(own, self._defects, without_defects)
        good_profile = _average_profiles(self._good.profile, without_good)
        defect_profile = _average_profiles(self._defects.profile, without_defects)
        feature_weights = defect_profile / good_profile
        return (to_defects - to_good).exp() * (own.profile * feature_weights).mean(-1)

    def score_left_out(self) -> tuple[list[float], list[float]]:
        """Return the scores that the good pictures and the known defects would get as new ones."""
        bank = self.examples
        scores = bank.scores[bank.good]
        if not self.solution:
            return scores.tolist(), []
        groups = bank.group_pictures()[bank.good]
        scores = scores * self._weigh(bank.signatures[bank.good], groups[:, None] == groups)
        is_itself = torch.eye(len(bank.defects), dtype=torch.bool, device=scores.device)
        factors = self._weigh(self.solution["signatures"], without_defects=is_itself)
        return scores.tolist(), (self.solution["scores"] * factors).tolist()


def _measure_likeness(own: _Parts, known: _Parts, is_left_out: Tensor | None) -> Tensor:
    of_differences = _find_best_cosine(own.difference, known.difference, is_left_out)
    of_looks = _find_best_cosine(own.look, known.look, is_left_out)
    return _DIFFERENCE_WEIGHT * of_differences + _LOOK_WEIGHT * of_looks


def _average_profiles(profiles: Tensor, is_left_out: Tensor | None) -> Tensor:
    """Return the smoothed mean of ``(K, D)`` profiles. The mean of no profile is flat."""
    if is_left_out is None:
        return profiles.mean(0) + _PROFILE_SMOOTHING
    weights = (~is_left_out).to(profiles)
    n_profiles = weights.sum(1, keepdim=True)
    means = torch.where(n_profiles > 0, weights @ profiles / n_profiles, 1)
    return means + _PROFILE_SMOOTHING


def _find_best_cosine(rows: Tensor, known: Tensor, is_left_out: Tensor | None) -> Tensor:
    with full_precision(rows.device):
        cosines = rows @ known.to(rows.dtype).T
    if is_left_out is not None:
        cosines = cosines.masked_fill(is_left_out, 0)
    return cosines.amax(-1)
