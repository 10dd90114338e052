"""A table that the user has named, and the rows of items and labels that are read from it."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from fewshot._media import Kind, TextFile
from fewshot._sources._cells import from_cell, is_number, is_table_file
from fewshot._sources._columns import (
    ColumnOptions,
    Columns,
    choose_columns,
    has_data_as_header,
    holds_sentences,
    kind_of_files,
    match_name,
    warn_of_doubtful_choice,
)
from fewshot._sources._labels import (
    ONE_LABEL_ADVICE,
    SEPARATOR_OPTION,
    UNLABELLED,
    are_nearly_all_different,
    find_joined_labels,
    find_placeholders,
    find_separator,
    has_repeated_flags,
    is_list,
    is_split_inside_brackets,
    normalize,
    respell_lists,
    split_labels,
    warn_if_names_are_split,
    warn_of_doubtful_label_sets,
    warn_of_doubtful_labels,
)
from fewshot._sources._quotes import refuse_swallowed_rows
from fewshot._sources._records import DISPUTED, Records, read_records
from fewshot._validation import PathLike, warn

MAX_SHOWN = 200  # characters of a path, because a user may pass a long text by mistake

# A sheet from ``fewshot suggest`` names its columns of texts in this column, as a JSON list.
TEXT_COLUMNS = "text_columns"

_TOTALS = ("total", "totals", "total:", "grand total", "sum")

# Label Studio exports the address at which it serves a file, and not the file's path.
_LABEL_STUDIO_LOCAL = re.compile(r"/data/local-files/?\?d=(?P<path>.+)")
_LABEL_STUDIO_UPLOAD = re.compile(r"/data/upload/(\d+/)?(?P<stored>([0-9a-f]{8}-)?(?P<name>.+))")


class Row(NamedTuple):
    """An item of a folder or a table.

    Attributes:
        item: A path, or a text.
        label: The item's label, or an empty string if it has none.
        place: Where the user can find the item: its file, or its line in a table.
        cells: The other cells of its row, by the names of their columns.
        labels: The item's labels, in place of ``label``, if an item may have several.
        parts: The cells that the item was made from, by the names of their columns.
    """

    item: str
    label: str
    place: str
    cells: Mapping[str, str] = {}
    labels: tuple[str, ...] = ()
    parts: Mapping[str, str] = {}

    @property
    def text_file(self) -> str | None:
        """The path of the file, if the item is the whole text of one."""
        return self.item.path if isinstance(self.item, TextFile) else None


@dataclass(frozen=True, eq=False, repr=False)
class Table(os.PathLike[str]):
    """A table file that has been read, with the columns that the user has named.

    It can stand wherever the file's path can. Pass it on as it is: ``Path(table)``, ``str(table)``
    and the functions of ``os.path`` return only the path, without the named columns.
    """

    records: Records
    options: ColumnOptions
    label_separator: str | None = None

    def __fspath__(self) -> str:
        return str(self.records.path)

    def __str__(self) -> str:
        return os.fspath(self)

    def __repr__(self) -> str:
        return f"<table of {len(self.records.rows)} rows from {self}>"


# Opening a table


def read_table(
    path: PathLike,
    *,
    text_column: str | Sequence[str] | None = None,
    path_column: str | None = None,
    label_column: str | None = None,
    header: bool = True,
    label_separator: str | None = None,
    worksheet: str | None = None,
) -> Table:
    """Read a table, and name the columns to use. The result is accepted wherever inputs are.

    Names match in any letter case. A column that you do not name is found by its header, if that
    is a known one such as ``text``, ``path`` or ``label``.

    Args:
        path: A CSV, TSV, JSON, JSON Lines or ``.xlsx`` file, or a file in fastText's format.
        text_column: The column of texts. If you give a list, the cells of those columns are joined
            with a space.
        path_column: The column of file paths, which are relative to the table's folder.
        label_column: The column of labels.
        header: Whether the table has a header row. Without one, the columns are named ``"1"``,
            ``"2"`` and so on.
        label_separator: What separates several labels in one cell. For ``multi_label=True``, the
            default is whichever of ``,`` ``;`` ``|`` and ``#`` the cells use.
        worksheet: The sheet of a workbook. It is needed if several sheets could be meant.
    """
    if not isinstance(header, bool):  # In pandas, header=0 means that there is a header.
        raise TypeError(f"header must be True or False, got {header!r}")
    if label_separator is not None and not (isinstance(label_separator, str) and label_separator):
        raise ValueError(f"label_separator must be a text such as ',', got {label_separator!r}")
    text_columns: Sequence[object] = ()
    if text_column is not None:
        text_columns = text_column if isinstance(text_column, list | tuple) else [text_column]
    if text_columns and path_column is not None:
        raise ValueError(
            "a model reads either texts or files, so pass only one of --text-column and "
            "--path-column (text_column and path_column in fewshot.read_table)"
        )
    options = ColumnOptions(
        text=tuple(_check_name(name, "text_column") for name in text_columns),
        path=None if path_column is None else _check_name(path_column, "path_column"),
        label=None if label_column is None else _check_name(label_column, "label_column"),
        has_header=header,
        worksheet=None if worksheet is None else str(worksheet),
    )

    file = check_exists(path)
    if file.is_dir() or kind_of_files([file.name]):
        raise ValueError(f"{file} is not a table, so it has no columns to name; pass it as it is")
    records = read_records(
        file, options.score_header, has_header=header, worksheet=options.worksheet
    )
    if not options.text and options.path is None:
        options = replace(options, text=_read_own_text_columns(records))
    return Table(records, options, label_separator)


def _read_own_text_columns(records: Records) -> tuple[str, ...]:
    if TEXT_COLUMNS not in records.header or not records.values[TEXT_COLUMNS]:
        return ()
    names = split_labels(records.values[TEXT_COLUMNS][0]) or []
    return tuple(names) if records.header.keys() >= set(names) else ()


def as_table(source: PathLike) -> Table:
    """Return a table as it is, or open the file at a path."""
    return source if isinstance(source, Table) else read_table(source)


def with_several_labels(table: Table, default_separator: str | None = None) -> Table:
    """Return a table whose rows may have any number of labels. Its own separator wins."""
    options = replace(table.options, multi_label=True)
    return Table(table.records, options, table.label_separator or default_separator)


def choose_separator(table: Table, columns: Columns) -> str | None:
    """Return the mark at which the cells of labels are split, if they are split at all."""
    if columns.label is None:
        return None
    if table.label_separator is not None or not table.options.multi_label:
        return table.label_separator
    return find_separator(table, table.records.values[columns.label])


def named_text_columns(source: object) -> tuple[str, ...]:
    """Return the text columns that were named for a table, which a model should remember.

    Columns that were found by their header need no remembering, because they are found again.
    """
    return source.options.text if isinstance(source, Table) else ()


def column_arguments(source: object) -> dict[str, str | bool]:
    """Return the arguments of :func:`read_table` that were given for a table of files."""
    arguments: dict[str, str | bool] = {}
    if not isinstance(source, Table):
        return arguments
    if source.options.path is not None:
        arguments["path_column"] = source.options.path
    if source.options.label is not None:
        arguments["label_column"] = source.options.label
    if not source.options.has_header:
        arguments["header"] = False
    if source.options.worksheet is not None:
        arguments["worksheet"] = source.options.worksheet
    return arguments


def with_default_text_columns(source: PathLike, columns: Sequence[str]) -> PathLike:
    """Name the text columns that a model remembers, if the source is a table that has them all.

    Columns that the user has named win. Any other source is returned as it is.
    """
    if not columns:
        return source
    if isinstance(source, Table):
        if source.options.text or source.options.path is not None:
            return source
        table = replace(source, options=replace(source.options, text=tuple(columns)))
    elif is_table_file(source) and os.path.isfile(os.path.expanduser(source)):
        table = read_table(source, text_column=list(columns))
    else:
        return source

    records, options = table.records, table.options
    matches = [match_name(records, column) for column in columns]
    label = None if options.label is None else match_name(records, options.label)
    if any(len(match) != 1 or match == label for match in matches):
        return source
    # The numbers of a table without a header could match the cells of a first row by chance.
    if any(column.isdigit() for column in columns) and has_data_as_header(records, options):
        return source
    return table


def check_exists(source: PathLike) -> Path:
    """Return the path of a folder or a table, with ``~`` expanded, or refuse a missing one."""
    path = Path(source).expanduser()
    if not os.path.exists(path):
        raise FileNotFoundError(f"there is no folder or CSV file at {str(path)[:MAX_SHOWN]}")
    return path


def _check_name(name: object, argument: str) -> str:
    if isinstance(name, bool) or not isinstance(name, str | int):
        raise TypeError(f"{argument} must be the name of a column, got {name!r}")
    return str(name)


# Reading its rows


def table_rows(
    source: PathLike, kind: Kind, labelled: bool = True, base: Path | None = None
) -> list[Row]:
    """Return a table's rows in their order. Paths are relative to ``base``, or else to the table.

    If ``labelled`` is set, rows that are not labelled are left out. Repeats of a file are left out
    too, unless an item may have several labels. Without ``labelled``, every row is returned, and
    its label is empty.
    """
    table = as_table(source)
    records = table.records
    columns = choose_columns(records, table.options, kind, labelled)
    warn_of_doubtful_choice(records, table.options, columns, kind, labelled)
    _refuse_uncalculated_formulas(records, columns)
    if not records.rows:
        raise ValueError(f"{table} has no rows under its header; add one row per {kind.name}")
    refuse_swallowed_rows(records, columns)

    rows = {number: _make_row(records, number, columns) for number in records.rows}
    if labelled:
        _refuse_swapped_columns(table, columns, kind, rows)
        kept = _add_labels(table, columns, rows)
    else:
        if records.grid and len(records.header) == 1 and not kind.are_files:
            rows = with_blank_lines(rows, records.grid.blank_rows, records.locate)
        kept = list(rows.values())

    if labelled or kind.are_files:
        refuse_empty_items(kept, kind)
    if kind.are_files:
        folder = base or records.path.parent
        index_stems = cache(partial(_index_stems, folder, kind))
        kept = [row._replace(item=_locate_file(row, folder, kind, index_stems)) for row in kept]
    if not labelled:
        return kept
    if table.options.multi_label:
        warn_of_doubtful_label_sets(table, [row.labels for row in kept])
        return kept
    if kind.are_files:
        kept = _drop_repeated_files(kept)
    warn_of_doubtful_labels(table, [row.label for row in kept])
    return kept


def refuse_empty_items(rows: list[Row], kind: Kind) -> None:
    """Refuse the first row that has no text or path."""
    for row in rows:
        if not row.item:
            raise ValueError(f"{row.place} has no {kind.column}; fill it in, or delete the row")


def with_blank_lines(
    rows: dict[int, Row], blank: Iterable[int], locate: Callable[[int], str]
) -> dict[int, Row]:
    """Add an empty row for each blank line before the last text, so that answers line up."""
    last = max(rows, default=0)
    empty_rows = {number: Row("", "", locate(number)) for number in blank if number < last}
    return dict(sorted((rows | empty_rows).items()))


def _get_cell(records: Records, number: int, column: str) -> str:
    cell = records.rows[number].get(column, "")
    # Only the CSV files that predict writes have apostrophes that guard against formulas.
    is_csv = records.grid is not None and records.grid.separator is not None
    return from_cell(cell) if is_csv and "'" in cell else cell


def _make_row(records: Records, number: int, columns: Columns) -> Row:
    parts = {column: _get_cell(records, number, column) for column in columns.item}
    cells = records.rows[number]
    others = {column: cell for column, cell in cells.items() if column not in columns.item}
    return Row(
        " ".join(filter(None, parts.values())), "", records.locate(number), others, (), parts
    )


# Labels


def _add_labels(table: Table, columns: Columns, rows: dict[int, Row]) -> list[Row]:
    """Return the rows that have a label, with that label, and count the others in a note."""
    multi_label = table.options.multi_label
    records = _clean_labels(table.records, columns.label, multi_label)
    records = _discard_disagreements(records, columns.label, rows)
    table = replace(table, records=records)
    separator = choose_separator(table, columns)
    labelled = []
    left_out: dict[str, list[Row]] = {}
    for number, row in rows.items():
        reason = _find_reason_to_discard(records, columns, number, row)
        if reason is not None:
            left_out.setdefault(reason, []).append(row)
        elif multi_label and _is_filled_in(columns, records.rows[number]):
            labels = _read_labels(table, columns, number, separator)
            labelled.append(row._replace(labels=tuple(labels)))
        elif not multi_label and (label := _read_label(table, columns, number)):
            labelled.append(row._replace(label=label))
        elif multi_label and any(map(row.cells.get, columns.one_hot)):
            left_out.setdefault("has an empty cell where a 0 or a 1 belongs", []).append(row)
        else:
            left_out.setdefault("has no label", []).append(row)

    if not labelled:
        reason, (first, *_) = next(iter(left_out.items()))
        raise ValueError(
            f"{first.place} {reason}, and no other row has a label to learn from; label some rows, "
            "or name another column with --label-column (label_column in fewshot.read_table)"
        )
    if table.label_separator is None and not multi_label:
        _refuse_joined_labels(labelled)
    elif table.label_separator is None and separator and columns.label:
        warn_if_names_are_split(table, records.values[columns.label], separator)
    for reason, skipped in left_out.items():
        warn(f"{skipped[0].place} {reason}; such rows are left out ({len(skipped)} of {len(rows)})")
    return labelled


def _clean_labels(records: Records, column: str | None, multi_label: bool) -> Records:
    """Discard the rows whose label is a placeholder, and spell out lists of 0 and 1."""
    if column is None:
        return records
    if multi_label:
        _refuse_untouched_rows(records, column)
    placeholders = find_placeholders(records.values[column])
    lists = respell_lists(set(records.values[column]) - placeholders, multi_label)
    rows = dict(records.rows)
    discarded = dict(records.discarded)
    for number, cells in records.rows.items():
        cell = cells.get(column, "")
        if cell in placeholders:
            discarded[number] = f"has the label {cell!r}, which counts as no label"
        elif multi_label and cells.get("answer") == "reject" and cell.startswith("not "):
            rows[number] = cells | {column: "[]"}  # The one label of Prodigy's question is absent.
        elif multi_label and not cell and cells.get("annotation_id"):
            rows[number] = cells | {column: "[]"}  # Label Studio's annotator chose nothing.
        elif cell in lists:
            rows[number] = cells | {column: str(lists[cell])}
        elif multi_label and has_repeated_flags(cell):
            raise ValueError(
                f"{records.locate(number)} has {cell[:60]!r} as its labels, but not every row has "
                "a list of 0 and 1 of that length; make the lists equally long, or name the labels"
            )
    return replace(records, rows=rows, discarded=discarded)


def _discard_disagreements(records: Records, column: str | None, rows: dict[int, Row]) -> Records:
    """Label Studio's flat exports have a row for each annotation, with the id of its task."""
    if column is None or not records.is_flat_label_studio:
        return records
    tasks = {
        number: (row.cells.get("id"), row.item)
        for number, row in rows.items()
        if number not in records.discarded
    }
    opinions: dict[object, set[frozenset[str]]] = {}
    for number, task in tasks.items():
        labels = split_labels(records.rows[number].get(column, "")) or []
        opinions.setdefault(task, set()).add(frozenset(labels))
    disputed = [number for number, task in tasks.items() if len(opinions[task]) > 1]
    return replace(records, discarded=records.discarded | dict.fromkeys(disputed, DISPUTED))


