"""Guards for what every later release must keep: names and stored files."""

import dataclasses
import functools
import inspect
import json
import operator
import pickle
import re
import shutil
from pathlib import Path

import onnxruntime
import pytest
import torch
from helpers import ROOT, need_onnx_export, python
from PIL import Image
from torch.utils.data import TensorDataset

import fewshot
from fewshot import (
    PrototypicalClassifier,
    TrainConfig,
    datasets,
    evaluate,
    heads,
    recipes,
    runtime,
    train,
)
from fewshot.cli._main import build_parser
from fewshot.encoders import load_encoder
from fewshot.export import to_onnx
from fewshot.training import load_head

HERE = Path(__file__).parent
MANUAL = {
    page.name: page.read_text(encoding="utf-8")
    for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md"))
    if page.name not in ("contributing.md", "migrating.md")  # They name other code too.
}


def documented_attributes(cls):
    """Yield the names under "Attributes:" in the docstrings of a class and its bases."""
    for base in cls.__mro__:
        if base.__module__.startswith("fewshot"):
            _, _, after_heading = inspect.cleandoc(base.__doc__ or "").partition("Attributes:\n")
            section, _, _ = after_heading.partition("\n\n")
            yield from re.findall(r"^    (\w+): ", section, re.MULTILINE)


def test_every_name_in_the_manual_exists():
    starts = "|".join(dir(fewshot))
    names = re.findall(rf"`(?:fewshot\.)?((?:{starts})(?:\.\w+)*)[`(]", "\n".join(MANUAL.values()))
    names = [name for name in names if not name.endswith((".py", ".pt", ".onnx"))]
    assert len(set(names)) > 40
    for name in set(names):
        operator.attrgetter(name)(fewshot)


def test_every_flag_in_the_manual_exists():
    (commands,) = build_parser()._subparsers._group_actions
    known = {flag for each in commands.choices.values() for flag in each._option_string_actions}
    pages = [text for name, text in MANUAL.items() if name not in ("results.md", "performance.md")]
    flags = set(re.findall(r"`(--[a-z][\w-]*)", "\n".join(pages)))
    assert len(flags) > 30
    assert flags - known - {"--version"} == set()


@pytest.mark.slow
def test_documented_attributes_exist(photos):
    classifier = PrototypicalClassifier.load(STORED / "pretrained.pt")
    folder = datasets.ImageFolder(photos("photos", {"a": (0, 0, 0)}), classifier.encoder.preprocess)
    result = evaluate(torch.eye(4), [0, 1] * 2, n_way=2, n_support=1, n_query=1, n_episodes=2)
    glyphs = datasets.Glyphs("val")
    for value in (classifier.encoder, classifier.calibration, folder, result, glyphs):
        names = list(documented_attributes(type(value)))
        assert names and all(hasattr(value, name) for name in names)


USE_THE_BLOCKS = """
import sys, torch, fewshot, fewshot.cli

for name in dir(fewshot):  # each part is imported on first use
    getattr(fewshot, name)
images, labels = torch.rand(4, 1, 16, 16), torch.tensor([0, 1, 0, 1])
encoder = fewshot.Conv4Encoder(1, 2, 2)
for episode in fewshot.EpisodicSampler(labels, n_way=2, n_support=1, n_query=1, n_episodes=1):
    fewshot.prototypical_loss(encoder(images[episode]), labels[episode], 1).loss.backward()
fewshot.PrototypicalClassifier(encoder).fit(images, labels).predict(images)
embeddings = fewshot.embed(encoder, images)
fewshot.evaluate(embeddings, labels, n_way=2, n_support=1, n_query=1, n_episodes=2)
print(*sys.modules)
"""
OPTIONAL_MODULES = {
    *("torchvision", "matplotlib", "pillow_heif", "openpyxl", "sklearn", "pandas", "datasets"),
    *("transformers", "timm", "tokenizers", "safetensors", "huggingface_hub"),
    *("onnx", "onnxscript", "onnxruntime"),
}


@pytest.mark.slow
def test_using_the_blocks_loads_neither_torchvision_nor_an_extra():
    loaded = set(python("-c", USE_THE_BLOCKS).split())
    assert {"fewshot.encoders", "fewshot.datasets", "fewshot.export", "fewshot.plots"} <= loaded
    assert loaded & OPTIONAL_MODULES == set()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("names", "limit"),
    [("Conv4Encoder, EpisodicSampler, prototypical_loss", 3500), ("PrototypicalClassifier", 8000)],
)
def test_the_blocks_load_little_of_the_package(names, limit):
    code = f"""
import sys
from fewshot import {names}
for name, module in list(sys.modules.items()):
    if name.startswith("fewshot"):
        print(module.__file__)
"""
    files = [Path(line) for line in python("-c", code).splitlines()]
    assert 1000 < sum(path.read_text(encoding="utf-8").count("\n") for path in files) <= limit
    assert not [path for path in files if path.parent.name == "_sources"]


