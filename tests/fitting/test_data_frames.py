"""Data frames whose columns are measurements."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import need_onnx_export
from sklearn.datasets import load_digits, load_wine
from torch.testing import assert_close

import fewshot
from fewshot.export import to_onnx
from fewshot.sklearn import FewShotClassifier

pytestmark = pytest.mark.filterwarnings("ignore:.*can only place a threshold")
WINE, GRAPES = load_wine(return_X_y=True, as_frame=True)


def fit_five(frame, labels, seed=0, **options):
    """Return a model of five rows of each class, and the positions of the other rows."""
    chosen = labels.groupby(labels).sample(5, random_state=seed).index
    return fewshot.fit(frame.loc[chosen], labels[chosen], **options), frame.index.difference(chosen)


def test_columns_in_mixed_units_count_alike():
    scores = []
    for seed in range(5):
        model, rest = fit_five(WINE, GRAPES, seed)
        scores.append(model.score(WINE.loc[rest], GRAPES[rest]))
    assert np.mean(scores) > 0.9


def test_columns_in_one_unit_keep_it():
    model, _ = fit_five(*load_digits(return_X_y=True, as_frame=True))
    assert model.encoder is None


@pytest.mark.parametrize("name", ["SampleId", "patient_id", "row", "day"])
def test_a_column_that_identifies_the_rows_is_left_out(name):
    numbers = np.arange(len(WINE)) // (2 if name == "patient_id" else 1)
    frame = WINE.assign(**{name: numbers})
    for make in (fewshot.fit, FewShotClassifier().fit):
        with pytest.warns(UserWarning, match=f"'{name}' numbers the rows"):
            model = make(frame, GRAPES)
        assert_close(model.predict_proba(frame), model.predict_proba(frame.assign(**{name: 0})))


def test_the_column_of_the_labels_is_not_learned_from():
    frame = WINE.assign(grape=GRAPES)
    assert fewshot.fit(frame, frame["grape"]).score(WINE + 1e-3, GRAPES) > 0.95


@pytest.mark.parametrize("name", ["sample_no", "sampleid", "uv_index", "record"])
def test_whole_numbers_that_may_be_ids_are_refused_until_they_are_floats(name):
    numbers = 1000 + 3 * np.arange(len(WINE))
    frame = WINE.assign(**{name: numbers if name == "record" else numbers[::-1]})
    with pytest.raises(ValueError, match=f"'{name}' has a different whole number.*astype"):
        fewshot.fit(frame, GRAPES)
    model = fewshot.fit(frame.astype(float), GRAPES)
    with pytest.raises(ValueError, match=f"one column called '{name}'"):
        model.predict(WINE)


def test_the_labels_are_not_learned_from_in_any_other_form():
    frame = WINE.assign(grape=GRAPES)
    for labels in (GRAPES.to_numpy(), GRAPES.tolist()):
        with pytest.raises(ValueError, match="'grape' equals the labels"):
            fewshot.fit(frame, labels)
    numbered = frame.set_axis(range(14), axis=1)
    assert len(fewshot.fit(numbered, numbered[13]).predict(numbered.drop(columns=13))) == len(WINE)
    assert fewshot.fit(numbered.drop(columns=13), GRAPES.rename(0)).prototypes.shape == (3, 13)

    tagged = WINE.assign(first=GRAPES == 0, second=GRAPES == 1)
    model = fewshot.fit(tagged, tagged[["first", "second"]].astype(int), multi_label=True)
    assert model.predict(WINE)[0] == ["first"]


def test_the_units_are_chosen_again_when_examples_are_added():
    rng = np.random.default_rng(0)
    labels = np.repeat([0, 1, 2], 110)
    frame = pd.DataFrame(rng.normal(size=(330, 3)) * [50, 0.1, 1], columns=["grams", "mm", "c"])
    frame.loc[labels == 1, "grams"] += 1000
    frame.loc[labels == 2, "mm"] += 1
    first, added = np.r_[:10, 110:120], np.r_[220:230]
    model = fewshot.fit(frame.iloc[first], labels[first])
    assert model.encoder is None
    assert model.add(frame.iloc[added], labels[added]).score(frame, labels) > 0.97


def test_a_models_own_fit_reads_a_frame_as_the_function_does():
    frame = WINE.assign(id=np.random.default_rng(0).permutation(10_000)[: len(WINE)])
    with pytest.warns(UserWarning, match="'id' numbers the rows"):
        single = fewshot.PrototypicalClassifier(head="kernel_ridge").fit(frame[::9], GRAPES[::9])
    expected = fewshot.fit(WINE[::9], GRAPES[::9], balanced=False)
    assert torch.equal(single.predict(frame), expected.predict(WINE))
    label_sets = [[grape] for grape in GRAPES[::9]]
    several = fewshot.MultiLabelClassifier().fit(WINE[::9], label_sets)
    expected = fewshot.fit(WINE[::9], label_sets, multi_label=True)
    assert_close(several.predict_proba(WINE), expected.predict_proba(WINE), atol=0.03, rtol=0)


def test_whole_numbers_and_rounding_errors_are_harmless():
    counts = (100 * WINE).astype(int)
    assert fit_five(counts, GRAPES)[0].score(counts[100:], GRAPES[100:]) > 0.85
    model, rest = fit_five(WINE.assign(z=np.resize([0.3, 0.1 + 0.2], len(WINE))), GRAPES)
    assert model.score(WINE.assign(z=0.3001).loc[rest], GRAPES[rest]) > 0.85


def test_a_column_that_varies_only_in_added_rows_counts_as_in_a_new_fit():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"a": rng.normal(size=90), "b": 1000 * rng.normal(size=90), "c": 0.0})
    labels = pd.Series(np.arange(90) % 3)
    frame.loc[labels == 1, "a"] += 6
    frame.loc[labels == 2, "c"] = 0.002
    first, added = (np.flatnonzero(mask[:30]) for mask in (labels < 2, labels == 2))
    model = fewshot.fit(frame.iloc[first], labels[first]).add(frame.iloc[added], labels[added])
    assert model.score(frame[30:], labels[30:]) > 0.95


def test_a_column_that_is_too_fine_for_float32_is_not_exported(tmp_path):
    need_onnx_export()
    model, _ = fit_five(WINE.assign(time=1.7e9 + WINE["alcohol"]), GRAPES)
    with pytest.raises(ValueError, match="'time' varies too little"):
        to_onnx(model, tmp_path / "m.onnx")


def test_a_later_frame_is_read_by_name_also_after_saving(tmp_path):
    model, _ = fit_five(WINE, GRAPES)
    model.save(tmp_path / "m.pt")
    loaded = fewshot.load(tmp_path / "m.pt")
    later = WINE[WINE.columns[::-1]].assign(note="new", batch=7)
    assert_close(loaded.predict_proba(later), model.predict_proba(WINE))
    with pytest.raises(ValueError, match="'alcohol'"):
        loaded.predict(WINE.drop(columns="alcohol"))
    with pytest.raises(ValueError, match="'ash' has a value that is missing"):
        loaded.predict(WINE.assign(ash=np.nan))


@pytest.mark.slow
def test_the_export_scales_and_finds_the_columns(tmp_path):
    need_onnx_export()
    model, _ = fit_five(WINE, GRAPES)
    to_onnx(model, tmp_path / "m.onnx")
    found = fewshot.load(tmp_path / "m.onnx").predict_proba(WINE[WINE.columns[::-1]])
    np.testing.assert_allclose(found, model.predict_proba(WINE), atol=1e-3)


def test_a_column_of_ids_is_not_taken_for_texts():
    frame = pd.DataFrame({"id": ["s1", "s2"], "mass": [1.0, 2.0], "label": ["a", "b"]})
    with pytest.raises(ValueError, match="also 'id'"):
        fewshot.fit(frame)
    assert fewshot.fit(frame.drop(columns="id")).predict(frame) == ["a", "b"]


def test_numbered_rows_are_no_measurement_and_an_own_encoder_gets_the_frames_type():
    with pytest.warns(UserWarning, match="'Sample ID' numbers the rows"):
        model = fewshot.fit(WINE.assign(**{"Sample ID": WINE.index, "Label": GRAPES}))
    assert_close(model.predict_proba(WINE), fewshot.fit(WINE, GRAPES).predict_proba(WINE))
    own = fewshot.fit(WINE.astype("float32"), GRAPES, encoder=torch.nn.Linear(13, 4))
    assert own.prototypes.shape == (3, 4)


def test_unnamed_columns_of_labels_keep_the_order_of_the_first_frame():
    marks = pd.DataFrame({"strong": WINE["alcohol"] > 13, "dark": WINE["hue"] < 1}).astype(int)
    model = fewshot.fit(WINE[::2], marks[::2], multi_label=True)
    assert model.score(WINE[1::2], marks[1::2].to_numpy()) == model.score(WINE[1::2], marks[1::2])
    with pytest.raises(ValueError, match="all of these inputs"):
        model.report(WINE[::2], marks[::2])


def test_the_estimator_scales_a_frame_as_fit_does():
    unnamed = pd.DataFrame(WINE.to_numpy())
    found = FewShotClassifier().fit(unnamed[::9], GRAPES[::9]).predict_proba(unnamed)
    np.testing.assert_allclose(found, fewshot.fit(WINE[::9], GRAPES[::9]).predict_proba(WINE))


def test_features_that_would_overflow_are_refused():
    with pytest.raises(ValueError, match="above"):
        fewshot.fit(torch.eye(4) * 1e18, [0, 0, 1, 1])
