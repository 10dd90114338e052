"""Naming the columns of a table, on every command that reads one and in Python."""

import csv
import io
import json
from pathlib import Path

import pytest
from helpers import need_onnx_export, tiny_text_model
from torch.testing import assert_close

import fewshot
from fewshot.cli import main
from fewshot.fitting import add, remove

pytestmark = pytest.mark.filterwarnings("ignore:.*can only place a threshold")
COLORS = {"blue": (0, 0, 200), "red": (200, 0, 0)}
TICKETS = """id,Head Line,details,team
1,card,a b,cards
2,card,c d,cards
3,loan,e f,loans
4,loan,g h,loans
5,loan,i j,
"""
TEXT_FLAGS = ["--text-column", "head line", "--text-column", "DETAILS", "--label-column", "Team"]
JOINED = ["card a b", "card c d", "loan e f", "loan g h", "loan i j"]
TEAMS = ["cards", "cards", "loans", "loans"]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return tiny_text_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def fitted(cli, tiny):
    """Fit m.pt to tickets.csv, and return the summary."""
    Path("tickets.csv").write_text(TICKETS)
    return cli("fit", "tickets.csv", *TEXT_FLAGS, "--encoder", tiny, "--out", "m.pt")


def write_photo_table(folder, header):
    """List a folder's pictures in a table, in an order that is not the sorted one."""
    files = sorted(folder.glob("*/*"), key=lambda file: (file.name, file.parent.name), reverse=True)
    rows = [f"{file.parent.name},{file}" for file in files]
    table = folder.with_suffix(".csv")
    table.write_text("\n".join([*header, *rows]))
    return table, files


@pytest.mark.slow
def test_fit_joins_the_named_columns_and_says_so(fitted, tiny):
    assert "the columns 'Head Line' and 'details', and the label from the column 'team'" in fitted
    expected = fewshot.fit(JOINED[:4], TEAMS, encoder=tiny)
    assert_close(fewshot.load("m.pt").distances(JOINED), expected.distances(JOINED))


@pytest.mark.slow
def test_a_model_remembers_its_text_columns(fitted, cli, capsys):
    assert main(["predict", "m.pt", "tickets.csv", "--json"]) == 0
    printed = capsys.readouterr()
    assert [record["text"] for record in json.loads(printed.out)] == JOINED
    assert "the columns 'Head Line' and 'details'" in printed.err
    flags = ["--label-column", "team"]
    Path("more.csv").write_text("id,Head Line,details,team\n6,card,k l,cards\n")
    assert "on 1 inputs" in cli("evaluate", "m.pt", "--data", "more.csv", *flags)
    cli("fit", "more.csv", "--add", *flags, "--out", "m.pt")
    assert fewshot.load("m.pt").counts.tolist() == [3, 2]
    cli("fit", "more.csv", "--remove", "--out", "m.pt")
    assert fewshot.load("m.pt").counts.tolist() == [2, 2]

    # The table that predict writes has its own text column, and goes back into fit.
    Path("answers.csv").write_text(cli("predict", "m.pt", "more.csv", "--csv"))
    cli("fit", "answers.csv", "--add", "--out", "m.pt")
    assert fewshot.load("m.pt").counts.sum() == 5


@pytest.mark.slow
def test_the_remembered_columns_hold_in_python(fitted):
    model = fewshot.load("m.pt")
    assert_close(model.distances(Path("tickets.csv")), model.distances(JOINED))
    assert model.score(fewshot.read_table("tickets.csv", label_column="team")) == 1
    assert [a.text for a in model.answers(fewshot.read_table("tickets.csv", text_column="id"))] == [
        *"12345"
    ]
    Path("more.csv").write_text("Head Line,details,label\ncard,k l,cards\n")
    assert add(model, "more.csv").counts.tolist() == [3, 2]
    assert remove(model, "more.csv").counts.tolist() == [2, 2]


@pytest.mark.slow
def test_an_onnx_file_takes_the_flags_and_remembers_the_columns(fitted, cli):
    need_onnx_export()
    cli("export", "m.pt", "m.onnx")
    records = json.loads(cli("predict", "m.onnx", "tickets.csv", "--json"))
    assert [record["text"] for record in records] == JOINED
    expected = fewshot.load("m.pt").predict(JOINED)
    assert fewshot.load("m.onnx").predict(Path("tickets.csv")) == expected
    Path("bare.tsv").write_text("7\tcard z\n8\tloan z\n")
    printed = cli("predict", "m.onnx", "bare.tsv", "--no-header", "--text-column", 2, "--json")
    assert [record["text"] for record in json.loads(printed)] == ["card z", "loan z"]


@pytest.mark.slow
def test_a_carriage_return_in_a_text_starts_no_row_of_the_csv(fitted, cli):
    Path("new.jsonl").write_text(json.dumps({"text": "a\r=1+1"}))
    rows = list(csv.reader(io.StringIO(cli("predict", "m.pt", "new.jsonl", "--csv"), newline="")))
    assert [row[0] for row in rows] == ["text", "a\r=1+1"]