# The files in format-*/ were written by the release that introduced the format. Never rewrite them.
STORED = HERE / "format-1"
IMAGES = torch.arange(8 * 3 * 16 * 16).view(8, 3, 16, 16).sqrt().mul(3).sin()
STOPPED = TrainConfig(n_way=2, n_support=1, n_query=1, n_episodes=4)
STOPPED_EARLY = dataclasses.replace(STOPPED, checkpoint_every=2, learning_rate=0.1)
STOPPED_FAST = dataclasses.replace(STOPPED_EARLY, objective="classes", optimizer="muon")


def scaled_head():
    return functools.partial(heads.prototypes, scale=torch.nn.Parameter(torch.tensor(1.0)))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("conv4", [0.88459, 0.91913]),
        ("resnet12", [0.75562, 4.6251]),
        pytest.param("pretrained", [0.061219, 0.81196], marks=pytest.mark.slow),
    ],
)
def test_stored_classifiers_open_whole(name, expected):
    classifier = PrototypicalClassifier.load(STORED / f"{name}.pt")
    assert (classifier.classes, classifier.counts.tolist()) == (["cat", "été"], [2, 2])
    assert (classifier.calibration.keep, classifier.encoder.preprocess.size) == (0.8, 16)
    assert None not in classifier.leave_one_out().values()
    assert classifier.distances(IMAGES[7:])[0].tolist() == pytest.approx(expected, rel=2e-3)


def test_a_stored_kernel_ridge_model_opens_whole():
    classifier = PrototypicalClassifier.load(HERE / "format-2/kernel_ridge.pt")
    assert (classifier.head, classifier.counts.tolist()) == ("kernel_ridge", [3, 2])
    assert classifier.distances(IMAGES[7:])[0].tolist() == pytest.approx(
        [0.95443, 0.79385], rel=2e-3
    )
    answer = next(classifier.answers(IMAGES[7:]))
    assert answer.nearest_example == "/photos/3.png"
    assert classifier.calibrate(keep=0.8).calibration.keep == 0.8
    assert classifier.predict(IMAGES[:5], reject=True) == classifier.predict(IMAGES[:5])


def test_a_stored_model_with_landmarks_offsets_and_a_precision_target_opens_whole():
    classifier = PrototypicalClassifier.load(HERE / "format-3/landmarks.pt")
    rows = torch.tensor([[0.0, 0.0], [1.0, -1.0], [-2.0, 0.5]])
    assert classifier.counts.tolist() == [1000, 1000, 100]
    assert classifier.distances(rows)[0].tolist() == pytest.approx([1.841, 2.653, 2.543], rel=5e-3)
    assert classifier.predict(rows, reject=True) == [None, None, 1]
    factors = dict(classifier.calibration.class_factors)
    assert factors == pytest.approx({0: 2.7002, 1: 2.7565}, rel=1e-4)
    assert classifier.precision_target.min_probability == pytest.approx(0.92794, rel=1e-4)


@pytest.mark.slow
def test_a_stored_tuned_text_model_and_its_export_open_whole():
    classifier = PrototypicalClassifier.load(HERE / "format-2/tuned_text.pt")
    exported = runtime.load(HERE / "format-2/tuned_text.onnx")
    texts = ["card loan card"]
    assert classifier.distances(texts)[0].tolist() == pytest.approx([0.7411, 3.2667], rel=2e-3)
    for model in (classifier, exported):
        assert model.predict_proba(texts)[0].tolist() == pytest.approx([0.8019, 0.1981], rel=2e-3)
    assert next(classifier.answers(["card card a"])).nearest_example == "card card a"
    # Release 0.2.0 calibrated to 1.0911. Left-out distances are now lowered by their excess.
    threshold = classifier.calibrate(keep=0.8).calibration.threshold
    excess = classifier.get_state().scorer.estimate_excess()
    assert threshold + excess == pytest.approx(1.0911, rel=2e-3)


def test_a_stored_encoder_keeps_its_white():
    encoder = load_encoder(HERE / "format-2/run")
    assert (encoder.preprocess.white, encoder.smooth) == (4095, 2)
    assert encoder(IMAGES[7:])[0].tolist() == pytest.approx([-0.2980, 0.9546], rel=2e-3)


