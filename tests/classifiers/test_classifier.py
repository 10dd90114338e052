import copy
import os

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import clusters, same_weights
from hypothesis import given, strategies as st
from sklearn.neighbors import NearestCentroid
from torch import nn
from torch.testing import assert_close
from torch.utils.data import Subset, TensorDataset

from fewshot import Conv4Encoder, PrototypicalClassifier
from fewshot.classifiers._kernel_scorer import KernelScorer
from fewshot.datasets import ImageFolder, Preprocess
from fewshot.encoders import ResNet12Encoder

IMAGES = torch.rand(6, 3, 16, 16, generator=torch.Generator().manual_seed(0))
NAMES = ["fox", "cat", "unknown", "fox", "cat", "unknown"]
pytestmark = pytest.mark.filterwarnings("ignore:.*can only place a threshold")


def fitted(encoder=None, **options):
    return PrototypicalClassifier(encoder or Conv4Encoder(3, 8, 8), **options).fit(IMAGES, NAMES)


@pytest.mark.parametrize("offset", [0, 1000])
def test_it_agrees_with_nearest_centroid_and_returns_the_users_labels(offset):
    rows, labels = clusters(5, 40, 64, spread=4)
    rows, labels = rows + offset, labels + 1
    classifier = PrototypicalClassifier(scale=0.1).fit(rows[:23], labels[:23], batch_size=5)
    reference = NearestCentroid().fit(rows[:23].double().numpy(), labels[:23].numpy())
    assert classifier.classes == [1, 2, 3, 4, 5]
    assert_close(classifier.predict(rows), torch.tensor(reference.predict(rows.double().numpy())))
    distances = (torch.cdist(rows.double(), torch.tensor(reference.centroids_)) ** 2).float()
    assert_close(classifier.distances(rows), distances, rtol=1e-4, atol=0)
    assert_close(classifier.predict_proba(rows), (-0.1 * distances).softmax(1), rtol=0, atol=1e-3)
    assert_close(classifier(rows), -0.1 * distances, rtol=1e-4, atol=0)


@given(st.lists(st.sampled_from("abc"), min_size=2, max_size=120), st.data())
def test_partial_fit_and_forget_equal_a_fresh_fit(labels, data):
    cut = data.draw(st.integers(1, len(labels) - 1))
    rows = torch.randn(len(labels), 3, generator=torch.Generator().manual_seed(0))
    grown = PrototypicalClassifier().partial_fit(rows[:cut], labels[:cut])
    grown.partial_fit(rows[:1], ["b2"]).partial_fit(rows[cut:], labels[cut:]).forget("b2")
    assert_close(grown.state_dict(), PrototypicalClassifier().fit(rows, labels).state_dict())


def test_batches_modes_and_buffers_do_not_leak():
    encoder = Conv4Encoder(3, 8, 8)
    encoder.blocks[2].eval()
    before, modes = copy.deepcopy(encoder.state_dict()), [m.training for m in encoder.modules()]
    classifier = fitted(encoder)
    assert_close(classifier.predict_proba(IMAGES[:1]), classifier.predict_proba(IMAGES)[:1])
    assert classifier.predict(IMAGES[:0]) == []
    assert same_weights(before, encoder.state_dict())
    assert [m.training for m in encoder.modules()] == modes
    classifier(IMAGES).sum().backward()
    assert encoder.blocks[0][0].weight.grad.abs().sum() > 0


def test_any_data_type_that_the_encoder_embeds():
    tokens = torch.tensor([[1, 1, 2], [7, 8, 8]])
    classifier = PrototypicalClassifier(nn.EmbeddingBag(9, 4)).fit(
        TensorDataset(tokens, torch.tensor([4, -2]))
    )
    assert classifier.predict(tokens.flip(0, 1)).tolist() == [-2, 4]


def test_folders_paths_and_subsets_keep_class_names(photos):
    folder = photos("train", {"red": (200, 0, 0), "blue": (0, 0, 200)})
    encoder = nn.Flatten()
    encoder.preprocess = Preprocess(size=4)
    for data in (folder, Subset(ImageFolder(folder, encoder.preprocess), [0, 7])):
        classifier = PrototypicalClassifier(encoder).fit(data)
        assert classifier.predict([folder / "red/1.png", str(folder / "blue/2.png")]) == [
            "red",
            "blue",
        ]


