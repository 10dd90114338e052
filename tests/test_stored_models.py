"""Every stored model gives the answers that were recorded for it, and can be added to.

The files in format-*/ were written by the code that introduced the format. Each answers.json was
written by the code of its folder, and the first one also covers the earlier folders. Never
rewrite them.
"""

import json
from pathlib import Path

import pytest
from stored_answers import ROWS, TEXTS, choose_inputs, draw_picture, record_answers

import fewshot
from fewshot.anomalies import AnomalyDetector
from fewshot.encoders import FeatureMaps, load_encoder

HERE = Path(__file__).parent
RECORDED = {}
for file in HERE.glob("format-*/answers.json"):
    RECORDED |= json.loads(file.read_text())
MODELS = sorted(path.relative_to(HERE).as_posix() for path in HERE.glob("format-*/*.pt"))
EXPORTS = sorted(path.relative_to(HERE).as_posix() for path in HERE.glob("format-*/*.onnx"))

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


def check_answers(model, name):
    answers = record_answers(model, choose_inputs(HERE / name))
    assert answers["decisions"] == RECORDED[name]["decisions"]
    assert answers["scores"] == pytest.approx(RECORDED[name]["scores"], rel=5e-3, abs=1e-5)


@pytest.mark.parametrize("name", MODELS + EXPORTS)
def test_it_gives_the_recorded_answers(name):
    check_answers(fewshot.load(HERE / name), name)


@pytest.mark.parametrize("name", MODELS)
def test_it_gives_them_again_after_it_is_saved_in_the_present_format(name, tmp_path):
    fewshot.load(HERE / name).save(tmp_path / "model.pt")
    check_answers(fewshot.load(tmp_path / "model.pt"), name)


@pytest.mark.parametrize("name", MODELS)
def test_it_can_be_added_to(name):
    model = fewshot.load(HERE / name)
    inputs = choose_inputs(HERE / name)
    if isinstance(model, AnomalyDetector):
        before = model.anomaly_scores(inputs)
        assert model.add(inputs).anomaly_scores(inputs)[0] < before[0]
        return
    label = 7 if inputs is ROWS else "owl"
    if name.endswith("named_pictures.pt"):
        label = "X7"  # A new name would need the text tower, which came from a local folder.
    has_several_labels = isinstance(model, fewshot.MultiLabelClassifier)
    examples = ["zz zy", "zx zz", "zw zz"] if inputs is TEXTS else inputs
    old_classes = model.classes
    fewshot.fitting.add(model, examples, [[label] if has_several_labels else label] * 3)
    assert model.classes == sorted([*old_classes, label])
    assert model.predict_proba(inputs).isfinite().all()


def test_a_stored_encoder_of_feature_maps_opens_whole():
    encoder = load_encoder(HERE / "format-3/run-maps")
    maps = encoder(encoder.preprocess(draw_picture(100))[None])
    assert isinstance(encoder, FeatureMaps)
    assert maps[0, 1].tolist() == pytest.approx([0.1941, 0, 0.0544, 0.0272], abs=2e-3)
