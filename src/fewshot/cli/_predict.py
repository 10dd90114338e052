"""``fewshot predict``. With an ONNX file and no ``--sheet``, it imports no torch."""

from __future__ import annotations

import json
import os
import sys
import textwrap
from argparse import ArgumentParser, Namespace
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import fewshot
from fewshot._display import Picture, Prediction
from fewshot._loading import is_onnx
from fewshot._validation import PathLike, warn
from fewshot.cli._columns import (
    add_columns,
    names_columns,
    note_columns,
    read_if_table,
    require_input_kind,
)
from fewshot.cli._flags import (
    add_device,
    open_model,
    parse_share,
    select_flags,
)
from fewshot.cli._terminal import printable

if TYPE_CHECKING:
    from fewshot._media import Kind, UnreadableFile
    from fewshot._sources import Row
    from fewshot.cli._heatmaps import Overlay
    from fewshot.cli._sorting import Sorter


class _Result(NamedTuple):
    """An input with its prediction. A row of a table whose text is empty has no prediction."""

    row: Row
    prediction: Prediction | None = None
    overlay: Overlay | None = None


def add_arguments(parser: ArgumentParser) -> None:
    """Add the flags of this command."""
    add_device(parser)
    parser.add_argument("model", metavar="MODEL", help="A file from fewshot fit or fewshot export.")
    parser.add_argument(
        "images",
        nargs="+",
        metavar="INPUT",
        help="Files, folders or tables. Texts may also be in a .txt file with one text on "
        "each line, or pass - to read such lines from stdin.",
    )
    parser.add_argument(
        "--reject",
        action="store_true",
        default=None,
        help="Answer 'none of these' for an input that is far from every class, or that is too "
        "unsure for the precision target of fewshot calibrate.",
    )
    parser.add_argument(
        "--sheet",
        metavar="PNG",
        help="Save a picture of the first 100 images with their answers. A detector of defects "
        "shows the worst 100 with their heat maps.",
    )
    parser.add_argument(
        "--heatmaps",
        metavar="DIR",
        help="With a detector of defects, save each picture in this folder, with colours on the "
        "places that look defective.",
    )
    parser.add_argument(
        "--sort-into",
        metavar="DIR",
        help="Copy each file into the subfolder of its answer. A file without an answer goes into "
        "the subfolder unlabelled.",
    )
    parser.add_argument("--json", action="store_true", help="Print the answers as JSON.")
    parser.add_argument(
        "--csv",
        action="store_true",
        help="Print the answers as a table. You can correct its labels and pass it to fewshot fit.",
    )
    parser.add_argument(
        "--least-sure-first",
        action="store_true",
        help="Sort the answers, so that those which most need checking come first.",
    )
    parser.add_argument(
        "--keep",
        type=parse_share,
        metavar="SHARE",
        help="Reject inputs as --reject does, but at another rate of false rejections. Give the "
        "share of the inputs of known classes that should be accepted. With 0.99, about 1 in 100 "
        "of them is wrongly rejected. The model file is not changed.",
    )
    add_columns(parser)


def run(arguments: Namespace) -> None:
    """Print an answer for each input, as soon as it is known."""
    from fewshot.cli._sheets import check_sheet, save_answers
    from fewshot.cli._sorting import Sorter

    if arguments.json and arguments.csv:
        raise ValueError("--json and --csv are two forms of the output; pass only one of them")
    model, options = _open_model(arguments)
    kind = require_input_kind(model.preprocess)
    sources = _open_sources(arguments, model)
    rows = fewshot._sources.rows_in(sources, kind)
    items = [row.item for row in rows if row.item]
    if arguments.sheet:
        examples = [] if is_onnx(arguments.model) else model.examples.names
        check_sheet(arguments.sheet, kind, [arguments.model, *items, *examples], arguments.images)
    heatmap_files = _plan_heatmaps(arguments, model, items)
    sorter = None
    if arguments.sort_into is not None:
        sorter = Sorter(arguments.sort_into, arguments.images, rows, kind)
    _warn_of_weak_classifier(model.rule, arguments)
    errors: list[UnreadableFile] = []
    results: Iterable[_Result] = _match_with_rows(
        model, model.answers(items, **options), rows, errors
    )
    results = _save_heatmaps(results, heatmap_files)
    if sorter is not None:
        results = _sort_files(results, sorter)
    if arguments.least_sure_first:
        results = sorted(results, key=_confidence)
    pictures: list[tuple[Picture, Overlay | None]] = []
    if arguments.sheet:
        results = _collect_pictures(results, pictures)

    if arguments.csv:
        _print_csv(results, CsvPrinter(sources, rows, kind, model.rule.columns))
    elif arguments.json:
        _print_json(results, kind, model.rule.columns)
    else:
        _print_lines(results)
    if arguments.sheet:
        save_answers(pictures, arguments.sheet)
    # Bad inputs are reported last, so that all the other inputs still get their answers.
    _report_bad_inputs(errors, rows)