def _refuse_untouched_rows(records: Records, column: str) -> None:
    """In its JSON exports, doccano writes an empty list for each row that nobody has looked at."""
    is_plain_json = records.grid is None and records.label_column is None
    is_doccano = is_plain_json and "id" in records.header and column in ("label", "cats")
    empty = [number for number, cells in records.rows.items() if cells.get(column) == "[]"]
    if is_doccano and empty:
        raise ValueError(
            f"{records.locate(empty[0])} has no labels ({len(empty)} such rows), which in "
            "doccano's exports may mean that nobody has labelled it; delete the rows that nobody "
            f"labelled. If no label applies to the others, rename the key {column!r} to 'labels'"
        )


def _find_reason_to_discard(
    records: Records, columns: Columns, number: int, row: Row
) -> str | None:
    if columns.label is not None:
        label = row.cells.get(columns.label, "")
        # The user can choose to learn Prodigy's answers themselves as the classes.
        if columns.label == "answer" and label == "reject":
            return None
        is_last = number == next(reversed(records.rows))
        if is_last and row.item.lower() in _TOTALS and is_number(label):
            return "holds the sum of the rows above it"
    if name := next(filter(UNLABELLED.fullmatch, _list_marked(columns, row.cells)), None):
        return f"has a 1 under {name!r}, which counts as no label"
    return records.discarded.get(number)


