"""The cells of a CSV file or a workbook, as people save them, and how to write a cell safely."""

import csv
import io
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice, takewhile
from pathlib import Path
from typing import NamedTuple

from fewshot._sources._workbook import Sheet, read_sheets
from fewshot._validation import PathLike, warn

ScoreHeader = Callable[[list[str]], int]
"""Rates how much a row looks like the header. Zero means that it has no known column name."""
NAMED_SCORE = 4  # This is for each column that the user has named.
ITEM_SCORE = 2  # This is for a known name of a column of texts or paths.

QUOTE_ADVICE = 'check its quotes, and write a quote inside a quoted value as ""'
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")

_OTHER_WORKBOOK_SUFFIXES = (".xls", ".ods", ".numbers")
_TABLE_SUFFIXES = (".csv", ".tsv", *JSON_SUFFIXES, *WORKBOOK_SUFFIXES, *_OTHER_WORKBOOK_SUFFIXES)
_SEPARATORS = ",;\t|"
_MAX_ROWS_TO_HEADER = 1000
# Files that users pass by mistake, or in the hope that they are read.
_OTHER_FILES = {
    (".pt", ".pth", ".onnx", ".safetensors"): "a model, not data; check the order of the arguments",
    (".wav", ".flac", ".ogg", ".mp3"): "a sound, which this model cannot read",
    (".m4a", ".aac", ".wma"): "a sound in a format that is not read; export it as WAV or FLAC",
    (".eml", ".msg", ".pdf", ".docx"): "a document; save its plain text as a .txt file",
}


@dataclass(frozen=True)
class Grid:
    """The cells of a table.

    Attributes:
        header: The names of the columns. Without a header, these are "1", "2" and so on.
        rows: The cells of each row, by the number of its line or row. Each is as long as the
            header.
        blank_rows: The numbers of the empty rows, which are not in ``rows``.
        separator: What separates the cells in the file, or ``None`` for a workbook.
        sheet: The name of the sheet, if the workbook has several.
        uncalculated: The row number and column index of each formula that has no stored result.
        is_spaced: Whether a space follows the separators, as in "id, text".
    """

    header: list[str]
    rows: dict[int, list[str]]
    blank_rows: list[int]
    separator: str | None = None
    sheet: str | None = None
    uncalculated: list[tuple[int, int]] = field(default_factory=list)
    is_spaced: bool = False


class _FileRow(NamedTuple):
    """A row as the file has it. A quoted cell can make it span several lines."""

    first_line: int
    last_line: int
    cells: list[str]


def is_table_file(path: PathLike) -> bool:
    """Return whether a file's name is that of a table."""
    return Path(path).suffix.lower() in _TABLE_SUFFIXES


def refuse_other_file(path: PathLike) -> None:
    """Refuse a file whose name shows that it is neither a table, a picture nor a plain text."""
    for suffixes, description in _OTHER_FILES.items():
        if Path(path).suffix.lower() in suffixes:
            raise ValueError(f"{path} is {description}")


def read_text(path: PathLike) -> str:
    """Read a UTF-8 file, or stdin for ``-``. Every kind of line break becomes a line feed."""
    refuse_other_file(path)
    content = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
    encoding = "'CSV UTF-8'" if is_table_file(path) else "UTF-8"
    refusal = ValueError(f"{path} is not UTF-8 text; save it as {encoding}")
    if b"\0" in content[:2]:  # UTF-16 without a byte order mark can also be valid UTF-8.
        raise refusal
    try:
        return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()
    except UnicodeDecodeError:
        raise refusal from None


def read_cells(
    path: Path, score_header: ScoreHeader, *, has_header: bool = True, worksheet: str | None = None
) -> Grid:
    """Read a workbook, or a file whose cells are separated by commas, semicolons, tabs or bars.

    The header is the first row with the best score, and the rows above it are left out.
    """
    suffix = path.suffix.lower()
    if suffix in WORKBOOK_SUFFIXES:
        return _read_workbook(path, score_header, has_header, worksheet)
    if suffix in _OTHER_WORKBOOK_SUFFIXES:
        raise ValueError(
            f"{path} is a spreadsheet's own file, in a format that is not read; save it as .xlsx, "
            "or save its sheet as 'CSV UTF-8'"
        )
    return split_cells(path, read_text(path), score_header, has_header=has_header)


