"""What a detector needs on a real line: a steady threshold, known defects, and long pictures."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import need_onnx_export
from parts import make_part, patch_encoder, save_parts
from PIL import Image
from scipy import stats
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.testing import assert_close

import fewshot
from fewshot import anomalies, fitting
from fewshot.anomalies._threshold import estimate_threshold
from fewshot.datasets import Preprocess

pytestmark = pytest.mark.filterwarnings("ignore:.*can only place a threshold")
FIT = ["--anomalies", "--encoder", "conv4-cifar-fs", "--out", "m.pt"]


@pytest.mark.parametrize(
    ("n", "asked"), [(5, 0.05), (20, 0.05), (20, 0.01), (60, 0.05), (200, 0.1)]
)
def test_the_threshold_gives_about_the_rate_that_was_asked(n, asked):
    curve = stats.lognorm(0.2)
    samples = curve.rvs((400, n), random_state=0)
    rates = [curve.sf(estimate_threshold(scores, asked, n)) for scores in samples]
    assert np.mean(rates) == pytest.approx(asked, rel=0.6)


def test_two_odd_pictures_do_not_decide_the_threshold():
    usual = np.linspace(0.14, 0.20, 18).tolist()
    assert 0.2 < estimate_threshold([*usual, 0.27, 0.30], 0.05, 20) < 0.21


def test_a_score_of_zero_does_not_raise_the_threshold():
    usual = np.linspace(0.14, 0.20, 19).tolist()
    assert 0.2 < estimate_threshold([0, *usual], 0.05, 20) < 0.23


def test_adding_the_look_of_an_odd_picture_gives_the_threshold_of_a_new_fit():
    usual = 3 + torch.randn(12, 16, 20, 20)
    odd = 3 * torch.randn(1, 16, 1, 1) + torch.randn(6, 16, 20, 20) / 2
    detector = anomalies.fit(torch.cat([usual, odd[:1]]), encoder=nn.Identity()).add(odd[1:])
    fresh = anomalies.fit(torch.cat([usual, odd]), encoder=nn.Identity())
    assert detector.threshold == pytest.approx(fresh.threshold, rel=0.25)


def test_a_detector_that_started_from_one_large_picture_learns_defects():
    good = [make_part(seed, size=(256, 256)) for seed in range(6)]
    known, new = (make_part(seed, (0.5, 0.5), (256, 256)) for seed in (50, 51))
    detector = anomalies.fit(good[:1], encoder=patch_encoder(), image_size=256).add(good[1:])
    assert detector.add(defects=[known]).predict([new]).item()


def test_known_defects_only_ever_lower_the_false_alarms():
    good = np.linspace(0.14, 0.20, 20).tolist()
    plain = estimate_threshold(good, 0.05, 20)
    assert estimate_threshold(good, 0.05, 20, [0.15, 0.9]) == plain
    assert plain < estimate_threshold(good, 0.05, 20, [0.22, 0.9]) < 0.22
    assert estimate_threshold(good, 0.05, 20, [9]) == pytest.approx(
        estimate_threshold(good, 0.01, 20)
    )


def test_known_defects_bring_out_their_kind_and_leave_other_kinds_visible():
    def draw(n, channel=None, strength=0.0):
        pictures = 3 + torch.randn(n, 24, 6, 6)
        if channel is not None:
            pictures[:, channel, 2, 3] += strength
        return pictures

    good, new, faint, other = draw(20), draw(200), draw(200, 0, 6), draw(200, 1, 12)

    def measure(**options):
        detector = anomalies.fit(good, encoder=nn.Identity(), **options)
        truth = [0] * 200 + [1] * 200
        aurocs = [
            roc_auc_score(truth, detector.anomaly_scores(torch.cat([new, each])))
            for each in (faint, other)
        ]
        return *aurocs, detector.predict(new).float().mean()

    before, after = measure(), measure(defects=draw(5, 0, 9))
    assert after[0] > before[0] + 0.03
    assert after[1] > before[1] - 0.01
    assert after[2] < 0.15


@pytest.mark.slow
def test_defects_are_added_stored_exported_and_removed(cli, tmp_path):
    save_parts(tmp_path / "good", range(9))
    save_parts(tmp_path / "bad/spot", [20, 21], (0.3, 0.7))
    save_parts(tmp_path / "new", [30])
    save_parts(tmp_path / "new", [31], (0.6, 0.4))
    cli("fit", "good", *FIT)
    plain = fewshot.load("m.pt").anomaly_scores("new")
    assert "9 good pictures and 2 defects" in cli(
        "fit", "--add", "--defects", "bad", "--out", "m.pt"
    )
    detector = fewshot.load("m.pt")
    at_once = anomalies.fit("good", defects="bad", encoder="conv4-cifar-fs")
    assert_close(detector.anomaly_scores("new"), at_once.anomaly_scores("new"))
    assert not torch.allclose(detector.anomaly_scores("new"), plain)
    assert_close(fitting.remove(at_once, "bad").anomaly_scores("new"), plain)
    save_parts(tmp_path / "bad/good", [22])
    assert "only the defects" in cli(
        "fit", "--add", "--defects", "bad", "--out", "m.pt", fails=True
    )

    need_onnx_export()
    cli("export", "m.pt", "m.onnx")
    served = fewshot.load("m.onnx").anomaly_scores("new")
    np.testing.assert_allclose(served, detector.anomaly_scores("new"), rtol=1e-3)


def test_one_picture_gives_a_rough_threshold_and_can_be_added_to():
    with pytest.warns(UserWarning, match="rough"):
        detector = anomalies.fit([make_part(0)], encoder=patch_encoder())
    new = [make_part(100), make_part(101, (0.3, 0.7))]
    good_score, defect_score = detector.anomaly_scores(new)
    assert 0 < detector.threshold < defect_score and good_score < defect_score
    others = [make_part(seed) for seed in range(1, 6)]
    at_once = anomalies.fit([make_part(0), *others], encoder=patch_encoder())
    assert detector.add(others).threshold == pytest.approx(at_once.threshold)


def test_removing_a_picture_gives_the_detector_that_never_saw_it(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("fewshot.anomalies._bank._MAX_PATCHES", 20)
    save_parts(tmp_path / "good", range(9))
    expected = anomalies.fit(sorted(Path("good").iterdir(), reverse=True), encoder="conv4-cifar-fs")
    save_parts(tmp_path / "good", [9], (0.5, 0.5))
    cli("fit", "good", *FIT)
    make_part(50).save("good/0.png")
    assert "0.png is not a known file" in cli(
        "fit", "good/9.png", "--remove", "--out", "m.pt", fails=True
    )
    make_part(0).save("good/0.png")
    cli("fit", "good/9.png", "--remove", "--out", "m.pt")
    assert fewshot.load("m.pt").threshold == pytest.approx(expected.threshold)
    assert_close(fewshot.load("m.pt").anomaly_scores("good"), expected.anomaly_scores("good"))


def test_calibrating_uses_checked_pictures_without_adding_them(cli, tmp_path):
    cli("fit", save_parts(tmp_path / "good", range(3)), *FIT)
    checked = save_parts(tmp_path / "checked/good", range(10, 40))
    scores = fewshot.load("m.pt").anomaly_scores(checked)
    cli("calibrate", "m.pt", "--data", checked, "--false-alarms", 0.2)
    detector = fewshot.load("m.pt")
    assert detector.threshold == pytest.approx(np.quantile(scores, 0.8, method="weibull"))
    assert_close(detector.anomaly_scores(checked), scores)

    save_parts(tmp_path / "checked/spot", [50], (0.5, 0.5))
    cli("calibrate", "m.pt", "--data", "checked")
    assert fewshot.load("m.pt").threshold >= detector.threshold
    assert "model's examples" in cli("calibrate", "m.pt", "--data", "good", fails=True)
    with pytest.warns(UserWarning, match="from the good pictures again"):
        detector.add(save_parts(tmp_path / "more", [5]))


def test_a_burst_of_one_part_cannot_calibrate():
    detector = anomalies.fit(3 + torch.randn(8, 16, 6, 6), encoder=nn.Identity())
    parts = 3 + torch.randn(6, 1, 16, 6, 6)
    bursts = parts + torch.randn(6, 10, 16, 6, 6) / 50
    with pytest.raises(ValueError, match="got 1 if near copies count once"):
        detector.calibrate(bursts[0])
    with pytest.warns(UserWarning, match="60 good pictures form 6 groups"):
        detector.calibrate(bursts.flatten(0, 1))


def test_defects_in_a_column_of_any_name_are_never_taken_for_good(cli, tmp_path):
    cli("fit", save_parts(tmp_path / "good", range(6)), *FIT)
    save_parts(tmp_path / "checked", range(10, 18))
    save_parts(tmp_path / "checked", range(18, 21), (0.5, 0.5))
    rows = [f"checked/{seed}.png,{'good' if seed < 18 else 'scratch'}\n" for seed in range(10, 21)]
    Path("checked.csv").write_text("path,verdict\n" + "".join(rows))
    flags = ("--label-column", "verdict")
    assert "every picture" in cli("fit", "checked.csv", *FIT, "--overwrite", fails=True)
    assert "every picture" in cli("fit", "checked.csv", *FIT, "--overwrite", *flags, fails=True)
    assert "--label-column" in cli("calibrate", "m.pt", "--data", "checked.csv", fails=True)
    cli("calibrate", "m.pt", "--data", "checked.csv", *flags)
    assert fewshot.load("m.pt").predict([f"checked/{seed}.png" for seed in range(18, 21)]).all()


def test_the_pixel_auroc_is_that_of_scikit_learn(cli, tmp_path):
    save_parts(tmp_path / "bottle/train/good", range(5))
    save_parts(tmp_path / "bottle/test/good", [7])
    save_parts(tmp_path / "bottle/test/spot", [8], (0.5, 0.5))
    mask = np.zeros((64, 64), bool)
    mask[28:36, 28:36] = True
    Path("bottle/ground_truth/spot").mkdir(parents=True)
    Image.fromarray(mask).save("bottle/ground_truth/spot/8_mask.png")
    assert "pixel AUROC" in cli("fit", "bottle", *FIT, "--image-size", 64)
    maps = fewshot.load("m.pt").heatmaps("bottle/test")
    expected = roc_auc_score(np.stack([np.zeros_like(mask), mask]).ravel(), maps.ravel())
    record = json.loads(cli("evaluate", "m.pt", "--data", "bottle", "--json"))
    assert record["pixel_auroc"] == pytest.approx(expected, abs=1e-3)


def make_strip(seed, defect_at=None, size=(4000, 400)):
    noise = np.random.default_rng(seed).normal(128, 8, (size[1], size[0], 3)).astype(np.uint8)
    strip = Image.fromarray(noise)
    if defect_at is not None:
        strip.paste((20, 20, 250), (*defect_at, defect_at[0] + 8, defect_at[1] + 8))
    return strip


@pytest.mark.slow
def test_a_small_defect_in_a_long_strip_is_found_at_its_place(tmp_path):
    need_onnx_export()
    encoder = nn.AvgPool2d(14)  # These are the patches and the size of the default encoder.
    encoder.preprocess = Preprocess(size=224)
    detector = anomalies.fit(
        [make_strip(seed) for seed in range(2)], encoder=encoder, image_size=400
    )
    fewshot.export.to_onnx(detector, tmp_path / "m.onnx")
    places = [(2717, 133), (3992, 392)]
    strips = [make_strip(9, place) for place in places] + [make_strip(9, size=(400, 500))]
    for model in (detector, fewshot.load(tmp_path / "m.onnx")):
        *defective, good = model.answers(strips)
        for answer, (left, top) in zip(defective, places, strict=True):
            assert answer.is_defect and answer.score > 10 * good.score
            peak = np.unravel_index(answer.heatmap.argmax(), (400, 4000))
            assert peak == pytest.approx((top + 4, left + 4), abs=10)
        assert good.heatmap.shape == (500, 400)
        assert model.heatmaps(strips).shape == (3, 400, 4000)
    with pytest.raises(ValueError, match="more than 20,000,000 pixels"):
        detector.predict([Image.new("RGB", (2000, 10))])
