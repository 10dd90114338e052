"""Models that use the names of their classes, or have nothing else."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import need_onnx_export, tiny_text_model
from PIL import Image
from tiny_models import save_model_with_towers
from torch import nn
from torch.testing import assert_close

import fewshot
from fewshot import fitting
from fewshot.encoders import PretrainedEncoder, declare, load_encoder
from fewshot.encoders._built_in import BuiltIn

pytestmark = pytest.mark.filterwarnings("ignore:.*can only place a threshold")
COLORS = {"cat": (200, 0, 0), "fox": (0, 0, 200)}
NAMES = ["ant", "bee", "cat", "dog", "elk", "fox", "gnu", "hen"]


class Rows(BuiltIn):
    """An encoder of rows, whose text tower puts each name on one axis."""

    def __init__(self, order=range(8)):
        super().__init__()
        self.axes = dict(zip(NAMES, torch.eye(40)[list(order)], strict=True))

    def forward(self, rows):
        return nn.functional.normalize(rows)

    def _embed_names(self, phrases):
        return torch.stack([self.axes[phrase] for phrase in phrases])


def draw(n_each):
    """The first eight features tell the class. The others are a background that hides it."""
    columns = torch.arange(8).repeat(n_each)
    rows = torch.randn(len(columns), 40)
    rows[:, :8] = torch.eye(8)[columns] + 0.25 * rows[:, :8]
    return rows, [NAMES[column] for column in columns]


def mean_accuracy(encoder, n_each, rename=lambda label: label):
    torch.manual_seed(1)
    queries, answers = draw(30)
    scores = []
    for _ in range(8):
        rows, labels = draw(n_each)
        model = fewshot.fit(rows, list(map(rename, labels)), encoder=encoder)
        scores.append(model.score(queries, list(map(rename, answers))))
    return np.mean(scores)


def test_one_example_is_no_worse_than_good_names_and_wrong_names_do_no_harm():
    torch.manual_seed(1)
    queries, answers = draw(30)
    by_names = np.mean(np.array(NAMES)[queries[:, :8].argmax(1)] == answers)
    without_names = mean_accuracy(Rows(), 1, NAMES.index)
    assert without_names < 0.4 < 0.95 < by_names
    assert mean_accuracy(Rows(), 1) > by_names - 0.02
    assert mean_accuracy(Rows(range(20, 28)), 1) > without_names - 0.02


@pytest.mark.parametrize("name", ["hen", "A17"])
def test_a_class_with_a_useless_name_is_still_found_among_good_names(name):
    def distinct(n_each):
        rows, labels = draw(n_each)
        rows[:, 8:] *= 0.2
        return rows, [name if label == "hen" else label for label in labels]

    model = fewshot.fit(*distinct(5), encoder=Rows([*range(7), 30]))
    assert model.report(*distinct(30)).classes[name]["recall"] > 0.6


def test_names_help_several_labels_too():
    def draw_sets(n):
        marks = torch.rand(n, 8) < 0.3
        rows = torch.randn(n, 40)
        rows[:, :8] = marks + 0.25 * rows[:, :8]
        return rows, [[NAMES[column] for column in row.nonzero()[:, 0]] for row in marks]

    examples, test = draw_sets(25), draw_sets(200)
    named = fewshot.fit(*examples, encoder=Rows(), multi_label=True).score(*test)
    plain = nn.Identity()
    declare(plain, normalize=True)
    assert named > fewshot.fit(*examples, encoder=plain, multi_label=True).score(*test) + 0.15


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["siglip", "clip"])
def test_names_alone_rank_the_classes_as_the_whole_model_does(kind, photos, tmp_path):
    whole, tokenizer, processor = save_model_with_towers(kind, tmp_path / kind)
    files = sorted(photos("new", COLORS | {"owl": (9, 200, 99)}).glob("*/*"))
    model = fewshot.fit(classes=["owl", "red_fox", "Cat"], encoder=tmp_path / kind)
    assert (model.classes, model.counts.tolist()) == (["Cat", "owl", "red_fox"], [0, 0, 0])
    texts = tokenizer(["cat", "owl", "red fox"], padding="max_length", max_length=4)
    pixels = torch.stack([model.preprocess(file) for file in files])
    logits = whole(torch.tensor(texts["input_ids"]), pixels).logits_per_image
    assert torch.equal(model.predict_proba(files).argsort(1), logits.argsort(1))
    reference = processor(Image.open(files[0]), return_tensors="pt")["pixel_values"]
    assert_close(pixels[0], reference[0], atol=0.03, rtol=0)


@pytest.mark.slow
def test_a_model_grows_from_names_and_keeps_them_without_the_tower(photos, cli, tmp_path):
    save_model_with_towers("siglip", tmp_path / "siglip")
    photos("new", COLORS)
    out = cli(
        "fit", "--class", "cat", "fox", "--class", "owl", "--encoder", "siglip", "--out", "m.pt"
    )
    assert "known only by its name" in out and "Not calibrated" in out
    assert str(tmp_path).encode() not in (tmp_path / "m.pt").read_bytes()
    shutil.rmtree(tmp_path / "siglip")
    assert "of every class" in cli("predict", "m.pt", "new", "--reject", fails=True)
    assert len(cli("suggest", "new", "-n", 3, "--model", "m.pt").splitlines()) == 4

    cli("fit", photos("some", COLORS), "--add", "--out", "m.pt")
    model = fewshot.load("m.pt")
    assert (model.counts.tolist(), model.calibration) == ([4, 4, 0], None)
    assert model.score("new") >= 0.5
    with pytest.raises(ValueError, match="'owl' needs an example"):
        model.calibrate()
    assert model.leave_one_out()["owl"] is None
    need_onnx_export()
    cli("export", "m.pt", "m.onnx")
    served = fewshot.load("m.onnx").predict_proba("new")
    np.testing.assert_allclose(served, model.predict_proba("new"), atol=2e-3)

    with pytest.raises(ValueError, match="'ant' needs the encoder's text tower"):
        fitting.add(model, photos("ants", {"ant": (0, 0, 0)}))
    fitting.add(model, photos("owls", {"owl": (0, 200, 0)}))
    assert model.calibration is not None and model.score("new") == 1
    fitting.remove(model, "owls")
    assert model.counts.tolist() == [4, 4, 0]
    assert model.forget("owl").calibration is not None


@pytest.mark.slow
def test_a_new_class_loads_the_tower_again(photos, tmp_path):
    save_model_with_towers("siglip", tmp_path / "siglip")
    fewshot.fit(photos("some", COLORS), encoder=tmp_path / "siglip").save(tmp_path / "m.pt")
    model = fewshot.PrototypicalClassifier.load(
        tmp_path / "m.pt", load_encoder(tmp_path / "siglip")
    )
    assert fitting.add(model, classes=["owl"]).classes == ["cat", "fox", "owl"]


@pytest.mark.slow
def test_texts_start_from_names_and_an_example_corrects_them(tmp_path):
    model = fewshot.fit(classes=["card", "loan"], encoder=tiny_text_model(tmp_path))
    assert model.predict(["loan loan", "card card"]) == ["loan", "card"]
    assert model.predict(["card card loan"]) == ["card"]
    fitting.add(model, ["card card loan"], ["loan"])
    assert model.predict(["card card loan", "loan loan", "card"]) == ["loan", "loan", "card"]
    assert [each.nearest_example for each in model.answers(["card", "loan"])] == [
        None,
        "card card loan",
    ]


@pytest.mark.parametrize("container", [np.array, pd.Series])
def test_the_names_may_be_an_array(container):
    rows, labels = draw(1)
    model = fewshot.fit(rows[:4], labels[:4], classes=container(NAMES[4:6]), encoder=Rows())
    assert fitting.add(model, classes=container(NAMES[6:])).classes == NAMES


def test_the_flag_takes_no_path_and_no_list_for_a_name(cli, photos):
    photos("more", COLORS)
    assert "before --class" in cli("fit", "--class", "owl", "more", "--out", "m.pt", fails=True)
    assert "with spaces" in cli("fit", "--class", "cat,fox", "--out", "m.pt", fails=True)
    assert "--media" in cli("fit", "--class", "cat, wild", "fox", "--out", "m.pt", fails=True)


def test_what_cannot_start_from_names_is_refused(photos, pixel_encoder):
    rows, labels = draw(2)
    for options, message in [
        ({"classes": ["cat", "fox"]}, "--media"),
        ({"classes": ["cat", "fox"], "encoder": pixel_encoder}, "cannot compare"),
        ({"examples": rows, "labels": labels, "classes": ["A17"], "encoder": Rows()}, "a code"),
        ({"examples": rows, "labels": labels, "classes": ["x"], "head": "prototypes"}, "default"),
        ({"examples": rows, "labels": labels, "media": "texts"}, "would read tensors"),
        ({"classes": ["cat", "fox"], "multi_label": True}, "does not apply"),
    ]:
        with pytest.raises(ValueError, match=message):
            fewshot.fit(**options)
    with pytest.raises(TypeError, match="nothing to learn"):
        fewshot.fit()


@pytest.mark.slow
def test_bfloat16_changes_an_embedding_little_and_never_a_gradient(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    save_model_with_towers("siglip", tmp_path)
    encoder = PretrainedEncoder(tmp_path)
    images = torch.randn(3, 3, 32, 32)
    exact = fewshot.embed(encoder, images)
    encoder.uses_bfloat16 = True
    assert 0 < (fewshot.embed(encoder, images) - exact).norm() < 0.03 * exact.norm()
    assert_close(encoder(images), exact)