def explain_empty(path: Path) -> str:
    """Return the message for a table file that has no cells."""
    return f"{path} is empty; add a header, and one row per item"


def is_number(cell: str) -> bool:
    """Return whether a cell holds a plain number, such as ``-7`` or ``0.5``."""
    return re.fullmatch(r"[+-]?[0-9]+(\.[0-9]+)?", cell) is not None


def is_sentence(cell: str) -> bool:
    """Return whether a cell has more words than a column's name usually has."""
    # Chinese and Japanese have no spaces, so each of their characters counts as half a word.
    n_characters = len(re.findall(r"[\u3040-\u30ff\u4e00-\u9fff]", cell))
    return len(cell.split()) + n_characters // 2 >= 3


# Finding the header


def _find_header(unit: str, rows: list[_FileRow], score_header: ScoreHeader) -> _FileRow:
    """Return the header among the first rows. A row of data may have the best score by chance.

    ``unit`` is what a note puts before the number of a row, as in "a.csv, line".
    """
    best = _find_best_row(rows, score_header)
    first = _skip_title(rows)
    if not score_header(best.cells):
        return first
    if len(first.cells) == len(best.cells) and _has_repeated_name(best, rows, score_header):
        return first

    def has_same_shape(row: _FileRow) -> bool:
        n_needed = min(2, _count_filled(best))
        return len(row.cells) == len(best.cells) and _count_filled(row) >= n_needed

    above = [row for row in rows if row.first_line < best.first_line]
    adjacent = list(takewhile(has_same_shape, reversed(above)))
    if adjacent:
        topmost = adjacent[-1]
        looks_like_data = any(is_sentence(cell) and not score_header([cell]) for cell in best.cells)
        if score_header(topmost.cells) or (looks_like_data and len(adjacent) > 2):
            return topmost

    similar = list(filter(has_same_shape, above))
    # A title has one line, or a gap below it. A header seldom holds a number.
    follows_data = bool(adjacent) and len(similar) > 1
    holds_data = bool(similar) and any(map(is_number, best.cells))
    if (follows_data or holds_data) and not _is_clearly_header(best, rows, score_header):
        name = next(cell for cell in best.cells if score_header([cell]))
        raise ValueError(
            f"{unit} {best.first_line} holds {name!r}, so it could be the header, but the rows "
            "above it look like data; name the column to read as the real header spells it, with "
            "--text-column or --path-column (text_column or path_column in fewshot.read_table), "
            "or pass --no-header if there is none"
        )
    if adjacent:
        warn(
            f"{unit} {best.first_line} is taken for the header, so the rows above it are left "
            "out; if those rows are data, put a header on top, or pass --no-header"
        )
    return best


def _is_clearly_header(row: _FileRow, rows: list[_FileRow], score_header: ScoreHeader) -> bool:
    """Return whether a row has a named column, two known names, or a word above numbers."""
    known = {cell for cell in row.cells if score_header([cell])}
    if score_header(row.cells) >= NAMED_SCORE or len(known) > 1:
        return True
    below = [other.cells for other in rows if other.first_line > row.first_line]
    for index, name in enumerate(row.cells):
        column = [cells[index] for cells in below if index < len(cells) and cells[index]]
        if name and not is_number(name) and column and all(map(is_number, column)):
            return True
    return False


