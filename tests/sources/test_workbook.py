"""Excel workbooks."""

import datetime
import sys
import zipfile

import pytest

from fewshot._media import TEXTS
from fewshot._sources import describe_columns, list_examples, read_table

openpyxl = pytest.importorskip("openpyxl")

HEADER = ("text", "label")
PAIRS = [("my card", "card"), ("the rate", "loan")]


def make_workbook(**sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return workbook


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.xlsx"


def pairs(source):
    return [(row.item, row.label) for row in list_examples(source).rows]


@pytest.mark.filterwarnings("error")
def test_the_table_is_found_under_a_title_and_behind_other_sheets(path):
    rows = [["Messages"], [], *[(None, *row) for row in [HEADER, *PAIRS]]]
    workbook = make_workbook(Notes=[["Read me"]], Old=[HEADER, ("x", "y")], Data=rows, Empty=[])
    workbook["Old"].sheet_state = "hidden"
    workbook.save(path)
    assert pairs(path) == PAIRS
    assert list_examples(path).rows[0].place == f"{path}, sheet 'Data', row 4"
    assert describe_columns(path, TEXTS).startswith("In the sheet 'Data' of")


def test_one_of_several_sheets_with_a_table_must_be_named(path):
    make_workbook(May=[HEADER, ("x", "y")], June=[HEADER, *PAIRS]).save(path)
    with pytest.raises(ValueError, match="'May' and 'June'; name the sheet with --worksheet"):
        pairs(path)
    assert pairs(read_table(path, worksheet="june")) == PAIRS
    with pytest.raises(ValueError, match=r"no .* sheet called 'July', but only 'May' and 'June'"):
        read_table(path, worksheet="July")


def test_a_sheet_may_have_no_header(path):
    make_workbook(Data=PAIRS).save(path)
    assert pairs(read_table(path, header=False, text_column="1", label_column="2")) == PAIRS


@pytest.mark.parametrize(
    ("value", "number_format", "expected"),
    [
        (2.0, "0.00", "2"),
        (0.1 + 0.2, "General", "0.3"),
        (7, "000", "007"),
        (True, "General", "TRUE"),
        (datetime.date(2024, 1, 31), "dd/mm/yyyy", "2024-01-31"),
        (datetime.datetime(2024, 1, 31, 9, 30), "dd/mm/yyyy hh:mm", "2024-01-31 09:30:00"),
        (" '=x ", "General", "'=x"),
        ("a_x000D_\nb", "General", "a\nb"),
    ],
)
def test_values_become_plain_text(value, number_format, expected, path):
    workbook = make_workbook(Data=[HEADER, (value, 1)])
    workbook["Data"]["A2"].number_format = number_format
    workbook.save(path)
    assert pairs(path) == [(expected, "1")]


def test_a_merged_label_holds_for_all_its_rows_and_an_error_is_no_label(path):
    workbook = make_workbook(Data=[HEADER, ("a", "card"), ("b",), ("c", "#N/A")])
    workbook["Data"].merge_cells("B2:B3")
    workbook.save(path)
    with pytest.warns(UserWarning, match="row 4 has no label"):
        assert pairs(path) == [("a", "card"), ("b", "card")]


def store_results(path, results):
    """Give each formula a result, as a spreadsheet program does when it saves the file."""
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    sheet = parts["xl/worksheets/sheet1.xml"].replace("<v/>", "<v></v>").replace("<v />", "<v></v>")
    for formula, result in results.items():
        sheet = sheet.replace(f"><f>{formula}</f><v>", f' t="str"><f>{formula}</f><v>{result}')
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (parts | {"xl/worksheets/sheet1.xml": sheet}).items():
            archive.writestr(name, content)


def test_a_formula_gives_its_stored_result_and_is_refused_without_one(path):
    make_workbook(Data=[(*HEADER, "n"), ("a", "=X1", "=X3"), ("b", "=X2")]).save(path)
    with pytest.raises(ValueError, match="row 2 has a formula under 'label'"):
        pairs(path)
    store_results(path, {"X1": "card", "X2": ""})
    with pytest.warns(UserWarning, match="row 3 has no label"):
        assert pairs(path) == [("a", "card")]


def test_the_extra_is_named_if_openpyxl_is_missing(path, monkeypatch):
    path.touch()
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(ModuleNotFoundError, match="'xlsx' extra"):
        pairs(path)
