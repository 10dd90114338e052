"""What every kind of model, and its export, must do. Only public names are used."""

import copy
import json
import os
import pickle
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import need_onnx_export, same_weights
from PIL import Image
from torch import nn
from torch.testing import assert_close

import fewshot
from fewshot import Conv4Encoder, MultiLabelClassifier, PrototypicalClassifier, fitting
from fewshot.anomalies import AnomalyDetector
from fewshot.datasets import Preprocess
from fewshot.export import to_onnx

pytestmark = pytest.mark.filterwarnings("ignore:.*can only place a threshold")
COLORS = {"good": (200, 0, 0), "rose": (0, 0, 200)}
KINDS = {
    "prototypes": lambda *given, **options: fewshot.fit(*given, head="prototypes", **options),
    "kernel_ridge": fewshot.fit,
    "multi-label": lambda *given, **options: fewshot.fit(*given, multi_label=True, **options),
    "detector": lambda folder, **options: fewshot.anomalies.fit(folder / "good", **options),
}


def make_encoder():
    """A new Conv-4 is in train mode, in which each call would change its batch norms."""
    encoder = Conv4Encoder(3, 8, 8)
    encoder.preprocess = Preprocess(size=32)
    return encoder


@pytest.fixture(params=KINDS)
def model(request, photos):
    return KINDS[request.param](photos("examples", COLORS), encoder=make_encoder()).train()


@pytest.fixture
def new(photos):
    return sorted(photos("new", COLORS, n=3).glob("*/*"))


@pytest.fixture
def more(photos):
    return photos("more", {"ant": (0, 200, 0)})


def measure(model, inputs):
    method = model.anomaly_scores if hasattr(model, "anomaly_scores") else model.predict_proba
    return torch.as_tensor(method(inputs))


def to_list(decisions):
    return decisions if isinstance(decisions, list) else decisions.tolist()


def decision_in(answer):
    (name,) = {"label", "labels", "is_defect"} & set(vars(answer))
    return getattr(answer, name)


def check_answering(model, new, tmp_path):
    decisions = to_list(model.predict(new))
    assert len({str(each) for each in decisions}) > 1
    assert to_list(model.predict(new[0].parent.parent)) == decisions
    assert to_list(model.predict([Image.open(path) for path in new])) == decisions
    assert to_list(model.predict([])) == []
    assert measure(model, []).shape == (0, *measure(model, new).shape[1:])
    assert_close(measure(model, new[:1]), measure(model, new)[:1], atol=1e-4, rtol=1e-3)

    broken = tmp_path / "broken.png"
    broken.write_text("no picture")
    first, *answers = model.answers([broken, new[0].parent.parent])
    assert (first.path, "broken.png" in str(first.error)) == (str(broken), True)
    assert [answer.path for answer in answers] == list(map(str, new))
    assert [decision_in(answer) for answer in answers] == decisions
    assert [answer.error is None for answer in model.answers([broken])] == [False]
    with pytest.raises(ValueError, match=r"broken\.png"):
        model.predict([new[0], broken])


def test_all_ways_of_asking_agree(model, new, tmp_path):
    check_answering(model, new, tmp_path)


@pytest.mark.slow
def test_the_export_answers_as_the_model_does(model, new, cli, tmp_path):
    need_onnx_export()
    before = copy.deepcopy(model.state_dict())
    to_onnx(model, "m.onnx")
    assert same_weights(model.state_dict(), before) and model.encoder.training
    exported = fewshot.load("m.onnx")
    check_answering(exported, new, tmp_path)
    assert to_list(exported.predict(new)) == to_list(model.predict(new))
    assert_close(measure(exported, new), measure(model, new), atol=1e-4, rtol=1e-3)

    model.save("m.pt")
    lines = [cli("predict", name, "new").splitlines() for name in ("m.pt", "m.onnx")]
    assert [line.split("\t")[:2] for line in lines[0]] == [
        line.split("\t")[:2] for line in lines[1]
    ]
    frames = [np.array(Image.open(path)) for path in new]
    assert_close(measure(exported, frames), measure(exported, new))


def test_the_commands_serve_it(model, new, cli, more):
    model.save("m.pt")
    records = json.loads(cli("predict", "m.pt", "new", "--json"))
    assert [record["path"] for record in records] == [str(Path(*path.parts[-3:])) for path in new]
    assert len(cli("predict", "m.pt", "new", "--csv").splitlines()) == 1 + len(new)
    assert "100.0%" in cli("evaluate", "m.pt", "--data", "new").splitlines()[0]
    assert cli("fit", more, "--add", "--out", "m.pt").endswith("Saved m.pt\n")
    assert_close(measure(fewshot.load("m.pt"), new), measure(fitting.add(model, more), new))


def through_file(model, tmp_path):
    model.save(tmp_path / "m.pt")
    return fewshot.load(tmp_path / "m.pt")


