"""A table file of any format, as records that map the names of columns to cells.

CSV files and workbooks come from ``_cells.py``. This file adds JSON, JSON Lines and fastText's
format, and the ways in which labelling tools store their results.
"""

import csv
import io
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from fewshot._sources._cells import (
    JSON_SUFFIXES,
    WORKBOOK_SUFFIXES,
    Grid,
    ScoreHeader,
    explain_empty,
    is_table_file,
    number_columns,
    read_cells,
    read_text,
    split_cells,
)

_JsonObject = Mapping[str, object]

DISPUTED = "has annotations that disagree"

_EXAMPLE_RECORD = '{"text": "...", "label": "..."}'
_LABEL_STUDIO_COLUMNS = {"annotation_id", "annotator"}
_PRODIGY_ANSWERS = ("accept", "reject", "ignore")
_FASTTEXT_LABEL = re.compile(r"(?:^|\s)__label__([^\s,]+)(?=\s|$)")
_MIN_TEXTS_WITH_ONE_START = 3
_DOCCANO_COMMENTS = re.compile(r"\s__comment__.*", re.DOTALL)


@dataclass(frozen=True)
class Records:
    """The content of a table file.

    Attributes:
        path: The file that the table was read from.
        header: The name of each column as the file has it, by a name that no other column has.
        rows: The cells of each row by column, by the row's number. A row of a JSON file has only
            the keys that the file gives it, so that many different keys cost no extra time.
        unit: What the numbers count: "line", "row" or "record".
        grid: The cells that the rows were made from, if the file is a CSV file or a workbook.
        label_column: The column in which a labelling tool has stored the labels.
        discarded: For each row whose label must not be learned, the reason.
    """

    path: Path
    header: dict[str, str]
    rows: dict[int, dict[str, str]]
    unit: str = "line"
    grid: Grid | None = None
    label_column: str | None = None
    discarded: dict[int, str] = field(default_factory=dict)

    @cached_property
    def values(self) -> dict[str, list[str]]:
        """The cells of each column that are not empty."""
        values: dict[str, list[str]] = {column: [] for column in self.header}
        for row in self.rows.values():
            for column, cell in row.items():
                if cell:
                    values[column].append(cell)
        return values

    @property
    def is_flat_label_studio(self) -> bool:
        """Whether this is Label Studio's CSV or JSON-MIN export, with a row for each annotation."""
        return self.header.keys() >= _LABEL_STUDIO_COLUMNS

    def locate(self, number: int) -> str:
        """Return where the user finds a row, as in "a.csv, line 3"."""
        if self.grid and self.grid.sheet:
            return f"{self.path}, sheet {self.grid.sheet!r}, {self.unit} {number}"
        return f"{self.path}, {self.unit} {number}"

    def without_header(self) -> "Records":
        """Return the table with numbered columns, and with its header as a row of data."""
        numbers = number_columns(len(self.header))
        rows = {
            number: dict(zip(numbers, cells.values(), strict=True))
            for number, cells in {0: self.header, **self.rows}.items()
        }
        return replace(self, header={number: number for number in numbers}, rows=rows)


def read_records(
    path: Path, score_header: ScoreHeader, *, has_header: bool, worksheet: str | None = None
) -> Records:
    """Read a table file. JSON and fastText's format have no header row, and ignore that option."""
    suffix = path.suffix.lower()
    if worksheet is not None and suffix not in WORKBOOK_SUFFIXES:
        raise ValueError(f"{path} is not an .xlsx file, so it has no sheets; leave out --worksheet")
    if suffix in JSON_SUFFIXES:
        return _read_json(path, score_header)
    if is_table_file(path) and suffix not in (".csv", ".tsv"):
        grid = read_cells(path, score_header, has_header=has_header, worksheet=worksheet)
    else:
        text = read_text(path)
        if is_fasttext(text, score_header):
            return parse_fasttext(path, text)
        grid = split_cells(path, text, score_header, has_header=has_header)
    header = _name_distinctly(grid.header)
    rows = {number: dict(zip(header, cells, strict=True)) for number, cells in grid.rows.items()}
    records = Records(path, header, rows, "row" if suffix in WORKBOOK_SUFFIXES else "line", grid)
    if "given_label" in header:  # predict or suggest wrote this table, with labels of its own.
        return records
    if header.keys() & {"label", "accept"} and _is_prodigy(rows.values()):
        return _read_prodigy(records)
    return _discard_open_tasks(records)


