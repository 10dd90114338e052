"""The notebooks, and every code block of the README and docs that does not say what it needs."""

import re
import shlex

import nbclient
import nbformat
import pytest
from helpers import ROOT, need_onnx_export

from fewshot import Conv4Encoder, TrainConfig, train
from fewshot.cli._parser import build_parser
from fewshot.datasets import Glyphs

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
COLORS = {"cat": (200, 0, 0), "fox": (0, 0, 200)}


@pytest.mark.filterwarnings("ignore:.*can only place a threshold")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_code_blocks(page, cli, photos):
    # What the pages take for granted: folders of photos, and the default run.
    photos("examples", COLORS), photos("new", COLORS), photos("more", {"owl": (0, 200, 0)})
    text = page.read_text(encoding="utf-8")
    if "onnxruntime" in text:
        need_onnx_export()
    if "runs/glyphs" in text:
        config = TrainConfig(n_way=2, n_support=1, n_query=1, n_episodes=1)
        train(Conv4Encoder(1), Glyphs("val"), config, out="runs/glyphs")
    namespace = {}
    for language, code in re.findall(r"^```(\S*).*\n((?s:.*?))^```", text, re.MULTILINE):
        assert language, "give each block a language"
        marked = code.startswith("# needs ")
        if language == "python":
            compiled = compile(code, str(page), "exec")
            if not marked:
                exec(compiled, namespace)
        for line in code.splitlines() if language == "sh" else ():
            program, *arguments = shlex.split(line, comments=True) or [None]
            if program == "fewshot" and ">" not in arguments:
                build_parser().parse_args(arguments) if marked else cli(*arguments)
            else:
                assert marked or program is None, f"{line!r} is neither run nor marked"


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.ipynb")), ids=lambda path: path.stem)
def test_notebooks_run(path, request, tmp_path, monkeypatch):
    text = path.read_text(encoding="utf-8")
    for fixture, sign in (("real_data", "FEWSHOT_DATA"), ("hub", "PretrainedEncoder")):
        if sign in text:
            request.getfixturevalue(fixture)
    monkeypatch.setenv("FEWSHOT_QUICK", "1")
    notebook = nbformat.reads(text, 4)
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