def _find_best_row(rows: list[_FileRow], score_header: ScoreHeader) -> _FileRow:
    """Return the first row with the best score, unless it lies in a table of one column."""
    filled = [row for row in rows if any(row.cells)]
    best = max(filled, key=lambda row: score_header(row.cells))
    first_known = next((row for row in filled if score_header(row.cells)), best)
    below = [row for row in filled if row.first_line > first_known.first_line and row is not best]
    widths = [len(row.cells) for row in below]
    has_one_column = len(first_known.cells) == 1 and widths.count(1) >= len(widths) / 2
    return first_known if has_one_column and len(best.cells) > 1 else best


def _refuse_late_header(path: Path, rows: Iterable[list[str]], score_header: ScoreHeader) -> None:
    """Look for a header among the rows that come after those which are searched for one."""
    if any(sum(score_header([cell]) > 0 for cell in cells) > 1 for cells in rows):
        raise ValueError(
            f"the header of {path} must be within its first {_MAX_ROWS_TO_HEADER:,} rows; delete "
            "the rows above it"
        )


def _has_repeated_name(best: _FileRow, rows: list[_FileRow], score_header: ScoreHeader) -> bool:
    """Return whether each known name in a row comes again in its column, as a label would."""
    others = [row.cells for row in rows if row.cells != best.cells]
    for index, name in enumerate(best.cells):
        column = [cells[index] for cells in others if index < len(cells)]
        is_class = name in column and len(set(column)) <= 0.8 * len(column)
        if score_header([name]) and not is_class:
            return False
    return True


def _skip_title(rows: list[_FileRow]) -> _FileRow:
    """Return the first row, or the first with several cells if the rows mostly have several."""
    filled = [row for row in rows if any(row.cells)]
    with_several = [row for row in filled if _count_filled(row) > 1]
    if len(with_several) > len(filled) / 2:
        return with_several[0]
    return filled[0]


def _count_filled(row: _FileRow) -> int:
    return len(row.cells) - row.cells.count("")


def number_columns(width: int) -> list[str]:
    """Return the names that the columns have in a table without a header."""
    return [str(number) for number in range(1, width + 1)]


def _collect_rows(
    header: list[str], file_rows: Iterable[_FileRow], has_header: bool
) -> tuple[dict[int, list[str]], list[int]]:
    """Return the rows that hold data, as long as the header, and the numbers of the empty rows."""
    width = len(header)
    rows = {}
    blank_rows = []
    for number, _, cells in file_rows:
        repeats_header = has_header and width > 1 and cells == header  # Joined files have these.
        if not any(cells):
            blank_rows.append(number)
        elif not repeats_header:
            rows[number] = (cells + [""] * width)[:width]
    return rows, blank_rows


# Files with a separator, such as CSV


def split_cells(path: Path, text: str, score_header: ScoreHeader, *, has_header: bool) -> Grid:
    """Split the text of a file into cells, at the separator that the file uses."""
    lines = io.StringIO(text).readlines()
    with _allow_cells_up_to(len(text)):
        samples = {
            separator: list(islice(_parse_rows(lines, separator), _MAX_ROWS_TO_HEADER))
            for separator in _SEPARATORS
        }
        if not all(any(map(_count_filled, sample)) for sample in samples.values()):
            raise ValueError(explain_empty(path))
        if has_header:
            separator = _choose_separator_by_header(path, samples, score_header)
            header_row = _find_header(f"{path}, line", samples[separator], score_header)
            header = header_row.cells
            if not score_header(header):
                split = re.compile(f"[{_SEPARATORS}]").split
                _refuse_late_header(path, map(split, lines[_MAX_ROWS_TO_HEADER:]), score_header)
            header_line = lines[header_row.first_line - 1]
            names_hold_separator = any(separator in name for name in header)
            is_spaced = f"{separator} " in header_line and not names_hold_separator
            first_line = header_row.last_line + 1
            width_source = f"the header on line {header_row.first_line}"
        else:
            separator = _choose_separator_by_width(path, samples)
            header = number_columns(_find_usual_width(samples[separator])[0])
            is_spaced = all(f"{separator} " in line for line in lines if line.strip())
            first_line = 2 if lines[0].startswith("sep=") else 1  # Excel's hint is not a row.
            width_source = "most other rows"

        file_rows = list(_parse_rows(lines, separator, first_line))
        for row in file_rows:
            _check_quotes(path, lines, separator, row)
            if any(row.cells[len(header) :]):
                raise ValueError(
                    f"{path}, line {row.first_line} has more cells than {width_source}; put "
                    f"quotes around values that hold the separator, {separator!r}"
                )
    rows, blank_rows = _collect_rows(header, file_rows, has_header)
    return Grid(header, rows, blank_rows, separator, is_spaced=is_spaced)


