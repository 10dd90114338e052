"""The cells of table files, however they were saved."""

import csv
import io
import json
import tempfile
import unicodedata
from pathlib import Path

import pytest
from hypothesis import given, strategies as st

from fewshot._media import IMAGES, TEXTS
from fewshot._sources import format_csv_row, items_in, labelled_rows, read_table, to_cell

COLORS = {"fox": (200, 0, 0), "rose": (0, 0, 200)}
ODD_NAMES = {"cat": (200, 0, 0), "été, 2": (0, 0, 200)}


def listing(source):
    return [(row.item, row.label) for row in labelled_rows(source, IMAGES)]


@pytest.mark.parametrize(
    "text",
    [
        'path,label\ncat/0.png,cat\n"été, 2/0.png","été, 2"\n',
        "\ufeffPath;Label\r\ncat\\0.png;cat\r\n;\r\nété, 2\\0.png;été, 2\r\n",
        unicodedata.normalize("NFD", "path|label\ncat/0.png|cat\nété,\xa02/0.png|été,\xa02"),
        "My photos\t\t\n\nid\tCLASS\tFile name\n1\tété, 2\tété, 2/0.png\n2\t cat \t./cat/0.png",
        'sep=,\n,path, label,\n,cat/0.png, cat,\n,cat/0.png,cat\n,"été, 2/0.png", "été, 2",\n,,,\n',
    ],
)
def test_a_csv_reads_like_the_folder_however_it_was_saved(text, photos):
    folder = photos("photos", ODD_NAMES, n=1)
    (folder / "list.csv").write_bytes(text.encode())
    assert listing(folder / "list.csv") == listing(folder)


@pytest.mark.parametrize("later", ["", 'a 5"', '"best" one'])
def test_a_stray_quote_loses_no_rows(later, photos):
    text = f'path,label,note\nfox/0.png,fox,\nfox/1.png,fox,"odd\nrose/0.png,rose,{later}\n'
    (path := photos("photos", COLORS) / "list.csv").write_text(text + "rose/1.png,rose,\n")
    with pytest.raises(ValueError, match="line 3 opens a quote"):
        listing(path)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("between", ["b,x\n\n", "b\nd,x\n", "b,rare\nd,rare\n"])
def test_two_stray_quotes_lose_no_texts_in_silence(between, tmp_path):
    (path := tmp_path / "a.csv").write_text(f'text,label\n"a,x\n{between}c",y\ne,x\n')
    with pytest.raises((ValueError, UserWarning), match="line 2 opens a quote"):
        labelled_rows(path, TEXTS)
    path.write_text('text,label\n"Dear Ann,\nwell, it came\nThanks, Bo",x\n')
    assert len(labelled_rows(path, TEXTS)) == 1


def test_a_row_that_looks_like_a_header_loses_no_rows_in_silence(tmp_path):
    (path := tmp_path / "a.csv").write_text("text,mood\nhello,good\nquestion,topic\nbye,bad")
    with pytest.raises(ValueError, match="starts with 'text', 'mood'"):
        labelled_rows(path, TEXTS)
    path.write_text("hello,good\nquestion,topic\nbye,bad")
    with pytest.warns(UserWarning, match="line 2 is taken for the header"):
        labelled_rows(path, TEXTS)


@pytest.mark.parametrize("name", ["labels.xlsx", "labels.ods"])
def test_a_damaged_workbook_and_one_of_another_format_are_named(name, tmp_path):
    pytest.importorskip("openpyxl")
    (tmp_path / name).write_bytes(b"PK\3\4\x99")
    with pytest.raises(ValueError, match="spreadsheet's own file"):
        listing(tmp_path / name)


