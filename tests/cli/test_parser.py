"""How the command starts, and how it reports what went wrong."""

import sys
from pathlib import Path

import pytest
import torch
from helpers import python

from fewshot import PrototypicalClassifier
from fewshot.cli import main

COLORS = {"red": (220, 0, 0), "green": (0, 220, 0), "unknown": (0, 0, 220)}


@pytest.mark.slow
def test_mistakes_are_one_line(cli, run, photos, monkeypatch):
    examples = photos("examples", COLORS)
    cli("fit", examples, "--encoder", run, "--out", "m.pt")
    Path("cut.pt").write_bytes(Path("m.pt").read_bytes()[:999])
    Path("bad.jpg").write_text("not an image")
    Path("bad.json").write_text('{"datset": "glyphs"}')
    PrototypicalClassifier().fit(torch.eye(2), [0, 1]).save("tensors.pt")
    for arguments, message in [
        (["train", "omniglot-1shit"], "did you mean 'omniglot-1shot'"),
        (["train", "bad.json"], "did you mean 'dataset'"),
        (["train", "omniglot-1shot"], "--download"),
        (["train", "--n-episodes", 0], "at least 1"),
        (["train", "--device", "cuda:99"], "no device"),
        (["train", "--data", examples], "at least 6 classes"),
        (["evaluate", run], "--data"),
        (["evaluate", run, "--data", examples, "--n-support", 9], "class 'green' has 4"),
        (["evaluate", run, "--data", examples, "--split", "vall"], "no split"),
        (["evaluate", run, "--head", "reptile"], "there is no head 'reptile'"),
        (["evaluate", run, "--head", "maml"], "the MAML that a run trained"),
        (["fit", "nowhere", "--out", "x.pt"], "nowhere"),
        (["predict", "cut.pt", examples], "truncated"),
        (["predict", run / "encoder.pt", examples], "a fewshot encoder file"),
        (["predict", "tensors.pt", examples], "cannot read images"),
        (["predict", "m.pt", "bad.jpg"], "bad.jpg"),
        (["export", "m.pt", "m.pt"], "another name"),
    ]:
        assert message in cli(*arguments, fails=True)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "'onnx' extra" in cli("export", "m.pt", "m.onnx", fails=True)


@pytest.mark.parametrize(
    "command",
    ["train", "evaluate", "fit", "predict", "suggest", "info", "calibrate", "export", "recipes"],
)
def test_every_command_has_help(command, cli):
    assert cli(command, "--help").startswith(f"usage: fewshot {command} ")


@pytest.mark.slow
def test_building_the_parser_imports_no_large_library():
    code = "import sys; from fewshot.cli._main import build_parser; build_parser()"
    loaded = python("-c", f"{code}; print(*sys.modules)").split()
    assert not {"torch", "numpy", "PIL"} & set(loaded)


def make_recipes_fail(monkeypatch, error):
    def fail():
        raise error

    monkeypatch.setattr("fewshot.recipes.names", fail)


@pytest.mark.parametrize(
    ("error", "status", "words"),
    [
        (KeyboardInterrupt(), 130, "interrupted: stopped"),
        (ValueError("two\nlines"), 1, "error: two lines"),
        (MemoryError(), 1, "the computer is out of memory"),
        (RuntimeError("can't allocate memory"), 1, "the computer is out of memory"),
        (torch.OutOfMemoryError(), 1, "the GPU is out of memory"),
    ],
)
def test_an_expected_failure_is_one_line(error, status, words, monkeypatch, capsys):
    make_recipes_fail(monkeypatch, error)
    assert main(["recipes"]) == status
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line


def test_a_bug_keeps_its_traceback(monkeypatch):
    make_recipes_fail(monkeypatch, RuntimeError("a bug"))
    with pytest.raises(RuntimeError, match="a bug"):
        main(["recipes"])