def _choose_separator_by_header(
    path: Path, samples: dict[str, list[_FileRow]], score_header: ScoreHeader
) -> str:
    """Return the separator that gives the best header, or else the one that gives even rows."""
    best_rows = {
        separator: _find_best_row(sample, score_header) for separator, sample in samples.items()
    }

    def rank(separator: str) -> tuple[int, int, int]:
        row = best_rows[separator]
        return score_header(row.cells), -row.first_line, len(row.cells)

    by_header = max(_SEPARATORS, key=rank)
    by_width = _choose_separator_by_width(path, samples)
    best = best_rows[by_header]
    if not score_header(best.cells):
        return by_width
    # Split at commas, a text such as "Question, anyone?" in a TSV file would look like a header.
    usual_width, _ = _find_usual_width(samples[by_width])
    rows_so_far = [row for row in samples[by_width] if row.first_line <= best.first_line]
    is_among_data = len(rows_so_far) > 1 and len(rows_so_far[-1].cells) == usual_width > 1
    return by_width if is_among_data else by_header


def _choose_separator_by_width(path: Path, samples: dict[str, list[_FileRow]]) -> str:
    """Return the separator that splits the most rows into the same number of cells."""
    shares = {}
    for separator in "\t;|,":  # The comma loses a tie, because ordinary texts hold commas too.
        width, share = _find_usual_width(samples[separator])
        if width > 1 and share >= 0.5:
            shares[separator] = share
    if shares:
        return max(shares, key=lambda separator: shares[separator])
    return "\t" if path.suffix.lower() == ".tsv" else ","


def _find_usual_width(rows: list[_FileRow]) -> tuple[int, float]:
    """Return the most common number of cells in a row, and the share of rows that have it."""
    widths = Counter(len(row.cells) for row in rows if any(row.cells))
    width, count = widths.most_common(1)[0]
    return width, count / widths.total()


@contextmanager
def _allow_cells_up_to(length: int) -> Iterator[None]:
    """Raise the csv module's limit on the length of a cell, which holds for the whole process."""
    previous = csv.field_size_limit()
    csv.field_size_limit(max(previous, min(length, 2**31 - 1)))
    try:
        yield
    finally:
        csv.field_size_limit(previous)


def _parse_rows(lines: list[str], separator: str, first_line: int = 1) -> Iterator[_FileRow]:
    n_skipped = first_line - 1
    reader = csv.reader(islice(lines, n_skipped, None), delimiter=separator, skipinitialspace=True)
    for cells in reader:
        last_line = n_skipped + reader.line_num
        yield _FileRow(first_line, last_line, [cell.strip() for cell in cells])
        first_line = last_line + 1


