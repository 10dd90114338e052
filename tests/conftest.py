"""Settings and fixtures for all tests."""

import gc
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings
from PIL import Image

from fewshot import Conv4Encoder, TrainConfig, train
from fewshot.cli import main
from fewshot.datasets import ImageFolder, Preprocess

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")

# The tests' tensors are tiny, so more threads would only wait for each other.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"  # This is for child processes.


def pytest_collection_finish():
    # The garbage collector would otherwise go through all imported libraries again and again.
    gc.freeze()


def pytest_runtest_setup(item):
    if os.name == "nt" and item.get_closest_marker("needs_links"):
        pytest.skip("needs symbolic links and file modes")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("FEWSHOT_DATA"):
        pytest.skip("set FEWSHOT_DATA to a folder that holds omniglot-py/ and cifar-fs/")
    return Path(os.environ["FEWSHOT_DATA"]).resolve()


@pytest.fixture(scope="session")
def hub():
    if not os.environ.get("FEWSHOT_HUB"):
        pytest.skip("set FEWSHOT_HUB=1 to download models from the Hugging Face Hub")


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run a command in an empty folder: return its stdout, or with fails=True its error line."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("platformdirs.user_cache_dir", lambda *_: tmp_path / ".cache")

    def run(*arguments, fails=False):
        capsys.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as exit:
            status = exit.code
        out, err = capsys.readouterr()
        assert bool(status) == fails, err
        if fails:
            assert out == ""
            assert err.splitlines()[-1].startswith("fewshot: error: ")
            return err.splitlines()[-1]
        return out

    return run


@pytest.fixture
def photos(tmp_path):
    """Make a folder per class of noisy pictures, whose colour gives the class away."""

    def make(name, colors, n=4):
        rng = np.random.default_rng(len(name))
        for label, color in colors.items():
            (tmp_path / name / label).mkdir(parents=True, exist_ok=True)
            for number in range(n):
                height = 20 + number
                pixels = rng.normal(color, 12, (height, 24, 3)).clip(0, 255).astype(np.uint8)
                Image.fromarray(pixels).save(tmp_path / name / label / f"{number}.png")
        return tmp_path / name

    return make


@pytest.fixture
def pixel_encoder():
    """An encoder whose embedding is the picture itself, scaled down to 2 x 2 pixels."""
    encoder = torch.nn.Flatten()
    encoder.preprocess = Preprocess(size=2)
    return encoder


@pytest.fixture
def run(photos, tmp_path):
    """The folder of a run that trained a tiny Conv-4 for one step, on images of 16 pixels."""
    dataset = ImageFolder(photos("base", {"x": (0, 0, 0), "y": (99, 99, 99)}), Preprocess(size=16))
    config = TrainConfig(n_way=2, n_support=1, n_query=1, n_episodes=1)
    train(Conv4Encoder(3, 8, 8), dataset, config, out=tmp_path / "run")
    return tmp_path / "run"
