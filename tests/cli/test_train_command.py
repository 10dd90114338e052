"""``fewshot train`` and ``fewshot recipes``."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import python, same_weights

from fewshot import recipes
from fewshot.encoders import load_encoder


@pytest.fixture
def recipe(cli):
    """A copy of the default recipe, changed to be quick."""
    values = json.loads(cli("recipes", "glyphs"))
    values["encoder_options"] = {"hidden_channels": 4, "out_channels": 8}
    values["config"] |= {"n_way": 4, "n_episodes": 4, "val_n_episodes": 10}
    values["tests"] = [{"n_way": 3, "n_support": 1, "n_query": 11, "published": 0.123}]
    Path("mine.json").write_text(json.dumps(values))
    return "mine.json"


def test_every_recipe_is_listed_and_valid(cli):
    listed = [line.split()[0] for line in cli("recipes").splitlines()[1:]]
    assert listed == recipes.names()
    assert {"glyphs", "omniglot-1shot", "omniglot-5shot", "mini-imagenet-1shot"} <= set(listed)


@pytest.mark.slow
def test_train_then_evaluate(cli, recipe):
    header, row, _ = cli("train", recipe).splitlines()
    assert header.split()[2:] == ["trained", "untrained", "published"]
    assert row.endswith("12.3%")
    assert {path.name for path in Path("runs/mine").iterdir()} == {
        "settings.json",
        "history.json",
        "results.json",
        "checkpoint.pt",
        "encoder.pt",
        "curves.png",
        "episode.png",
    }

    two_heads = ["--head", "prototypes", "--head", "ridge"]
    report = json.loads(cli("evaluate", "runs/mine", "--n-way", 3, *two_heads, "--json"))
    assert f"{report['accuracy']:.2%}" == row.split()[2]
    first, second = report["heads"]
    assert second["difference"] == pytest.approx(second["accuracy"] - first["accuracy"])
    assert 0 < second["difference_ci95"] < second["ci95"] + first["ci95"]

    table = cli("evaluate", "runs/mine", "--head", "tim", "--dirichlet", 2, "--n-episodes", 2)
    assert "tim (transductive)" in table


@pytest.mark.slow
def test_a_second_run_gets_a_new_folder_and_resume_finds_it(cli, recipe):
    cli("train", recipe)
    assert "runs/mine-2" in cli("train", recipe, "--seed", 1).replace("\\", "/")
    assert "seed was 1, now 0" in cli("train", recipe, "--resume", fails=True)
    assert "already exists" in cli("train", recipe, "--out", "runs/mine", fails=True)
    before = load_encoder("runs/mine").state_dict()
    cli("train", recipe, "--out", "runs/mine", "--resume")
    assert same_weights(before, load_encoder("runs/mine").state_dict())


TRAIN_AND_LIST_THREADS = """
from pathlib import Path
from fewshot.cli import main
assert not main()
print([name.read_text() for name in Path("/proc/self/task").glob("*/comm")])
"""


@pytest.mark.slow
def test_torchrun_trains_once_and_leaves_no_thread_that_could_abort_the_exit(recipe):
    Path("job.py").write_text(TRAIN_AND_LIST_THREADS)
    printed = python("job.py", "train", recipe, "--device", "cpu", processes=2)
    assert printed.count("3-way") == 1
    assert "gloo" not in printed
    assert [path.name for path in Path("runs").iterdir()] == ["mine"]
    assert json.loads(Path("runs/mine/settings.json").read_text())["processes"] == 2


@pytest.mark.slow
def test_training_on_a_folder_tests_on_its_held_out_classes(cli, photos):
    folder = photos("photos", {f"c{i}": (30 * i, 0, 99) for i in range(8)}, n=3)
    assert "2-way 1-shot" in cli("train", "--data", folder, "--n-episodes", 2)
    for data in ([], ["--data", folder]):
        assert json.loads(cli("evaluate", "runs/folder", *data, "--json"))["n_classes"] == 2


@pytest.mark.slow
def test_a_brief_run_on_real_omniglot_beats_the_untrained_encoder(cli, real_data):
    cli("train", "omniglot-1shot", "--data", real_data, "--n-episodes", 60, "--out", "run")
    twenty_way = json.loads(Path("run/results.json").read_text())["tests"][0]
    assert twenty_way["accuracy"] > max(0.75, twenty_way["untrained"] + 0.25)
    assert "8 of the alphabets" in cli(
        "evaluate", "run", "--dataset", "lake-runs", "--data", real_data, fails=True
    )


@pytest.mark.slow
def test_a_trained_starting_point_is_not_called_untrained(cli, run, photos):
    data = photos("many", {str(shade): (shade, 0, 0) for shade in range(0, 240, 40)}, n=6)
    printed = cli("train", "--data", data, "--encoder", run, "--n-episodes", 1)
    assert "before training" in printed and "untrained" not in printed


@pytest.mark.slow
def test_seeds_are_run_or_resumed_and_summarised(cli, recipe):
    command = ["train", recipe, "--max-per-class", 12]
    alone = json.loads(cli(*command, "--seed", 3, "--json"))
    assert alone["tests"][0]["std"] is None
    cli(*command, "--seeds", 3)
    record = json.loads(cli(*command, "--seeds", 3, 0, "--json"))
    assert record["seeds"] == [3, 0]
    assert list(map(Path, record["runs"])) == [Path(f"runs/mine-seeds/seed-{n}") for n in (3, 0)]

    stored = [json.loads(Path(run, "results.json").read_text()) for run in record["runs"]]
    accuracies = [results["tests"][0]["accuracy"] for results in stored]
    assert alone["tests"][0]["mean"] == accuracies[0] != accuracies[1]
    (test,) = record["tests"]
    assert [entry["accuracy"] for entry in test["per_seed"]] == accuracies
    mean = np.mean(accuracies)
    spread = np.std(accuracies, ddof=1)
    assert (test["mean"], test["std"]) == pytest.approx((mean, spread))

    header, row, _ = cli(*command, "--seeds", 3, 0).splitlines()
    assert header.split()[-4:] == ["seed", "3", "seed", "0"]
    assert f"{mean:.2%} +- {100 * spread:.2f}" in row
    assert "holds a single run" in cli(*command, "--seeds", 0, "--out", "runs/mine", fails=True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [([0, 1, 0], "0 twice"), ([0, -1], "at least 0"), ([0, "--seed", 1], "not allowed with")],
)
def test_unusable_seeds_are_refused_before_any_work(flags, message, cli):
    assert message in cli("train", "--seeds", *flags, fails=True)
    assert not Path("runs").exists()


@pytest.mark.slow
def test_torchrun_trains_each_seed_once_on_variable_episodes(recipe):
    values = json.loads(Path(recipe).read_text())
    values["config"] |= {"n_way": [2, 4], "n_support": [1, 3]}
    values["tests"] = [{"n_way": [2, 3], "n_support": [1, 2], "n_query": 2, "dirichlet": 2}]
    Path(recipe).write_text(json.dumps(values))
    flags = ["--device", "cpu", "--max-per-class", 8, "--seeds", 0, 1]
    printed = python("-m", "fewshot", "train", recipe, *flags, processes=2)
    assert printed.count("2-to-3-way 1-to-2-shot, Dirichlet 2") == 1
    for seed in (0, 1):
        settings = json.loads(Path(f"runs/mine-seeds/seed-{seed}/settings.json").read_text())
        assert (settings["processes"], settings["config"]["seed"]) == (2, seed)