def _check_quotes(path: Path, lines: list[str], separator: str, row: _FileRow) -> None:
    """Refuse a row that spans several lines only because one of its quotes is out of place."""
    if row.last_line == row.first_line:
        return
    own_lines = lines[row.first_line - 1 : row.last_line]
    try:
        next(csv.reader(own_lines, delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        raise ValueError(
            f"{path}, line {row.first_line} opens a quote that takes in the rows down to line "
            f"{row.last_line}; {QUOTE_ADVICE}"
        ) from None


# Workbooks


def _read_workbook(
    path: Path, score_header: ScoreHeader, has_header: bool, worksheet: str | None
) -> Grid:
    sheets = read_sheets(path)
    if not sheets:
        raise ValueError(explain_empty(path))
    sheet = _choose_sheet(path, sheets, score_header, worksheet)
    file_rows = [_FileRow(number, number, cells) for number, cells in enumerate(sheet.rows, 1)]
    header = number_columns(len(sheet.rows[0]))
    n_above = 0
    if has_header:
        filled_at = next(index for index, cells in enumerate(sheet.rows) if any(cells))
        sample = file_rows[filled_at : filled_at + _MAX_ROWS_TO_HEADER]
        n_above, _, header = _find_header(f"{path}, row", sample, score_header)
        if not score_header(header):
            _refuse_late_header(path, sheet.rows[filled_at + _MAX_ROWS_TO_HEADER :], score_header)
    rows, blank_rows = _collect_rows(header, file_rows[n_above:], has_header)
    return Grid(
        header,
        rows,
        blank_rows,
        sheet=sheet.name if len(sheets) > 1 else None,
        uncalculated=[(number, index) for number, index in sheet.uncalculated if number > n_above],
    )


def _choose_sheet(
    path: Path, sheets: list[Sheet], score_header: ScoreHeader, name: str | None
) -> Sheet:
    """Return the sheet with this name, or else the only one that could be meant."""
    if name is not None:
        candidates = [sheet for sheet in sheets if sheet.name.casefold() == name.casefold()]
        problem = f"has no visible, filled sheet called {name!r}, but only"
    else:
        scores = [max(map(score_header, sheet.rows[:_MAX_ROWS_TO_HEADER])) for sheet in sheets]
        # A sheet without the named columns, or without items, is no rival to one that has them.
        needed = next(each for each in (NAMED_SCORE, ITEM_SCORE, 0) if max(scores) >= each)
        candidates = [sheet for sheet, score in zip(sheets, scores, strict=True) if score >= needed]
        problem = "could have its data in"
    if len(candidates) == 1:
        return candidates[0]
    names = " and ".join(repr(sheet.name) for sheet in candidates or sheets)
    raise ValueError(
        f"{path} {problem} {names}; name the sheet with --worksheet (worksheet in "
        "fewshot.read_table)"
    )


# Cells that a spreadsheet would run as a formula

# A formula can begin at the start of a cell. It can also begin after a semicolon, because some
# spreadsheets split lines there. Apostrophes that the text already has are matched too, so that
# adding one more can always be undone. A plain number, such as -7, is not a formula.
_FORMULA_AT_START = r"(?='*[=+\-@\t\r])(?![+-]?\d+(?:\.\d+)?\Z)"
_FORMULA_INSIDE = r"(?='*(?:=|[+\-@][\w(]))"
_SIGNED_NUMBER = r"(?=[+-]\d+(?:\.\d+)?\Z)"
_NEEDS_APOSTROPHE = re.compile(rf"\A{_FORMULA_AT_START}|(?<=;){_FORMULA_INSIDE}")
_ADDED_APOSTROPHE = re.compile(
    rf"\A'{_FORMULA_AT_START}|(?<=;)'{_FORMULA_INSIDE}|\A'{_SIGNED_NUMBER}"
)


def to_cell(text: str) -> str:
    """Put an apostrophe before anything that a spreadsheet would run as a formula.

    >>> print(to_cell("=1+1"), to_cell("-7"))
    '=1+1 -7
    """
    return _NEEDS_APOSTROPHE.sub("'", text)


def from_cell(cell: str) -> str:
    """Undo :func:`to_cell`."""
    return _ADDED_APOSTROPHE.sub("", cell)


def format_csv_row(cells: Iterable[str]) -> str:
    r"""Return one row of CSV without its line break, and with every cell that needs it quoted.

    >>> format_csv_row(["a\r=1+1", "b"])
    '"a\r=1+1",b'
    """
    row = io.StringIO()
    # Some versions of the csv module quote only the line breaks that are in this terminator.
    csv.writer(row, lineterminator="\r\n").writerow(cells)
    return row.getvalue().removesuffix("\r\n")
