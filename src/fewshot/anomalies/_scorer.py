"""Scoring pictures by the bank of good patches, and by how much they resemble known defects.

A tile's *signature* has two parts: how its worst patches differ from their nearest good ones, and
its mean patch. A tile's score rises if its signature is nearer to that of a known defect than to
that of any good picture's worst tile, and falls otherwise.
"""

import torch
from torch import Tensor
from torch.nn import functional

from fewshot._core import full_precision, l2_normalize
from fewshot._fitted import Scorer, Solution
from fewshot._tiles import TILES_AT_ONCE
from fewshot.anomalies._bank import Bank, score_tiles

# For each part of a signature, the cosine to the nearest good picture is subtracted from that to
# the nearest defect. These weights on the two differences were chosen on validation data.
_PART_WEIGHTS = (0.4, 0.15)


class PatchScorer(Scorer):
    """Gives each picture a score and heat maps. Its solution describes the known defects."""

    examples: Bank

    def __init__(self, examples: Bank, solution: Solution) -> None:
        super().__init__(examples, solution)
        if solution:
            good = examples.signatures[examples.good]
            self._centre = good.mean(0)
            self._centre[0] = 0  # The first part is a difference already.
            self._good = l2_normalize(good - self._centre)
            self._defects = l2_normalize(solution["signatures"] - self._centre)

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

    def _weigh(
        self,
        signatures: Tensor,
        without_good: Tensor | None = None,
        without_defects: Tensor | None = None,
    ) -> Tensor:
        """Map ``(*, 2, D)`` signatures to factors. The masks leave some pictures out for each."""
        centred = l2_normalize(signatures - self._centre)
        exponent = torch.zeros_like(signatures[..., 0, 0])
        for part, weight in enumerate(_PART_WEIGHTS):
            to_good = _find_best_cosine(centred[..., part, :], self._good[:, part], without_good)
            defects = self._defects[:, part]
            to_defects = _find_best_cosine(centred[..., part, :], defects, without_defects)
            exponent = exponent + weight * (to_defects - to_good)
        return exponent.exp()

    def score_left_out(self) -> tuple[list[float], list[float]]:
        """Return the scores that the good pictures and the known defects would get as new ones."""
        bank = self.examples
        scores = bank.scores[bank.good]
        if not self.solution:
            return scores.tolist(), []
        groups = bank.group_pictures()[bank.good]
        scores = scores * self._weigh(bank.signatures[bank.good], groups[:, None] == groups)
        is_itself = torch.eye(len(self._defects), dtype=torch.bool, device=scores.device)
        factors = self._weigh(self.solution["signatures"], without_defects=is_itself)
        return scores.tolist(), (self.solution["scores"] * factors).tolist()


def _find_best_cosine(rows: Tensor, known: Tensor, is_left_out: Tensor | None) -> Tensor:
    with full_precision(rows.device):
        cosines = rows @ known.to(rows.dtype).T
    if is_left_out is not None:
        cosines = cosines.masked_fill(is_left_out, 0)
    return cosines.amax(-1)