CELLS = st.text("ab ,;\t|\"'\n=-猫😀", max_size=8).map(str.strip)


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(
    rows=st.lists(st.tuples(CELLS, CELLS, CELLS), min_size=1, max_size=5),
    order=st.permutations(range(3)),
    separator=st.sampled_from([",", ";", "\t", "|", "json"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    ending=st.sampled_from(["\n", "\r\n"]),
    title=st.sampled_from(["", "\ufeff", "My messages\n\n"]),
)
def test_any_table_gives_its_rows_or_names_the_cause(
    rows, order, separator, quoting, ending, title
):
    header, text = ("Text", "label", "note"), io.StringIO()
    cells = [[to_cell(cell) for cell in row] for row in rows]
    if separator == "json":
        text.write(ending.join(json.dumps(dict(zip(header, r, strict=True))) for r in rows))
    else:
        text.write(title)
        writer = csv.writer(text, delimiter=separator, quoting=quoting, lineterminator=ending)
        writer.writerows([row[i] for i in order] for row in (header, *cells))
    rows = [row for row in rows if any(row) or separator == "json"]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "a.jsonl" if separator == "json" else "a.csv")
        path.write_bytes(text.getvalue().encode())
        try:
            found = labelled_rows(path, TEXTS)
        except ValueError as error:
            causes = {
                "has no text": any(not row[0] for row in rows),
                "has no label": not any(row[1] for row in rows),
                "may be swapped": len({row[0] for row in rows}) < len({row[1] for row in rows}),
                "several labels": any(set(row[1]) & set(",;|") for row in rows),
                "spans lines": any("\n" in row[1] for row in rows),
                "has no rows": not rows,
                "opens a quote": any("\n" in c and separator in c for row in rows for c in row),
            }
            assert any(cause in str(error) and holds for cause, holds in causes.items()), error
        else:
            assert [(row.item, row.label) for row in found] == [r[:2] for r in rows if r[1]]


@pytest.mark.parametrize("separator", [",", ";", "\t", "|"])
def test_the_separator_is_found_without_a_header(separator, tmp_path):
    rows = [["one, two, three; four", "a"], ["Question, anyone?", "b"], ["plain", "a"]]
    with open(tmp_path / "a.csv", "w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows(rows)
    table = read_table(tmp_path / "a.csv", header=False, text_column="1", label_column="2")
    assert [[row.item, row.label] for row in labelled_rows(table, TEXTS)] == rows
    with pytest.raises(ValueError, match=r"starts with 'one, two.*--no-header --text-column 1 "):
        labelled_rows(tmp_path / "a.csv", TEXTS)


def test_an_unquoted_separator_is_refused_without_a_header(tmp_path):
    (tmp_path / "a.csv").write_text("one,a\ntwo, three,b\nfour,a\n")
    with pytest.raises(ValueError, match="line 2 has more cells than most other rows"):
        read_table(tmp_path / "a.csv", header=False)


@pytest.mark.filterwarnings("error")
def test_named_columns_find_the_header_under_a_title(tmp_path):
    (tmp_path / "a.csv").write_text("Review\nExported;today\n\nbrief;team;n\nhello;sales;1\n")
    table = read_table(tmp_path / "a.csv", text_column="brief", label_column="team")
    assert [row[:2] for row in labelled_rows(table, TEXTS)] == [("hello", "sales")]


def test_a_text_may_equal_the_name_of_its_column(tmp_path):
    (tmp_path / "a.csv").write_text("Exported,today\n\nid,text\n5,text\n6,hello\n")
    assert items_in(tmp_path / "a.csv", TEXTS) == ["text", "hello"]


@pytest.mark.parametrize("text", ["a\r=1+1", "a\n=1+1", "a\r\n@b", 'a,"b"', "", "plain"])
def test_a_written_row_stays_one_row(text):
    written = format_csv_row([text, "next"]) + "\n"
    assert list(csv.reader(io.StringIO(written, newline=""))) == [[text, "next"]]


@pytest.mark.parametrize("text", ["=1+1", "'=x", "-x;=y", "'tis"])
def test_the_guard_against_formulas_is_undone_in_csv(text, tmp_path):
    (tmp_path / "a.csv").write_text(f"text,id\n{format_csv_row([to_cell(text), '1'])}\n")
    assert items_in(tmp_path / "a.csv", TEXTS) == [text]
