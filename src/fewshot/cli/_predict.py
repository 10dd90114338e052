"""``fewshot predict``. With an ONNX file and no ``--sheet``, it imports no torch."""

import json
import os
import sys
import textwrap
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from fewshot._files import Row, format_csv_row, is_table_file, rows_in, to_cell
from fewshot._kinds import Kind, UnreadableFile, combine_unreadable
from fewshot._models import Picture, Prediction, Predictor, is_onnx, open_exported, open_model
from fewshot._validation import PathLike
from fewshot.cli._columns import names_columns, note_columns, read_if_table
from fewshot.cli._heatmaps import plan_heatmaps, save_heatmap, warn_if_among_inputs
from fewshot.cli._parser import parse_device
from fewshot.cli._terminal import printable


class _Result(NamedTuple):
    """An input with its prediction. A row of a table whose text is empty has no prediction."""

    row: Row
    prediction: Prediction | None


def predict(arguments: Namespace) -> None:
    """Print an answer for each input, as soon as it is known."""
    if arguments.json and arguments.csv:
        raise ValueError("--json and --csv are two forms of the output; pass only one of them")
    model = _open_predictor(arguments)
    kind = model.require_input_kind()
    rows = rows_in(_open_sources(arguments, model), kind)
    items = [row.item for row in rows if row.item]
    if arguments.sheet:
        from fewshot.cli import _sheets  # Drawing needs torch, so the import is late.

        files_in_use = [arguments.model, *items, *model.list_example_files()]
        _sheets.check_sheet(arguments.sheet, kind, files_in_use)

    heatmap_files = _plan_heatmaps(arguments, model, items)

    reject = arguments.reject or arguments.keep is not None
    if not reject and not arguments.csv:
        model.warn_if_answers_are_constant()
    # A progress bar would garble the answers if they were printed to a terminal meanwhile.
    progress = arguments.least_sure_first or not sys.stdout.isatty()
    predictions = model.predict(items, reject=reject, progress=progress)

    errors: list[UnreadableFile] = []
    results: Iterable[_Result] = _match_with_rows(predictions, rows, errors)
    results = _save_heatmaps(results, heatmap_files)
    if arguments.least_sure_first:
        results = sorted(results, key=_confidence)
    pictures: list[Picture] = []
    if arguments.sheet:
        results = _collect_pictures(results, pictures)

    if arguments.csv:
        _print_csv(results, kind, model.columns, list_other_columns(rows))
    elif arguments.json:
        _print_json(results, kind)
    else:
        _print_lines(results)
    if arguments.sheet:
        _sheets.save_answers(pictures, arguments.sheet)
    # Bad inputs are reported last, so that all the other inputs still get their answers.
    _report_bad_inputs(errors, rows)


def _open_predictor(arguments: Namespace) -> Predictor:
    if is_onnx(arguments.model):
        if arguments.keep is not None or arguments.device not in ("auto", "cpu"):
            raise ValueError(
                "an ONNX file always runs on the CPU, with the threshold that it was exported "
                "with; to use --keep or --device, pass the model that it was exported from"
            )
        return open_exported(arguments.model)
    model = open_model(arguments.model, parse_device(arguments.device))
    if arguments.keep is not None:
        model.calibrate_to_keep(arguments.keep)
    return model


def _open_sources(arguments: Namespace, model: Predictor) -> list[PathLike]:
    """Return the inputs, with each table opened. Files and folders may stand beside the tables."""
    has_tables = any(is_table_file(path) for path in arguments.images)
    sources: list[PathLike] = []
    for path in arguments.images:
        # With flags for columns, a file such as data.txt is meant as a table too.
        if is_table_file(path) or (names_columns(arguments) and not has_tables):
            table = read_if_table(path, arguments, model, labelled=False)
            note_columns(table, model.require_input_kind(), labelled=False)
            sources.append(table)
        else:
            sources.append(path)
    return sources


def _match_with_rows(
    predictions: Iterator[Prediction | UnreadableFile],
    rows: Sequence[Row],
    errors: list[UnreadableFile],
) -> Iterator[_Result]:
    """Yield the result for each row. The error of an unreadable file goes to ``errors`` instead."""
    for row in rows:
        prediction = next(predictions) if row.item else None
        if isinstance(prediction, UnreadableFile):
            errors.append(prediction)
        else:
            yield _Result(row, prediction)
    # This lets the model's iterator reach its end, where it says how many texts were too long.
    next(predictions, None)


