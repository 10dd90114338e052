"""JSON, fastText's format, and the exports of labelling tools."""

import json

import pytest

from fewshot._media import TEXTS
from fewshot._sources import (
    describe_columns,
    items_in,
    list_examples,
    read_table,
    rows_in,
)

PAIRS = [("lost, again", "card"), ("the rate", "loan")]
RECORDS = [{"text": text, "label": label} for text, label in PAIRS]


@pytest.fixture
def write(tmp_path):
    def write_file(name, content):
        if name.endswith(".jsonl"):
            content = "\n".join(map(json.dumps, content))
        elif not isinstance(content, str):
            content = json.dumps(content, indent=1)
        (tmp_path / name).write_text(content, encoding="utf-8")
        return tmp_path / name

    return write_file


def pairs(source):
    return [(row.item, row.label) for row in list_examples(source).rows]


@pytest.mark.parametrize(
    "document",
    [
        RECORDS,
        {"version": 2, "labels": ["card", "loan"], "rows": RECORDS},
        {"text": ["lost, again", "the rate"], "label": ["card", "loan"]},
        {"text": {"0": "lost, again", "1": "the rate"}, "label": {"1": "loan", "0": "card"}},
        "\n".join(map(json.dumps, RECORDS)),
    ],
)
def test_a_json_file_gives_its_records(document, write):
    assert pairs(write("a.json", document)) == PAIRS


def test_a_single_record_is_not_searched_for_others(write):
    assert pairs(write("a.jsonl", [RECORDS[0] | {"spans": [{"text": "x"}]}])) == PAIRS[:1]


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ('[\n{"text": "a"},\n]', "not valid JSON .*line [23]"),
        ([RECORDS[0], "b"], "record 2 is not a JSON object"),
        ([RECORDS[0], {"label": "x"}], "record 2 has no text"),
        ({"train": RECORDS, "test": RECORDS}, "several lists of records, under 'train' and 'test'"),
        ({"text": ["a", "b"], "label": ["x"]}, "different lengths"),
        ([], "is empty"),
        ([{"brief": "a", "label": "x"}], "has the keys 'brief', 'label'.*--text-column brief"),
    ],
)
def test_other_json_is_refused_with_the_cause(document, message, write):
    with pytest.raises(ValueError, match=message):
        pairs(write("a.json", document))


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize("text", ["'=x", "'-1", "a;'@b"])
def test_apostrophes_in_json_are_kept(name, text, write):
    assert pairs(write(name, [{"text": text, "label": text}])) == [(text, text)]


def test_a_new_key_in_every_row_adds_one_cell_to_that_row_only(write):
    path = write("a.jsonl", [RECORDS[n % 2] | {f"key{n}": n} for n in range(300)])
    rows = list_examples(path).rows
    assert [row.cells for row in rows] == [
        {"label": PAIRS[n % 2][1], f"key{n}": str(n)} for n in range(300)
    ]


@pytest.mark.parametrize(
    ("text_key", "label_key", "others"),
    [
        ("text", "label", {"Comments": []}),
        ("text", "labels", {}),
        ("data", "label", {}),
        ("text", "cats", {"entities": []}),
    ],
)
@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_doccanos_exports_are_read(name, text_key, label_key, others, write):
    records = [{"id": 1, text_key: text, label_key: [label]} | others for text, label in PAIRS]
    records.append({"id": 3, text_key: "later", label_key: []} | others)
    with pytest.warns(UserWarning, match=r"3 has no label.*1 of 3"):
        assert pairs(write(name, records)) == PAIRS


def annotation(*choices, question="team", **flags):
    result = {"from_name": question, "type": "choices", "value": {"choices": list(choices)}}
    return {"result": [result]} | flags