def test_a_stored_encoder_frames_ink_and_joins_turns_as_it_did():
    encoder = load_encoder(HERE / "format-2/run-framed")
    picture = Image.new("L", (60, 40), "white")
    for stroke in ((3, 5, 7, 25), (7, 5, 18, 9)):
        picture.paste(0, stroke)
    embedding = encoder(encoder.preprocess(picture)[None])[0]
    assert embedding.tolist() == pytest.approx([0.2895, 0.1594, 0.9333, -0.1407], abs=2e-3)


def test_a_stored_run_opens_and_resumes(tmp_path):
    run = shutil.copytree(STORED / "run", tmp_path / "run")
    dataset = TensorDataset(IMAGES, torch.arange(8) % 4)
    with pytest.raises(ValueError, match="objective was 'episodes'"):
        other = dataclasses.replace(STOPPED, objective="classes")
        train(load_encoder(run), dataset, other, out=run, resume=True)
    history = train(load_encoder(run), dataset, STOPPED, out=run, resume=True)
    assert [record["episode"] for record in history] == [2, 4]
    assert [record["loss"] for record in history] == pytest.approx([1.11687, 1.10117], rel=1e-3)


@pytest.mark.parametrize(
    ("name", "config", "embedding", "losses"),
    [
        ("run-classes", STOPPED_FAST, [-0.98908, 0.14740], [1.71582, 1.28205]),
        ("run-head", STOPPED_EARLY, [0.29370, 0.33547], [1.30000, 0.70463]),
    ],
)
def test_stored_runs_with_an_objectives_weights_resume(
    name, config, embedding, losses, tmp_path, monkeypatch
):
    # The last bits of IMAGES depend on the CPU's sine. This is their checksum where the runs began.
    monkeypatch.setattr("fewshot.training._settings.content_checksum", lambda _: 3044750683)
    run = shutil.copytree(STORED / name, tmp_path / name)
    encoder = load_encoder(run)
    head = heads.prototypes
    assert encoder(IMAGES[7:])[0].tolist() == pytest.approx(embedding, rel=2e-3)
    if name == "run-head":
        head = load_head(run, scaled_head())
        assert head.keywords["scale"].item() == pytest.approx(0.8317, rel=1e-3)
    dataset = TensorDataset(IMAGES, torch.arange(8) % 4)
    history = train(encoder, dataset, config, head=head, out=run, resume=True)
    assert [record["loss"] for record in history] == pytest.approx(losses, rel=1e-2)


def test_a_stored_recipe_opens():
    recipe = recipes.load(STORED / "recipe.json")
    assert dataclasses.astuple(recipe.config.augment) == (0.15, 1, False, 0)
    assert recipe.encoder_options == {"widths": [32, 64, 128, 256]}
    assert recipe.tests[0].published == 0.96
    assert dataclasses.replace(recipe.tests[0], published=96).published == 0.96


def test_a_pickle_of_a_users_own_trained_module_needs_no_fewshot():
    encoder = torch.nn.Linear(16, 2)
    train(encoder, TensorDataset(IMAGES[:, 0, 0], torch.arange(8) % 4), STOPPED)
    assert b"cfewshot" not in pickle.dumps(encoder, 0)


@pytest.mark.slow
def test_a_recipe_gives_the_stored_results(tmp_path, monkeypatch):
    monkeypatch.setattr("fewshot.encoders._conv4._INITIAL_OUTPUT_GAIN", 1.0)  # as in that run
    recipes.run(recipes.load(STORED / "glyphs-recipe.json"), tmp_path)
    old, new = (json.loads((folder / "results.json").read_text()) for folder in (STORED, tmp_path))
    assert (new["format"], new["version"]) == (old["format"], old["version"])
    assert new.keys() >= old.keys()
    for before, now in zip(old["tests"], new["tests"], strict=True):
        assert {key: now[key] for key in before} == pytest.approx(before, abs=0.01)


@pytest.mark.slow
def test_an_export_serves_the_clients_of_the_stored_one(tmp_path):
    need_onnx_export()
    to_onnx(PrototypicalClassifier.load(STORED / "conv4.pt"), tmp_path / "conv4.onnx")
    old, new = (
        onnxruntime.InferenceSession(folder / "conv4.onnx") for folder in (STORED, tmp_path)
    )
    old_values, new_values = (
        {key: json.loads(value) for key, value in each.get_modelmeta().custom_metadata_map.items()}
        for each in (old, new)
    )
    assert new_values["preprocess"].items() >= old_values["preprocess"].items()
    for key in ("classes", "threshold"):
        assert new_values[key] == old_values[key]
    assert [output.name for output in new.get_outputs()] == ["probabilities", "distances"]
    answers = [session.run(None, {"inputs": IMAGES.numpy()}) for session in (old, new)]
    torch.testing.assert_close(*answers, rtol=1e-3, atol=1e-4)