def _open_model(arguments: Namespace) -> tuple[Any, dict[str, Any]]:
    """Return the model or the export, and the arguments for its ``answers``."""
    options: dict[str, Any] = {}
    if is_onnx(arguments.model):
        if arguments.keep is not None or arguments.device not in ("auto", "cpu"):
            raise ValueError(
                "an ONNX file always runs on the CPU, with the threshold that it was exported "
                "with; to use --keep or --device, pass the model that it was exported from"
            )
        model = fewshot.runtime.load(arguments.model)
    else:
        model = open_model(arguments.model, arguments.device)
        # A progress bar would garble the answers if they were printed to a terminal meanwhile.
        options["progress"] = arguments.least_sure_first or not sys.stdout.isatty()
    if select_flags(getattr(model, "calibrate", None), model.rule.kind, arguments, "keep"):
        model.calibrate(keep=arguments.keep)
        options["reject"] = True
    return model, options | select_flags(model.answers, model.rule.kind, arguments, "reject")


def _warn_of_weak_classifier(rule: object, arguments: Namespace) -> None:
    if not isinstance(rule, fewshot._rules.ClassRule):
        return
    if len(rule.classes) == 1 and not (arguments.reject or arguments.keep or arguments.csv):
        warn(
            "the model has only one class, so every input is given that label; "
            "use --reject to flag unusual inputs, or --csv to see their distances"
        )
    if rule.threshold is None:
        warn("the model is not calibrated, so its probabilities only rank the answers")


def _open_sources(arguments: Namespace, model: Any) -> list[PathLike]:
    """Return the inputs, with each table opened. Files and folders may stand beside the tables."""
    has_tables = any(fewshot._sources.is_table_file(path) for path in arguments.images)
    sources: list[PathLike] = []
    for path in arguments.images:
        # With flags for columns, a file such as data.txt is meant as a table too.
        if fewshot._sources.is_table_file(path) or (names_columns(arguments) and not has_tables):
            table = read_if_table(path, arguments, model, labelled=False)
            note_columns(table, require_input_kind(model.preprocess), labelled=False)
            sources.append(table)
        else:
            sources.append(path)
    return sources


def _match_with_rows(
    model: Any, answers: Iterator[Any], rows: Sequence[Row], errors: list[UnreadableFile]
) -> Iterator[_Result]:
    """Yield the result for each row. The error of an unreadable file goes to ``errors`` instead."""
    from fewshot.cli._heatmaps import Overlay

    for row in rows:
        answer = next(answers) if row.item else None
        if answer is None:
            yield _Result(row)
        elif answer.error is not None:
            errors.append(answer.error)
        else:
            yield _Result(row, model.rule.show(answer), Overlay.of(answer, model))
    # This lets the model's iterator reach its end, where it says how many texts were too long.
    next(answers, None)


def _confidence(result: _Result) -> tuple[float, ...]:
    """Return the key for sorting. The empty tuple puts a row without a prediction first."""
    return () if result.prediction is None else result.prediction.confidence


def _collect_pictures(
    results: Iterable[_Result], pictures: list[tuple[Picture, Overlay | None]]
) -> Iterator[_Result]:
    """Pass the results on as they come, and append a picture of each to ``pictures``."""
    for result in results:
        if result.prediction is not None:
            pictures.append((Picture(result.row.item, result.prediction.caption), result.overlay))
        yield result


def _plan_heatmaps(arguments: Namespace, model: Any, items: Sequence[str]) -> dict[str, Path]:
    from fewshot.cli._heatmaps import plan_heatmaps
    from fewshot.cli._sorting import refuse_among_inputs

    if arguments.heatmaps is None:
        return {}
    if not isinstance(model.rule, fewshot._rules.DefectRule):
        raise ValueError(
            "--heatmaps needs a detector of defects, but this model is a classifier; make a "
            "detector with fewshot fit --anomalies, or leave out --heatmaps"
        )
    refuse_among_inputs("--heatmaps", arguments.heatmaps, arguments.images)
    return plan_heatmaps(arguments.heatmaps, items)


def _save_heatmaps(results: Iterable[_Result], files: dict[str, Path]) -> Iterator[_Result]:
    """Pass the results on as they come, and save the heat map of each one that has a file."""
    for result in results:
        if result.row.item in files and result.overlay is not None:
            result.overlay.save(result.row.item, files[result.row.item])
        yield result


def _sort_files(results: Iterable[_Result], sorter: Sorter) -> Iterator[_Result]:
    """Pass the results on as they come, and copy the file of each."""
    for result in results:
        if result.prediction is not None or result.row.text_file:
            sorter.copy(result.row, result.prediction.labels if result.prediction else [])
        yield result
    sorter.report()


