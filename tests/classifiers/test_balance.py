"""Classes with very different numbers of examples, or very different spreads."""

import numpy as np
import pytest
import torch
from helpers import clusters, need_onnx_export
from scipy.stats import binom
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, recall_score
from torch.testing import assert_close

import fewshot
from fewshot import PrototypicalClassifier, runtime
from fewshot.classifiers._calibration import _most_by_chance
from fewshot.export import to_onnx

pytestmark = pytest.mark.filterwarnings("ignore:.*(can only place a threshold|too rarely)")


def draw(counts, seed, spreads=None):
    """Return overlapping classes with these numbers of examples, and 300 test rows of each."""
    generator = torch.Generator().manual_seed(seed)
    centres = 0.3 * torch.randn(len(counts), 48, generator=generator)
    spreads = torch.tensor(spreads or [1.0] * len(counts))

    def sample(sizes):
        labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(sizes))
        noise = torch.randn(len(labels), 48, generator=generator)
        return centres[labels] + spreads[labels, None] * noise, labels

    return *sample(counts), *sample([300] * len(counts))


def kept_by_class(classifier, rows, labels):
    answers = classifier.predict(rows, reject=True)
    is_kept = torch.tensor([answer is not None for answer in answers]).double()
    return [float(is_kept[labels == label].mean()) for label in labels.unique()]


@pytest.mark.parametrize("counts", [(200, 15), (200, 5), (100, 25, 10, 5)])
def test_small_classes_do_as_well_as_with_balanced_logistic_regression(counts):
    ours, theirs, with_prior, recalls = [], [], [], []
    for seed in range(3):
        rows, labels, test_rows, test_labels = draw(counts, seed)
        answers = fewshot.fit(rows, labels).predict(test_rows)
        ours.append(balanced_accuracy_score(test_labels, answers))
        recalls.append(recall_score(test_labels, answers, average=None)[-1])
        regression = LogisticRegression(class_weight="balanced").fit(rows, labels)
        theirs.append(balanced_accuracy_score(test_labels, regression.predict(test_rows)))
        answers = fewshot.fit(rows, labels, balanced=False).predict(test_rows)
        with_prior.append(balanced_accuracy_score(test_labels, answers))
    assert np.mean(ours) > max(np.mean(theirs), np.mean(with_prior) + 0.04)
    assert np.mean(recalls) > 0.35  # With the counts as a prior, it is near 0.


def test_a_class_with_one_example_does_not_take_over_a_merged_class():
    for seed in range(8):
        rows, labels, test_rows, test_labels = draw((1, 7, 4, 4, 4), seed, [0.5] * 5)
        answers = fewshot.fit(rows, labels.clamp_max(2)).predict(test_rows)
        assert recall_score(test_labels.clamp_max(2), answers, average=None)[1:].min() > 0.6


def test_even_classes_and_the_constructor_get_no_offsets():
    for rows, labels, options in [
        (*clusters(4, 10), {}),
        (*draw((40, 5), 0)[:2], {"balanced": False}),
    ]:
        classifier = fewshot.fit(rows, labels, **options)
        plain = PrototypicalClassifier(head="kernel_ridge").fit(rows, labels)
        assert_close(classifier.distances(rows), plain.distances(rows))


def test_a_stored_even_model_balances_what_is_added_later(tmp_path):
    rows, labels, test_rows, _ = draw((8, 80), 0)
    fewshot.fit(rows[:16], labels[:16]).save(tmp_path / "m.pt")
    grown = fewshot.fitting.add(fewshot.load(tmp_path / "m.pt"), rows[16:], labels[16:])
    assert_close(grown.predict_proba(test_rows), fewshot.fit(rows, labels).predict_proba(test_rows))


def test_the_estimates_and_the_suspects_do_not_blame_the_small_class():
    rows, labels, test_rows, test_labels = draw((300, 30), 1)
    classifier = fewshot.fit(rows, labels)
    recalls = recall_score(test_labels, classifier.predict(test_rows), average=None)
    assert list(classifier.leave_one_out().values()) == pytest.approx(recalls, abs=0.12)
    assert [suspect.label for suspect in classifier.suspects()].count(1) <= 6


