"""The precision target, and reports that withhold answers."""

import csv
import io
import json

import numpy as np
import pytest
import torch
from helpers import clusters, need_onnx_export
from scipy.stats import binomtest

import fewshot
from fewshot import runtime
from fewshot.export import to_onnx

pytestmark = pytest.mark.filterwarnings("ignore:.*can only place a threshold")
ROWS, LABELS = clusters(8, 400, spread=1.6)
CHECKED = ROWS[80:580], LABELS[80:580]
TEST = ROWS[1000:], LABELS[1000:]


@pytest.fixture
def classifier():
    return fewshot.fit(ROWS[:80], LABELS[:80])


def precision_and_share(classifier, rows, labels):
    pairs = zip(classifier.predict(rows, reject=True), labels.tolist(), strict=True)
    is_right = [answer == label for answer, label in pairs if answer is not None]
    return np.mean(is_right), len(is_right) / len(rows)


@pytest.mark.parametrize("target", [0.9, 0.95])
def test_new_inputs_reach_the_target_and_the_promised_share(classifier, target):
    assert precision_and_share(classifier, *TEST)[0] < 0.85
    result = classifier.calibrate(*CHECKED, precision=target).precision_target
    assert result.answered == precision_and_share(classifier, *CHECKED)[1]
    interval = binomtest(round(500 * result.answered), 500).proportion_ci(method="wilson")
    assert result.answered_interval == pytest.approx(tuple(interval), abs=1e-4)
    assert precision_and_share(classifier, *TEST)[1] == pytest.approx(result.answered, abs=0.06)
    precisions = []
    for seed in range(10):
        rows, labels = clusters(8, 400, spread=1.3, seed=seed)
        model = fewshot.fit(rows[:80], labels[:80])
        model.calibrate(rows[80:580], labels[80:580], precision=target)
        precisions.append(precision_and_share(model, rows[580:], labels[580:])[0])
    assert target < np.mean(precisions) < target + 0.03


def test_checked_items_of_a_class_that_the_model_lacks_count_as_wrong(classifier):
    with pytest.warns(UserWarning, match="the model lacks 1 of these labels"):
        classifier.forget(7).calibrate(*CHECKED, precision=0.85)
    assert precision_and_share(classifier, *CHECKED)[0] >= 0.85


def test_a_target_that_cannot_be_set_changes_nothing(classifier):
    before = classifier.calibration
    with pytest.raises(ValueError, match=r"15 checked items are too few.*at least 19"):
        classifier.calibrate(CHECKED[0][:15], CHECKED[1][:15], precision=0.95)
    with pytest.raises(ValueError, match=r"out of reach.*highest target"):
        classifier.calibrate(CHECKED[0], CHECKED[1].roll(1), precision=0.95)
    with pytest.raises(ValueError, match="needs checked inputs"):
        classifier.calibrate(precision=0.95)
    with pytest.raises(ValueError, match="between 0 and 1"):
        classifier.calibrate(*CHECKED, precision=95)
    with pytest.raises(ValueError, match="only one class"):
        fewshot.fit(ROWS[:9], [0] * 9).calibrate(CHECKED[0], [0] * 500, precision=0.9)
    assert classifier.calibration == before and classifier.precision_target is None


def test_the_models_own_examples_are_noticed(classifier):
    with pytest.warns(UserWarning, match="30 of these 300 checked items are among"):
        classifier.calibrate(ROWS[50:350], LABELS[50:350], precision=0.9)
    with pytest.raises(ValueError, match="all the checked items are among"):
        classifier.calibrate(ROWS[:80], LABELS[:80], precision=0.8)


def test_the_target_outlives_storing_and_another_keep_but_not_a_fresh_fit(classifier, tmp_path):
    classifier.calibrate(*CHECKED, precision=0.95).save(tmp_path / "m.pt")
    assert torch.load(tmp_path / "m.pt")["version"] == 4
    loaded = fewshot.load(tmp_path / "m.pt")
    assert loaded.predict(TEST[0], reject=True) == classifier.predict(TEST[0], reject=True)
    loaded.calibrate(keep=0.99)
    assert loaded.precision_target.precision == 0.95
    assert loaded.precision_target.answered == precision_and_share(loaded, *CHECKED)[1]
    assert torch.equal(loaded.predict_proba(TEST[0]), classifier.predict_proba(TEST[0]))
    assert loaded.fit(ROWS[:80], LABELS[:80]).precision_target is None


def test_another_threshold_sets_the_target_again():
    rows, labels = clusters(4, 1000, spread=0.8)
    is_example = (labels < 3) & (torch.arange(len(labels)) < 40)  # The model lacks class 3.
    model = fewshot.fit(rows[is_example], labels[is_example])
    with pytest.warns(UserWarning, match="the model lacks"):
        model.calibrate(rows[40:640], labels[40:640], precision=0.95)
    model.calibrate(outsiders=5 * torch.randn(20, 16))
    assert precision_and_share(model, rows[640:], labels[640:])[0] > 0.93


def test_a_change_to_the_examples_sets_the_target_again(classifier, tmp_path):
    classifier.calibrate(*CHECKED, precision=0.95).save(tmp_path / "m.pt")
    changed = fewshot.fitting.add(fewshot.load(tmp_path / "m.pt"), ROWS[500:660], LABELS[500:660])
    fresh = fewshot.fitting.add(fewshot.fit(ROWS[:80], LABELS[:80]), ROWS[500:660], LABELS[500:660])
    with pytest.warns(UserWarning, match="80 of these 500 checked items are among"):
        fresh.calibrate(*CHECKED, precision=0.95)
    assert changed.precision_target == fresh.precision_target != classifier.precision_target
    assert changed.precision_target.n_checked == 500
    assert precision_and_share(changed, *TEST)[0] > 0.94