@pytest.mark.parametrize(
    "encoder", [Conv4Encoder(), nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten())]
)
def test_mistakes_are_named(encoder):
    with pytest.raises(ValueError, match="not fitted"):
        PrototypicalClassifier(encoder).predict(IMAGES)
    classifier = fitted(encoder)
    for call, message in [
        (lambda: classifier.predict(IMAGES[0]), "batch axis"),
        (lambda: classifier(IMAGES[0]), "batch axis"),
        (lambda: classifier.fit(IMAGES[0], ["cat"]), "batch axis"),
        (lambda: classifier.predict(IMAGES.byte()), "uint8"),
        (lambda: classifier.predict(torch.rand(1, 3, 32, 32)), "size that fit saw"),
        (lambda: classifier.predict(IMAGES * torch.nan), "NaN"),
        (lambda: classifier.predict(IMAGES, reject=True), "calibrate"),
        (lambda: classifier.partial_fit(IMAGES[:1], [3]), "cannot join"),
        (lambda: classifier.forget("dog"), "no class 'dog'"),
        (lambda: classifier.fit(IMAGES), "labels is missing"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_a_fit_that_fails_half_way_changes_nothing(method):
    classifier = fitted().calibrate()
    before = copy.deepcopy(classifier.state_dict())
    with pytest.raises(ValueError, match="NaN"):
        getattr(classifier, method)(
            torch.cat([IMAGES, IMAGES * torch.nan]), ["x"] * 12, batch_size=2
        )
    assert same_weights(before, classifier.state_dict())
    assert classifier.training


@pytest.mark.parametrize("as_label", [int, str])
@pytest.mark.slow
def test_predict_never_holds_all_distances(as_label):
    rows = torch.randn(10_000, 8)
    classifier = PrototypicalClassifier().fit(rows, [as_label(i) for i in range(10_000)])
    with torch.profiler.profile(profile_memory=True) as profile:
        predictions = classifier.predict(rows[:2000])
    assert list(map(int, predictions)) == list(range(2000))
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < 8_000_000


def test_state_dict_loads_into_a_fresh_instance_and_prototypes_follow_to():
    classifier = fitted(scale=nn.Parameter(torch.tensor(3.0)), normalize=True)
    fresh = PrototypicalClassifier(Conv4Encoder(3, 8, 8), scale=nn.Parameter(torch.tensor(1.0)))
    fresh.load_state_dict(classifier.state_dict())
    assert fresh.classes == ["cat", "fox", "unknown"]
    assert_close(fresh.predict_proba(IMAGES), classifier.predict_proba(IMAGES))
    assert fresh.double().prototypes.dtype == torch.float64
    assert fresh.to("meta").prototypes.is_meta


@pytest.mark.parametrize("encoder", [Conv4Encoder(3, 5, 7), ResNet12Encoder(widths=(2, 3, 4, 5))])
def test_built_in_encoders_are_rebuilt_from_the_file(encoder, tmp_path):
    classifier = fitted(encoder, normalize=True).calibrate()
    classifier.save(tmp_path / "model.pt")
    loaded = PrototypicalClassifier.load(tmp_path / "model.pt")
    assert same_weights(loaded.state_dict(), classifier.state_dict())
    assert_close(loaded.predict_proba(IMAGES), classifier.predict_proba(IMAGES))


def test_a_changed_or_own_encoder_must_be_passed_in(tmp_path):
    def changed():
        encoder = Conv4Encoder(3, 4, 4)
        encoder.blocks[0][2] = nn.Tanh()
        return encoder

    classifier, path = fitted(changed()), tmp_path / "model.pt"
    classifier.save(path)
    with pytest.raises(ValueError, match="pass it as encoder="):
        PrototypicalClassifier.load(path)
    with pytest.raises(ValueError, match="do not fit"):
        PrototypicalClassifier.load(path, nn.Linear(2, 2))
    assert_close(
        PrototypicalClassifier.load(path, changed()).distances(IMAGES), classifier.distances(IMAGES)
    )


def test_truncated_flipped_foreign_and_newer_files_give_one_line(tmp_path):
    path, classifier = tmp_path / "model.pt", fitted()
    classifier.save(path)
    whole, content = path.read_bytes(), torch.load(path, weights_only=True)
    flipped = whole.replace(classifier.prototypes.numpy().tobytes(), bytes(3 * 8 * 4))
    for write, message in [
        (lambda: path.write_bytes(whole[:-500]), "truncated"),
        (lambda: path.write_bytes(flipped), "damaged"),
        (lambda: path.write_text("<html>"), "not a fewshot classifier"),
        (lambda: torch.save(nn.Linear(2, 2), path), "not a fewshot classifier"),
        (lambda: torch.save({"weight": torch.ones(1)}, path), "not a fewshot classifier"),
        (lambda: torch.save(content | {"version": 99}, path), "version 99.*upgrade"),
    ]:
        write()
        with pytest.raises(ValueError, match=message) as caught:
            PrototypicalClassifier.load(path)
        assert "\n" not in str(caught.value)


def test_a_failed_save_leaves_the_old_file_whole(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    path = tmp_path / "model.pt"
    fitted().save(path)
    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"model\.pt: No space"):
        fitted().save(path)
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


def test_leave_one_out_equals_a_loop_that_corrects_for_the_smaller_mean():
    rows, labels = clusters(4, 6, spread=2.5)
    guesses = []
    for i, label in enumerate(labels):
        rest = torch.arange(24) != i
        centres = NearestCentroid().fit(rows[rest].numpy(), labels[rest].numpy()).centroids_
        distances = ((rows[i].numpy() - centres) ** 2).sum(1)
        distances[label] *= (1 + 1 / 6) / (1 + 1 / 5)
        guesses.append(distances.argmin())
    classifier = PrototypicalClassifier().fit(rows, labels).partial_fit(rows[:1] + 99, [9])
    expected = {i: np.mean(np.array(guesses)[labels == i] == i) for i in range(4)}
    assert classifier.leave_one_out() == pytest.approx(expected | {9: None})


@pytest.mark.parametrize("held_out", [False, True])
def test_calibration_keeps_the_asked_share_and_finds_the_true_scale(held_out):
    kept, losses = [], []
    for seed in range(20):
        rows, labels = clusters(10, 45, spread=1.5, seed=seed)
        classifier = PrototypicalClassifier(scale=5).fit(rows[:50], labels[:50])
        classifier.calibrate(*([rows[50:150], labels[50:150]] if held_out else []), keep=0.8)
        answers = classifier.predict(rows[150:], reject=True)
        kept.append(np.mean([answer is not None for answer in answers]))
        losses.append(classifier.calibration.scale)
    assert np.mean(kept) == pytest.approx(0.8, abs=0.03)
    distances = classifier.distances(rows[150:])
    best = min(
        np.geomspace(0.01, 5, 99), key=lambda s: F.cross_entropy(-s * distances, labels[150:])
    )
    assert np.median(losses) == pytest.approx(best, rel=0.3)


def test_rejection_is_opt_in_and_is_not_the_class_called_unknown():
    rows = torch.tensor([[0.0], [0.2], [5.0], [5.2]])
    classifier = PrototypicalClassifier().fit(rows, ["a", "a", "unknown", "unknown"])
    with pytest.warns(UserWarning, match="19 are needed"):
        classifier.calibrate()
    queries = torch.tensor([[5.1], [99.0]])
    assert classifier.predict_proba(queries)[1, 1] > 0.99
    assert classifier.predict(queries) == ["unknown", "unknown"]
    assert classifier.predict(queries, reject=True) == ["unknown", None]
    assert classifier.fit(rows, list("abcd")).calibration is None
    with pytest.raises(ValueError, match="more than one example"):
        classifier.calibrate()


@pytest.mark.slow
def test_numpy_arguments_compiled_encoders_and_home_folders_can_be_saved(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    encoder = Conv4Encoder(3, np.int64(4))
    encoder.preprocess = Preprocess(size=np.int64(16), invert=np.True_)
    classifier = fitted(encoder)
    classifier.encoder = torch.compile(encoder, backend="eager")
    classifier.save("~/model.pt")
    loaded = PrototypicalClassifier.load(tmp_path / "model.pt").encoder
    assert same_weights(loaded.state_dict(), encoder.state_dict())
    assert loaded.preprocess == encoder.preprocess


def test_a_learned_scale_loads_into_a_default_instance():
    classifier = PrototypicalClassifier(scale=nn.Parameter(torch.tensor(3.0))).fit(
        torch.eye(2), [0, 1]
    )
    fresh = PrototypicalClassifier()
    fresh.load_state_dict(classifier.state_dict())
    assert_close(fresh(torch.eye(2)), classifier(torch.eye(2)))


def test_the_head_is_built_once_per_change(monkeypatch):
    rows, labels = clusters(3, 5)
    builds = []
    build = KernelScorer.__init__
    monkeypatch.setattr(
        KernelScorer, "__init__", lambda *parts: builds.append(parts) or build(*parts)
    )
    classifier = PrototypicalClassifier(head="kernel_ridge").fit(rows, labels).calibrate()
    classifier.predict(rows)
    classifier.predict_proba(rows)
    with torch.no_grad():
        classifier(rows)
    assert len(builds) == 1
    classifier.forget(0).predict(rows)
    assert len(builds) == 2


def test_prototypes_that_the_user_changes_take_effect():
    classifier = PrototypicalClassifier().fit(torch.eye(2), ["a", "b"])
    query = torch.tensor([[1.0, 0.0]])
    assert classifier.predict(query) == ["a"]
    classifier.prototypes = classifier.prototypes.flip(0)
    assert classifier.predict(query) == ["b"]
    classifier.prototypes[0] = query[0]
    classifier.prototypes[1] = 0
    assert classifier.predict(query) == ["a"]

    classifier.prototypes = nn.Parameter(torch.eye(2))
    for _ in range(2):
        classifier(query)[0, 1].backward()
    assert_close(classifier.prototypes.grad, torch.tensor([[0.0, 0.0], [4.0, -4.0]]))
    assert copy.deepcopy(classifier).predict(query) == ["a"]
    classifier.load_state_dict(PrototypicalClassifier().fit(2 * torch.eye(2), [0, 1]).state_dict())
    (learned,) = classifier.double().parameters()
    assert learned is classifier.prototypes and learned[0, 0] == 2


@pytest.mark.parametrize("name", ["head", "classes", "calibration", "counts", "normalize"])
def test_what_would_corrupt_the_model_is_read_only(name):
    classifier = fitted()
    with pytest.raises(AttributeError):
        setattr(classifier, name, getattr(classifier, name))


@pytest.mark.parametrize("head", ["prototypes", "kernel_ridge"])
def test_a_change_calibrates_as_a_fresh_fit_would_at_the_same_keep(head):
    rows, labels = clusters(4, 20, spread=2)
    grown = PrototypicalClassifier(head=head).fit(rows[:12], labels[:12]).calibrate(keep=0.7)
    grown.partial_fit(rows[12:], labels[12:]).forget(3)
    fresh = PrototypicalClassifier(head=head).fit(rows[labels < 3], labels[labels < 3])
    assert_close(grown.predict_proba(rows), fresh.calibrate(keep=0.7).predict_proba(rows))
    assert grown.calibration.keep == 0.7
    assert grown.calibration.threshold == pytest.approx(fresh.calibration.threshold, rel=1e-4)


@pytest.mark.parametrize("head", ["prototypes", "kernel_ridge"])
def test_predicting_in_inference_mode_leaves_forward_differentiable(head):
    rows, labels = clusters(3, 5)
    classifier = PrototypicalClassifier(head=head).fit(rows, labels)
    with torch.inference_mode():
        classifier.predict(rows)
    queries = rows.clone().requires_grad_()
    classifier(queries).sum().backward()
    assert queries.grad.abs().sum() > 0


@pytest.mark.slow
@pytest.mark.parametrize("head", ["prototypes", "kernel_ridge"])
def test_forward_compiles(head):
    rows, labels = clusters(3, 5)
    classifier = PrototypicalClassifier(head=head).fit(rows, labels)
    assert_close(torch.compile(classifier, backend="eager")(rows), classifier(rows))


def test_prototypes_that_are_edited_without_a_trace_take_effect():
    classifier = PrototypicalClassifier().fit(torch.eye(2), ["a", "b"])
    query = torch.tensor([[1.0, 0.0]])
    assert_close(classifier.distances(query), torch.tensor([[0, 2]]).float())
    classifier.prototypes.data.mul_(2)
    assert_close(classifier.distances(query), torch.tensor([[1, 5]]).float())


@pytest.mark.parametrize("head", ["prototypes", "kernel_ridge"])
def test_function_transforms_leave_the_classifier_usable(head):
    rows, labels = clusters(3, 5, n_features=2)
    classifier = PrototypicalClassifier(head=head).fit(rows, labels)

    def total(row):
        return classifier(row[None]).sum()

    expected = torch.autograd.functional.hessian(total, rows[0] + 1)
    for _ in range(2):
        assert_close(torch.func.hessian(total)(rows[0] + 1), expected)