def find_tool_columns(rows: Sequence[Mapping[str, str]]) -> set[str]:
    """Return the columns by which a table of these rows would be taken for a tool's export."""
    columns = {"answer"} if _is_prodigy(rows) else set()
    if any(row.keys() >= _LABEL_STUDIO_COLUMNS for row in rows):
        columns.add("annotation_id")
    return columns


def _name_distinctly(names: list[str]) -> dict[str, str]:
    """Add the column's number to each name that an earlier column has too."""
    header: dict[str, str] = {}
    for number, name in enumerate(names, 1):
        distinct = name
        while distinct in header:
            distinct += f"_{number}"
        header[distinct] = name
    return header


# JSON and JSON Lines


def _read_json(path: Path, score_header: ScoreHeader) -> Records:
    text = read_text(path)
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        is_one_document = re.match(r"\s*(\[|\{[ \t]*\n)", text)
        if is_one_document:
            raise ValueError(
                f"{path} is not valid JSON ({error}); correct it, so that it holds one list of "
                f"records such as {_EXAMPLE_RECORD}"
            ) from None
        unit = "line"
        objects = _parse_json_lines(path, text)
    else:
        unit = "record"
        objects = _check_objects(path, _unwrap(path, document, score_header))

    if not any(objects.values()):
        raise ValueError(explain_empty(path))
    if _is_label_studio(objects.values(), score_header):
        return _read_label_studio(path, objects, unit)
    if _is_prodigy(objects.values()):
        named = {number: _name_options(record) for number, record in objects.items()}
        return _read_prodigy(_make_records(path, named, unit))
    return _discard_open_tasks(_make_records(path, objects, unit))


def _parse_json_lines(path: Path, text: str) -> dict[int, _JsonObject]:
    objects: dict[int, _JsonObject] = {}
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            value = json.loads(line)
        except (ValueError, RecursionError):
            value = None
        if not isinstance(value, dict):
            raise ValueError(
                f"{path}, line {number} is not one JSON object; write each object on a line of "
                f"its own, as in {_EXAMPLE_RECORD}"
            )
        objects[number] = value
    return objects


def _unwrap(path: Path, document: object, score_header: ScoreHeader) -> list[object]:
    """Return the records of a JSON document, which may lie under a key or be stored by column."""
    if isinstance(document, list):
        return document
    if not isinstance(document, dict):
        return [document]
    known_values = [value for key, value in document.items() if score_header([key])]
    if any(isinstance(value, str) for value in known_values):
        return [document]

    holders = [key for key, value in document.items() if _get_objects(value)]
    if len(holders) > 1:
        raise ValueError(
            f"{path} holds several lists of records, under {' and '.join(map(repr, holders))}; "
            "save the one that you want as a file of its own"
        )
    if holders:
        return _unwrap(path, document[holders[0]], score_header)
    if known_values and all(isinstance(value, list | dict) for value in document.values()):
        return _transpose(path, document)
    return [document]


def _transpose(path: Path, columns: Mapping[str, list[object] | dict[str, object]]) -> list[object]:
    """Turn ``{"text": ["a", "b"]}``, or pandas' ``{"text": {"0": "a", "1": "b"}}``, into rows."""
    if len({len(column) for column in columns.values()}) > 1:
        raise ValueError(
            f"{path} holds columns of different lengths, so its rows are not clear; write one "
            f"list of records such as {_EXAMPLE_RECORD}"
        )
    rows: dict[str, dict[str, object]] = {}
    for name, column in columns.items():
        cells = column.items() if isinstance(column, dict) else enumerate(column)
        for index, value in cells:
            rows.setdefault(str(index), {})[name] = value
    return list(rows.values())