def _report_bad_inputs(errors: Sequence[UnreadableFile], rows: Sequence[Row]) -> None:
    if errors:
        raise fewshot._media.combine_unreadable(errors)
    # A blank line is no mistake, but a row that has everything except its text is one.
    empty_places = [row.place for row in rows if not row.item and any(row.cells.values())]
    if empty_places:
        raise ValueError(
            f"{empty_places[0]} lacks a text, so it got no answer; fill in or delete such rows "
            f"({len(empty_places)} in all)"
        )


# The three forms of the output. Each one prints and flushes a result as soon as it comes.


def _print_lines(results: Iterable[_Result]) -> None:
    for row, prediction, _ in results:
        name = row.text_file or row.item
        cells = [] if prediction is None else [name, *prediction.line]
        print("\t".join(printable(cell) for cell in cells), flush=True)


def _print_json(results: Iterable[_Result], kind: Kind, columns: Sequence[str]) -> None:
    """Print one JSON list. Its brackets and commas are written here, so that it can be streamed."""
    is_empty = True
    for row, prediction, _ in results:
        answer = dict.fromkeys(columns) if prediction is None else prediction.record
        file = {"path": row.text_file} if row.text_file else {}
        record = json.dumps({**file, kind.column: row.item, **answer}, indent=1)
        separator = "[\n" if is_empty else ",\n"
        print(separator + textwrap.indent(record, " "), end="", flush=True)
        is_empty = False
    print("[]" if is_empty else "\n]")


def _print_csv(results: Iterable[_Result], printer: CsvPrinter) -> None:
    printer.print_header()
    for row, prediction, _ in results:
        printer.print_row(row, None if prediction is None else prediction.cells)


class CsvPrinter:
    """Prints a table that ``fit`` can read: each item, its answer, and its other cells.

    Args:
        sources: The inputs.
        rows: All the rows of the inputs.
        kind: The kind of their items.
        columns: The columns of an answer.
        set_aside: Columns of the inputs that get the prefix ``given_`` in any case.
    """

    def __init__(
        self,
        sources: Sequence[PathLike],
        rows: Sequence[Row],
        kind: Kind,
        columns: Sequence[str],
        set_aside: Collection[str] = (),
    ) -> None:
        self._kind = kind
        self._columns = columns
        self._text_columns = _choose_text_columns(sources, rows, columns)
        self._other_columns = list(dict.fromkeys(name for row in rows for name in row.cells))
        if self._text_columns and fewshot._sources.TEXT_COLUMNS in self._other_columns:
            self._other_columns.remove(fewshot._sources.TEXT_COLUMNS)
        # The new labels must not be judged by what a labelling tool said about the old ones.
        tool_columns = fewshot._sources.find_tool_columns([row.cells for row in rows])
        self._set_aside = {*set_aside, *tool_columns}

    def print_header(self) -> None:
        """Print the names of the columns."""
        if self._text_columns:
            header = [*self._text_columns, *self._columns, fewshot._sources.TEXT_COLUMNS]
        else:
            header = [self._kind.column, *self._columns]
        for name in self._other_columns:
            # For example, the input's own "label" column becomes "given_label".
            while name in header or name.casefold() in header or name in self._set_aside:
                name = f"given_{name}"
            header.append(name)
        _print_csv_row(header)

    def print_row(self, row: Row, answer: Sequence[object] | None) -> None:
        """Print an item with the cells of its answer, if it has one."""
        if answer is None:
            answer = [None] * len(self._columns)
        if self._text_columns:
            parts = [row.parts.get(name) for name in self._text_columns]
            # With these names, fit reads the table as the inputs were read.
            cells = [*parts, *answer, json.dumps(self._text_columns, ensure_ascii=False)]
        elif self._kind.are_files:
            # Paths are absolute, so that fit finds the files wherever this table is saved.
            cells = [os.path.abspath(row.item), *answer]
        else:
            cells = [row.item, *answer]
        other_cells = [row.cells.get(name) for name in self._other_columns]
        _print_csv_row([*cells, *other_cells])


def _choose_text_columns(
    sources: Sequence[PathLike], rows: Sequence[Row], taken: Collection[str]
) -> list[str]:
    """Return the named text columns, if all the inputs share them and their names are free."""
    layouts = {tuple(row.parts) for row in rows if row.item}
    if len(layouts) != 1 or not all(map(fewshot._sources.named_text_columns, sources)):
        return []
    names = list(layouts.pop())
    if names == ["text"] or any(name.casefold() in taken for name in names):
        return []
    return names


def _print_csv_row(values: Iterable[object]) -> None:
    """Print one row, in which a spreadsheet will take no text for a formula."""
    cells = [fewshot._sources.to_cell(_format_value(value)) for value in values]
    if sys.stdout.isatty():
        # Only a terminal needs control codes to be escaped. A file gets the exact text.
        cells = [_escape_each_line(cell) for cell in cells]
    print(fewshot._sources.format_csv_row(cells), flush=True)


def _format_value(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.4f}"
    return str(value)


def _escape_each_line(cell: str) -> str:
    return "\n".join(printable(line) for line in cell.split("\n"))
