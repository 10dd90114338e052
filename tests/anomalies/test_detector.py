"""The anomaly detector in Python."""

import pickle

import numpy as np
import pytest
import torch
from helpers import ROOT
from parts import make_part, patch_encoder, save_parts
from PIL import ExifTags, Image, ImageOps
from torch import nn
from torch.testing import assert_close

import fewshot
from fewshot import anomalies
from fewshot.anomalies import _bank, draw_heatmap
from fewshot.datasets import ImageFolder, Preprocess

GOOD = [make_part(seed) for seed in range(20)]
NEW = [make_part(100), make_part(101, (0.3, 0.7))]


@pytest.fixture
def detector():
    return anomalies.fit(GOOD, encoder=patch_encoder())


def find_peak(values):
    """Return the centre of the highest values, as shares of the width and the height."""
    values = np.asarray(values)
    rows, columns = np.nonzero(values >= 0.9 * values.max())
    return (columns.mean() + 0.5) / values.shape[1], (rows.mean() + 0.5) / values.shape[0]


def test_the_methods_agree_and_the_users_encoder_stays_as_it_is():
    encoder = patch_encoder()
    detector = anomalies.fit(GOOD, encoder=encoder)
    assert encoder.preprocess.resize == 48 and encoder.training
    assert detector.predict(NEW).tolist() == [False, True]
    answers = list(detector.answers(NEW))
    assert [answer.is_defect for answer in answers] == [False, True]
    assert [answer.score for answer in answers] == detector.anomaly_scores(NEW).tolist()
    np.testing.assert_array_equal([answer.heatmap for answer in answers], detector.heatmaps(NEW))
    assert detector.predict([]).shape == (0,)
    assert detector.heatmaps([]).shape == (0, 32, 32)


