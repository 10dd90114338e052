"""Adding, relabelling and removing examples, and recognising repeats."""

import copy
import shutil
import warnings

import pytest
import torch
from helpers import same_weights, tiny_text_model
from PIL import Image
from torch.testing import assert_close

import fewshot
from fewshot import PrototypicalClassifier
from fewshot.datasets import ImageFolder
from fewshot.fitting import add, remove

pytestmark = pytest.mark.filterwarnings("ignore:.*can only place a threshold")
COLORS = {"blue": (0, 0, 200), "green": (0, 200, 0), "red": (200, 0, 0)}
both_heads = pytest.mark.parametrize("head", ["prototypes", "kernel_ridge"])


@both_heads
def test_removing_and_relabelling_equal_a_fresh_fit(head, photos, pixel_encoder):
    files = sorted(photos("examples", COLORS).glob("*/*"))
    names = [file.parent.name for file in files]
    changed = remove(
        fewshot.fit(files, ["red", *names[1:]], encoder=pixel_encoder, head=head), files[5]
    )
    add(changed, files[:1], names[:1], relabel=True)
    del files[5], names[5]
    fresh = fewshot.fit(files, names, encoder=pixel_encoder, head=head)
    assert_close(changed.distances(files), fresh.distances(files), atol=1e-3, rtol=1e-3)
    assert changed.counts.tolist() == [4, 3, 4]
    with pytest.raises(ValueError, match="no example"):
        remove(changed, files)


@both_heads
def test_a_repeat_is_noticed_by_content_and_not_embedded(head, photos, pixel_encoder, tmp_path):
    examples, seen = photos("examples", COLORS, n=34), []
    clean = fewshot.fit(examples, encoder=pixel_encoder, head=head)
    clean.save(tmp_path / "m.pt")
    shutil.copy(examples / "red/33.png", examples / "red/again.png")
    with pytest.warns(UserWarning, match="there are 1$"):
        assert (
            fewshot.fit(examples, encoder=pixel_encoder, head=head).calibration == clean.calibration
        )
    Image.new("RGB", (9, 9), "red").save(examples / "red/new.png")
    shutil.copy(examples / "blue/9.png", examples / "green/clash.png")
    pixel_encoder.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always")
        grown = add(PrototypicalClassifier.load(tmp_path / "m.pt", pixel_encoder), examples)
    assert (seen, grown.counts.tolist()) == ([1], [34, 34, 35])
    assert any("clash.png ('green')" in str(n.message) and "9.png" in str(n.message) for n in notes)
    if head == "prototypes":
        with pytest.raises(ValueError, match="first 32"):
            remove(grown, examples / "red/new.png")


@both_heads
def test_adding_to_a_model_that_knows_no_files_says_so(head, photos, pixel_encoder):
    examples = photos("examples", COLORS)
    images = list(ImageFolder(examples, pixel_encoder.preprocess))
    classifier = PrototypicalClassifier(pixel_encoder, head=head).fit(images, sorted([*COLORS] * 4))
    with pytest.warns(UserWarning, match="repeats go unnoticed"):
        add(classifier, examples)


@both_heads
def test_removing_down_to_one_example_per_class_drops_the_calibration(head, photos, pixel_encoder):
    examples = photos("examples", COLORS, n=2)
    classifier = fewshot.fit(examples, encoder=pixel_encoder, head=head)
    remove(classifier, sorted(examples.glob("*/1.png")))
    fresh = fewshot.fit(
        sorted(examples.glob("*/0.png")), list(COLORS), encoder=pixel_encoder, head=head
    )
    assert classifier.calibration is None
    assert_close(classifier.predict_proba(examples), fresh.predict_proba(examples))


@pytest.mark.slow
def test_relabelling_every_example_keeps_the_settings(tmp_path):
    (tmp_path / "a.csv").write_text("note,label\ncard a,x\ncard b,x\nloan a,y\nloan b,y")
    table = fewshot.read_table(tmp_path / "a.csv", text_column="note")
    classifier = fewshot.fit(table, encoder=tiny_text_model(tmp_path), keep=0.7)
    add(classifier, ["card a", "card b", "loan a", "loan b"], list("ppqq"), relabel=True)
    assert classifier.predict(tmp_path / "a.csv") == list("ppqq")
    assert classifier.calibration.keep == 0.7