def _confidence(result: _Result) -> tuple[float, ...]:
    """Return the key for sorting. The empty tuple puts a row without a prediction first."""
    return () if result.prediction is None else result.prediction.confidence


def _collect_pictures(results: Iterable[_Result], pictures: list[Picture]) -> Iterator[_Result]:
    """Pass the results on as they come, and append a picture of each to ``pictures``."""
    for result in results:
        if result.prediction is not None:
            prediction = result.prediction
            pictures.append(Picture(result.row.item, prediction.caption, prediction.overlay))
        yield result


def _plan_heatmaps(arguments: Namespace, model: Predictor, items: Sequence[str]) -> dict[str, Path]:
    if arguments.heatmaps is None:
        return {}
    if not model.draws_heatmaps:
        raise ValueError(
            "--heatmaps needs a detector of defects, but this model is a classifier; make a "
            "detector with fewshot fit --anomalies, or leave out --heatmaps"
        )
    files = plan_heatmaps(arguments.heatmaps, items)
    warn_if_among_inputs(arguments.heatmaps, arguments.images)
    return files


def _save_heatmaps(results: Iterable[_Result], files: dict[str, Path]) -> Iterator[_Result]:
    """Pass the results on as they come, and save the heat map of each one that has a file."""
    for row, prediction in results:
        if row.item in files and prediction is not None and prediction.overlay is not None:
            save_heatmap(row.item, prediction.overlay, files[row.item])
        yield _Result(row, prediction)


def _report_bad_inputs(errors: Sequence[UnreadableFile], rows: Sequence[Row]) -> None:
    if errors:
        raise combine_unreadable(errors)
    empty_places = [row.place for row in rows if not row.item]
    if len(empty_places) == 1:
        raise ValueError(
            f"{empty_places[0]} lacks a text, so it got no answer; fill it in or delete the row"
        )
    if empty_places:
        raise ValueError(
            f"{empty_places[0]} lacks a text, and is the first of {len(empty_places)} such rows; "
            "they got no answer, so fill them in or delete them"
        )


# The three forms of the output. Each one prints and flushes a result as soon as it comes.


def _print_lines(results: Iterable[_Result]) -> None:
    for row, prediction in results:
        if prediction is not None:
            cells = [row.item, *prediction.line]
            print("\t".join(printable(cell) for cell in cells), flush=True)


def _print_json(results: Iterable[_Result], kind: Kind) -> None:
    """Print one JSON list. Its brackets and commas are written here, so that it can be streamed."""
    is_empty = True
    for row, prediction in results:
        if prediction is not None:
            record = json.dumps({kind.column: row.item, **prediction.record}, indent=1)
            separator = "[\n" if is_empty else ",\n"
            print(separator + textwrap.indent(record, " "), end="", flush=True)
            is_empty = False
    print("[]" if is_empty else "\n]")


def _print_csv(
    results: Iterable[_Result], kind: Kind, columns: Sequence[str], other_columns: Sequence[str]
) -> None:
    """Print the inputs, the model's ``columns``, and the other columns of the input tables."""
    header = [kind.column, *columns]
    for name in other_columns:
        # For example, the input's own "label" column becomes "given_label".
        while name in header or name.casefold() in header:
            name = f"given_{name}"
        header.append(name)
    print_csv_row(header)

    for row, prediction in results:
        # Paths are absolute, so that fit finds the files wherever this table is saved.
        item = os.path.abspath(row.item) if kind.are_files else row.item
        answer_cells = [None] * len(columns) if prediction is None else prediction.cells
        other_cells = [row.cells.get(name) for name in other_columns]
        print_csv_row([item, *answer_cells, *other_cells])


def list_other_columns(rows: Iterable[Row]) -> list[str]:
    """Return the distinct names of the rows' other cells, in the order of their first use."""
    return list(dict.fromkeys(name for row in rows for name in row.cells))


def print_csv_row(values: Iterable[object]) -> None:
    """Print one row, in which a spreadsheet will take no text for a formula."""
    cells = [to_cell(_format_value(value)) for value in values]
    if sys.stdout.isatty():
        # Only a terminal needs control codes to be escaped. A file gets the exact text.
        cells = [_escape_each_line(cell) for cell in cells]
    print(format_csv_row(cells), flush=True)


def _format_value(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.4f}"
    return str(value)


def _escape_each_line(cell: str) -> str:
    return "\n".join(printable(line) for line in cell.split("\n"))
