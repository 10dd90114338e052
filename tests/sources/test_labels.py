"""The labels in a table's cells."""

import csv

import pytest

from fewshot._media import TEXTS
from fewshot._sources import labelled_rows, read_table


@pytest.fixture
def read(tmp_path):
    """Write a table with these cells as its labels, and return the labels that are read."""

    def read_labels(*cells, **options):
        rows = [(f"this is text {number}", cell) for number, cell in enumerate(cells)]
        with open(tmp_path / "a.csv", "w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("text", "label"), *rows])
        return [row.label for row in labelled_rows(read_table(file.name, **options), TEXTS)]

    return read_labels


@pytest.mark.parametrize(
    "cell",
    [
        *["a#b", "4,27", "a, b", "b;a", "a|b|4"],
        *['["a", "z"]', "[4, 27]", "['a', 'b']", "['a' 'b']", "('a', 'b')", "[ 4 27]"],
        '{"choices": ["a", "b"]}',
    ],
)
def test_several_labels_are_refused_with_a_way_to_go_on(cell, read):
    with pytest.raises(ValueError, match=r"line 6 has several labels.*keep one label"):
        read("a", "b", "4", "27", cell)


@pytest.mark.parametrize("cell", ['["a"]', "['a']", "('a',)", '["a", "a"]', '{"choices": ["a"]}'])
def test_a_list_of_one_is_that_label(cell, read):
    assert read(cell, "[7]") == ["a", "7"]


@pytest.mark.parametrize("cell", ['[[0, 4, "PERSON"]]', '{"a": 0.9}'])
def test_other_annotations_are_not_labels(cell, read):
    with pytest.raises(ValueError, match="not the name of a class"):
        read(cell)


def test_a_separator_splits_labels_and_turns_off_the_search_for_others(read):
    assert read("a", "b", "a+", label_separator="+") == ["a", "b", "a"]
    with pytest.raises(ValueError, match="line 2 has several labels"):
        read("x+y", label_separator="+")
    with pytest.warns(UserWarning, match="taken for one class"):
        assert read("a", "b", "a,b", label_separator="+") == ["a", "b", "a,b"]


@pytest.mark.filterwarnings("error")
def test_marks_and_brackets_may_be_part_of_a_name(read):
    labels = ["C", "C#", "C++", "Smith, Jo", "Smith, Al", "[unknown]", "(other)", "NA", "none"]
    assert read(*labels) == labels


@pytest.mark.filterwarnings("error")
def test_letters_marks_and_placeholders_in_lists_stay_classes(read):
    assert read("A", "a", "+", "-", '["null"]') == ["A", "a", "+", "-", "null"]


@pytest.mark.parametrize(
    ("labels", "note"),
    [
        (["a", "a#b"], "'a#b' .* may be several labels"),
        (["a", "b", "a/b"], "'a/b' .* may be several labels"),
        (["4", "27", "4 27", "4 27"], "'4 27' .* may be several labels"),
        ([f"0.{number}1" for number in range(20)], "nearly every row .* its own label"),
    ],
)
def test_doubtful_labels_are_kept_with_a_note(labels, note, read):
    with pytest.warns(UserWarning, match=note):
        assert read(*labels) == labels
