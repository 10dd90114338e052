"""Ordinary calls that could give a wrong result in silence, each with a small input of its own."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import clusters, need_onnx_export, tiny_text_model
from PIL import Image
from torch import nn
from torch.testing import assert_close
from torch.utils.data import TensorDataset

import fewshot
from fewshot import PrototypicalClassifier
from fewshot.anomalies import draw_heatmap
from fewshot.encoders import contract_of, load_encoder
from fewshot.export import to_onnx
from fewshot.fitting import add, remove
from fewshot.sklearn import FewShotClassifier

pytestmark = pytest.mark.filterwarnings("ignore:.*can only place a threshold")
COLORS = {"fox": (200, 0, 0), "rose": (0, 0, 200)}
ROWS, LABELS = clusters(8, 100, spread=1.6)


def test_calibrating_again_keeps_the_share_that_fit_was_given():
    assert fewshot.fit(ROWS[:80], LABELS[:80], keep=0.7).calibrate().calibration.keep == 0.7


@pytest.mark.slow
def test_an_export_after_a_change_rejects_by_the_target_that_was_set_again(tmp_path):
    need_onnx_export()
    model = fewshot.fit(ROWS[:80], LABELS[:80])
    model.calibrate(ROWS[80:580], LABELS[80:580], precision=0.95)
    add(model, ROWS[580:620], LABELS[580:620].roll(1))
    fresh = add(fewshot.fit(ROWS[:80], LABELS[:80]), ROWS[580:620], LABELS[580:620].roll(1))
    fresh.calibrate(ROWS[80:580], LABELS[80:580], precision=0.95)
    to_onnx(model, tmp_path / "m.onnx")
    answers = fewshot.load(tmp_path / "m.onnx").predict(ROWS[620:].numpy(), reject=True)
    assert answers == fresh.predict(ROWS[620:], reject=True)


def test_relabelling_every_example_keeps_the_precision_target(photos, pixel_encoder):
    files = sorted(photos("examples", COLORS).glob("*/*"))
    labels = [file.parent.name for file in files]
    model = fewshot.fit(files, labels, encoder=pixel_encoder)
    model.calibrate(photos("checked", COLORS, n=30), precision=0.8)
    add(model, files, labels[::-1], relabel=True)
    assert model.precision_target is not None
    add(model, files, labels, relabel=True)
    assert not model.precision_target.is_stale


@pytest.mark.parametrize("newcomer", ["fox/1.png", "rose/0.png"])
def test_removing_a_folder_removes_exactly_the_examples_that_came_from_it(
    newcomer, photos, pixel_encoder
):
    folder = photos("examples", COLORS | {"ant": (0, 200, 0)})
    model = fewshot.fit(folder, encoder=pixel_encoder)
    (folder / newcomer).replace(folder / "fox/0.png")
    remove(model, folder / "fox")
    assert (model.classes, model.counts.tolist()) == (["ant", "rose"], [4, 4])


@pytest.mark.parametrize("multi_label", [False, True])
def test_a_test_with_another_spelling_of_a_label_is_refused(multi_label, photos, pixel_encoder):
    model = fewshot.fit(photos("examples", COLORS), encoder=pixel_encoder, multi_label=multi_label)
    with pytest.raises(ValueError, match="write the label as 'rose'"):
        model.report(photos("new", {"fox": COLORS["fox"], "ROSE": COLORS["rose"]}))


def test_the_folder_of_a_label_that_shares_its_files_cannot_be_removed(photos, pixel_encoder):
    folder = photos("examples", COLORS | {"ant": (0, 200, 0)})
    shutil.copy(folder / "fox/0.png", folder / "rose/both.png")
    with pytest.warns(UserWarning, match="gets all of them"):
        model = fewshot.fit(folder, encoder=pixel_encoder, multi_label=True)
    for label in COLORS:
        with pytest.raises(ValueError, match="also have the label"):
            model.remove(folder / label)
    assert model.remove(folder / "ant").classes == ["fox", "rose"]


def test_a_picture_in_memory_is_relabelled_as_a_file_is(photos, pixel_encoder):
    pictures = [Image.open(path) for path in sorted(photos("examples", COLORS).glob("*/*"))]
    model = fewshot.fit(pictures, ["fox"] * 5 + ["rose"] * 3, encoder=pixel_encoder)
    with pytest.raises(ValueError, match="relabel=True"):
        model.add([pictures[4]], ["rose"])
    assert model.add([pictures[4]], ["rose"], relabel=True).counts.tolist() == [4, 4]
    assert model.predict([pictures[4]]) == ["rose"]


def test_a_test_on_the_fitted_rows_and_some_others_is_refused_unless_rows_just_repeat():
    with pytest.raises(ValueError, match="most of the model's examples are among"):
        fewshot.fit(ROWS[:240], LABELS[:240]).report(ROWS[:300], LABELS[:300])
    flags = torch.randint(2, (400, 5)).float()
    model = fewshot.fit(flags[:20], flags[:20, 0].long())
    assert model.report(flags[20:], flags[20:, 0].long()).accuracy > 0.8


def test_outsiders_that_are_far_from_few_examples_never_lower_the_share_to_keep():
    rows, labels = clusters(3, 300, spread=0.3)
    model = fewshot.fit(rows[:6], labels[:6]).calibrate(outsiders=20 * torch.randn(30, 16))
    model.add(rows[6:300], labels[6:300])
    assert model.predict(rows[300:], reject=True).count(None) / 600 < 0.09


def test_the_estimator_balances_uneven_classes_as_fit_does():
    is_kept = (LABELS[:256] > 0) | (torch.arange(256) < 16)
    rows, labels = ROWS[:256][is_kept], LABELS[:256][is_kept]
    estimator = FewShotClassifier(head="kernel_ridge").fit(rows.numpy(), labels.numpy())
    expected = fewshot.fit(rows, labels).predict_proba(ROWS[256:])
    np.testing.assert_allclose(estimator.predict_proba(ROWS[256:].numpy()), expected, atol=1e-4)


def test_a_classifier_follows_its_encoders_contract_unless_it_is_told_otherwise():
    encoder = load_encoder("conv4-cifar-fs")
    images = torch.rand(6, 3, 32, 32)

    def probabilities(**options):
        classifier = PrototypicalClassifier(encoder, **options).fit(images[:4], [0, 0, 1, 1])
        return classifier.predict_proba(images[4:])

    contract = contract_of(encoder)
    assert_close(probabilities(), probabilities(scale=contract.scale, normalize=contract.normalize))
    assert not torch.allclose(probabilities(), probabilities(scale=1.0, normalize=False))


@pytest.mark.slow
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("kind", ["classifier", "multi-label", "detector"])
def test_an_export_refuses_what_is_not_a_number(kind, value, photos, tmp_path):
    need_onnx_export()
    folder = photos("examples", COLORS)
    if kind == "detector":
        model = fewshot.anomalies.fit(folder / "fox", encoder="conv4-cifar-fs", image_size=32)
    else:
        model = fewshot.fit(folder, encoder="conv4-cifar-fs", multi_label=kind == "multi-label")
    to_onnx(model, tmp_path / "m.onnx")
    with pytest.raises(ValueError, match="NaN"):
        fewshot.load(tmp_path / "m.onnx").predict(np.full((1, 3, 32, 32), value, np.float32))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["m.pt", "m.onnx"])
def test_a_model_of_texts_never_opens_a_file_that_a_string_names(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = fewshot.fit(["card a", "loan b"], ["x", "y"], encoder=tiny_text_model(tmp_path))
    model.save("m.pt")
    if name == "m.onnx":
        need_onnx_export()
        to_onnx(model, name)
    model = fewshot.load(name)
    Path("notes.txt").write_text("card\nloan")
    methods = [model.predict, model.predict_proba, model.answers]
    if name == "m.pt":
        methods.append(model.distances)
    for method in methods:
        with pytest.raises(TypeError, match=r"pass \[text\]"):
            list(method("notes.txt"))
    assert [answer.text for answer in model.answers(["notes.txt"])] == ["notes.txt"]
    assert len(model.predict(Path("notes.txt"))) == 2


def test_the_lengths_in_items_of_three_parts_are_not_learned():
    lengths = torch.arange(80) % 3 + 1
    items = list(TensorDataset(ROWS[:80], lengths, LABELS[:80]))
    with pytest.raises(ValueError, match="each item has 3 parts"):
        PrototypicalClassifier(nn.Identity()).fit(items)


def test_a_picture_of_12_bits_is_drawn_with_its_whole_range(tmp_path):
    ramp = np.linspace(0, 1, 64).reshape(8, 8)
    Image.fromarray((ramp * 4095).round().astype(np.uint16)).save(tmp_path / "a.png")
    drawn = draw_heatmap(tmp_path / "a.png", np.zeros((2, 2)), threshold=1.0)
    np.testing.assert_allclose(np.asarray(drawn)[..., 0], 255 * ramp, atol=1)