def _list_marked(columns: Columns, cells: Mapping[str, str]) -> list[str]:
    """Return the columns of 0 and 1 in which a row has a 1."""
    return [name for name in columns.one_hot if cells.get(name) in ("1", "1.0")]


def _is_filled_in(columns: Columns, cells: dict[str, str]) -> bool:
    """Return whether a row has been labelled, although the answer may be that no label applies."""
    if columns.label is None:
        return all(map(cells.get, columns.one_hot))
    return bool(cells.get(columns.label))


def _read_labels(table: Table, columns: Columns, number: int, separator: str | None) -> list[str]:
    """Return all the labels of a row."""
    records = table.records
    if columns.label is None:
        marked = _list_marked(columns, records.rows[number])
        return [normalize(from_cell(records.header[name])) for name in marked]
    cell = _get_cell(records, number, columns.label)
    if table.options.multi_label and is_list(cell):
        separator = None  # The names in a list are whole, whatever marks they hold.
    if table.options.multi_label and separator and is_split_inside_brackets(cell, separator):
        raise ValueError(
            f"{records.locate(number)} has {separator!r} inside the brackets of {cell[:80]!r}; "
            'write a list with quotes, as in ["a", "b"], or if the brackets belong to a name, '
            f"pass another mark as {SEPARATOR_OPTION}"
        )
    labels = split_labels(cell, separator)
    if labels is None:
        wanted = "a list of labels" if table.options.multi_label else "one label"
        raise ValueError(
            f"{records.locate(number)} has {cell[:80]} as its label, which is not the name of a "
            f"class; give each item {wanted}, or name another column with --label-column "
            "(label_column in fewshot.read_table)"
        )
    if not is_list(cell) and (placeholders := find_placeholders(labels)) and len(labels) > 1:
        raise ValueError(
            f"{records.locate(number)} has {min(placeholders)!r} beside other labels; delete it, "
            'or if it is a label, write the cell as a list such as ["a", "b"]'
        )
    if any("\n" in label for label in labels):
        raise ValueError(f"{records.locate(number)} has a label that spans lines; check its quotes")
    return labels