def _check_objects(path: Path, values: list[object]) -> dict[int, _JsonObject]:
    objects: dict[int, _JsonObject] = {}
    for number, value in enumerate(values, 1):
        if not isinstance(value, dict):
            raise ValueError(
                f"{path}, record {number} is not a JSON object; write a list of records such as "
                f"{_EXAMPLE_RECORD}"
            )
        objects[number] = value
    return objects


def _make_records(path: Path, objects: Mapping[int, _JsonObject], unit: str) -> Records:
    rows = {}
    for number, record in objects.items():
        rows[number] = {key: _format_json_value(value) for key, value in record.items()}
    header = {key: key for row in rows.values() for key in row}
    return Records(path, header, rows, unit)


def _format_json_value(value: object) -> str:
    if isinstance(value, str):
        return value.replace("\r\n", "\n").strip()
    is_nan = value != value  # Python's json module writes a missing number as NaN.
    if value is None or is_nan:
        return ""
    return json.dumps(value, ensure_ascii=False)


def _get_object(value: object) -> _JsonObject:
    """Return a value if it is a JSON object, and otherwise an empty one."""
    return value if isinstance(value, dict) else {}


def _get_objects(value: object) -> list[_JsonObject]:
    """Return the JSON objects in a value, if it is a list."""
    if not isinstance(value, list):
        return []
    return [each for each in value if isinstance(each, dict)]


# Label Studio


def _is_label_studio(objects: Iterable[_JsonObject], score_header: ScoreHeader) -> bool:
    """Return whether these are tasks of its full export, which keep the item under "data"."""
    return all(
        isinstance(task.get("data"), dict) and not score_header(list(task)) for task in objects
    )


def _read_label_studio(path: Path, tasks: Mapping[int, _JsonObject], unit: str) -> Records:
    """Give each task a column for each key of its data, and for each question with choices."""
    choices_by_task = {}
    discarded = {}
    for number, task in tasks.items():
        opinions = _collect_choices(task)
        if opinions:
            choices_by_task[number] = opinions[0]
        if any(opinion != opinions[0] for opinion in opinions):
            discarded[number] = DISPUTED
    questions = sorted({question for choices in choices_by_task.values() for question in choices})

    flat_tasks = {}
    for number, task in tasks.items():
        flat_task = {"id": task["id"]} if "id" in task else {}
        for key, value in _get_object(task["data"]).items():
            # An imported value must not stand in for a choice that nobody has made yet.
            flat_task[f"data.{key}" if key in questions else key] = value
        if number in choices_by_task:
            choices = choices_by_task[number]
            flat_task |= {question: choices.get(question, []) for question in questions}
        flat_tasks[number] = flat_task
    records = _make_records(path, flat_tasks, unit)
    label_column = questions[0] if len(questions) == 1 else None
    return replace(records, label_column=label_column, discarded=discarded)


def _collect_choices(task: _JsonObject) -> list[dict[str, list[str]]]:
    """Return what each annotator chose for each question. Predictions are not annotations.

    An annotator who submits a task without a choice says that no label applies.
    """
    annotations = _get_objects(task.get("annotations", task.get("completions")))
    for flag in ("was_cancelled", "skipped"):
        annotations = [each for each in annotations if not each.get(flag)]
    if ground_truth := [each for each in annotations if each.get("ground_truth")]:
        annotations = ground_truth
    opinions = []
    for annotation in annotations:
        opinion = {}
        for result in _get_objects(annotation.get("result")):
            value = _get_object(result.get("value"))
            choices = value.get("choices")
            if isinstance(paths := value.get("taxonomy"), list):  # Each is a path through a tree.
                choices = [" > ".join(map(str, each)) for each in paths if isinstance(each, list)]
            if isinstance(choices, list) and choices:
                opinion[str(result.get("from_name", "choice"))] = sorted(map(str, choices))
        opinions.append(opinion)
    return opinions


def _discard_open_tasks(records: Records) -> Records:
    """In its flat exports, a task that nobody has annotated keeps any imported label."""
    if not records.is_flat_label_studio:
        return records
    open_tasks = [number for number, row in records.rows.items() if not row.get("annotation_id")]
    return replace(records, discarded=dict.fromkeys(open_tasks, "has no annotation"))


