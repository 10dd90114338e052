"""Which column of a table holds the item, and which holds its label."""

import argparse
import re
import shlex

import pytest

from fewshot._media import IMAGES, TEXTS
from fewshot._sources import (
    describe_columns,
    items_in,
    kind_in,
    labelled_rows,
    list_examples,
    named_text_columns,
    read_table,
)

COLORS = {"fox": (200, 0, 0), "rose": (0, 0, 200)}
ODD_NAMES = {"cat": (200, 0, 0), "été, 2": (0, 0, 200)}


def listing(source):
    return [(row.item, row.label) for row in labelled_rows(source, IMAGES)]


@pytest.mark.parametrize(
    "text",
    [
        "image_name,class_name\nfox/0.png,fox\nrose/0.png,rose",
        "id,image,choice\n1,fox/0.png,fox\n2,rose/0.png,rose",
        "filename, fox, rose\nfox/0.png, 1, 0\nrose/0.png, 0, 1",
    ],
)
def test_other_tools_headers_are_read(text, photos):
    (folder := photos("photos", COLORS, n=1)).joinpath("list.csv").write_text(text)
    assert listing(folder / "list.csv") == listing(folder)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("shot;animal\nfox/0.png;fox", "starts with 'shot', 'animal'"),
        ("filename,fox,rose\nfox/0.png,1,1", "line 2 has a 1 under fox and rose"),
    ],
)
def test_unknown_columns_are_listed(text, message, photos):
    (path := photos("photos", COLORS) / "list.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        listing(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"cat/0.png,cat", "no header"),
        (b"path,label\n", "no rows"),
        (b"path,label\ncat/0.png,", "line 2 has no label"),
        (b"path,label\n\ncat/9.png,cat", "line 3: there is no file"),
        (b"path,label\ncat/0.png,cat,big", "line 2 has more cells"),
        (b"path,label\ncat/0.png,a\ncat/0.png,b", "line 2 says 'a'"),
        (b'path,label\ncat/0.png,"a\ncat/1.png,b', "quotes"),
        (b"path,label,label\ncat/0.png,a,b", "several columns"),
        (b"path,label\ncat/0.png,\xe9t\xe9", "UTF-8"),
        ("path,label\ncat/0.png,cat".encode("utf-16-le"), "UTF-8"),
        ("path,label\ncat/0.png,cat".encode("utf-16-be"), "UTF-8"),
    ],
)
def test_an_ambiguous_csv_is_refused_with_the_cause(content, message, photos):
    (path := photos("photos", ODD_NAMES) / "list.csv").write_bytes(content)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        listing(path)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", '{"text": "a", "label": [1, 2]}', "one label"),
        ("a.csv", "text;label\na;['x', 'y']", "one label"),
        ("a.jsonl", '{"text": "a", "label": "x"}\n["b", "y"]', "on a line of its own"),
    ],
)
def test_lists_are_neither_labels_nor_rows(name, text, message, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=message):
        labelled_rows(tmp_path / name, TEXTS)


@pytest.fixture
def write(tmp_path):
    def write_table(*lines):
        (tmp_path / "a.csv").write_text("\n".join(lines), encoding="utf-8")
        return tmp_path / "a.csv"

    return write_table


def pairs(source):
    return [(row.item, row.label) for row in list_examples(source).rows]


def follow_advice(source):
    """Open a table with the flags that its error suggests, and check the Python form of them."""
    with pytest.raises(ValueError) as error:
        list_examples(source)
    flags, arguments = re.search(
        r"with (--.*) \(in Python: fewshot.read_table\(path, (.*?)\)\)", str(error.value)
    ).groups()
    parser = argparse.ArgumentParser()
    parser.add_argument("--text-column", action="append")
    parser.add_argument("--path-column")
    parser.add_argument("--label-column")
    parser.add_argument("--no-header", dest="header", action="store_false")
    table = read_table(source, **vars(parser.parse_args(shlex.split(flags))))
    assert read_table(source, **eval(f"dict({arguments})")).options == table.options
    return table


EXAMPLES = [
    ("my card is lost", "card"),
    ("can I repay early", "loan"),
    ("where is my card", "card"),
    ("what is the rate", "loan"),
]


@pytest.mark.parametrize(
    ("header", "row"),
    [
        (None, "{text},{label}"),
        (None, "{label}\t{text}\tid{number}"),
        (None, "{number};{text};{label}"),
        ("review_body,label", "{text},{label}"),
        ("index,text,emotions", "{number},{text},{label}"),
        ("text,card", "{text},{label}"),
        ("0,1", "{text},{label}"),
        ("How was your stay?,Guest's mood", "{text},{label}"),
        ("My title\n\nid,Betreff,Art", "{number},{text},{label}"),
        ("message,comment,label", "{text},none,{label}"),
        ("text,class,category", "{text},{label},x"),
        ("text,label,label", "{text},{label},x"),
        ("id,date,is_open,is_closed,message,team", "{number},1/2/2024,{odd},{even},{text},{label}"),
    ],
)
def test_the_flags_that_an_error_suggests_read_the_table(header, row, write):
    lines = [] if header is None else [header]
    for number, (text, label) in enumerate(EXAMPLES):
        odd = number % 2
        lines.append(row.format(text=text, label=label, number=number + 5, odd=odd, even=1 - odd))
    assert pairs(follow_advice(write(*lines))) == EXAMPLES


@pytest.mark.parametrize("header", [[], ["gold,sentence1,sentence2"]])
def test_two_columns_of_text_are_both_suggested(header, write):
    path = write(*header, *(f"{len(text) % 2},{text},and then {text}" for text, _ in EXAMPLES))
    assert pairs(follow_advice(path))[0] == ("my card is lost and then my card is lost", "1")