@pytest.mark.parametrize("head", ["prototypes", "kernel_ridge"])
def test_the_target_still_holds_after_the_checked_mistakes_are_added(head):
    precisions = []
    for seed in range(6):
        rows, labels = clusters(8, 400, spread=1.4, seed=seed)
        model = fewshot.fit(rows[:80], labels[:80], head=head)
        model.calibrate(rows[80:580], labels[80:580], precision=0.9)
        is_wrong = model.predict(rows[80:580]) != labels[80:580]
        model.add(rows[80:580][is_wrong], labels[80:580][is_wrong])
        precisions.append(precision_and_share(model, rows[580:], labels[580:])[0])
    assert 0.89 < np.mean(precisions) < 0.94


def test_a_target_that_a_change_puts_out_of_reach_is_withdrawn(classifier, tmp_path):
    classifier.calibrate(*CHECKED, precision=0.95)
    fewshot.fitting.add(classifier, ROWS[600:1000], LABELS[600:1000].roll(1))
    assert classifier.precision_target.is_stale
    with pytest.raises(ValueError, match="95% was withdrawn"):
        classifier.predict(TEST[0], reject=True)
    with pytest.raises(ValueError, match="95% was withdrawn"):
        classifier.rule.to_metadata()
    classifier.precision_target = None
    assert len(classifier.predict(TEST[0], reject=True)) == len(TEST[0])


def test_the_report_tabulates_cuts_and_can_reject(classifier):
    probabilities, answers = classifier.predict_proba(TEST[0]).max(1)
    report = classifier.report(*TEST)
    assert [round(share, 2) for _, share, _ in report.coverage] == [0.2, 0.4, 0.6, 0.8, 0.9, 1]
    for cut, share, precision in report.coverage:
        is_given = probabilities >= cut
        assert share == pytest.approx(is_given.double().mean())
        assert precision == pytest.approx((answers == TEST[1])[is_given].double().mean())

    classifier.calibrate(*CHECKED, precision=0.95)
    report = classifier.report(*TEST, reject=True)
    precision, share = precision_and_share(classifier, *TEST)
    assert (report.accuracy, report.answered) == pytest.approx((precision, share))
    assert report.balanced_accuracy == pytest.approx(precision * share)
    assert classifier.report(TEST[0] + 99, TEST[1], reject=True).answered == 0


@pytest.mark.slow
def test_the_export_withholds_the_same_answers(classifier, tmp_path):
    need_onnx_export()
    to_onnx(classifier.calibrate(*CHECKED, precision=0.95), tmp_path / "m.onnx")
    exported = runtime.load(tmp_path / "m.onnx")
    assert exported.predict(TEST[0].numpy(), reject=True) == classifier.predict(
        TEST[0], reject=True
    )


def test_a_class_that_no_checked_input_has_withdraws_the_target(classifier):
    classifier.calibrate(*CHECKED, precision=0.9)
    assert classifier.add(ROWS[600:603] + 50, [8] * 3).precision_target.is_stale
    assert classifier.add(ROWS[604:605], LABELS[604:605]).precision_target.is_stale
    assert not classifier.forget(8).precision_target.is_stale


def test_a_threshold_from_checked_inputs_outlasts_changes(classifier, tmp_path):
    noisy = ROWS + 3 * torch.randn_like(ROWS)
    classifier.calibrate(noisy[80:], LABELS[80:]).save(tmp_path / "m.pt")
    loaded = fewshot.load(tmp_path / "m.pt").add(ROWS[80:81], LABELS[80:81])
    for model in (loaded, classifier.add(ROWS[600:603] + 5, [8] * 3)):
        assert precision_and_share(model, noisy[1000:], LABELS[1000:])[1] > 0.9
    assert precision_and_share(loaded.calibrate(), noisy[1000:], LABELS[1000:])[1] < 0.5


def test_the_commands(cli, photos, run, tmp_path):
    colors = {"red": (200, 0, 0), "blue": (0, 0, 200)}
    cli("fit", photos("examples", colors), "--encoder", run, "--out", "m.pt", "--keep", 0.8)
    stored = (tmp_path / "m.pt").read_bytes()
    checked = photos("checked", colors, n=10)
    calibrate = ["calibrate", "m.pt", "--data", checked, "--precision"]
    assert "too few" in cli(*calibrate, 0.99, fails=True)
    assert (tmp_path / "m.pt").read_bytes() == stored

    printed = cli(*calibrate, 0.8)
    model = fewshot.load("m.pt")
    assert (model.precision_target.precision, model.calibration.keep) == (0.8, 0.8)
    assert f"about {model.precision_target.answered:.0%}" in printed and "interval" in printed
    assert "minimum probability" in cli("evaluate", "m.pt", "--data", checked)
    record = json.loads(cli("evaluate", "m.pt", "--data", checked, "--reject", "--json"))
    assert record["answered"] == model.precision_target.answered < 1
    assert "--reject" in cli("evaluate", run, "--data", checked, "--reject", fails=True)

    records = json.loads(cli("predict", "m.pt", checked, "--json"))
    rows = csv.DictReader(io.StringIO(cli("predict", "m.pt", checked, "--csv")))
    for record, row in zip(records, rows, strict=True):
        assert record["runner_up"] == row["runner_up"]
        assert record["nearest_example"] == row["nearest_example"]
        assert f"{record['distance']:.4f}" == row["distance"]

    summary = cli("fit", photos("more", colors, n=1), "--out", "m.pt", "--add")
    assert "For a precision of 80%" in summary