def _read_label(table: Table, columns: Columns, number: int) -> str:
    """Return a row's one label, or an empty string if it has none."""
    labels = _read_labels(table, columns, number, table.label_separator)
    if len(labels) < 2:
        return labels[0] if labels else ""
    place = table.records.locate(number)
    if columns.label is None:
        raise ValueError(
            f"{place} has a 1 under {' and '.join(labels)}, which are several labels, but "
            f"{ONE_LABEL_ADVICE}; to learn from a single column, name it with --label-column "
            "(label_column in fewshot.read_table)"
        )
    cell = _get_cell(table.records, number, columns.label)
    raise ValueError(f"{place} has several labels, {cell[:80]!r}, but {ONE_LABEL_ADVICE}")


def _refuse_joined_labels(rows: list[Row]) -> None:
    joined = find_joined_labels([row.label for row in rows])
    if affected := [row for row in rows if row.label in joined]:
        first = affected[0]
        raise ValueError(
            f"{first.place} has several labels, {first.label!r} (rows like this: {len(affected)} "
            f"of {len(rows)}), but {ONE_LABEL_ADVICE}; if {first.label!r} is one class, give it a "
            f"name without {joined[first.label]!r}"
        )


def _refuse_swapped_columns(
    table: Table, columns: Columns, kind: Kind, rows: dict[int, Row]
) -> None:
    """Refuse a table whose labels look like items, while its items look like labels."""
    if columns.label is None or len(columns.item) > 1:
        return
    pairs = dict.fromkeys((row.item, row.cells.get(columns.label, "")) for row in rows.values())
    items = [item for item, label in pairs if item and label]
    labels = [label for item, label in pairs if item and label]
    if kind.are_files:
        if kind_of_files(items) or not kind_of_files(labels):
            return
        problem = f"the labels in {table} are the names of files"
        swapped = replace(table.options, path=columns.label, label=columns.item[0])
    else:
        if not _look_swapped(items, labels, label_was_named=table.options.label is not None):
            return
        problem = f"nearly every row of {table} has its own label, such as {labels[0][:60]!r}"
        swapped = replace(table.options, text=(columns.label,), label=columns.item[0])
    raise ValueError(
        f"{problem}, so the columns {columns.item[0]!r} and {columns.label!r} may be swapped; "
        f"correct the table, or pass {swapped.format()}"
    )