@pytest.mark.parametrize("header", ["", "shot,animal\n"])
def test_a_column_of_files_is_suggested_as_the_path(header, photos):
    folder = photos("photos", COLORS, n=1)
    (folder / "list.csv").write_text(f"{header}fox/0.png,fox\nrose/0.png,rose")
    assert pairs(follow_advice(folder / "list.csv")) == listing(folder)


@pytest.mark.parametrize("first", [0, 1])
def test_a_label_that_is_a_known_name_does_not_make_its_row_the_header(first, write):
    rows = [(text, {"card": "question", "loan": "praise"}[label]) for text, label in EXAMPLES * 2]
    path = write(*map(",".join, rows[first:]))
    assert pairs(follow_advice(path)) == rows[first:]
    with pytest.raises(ValueError, match="no header"):
        items_in(path, TEXTS)


def test_numbers_without_no_header_lead_to_that_flag(write):
    path = write(*(f"{len(text) % 2 + 2},{text}" for text, _ in EXAMPLES))
    table = follow_advice(read_table(path, text_column="3", label_column="1"))
    assert pairs(table)[:2] == [("my card is lost", "3"), ("can I repay early", "3")]


def test_several_labels_are_mentioned_along_with_the_flags(write):
    path = write(*(f"some text {i}\t{label}" for i, label in enumerate(["4", "27", "4,27"] * 2)))
    with pytest.raises(ValueError, match=r"--label-column 2 .*several labels, such as '4,27'"):
        pairs(path)


@pytest.mark.parametrize(
    ("lines", "role"), [(["id,text", "7,hello"], "label"), (["id,label", "7,a"], "text")]
)
def test_a_column_that_is_missing_must_be_added(lines, role, write):
    with pytest.raises(ValueError, match=f"add a column that holds each row's {role}"):
        pairs(write(*lines))


def test_names_match_in_any_letter_case_and_texts_are_joined(write):
    path = write("Title,Review Body,Team,text,label", "Lost,my card,cards,x,y", ",a loan,loans,x,y")
    table = read_table(path, text_column=["TITLE", "review_body"], label_column="team")
    assert pairs(table) == [("Lost my card", "cards"), ("a loan", "loans")]
    assert [column.lower() for column in named_text_columns(table)] == ["title", "review_body"]
    assert named_text_columns(path) == ()


def test_a_named_column_is_not_guessed_for_another_role(write):
    path = write("question,body", "yes,hello")
    assert pairs(read_table(path, label_column="question")) == [("hello", "yes")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label_column": "teem"}, "no column called 'teem'.*'text', 'team'.*--label-column team"),
        ({"text_column": ["text", "title"]}, "no column called 'title'"),
        ({"text_column": "text", "label_column": "TEXT"}, "both the item and its label"),
        ({"path_column": "text"}, "lists images, but the encoder reads texts"),
    ],
)
def test_a_wrong_name_is_explained(options, message, write):
    with pytest.raises(ValueError, match=message):
        labelled_rows(read_table(write("text,team", "hello,sales"), **options), TEXTS)


def test_a_named_column_decides_the_kind(write):
    path = write("image,text,label", "a.png,a fox,fox")
    assert kind_in(path) is IMAGES
    assert kind_in(read_table(path, text_column="text")) is TEXTS


@pytest.mark.parametrize("teams", ["aabb", "2233", "abc"])
def test_columns_of_0_and_1_are_refused_beside_another_column_of_classes(teams, write):
    rows = [f"{i % 2},{1 - i % 2},text {i},{team}" for i, team in enumerate(teams)]
    with pytest.raises(ValueError, match=r"'is_open', 'is_closed', 'message', 'team'.*--label-col"):
        pairs(write("is_open,is_closed,message,team", *rows))


def test_columns_of_0_and_1_are_read_beside_bookkeeping_and_unlabelled_rows(write):
    path = write(
        "id,day,split,text,cats,dogs",
        "5,2024-01-01,train,a,1,0",
        "6,2024-01-01,train,b,0,1",
        "7,2024-01-02,test,c,0,0",
        "8,2024-01-02,test,d,,",
    )
    with pytest.warns(UserWarning, match=r"line 4 has no label.*2 of 4"):
        assert pairs(path) == [("a", "cats"), ("b", "dogs")]
    assert describe_columns(path, TEXTS).endswith("0 and 1 in the columns 'cats' and 'dogs'.")


@pytest.mark.parametrize(
    ("header", "row", "used", "unused"),
    [
        ("text,category,intent", "{text},{label},x", ["text", "category"], ["intent"]),
        ("label,title,body", "{label},Hi,{text}", ["body", "label"], ["title"]),
        ("text,Zusatz,label,team", "x,{text},a,{label}", ["text", "label"], ["Zusatz", "team"]),
        ("id,text,label", "7,{text},{label}", ["text", "label"], []),
    ],
)
def test_the_summary_names_the_columns_used_and_the_candidates(header, row, used, unused, write):
    path = write(header, *(row.format(text=text, label=label) for text, label in EXAMPLES))
    used_part, _, unused_part = describe_columns(path, TEXTS).partition(";")
    assert re.findall(r"'(\w+)'", used_part) == used
    assert re.findall(r"'(\w+)'", unused_part) == unused


def test_the_summary_of_inputs_names_no_label_and_a_folder_has_none(write, photos):
    path = write("text,label", "hello,a")
    expected = f"In {path}, the text is read from the column 'text'."
    assert describe_columns(path, TEXTS, labelled=False) == expected
    folder = photos("photos", COLORS, n=1)
    assert describe_columns(folder, IMAGES) is None
    assert named_text_columns(folder) == ()