def through_state_dict(model, tmp_path):
    """The model is a part of a larger module here, and the weights take a trip through a file."""
    torch.save(nn.Sequential(model).state_dict(), tmp_path / "weights.pt")
    holder = nn.Sequential(type(model)(make_encoder()))
    holder.load_state_dict(torch.load(tmp_path / "weights.pt", weights_only=True))
    return holder[0]


COPIERS = {
    "file": through_file,
    "state_dict": through_state_dict,
    "deepcopy": lambda model, _: copy.deepcopy(model),
    "pickle": lambda model, _: pickle.loads(pickle.dumps(model)),
}


@pytest.mark.parametrize("copier", COPIERS)
def test_a_copy_answers_and_learns_as_the_original_and_apart_from_it(
    model, copier, new, more, tmp_path
):
    before = measure(model, new)
    other = COPIERS[copier](model, tmp_path)
    assert type(other) is type(model)
    assert_close(measure(other, new), before)
    fitting.add(other, more)
    assert torch.equal(measure(model, new), before)
    assert_close(measure(other, new), measure(fitting.add(model, more), new))


def test_a_state_dict_without_the_models_state_is_refused(model):
    weights = {key: value for key, value in model.state_dict().items() if "encoder." in key}
    with pytest.raises(RuntimeError, match="Missing key"):
        model.load_state_dict(weights)


def test_it_is_moved_and_cast_as_a_whole_but_never_to_half_precision(model, new):
    pictures = model.encoder.preprocess(new[0])[None]
    before = measure(model, pictures)
    assert_close(measure(model.double(), pictures.double()).float(), before, atol=1e-4, rtol=1e-3)
    learned = {
        key: value for key, value in model.half().state_dict().items() if "encoder." not in key
    }
    assert torch.float16 not in {value.dtype for value in learned.values()}
    elsewhere = model.to("meta").state_dict()
    assert [key for key, value in elsewhere.items() if not value.is_meta] == ["_extra_state"]


def test_copies_count_once_however_they_were_saved(model, new, tmp_path):
    before = measure(model, new)
    again = shutil.copytree(tmp_path / "examples/good", tmp_path / "again/good")
    Image.open(again / "0.png").save(again / "other.bmp")
    with pytest.warns(fewshot.FewShotWarning, match="count only once; there are 5") as notes:
        fitting.add(model, again.parent)
    assert notes[0].filename == __file__
    assert_close(measure(model, new), before)


def test_a_change_that_fails_leaves_nothing_behind(model, more):
    before = copy.deepcopy(model.state_dict())
    (more / "ant/z.png").write_text("no picture")
    with pytest.raises(ValueError, match=r"z\.png"):
        fitting.add(model, more)
    assert same_weights(model.state_dict(), before)
    assert all(module.training for module in model.modules())


def test_the_models_own_examples_never_count_in_a_test(model, new, tmp_path):
    expected = model.report(tmp_path / "new")
    shutil.copy(tmp_path / "examples/good/0.png", tmp_path / "new/good/own.png")
    with pytest.warns(UserWarning, match="1 of these 7 inputs are the model's examples"):
        assert repr(model.report(tmp_path / "new"))[:40] == repr(expected)[:40]
    with pytest.raises(ValueError, match="all of these inputs"):
        model.report([tmp_path / "new/good/own.png"], [["good"] if model.multi_label else "good"])


def test_the_file_holds_no_path_and_only_the_list_names_the_examples(model, new, tmp_path):
    model.save(tmp_path / "m.pt")
    for stored in ((tmp_path / "m.pt").read_bytes(), pickle.dumps(model.state_dict())):
        assert b"0.png" not in stored and tmp_path.name.encode() not in stored
    private = tmp_path / "m.examples.csv"
    assert str(tmp_path / "examples/good/0.png") in private.read_text()
    assert os.name == "nt" or private.stat().st_mode & 0o077 == 0
    assert fewshot.load(tmp_path / "m.pt").examples.names == model.examples.names

    header, *rows = private.read_text().splitlines()
    edited = [row.replace("0.png", "other.png") for row in reversed(rows)]
    private.write_text("\n".join([header, *edited]))
    untouched = [name for name in model.examples.names if not name.endswith("0.png")]
    assert fewshot.load(tmp_path / "m.pt").examples.names == untouched

    private.unlink()
    alone = fewshot.load(tmp_path / "m.pt")
    assert alone.examples.names == []
    with pytest.raises(ValueError, match="list of examples"):
        fitting.remove(alone, tmp_path / "examples/good")
    assert_close(measure(alone, new), measure(model, new))


def test_models_whose_names_differ_only_in_the_suffix_keep_their_own_lists(photos, tmp_path):
    models = {
        name: fewshot.fit(photos(f"for {name}", COLORS), encoder=make_encoder())
        for name in ("m.pt", "m.v2", "m")
    }
    for name, model in models.items():
        model.save(tmp_path / name)
    for name, model in models.items():
        assert fewshot.load(tmp_path / name).examples.names == model.examples.names