def _look_swapped(texts: list[str], labels: list[str], label_was_named: bool) -> bool:
    # A table may have one example per class, so different labels alone are no evidence.
    if len(labels) < 3 or not are_nearly_all_different(labels):
        return False
    if len(set(texts)) <= 0.75 * len(set(labels)):
        return True
    return not label_was_named and holds_sentences(labels) and not holds_sentences(texts)


# Damaged tables


def _refuse_uncalculated_formulas(records: Records, columns: Columns) -> None:
    if records.grid is None:
        return
    names = list(records.header)
    used = {*columns.item, columns.label, *columns.one_hot}
    for number, index in records.grid.uncalculated:
        if names[index] in used:
            raise ValueError(
                f"{records.locate(number)} has a formula under {names[index]!r} whose result is "
                "not stored in the file; open the file in a spreadsheet program and save it, or, "
                "if the cell is a text that starts with '=', format the cell as text"
            )


# The files that a table names


def _index_stems(folder: Path, kind: Kind) -> dict[str, set[str]]:
    """Index the files in a folder and in its subfolders by their names without a suffix."""
    index: dict[str, set[str]] = {}
    for path in [*folder.glob("*"), *folder.glob("*/*")]:
        if kind.is_file(path.name):
            for stem in (path.stem, path.relative_to(folder).with_suffix("").as_posix()):
                index.setdefault(stem, set()).add(str(path))
    return index