def test_a_table_of_photos_without_a_header_equals_its_folder(cli, run, photos):
    folder = photos("examples", COLORS)
    table, _ = write_photo_table(folder, header=[])
    flags = ["--no-header", "--path-column", 2, "--label-column", 1]
    assert "--no-header" in cli("fit", table, "--encoder", run, "--out", "m.pt", fails=True)
    cli("fit", table, *flags, "--encoder", run, "--out", "m.pt")
    expected = fewshot.fit(folder, encoder=run)
    assert_close(fewshot.load("m.pt").distances(folder), expected.distances(folder))
    assert len(cli("predict", "m.pt", table, folder, *flags).splitlines()) == 16
    assert "all of these inputs" in cli("evaluate", "m.pt", "--data", table, *flags, fails=True)
    assert "not a table" in cli("predict", "m.pt", folder, *flags, fails=True)


def test_labels_are_paired_with_a_tables_rows_in_their_order(run, photos):
    folder = photos("examples", COLORS)
    table, files = write_photo_table(folder, header=["colour,path"])
    labels = [file.parent.name for file in files]
    classifier = fewshot.fit(table, labels, encoder=run)
    assert_close(classifier.prototypes, fewshot.fit(folder, encoder=run).prototypes)
    assert classifier.score(table, labels) == 1


def test_python_says_which_column_it_chose_if_another_could_be_meant(run, photos):
    _, files = write_photo_table(photos("examples", COLORS), header=[])
    table = files[0].parents[1] / "table.csv"
    rows = [f"{file},{file.parent.name},{file.stem}" for file in files]
    table.write_text("\n".join(["path,category,intent", *rows]))
    with pytest.warns(UserWarning, match="from the column 'category'.*'intent' is not used"):
        fewshot.fit(table, encoder=run)


@pytest.mark.slow
def test_train_and_evaluate_read_named_columns_and_the_run_remembers_them(cli, photos):
    folder = photos("many", {str(shade): (shade, 0, 0) for shade in range(0, 240, 40)}, n=6)
    table, _ = write_photo_table(folder, header=["shade,scan"])
    flags = ["--path-column", "scan", "--label-column", "shade"]
    cli("train", "--data", table, *flags, "--n-episodes", 1, "--out", "run")
    assert json.loads(cli("evaluate", "run", "--n-episodes", 2, "--json"))["n_classes"] == 2
    assert "--data" in cli("evaluate", "run", *flags, fails=True)


def test_the_advice_for_a_table_of_outsiders_works(cli, run, photos):
    table, _ = write_photo_table(photos("examples", COLORS), header=["kind,pic"])
    fit = ["fit", table, "--path-column", "pic", "--label-column", "kind", "--encoder", run]
    folder = photos("others", {"grey": (99, 99, 99)})
    outsiders, _ = write_photo_table(folder, header=["a,b"])
    error = cli(*fit, "--out", "m.pt", "--outsiders", outsiders, fails=True)
    assert "call that column 'path'" in error
    write_photo_table(folder, header=["a,path"])
    cli(*fit, "--out", "m.pt", "--overwrite", "--outsiders", outsiders)
    assert fewshot.load("m.pt").predict(folder, reject=True) == [None] * 4


@pytest.mark.slow
def test_a_model_that_is_fitted_on_answers_reads_the_same_columns(fitted, cli, tiny):
    answers = cli("predict", "m.pt", "tickets.csv", "--csv")
    assert answers.startswith("Head Line,details,label,")
    Path("answers.csv").write_text(answers)
    cli("fit", "answers.csv", "--encoder", tiny, "--out", "new.pt")
    assert [answer.text for answer in fewshot.load("new.pt").answers(Path("tickets.csv"))] == JOINED

    assert "given_text_columns" not in cli("predict", "m.pt", "answers.csv", "--csv")
    Path("lines.txt").write_text("card z\n")
    assert cli("predict", "m.pt", "tickets.csv", "lines.txt", "--csv").startswith("text,label,")


@pytest.mark.slow
@pytest.mark.parametrize(
    "pool",
    [
        "text,answer\ncard a,reject\nloan e,accept",
        "text,annotation_id,annotator\ncard a,,\nloan e,,",
    ],
)
def test_a_labelling_tools_columns_do_not_discard_new_labels(pool, fitted, cli, tiny):
    Path("pool.csv").write_text(pool)
    header, first, second = cli("suggest", "pool.csv", "--encoder", tiny).splitlines()
    rows = [header, first.replace(",,", ",x,", 1), second.replace(",,", ",y,", 1)]
    Path("sheet.csv").write_text("\n".join(rows))
    assert fewshot.fit("sheet.csv", encoder=tiny).classes == ["x", "y"]