# Prodigy


def _is_prodigy(objects: Iterable[_JsonObject]) -> bool:
    answers = [record["answer"] for record in objects if record.get("answer")]
    return bool(answers) and all(answer in _PRODIGY_ANSWERS for answer in answers)


def _read_prodigy(records: Records) -> Records:
    """Read its two forms: a "label" to confirm, and a list of chosen options under "accept"."""
    discarded = {
        number: f"has the answer {row['answer']!r}"
        for number, row in records.rows.items()
        if row.get("answer") in ("reject", "ignore")
    }
    labels = set(records.values.get("label", []))
    if "accept" not in records.header and len(labels) == 1:  # It asked one yes-or-no question.
        (label,) = labels
        for number, row in records.rows.items():
            if row.get("answer") == "reject":
                row["label"] = f"not {label}"
                del discarded[number]
    if "accept" not in records.header:
        return replace(records, discarded=discarded)
    for row in records.rows.values():  # One data set can hold both forms.
        row["accept"] = row.get("accept") or row.get("label", "")
    return replace(records, label_column="accept", discarded=discarded)


def _name_options(record: _JsonObject) -> _JsonObject:
    """Replace the numbers of the chosen options by the texts that the annotator saw."""
    chosen = record.get("accept")
    options = _get_objects(record.get("options"))
    texts = {each["id"]: each.get("text") for each in options if isinstance(each.get("id"), int)}
    if not isinstance(chosen, list) or not all(isinstance(each, int) for each in chosen):
        return record
    return {**record, "accept": [texts.get(each) or each for each in chosen]}


# fastText


def is_fasttext(text: str, score_header: ScoreHeader) -> bool:
    """Return whether the lines of a file carry their labels as ``__label__name``."""
    if "__label__" not in text:
        return False
    lines = [line.removeprefix('"') for line in text.split("\n") if line.strip()]
    labelled = [line for line in lines if _FASTTEXT_LABEL.search(line)]
    starts_with_header = lines[0] not in labelled[:1] and score_header(lines[0].split("\t"))
    if starts_with_header:
        return False
    return any(map(_FASTTEXT_LABEL.match, labelled)) or len(labelled) > len(lines) / 2


def parse_fasttext(path: Path, text: str) -> Records:
    """Return the columns "text" and "label" of fastText's lines."""
    objects: dict[int, dict[str, Any]] = {}
    for number, line in _split_fasttext_lines(text).items():
        labels = _FASTTEXT_LABEL.findall(line)
        words = _DOCCANO_COMMENTS.sub("", _FASTTEXT_LABEL.sub("", line))
        if line.strip():
            objects[number] = {"text": words, "label": labels}
    _refuse_labels_with_spaces(path, objects.values())
    return _make_records(path, objects, "line")


def _refuse_labels_with_spaces(path: Path, objects: Iterable[Mapping[str, Any]]) -> None:
    """doccano writes such a label as it is, so that its other words seem to start the text."""
    texts_by_label: dict[str, set[str]] = {}
    for each in objects:
        if each["label"] and each["text"].strip():
            texts_by_label.setdefault(each["label"][-1], set()).add(each["text"])
    for label, texts in texts_by_label.items():
        first_words = {text.split()[0] for text in texts}
        if len(texts) >= _MIN_TEXTS_WITH_ONE_START and len(first_words) == 1:
            raise ValueError(
                f"in {path}, every text with the label {label!r} starts with {min(first_words)!r}, "
                "which may be a part of the label; save the data as CSV or as JSON Lines"
            )


def _split_fasttext_lines(text: str) -> dict[int, str]:
    # doccano writes this format as a CSV file of one column, so it puts some lines in quotes.
    if not re.search(r'^"__label__', text, re.MULTILINE):
        return dict(enumerate(text.split("\n"), 1))
    lines = {}
    reader = csv.reader(io.StringIO(text))
    first_line = 1
    for cells in reader:
        lines[first_line] = ",".join(cells)
        first_line = reader.line_num + 1
    return lines