def test_adding_moved_files_again_notes_their_new_paths(model, tmp_path):
    moved = (tmp_path / "examples").rename(tmp_path / "moved")
    with pytest.warns(UserWarning, match="count only once"):
        model.add(moved / "good" if isinstance(model, AnomalyDetector) else moved)
    assert model.examples.names and all(map(os.path.isfile, model.examples.names))


def test_a_file_with_the_path_of_one_example_and_the_content_of_another(model, tmp_path):
    first, second, *_ = model.examples.names
    shutil.copy(second, first)
    with pytest.raises(ValueError, match="path of one example and the content of another"):
        model.remove(first)
    os.remove(first)
    assert model.remove(first).examples.names[0] == second


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux allows such a name")
def test_the_list_keeps_a_name_that_is_not_utf8(model, tmp_path):
    name = os.fsdecode(os.fsencode(tmp_path) + b"/examples/good/caf\xe9.png")
    os.rename(tmp_path / "examples/good/0.png", name)
    with pytest.warns(UserWarning, match="count only once"):
        model.add(
            tmp_path / ("examples/good" if isinstance(model, AnomalyDetector) else "examples")
        )
    model.save(tmp_path / "m.pt")
    assert name in fewshot.load(tmp_path / "m.pt").examples.names


def test_a_list_keeps_only_the_names_that_fit_the_model(photos, tmp_path):
    paths = sorted(photos("examples", COLORS).glob("*/*"))
    labels = [path.parent.name for path in paths]
    model = fewshot.fit(paths, labels, encoder=make_encoder())
    model.save(tmp_path / "m.pt")
    fewshot.fit(paths, labels[::-1], encoder=make_encoder()).save(tmp_path / "other.pt")
    shutil.copy(tmp_path / "m.examples.csv", tmp_path / "other.examples.csv")
    assert fewshot.load(tmp_path / "other.pt").examples.names == []

    nameless = copy.deepcopy(model)
    nameless.load_state_dict(model.state_dict())
    nameless.save(tmp_path / "m.pt")
    assert fewshot.load(tmp_path / "m.pt").examples.names == model.examples.names
    fewshot.fit(torch.randn(4, 3), [0, 0, 1, 1], keep=0.5).save(tmp_path / "m.pt")
    assert "png" not in (tmp_path / "m.examples.csv").read_text()


def test_a_cameras_frames_are_pictures(model, new):
    frames = [np.array(Image.open(path)) for path in new]
    for inputs in (frames, tuple(frames)):
        assert_close(measure(model, inputs), measure(model, new))


@pytest.mark.parametrize("kind", [PrototypicalClassifier, MultiLabelClassifier, AnomalyDetector])
def test_an_unfitted_model_says_so_and_can_be_copied(kind, tmp_path):
    model = kind(make_encoder())
    model.load_state_dict(copy.deepcopy(model).state_dict())
    for call in (model.predict, model.save):
        with pytest.raises(ValueError, match="not fitted"):
            call([])
    with pytest.raises(TypeError, match="load_encoder"):
        kind("facebook/dinov2-small")


def run_while_paused(model, paused_call, other_call):
    """Hold one call just before the encoder runs, make another call meanwhile, and go on."""
    has_arrived, may_go_on = threading.Event(), threading.Event()

    def pause(*_):
        if not has_arrived.is_set():
            has_arrived.set()
            assert may_go_on.wait(30)

    model.encoder.register_forward_pre_hook(pause)
    for module in model.encoder.modules():  # Not every model calls the encoder's own forward.
        if isinstance(module, Conv4Encoder):
            embed_grid = module._embed_grid
            module._embed_grid = lambda images, embed=embed_grid: pause() or embed(images)
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(paused_call)
        assert has_arrived.wait(30)
        other_call()
        may_go_on.set()
        return result.result()


def test_several_threads_get_the_same_answers_and_change_nothing(model, new):
    expected = measure(model, new)
    before = copy.deepcopy(model.state_dict())
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: measure(model, new), range(60)))
    assert_close(results, [expected] * 60)
    assert same_weights(model.state_dict(), before)
    assert all(module.training for module in model.modules())


def test_a_call_sees_one_state_while_another_thread_adds_examples(model, new, more):
    expected = to_list(model.predict(new)), measure(model, new)
    decisions = run_while_paused(
        model, lambda: model.predict(new), lambda: fitting.add(model, more)
    )
    assert to_list(decisions) == expected[0]
    assert not np.array_equal(measure(model, new), expected[1])


def test_two_additions_at_once_are_both_kept(model, new, more, photos):
    folders = [more, photos("others", {"owl": (99, 99, 0)})]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda folder: fitting.add(model, folder), folders))
    for folder in folders:
        with pytest.warns(UserWarning, match="count only once; there are 4"):
            fitting.add(model, folder)
