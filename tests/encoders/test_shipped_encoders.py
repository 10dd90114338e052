"""The trained encoders that come with the package."""

import json
import re
import shutil

import pytest
import torch
from helpers import ROOT, same_weights

import fewshot
from fewshot import recipes
from fewshot._storage import find_run
from fewshot.encoders import contract_of, load_encoder

NAME = "conv4-cifar-fs"


def test_it_loads_with_its_preprocessing_and_training_classes():
    encoder = load_encoder(NAME)
    assert encoder.preprocess.size == 32
    assert {"apple", "bear"} <= set(contract_of(encoder).classes)
    assert encoder(torch.rand(2, 3, 32, 32)).shape == (2, 256)


@pytest.mark.parametrize("name", ["conv4-omniglot", NAME, "conv4-mini-imagenet"])
def test_it_records_the_recipe_and_seed_that_the_results_page_gives(name):
    page = (ROOT / "docs/results.md").read_text(encoding="utf-8")
    row = rf"^\| `{name}` \| `([\w-]+)(?: --n-episodes (\d+))?` \|"
    ((recipe_name, n_episodes),) = re.findall(row, page, re.MULTILINE)
    settings = find_run(name).read("settings")
    recipe = recipes.load(recipe_name)
    assert settings["metadata"]["recipe"]["description"] == recipe.description
    assert settings["config"]["n_episodes"] == int(n_episodes or recipe.config.n_episodes)
    assert settings["config"]["seed"] == 0


def test_a_folder_of_its_name_takes_precedence(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(run, NAME)
    assert same_weights(load_encoder(NAME).state_dict(), load_encoder(run).state_dict())


@pytest.mark.filterwarnings("ignore:.*can only place a threshold")
@pytest.mark.slow
def test_the_fit_command_takes_its_name(cli, photos):
    colors = {"blue": (0, 0, 200), "red": (200, 0, 0)}
    cli("fit", photos("examples", colors), "--encoder", NAME, "--out", "m.pt")
    assert fewshot.load("m.pt").score(photos("new", colors)) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "data", "n_query"),
    [("conv4-omniglot", "omniglot test", 5), (NAME, "cifar-fs test", 15)],
)
def test_it_gives_the_figure_of_the_results_page(cli, real_data, name, data, n_query):
    page = (ROOT / "docs/results.md").read_text(encoding="utf-8")
    row = rf"^\| `{name}` \|[^|]*\| (\d+) \| ([\d.]+) ±"
    ((n_way, one_shot),) = re.findall(row, page, re.MULTILINE)
    sizes = ["--n-way", n_way, "--n-query", n_query]
    report = json.loads(cli("evaluate", name, "--data", real_data, *sizes, "--json"))
    assert report["data"] == data
    assert 100 * report["accuracy"] == pytest.approx(float(one_shot), abs=0.05)