def test_a_picture_that_is_wrong_everywhere_fails(detector):
    assert detector.predict([Image.new("RGB", (64, 64), (20, 20, 250))]).tolist() == [True]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_the_map_lines_up_with_the_picture_that_a_person_sees(detector, tmp_path, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    path = tmp_path / "part.png"
    make_part(100, (1 / 16, 5 / 16), size=(160, 48)).save(path, exif=exif)
    seen = np.asarray(ImageOps.exif_transpose(Image.open(path)), float)
    defect_at = find_peak(seen[..., 2] - seen[..., 0])

    (heatmap,) = detector.heatmaps([path])
    assert find_peak(heatmap) == pytest.approx(defect_at, abs=0.04)
    drawn = np.asarray(draw_heatmap(path, heatmap, float(heatmap.max()) / 1.5), float)
    assert drawn.shape == seen.shape
    assert find_peak(np.abs(drawn - seen).sum(2)) == pytest.approx(defect_at, abs=0.04)


def test_the_colours_depend_on_the_threshold_and_not_on_the_map():
    picture = Image.new("RGB", (4, 4), (100, 100, 100))

    def color(value):
        return draw_heatmap(picture, np.full((2, 2), value), 0.2).getpixel((0, 0))

    assert color(0.16) == (100, 100, 100)
    red, green, blue = color(0.2)
    assert min(red, green) > 140 and blue < 70
    red, green, blue = color(0.3)
    assert red > 170 and max(green, blue) < 50
    assert color(1.9) == color(0.3)


@pytest.mark.slow
@pytest.mark.parametrize("capacity", [4096, 150], ids=["whole", "thinned"])
def test_the_rate_of_false_alarms_is_the_one_asked_for(monkeypatch, capacity):
    monkeypatch.setattr(_bank, "_MAX_PATCHES", capacity)
    monkeypatch.setattr(_bank, "_MAX_WAITING_PATCHES", 384)
    rates = []
    for _ in range(20):
        pictures = torch.randn(140, 6, 4, 4)
        detector = anomalies.fit(pictures[:40], encoder=nn.Identity(), false_alarms=0.2)
        rates.append(detector.predict(pictures[40:]).float().mean())
    assert np.mean(rates) == pytest.approx(0.2, abs=0.05)


def test_too_few_pictures_are_reported():
    with pytest.warns(UserWarning, match="about 20% of false alarms; 5 are needed for 5%"):
        anomalies.fit(GOOD[:4], encoder=patch_encoder())


def test_adding_equals_fitting_and_repeats_count_once(detector):
    grown = anomalies.fit(GOOD[:9], encoder=patch_encoder(), false_alarms=0.1)
    with pytest.warns(UserWarning, match="count only once; there are 4"):
        grown.add(GOOD[5:])
    grown.false_alarms = 0.05
    assert grown.threshold == pytest.approx(detector.threshold, abs=1e-6)
    assert_close(grown.heatmaps(NEW), detector.heatmaps(NEW))


def test_a_failed_change_leaves_nothing_behind(detector, tmp_path, monkeypatch):
    monkeypatch.setattr(_bank, "_MAX_WAITING_PATCHES", 1)
    more = save_parts(tmp_path, range(30, 40), (0.3, 0.7))
    (more / "z.png").write_bytes(b"broken")
    before = pickle.dumps(detector)
    with pytest.raises(ValueError, match=r"z\.png"):
        detector.add(more)
    assert detector.threshold == pickle.loads(before).threshold
    assert detector.predict(NEW).tolist() == [False, True]
    assert [answer.error is None for answer in detector.answers([more])] == [True] * 10 + [False]


def test_a_defect_among_the_good_pictures_is_the_first_suspect(tmp_path):
    save_parts(tmp_path / "good", range(19))
    save_parts(tmp_path / "good", [19], (0.5, 0.5))
    files = ImageFolder(tmp_path, patch_encoder().preprocess)
    (name, _), *others = anomalies.fit(files, encoder=patch_encoder()).suspects()
    assert name == str(tmp_path / "good/19.png")
    assert len(others) < 3


@pytest.mark.slow
def test_the_report_agrees_with_the_scores(detector):
    from sklearn.metrics import roc_auc_score

    pictures = [make_part(seed) for seed in range(100, 160)] + NEW[1:] + GOOD[:1]
    labels = ["Good"] * 50 + ["unseen"] * 10 + ["spot", "Good"]
    with pytest.raises(ValueError, match="input 61 is an example"):
        detector.report(pictures, labels)
    pictures[-1] = make_part(99)
    report = detector.report(pictures, labels)
    is_defect = np.array(labels) != "Good"
    failed = detector.predict(pictures).numpy()
    assert report.auroc == pytest.approx(
        roc_auc_score(is_defect, detector.anomaly_scores(pictures))
    )
    assert report.counts == {"Good": 51, "spot": 1, "unseen": 10}
    assert report.caught == {"spot": 1, "unseen": failed[50:60].mean()}
    assert report.false_alarms == failed[~is_defect].mean()
    assert {name for name, _, _ in report.missed} == set(np.flatnonzero(is_defect & ~failed))
    with pytest.raises(ValueError, match="label of the good pictures 'good'"):
        detector.report(NEW, ["fine", "spot"])


def test_the_stored_file_of_version_1_opens_whole():
    detector = fewshot.load(ROOT / "tests/format-1/detector.pt")
    images = torch.arange(2 * 3 * 32 * 32).view(2, 3, 32, 32).sqrt().mul(3).sin()
    assert detector.anomaly_scores(images).tolist() == pytest.approx(
        [0.0024996, 0.0024675], rel=0.01
    )
    assert detector.threshold == pytest.approx(0.00051607, rel=0.01)


def test_bad_arguments_are_explained(detector):
    with pytest.raises(ValueError, match="already tensors"):
        anomalies.fit(torch.rand(3, 3, 8, 8), encoder=nn.Identity(), image_size=64)
    with pytest.raises(ValueError, match="between 0 and 1"):
        anomalies.fit(GOOD, false_alarms=5)
    with pytest.raises(ValueError, match="resize them"):
        detector.predict(torch.rand(1, 3, 16, 16))
    with pytest.raises(ValueError, match="NaN"):
        detector.predict(torch.full((1, 3, 32, 32), torch.nan))


def test_a_detector_that_learned_from_tensors_sees_the_whole_of_a_picture():
    whole = Preprocess(size=32, keep_aspect=False, resize=None)
    tensors = torch.stack([whole(make_part(seed)) for seed in range(20)])
    detector = anomalies.fit(tensors, encoder=patch_encoder())
    (score,) = detector.anomaly_scores([make_part(99, defect_at=(0.07, 0.07))])
    assert score > 5 * detector.threshold
