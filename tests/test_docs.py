"""The notebooks, and every code block of the README and docs that does not say what it needs."""

import doctest
import re
import runpy
import shlex
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest
from helpers import ROOT, need_onnx_export

from fewshot import Conv4Encoder, TrainConfig, train
from fewshot.cli._parser import build_parser
from fewshot.datasets import Glyphs

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
COLORS = {"cat": (200, 0, 0), "fox": (0, 0, 200)}


def checked_print(*values):
    """Compare with the comment at the end of the calling line, in which ... stands for anything."""
    frame = sys._getframe(1)
    line = Path(frame.f_code.co_filename).read_text("utf-8").splitlines()[frame.f_lineno - 1]
    expected, printed = line.partition("  # ")[2], " ".join(map(str, values))
    assert doctest.OutputChecker().check_output(expected, printed, doctest.ELLIPSIS), (
        line,
        printed,
    )


def test_the_tables_of_names_and_flags_are_current():
    for path, text in runpy.run_path(ROOT / "docs/tables.py")["pages"]():
        assert path.read_text(encoding="utf-8") == text, "run python docs/tables.py"


def test_excerpts_are_those_of_the_examples():
    page = (ROOT / "docs/guides/scaling.md").read_text(encoding="utf-8")
    excerpts = re.findall(r"# needs the rest of (\S+)\n((?s:.*?))```", page)
    assert len(excerpts) == 2
    for name, code in excerpts:
        assert "".join(code.split()) in "".join((ROOT / name).read_text().split())


@pytest.mark.filterwarnings("ignore:.*can only place a threshold")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_code_blocks(page, cli, photos, request):
    # What the pages take for granted: folders of photos, and the default run.
    photos("examples", COLORS), photos("new", COLORS), photos("more", {"owl": (0, 200, 0)})
    text = page.read_text(encoding="utf-8")
    if "fewshot export" in text:
        need_onnx_export()
    if "runs/glyphs" in text:
        config = TrainConfig(n_way=2, n_support=1, n_query=1, n_episodes=1)
        train(Conv4Encoder(1), Glyphs("val"), config, out="runs/glyphs")
    namespace = {"print": checked_print}
    for block in re.finditer(r"^```(\S*).*\n((?s:.*?))^```", text, re.MULTILINE):
        language, code = block.groups()
        assert language, "give each block a language"
        marked = code.startswith("# needs ")
        if language == "python":
            compiled = compile("\n" * text.count("\n", 0, block.start(2)) + code, str(page), "exec")
            if code.startswith("# needs the Hub\n"):
                request.getfixturevalue("hub")
            if not marked or code.startswith("# needs the Hub\n"):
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
    for fixture, sign in (("real_data", "FEWSHOT_DATA"), ("hub", "downloads the encoder")):
        if sign in text:
            request.getfixturevalue(fixture)
    monkeypatch.setenv("FEWSHOT_QUICK", "1")
    notebook = nbformat.reads(text, 4)
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs) == ("plots." in text)
