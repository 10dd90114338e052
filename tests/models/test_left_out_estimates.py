"""What a model expects of new inputs must hold, however its examples were collected."""

import pytest
import torch
from helpers import clusters, need_onnx_export
from torch import nn
from torch.testing import assert_close

import fewshot
from fewshot.anomalies import AnomalyDetector
from fewshot.export import to_onnx

pytestmark = pytest.mark.filterwarnings("ignore:.*can only place a threshold")
HEADS = ["prototypes", "kernel_ridge"]
CENTRES = 0.35 * torch.randn(8, 64, generator=torch.Generator().manual_seed(0))


def draw(n_each, n_classes=8):
    labels = torch.arange(n_classes).repeat(n_each)
    return CENTRES[labels] + torch.randn(len(labels), 64), labels


def in_bursts(rows):
    copies = rows.repeat_interleave(5, 0)
    return copies + 0.1 * torch.randn_like(copies)


def share_kept(model, rows):
    return 1 - model.predict(rows, reject=True).count(None) / len(rows)


@pytest.mark.parametrize("head", HEADS)
def test_near_copies_do_not_flatter_a_classifier(head):
    rows, labels = draw(8)
    model = fewshot.fit(in_bursts(rows), labels.repeat_interleave(5), head=head)
    new, truth = draw(200)
    expected_accuracy = sum(model.leave_one_out().values()) / 8
    assert expected_accuracy == pytest.approx(model.score(new, truth), abs=0.13)
    assert share_kept(model, new) > 0.88


def test_near_copies_do_not_flatter_a_multi_label_model():
    rows, labels = draw(8)
    label_sets = [[label] for label in labels.repeat_interleave(5).tolist()]
    model = fewshot.fit(in_bursts(rows), label_sets, multi_label=True)
    new, truth = draw(200)
    expected_f1 = sum(model.leave_one_out().values()) / 8
    real_f1 = model.score(new, [[label] for label in truth.tolist()])
    assert expected_f1 == pytest.approx(real_f1, abs=0.15)


def test_near_copies_do_not_lower_a_detectors_threshold(recwarn):
    parts = torch.randn(220, 16, 4, 4)
    detector = AnomalyDetector(nn.Identity()).add(in_bursts(parts[:20]))
    assert detector.predict(parts[20:]).float().mean() < 0.2
    assert "100 good pictures form 20 groups" in str(recwarn[0].message)


@pytest.mark.parametrize("head", HEADS)
def test_the_order_of_the_examples_makes_no_difference(head):
    rows, labels = (part[:45] for part in draw(6))
    order = torch.randperm(45)
    first = fewshot.fit(rows, labels, head=head)
    second = fewshot.fit(rows[order], labels[order], head=head)
    assert first.calibration.threshold == pytest.approx(second.calibration.threshold, rel=1e-3)
    new, _ = draw(3)
    assert_close(first.predict_proba(new), second.predict_proba(new), atol=1e-3, rtol=0)


@pytest.mark.parametrize("head", HEADS)
def test_calibrating_on_the_examples_leaves_them_out(head):
    rows, labels = draw(6)
    model = fewshot.fit(rows, labels, head=head)
    expected = model.calibration.threshold
    assert model.calibrate(rows, labels).calibration.threshold == pytest.approx(expected)


def test_two_examples_per_class_keep_about_the_share_that_was_asked():
    shares = [share_kept(fewshot.fit(*draw(2), keep=0.8), draw(50)[0]) for _ in range(20)]
    assert sum(shares) / 20 == pytest.approx(0.8, abs=0.1)


def test_a_class_with_one_example_gets_a_fair_share():
    found = []
    for _ in range(8):
        rows, labels = draw(32, n_classes=4)
        is_kept = (labels > 0) | (torch.arange(len(labels)) == 0)
        model = fewshot.fit(rows[is_kept], labels[is_kept])
        found.append(model.score(*draw(100, n_classes=1)))
    assert sum(found) / 8 > 0.25


@pytest.mark.slow
def test_identical_examples_are_accepted_by_a_model_and_its_export(tmp_path):
    need_onnx_export()
    for _ in range(4):  # Only some draws are rounded differently in the export.
        rows = torch.randn(3, 3)
        model = fewshot.fit(rows.repeat(2, 1), [0, 1, 2] * 2, head="prototypes")
        to_onnx(model, tmp_path / "model.onnx")
        exported = fewshot.load(tmp_path / "model.onnx")
        assert model.predict(rows, reject=True) == [0, 1, 2]
        assert exported.predict(rows.numpy(), reject=True) == [0, 1, 2]


@pytest.mark.slow
def test_a_model_with_landmarks_does_not_depend_on_the_order_of_its_examples():
    rows, labels = clusters(3, 800, 6, spread=2)
    rows, labels = rows[:2300], labels[:2300]
    order = torch.randperm(len(rows))
    first, second = fewshot.fit(rows, labels), fewshot.fit(rows[order], labels[order])
    queries = torch.randn(20, 6)
    torch.testing.assert_close(
        first.distances(queries), second.distances(queries), atol=1e-3, rtol=0
    )
    assert first.calibration.threshold == pytest.approx(second.calibration.threshold, rel=1e-3)