def test_label_studios_full_export_gives_what_the_annotators_chose(write):
    annotations = {
        "plain": [annotation("card")],
        "agreed": [annotation("loan"), annotation("loan"), annotation("x", was_cancelled=True)],
        "reviewed": [annotation("x"), annotation("card", ground_truth=True)],
        "disputed": [annotation("card"), annotation("loan")],
        "waiting": [],
    }
    tasks = [
        {
            "id": 1,
            "data": {"text": text, "label": "imported", "team": "imported"},
            "annotations": made,
            "predictions": [annotation("predicted")],
        }
        for text, made in annotations.items()
    ]
    path = write("a.json", tasks)
    with pytest.warns(UserWarning) as notes:
        assert pairs(path) == [("plain", "card"), ("agreed", "loan"), ("reviewed", "card")]
    assert "record 4 has annotations that disagree" in str(notes[0].message)
    assert "record 5 has no label" in str(notes[1].message)
    assert "the label from the column 'team'" in describe_columns(path, TEXTS)
    assert items_in(path, TEXTS) == list(annotations)


def test_label_studios_task_with_two_questions_needs_the_label_named(write):
    results = annotation("card")["result"] + annotation("high", question="urgency")["result"]
    path = write("a.json", [{"data": {"text": "a"}, "annotations": [{"result": results}]}])
    with pytest.raises(ValueError, match=r"'team', 'urgency'.*--label-column"):
        pairs(path)
    assert pairs(read_table(path, label_column="team")) == [("a", "card")]


@pytest.mark.parametrize("key", ["label", "accept"])
def test_prodigys_rejected_and_ignored_rows_are_left_out(key, write):
    label = "card" if key == "label" else ["card"]
    answers = {"a": "accept", "b": "reject", "c": "ignore", "d": "reject"}
    records = [{"text": t, key: label, "answer": a} for t, a in answers.items()]
    records[-1][key] = "loan"
    path = write("a.jsonl", records)
    with pytest.warns(UserWarning) as notes:
        assert pairs(path) == [("a", "card")]
    assert [str(note.message).partition(", ")[2] for note in notes] == [
        "line 2 has the answer 'reject'; such rows are left out (2 of 4)",
        "line 3 has the answer 'ignore'; such rows are left out (1 of 4)",
    ]
    with pytest.warns(UserWarning, match="'ignore'"):
        learned = pairs(read_table(path, label_column="answer"))
    assert learned == [("a", "accept"), ("b", "reject"), ("d", "reject")]


def test_prodigys_choice_wins_over_the_label_that_it_showed(write):
    records = [RECORDS[0] | {"answer": "accept"}]
    records.append({"text": "the rate", "label": "shown", "accept": ["loan"], "answer": "accept"})
    assert pairs(write("a.jsonl", records)) == PAIRS


def test_an_answer_to_a_question_discards_nothing(write):
    records = [RECORDS[0] | {"answer": "reject"}, RECORDS[1] | {"answer": "It is 4%."}]
    assert pairs(write("a.jsonl", records)) == PAIRS


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "__label__card lost, again\n__label__loan\tthe rate\n"),
        ("a.train", "lost, again __label__card\nthe rate\t__label__loan"),
        ("a.txt", '"__label__card lost, again "\n__label__loan the rate __comment__ask Ann\n'),
    ],
)
def test_fasttexts_lines_are_read_with_and_without_their_labels(name, text, write):
    path = write(name, text)
    assert pairs(path) == PAIRS
    assert [row.item for row in rows_in([path], TEXTS)] == [text for text, _ in PAIRS]


def test_fasttexts_lines_may_have_no_label_but_not_several(write):
    with pytest.warns(UserWarning, match="line 1 has no label"):
        assert pairs(write("a.txt", "later\n__label__a now")) == [("now", "a")]
    with pytest.raises(ValueError, match="line 2 has several labels"):
        pairs(write("a.txt", "__label__a one\n__label__a __label__b two"))


def test_a_table_or_a_text_may_mention_fasttexts_prefix(write):
    table = write("a.txt", "label\ttext\n__label__a\tone\n__label__b\ttwo")
    assert pairs(table) == [("one", "__label__a"), ("two", "__label__b")]
    lines = ["what does __label__x mean", "thanks"]
    assert items_in(write("new.txt", "\n".join(lines)), TEXTS) == lines
