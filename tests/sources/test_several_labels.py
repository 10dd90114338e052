"""Tables whose rows may have any number of labels."""

import json
import warnings

import pytest

import fewshot
from fewshot import read_table
from fewshot._media import TEXTS
from fewshot._sources import describe_columns, table_rows, with_several_labels

EXPECTED = [("one", ("a", "b")), ("two", ("b",)), ("three", ("a", "c")), ("four", ())]


@pytest.fixture
def table(tmp_path):
    def write(content, name="t.csv", **options):
        (tmp_path / name).write_text(content, encoding="utf-8")
        return with_several_labels(read_table(tmp_path / name, **options))

    return write


def pairs(table):
    return [(row.item, row.labels) for row in table_rows(table, TEXTS)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", 'text,label\none,"a, b"\ntwo,b\nthree,"a,c"\nfour,[]\n'),
        ("t.csv", "text,labels\none,a;b\ntwo,b\nthree,a;c;\nfour,[]\n"),
        ("t.csv", "text,label\none,a#b\ntwo,b\nthree,a#c\nfour,[]\n"),
        ("t.tsv", "text\tlabel\none\t['a', 'b']\ntwo\tb\nthree\ta|c\nfour\t[]\n"),
        ("t.csv", "text,a,b,c\none,1,1,0\ntwo,0,1,0\nthree,1.0,0,1\nfour,0,0,0\n"),
        ("t.txt", "__label__a __label__b one\n__label__b two\n__label__a __label__c three\nfour"),
        (
            "t.json",
            '{"text": ["one", "two", "three", "four"], "label": [["a", "b"], "b", ["a", "c"], []]}',
        ),
    ],
)
def test_every_form_gives_the_same_labels_without_a_warning(table, name, content):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert pairs(table(content, name)) == EXPECTED


def test_an_empty_cell_means_not_labelled_yet(table):
    with pytest.warns(UserWarning, match=r"line 3 has no label.*1 of 3"):
        assert pairs(table("text,label\none,a\ntwo,\nthree,[]\n")) == [
            ("one", ("a",)),
            ("three", ()),
        ]


def test_a_column_with_a_gap_costs_the_row_and_not_the_column(table):
    with pytest.warns(UserWarning, match="line 3 has an empty cell where a 0 or a 1 belongs"):
        rows = pairs(table("text,a,b,c\none,1,0,1\ntwo,0,1,\nthree,0,1,0\n"))
    assert rows == [("one", ("a", "c")), ("three", ("b",))]


def test_the_separator_is_named_and_can_be_given(table):
    content = 'text,label\none,"food, drink;travel"\ntwo,travel\n'
    with pytest.raises(ValueError, match=r"separated by ',' or ';'.*--label-separator"):
        pairs(table(content))
    named = table(content, label_separator=";")
    assert pairs(named)[0] == ("one", ("food, drink", "travel"))
    assert describe_columns(named, TEXTS).endswith("Labels are separated by ';'.")


@pytest.mark.parametrize("cell", ['"food, drink"', "travel work"])
def test_a_doubtful_split_or_lack_of_one_names_the_option(table, cell):
    with pytest.warns(UserWarning, match="--label-separator"):
        pairs(table(f"text,label\none,{cell}\ntwo,travel\nthree,work\n"))


def test_written_labels_are_read_back_whatever_marks_they_hold(table):
    labels = ("C#", 'a "b", c', "d;é")
    content = f"text\tlabel\none\t{json.dumps(labels, ensure_ascii=False)}\ntwo\tC#\n"
    assert pairs(table(content, "t.tsv", label_separator=";"))[0] == ("one", labels)


def test_the_advice_for_columns_of_0_and_1_names_no_column_of_labels(table):
    content = "comment_text,toxic,rude\nyou are a fool,1,1\nwhat a nice day,0,0\n"
    with pytest.raises(ValueError, match=r"with --text-column comment_text \(in Python"):
        pairs(table(content))
    assert pairs(table(content, text_column="comment_text"))[0][1] == ("toxic", "rude")


def test_a_column_of_lists_is_found_by_a_plural_name_and_is_advised_otherwise(table):
    content = """[{"text": "one", "intents": ["a", "b"], "slots": {"x": 1}},
        {"text": "two", "intents": ["b"], "slots": {"y": 2}}]"""
    several = table(content, "t.json")
    assert pairs(several) == EXPECTED[:2]
    with pytest.raises(ValueError, match=r"--label-column intents .* also pass --multi-label"):
        table_rows(str(several), TEXTS)


def test_the_flag_is_named_even_if_no_label_occurs_alone(table):
    path = str(table("text,label\none,a;b\ntwo,b;c\nthree,a;c\n"))
    with pytest.warns(UserWarning, match="'a;b' .* may be several labels.*--multi-label"):
        table_rows(path, TEXTS)


def test_a_stray_cell_among_0_and_1_is_named(table):
    content = "text,a,b\none,1,0\ntwo,0,1\nthree,N/A,1\nfour,1,1\n"
    with pytest.raises(ValueError, match="line 4 has 'N/A' under 'a'"):
        pairs(table(content))


def test_a_placeholder_beside_other_labels_is_refused(tmp_path):
    (tmp_path / "a.csv").write_text("text,labels\none,cat|dog\ntwo,cat|N/A\n")
    with pytest.raises(ValueError, match="line 3 has 'N/A' beside other labels"):
        fewshot.fit(tmp_path / "a.csv", multi_label=True)
