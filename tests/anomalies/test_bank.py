"""The bank of good patches, against plain loops."""

import pytest
import torch
from torch.nn.functional import cosine_similarity, normalize
from torch.testing import assert_close

from fewshot._fitted import Examples
from fewshot.anomalies import _bank
from fewshot.anomalies._bank import Bank, align_depths, choose_distinct

WIDTHS = [3, 5]


def random_pictures(n_pictures, n_positions=150):
    depths = [normalize(torch.randn(n_pictures, n_positions, width), dim=2) for width in WIDTHS]
    return torch.cat(depths, 2)


def add(bank, pictures):
    n = len(pictures)
    batch = {"owners": torch.arange(n), "labels": [()] * n, "sources": [None] * n, "widths": WIDTHS}
    return bank.extended([Examples(embeddings=pictures[:, None, None], **batch)])


def join_depths(grids):
    return torch.cat(align_depths(grids), -1)


def looped_score(picture, others):
    """For 150 patches, the worst 1% are two."""
    distances = []
    for patch in picture:
        per_depth = []
        for part, good in zip(patch.split(WIDTHS), others.split(WIDTHS, 2), strict=True):
            per_picture = cosine_similarity(part, good, dim=-1).amax(1)
            per_depth.append(1 - sum(sorted(per_picture)[-2:]) / 2)
        distances.append((per_depth[0] * per_depth[1]).sqrt())
    return sum(sorted(distances)[-2:]) / 2 - 0.5 * sum(distances) / len(distances)


@pytest.mark.parametrize("sizes", [[4], [2, 1, 1]])
def test_each_picture_is_scored_by_the_others_however_they_arrive(sizes):
    pictures = random_pictures(4)
    bank = Bank()
    for part in pictures.split(sizes):
        bank = add(bank, part)
    expected = [looped_score(pictures[i], pictures[torch.arange(4) != i]) for i in range(4)]
    assert_close(bank.scores, torch.stack(expected))


def test_a_full_bank_keeps_its_size_and_the_rare_patches(monkeypatch):
    monkeypatch.setattr(_bank, "_MAX_PATCHES", 20)
    pictures = random_pictures(1, 1) + 0.01 * torch.randn(30, 10, 8)
    rare = -pictures[0, 0]
    pictures[3, 7] = rare
    bank = Bank()
    for part in pictures.split(10):
        bank = add(bank, part)
        assert len(bank.embeddings) == 20
    assert len(bank.scores) == 30
    assert bank.owners[(bank.embeddings == rare).all(1)].tolist() == [3]
    assert int(bank.scores.argmax()) == 3

    # More pictures with the rare patch make the first one ordinary.
    similar = torch.stack([pictures[3] * 1.3, pictures[3] * 0.7])
    assert add(bank, similar).scores[3] < bank.scores[3] / 4


def test_wide_patches_are_chosen_from_every_cluster_and_none_twice():
    patches = torch.randn(5, 300).repeat(4, 1)
    is_allowed = torch.stack([torch.arange(20) >= 0, torch.arange(20) >= 13])
    for mask in choose_distinct(patches, 5, is_allowed):
        assert sorted((mask.nonzero()[:, 0] % 5).tolist()) == [0, 1, 2, 3, 4]
    many, all_allowed = choose_distinct(patches, 12, is_allowed)
    assert many.sum() == 12
    assert torch.equal(all_allowed, is_allowed[1])


def test_a_patch_of_zeros_matches_another():
    patches = torch.tensor([[0.0, 0.0], [1.0, 0.0]])
    one_picture = Bank(embeddings=patches, owners=torch.tensor([0, 0]), widths=[2])
    lowest = pytest.approx(_bank._MIN_DISTANCE, rel=1e-4)
    assert one_picture.measure_distances(patches).tolist() == [lowest, lowest]


def test_grids_of_other_sizes_are_joined_in_place_and_large_ones_are_pooled():
    fine, middle, coarse = (torch.ones(1, 2, side, side) for side in (9, 4, 2))
    fine[0, 0, 8, 0] = -50  # This is in the last row, which does not fill a window.
    joined = join_depths([fine, middle, coarse])
    assert joined.shape == (1, 4, 4, 6)
    assert (joined[0, :, :, 0] < 0).nonzero().tolist() == [[3, 0]]
    assert join_depths([torch.ones(1, 2, 128, 64)]).shape == (1, 32, 16, 2)