def test_relabelling_while_changing_to_landmarks_moves_only_that_example(
    photos, pixel_encoder, monkeypatch
):
    monkeypatch.setattr("fewshot.classifiers._landmarks.MIN_LANDMARKS", 102)
    examples = photos("examples", COLORS, n=34)
    classifier = fewshot.fit(examples, encoder=pixel_encoder)
    moved = examples / "red/0.png"
    new = photos("new", {"red": (150, 0, 0)}, n=1) / "red/0.png"
    assert "solution.landmark_rows" not in classifier.state_dict()
    add(classifier, [moved, new], ["green", "red"], relabel=True)
    assert "solution.landmark_rows" in classifier.state_dict()
    expected = {str(file): file.parent.name for file in examples.glob("*/*")}
    expected |= {str(moved): "green", str(new): "red"}
    assert dict(zip(classifier.examples.names, classifier.examples.labels, strict=True)) == expected
    assert classifier.counts.tolist() == [34, 35, 34]
    remove(classifier, examples / "red/33.png")
    assert classifier.counts.tolist() == [34, 35, 33]


def test_an_addition_that_fails_keeps_the_example_that_it_would_relabel(
    photos, pixel_encoder, tmp_path
):
    examples = photos("examples", COLORS)
    classifier = fewshot.fit(examples, encoder=pixel_encoder)
    before = copy.deepcopy(classifier.state_dict())
    (tmp_path / "broken.png").write_text("not a picture")
    with pytest.raises(ValueError, match=r"broken\.png"):
        add(
            classifier,
            [examples / "red/0.png", tmp_path / "broken.png"],
            ["blue"] * 2,
            relabel=True,
        )
    assert same_weights(classifier.state_dict(), before)


@pytest.mark.parametrize(
    ("classes", "label"), [(["1", "2"], "1.0"), ([1, 2], "1.0"), (["1.0", "2.0"], "1")]
)
def test_a_number_spelled_another_way_is_refused_with_both_spellings(classes, label):
    classifier = fewshot.fit(torch.eye(2), classes)
    with pytest.raises(ValueError, match=f"'{label}'.*'{classes[0]}'"):
        add(classifier, torch.ones(1, 2), [label])
    assert classifier.classes == classes


def test_a_label_that_is_spelled_almost_like_a_class_gets_a_note():
    classifier = fewshot.fit(torch.eye(3), ["lost_card", "loan", "1"])
    with pytest.warns(UserWarning, match="'Lost card' beside 'lost_card'"):
        add(classifier, torch.ones(1, 3), ["Lost card"])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        add(classifier, torch.rand(2, 3), ["-1", "loans"])


@pytest.mark.slow
def test_texts_that_differ_only_in_case_are_one_example_everywhere(tmp_path):
    texts = ["card a", "card b", "card c", "loan a", "loan b"]
    classifier = fewshot.fit(texts, list("xxxyy"), encoder=tiny_text_model(tmp_path))
    with pytest.raises(ValueError, match="--relabel"):
        add(classifier, ["Card  A"], ["y"])
    assert classifier.counts.tolist() == [3, 2]
    with pytest.warns(UserWarning, match="1 of these 2 inputs"):
        classifier.report(["CARD B", "loan z"], ["x", "y"])
    assert add(classifier, ["Card  A"], ["y"], relabel=True).counts.tolist() == [2, 3]
    assert remove(classifier, ["LOAN b"]).counts.tolist() == [2, 2]
    (tmp_path / "one.txt").write_text("CARD\nc")
    assert remove(classifier, tmp_path / "one.txt").counts.tolist() == [1, 2]


def test_numbers_cannot_join_classes_that_have_names(photos, pixel_encoder):
    model = fewshot.fit(
        photos("old", {"cat": (200, 0, 0), "fox": (0, 0, 200)}), encoder=pixel_encoder
    )
    with pytest.raises(ValueError, match="the labels are numbers such as 0"):
        model.add(photos("newer", {"0": (190, 0, 0), "1": (0, 0, 190)}))