def _locate_file(
    row: Row, folder: Path, kind: Kind, index_stems: Callable[[], dict[str, set[str]]]
) -> str:
    if "\n" in row.item:
        raise ValueError(f"{row.place} has a path that spans lines; check its quotes")
    for spelling in _list_spellings(row.item):
        path = folder / spelling.replace("\\", "/")
        if os.path.isfile(path):
            return str(path)
    matches = [] if kind.is_file(row.item) else sorted(index_stems().get(row.item, ()))
    if len(matches) == 1:
        return matches[0]
    advice = "correct the path, or move the table so that its paths lead to the files"
    if matches:
        advice = f"write the whole path, because it could be {matches[0]} or {matches[1]}"
    elif upload := _LABEL_STUDIO_UPLOAD.fullmatch(row.item):
        advice = f"put the uploaded file {unquote(upload['name'])!r} beside the table"
    elif not kind_of_files([row.item]):
        advice = (
            f"if the {kind.name}s are in another column, name it with --path-column, or name a "
            "column of texts with --text-column (path_column or text_column in fewshot.read_table)"
        )
    raise FileNotFoundError(
        f"{row.place}: there is no file {row.item[:MAX_SHOWN]!r} relative to {folder}; {advice}"
    )


def _list_spellings(written: str) -> Iterator[str]:
    """Yield the paths that a cell may stand for, with the literal one first."""
    paths = [written]
    if local := _LABEL_STUDIO_LOCAL.fullmatch(written):
        paths.append(unquote(local["path"]))
    elif upload := _LABEL_STUDIO_UPLOAD.fullmatch(written):
        paths += [unquote(upload["stored"]), unquote(upload["name"])]
    for path in paths:
        yield path
        yield normalize(path)
        yield normalize(path, "NFD")


def _drop_repeated_files(rows: list[Row]) -> list[Row]:
    first_rows: dict[str, Row] = {}
    for row in rows:
        first = first_rows.setdefault(row.item, row)
        if first.label != row.label:
            first_line = first.place.rpartition(", ")[2]
            raise ValueError(
                f"{row.place} labels {row.item} {row.label!r}, but {first_line} says "
                f"{first.label!r}; keep only one of the two rows"
            )
    return list(first_rows.values())
