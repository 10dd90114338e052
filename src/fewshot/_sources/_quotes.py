"""Noticing stray quotes. Two of them make valid CSV, with the rows between them in one cell."""

from collections.abc import Callable
from functools import partial

from fewshot._sources._cells import QUOTE_ADVICE, Grid, is_number
from fewshot._sources._columns import Columns, kind_of_files
from fewshot._sources._records import Records

_Lines = list[list[str]]  # The lines of one row, each split into cells as if it had no quotes.


def refuse_swallowed_rows(records: Records, columns: Columns) -> None:
    """Refuse a cell whose lines look like rows."""
    names = list(records.header)
    grid = records.grid
    if grid is None or grid.separator is None or len(names) == 1:
        return
    long_rows = _split_long_rows(grid, grid.separator)
    labels = set() if columns.label is None else set(records.values[columns.label])
    numeric = _find_numeric_columns(grid) if long_rows else []

    def is_row(cells: list[str]) -> bool:
        by_name = dict(zip(names, cells, strict=False))
        if kind_of_files([by_name.get(columns.item[0], "")]):
            return True
        if columns.label is None or len(cells) != len(names):
            return False
        return by_name[columns.label].strip() in labels

    runs = [] if numeric else _find_runs_of_unlabelled_rows(grid, long_rows)
    for number, lines in long_rows.items():
        problem = f"{records.locate(number)} opens a quote that takes in the next {len(lines) - 1}"
        if _holds_for_most(is_row, lines):
            raise ValueError(f"{problem} rows; {QUOTE_ADVICE}")
        if number in runs or _holds_for_most(partial(_may_be_row, grid, numeric), lines):
            raise ValueError(
                f"{problem} lines, which look like rows; {QUOTE_ADVICE}. If they are one value, "
                "save the table as .xlsx or as JSON Lines"
            )


def _split_long_rows(grid: Grid, separator: str) -> dict[int, _Lines]:
    long_rows = {}
    for number, cells in grid.rows.items():
        lines = separator.join(cells).split("\n")
        if len(lines) > 1:
            long_rows[number] = [line.split(separator) for line in lines if line.strip()]
    return long_rows


def _find_numeric_columns(grid: Grid) -> list[int]:
    columns = zip(*grid.rows.values(), strict=True)
    return [index for index, cells in enumerate(columns) if all(map(is_number, cells))]


def _may_be_row(grid: Grid, numeric: list[int], cells: list[str]) -> bool:
    """Judge a line by the columns that hold only numbers, or else by its form."""
    if numeric and len(cells) == len(grid.header):
        return all(is_number(cells[index].strip()) for index in numeric)
    return _has_form_of_row(grid, cells) and not _may_be_greeting(grid, cells)


def _has_form_of_row(grid: Grid, cells: list[str]) -> bool:
    # In prose, a space follows each comma.
    may_be_prose = not grid.is_spaced and any(cell.startswith(" ") for cell in cells)
    return len(cells) == len(grid.header) and not may_be_prose


def _may_be_greeting(grid: Grid, cells: list[str]) -> bool:
    """Return whether a line only ends with a comma, as both "Dear Ann," and a row may."""
    return grid.separator == "," and len(cells) == 2 and not cells[1].strip()


def _find_runs_of_unlabelled_rows(grid: Grid, long_rows: dict[int, _Lines]) -> list[int]:
    """Find cells of three or more lines that would all be rows, if their last cells were empty."""
    has_gaps = not all(map(all, grid.rows.values()))
    runs = [
        number
        for number, lines in long_rows.items()
        if len(lines) > 2
        and all(_has_form_of_row(grid, cells) for cells in lines)
        and (has_gaps or not _may_be_greeting(grid, lines[0]))
    ]
    # A program that has put quotes around other cells with commas writes no stray quotes.
    others = grid.rows.keys() - runs
    if runs and any("," in cell for number in others for cell in grid.rows[number]):
        return []
    return runs


def _holds_for_most(test: Callable[[list[str]], bool], lines: _Lines) -> bool:
    return len(lines) > 1 and len(list(filter(test, lines))) > len(lines) / 2
