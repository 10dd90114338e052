"""Answers in detail, and the report on labelled inputs."""

import numpy as np
import pytest
import torch
from helpers import clusters
from scipy.stats import binomtest
from sklearn.dummy import DummyClassifier
from sklearn.metrics import (
    balanced_accuracy_score,
    confusion_matrix,
    precision_recall_fscore_support,
)

import fewshot
from fewshot import embed

pytestmark = pytest.mark.filterwarnings("ignore:.*can only place a threshold")
COLORS = {"blue": (0, 0, 200), "green": (0, 200, 0), "red": (200, 0, 0)}
both_heads = pytest.mark.parametrize("head", ["prototypes", "kernel_ridge"])


def test_a_report_equals_scikit_learn_and_scipy():
    rows, labels = clusters(4, 25, spread=3)
    classifier = fewshot.fit(rows[:20], labels[:20])
    report, guesses = classifier.report(rows[20:], labels[20:]), classifier.predict(rows[20:])
    n_right = int((guesses == labels[20:]).sum())
    assert 0.3 < report.accuracy == n_right / 80 < 0.9
    assert report.interval == pytest.approx(
        binomtest(n_right, 80).proportion_ci(method="wilson"), abs=1e-4
    )
    figures = [
        [each[key] for each in report.classes.values()] for key in ("precision", "recall", "n")
    ]
    expected = np.array(precision_recall_fscore_support(labels[20:], guesses))[[0, 1, 3]]
    np.testing.assert_allclose(figures, expected)
    matrix = confusion_matrix(labels[20:], guesses)
    assert all(matrix[label, answer] == count for label, answer, count in report.confusions)
    times = [count for *_, count in report.confusions]
    assert (
        times == sorted(times, reverse=True) and sum(times) == len(report.mistakes) == 80 - n_right
    )


@both_heads
def test_an_answer_has_its_runner_up_distance_and_nearest_example(head, photos, pixel_encoder):
    examples, new = photos("examples", COLORS), photos("new", {"x": (150, 100, 0)})
    classifier = fewshot.fit(examples, encoder=pixel_encoder, head=head)
    files = sorted(examples.glob("red/*"))
    nearest = torch.cdist(
        embed(pixel_encoder, new).double(), embed(pixel_encoder, files).double()
    ).argmin(1)
    answers = list(classifier.answers(new))
    assert {(a.label, a.runner_up) for a in answers} == {("red", "green")}
    assert [a.nearest_example for a in answers] == [str(files[i]) for i in nearest]
    assert [a.distance for a in answers] == pytest.approx(
        classifier.distances(new).amin(1).tolist()
    )
    rejected = next(classifier.answers(new, reject=True))
    assert (rejected.label, rejected.runner_up) == (None, "red")


def test_balanced_and_majority_accuracy_equal_scikit_learns():
    rows, labels = clusters(3, 60, spread=3)
    classifier = fewshot.fit(rows[-15:], labels[-15:])
    rows, labels = rows[:-15], labels[:-15]
    mostly_zero = (labels == 0) | (torch.arange(165) < 30)
    rows, labels = rows[mostly_zero], labels[mostly_zero]
    report = classifier.report(rows, labels)
    expected = balanced_accuracy_score(labels.numpy(), classifier.predict(rows).numpy())
    assert report.balanced_accuracy == pytest.approx(expected)
    assert report.balanced_accuracy != pytest.approx(report.accuracy)
    dummy = DummyClassifier().fit(rows.numpy(), labels.numpy())
    assert report.majority_accuracy == dummy.score(rows.numpy(), labels.numpy())


def test_a_label_in_another_spelling_is_named_beside_the_class():
    classifier = fewshot.fit(torch.eye(2), ["1", "2"])
    with pytest.warns(UserWarning, match="if '2.0' means the class '2'"):
        classifier.report(2 * torch.eye(2), ["1", "2.0"])