@pytest.mark.parametrize("head", ["kernel_ridge", "prototypes"])
@pytest.mark.parametrize("spreads", [(1.0, 1.0), (1.0, 1.6), (1.6, 1.0)])
def test_keep_holds_for_every_class(head, spreads):
    kept = []
    for seed in range(4):
        rows, labels, *test = draw((200, 30), seed, spreads)
        kept.append(kept_by_class(fewshot.fit(rows, labels, keep=0.9, head=head), *test))
    assert np.mean(kept, 0).min() > 0.85
    assert np.mean(kept, 0).min() < 0.95


def test_a_class_gets_its_own_threshold_only_beyond_chance():
    for n, rate, n_classes in [(20, 0.05, 2), (5, 0.05, 77), (500, 0.2, 3), (0, 0.05, 2)]:
        assert _most_by_chance(n, rate, n_classes) == binom.isf(0.2 / n_classes, n, rate)


@pytest.mark.parametrize("n_small", [1, 2, 4])
def test_the_prototype_of_a_small_class_accepts_its_share(n_small):
    generator = torch.Generator().manual_seed(0)
    shares = []
    for _ in range(60):  # The share varies widely with the few examples that are drawn.
        centres = 1.5 * torch.randn(5, 1, 64, generator=generator)
        rows = centres + torch.randn(5, 130, 64, generator=generator)
        examples = torch.cat([rows[0, :n_small], *rows[1:4, :30]])
        labels = [0] * n_small + [1] * 30 + [2] * 30 + [3] * 30
        classifier = PrototypicalClassifier().fit(examples, labels).calibrate(keep=0.9)
        answers = [classifier.predict(new, reject=True) for new in rows[:, 30:]]
        shares.append([1 - each.count(None) / len(each) for each in answers])
    *known, outsiders = np.mean(shares, 0)
    assert known == pytest.approx([0.9] * 4, abs=0.05)
    assert outsiders < 0.05


def test_outsiders_are_separated_from_a_narrow_and_a_wide_class():
    rows, labels = clusters(3, 300, 16, spread=0.1)
    rows[labels == 1] += 0.3 * torch.randn(300, 16)
    is_known = labels < 2
    classifier = fewshot.fit(rows[is_known][:120], labels[is_known][:120], head="prototypes")
    classifier.calibrate(outsiders=rows[labels == 2][:50])
    kept = kept_by_class(classifier, rows[300:], labels[300:])
    assert min(kept[:2]) > 0.95 and kept[2] == 0


@pytest.mark.slow
def test_the_thresholds_of_classes_are_stored_and_exported(tmp_path):
    need_onnx_export()
    rows, labels, test_rows, _ = draw((200, 30), 0, (1.0, 1.6))
    classifier = fewshot.fit(rows, labels, head="prototypes", keep=0.8)
    assert [label for label, _ in classifier.calibration.class_factors] == [1]
    expected = classifier.predict(test_rows, reject=True)
    classifier.save(tmp_path / "m.pt")
    assert fewshot.load(tmp_path / "m.pt").calibration == classifier.calibration
    to_onnx(classifier, tmp_path / "m.onnx")
    assert runtime.load(tmp_path / "m.onnx").predict(test_rows.numpy(), reject=True) == expected


def test_the_command_says_that_it_balances_and_can_be_told_not_to(cli, photos, run):
    photos("examples", {"red": (200, 0, 0)}, n=12)
    photos("examples", {"blue": (0, 0, 200)}, n=3)
    assert "--no-balanced" in cli("fit", "examples", "--encoder", run, "--out", "a.pt")
    summary = cli("fit", "examples", "--encoder", run, "--out", "b.pt", "--no-balanced")
    assert "counts equally" not in summary
    assert "solution.offsets" in fewshot.load("a.pt").state_dict()
    assert "solution.offsets" not in fewshot.load("b.pt").state_dict()
    error = cli("fit", "examples", "--out", "a.pt", "--add", "--no-balanced", fails=True)
    assert "--overwrite" in error
