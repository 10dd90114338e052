"""The README, the manual and the notebooks: their code runs, and their links lead somewhere."""

import doctest
import re
import runpy
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from helpers import ROOT, need_onnx_export

from fewshot import Conv4Encoder, TrainConfig, train
from fewshot.cli._main import build_parser
from fewshot.datasets import Glyphs

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("examples/*.ipynb"))
# The code on these pages trains, exports or downloads a model.
SLOW_PAGES = {
    "README",
    "defects",
    "deployment",
    "other-libraries",
    "own-data",
    "own-loop",
    "own-method",
    "quickstart",
    "recipes",
    "routing",
    "several-labels",
    "sounds",
    "texts",
}
CODE_BLOCK = re.compile(r"^```(?P<language>\S*).*\n(?P<code>(?s:.*?))^```", re.MULTILINE)
COLORS = {"cat": (200, 0, 0), "fox": (0, 0, 200)}


@dataclass
class CodeBlock:
    language: str
    code: str
    n_lines_above: int

    @property
    def needs_hub(self):
        return self.code.startswith("# needs the Hub\n")

    @property
    def needs_omniglot(self):
        return self.code.startswith("# needs Omniglot, which this downloads once\n")

    @property
    def is_runnable(self):
        """A block that starts with "# needs" is only parsed, unless it needs just the Hub."""
        return self.needs_hub or not self.code.startswith("# needs ")


def read_code_blocks(page):
    text = page.read_text(encoding="utf-8")
    return [
        CodeBlock(match["language"], match["code"], text.count("\n", 0, match.start("code")))
        for match in CODE_BLOCK.finditer(text)
    ]


def read_prose(page):
    return CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))


def list_anchors(page):
    """Return the anchor of each heading, as GitHub and the built site spell it."""
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def checked_print(*values):
    """Compare the values with the comment at the end of the calling line.

    Three dots in the comment stand for any text.
    """
    caller = sys._getframe(1)
    line = Path(caller.f_code.co_filename).read_text("utf-8").splitlines()[caller.f_lineno - 1]
    expected = line.partition("  # ")[2]
    printed = " ".join(map(str, values))
    matches = doctest.OutputChecker().check_output(expected, printed, doctest.ELLIPSIS)
    assert matches, f"{line!r} printed {printed!r}"


def check_shell_block(block, cli):
    for line in block.code.splitlines():
        words = shlex.split(line, comments=True)
        if not words:
            continue
        program, *arguments = words
        if program != "fewshot":
            assert not block.is_runnable, f"{line!r} cannot run here; start its block with # needs"
            continue
        output_file = None
        if ">" in arguments:
            *arguments, _, output_file = arguments
        if not block.is_runnable:
            build_parser().parse_args(arguments)
            continue
        output = cli(*arguments)
        if output_file is not None:
            Path(output_file).write_text(output, encoding="utf-8")


def as_test_case(page):
    marks = [pytest.mark.slow] if page.stem in SLOW_PAGES else []
    return pytest.param(page, id=page.stem, marks=marks)


@pytest.mark.slow
def test_the_tables_of_names_and_flags_are_current():
    for path, text in runpy.run_path(ROOT / "docs/tables.py")["pages"]():
        assert path.read_text(encoding="utf-8") == text, "run python docs/tables.py"


def test_excerpts_are_those_of_the_examples():
    page = (ROOT / "docs/guides/scaling.md").read_text(encoding="utf-8")
    excerpts = re.findall(r"# needs the rest of (\S+)\n((?s:.*?))```", page)
    assert len(excerpts) == 2
    for name, code in excerpts:
        assert "".join(code.split()) in "".join((ROOT / name).read_text().split())


def test_links_lead_to_files_and_headings():
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)(\S+?)\)", read_prose(page)):
            file, _, anchor = link.partition("#")
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name} links to {link}, but there is no such file"
            if anchor:
                assert anchor in list_anchors(target), f"{page.name} links to no heading: {link}"


@pytest.mark.filterwarnings("ignore:.*can only place a threshold")
@pytest.mark.parametrize("page", [as_test_case(page) for page in PAGES])
def test_code_blocks(page, cli, photos, request):
    blocks = read_code_blocks(page)
    runnable_code = "".join(block.code for block in blocks if block.is_runnable)

    # The pages assume that the reader has folders of photos, and the run of the quick start.
    photos("animals", COLORS)
    photos("new", COLORS)
    photos("more", {"owl": (0, 200, 0)})
    photos("good", {"cat": COLORS["cat"]})
    if "fewshot export" in runnable_code:
        need_onnx_export()
    if "data/intents" in runnable_code:
        shutil.copytree(request.getfixturevalue("real_data") / "intents", "data/intents")
    if "runs/glyphs" in runnable_code:
        config = TrainConfig(n_way=2, n_support=1, n_query=1, n_episodes=1)
        train(Conv4Encoder(1), Glyphs("val"), config, out="runs/glyphs")

    namespace = {"print": checked_print}
    for block in blocks:
        assert block.language, "give each block a language"
        if block.needs_hub:
            request.getfixturevalue("hub")
        if block.language == "sh":
            check_shell_block(block, cli)
        elif block.language == "python":
            # The empty lines give the code the same line numbers that it has on the page.
            compiled = compile("\n" * block.n_lines_above + block.code, str(page), "exec")
            if block.is_runnable:
                exec(compiled, namespace)


@pytest.mark.slow
@pytest.mark.needs_links
def test_the_quick_start_recognises_real_characters(real_data, tmp_path, monkeypatch):
    page = ROOT / "docs/quickstart.md"
    (block,) = [block for block in read_code_blocks(page) if block.needs_omniglot]
    monkeypatch.chdir(tmp_path)
    Path("data").symlink_to(real_data)
    compiled = compile("\n" * block.n_lines_above + block.code, str(page), "exec")
    exec(compiled, {"print": checked_print})


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebooks_run(path, request, tmp_path, monkeypatch):
    # These imports take a while, and the quick tests do not need them.
    import nbclient
    import nbformat

    text = path.read_text(encoding="utf-8")
    if "FEWSHOT_DATA" in text:
        request.getfixturevalue("real_data")
    if "downloads the encoder" in text:
        request.getfixturevalue("hub")
    monkeypatch.setenv("FEWSHOT_QUICK", "1")

    notebook = nbformat.reads(text, as_version=4)
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    shows_an_image = any("image/png" in output.get("data", {}) for output in outputs)
    assert shows_an_image == ("plots." in text)
