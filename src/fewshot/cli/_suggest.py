"""``fewshot suggest``, which prints a sheet of the items that are most worth labelling."""

import os
from argparse import Namespace
from collections.abc import Sequence

from fewshot import fitting
from fewshot._files import Row, is_table_file, kind_in_pool, kind_of_files, rows_in
from fewshot._items import Items, require_input_kind
from fewshot._kinds import Kind
from fewshot._models import Model, Picture, Prediction, is_onnx, open_model
from fewshot._validation import PathLike
from fewshot.cli._columns import names_columns, note_columns, read_if_table
from fewshot.cli._parser import parse_device
from fewshot.cli._predict import list_other_columns, print_csv_row
from fewshot.cli._sheets import check_sheet, save_answers
from fewshot.cli._terminal import print_message


def suggest(arguments: Namespace) -> None:
    """Print the suggestions as a CSV whose ``label`` column is for the user to fill in."""
    model = _open_model(arguments)
    pool: PathLike = arguments.pool
    if is_table_file(pool) or names_columns(arguments):
        pool = read_if_table(arguments.pool, arguments, model, labelled=False)
    device = parse_device(arguments.device)
    encoder = None
    if arguments.encoder is not None:
        encoder = fitting.load_given_encoder(arguments.encoder, device)
    if model is not None:
        kind = model.require_input_kind()
    elif encoder is not None:
        kind = require_input_kind(encoder)
    else:
        kind = kind_in_pool(pool)
    note_columns(pool, kind, labelled=False)
    rows = rows_in([pool], kind)
    items = [row.item for row in rows]
    if arguments.sheet:
        files_of_model = [] if model is None else [arguments.model, *model.list_example_files()]
        check_sheet(arguments.sheet, kind, [*items, *files_of_model])

    if model is None:
        positions = fitting.suggest(
            Items(items, kind), arguments.n, encoder=encoder, device=device, progress=True
        )
    else:
        positions = model.suggest(items, arguments.n)
    chosen = [rows[position] for position in positions]
    _print_sheet(chosen, kind, model, list_other_columns(rows))
    print_message("note", _advise(arguments, model))
    if arguments.text_column:
        print_message(
            "note",
            "the sheet has its texts in the column 'text', so fit needs no --text-column; pass "
            "--text-column again when predict or suggest reads a table like this pool",
        )
    if arguments.sheet:
        pictures = [Picture(row.item, f"number {n}") for n, row in enumerate(chosen, 1)]
        save_answers(pictures, arguments.sheet)


def _open_model(arguments: Namespace) -> Model | None:
    if arguments.model is None:
        return None
    if arguments.encoder is not None:
        raise ValueError("a model brings its own encoder; pass only one of --model and --encoder")
    if is_onnx(arguments.model):
        raise ValueError(
            "suggest cannot read an ONNX file; pass the model that the file was exported from"
        )
    return open_model(arguments.model, parse_device(arguments.device))


def _print_sheet(
    rows: Sequence[Row], kind: Kind, model: Model | None, other_columns: Sequence[str]
) -> None:
    """Print each item with an empty label, the model's guess, and its other cells in the pool."""
    # Paths are absolute, so that fit finds the files wherever the sheet is saved.
    items = [os.path.abspath(row.item) if kind.are_files else row.item for row in rows]
    columns: dict[str, Sequence[object]] = {kind.column: items, "label": [None] * len(rows)}
    if model is not None:
        predictions = model.predict(items, reject=False, progress=False)
        # The first cell of a prediction is its label.
        columns["guess"] = [
            each.cells[0] if isinstance(each, Prediction) else None for each in predictions
        ]
    if kind.are_files:
        columns["number"] = range(1, len(rows) + 1)  # The pictures of --sheet have these numbers.
    for name in other_columns:
        other_cells = [row.cells.get(name, "") for row in rows]
        new_name = name
        if not kind.are_files and kind_of_files(other_cells):
            new_name = f"given_{name}"  # Otherwise, fit could take the files for the items.
        # For example, the pool's own "label" column becomes "given_label".
        while new_name in columns or new_name.casefold() in columns:
            new_name = f"given_{new_name}"
        columns[new_name] = other_cells

    print_csv_row(columns)
    for cells in zip(*columns.values(), strict=True):
        print_csv_row(cells)


def _advise(arguments: Namespace, model: Model | None) -> str:
    if model is None:
        return "fill in the label column, and then pass the sheet to fewshot fit"
    advice = (
        "fill in the label column, and then pass the sheet to fewshot fit with --add --out "
        f"{arguments.model}; the guess column is never learned"
    )
    if model.reads_several_labels:
        separator = model.label_separator or ","
        advice += f". Separate labels with {separator!r}, and write [] where no label applies"
    return advice
